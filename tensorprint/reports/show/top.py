"""The lines of `show(x, top=k)`: the largest values of each row, with their indices."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorprint import dtypes
from tensorprint.dtypes import Array
from tensorprint.formatting import text
from tensorprint.formatting.cells import find_roles
from tensorprint.formatting.styles import Line, Span, wrap_fields
from tensorprint.formatting.window import Window, read_at
from tensorprint.reports.show.layout import CellLayout
from tensorprint.sources.base import Source, split_mask

_BLOCK_SIZE = 2**20  # This many elements of a row are ranked at a time, which bounds the memory.
_GAP = "   "


class _RankedRow(NamedTuple):
    label: str
    indices: list[int]
    values: Array


def draw_top_values(layout: CellLayout, window: Window, count: int, height: int) -> list[Line]:
    """Return the `count` largest values of as many rows as fit in `height` lines."""
    source = window.source
    if dtypes.info(source.dtype).kind in ("text", "complex"):
        remark = f"(top= needs real numbers, not {text.escape_unprintable(source.dtype_name)})"
        return wrap_fields([[Span(remark, "faint")]], layout.width, indent="  ")
    has_limits = layout.options.sets(layout.config, "slice_limit", "row_limit")
    slices, rows, _ = window.extent
    most_rows = max(height - 1, 1)
    while True:
        if not has_limits:
            shown_slices = min(slices, max(most_rows // rows, 2), most_rows)
            window.set_limits(shown_slices, most_rows // shown_slices, None)
        shown_rows = window.slices.size * window.rows.size
        lines = _draw_rows(layout, _rank_rows(window, count))
        if has_limits or len(lines) < height or shown_rows == 1:
            break
        most_rows = max((height - 1) // math.ceil(len(lines) / shown_rows), 1)  # The rows wrap.
    if skipped := slices * rows - shown_rows:
        more = text.format_count_of(skipped, "more row", layout.config.thousands_sep)
        lines.append([Span(f"  ({more})", "faint")])
    return lines


def _rank_rows(window: Window, count: int) -> list[_RankedRow]:
    """Return the `count` largest values of each shown row, with their column indices."""
    ranked = []
    for nth_slice, nth_row in itertools.product(*map(range, window.shape[:2])):
        index = window.locate_row(nth_slice, nth_row)
        label = window.format_index(":" if isinstance(entry, range) else entry for entry in index)
        ranked.append(_RankedRow(label, *_find_largest(window.source, index, count)))
    return ranked


def _draw_rows(layout: CellLayout, rows: Sequence[_RankedRow]) -> list[Line]:
    cell_format = layout.list_formats(np.concatenate([row.values for row in rows]))[0]
    texts = [cell_format.texts(row.values) for row in rows]
    label_width = max(text.display_width(row.label) for row in rows)
    index_width = max((len(str(index)) for row in rows for index in row.indices), default=0)
    value_width = max((text.display_width(cell) for cells in texts for cell in cells), default=0)
    field_width = index_width + 2 + value_width
    hanging = " " * min(2 + label_width + len(_GAP), max(layout.width - field_width, 0))
    lines = []
    for row, cells in zip(rows, texts, strict=True):
        fields = [[Span(text.align_left(row.label, label_width), "faint")]]
        for index, cell, role in zip(row.indices, cells, find_roles(row.values), strict=True):
            value = text.align_right(cell, value_width)
            fields.append([Span(f"{index:>{index_width}}: {value}", role)])
        lines += wrap_fields(fields, layout.width, indent="  ", hanging=hanging, gap=_GAP)
    return lines


def _find_largest(
    source: Source, index: Sequence[int | range], count: int
) -> tuple[list[int], Array]:
    """Return the columns and values of a row's largest elements. NaN is largest, as in torch.topk."""
    columns = next((entry for entry in index if isinstance(entry, range)), range(1))
    if columns.step < 0:
        columns = columns[::-1]
    indices, values = np.zeros(0, np.int64), np.zeros(0, source.dtype)
    for start in range(0, len(columns), _BLOCK_SIZE):
        run = columns[start : start + _BLOCK_SIZE]
        part = slice(run.start, run.stop, run.step)
        at = tuple(part if isinstance(entry, range) else entry for entry in index)
        data, mask = split_mask(read_at(source, at).reshape(-1))
        visible = slice(None) if mask is None else ~mask
        indices = np.concatenate([indices, np.arange(run.start, run.stop, run.step)[visible]])
        values = np.concatenate([values, data[visible]])
        # The values are sorted in reverse, so that of equal values the earlier comes first.
        order = np.argsort(dtypes.widen(values)[::-1], kind="stable")[::-1]
        largest = values.size - 1 - order[:count]
        indices, values = indices[largest], values[largest]
    return indices.tolist(), values
