"""A tensor's cells laid out as the lines of a table."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from tensorprint.config import TensorPrintConfig
from tensorprint.dtypes import Array
from tensorprint.errors import TensorPrintError, first_line
from tensorprint.formatting import cells, styles, text
from tensorprint.formatting.cells import CellFormat
from tensorprint.formatting.styles import Role
from tensorprint.formatting.window import Window
from tensorprint.nditer import Region
from tensorprint.sources.base import Absent, Source

_VECTORISED_FROM = 128  # cells; below this, a loop is quicker
_LABELS_AT_ONCE = 2**14


class Table:
    """The measured cells of a tensor. Without any to show, `remark` says why."""

    def __init__(
        self,
        name: str | None,
        source: Source,
        config: TensorPrintConfig,
        at: Any = None,
        around: Any = None,
    ) -> None:
        self.title, self.config = text.titled("Tensor", name), config
        self.heading = f"{self.title}: shape = {text.shape_text(source)}"
        self.remark: str | None = None
        if isinstance(source, Absent):
            self.remark = _no_values(source, source.reason)
            return
        self.window = Window(source, config, at, around)
        self.has_indices = (config.show_indices or self.window.is_chosen) and self.window.rank > 0
        self.has_slice_headings = self.window.rank > 2 or (
            self.window.is_chosen and bool(source.shape)
        )
        if 0 in self.window.shape:
            self.remark = "(empty)"
            return
        try:
            self._fit()
        except TensorPrintError:
            raise
        except Exception as error:  # A framework's failure: a debug print must not crash on it.
            self.remark = _no_values(source, f"reading them failed: {first_line(error)}")

    def slice_heading(self, nth: int) -> str:
        return f"{self.title}, slice {self.window.slice_label(nth)}"

    def skipped_slices(self) -> str:
        return f"(skipping {text.count(self.window.slices.skipped, self.config.thousands_sep)} slices...)"

    def _fit(self) -> None:
        limit, window = self.config.line_width, self.window
        if limit is not None:
            window.limit_columns(limit)
        self._measure()
        while (
            limit is not None
            and window.cols.size > 1
            and self._line_width(window.cols.size) > limit
        ):
            # Dropping a column may drop the widest cell, so near the answer go one at a time.
            columns = window.cols.size
            fitting = next((n for n in range(columns, 0, -1) if self._line_width(n) <= limit), 1)
            window.limit_columns(columns - 1 if columns <= 32 else max(fitting, columns // 2))
            self._measure()

    def _measure(self) -> None:
        window = self.window
        self.cells = CellFormat(self.config, lambda: (v.reshape(-1) for _, v in window.pieces()))
        self.width, self.margin = self.cells.width, 0
        if window.rows.skipped:
            self.width = max(self.width, text.display_width(self.config.matrix_row_skip_val))
        if self.has_indices:
            ends = (window.col_index(0), window.col_index(window.cols.size - 1))
            self.width = max(self.width, len(str(max(ends))))
            if window.rank > 1:
                self.margin = len(
                    str(max(window.row_index(0), window.row_index(window.rows.size - 1)))
                )

    def _line_width(self, columns: int) -> int:
        config, width = self.config, text.display_width
        separator = width(config.row_field_sep)
        is_cut = self.window.cols.skipped or columns < self.window.cols.size
        skip = separator + width(config.row_skip_val) if is_cut else 0
        return width(config.row_prefix) + self.margin + columns * (separator + self.width) + skip


def _no_values(source: Source, reason: str) -> str:
    where = f" on {source.device}" if source.device else ""
    return text.escaped(f"({source.dtype_name}{where}, no values: {reason})")


class TableWriter:
    """Streams a table as plain or coloured text."""

    def __init__(self, table: Table, color: bool) -> None:
        self._table, self._config, self._color = table, table.config, color
        self._skip = self._config.row_field_sep + self._paint(self._config.row_skip_val, "faint")

    def chunks(self) -> Iterator[str]:
        """The text in bounded parts. Each line's break comes before it, so none ends the text."""
        table = self._table
        yield table.heading
        if table.remark is not None:
            yield f"\n{self._config.row_prefix}{self._config.row_field_sep}{table.remark}"
            return
        for part, values in table.window.pieces():
            yield from self._piece(part, values)

    def _piece(self, part: Region, values: Array) -> Iterator[str]:
        table, window = self._table, self._table.window
        slices, rows, cols = (range(each.start, each.stop) for each in part)
        lines = self._fields(values.reshape(-1, len(cols)), cols)
        ends_rows = cols.stop == window.cols.size
        last_head_row = len(window.rows.head) - 1 if window.rows.skipped else None
        last_head_slice = len(window.slices.head) - 1 if window.slices.skipped else None
        start = f"\n{self._config.row_prefix}" if cols.start == 0 else ""
        for number, nth in enumerate(slices):
            if rows.start == cols.start == 0:
                if table.has_slice_headings:
                    yield ("\n\n" if nth else "\n") + table.slice_heading(nth)
                if table.has_indices:
                    yield from self._label_line(None)
            own = lines[number * len(rows) : (number + 1) * len(rows)]
            if table.margin and cols.start == 0:
                labels = (str(window.row_index(row)).rjust(table.margin) for row in rows)
                own = [
                    self._paint(label, "faint") + line
                    for label, line in zip(labels, own, strict=True)
                ]
            if ends_rows and last_head_row is not None and last_head_row in rows:
                split = rows.index(last_head_row) + 1
                yield start + start.join(own[:split])
                yield from self._label_line(self._config.matrix_row_skip_val)
                own = own[split:]
            if own:
                yield start + start.join(own)
            if ends_rows and rows.stop == window.rows.size and nth == last_head_slice:
                yield "\n\n" + self._paint(table.skipped_slices(), "faint")

    def _fields(self, values: Array, cols: range) -> list[str]:
        """For each row, its cells, each after a separator, with the skip mark in its place."""
        table, separator = self._table, self._config.row_field_sep
        shown, flat = table.window.cols, values.reshape(-1)
        split = len(shown.head) - cols.start
        skip = self._skip if shown.skipped and 0 < split <= len(cols) else ""
        split = split if skip else 0
        if not self._color and flat.size >= _VECTORISED_FROM:
            joined = table.cells.matrix(flat, table.width, separator)
            if joined is not None:
                field = len(separator) + table.width
                length, cut = field * len(cols), field * split
                starts = range(0, len(joined), length)
                return [joined[i : i + cut] + skip + joined[i + cut : i + length] for i in starts]
        padded = [text.right_aligned(cell, table.width) for cell in table.cells.texts(flat)]
        if self._color:
            padded = self._colored(padded, flat)
        fields = [separator + cell for cell in padded]
        return [
            "".join(fields[i : i + split]) + skip + "".join(fields[i + split : i + len(cols)])
            for i in range(0, len(fields), len(cols))
        ]

    def _colored(self, padded: list[str], values: Array) -> list[str]:
        roles = cells.roles(values)
        if not self._config.heatmap:
            return list(map(styles.paint, padded, roles))
        return [
            styles.shade(cell, level) if role in ("plain", "zero") else styles.paint(cell, role)
            for cell, role, level in zip(
                padded, roles, self._table.cells.shades(values), strict=True
            )
        ]

    def _label_line(self, filler: str | None) -> Iterator[str]:
        """The line that stands for skipped rows, or with no `filler`, the column numbers."""
        table, window = self._table, self._table.window
        yield f"\n{self._config.row_prefix}{' ' * table.margin}"
        for columns in (
            range(len(window.cols.head)),
            range(len(window.cols.head), window.cols.size),
        ):
            for start in range(0, len(columns), _LABELS_AT_ONCE):
                part = columns[start : start + _LABELS_AT_ONCE]
                if filler is None:
                    yield "".join(self._label(str(window.col_index(nth))) for nth in part)
                else:
                    yield self._label(filler) * len(part)
            if columns.start == 0 and window.cols.skipped:
                yield self._skip

    def _label(self, label: str) -> str:
        return self._config.row_field_sep + self._paint(
            text.right_aligned(label, self._table.width), "faint"
        )

    def _paint(self, piece: str, role: Role) -> str:
        return styles.paint(piece, role) if self._color else piece
