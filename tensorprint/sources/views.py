"""Sources that are another source seen differently. None of them copies it."""

from __future__ import annotations

import itertools
from collections.abc import Callable

from tensorprint import dtypes, nditer
from tensorprint.dtypes import Array, DType
from tensorprint.errors import BadFileError
from tensorprint.nditer import Region, Shape
from tensorprint.sources.base import Source, masked


class _View(Source):
    def __init__(self, *inner: Source) -> None:
        first = inner[0]
        if any(each.shape != first.shape for each in inner):
            raise BadFileError(
                f"the parts of one tensor have shapes {[each.shape for each in inner]}"
            )
        self._inner, self.shape, self.dtype, self.device = (
            inner,
            first.shape,
            first.dtype,
            first.device,
        )
        self.thread_safe = all(each.thread_safe for each in inner)


class Retyped(_View):
    """The same bits as another type of the same width."""

    def __init__(self, inner: Source, dtype: DType) -> None:
        super().__init__(inner)
        if dtype.itemsize != inner.dtype.itemsize or dtype.hasobject:
            raise BadFileError(f"{inner.dtype_name} elements cannot be read as {dtype}")
        self._as, self.dtype = dtype, dtypes.native_dtype(dtype)
        self.strides, self.chunks = inner.strides, inner.chunks
        self.portable, self.random_access = inner.portable, inner.random_access

    def read(self, region: Region) -> Array:
        return dtypes.native(self._inner[0].read(region).view(self._as))

    def take(self, flat: Array) -> Array:
        return dtypes.native(self._inner[0].take(flat).view(self._as))


class Masked(_View):
    """Data, and a mask that is true where it is hidden."""

    def read(self, region: Region) -> Array:
        return masked(*(each.read(region) for each in self._inner))


class Computed(_View):
    """An elementwise function of sources of one shape."""

    def __init__(self, function: Callable[..., Array], dtype: DType, *inner: Source) -> None:
        super().__init__(*inner)
        self._function, self.dtype = function, dtype

    def read(self, region: Region) -> Array:
        return self._function(*(each.read(region) for each in self._inner))


class Squeezed(_View):
    """Without its axes of length 1."""

    def __init__(self, inner: Source) -> None:
        super().__init__(inner)
        self._kept = [length != 1 for length in inner.shape]
        self.shape = tuple(itertools.compress(inner.shape, self._kept))

    def read(self, region: Region) -> Array:
        parts = iter(region)
        full = tuple(next(parts) if kept else slice(0, 1) for kept in self._kept)
        return self._inner[0].read(full).reshape(nditer.region_shape(region))


class Stretched(_View):
    """Each element of the last axis repeated, as the scale of a block applies to all of it."""

    def __init__(self, inner: Source, times: int, shape: Shape) -> None:
        super().__init__(inner)
        self._times, self.shape = times, shape

    def read(self, region: Region) -> Array:
        last = region[-1]
        first, lead = divmod(last.start, self._times)
        values = self._inner[0].read((*region[:-1], slice(first, -(-last.stop // self._times))))
        return values.repeat(self._times, axis=-1)[
            ..., lead : lead + last.stop - last.start : last.step
        ]
