"""Fit a region round the mismatches: a box, a flat range, a border, a triangle or a few blocks."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from tensorprint import nditer
from tensorprint.diagnosis.answers import ElementTest
from tensorprint.diagnosis.evidence import Evidence
from tensorprint.diagnosis.explanations.places import (
    Blocks,
    Border,
    Box,
    Diagonals,
    FlatRange,
    Place,
)
from tensorprint.diagnosis.sample import Sample
from tensorprint.diagnosis.thresholds import LARGE_SAMPLE, MIN_LOG_ODDS, MIN_TELLING_NUMBER, MOST
from tensorprint.dtypes import Array
from tensorprint.nditer import Shape

_MAX_RANGES = 8  # on one axis; more would not fit a sentence
_MAX_BLOCKS = 16
_MAX_PAIRED_AXES = 4  # Borders and diagonals are tried on pairs of this many of the last axes.
_MAX_STRAY_SHARE = 0.03  # A region may leave out this share of the mismatches at each side.
_STRAY_RATIO = 16  # An index with this many times fewer mismatches than the fullest is a stray.
_DENSE = 4  # With this many mismatches for each index, their count is a reliable density.
_VERY_DENSE = 64  # With this many, a sample never misses an index.
_TAIL_TILES = tuple(2**n for n in range(11) if 2**n >= MIN_TELLING_NUMBER)
_WARP_SIZE = 32  # the likeliest tile size, where several fit
_SQUARE_TILES = (128, 64, 32, 16, 8)
_MAX_BORDER_SHARE = 1 / 3  # of the shortest axis: a wider border leaves hardly any middle
_BORDER_CHOICES = 64  # about three kinds of border, each in twenty widths
_MIN_BLOCK_DENSITY = 0.3  # This share of a row or tile must fail for it to count as failing whole.


class FittedPlace(NamedTuple):
    """A set of indices around the mismatches, and what is needed to judge if that is chance."""

    place: Place
    contains: ElementTest
    log_choices: float  # the log of the number of places that this one was fitted from
    is_tile_tail: bool = False  # True if it runs from the edge of a tile to the end of an axis
    fits_anything: bool = False  # True for a shape that can be drawn round almost any mismatches
    density: float = 0  # the share of its elements that fail


def fit_regions(evidence: Evidence) -> Iterator[FittedPlace]:
    """Yield regions round the mismatches, the simplest first. The caller judges each of them."""
    if (box := find_box(evidence)) is not None:
        contains = functools.partial(box_contains, box)
        is_tile_tail = any(_is_tile_tail(box.ranges[n], evidence.shape[n]) for n in box.ranges)
        yield FittedPlace(box, contains, count_log_boxes(box, evidence.shape), is_tile_tail)
    if len(evidence.long_axes) < 2:
        return
    rows, columns = evidence.shape[-2:]
    yield _fit_flat_range(evidence)
    for side in _SQUARE_TILES:  # Tiles come before a border that the same tiles would make up.
        if 2 * side <= max(rows, columns):
            yield from _fit_blocks(evidence, "tile", side, side)
    pairs = itertools.combinations(evidence.long_axes[-_MAX_PAIRED_AXES:], 2)
    for pair in reversed(list(pairs)):
        yield from _fit_borders(evidence, pair)
        yield _fit_diagonals(evidence, *pair)
    if len(evidence.long_axes) > 2:
        yield from _fit_borders(evidence, tuple(evidence.long_axes[-3:]))
    yield from _fit_blocks(evidence, "slice", rows, columns)
    yield from _fit_blocks(evidence, "row", 1, columns)


def list_main_indices(indices: Array) -> Array:
    """Return the distinct indices in ascending order, without those that occur only a few times."""
    distinct: Array
    distinct, counts = np.unique(indices, return_counts=True)
    is_stray = counts * _STRAY_RATIO < counts.max()
    if counts[is_stray].sum() > _MAX_STRAY_SHARE * indices.size:
        return distinct
    return np.compress(~is_stray, distinct)


def find_box(evidence: Evidence, ignored_axis: int | None = None) -> Box | None:
    """Return the ranges of indices on each axis that restricts the mismatches, if any does."""
    ranges_by_axis, tail_tiles = {}, {}
    for axis in evidence.long_axes:
        if axis == ignored_axis or not (ranges := evidence.cached(_find_ranges, axis)):
            continue
        ranges_by_axis[axis] = ranges
        if (tile := _find_tail_tile(ranges, evidence.shape[axis])) is not None:
            tail_tiles[axis] = tile
    return Box(ranges_by_axis, tail_tiles) if ranges_by_axis else None


def box_contains(box: Box, sample: Sample) -> Array:
    """Return a mask of the elements of a sample that lie in a box."""
    is_inside = np.ones(sample.size, bool)
    for axis, ranges in box.ranges.items():
        indices = sample.coordinates[axis]
        in_any_range = np.zeros(sample.size, bool)
        for part in ranges:
            in_any_range |= (indices >= part.start) & (indices < part.stop)
        is_inside &= in_any_range
    return is_inside


def count_log_boxes(box: Box, shape: Shape) -> float:
    """Return the log of the number of ways to choose the ends of this box's ranges."""
    return sum(
        min(len(part), 2) * math.log(shape[axis])
        for axis, ranges in box.ranges.items()
        for part in ranges
    )


def _is_tile_tail(ranges: tuple[range, ...], length: int) -> bool:
    """Return whether there is one range, which runs from a tile's edge to the end of the axis."""
    return len(ranges) == 1 and ranges[0].stop == length and ranges[0].start % _TAIL_TILES[0] == 0


def _find_tail_tile(ranges: tuple[range, ...], length: int) -> int | None:
    """Return a tile size for which the range is exactly the last, partial tile of the axis."""
    if not _is_tile_tail(ranges, length):
        return None
    tiles = [tile for tile in _TAIL_TILES if ranges[0].start % tile == 0 and tile > len(ranges[0])]
    up_to_a_warp = [tile for tile in tiles if tile <= _WARP_SIZE]
    return max(up_to_a_warp) if up_to_a_warp else min(tiles, default=None)


def _find_ranges(evidence: Evidence, axis: int, with_strays: bool = False) -> tuple[range, ...]:
    """Return the ranges of an axis that hold the mismatches; none if they are spread all over it."""
    indices, length = evidence.failing.coordinates[axis], evidence.shape[axis]
    used = nditer.sorted_unique(indices) if with_strays else list_main_indices(indices)
    if used.size == length:
        return ()
    density = indices.size / used.size
    ranges = _split_at_gaps(evidence, axis, used, density)
    covered = sum(map(len, ranges))
    if covered > MOST * length and len(ranges) > 1 and density < _VERY_DENSE:
        return ()  # These are narrow gaps among sparse mismatches.
    if 2 * covered > length and not with_strays and nditer.sorted_unique(indices).size > used.size:
        # Beside most of the axis, the other indices are no strays: they only have fewer mismatches.
        return _find_ranges(evidence, axis, with_strays=True)
    log_odds = indices.size * math.log(length / covered)
    return ranges if log_odds > MIN_LOG_ODDS / 2 + math.log(length) else ()


def _split_at_gaps(evidence: Evidence, axis: int, used: Array, density: float) -> tuple[range, ...]:
    """Group ascending indices into ranges, ending one only at a gap that is too wide for chance."""
    steps = used[1:] - used[:-1]
    spacing = float(np.median(steps)) if density < _DENSE and steps.size else 1 / density
    if evidence.has_every_mismatch:
        min_gap = (MIN_LOG_ODDS / 2 + math.log(used.size)) * spacing
    else:
        min_gap = (MIN_LOG_ODDS + math.log(used.size)) * spacing
        if density < _VERY_DENSE:
            min_gap = max(min_gap, 2)  # A sample can miss one index by chance.
    breaks = np.flatnonzero(steps - 1 >= min_gap)
    if breaks.size >= _MAX_RANGES:
        breaks = breaks[:0]
    starts = [int(used[0]), *used[breaks + 1].tolist()]
    stops = [*(used[breaks] + 1).tolist(), int(used[-1]) + 1]
    if evidence.bounds is not None:  # These are exact, whereas a sample falls a little short.
        low, high = (int(corner[axis]) for corner in evidence.bounds)
        if starts[0] - low <= min_gap:
            starts[0] = low
        if high + 1 - stops[-1] <= min_gap:
            stops[-1] = high + 1
    return tuple(map(range, starts, stops))


def _fit_flat_range(evidence: Evidence) -> FittedPlace:
    """Return the run of row-major positions from the first mismatch to the last."""
    positions = evidence.failing.positions
    start, stop = int(positions.min()), int(positions.max()) + 1
    if evidence.bounds is not None and not evidence.is_exhaustive:
        # The first mismatch is known exactly. The last is taken to be at the end if a sample
        # could well have fallen that far short of it.
        first_index = evidence.result.first_mismatches[0].index
        start = sum(n * stride for n, stride in zip(first_index, evidence.strides, strict=True))
        if evidence.size - stop < MIN_LOG_ODDS * (stop - start) / positions.size:
            stop = evidence.size

    def contains(sample: Sample) -> Array:
        return (sample.positions >= start) & (sample.positions < stop)

    return FittedPlace(
        FlatRange(start, stop),
        contains,
        log_choices=2 * math.log(evidence.size),
        is_tile_tail=stop == evidence.size and start % _WARP_SIZE == 0,
        fits_anything=True,
    )


def _fit_borders(evidence: Evidence, axes: tuple[int, ...]) -> Iterator[FittedPlace]:
    """Yield a border on all edges, on the leading ones and on the trailing ones, if it is narrow."""
    shape, failing = evidence.shape, evidence.failing.thin(LARGE_SAMPLE)
    for leading, trailing in ((True, True), (True, False), (False, True)):
        border = Border(axes, 0, leading, trailing)
        distances = np.sort(_distances_to_edge(border, shape, failing))
        width = int(distances[-1 - int(_MAX_STRAY_SHARE * distances.size)]) + 1
        if width <= _MAX_BORDER_SHARE * min(shape[axis] for axis in axes):
            border = border._replace(width=width)
            contains = functools.partial(_border_contains, border, shape)
            yield FittedPlace(border, contains, math.log(_BORDER_CHOICES))


def _distances_to_edge(border: Border, shape: Shape, sample: Sample) -> Array:
    distances = []
    for axis in border.axes:
        if border.leading:
            distances.append(sample.coordinates[axis])
        if border.trailing:
            distances.append(shape[axis] - 1 - sample.coordinates[axis])
    nearest: Array = functools.reduce(np.minimum, distances)
    return nearest


def _border_contains(border: Border, shape: Shape, sample: Sample) -> Array:
    return _distances_to_edge(border, shape, sample) < border.width


def _fit_diagonals(evidence: Evidence, row_axis: int, column_axis: int) -> FittedPlace:
    """Return the band of diagonals, or the triangle, that holds the mismatches."""

    def find_diagonals(sample: Sample) -> Array:
        diagonals: Array = sample.coordinates[column_axis] - sample.coordinates[row_axis]
        return diagonals

    rows, columns = evidence.shape[row_axis], evidence.shape[column_axis]
    used = find_diagonals(evidence.failing)
    low, high = int(used.min()), int(used.max())
    # A triangle's far corner has so few elements that the mismatches may well miss it.
    triangle: Literal["upper", "lower"] | None = None
    if high > MOST * (columns - 1) and -low < MOST * (rows - 1):
        triangle, high = "upper", columns
    elif -low > MOST * (rows - 1) and high < MOST * (columns - 1):
        triangle, low = "lower", -rows

    def contains(sample: Sample) -> Array:
        diagonals = find_diagonals(sample)
        return (diagonals >= low) & (diagonals <= high)

    place = Diagonals((row_axis, column_axis), low, high, triangle)
    return FittedPlace(place, contains, 2 * math.log(rows + columns), fits_anything=True)


def _fit_blocks(
    evidence: Evidence, unit: Literal["slice", "row", "tile"], height: int, width: int
) -> Iterator[FittedPlace]:
    """Yield the blocks of one shape that hold the mismatches, if they are few and mostly fail."""
    shape, failing = evidence.shape, evidence.failing.thin(LARGE_SAMPLE)
    if evidence.mismatch_count < _MIN_BLOCK_DENSITY * height * width:
        return

    def find_corners(sample: Sample) -> Array:
        """Return, for each element, the position of the first element of its block."""
        *_, row, column = sample.coordinates
        corners: Array = sample.positions - row % height * shape[-1] - column % width
        return corners

    corners = list_main_indices(find_corners(failing))
    is_dense = evidence.mismatch_count >= _MIN_BLOCK_DENSITY * corners.size * height * width
    if corners.size > _MAX_BLOCKS or failing.size < _DENSE * corners.size or not is_dense:
        return
    kept_axes = len(shape) - {"slice": 2, "row": 1, "tile": 0}[unit]
    indices = tuple(nditer.unravel(corner, shape)[:kept_axes] for corner in corners.tolist())
    yield FittedPlace(
        Blocks(unit, (height, width), indices),
        lambda sample: np.isin(find_corners(sample), corners),
        corners.size * math.log(evidence.size / (height * width) + 1),
    )
