"""Cheap tests that say whether a family of detectors is worth running.

A precondition returns None to let the detector run, or else the answer to record in its place.
That answer is `REFUTED` only if the figures contradict the cause, and `SKIPPED` otherwise.

The "figures" are the statistics of each whole tensor: its extremes, its norm and its mean.
"""

from __future__ import annotations

import math

import numpy as np

from tensorprint.diagnosis.answers import REFUTED, NoHypothesis, Untested
from tensorprint.diagnosis.evidence import Evidence
from tensorprint.diagnosis.sample import median, share, to_double
from tensorprint.diagnosis.thresholds import MAX_AXES, SMALL_SAMPLE
from tensorprint.dtypes import Array

# A moved value errs about as much as neighbours differ. Errors this many times smaller are no move.
_SLIGHT_RATIO = 16
_NEIGHBOUR_SAMPLE = 64  # mismatches, which give a median to well within that ratio
_SHIFT_KEEPS = 0.25  # of the mismatches have their value in expected, even after a shift by half
_PERMUTATION_KEEPS = 0.6  # This is a little under the share that a guess needs to be verified.
_FIGURES_ALIKE = 0.05  # Even bfloat16 noise on top of a permutation changes the figures by less.
_SUM_ROUNDING = 1e-5  # of a sum of squares, if its blocks were added in float32 in another order
# The errors of a permutation sum to 0. Those of unrelated values sum to about their L2 norm, and
# noise that lets values still agree gives a fiftieth of that.
_ERROR_SUM = 0.15
_BIAS = 0.01  # of a value or a sum of values, which truncation to bfloat16 stays under
_HUGE_SIZE = 2**21  # Beyond this, reading a whole tensor costs more than the rest of diagnosis.


def check_copy_is_possible(evidence: Evidence) -> NoHypothesis | None:
    """Skip a detector of moved or copied values if the errors are too small for that."""
    if evidence.failing.size < 2:  # One mismatch shows no move, and may have no neighbours.
        return Untested.TOO_FEW
    if evidence.cached(errors_are_slight) and not figures_are_identical(evidence):
        return Untested.SKIPPED
    return None


def check_shift_is_possible(evidence: Evidence) -> NoHypothesis | None:
    """Skip the shift detector unless some mismatching values occur elsewhere in expected."""
    return check_copy_is_possible(evidence) or _check_values_occur(evidence, _SHIFT_KEEPS)


def check_permutation_is_possible(evidence: Evidence) -> NoHypothesis | None:
    """Skip a permutation detector unless most mismatching values occur elsewhere in expected."""
    return check_copy_is_possible(evidence) or _check_values_occur(evidence, _PERMUTATION_KEEPS)


def check_all_values_are_kept(evidence: Evidence) -> NoHypothesis | None:
    """Skip a costly search for a permutation of the whole tensor unless the figures allow one."""
    if not figures_are_alike(evidence):
        return Untested.SKIPPED
    return check_permutation_is_possible(evidence)


def check_scan_is_worthwhile(evidence: Evidence) -> NoHypothesis | None:
    """Skip a search that reads all of a huge tensor unless a permutation is almost certain."""
    if evidence.size > _HUGE_SIZE and not figures_are_identical(evidence):
        # Unrelated samples of one distribution have sums of squares that differ by about
        # 2 / sqrt(size), and extremes that differ by a few percent.
        tolerance = _ERROR_SUM * 2 / math.sqrt(evidence.size) + _SUM_ROUNDING
        if not (_norms_are_within(evidence, tolerance) and _extremes_are_within(evidence, _BIAS)):
            return Untested.SKIPPED
    return check_all_values_are_kept(evidence)


def errors_are_slight(evidence: Evidence) -> bool:
    """Return whether the errors are far smaller than the steps between neighbours on every axis."""
    failing = evidence.failing.thin(_NEIGHBOUR_SAMPLE)
    limit = _SLIGHT_RATIO * median(failing.errors)
    if not limit < 2 * evidence.typical_size:  # No need to read: neighbours seldom differ more.
        return False
    neighbours = []
    for axis in evidence.long_axes[-MAX_AXES:]:
        direction = np.where(failing.coordinates[axis] > 0, -1, 1)
        neighbours.append(failing.positions + direction * evidence.strides[axis])
    steps = np.abs(to_double(evidence.expected_at(np.array(neighbours))) - failing.expected)
    return all(limit < median(axis_steps) for axis_steps in steps)


def figures_are_identical(evidence: Evidence) -> bool:
    """Return whether both sides have the same extremes and norm, as after an exact permutation."""
    actual, expected = evidence.result.actual, evidence.result.expected
    has_same_extremes = (actual.min, actual.max) == (expected.min, expected.max)
    return has_same_extremes and _norms_are_within(evidence, _SUM_ROUNDING)


def figures_are_alike(evidence: Evidence) -> bool:
    """Return whether the extremes, norms and sums are as near as a noisy permutation leaves them."""
    if not _extremes_are_within(evidence, _FIGURES_ALIKE):
        return False
    if not _norms_are_within(evidence, _FIGURES_ALIKE):
        return False
    # In a small tensor the search is cheap, and a rule may allow noise as large as the errors.
    return evidence.is_exhaustive or _errors_cancel(evidence)


def _extremes_are_within(evidence: Evidence, tolerance: float) -> bool:
    actual, expected = evidence.result.actual, evidence.result.expected
    if actual.min is None or expected.min is None:
        return False
    slack = tolerance * max(abs(expected.min), abs(expected.max))
    return bool(abs(actual.min - expected.min) <= slack and abs(actual.max - expected.max) <= slack)


def _norms_are_within(evidence: Evidence, tolerance: float) -> bool:
    expected, norms = evidence.result.expected, evidence.result.norms
    if expected.nans or expected.infs:
        return True  # The norms cover the finite pairs, and a move changes which pairs those are.
    return bool(abs(norms.actual - norms.expected) * round(1 / tolerance) <= norms.expected)


def _errors_cancel(evidence: Evidence) -> bool:
    """Return whether the signed errors sum to about 0, as they do if values only change places."""
    result = evidence.result
    if result.expected.nans or result.expected.infs or figures_are_identical(evidence):
        return True
    rms_size = evidence.typical_size
    rms_error = (result.norms.relative_error or 0) * rms_size
    allowed = _ERROR_SUM * rms_error / math.sqrt(evidence.size) + _BIAS * abs(result.expected.mean)
    return not abs(result.actual.mean - result.expected.mean) > allowed


def _check_values_occur(evidence: Evidence, needed: float) -> NoHypothesis | None:
    """Skip a detector unless the share `needed` of a dozen wrong values occur in expected.

    Only a small tensor is tested.
    """
    if evidence.size > SMALL_SAMPLE:
        return None  # Among many values, some value is near to any other.
    agrees, resembles = evidence.cached(_find_trial_in_expected)
    if share(agrees) >= needed:
        return None
    is_decisive = needed > 1 / 2  # A shift may have moved all of so few elements in from outside.
    return REFUTED if is_decisive and share(resembles) < needed else Untested.SKIPPED


def _find_trial_in_expected(evidence: Evidence) -> tuple[Array, Array]:
    """Return masks of the `trial` mismatches whose value expected has: closely, and roughly."""
    trial = evidence.trial
    every_value = evidence.known.stored[1][:, None].repeat(trial.size, 1)
    agrees = evidence.agrees(trial, every_value).any(axis=0)
    resembles = agrees | evidence.resembles(trial, every_value).any(axis=0)
    return np.asarray(agrees), np.asarray(resembles)
