"""How far a correct quantiser may have moved each element of a tensor."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from tensorprint import dtypes, nditer
from tensorprint.dtypes import Array
from tensorprint.nditer import Region, Shape
from tensorprint.sources.base import Source
from tensorprint.sources.views import Computed, Stretched

# Of the tensor's range. Quantisers keep their scales above a floor, which flushes tiny blocks.
_NEGLIGIBLE = 2.0**-14
_SMALL_BLOCK = 256  # values. The ranges of larger blocks are few, and dear to find again.
_READ_AT_ONCE = 2**18  # values


class Precision(NamedTuple):
    """What a format can do, whatever the scales in a file are."""

    block: Shape  # what one scale covers
    of_range: float  # the error, as a share of the block's largest magnitude
    of_value: float = 0  # or of the element's own, if that is more
    least: float = 0  # an error that the scale's own type adds


class Rounding(Source):
    """Reads as the error that a tensor's own scales explain. They are under test, and a huge one
    explains anything, so an allowance is `given` the original."""

    def __init__(self, claimed: Source, precision: Precision) -> None:
        self._claimed, self.precision = claimed, precision
        self.shape, self.dtype = claimed.shape, claimed.dtype

    def read(self, region: Region) -> Array:
        return self._claimed.read(region)

    def given(self, original: Source) -> Source:
        """No more than scales that suit `original` would explain."""
        block, of_range, of_value, least = self.precision
        whole = _Ranges(original, tuple(max(length, 1) for length in self.shape))

        def by_block(ranges: Array) -> Array:
            floor = _NEGLIGIBLE * whole.table().max(initial=0)
            with np.errstate(all="ignore"):
                return np.asarray(np.maximum(ranges * of_range + least, floor), self.dtype)

        def limited(claimed: Array, limit: Array, *values: Array) -> Array:
            for each in values:
                limit = np.maximum(limit, magnitudes(each) * of_value)
            return np.asarray(np.minimum(np.asarray(claimed), limit), self.dtype)

        limits = Stretched(
            Computed(by_block, self.dtype, _Ranges(original, block)), self.shape, block
        )
        return Computed(
            limited, self.dtype, self._claimed, limits, *([original] if of_value else [])
        )


def magnitudes(values: Array) -> Array:
    """As floats. NaN and inf are no part of a range, and count as 0."""
    wide = dtypes.widen(np.asarray(values))
    sizes = np.abs(wide if wide.dtype.kind in "fc" else wide.astype(np.float64))
    if np.isfinite(sizes.max(initial=0)):
        return np.asarray(sizes)
    return np.where(np.isfinite(sizes), sizes, 0)


class _Ranges(Source):
    """The largest magnitude in each block."""

    may_be_masked = False

    def __init__(self, inner: Source, block: Shape) -> None:
        self._inner, self._block = inner, block
        self.shape, self.dtype = nditer.grid_of(inner.shape, block), np.dtype(np.float64)
        self.thread_safe, self.is_lazy = inner.thread_safe, inner.is_lazy
        self._table: Array | None = None

    def table(self) -> Array:
        if self._table is None:
            self._table = self._found(nditer.whole(self.shape))
        return self._table

    def read(self, region: Region) -> Array:
        if math.prod(self._block) > _SMALL_BLOCK:
            return nditer.part_of(self.table(), region)
        found = self._found(tuple(slice(part.start, part.stop) for part in region))
        return nditer.part_of(found, tuple(slice(None, None, part.step) for part in region))

    def _found(self, cells: Region) -> Array:
        found = np.zeros(nditer.region_shape(cells))
        covered = tuple(
            slice(part.start * step, min(part.stop * step, length))
            for part, step, length in zip(cells, self._block, self._inner.shape, strict=True)
        )
        for region in nditer.within(covered, _READ_AT_ONCE):
            sizes, place = magnitudes(self._inner.read(region)), []
            for axis, (part, cell, step) in enumerate(zip(region, cells, self._block, strict=True)):
                first, end = part.start // step, -(-part.stop // step)
                if end == first + 1:
                    sizes = sizes.max(axis, keepdims=True)
                elif step > 1:
                    starts = np.maximum(np.arange(first, end) * step - part.start, 0)
                    sizes = np.maximum.reduceat(sizes, starts, axis)
                place.append(slice(first - cell.start, end - cell.start))
            target = nditer.part_of(found, tuple(place))
            np.maximum(target, sizes, out=target)
        return found
