"""Testing guesses of the form "actual holds expected's values, taken from other positions"."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tensorprint import nditer
from tensorprint.diagnosis.evidence import NEARLY_ALL, SIGNIFICANT, Claim, Cloud, Evidence, share
from tensorprint.dtypes import Array
from tensorprint.nditer import Shape

Origin = Callable[[Array], Array]  # positions in actual -> positions in expected, or -1 for none
_MOST_VERIFIED = 6


class Move(NamedTuple):
    kind: str
    statement: str
    origin: Origin
    freedom: float = 0  # the log of the number of maps that this one was picked from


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


def best_move(evidence: Evidence, moves: Iterable[Move], *, partial: bool = False) -> Claim | None:
    """The first move that holds, unless a later one explains clearly more.

    With `partial`, the elements that a move gives no origin are unchecked rather than unexplained.
    """
    moves, probes = list(moves), evidence.probes
    if not moves:
        return None
    origins = np.stack([move.origin(probes.flat) for move in moves])
    hits = evidence.agrees(probes, evidence.expected_at(np.maximum(origins, 0))) & (origins >= 0)
    tried = (origins >= 0).sum(axis=1)
    promising = np.flatnonzero((hits.sum(axis=1) >= 0.7 * tried) & (tried >= min(3, probes.size)))
    best: Claim | None = None
    for nth in sorted(sorted(promising, key=lambda n: -hits[n].sum())[:_MOST_VERIFIED]):
        claim = _verified(evidence, moves[nth], math.log(len(moves)), partial)
        if claim is not None and (best is None or _clearly_better(claim, best)):
            best = claim
            if best.explained.all() and not best.is_local:
                break
    return best


def _clearly_better(claim: Claim, other: Claim) -> bool:
    if claim.is_local != other.is_local:
        return other.is_local
    left, other_left = np.count_nonzero(~claim.explained), np.count_nonzero(~other.explained)
    return bool(left * 2 < other_left - 1)


def _holds(evidence: Evidence, cloud: Cloud, move: Move) -> tuple[Array, Array]:
    origins = move.origin(cloud.flat)
    covered = origins >= 0
    if not cloud.size:
        return covered, covered
    return evidence.agrees(cloud, evidence.expected_at(np.maximum(origins, 0))) & covered, covered


def _verified(evidence: Evidence, move: Move, freedom: float, partial: bool) -> Claim | None:
    for cloud, needed in ((evidence.wrong.thinned(256), 0.85), (evidence.wrong, NEARLY_ALL)):
        explained, covered = _holds(evidence, cloud, move)
        if share(explained[covered]) < needed or share(covered) < (0.02 if partial else 0.3):
            return None
    if evidence.surprise(int(explained.sum())) < SIGNIFICANT + freedom + move.freedom:
        return None
    holds, covered_right = _holds(evidence, evidence.right, move)
    is_local = evidence.is_local(holds[covered_right])
    if partial and not covered.all():
        return Claim(move.kind, move.statement, explained | ~covered, is_local, is_sampled=True)
    return Claim(move.kind, move.statement, explained, is_local)
