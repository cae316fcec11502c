"""Parsing the text that `print_tensor` writes."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

import numpy as np

from tensorprint.nditer import Shape
from tensorprint.sources.text import tokens
from tensorprint.sources.text.bracketed import parse_shape
from tensorprint.sources.text.tokens import Cells, ParseError, TensorText

HEADING = r'Tensor(?: "[^\n]*")?: shape = \[([^\]\n]*)\]'
_SLICE = re.compile(r'\s*Tensor(?: ".*")?, slice \[(.*)\]\s*')
_TILE_RULE = re.compile(r"\s*-[-+]{2,}\s*")
_SKIPPED = re.compile(r"\(skipping \S+ slices")
_Lines = list[tuple[int, list[str]]]  # for each row: its offset in lines, and its cells


def parse_tables(text: str, line: int) -> tuple[TensorText, tuple[int, ...]]:
    """Parse a tensor that is printed as one table for each slice.

    The result has the tables' two axes last. Also return the permutation that restores the axes.
    """
    lines = text.split("\n")
    heading = re.match(HEADING, lines[0])
    assert heading is not None
    shape = parse_shape(" ".join(_split_entries(heading[1])), line)
    if 0 in shape:
        rest = "\n".join(["", *lines[2:]])  # The second line says that the tensor is empty.
        return TensorText(Cells("", line), shape, rest), tuple(range(len(shape)))
    slices = list(_iterate_slices(lines, line))
    table_axes = _find_table_axes(slices[0][0], shape, line + 1)
    order = [axis for axis in range(len(shape)) if axis not in table_axes] + table_axes
    outer = [shape[axis] for axis in order[:-2]]
    table_shape = [1, 1, *(shape[axis] for axis in table_axes)][-2:]  # padded to two axes
    if len(slices) != math.prod(outer):
        raise ParseError(
            line, f"shape {list(shape)} has {math.prod(outer)} slices, not {len(slices)}"
        )
    number_lines = [""] * len(lines)  # Other lines stay as blanks, to keep the line numbers.
    for (label, rows), index in zip(slices, np.ndindex(*outer), strict=True):
        if label is not None and [label[axis] for axis in order[:-2]] != list(map(str, index)):
            raise ParseError(line + rows[0][0] - 1, "this slice is not the next in order")
        for offset, cells in _strip_index_labels(rows, table_shape, len(shape), line):
            number_lines[offset] = " ".join(cells)
    _, last_rows = slices[-1]
    end = last_rows[-1][0] + 1
    tensor = TensorText(
        Cells("\n".join(number_lines[:end]), line),
        tuple(shape[axis] for axis in order),
        "\n".join(["", *lines[end:]]),
    )
    return tensor, tuple(order.index(axis) for axis in range(len(shape)))


def _split_entries(text: str) -> list[str]:
    """Split a shape or an index at its commas, and drop the names of the axes."""
    return [entry.split()[-1] for entry in text.split(",") if entry.strip()]


def _iterate_slices(lines: list[str], line: int) -> Iterator[tuple[list[str] | None, _Lines]]:
    """Yield each slice's index and rows, up to the first line that is no part of a table."""
    label: list[str] | None = None
    rows: _Lines = []
    for offset, text_line in enumerate(lines[1:], 1):
        if heading := _SLICE.fullmatch(text_line):
            if rows:
                yield label, rows
            label, rows = _split_entries(heading[1]), []
            continue
        cells = text_line.replace("|", " ").replace(",", " ").split()
        if _SKIPPED.search(text_line) or "..." in cells:
            raise tokens.elision_error(line + offset)
        if cells and not _TILE_RULE.fullmatch(text_line):
            if cells[0] != "--" and not re.fullmatch(tokens.NUMBER, cells[0]):
                break
            rows.append((offset, cells))
    if not rows:
        raise ParseError(line, "no values follow the heading of this tensor, or of its last slice")
    yield label, rows


def _find_table_axes(label: list[str] | None, shape: Shape, line: int) -> list[int]:
    """Return the axes along which the tables run, given the index in a slice's heading."""
    if label is None:
        return list(range(len(shape)))[-2:]
    whole = [
        axis
        for axis, (entry, n) in enumerate(zip(label, shape, strict=False))
        if entry in (":", f"0:{n}")
    ]
    if len(label) != len(shape) or len(whole) != min(len(shape), 2):
        raise ParseError(
            line, "this is a window on the tensor, so values are missing; print all of it"
        )
    return whole


def _strip_index_labels(rows: _Lines, table_shape: list[int], rank: int, line: int) -> _Lines:
    """Remove any row and column numbers from a table, and check its shape."""
    height, width = table_shape
    labels = [str(n) for n in range(width)] if len(rows[0][1]) == width else None
    if rank and len(rows) == height + 1 and rows[0][1] == labels:
        margin = 1 if rank > 1 else 0  # the cells at the start of a row that hold its number
        if all(cells[:margin] == [str(n)] * margin for n, (_, cells) in enumerate(rows[1:])):
            rows = [(offset, cells[margin:]) for offset, cells in rows[1:]]
    for offset, cells in rows:
        if len(cells) != width:
            raise ParseError(
                line + offset, f"this row has {len(cells)} numbers, but the shape says {width}"
            )
    if len(rows) != height:
        raise ParseError(
            line + rows[-1][0], f"there are {len(rows)} rows, but the shape says {height}"
        )
    return rows
