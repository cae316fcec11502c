"""Moved by k along an axis, along several, or in flat order, with or without wrap-round."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping

import numpy as np

from tensorprint import dtypes, nditer
from tensorprint.diagnosis.answers import (
    BY_CHANCE,
    REFUTED,
    TOO_COSTLY,
    Answer,
    Hypothesis,
)
from tensorprint.diagnosis.evidence import (
    GLANCE,
    Evidence,
)
from tensorprint.diagnosis.fitting import words
from tensorprint.diagnosis.fitting.moves import (
    MOST_AXES,
    Move,
    Origin,
    along,
    best_move,
    chained,
    could_be_moved,
)
from tensorprint.diagnosis.reader import EXHAUSTIVE_SIZE
from tensorprint.diagnosis.sample import Sample
from tensorprint.dtypes import Array
from tensorprint.nditer import Shape

_REACH = 4096  # the largest shift that is looked for at first in a large tensor
_FEW_STEPS = 1024  # that every probe votes on
_NEAREST = 16  # Of many steps, only the nearest one in so many is put to the rule, which is slow.
_FINALISTS = 3
_VOTES = 1 / 3  # of the probes must suit a step: a shift by half, or along two axes, loses many
_DIAGONAL_STEPS = (1, -1, 2, -2)
_SCAN = 2**18  # elements that are read at a time, to find a value anywhere on a line
_FEWEST_PROBES = 6  # to refute it: fewer could all lie in what was shifted in


def detect(evidence: Evidence) -> Answer:
    steps = [(*line, _likely_steps(evidence, *line)) for line in _lines(evidence)]
    moves = [move for each in steps for move in _moves_on_line(evidence, *each)]
    for pair in itertools.pairwise(evidence.long_axes[-3:]):
        for both in itertools.product(_DIAGONAL_STEPS, repeat=2):
            moves += _moves(evidence, evidence.shape, dict(zip(pair, both, strict=True)))
    answer = best_move(evidence, moves)
    if isinstance(answer, Hypothesis):
        return answer
    if not evidence.is_exhaustive:
        return TOO_COSTLY
    # Any shift is one in flat order for most elements, and every such step was tried.
    is_clear = evidence.probes.size >= _FEWEST_PROBES and not any(found for *_, found in steps)
    return answer if is_clear else BY_CHANCE


def detect_far(evidence: Evidence) -> Answer:
    """A roll of any length in a large tensor. It scans whole lines, so it comes late."""
    if evidence.is_exhaustive or not could_be_moved(evidence):
        return REFUTED  # as far as this search goes: `detect` answers for the rest
    longest = _SCAN if evidence.reader.is_rationed else evidence.size
    lines = [(s, axis) for s, axis in _lines(evidence) if 2 * _REACH < s[axis] <= longest]
    found = (_moves_on_line(evidence, *line, _scanned_steps(evidence, *line)) for line in lines)
    return best_move(evidence, itertools.chain.from_iterable(found))


def _lines(evidence: Evidence) -> list[tuple[Shape, int]]:
    axes = evidence.long_axes
    flat = [((evidence.size,), 0)] if len(axes) > 1 else []
    return [*((evidence.shape, axis) for axis in axes[-MOST_AXES:]), *flat]


def _moved_from(evidence: Evidence, shape: Shape, axis: int, cloud: Sample, steps: Array) -> Array:
    length, stride = shape[axis], nditer.row_major_strides(shape)[axis]
    index = cloud.flat // stride % length
    before = index - steps[:, None]
    before[before < 0] += length
    before[before >= length] -= length
    return evidence.expected_at(before * stride + (cloud.flat - index * stride))


def _likely_steps(evidence: Evidence, shape: Shape, axis: int) -> list[int]:
    """Find two wrong values on their own line of expected; keep the steps that suit the most."""
    length, probes = shape[axis], evidence.probes
    reach = min(length // 2, evidence.size if evidence.is_exhaustive else _REACH)
    steps = np.arange(-min(reach, (length - 1) // 2), reach + 1)
    steps[steps == 0] = length // 2  # Swapped halves, however long the axis.

    def suiting(probe: Sample) -> Array:
        values, near = _moved_from(evidence, shape, axis, probe, steps), np.arange(steps.size)
        if steps.size > _FEW_STEPS:
            distances = np.abs(dtypes.widen(values[:, 0]) - probe.a[0].item())
            limit = np.sort(distances[::_NEAREST])[steps.size // _NEAREST**2]
            near = np.flatnonzero(~(distances > limit))
        return steps[near[evidence.agrees(probe, values[near])[:, 0]]]

    chosen = range(max(probes.size // 2 - 1, 0), probes.size // 2 + 1)
    found = nditer.distinct(*(suiting(probes.subset(slice(n, n + 1))) for n in chosen))
    return _elected(evidence, shape, axis, found)


def _scanned_steps(evidence: Evidence, shape: Shape, axis: int) -> list[int]:
    probe, second = evidence.probes.subset(slice(1)), evidence.probes.subset(slice(-1, None))
    length, index = shape[axis], nditer.unravel(int(probe.flat[0]), shape)
    found, value = [], probe.a[0].item()
    for start in range(0, length, _SCAN):
        run = range(start, min(start + _SCAN, length))
        line = [slice(n, n + 1) for n in index]
        line[axis] = slice(run.start, run.stop)
        regions = [tuple(line)] if shape == evidence.shape else nditer.boxes(evidence.shape, run)
        values = np.concatenate([evidence.reader.read(1, each).ravel() for each in regions])
        near = np.flatnonzero(
            np.abs(dtypes.widen(values) - value) <= abs(value - probe.e[0]) / _NEAREST
        )
        near = near[evidence.agrees(probe, values[near, None])[:, 0]]
        steps = (index[axis] - start - near + length // 2) % length - length // 2
        suits = evidence.agrees(second, _moved_from(evidence, shape, axis, second, steps))
        found.append(steps[suits[:, 0]])
    return _elected(evidence, shape, axis, np.concatenate(found), most=EXHAUSTIVE_SIZE // _NEAREST)


def _elected(
    evidence: Evidence, shape: Shape, axis: int, steps: Array, most: int = _FEW_STEPS
) -> list[int]:
    probes, steps = evidence.probes, steps[np.argsort(np.abs(steps), kind="stable")[:most]]
    if not steps.size:
        return []
    votes = evidence.agrees(probes, _moved_from(evidence, shape, axis, probes, steps)).sum(axis=1)
    ranked = np.argsort(-votes, kind="stable")[:_FINALISTS]
    return [int(steps[nth]) for nth in ranked if votes[nth] >= _VOTES * probes.size]


def _moves_on_line(evidence: Evidence, shape: Shape, axis: int, steps: list[int]) -> list[Move]:
    moves = [move for step in steps for move in _moves(evidence, shape, {axis: step})]
    for step in steps if shape != evidence.shape else ():  # It may stand for a step on each axis.
        parts = {}
        for each in reversed(evidence.long_axes):
            length = evidence.shape[each]
            step, rest = divmod(step + length // 2, length)
            parts[each] = rest - length // 2
        if len(parts := {each: parts[each] for each in sorted(parts) if parts[each]}) > 1:
            moves += _moves(evidence, evidence.shape, parts)
    return moves


def _moves(evidence: Evidence, shape: Shape, steps: Mapping[int, int]) -> list[Move]:
    """With wrap-round and without. Only the strip that wraps, which a sample misses, tells which."""
    is_flat, strides = shape != evidence.shape, nditer.row_major_strides(shape)

    def origin(axis: int, step: int, wraps: bool) -> Origin:
        return along(
            shape, axis, lambda index: (index - step) % shape[axis] if wraps else index - step
        )

    def cut(sign: int) -> str:
        ends = {a: f"{sign * k}:" if sign * k > 0 else f":{sign * k}" for a, k in steps.items()}
        return ".ravel()" * is_flat + words.subscript(ends, len(shape))

    def strip() -> Array:
        flat, parts = evidence.wrong.thinned(GLANCE // 4).flat, []
        for axis, step in steps.items():
            index = flat // strides[axis] % shape[axis]
            wrapped = (index % abs(step) + min(step, 0)) % shape[axis]
            parts.append(flat + (wrapped - index) * strides[axis])
        return nditer.distinct(*parts)

    amount, axes = (tuple(x) if len(steps) > 1 else next(iter(x)) for x in (steps.values(), steps))
    way = "in flat order" if is_flat else f"along {words.axes_text(steps)}"
    opening = f"actual is expected shifted by {amount} {way}"
    halves = ", so its halves are swapped" * all(2 * abs(k) == shape[a] for a, k in steps.items())
    rolled = f"actual ≈ np.roll(expected, {amount}{'' if is_flat else f', axis={axes}'})"
    variants = (
        (True, f"{opening} with wrap-round{halves}", rolled),
        (False, opening, f"actual{cut(1)} ≈ expected{cut(-1)}"),
    )
    facts = {"axes": None if is_flat else tuple(steps), "shifts": tuple(steps.values())}
    freedom = math.log(math.prod(shape[axis] for axis in steps))
    return [
        Move(
            "shifted", statement, expression, chained([origin(a, k, wraps) for a, k in steps.items()]),
            {**facts, "wraps": wraps}, freedom, strip if wraps else None,
        )
        for wraps, statement, expression in variants
    ]  # fmt: skip
