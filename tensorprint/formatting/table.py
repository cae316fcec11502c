"""The table that `print_tensor` writes. Its cells all have one width. Users rely on its text."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tensorprint.config import TensorPrintConfig
from tensorprint.dtypes import Array
from tensorprint.errors import TensorPrintError
from tensorprint.formatting import cells, text
from tensorprint.formatting.cells import CellFormat
from tensorprint.formatting.styles import Line, Span, write_spans
from tensorprint.formatting.window import Window
from tensorprint.nditer import Region
from tensorprint.sources.base import Absent, Source
from tensorprint.sources.unreadable import mark_unreadable

_MIN_BULK_CELLS = 128  # For fewer cells, a loop is quicker than array arithmetic.
_LABELS_AT_ONCE = 2**14  # This bounds the memory that a line of column numbers takes.
_FEW_COLUMNS = 32  # Below this, measuring again after each dropped column costs little.


class Table:
    """The shown cells of a tensor, with their format and widths. If it has none, `remark` says why.

    With `own_names`, the heading uses the tensor's own names for its axes, as `show` does.
    """

    def __init__(
        self,
        name: str | None,
        source: Source,
        config: TensorPrintConfig,
        at: Any = None,
        around: Any = None,
        *,
        own_names: bool = False,
    ) -> None:
        self.title, self.config = text.format_title("Tensor", name), config
        self.heading = f"{self.title}: shape = {text.format_shape_of(source)}"
        self.remark: str | None = None
        if isinstance(source, Absent):
            self.remark = _describe_absence(source)
            return
        self.window = window = Window(source, config, at, around, own_names=own_names)
        self.heading = f"{self.title}: shape = {window.format_index(source.shape)}"
        self.has_indices = (config.show_indices or window.is_chosen) and window.rank > 0
        self.has_slice_headings = window.rank > 2 or (window.is_chosen and bool(source.shape))
        if 0 in window.shape:
            self.remark = "(empty)"
            return
        try:
            self._fit_to_line_width()
        except TensorPrintError:
            raise
        except Exception as error:  # A framework may raise anything, and a print must not crash.
            self.remark = _describe_absence(mark_unreadable(source, error))

    def row_starts_tile(self, nth: int) -> bool:
        """Return whether a line goes above the nth shown row, to mark the edge of a `tile`."""
        window, tile = self.window, self.config.tile
        if not tile or nth in (0, len(window.rows.head)):
            return False
        return window.row_index(nth) // tile[0] != window.row_index(nth - 1) // tile[0]

    def column_starts_tile(self, nth: int) -> bool:
        """Return whether a bar goes before the nth shown column, to mark the edge of a `tile`."""
        window, tile = self.window, self.config.tile
        if not tile or nth in (0, len(window.cols.head)):
            return False
        return window.col_index(nth) // tile[1] != window.col_index(nth - 1) // tile[1]

    def _fit_to_line_width(self) -> None:
        """Measure the cells, and drop columns until a row fits in `config.line_width`."""
        limit, window = self.config.line_width, self.window
        if limit is None:
            self._measure_cells()
            return
        window.limit_columns(limit)
        self._measure_cells()
        while (columns := window.cols.size) > 1 and self._measure_line(columns) > limit:
            # Dropping a column may drop the widest cell, so near the answer drop one at a time.
            if columns <= _FEW_COLUMNS:
                window.limit_columns(columns - 1)
            else:
                counts = range(columns, 0, -1)
                fitting = next((n for n in counts if self._measure_line(n) <= limit), 1)
                window.limit_columns(max(fitting, columns // 2))
            self._measure_cells()

    def _measure_cells(self) -> None:
        """Set the format and the width of the cells, and the margin for the row numbers."""
        window = self.window
        self.cells = CellFormat(
            self.config, lambda: (values.reshape(-1) for _, values in window.read_blocks())
        )
        self.width, self.margin = self.cells.width, 0
        if window.rows.skipped:
            self.width = max(self.width, text.display_width(self.config.matrix_row_skip_val))
        if self.has_indices:
            last_column = max(window.col_index(0), window.col_index(window.cols.size - 1))
            self.width = max(self.width, len(str(last_column)))
        if self.has_indices and window.rank > 1:
            last_row = max(window.row_index(0), window.row_index(window.rows.size - 1))
            self.margin = len(str(last_row))

    def _measure_line(self, columns: int) -> int:
        """Return the width of a row that has this many columns."""
        config = self.config
        separator = text.display_width(config.row_field_sep)
        width = text.display_width(config.row_prefix) + self.margin
        width += columns * (separator + self.width)
        if self.window.cols.skipped or columns < self.window.cols.size:
            width += separator + text.display_width(config.row_skip_val)
        if config.tile:
            width += (separator + 1) * sum(map(self.column_starts_tile, range(columns)))
        return width


def _describe_absence(source: Absent) -> str:
    where = f" on {source.device}" if source.device else ""
    return text.escape_unprintable(f"({source.dtype_name}{where}, no values: {source.reason})")


class Ruling(NamedTuple):
    """The spacing of a table whose cells all have one width."""

    prefix: str
    separator: str
    margin: int  # the width of the row labels
    width: int  # the width of each cell

    def start(self, label: object = "") -> list[Span]:
        """Return the spans that begin a row: the prefix, and the label if there is a margin."""
        spans = [Span(self.prefix, "gap")]
        if self.margin:
            spans.append(Span(str(label).rjust(self.margin), "faint" if label != "" else "plain"))
        return spans

    def fields(self, cells: Iterable[Span]) -> list[Span]:
        """Return two spans for each cell: the separator, and the padded cell."""
        gap = Span(self.separator, "gap")
        padded = (Span(text.align_right(cell.text, self.width), *cell[1:]) for cell in cells)
        return [span for cell in padded for span in (gap, cell)]

    def labels(self, labels: Iterable[object]) -> list[Span]:
        """Return the `fields` of a row of faint labels, such as column numbers."""
        return self.fields(Span(str(label), "faint") for label in labels)


def write_table_text(table: Table, color: bool) -> Iterator[str]:
    """Yield the text of a table in pieces, so that a large one takes bounded memory."""
    yield table.heading
    if table.remark is not None:
        yield f"\n{table.config.row_prefix}{table.config.row_field_sep}{table.remark}"
    else:
        yield from write_spans(_BodyWriter(table, styled=color).write(), color)


def write_body_lines(table: Table, *, styled: bool) -> list[Line]:
    """Return the lines of a short table, without its heading. An empty line ends each slice."""
    lines: list[Line] = []
    for span in _BodyWriter(table, styled).write():
        if "\n" not in span.text:
            lines[-1].append(span)
            continue
        for part in span.text.split("\n")[1:]:
            lines.append([Span(part, span.role)] if part else [])
    return lines


class _BodyWriter:
    """Writes a table's rows as spans. Each line's break comes before the line.

    Unless `styled`, many cells share one span, which is much faster.
    """

    def __init__(self, table: Table, styled: bool) -> None:
        config = table.config
        self._table, self._window = table, table.window
        self._styled = styled or bool(config.tile)
        self._ruling = Ruling(
            f"\n{config.row_prefix}", config.row_field_sep, table.margin, table.width
        )
        self._skip_mark = [Span(config.row_field_sep, "gap"), Span(config.row_skip_val, "faint")]
        self._label_cache: dict[str | None, list[Span]] = {}  # Every slice has the same labels.

    def write(self) -> Iterator[Span]:
        """Yield the spans of all the slices."""
        blocks = itertools.starmap(self._write_block, self._window.read_blocks())
        return itertools.chain.from_iterable(blocks)

    def _write_block(self, block: Region, values: Array) -> Iterator[Span]:
        """Yield the spans of a block of cells, which may be several slices or part of one row."""
        window, config = self._window, self._table.config
        slices, rows, cols = (range(part.start, part.stop) for part in block)
        lines = self._format_rows(values.reshape(-1), cols)
        ends_rows = cols.stop == window.cols.size
        ends_slices = ends_rows and rows.stop == window.rows.size
        gap = len(window.rows.head) - rows.start
        has_gap = window.rows.skipped and ends_rows and 0 < gap <= len(rows)
        for number, nth in enumerate(slices):
            if rows.start == cols.start == 0:
                yield from self._write_slice_heading(nth)
            slice_lines = lines[number * len(rows) : (number + 1) * len(rows)]
            if has_gap:
                yield from self._write_rows(slice_lines[:gap], rows, cols)
                yield from self._write_label_line(config.matrix_row_skip_val)
                yield from self._write_rows(slice_lines[gap:], rows[gap:], cols)
            else:
                yield from self._write_rows(slice_lines, rows, cols)
            if ends_slices and window.slices.skipped and nth == len(window.slices.head) - 1:
                skipped = text.format_count(window.slices.skipped, config.thousands_sep)
                yield Span("\n\n", "gap")
                yield Span(f"(skipping {skipped} slices...)", "faint")

    def _write_slice_heading(self, nth: int) -> Iterator[Span]:
        table = self._table
        if table.has_slice_headings:
            yield Span("\n\n" if nth else "\n", "gap")
            yield Span(f"{table.title}, slice {self._window.format_slice_index(nth)}", "title")
        if table.has_indices:
            yield from self._write_label_line(None)

    def _write_rows(self, lines: list[Any], rows: range, cols: range) -> Iterator[Span]:
        """Yield the lines from `_format_rows`, each after its prefix and its row number."""
        ruling = self._ruling
        if lines and not (self._styled or ruling.margin or cols.start):
            yield Span(ruling.prefix + ruling.prefix.join(lines))
            return
        for row, line in zip(rows, lines, strict=False):
            if cols.start == 0:
                if self._table.row_starts_tile(row):
                    yield from self._write_rule_line()
                yield from ruling.start(self._window.row_index(row))
            yield from line if self._styled else [Span(line)]

    def _format_rows(self, values: Array, cols: range) -> list[Any]:
        """Return each row's cells with the skip mark: as a list of spans if styled, else as a str."""
        ruling, cell_format = self._ruling, self._table.cells
        if self._styled:
            spans = ruling.fields(self._style_cells(values))
            return [
                list(self._insert_marks(row, cols, "|")) for row in _split(spans, 2 * len(cols))
            ]
        gap = self._find_column_gap(cols)
        mark = "".join(span.text for span in self._skip_mark) if gap else ""
        if values.size >= _MIN_BULK_CELLS and (
            joined := cell_format.format_in_bulk(values, ruling.width, ruling.separator)
        ):
            field_width = len(ruling.separator) + ruling.width
            cut = gap * field_width
            return [row[:cut] + mark + row[cut:] for row in _split(joined, field_width * len(cols))]
        pad = functools.partial(text.align_right, width=ruling.width)
        fields = [ruling.separator + pad(cell) for cell in cell_format.texts(values)]
        return ["".join([*row[:gap], mark, *row[gap:]]) for row in _split(fields, len(cols))]

    def _find_column_gap(self, cols: range) -> int:
        """Return how many of `cols` precede the "..." of skipped columns; 0 if it is elsewhere."""
        shown = self._window.cols
        gap = len(shown.head) - cols.start
        return gap if shown.skipped and 0 < gap <= len(cols) else 0

    def _insert_marks(self, fields: Sequence[Span], cols: range, bar: str) -> Iterator[Span]:
        """Yield `fields`, of two spans each, with the skip mark and a `bar` between tiles."""
        marks: dict[int, list[Span]] = {}
        if self._table.config.tile:
            rule = [Span(self._ruling.separator + bar, "rule")]
            marks = {at: rule for at, nth in enumerate(cols) if self._table.column_starts_tile(nth)}
        if gap := self._find_column_gap(cols):
            marks[gap] = self._skip_mark
        start = 0
        for stop in sorted(marks):
            yield from fields[2 * start : 2 * stop]
            yield from marks[stop]
            start = stop
        yield from fields[2 * start :]

    def _write_rule_line(self) -> Iterator[Span]:
        """Yield the line of dashes that goes between two rows of tiles."""
        cols = range(self._window.cols.size)
        dashes = ""
        for span in self._insert_marks(self._ruling.labels([""] * len(cols)), cols, "+"):
            width = text.display_width(span.text)
            dashes += "-" * (width - 1) + "+" if span.role == "rule" else "-" * width
        yield Span(self._ruling.prefix, "gap")
        yield Span(" " * (self._ruling.margin + 1) + dashes[1:], "rule")

    def _style_cells(self, values: Array) -> Iterable[Span]:
        return cells.style_cells(
            self._table.cells.texts(values),
            values,
            self._table.cells if self._table.config.heatmap else None,
        )

    def _write_label_line(self, filler: str | None) -> Iterator[Span]:
        """Yield the line that stands for skipped rows, or with no `filler`, the column numbers."""
        yield from self._ruling.start()
        columns = range(self._window.cols.size)
        if len(columns) > _LABELS_AT_ONCE:
            for part in _split(columns, _LABELS_AT_ONCE):
                yield from self._format_labels(filler, part)
            return
        if filler not in self._label_cache:
            self._label_cache[filler] = self._format_labels(filler, columns)
        yield from self._label_cache[filler]

    def _format_labels(self, filler: str | None, cols: range) -> list[Span]:
        """Return `filler` for each of `cols`, or their column numbers if it is None."""
        labels = map(self._window.col_index, cols) if filler is None else [filler] * len(cols)
        spans = self._insert_marks(
            self._ruling.labels(labels), cols, " " if filler is None else "|"
        )
        return list(spans) if self._styled else [Span("".join([span.text for span in spans]))]


def _split(items: Any, length: int) -> list[Any]:
    """Cut a sequence into consecutive parts of `length`."""
    return [items[start : start + length] for start in range(0, len(items), length)]
