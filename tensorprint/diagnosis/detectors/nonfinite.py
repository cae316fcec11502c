"""Detect mismatches that involve NaN or inf, and say where they start."""

from __future__ import annotations

import numpy as np

from tensorprint.diagnosis.answers import REFUTED, Answer, Hypothesis
from tensorprint.diagnosis.evidence import Evidence
from tensorprint.diagnosis.explanations.values import NonFinite, NonFiniteLayout
from tensorprint.diagnosis.fitting.places import find_place
from tensorprint.diagnosis.sample import Sample
from tensorprint.dtypes import FLOAT_FORMATS, Array
from tensorprint.summary.tensor_stats import TensorStats

_OVERFLOWING_FORMATS = ("float16", "float8_e4m3fn", "float32")
_ROUNDS_DOWN = 1.04  # A value this far past a format's largest may still round to it.
_MIN_ZEROS = 8  # Fewer elements could all be 0 in expected by chance.


def detect(evidence: Evidence) -> Answer:
    """Return a hypothesis whenever the comparison counted a mismatch with NaN or inf."""
    result, failing = evidence.result, evidence.failing
    if not result.nonfinite_mismatches or result.worst is None:
        return REFUTED
    explained = _is_nonfinite(failing)
    nonfinite = failing.select(explained)
    # A sample can miss them all, but the comparison's worst element is the first of them.
    actual = np.append(nonfinite.actual, result.worst.actual.item())
    expected = np.append(nonfinite.expected, result.worst.expected.item())
    is_sampled = nonfinite.size < result.nonfinite_mismatches

    fitted = None
    if nonfinite.size:
        fitted = find_place(evidence if explained.all() else evidence.without(~explained))
    layout = _classify(evidence, actual, expected)
    explanation = NonFinite(
        layout,
        first=result.worst.index,
        place=None if fitted is None else fitted.place,
        all_in_place=fitted is not None and bool(fitted.contains(nonfinite).all()),
        is_sampled=is_sampled,
        is_bitwise=result.strictness == "bitwise",
    )
    if layout == "only_expected":
        values = _name_values(expected, result.expected, result.actual)
        explanation = explanation._replace(values=values)
    elif layout == "only_actual":
        explanation = explanation._replace(
            values=_name_values(actual, result.actual, result.expected),
            overflowed_format=_find_overflowed_format(evidence, actual, expected),
            expected_is_zero=bool(
                expected.size >= _MIN_ZEROS and not expected.any() and np.isnan(actual).all()
            ),
        )

    count: int | None = result.nonfinite_mismatches
    both_have_some = all(side.nans or side.infs for side in (result.actual, result.expected))
    if is_sampled and both_have_some and layout != "same_nans":
        # The non-finite mismatches that the sample missed may have another layout.
        count = None if nonfinite.size else 1
    return Hypothesis(
        "nonfinite",
        explanation,
        _is_nonfinite,
        explained,
        exact_count=count,
        is_fully_checked=count == result.nonfinite_mismatches,
    )


def _is_nonfinite(sample: Sample) -> Array:
    return ~sample.is_finite


def _classify(evidence: Evidence, actual: Array, expected: Array) -> NonFiniteLayout:
    """Return which sides have NaN or inf, given their values at the non-finite mismatches."""
    result = evidence.result
    if (np.isnan(actual) & np.isnan(expected)).all():
        are_all_shared = result.actual.nans == result.expected.nans == result.nonfinite_mismatches
        return "same_nans" if are_all_shared else "same_nans_and_others"
    if np.isfinite(expected).all():
        return "only_actual"
    if np.isfinite(actual).all():
        return "only_expected"
    if not (np.isfinite(actual) | np.isfinite(expected)).any():
        return "same_places"
    return "different_places"


def _name_values(values: Array, own: TensorStats, other: TensorStats) -> tuple[str, ...]:
    """Return which of "NaN", "inf" and "-inf" one side has at its mismatches.

    `values` may be only a sample, so the counts of that side, `own`, and of the `other` are used
    too.
    """
    names = []
    if np.isnan(values).any() or own.nans > other.nans + other.infs:
        names.append("NaN")
    infinities = values.real[np.isinf(values)]
    if infinities.size and (infinities < 0).all():
        names.append("-inf")
    elif infinities.size or own.infs > other.nans + other.infs:
        names.append("inf")
    return tuple(names)


def _find_overflowed_format(evidence: Evidence, actual: Array, expected: Array) -> str | None:
    """Return a float format that expected would overflow exactly where actual is not finite."""
    overview = evidence.overview
    sizes_where_finite = np.abs(overview.expected[np.isfinite(overview.actual)])
    for name in _OVERFLOWING_FORMATS:
        float_format = FLOAT_FORMATS[name]
        if np.isinf(actual).any() and not float_format.has_infinity:
            continue
        are_beyond = (np.abs(expected) > float_format.largest).all()
        if are_beyond and (sizes_where_finite <= float_format.largest * _ROUNDS_DOWN).all():
            return name
    return None
