"""Bounds on the error that a correct quantiser may add to each element of a tensor."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from tensorprint import dtypes, nditer
from tensorprint.dtypes import Array
from tensorprint.nditer import Region, Shape
from tensorprint.sources.base import Source
from tensorprint.sources.views import Computed, Stretched

# An error below this share of the tensor's largest magnitude is always allowed. Quantisers keep
# their scales above a floor, which flushes tiny blocks to zero.
_NEGLIGIBLE = 2.0**-14
# The maxima of blocks with more values than this are cached: they are few, and slow to recompute.
_MAX_UNCACHED_BLOCK = 256
_READ_AT_ONCE = 2**18  # values


class Precision(NamedTuple):
    """The error that a quantised format causes when its scales are chosen well."""

    block: Shape  # the shape of the block that one scale covers
    # The bound is the larger of the two errors that `of_range` and `of_value` give.
    of_range: float  # the error, as a share of the block's largest magnitude
    of_value: float = 0  # the error, as a share of the element's own magnitude
    least: float = 0  # an absolute error that the rounding of the scale itself adds


class Rounding(Source):
    """A source that holds, for each element of a quantised tensor, a bound on its rounding error.

    `claimed` is the bound that follows from the tensor's own scales. Those scales may be wrong too,
    and a huge one would excuse any error. So a comparison uses `cap_for`, which limits the bound to
    the error that well-chosen scales would give.
    """

    def __init__(self, claimed: Source, precision: Precision) -> None:
        self._claimed = claimed
        self.precision = precision
        self.shape, self.dtype = claimed.shape, claimed.dtype

    def read(self, region: Region) -> Array:
        return self._claimed.read(region)

    def cap_for(self, original: Source) -> Source:
        """Return this bound, capped by the error of quantising `original` with suitable scales."""
        block, of_range, of_value, least = self.precision
        tensor_maximum = _BlockMaxima(original, tuple(max(length, 1) for length in self.shape))

        def limit_blocks(maxima: Array) -> Array:
            floor = _NEGLIGIBLE * tensor_maximum.read_whole().max(initial=0)
            with np.errstate(all="ignore"):
                return np.asarray(np.maximum(maxima * of_range + least, floor), self.dtype)

        def cap(claimed: Array, limit: Array, values: Array | None = None) -> Array:
            if values is not None:
                limit = np.maximum(limit, magnitudes(values) * of_value)
            return np.asarray(np.minimum(np.asarray(claimed), limit), self.dtype)

        block_limits = Computed(limit_blocks, self.dtype, _BlockMaxima(original, block))
        limits = Stretched(block_limits, self.shape, block)
        if of_value:
            return Computed(cap, self.dtype, self._claimed, limits, original)
        return Computed(cap, self.dtype, self._claimed, limits)


def magnitudes(values: Array) -> Array:
    """Return the absolute values as floats, with 0 in place of NaN and inf."""
    wide = dtypes.widen(np.asarray(values))
    absolute = np.abs(wide if wide.dtype.kind in "fc" else wide.astype(np.float64))
    if np.isfinite(absolute.max(initial=0)):
        return np.asarray(absolute)
    return np.where(np.isfinite(absolute), absolute, 0)


class _BlockMaxima(Source):
    """A source with one element for each block of another: the block's largest magnitude."""

    may_be_masked = False

    def __init__(self, inner: Source, block: Shape) -> None:
        self._inner, self._block = inner, block
        self.shape = nditer.grid_shape(inner.shape, block)
        self.dtype = np.dtype(np.float64)
        self.thread_safe, self.is_lazy = inner.thread_safe, inner.is_lazy
        self._cache: Array | None = None

    def read_whole(self) -> Array:
        """Return the maxima of all blocks, which are computed only once."""
        if self._cache is None:
            self._cache = self._compute(nditer.full_region(self.shape))
        return self._cache

    def read(self, region: Region) -> Array:
        if math.prod(self._block) > _MAX_UNCACHED_BLOCK:
            return nditer.view_region(self.read_whole(), region)
        maxima = self._compute(tuple(slice(part.start, part.stop) for part in region))
        return nditer.view_region(maxima, tuple(slice(None, None, part.step) for part in region))

    def _compute(self, blocks: Region) -> Array:
        """Compute the maxima of a region of the grid of blocks, in bounded memory."""
        maxima = np.zeros(nditer.region_shape(blocks))
        covered = tuple(
            slice(part.start * step, min(part.stop * step, length))
            for part, step, length in zip(blocks, self._block, self._inner.shape, strict=True)
        )
        for region in nditer.split_region(covered, _READ_AT_ONCE):
            reduced = magnitudes(self._inner.read(region))
            destination = []
            for axis, (part, step) in enumerate(zip(region, self._block, strict=True)):
                first, end = part.start // step, -(-part.stop // step)
                if end == first + 1:
                    reduced = reduced.max(axis, keepdims=True)
                elif step > 1:
                    starts = np.maximum(np.arange(first, end) * step - part.start, 0)
                    reduced = np.maximum.reduceat(reduced, starts, axis)
                destination.append(slice(first - blocks[axis].start, end - blocks[axis].start))
            target = nditer.view_region(maxima, tuple(destination))
            np.maximum(target, reduced, out=target)
        return maxima
