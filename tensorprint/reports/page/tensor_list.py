"""A table with a row for each of many tensors. The page's script sorts, filters and opens it."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tensorprint.formatting import html, text
from tensorprint.formatting.styles import Role, Span

# Room for what a page holds besides its table's rows: the script, the style and the headings.
_OVERHEAD_BYTES = 100_000
# The rows alone may take this share of a page, so that many of them can still be opened.
_MAX_ROW_SHARE = 1 / 2
_BUTTON_BYTES = 100  # The markup that a row gains if it can be opened.


class Column(NamedTuple):
    title: str
    is_numeric: bool = False


class Cell(NamedTuple):
    text: str = ""
    sort_key: float | None = None  # for a numeric column
    role: Role = "plain"


class Row(NamedTuple):
    """One tensor's row: its name, its other cells, and the details that a click on it opens."""

    name: str
    cells: Sequence[Cell]
    # Flagged rows are the last to be left out, and the reader can hide all the others.
    is_flagged: bool = False
    write_details: Callable[[], str] | None = None  # returns the HTML that the row opens to
    starts_open: bool = False


def write_tensor_list(
    columns: Sequence[Column], rows: Sequence[Row], flag_label: str, max_page_bytes: int
) -> str:
    """Return the table within `max_page_bytes`, with a note on anything that did not fit.

    `columns` are those after the name. `flag_label` is the switch that hides the unflagged rows.
    """
    by_priority = sorted(
        range(len(rows)),
        key=lambda number: (not rows[number].starts_open, not rows[number].is_flagged),
    )
    room = max_page_bytes - _OVERHEAD_BYTES
    row_room = room * _MAX_ROW_SHARE
    written: dict[int, str] = {}
    for number in by_priority:
        entry = _write_entry(rows[number], columns, details=None)
        if _count_bytes(entry) > row_room:
            break
        written[number] = entry
        row_room -= _count_bytes(entry)
        room -= _count_bytes(entry)

    unopened = 0
    for number in written:
        write_details = rows[number].write_details
        if write_details is None:
            continue
        # Once one does not fit, the others are not even written, since that takes time.
        details = None if unopened else write_details()
        if details is None or _count_bytes(details) + _BUTTON_BYTES > room:
            unopened += 1
        else:
            written[number] = _write_entry(rows[number], columns, details)
            room -= _count_bytes(details) + _BUTTON_BYTES

    entries = "".join(written[number] for number in sorted(written))
    table = html.write_element("table", _write_headings(columns) + entries)
    content = (
        html.write_element("div", "", {"class": "tp-row"})
        + _write_omissions(len(rows) - len(written), unopened, max_page_bytes)
        + html.write_element("div", table, {"class": "tp-scroll"})
    )
    attributes = {
        "class": "tp-list",
        "data-flag-label": flag_label,
        "data-lm-suppress-shortcuts": "true",
    }
    return html.write_element("div", content, attributes)


def _write_headings(columns: Sequence[Column]) -> str:
    headings = [
        html.write_element(
            "th",
            html.write_text("button", column.title, {"class": "tp-plain-button"}),
            {"class": "tp-number" if column.is_numeric else None},
        )
        for column in (Column("name"), *columns)
    ]
    return html.write_element("thead", html.write_element("tr", "".join(headings)))


def _write_entry(row: Row, columns: Sequence[Column], details: str | None) -> str:
    """Return the `<tbody>` of one tensor. A browser does no work on details in a `<template>`."""
    name = text.escape_unprintable(row.name)
    if details is None:
        name_cell = html.write_text("td", name, {"class": "tp-closed"})
        template = ""
    else:
        button_attributes = {"class": "tp-plain-button", "aria-expanded": "false"}
        name_cell = html.write_element("td", html.write_text("button", name, button_attributes))
        template = html.write_element("template", details)
    cells = "".join(map(_write_cell, row.cells, columns))
    attributes = {
        "data-flagged": "" if row.is_flagged else None,
        "data-open": "" if row.starts_open else None,
    }
    return html.write_element(
        "tbody", html.write_element("tr", name_cell + cells) + template, attributes
    )


def _write_cell(cell: Cell, column: Column) -> str:
    content = html.write_spans([Span(text.escape_unprintable(cell.text), cell.role)])
    if not column.is_numeric or cell.sort_key is None:
        return html.write_element("td", content)
    # The script reads no "inf", and a NaN belongs at the top as well.
    key = cell.sort_key if math.isfinite(cell.sort_key) else sys.float_info.max
    return html.write_element("td", content, {"class": "tp-number", "data-key": f"{key:.17g}"})


def _write_omissions(unlisted: int, unopened: int, max_page_bytes: int) -> str:
    """Return a note on how many rows, and how many rows' details, did not fit in the page."""
    omissions = []
    if unlisted:
        omissions.append(f"the rows of {text.format_count_of(unlisted, 'tensor')}")
    if unopened:
        omissions.append(f"the details of {text.format_count_of(unopened, 'row')}")
    if not omissions:
        return ""
    sentence = (
        f"To stay within {max_page_bytes // 10**6} MB, this page leaves out"
        f" {' and '.join(omissions)}. Choose fewer tensors to see them."
    )
    return html.write_text("div", sentence, {"class": "tp-note"})


def _count_bytes(markup: str) -> int:
    return len(markup.encode(errors="replace"))
