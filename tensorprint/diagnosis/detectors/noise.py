"""Detect small errors with no pattern, as rounding or another summation order gives."""

from __future__ import annotations

import math

import numpy as np

from tensorprint.diagnosis.answers import REFUTED, Answer, Hypothesis, Untested
from tensorprint.diagnosis.evidence import Evidence
from tensorprint.diagnosis.explanations.values import Noise
from tensorprint.diagnosis.fitting import error_patterns, error_size
from tensorprint.diagnosis.fitting.error_size import relative_errors
from tensorprint.diagnosis.fitting.places import find_place
from tensorprint.diagnosis.sample import Sample, median, quantile
from tensorprint.diagnosis.thresholds import LARGE_SAMPLE, MIN_ERRORS_FOR_PATTERN, MIN_MISMATCHES
from tensorprint.dtypes import Array

# The error level is the root mean square of the relative errors. This is the highest level that an
# operation computed in each format leaves.
_LEVEL_BY_FORMAT = {"float32": 3e-5, "float16": 1.2e-3, "bfloat16": 2e-2}
_MAX_PEAK = 10  # The largest error may be this many times the highest level that counts as noise,
_MAX_ERROR = 0.5  # but never more than this share of its value.
_MISSED_BY_SAMPLE = 4  # A worst error this many times the sample's largest is a separate fault.
_MIN_DIFFERING = 8  # Estimating the noise takes this many passing elements with a non-zero error.
_LARGER_ERRORS = 0.9  # This quantile of their errors is what the mismatches are compared with.
# The mismatches are the tail of the noise if their median error is at most this many times that
# quantile.
_JUST_OVER = 3
_WELL_OVER = 12  # This higher limit applies if no region or period confines the mismatches.
_LAST_BITS = 4  # Errors of up to this many epsilons are noise even if all other elements are exact.
_WIDESPREAD = 0.3  # So are larger errors in this share of the elements.


def detect(evidence: Evidence, *, beside_bug: bool = False) -> Answer:
    """Return noise as the cause if the errors are small, everywhere, and without a pattern.

    `beside_bug` means that the caller has removed the large errors of a separate bug from
    `evidence`. The tensor's worst element is then ignored, since it belongs to that bug.
    """
    dtype = error_size.coarser_type(evidence)
    if dtype.format is None or any(info.format is None for info in evidence.types):
        return Untested.NOT_APPLICABLE
    if evidence.size < MIN_ERRORS_FOR_PATTERN:
        return Untested.TOO_FEW
    if error_patterns.has_pattern(evidence):
        return REFUTED
    epsilon = dtype.format.epsilon
    level = evidence.cached(error_size.measure_level)
    max_level = max(*_LEVEL_BY_FORMAT.values(), epsilon)
    if not 0 < level <= max_level:
        return Untested.INCONCLUSIVE
    errors = relative_errors(evidence, evidence.failing)
    largest = float(errors.max())
    if not largest <= min(_MAX_PEAK * max_level, _MAX_ERROR):
        return Untested.INCONCLUSIVE
    if not beside_bug and _worst_exceeds(evidence, _MISSED_BY_SAMPLE * largest):
        return Untested.INCONCLUSIVE
    if not _is_everywhere(evidence, errors, epsilon):
        return Untested.INCONCLUSIVE
    if level > 2 * epsilon and _drowns_the_signal(evidence, epsilon):
        return Untested.INCONCLUSIVE

    def holds(sample: Sample) -> Array:
        return relative_errors(evidence, sample) <= largest

    explanation = Noise(
        level,
        dtype.name,
        is_within_dtype=level <= error_size.rounding_level(evidence),
        likely_format=next((name for name, top in _LEVEL_BY_FORMAT.items() if level <= top), None),
    )
    explained = np.ones(errors.size, bool)
    return Hypothesis("noise", explanation, holds, explained, can_test_any_element=False)


def _worst_exceeds(evidence: Evidence, relative_limit: float) -> bool:
    """Return whether the relative error of the worst element of the whole tensor is over a limit."""
    worst = evidence.result.worst_finite
    if worst is None or worst.errors is None:
        return False
    size = max(abs(worst.expected.item()), evidence.typical_size)
    return bool(worst.errors[0] > size * relative_limit)


def _is_everywhere(evidence: Evidence, errors: Array, epsilon: float) -> bool:
    """Return whether the mismatches look like the largest of errors that the whole tensor has.

    They do if `errors`, their relative errors, are barely above those of the passing elements. If
    no region or period confines them, it is enough that they are moderately above, or numerous, or
    only a few epsilons in size.
    """
    passing = relative_errors(evidence, evidence.passing.thin(2 * LARGE_SAMPLE).finite())
    passing = passing[passing > 0]
    ratio = math.inf
    if passing.size >= _MIN_DIFFERING:
        ratio = median(errors) / quantile(passing, _LARGER_ERRORS)
    if ratio <= _JUST_OVER:
        return True
    is_widespread = (
        evidence.mismatch_count > _WIDESPREAD * evidence.size
        and errors.size >= MIN_ERRORS_FOR_PATTERN
    )
    are_last_bits = errors.size > MIN_MISMATCHES and errors.max() <= _LAST_BITS * epsilon
    if ratio <= _WELL_OVER or is_widespread or are_last_bits:
        return find_place(evidence) is None
    return False


def _drowns_the_signal(evidence: Evidence, epsilon: float) -> bool:
    """Return whether the errors are as large as the variation of expected around its mean.

    Around a large mean, even unrelated values are relatively close to each other.
    """
    sample = evidence.overview.finite()
    variation = np.abs(sample.expected - sample.expected.mean()).mean()
    has_signal = variation > _LAST_BITS * epsilon * evidence.typical_size  # Sums of 1 have none.
    return bool(has_signal and variation < 2 * sample.errors.mean())
