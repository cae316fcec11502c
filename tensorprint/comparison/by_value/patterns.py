"""Generalising matches to patterns over layers, and making every layer follow its pattern.

A "role" is a tensor's name with a star in place of its layer's number, as in `layers.*.q_proj`.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tensorprint.comparison.by_value.corrections import CorrectedMatches
from tensorprint.comparison.by_value.match import Match, Part, Transform
from tensorprint.comparison.by_value.name_parts import split_layer
from tensorprint.comparison.by_value.search import suggest_matches
from tensorprint.comparison.by_value.views import WHOLE, View
from tensorprint.sources.base import Source


class Pattern(NamedTuple):
    """A match that holds for several layers. The names have a star in place of the layer's number."""

    actual: Part
    expected: Part
    transform: Transform
    shift: int  # a layer's number in expected, minus its number in actual
    tensor_count: int = 0  # the number of matches that follow this pattern


def match_checkpoints(
    actual: Mapping[str, Source], expected: Mapping[str, Source]
) -> tuple[list[Match], list[Pattern], dict[str, str]]:
    """Return the final matches, their patterns, and the misplaced tensors.

    The last maps each tensor of actual that breaks its pattern to the tensor that it resembles.
    """
    suggested, ambiguous = suggest_matches(actual, expected)
    corrected = CorrectedMatches(suggested, ambiguous, actual, expected)
    predicted = [
        match
        for match in _predict_all_layers(corrected.unambiguous_matches, actual)
        if match.expected.name in expected and match.actual not in corrected.settled
    ]
    for match in predicted:
        if corrected.is_matched(match.actual):
            corrected.assign(*match)
    matches = _drop_rival_claims(_drop_overlaps([*predicted, *corrected.matches], actual))
    partners = {match.actual: match.expected for match in matches}
    misplaced = {
        match.actual.name: match.expected.name
        for match in suggested
        if match.actual not in ambiguous and partners.get(match.actual) != match.expected
    }
    return matches, _summarize(matches), misplaced


def covers_tensor(parts: Iterable[Part], source: Source) -> bool:
    """Return whether some parts of the tensor `source` together include all of its elements."""
    views = [part.view for part in parts]
    if WHOLE in views:
        return True
    if len({view.axis for view in views}) != 1:
        return False
    taken = [view.indices(source.shape) for view in views if view.run is not None]
    return bool(taken) and np.unique(np.concatenate(taken)).size == source.shape[views[0].axis]


def _drop_overlaps(matches: Iterable[Match], actual: Mapping[str, Source]) -> list[Match]:
    """Drop each match whose part of actual overlaps that of an earlier match."""
    kept = []
    used_views: dict[str, list[View]] = defaultdict(list)
    for match in matches:
        name, view = match.actual
        if not any(view.overlaps(used, actual[name].shape) for used in used_views[name]):
            kept.append(match)
            used_views[name].append(view)
    return kept


def _drop_rival_claims(matches: Sequence[Match]) -> list[Match]:
    """Where several matches claim one part of expected, keep the one with the commonest pattern."""
    claims = Counter(match.expected for match in matches)
    pattern_counts = Counter(map(_pattern_of, matches))
    dropped = set()
    for match in sorted(matches, key=lambda match: pattern_counts[_pattern_of(match)]):
        if claims[match.expected] > 1:
            claims[match.expected] -= 1
            dropped.add(match)
    return [match for match in matches if match not in dropped]


def _summarize(matches: Iterable[Match]) -> list[Pattern]:
    """Return the patterns with their counts of matches. A lone match keeps its real names."""
    by_pattern = defaultdict(list)
    for match in matches:
        by_pattern[_pattern_of(match)].append(match)
    return [
        pattern._replace(tensor_count=len(group)) if len(group) > 1 else Pattern(*group[0], 0, 1)
        for pattern, group in by_pattern.items()
    ]


def _predict_all_layers(matches: Iterable[Match], actual_names: Iterable[str]) -> Iterator[Match]:
    """Yield, for every layer, the match that the pattern of most layers predicts.

    The patterns with the most matches behind them come first.
    """
    by_role: dict[Part, list[Match]] = defaultdict(list)
    for match in matches:
        role, _ = split_layer(match.actual.name)
        by_role[match.actual._replace(name=role)].append(match)
    names_by_role: dict[str, list[str]] = defaultdict(list)
    for name in actual_names:
        names_by_role[split_layer(name)[0]].append(name)
    for part, group in sorted(by_role.items(), key=lambda item: -len(item[1])):
        pattern = _elect_pattern(group)
        if pattern is not None and "*" in pattern.expected.name:
            yield from (_instantiate(pattern, name) for name in names_by_role[part.name])


def _elect_pattern(group: list[Match]) -> Pattern | None:
    """Return the pattern that most of one role's matches follow, or None if there is none.

    In a tie, the pattern that keeps the layer numbers wins.
    """
    votes = Counter(map(_pattern_of, group))
    pattern = max(votes, key=lambda candidate: (votes[candidate], candidate.shift == 0))
    if (shift := _find_common_shift(group)) is not None:
        return pattern._replace(shift=shift)
    # Layers that are numbered in another way, such as by stage, give no pattern a majority.
    margin = 2 * votes[pattern] - len(group)
    return pattern if margin > 0 or (margin == 0 and pattern.shift == 0) else None


def _find_common_shift(group: list[Match]) -> int | None:
    """Return the offset between the two sides' sorted layer numbers, if it is the same for all.

    Then both sides number the same layers, and any other order, such as the reverse, is a mistake.
    """
    actual = [split_layer(match.actual.name) for match in group]
    expected = [split_layer(match.expected.name) for match in group]
    actual_layers = sorted(layer for _, layer in actual if layer is not None)
    expected_layers = sorted(layer for _, layer in expected if layer is not None)
    has_one_role = len({role for role, _ in expected}) == 1
    if not has_one_role or not len(actual_layers) == len(expected_layers) > 1:
        return None
    shifts = {other - own for own, other in zip(actual_layers, expected_layers, strict=True)}
    return shifts.pop() if len(shifts) == 1 else None


def _pattern_of(match: Match) -> Pattern:
    """Return a match with its layer numbers replaced by stars."""
    actual_role, actual_layer = split_layer(match.actual.name)
    expected_role, expected_layer = split_layer(match.expected.name)
    actual = match.actual._replace(name=actual_role)
    if actual_layer is None or expected_layer is None:
        return Pattern(actual, match.expected, match.transform, 0)
    expected = match.expected._replace(name=expected_role)
    return Pattern(actual, expected, match.transform, expected_layer - actual_layer)


def _instantiate(pattern: Pattern, actual_name: str) -> Match:
    """Return the match that a pattern predicts for one tensor of actual."""
    layer = (split_layer(actual_name)[1] or 0) + pattern.shift
    expected_name = pattern.expected.name.replace("*", str(layer), 1)
    return Match(
        pattern.actual._replace(name=actual_name),
        pattern.expected._replace(name=expected_name),
        pattern.transform,
    )
