"""Testing guesses of the form "actual holds expected's values, taken from other positions"."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorprint import nditer
from tensorprint.diagnosis.answers import (
    REFUTED,
    Answer,
    Hypothesis,
    refuted_if,
)
from tensorprint.diagnosis.evidence import (
    FEWEST_MISMATCHES,
    GLANCE,
    MOST,
    NEARLY_ALL,
    SIGNIFICANT,
    Evidence,
)
from tensorprint.diagnosis.sample import Sample, share
from tensorprint.dtypes import Array
from tensorprint.nditer import Shape

Origin = Callable[[Array], Array]  # positions in actual -> positions in expected, or -1 for none
MOST_AXES = 6  # that are searched, from the last: the guesses multiply with each
_MOST_VERIFIED = 6  # Each costs a look at every mismatch.
_AT_A_GLANCE = 0.85  # A true move holds for this share of a sample, even if only for nearly all.
_LEAST_COVERED = 0.3  # of the mismatches must have an origin: a shift by half leaves half without
_ALIKE = 0.05  # Even bfloat16 noise on top of a move changes its figures by less.
_LEAST_CHECKED = 0.02  # or, where finding the origins is what costs, this share


class Move(NamedTuple):
    kind: str
    statement: str
    expression: str
    origin: Origin
    facts: Mapping[str, Any] = {}
    freedom: float = 0  # the log of the number of maps that this one was picked from
    witnesses: Callable[[], Array] | None = None  # positions that tell it from its look-alike


def along(shape: Shape, axis: int, index_map: Callable[[Array], Array]) -> Origin:
    """The origin that maps the indices of one axis; a map outside the axis gives none."""
    stride, length = nditer.row_major_strides(shape)[axis], shape[axis]

    def origin(flat: Array) -> Array:
        index = flat // stride % length
        mapped = index_map(index)
        return np.where((mapped >= 0) & (mapped < length), flat + (mapped - index) * stride, -1)

    return origin


def chained(origins: Sequence[Origin]) -> Origin:
    def origin(flat: Array) -> Array:
        for step in origins:
            flat = np.where(flat < 0, -1, step(flat))
        return flat

    return origin


def transposed(view: Shape, order: Sequence[int]) -> Origin:
    """The origin of `expected.reshape(view).transpose(order)`, flattened."""
    strides = nditer.row_major_strides(view)

    def origin(flat: Array) -> Array:
        found = np.zeros_like(flat)
        for axis in reversed(order):
            if view[axis] > 1:
                flat, index = np.divmod(flat, view[axis])
                found += index * strides[axis]
        return found

    return origin


def best_move(evidence: Evidence, moves: Iterable[Move], *, partial: bool = False) -> Answer:
    """The first move that holds, unless a later one explains clearly more.

    With `partial`, the elements that a move gives no origin are unchecked rather than unexplained.
    """
    moves, probes = list(moves), evidence.probes
    if not moves:
        return REFUTED
    origins = np.stack([move.origin(probes.flat) for move in moves])
    values, covered = evidence.expected_at(np.maximum(origins, 0)), origins >= 0
    hits, tried = evidence.agrees(probes, values) & covered, covered.sum(axis=1)
    is_tried = tried >= min(FEWEST_MISMATCHES, probes.size)
    promising = np.flatnonzero((hits.sum(axis=1) >= MOST * tried) & is_tried)
    best: Hypothesis | None = None
    for nth in sorted(sorted(promising, key=lambda n: -hits[n].sum())[:_MOST_VERIFIED]):
        claim = _verified(evidence, moves[nth], math.log(len(moves)), partial)
        if claim is not None and (best is None or _clearly_better(claim, best)):
            best = claim
            if best.explained.all() and not best.is_local:
                break
    if best is not None:
        return best
    resembling = (hits | evidence.resembles(probes, values) & covered).sum(axis=1)
    return refuted_if(not ((resembling >= MOST * tried) & is_tried).any())


def _clearly_better(claim: Hypothesis, other: Hypothesis) -> bool:
    if claim.is_local != other.is_local:
        return other.is_local
    left, other_left = np.count_nonzero(~claim.explained), np.count_nonzero(~other.explained)
    return bool(left * 2 < other_left - 1)


def _verified(evidence: Evidence, move: Move, freedom: float, partial: bool) -> Hypothesis | None:
    def tested(cloud: Sample) -> tuple[Array, Array]:
        origins = move.origin(cloud.flat)
        covered = origins >= 0
        if not cloud.size:
            return covered, covered
        return evidence.agrees(cloud, evidence.expected_at(origins.clip(0))) & covered, covered

    def holds(cloud: Sample) -> Array:
        agrees, covered = tested(cloud)
        return agrees | ~covered if partial else agrees

    if move.witnesses and share(holds(evidence.cloud(move.witnesses()))) < NEARLY_ALL:
        return None
    least_covered = _LEAST_CHECKED if partial else _LEAST_COVERED
    for cloud, needed in (
        (evidence.wrong.thinned(GLANCE), _AT_A_GLANCE),
        (evidence.wrong, NEARLY_ALL),
    ):
        explained, covered = tested(cloud)
        if share(explained[covered]) < needed or share(covered) < least_covered:
            return None
    holds_right, covered_right = tested(evidence.right)
    is_certain = evidence.is_small_and_distinct and explained.all() and holds_right.all()
    odds = SIGNIFICANT + freedom + move.freedom
    if not is_certain and evidence.surprise(int(explained.sum())) < odds:
        return None
    return Hypothesis(
        move.kind, move.statement, holds, explained | ~covered if partial else explained,
        move.facts, move.expression,
        is_local=evidence.is_local(holds_right[covered_right]), is_sampled=partial and not covered.all(),
    )  # fmt: skip


def could_be_moved(evidence: Evidence) -> bool:
    """Whether the figures that no order changes are alike on both sides. It gates costly searches."""
    actual, expected, norms = (
        evidence.outcome.actual,
        evidence.outcome.expected,
        evidence.outcome.norms,
    )
    if actual.min is None or expected.min is None:
        return False
    slack = _ALIKE * max(abs(expected.min), abs(expected.max))
    if abs(actual.min - expected.min) > slack or abs(actual.max - expected.max) > slack:
        return False
    # Moving NaN and inf changes which pairs the norms are of.
    is_finite = not (expected.nans or expected.infs)
    return not is_finite or bool(
        abs(norms.actual - norms.expected) * round(1 / _ALIKE) <= norms.expected
    )
