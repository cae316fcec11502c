"""A tensor of any rank seen as one matrix, in a bounded grid of cells.

All axes but the last make the rows. A cell is a power of two of rows by a power of two of
columns, so that it lines up with the tiles of a kernel.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from tensorprint.dtypes import Array
from tensorprint.nditer import Region, Shape


class Grid(NamedTuple):
    rows: int
    columns: int
    cell_rows: int
    cell_columns: int

    @classmethod
    def over(cls, shape: Shape, most_rows: int, most_columns: int) -> Grid:
        rows, columns = math.prod(shape[:-1]), shape[-1] if shape else 1
        return cls(
            rows, columns, _cell_length(rows, most_rows), _cell_length(columns, most_columns)
        )

    @property
    def shape(self) -> tuple[int, int]:
        return -(-self.rows // self.cell_rows), -(-self.columns // self.cell_columns)

    def cells_of(self, flat: Array) -> tuple[Array, Array]:
        """The cell of each row-major position."""
        row, column = np.divmod(flat, self.columns)
        return row // self.cell_rows, column // self.cell_columns

    def corners(self) -> Array:
        """The row-major position of each cell's first element."""
        rows, columns = (
            np.arange(0, self.rows, self.cell_rows),
            np.arange(0, self.columns, self.cell_columns),
        )
        return rows[:, None] * self.columns + columns

    def cell_sizes(self) -> Array:
        heights = np.diff(np.arange(0, self.rows, self.cell_rows), append=self.rows)
        return heights[:, None] * np.diff(
            np.arange(0, self.columns, self.cell_columns), append=self.columns
        )

    def accumulate(
        self, ufunc: np.ufunc, cells: Array, values: Array, region: Region, shape: Shape
    ) -> None:
        """Fold the values of a region into `cells` with `ufunc`."""
        rows = np.zeros(1, np.int64)
        for part, length in zip(region[:-1], shape, strict=False):
            rows = (rows[:, None] * length + np.arange(part.start, part.stop)).ravel()
        cell_rows = rows // self.cell_rows
        starts = np.flatnonzero(np.diff(cell_rows, prepend=-1))
        matrix = values.reshape(rows.size, -1)
        last = region[-1] if region else slice(0, 1)
        first, end = last.start // self.cell_columns, -(-last.stop // self.cell_columns)
        edges = np.maximum(np.arange(first, end) * self.cell_columns - last.start, 0)
        # Counting is quick only in a narrow type, and `reduce` is much quicker than `reduceat`.
        narrow: Any = np.uint16 if values.dtype == np.uint8 and rows.size < 2**16 else cells.dtype
        if starts.size < rows.size:
            bands = np.split(matrix, starts[1:])
            matrix = np.stack([ufunc.reduce(band, axis=0, dtype=narrow) for band in bands])
        reduced = ufunc.reduceat(matrix, edges, axis=1, dtype=cells.dtype)
        cells[cell_rows[starts], first:end] = ufunc(cells[cell_rows[starts], first:end], reduced)


def _cell_length(length: int, most: int) -> int:
    return 1 << max(-(-length // most) - 1, 0).bit_length()
