"""A tensor of any rank seen as one matrix, in a bounded grid of cells.

All axes but the last make the rows. A cell spans a power of two of the indices of one axis,
so that it lines up with the tiles of a kernel, and it ends where its slice ends.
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
    row_starts: Array  # the first row of each row of cells
    cell_columns: int

    @classmethod
    def over(cls, shape: Shape, most_rows: int, most_columns: int) -> Grid:
        *leading, columns = shape or (1,)
        starts, height = np.zeros(1, np.int64), math.prod(leading)
        for length in leading if height else ():
            height, step = height // length, _cell_length(length, most_rows // starts.size)
            starts = (starts[:, None] + np.arange(0, length, step) * height).ravel()
            if step > 1:
                break
        return cls(math.prod(leading), columns, starts, _cell_length(columns, most_columns))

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

    def accumulate(
        self, ufunc: np.ufunc, cells: Array, values: Array, region: Region, shape: Shape
    ) -> None:
        """Fold the values of a region into `cells` with `ufunc`."""
        rows = np.zeros(1, np.int64)
        for part, length in zip(region[:-1], shape, strict=False):
            rows = (rows[:, None] * length + np.arange(part.start, part.stop)).ravel()
        cell_rows = self.row_starts.searchsorted(rows, "right") - 1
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
