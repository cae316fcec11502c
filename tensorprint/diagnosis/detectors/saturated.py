"""Clamped to a range."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tensorprint import dtypes
from tensorprint.diagnosis.answers import (
    BY_CHANCE,
    NOT_APPLICABLE,
    REFUTED,
    Answer,
    Hypothesis,
)
from tensorprint.diagnosis.evidence import (
    FAIR_SAMPLE,
    FEWEST_MISMATCHES,
    GLANCE,
    MOST,
    NEARLY_ALL,
    Evidence,
)
from tensorprint.diagnosis.fitting import words
from tensorprint.diagnosis.sample import Sample, middle, share
from tensorprint.dtypes import Array

_LEAST_TELLING = 100  # The largest values of narrower formats, such as 6, are usual bounds anyway.
_LIMITS = {
    **{
        layout.largest: name
        for name, layout in reversed(dtypes.FLOAT_FORMATS.items())
        if layout.largest > _LEAST_TELLING
    },
    **{2 ** (bits - 1) - 1: f"int{bits}" for bits in (8, 16, 32)},
    **{2**bits - 1: f"uint{bits}" for bits in (8, 16)},
}
_FEWEST_NOISY = 8  # held values, to tell their level through noise
_NOISE = 0.02  # of the level: as much as bfloat16 adds after the clamp
_THIN = 0.1  # of actual's range may the held values scatter over


def detect(evidence: Evidence) -> Answer:
    wrong, low, high = evidence.wrong, evidence.outcome.actual.min, evidence.outcome.actual.max
    if low == high or evidence.is_complex:
        return NOT_APPLICABLE
    some = evidence.wrong.thinned(GLANCE).finite
    ends = np.where(some.e > some.a, float(high), float(low))
    if share(evidence.resembles(some, ends)) < 1 - MOST:
        return REFUTED
    (is_raised, low), (is_lowered, high) = _held(evidence, low, -1), _held(evidence, high, 1)
    raised, lowered = is_raised(wrong), is_lowered(wrong)
    if share(raised | lowered) < NEARLY_ALL or max(raised.sum(), lowered.sum()) < FEWEST_MISMATCHES:
        return BY_CHANCE
    bottom, top = words.number(low, 6), words.number(high, 6)
    way, code = {
        (True, True): ("to a range", f"np.clip(expected, {bottom}, {top})"),
        (True, False): ("from below", f"np.maximum(expected, {bottom})"),
        (False, True): ("from above", f"np.minimum(expected, {top})"),
    }[bool(raised.any()), bool(lowered.any())]
    limit = _LIMITS.get(high) if lowered.any() else _LIMITS.get(-low) or _LIMITS.get(-low - 1)
    return Hypothesis(
        "saturated",
        f"actual is expected clamped {way}",
        lambda cloud: is_raised(cloud) | is_lowered(cloud),
        raised | lowered,
        {"low": low if raised.any() else None, "high": high if lowered.any() else None},
        f"actual ≈ {code}",
        f"That is the limit of {limit}." if limit else "",
    )


def _held(evidence: Evidence, end: float, side: int) -> tuple[Callable[[Sample], Array], float]:
    """A test for the elements that are held at one end of actual's range, and their level."""
    wrong = evidence.wrong
    beyond = side * wrong.e > side * end

    def exactly(cloud: Sample) -> Array:
        return np.asarray((side * cloud.e > side * end) & (cloud.a == end))

    if np.count_nonzero(beyond) < _FEWEST_NOISY or share(exactly(wrong)[beyond]) >= NEARLY_ALL:
        return exactly, end
    level = middle(wrong.a[beyond][:FAIR_SAMPLE])

    def nearly(cloud: Sample) -> Array:
        return evidence.agrees(cloud, np.full(cloud.size, level)) & (side * cloud.e > side * level)

    if not abs(level - end) <= _NOISE * abs(level) or not (near := nearly(wrong)).any():
        return exactly, end
    # Nothing else may reach beyond them, and they must be a thin edge of actual's range.
    profile = evidence.outcome.actual
    is_bound = abs(end - level) <= 2 * np.ptp(wrong.a[near]) < _THIN * (profile.max - profile.min)
    return (nearly, level) if is_bound else (exactly, end)
