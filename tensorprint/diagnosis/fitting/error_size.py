"""Measure the size of the errors, beside the size that rounding in the tensors' dtypes explains."""

from __future__ import annotations

import math

import numpy as np

from tensorprint import dtypes
from tensorprint.diagnosis.evidence import Evidence
from tensorprint.diagnosis.sample import Sample, quantile, share
from tensorprint.diagnosis.thresholds import LARGE_SAMPLE, MIN_MISMATCHES, MOST
from tensorprint.dtypes import Array

# The relative error that rounding explains, in epsilons, by the bits of the dtype. Sums are
# accumulated in these wide types, over thousands of terms that may cancel.
_WIDE_EPSILONS = {32: 256, 64: 4096}
# A narrow type is stored from a wider sum, so each step rounds once and errs by about 0.25 epsilon.
# This allows for 25 such steps.
_NARROW_EPSILONS = 1.25
# A bug that touches under 30% of the elements leaves this quantile of the errors to the noise.
_NOISE_QUANTILE = 0.7
_NOISE_TAIL = 20  # Noise is heavy-tailed, but stays within this many times that quantile.
_GROSS_ERROR = 0.1  # An error of this share of the values' size is never noise.
_FEW_SLIGHT = 0.1  # If under this share of the errors are small, they are the large ones' tail.


def relative_errors(evidence: Evidence, sample: Sample) -> Array:
    """Return each error divided by its expected value, or by the typical value if that is larger.

    The error of a sum depends on the size of its terms, however much they cancel.
    """
    sizes = np.maximum(np.abs(sample.expected), evidence.typical_size or np.nan)
    errors: Array = sample.errors / sizes
    return errors


def measure_level(evidence: Evidence) -> float:
    """Return the root mean square of the relative errors of all elements, passing ones included."""

    def mean_square(sample: Sample) -> float:
        if not sample.size:
            return 0.0
        errors = relative_errors(evidence, sample)
        return float(errors.dot(errors)) / errors.size

    failing_share = min(evidence.mismatch_count / evidence.size, 1)
    of_failing = mean_square(evidence.failing.thin(LARGE_SAMPLE))
    of_passing = mean_square(evidence.passing.thin(LARGE_SAMPLE).finite())
    return math.sqrt(failing_share * of_failing + (1 - failing_share) * of_passing)


def coarser_type(evidence: Evidence) -> dtypes.TypeInfo:
    """Return the one of the two dtypes that has the larger epsilon."""
    return max(evidence.types, key=lambda info: info.format.epsilon if info.format else 0)


def rounding_level(evidence: Evidence) -> float:
    """Return the largest `measure_level` that rounding in the coarser dtype explains."""
    float_format = coarser_type(evidence).format
    if float_format is None:
        return 0
    return float_format.epsilon * _WIDE_EPSILONS.get(min(float_format.bits, 64), _NARROW_EPSILONS)


def split_off_noise(evidence: Evidence) -> tuple[Evidence, Evidence] | None:
    """Split the mismatches into those with large errors and those within the background noise.

    Return the evidence of each in that order, or None if the two are not clearly separate.
    """
    background = quantile(relative_errors(evidence, evidence.overview.finite()), _NOISE_QUANTILE)
    if not background > 0:
        return None
    errors = relative_errors(evidence, evidence.failing)
    limit = min(_NOISE_TAIL * background, _GROSS_ERROR)
    is_slight = errors <= limit
    slight_share = share(is_slight)
    gross_is_widespread = (1 - slight_share) * evidence.mismatch_count > MOST * evidence.size
    slight_is_chance = slight_share < _FEW_SLIGHT + MIN_MISMATCHES / errors.size
    if not slight_share or (gross_is_widespread and slight_is_chance):
        return None
    # Errors that are only just over the limit are the tail of the noise, and no second bug.
    well_over = np.count_nonzero(errors > 2 * limit)
    if well_over < max(MIN_MISMATCHES, np.count_nonzero(~is_slight) / 2):
        return None
    gross = evidence.without(is_slight, as_passing=True)
    gross.noise_level = float(errors[is_slight].max()) if limit < _GROSS_ERROR else 0.0
    return gross, evidence.without(~is_slight)
