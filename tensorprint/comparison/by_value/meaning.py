"""Holding what the values suggest to what the names say. A match that contradicts them gives way to
the one that they name, and the comparison in full then fails it.

Only tensors of one size can be mistaken for each other, so no others are held to numbers or words.
"""

from __future__ import annotations

import functools
import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Container, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

from tensorprint.comparison.by_value.namesakes import Names
from tensorprint.comparison.by_value.spelling import layer_of, spelling
from tensorprint.comparison.by_value.views import WHOLE
from tensorprint.comparison.by_value.weights import Match, Part, Transform
from tensorprint.sources.base import Source

_Item = TypeVar("_Item")
_Key = TypeVar("_Key", bound=Hashable)
_USUAL = 2 / 3  # More than this share of a family make their reading that of the rest.


class NamedMap:
    """`tied` are the parts of actual whose match the values left to chance. They have no say."""

    def __init__(
        self,
        found: Sequence[Match],
        tied: Container[Part],
        actual: Mapping[str, Source],
        expected: Mapping[str, Source],
    ) -> None:
        self._actual, self._expected, self._tied = actual, expected, tied
        self._pairs: dict[Part, Match] = {}
        self._holders: dict[Part, dict[Part, None]] = defaultdict(dict)  # as ordered sets
        for match in _spelt_out(_spelt_out(found, 0), 1):
            self._add(match)
        self.settled: set[Part] = set()  # those that are paired with their whole family
        self._drop_prefixes()
        self._keep_order()
        self._hold_families()
        self._follow_words()

    @property
    def matches(self) -> list[Match]:
        return list(self._pairs.values())

    def has(self, ours: Part) -> bool:
        return ours in self._pairs

    def telling(self) -> list[Match]:
        return [match for match in self._pairs.values() if match.actual not in self._tied]

    def pair(self, ours: Part, theirs: Part, transform: Transform) -> None:
        """Whichever held `theirs` takes what `ours` had."""
        former = self._drop(ours)
        if former is None or former.expected != theirs:
            for rival in list(itertools.islice(self._holders[theirs], 1)):
                lost = self._drop(rival)
                if former is not None and lost is not None:
                    self._add(lost._replace(expected=former.expected))
        self._add(Match(ours, theirs, transform))

    def _add(self, match: Match) -> None:
        self._pairs[match.actual] = match
        self._holders[match.expected][match.actual] = None

    def _drop(self, ours: Part) -> Match | None:
        if (match := self._pairs.pop(ours, None)) is not None:
            del self._holders[match.expected][ours]
        return match

    def _kinds(self, match: Match, fixed: tuple[int, int] = (0, 0)) -> tuple[Hashable, Hashable]:
        return _kind(match.actual, self._actual, fixed[0]), _kind(
            match.expected, self._expected, fixed[1]
        )

    def _drop_prefixes(self) -> None:
        """If the names differ by a prefix alone, they leave no doubt."""
        ours, theirs = _by_ending(self._actual), _by_ending(self._expected)
        for ending, name in ours.items() if ours.keys() == theirs.keys() else ():
            if match := self._pairs.get(Part(name)):
                self.pair(Part(name), Part(theirs[ending]), match.transform)

    def _keep_order(self) -> None:
        """However two families are numbered, they count the same way."""
        for group in _grouped(self.telling(), self._kinds).values():
            theirs = {match.expected.name: match.expected for match in group}
            ours = {match.actual.name: match for match in group}
            if len(theirs) == len(ours):
                names = {name: match.expected.name for name, match in ours.items()}
                for own, other in _in_order(list(ours), list(theirs), names).items():
                    self.pair(ours[own].actual, theirs[other], ours[own].transform)

    def _hold_families(self) -> None:
        """Of two families of one size, where half are paired, all are. A family is the tensors that
        differ in their numbers alone; or else in all but the last, which may be that of a role."""
        for fixed in ((0, 0), (1, 0), (0, 1), (1, 1)):
            our_families = _families(self._actual, fixed[0])
            their_families = _families(self._expected, fixed[1])
            voters = [match for match in self.matches if match.actual not in self.settled]
            groups = _grouped(voters, functools.partial(self._kinds, fixed=fixed))
            for group in sorted(groups.values(), key=len, reverse=True):
                ours = our_families[group[0].actual.name]
                theirs = their_families[group[0].expected.name]
                # Chance does not pair two whole families that hold anything different.
                is_whole = len({match.expected for match in group}) == len(theirs)
                votes = [match for match in group if is_whole or match.actual not in self._tied]
                if 2 * len(votes) >= len(ours) == len(theirs) > 1:
                    self._hold(votes, ours, theirs)

    def _hold(self, votes: list[Match], ours: list[str], theirs: list[str]) -> None:
        first = votes[0]
        parts = {name: first.actual._replace(name=name) for name in ours}
        is_chance = not votes[1:] and len({spelling(p.name).numbers for p in _ends(first)}) > 1
        if is_chance or not self.settled.isdisjoint(parts.values()):
            return
        usual, count = Counter(match.transform for match in votes).most_common(1)[0]
        roles = {
            role: Counter(match.transform for match in group).most_common(1)[0]
            for role, group in _grouped(votes, lambda each: layer_of(each.actual.name)[0]).items()
        }
        names = {match.actual.name: match.expected.name for match in votes}
        for own, other in _in_order(ours, theirs, names).items():
            transform, agreeing = roles.get(layer_of(own)[0], (usual, 0))
            transform = usual if agreeing < 2 and count > _USUAL * len(votes) else transform
            self.pair(parts[own], first.expected._replace(name=other), transform)
        self.settled.update(parts.values())

    def _follow_words(self) -> None:
        """If each of some tensors has the name for what the next holds, they are swapped. That one
        name alone is more like another proves nothing: `attention_norm` is `input_layernorm`."""
        sides = Names(self._actual), Names(self._expected)
        for side in (0, 1):
            whole = [each for each in self.matches if _ends(each)[1 - side].view == WHOLE]
            holders = {_ends(match)[1 - side].name: match for match in whole}
            words, own = sides[1 - side], sides[side]
            following = {
                match: holders[meant]
                for other, match in holders.items()
                if (meant := words.meant_by(_ends(match)[side].name, own, other)) in holders
            }
            for match in _on_cycles(following):
                ours, theirs = (following[match], match) if side else (match, following[match])
                self.pair(ours.actual, theirs.expected, ours.transform)


def _by_ending(names: Collection[str]) -> dict[str, str]:
    """Each name, by what is left of it without the start that all share."""
    start = len(os.path.commonprefix(list(names)))  # noqa: RUF071
    return {name[start:]: name for name in names}


def _on_cycles(following: Mapping[_Key, _Key]) -> list[_Key]:
    found, seen = [], set()
    for item in following:
        path = []
        while item in following and item not in seen:
            seen.add(item)
            path.append(item)
            item = following[item]
        found += path[path.index(item) :] if item in path else []
    return found


def _in_order(ours: list[str], theirs: list[str], found: Mapping[str, str]) -> dict[str, str]:
    """Two families, paired in the order of their numbers. One may give those the other way round,
    as `norm2.5` for `layers.5.ln_2`, if their labels show it, or else their ranges and `found`."""
    theirs = sorted(theirs, key=lambda name: spelling(name).numbers)

    def paired(places: Sequence[int]) -> dict[str, str]:
        order = sorted(ours, key=lambda name: [spelling(name).numbers[each] for each in places])
        return dict(zip(order, theirs, strict=True))

    labels, other_labels = spelling(ours[0]).labels, spelling(theirs[0]).labels
    if sorted(labels) == sorted(set(other_labels)):
        return paired([labels.index(each) for each in other_labels])
    options = [paired(range(len(labels)))]
    counts, other_counts = (
        [len(set(each)) for each in zip(*(spelling(name).numbers for name in side), strict=True)]
        for side in (ours, theirs)
    )
    if sorted(counts) == sorted(set(other_counts)):
        options.append(paired([counts.index(each) for each in other_counts]))
    return max(options, key=lambda option: len(option.items() & found.items()))


def _spelt_out(found: Sequence[Match], side: int) -> list[Match]:
    """The parts of `qkv` or `gate_up` on that side lie in that order, and numbered ones in theirs."""
    cut = [match for match in found if _ends(match)[side].view != WHOLE]
    fused = _grouped(cut, lambda match: _ends(match)[side].name)
    recut = [match for name, group in fused.items() for match in _recut(name, group, side)]
    return [match for match in found if _ends(match)[side].view == WHOLE] + recut


def _recut(name: str, group: list[Match], side: int) -> list[Match]:
    spellings = {match: spelling(_ends(match)[1 - side].name) for match in group}
    common = set.intersection(*(set(each.words) for each in spellings.values()))
    words, are_numbered = spelling(name).words, len({s.family for s in spellings.values()}) == 1
    places = {
        match: each.numbers
        if are_numbered
        else tuple(nth for nth, word in enumerate(words) if word in set(each.words) - common)
        for match, each in spellings.items()
    }
    if not all(places.values()) or len(set(places.values())) < len(group):
        return group
    recut, start = [], 0
    for match in sorted(group, key=places.__getitem__):
        ends = list(_ends(match))
        run = range(start, start := start + len(ends[side].view.run or ()))
        ends[side] = Part(name, ends[side].view._replace(run=run))
        recut.append(Match(ends[0], ends[1], match.transform))
    return recut


def _ends(match: Match) -> tuple[Part, Part]:
    return match.actual, match.expected


def _kind(part: Part, tensors: Mapping[str, Source], fixed: int = 0) -> Hashable:
    """The same for a family's members, if the last `fixed` of their numbers are the same too."""
    family, numbers, *_ = spelling(part.name)
    return family, numbers[len(numbers) - fixed :], tensors[part.name].shape, part.view


def _families(tensors: Mapping[str, Source], fixed: int) -> dict[str, list[str]]:
    """For each name, all of its kind."""
    groups = _grouped(tensors, lambda name: _kind(Part(name), tensors, fixed))
    return {name: group for group in groups.values() for name in group}


def _grouped(items: Iterable[_Item], key: Callable[[_Item], _Key]) -> dict[_Key, list[_Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups
