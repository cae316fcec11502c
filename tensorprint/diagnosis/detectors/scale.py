"""Detect a constant factor, or one for each index of some axes, with or without an offset."""

from __future__ import annotations

import numpy as np

from tensorprint.diagnosis.answers import Answer, combine_answers
from tensorprint.diagnosis.evidence import Evidence
from tensorprint.diagnosis.explanations.values import PerIndexLinear, Scale, ScaleAndOffset
from tensorprint.diagnosis.fitting import linear
from tensorprint.diagnosis.fitting.factor_origins import list_known_factors
from tensorprint.diagnosis.sample import median

_MIN_UNCERTAINTY = 1e-6  # A factor that was applied in float32 is known no better than this.
_NEARER = 8  # A familiar number, such as sqrt(2), must be this much nearer to the factor than 1.


def detect(evidence: Evidence) -> Answer:
    """Test whether actual is expected times one factor, and recognise the factor if possible."""
    fit = linear.fit_constants(evidence, "factor")
    if not isinstance(fit, linear.Fit):
        return fit
    factor, trial = fit.factors.item(), evidence.trial
    uncertainty = max(median(np.abs(trial.actual / trial.expected / factor - 1)), _MIN_UNCERTAINTY)
    tolerance = abs(factor) * min(uncertainty, abs(factor - 1) / _NEARER)
    for value, origin in list_known_factors(factor, tolerance, evidence.shape):
        exact_fit = fit if value == factor else linear.verify_constants(evidence, value, 0)
        if exact_fit is not None:
            return exact_fit.to_hypothesis("scaled", Scale(value, origin))
    return fit.to_hypothesis("scaled", Scale(factor, None))


def detect_per_index(evidence: Evidence) -> Answer:
    """Test whether actual is expected times a factor for each index of some axes."""
    fit = linear.fit_per_index(evidence, "factor")
    if not isinstance(fit, linear.Fit):
        return fit
    return fit.to_hypothesis(
        "scaled", PerIndexLinear(fit.axes, linear.value_range(fit.factors), None)
    )


def detect_with_offset(evidence: Evidence) -> Answer:
    """Test for a factor and an offset together: first constant ones, then a pair for each index."""
    constant = linear.fit_constants(evidence, "both")
    if isinstance(constant, linear.Fit):
        line = ScaleAndOffset(constant.factors.item(), constant.offsets.item())
        return constant.to_hypothesis("scaled", line)
    fit = linear.fit_per_index(evidence, "both")
    if not isinstance(fit, linear.Fit):
        return combine_answers(constant, fit)
    lines = PerIndexLinear(
        fit.axes, linear.value_range(fit.factors), linear.value_range(fit.offsets)
    )
    return fit.to_hypothesis("scaled", lines)
