"""NaN or inf on one side only, and where it starts."""

from __future__ import annotations

import numpy as np

from tensorprint.diagnosis import words
from tensorprint.diagnosis.evidence import Claim, Evidence, share
from tensorprint.diagnosis.places import find_place
from tensorprint.dtypes import FLOAT_FORMATS, Array
from tensorprint.formatting import text


def detect(evidence: Evidence) -> Claim | None:
    outcome, wrong = evidence.outcome, evidence.wrong
    if not outcome.hard or outcome.worst is None:
        return None
    odd = ~(np.isfinite(wrong.a) & np.isfinite(wrong.e))
    a, e = wrong.a[odd], wrong.e[odd]
    if not odd.any():  # Too rare for the sample; the worst element is one of them.
        a, e = (np.array([side.item()]) for side in (outcome.worst.actual, outcome.worst.expected))
    start = text.shortened(text.bracketed(outcome.worst.index), 60)
    place = find_place(evidence if odd.all() else evidence.without(~odd)) if odd.any() else None
    where = f"first at {start}" + (f", all in {place.text}" if place else "")
    advice = ""
    if (np.isnan(a) & np.isnan(e)).all():
        statement, advice = (
            f"both sides are NaN in the same places, {where}",
            "Pass equal_nan=True if that is intended.",
        )
        if outcome.strictness == "bitwise":
            advice = "Their signs or payloads differ."
    elif np.isfinite(e).all():
        statement, advice = (
            f"actual has {_kinds(a)} where expected is finite, {where}",
            _origin(evidence, a, e),
        )
    elif np.isfinite(a).all():
        statement = f"expected has {_kinds(e)} where actual is finite, {where}"
    else:
        statement = f"the two sides have NaN or inf in different places, {where}"
    return Claim("nonfinite", statement, odd, advice=advice, exact_count=outcome.hard)


def _kinds(values: Array) -> str:
    return " and ".join(
        name for name, test in (("NaN", np.isnan), ("inf", np.isinf)) if test(values).any()
    )


def _origin(evidence: Evidence, actual: Array, expected: Array) -> str:
    survivors = np.abs(evidence.spread.e[np.isfinite(evidence.spread.a)])
    for name in ("float16", "float8_e4m3fn", "float32"):
        limit = FLOAT_FORMATS[name].largest
        if (np.abs(expected) > limit).all() and share(survivors <= limit * 1.04) == 1:
            return f"Expected is beyond {words.number(limit)} there: an overflow of {name}."
    if expected.size >= 8 and not expected.any() and np.isnan(actual).all():
        return "Expected is 0 there: 0/0, or a softmax over a fully masked row?"
    return ""
