"""scipy.sparse arrays and matrices. Some of their methods work in place, and are avoided here."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from tensorprint import nditer
from tensorprint.dtypes import Array
from tensorprint.nditer import Region
from tensorprint.sources.base import Source


def adapt(matrix: Any) -> Source:
    """Return the source for a sparse array or matrix."""
    return _Sparse(matrix)


class _Sparse(Source):
    """A sparse array, of which only the region that is read is made dense."""

    def __init__(self, matrix: Any) -> None:
        self._matrix, self.shape, self.dtype = matrix, tuple(map(int, matrix.shape)), matrix.dtype
        self.storage = f"sparse_{matrix.format}"

    def read(self, region: Region) -> Array:
        if self._matrix.format in ("csr", "csc", "lil") and len(self.shape) == 2:
            return np.asarray(self._matrix[region].toarray())
        values = np.zeros(nditer.region_shape(region), self.dtype)
        coordinates, stored = self._coordinates
        inside = np.ones(stored.shape, bool)
        for along, part in zip(coordinates, region, strict=True):
            inside &= (along >= part.start) & (along < part.stop)
            if (part.step or 1) > 1:
                inside &= (along - part.start) % part.step == 0
        index = [
            (along[inside] - part.start) // (part.step or 1)
            for along, part in zip(coordinates, region, strict=True)
        ]
        np.add.at(values, tuple(index), stored[inside])  # Duplicates are to be summed.
        return values

    def with_values(self, role: str = "the tensor") -> Source:
        # CSR is quicker to slice, but takes memory for each row, however empty.
        is_worth_it = len(self.shape) == 2 and self.shape[0] <= 2**20 + self._matrix.nnz
        return _Sparse(self._matrix.tocsr()) if is_worth_it else self

    def entries(self) -> tuple[Array, Array]:
        merged = self._matrix.tocoo(copy=True)
        merged.sum_duplicates()
        flat = nditer.ravel_all([along.astype(np.int64) for along in merged.coords], self.shape)
        ascending = np.argsort(flat, kind="stable")
        return flat[ascending], merged.data[ascending]

    @cached_property
    def _coordinates(self) -> tuple[tuple[Array, ...], Array]:
        """The coordinates and the values of the stored elements, duplicates included."""
        listed = self._matrix.tocoo()
        return listed.coords, listed.data
