"""Clamped to a range."""

from __future__ import annotations

import numpy as np

from tensorprint import dtypes
from tensorprint.diagnosis import words
from tensorprint.diagnosis.evidence import NEARLY_ALL, Claim, Evidence, share
from tensorprint.dtypes import Array

_LIMITS = {
    **{
        layout.largest: name
        for name, layout in reversed(dtypes.FLOAT_FORMATS.items())
        if layout.largest > 100
    },
    **{2 ** (bits - 1) - 1: f"int{bits}" for bits in (8, 16, 32)},
    **{2**bits - 1: f"uint{bits}" for bits in (8, 16)},
}


def detect(evidence: Evidence) -> Claim | None:
    wrong, low, high = evidence.wrong, evidence.outcome.actual.min, evidence.outcome.actual.max
    if low == high or wrong.a.dtype.kind == "c" or wrong.e.dtype.kind == "c":
        return None
    (raised, low), (lowered, high) = _held(evidence, low, -1), _held(evidence, high, 1)
    if (
        share(raised | lowered) < NEARLY_ALL
        or max(np.count_nonzero(raised), np.count_nonzero(lowered)) < 3
    ):
        return None
    bottom, top = words.number(low, 6), words.number(high, 6)
    if raised.any() and lowered.any():
        statement = (
            f"actual is expected clamped to a range: actual ≈ np.clip(expected, {bottom}, {top})"
        )
    elif raised.any():
        statement = (
            f"actual is expected clamped from below: actual ≈ np.maximum(expected, {bottom})"
        )
    else:
        statement = f"actual is expected clamped from above: actual ≈ np.minimum(expected, {top})"
    limit = _LIMITS.get(high) if lowered.any() else _LIMITS.get(-low) or _LIMITS.get(-low - 1)
    advice = "A stray ReLU?" if low == 0 and raised.any() else ""
    if limit:
        advice = f"That is the limit of {limit}."
    return Claim("saturated", statement, raised | lowered, advice=advice)


def _held(evidence: Evidence, end: float, side: int) -> tuple[Array, float]:
    """The mismatches that are held at one end of actual's range, but for noise, and the level."""
    wrong = evidence.wrong
    beyond = side * wrong.e > side * end
    exactly = beyond & (wrong.a == end)
    if np.count_nonzero(beyond) < 8 or share(exactly[beyond]) >= NEARLY_ALL:
        return exactly, end
    level = float(np.median(wrong.a[beyond][:1024]))
    if not abs(level - end) <= 0.02 * abs(level):
        return exactly, end
    near = evidence.agrees(wrong, np.full(wrong.size, level)) & (side * wrong.e > side * level)
    scatter, profile = np.ptp(wrong.a[near]) if near.any() else np.inf, evidence.outcome.actual
    # Nothing else may reach beyond them, and they must be a thin edge of actual's range.
    is_bound = abs(end - level) <= 2 * scatter < (profile.max - profile.min) / 10
    return (near, level) if is_bound else (exactly, end)
