"""Reading the few elements that a report shows: the worst, its neighbours, and the first."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorprint import nditer
from tensorprint.comparison.measure import Measurement
from tensorprint.comparison.options import TensorPair
from tensorprint.comparison.result import Corner, Element, Errors, Neighbourhood, Patch
from tensorprint.dtypes import Array
from tensorprint.nditer import Index, Region, Shape, Shown
from tensorprint.reduce.block_diff import BlockDiff
from tensorprint.sources.base import Source

_ROWS, _COLUMNS = 5, 8  # of a neighbourhood; more columns would seldom fit a terminal
_MAX_WHOLE = 64  # A tensor of up to this many elements is kept whole.
_MAX_NEIGHBOURS = 1024  # so that the results of a large tree stay small


class ShownElements(NamedTuple):
    """The fields of a `TensorResult` that hold values."""

    worst: Element
    worst_finite: Element | None
    first_mismatches: tuple[Element, ...]
    neighbourhood: Neighbourhood


def read_elements(tensor_pair: TensorPair, stats: Measurement) -> ShownElements:
    """Read the elements that the report of a failure shows, with one read of each tensor."""
    assert stats.locations is not None
    shape, sources = tensor_pair.actual.shape, tensor_pair.sources
    worst_finite = None if stats.worst_finite is None else -stats.worst_finite.negated_position
    worst = (
        worst_finite if stats.first_nonfinite_mismatch is None else stats.first_nonfinite_mismatch
    )
    assert worst is not None
    indices = {
        position: nditer.unravel(position, shape)
        for position in (worst, worst_finite, *stats.locations.first)
        if position is not None
    }

    is_cheap = all(source.random_access or not source.is_lazy for source in sources)
    region = _choose_region(indices[worst], shape, depth=_ROWS if is_cheap else 1)
    offsets = {position: find_offset(index, region) for position, index in indices.items()}
    outside = [position for position, offset in offsets.items() if offset is None]
    regions = [region, *(tuple(slice(n, n + 1) for n in indices[p]) for p in outside)]
    # Each entry has one array for each source: actual, expected, and any bounds of the rule.
    block, *singles = zip(*(source.read_many(regions) for source in sources), strict=True)
    neighbourhood = Neighbourhood(
        region,
        Patch.copy_of(block[0]),
        Patch.copy_of(block[1]),
        tensor_pair.comparator.mismatches(block).ravel(),
    )

    flat_block = [array.reshape(-1) for array in block]
    elements = {}
    for position, offset in offsets.items():
        if offset is None:
            arrays = [array.reshape(-1) for array in singles[outside.index(position)]]
        else:
            arrays = [array[offset : offset + 1] for array in flat_block]
        if position in (worst, worst_finite):
            elements[position] = _measure_element(tensor_pair, indices[position], arrays)
        else:
            actual, expected = Patch.copy_of(arrays[0]), Patch.copy_of(arrays[1])
            elements[position] = Element(indices[position], actual, expected)
    return ShownElements(
        elements[worst],
        None if worst_finite is None else elements[worst_finite],
        tuple(elements[position] for position in stats.locations.first),
        neighbourhood,
    )


def read_corner(source: Source) -> Corner | None:
    """Read the first rows and columns of a tensor. Return None if it is empty."""
    if not source.size:
        return None
    region = _choose_region((0,) * len(source.shape), source.shape, depth=1)
    return Corner(region, Patch.copy_of(source.read(region)))


def find_offset(index: Sequence[int], region: Region) -> int | None:
    """Return the row-major offset of an index within a region, or None if it lies outside."""
    offset = 0
    for n, part in zip(index, region, strict=True):
        if not part.start <= n < part.stop:
            return None
        offset = offset * (part.stop - part.start) + n - part.start
    return offset


def _measure_element(tensor_pair: TensorPair, index: Index, arrays: Sequence[Array]) -> Element:
    """Return an element with its errors, from its one value in each source."""
    actual, expected = Patch.copy_of(arrays[0]), Patch.copy_of(arrays[1])
    is_masked = actual.mask is not None or expected.mask is not None
    data = [np.asarray(array) for array in arrays]
    with np.errstate(all="ignore"):
        diff, errors = BlockDiff(data[0], data[1], data[2:]), None
        if not (diff.is_text or diff.nonfinite.size or is_masked):
            errors = Errors(
                diff.largest_error(), diff.largest_relative_error(), int(diff.ulps()[0])
            )
        return Element(index, actual, expected, errors, tensor_pair.comparator.describe_bound(diff))


def _choose_region(centre: Index, shape: Shape, depth: int) -> Region:
    """Return a small region around an index.

    The last two axes that are longer than 1 give its rows and columns. It takes up to `depth`
    indices of each other axis.
    """
    if math.prod(shape) <= _MAX_WHOLE:
        return nditer.full_region(shape)
    long_axes = [axis for axis, length in enumerate(shape) if length > 1]
    limits = dict(zip(reversed(long_axes), (_COLUMNS, _ROWS), strict=False))

    def count_elements(depth: int) -> int:
        return math.prod(min(shape[axis], limits.get(axis, depth)) for axis in long_axes)

    while depth > 1 and count_elements(depth) > _MAX_NEIGHBOURS:
        depth -= 1
    runs = [
        Shown.around(length, limits.get(axis, depth), centre[axis]).head
        for axis, length in enumerate(shape)
    ]
    return tuple(slice(run.start, run.stop) for run in runs)
