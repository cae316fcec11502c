"""Where the mismatches lie: a count for each cell of a grid, their bounds, and a sample of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorprint import nditer
from tensorprint.dtypes import Array
from tensorprint.nditer import Region, Shape
from tensorprint.summary.block_reduce import box_ends, counted
from tensorprint.summary.grid import Grid

SAMPLE_SIZE = 4096
LISTED = 5


class Points(NamedTuple):
    """Some elements: their row-major positions, and their stored values in each source."""

    flat: Array
    values: tuple[Array, ...]

    @classmethod
    def joined(cls, parts: Sequence[Points]) -> Points:
        columns = zip(*(part.values for part in parts), strict=True)
        return cls(
            np.concatenate([part.flat for part in parts]), tuple(map(np.concatenate, columns))
        )

    @classmethod
    def picked(cls, flat: Array, region: Region, shape: Shape, arrays: Sequence[Array]) -> Points:
        """Those of the ascending positions that lie in a region, with their values in its arrays."""
        ends = [
            sum(n * s for n, s in zip(corner, nditer.row_major_strides(shape), strict=True))
            for corner in ([part.start for part in region], [part.stop - 1 for part in region])
        ]
        flat = flat[flat.searchsorted(ends[0]) : flat.searchsorted(ends[1], "right")]
        local = [
            along - part.start
            for along, part in zip(nditer.unravel_all(flat, shape), region, strict=True)
        ]
        inside = np.ones(flat.shape, bool)
        for along, length in zip(local, arrays[0].shape, strict=True):
            inside &= (along >= 0) & (along < length)
        local = [along[inside] for along in local]
        return cls(flat[inside], tuple(_at(array, local, int(inside.sum())) for array in arrays))

    def subset(self, which: Array | slice) -> Points:
        if not isinstance(which, slice) and which.dtype == bool:
            which = np.flatnonzero(which)  # Once, as a mask is slow to index with.
        return Points(self.flat[which], tuple(values[which] for values in self.values))


class Locations(NamedTuple):
    counts: Array  # for each cell of the grid
    nonfinite_counts: Array
    low: Array  # for each axis, the lowest and the highest index with a mismatch
    high: Array
    first: tuple[int, ...]  # the first few row-major positions
    sample: Points
    # Each mismatch has a random key in [0, 1), and the sample is all with a key below `rate`.
    # So samples of parts merge into a fair sample of the whole.
    keys: Array
    rate: float


def locate(
    bad: Array,
    nonfinite: Array | None,
    region: Region,
    shape: Shape,
    grid: Grid,
    arrays: Sequence[Array],
) -> Locations:
    """From the mismatch mask of one task, which has at least one."""
    origin = np.array([part.start for part in region], np.int64)

    def in_tensor(offsets: Array) -> Array:
        local = nditer.unravel_all(offsets, bad.shape)
        return nditer.ravel_all([c + n for c, n in zip(local, origin, strict=True)], shape).reshape(
            -1
        )

    counts, flat_bad = np.zeros((2, *grid.shape), np.int64), bad.reshape(-1)
    total = int(np.count_nonzero(flat_bad))
    rate = min(1.0, SAMPLE_SIZE / total)
    if total * 16 * max(bad.ndim, 4) <= bad.size or rate == 1:
        found = np.flatnonzero(flat_bad)
        earliest, chosen = found[:LISTED], found[nditer.scattered(total, SAMPLE_SIZE)]
        extents = [(along.min(), along.max()) for along in nditer.unravel_all(found, bad.shape)]
        np.add.at(counts[0], grid.cells_of(in_tensor(found)), 1)
    else:  # Listing them all would be slow, and a scatter of positions will hit enough.
        chosen = nditer.scattered(bad.size, int(bad.size * rate))
        earliest, chosen, extents = (
            _earliest(flat_bad),
            chosen[flat_bad[chosen]],
            box_ends(np, bad)[0],
        )
        grid.add(counts[0], region, counted(np, bad, region, grid.cell), shape)
    if nonfinite is not None:
        grid.add(counts[1], region, counted(np, nonfinite, region, grid.cell), shape)
    local = nditer.unravel_all(chosen, bad.shape)
    sample = Points(in_tensor(chosen), tuple(_at(array, local, chosen.size) for array in arrays))
    low, high = np.array(extents, np.int64).reshape(-1, 2).T + origin
    first = tuple(in_tensor(earliest).tolist())
    random = np.random.default_rng([0, *origin.tolist()])
    return Locations(
        counts[0], counts[1], low, high, first, sample, random.random(chosen.size) * rate, rate
    )


def merge(parts: Sequence[Locations]) -> Locations:
    keys, rate = np.concatenate([part.keys for part in parts]), min(part.rate for part in parts)
    if np.count_nonzero(keys < rate) > SAMPLE_SIZE:
        rate = float(np.partition(keys, SAMPLE_SIZE)[SAMPLE_SIZE])
    return Locations(
        np.sum([part.counts for part in parts], axis=0),
        np.sum([part.nonfinite_counts for part in parts], axis=0),
        np.min([part.low for part in parts], axis=0),
        np.max([part.high for part in parts], axis=0),
        tuple(sorted(position for part in parts for position in part.first)[:LISTED]),
        Points.joined([part.sample for part in parts]).subset(keys < rate),
        keys[keys < rate],
        rate,
    )


def _at(array: Array, coordinates: Sequence[Array], count: int) -> Array:
    # Axes of length 1 are dropped: NumPy takes at most 63 index arrays.
    long_axes = [
        along for along, length in zip(coordinates, array.shape, strict=True) if length > 1
    ]
    return (
        array.squeeze()[tuple(long_axes)]
        if long_axes
        else array.reshape(1)[np.zeros(count, np.intp)]
    )


def _earliest(flat_bad: Array) -> Array:
    start, span = int(flat_bad.argmax()), 256
    while (found := np.flatnonzero(flat_bad[start : start + span])).size < LISTED:
        span *= 16
    return found[:LISTED] + start
