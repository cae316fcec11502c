"""Patterns in a whole tensor: where its NaN, inf and nonzero values lie, and its constant axes.

Each pattern is checked on all the data, and not on a sample.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensorprint import dtypes, nditer
from tensorprint.dtypes import Array
from tensorprint.nditer import Index, Region, Shape
from tensorprint.sources import map_reduce
from tensorprint.sources.base import Source
from tensorprint.sources.devices import first_true
from tensorprint.sources.views import slice_source
from tensorprint.summary.block_reduce import find_box_ends
from tensorprint.summary.tensor_stats import TensorStats

# Takes an array namespace and a block of values, and returns a mask. Dask must be able to pickle it.
Predicate: TypeAlias = Callable[[Any, Any], Any]
_MIN_TRIANGLE_ROWS = 3  # Half of all smaller matrices with a zero would pass for triangular.
_MIN_MASK_SHARE = 1 / 64  # Less -inf than this, in no pattern, is more likely a log of zero.
_MAX_PROBED_AXES = 8  # The first test for constant axes reads at most 2**8 elements.


class DiagonalSides(NamedTuple):
    """Whether any selected element lies below, on and above the diagonal of a square matrix."""

    below: bool
    on: bool
    above: bool


class BoundingBox(NamedTuple):
    """How many elements a predicate selects, and the smallest box that holds them all."""

    total: int
    first: Index  # in row-major order
    low: Index
    high: Index  # inclusive
    sides: DiagonalSides | None  # None unless the last two axes make a square

    @property
    def volume(self) -> int:
        """The number of elements in the box, selected or not."""
        return math.prod(high - low + 1 for low, high in zip(self.low, self.high, strict=True))


class NonFinite(NamedTuple):
    """Where a tensor's NaN and infinities lie. A field is None if there are none of that kind."""

    nan: BoundingBox | None = None
    positive_inf: BoundingBox | None = None  # includes every complex infinity
    negative_inf: BoundingBox | None = None
    is_mask: bool = False  # whether the -inf values look like an attention mask

    @property
    def first_fault(self) -> Index | None:
        """The index of the first NaN, or else of the first infinity that is not part of a mask."""
        if self.nan is not None:
            return self.nan.first
        boxes = [] if self.is_mask else [self.positive_inf, self.negative_inf]
        return min((box.first for box in boxes if box is not None), default=None)


def locate_nonfinite(source: Source, stats: TensorStats) -> NonFinite:
    """Find where the NaN and infinities that `stats` counts lie, and whether -inf is a mask."""
    predicates: dict[str, Predicate] = {}
    if stats.nans:
        predicates["nan"] = _is_nan
    if stats.infs:
        predicates |= {"positive_inf": _is_positive_inf, "negative_inf": _is_negative_inf}
    if not predicates or not source.shape:
        return NonFinite()
    boxes = dict(zip(predicates, locate(source, list(predicates.values())), strict=True))
    positive, negative = boxes.get("positive_inf"), boxes.get("negative_inf")
    is_mask = positive is None and negative is not None and looks_like_mask(negative, source.shape)
    return NonFinite(boxes.get("nan"), positive, negative, is_mask)


def looks_like_mask(box: BoundingBox, shape: Shape) -> bool:
    """Return whether the selected elements are common, or fill a block or a triangle."""
    size = math.prod(shape)
    if not 1 < box.total < size:
        return False
    is_patterned = box.total == box.volume or (box.sides is not None and not all(box.sides))
    return box.total >= _MIN_MASK_SHARE * size or (is_patterned and box.total >= min(shape[-2:]))


def locate_nonzero(source: Source, stats: TensorStats) -> BoundingBox | None:
    """Find where the nonzero values lie, if there are enough zeros to fill a slice of the tensor."""
    smallest_slice = source.size // max(source.shape, default=1)
    if not source.shape or not smallest_slice <= stats.zeros < source.size:
        return None
    return locate(source, [_is_nonzero])[0]


def _is_nan(xp: Any, values: Any) -> Any:
    return xp.isnan(values)


def _is_positive_inf(xp: Any, values: Any) -> Any:
    if xp.isdtype(values.dtype, "complex floating"):
        return xp.isinf(values) & ~xp.isnan(values)
    return values == math.inf


def _is_negative_inf(xp: Any, values: Any) -> Any:
    return (values == -math.inf) & ~_is_positive_inf(xp, values)


def _is_nonzero(xp: Any, values: Any) -> Any:
    return values != 0


def locate(source: Source, predicates: Sequence[Predicate]) -> list[BoundingBox | None]:
    """Return the box of the elements that each predicate selects, or None where it selects none.

    For a sparse tensor, only the stored elements are tested.
    """
    shape = source.shape
    is_square = len(shape) > 1 and shape[-1] == shape[-2] >= _MIN_TRIANGLE_ROWS
    if (entries := source.entries()) is not None:
        positions, values = entries[0], dtypes.widen(entries[1])
        return [
            _box_of_positions(positions[predicate(np, values)], shape, is_square)
            for predicate in predicates
        ]
    reduction = functools.partial(_measure_block, predicates, is_square)
    return map_reduce.run_reduction([source], reduction, _decode_boxes, _merge_box_lists)


def _measure_block(
    predicates: Sequence[Predicate], is_square: bool, xp: Any, region: Region, arrays: Sequence[Any]
) -> list[Any]:
    """Return a row of integers for each predicate: count, first offset, box ends, diagonal sides."""
    rows = []
    for predicate in predicates:
        selected = predicate(xp, arrays[0])
        row = [xp.count_nonzero(selected), first_true(xp, selected)]
        # Most blocks select nothing. On a device, asking would mean a wait.
        if xp is np and not row[0]:
            rows.append(np.zeros(1, int))
            continue
        ends, matrix = find_box_ends(xp, selected)
        row += ends
        if is_square:
            row_indices, columns = (
                xp.arange(part.start, part.stop, dtype=xp.int32, device=matrix.device)
                for part in region[-2:]
            )
            offsets = columns - row_indices[:, None]
            row += [xp.any(matrix & side) for side in (offsets < 0, offsets == 0, offsets > 0)]
        rows.append(xp.stack([xp.astype(xp.asarray(number), row[1].dtype) for number in row]))
    return rows


def _decode_boxes(region: Region, rows: Sequence[Array]) -> list[BoundingBox | None]:
    """Turn the rows of `_measure_block` into boxes, in the indices of the whole tensor."""

    def shift(local: Sequence[int]) -> Index:
        return tuple(part.start + n for part, n in zip(region, local, strict=True))

    def decode(total: int, first: int, *rest: int) -> BoundingBox:
        ends, sides = rest[: 2 * len(region)], rest[2 * len(region) :]
        return BoundingBox(
            total,
            shift(nditer.unravel(first, nditer.region_shape(region))),
            shift(ends[::2]),
            shift(ends[1::2]),
            DiagonalSides(*map(bool, sides)) if sides else None,
        )

    return [decode(*row.tolist()) if row[0] else None for row in rows]


def _merge_box_lists(parts: Sequence[list[BoundingBox | None]]) -> list[BoundingBox | None]:
    return [_merge_boxes(boxes) for boxes in zip(*filter(None, parts), strict=True)]


def _merge_boxes(parts: Sequence[BoundingBox | None]) -> BoundingBox | None:
    boxes = [box for box in parts if box is not None]
    if len(boxes) < 2:
        return boxes[0] if boxes else None
    totals, firsts, lows, highs, sides = zip(*boxes, strict=True)
    return BoundingBox(
        sum(totals),
        min(firsts),
        tuple(map(min, zip(*lows, strict=True))),
        tuple(map(max, zip(*highs, strict=True))),
        None if sides[0] is None else DiagonalSides(*map(any, zip(*sides, strict=True))),
    )


def _box_of_positions(positions: Array, shape: Shape, is_square: bool) -> BoundingBox | None:
    """Return the box of the elements at ascending row-major positions."""
    if not positions.size:
        return None
    coordinates = nditer.unravel_all(positions, shape)
    sides = None
    if is_square:
        signs = np.sign(coordinates[-1] - coordinates[-2])
        sides = DiagonalSides(*(bool((signs == sign).any()) for sign in (-1, 0, 1)))
    return BoundingBox(
        positions.size,
        nditer.unravel(int(positions[0]), shape),
        tuple(int(along.min()) for along in coordinates),
        tuple(int(along.max()) for along in coordinates),
        sides,
    )


def find_constant_axes(source: Source) -> tuple[int, ...]:
    """Return the axes along which no value changes.

    A small block in the middle rules most axes out. Each of the others takes a pass over the data.
    """
    shape = source.shape
    long_axes = [axis for axis, length in enumerate(shape) if length > 1]
    if len(long_axes) < 2 or source.entries() is not None:
        return ()
    probed_axes = long_axes[-_MAX_PROBED_AXES:]
    middle = tuple(
        slice((length - 1) // 2, (length - 1) // 2 + (2 if axis in probed_axes else 1))
        for axis, length in enumerate(shape)
    )
    probe = dtypes.widen(np.asarray(source.read(middle)))
    return tuple(
        axis
        for axis in long_axes
        if not _any_differ(np, (), [probe.take(0, axis), probe.take(-1, axis)])[0]
        and _is_constant_along(source, axis)
    )


def _is_constant_along(source: Source, axis: int) -> bool:
    if source.strides and source.strides[axis] == 0:
        return True
    whole, length = nditer.full_region(source.shape), source.shape[axis]
    neighbours = [
        slice_source(source, (*whole[:axis], part, *whole[axis + 1 :]))
        for part in (slice(0, length - 1), slice(1, length))
    ]
    return not map_reduce.run_reduction(neighbours, _any_differ, _decode_flag, any, until=bool)


def _any_differ(xp: Any, region: Region, arrays: Sequence[Any]) -> list[Any]:
    """Return whether two blocks differ anywhere. NaN counts as equal to NaN."""
    left, right = arrays
    return [xp.any((left != right) & ((left == left) | (right == right)))]


def _decode_flag(region: Region, results: Sequence[Array]) -> bool:
    return bool(results[0])
