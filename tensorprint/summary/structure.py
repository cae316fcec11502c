"""What a person would see in the whole of a tensor. Each note is checked on all the data."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from tensorprint import dtypes, nditer
from tensorprint.dtypes import Array
from tensorprint.nditer import Index, Region, Shape
from tensorprint.sources import map_reduce
from tensorprint.sources.base import Source
from tensorprint.sources.devices import first_true
from tensorprint.sources.views import slice_source
from tensorprint.summary.block_reduce import box_ends
from tensorprint.summary.tensor_stats import TensorStats

Kind: TypeAlias = Literal["nan", "inf", "-inf", "nonzero"]
_LEAST_TRIANGLE = 3  # rows; half of all smaller matrices with a zero would pass for one
_MASK_SHARE = 1 / 64  # Less -inf than this, in no pattern, is more likely a log of zero.
_MOST_PROBED_AXES = 8  # The probe for constant axes reads 2 to this power of elements.


class BoundingBox(NamedTuple):
    """Where all the elements of one kind lie."""

    total: int = 0
    first: Index = ()
    low: Index = ()  # and `high`: the corners of the box around them
    high: Index = ()
    sides: tuple[bool, ...] = ()  # whether any is below, on, and above the diagonal of a square

    @classmethod
    def merged(cls, parts: Sequence[BoundingBox]) -> BoundingBox:
        if len(filled := [part for part in parts if part.total]) < 2:
            return filled[0] if filled else cls()
        totals, firsts, lows, highs, sides = zip(*filled, strict=True)
        corners = (
            tuple(map(min, zip(*lows, strict=True))),
            tuple(map(max, zip(*highs, strict=True))),
        )
        return cls(sum(totals), min(firsts), *corners, tuple(map(any, zip(*sides, strict=True))))

    @property
    def box_size(self) -> int:
        return math.prod(high - low + 1 for low, high in zip(self.low, self.high, strict=True))


class Notes(NamedTuple):
    spots: Mapping[Kind, BoundingBox] = {}  # of the kinds that it has, and that were worth a look
    is_mask: bool = False  # whether its -inf looks meant
    constant_axes: tuple[int, ...] = ()

    @property
    def first_fault(self) -> Index | None:
        """The first NaN, or else the first inf that is no mask's."""
        kinds: list[Kind] = ["inf"] if self.is_mask else ["inf", "-inf"]
        infinite = min(
            (self.spots[kind].first for kind in kinds if kind in self.spots), default=None
        )
        return self.spots["nan"].first if "nan" in self.spots else infinite


def notes(source: Source, profile: TensorStats, *, only_faults: bool = False) -> Notes:
    shape, size = source.shape, source.size
    kinds: list[Kind] = []
    kinds += ["nan"] if profile.nans else []
    kinds += ["inf", "-inf"] if profile.infs else []
    has_pattern = not (only_faults or profile.masked or (profile.min == profile.max and not kinds))
    if has_pattern and size > profile.zeros >= size // max(shape, default=1):
        kinds.append("nonzero")
    spots = _spots(source, kinds) if kinds and shape else {}
    below = spots.get("-inf", BoundingBox())
    is_patterned = below.total == below.box_size or not all(below.sides or [True])
    is_common = below.total >= _MASK_SHARE * size or (
        is_patterned and below.total >= min(shape[-2:], default=0)
    )
    is_mask = "inf" not in spots and 1 < below.total < size and is_common
    return Notes(
        spots, is_mask, _constant_axes(source) if has_pattern and source.entries() is None else ()
    )


def _spots(source: Source, kinds: Sequence[Kind]) -> dict[Kind, BoundingBox]:
    shape = source.shape
    is_square = len(shape) > 1 and shape[-1] == shape[-2] >= _LEAST_TRIANGLE
    if (entries := source.entries()) is None:
        found = map_reduce.reduced(
            [source], functools.partial(_reduction, kinds, is_square), _gathered, _merge
        )
    else:
        found = [
            _listed(entries[0][_marked(np, kind, dtypes.widen(entries[1]))], shape, is_square)
            for kind in kinds
        ]
    return {kind: each for kind, each in zip(kinds, found, strict=True) if each.total}


def _marked(xp: Any, kind: Kind, values: Any) -> Any:
    if kind == "nonzero":
        return values != 0
    if kind == "nan":
        return xp.isnan(values)
    if xp.isdtype(values.dtype, "complex floating"):
        return xp.isinf(values) & ~xp.isnan(values) & (kind == "inf")
    return values == float(kind)


def _reduction(
    kinds: Sequence[Kind], is_square: bool, xp: Any, region: Region, arrays: Sequence[Any]
) -> list[Any]:
    """For each kind: its count, first offset, box and sides, as one row of integers."""
    rows = []
    for kind in kinds:
        marked = _marked(xp, kind, arrays[0])
        row = [xp.count_nonzero(marked), first_true(xp, marked)]
        if xp is np and not row[0]:  # Most blocks have none, and here that is known with no wait.
            rows.append(np.zeros(2 + 2 * len(region), int))
            continue
        ends, matrix = box_ends(xp, marked)
        row += ends
        if is_square:
            down, across = (
                xp.arange(p.start, p.stop, dtype=xp.int32, device=matrix.device)
                for p in region[-2:]
            )
            down = down[:, None]
            row += [
                xp.any(matrix & side) for side in (across < down, across == down, across > down)
            ]
        rows.append(xp.stack([xp.astype(xp.asarray(each), row[1].dtype) for each in row]))
    return rows


def _gathered(region: Region, rows: Sequence[Array]) -> list[BoundingBox]:
    def placed(local: Sequence[int]) -> Index:
        return tuple(part.start + n for part, n in zip(region, local, strict=True))

    found, end = [], 2 + 2 * len(region)
    for row in (each.tolist() for each in rows):
        first = nditer.unravel(row[1], nditer.region_shape(region))
        low, high = placed(row[2:end:2]), placed(row[3:end:2])
        found.append(BoundingBox(row[0], placed(first), low, high, tuple(map(bool, row[end:]))))
    return found


def _merge(parts: Sequence[list[BoundingBox]]) -> list[BoundingBox]:
    return [BoundingBox.merged(column) for column in zip(*filter(None, parts), strict=True)]


def _listed(flat: Array, shape: Shape, is_square: bool) -> BoundingBox:
    if not flat.size:
        return BoundingBox()
    axes = nditer.unravel_all(flat, shape)
    sides = (
        tuple(bool((np.sign(axes[-1] - axes[-2]) == n).any()) for n in (-1, 0, 1))
        if is_square
        else ()
    )
    low, high = (tuple(int(end(along)) for along in axes) for end in (np.min, np.max))
    return BoundingBox(flat.size, nditer.unravel(int(flat[0]), shape), low, high, sides)


def _constant_axes(source: Source) -> tuple[int, ...]:
    """A small block in the middle refutes most axes. The rest get a pass each."""
    shape, whole = source.shape, nditer.whole(source.shape)
    long_axes = [axis for axis, length in enumerate(shape) if length > 1]
    if len(long_axes) < 2:
        return ()
    probed = long_axes[-_MOST_PROBED_AXES:]
    middle = (slice((n - 1) // 2, (n - 1) // 2 + 1 + (k in probed)) for k, n in enumerate(shape))
    probe, found = dtypes.widen(np.asarray(source.read(tuple(middle)))), []
    for axis in long_axes:
        if _differs(np, (), [probe.take(0, axis), probe.take(-1, axis)])[0]:
            continue
        sides = [
            slice_source(source, (*whole[:axis], cut, *whole[axis + 1 :]))
            for cut in (slice(0, shape[axis] - 1), slice(1, shape[axis]))
        ]
        is_broadcast = source.strides and not source.strides[axis]
        if is_broadcast or not map_reduce.reduced(sides, _differs, _first, any, until=bool):
            found.append(axis)
    return tuple(found)


def _differs(xp: Any, region: Region, arrays: Sequence[Any]) -> list[Any]:
    left, right = arrays
    return [xp.any((left != right) & ((left == left) | (right == right)))]


def _first(region: Region, found: Sequence[Array]) -> bool:
    return bool(found[0])
