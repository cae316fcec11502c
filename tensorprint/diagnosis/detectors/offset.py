"""Detect an added constant, or one for each index of some axes."""

from __future__ import annotations

import numpy as np

from tensorprint.diagnosis.answers import Answer
from tensorprint.diagnosis.evidence import Evidence
from tensorprint.diagnosis.explanations.values import Offset, PerIndexLinear
from tensorprint.diagnosis.fitting import linear
from tensorprint.diagnosis.sample import Sample, most_common
from tensorprint.diagnosis.thresholds import MIN_MISMATCHES, NEARLY_ALL
from tensorprint.dtypes import Array

_EXACT_IN_FLOAT64 = 2**53  # float64 holds every integer up to here.
_OVERFLOW_ERROR = 2**62  # A difference in int64 that is off by this much has overflowed.


def detect(evidence: Evidence) -> Answer:
    """Test whether actual is expected plus one constant."""
    fit = _fit_huge_integers(evidence) or linear.fit_constants(evidence, "offset")
    if not isinstance(fit, linear.Fit):
        return fit
    return fit.to_hypothesis("offset", Offset(fit.offsets.item()))


def detect_per_index(evidence: Evidence) -> Answer:
    """Test whether actual is expected plus a constant for each index of some axes, as a bias is."""
    fit = linear.fit_per_index(evidence, "offset")
    if not isinstance(fit, linear.Fit):
        return fit
    return fit.to_hypothesis(
        "offset", PerIndexLinear(fit.axes, None, linear.value_range(fit.offsets))
    )


def _fit_huge_integers(evidence: Evidence) -> linear.Fit | None:
    """Fit an offset exactly to integers, such as timestamps, that are too large for float64."""
    failing = evidence.failing
    are_integers = all(values.dtype.kind in "iu" for values in failing.stored[:2])
    if not are_integers or np.abs(failing.expected).max() < _EXACT_IN_FLOAT64:
        return None
    differences = _subtract_exactly(failing)
    offset, count = most_common(differences)
    has_overflowed = np.abs(failing.actual - failing.expected - differences).max() > _OVERFLOW_ERROR
    if count < max(MIN_MISMATCHES, NEARLY_ALL * failing.size) or has_overflowed:
        return None
    return linear.Fit(
        axes=(),
        factors=np.ones(1),
        offsets=np.array([offset]),
        holds=lambda sample: _subtract_exactly(sample) == offset,
        explained=differences == offset,
        is_local=evidence.mismatch_count < NEARLY_ALL * evidence.size,
    )


def _subtract_exactly(sample: Sample) -> Array:
    return sample.stored[0].astype(np.int64) - sample.stored[1].astype(np.int64)
