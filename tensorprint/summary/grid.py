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
from tensorprint.summary.block_reduce import find_cells_under


class Grid(NamedTuple):
    """The cells into which the matrix of a tensor is divided."""

    rows: int  # of the matrix
    columns: int
    row_starts: Array  # the first row of each row of cells
    cell_columns: int
    cell: Shape  # what a cell spans of each of the tensor's axes

    @classmethod
    def over(cls, shape: Shape, max_rows: int, max_columns: int) -> Grid:
        """Return the finest grid over a tensor that has at most this many rows and columns of cells."""
        *leading, columns = shape or (1,)
        rows = math.prod(leading)
        row_starts = np.zeros(1, np.int64)
        cell = [max(length, 1) for length in leading]
        rows_per_index = rows
        for axis, length in enumerate(leading if rows else ()):
            rows_per_index //= length
            step = _choose_cell_length(length, max_rows // row_starts.size)
            row_starts = (row_starts[:, None] + np.arange(0, length, step) * rows_per_index).ravel()
            cell[axis] = step
            if step > 1:  # A cell then spans the whole of each later axis but the last.
                break
        cell_columns = _choose_cell_length(columns, max_columns)
        return cls(rows, columns, row_starts, cell_columns, (*cell, cell_columns)[: len(shape)])

    @property
    def shape(self) -> tuple[int, int]:
        """The number of cells down and across."""
        return self.row_starts.size, -(-self.columns // self.cell_columns)

    def find_cells(self, positions: Array) -> tuple[Array, Array]:
        """Return the row and the column of the cell that holds each row-major position."""
        row, column = np.divmod(positions, self.columns)
        return self.row_starts.searchsorted(row, "right") - 1, column // self.cell_columns

    def count_cell_elements(self) -> Array:
        """Return the number of elements in each cell."""
        heights = np.diff(self.row_starts, append=self.rows)
        return heights[:, None] * np.diff(self._list_column_starts(), append=self.columns)

    def coarsen(self, counts: Array, fine: Grid) -> Array:
        """Return the counts of a finer grid over the same tensor, added up into this grid's cells."""
        counts = np.add.reduceat(counts, fine.row_starts.searchsorted(self.row_starts), 0)
        return np.add.reduceat(counts, self._list_column_starts() // fine.cell_columns, 1)

    def _list_column_starts(self) -> Array:
        return np.arange(0, self.columns, self.cell_columns)

    def add(self, counts: Array, region: Region, region_counts: Array, shape: Shape) -> None:
        """Add one region's counts per cell to `counts`, those of the whole tensor of `shape`."""
        cells = counts.reshape(nditer.grid_shape(shape, self.cell))
        nditer.view_region(cells, find_cells_under(region, self.cell))[...] += region_counts


def _choose_cell_length(length: int, max_cells: int) -> int:
    """Return the smallest power of two that divides `length` into at most `max_cells` cells."""
    least = -(-length // max_cells)
    return 1 << max(least - 1, 0).bit_length()
