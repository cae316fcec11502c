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
        """The first `(limit + 1) // 2` and the last `limit // 2`, or all if they fit."""
        if limit is None or length <= limit:
            return cls(range(length))
        return cls(range((limit + 1) // 2), range(length - limit // 2, length), length - limit)

    @classmethod
    def around(cls, length: int, limit: int | None, centre: int) -> Shown:
        """`limit` positions with `centre` in the middle, moved inwards at an edge."""
        size = length if limit is None else min(length, limit)
        start = min(max(centre - size // 2, 0), length - size)
        return cls(range(start, start + size))

    @property
    def size(self) -> int:
        return len(self.head) + len(self.tail)

    def position(self, nth: int) -> int:
        """The position along the axis of the nth shown one."""
        return self.head[nth] if nth < len(self.head) else self.tail[nth - len(self.head)]

    def runs(self, part: slice) -> list[range]:
        """The unbroken runs of positions that make up a part of the shown ones."""
        split = len(self.head)
        tail = self.tail[max(part.start - split, 0) : max(part.stop - split, 0)]
        return [run for run in (self.head[part], tail) if run]


def whole(shape: Shape) -> Region:
    return tuple(slice(0, length) for length in shape)


def part_of(array: Array, region: Region) -> Array:
    """A view of a region. Plain indexing would give a scalar at rank 0."""
    return array[region] if region else array


def region_shape(region: Region) -> Shape:
    return tuple(len(range(part.start, part.stop, part.step or 1)) for part in region)


def row_major_strides(shape: Shape) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * max(shape[axis], 1)
    return tuple(strides)


def column_major_strides(shape: Shape) -> tuple[int, ...]:
    return row_major_strides(shape[::-1])[::-1]


def unravel(flat: int, shape: Shape) -> Index:
    """The index of the element at a row-major position. Unlike NumPy's, for any rank and size."""
    index = []
    for length in reversed(shape):
        flat, position = divmod(flat, length)
        index.append(position)
    return tuple(index[::-1])


def unravel_all(flat: Array, shape: Shape) -> list[Array]:
    """`unravel` for many positions: one array of coordinates per axis."""
    coordinates = []
    for length in shape[:0:-1]:
        outer = flat // length
        coordinates.append(flat - outer * length)
        flat = outer
    return [flat, *coordinates[::-1]] if shape else []


def ravel_all(coordinates: Sequence[Array], shape: Shape) -> Array:
    """The row-major positions of coordinates, which broadcast against each other."""
    flat: Array = np.zeros((), np.int64)
    for along, length in zip(coordinates, shape, strict=True):
        flat = flat * length + along
    return flat


def scattered(size: int, count: int) -> Array:
    """Up to `count` distinct positions below `size`: ascending, spread evenly, the same every time.

    Each lies at a hashed place in its own stretch, so they fall in with no period of the data.
    """
    if count >= size:
        return np.arange(size)
    nth = np.arange(count + 1)
    edges = nth * (size // count) + nth * (size % count) // count
    mixed = (nth[:-1] + size).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
    positions: Array = edges[:-1] + (mixed >> np.uint64(16)).astype(np.int64) % np.diff(edges)
    return positions


def distinct(*runs: Array) -> Array:
    """Ascending, and each once. NumPy's `unique` hashes, which takes many times as long."""
    ordered = np.sort(np.concatenate(runs, axis=None))
    is_new = np.ones(ordered.size, bool)
    is_new[1:] = ordered[1:] != ordered[:-1]
    return ordered[is_new]


def boxes(shape: Shape, run: range) -> Iterator[Region]:
    """A few regions that, in order, hold exactly a run of row-major positions."""
    if not shape:
        yield from [()] * len(run)
        return
    strides = row_major_strides(shape)
    start = run.start
    while start < run.stop:
        index = unravel(start, shape)
        left = run.stop - start
        axis = next(k for k, stride in enumerate(strides) if start % stride == 0 and stride <= left)
        steps = min(left // strides[axis], shape[axis] - index[axis])
        fixed = (slice(i, i + 1) for i in index[:axis])
        yield (*fixed, slice(index[axis], index[axis] + steps), *whole(shape[axis + 1 :]))
        start += steps * strides[axis]


def memory_order(strides: Sequence[int]) -> tuple[int, ...]:
    """The axes from the slowest in memory to the fastest. Broadcast axes count as slowest."""
    return tuple(sorted(range(len(strides)), key=lambda axis: -abs(strides[axis] or math.inf)))


def block_shape(
    shape: Shape, limit: int, orders: Sequence[Sequence[int]] = (), unit: Shape | None = None
) -> Shape:
    """The shape of blocks of about `limit` elements that are cheap to read in every order given.

    Orders that disagree grow their fastest axes in turn, which gives tiles. A block is a whole
    number of `unit`s (a storage chunk), even if one unit is over the limit.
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


def grid_of(shape: Shape, block: Sequence[int]) -> Shape:
    """How many blocks lie along each axis, a partial one included."""
    return tuple(-(-length // step) for length, step in zip(shape, block, strict=True))


def blocks(shape: Shape, block: Shape, order: Sequence[int] | None = None) -> Iterator[Region]:
    """Regions of shape `block`, smaller at the edges, that cover `shape` once, lazily."""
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
    """Regions of at most `limit` elements that visit the elements in row-major order."""
    return blocks(shape, block_shape(shape, limit))


def matching_runs(old: Shape, new: Shape) -> list[tuple[slice, slice]]:
    """The shortest runs of axes of two shapes of one size that hold the same elements."""
    ends = [{math.prod(shape[:end]): end for end in range(len(shape) + 1)} for shape in (old, new)]
    shared = [(0, 0)] + [(end, ends[1][size]) for size, end in ends[0].items() if size in ends[1]]
    return [
        (slice(a, c), slice(b, d))
        for (a, b), (c, d) in itertools.pairwise(shared)
        if (a, b) != (c, d)
    ]


def covering(shape: Shape, first: int, last: int) -> tuple[Region, int]:
    """The smallest region that is one run of positions and holds these two, and where it starts."""
    low, high = unravel(first, shape), unravel(last, shape)
    cut = next((axis + 1 for axis in range(len(shape)) if low[axis] != high[axis]), len(shape))
    outer = (slice(a, b + 1) for a, b in zip(low[:cut], high[:cut], strict=True))
    return (*outer, *whole(shape[cut:])), first - first % math.prod(shape[cut:])


def overlap(part: slice, held: range) -> tuple[slice, slice]:
    """The indices of `part` that a block holds: their place in the result, and in the block."""
    wanted = range(part.start, part.stop, part.step or 1)
    first, end = (
        len(range(wanted.start, min(n, wanted.stop), wanted.step)) for n in (held.start, held.stop)
    )
    common = wanted[first:end]
    return slice(first, end), slice(
        common.start - held.start, common.stop - held.start, common.step
    )


def within(region: Region, limit: int) -> Iterator[Region]:
    """`row_major_blocks` of a region, in the indices of the whole."""
    for part in row_major_blocks(region_shape(region), limit):
        yield tuple(
            slice(r.start + p.start, r.start + p.stop) for r, p in zip(region, part, strict=True)
        )
