"""From matches of values to a map of names, which every tensor is then held to."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from tensorprint.comparison.by_value.meaning import NamedMap
from tensorprint.comparison.by_value.spelling import layer_of
from tensorprint.comparison.by_value.views import WHOLE, View
from tensorprint.comparison.by_value.weights import Match, Part, Transform, matches
from tensorprint.sources.base import Source


class Pattern(NamedTuple):
    """Names have a star for their layer's number."""

    actual: Part
    expected: Part
    transform: Transform
    shift: int  # of the layer's number in expected
    tensor_count: int = 0


def mapped(
    actual: Mapping[str, Source], expected: Mapping[str, Source]
) -> tuple[list[Match], list[Pattern], dict[str, str]]:
    """The pairs, their patterns, and for each tensor that breaks its pattern, whose values it has."""
    found, tied = matches(actual, expected)
    named = NamedMap(found, tied, actual, expected)
    held = [
        match
        for match in _by_layer(named.telling(), actual)
        if match.expected.name in expected and match.actual not in named.settled
    ]
    for match in held:
        if named.has(match.actual):
            named.pair(*match)
    pairs: dict[Part, Match] = {}
    cuts: dict[str, list[View]] = defaultdict(list)
    for match in (*held, *named.matches):
        name, cut = match.actual
        if not any(cut.overlaps(other, actual[name].shape) for other in cuts[name]):
            pairs[match.actual] = match
            cuts[name].append(cut)
    holders = Counter(match.expected for match in pairs.values())
    rules = Counter(map(_pattern, pairs.values()))
    # Of two that claim one tensor, the one that keeps to a pattern has it; the other is left over.
    for match in sorted(pairs.values(), key=lambda match: rules[_pattern(match)]):
        if holders[match.expected] > 1:
            holders[match.expected] -= 1
            del pairs[match.actual]
    misplaced = {
        m.actual.name: m.expected.name
        for m in found
        if m.actual not in tied
        and (m.actual not in pairs or pairs[m.actual].expected != m.expected)
    }
    rules = Counter(map(_pattern, pairs.values()))
    singles = {_pattern(m): Pattern(m.actual, m.expected, m.transform, 0) for m in pairs.values()}
    return (
        list(pairs.values()),
        [(rule if n > 1 else singles[rule])._replace(tensor_count=n) for rule, n in rules.items()],
        misplaced,
    )


def _by_layer(found: Iterable[Match], actual: Iterable[str]) -> Iterator[Match]:
    """What the pattern of most layers asks of each, the best attested first."""
    families: dict[Part, list[Match]] = defaultdict(list)
    for match in found:
        families[match.actual._replace(name=layer_of(match.actual.name)[0])].append(match)
    layers: dict[str, list[str]] = defaultdict(list)
    for name in actual:
        layers[layer_of(name)[0]].append(name)
    for part, family in sorted(families.items(), key=lambda each: -len(each[1])):
        votes = Counter(map(_pattern, family))
        pattern, count = max(votes.items(), key=lambda vote: (vote[1], not vote[0].shift))
        # Layers that are numbered otherwise, as in stages, have no pattern to be held to.
        is_rule = 2 * count > len(family) or (2 * count == len(family) and not pattern.shift)
        if (shift := _shift_of_all(family)) is not None:
            pattern, is_rule = pattern._replace(shift=shift), True
        if is_rule and "*" in pattern.expected.name:
            yield from (_applied(pattern, name) for name in layers[part.name])


def _shift_of_all(family: list[Match]) -> int | None:
    """If both sides count the same layers. Then any other order, such as the reverse, is a mistake."""
    ours, theirs = (
        [layer_of(part.name) for part in side]
        for side in zip(*((match.actual, match.expected) for match in family), strict=True)
    )
    numbers = [sorted(n for _, n in side if n is not None) for side in (ours, theirs)]
    if len({name for name, _ in theirs}) > 1 or not len(numbers[0]) == len(numbers[1]) > 1:
        return None
    shifts = {other - own for own, other in zip(*numbers, strict=True)}
    return shifts.pop() if len(shifts) == 1 else None


def _pattern(match: Match) -> Pattern:
    (ours, number), (theirs, other) = layer_of(match.actual.name), layer_of(match.expected.name)
    if number is None or other is None:
        return Pattern(match.actual._replace(name=ours), match.expected, match.transform, 0)
    return Pattern(
        match.actual._replace(name=ours),
        match.expected._replace(name=theirs),
        match.transform,
        other - number,
    )


def _applied(pattern: Pattern, name: str) -> Match:
    number = (layer_of(name)[1] or 0) + pattern.shift
    theirs = pattern.expected._replace(name=pattern.expected.name.replace("*", str(number), 1))
    return Match(pattern.actual._replace(name=name), theirs, pattern.transform)


def is_covered(parts: Iterable[Part], source: Source) -> bool:
    """Whether they leave no element of the tensor out."""
    cuts = [part.view for part in parts]
    taken = np.concatenate(
        [cut.indices(source.shape) for cut in cuts if cut.run is not None] or [np.zeros(0)]
    )
    return WHOLE in cuts or (
        bool(cuts)
        and len({cut.axis for cut in cuts}) == 1
        and np.unique(taken).size == source.shape[cuts[0].axis]
    )
