"""Detect values that were clipped to a range."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tensorprint import dtypes
from tensorprint.diagnosis.answers import REFUTED, Answer, ElementTest, Hypothesis, Untested
from tensorprint.diagnosis.evidence import Evidence
from tensorprint.diagnosis.explanations.values import Clamp
from tensorprint.diagnosis.sample import Sample, median, share
from tensorprint.diagnosis.thresholds import (
    LARGE_SAMPLE,
    MIN_MISMATCHES,
    MOST,
    NEARLY_ALL,
    SMALL_SAMPLE,
)
from tensorprint.dtypes import Array

# A dtype is named only if its maximum exceeds this: a clamp at 6 is more likely ReLU6 than fp4.
_MIN_DTYPE_LIMIT = 100
_DTYPE_BY_LIMIT = {
    **{
        float_format.largest: name
        for name, float_format in reversed(dtypes.FLOAT_FORMATS.items())
        if float_format.largest > _MIN_DTYPE_LIMIT
    },
    **{2 ** (bits - 1) - 1: f"int{bits}" for bits in (8, 16, 32)},
    **{2**bits - 1: f"uint{bits}" for bits in (8, 16)},
}
_MIN_NOISY_VALUES = 8  # the fewest clipped values from which a noisy bound can be estimated
_MAX_NOISE = 0.02  # of the bound: as much as bfloat16 adds after the clamp
_MAX_SCATTER = 0.1  # The clipped values may scatter over this share of actual's range.


class _Bound(NamedTuple):
    """One end of the range, and a test for the elements that were clipped to it."""

    value: float
    holds: ElementTest


def detect(evidence: Evidence) -> Answer:
    """Test whether the mismatches are where expected lies beyond actual's smallest or largest."""
    stats = evidence.result.actual
    if stats.min == stats.max or evidence.is_complex:
        return Untested.NOT_APPLICABLE
    sample = evidence.failing.thin(SMALL_SAMPLE).finite()
    nearest_ends = np.where(sample.expected > sample.actual, float(stats.max), float(stats.min))
    if share(evidence.resembles(sample, nearest_ends)) < 1 - MOST:
        return REFUTED
    low, high = _fit_bound(evidence, stats.min, -1), _fit_bound(evidence, stats.max, 1)
    raised, lowered = low.holds(evidence.failing), high.holds(evidence.failing)
    if share(raised | lowered) < NEARLY_ALL or max(raised.sum(), lowered.sum()) < MIN_MISMATCHES:
        return Untested.INCONCLUSIVE
    if lowered.any():
        limit_of = _DTYPE_BY_LIMIT.get(high.value)
    else:
        limit_of = _DTYPE_BY_LIMIT.get(-low.value) or _DTYPE_BY_LIMIT.get(-low.value - 1)
    explanation = Clamp(
        low.value if raised.any() else None, high.value if lowered.any() else None, limit_of
    )
    return Hypothesis(
        "saturated",
        explanation,
        lambda elements: low.holds(elements) | high.holds(elements),
        raised | lowered,
    )


def _fit_bound(evidence: Evidence, extreme: float, sign: int) -> _Bound:
    """Return the bound at actual's largest value if `sign` is 1, or at its smallest if it is -1.

    If noise was added after the clamp, the bound is the median of the clipped values.
    """
    failing = evidence.failing

    def is_exactly_clipped(sample: Sample) -> Array:
        return np.asarray((sign * sample.expected > sign * extreme) & (sample.actual == extreme))

    exact = _Bound(extreme, is_exactly_clipped)
    beyond = failing.actual[sign * failing.expected > sign * extreme]
    if beyond.size < _MIN_NOISY_VALUES or share(beyond == extreme) >= NEARLY_ALL:
        return exact
    level = median(beyond[:LARGE_SAMPLE])
    if not abs(level - extreme) <= _MAX_NOISE * abs(level):
        return exact

    def is_nearly_clipped(sample: Sample) -> Array:
        is_at_level = evidence.agrees(sample, np.full(sample.size, level))
        return is_at_level & (sign * sample.expected > sign * level)

    clipped = failing.actual[is_nearly_clipped(failing)]
    if not clipped.size:
        return exact
    # Nothing else may reach beyond the clipped values, and they must be a thin edge of the range.
    stats, scatter = evidence.result.actual, 2 * np.ptp(clipped)
    is_thin_edge = abs(extreme - level) <= scatter < _MAX_SCATTER * (stats.max - stats.min)
    return _Bound(level, is_nearly_clipped) if is_thin_edge else exact
