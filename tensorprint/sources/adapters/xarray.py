"""xarray variables. Touching `.data` of a lazily opened one would load and cache all of it."""

from __future__ import annotations

from typing import Any

from tensorprint.sources.base import SlicedSource, Source
from tensorprint.sources.resolve import as_source


def adapt(array: Any) -> Source:
    variable = getattr(array, "variable", array)
    if variable.chunks is not None or variable._in_memory:
        return as_source(variable.data)
    preferred = variable.encoding.get("preferred_chunks", {})
    sizes = [preferred.get(name) for name in variable.dims]
    chunks = tuple(sizes) if all(isinstance(size, int) for size in sizes) else None
    return SlicedSource(
        variable.shape, variable.dtype, lambda region: variable[region].values, chunks
    )
