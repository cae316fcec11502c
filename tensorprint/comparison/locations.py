"""Where the mismatches lie: a count for each cell of a grid, a bounding box, and a sample of them.

A *position* is a row-major index in the whole tensor, and an *offset* is one in a region.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorprint import nditer
from tensorprint.dtypes import Array
from tensorprint.nditer import Region, Shape
from tensorprint.reduce import driver, portable
from tensorprint.reduce.results import DiffStats
from tensorprint.reduce.rule import NONFINITE_MISMATCH, ElementRule
from tensorprint.sources import devices
from tensorprint.sources.base import Device, Source
from tensorprint.summary.block_reduce import count_in_cells, find_box_ends
from tensorprint.summary.grid import Grid

SAMPLE_SIZE = 4096
LISTED = 5  # how many of the first mismatches a report lists
# Listing a mismatch's index along one axis costs as much as scanning this many marks.
_LISTING_COST = 16


class Points(NamedTuple):
    """Some elements: their positions, and their stored values in each tensor."""

    flat: Array
    values: tuple[Array, ...]

    @classmethod
    def concatenate(cls, parts: Sequence[Points]) -> Points:
        columns = zip(*(part.values for part in parts), strict=True)
        positions = np.concatenate([part.flat for part in parts])
        return cls(positions, tuple(map(np.concatenate, columns)))

    @classmethod
    def read(cls, sources: Sequence[Source], positions: Array) -> Points:
        return cls(positions, tuple(source.take(positions) for source in sources))

    @classmethod
    def pick(
        cls, positions: Array, region: Region, shape: Shape, arrays: Sequence[Array]
    ) -> Points:
        """Return those of the ascending positions that lie in a region, which `arrays` hold."""
        if arrays[0].shape == shape:
            return cls(positions, tuple(_take(array, positions) for array in arrays))
        first, last = _first_and_last_position(region, shape)
        positions = positions[positions.searchsorted(first) : positions.searchsorted(last, "right")]
        if last - first + 1 == arrays[0].size:  # The region is one run of positions.
            offsets = positions - first
        else:
            indices = nditer.unravel_all(positions, shape)
            is_inside = np.ones(positions.shape, bool)
            for index, span in zip(indices, region, strict=True):
                is_inside &= (index >= span.start) & (index < span.stop)
            local = [i[is_inside] - span.start for i, span in zip(indices, region, strict=True)]
            positions, offsets = positions[is_inside], nditer.ravel_all(local, arrays[0].shape)
        return cls(positions, tuple(_take(array, offsets) for array in arrays))

    def subset(self, which: Array | slice) -> Points:
        if not isinstance(which, slice) and which.dtype == bool:
            which = np.flatnonzero(which)  # A mask is slow to index with, so it is used once.
        return Points(self.flat[which], tuple(values[which] for values in self.values))


class Locations(NamedTuple):
    """Where the mismatches lie in a part of a tensor. Only `sample` may leave some out."""

    counts: Array  # for each cell of the grid
    nonfinite_counts: Array
    low: Array  # for each axis, the lowest and the highest index with a mismatch
    high: Array
    first: tuple[int, ...]  # the first few positions
    sample: Points
    # Each mismatch has a random key in [0, 1), and the sample holds all with a key below `rate`.
    # So the samples of regions merge into a fair sample of the whole, in any order.
    keys: Array
    rate: float

    @classmethod
    def merge(cls, parts: Sequence[Locations]) -> Locations:
        if len(parts) == 1:
            return parts[0]
        keys = np.concatenate([part.keys for part in parts])
        rate = min(part.rate for part in parts)
        if np.count_nonzero(keys < rate) > SAMPLE_SIZE:
            rate = float(np.partition(keys, SAMPLE_SIZE)[SAMPLE_SIZE])
        kept = np.flatnonzero(keys < rate)
        return cls(
            counts=sum((part.counts for part in parts[1:]), parts[0].counts),
            nonfinite_counts=sum(
                (p.nonfinite_counts for p in parts[1:]), parts[0].nonfinite_counts
            ),
            low=np.min([part.low for part in parts], axis=0),
            high=np.max([part.high for part in parts], axis=0),
            first=tuple(sorted(position for part in parts for position in part.first)[:LISTED]),
            sample=Points.concatenate([part.sample for part in parts]).subset(kept),
            keys=keys[kept],
            rate=rate,
        )


def locate(
    marks: Array,
    stats: DiffStats,
    region: Region,
    shape: Shape,
    grid: Grid,
    arrays: Sequence[Array],
) -> Locations:
    """Locate the mismatches of one region, which has at least one.

    `marks` has the region's shape, and holds 0 for an element that passes, 1 for a finite mismatch
    and `NONFINITE_MISMATCH` for any other. `arrays` are the region's values in each tensor.
    """
    counts, nonfinite_counts = np.zeros((2, *grid.shape), np.int64)
    if stats.nonfinite_mismatches:
        is_mismatch = np.asarray(marks != 0)
        is_nonfinite = np.asarray(marks == NONFINITE_MISMATCH)
        grid.add(
            nonfinite_counts, region, count_in_cells(np, is_nonfinite, region, grid.cell), shape
        )
    else:
        is_mismatch = marks.view(bool)
    flat_mask = is_mismatch.reshape(-1)

    rate = min(1.0, SAMPLE_SIZE / stats.mismatches)
    if rate == 1 or stats.mismatches * _LISTING_COST * max(marks.ndim, 4) <= marks.size:
        offsets = flat_mask.nonzero()[0]
        positions = _to_positions(offsets, region, shape)
        np.add.at(counts, grid.find_cells(positions), 1)
        box = np.array([(i.min(), i.max()) for i in nditer.unravel_all(positions, shape)], np.int64)
        first = positions[:LISTED]
        if rate < 1:
            chosen = nditer.sample_positions(stats.mismatches, SAMPLE_SIZE)
            offsets, positions = offsets[chosen], positions[chosen]
    else:  # Listing them all would be slow, and a scatter of offsets will hit enough of them.
        offsets = nditer.sample_positions(marks.size, int(marks.size * rate))
        offsets = offsets[flat_mask[offsets]]
        positions = _to_positions(offsets, region, shape)
        grid.add(counts, region, count_in_cells(np, is_mismatch, region, grid.cell), shape)
        box = _box_in_tensor(np.array(find_box_ends(np, is_mismatch)[0]), region)
        first = _to_positions(_first_offsets(flat_mask), region, shape)

    low, high = box.reshape(-1, 2).T
    sample = Points(positions, tuple(_take(array, offsets) for array in arrays))
    keys = _random_keys(positions, rate)
    return Locations(counts, nonfinite_counts, low, high, tuple(first.tolist()), sample, keys, rate)


def locate_on_device(
    device: Device,
    sources: Sequence[Source],
    rule: ElementRule,
    failing: Sequence[tuple[Region, DiffStats]],
    grid: Grid,
    all_mismatches: int,
) -> Locations:
    """Locate the mismatches of the `failing` blocks, in a second pass on their device.

    The first pass has counted them, so each block sends back only its share of the sample.
    """
    xp, shape = device.xp, sources[0].shape
    rate = min(1.0, SAMPLE_SIZE / all_mismatches)
    stats_by_corner = {_corner(region): stats for region, stats in failing}

    def reduction(region: Region, blocks: list[devices.DeviceBlock]) -> list[Any]:
        stats = stats_by_corner[_corner(region)]
        actual, expected = map(driver.to_operand, blocks)
        difference = portable.Difference(xp, actual, expected, rule)
        masks = [difference.is_finite_mismatch | difference.is_nonfinite_mismatch]
        if stats.nonfinite_mismatches:
            masks.append(difference.is_nonfinite_mismatch)
        del actual, expected, difference  # A device has a budget for memory.
        # The nth mismatch is where the running count first reaches n.
        listed = np.arange(min(stats.mismatches, LISTED))
        sampled = nditer.sample_positions(stats.mismatches, math.ceil(stats.mismatches * rate))
        wanted = device.put(np.concatenate([listed, sampled]).astype(np.int32) + 1)
        running = xp.cumulative_sum(
            xp.reshape(xp.astype(masks[0], xp.int32), (-1,)), dtype=xp.int32
        )
        cell_counts = [count_in_cells(xp, mask, region, grid.cell) for mask in masks]
        return [
            xp.searchsorted(running, wanted),
            xp.stack(find_box_ends(xp, masks[0])[0]),
            *cell_counts,
        ]

    results = devices.reduce_blocks(device, sources, [region for region, _ in failing], reduction)
    grids = np.zeros((2, *grid.shape), np.int64)
    boxes, first, samples = [], [], []
    for (region, stats), result in zip(failing, results, strict=True):
        assert result is not None  # The first pass found that the device holds these exactly.
        offsets, box, *cell_counts = result
        positions, listed = _to_positions(offsets, region, shape), min(stats.mismatches, LISTED)
        first += positions[:listed].tolist()
        samples.append(positions[listed:])
        boxes.append(_box_in_tensor(box, region))
        for target, block_counts in zip(grids, cell_counts, strict=False):
            grid.add(target, region, block_counts, shape)

    sample = Points.read(sources, np.concatenate(samples))
    return Locations(
        counts=grids[0],
        nonfinite_counts=grids[1],
        low=np.min(boxes, axis=0)[:, 0],
        high=np.max(boxes, axis=0)[:, 1],
        first=tuple(sorted(first)[:LISTED]),
        sample=sample,
        keys=_random_keys(sample.flat, rate),
        rate=rate,
    )


def _corner(region: Region) -> tuple[int, ...]:
    return tuple(span.start for span in region)


def _box_in_tensor(ends: Array, region: Region) -> Array:
    """Convert each axis's first and last index in a region to a row of the tensor's indices."""
    return np.asarray(ends.reshape(-1, 2) + np.array(_corner(region))[:, None], np.int64)


def _first_and_last_position(region: Region, shape: Shape) -> tuple[int, int]:
    first = last = 0
    for span, length in zip(region, shape, strict=True):
        first, last = first * length + span.start, last * length + span.stop - 1
    return first, last


def _to_positions(offsets: Array, region: Region, shape: Shape) -> Array:
    first, last = _first_and_last_position(region, shape)
    region_shape = nditer.region_shape(region)
    if last - first + 1 == math.prod(region_shape):  # The region is one run of positions.
        return offsets + first
    return nditer.ravel_all(nditer.unravel_all(offsets, region_shape), shape) + first


def _take(array: Array, offsets: Array) -> Array:
    """Return the elements at row-major offsets, without copying the array."""
    if array.flags.c_contiguous:
        return np.asarray(array.reshape(-1)[offsets])
    squeezed = array.squeeze()  # NumPy takes at most 63 index arrays.
    return np.asarray(squeezed[tuple(nditer.unravel_all(offsets, squeezed.shape))])


def _first_offsets(flat_mask: Array) -> Array:
    """Return the first `LISTED` true offsets of a mask that has many, without listing them all."""
    start, length = int(flat_mask.argmax()), 256
    while (offsets := np.flatnonzero(flat_mask[start : start + length])).size < LISTED:
        length *= 16
    return offsets[:LISTED] + start


def _random_keys(positions: Array, rate: float) -> Array:
    """Hash each position to a number in [0, rate), by two rounds of multiplying and shifting."""
    mixed = positions.astype(np.uint64) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(0x94D049BB133111EB)
    return np.asarray((mixed >> np.uint64(11)) * (rate / 2**53))
