"""Moved by k along an axis, along two, or in flat order, with or without wrap-round."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping

import numpy as np

from tensorprint import dtypes, nditer
from tensorprint.diagnosis import words
from tensorprint.diagnosis.evidence import Claim, Cloud, Evidence
from tensorprint.diagnosis.moves import Move, Origin, along, best_move, chained
from tensorprint.dtypes import Array
from tensorprint.nditer import Shape

_REACH = 4096  # the largest shift that is looked for in a large tensor
_FEW_STEPS = 1024
_DIAGONAL_STEPS = (1, -1, 2, -2)


def detect(evidence: Evidence) -> Claim | None:
    shape, axes = evidence.shape, evidence.long_axes
    moves = []
    for axis in axes[-6:]:
        for step in _likely_steps(evidence, shape, axis):
            moves += _moves(shape, {axis: step}, flat=False)
    if len(axes) > 1:
        for step in _likely_steps(evidence, (evidence.size,), 0):
            moves += _moves((evidence.size,), {0: step}, flat=True)
        for pair in itertools.pairwise(axes[-3:]):
            for steps in itertools.product(_DIAGONAL_STEPS, repeat=2):
                moves += _moves(shape, dict(zip(pair, steps, strict=True)), flat=False)
    return best_move(evidence, moves)


def _likely_steps(evidence: Evidence, shape: Shape, axis: int) -> list[int]:
    """Find a few wrong values on their own line of expected; keep the steps that suit the most."""
    length, stride, probes = shape[axis], nditer.row_major_strides(shape)[axis], evidence.probes
    reach = min(length // 2, evidence.size if evidence.is_exhaustive else _REACH)
    steps = np.arange(-min(reach, (length - 1) // 2), reach + 1)
    steps[steps == 0] = length // 2  # Swapped halves, however long the axis.

    def moved_from(cloud: Cloud, candidates: Array) -> Array:
        index = cloud.flat // stride % length
        before = index - candidates[:, None]
        before[before < 0] += length
        before[before >= length] -= length
        return evidence.expected_at(before * stride + (cloud.flat - index * stride))

    def suiting(probe: Cloud) -> Array:
        values = moved_from(probe, steps)
        near = np.arange(steps.size)
        if steps.size > _FEW_STEPS:  # The rule is slow, and most are plainly far off.
            distances = np.abs(dtypes.widen(values[:, 0]) - probe.a[0].item())
            near = np.flatnonzero(~(distances > np.sort(distances[::16])[steps.size // 256]))
        return steps[near[evidence.agrees(probe, values[near])[:, 0]]]

    middle = probes.size // 2
    chosen = range(max(middle - 1, 0), middle + 1)
    steps = nditer.distinct(*(suiting(probes.subset(slice(n, n + 1))) for n in chosen))
    steps = steps[np.argsort(np.abs(steps), kind="stable")[:_FEW_STEPS]]
    if not steps.size:
        return []
    votes = evidence.agrees(probes, moved_from(probes, steps)).sum(axis=1)
    ranked = np.argsort(-votes, kind="stable")[:3]
    return [int(steps[nth]) for nth in ranked if votes[nth] * 3 >= probes.size]


def _moves(shape: Shape, steps: Mapping[int, int], *, flat: bool) -> list[Move]:
    def origin(axis: int, step: int, wraps: bool) -> Origin:
        return along(
            shape, axis, lambda index: (index - step) % shape[axis] if wraps else index - step
        )

    def cut(sign: int) -> str:
        ends = {
            axis: f"{sign * k}:" if sign * k > 0 else f":{sign * k}" for axis, k in steps.items()
        }
        return ".ravel()" * flat + words.subscript(ends, len(shape))

    amount, axes = (
        tuple(each) if len(steps) > 1 else next(iter(each)) for each in (steps.values(), steps)
    )
    way = "in flat order" if flat else f"along {words.axes_text(steps)}"
    rolled = f"np.roll(expected, {amount}{'' if flat else f', axis={axes}'})"
    halves = ", so its halves are swapped" * all(2 * k == shape[axis] for axis, k in steps.items())
    opening = f"actual is expected shifted by {amount} {way}"
    statements = {
        False: f"{opening}: actual{cut(1)} ≈ expected{cut(-1)}",
        True: f"{opening} with wrap-round{halves}: actual ≈ {rolled}",
    }
    freedom = math.log(math.prod(shape[axis] for axis in steps))
    return [
        Move(
            "shifted",
            statement,
            chained([origin(axis, k, wraps) for axis, k in steps.items()]),
            freedom,
        )
        for wraps, statement in statements.items()
    ]
