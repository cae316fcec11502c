"""HDF5 datasets."""

from __future__ import annotations

import functools
from typing import Any

import h5py
import numpy as np

from tensorprint.sources.base import Absent, SlicedSource, Source


def adapt(dataset: Any) -> Source:
    """Return the source for an h5py dataset. Strings and references are read as Python strings."""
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
    if h5py.check_ref_dtype(dataset.dtype):
        targets = np.vectorize(functools.partial(_describe_reference, dataset.file), [object])
        return SlicedSource(
            dataset.shape, np.dtype(object), lambda region: targets(dataset[region])
        )
    if h5py.check_string_dtype(dataset.dtype):  # Invalid UTF-8 is escaped, not replaced.
        texts = dataset.asstr("utf-8", "surrogateescape")
        return SlicedSource(
            dataset.shape,
            np.dtype(object),
            lambda region: np.array(texts[region], object),
            dataset.chunks,
        )
    return SlicedSource(dataset.shape, dataset.dtype, dataset.__getitem__, dataset.chunks)


def _describe_reference(file: Any, reference: Any) -> str | None:
    """Return what a reference points to, as text: two reference objects are never equal."""
    if not reference:
        return None
    if not isinstance(reference, h5py.RegionReference):
        return str(file[reference].name)
    return f"{file[reference].name} {h5py.h5r.get_region(reference, file.id).encode().hex()}"
