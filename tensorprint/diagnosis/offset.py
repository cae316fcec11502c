"""Plus a constant, or one for each index of an axis."""

from __future__ import annotations

import numpy as np

from tensorprint.diagnosis import linear, words
from tensorprint.diagnosis.evidence import NEARLY_ALL, Claim, Evidence, commonest


def detect(evidence: Evidence) -> Claim | None:
    fit = _whole_fit(evidence) or linear.constant_fit(evidence, "offset")
    if fit is None:
        return None
    amount = words.number(fit.offsets[0], 6)
    change = f"- {amount[1:]}" if amount.startswith("-") else f"+ {amount}"
    statement = f"actual is off by a constant: actual ≈ expected {change}"
    return Claim("offset", statement, fit.explained, fit.is_local)


def _whole_fit(evidence: Evidence) -> linear.Fit | None:
    """For integers, such as timestamps, whose difference float64 would round away."""
    wrong = evidence.wrong
    actual, expected = wrong.points.values[:2]
    if {actual.dtype.kind, expected.dtype.kind} - {"i", "u"} or np.abs(wrong.e).max() < 2**53:
        return None
    gaps = actual.astype(np.int64) - expected.astype(np.int64)
    gap, count = commonest(gaps)
    has_wrapped = np.abs(wrong.a - wrong.e - gaps).max() > 2**62
    if count < max(4, NEARLY_ALL * wrong.size) or has_wrapped:
        return None
    is_local = evidence.total < NEARLY_ALL * evidence.size
    return linear.Fit((), np.ones(1), np.array([gap]), gaps == gap, is_local)


def detect_indexed(evidence: Evidence) -> Claim | None:
    fit = linear.indexed_fit(evidence, "offset")
    if fit is None:
        return None
    statement = f"actual is expected plus {words.per_index('offset', fit.offsets, fit.axes, evidence.shape)}"
    return Claim(
        "offset",
        statement,
        fit.explained,
        advice="A bias or a shift that is missing, or applied twice?",
    )
