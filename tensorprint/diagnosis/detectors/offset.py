"""Plus a constant, or one for each index of an axis."""

from __future__ import annotations

import numpy as np

from tensorprint.diagnosis.answers import (
    Answer,
)
from tensorprint.diagnosis.evidence import (
    FEWEST_MISMATCHES,
    NEARLY_ALL,
    Evidence,
)
from tensorprint.diagnosis.fitting import linear, words
from tensorprint.diagnosis.sample import Sample, commonest
from tensorprint.dtypes import Array

_EXACT_BELOW = 2**53  # float64 holds every integer up to here.
_WRAPPED = 2**62  # A gap that is off by this much has overflowed int64.


def detect(evidence: Evidence) -> Answer:
    fit = _whole_fit(evidence) or linear.constant_fit(evidence, "offset")
    if not isinstance(fit, linear.Fit):
        return fit
    expression = f"actual ≈ expected {words.plus(fit.offsets[0], 6)}"
    return fit.claim("offset", "actual is off by a constant", expression, offset=fit.offsets.item())


def detect_indexed(evidence: Evidence) -> Answer:
    fit = linear.indexed_fit(evidence, "offset")
    if not isinstance(fit, linear.Fit):
        return fit
    offsets = words.per_index("offset", fit.offsets, fit.axes, evidence.shape)
    return fit.claim(
        "offset", f"actual is expected plus {offsets}", offset_range=linear.span(fit.offsets)
    )


def _whole_fit(evidence: Evidence) -> linear.Fit | None:
    """For integers, such as timestamps, whose difference float64 would round away."""
    wrong = evidence.wrong
    are_integers = {side.dtype.kind for side in wrong.points.values[:2]} <= {"i", "u"}
    if not are_integers or np.abs(wrong.e).max() < _EXACT_BELOW:
        return None

    def gaps(cloud: Sample) -> Array:
        return cloud.points.values[0].astype(np.int64) - cloud.points.values[1].astype(np.int64)

    gap, count = commonest(gaps(wrong))
    has_wrapped = np.abs(wrong.a - wrong.e - gaps(wrong)).max() > _WRAPPED
    if count < max(FEWEST_MISMATCHES, NEARLY_ALL * wrong.size) or has_wrapped:
        return None
    is_local = evidence.total < NEARLY_ALL * evidence.size
    return linear.Fit(
        (), np.ones(1), np.array([gap]), lambda c: gaps(c) == gap, gaps(wrong) == gap, is_local
    )
