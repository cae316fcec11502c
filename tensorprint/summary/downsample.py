"""Passes over a whole tensor that reduce it to the size of a picture."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorprint import dtypes, nditer
from tensorprint.dtypes import Array
from tensorprint.nditer import Region, Shape
from tensorprint.sources import devices, map_reduce
from tensorprint.sources.base import Device, Source, split_mask
from tensorprint.summary import extremes
from tensorprint.summary.block_reduce import find_cells_under, reduce_cells
from tensorprint.summary.extremes import RowGroups, Tiling
from tensorprint.summary.picture import Elements

# Gives the mismatch mask of a region from its arrays, or None if it is known to have no mismatch.
FindMismatches = Callable[[Region, Sequence[Array]], "Array | None"]

# Blocks grow along the drawn axes first, until another axis has this many times as many blocks.
_PLANE_WEIGHT = 8
# Regions that cut through blocks each give candidates. Past this many, a merge thins them out.
_MAX_CANDIDATES = 2**18


def choose_block(shape: Shape, max_blocks: int, plane: Sequence[int], least: Shape) -> Shape:
    """Return a block shape that divides `shape` into at most `max_blocks` blocks.

    It starts at `least` and doubles one side at a time, so that blocks line up with the tiles of a
    kernel. `plane` holds the axes that are drawn.
    """
    weights = [_PLANE_WEIGHT if axis in plane else 1 for axis in range(len(shape))]
    block = list(least)
    while math.prod(grid := nditer.grid_shape(shape, block)) > max(max_blocks, 1):
        longest = max(range(len(shape)), key=lambda axis: (grid[axis] - 1) * weights[axis])
        block[longest] *= 2
    return tuple(block)


def downsample(
    sources: Sequence[Source],
    block: Shape,
    find_mismatches: FindMismatches | None = None,
    keep_all_up_to: int = 0,
) -> Elements:
    """Return a few elements of each block, such as its minimum and maximum, in row-major order.

    The module `extremes` says which. `sources` is one tensor. With `find_mismatches`, it is the two
    compared tensors, and then any others that their tolerance rule reads. A kind of special value,
    such as NaN, that has at most `keep_all_up_to` elements is kept in full.
    """
    source = sources[0]
    job = _DownsampleJob(source.shape, block, find_mismatches, keep_all_up_to)
    is_single = find_mismatches is None
    if is_single and (entries := source.entries()) is not None:
        candidates = [_list_sparse_elements(*entries, source.shape, block)]
    elif is_single and (device := devices.device_for(sources)) is not None:
        candidates = _downsample_on_device(device, source, job)
    else:
        candidates = map_reduce.run(sources, job, job.merge)
    return job.thin_out(candidates)


def read_region(
    sources: Sequence[Source], region: Region, find_mismatches: FindMismatches | None = None
) -> Elements:
    """Return every element of a region, flattened and without positions."""
    elements = _to_elements(region, [source.read(region) for source in sources], find_mismatches)
    return elements.take(np.arange(elements.size))


def compute_block_means(source: Source, block: Shape) -> Array:
    """Return the mean of each block, as float64."""
    sums = np.zeros(nditer.grid_shape(source.shape, block))
    partial_sums = map_reduce.run_reduction(
        [source],
        functools.partial(_sum_blocks, block),
        functools.partial(_place_sums, block),
        _merge_sums,
    )
    for ranges, partial_sum in partial_sums.items():
        sums[tuple(slice(*ends) for ends in ranges)] += partial_sum
    side_lengths = [
        np.diff(np.arange(0, length, step), append=length)
        for length, step in zip(source.shape, block, strict=True)
    ]
    means: Array = sums / math.prod(np.ix_(*side_lengths))
    return means


@dataclasses.dataclass(frozen=True)
class _DownsampleJob:
    """Picks the candidates for a picture from one region of the tensor, and merges such results.

    A block that spans several regions gets candidates from each. `thin_out` then chooses among
    them.
    """

    shape: Shape
    block: Shape
    find_mismatches: FindMismatches | None
    keep_all_up_to: int

    def __call__(self, region: Region, arrays: Sequence[Array]) -> list[Elements]:
        elements = _to_elements(region, arrays, self.find_mismatches)
        tilings = Tiling.cover(region, self.block)
        return [self._choose_candidates(elements, tiling) for tiling in tilings]

    def merge(self, parts: Sequence[list[Elements]]) -> list[Elements]:
        candidates = [elements for part in parts for elements in part]
        # The first is left out of the count, since it may be the result of the last thinning.
        if sum(elements.size for elements in candidates[1:]) > _MAX_CANDIDATES:
            return [self.thin_out(candidates)]
        return candidates

    def thin_out(self, candidates: Sequence[Elements]) -> Elements:
        joined = Elements.concatenate(candidates)
        return extremes.thin_out(joined, self.shape, self.block, self.keep_all_up_to)

    def _choose_candidates(self, elements: Elements, tiling: Tiling) -> Elements:
        rows = elements.apply(functools.partial(tiling.to_rows, np))
        groups = RowGroups(np, rows.values[0])
        offsets = extremes.choose_offsets(groups, rows, self.keep_all_up_to)
        return rows.take(offsets)._replace(positions=tiling.to_positions(offsets, self.shape))


def _to_elements(
    region: Region, arrays: Sequence[Array], find_mismatches: FindMismatches | None
) -> Elements:
    values, masks = zip(*map(split_mask, arrays[:2]), strict=True)
    mismatches = None if find_mismatches is None else find_mismatches(region, arrays)
    return Elements(values, masks, mismatches, None)


def _downsample_on_device(device: Device, source: Source, job: _DownsampleJob) -> list[Elements]:
    """Choose the candidates on the device, so that only their offsets and values cross to the host."""
    xp = device.xp

    def choose_offsets(region: Region, blocks: list[devices.DeviceBlock]) -> list[Any]:
        values, offsets = blocks[0].widened(), []
        for tiling in Tiling.cover(region, job.block):
            rows = tiling.to_rows(xp, values)
            chosen, _ = extremes.choose_from_side(xp, RowGroups(xp, rows), rows, None)
            offsets.append(xp.concat(chosen))
        return offsets

    chosen_positions: list[Array] = []

    def note_positions(region: Region, offsets: Sequence[Array]) -> list[Elements]:
        for tiling, chosen in zip(Tiling.cover(region, job.block), offsets, strict=True):
            chosen_positions.append(tiling.to_positions(chosen, source.shape))
        return []

    candidates: list[Elements] = map_reduce.run_on_device(
        device, [source], choose_offsets, note_positions, job, job.merge
    )
    if chosen_positions:  # The values of all regions cross at once, since each trip is a wait.
        positions = nditer.sorted_unique(*chosen_positions)
        candidates.append(Elements((source.take(positions),), (None,), None, positions))
    return candidates


def _list_sparse_elements(positions: Array, values: Array, shape: Shape, block: Shape) -> Elements:
    """Return a sparse tensor's stored elements, and one unstored zero of each block that has any."""
    grid = nditer.grid_shape(shape, block)
    block_count = math.prod(grid)
    # A block's first gap comes after the leading stored elements whose offsets count 0, 1, 2...
    labels = extremes.find_blocks(positions, shape, block)
    block_indices = nditer.unravel_all(np.arange(block_count), grid)
    origins = [index * step for index, step in zip(block_indices, block, strict=True)]
    sides = [np.minimum(block[axis], shape[axis] - origins[axis]) for axis in range(len(shape))]
    offsets = np.zeros(positions.shape, np.int64)
    for index, origin, side in zip(
        nditer.unravel_all(positions, shape), origins, sides, strict=True
    ):
        offsets = offsets * side[labels] + index - origin[labels]
    order = np.argsort(labels, kind="stable")
    labels, offsets = labels[order], offsets[order]
    ranks = np.arange(labels.size) - labels.searchsorted(labels)
    gaps = np.bincount(labels[offsets == ranks], minlength=block_count)

    has_gap = gaps < math.prod(sides)
    indices = []
    for origin, side in zip(origins[::-1], sides[::-1], strict=True):
        gaps, within = np.divmod(gaps, side)
        indices.append(origin + within)
    zero_positions = nditer.ravel_all(indices[::-1], shape)[has_gap]
    return Elements(
        (np.concatenate([values, np.zeros(zero_positions.size, values.dtype)]),),
        (None,),
        None,
        np.concatenate([positions, zero_positions]),
    )


# Sums for a range of blocks, by that range's start and stop along each axis.
_PartialSums = dict[tuple[tuple[int, int], ...], "Array"]


def _sum_blocks(block: Shape, xp: Any, region: Region, arrays: Sequence[Any]) -> list[Any]:
    """Return the sum of the values that this region has in each block that it touches."""
    values = arrays[0]
    if not xp.isdtype(values.dtype, "real floating"):
        values = xp.astype(values, xp.float32)
    return [reduce_cells(xp, xp.sum, values, region, block)]


def _place_sums(block: Shape, region: Region, sums: Sequence[Array]) -> _PartialSums:
    """Return one region's sums, keyed by the range of blocks that the region touches."""
    ranges = tuple((part.start, part.stop) for part in find_cells_under(region, block))
    return {ranges: sums[0].astype(np.float64)}


def _merge_sums(parts: Sequence[_PartialSums]) -> _PartialSums:
    merged: _PartialSums = {}
    for part in parts:
        for ranges, sums in part.items():
            merged[ranges] = merged.get(ranges, 0) + sums
    return merged


def to_real_float64(values: Array) -> Array:
    """Return the values as float64, and complex ones as their magnitudes."""
    wide = dtypes.widen(values)
    with np.errstate(all="ignore"):
        return (np.abs(wide) if wide.dtype.kind == "c" else wide).astype(np.float64)
