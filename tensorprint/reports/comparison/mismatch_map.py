"""Where the mismatches lie: a map of characters, and a sentence in terms of tiles."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from tensorprint import nditer
from tensorprint.comparison.result import TensorResult
from tensorprint.formatting import text
from tensorprint.formatting.axes import Axes
from tensorprint.formatting.styles import Line, Span, align_columns, wrap_sentence
from tensorprint.summary.grid import Grid

_MAX_ROWS = 8
_COLUMN_CHOICES = (64, 32, 16, 8)  # The most that fit beside the labels are drawn.
_MARGINS = 4  # two blanks before the labels, and two after
_MIN_CELLS_FOR_SPREAD = 16  # With fewer cells, a mismatch in each does not show an even spread.
_MEANINGS = {"#": "all wrong", "+": "half or more", ":": "some", "!": "NaN, inf or masked"}


def format_map(result: TensorResult, axes: Axes, width: int, *, long: bool) -> list[Line]:
    """Return a map of the mismatches, in which all axes but the last run down the page.

    Neighbouring rows that are equal fold into one. Unless `long`, a sentence replaces a map whose
    cells are all alike.
    """
    for max_columns in _COLUMN_CHOICES:
        grid = Grid.over(result.actual.shape, _MAX_ROWS, max_columns)
        symbols = _draw_cells(result, grid)
        rows = _fold_rows(symbols, grid, axes)
        label_room = width - _MARGINS - len(symbols[0])
        if max(text.display_width(label) for label, _ in rows) <= label_room:
            break
    cells = "".join(symbols)
    if not long and len(set(cells)) == 1 and len(cells) >= _MIN_CELLS_FOR_SPREAD:
        return wrap_sentence("", "The mismatches are spread over the whole tensor.", width)
    legend = ", ".join(
        text.protect_spaces(f"{symbol} {meaning}")
        for symbol, meaning in _MEANINGS.items()
        if symbol in cells
    )
    title = wrap_sentence("Where", f"({_describe_cell(grid)}; {legend})", width, "heading")
    if len(rows) == 1 and not rows[0][0]:
        return [*title, [Span(f"  {rows[0][1]}")]]
    table = [
        [Span(f"  {text.shorten(label, label_room)}", "faint"), Span(row)] for label, row in rows
    ]
    return [*title, *align_columns(table, "<<")]


def describe_tiles(result: TensorResult, axes: Axes, tile: Sequence[int]) -> str:
    """Return a sentence on which tiles hold the mismatches, and where in its tile the worst is."""
    assert result.worst is not None and result.box is not None
    tiled_axes = axes.drawn[-len(tile) :]
    sizes = tile[-len(tiled_axes) :]
    counts, spans, worst_tile, within_tile = [], [], [], []
    is_one_tile = True
    for axis, size in zip(tiled_axes, sizes, strict=True):
        counts.append(str(-(-axes.shape[axis] // size)))
        low, high = result.box[0][axis] // size, result.box[1][axis] // size
        spans.append(str(low) if low == high else f"{low}:{high + 1}")
        is_one_tile = is_one_tile and low == high
        worst_tile.append(result.worst.index[axis] // size)
        within_tile.append(result.worst.index[axis] % size)
    box, worst, inner = (
        text.protect_spaces(text.format_bracketed(index))
        for index in (spans, worst_tile, within_tile)
    )
    return (
        f"In {' x '.join(counts)} tiles of {' x '.join(map(str, sizes))}, the mismatches lie within"
        f" {'tile' if is_one_tile else 'tiles'} {box}; the worst is at {inner} of tile {worst}."
    )


def _draw_cells(result: TensorResult, grid: Grid) -> list[str]:
    """Return a string for each row of the grid, with one symbol for each cell."""
    assert result.grid is not None and result.counts is not None
    counts, sizes = grid.coarsen(result.counts, result.grid), grid.count_cell_elements()
    levels = (counts > 0).astype(np.intp) + (2 * counts >= sizes) + (counts == sizes)
    if result.nonfinite_counts is not None:
        levels[grid.coarsen(result.nonfinite_counts, result.grid) > 0] = 4
    return ["".join([".:+#!"[level] for level in row]) for row in levels.tolist()]


def _fold_rows(symbols: Sequence[str], grid: Grid, axes: Axes) -> list[tuple[str, str]]:
    """Return a label and the symbols for each run of equal rows."""
    starts = [*grid.row_starts.tolist(), grid.rows]
    rows, first = [], 0
    for row, run in itertools.groupby(symbols):
        last = first + len(list(run))
        rows.append((_label_rows(starts[first], starts[last], axes), row))
        first = last
    return rows


def _label_rows(start: int, stop: int, axes: Axes) -> str:
    """Name rows `start:stop` of the tensor seen as one matrix, by slices of its leading axes."""
    shape = axes.shape[:-1]
    if not shape:
        return ""
    first, last = nditer.unravel(start, shape), nditer.unravel(stop - 1, shape)
    entries = []
    for axis, (low, high) in enumerate(zip(first, last, strict=True)):
        entries.append(str(low) if low == high else f"{low}:{high + 1}")
        inner_ends = tuple(length - 1 for length in shape[axis + 1 :])
        if not any(first[axis + 1 :]) and last[axis + 1 :] == inner_ends:
            break  # The later axes are taken whole.
        if low != high:
            return f"{axes.format_index(first)} to {axes.format_index(last)}"
    return entries[0] if len(shape) == 1 and not axes.names[0] else axes.format_index(entries)


def _describe_cell(grid: Grid) -> str:
    """Say how wide a cell is. The label of its row says how high it is."""
    noun = "element" if grid.rows == 1 else "column"
    return f"one cell is {text.format_count_of(grid.cell_columns, noun)} wide"
