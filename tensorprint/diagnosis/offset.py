"""Plus a constant, or one for each index of an axis."""

from __future__ import annotations

from tensorprint.diagnosis import linear, words
from tensorprint.diagnosis.evidence import Claim, Evidence


def detect(evidence: Evidence) -> Claim | None:
    fit = linear.constant_fit(evidence, "offset")
    if fit is None:
        return None
    amount = words.number(fit.offsets[0], 6)
    change = f"- {amount[1:]}" if amount.startswith("-") else f"+ {amount}"
    statement = f"actual is off by a constant: actual ≈ expected {change}"
    return Claim("offset", statement, fit.explained, fit.is_local)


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
