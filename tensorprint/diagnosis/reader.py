"""Further reads of the two tensors, within a budget."""

from __future__ import annotations

import math

import numpy as np

from tensorprint import nditer
from tensorprint.comparison.locations import Points
from tensorprint.comparison.options import TensorPair
from tensorprint.dtypes import Array
from tensorprint.sources.base import ArraySource, Source

_IN_MEMORY_BYTES = 2**23  # A lazy tensor up to this size is read once, not piecemeal.
EXHAUSTIVE_SIZE = 2**17  # Up to here, a claim is verified on every element.
# Each read of a device waits for it. With the comparison's own, that makes 60 waits and 4 MB.
_DEVICE_TRIPS, _DEVICE_BYTES = 46, 3_000_000
_PASSES = 4  # Diagnosis may read about as much as so many passes do,
_LEAST_BUDGET = 2**28  # or this many elements, which takes about a second.
_SEEK_ELEMENTS = 1024  # elements that a pass reads in the time of one seek
_READ_BLOCK = 2**16  # as in `Source.take`


class OverBudgetError(Exception):
    """Checking this would read a lazy tensor many times over."""


class Reader:
    """Scattered reads of both sides, charged by what they cost each kind of source."""

    def __init__(self, tensor_pair: TensorPair) -> None:
        self.sources = [_held(source) for source in tensor_pair.sources]
        self.is_rationed = any(source.on_device() for source in self.sources)
        self._trips, self._bytes = _DEVICE_TRIPS, _DEVICE_BYTES
        self._budget = max(_LEAST_BUDGET, _PASSES * tensor_pair.actual.size)

    def take(self, side: int, flat: Array) -> Array:
        source = self.sources[side]
        if source.on_device():
            self._cross(source, flat.size)
        elif not isinstance(source, ArraySource):
            self.charge(_cost(source, flat.ravel()))
        return source.take(flat.ravel()).reshape(flat.shape)

    def read(self, side: int, region: nditer.Region) -> Array:
        source = self.sources[side]
        if source.on_device():
            self._cross(source, math.prod(nditer.region_shape(region)))
        elif not isinstance(source, ArraySource):
            steps = zip(
                nditer.region_shape(region), source.chunks or [1] * len(region), strict=True
            )
            self.charge(math.prod(max(step) for step in steps))
        return np.asarray(source.read(region))

    def charge(self, elements: int) -> None:
        if elements > self._budget:
            raise OverBudgetError
        self._budget -= elements

    def _cross(self, source: Source, elements: int) -> None:
        if not self._trips or (size := elements * source.dtype.itemsize) > self._bytes:
            raise OverBudgetError
        self._trips, self._bytes = self._trips - 1, self._bytes - size

    def points(self, flat: Array) -> Points:
        return Points(flat, tuple(self.take(side, flat) for side in range(len(self.sources))))

    def every_point(self) -> Points:
        """For small tensors, which are held in memory and so cost nothing more to read."""
        arrays = [np.asarray(each.read(nditer.whole(each.shape))).ravel() for each in self.sources]
        return Points(np.arange(arrays[0].size), tuple(arrays))


def _held(source: Source) -> Source:
    is_small = (
        source.size <= EXHAUSTIVE_SIZE
        if source.on_device()
        else source.size * source.dtype.itemsize <= _IN_MEMORY_BYTES
    )
    if isinstance(source, ArraySource) or not is_small:
        return source
    return ArraySource(np.asarray(source.read(nditer.whole(source.shape))))


def _cost(source: Source, flat: Array) -> int:
    """In elements of a plain pass."""
    if source.random_access:
        return flat.size * _SEEK_ELEMENTS
    block = source.chunks or nditer.block_shape(source.shape, _READ_BLOCK, [source.order])
    cells = np.stack(
        [c // n for c, n in zip(nditer.unravel_all(flat, source.shape), block, strict=True)]
    )
    return int(np.unique(cells, axis=1).shape[1]) * math.prod(block)
