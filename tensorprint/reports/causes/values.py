"""Describe the causes in which each element of actual derives from the same element of expected."""

from __future__ import annotations

import cmath
import math
from typing import Any

from tensorprint.diagnosis.explanations.values import (
    Clamp,
    FactorOrigin,
    Fill,
    FlushToZero,
    Noise,
    NonFinite,
    Offset,
    OneStepApart,
    PerIndexLinear,
    PrintedDigits,
    Rounding,
    Scale,
    ScaleAndOffset,
    ValueChange,
    Wraparound,
)
from tensorprint.dtypes import FLOAT_FORMATS
from tensorprint.formatting import text
from tensorprint.reports.causes.phrases import Axes, Description, format_addend, format_number
from tensorprint.reports.causes.places import describe_place

_BIT_PATTERN_FROM = 1e6  # A larger fill is likely a bit pattern, and is given with all its digits.
# The next two tables' words are also the `mode` of `Finding.details`, so they must not change.
_ROUNDING_WORDS = {
    "nearest": "rounded",
    "towards_zero": "truncated",
    "down": "rounded down",
    "up": "rounded up",
}
_DIRECTION_WORDS = {
    "towards_zero": "nearer to zero",
    "down": "lower",
    "up": "higher",
    "away_from_zero": "further from zero",
}
_NUMPY_ROUNDINGS = {"nearest": "rint", "towards_zero": "trunc", "down": "floor", "up": "ceil"}
_OPPOSITE_DIRECTIONS = {
    "towards_zero": "away_from_zero",
    "down": "up",
    "up": "down",
    "away_from_zero": "towards_zero",
}
_TIE_WORDS = {
    "towards_zero": "toward zero",
    "down": "down",
    "up": "up",
    "away_from_zero": "away from zero",
}


def describe_value_change(change: ValueChange, axes: Axes, equal_nan: str) -> Description:
    """Return the words and the details of a change.

    `equal_nan` is that option as the user would type it, such as "--equal-nan".
    """
    match change:
        case Rounding():
            return _describe_rounding(change)
        case FlushToZero():
            return _describe_flush(change)
        case OneStepApart():
            return _describe_one_step(change)
        case PrintedDigits():
            return _describe_printed_digits(change)
        case Clamp():
            return _describe_clamp(change)
        case Wraparound():
            return _describe_wraparound(change)
        case Fill():
            return _describe_fill(change, axes)
        case Scale():
            return _describe_scale(change, axes)
        case Offset():
            return _describe_offset(change)
        case ScaleAndOffset():
            return _describe_scale_and_offset(change)
        case PerIndexLinear():
            return _describe_per_index(change, axes)
        case NonFinite():
            return _describe_nonfinite(change, axes, equal_nan)
        case Noise():
            return _describe_noise(change)


def _describe_rounding(rounding: Rounding) -> Description:
    mode, target = _ROUNDING_WORDS[rounding.mode], rounding.format or "integers"
    statement = f"actual is expected {mode} to {target}"
    details = {"format": target, "mode": mode}
    if rounding.format is None:
        expression = f"actual == np.{_NUMPY_ROUNDINGS[rounding.mode]}(expected)"
        return Description(statement, details, expression)
    if rounding.mode == "towards_zero":
        statement += " (rounded towards zero)"
    advice = "tf32 keeps the same bits." if rounding.format == "float16" else ""
    return Description(statement, details, advice=advice)


def _describe_flush(flush: FlushToZero) -> Description:
    limit = format_number(flush.smallest_normal, 3)
    return Description(
        f"subnormals are flushed: actual is 0 where |expected| < {limit},"
        f" {flush.format}'s smallest normal",
        {"format": flush.format, "mode": "flushed"},
        summary=f"{flush.format} subnormals are flushed to 0",
    )


def _describe_one_step(step: OneStepApart) -> Description:
    direction = _DIRECTION_WORDS[step.direction]
    details = {"format": step.dtype, "mode": direction}
    observation = f"actual is one {step.dtype} step {direction}"
    if step.even_side is None:
        summary = f"{observation}, as another rounding mode gives"
        return Description(f"where they differ, {summary}", details, summary=summary)
    if step.even_side == "expected":
        other, ties = "actual", _TIE_WORDS[step.direction]
    else:
        other, ties = "expected", _TIE_WORDS[_OPPOSITE_DIRECTIONS[step.direction]]
    return Description(
        f"where they differ, {observation}, and {step.even_side} is even:"
        f" it rounds ties to even, and {other} rounds them {ties}",
        details,
        summary=f"{step.even_side} rounds ties to even, and {other} rounds them {ties}",
    )


def _describe_printed_digits(printed: PrintedDigits) -> Description:
    digits = text.format_count_of(
        printed.digits, "decimal" if printed.are_decimals else "significant digit"
    )
    subject = "they" if printed.fits_all else "most of them"
    owner = "the" if printed.side is None else f"{printed.side}'s"
    return Description(
        f"{subject} agree to the {digits} that {owner} text has",
        {"format": digits, "mode": "printed"},
        advice="Print more digits, or allow for these with a tolerance.",
    )


def _describe_clamp(clamp: Clamp) -> Description:
    bounds = ", ".join(format_number(end, 6) for end in (clamp.low, clamp.high) if end is not None)
    if clamp.high is None:
        way, function, where = "from below", "maximum", f"from below at {bounds}"
    elif clamp.low is None:
        way, function, where = "from above", "minimum", f"from above at {bounds}"
    else:
        way, function, where = "to a range", "clip", f"to [{bounds}]"
    return Description(
        f"actual is expected clamped {way}",
        {"low": clamp.low, "high": clamp.high},
        f"actual ≈ np.{function}(expected, {bounds})",
        advice=f"That is the limit of {clamp.limit_of}." if clamp.limit_of else "",
        summary=f"actual is expected clamped {where}",
    )


def _describe_wraparound(wrap: Wraparound) -> Description:
    stored_as = "signed" if wrap.actual_is_signed else "unsigned"
    if wrap.expected_is_signed is None:
        statement = f"actual wrapped round in {stored_as} {wrap.bits}-bit arithmetic"
    else:
        meant_as = "signed" if wrap.expected_is_signed else "unsigned"
        statement = f"{meant_as} {wrap.bits}-bit values were read as {stored_as}"
    details = {"bits": wrap.bits, "signed": wrap.actual_is_signed}
    return Description(statement, details, f"actual ≡ expected (mod 2**{wrap.bits})")


def _describe_fill(fill: Fill, axes: Axes) -> Description:
    if fill.is_bool:
        value = str(bool(fill.value))
    elif cmath.isnan(fill.value):
        value = "NaN"
    else:
        value = format_number(fill.value, 9 if abs(fill.value) > _BIT_PATTERN_FROM else 4)
    place = None if fill.place is None else describe_place(fill.place, axes)
    details = {"value": fill.value, **(place.details if place else {})}
    if fill.extent == "everywhere":
        return Description(f"actual is {value} everywhere", details)
    if fill.extent == "nearly_everywhere":
        return Description(f"actual is {value} nearly everywhere", details)
    if place is None:
        return Description(f"the wrong elements hold one value, {value}", details)
    if fill.extent == "whole_place":
        opening = f"actual is {value} in"
    else:
        opening = f"the wrong elements hold one value, {value}, all in"
    return Description(
        f"{opening} {place.statement}",
        details,
        advice="A tail tile that was never written?" if fill.is_tile_tail else "",
        summary=f"{opening} {place.summary}",
    )


def _describe_scale(scale: Scale, axes: Axes) -> Description:
    # A factor near 1 needs more digits to show how it differs from 1.
    digits = 3 + max(1, -math.floor(math.log10(abs(scale.factor - 1) or 1)))
    factor = format_number(scale.factor, digits)
    statement = f"actual is expected times {factor}"
    if scale.factor == -1:
        statement = "actual has the opposite sign"
    elif scale.origin is not None:
        is_plain_number = scale.origin.form == "n" and scale.origin.source == "constant"
        # "0.5 (1 over 2)" would add nothing, but "0.003922 (1 over 255)" does.
        if not (is_plain_number and float(factor) == scale.factor):
            statement += f" ({_format_factor_origin(scale.origin, axes)})"
    expression = f"actual ≈ {format_number(scale.factor, digits + 1)} * expected"
    return Description(statement, {"factor": scale.factor, "axes": ()}, expression)


def _format_factor_origin(origin: FactorOrigin, axes: Axes) -> str:
    n = origin.n
    formula = {
        "n": str(n),
        "sqrt(n)": f"sqrt({n})",
        "n/(n-1)": f"{n}/{n - 1}",
        "sqrt(n/(n-1))": f"sqrt({n}/{n - 1})",
    }.get(origin.form, origin.form)
    if origin.source == "size":
        formula = "the number of elements"
    elif origin.source == "axes":
        length = f"the length of {axes.name(origin.axes)}"
        if origin.form == "n":
            formula = length
        elif origin.form == "sqrt(n)":
            formula += f", the root of {length}"
        else:
            formula += f", from {length}"
    if origin.is_inverted:
        return f"{-1 if origin.is_negated else 1} over {formula}"
    return f"minus {formula}" if origin.is_negated else formula


def _describe_offset(offset: Offset) -> Description:
    expression = f"actual ≈ expected {format_addend(offset.offset, 6)}"
    statement = "actual is off by a constant"
    summary = f"{statement}: {text.protect_spaces(expression)}"
    return Description(
        statement, {"offset": offset.offset, "axes": ()}, expression, summary=summary
    )


def _describe_scale_and_offset(line: ScaleAndOffset) -> Description:
    expression = f"actual ≈ {format_number(line.factor)} * expected {format_addend(line.offset)}"
    return Description(
        "actual is expected scaled and offset",
        {"factor": line.factor, "offset": line.offset, "axes": ()},
        expression,
        summary=text.protect_spaces(expression),
    )


def _describe_per_index(fit: PerIndexLinear, axes: Axes) -> Description:
    def format_range(ends: tuple[float, float]) -> str:
        return f"from {format_number(ends[0])} to {format_number(ends[1])}"

    if len(fit.axes) > 1:
        unit = f"index of {axes.name(fit.axes)}"
    elif axes.rank > 2 and fit.axes[0] >= axes.rank - 2:
        # "Each row" alone could also mean each row of each matrix.
        unit = f"{axes.noun(fit.axes[0])} ({axes.name(fit.axes)})"
    else:
        unit = axes.noun(fit.axes[0])
    details: dict[str, Any] = {}
    statement = summary = ""
    if fit.factor_range is not None:
        details["factor_range"] = fit.factor_range
        statement = f"times one factor for each {unit}, {format_range(fit.factor_range)}"
    if fit.offset_range is not None:
        details["offset_range"] = fit.offset_range
        if fit.factor_range is None:
            statement = f"plus one offset for each {unit}, {format_range(fit.offset_range)}"
        else:
            statement += f", plus an offset for each ({format_range(fit.offset_range)})"
            summary = f"actual is expected with one factor and one offset for each {unit}"
    details["axes"] = fit.axes
    return Description(f"actual is expected {statement}", details, summary=summary)


def _describe_nonfinite(cause: NonFinite, axes: Axes, equal_nan: str) -> Description:
    values = " and ".join(cause.values)
    opening = {
        "only_actual": f"actual has {values} where expected is finite",
        "only_expected": f"expected has {values} where actual is finite",
        "same_nans": "both sides are NaN in the same places",
        "same_nans_and_others": "both sides are NaN in the same places",
        "same_places": "both sides have NaN or inf in the same places, of another kind or sign",
        "different_places": "the two sides have NaN or inf in different places",
    }[cause.layout]
    where = f"first at {text.protect_spaces(text.format_short_index(cause.first))}"
    short_where = ""  # The short report gives the first one on its next line.
    details: dict[str, Any] = {"first": cause.first}
    if cause.place is not None:
        place = describe_place(cause.place, axes)
        extent = "all" if cause.all_in_place else "nearly all"
        if cause.is_sampled:
            extent += " of a sample"
        where += f", {extent} in {place.statement}"
        short_where = f", {extent} in {place.summary}"
        details.update(place.details)
    ending = ", but some NaN or inf differ" if cause.layout == "same_nans_and_others" else ""
    advice = _advise_on_nonfinite(cause, equal_nan)
    summary = f"{opening}{short_where}{ending}"
    if advice:  # It is the cause, or the way out, so even the short report has it.
        summary += f". {advice.removesuffix('.')}"
    return Description(f"{opening}, {where}{ending}", details, advice=advice, summary=summary)


def _advise_on_nonfinite(cause: NonFinite, equal_nan: str) -> str:
    if cause.layout == "same_nans_and_others":
        return f"Pass {equal_nan} to see those."
    if cause.layout == "same_nans":
        if cause.is_bitwise:
            return "Their signs or payloads differ."
        return f"Pass {equal_nan} if that is intended."
    if cause.overflowed_format is not None:
        limit = format_number(FLOAT_FORMATS[cause.overflowed_format].largest)
        return f"Expected is beyond {limit} there: an overflow of {cause.overflowed_format}."
    if cause.expected_is_zero:
        return "Expected is 0 there, as a guard against 0/0 would make it."
    return ""


def _describe_noise(noise: Noise) -> Description:
    size = f"{format_number(noise.level, 2)} of the values' size"
    statement = f"no pattern was found in the errors, and they are about {size}"
    details = {"level": noise.level, "within_dtype": noise.is_within_dtype}
    if noise.is_within_dtype:
        return Description(
            f"{statement}, as rounding in {noise.dtype} or another summation order gives",
            details,
            summary=f"no pattern in the errors; at {size} they could be rounding in {noise.dtype}",
        )
    if noise.likely_format == noise.dtype:
        advice = "A long sum in that type or a small bug could each give that."
    else:
        source = "float16 or tf32" if noise.likely_format == "float16" else noise.likely_format
        advice = f"A step in {source or '8 bits'}, a sum that cancels or a small bug could each give that."
    return Description(
        f"{statement}, which is more than rounding in {noise.dtype} explains",
        details,
        advice=advice,
        summary=f"no pattern in the errors, but {size} is a lot for {noise.dtype}",
    )
