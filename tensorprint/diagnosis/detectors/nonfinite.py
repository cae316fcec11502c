"""NaN or inf on one side only, and where it starts."""

from __future__ import annotations

import numpy as np

from tensorprint.diagnosis.answers import (
    REFUTED,
    Answer,
    Hypothesis,
)
from tensorprint.diagnosis.evidence import (
    Evidence,
)
from tensorprint.diagnosis.fitting import words
from tensorprint.diagnosis.fitting.places import find_place
from tensorprint.diagnosis.sample import Sample, share
from tensorprint.dtypes import FLOAT_FORMATS, Array
from tensorprint.formatting import text
from tensorprint.summary.tensor_stats import TensorStats

_ROUNDS_DOWN = 1.04  # A value this far past a format's largest may still round to it.
_FEWEST_ZEROS = 8  # Fewer could be 0 in expected by chance.


def detect(evidence: Evidence) -> Answer:
    outcome, wrong = evidence.outcome, evidence.wrong
    if not outcome.hard or outcome.worst is None:
        return REFUTED
    odd = _holds(wrong)
    # A sample can miss them, but the worst element is the first of them.
    a = np.append(wrong.a[odd], outcome.worst.actual.item())
    e = np.append(wrong.e[odd], outcome.worst.expected.item())
    is_complete = np.count_nonzero(odd) == outcome.hard
    place = find_place(evidence if odd.all() else evidence.without(~odd)) if odd.any() else None
    where = f"first at {text.unbroken(text.index_text(outcome.worst.index))}"
    if place is not None:
        extent = "all" if place.contains(wrong.subset(odd)).all() else "nearly all"
        sampled = "" if is_complete else " of a sample"
        where += f", {extent}{sampled} in {place.text}"
    advice = ""
    count: int | None = outcome.hard
    if not is_complete and all(
        each.nans or each.infs for each in (outcome.actual, outcome.expected)
    ):
        count = None if odd.any() else 1  # The others may be of another sort.
    are_both_nan = (np.isnan(a) & np.isnan(e)).all()
    if are_both_nan and not outcome.actual.nans == outcome.expected.nans == outcome.hard:
        statement = f"both sides are NaN in the same places, {where}, but some NaN or inf differ"
        advice = "Pass {equal_nan} to see those."
    elif are_both_nan:
        count = outcome.hard
        statement = f"both sides are NaN in the same places, {where}"
        advice = "Pass {equal_nan} if that is intended."
        if outcome.strictness == "bitwise":
            advice = "Their signs or payloads differ."
    elif np.isfinite(e).all():
        kinds = _kinds(a, outcome.actual, outcome.expected)
        statement = f"actual has {kinds} where expected is finite, {where}"
        advice = _origin(evidence, a, e)
    elif np.isfinite(a).all():
        kinds = _kinds(e, outcome.expected, outcome.actual)
        statement = f"expected has {kinds} where actual is finite, {where}"
    elif not (np.isfinite(a) | np.isfinite(e)).any():
        statement = (
            f"both sides have NaN or inf in the same places, of another kind or sign, {where}"
        )
    else:
        statement = f"the two sides have NaN or inf in different places, {where}"
    facts = {"first": outcome.worst.index, **(place.facts if place else {})}
    return Hypothesis("nonfinite", statement, _holds, odd, facts, advice=advice, exact_count=count)


def _holds(cloud: Sample) -> Array:
    return np.asarray(~(np.isfinite(cloud.a) & np.isfinite(cloud.e)))


def _kinds(values: Array, own: TensorStats, other: TensorStats) -> str:
    """The counts tell of those that the sample of `values` missed."""
    present = {
        "NaN": np.isnan(values).any() or own.nans > other.nans + other.infs,
        "inf": np.isinf(values).any() or own.infs > other.nans + other.infs,
    }
    signs = set(np.sign(values.real[np.isinf(values)]).tolist())
    kinds = " and ".join(name for name, is_present in present.items() if is_present)
    return kinds.replace("inf", "-inf") if signs == {-1} else kinds


def _origin(evidence: Evidence, actual: Array, expected: Array) -> str:
    survivors = np.abs(evidence.spread.e[np.isfinite(evidence.spread.a)])
    for name in ("float16", "float8_e4m3fn", "float32"):
        limit = FLOAT_FORMATS[name].largest
        if np.isinf(actual).any() and not FLOAT_FORMATS[name].has_infinity:
            continue
        if (np.abs(expected) > limit).all() and share(survivors <= limit * _ROUNDS_DOWN) == 1:
            return f"Expected is beyond {words.number(limit)} there: an overflow of {name}."
    if expected.size >= _FEWEST_ZEROS and not expected.any() and np.isnan(actual).all():
        return "Expected is 0 there, as a guard against 0/0 would make it."
    return ""
