"""A tensor's statistics as text. `show`, summaries and reports all write them through this module."""

from __future__ import annotations

import math
from typing import Any

from tensorprint.config import TensorPrintConfig
from tensorprint.formatting import numbers, text
from tensorprint.formatting.cells import join_complex
from tensorprint.formatting.styles import Line, Span
from tensorprint.sources.base import Absent
from tensorprint.summary.tensor_stats import TensorStats

STATISTICS = ("min", "max", "mean", "std")
_BARS = "▁▂▃▄▅▆▇█"
_MAX_DIGITS = 21  # enough to tell any two longdoubles apart


def format_number(value: Any, digits: int = 3) -> str:
    """Return a real or complex number to `digits` significant digits, or an integer whole."""
    if isinstance(value, complex):
        return join_complex(format_number(value.real, digits), format_number(value.imag, digits))
    return numbers.format_significant(value, digits)


def format_histogram(stats: TensorStats) -> str:
    """Return the histogram as a row of bars. Even a bin with one value gets a visible bar."""
    if stats.min == stats.max:
        return ""
    tallest = max(stats.histogram, default=0)
    return "".join(
        _BARS[math.ceil(count * len(_BARS) / tallest) - 1] if count else " "
        for count in stats.histogram
    )


def format_statistics(stats: TensorStats, config: TensorPrintConfig) -> dict[str, str]:
    """Return min, max, mean and std by name, with enough digits that min and max differ."""
    usual_digits = digits = max(config.float_precision, 1)
    while digits < _MAX_DIGITS and stats.min != stats.max:
        if format_number(stats.min, digits) != format_number(stats.max, digits):
            break
        digits += 1
    digits_by_name = {"min": digits, "max": digits, "mean": digits, "std": usual_digits}
    if digits > usual_digits and isinstance(stats.mean, float):
        digits_by_name["mean"] += 1  # It lies between two values that barely differ.
    return {
        name: format_number(value, digits_by_name[name])
        for name in STATISTICS
        if (value := getattr(stats, name)) is not None
    }


def format_byte_size(size: int) -> str:
    """Return a number of bytes to three digits, as in "16.4 kB"."""
    for power, unit in enumerate(("B", "kB", "MB", "GB", "TB")):
        if size < 999.5 * 1000**power:
            return f"{size / 1000**power:.3g} {unit}"
    return f"{size / 1000**5:.0f} PB"


def format_type(dtype: str, shape: str, device: str | None) -> str:
    """Return a tensor's type, as in "float32[2, 3] cuda:0". The CPU is not named."""
    suffix = "" if device in (None, "cpu") else f" {device}"
    return text.escape_unprintable(f"{dtype}{shape}{suffix}")


def distribution_fields(stats: TensorStats, config: TensorPrintConfig) -> list[Span]:
    """Return the fields that describe the finite values: min, max, mean, std and the histogram."""
    fields = [Span(f"{name} {value}") for name, value in format_statistics(stats, config).items()]
    if histogram := format_histogram(stats):
        fields.append(Span(histogram))
    return fields


def summary_fields(stats: TensorStats, config: TensorPrintConfig) -> list[Span]:
    """Return the fields that follow the type on a tensor's summary line."""
    if not stats.size:
        return [Span("(empty)")]
    fields = distribution_fields(stats, config)
    if stats.zeros == stats.size:
        fields.append(Span("all zeros"))
    elif stats.zeros:
        fields.append(Span(f"zeros {text.format_count(stats.zeros, config.thousands_sep)}"))
    if (special := describe_special_values(stats, config)).text:
        fields.append(special)
    return fields


def summary_line(
    name: str | None, summary: TensorStats | Absent, config: TensorPrintConfig
) -> Line:
    """Return the line that `print_summary` writes for one tensor."""
    if isinstance(summary, Absent):
        described = format_type(summary.dtype_name, text.format_shape_of(summary), summary.device)
        fields = [describe_absence(summary)]
    else:
        described = format_type(summary.dtype, text.format_bracketed(summary.shape), summary.device)
        fields = summary_fields(summary, config)
    line = [*format_label(name), Span(described)]
    for field in fields:
        line += [Span("  "), field]
    return line


def format_label(name: str | None) -> Line:
    """Return "name: ", or nothing if there is no name."""
    return [] if name is None else [Span(text.escape_unprintable(name), "heading"), Span(": ")]


def describe_absence(source: Absent) -> Span:
    """Return the reason that a tensor has no values."""
    return Span(text.escape_unprintable(f"(no values: {source.reason})"), "faint")


def describe_unread(size: int) -> Span:
    """Return the remark on lazy data of `size` bytes that was too large to read."""
    remark = f"lazy and large ({format_byte_size(size)}), so not read whole"
    return Span(f"{remark}; tp.print_summary gives statistics", "faint")


def describe_special_values(stats: TensorStats, config: TensorPrintConfig) -> Span:
    """Return the counts of masked, NaN and infinite elements. The text is empty if there are none."""
    counts = {"masked": stats.masked, "nan": stats.nans, "inf": stats.infs}
    words = "  ".join(
        f"{kind} {text.format_count(count, config.thousands_sep)}"
        for kind, count in counts.items()
        if count
    )
    if stats.first_nonfinite is None:
        return Span(words)
    return Span(f"{words} (first at {text.format_bracketed(stats.first_nonfinite)})", "bad")
