"""A tensor's cells laid out as the lines of a table."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tensorprint.config import TensorPrintConfig
from tensorprint.dtypes import Array
from tensorprint.errors import TensorPrintError, first_line
from tensorprint.formatting import cells, text
from tensorprint.formatting.cells import CellFormat
from tensorprint.formatting.styles import Line, Span, written
from tensorprint.formatting.window import Window
from tensorprint.nditer import Region
from tensorprint.sources.base import Absent, Source

_VECTORISED_FROM = 128  # cells; below this, a loop is quicker
_LABELS_AT_ONCE = 2**14


class Table:
    """The measured cells of a tensor. Without any to show, `remark` says why.

    A `brief` one, whose text is not released, uses the tensor's own names and may show a column fewer.
    """

    def __init__(
        self,
        name: str | None,
        source: Source,
        config: TensorPrintConfig,
        at: Any = None,
        around: Any = None,
        brief: bool = False,
    ) -> None:
        self.title, self.config = text.titled("Tensor", name), config
        self.heading = f"{self.title}: shape = {text.shape_text(source)}"
        self.remark: str | None = None
        self._is_hasty = brief
        if isinstance(source, Absent):
            self.remark = _no_values(source, source.reason)
            return
        self.window = Window(source, config, at, around, brief)
        self.heading = f"{self.title}: shape = {self.window.spelled(source.shape)}"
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

    def starts_tile(self, nth: int, axis: int) -> bool:
        """Whether a rule goes before the nth shown row (axis 0) or column (axis 1)."""
        window, tile = self.window, self.config.tile
        shown, index = ((window.rows, window.row_index), (window.cols, window.col_index))[axis]
        if not tile or nth in (0, len(shown.head)):
            return False
        return index(nth) // tile[axis] != index(nth - 1) // tile[axis]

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
            columns = window.cols.size
            fitting = next((n for n in range(columns, 0, -1) if self._line_width(n) <= limit), 1)
            # Dropping a column may drop the widest cell, so near the answer go one at a time.
            careful = columns - 1 if columns <= 32 else max(fitting, columns // 2)
            window.limit_columns(fitting if self._is_hasty else careful)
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
        if config.tile:
            skip += (separator + 1) * sum(self.starts_tile(nth, 1) for nth in range(columns))
        return width(config.row_prefix) + self.margin + columns * (separator + self.width) + skip


def _no_values(source: Source, reason: str) -> str:
    where = f" on {source.device}" if source.device else ""
    return text.escaped(f"({source.dtype_name}{where}, no values: {reason})")


class Ruling(NamedTuple):
    """How the lines of any table of values are laid out."""

    prefix: str
    separator: str
    margin: int  # for the rows' labels
    width: int  # of each cell

    def start(self, label: object = "") -> list[Span]:
        spans = [Span(self.prefix, "gap")]
        if self.margin:
            spans.append(Span(str(label).rjust(self.margin), "faint" if label != "" else "plain"))
        return spans

    def fields(self, cells: Iterable[Span]) -> list[Span]:
        gap = Span(self.separator, "gap")
        padded = (Span(text.right_aligned(cell[0], self.width), *cell[1:]) for cell in cells)
        return [span for cell in padded for span in (gap, cell)]

    def labels(self, labels: Iterable[object]) -> list[Span]:
        gap = Span(self.separator, "gap")
        cells = (Span(text.right_aligned(str(label), self.width), "faint") for label in labels)
        return [span for cell in cells for span in (gap, cell)]


def table_spans(table: Table, *, styled: bool) -> Iterator[Span]:
    """The whole table. Each line's break comes before it. Unless `styled`, spans may be merged."""
    yield Span(table.heading)
    if table.remark is not None:
        yield Span(f"\n{table.config.row_prefix}{table.config.row_field_sep}{table.remark}")
    else:
        yield from body_spans(table, styled=styled)


def body_spans(table: Table, *, styled: bool) -> Iterator[Span]:
    body = _Body(table, styled)
    return itertools.chain.from_iterable(itertools.starmap(body.piece, table.window.pieces()))


class _Body:
    def __init__(self, table: Table, styled: bool) -> None:
        self._table, config = table, table.config
        self._styled = styled or bool(config.tile)
        self._ruling = Ruling(
            f"\n{config.row_prefix}", config.row_field_sep, table.margin, table.width
        )
        self._skip = [Span(config.row_field_sep, "gap"), Span(config.row_skip_val, "faint")]
        self._labels = functools.lru_cache(2)(self._written_labels)  # Every slice has the same.

    def piece(self, part: Region, values: Array) -> Iterator[Span]:
        table, window = self._table, self._table.window
        slices, rows, cols = (range(each.start, each.stop) for each in part)
        lines = self._lines(values.reshape(-1), cols)
        ends_rows = cols.stop == window.cols.size
        gap = len(window.rows.head) - rows.start
        has_gap = window.rows.skipped and ends_rows and 0 < gap <= len(rows)
        last_head_slice = len(window.slices.head) - 1 if window.slices.skipped else None
        for number, nth in enumerate(slices):
            if rows.start == cols.start == 0:
                if table.has_slice_headings:
                    yield Span("\n\n" if nth else "\n", "gap")
                    yield Span(table.slice_heading(nth), "title")
                if table.has_indices:
                    yield from self._label_line(None)
            own = lines[number * len(rows) : (number + 1) * len(rows)]
            if has_gap:
                yield from self._rows(own[:gap], rows, cols)
                yield from self._label_line(table.config.matrix_row_skip_val)
                yield from self._rows(own[gap:], rows[gap:], cols)
            else:
                yield from self._rows(own, rows, cols)
            if ends_rows and rows.stop == window.rows.size and nth == last_head_slice:
                yield Span("\n\n", "gap")
                yield Span(table.skipped_slices(), "faint")

    def _rows(self, lines: list[Any], rows: range, cols: range) -> Iterator[Span]:
        ruling, window = self._ruling, self._table.window
        if lines and not (self._styled or ruling.margin or cols.start):
            yield Span(ruling.prefix + ruling.prefix.join(lines))
            return
        for row, line in zip(rows, lines, strict=False):
            if cols.start == 0:
                if self._table.starts_tile(row, 0):
                    yield from self._rule_line()
                yield from ruling.start(window.row_index(row))
            yield from line if self._styled else [Span(line)]

    def _lines(self, flat: Array, cols: range) -> list[Any]:
        """For each row, its fields with the skip mark in its place: as spans, or unstyled, as text."""
        table, shown, ruling = self._table, self._table.window.cols, self._ruling
        split = len(shown.head) - cols.start
        skip: Any = self._skip if shown.skipped and 0 < split <= len(cols) else []
        fields: Any = None
        if not self._styled and flat.size >= _VECTORISED_FROM:
            fields = table.cells.format_in_bulk(flat, ruling.width, ruling.separator)
        if fields is None and not self._styled:
            pad = functools.partial(text.right_aligned, width=ruling.width)
            fields = [ruling.separator + cell for cell in map(pad, table.cells.texts(flat))]
        unit = len(ruling.separator) + ruling.width if isinstance(fields, str) else 1
        if self._styled:
            fields, unit = ruling.fields(self._cells(flat)), 2
        length, cut = unit * len(cols), unit * split if skip else 0
        rows = [fields[i : i + length] for i in range(0, len(fields), length)]
        if self._styled:
            return [list(self._ruled(row, cols, "|")) for row in rows]
        mark = "".join(span.text for span in skip)
        if isinstance(fields, str):
            return [row[:cut] + mark + row[cut:] for row in rows]
        return ["".join([*row[:cut], mark, *row[cut:]]) for row in rows]

    def _ruled(self, fields: Sequence[Span], cols: range, bar: str) -> Iterator[Span]:
        """Fields, of two spans each, with the bars between tiles and the skip mark."""
        shown, is_tiled = self._table.window.cols, self._table.config.tile is not None
        gap = len(shown.head) - cols.start if shown.skipped else -1
        cuts = (
            [at for at, nth in enumerate(cols) if self._table.starts_tile(nth, 1)]
            if is_tiled
            else []
        )
        marks = {at: [Span(self._ruling.separator + bar, "rule")] for at in cuts}
        marks |= {gap: self._skip} if 0 < gap <= len(cols) else {}
        for start, stop in itertools.pairwise([0, *sorted(marks), None]):
            yield from fields[2 * (start or 0) : stop and 2 * stop]
            yield from marks.get(stop or -1, ())

    def _rule_line(self) -> Iterator[Span]:
        cols = range(self._table.window.cols.size)
        spans = self._ruled(self._ruling.labels([""] * len(cols)), cols, "+")
        dashes = "".join(
            "-" * (text.display_width(s.text) - 1) + "+"
            if s.role == "rule"
            else "-" * text.display_width(s.text)
            for s in spans
        )
        yield Span(self._ruling.prefix, "gap")
        yield Span(" " * (self._ruling.margin + 1) + dashes[1:], "rule")

    def _cells(self, values: Array) -> Iterable[Span]:
        texts = self._table.cells.texts(values)
        roles = cells.roles(values)
        if not self._table.config.heatmap:
            return map(Span, texts, roles)
        return (
            Span(cell, role, level if role in ("plain", "zero") else None)
            for cell, role, level in zip(
                texts, roles, self._table.cells.compute_shades(values), strict=True
            )
        )

    def _label_line(self, filler: str | None) -> Iterator[Span]:
        """The line that stands for skipped rows, or with no `filler`, the column numbers."""
        yield from self._ruling.start()
        for start in range(0, self._table.window.cols.size, _LABELS_AT_ONCE):
            yield from self._labels(filler, start)

    def _written_labels(self, filler: str | None, start: int) -> list[Span]:
        window = self._table.window
        part = range(start, min(start + _LABELS_AT_ONCE, window.cols.size))
        labels = map(window.col_index, part) if filler is None else [filler] * len(part)
        spans = self._ruled(self._ruling.labels(labels), part, " " if filler is None else "|")
        return list(spans) if self._styled else [Span("".join([span.text for span in spans]))]


def table_text(table: Table, color: bool) -> Iterator[str]:
    return written(table_spans(table, styled=color), color)


def body_lines(table: Table, *, styled: bool) -> list[Line]:
    """The body of a table that is known to be short. Slices are parted by empty lines."""
    lines: list[Line] = []
    for span in body_spans(table, styled=styled):
        if "\n" in span.text:  # It starts a line.
            lines += [[Span(part, span.role)] if part else [] for part in span.text.split("\n")[1:]]
        else:
            lines[-1].append(span)
    return lines
