"""Drawing the cells of a window as lines. Each column is as wide as its own widest cell."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import TypeAlias

from tensorprint.config import TensorPrintConfig
from tensorprint.dtypes import Array
from tensorprint.formatting import text
from tensorprint.formatting.styles import Line, Span, line_width
from tensorprint.formatting.window import Window
from tensorprint.nditer import Shown

CellWriter: TypeAlias = Callable[[Array], list[Span]]  # gives a span for each value of a 1-D array
# The columns to draw, as positions among those of the window. None stands for the skip mark, "...".
Columns: TypeAlias = Sequence[int | None]
_BLOCK_GAP = 2  # spaces between slices that stand side by side, before their own indent


class CellGrid:
    """The cells of a window, with its row and column numbers. A column is formatted on first use."""

    def __init__(
        self, window: Window, write_cells: CellWriter, config: TensorPrintConfig, has_titles: bool
    ) -> None:
        self._window, self._write_cells, self._config = window, write_cells, config
        self._has_titles = has_titles
        self._values = window.read().reshape(-1, window.cols.size)
        self._columns: dict[int, tuple[list[Span], int]] = {}
        self._indent = f" {config.row_prefix}"
        self._margin = 0
        if window.has_row_axis:
            last_row = max(window.row_index(0), window.row_index(window.rows.size - 1))
            self._margin = len(str(last_row))

    @property
    def all_columns(self) -> Columns:
        """Every column of the window, with the skip mark if the window leaves some out."""
        return self._choose_columns(self._window.cols.size)

    def fit_columns(self, width: int) -> Columns:
        """Return the most columns that fit in `width`, and at least one."""
        fitting = self._choose_columns(1)
        for count in range(2, self._window.cols.size + 1):
            columns = self._choose_columns(count)
            if self.measure(columns) > width:
                break
            fitting = columns
        # All the columns may fit where all but one did not, since they need no skip mark.
        is_near_all = len(fitting) + 2 >= self._window.cols.size
        return (
            self.all_columns if is_near_all and self.measure(self.all_columns) <= width else fitting
        )

    def measure(self, columns: Columns) -> int:
        """Return the width of a row with these columns."""
        separator = text.display_width(self._config.row_field_sep)
        width = text.display_width(self._indent) + self._margin
        width += sum(separator + self._measure_column(column) for column in columns)
        return width + (separator + 1) * len(self._find_tile_starts(columns))

    def draw(self, columns: Columns) -> list[Line]:
        """Return the slices one below another, with the column numbers above the first."""
        slices, lines = self._window.slices, []
        for nth in range(slices.size):
            lines += self._draw_slice(nth, columns, with_numbers=nth == 0)
            if slices.skipped and nth == len(slices.head) - 1:
                skipped = text.format_count_of(slices.skipped, "slice", self._config.thousands_sep)
                lines.append([Span(f"  (skipping {skipped}...)", "faint")])
        return lines

    def draw_side_by_side(self, width: int) -> list[Line]:
        """Return all the slices in full, with as many next to each other as fit in `width`."""
        columns, count = self.all_columns, self._window.slices.size
        titles = (line_width(self._draw_title(nth, columns)) for nth in range(count))
        block_width = max(self.measure(columns), *titles) + _BLOCK_GAP
        per_line = max((width + _BLOCK_GAP) // block_width, 1)
        lines: list[Line] = []
        for start in range(0, count, per_line):
            blocks = [
                self._draw_slice(nth, columns, with_numbers=start == 0)
                for nth in range(start, min(start + per_line, count))
            ]
            for *parts, last in zip(*blocks, strict=True):
                padded = ([*part, Span(" " * (block_width - line_width(part)))] for part in parts)
                lines.append([*itertools.chain.from_iterable(padded), *last])
        return lines

    def draw_in_bands(self, width: int) -> list[Line]:
        """Return all the columns, in bands that each fit in `width`, one below another."""
        bands: list[list[int]] = [[]]
        for column in range(self._window.cols.size):
            if bands[-1] and self.measure([*bands[-1], column]) > width:
                bands.append([])
            bands[-1].append(column)
        return [line for band in bands for line in self.draw(band)]

    def _choose_columns(self, count: int) -> Columns:
        """Return `count` columns: those around the centre, or else both ends with None between."""
        window = self._window
        if (center := window.center_column) is not None:
            return Shown.around(window.cols.size, count, center - window.cols.head.start).head
        if count == window.extent[2]:
            return range(count)
        size = window.cols.size
        return [*range((count + 1) // 2), None, *range(size - count // 2, size)]

    def _format_column(self, column: int) -> tuple[list[Span], int]:
        """Return a column's cells, for all the slices in turn, and its width."""
        if column not in self._columns:
            cells = self._write_cells(self._values[:, column])
            texts = [cell.text for cell in cells] + [str(self._window.col_index(column))]
            self._columns[column] = cells, max(map(text.display_width, texts))
        return self._columns[column]

    def _measure_column(self, column: int | None) -> int:
        if column is None:
            return text.display_width(self._config.row_skip_val)
        return self._format_column(column)[1]

    def _find_tile_starts(self, columns: Columns) -> set[int | None]:
        """Return the columns before which a vertical rule goes."""
        if self._config.tile is None:
            return set()
        index, size = self._window.col_index, self._config.tile[1]
        return {
            right
            for left, right in itertools.pairwise(columns)
            if left is not None
            and right is not None
            and index(left) // size != index(right) // size
        }

    def _draw_title(self, nth: int, columns: Columns) -> Line:
        part = slice(columns.start, columns.stop) if isinstance(columns, range) else slice(None)
        return [Span(f"  {self._window.format_slice_index(nth, part)}", "faint")]

    def _draw_slice(self, nth: int, columns: Columns, with_numbers: bool) -> list[Line]:
        """Return the lines of the nth shown slice. `with_numbers` adds the column numbers."""
        window, config = self._window, self._config
        widths = [self._measure_column(column) for column in columns]
        tile_starts = self._find_tile_starts(columns)
        skip_mark = Span(config.row_skip_val, "faint")

        def draw_row(label: object, cells: Sequence[Span], bar: str = "|") -> Line:
            line = [Span(self._indent + str(label).rjust(self._margin), "faint")]
            for column, cell, width in zip(columns, cells, widths, strict=True):
                gap = config.row_field_sep
                if column in tile_starts:
                    line.append(Span(gap + bar, "rule"))
                line += [Span(gap + " " * (width - text.display_width(cell.text))), cell]
            return line

        lines = [self._draw_title(nth, columns)] if self._has_titles else []
        if with_numbers:
            numbers = [
                skip_mark if column is None else Span(str(window.col_index(column)), "faint")
                for column in columns
            ]
            lines.append(draw_row("", numbers, " "))
        cells_by_column = [None if c is None else self._format_column(c)[0] for c in columns]
        for row in range(window.rows.size):
            if self._starts_tile(row):
                lines.append(self._draw_rule(draw_row("", [Span("")] * len(columns))))
            position = nth * window.rows.size + row
            cells = [skip_mark if cells is None else cells[position] for cells in cells_by_column]
            lines.append(draw_row(window.row_index(row) if self._margin else "", cells))
            if window.rows.skipped and row == len(window.rows.head) - 1:
                mark = Span(config.matrix_row_skip_val, "faint")
                if min(widths) >= text.display_width(mark.text):
                    lines.append(draw_row("", [mark] * len(columns)))
                else:  # The mark is no reason to widen the columns.
                    lines.append([Span(self._indent), mark])
        return lines

    def _starts_tile(self, row: int) -> bool:
        """Return whether a line goes above this shown row, to mark the edge of a `tile`."""
        window, tile = self._window, self._config.tile
        if tile is None or row in (0, len(window.rows.head)):
            return False
        return window.row_index(row) // tile[0] != window.row_index(row - 1) // tile[0]

    def _draw_rule(self, blank_row: Line) -> Line:
        """Return the horizontal rule that matches a row of empty cells."""
        margin, *spans = blank_row
        dashes = "".join(
            "-" * (text.display_width(span.text) - 1) + "+"
            if span.role == "rule"
            else "-" * text.display_width(span.text)
            for span in spans
        )
        return [margin, Span(f" {dashes[1:]}", "rule")]
