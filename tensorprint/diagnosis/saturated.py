"""Clamped to a range."""

from __future__ import annotations

import numpy as np

from tensorprint import dtypes
from tensorprint.diagnosis import words
from tensorprint.diagnosis.evidence import NEARLY_ALL, Claim, Evidence, share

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
    raised, lowered = (wrong.a == low) & (wrong.e < low), (wrong.a == high) & (wrong.e > high)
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
    advice = (
        f"That is the limit of {limit}."
        if limit
        else "A stray ReLU?"
        if low == 0 and raised.any()
        else ""
    )
    return Claim("saturated", statement, raised | lowered, advice=advice)
