"""Further reads of the two tensors after the comparison, within a budget."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tensorprint import nditer
from tensorprint.comparison.options import TensorPair
from tensorprint.diagnosis.sample import Sample
from tensorprint.diagnosis.thresholds import EXHAUSTIVE_SIZE
from tensorprint.dtypes import Array
from tensorprint.nditer import Region
from tensorprint.sources.base import ArraySource, Source

ACTUAL, EXPECTED = 0, 1  # indices into `Reader.sources` and `Sample.stored`

_LOAD_WHOLE_BYTES = 2**23  # A lazy tensor up to this size is read once, and not piece by piece.
# Each read of a device waits for it. With the comparison's own reads, this makes 60 waits and 4 MB.
_DEVICE_READS = 46
_DEVICE_BYTES = 3_000_000
_MAX_PASSES = 4  # Diagnosis may read as much of a lazy tensor as this many full passes do.
_MIN_BUDGET = 2**28  # It may always read this many elements, which takes about a second.
_ELEMENTS_PER_SEEK = 1024  # A pass reads this many elements in the time of one seek.
_READ_BLOCK = 2**16  # the number of elements that `Source.take` reads at a time


class OverBudgetError(Exception):
    """The read would take diagnosis over its budget for a lazy tensor or a device."""


class Reader:
    """Reads parts of both tensors, and charges each read by what it costs that kind of source."""

    def __init__(self, tensor_pair: TensorPair) -> None:
        self.sources = [_load_if_small(source) for source in tensor_pair.sources]
        self.reads_a_device = any(source.on_device() for source in self.sources)
        self._shape = tensor_pair.actual.shape
        self._device_reads_left = _DEVICE_READS
        self._device_bytes_left = _DEVICE_BYTES
        self._elements_left = max(_MIN_BUDGET, _MAX_PASSES * tensor_pair.actual.size)

    def take(self, side: int, positions: Array) -> Array:
        """Return one side's values at row-major positions, in the shape of `positions`."""
        source, flat = self.sources[side], positions.ravel()
        if source.on_device():
            self._charge_device(source, flat.size)
        elif not isinstance(source, ArraySource):
            self.charge(_cost_of_take(source, flat))
        return source.take(flat).reshape(positions.shape)

    def read(self, side: int, regions: Sequence[Region]) -> Array:
        """Return one side's values in some regions, flattened and joined."""
        source = self.sources[side]
        shapes = [nditer.region_shape(region) for region in regions]
        if source.on_device():
            self._charge_device(source, sum(map(math.prod, shapes)))
        elif not isinstance(source, ArraySource):
            chunk = source.chunks or (1,) * len(source.shape)
            self.charge(sum(math.prod(map(max, shape, chunk)) for shape in shapes))
        pieces = [np.asarray(piece).ravel() for piece in source.read_many(regions)]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def sample_at(self, positions: Array) -> Sample:
        """Return the elements at row-major positions."""
        stored = [self.take(side, positions) for side in range(len(self.sources))]
        return Sample(positions, stored, self._shape)

    def sample_in(self, regions: Sequence[Region]) -> Sample:
        """Return every element of some regions."""
        stored = [self.read(side, regions) for side in range(len(self.sources))]
        positions = [self._positions_in(region) for region in regions]
        return Sample(np.concatenate(positions), stored, self._shape)

    def charge(self, elements: int) -> None:
        """Take the cost of reading so many elements from the budget, or raise `OverBudgetError`."""
        if elements > self._elements_left:
            raise OverBudgetError
        self._elements_left -= elements

    def _charge_device(self, source: Source, elements: int) -> None:
        size = elements * source.dtype.itemsize
        if not self._device_reads_left or size > self._device_bytes_left:
            raise OverBudgetError
        self._device_reads_left -= 1
        self._device_bytes_left -= size

    def _positions_in(self, region: Region) -> Array:
        positions = np.zeros(1, np.int64)
        for part, length in zip(region, self._shape, strict=True):
            positions = (positions[:, None] * length + np.arange(part.start, part.stop)).ravel()
        return positions


def _load_if_small(source: Source) -> Source:
    """Return an in-memory copy of a small lazy or device tensor, and any other source as it is."""
    if isinstance(source, ArraySource):
        return source
    if source.on_device():
        is_small = source.size <= EXHAUSTIVE_SIZE
    else:
        is_small = source.size * source.dtype.itemsize <= _LOAD_WHOLE_BYTES
    return ArraySource(np.asarray(source.read_whole())) if is_small else source


def _cost_of_take(source: Source, positions: Array) -> int:
    """Return how many elements a plain pass would read in the time that these positions take."""
    if source.random_access:
        return positions.size * _ELEMENTS_PER_SEEK
    block = source.chunks or nditer.block_shape(source.shape, _READ_BLOCK, [source.order])
    coordinates = nditer.unravel_all(positions, source.shape)
    blocks = [index // length for index, length in zip(coordinates, block, strict=True)]
    return nditer.sorted_unique(nditer.ravel_all(blocks, source.shape)).size * math.prod(block)
