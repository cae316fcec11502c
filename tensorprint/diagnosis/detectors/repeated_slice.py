"""Detect one slice that is copied across an axis along which expected varies."""

from __future__ import annotations

import functools

import numpy as np

from tensorprint.diagnosis.answers import (
    REFUTED,
    Answer,
    Hypothesis,
    NoHypothesis,
    Untested,
    combine_answers,
)
from tensorprint.diagnosis.evidence import Evidence
from tensorprint.diagnosis.explanations.moves import RepeatedSlice
from tensorprint.diagnosis.reader import ACTUAL
from tensorprint.diagnosis.sample import Sample, most_common, share, to_double
from tensorprint.diagnosis.thresholds import MIN_LOG_ODDS, MOST, NEARLY_ALL, SMALL_SAMPLE
from tensorprint.dtypes import Array

_ONE_VALUE_SHARE = 0.9  # If this share of the mismatches hold one value, it repeats along any axis.
_MAX_AXES = 8
_MAX_LINE_LENGTH = 1024  # Reading longer lines is not worth its time, as it can find no cause.


def detect(evidence: Evidence) -> Answer:
    """Test whether every slice of some axis of actual is a copy of its first slice."""
    failing, trial = evidence.failing.thin(SMALL_SAMPLE), evidence.trial
    if most_common(failing.actual)[1] > _ONE_VALUE_SHARE * failing.size:
        return Untested.INCONCLUSIVE
    axes = evidence.long_axes[-_MAX_AXES:]
    in_first_slices = np.array([_move_to_slice(evidence, trial, axis, 0) for axis in axes])
    hits = evidence.agrees(trial, evidence.reader.take(ACTUAL, in_first_slices)).sum(axis=1)
    promising = [axis for axis, count in zip(axes, hits, strict=True) if count >= MOST * trial.size]
    return combine_answers(*(_verify_axis(evidence, axis) for axis in promising))


def refute_any_copy(evidence: Evidence) -> NoHypothesis:
    """Try to rule out that a slice was copied to only some others. This never finds a cause.

    A copied element equals another element of actual whose index differs on just one axis. So
    copies are ruled out if, on every axis, most of the mismatches tried have no such twin.
    """
    trial = evidence.trial
    if max(evidence.shape) > _MAX_LINE_LENGTH:
        return Untested.TOO_COSTLY
    nearest = []
    for axis in evidence.long_axes:
        length, index = evidence.shape[axis], trial.coordinates[axis]
        others = (index + np.arange(1, length)[:, None]) % length
        values = evidence.reader.take(
            ACTUAL, trial.positions + (others - index) * evidence.strides[axis]
        )
        distances = np.fmin(np.abs(to_double(values) - trial.actual), np.inf)  # NaN is far.
        nearest.append(values[distances.argmin(axis=0), np.arange(trial.size)])
    copied_counts = evidence.passes(trial, np.array(nearest)).sum(axis=1)
    return Untested.INCONCLUSIVE if 2 * copied_counts.max() >= trial.size else REFUTED


def _move_to_slice(evidence: Evidence, sample: Sample, axis: int, index: int) -> Array:
    """Return the positions of a sample's elements with their index on one axis replaced."""
    positions: Array = (
        sample.positions + (index - sample.coordinates[axis]) * evidence.strides[axis]
    )
    return positions


def _equals_first_slice(evidence: Evidence, axis: int, sample: Sample) -> Array:
    if not sample.size:
        return np.zeros(0, bool)
    first = evidence.reader.take(ACTUAL, _move_to_slice(evidence, sample, axis, 0))
    return evidence.agrees(sample, first)


def _verify_axis(evidence: Evidence, axis: int) -> Answer:
    """Return a hypothesis if actual's slices along `axis` equal the first and expected's do not."""
    holds = functools.partial(_equals_first_slice, evidence, axis)
    explained = holds(evidence.failing)
    copies = explained[evidence.failing.coordinates[axis] > 0]
    if share(copies) < NEARLY_ALL or share(holds(evidence.passing)) < NEARLY_ALL:
        return Untested.INCONCLUSIVE
    log_odds = evidence.log_odds_of_matches(int(np.count_nonzero(copies)), side=ACTUAL)
    if log_odds < MIN_LOG_ODDS or not _expected_varies(evidence, axis):
        return Untested.INCONCLUSIVE
    return Hypothesis(
        "repeated", RepeatedSlice(axis, _find_origin(evidence, axis)), holds, explained
    )


def _expected_varies(evidence: Evidence, axis: int) -> bool:
    failing = evidence.failing.thin(SMALL_SAMPLE)
    later = failing.select(failing.coordinates[axis] > 0)
    first = evidence.expected_at(_move_to_slice(evidence, later, axis, 0))
    return share(first != later.stored[1]) > 1 / 2


def _find_origin(evidence: Evidence, axis: int) -> int | None:
    """Return the slice of expected that was copied: the first, the last, or the one that passes."""
    failing = evidence.failing.thin(2 * SMALL_SAMPLE)
    candidates = [0, evidence.shape[axis] - 1]
    if evidence.passing.size:
        passing_index, _ = most_common(evidence.passing.coordinates[axis])
        candidates.append(int(passing_index.real))
    for index in candidates:
        predicted = evidence.expected_at(_move_to_slice(evidence, failing, axis, index))
        if share(evidence.agrees(failing, predicted)) >= NEARLY_ALL:
            return index
    return None
