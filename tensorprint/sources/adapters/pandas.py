"""pandas frames and series, column by column: converting a mixed frame whole rounds its integers."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from tensorprint import nditer
from tensorprint.dtypes import Array, DType
from tensorprint.nditer import Region
from tensorprint.sources.base import Source, masked


def adapt(table: Any) -> Source:
    if isinstance(table, pd.DataFrame | pd.Series):
        source = _Columns(table)
        source.ticks = dict(enumerate(table.axes))
        return source
    flat = table.to_flat_index() if isinstance(table, pd.MultiIndex) else table
    return _Columns(pd.Series(flat, copy=False))


def _stored_type(dtype: Any) -> DType:
    stored = getattr(dtype, "numpy_dtype", dtype)  # Nullable types name the one beneath.
    return stored if isinstance(stored, np.dtype) and stored.kind not in "SU" else np.dtype(object)


class _Columns(Source):
    def __init__(self, table: Any, dtype: DType | None = None) -> None:
        self._table, self.shape = table, table.shape
        self._types = set(map(_stored_type, table.dtypes if table.ndim == 2 else [table.dtype]))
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
        if len(self._types) < 2 or any(each.kind not in "biuf" for each in self._types):
            return self
        common = np.result_type(*self._types)
        if common.kind == "f" and any(
            each.kind != "f" and each.itemsize == 8 for each in self._types
        ):
            common = np.dtype(np.longdouble)
            if np.finfo(common).nmant < 63:
                return self
        return _Columns(self._table, common)

    @property
    def dtype_name(self) -> str:
        return "mixed" if len(self._types) > 1 else super().dtype_name

    def read(self, region: Region) -> Array:
        piece = self._table.iloc[region]
        columns = [column for _, column in piece.items()] if piece.ndim == 2 else [piece]
        values = np.empty((len(piece), len(columns)), self.dtype)
        missing = np.zeros(values.shape, bool)
        for nth, column in enumerate(columns):
            stored = _stored_type(column.dtype)
            if stored.kind in "biuf" and not isinstance(column.dtype, np.dtype):
                missing[:, nth] = column.isna()
                values[:, nth] = column.to_numpy(stored, na_value=stored.type(0))
            else:
                values[:, nth] = column.to_numpy(object if self.dtype.kind == "O" else stored)
        shape = nditer.region_shape(region)
        values = values.reshape(shape)
        return masked(values, missing.reshape(shape)) if missing.any() else values
