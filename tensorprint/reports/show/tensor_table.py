"""A table with one row for each tensor of a tree or a file, narrowed to fit the line width."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from tensorprint.config import TensorPrintConfig
from tensorprint.formatting import text
from tensorprint.formatting.styles import (
    Line,
    Span,
    align_columns,
    clip_line,
    line_width,
    strip_line,
    wrap_fields,
)
from tensorprint.reports.show import summaries
from tensorprint.reports.show.summaries import STATISTICS
from tensorprint.sources.base import Absent, Source
from tensorprint.summary.tensor_stats import TensorStats

_COLUMNS = (
    "mark", "name", "dtype", "shape", "device", "size", "frozen", "values",
    *STATISTICS, "histogram", "zeros",
)  # fmt: skip
_UNTITLED = ("mark", "frozen")
_RIGHT_ALIGNED = ("size", *STATISTICS, "zeros")
_MIN_NAME_WIDTH = 12  # enough for both ends of a name
_MAX_SHORT_VALUES = 24  # columns. Longer values take more room than min, max and mean would.
_NOTE_INDENT = " " * 5


class TensorRow(NamedTuple):
    """One tensor in a table."""

    name: str
    source: Source
    stats: TensorStats | None = None
    values: str = ""  # the elements of a small tensor, which are shown instead of its statistics
    mask: str = ""  # what fills its masked elements, if it looks like an attention mask
    is_frozen: bool = False
    has_fault: bool = False  # whether it holds NaN, or inf that is not part of a mask


class TextRow(NamedTuple):
    """A leaf that is not a tensor, or with no `name`, a remark."""

    name: str | None
    text: str


Row: TypeAlias = TensorRow | TextRow


def format_table(
    rows: Sequence[Row], config: TensorPrintConfig, *, sizes: bool = False, strict: bool = False
) -> tuple[list[Line], list[str]]:
    """Return the table's lines, and the value of each dropped column that all rows share.

    Such a value is a dtype or a device, which the totals then mention. To fit the line width, the
    least useful columns are dropped first. With `strict`, names are shortened and notes are
    wrapped, so that no line is too long. Otherwise names stay whole, since the user may have to
    copy them.
    """
    table = _Table(rows, config, sizes)
    if (width := config.line_width) is None:
        return table.draw(None), []
    for narrow in table.list_narrowing_steps(width, strict):
        if table.measure(with_notes=strict and table.has_many_notes) <= width:
            break
        narrow()
    return table.draw(width if strict else None), table.shared


def format_totals(
    rows: Sequence[Row], config: TensorPrintConfig, shared: Sequence[str] = ()
) -> list[Line]:
    """Return the clauses of a table's last line: its totals, and which tensors hold NaN or inf."""
    tensors = [row for row in rows if isinstance(row, TensorRow)]
    separator = config.thousands_sep
    totals = [
        text.format_count_of(len(tensors), "tensor", separator),
        text.format_count_of(sum(row.source.size for row in tensors), "element", separator),
        summaries.format_byte_size(sum(row.source.nbytes for row in tensors)),
        *(f"all {value}" for value in shared),
    ]
    if frozen := sum(row.is_frozen for row in tensors):
        totals.append(f"{text.format_count(frozen, separator)} frozen")
    faulty = [text.escape_unprintable(row.name) for row in tensors if row.has_fault]
    if not faulty:
        return [[Span(", ".join(totals))]]
    where = faulty[0] if len(faulty) == 1 else f"{len(faulty)} tensors, first in {faulty[0]}"
    return [[Span(f"{', '.join(totals)};")], [Span(f"NaN or inf in {where}", "bad")]]


def format_listing(rows: Sequence[Row], config: TensorPrintConfig, *, sizes: bool) -> list[Line]:
    """Return the table and the totals that `print_summary` and `tensorprint ls` write."""
    lines, shared = format_table(rows, config, sizes=sizes)
    totals, *faults = format_totals(rows, config, shared)
    return [*lines, [*totals, Span(" "), *faults[0]] if faults else totals]


class _Table:
    """The cells of a table by row and column, and the steps that make it narrower."""

    def __init__(self, rows: Sequence[Row], config: TensorPrintConfig, sizes: bool) -> None:
        self._rows, self._config = rows, config
        self._cells = [self._format_row(row, sizes) for row in rows]
        self._notes = [self._format_note(row) for row in rows]
        self._hidden: set[str] = set()
        self.shared: list[str] = []
        if not any(isinstance(row, TensorRow) and row.source.device for row in rows):
            self._hidden.add("device")

    @property
    def has_many_notes(self) -> bool:
        """Whether so many rows have notes that a line for each note would crowd out other rows."""
        return 4 * sum(bool(note.text) for note in self._notes) > len(self._notes)

    def list_narrowing_steps(self, width: int, strict: bool) -> Iterator[Callable[[], None]]:
        """Yield the ways to narrow the table, from the one that loses the least."""

        def hide(*columns: str) -> Callable[[], None]:
            return lambda: self._hidden.update(columns)

        if not strict:
            yield from map(hide, ("zeros", "histogram", "size", "mean", "std"))
            return
        yield self._hide_empty_and_shared_columns
        yield self._replace_long_values_by_statistics
        yield from map(hide, ("zeros", "histogram", "mean"))
        yield lambda: self._shorten("name", max(width // 3, _MIN_NAME_WIDTH), width)
        yield from map(hide, ("std", "device", "dtype"))
        yield self._move_values_to_notes
        yield hide("min", "max")
        yield lambda: self._shorten("name", _MIN_NAME_WIDTH, width)
        yield lambda: self._shorten("shape", _MIN_NAME_WIDTH, width)

    def measure(self, with_notes: bool) -> int:
        """Return the width of the table's columns, and of the longest note after them if asked."""
        widths = [self._measure_column(column) for column in self._list_columns()]
        if with_notes and "mean" not in self._hidden:  # Notes may displace only the minor columns.
            widths.append(max(text.display_width(note.text) for note in self._notes))
        return sum(width + 2 for width in widths if width) - 2

    def draw(self, width: int | None) -> list[Line]:
        """Return the lines. A note that would pass `width` goes on a line of its own."""
        columns = self._list_columns()
        titles = [Span("" if column in _UNTITLED else column, "faint") for column in columns]
        table = [[*titles, Span("")]]
        for row, cells, note in zip(self._rows, self._cells, self._notes, strict=True):
            spans = [cells.get(column, Span("")) for column in columns]
            if isinstance(row, TensorRow):
                table.append([*spans, note])
            elif row.name is None:
                table.append([spans[0], Span(row.text, "faint")])
            else:
                table.append([*spans[:2], Span(row.text)])
        alignment = "".join(">" if column in _RIGHT_ALIGNED else "<" for column in columns)
        lines = align_columns(table, f"{alignment}<")
        if not any(isinstance(row, TensorRow) for row in self._rows):
            lines[0] = []
        return lines if width is None else self._fit_lines(lines, width)

    def _fit_lines(self, lines: list[Line], width: int) -> list[Line]:
        """Clip each line to `width`, and move a note that does not fit to the lines below."""
        fitted = []
        for line, note in zip(lines, [Span(""), *self._notes], strict=True):
            if note.text and line_width(line) > width:
                fitted.append(clip_line(strip_line(line[:-1]), width))
                fitted += wrap_fields([[note]], width, indent=_NOTE_INDENT, hanging=_NOTE_INDENT)
            elif line:
                fitted.append(clip_line(line, width))
        return fitted

    def _list_columns(self) -> list[str]:
        used = {"mark", "name", "dtype", "shape"}.union(*self._cells)
        return [column for column in _COLUMNS if column in used and column not in self._hidden]

    def _measure_column(self, column: str) -> int:
        texts = [cells[column].text for cells in self._cells if column in cells]
        return max(map(text.display_width, ["" if column in _UNTITLED else column, *texts]))

    def _format_row(self, row: Row, sizes: bool) -> dict[str, Span]:
        if isinstance(row, TextRow):
            return {"name": Span(text.escape_unprintable(row.name or ""))}
        source = row.source
        storage = f" ({source.storage})" if source.storage and sizes else ""
        cells = {
            "name": Span(text.escape_unprintable(row.name), "bad" if row.has_fault else "plain"),
            "dtype": Span(text.escape_unprintable(source.dtype_name + storage)),
            "shape": Span(text.format_shape_of(source)),
            "device": Span(source.device or "cpu"),
        }
        if row.has_fault:
            cells["mark"] = Span("!", "bad")
        if sizes:
            cells["size"] = Span(summaries.format_byte_size(source.nbytes))
        if row.is_frozen:
            cells["frozen"] = Span("frozen")
        if row.values:
            cells["values"] = Span(row.values)
        elif row.stats is not None:
            cells |= self._format_statistics(row.stats)
        return cells

    def _format_statistics(self, stats: TensorStats) -> dict[str, Span]:
        figures = summaries.format_statistics(stats, self._config)
        cells = {name: Span(figures.get(name, "-")) for name in STATISTICS}
        cells["histogram"] = Span(summaries.format_histogram(stats))
        cells["zeros"] = Span(text.format_percent(stats.zeros, stats.size) if stats.zeros else "")
        return cells

    def _format_note(self, row: Row) -> Span:
        """Return the text after a row's columns: why it has no values, or its mask, NaN or inf."""
        if isinstance(row, TextRow):
            return Span("")
        if isinstance(row.source, Absent):
            return summaries.describe_absence(row.source)
        if row.mask and not row.has_fault:
            return Span(f"{row.mask}, like a mask")
        if row.stats is None or row.values:
            return Span("")
        return summaries.describe_special_values(row.stats, self._config)

    def _hide_empty_and_shared_columns(self) -> None:
        for column in ("dtype", "device", "zeros", "histogram"):
            texts = {cells[column].text for cells in self._cells if column in cells}
            is_shared = len(texts) == 1 and column in ("dtype", "device")
            if column not in self._hidden and (is_shared or texts == {""}):
                self._hidden.add(column)
                self.shared += texts - {""}

    def _replace_long_values_by_statistics(self) -> None:
        for nth, row in enumerate(self._rows):
            if (
                isinstance(row, TensorRow)
                and row.stats
                and row.source.size > 1
                and len(row.values) > _MAX_SHORT_VALUES
            ):
                del self._cells[nth]["values"]
                self._cells[nth] |= self._format_statistics(row.stats)
                self._notes[nth] = self._format_note(row._replace(values=""))

    def _move_values_to_notes(self) -> None:
        for nth, cells in enumerate(self._cells):
            if "values" in cells:
                self._notes[nth] = Span(f"= {cells.pop('values').text}")

    def _shorten(self, column: str, least: int, width: int) -> None:
        """Shorten a column's cells by as much as the table is too wide, but not below `least`."""
        excess = self.measure(with_notes=False) - width
        allowed = max(self._measure_column(column) - excess, least)
        for cells in self._cells:
            if column in cells:
                cells[column] = cells[column]._replace(
                    text=text.shorten(cells[column].text, allowed)
                )
