"""Pairing by value the leaves that names have left over."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tensorprint import trees
from tensorprint.comparison.bounds import allowance, own_rounding, reach
from tensorprint.comparison.by_value.allowances import allowances
from tensorprint.comparison.by_value.patterns import Pattern, is_covered, mapped
from tensorprint.comparison.by_value.weights import Part
from tensorprint.comparison.pairing import TreeMatch
from tensorprint.comparison.rules import Rule
from tensorprint.sources.base import Source
from tensorprint.sources.resolve import as_source, is_tensor


class ByValue(NamedTuple):
    paired: TreeMatch
    # For the leaves whose dtypes need not agree: any default of their own.
    rules: dict[str, Rule | None]
    patterns: tuple[Pattern, ...] = ()
    misplaced: Mapping[
        str, str
    ] = {}  # tensors that break their pattern, and whose values they have


def pair_by_value(actual: object, expected: object, named: TreeMatch) -> ByValue:
    sides = [
        {
            path: as_source(leaf)
            for path, leaf in trees.leaves(tree, is_tensor, objects=True).items()
            if is_tensor(leaf)
        }
        for tree in (actual, expected)
    ]
    lonely = [
        _under(tree, paths)
        for tree, paths in ((actual, named.only_in_actual), (expected, named.only_in_expected))
    ]
    ours, theirs = (
        {name: side[name] for name in names if name in side}
        for side, names in zip(sides, lonely, strict=True)
    )
    found, patterns, misplaced = mapped(ours, theirs)
    leaves, rules = dict(named.leaves), dict[str, Rule | None]()
    for path, both in named.leaves.items():
        sources = [as_source(each) for each in both if is_tensor(each)]
        if len(sources) == 2:
            bounds = [allowance(own, reach(other)) for own, other in (sources, sources[::-1])]
            if rule := own_rounding(sources, bounds):
                rules[path] = rule
    allowed = allowances(found, ours, theirs)
    place = {name: nth for nth, name in enumerate(ours)}
    for match in sorted(
        found, key=lambda match: (place[match.actual.name], (match.actual.view.run or [0])[0])
    ):
        left = match.actual.of(ours)
        right = match.transform.of(match.expected.of(theirs), left.shape)
        path = match.actual.name + match.actual.view.subscript()
        leaves[path] = left, right
        rules[path] = own_rounding([left, right], allowed[match])
    left_over = (
        _uncovered(names, side, parts)
        for names, side, parts in zip(
            lonely,
            (ours, theirs),
            ([m.actual for m in found], [m.expected for m in found]),
            strict=True,
        )
    )
    return ByValue(
        TreeMatch(leaves, next(left_over), next(left_over), named.unread),
        rules,
        tuple(patterns),
        misplaced,
    )


def _under(tree: object, paths: Sequence[str]) -> list[str]:
    """Each leaf at or below those paths; or the path itself, where it has none."""
    wanted, found, used = set(paths), [], set()
    is_nested = not _is_flat(tree)
    for leaf in trees.leaves(tree, is_tensor, objects=True):
        starts = {leaf, "(root)", *(leaf[: end.start()] for end in re.finditer(r"[.[]", leaf))}
        found += [leaf] if leaf in wanted or (starts & wanted and is_nested) else []
        used |= starts
    return found + [path for path in paths if path not in used]


def _is_flat(tree: object) -> bool:
    return all(map(is_tensor, (trees.children(tree, is_tensor) or {}).values()))


def _uncovered(
    names: Sequence[str], tensors: Mapping[str, Source], parts: Sequence[Part]
) -> list[str]:
    by_name = defaultdict(list)
    for part in parts:
        by_name[part.name].append(part)
    return [
        name
        for name in names
        if name not in by_name or not is_covered(by_name[name], tensors[name])
    ]
