"""A tensor of any rank seen as one matrix, in a bounded grid of cells.

All axes but the last make the rows. A cell spans a power of two of the indices of one axis,
so that it lines up with the tiles of a kernel, and it ends where its slice ends.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from tensorprint import nditer
from tensorprint.dtypes import Array
from tensorprint.nditer import Region, Shape
from tensorprint.summary.block_reduce import cells_under


class Grid(NamedTuple):
    rows: int
    columns: int
    row_starts: Array  # the first row of each row of cells
    cell_columns: int
    cell: Shape  # what a cell spans of each axis

    @classmethod
    def over(cls, shape: Shape, most_rows: int, most_columns: int) -> Grid:
        *leading, columns = shape or (1,)
        starts, height = np.zeros(1, np.int64), math.prod(leading)
        cell = [max(length, 1) for length in leading]
        for axis, length in enumerate(leading if height else ()):
            height, step = height // length, _cell_length(length, most_rows // starts.size)
            starts = (starts[:, None] + np.arange(0, length, step) * height).ravel()
            cell[axis] = step
            if step > 1:
                break
        width = _cell_length(columns, most_columns)
        return cls(math.prod(leading), columns, starts, width, (*cell, width)[: len(shape)])

    @property
    def shape(self) -> tuple[int, int]:
        return self.row_starts.size, -(-self.columns // self.cell_columns)

    @property
    def cell_rows(self) -> int:
        """The height of the cells, but for those that the end of a slice cuts short."""
        return int(self.row_starts[1]) if self.row_starts.size > 1 else self.rows

    def cells_of(self, flat: Array) -> tuple[Array, Array]:
        """The cell of each row-major position."""
        row, column = np.divmod(flat, self.columns)
        return self.row_starts.searchsorted(row, "right") - 1, column // self.cell_columns

    def cell_sizes(self) -> Array:
        heights = np.diff(self.row_starts, append=self.rows)
        return heights[:, None] * np.diff(self._column_starts(), append=self.columns)

    def coarsened(self, counts: Array, fine: Grid) -> Array:
        """The counts of a finer grid over the same tensor, added up into this one's cells."""
        counts = np.add.reduceat(counts, fine.row_starts.searchsorted(self.row_starts), 0)
        return np.add.reduceat(counts, self._column_starts() // fine.cell_columns, 1)

    def _column_starts(self) -> Array:
        return np.arange(0, self.columns, self.cell_columns)

    def add(self, counts: Array, region: Region, found: Array, shape: Shape) -> None:
        """Add what `folding.counted` has found in a region, for cells of the shape `cell`."""
        cells = counts.reshape(nditer.grid_of(shape, self.cell))
        nditer.part_of(cells, cells_under(region, self.cell))[...] += found


def _cell_length(length: int, most: int) -> int:
    return 1 << max(-(-length // most) - 1, 0).bit_length()
