"""Pairing by value the leaves of two trees that their names left unpaired."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from tensorprint import trees
from tensorprint.comparison.bounds import largest_original, rounding_bounds, rounding_rule
from tensorprint.comparison.by_value.match import Match, Part
from tensorprint.comparison.by_value.patterns import Pattern, covers_tensor, match_checkpoints
from tensorprint.comparison.by_value.tolerances import find_error_bounds
from tensorprint.comparison.pairing import TreeMatch
from tensorprint.comparison.rules import Rule
from tensorprint.sources.base import Source
from tensorprint.sources.resolve import as_source, is_tensor


class ByValue(NamedTuple):
    """The result of pairing two trees by name and then by value."""

    paired: TreeMatch
    # The keys are the leaves whose dtypes need not agree. A quantised leaf has a default rule that
    # allows for its format's rounding, and any other has None.
    rules: dict[str, Rule | None]
    patterns: tuple[Pattern, ...] = ()
    # For each tensor of actual that breaks its pattern: the tensor of expected that it resembles.
    misplaced: Mapping[str, str] = {}


def pair_by_value(actual: object, expected: object, named: TreeMatch) -> ByValue:
    """Extend `named`, the pairing of two trees by name, with matches among the leaves left over."""
    actual_names, actual_tensors = _find_unpaired(actual, named.only_in_actual)
    expected_names, expected_tensors = _find_unpaired(expected, named.only_in_expected)
    matches, patterns, misplaced = match_checkpoints(actual_tensors, expected_tensors)
    leaves = dict(named.leaves)
    rules = _rules_for_quantised_leaves(named)
    bounds = find_error_bounds(matches, actual_tensors, expected_tensors)
    positions = {name: position for position, name in enumerate(actual_tensors)}

    def order_in_actual(match: Match) -> tuple[int, int]:
        run = match.actual.view.run
        return positions[match.actual.name], run.start if run else 0

    for match in sorted(matches, key=order_in_actual):
        left = match.actual.look_up(actual_tensors)
        right = match.transform.apply(match.expected.look_up(expected_tensors), left.shape)
        path = match.actual.name + match.actual.view.subscript()
        leaves[path] = left, right
        rules[path] = rounding_rule([left, right], bounds[match])
    paired = TreeMatch(
        leaves,
        _find_uncovered(actual_names, actual_tensors, (match.actual for match in matches)),
        _find_uncovered(expected_names, expected_tensors, (match.expected for match in matches)),
        named.unread,
    )
    return ByValue(paired, rules, tuple(patterns), misplaced)


def _rules_for_quantised_leaves(named: TreeMatch) -> dict[str, Rule | None]:
    """Return a rule that allows for the format's rounding, for each pair with a quantised side."""
    rules: dict[str, Rule | None] = {}
    for path, sides in named.leaves.items():
        if all(map(is_tensor, sides)):
            left, right = map(as_source, sides)
            bounds = [
                rounding_bounds(left, largest_original(right)),
                rounding_bounds(right, largest_original(left)),
            ]
            if rule := rounding_rule([left, right], bounds):
                rules[path] = rule
    return rules


def _find_unpaired(tree: object, paths: Sequence[str]) -> tuple[list[str], dict[str, Source]]:
    """Return the names of the leaves at or below `paths`, and the sources of those that are tensors.

    A path with no leaf below it is listed itself, so that it is still reported as unpaired.
    """
    leaves = trees.leaves(tree, is_tensor, objects=True)
    wanted = set(paths)
    # In a flat dict, a dot is just a character: "fc.bias" does not lie below "fc".
    is_flat = all(map(is_tensor, (trees.children(tree, is_tensor) or {}).values()))
    names = []
    with_leaves: set[str] = set()
    for name in leaves:
        ancestors = {name, "(root)", *(name[: mark.start()] for mark in re.finditer(r"[.[]", name))}
        if name in wanted or (ancestors & wanted and not is_flat):
            names.append(name)
        with_leaves |= ancestors
    tensors = {name: as_source(leaves[name]) for name in names if is_tensor(leaves[name])}
    return names + [path for path in paths if path not in with_leaves], tensors


def _find_uncovered(
    names: Sequence[str], tensors: Mapping[str, Source], matched: Iterable[Part]
) -> list[str]:
    """Return the names whose tensors are not covered completely by the parts that were matched."""
    parts = defaultdict(list)
    for part in matched:
        parts[part.name].append(part)
    return [
        name for name in names if name not in parts or not covers_tensor(parts[name], tensors[name])
    ]
