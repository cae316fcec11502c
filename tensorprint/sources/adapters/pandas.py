"""pandas frames and series. They are read by column: converting a mixed frame rounds its integers."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from tensorprint import nditer
from tensorprint.dtypes import Array, DType
from tensorprint.nditer import Region
from tensorprint.sources.base import Source, apply_mask


def adapt(table: Any) -> Source:
    """Return the source for a frame, a series, an index or an extension array."""
    if isinstance(table, pd.DataFrame | pd.Series):
        source = _TableSource(table)
        source.ticks = dict(enumerate(table.axes))
        return source
    flat = table.to_flat_index() if isinstance(table, pd.MultiIndex) else table
    return _TableSource(pd.Series(flat, copy=False))


def _numpy_dtype(dtype: Any) -> DType:
    """Return the NumPy dtype that holds a pandas dtype's values, or `object` if none does."""
    stored = getattr(dtype, "numpy_dtype", dtype)  # A nullable type wraps a NumPy one.
    return stored if isinstance(stored, np.dtype) and stored.kind not in "SU" else np.dtype(object)


class _TableSource(Source):
    """A frame or a series, read as `dtype` if that is given. Missing values are masked."""

    def __init__(self, table: Any, dtype: DType | None = None) -> None:
        self._table, self.shape = table, table.shape
        self._types = set(map(_numpy_dtype, table.dtypes if table.ndim == 2 else [table.dtype]))
        # As objects, the cells of a mixed frame each print as their own type.
        self.dtype = dtype or (
            next(iter(self._types)) if len(self._types) == 1 else np.dtype(object)
        )

    def split_columns(self) -> Mapping[Hashable, Source] | None:
        if len(self._types) < 2:
            return None
        names = self._table.columns
        keys = names if names.is_unique else list(enumerate(names))
        return {
            key: adapt(column) for key, (_, column) in zip(keys, self._table.items(), strict=True)
        }

    def with_values(self, role: str = "the tensor") -> Source:
        """Return the frame in one numeric dtype that holds all its columns exactly, if there is
        one.
        """
        if len(self._types) < 2 or any(dtype.kind not in "biuf" for dtype in self._types):
            return self
        common = np.result_type(*self._types)
        has_int64 = any(dtype.kind != "f" and dtype.itemsize == 8 for dtype in self._types)
        if common.kind == "f" and has_int64:  # float64 would round such integers.
            common = np.dtype(np.longdouble)
            if np.finfo(common).nmant < 63:
                return self
        return _TableSource(self._table, common)

    @property
    def dtype_name(self) -> str:
        return "mixed" if len(self._types) > 1 else super().dtype_name

    def read(self, region: Region) -> Array:
        piece = self._table.iloc[region]
        columns = [column for _, column in piece.items()] if piece.ndim == 2 else [piece]
        values = np.empty((len(piece), len(columns)), self.dtype)
        missing = np.zeros(values.shape, bool)
        for number, column in enumerate(columns):
            stored = _numpy_dtype(column.dtype)
            if stored.kind in "biuf" and not isinstance(column.dtype, np.dtype):
                missing[:, number] = column.isna()
                values[:, number] = column.to_numpy(stored, na_value=stored.type(0))
            else:
                values[:, number] = column.to_numpy(object if self.dtype.kind == "O" else stored)
        shape = nditer.region_shape(region)
        values = values.reshape(shape)
        return apply_mask(values, missing.reshape(shape)) if missing.any() else values
