"""HDF5 datasets."""

from __future__ import annotations

from typing import Any

import h5py

from tensorprint.sources.base import Absent, SlicedSource, Source


def adapt(dataset: Any) -> Source:
    if not dataset:
        return Absent(None, "unknown dtype", "its HDF5 file is closed")
    if dataset.shape is None:
        return Absent(None, dataset.dtype, "a null HDF5 dataset has no data")
    if dataset.dtype.subdtype is not None:  # Each element is an array, which gives further axes.
        base, inner = dataset.dtype.subdtype
        outer = dataset.ndim
        return SlicedSource(
            dataset.shape + inner,
            base,
            lambda region: dataset[region[:outer]][(..., *region[outer:])],
        )
    reader = dataset.asstr(errors="replace") if h5py.check_string_dtype(dataset.dtype) else dataset
    return SlicedSource(dataset.shape, reader.dtype, reader.__getitem__, dataset.chunks)
