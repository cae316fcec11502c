"""Choosing which of a tensor's cells `show` prints, in which number format and arrangement.

A tensor is shown whole if any arrangement fits the screen. Otherwise it gets one window: on its
corners, or around the element that is most worth seeing.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from tensorprint import dtypes
from tensorprint.config import TensorPrintConfig
from tensorprint.dtypes import Array
from tensorprint.formatting import text
from tensorprint.formatting.cells import CellFormat, style_cells
from tensorprint.formatting.scaled import ScaledFormat
from tensorprint.formatting.styles import Line, Span, line_width, wrap_fields
from tensorprint.formatting.window import Window
from tensorprint.nditer import Index
from tensorprint.reports.show.cell_grid import CellGrid, CellWriter
from tensorprint.reports.show.options import LIMITS, WIDTH, ShowOptions
from tensorprint.summary.inspection import Inspection

MIN_HEIGHT = 3  # lines: the column numbers, a row, and a title or a skip mark
_MIN_CELL_WIDTH = 2  # one character and its separator
_MAX_ROWS = 8  # A matrix that does not fit whole is cut to at most this many rows.
_MIN_HEIGHT_FOR_TWO_SLICES = 12  # so that each still shows four rows
_ROUND_COUNT = 10  # Lines of ten or twenty cells make an index easy to count to.
_TEXT_MARGIN = 16  # columns that a cell of text leaves for the indent, an index and a skip mark


class CellLayout(NamedTuple):
    """Lays out the cells of one tensor."""

    inspection: Inspection
    config: TensorPrintConfig
    options: ShowOptions
    color: bool

    @property
    def width(self) -> int:
        """The number of columns in a line."""
        return self.config.line_width or WIDTH

    def open_window(self, around: Index | None = None) -> Window:
        """Return the window that the caller chose, or else one around the given element."""
        options = self.options
        return Window(
            self.inspection.source,
            self.config,
            options.at,
            options.around if around is None else around,
            own_names=True,
            skip_unit_axes=True,
        )

    def draw_whole(self, window: Window, height: int) -> list[Line] | None:
        """Return lines with every cell, or None if they do not fit or the caller set limits."""
        is_too_large = math.prod(window.extent) * _MIN_CELL_WIDTH > self.width * height
        if is_too_large or self.options.sets(self.config, *LIMITS):
            return None
        window.set_limits(None, None, None)
        for lines in self._list_arrangements(window, height):
            if len(lines) <= height and max(map(line_width, lines)) <= self.width:
                return lines
        return None

    def draw_part(self, window: Window, height: int) -> list[Line]:
        """Return lines with as many cells as fit. The caller's own limits override `height`."""
        self._limit_window(window, height)
        if not self.options.has_window and (focus := self._choose_focus(window)) is not None:
            window = self.open_window(focus)
        has_limits = self.options.sets(self.config, *LIMITS)
        for budget in range(height, 0, -1):  # The dividers between tiles take up lines too.
            self._limit_window(window, budget)
            lines = self._draw_window(window)
            if len(lines) <= height or has_limits:
                return lines
        return lines[:height]

    def list_formats(self, values: Array) -> list[CellFormat | ScaledFormat]:
        """Return three number formats for the values, from the most decimals to the fewest."""
        config, fill = self.config, self.inspection.fill
        is_float = dtypes.info(values.dtype).format is not None
        if not is_float or self.options.sets(config, "float_format", "float_precision"):
            return [CellFormat(config, lambda: [values.reshape(-1)])] * 3
        floor = -math.inf if fill is None else fill.floor
        shortest = ScaledFormat.fit(config, values, floor)
        return [
            shortest.add_decimals(config.float_precision),
            shortest.add_decimals(1)._replace(fill_floor=floor),
            shortest._replace(fill_floor=floor),
        ]

    def _list_arrangements(self, window: Window, height: int) -> Iterator[list[Line]]:
        """Yield ways to show all the cells of a window, from the easiest to read to the densest."""
        values, (slices, rows, _) = window.read(), window.extent
        has_titles = self._has_titles(window)
        formats = dict.fromkeys(self.list_formats(values))
        writers = [self._make_writer(cell_format, values) for cell_format in formats]
        if slices == rows == 1 and not (has_titles or self.config.tile):
            rows_of_cells = [write(values.reshape(-1)) for write in writers]
            yield from (self._draw_one_line(cells) for cells in rows_of_cells)
            for multiple in (_ROUND_COUNT, 1):
                yield from (self._wrap_row(cells, multiple) for cells in rows_of_cells)
        if rows >= height:
            return
        grids = [CellGrid(window, write, self.config, has_titles) for write in writers]
        narrow_grids = []
        for grid in grids:
            if len(grid.fit_columns(self.width)) == window.cols.size:
                narrow_grids.append(grid)
                yield grid.draw(grid.all_columns)
        if slices > 1:
            yield from (grid.draw_side_by_side(self.width) for grid in narrow_grids)
        if 2 * slices * rows < height:
            yield from (grid.draw_in_bands(self.width) for grid in grids)

    def _draw_one_line(self, cells: list[Span]) -> list[Line]:
        gap = Span(self.config.row_field_sep)
        return [[Span(" "), *(span for cell in cells for span in (gap, cell))]]

    def _wrap_row(self, cells: list[Span], multiple: int) -> list[Line]:
        """Return one long row in several lines, each of which begins with its first index."""
        separator, margin = self.config.row_field_sep, len(str(len(cells) - 1))
        cell_width = max(text.display_width(cell.text) for cell in cells)
        step = (self.width - 2 - margin) // max(cell_width + text.display_width(separator), 1)
        step = max(step - step % multiple or step, 1)
        lines = []
        for start in range(0, len(cells), step):
            line = [Span(f"  {start:>{margin}}", "faint")]
            for cell in cells[start : start + step]:
                line += [Span(separator + " " * (cell_width - text.display_width(cell.text))), cell]
            lines.append(line)
        return lines

    def _choose_focus(self, window: Window) -> Index | None:
        """Return the element to center on, if the corners of the tensor are not the best part."""
        sets_limit = functools.partial(self.options.sets, self.config)
        if window.shape == window.extent and sets_limit("col_limit"):
            return None
        if window.slices.size > 1 and sets_limit("slice_limit"):
            return None  # A window around one element would drop the slices that were asked for.
        inspection = self.inspection
        if inspection.focus is not None or inspection.nonzero is None:
            return inspection.focus
        corners = dtypes.widen(window.read())
        return None if corners.any() else inspection.nonzero.first

    def _limit_window(self, window: Window, height: int) -> None:
        """Set the limits that the caller left open, so that the window takes `height` lines."""
        slices, rows, _ = window.extent
        title_lines = int(self._has_titles(window))
        if 1 + slices * (rows + title_lines) > height:
            # One line is for the column numbers, and one says how many slices are skipped.
            fewest = 2 if height >= _MIN_HEIGHT_FOR_TWO_SLICES else 1
            slices = min(slices, max((height - 2) // (rows + 1), fewest))
            shared_lines = 2 if slices < window.extent[0] else 1
            lines_per_slice = (height - shared_lines) // slices - title_lines
            if rows > lines_per_slice:
                rows = max(min(lines_per_slice - 1, _MAX_ROWS), 1)
        limits = [
            getattr(self.config, name) if self.options.sets(self.config, name) else limit
            for name, limit in zip(
                LIMITS, (slices, rows, self.width // _MIN_CELL_WIDTH), strict=True
            )
        ]
        window.set_limits(*limits)

    def _draw_window(self, window: Window) -> list[Line]:
        """Draw the window's cells, in the shortest format if only that lets every column fit."""
        values, options = window.read(), self.options
        _, usual, shortest = self.list_formats(values)
        has_titles = self._has_titles(window)
        grid = CellGrid(window, self._make_writer(usual, values), self.config, has_titles)
        if options.sets(self.config, "col_limit") and "line_width" not in options.given:
            return grid.draw(grid.all_columns)
        columns = grid.fit_columns(self.width)
        if (
            shortest != usual
            and window.cols.size == window.extent[2]
            and columns != grid.all_columns
        ):
            narrow = CellGrid(window, self._make_writer(shortest, values), self.config, has_titles)
            if narrow.measure(narrow.all_columns) <= self.width:
                grid, columns = narrow, narrow.all_columns
        lines = []
        for line in grid.draw(columns):
            is_long_title = len(line) == 1 and line_width(line) > self.width
            lines += wrap_fields([line], self.width, indent="  ") if is_long_title else [line]
        return lines

    def _has_titles(self, window: Window) -> bool:
        """Return whether each 2-D slice needs a title that gives its position in the tensor."""
        is_chosen = window.is_chosen and bool(window.source.shape)
        return is_chosen or window.extent[0] > 1 or window.axes.plane is not None

    def _make_writer(self, cell_format: CellFormat | ScaledFormat, values: Array) -> CellWriter:
        """Return a function that formats cells. If there is a heatmap, `values` set its scale."""
        heatmap = None
        if self.color and self.config.heatmap:
            heatmap = CellFormat(self.config, lambda: [values.reshape(-1)])
        return functools.partial(self._write_cells, cell_format, heatmap)

    def _write_cells(
        self, cell_format: CellFormat | ScaledFormat, heatmap: CellFormat | None, values: Array
    ) -> list[Span]:
        texts = cell_format.texts(values)
        if dtypes.info(values.dtype).kind == "text":
            texts = [text.shorten(cell, self.width - _TEXT_MARGIN) for cell in texts]
        return style_cells(texts, values, heatmap) if self.color else list(map(Span, texts))
