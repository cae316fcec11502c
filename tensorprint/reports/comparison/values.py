"""The parts of a report that show values: two rows, two tables, or a list of mismatches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tensorprint import nditer
from tensorprint.comparison.elements import find_offset
from tensorprint.comparison.result import Corner, Element, Neighbourhood, Patch, TensorResult
from tensorprint.config import TensorPrintConfig
from tensorprint.formatting import text
from tensorprint.formatting.axes import Axes
from tensorprint.formatting.pairs import PairFormat, add_differing_bits
from tensorprint.formatting.styles import (
    Line,
    Role,
    Span,
    align_columns,
    line_width,
    strip_line,
    wrap_sentence,
)
from tensorprint.nditer import Index, Region, Shown

_MAX_CUT_MATRIX = 8  # elements; a larger matrix that overflows two rows reads better as tables
_LISTED = 3  # mismatches, unless all of them are known
_MIN_SIDE_BY_SIDE = 3  # columns; if fewer fit beside each other, the two tables are stacked
_TABLE_GAP = 4
_MORE_COLUMNS = Span("...", "faint")  # after the last column number of a table that stops short
_LABELS = ("  actual    ", "  expected  ")
_INDEX_LABEL = "  index     "
_COLUMN_GAP = 2
_ELISION = ["", "...", "..."]  # the column that stands for the rest of a row
_ELISION_WIDTH = len("...") + _COLUMN_GAP


class ShownValues(NamedTuple):
    """Lines that show some elements of both tensors."""

    lines: list[Line]
    mismatches: set[Index]  # the indices of the mismatches among them


class _Plane(NamedTuple):
    """The rows and columns of a region that a table shows."""

    row_axis: int | None  # None if the tensor has only one axis that is longer than 1
    column_axis: int
    rows: Sequence[int]
    columns: Sequence[int]
    centre: Index  # gives the index along every other axis

    def list_indices(self, columns: Sequence[int]) -> list[Index]:
        """Return the indices of the cells in these columns, row by row."""
        indices, index = [], list(self.centre)
        for row in self.rows:
            if self.row_axis is not None:
                index[self.row_axis] = row
            for column in columns:
                index[self.column_axis] = column
                indices.append(tuple(index))
        return indices


def format_elements(
    elements: Sequence[Element], config: TensorPrintConfig
) -> list[tuple[str, str]]:
    """Return the texts of actual and expected for each of these mismatches."""
    actual = Patch.concatenate([element.actual for element in elements]).to_array()
    expected = Patch.concatenate([element.expected for element in elements]).to_array()
    texts = PairFormat(actual, expected, config).format_significant()
    return add_differing_bits(texts, actual, expected, [True] * len(elements))


def format_rows(result: TensorResult, config: TensorPrintConfig, width: int) -> ShownValues | None:
    """Return a row of values for each side, with a star on each mismatch.

    `result.neighbourhood` must cover the whole tensor, unless only one axis is longer than 1. A
    long row is cut around the worst element, under a row of indices. Rows of a matrix are joined by
    bars. Return None if nothing fits, or if the matrix is too large to be cut.
    """
    assert result.neighbourhood is not None and result.worst is not None
    region, actual, expected, is_mismatch = result.neighbourhood
    sides, marks = (actual.to_array(), expected.to_array()), is_mismatch.tolist()
    pairs = add_differing_bits(PairFormat(*sides, config).format_significant(), *sides, marks)
    columns = [_align_signs(pair) for pair in pairs]
    for column, is_marked in zip(columns, marks, strict=True):
        if is_marked:
            column[0] += "*"
    shape, count = result.actual.shape, len(columns)
    long_axes = [axis for axis, length in enumerate(shape) if length > 1]

    def collect(offsets: range) -> set[Index]:
        return {_index_at(offset, region) for offset in offsets if marks[offset]}

    if count == result.size:
        barred = _add_bars(columns, row_length=shape[long_axes[-1]] if long_axes else 1)
        widths = _measure_columns(barred)
        if _fits_after_label(sum(widths), width):
            return ShownValues(_join_columns(barred, widths, _LABELS), collect(range(count)))
    if len(long_axes) == 1:
        start, length = region[long_axes[0]].start, shape[long_axes[0]]
        labels = [str(start + offset) for offset in range(count)]
    elif result.size <= _MAX_CUT_MATRIX:
        start, length = 0, count
        labels = [text.format_bracketed(_index_at(offset, region)) for offset in range(count)]
    else:
        return None

    centre = find_offset(result.worst.index, region) or 0
    indexed = [[label, *column] for label, column in zip(labels, columns, strict=True)]
    widths = _measure_columns(indexed)
    for shown in range(count, 0, -1):
        offsets = Shown.around(count, shown, centre).head
        chosen = indexed[offsets.start : offsets.stop]
        chosen_widths = widths[offsets.start : offsets.stop]
        if start + offsets.start > 0:
            chosen, chosen_widths = [_ELISION, *chosen], [_ELISION_WIDTH, *chosen_widths]
        if start + offsets.stop < length:
            chosen, chosen_widths = [*chosen, _ELISION], [*chosen_widths, _ELISION_WIDTH]
        if _fits_after_label(sum(chosen_widths), width):
            lines = _join_columns(chosen, chosen_widths, (_INDEX_LABEL, *_LABELS))
            return ShownValues(lines, collect(offsets))
    return None


def format_tables(
    result: TensorResult,
    axes: Axes,
    config: TensorPrintConfig,
    width: int,
    max_rows: int,
    *,
    all_columns: bool = False,
) -> ShownValues:
    """Return a table for each side around the worst element: side by side, or else stacked.

    With `all_columns`, return no lines unless the tables can show every column of the tensor.
    """
    assert result.neighbourhood is not None and result.worst is not None
    plane = _choose_plane(result.neighbourhood.region, result.worst.index, axes, max_rows)
    cells = _format_cells(result.neighbourhood, plane.list_indices(plane.columns), config)
    length, centre = axes.shape[plane.column_axis], plane.centre[plane.column_axis]
    min_columns = length if all_columns else 1
    stacked = None
    for count in range(len(plane.columns), min_columns - 1, -1):
        chosen = Shown.around(len(plane.columns), count, centre - plane.columns[0]).head
        columns = plane.columns[chosen.start : chosen.stop]
        shown = plane.list_indices(columns)
        mismatches = {index for index in shown if cells[index][0].role == "bad"}
        left = _format_table("actual", plane, columns, [cells[index][0] for index in shown])
        right = _format_table("expected", plane, columns, [cells[index][1] for index in shown])
        left_width = line_width(left[0])  # The lines of one table are equally wide.
        if columns[-1] < length - 1:
            left[0].append(_MORE_COLUMNS)
            right[0].append(_MORE_COLUMNS)
        right_width = line_width(strip_line(right[0]))

        is_enough = count >= min(len(plane.columns), _MIN_SIDE_BY_SIDE)
        if is_enough and left_width + _TABLE_GAP + right_width <= width:
            lines = [
                [*actual, Span(" " * (left_width + _TABLE_GAP - line_width(actual))), *expected]
                for actual, expected in zip(left, right, strict=True)
            ]
            return ShownValues(_finish_tables(lines, plane, axes, width), mismatches)
        left = [[Span("  "), *line] for line in left]  # "expected" is two letters longer.
        if stacked is None and max(line_width(left[0]), right_width) <= width:
            stacked = ShownValues(_finish_tables(left + right, plane, axes, width), mismatches)
    return stacked or ShownValues([], set())


def _format_cells(
    neighbourhood: Neighbourhood, indices: Sequence[Index], config: TensorPrintConfig
) -> dict[Index, tuple[Span, Span]]:
    """Return the cells of actual and expected at each index. Each ends in a star or a blank."""
    offsets = _find_offsets(indices, neighbourhood.region)
    actual = neighbourhood.actual.select(offsets).to_array()
    expected = neighbourhood.expected.select(offsets).to_array()
    if actual.dtype == expected.dtype == bool:  # As 1 and 0, a mask shows its pattern.
        actual, expected = actual.astype("uint8"), expected.astype("uint8")
    marks = neighbourhood.is_mismatch[offsets].tolist()
    texts = PairFormat(actual, expected, config).format_aligned()
    texts = add_differing_bits(texts, actual, expected, marks)
    return {
        index: (Span(f"{left}*", "bad") if is_marked else Span(f"{left} "), Span(f"{right} "))
        for index, (left, right), is_marked in zip(indices, texts, marks, strict=True)
    }


def format_corner_rows(result: TensorResult, config: TensorPrintConfig, width: int) -> list[Line]:
    """Return each of two small tensors of different shapes as one row, cut to fit the width."""
    assert result.corners is not None
    lines = []
    for label, corner in zip(_LABELS, result.corners, strict=True):
        if corner is None:
            lines.append([Span(label), Span("(empty)")])
            continue
        values = corner.patch.to_array()
        columns = [[left] for left, _ in PairFormat(values, values, config).format_significant()]
        row_length = nditer.region_shape(corner.region)[-1] if corner.region else 1
        columns = _add_bars(columns, row_length)
        if not _fits_after_label(sum(_measure_columns(columns)), width):
            columns.append(["..."])
            while len(columns) > 2 and not _fits_after_label(sum(_measure_columns(columns)), width):
                del columns[-2]
        lines += _join_columns(columns, _measure_columns(columns), [label])
    return lines if max(map(line_width, lines)) <= width else []


def format_corner_table(
    title: str, corner: Corner, config: TensorPrintConfig, width: int, max_rows: int
) -> list[Line]:
    """Return a table of the first rows and columns of one tensor."""
    region = corner.region or (slice(0, 1),)
    shape = nditer.region_shape(region)
    plane = _choose_plane(region, (0,) * len(shape), Axes(shape, (None,) * len(shape)), max_rows)
    for count in range(len(plane.columns), 0, -1):
        columns = plane.columns[:count]
        values = corner.patch.select(_find_offsets(plane.list_indices(columns), region)).to_array()
        cells = [
            Span(f"{left} ") for left, _ in PairFormat(values, values, config).format_aligned()
        ]
        lines = list(map(strip_line, _format_table(title.rjust(8), plane, columns, cells)))
        if max(map(line_width, lines)) <= width:
            return lines
    return []


def format_listing(result: TensorResult, config: TensorPrintConfig, width: int) -> list[Line]:
    """Return a table of the first few mismatches, or nothing if their values are too wide."""
    elements = result.first_mismatches
    if result.mismatches > len(elements):
        elements = elements[:_LISTED]
    texts = format_elements(elements, config)
    rows = [[Span("  index", "heading"), Span("actual", "heading"), Span("expected", "heading")]]
    for element, (actual, expected) in zip(elements, texts, strict=True):
        rows.append(
            [Span(f"  {text.format_short_index(element.index)}"), Span(actual), Span(expected)]
        )
    lines = align_columns(rows, "<>>")
    if max(map(line_width, lines)) > width:
        return []
    title = "Mismatches"
    if result.mismatches > len(elements):
        total = text.format_count(result.mismatches, config.thousands_sep)
        title = f"The first {len(elements)} of {total} mismatches"
    return [*wrap_sentence("", f"{title}:", width), *lines]


def _align_signs(pair: tuple[str, str]) -> list[str]:
    """Return two texts for one left-aligned column, so that their digits start together."""
    left, right = pair
    if left.startswith("-") == right.startswith("-"):
        return [left, right]
    return [value if value.startswith("-") else f" {value}" for value in pair]


def _add_bars(columns: list[list[str]], row_length: int) -> list[list[str]]:
    """Return the columns of a flattened matrix, with a bar where each of its rows ends."""
    barred = []
    for offset, column in enumerate(columns):
        if offset and offset % row_length == 0:
            barred.append(["|"] * len(column))
        barred.append(column)
    return barred


def _measure_columns(columns: Sequence[Sequence[str]]) -> list[int]:
    """Return the width of each column, with the gap that follows it."""
    return [max(map(text.display_width, column)) + _COLUMN_GAP for column in columns]


def _fits_after_label(columns_width: int, width: int) -> bool:
    return len(_INDEX_LABEL) + columns_width - _COLUMN_GAP <= width


def _join_columns(
    columns: Sequence[Sequence[str]], widths: Sequence[int], labels: Sequence[str]
) -> list[Line]:
    """Return a line for each label, with that row's cell of each column aligned to the left."""
    lines = []
    for label, row in zip(labels, zip(*columns, strict=True), strict=True):
        cells = list(map(text.align_left, row[:-1], widths))
        cells.append(row[-1])
        if label == _LABELS[0]:
            line = [Span(label)]
            for value, cell in zip(row, cells, strict=True):
                line.append(Span(cell, "bad" if value.endswith("*") else "plain"))
        else:
            role: Role = "faint" if label == _INDEX_LABEL else "plain"
            line = [Span((label + "".join(cells)).rstrip(), role)]
        lines.append(line)
    return lines


def _choose_plane(region: Region, centre: Index, axes: Axes, max_rows: int) -> _Plane:
    """Choose the axes that `plane=` names, or else the last two that are longer than 1."""
    long_axes = [axis for axis, length in enumerate(axes.shape) if length > 1]
    *row_axes, column_axis = axes.plane or long_axes[-2:] or [len(region) - 1]
    columns = range(region[column_axis].start, region[column_axis].stop)
    if not row_axes:
        return _Plane(None, column_axis, [0], columns, centre)
    start, stop = region[row_axes[0]].start, region[row_axes[0]].stop
    chosen = Shown.around(stop - start, max_rows, centre[row_axes[0]] - start).head
    rows = range(start + chosen.start, start + chosen.stop)
    return _Plane(row_axes[0], column_axis, rows, columns, centre)


def _format_table(
    title: str, plane: _Plane, columns: Sequence[int], cells: Sequence[Span]
) -> list[Line]:
    """Return lines of equal width: the column numbers, then the cells, given row by row."""
    labels = [f"{column} " for column in columns]
    cell_width = 1 + max(text.display_width(cell) for cell in [*labels, *(c.text for c in cells)])
    margin = 2 + max(len(title), len(str(plane.rows[-1])))
    heading = "".join(label.rjust(cell_width) for label in labels)
    lines = [[Span(title.rjust(margin), "heading"), Span(heading, "faint")]]
    for nth, row in enumerate(plane.rows):
        label = "" if plane.row_axis is None else str(row)
        line = [Span(label.rjust(margin), "faint")]
        for cell in cells[nth * len(columns) : (nth + 1) * len(columns)]:
            line.append(Span(text.align_right(cell.text, cell_width), cell.role))
        lines.append(line)
    return lines


def _finish_tables(lines: list[Line], plane: _Plane, axes: Axes, width: int) -> list[Line]:
    """Strip the lines, and say which axes they show unless those are the last two."""
    lines = list(map(strip_line, lines))
    rank = len(axes.shape)
    is_usual = (plane.row_axis, plane.column_axis) == (rank - 2, rank - 1)
    if plane.row_axis is None or (is_usual and not axes.plane):
        return lines
    note = f"({axes.label(plane.row_axis)} down, {axes.label(plane.column_axis)} across)"
    return [*wrap_sentence(" ", note, width), *lines]


def _find_offsets(indices: Sequence[Index], region: Region) -> list[int]:
    """Return the row-major offsets within a region of indices that lie in it."""
    return [find_offset(index, region) or 0 for index in indices]


def _index_at(offset: int, region: Region) -> Index:
    """Return the tensor's index of the element at a row-major offset within a region."""
    local = nditer.unravel(offset, nditer.region_shape(region))
    return tuple(part.start + n for part, n in zip(region, local, strict=True))
