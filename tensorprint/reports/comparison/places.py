"""The parts of a report that show where: windows on the values, and a map of the mismatches."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from tensorprint import nditer
from tensorprint.comparison.result import Patch, TensorResult
from tensorprint.config import TensorPrintConfig
from tensorprint.dtypes import Array
from tensorprint.formatting import text
from tensorprint.formatting.axes import Axes
from tensorprint.formatting.pairs import PairFormat, with_bits
from tensorprint.formatting.styles import Line, Span, aligned, line_width, stripped
from tensorprint.formatting.table import Ruling
from tensorprint.sources.base import masked
from tensorprint.summary.grid import Grid

_MAP_ROWS, _MAP_COLUMNS = 8, 64
_GAP = "     "


def corner(title: str, patch: Patch, config: TensorPrintConfig, width: int) -> list[Line]:
    """The first rows and columns of one side."""
    values = flat_values(patch)
    texts = [left for left, _ in PairFormat(values, values, config).columns()]
    columns = range(patch.mask.shape[1])
    while (
        max(map(line_width, lines := _table(title, patch, texts, None, columns))) > width
        and len(columns) > 1
    ):
        columns = columns[:-1]
    return lines


def neighbourhood(
    outcome: TensorResult, axes: Axes, config: TensorPrintConfig, width: int
) -> list[Line]:
    """Both sides around the worst element: next to each other if four columns fit, else stacked."""
    assert outcome.around is not None and outcome.worst is not None
    actual, expected, bad = outcome.around.through(outcome.worst.index, axes.drawn)
    if bad.size == 1:
        return []
    sides = (flat_values(actual), flat_values(expected))
    left, right = zip(
        *with_bits(PairFormat(*sides, config).columns(), *sides, bad.ravel()), strict=True
    )
    centre, available = outcome.worst.index[axes.drawn[-1]] - actual.region[-1].start, bad.shape[1]

    @functools.cache
    def tables(count: int) -> tuple[list[Line], list[Line]]:
        columns = nditer.Shown.around(available, count, centre).head
        return _table("actual", actual, left, bad, columns), _table(
            "expected", expected, right, None, columns
        )

    plane = "{} down, {} across; ".format(*map(axes.label, axes.plane)) if axes.plane else ""
    title = [
        Span(f"Around {text.shortened(axes.spelled(outcome.worst.index), 60)}", "heading"),
        Span(f" ({plane}* differs)", "faint"),
    ]
    for count in range(available, min(available, 4) - 1, -1):
        first, second = tables(count)
        span = max(map(line_width, first))
        lines = [
            [*a, Span(" " * (span - line_width(a)) + _GAP), *e]
            for a, e in zip(first, second, strict=True)
        ]
        if max(map(line_width, lines)) <= width:
            return [title, *lines]
    stacked = (
        [line for table in tables(count) for line in table] for count in range(available, 0, -1)
    )
    return [title, *next((lines for lines in stacked if max(map(line_width, lines)) <= width), [])]


def flat_values(*patches: Patch) -> Array:
    """The values of the patches, end to end, and masked if any is."""
    values = np.concatenate([patch.values.ravel() for patch in patches])
    mask = np.concatenate([patch.mask.ravel() for patch in patches])
    return masked(values, mask) if mask.any() else values


def _table(
    title: str, patch: Patch, texts: Sequence[str], bad: Array | None, columns: range
) -> list[Line]:
    region, (height, length) = patch.region, patch.mask.shape
    mark = " " * (bad is not None)
    rows = [
        [
            Span(f"{texts[row * length + column]}*", "bad")
            if bad is not None and bad[row, column]
            else Span(texts[row * length + column] + mark)
            for column in columns
        ]
        for row in range(height)
    ]
    labels = [f"{region[-1].start + column}{mark}" if region else "" for column in columns]
    numbers = [region[-2].start + row if len(region) > 1 else "" for row in range(height)]
    width = max(map(text.display_width, [*labels, *(cell.text for row in rows for cell in row)]))
    ruling = Ruling("  ", " " if mark else "  ", max(len(title), len(str(numbers[-1]))), width)
    heading = [Span(f"  {title:>{ruling.margin}}", "heading"), *ruling.labels(labels)]
    body = ([*ruling.start(n), *ruling.fields(row)] for n, row in zip(numbers, rows, strict=True))
    return list(map(stripped, [heading, *body]))


def mismatch_map(outcome: TensorResult, axes: Axes, width: int) -> list[Line]:
    """All axes but the last run down the page, each row labelled with the index that it starts at."""
    fine, shape = outcome.grid, outcome.actual.shape
    assert fine is not None and outcome.counts is not None
    if (
        outcome.around is not None
        and math.prod(outcome.around.bad.shape[k] for k in axes.drawn) == outcome.actual.size
    ):
        return []  # The window already shows every element.
    grid = Grid.over(shape, _MAP_ROWS, _MAP_COLUMNS if width >= 80 else _MAP_COLUMNS // 4)
    counts, sizes = grid.coarsened(outcome.counts, fine), grid.cell_sizes()
    symbols = np.select([counts == 0, counts == sizes, counts * 2 >= sizes], [".", "#", "+"], ":")
    if outcome.hard_counts is not None:
        symbols[grid.coarsened(outcome.hard_counts, fine) > 0] = "!"
    meanings = {"#": "all wrong", "+": "half or more", ":": "some", "!": "NaN, inf or masked"}
    legend = ", ".join(
        f"{symbol} {meaning}" for symbol, meaning in meanings.items() if symbol in symbols
    )
    rows = []
    for row, cells in zip(grid.row_starts.tolist(), symbols, strict=True):
        start = nditer.unravel(row, shape[:-1])
        label = (
            axes.spelled(start)
            if len(start) > 1 or (start and axes.names[0])
            else "".join(map(str, start))
        )
        rows.append(
            [
                Span("  " + text.shortened(label, width - symbols.shape[1] - 4), "faint"),
                Span("".join(cells)),
            ]
        )
    title = [Span("Where", "heading"), Span(f" ({_cell_size_text(grid)}; {legend})", "faint")]
    if line_width(title) > width:
        heading = [
            [title[0], Span(f" ({_cell_size_text(grid)})", "faint")],
            [Span(f"  {legend}", "faint")],
        ]
    else:
        heading = [title]
    return [*heading, *aligned(rows, "<<")]


def _cell_size_text(grid: Grid) -> str:
    if grid.cell_rows == grid.cell_columns == 1:
        return "one cell is one element"
    if grid.rows == 1:
        return f"one cell is {text.counted(grid.cell_columns, 'element')}"
    up_to = "up to " * bool((np.diff(grid.row_starts) < grid.cell_rows).any())
    rows, columns = text.counted(grid.cell_rows, "row"), text.counted(grid.cell_columns, "column")
    return f"one cell is {up_to}{rows} by {columns}"


def tile_sentence(outcome: TensorResult, axes: Axes, tile: Sequence[int]) -> str:
    """The box around all the mismatches, and the worst, counted in tiles."""
    assert outcome.worst is not None and outcome.box is not None
    steps = list(zip(axes.drawn[::-1], tile[::-1], strict=False))[::-1]
    ends = [[corner[axis] // step for axis, step in steps] for corner in outcome.box]
    runs = [low if low == high else f"{low}:{high + 1}" for low, high in zip(*ends, strict=True)]
    place, within = zip(
        *(divmod(outcome.worst.index[axis], step) for axis, step in steps), strict=True
    )
    grid = " x ".join(str(-(-axes.shape[axis] // step)) for axis, step in steps)
    box, worst, inner = (text.unbroken(text.bracketed(each)) for each in (runs, place, within))
    return (
        f"In {grid} tiles of {' x '.join(str(step) for _, step in steps)}, the mismatches lie within"
        f" tile{'s' * (ends[0] != ends[1])} {box}; the worst is at {inner} of tile {worst}."
    )
