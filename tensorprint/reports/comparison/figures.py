"""The figures of a report as text: types, statistics, norms, and the errors of single elements."""

from __future__ import annotations

import decimal
import math
from collections.abc import Sequence
from typing import Any

from tensorprint.comparison.result import Element, Errors, TensorResult
from tensorprint.config import TensorPrintConfig
from tensorprint.formatting import numbers, text
from tensorprint.formatting.axes import Axes
from tensorprint.formatting.styles import Line, Span, line_width, strip_line, wrap_sentence
from tensorprint.reduce.results import Norms
from tensorprint.reports.comparison.values import format_elements
from tensorprint.reports.show.summaries import format_type, summary_fields

LONGEST_INTEGER = 2**66  # Two 64-bit integers differ by less; a larger error gets an exponent.
_MAX_ULPS = 1000  # Beyond this, the relative error is easier to read than a count of steps.
_NEAREST_COSINE = 1e-6  # A cosine gets the digits that tell it from 1, down to this gap.
_PERCENT_RANGE = (1e-4, 10)  # Relative errors outside it are easier to read as plain numbers.
_MAX_DTYPE_WIDTH, _MAX_SHAPE_WIDTH, _MAX_INDEX_WIDTH = 24, 48, 60
_LABEL_WIDTH = len("  expected  ")


def describe_types(result: TensorResult, axes: Axes) -> str:
    """Return the dtype, shape and device, as in "float32[3]".

    Shapes or checked dtypes that differ are not contrasted, since the report's first line does
    that.
    """
    actual, expected = _name_dtypes(result)
    shape = "" if result.shapes_differ else _format_shape(axes)
    described = format_type(actual, shape, result.actual.device)
    devices_differ = result.actual.device != result.expected.device
    if devices_differ or (actual != expected and not result.dtypes_differ):
        described += f" against {format_type(expected, '', result.expected.device)}"
    return described


def format_statistics(
    result: TensorResult, axes: Axes, config: TensorPrintConfig, width: int
) -> list[Line]:
    """Return a line for each side with its type and statistics, wrapped between figures."""
    expected_shape = _shorten_list(text.format_bracketed(result.expected.shape), _MAX_SHAPE_WIDTH)
    sides, shapes = (result.actual, result.expected), (_format_shape(axes), expected_shape)
    types = [
        _shorten_list(format_type(dtype, shape, side.device), width - _LABEL_WIDTH)
        for side, dtype, shape in zip(sides, _name_dtypes(result), shapes, strict=True)
    ]
    type_width = max(map(text.display_width, types))
    lines = []
    for name, side, described in zip(("actual", "expected"), sides, types, strict=True):
        line = [Span(f"  {name}".ljust(_LABEL_WIDTH) + text.align_left(described, type_width))]
        for field in summary_fields(side, config):
            field_width = text.display_width(field.text)
            if line_width(line) + 2 + field_width > width:
                lines.append(strip_line(line))
                line = [Span(" " * (_LABEL_WIDTH - 2))]
            if _LABEL_WIDTH + field_width > width:
                lines += wrap_sentence(" ", field.text, width)
            else:
                line += [Span("  "), field]
        lines.append(strip_line(line))
    return [line for line in lines if line]


def describe_norms(result: TensorResult) -> list[str]:
    """Return the relative L2 error and the cosine as phrases, where they say anything."""
    if not result.max_abs_error or result.size == 1:
        return []
    error, cosine = format_norms(result.norms)
    phrases = []
    if error and not result.is_over_norm_limit:  # The verdict gives it then.
        phrases.append(text.protect_spaces(f"relative L2 error {error}"))
    if cosine:
        phrases.append(text.protect_spaces(f"cosine {cosine}"))
    return phrases


def format_norms(norms: Norms) -> tuple[str, str]:
    """Return the relative L2 error and the cosine. Each is "" where it is undefined."""
    error, cosine = norms.relative_error, norms.cosine
    error_text = "" if error is None else numbers.format_significant(error, 3)
    if cosine is None:
        return error_text, ""
    if abs(cosine) <= 0.1:
        return error_text, numbers.format_significant(cosine, 2)
    nines = int(-math.log10(max(1 - abs(cosine), _NEAREST_COSINE)))
    return error_text, numbers.format_fixed(cosine, max(nines + 1, 4))


def describe_largest_errors(result: TensorResult, config: TensorPrintConfig) -> str:
    """Return the sentence with the largest absolute, relative and ulp errors of any element."""
    figures = [
        f"abs {format_absolute_error(result.max_abs_error)}",
        f"rel {numbers.format_significant(result.max_rel_error, 3)}",
    ]
    if ulps := _describe_ulps(result.max_ulp_error or 0, result, config):
        figures.append(ulps)
    return f"Largest errors: {', '.join(map(text.protect_spaces, figures))}."


def describe_worst(result: TensorResult, axes: Axes, config: TensorPrintConfig) -> list[str]:
    """Return a sentence on the worst element, and one on the worst finite one if that is another."""
    assert result.worst is not None
    title = "Worst"
    if result.worst.errors is None or _is_boolean(result):
        title = "First"  # NaNs, strings and booleans have no error to rank them by.
        if result.worst_finite is not None and result.nonfinite_mismatches:
            title = "Worst"
    titled = [(title, result.worst)]
    if result.nonfinite_mismatches and result.worst_finite is not None:
        titled.append(("Worst finite", result.worst_finite))
    sentences = []
    for title, element in titled:
        sentence = f"{title} at {_describe_values([element], axes, config)[0]}"
        facts = _describe_errors(element, result, config)
        if facts:
            sentence += f" ({', '.join(facts)})"
        sentences.append(f"{sentence}.")
    return sentences


def describe_gap(result: TensorResult, axes: Axes, config: TensorPrintConfig) -> str:
    """Return where and how far apart the worst pair is, for a report that shows the values."""
    assert result.worst is not None
    element = result.worst_finite or result.worst
    place = f"At {_format_index(element, axes)}"
    facts = _describe_errors(element, result, config)
    if element.errors is None or not element.errors.absolute or _is_boolean(result):
        if result.size == 1:
            return ""
        return f"{place} they differ{' first' if result.mismatches > 1 else ''}."
    sentence = f"are {facts[0]}"
    if facts[1:]:
        sentence += f" ({', '.join(facts[1:])})"
    if result.size == 1:
        return f"They {sentence}."
    if result.mismatches - result.nonfinite_mismatches > 1:
        place += ", the worst,"
    return f"{place} they {sentence}."


def describe_others(elements: Sequence[Element], axes: Axes, config: TensorPrintConfig) -> str:
    """Return a sentence that gives the index and values of a few more mismatches."""
    return f"Also at {'; at '.join(_describe_values(elements, axes, config))}."


def _describe_values(
    elements: Sequence[Element], axes: Axes, config: TensorPrintConfig
) -> list[str]:
    """Return a phrase such as "[2, 5]: 1.5 against 3" for each element."""
    return [
        f"{_format_index(element, axes)}: {actual} against {expected}"
        for element, (actual, expected) in zip(
            elements, format_elements(elements, config), strict=True
        )
    ]


def _describe_errors(
    element: Element, result: TensorResult, config: TensorPrintConfig
) -> list[str]:
    """Return phrases such as "0.1 apart", "3.2%" and "4 ulp", leaving out what means nothing."""
    phrases = []
    errors = element.errors
    if errors is not None and errors.absolute and not _is_boolean(result):
        phrases.append(f"{format_absolute_error(errors.absolute)} apart")
        # Integers are mostly ids, indices and codes, of which a share means nothing.
        if result.has_floats and errors.relative < math.inf:
            phrases.append(_format_relative(errors))
        if ulps := _describe_ulps(errors.ulps, result, config):
            phrases.append(ulps)
    phrases = list(map(text.protect_spaces, phrases))
    if element.bound:
        phrases.append(element.bound)
    return phrases


def _describe_ulps(ulps: int, result: TensorResult, config: TensorPrintConfig) -> str:
    """Return a count of ulps, or "" if it is too large to mean anything or actual has no format."""
    number_format = result.formats[0]
    if number_format is None or not ulps:
        return ""
    # 2**mantissa_bits steps make a factor of two, which is too much to be rounding.
    limit = min(_MAX_ULPS, 2**number_format.mantissa_bits // 2)
    if ulps > limit and not result.rule_counts_ulps:
        return ""
    phrase = f"{text.format_count(ulps, config.thousands_sep)} ulp"
    if result.actual.dtype != result.expected.dtype:
        phrase += f" of {result.actual.dtype}"
    return phrase


def format_absolute_error(error: Any) -> str:
    """Return an error in three digits, or in full if it is an integer of ordinary size."""
    if isinstance(error, int) and error >= LONGEST_INTEGER:
        return f"{decimal.Decimal(error):.3g}"
    return numbers.format_significant(error, 3)


def _format_relative(errors: Errors) -> str:
    if _PERCENT_RANGE[0] <= errors.relative < _PERCENT_RANGE[1]:
        return f"{numbers.format_significant(100 * errors.relative, 2)}%"
    return f"rel {numbers.format_significant(errors.relative, 3)}"


def _format_index(element: Element, axes: Axes) -> str:
    return text.protect_spaces(_shorten_list(axes.format_index(element.index), _MAX_INDEX_WIDTH))


def _format_shape(axes: Axes) -> str:
    return _shorten_list(axes.format_index(axes.shape), _MAX_SHAPE_WIDTH)


def _shorten_list(listed: str, width: int) -> str:
    """Shorten a shape or an index to `width` by leaving out whole entries from its middle."""
    entries = listed.split(", ")
    shown, kept = listed, len(entries)
    while text.display_width(shown) > width and kept > 2:
        kept -= 1
        shown = ", ".join([*entries[: kept - kept // 2], "...", *entries[-(kept // 2) :]])
    return text.shorten(shown, width)


def _name_dtypes(result: TensorResult) -> list[str]:
    """Return the name of each side's dtype. Text that names none is called "text"."""
    return [
        "text" if is_untyped else text.shorten(side.dtype, _MAX_DTYPE_WIDTH)
        for side, is_untyped in zip(
            (result.actual, result.expected), result.is_untyped, strict=True
        )
    ]


def _is_boolean(result: TensorResult) -> bool:
    return result.actual.dtype == result.expected.dtype == "bool"
