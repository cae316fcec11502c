"""The report of checking tensors against specs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tensorprint.config import TensorPrintConfig
from tensorprint.errors import did_you_mean
from tensorprint.formatting import text
from tensorprint.formatting.styles import Line, Span, align_columns, line_width, wrap_sentence
from tensorprint.nditer import Shape
from tensorprint.reports.comparison.failure import report_width


class TensorType(NamedTuple):
    """What a spec requires of a tensor."""

    dtype: str
    is_byte_swapped: bool
    shape: Shape


class SpecRow(NamedTuple):
    """One name, with the type that was given for it and the type that is wanted."""

    name: str
    given: TensorType | None
    wanted: TensorType | None

    @property
    def is_faulty(self) -> bool:
        """Whether a wanted tensor is missing or has another type. An unused one is no fault."""
        return self.wanted is not None and self.given != self.wanted


def report(rows: Sequence[SpecRow], config: TensorPrintConfig) -> list[Line]:
    """Return a headline and a table, or a paragraph for each row where the table would not fit."""
    width = report_width(config)
    headline = wrap_sentence("", _describe_verdict(rows), width)
    cells = [
        (
            text.escape_unprintable(row.name),
            _describe_type(row.given),
            _describe_type(row.wanted),
            _describe_status(row, rows),
        )
        for row in rows
    ]
    table = align_columns(
        [
            [Span(f"  {name}"), *map(Span, others)]
            for name, *others in [("name", "given", "wanted", "status"), *cells]
        ],
        "<<<<",
    )
    if max(map(line_width, table)) <= width:
        return headline + table
    lines = headline
    for name, given, wanted, status in cells:
        given, wanted = text.protect_spaces(given), text.protect_spaces(wanted)
        lines += wrap_sentence("", f"{name}: {status}; given {given}, wanted {wanted}", width)
    return lines


def describe_faults(rows: Sequence[SpecRow]) -> str:
    """Return the faulty rows in one line, for the message of an exception."""
    return "; ".join(
        f"{row.name!r} should be {_describe_type(row.wanted)} ({_describe_status(row, rows)})"
        for row in rows
        if row.is_faulty
    )


def _describe_verdict(rows: Sequence[SpecRow]) -> str:
    faults = sum(row.is_faulty for row in rows)
    wanted = text.format_count_of(sum(row.wanted is not None for row in rows), "wanted tensor")
    if not faults:
        return f"Specs match: {wanted} given"
    verb = "is" if faults == 1 else "are"
    return f"Specs differ: {faults} of {wanted} {verb} missing or wrong"


def _describe_status(row: SpecRow, all_rows: Sequence[SpecRow]) -> str:
    given, wanted = row.given, row.wanted
    if wanted is None:
        return "unused"
    if given is None:
        unused_names = [other.name for other in all_rows if other.wanted is None]
        return "missing" + did_you_mean(row.name, unused_names)
    wrong = []
    if (given.dtype, given.is_byte_swapped) != (wanted.dtype, wanted.is_byte_swapped):
        wrong.append("dtype")
    if given.shape != wanted.shape:
        wrong.append("shape")
    return f"wrong {' and '.join(wrong)}" if wrong else "ok"


def _describe_type(tensor_type: TensorType | None) -> str:
    if tensor_type is None:
        return "-"
    dtype = tensor_type.dtype
    if tensor_type.is_byte_swapped:
        dtype += " (byte-swapped)"
    return text.escape_unprintable(f"{dtype}{list(tensor_type.shape)}")
