"""Detect a shift along one axis, several axes, or in row-major order, with or without wraparound.

A "line" is the elements along one axis, or the whole tensor flattened. A value's "origin" is where
expected has it. The "trial" is a dozen mismatches, and each of them "votes" for the step counts
that would give it its value.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from tensorprint import dtypes, nditer
from tensorprint.diagnosis.answers import Answer, Hypothesis, Untested
from tensorprint.diagnosis.evidence import Evidence
from tensorprint.diagnosis.explanations.moves import Shift
from tensorprint.diagnosis.fitting.index_maps import map_shift
from tensorprint.diagnosis.fitting.moves import Guess, choose_move
from tensorprint.diagnosis.reader import EXPECTED
from tensorprint.diagnosis.sample import Sample
from tensorprint.diagnosis.thresholds import MAX_AXES, SMALL_SAMPLE
from tensorprint.dtypes import Array
from tensorprint.nditer import Shape

_NEAR_REACH = 4096  # In a large tensor, `detect` looks for shifts of up to this many steps.
_MAX_VOTED_STEPS = 1024  # The whole trial votes on at most this many candidate step counts,
_MAX_VOTED_AFTER_SCAN = 8192  # or on this many after a scan of a whole line.
# The comparison's rule is slow, so it tests only the nearest candidates: about one in this many.
_PRESELECTION = 16
_FINALISTS = 3
# This share of the trial must vote for a step count. A shift by half or on two axes loses many.
_MIN_VOTES = 1 / 3
_DIAGONAL_STEPS = (1, -1, 2, -2)
_SCAN_BLOCK = 2**18  # elements that are read at a time, to find a value anywhere on a line
_MIN_TRIAL_TO_REFUTE = 6  # Fewer mismatches could all lie in the part that was shifted in.


class _Line(NamedTuple):
    """A direction in which values may have moved: an axis of the tensor, or row-major order."""

    axis: int | None
    length: int
    stride: int


def detect(evidence: Evidence) -> Answer:
    """Test for a shift by any number of steps in a small tensor, or by a few thousand in a large."""
    steps_by_line = {line: _find_near_steps(evidence, line) for line in _list_lines(evidence)}
    guesses = [
        guess
        for line, steps in steps_by_line.items()
        for guess in _guess_on_line(evidence, line, steps)
    ]
    for axes in itertools.pairwise(evidence.long_axes[-3:]):
        for diagonal in itertools.product(_DIAGONAL_STEPS, repeat=2):
            guesses += _guess_shift(evidence, axes, diagonal)
    answer = choose_move(evidence, guesses)
    if isinstance(answer, Hypothesis):
        return answer
    if not evidence.is_exhaustive:
        return Untested.TOO_COSTLY
    # For most elements, any shift is a shift in row-major order, and all of those were tried.
    if evidence.trial.size < _MIN_TRIAL_TO_REFUTE or any(steps_by_line.values()):
        return Untested.INCONCLUSIVE
    return answer


def detect_long_roll(evidence: Evidence) -> Answer:
    """Test for a roll by any number of steps in a large tensor. This reads whole lines."""
    if evidence.is_exhaustive:
        return Untested.NOT_APPLICABLE
    longest = _SCAN_BLOCK if evidence.reader.reads_a_device else evidence.size
    guesses = [
        guess
        for line in _list_lines(evidence)
        if 2 * _NEAR_REACH < line.length <= longest
        for guess in _guess_on_line(evidence, line, _scan_for_steps(evidence, line))
    ]
    return choose_move(evidence, guesses)


def _list_lines(evidence: Evidence) -> list[_Line]:
    lines = [
        _Line(axis, evidence.shape[axis], evidence.strides[axis])
        for axis in evidence.long_axes[-MAX_AXES:]
    ]
    if len(evidence.long_axes) > 1:
        lines.append(_Line(None, evidence.size, 1))
    return lines


def _read_origins(evidence: Evidence, line: _Line, sample: Sample, steps: Array) -> Array:
    """Return the value that each element would hold after a shift, one row per step count."""
    positions = sample.positions[:, None]  # NumPy is quicker if the long axis of steps is last.
    index = positions // line.stride % line.length
    origin = index - steps
    origin[origin < 0] += line.length  # This is quicker than a remainder.
    origin[origin >= line.length] -= line.length
    return evidence.expected_at(origin * line.stride + (positions - index * line.stride)).T


def _find_near_steps(evidence: Evidence, line: _Line) -> list[int]:
    """Return likely step counts, from where expected's lines hold two of actual's wrong values."""
    reach = line.length // 2 if evidence.is_exhaustive else min(line.length // 2, _NEAR_REACH)
    steps = np.arange(-min(reach, (line.length - 1) // 2), reach + 1)
    steps[steps == 0] = line.length // 2  # Swapped halves are tried however long the line is.
    middle = evidence.trial.size // 2
    seekers = evidence.trial.select(slice(max(middle - 1, 0), middle + 1))
    values = _read_origins(evidence, line, seekers, steps)
    if steps.size > _MAX_VOTED_STEPS:
        is_near = np.zeros(steps.size, bool)
        for column, value in zip(dtypes.widen(values).T, seekers.actual.tolist(), strict=True):
            distances = np.abs(column - value)
            limit = np.sort(distances[::_PRESELECTION])[steps.size // _PRESELECTION**2]
            is_near |= ~(distances > limit)
        steps, values = steps[is_near], values[is_near]
    candidates = steps[evidence.agrees(seekers, values).any(axis=1)]
    return _vote_on_steps(evidence, line, nditer.sorted_unique(candidates), _MAX_VOTED_STEPS)


def _scan_for_steps(evidence: Evidence, line: _Line) -> list[int]:
    """Return likely step counts, from a scan of a whole line of expected for one wrong value."""
    seeker, second = evidence.trial.select(slice(1)), evidence.trial.select(slice(-1, None))
    position, value = int(seeker.positions[0]), seeker.actual[0].item()
    index = position // line.stride % line.length
    candidates = []
    for start in range(0, line.length, _SCAN_BLOCK):
        run = range(start, min(start + _SCAN_BLOCK, line.length))
        values = evidence.reader.read(EXPECTED, _list_regions(evidence.shape, line, position, run))
        is_near = np.abs(dtypes.widen(values) - value) <= float(seeker.errors[0]) / _PRESELECTION
        near = np.flatnonzero(is_near)
        near = near[evidence.agrees(seeker, values[near, None])[:, 0]]
        half = line.length // 2
        steps = (index - start - near + half) % line.length - half
        fits_second = evidence.agrees(second, _read_origins(evidence, line, second, steps))
        candidates.append(steps[fits_second[:, 0]])
    return _vote_on_steps(evidence, line, np.concatenate(candidates), _MAX_VOTED_AFTER_SCAN)


def _list_regions(shape: Shape, line: _Line, position: int, run: range) -> list[nditer.Region]:
    """Return the regions that hold a run of indices of the line through a position."""
    if line.axis is None:
        return list(nditer.split_range(shape, run))
    region = [slice(index, index + 1) for index in nditer.unravel(position, shape)]
    region[line.axis] = slice(run.start, run.stop)
    return [tuple(region)]


def _vote_on_steps(evidence: Evidence, line: _Line, steps: Array, limit: int) -> list[int]:
    """Return the few step counts that fit most of the trial, among the `limit` shortest."""
    if not steps.size:
        return []
    trial = evidence.trial
    steps = steps[np.argsort(np.abs(steps), kind="stable")[:limit]]
    votes = evidence.agrees(trial, _read_origins(evidence, line, trial, steps)).sum(axis=1)
    finalists = np.argsort(-votes, kind="stable")[:_FINALISTS]
    return [int(steps[index]) for index in finalists if votes[index] >= _MIN_VOTES * trial.size]


def _guess_on_line(evidence: Evidence, line: _Line, step_counts: list[int]) -> Iterator[Guess]:
    """Yield guesses for each step count. A flat shift is also tried as a shift of several axes."""
    for steps in step_counts:
        yield from _guess_shift(evidence, None if line.axis is None else (line.axis,), (steps,))
    if line.axis is None:
        for steps in step_counts:
            steps_by_axis = _split_flat_steps(evidence, steps)
            if len(steps_by_axis) > 1:
                yield from _guess_shift(
                    evidence, tuple(steps_by_axis), tuple(steps_by_axis.values())
                )


def _split_flat_steps(evidence: Evidence, flat_steps: int) -> dict[int, int]:
    """Return the shortest step count on each axis that adds up to a shift in row-major order."""
    steps_by_axis = {}
    for axis in reversed(evidence.long_axes):
        half = evidence.shape[axis] // 2
        flat_steps, remainder = divmod(flat_steps + half, evidence.shape[axis])
        if remainder != half:
            steps_by_axis[axis] = remainder - half
    return dict(sorted(steps_by_axis.items()))


def _guess_shift(
    evidence: Evidence, axes: tuple[int, ...] | None, steps: tuple[int, ...]
) -> list[Guess]:
    """Return the guesses that a shift wraps round and that it does not."""
    view = (evidence.size,) if axes is None else evidence.shape
    steps_by_axis = dict(zip(axes or (0,), steps, strict=True))
    log_choices = math.log(math.prod(view[axis] for axis in steps_by_axis))
    rolled = map_shift(view, steps_by_axis, wraps=True)
    list_wrapped = functools.partial(_list_wrapped_positions, evidence, view, steps_by_axis)
    return [
        Guess("shifted", Shift(axes, steps, wraps=True), rolled, log_choices, list_wrapped),
        Guess(
            "shifted", Shift(axes, steps, wraps=False), rolled._replace(wraps=False), log_choices
        ),
    ]


def _list_wrapped_positions(evidence: Evidence, view: Shape, steps: Mapping[int, int]) -> Array:
    """Return some positions in the strip that a roll wraps round.

    Only there does a roll differ from a shift that does not wrap.
    """
    positions = evidence.failing.thin(SMALL_SAMPLE // 4).positions
    strides = nditer.row_major_strides(view)
    strips = []
    for axis, step_count in steps.items():
        index = positions // strides[axis] % view[axis]
        in_strip = (index % abs(step_count) + min(step_count, 0)) % view[axis]
        strips.append(positions + (in_strip - index) * strides[axis])
    return nditer.sorted_unique(*strips)
