"""A block: the same region of one or more tensors, and the order in which to flatten it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tensorprint import nditer
from tensorprint.dtypes import Array
from tensorprint.nditer import Region, Shape


class Block(NamedTuple):
    """One region of some tensors. An *offset* is an element's index in the flattened region."""

    tensor_shape: Shape
    region: Region
    arrays: Sequence[Array]  # the region of each tensor; empty if those are on a device
    order: tuple[int, ...]  # the axes in the order of flattening, slowest first

    @classmethod
    def of(cls, tensor_shape: Shape, region: Region, arrays: Sequence[Array] = ()) -> Block:
        """Make a block, flattened row-major if any array is, or else in the first one's order."""
        row_major = tuple(range(len(tensor_shape)))
        if not arrays or any(array.flags.c_contiguous for array in arrays):
            return cls(tensor_shape, region, arrays, row_major)
        orders = [nditer.memory_order(array.strides) for array in arrays]
        return cls(tensor_shape, region, arrays, row_major if row_major in orders else orders[0])

    @property
    def size(self) -> int:
        return self.arrays[0].size if self.arrays else math.prod(nditer.region_shape(self.region))

    @property
    def is_row_major(self) -> bool:
        return list(self.order) == sorted(self.order)

    @property
    def is_contiguous(self) -> bool:
        """Whether flattening copies nothing."""
        return all(array.transpose(self.order).flags.c_contiguous for array in self.arrays)

    def in_row_major_order(self) -> Block:
        return self._replace(order=tuple(sorted(self.order)))

    def position(self, offset: int) -> int:
        """Return the row-major index, in the whole tensor, of the element at an offset."""
        strides = nditer.row_major_strides(self.tensor_shape)
        position = 0
        for axis in reversed(self.order):
            span = self.region[axis]
            offset, index = divmod(offset, span.stop - span.start)
            position += (span.start + index) * strides[axis]
        return position

    def split(self, limit: int) -> Iterator[Block]:
        """Yield blocks of at most `limit` elements: tiles, if the arrays lie in different orders."""
        if self.size <= limit:
            yield self
            return
        shape = self.arrays[0].shape
        orders = [self.order, *(nditer.memory_order(array.strides) for array in self.arrays)]
        for part in nditer.blocks(shape, nditer.block_shape(shape, limit, orders), self.order):
            region = tuple(
                slice(outer.start + inner.start, outer.start + inner.stop)
                for outer, inner in zip(self.region, part, strict=True)
            )
            arrays = [array[part] for array in self.arrays]
            yield Block(self.tensor_shape, region, arrays, self.order)

    def region_within(self, outer: Block) -> Region:
        """Return this block's region in the indices of a block that contains it."""
        return tuple(
            slice(own.start - other.start, own.stop - other.start)
            for own, other in zip(self.region, outer.region, strict=True)
        )

    def unflatten(self, flat: Array) -> Array:
        """Return a view, in the block's shape, of a vector with one value for each offset."""
        shape = self.arrays[0].shape
        transposed = flat.reshape([shape[axis] for axis in self.order])
        return transposed.transpose(np.argsort(self.order)) if shape else transposed
