"""xarray variables. `.data` is avoided on a lazily opened one, since it would load all of it."""

from __future__ import annotations

from typing import Any

from tensorprint.sources.base import SlicedSource, Source
from tensorprint.sources.resolve import as_source


def adapt(array: Any) -> Source:
    """Return the source for a DataArray or a Variable, with its dimension names and coordinates."""
    source = _adapt_values(getattr(array, "variable", array))
    # dim_0 is what xarray calls an axis that was given no name.
    source.dims = tuple(None if dim == f"dim_{n}" else str(dim) for n, dim in enumerate(array.dims))
    source.ticks = {
        array.dims.index(name) if name in array.dims else str(name): coordinate
        for name, coordinate in (array.coords.variables if hasattr(array, "coords") else {}).items()
    }
    return source


def _adapt_values(variable: Any) -> Source:
    """Return a source for a Variable's values. One that is still on disk is read by slices."""
    if variable.chunks is not None or variable._in_memory:
        return as_source(variable.data)
    preferred = variable.encoding.get("preferred_chunks", {})
    sizes = [preferred.get(name) for name in variable.dims]
    chunks = tuple(sizes) if all(isinstance(size, int) for size in sizes) else None
    return SlicedSource(
        variable.shape, variable.dtype, lambda region: variable[region].values, chunks
    )
