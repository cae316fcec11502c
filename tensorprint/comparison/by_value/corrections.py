"""Correcting the matches that the values suggest, wherever they contradict the names.

If a converter swaps two tensors, their values still match, crosswise. So such a match is replaced
by the one that the names imply, and the full comparison then fails it. Only tensors of one size can
be mistaken for each other, so no others are corrected.

A "family" is the tensors of one shape whose names differ only in their numbers, such as
`layers.*.mlp.weight`. A `side` is 0 for actual and 1 for expected, and indexes a `Match`.
"""

from __future__ import annotations

import functools
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Container, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

from tensorprint.comparison.by_value.match import Match, Part, Transform
from tensorprint.comparison.by_value.name_index import NameIndex
from tensorprint.comparison.by_value.name_parts import parse_name, split_layer
from tensorprint.comparison.by_value.views import WHOLE
from tensorprint.sources.base import Source

_Item = TypeVar("_Item")
_Key = TypeVar("_Key", bound=Hashable)
# If more than this share of a family have one transform, the rest must have that transform too.
_MAJORITY = 2 / 3


class CorrectedMatches:
    """The matches between two checkpoints, after each correction from their names.

    `ambiguous` holds the parts of actual whose values fit several tensors. Their matches are
    arbitrary, so they do not count as evidence.
    """

    def __init__(
        self,
        suggested: Sequence[Match],
        ambiguous: Container[Part],
        actual: Mapping[str, Source],
        expected: Mapping[str, Source],
    ) -> None:
        self._actual, self._expected, self._ambiguous = actual, expected, ambiguous
        self._by_actual: dict[Part, Match] = {}
        # For each part of expected, the parts of actual that are matched to it, as an ordered set.
        self._claimants: dict[Part, dict[Part, None]] = defaultdict(dict)
        self.settled: set[Part] = set()  # the parts of actual that were paired as a whole family
        for match in _order_fused_slices(_order_fused_slices(suggested, 0), 1):
            self._add(match)
        self._pair_by_common_suffix()
        self._restore_number_order()
        self._complete_families()
        self._undo_swaps()

    @property
    def matches(self) -> list[Match]:
        return list(self._by_actual.values())

    @property
    def unambiguous_matches(self) -> list[Match]:
        return [match for match in self._by_actual.values() if match.actual not in self._ambiguous]

    def is_matched(self, actual: Part) -> bool:
        return actual in self._by_actual

    def assign(self, actual: Part, expected: Part, transform: Transform) -> None:
        """Match two parts. If another part had `expected`, it gets the former match of `actual`."""
        former = self._remove(actual)
        is_change = former is None or former.expected != expected
        if is_change and self._claimants[expected]:
            displaced = self._remove(next(iter(self._claimants[expected])))
            if former is not None and displaced is not None:
                self._add(displaced._replace(expected=former.expected))
        self._add(Match(actual, expected, transform))

    def _add(self, match: Match) -> None:
        self._by_actual[match.actual] = match
        self._claimants[match.expected][match.actual] = None

    def _remove(self, actual: Part) -> Match | None:
        if (match := self._by_actual.pop(actual, None)) is not None:
            del self._claimants[match.expected][actual]
        return match

    def _family_keys(self, match: Match, fixed: tuple[int, int] = (0, 0)) -> Hashable:
        """Return a key that is equal for all the matches between the same two families."""
        actual_key = _family_key(match.actual, self._actual, fixed[0])
        expected_key = _family_key(match.expected, self._expected, fixed[1])
        return actual_key, expected_key

    def _pair_by_common_suffix(self) -> None:
        """If the names of the two sides differ only by a prefix, pair those with equal endings."""
        actual_names = _strip_common_prefix(self._actual)
        expected_names = _strip_common_prefix(self._expected)
        if actual_names.keys() != expected_names.keys():
            return
        for suffix, name in actual_names.items():
            if match := self._by_actual.get(Part(name)):
                self.assign(Part(name), Part(expected_names[suffix]), match.transform)

    def _restore_number_order(self) -> None:
        """Between two families, pair the matched tensors in the order of their numbers."""
        for group in _group_by(self.unambiguous_matches, self._family_keys).values():
            by_actual = {match.actual.name: match for match in group}
            expected_parts = {match.expected.name: match.expected for match in group}
            if len(by_actual) != len(expected_parts):
                continue
            suggested = {name: match.expected.name for name, match in by_actual.items()}
            ordered = _pair_in_order(list(by_actual), list(expected_parts), suggested)
            for name, other in ordered.items():
                match = by_actual[name]
                self.assign(match.actual, expected_parts[other], match.transform)

    def _complete_families(self) -> None:
        """Pair two families of equal size in full, if at least half their members are matched.

        A name's last number may tell what the tensor does and not where it is, as in `mlp.0` and
        `mlp.2`. So this is also tried with families whose members share that number, on either side
        or on both.
        """
        for fixed in ((0, 0), (1, 0), (0, 1), (1, 1)):
            actual_families = _find_families(self._actual, fixed[0])
            expected_families = _find_families(self._expected, fixed[1])
            unsettled = [match for match in self.matches if match.actual not in self.settled]
            groups = _group_by(unsettled, functools.partial(self._family_keys, fixed=fixed))
            for group in sorted(groups.values(), key=len, reverse=True):
                actual_family = actual_families[group[0].actual.name]
                expected_family = expected_families[group[0].expected.name]
                # Ambiguous matches count if they cover a family, which chance would hardly do.
                is_complete = len({match.expected for match in group}) == len(expected_family)
                votes = [m for m in group if is_complete or m.actual not in self._ambiguous]
                if 2 * len(votes) >= len(actual_family) == len(expected_family) > 1:
                    self._pair_families(votes, actual_family, expected_family)

    def _pair_families(
        self, votes: list[Match], actual_family: list[str], expected_family: list[str]
    ) -> None:
        """Pair two families in order, with the transforms that the matches `votes` agree on."""
        first = votes[0]
        parts = {name: first.actual._replace(name=name) for name in actual_family}
        numbers_differ = (
            parse_name(first.actual.name).numbers != parse_name(first.expected.name).numbers
        )
        may_be_chance = len(votes) == 1 and numbers_differ
        if may_be_chance or not self.settled.isdisjoint(parts.values()):
            return
        usual, usual_count = _most_common_transform(votes)
        by_role = _group_by(votes, lambda match: split_layer(match.actual.name)[0])
        role_transforms = {role: _most_common_transform(group) for role, group in by_role.items()}
        suggested = {match.actual.name: match.expected.name for match in votes}
        for name, other in _pair_in_order(actual_family, expected_family, suggested).items():
            transform, count = role_transforms.get(split_layer(name)[0], (usual, 0))
            if count < 2 and usual_count > _MAJORITY * len(votes):
                transform = usual
            self.assign(parts[name], first.expected._replace(name=other), transform)
        self.settled.update(parts.values())

    def _undo_swaps(self) -> None:
        """Correct each cycle of matches in which every name better fits the next one's partner.

        An example is `query` matched to `k_proj`, and `key` to `q_proj`. One better fit alone proves
        nothing: `attention_norm` really is `input_layernorm`, and not `post_attention_layernorm`.
        """
        indexes = NameIndex(self._actual), NameIndex(self._expected)
        for side, other_side in ((0, 1), (1, 0)):
            by_partner = {
                _part(match, other_side).name: match
                for match in self.matches
                if _part(match, other_side).view == WHOLE
            }
            successors = {}
            for partner, match in by_partner.items():
                name = _part(match, side).name
                better = indexes[other_side].find_better_fit(name, indexes[side], partner)
                if better in by_partner:
                    successors[match] = by_partner[better]
            for match in _find_cycle_members(successors):
                successor = successors[match]
                if side == 0:
                    self.assign(match.actual, successor.expected, match.transform)
                else:
                    self.assign(successor.actual, match.expected, successor.transform)


def _most_common_transform(matches: Iterable[Match]) -> tuple[Transform, int]:
    return Counter(match.transform for match in matches).most_common(1)[0]


def _strip_common_prefix(names: Collection[str]) -> dict[str, str]:
    """Return each name, keyed by what is left of it without the prefix that all share."""
    start = len(os.path.commonprefix(list(names)))  # noqa: RUF071
    return {name[start:]: name for name in names}


def _find_cycle_members(successors: Mapping[_Key, _Key]) -> list[_Key]:
    """Return the items that lead back to themselves by following `successors`."""
    members = []
    seen = set()
    for item in successors:
        path = []
        while item in successors and item not in seen:
            seen.add(item)
            path.append(item)
            item = successors[item]
        if item in path:
            members += path[path.index(item) :]
    return members


def _pair_in_order(
    actual: list[str], expected: list[str], suggested: Mapping[str, str]
) -> dict[str, str]:
    """Pair the names of two families in the order of their numbers.

    One side may give its numbers in another sequence, as `norm2.5` does for `layers.5.ln_2`. That is
    recognised from the words before the numbers. Failing that, it is guessed from how many values
    each number takes, if the result agrees with more of the `suggested` pairs.
    """
    expected = sorted(expected, key=lambda name: parse_name(name).numbers)

    def pair_sorted_by(positions: Sequence[int]) -> dict[str, str]:
        ordered = sorted(actual, key=lambda name: [parse_name(name).numbers[n] for n in positions])
        return dict(zip(ordered, expected, strict=True))

    actual_labels, expected_labels = parse_name(actual[0]).labels, parse_name(expected[0]).labels
    if sorted(actual_labels) == sorted(set(expected_labels)):
        return pair_sorted_by([actual_labels.index(label) for label in expected_labels])
    options = [pair_sorted_by(range(len(actual_labels)))]
    actual_counts, expected_counts = (
        _count_distinct_numbers(actual),
        _count_distinct_numbers(expected),
    )
    if sorted(actual_counts) == sorted(set(expected_counts)):
        options.append(pair_sorted_by([actual_counts.index(count) for count in expected_counts]))
    return max(options, key=lambda option: len(option.items() & suggested.items()))


def _count_distinct_numbers(family: list[str]) -> list[int]:
    """Return how many values the first number in a family's names takes, then the second, and so on."""
    columns = zip(*(parse_name(name).numbers for name in family), strict=True)
    return [len(set(column)) for column in columns]


def _order_fused_slices(matches: Sequence[Match], side: int) -> list[Match]:
    """Put the slices of each fused tensor on one side in the order that the names imply."""
    corrected = [match for match in matches if _part(match, side).view == WHOLE]
    sliced = [match for match in matches if _part(match, side).view != WHOLE]
    for name, group in _group_by(sliced, lambda match: _part(match, side).name).items():
        corrected += _order_slices_of(name, group, side)
    return corrected


def _order_slices_of(fused_name: str, group: list[Match], side: int) -> list[Match]:
    """Reassign the slices of one fused tensor, if the names show their order.

    The slices of `qkv` or `gate_up` lie in the order of those words, and numbered ones by number.
    """
    partners = {match: parse_name(_part(match, 1 - side).name) for match in group}
    common_words = set.intersection(*(set(partner.words) for partner in partners.values()))
    are_numbered = len({partner.family for partner in partners.values()}) == 1
    fused_words = parse_name(fused_name).words
    ranks = {}
    for match, partner in partners.items():
        if are_numbered:
            ranks[match] = partner.numbers
        else:
            own_words = set(partner.words) - common_words
            ranks[match] = tuple(n for n, word in enumerate(fused_words) if word in own_words)
    if not all(ranks.values()) or len(set(ranks.values())) < len(group):
        return group
    ordered = []
    start = 0
    for match in sorted(group, key=ranks.__getitem__):
        view = _part(match, side).view
        stop = start + len(view.run or ())
        part = Part(fused_name, view._replace(run=range(start, stop)))
        ordered.append(match._replace(actual=part) if side == 0 else match._replace(expected=part))
        start = stop
    return ordered


def _part(match: Match, side: int) -> Part:
    return match.expected if side else match.actual


def _family_key(part: Part, tensors: Mapping[str, Source], fixed: int = 0) -> Hashable:
    """Return a key that is equal for the members of a family that share their last `fixed` numbers."""
    family, numbers, _, _ = parse_name(part.name)
    return family, numbers[len(numbers) - fixed :], tensors[part.name].shape, part.view


def _find_families(tensors: Mapping[str, Source], fixed: int) -> dict[str, list[str]]:
    """Return, for each name, all the names in its family."""
    families = _group_by(tensors, lambda name: _family_key(Part(name), tensors, fixed))
    return {name: family for family in families.values() for name in family}


def _group_by(items: Iterable[_Item], key: Callable[[_Item], _Key]) -> dict[_Key, list[_Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups
