"""The text of `print_tensor`."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

import numpy as np

from tensorprint.nditer import Shape
from tensorprint.sources.text import words
from tensorprint.sources.text.bracketed import lengths
from tensorprint.sources.text.words import Cells, Found, refusal

HEADING = r'Tensor(?: "[^\n]*")?: shape = \[([^\]\n]*)\]'
_SLICE = re.compile(r'\s*Tensor(?: ".*")?, slice \[(.*)\]\s*')
_TILE_RULE = re.compile(r"\s*-[-+]{2,}\s*")
_SKIPPED = re.compile(r"\(skipping \S+ slices")
_Lines = list[tuple[int, list[str]]]  # each with its place in the text


def table(text: str, line: int) -> tuple[Found, tuple[int, ...]]:
    """The tensor as it is drawn, slice by slice, and the axes that turn that into the tensor."""
    lines = text.split("\n")
    heading = re.match(HEADING, lines[0])
    assert heading is not None
    shape = lengths(" ".join(_entries(heading[1])), line)
    if 0 in shape:
        return Found(Cells("", line), shape, "\n".join(["", *lines[2:]])), tuple(range(len(shape)))
    slices = list(_slices(lines, line))
    drawn = _drawn_axes(slices[0][0], shape, line + 1)
    order = [axis for axis in range(len(shape)) if axis not in drawn] + drawn
    outer, plane = [shape[axis] for axis in order[:-2]], [1, 1, *(shape[a] for a in drawn)][-2:]
    if len(slices) != math.prod(outer):
        raise refusal(line, f"shape {list(shape)} has {math.prod(outer)} slices, not {len(slices)}")
    kept = [""] * len(lines)
    for (label, rows), index in zip(slices, np.ndindex(*outer), strict=True):
        if label is not None and [label[axis] for axis in order[:-2]] != list(map(str, index)):
            raise refusal(line + rows[0][0] - 1, "this slice is not the next in order")
        for nth, cells in _without_indices(rows, plane, len(shape), line):
            kept[nth] = " ".join(cells)
    end = slices[-1][1][-1][0] + 1
    found = Found(
        Cells("\n".join(kept[:end]), line),
        tuple(shape[axis] for axis in order),
        "\n".join(["", *lines[end:]]),
    )
    return found, tuple(order.index(axis) for axis in range(len(shape)))


def _entries(text: str) -> list[str]:
    """Without the names of the axes."""
    return [entry.split()[-1] for entry in text.split(",") if entry.strip()]


def _slices(lines: list[str], line: int) -> Iterator[tuple[list[str] | None, _Lines]]:
    """Each one's index and rows, up to the first line that is no part of a table."""
    label: list[str] | None = None
    rows: _Lines = []
    for nth, each in enumerate(lines[1:], 1):
        if heading := _SLICE.fullmatch(each):
            if rows:
                yield label, rows
            label, rows = _entries(heading[1]), []
            continue
        cells = each.replace("|", " ").replace(",", " ").split()
        if _SKIPPED.search(each) or "..." in cells:
            raise words.elided(line + nth)
        if cells and not _TILE_RULE.fullmatch(each):
            if cells[0] != "--" and not re.fullmatch(words.NUMBER, cells[0]):
                break
            rows.append((nth, cells))
    if not rows:
        raise refusal(line, "no values follow the heading of this tensor, or of its last slice")
    yield label, rows


def _drawn_axes(label: list[str] | None, shape: Shape, line: int) -> list[int]:
    if label is None:
        return list(range(len(shape)))[-2:]
    whole = [
        axis
        for axis, (entry, n) in enumerate(zip(label, shape, strict=False))
        if entry in (":", f"0:{n}")
    ]
    if len(label) != len(shape) or len(whole) != min(len(shape), 2):
        raise refusal(
            line, "this is a window on the tensor, so values are missing; print all of it"
        )
    return whole


def _without_indices(rows: _Lines, plane: list[int], rank: int, line: int) -> _Lines:
    height, width = plane
    labels = [str(n) for n in range(width)] if len(rows[0][1]) == width else None
    if rank and len(rows) == height + 1 and rows[0][1] == labels:
        margin = int(rank > 1)
        if all(cells[:margin] == [str(n)] * margin for n, (_, cells) in enumerate(rows[1:])):
            rows = [(nth, cells[margin:]) for nth, cells in rows[1:]]
    for nth, cells in rows:
        if len(cells) != width:
            raise refusal(
                line + nth, f"this row has {len(cells)} numbers, but the shape says {width}"
            )
    if len(rows) != height:
        raise refusal(
            line + rows[-1][0], f"there are {len(rows)} rows, but the shape says {height}"
        )
    return rows
