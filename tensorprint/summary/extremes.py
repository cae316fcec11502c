"""Choosing the few elements that represent each block of a tensor in a picture.

A block keeps its minimum, its maximum, its largest mismatch, and one example each of NaN, inf, -inf
and masked elements. They are chosen within each region that is read, and then again among the
choices of all the regions.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from tensorprint import dtypes, nditer
from tensorprint.dtypes import Array
from tensorprint.nditer import Region, Shape
from tensorprint.summary.block_reduce import split_into_runs
from tensorprint.summary.picture import Elements


class Groups(Protocol):
    """Elements grouped by block. Each method returns flat offsets, at most one for each block."""

    def argmin(self, keys: Any) -> Any: ...

    def argmax(self, keys: Any) -> Any: ...

    def find(self, flags: Any) -> Any:
        """Return the offset of a flagged element of each block that has one."""


def choose_from_side(
    xp: Any, groups: Groups, values: Any, mask: Any
) -> tuple[list[Any], list[Any]]:
    """Return the offsets of the elements that each block of one tensor keeps.

    Also return a boolean array for each kind of special value: NaN, inf, -inf and masked. That list
    may be empty if there are none. `xp` is the array API namespace of `values`.
    """
    is_float = xp.isdtype(values.dtype, "real floating")
    if mask is None and xp is np:
        extremes = [groups.argmin(values), groups.argmax(values)]
        # Any NaN or infinity is among the extremes, so most regions need no more work.
        if all(np.isfinite(values.reshape(-1)[offsets]).all() for offsets in extremes):
            return extremes, []
    specials = []
    if is_float:
        specials = [xp.isnan(values), values == math.inf, values == -math.inf]
        lowest, highest = -math.inf, math.inf
    else:
        lowest, highest = xp.iinfo(values.dtype).min, xp.iinfo(values.dtype).max
    is_usable = xp.isfinite(values)
    if mask is not None:
        specials = [*(flags & ~mask for flags in specials), mask]
        is_usable &= ~mask
    extremes = [
        groups.argmin(xp.where(is_usable, values, highest)),
        groups.argmax(xp.where(is_usable, values, lowest)),
    ]
    return [*extremes, *map(groups.find, specials)], specials


def choose_offsets(groups: Groups, elements: Elements, keep_all_up_to: int) -> Array:
    """Return the ascending offsets of the elements that stand for their blocks.

    Of a kind of special value or mismatch that has at most `keep_all_up_to` elements, all are kept.
    """
    sides = [_to_orderable(side) for side in elements.values]
    chosen, specials = [], []
    for values, mask in zip(sides, elements.masks, strict=True):
        offsets, flags = choose_from_side(np, groups, values, mask)
        chosen += offsets
        specials += flags
    if elements.mismatches is not None and elements.mismatches.any():
        errors = _compute_errors(*elements.values)
        worst = groups.argmax(np.where(elements.mismatches, errors, -1))
        chosen.append(worst[elements.mismatches.reshape(-1)[worst]])
        specials.append(elements.mismatches)
    for flags in specials:
        if np.count_nonzero(flags) <= keep_all_up_to:
            chosen.append(np.flatnonzero(flags))
    return nditer.sorted_unique(*chosen)


def thin_out(elements: Elements, shape: Shape, block: Shape, keep_all_up_to: int) -> Elements:
    """Return, in row-major order, those of a list of elements that stand for their blocks."""
    assert elements.positions is not None
    ordered = elements.take(np.argsort(elements.positions, kind="stable"))
    assert ordered.positions is not None
    groups = _LabelledGroups(
        find_blocks(ordered.positions, shape, block), math.prod(nditer.grid_shape(shape, block))
    )
    return ordered.take(choose_offsets(groups, ordered, keep_all_up_to))


def find_blocks(positions: Array, shape: Shape, block: Shape) -> Array:
    """Return the row-major number of the block that holds each row-major position."""
    indices = nditer.unravel_all(positions, shape)
    block_indices = [index // step for index, step in zip(indices, block, strict=True)]
    return nditer.ravel_all(block_indices, nditer.grid_shape(shape, block))


class Tiling(NamedTuple):
    """A part of a region that divides evenly into pieces of the shape `piece`.

    Each piece is a whole block, or what the region holds of a block that its edge cuts through.
    """

    part: Region  # within the region
    origin: Sequence[int]  # the index, in the tensor, of the part's first element
    piece: Shape

    @classmethod
    def cover(cls, region: Region, block: Shape) -> Iterator[Tiling]:
        """Yield tilings that cover a region, whose edges may cut through blocks."""
        runs = map(split_into_runs, region, block)
        for combination in itertools.product(*runs):
            part = tuple(run for run, _ in combination)
            origin = [outer.start + inner.start for outer, inner in zip(region, part, strict=True)]
            yield cls(part, origin, tuple(step for _, step in combination))

    @property
    def grid(self) -> Shape:
        return nditer.grid_shape(nditer.region_shape(self.part), self.piece)

    def to_rows(self, xp: Any, array: Any) -> Any:
        """Return this part of a region's array as a contiguous matrix with a row for each piece."""
        lengths, grid_axes, piece_axes = list[int](), list[int](), list[int]()
        for count, step in zip(self.grid, self.piece, strict=True):
            for length, axes in ((count, grid_axes), (step, piece_axes)):
                # Leaving out axes of length 1 keeps the rank within every library's limit.
                if length > 1:
                    axes.append(len(lengths))
                    lengths.append(length)
        split = xp.reshape(array[self.part], tuple(lengths))
        flat = xp.reshape(xp.permute_dims(split, (*grid_axes, *piece_axes)), (-1,))
        return xp.reshape(flat, (-1, math.prod(self.piece)))

    def to_positions(self, offsets: Array, shape: Shape) -> Array:
        """Return the row-major positions, in the tensor, of flat offsets into `to_rows`."""
        rows, columns = np.divmod(offsets, math.prod(self.piece))
        pieces, within = (
            nditer.unravel_all(rows, self.grid),
            nditer.unravel_all(columns, self.piece),
        )
        indices = [
            self.origin[axis] + pieces[axis] * self.piece[axis] + within[axis]
            for axis in range(len(shape))
        ]
        return nditer.ravel_all(indices, shape)


class RowGroups:
    """The `Groups` of a matrix that has a row for each block, in any array library."""

    def __init__(self, xp: Any, matrix: Any) -> None:
        rows, columns = matrix.shape
        self._xp = xp
        self._row_starts = xp.arange(rows, device=matrix.device) * columns

    def argmin(self, keys: Any) -> Any:
        return self._row_starts + self._xp.argmin(keys, axis=1)

    def argmax(self, keys: Any) -> Any:
        return self._row_starts + self._xp.argmax(keys, axis=1)

    def find(self, flags: Any) -> Any:
        # A row with no flag gives its first element. That keeps the result's shape fixed, as
        # devices need, and `thin_out` drops the surplus.
        return self.argmax(self._xp.astype(flags, self._xp.uint8))


class _LabelledGroups:
    """The `Groups` of a flat list of elements, each labelled with the number of its block."""

    def __init__(self, labels: Array, block_count: int) -> None:
        self._labels, self._block_count = labels, block_count

    def argmin(self, keys: Array) -> Array:
        return self._find_best(np.minimum, keys)

    def argmax(self, keys: Array) -> Array:
        return self._find_best(np.maximum, keys)

    def find(self, flags: Array) -> Array:
        offsets = np.flatnonzero(flags)
        first = np.full(self._block_count, flags.size)
        np.minimum.at(first, self._labels[offsets], offsets)
        return first[first < flags.size]

    def _find_best(self, better: np.ufunc, keys: Array) -> Array:
        """Return the offset of each block's best key. `better` is np.minimum or np.maximum."""
        best = np.empty(self._block_count, keys.dtype)
        best[self._labels] = keys
        better.at(best, self._labels, keys)
        # As with NumPy's argmin and argmax, a NaN wins.
        return self.find((keys == best[self._labels]) | (keys != keys))


def _to_orderable(values: Array) -> Array:
    """Return real numbers in the same order as the values. Complex ones go by their magnitudes."""
    wide = dtypes.widen(values)
    if wide.dtype.kind == "c":
        return np.where(np.isnan(wide), np.nan, np.abs(wide))
    return wide.view(np.uint8) if wide.dtype.kind == "b" else wide


def _compute_errors(actual: Array, expected: Array) -> Array:
    """Return absolute errors that are good enough to rank mismatches. They may be inf or NaN."""
    actual, expected = dtypes.widen(actual), dtypes.widen(expected)
    common = np.result_type(actual, expected, np.float32)
    errors: Array = np.abs(np.subtract(actual, expected, dtype=common))
    return errors
