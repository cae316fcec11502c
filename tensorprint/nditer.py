"""N-D iteration: which indices of an axis to show, and which blocks of a tensor to visit.

A region is one slice per axis, each with an explicit start and stop and a positive step.
Slices are the one kind of index that every framework takes and that NumPy takes at rank 64.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from tensorprint.dtypes import Array

Shape: TypeAlias = tuple[int, ...]
Index: TypeAlias = tuple[int, ...]
Region: TypeAlias = tuple[slice, ...]


class Shown(NamedTuple):
    """The positions that are shown of an axis: `head`, a gap if any are skipped, then `tail`."""

    head: range
    tail: range = range(0)
    skipped: int = 0

    @classmethod
    def edges(cls, length: int, limit: int | None) -> Shown:
        """Show all positions if they fit in `limit`, and else half of `limit` from each end."""
        if limit is None or length <= limit:
            return cls(range(length))
        return cls(range((limit + 1) // 2), range(length - limit // 2, length), length - limit)

    @classmethod
    def around(cls, length: int, limit: int | None, centre: int) -> Shown:
        """Show `limit` positions with `centre` in the middle, or as near it as the ends allow."""
        size = length if limit is None else min(length, limit)
        start = min(max(centre - size // 2, 0), length - size)
        return cls(range(start, start + size))

    @property
    def size(self) -> int:
        return len(self.head) + len(self.tail)

    def position(self, nth: int) -> int:
        """Return the position along the axis of the nth shown element."""
        return self.head[nth] if nth < len(self.head) else self.tail[nth - len(self.head)]

    def runs(self, part: slice) -> list[range]:
        """Return the contiguous ranges of the axis that a slice of the shown positions covers."""
        split = len(self.head)
        tail = self.tail[max(part.start - split, 0) : max(part.stop - split, 0)]
        return [run for run in (self.head[part], tail) if run]


def full_region(shape: Shape) -> Region:
    """Return the region that covers all of a tensor."""
    return tuple([slice(0, length) for length in shape])


def view_region(array: Array, region: Region) -> Array:
    """Return a view of a region of `array`. Plain indexing would give a scalar at rank 0."""
    return array[region] if region else array


def region_shape(region: Region) -> Shape:
    """Return the shape of the array that `region` selects."""
    return tuple([len(range(part.start, part.stop, part.step or 1)) for part in region])


def row_major_strides(shape: Shape) -> tuple[int, ...]:
    """Return the strides, in elements, of a C-contiguous tensor."""
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * max(shape[axis], 1)
    return tuple(strides)


def column_major_strides(shape: Shape) -> tuple[int, ...]:
    """Return the strides, in elements, of a Fortran-contiguous tensor."""
    return row_major_strides(shape[::-1])[::-1]


def unravel(flat: int, shape: Shape) -> Index:
    """Convert a flat row-major position to an index. Unlike NumPy's, any rank and size work."""
    index = []
    for length in reversed(shape):
        flat, position = divmod(flat, length)
        index.append(position)
    return tuple(index[::-1])


def unravel_all(flat: Array, shape: Shape) -> list[Array]:
    """Convert an array of flat row-major positions to one array of coordinates per axis."""
    coordinates = []
    for length in shape[:0:-1]:
        outer = flat // length
        coordinates.append(flat - outer * length)
        flat = outer
    return [flat, *coordinates[::-1]] if shape else []


def ravel_all(coordinates: Sequence[Array], shape: Shape) -> Array:
    """Convert arrays of coordinates, which may broadcast, to flat row-major positions."""
    flat: Array = np.zeros((), np.int64)
    for along, length in zip(coordinates, shape, strict=True):
        flat = flat * length + along
    return flat


def sample_positions(size: int, count: int) -> Array:
    """Return up to `count` distinct positions below `size`, ascending and the same every time.

    The range is cut into `count` equal intervals, and a hash picks one position in each. A fixed
    step could line up with a period of the data, and miss a pattern.
    """
    if count >= size:
        return np.arange(size)
    intervals = np.arange(count + 1)
    edges = intervals * (size // count) + intervals * (size % count) // count
    hashes = (intervals[:-1] + size).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    hashes = (hashes ^ (hashes >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
    positions: Array = edges[:-1] + (hashes >> np.uint64(16)).astype(np.int64) % np.diff(edges)
    return positions


def sorted_unique(*arrays: Array) -> Array:
    """Return the sorted unique values of some arrays. `np.unique` takes many times as long."""
    ordered = np.sort(np.concatenate(arrays, axis=None))
    is_new = np.ones(ordered.size, bool)
    is_new[1:] = ordered[1:] != ordered[:-1]
    return ordered[is_new]


def split_range(shape: Shape, positions: range) -> Iterator[Region]:
    """Yield a few regions that, in order, hold exactly a range of flat row-major positions."""
    if not shape:
        yield from (() for _ in positions)
        return
    strides = row_major_strides(shape)
    start = positions.start
    while start < positions.stop:
        index = unravel(start, shape)
        remaining = positions.stop - start
        # Advance along the outermost axis of which a whole step starts here and still fits.
        axis = next(
            k for k, stride in enumerate(strides) if start % stride == 0 and stride <= remaining
        )
        steps = min(remaining // strides[axis], shape[axis] - index[axis])
        fixed = (slice(i, i + 1) for i in index[:axis])
        yield (*fixed, slice(index[axis], index[axis] + steps), *full_region(shape[axis + 1 :]))
        start += steps * strides[axis]


def memory_order(strides: Sequence[int]) -> tuple[int, ...]:
    """Return the axes by falling stride, with broadcast axes (stride 0) first."""
    return tuple(sorted(range(len(strides)), key=lambda axis: -abs(strides[axis] or math.inf)))


def block_shape(
    shape: Shape, limit: int, orders: Sequence[Sequence[int]] = (), unit: Shape | None = None
) -> Shape:
    """Choose a shape for blocks of about `limit` elements that are cheap to read.

    `orders` has the `memory_order` of each tensor that will be read. If they disagree, the fastest
    axis of each grows in turn, which gives tiles. `unit` is the shape of a storage chunk. A block
    holds a whole number of chunks, even if one chunk is over the limit.
    """
    block = [
        min(step, length) for step, length in zip(unit or [1] * len(shape), shape, strict=True)
    ]
    orders = orders or [range(len(shape))]
    while (room := limit // max(math.prod(block), 1)) > 1:
        unfilled = [[axis for axis in order if block[axis] < shape[axis]] for order in orders]
        fastest = sorted({axes[-1] for axes in unfilled if axes})
        if not fastest:
            break
        axis = min(fastest, key=block.__getitem__)
        block[axis] = min(shape[axis], block[axis] * (room if len(fastest) == 1 else 2))
    return tuple(block)


def grid_shape(shape: Shape, block: Sequence[int]) -> Shape:
    """Return the number of blocks along each axis, counting a partial block at the end."""
    return tuple(-(-length // step) for length, step in zip(shape, block, strict=True))


def blocks(shape: Shape, block: Shape, order: Sequence[int] | None = None) -> Iterator[Region]:
    """Yield regions of shape `block`, smaller at the edges, that cover `shape` once.

    `order` lists the axes from the one that changes slowest to the one that changes fastest.
    """
    if 0 in shape:
        return
    starts = [0] * len(shape)
    fastest_first = list(reversed(range(len(shape)) if order is None else order))
    while True:
        yield tuple(
            slice(start, min(start + step, length))
            for start, step, length in zip(starts, block, shape, strict=True)
        )
        for axis in fastest_first:
            starts[axis] += block[axis]
            if starts[axis] < shape[axis]:
                break
            starts[axis] = 0
        else:
            return


def row_major_blocks(shape: Shape, limit: int) -> Iterator[Region]:
    """Return regions of at most `limit` elements that visit all elements in row-major order."""
    return blocks(shape, block_shape(shape, limit))


def group_reshaped_axes(old: Shape, new: Shape) -> list[tuple[slice, slice]]:
    """Split a reshape into the smallest groups of old axes and new axes that hold the same elements.

    >>> group_reshaped_axes((2, 3, 4), (6, 4))
    [(slice(0, 2, None), slice(0, 1, None)), (slice(2, 3, None), slice(1, 2, None))]
    """
    # A group ends wherever the leading axes of both shapes have the same product.
    old_ends = {math.prod(old[:end]): end for end in range(len(old) + 1)}
    new_ends = {math.prod(new[:end]): end for end in range(len(new) + 1)}
    ends = [(0, 0)] + [(end, new_ends[size]) for size, end in old_ends.items() if size in new_ends]
    return [
        (slice(start[0], stop[0]), slice(start[1], stop[1]))
        for start, stop in itertools.pairwise(ends)
        if start != stop
    ]


def cover_range(shape: Shape, first: int, last: int) -> tuple[Region, int]:
    """Return the smallest contiguous region that holds two flat positions, and its flat start."""
    low, high = unravel(first, shape), unravel(last, shape)
    # The axes after the first one on which the indices differ have to be taken whole.
    split = next((axis + 1 for axis in range(len(shape)) if low[axis] != high[axis]), len(shape))
    outer = (slice(low[axis], high[axis] + 1) for axis in range(split))
    return (*outer, *full_region(shape[split:])), first - first % math.prod(shape[split:])


def intersect_slice(part: slice, held: range) -> tuple[slice, slice]:
    """Intersect the slice `part` of an axis with the range that one block holds of that axis.

    Return where the common elements lie in the slice's result, and where they lie in the block.
    """
    wanted = range(part.start, part.stop, part.step or 1)
    first = len(range(wanted.start, min(held.start, wanted.stop), wanted.step))
    end = len(range(wanted.start, min(held.stop, wanted.stop), wanted.step))
    common = wanted[first:end]
    in_block = slice(common.start - held.start, common.stop - held.start, common.step)
    return slice(first, end), in_block


def offset_region(outer: Region, inner: Region) -> Region:
    """Convert a region that is relative to the corner of `outer` to the whole tensor's indices."""
    return tuple(
        slice(corner.start + part.start, corner.start + part.stop, part.step)
        for corner, part in zip(outer, inner, strict=True)
    )


def split_region(region: Region, limit: int) -> Iterator[Region]:
    """Split a region into regions of at most `limit` elements, in row-major order."""
    for part in row_major_blocks(region_shape(region), limit):
        yield offset_region(region, part)
