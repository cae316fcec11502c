"""Choosing which cells of a tensor are shown, and reading only those."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorprint import nditer
from tensorprint.config import TensorPrintConfig
from tensorprint.descriptor import normalize_index, normalize_position
from tensorprint.dtypes import Array
from tensorprint.errors import BadIndexError, BadTypeError, BadValueError
from tensorprint.formatting import text
from tensorprint.formatting.axes import Axes
from tensorprint.nditer import Region, Shape, Shown
from tensorprint.sources.base import Source, apply_mask, split_mask

MAX_CELLS = 10**9
_BLOCK_CELLS = 2**16  # This many are formatted at a time, which stays in the processor's cache.
_CACHED_CELLS = 2**21  # Up to this many, the cells are read once and kept.


class AxisSelection(NamedTuple):
    """The indices that basic indexing selects along one axis."""

    indices: range
    is_kept: bool = True  # False for an integer index, which removes the axis
    in_source: bool = True  # False for np.newaxis and for the padding of ranks 0 and 1


_NEW_AXIS = AxisSelection(range(1), in_source=False)


def select_axes(shape: Shape, at: Any) -> list[AxisSelection]:
    """Return what NumPy's basic indexing with `at` would select along each axis."""
    entries = list(at) if isinstance(at, tuple) else [at]
    ellipses = [position for position, entry in enumerate(entries) if entry is ...]
    indexed = sum(entry is not None and entry is not ... for entry in entries)
    if len(ellipses) > 1:
        raise BadIndexError("at= has more than one '...'; keep one")
    if indexed > len(shape):
        raise BadIndexError(
            f"at= has {indexed} indices, but shape {list(shape)} has {len(shape)} axes"
        )
    ellipsis = ellipses[0] if ellipses else len(entries)
    entries[ellipsis : ellipsis + 1] = [slice(None)] * (len(shape) - indexed)
    axes = iter(range(len(shape)))
    return [
        _NEW_AXIS if entry is None else _select_axis(entry, next(axes), shape) for entry in entries
    ]


def _select_axis(entry: Any, axis: int, shape: Shape) -> AxisSelection:
    try:
        if isinstance(entry, slice):
            if entry.step == 0:
                raise BadValueError(f"at= has a step of 0 on axis {axis}; use 1 for every index")
            return AxisSelection(range(shape[axis])[entry])
        if isinstance(entry, bool):
            raise TypeError
        position = normalize_position(operator.index(entry), axis, shape)
    except TypeError:
        raise BadTypeError(
            f"at= takes integers, slices and '...', as in np.s_[2, 60:70], not {entry!r}"
        ) from None
    return AxisSelection(range(position, position + 1), is_kept=False)


class Window:
    """The shown cells of a tensor, arranged as slices of rows and columns.

    `at` selects a part of the tensor by basic indexing, and `around` the slice that holds one
    element. The limits of `config` then decide which `slices`, `rows` and `cols` of it are shown.

    With `own_names`, printed indices use the tensor's own names for its axes. With
    `skip_unit_axes`, axes of length 1 are passed over when the rows and columns are chosen.
    """

    def __init__(
        self,
        source: Source,
        config: TensorPrintConfig,
        at: Any = None,
        around: Any = None,
        *,
        own_names: bool = False,
        skip_unit_axes: bool = False,
    ) -> None:
        if at is not None and around is not None:
            raise BadValueError("at= and around= both choose a window; give one of them")
        shape = source.shape
        self.source = source
        self.is_chosen = at is not None or around is not None
        self.axes = axes = Axes.of(shape, config, source.dims)
        # A tensor's own names can always index it, but print_tensor prints only those of dims=.
        self.format_index = (
            axes.format_index if own_names or config.dims is not None else text.format_bracketed
        )
        at = axes.to_positional(at, "at", slice(None))
        around = axes.to_positional(around, "around", 0)
        self._center = None if around is None else normalize_index(around, shape)
        if self._center is not None:
            drawn = axes.skip_unit_axes().drawn if skip_unit_axes else axes.drawn
            at = tuple(slice(None) if axis in drawn else n for axis, n in enumerate(self._center))

        # A "place" is a position in `_selections`. It can differ from the tensor's axis number,
        # since np.newaxis adds entries, and so does padding a scalar or a vector to a matrix.
        self._selections = select_axes(shape, ... if at is None else at)
        self.rank = sum(selection.is_kept for selection in self._selections)
        self._selections[:0] = [_NEW_AXIS] * max(2 - self.rank, 0)
        self._source_places = [
            place for place, selection in enumerate(self._selections) if selection.in_source
        ]
        kept = [place for place, selection in enumerate(self._selections) if selection.is_kept]
        self._row_place, self._col_place = plane = self._choose_plane(kept, skip_unit_axes)
        self._outer_places = [place for place in kept if place not in plane]
        self._outer_shape = tuple(len(self._selections[p].indices) for p in self._outer_places)
        # The source's axes in the order in which they are shown: the outer ones, rows, columns.
        ranks = [plane.index(place) if place in plane else -1 for place in self._source_places]
        self._axis_order = sorted(range(len(shape)), key=ranks.__getitem__)
        self.set_limits(config.slice_limit, config.row_limit, config.col_limit)

    @property
    def shape(self) -> Shape:
        """The numbers of slices, rows and columns that are shown."""
        return (self.slices.size, self.rows.size, self.cols.size)

    @property
    def extent(self) -> Shape:
        """The numbers of slices, rows and columns before any limit."""
        rows, columns = self._selections[self._row_place], self._selections[self._col_place]
        return (math.prod(self._outer_shape), len(rows.indices), len(columns.indices))

    @property
    def center_column(self) -> int | None:
        """The column that `around` asked for, if any."""
        return self._find_center(self._col_place)

    @property
    def has_row_axis(self) -> bool:
        """Whether the rows run along an axis of the tensor that is longer than 1."""
        return self._source_length(self._row_place) > 1

    def set_limits(self, slices: int | None, rows: int | None, columns: int | None) -> None:
        """Show at most this many slices, rows and columns. None means all."""
        self.slices = Shown.edges(math.prod(self._outer_shape), slices)
        self.rows = self._choose_shown(self._row_place, rows)
        self.cols = self._choose_shown(self._col_place, columns)
        self._cache: Array | None = None

    def limit_columns(self, limit: int) -> None:
        """Show fewer columns. Cells that were already read are not read again."""
        before = self.cols
        self.cols = self._choose_shown(self._col_place, min(limit, before.size))
        if self._cache is not None:
            start = self.cols.head.start - before.head.start
            head = np.arange(start, start + len(self.cols.head))
            tail = np.arange(before.size - len(self.cols.tail), before.size)
            self._cache = self._cache[..., np.concatenate([head, tail])]

    def row_index(self, nth: int) -> int:
        """Return the tensor's own index of the nth shown row."""
        return self._selections[self._row_place].indices[self.rows.position(nth)]

    def col_index(self, nth: int) -> int:
        """Return the tensor's own index of the nth shown column."""
        return self._selections[self._col_place].indices[self.cols.position(nth)]

    def format_slice_index(self, nth: int, columns: slice = slice(None)) -> str:
        """Return the index that gives the nth shown slice, as in `[2, 60:70, :]`.

        Around an element, the index covers only the shown rows, and the part `columns` of the
        shown columns.
        """
        outer = self._unravel_slice(nth)
        entries: list[int | str] = []
        for place, length in zip(self._source_places, self.source.shape, strict=True):
            indices, is_kept, _ = self._selections[place]
            if place in outer or not is_kept:
                entries.append(indices[outer.get(place, 0)])
                continue
            if self._center is not None:
                indices = self.rows.head if place == self._row_place else self.cols.head[columns]
            entries.append(format_slice_of_axis(indices, length))
        return self.format_index(entries)

    def locate_row(self, nth_slice: int, nth_row: int) -> list[int | range]:
        """Return the index of a shown row: an int for each axis, but a range for the columns."""
        fixed = self._unravel_slice(nth_slice) | {self._row_place: self.rows.position(nth_row)}
        index: list[int | range] = []
        for place in self._source_places:
            indices = self._selections[place].indices
            index.append(indices if place == self._col_place else indices[fixed.get(place, 0)])
        return index

    def read(self) -> Array:
        """Return all the shown cells, as an array of shape `self.shape`."""
        if self._cache is None:
            self._check_size()
            self._cache = self._read_block(nditer.full_region(self.shape))
        return self._cache

    def read_blocks(self) -> Iterator[tuple[Region, Array]]:
        """Yield the shown cells in reading order, in blocks, each with its region of `self.shape`."""
        self._check_size()
        is_cached = self._cache is not None or math.prod(self.shape) <= _CACHED_CELLS
        for block in nditer.row_major_blocks(self.shape, _BLOCK_CELLS):
            yield block, self.read()[block] if is_cached else self._read_block(block)

    def _choose_plane(self, kept: list[int], skip_unit_axes: bool) -> tuple[int, int]:
        """Return the positions in `_selections` of the row axis and of the column axis."""
        if self.axes.plane is not None:
            rows, columns = (self._source_places[axis] for axis in self.axes.plane)
            if rows not in kept or columns not in kept:
                raise BadIndexError(
                    "at= picks one index of an axis that plane= is to show; give a slice"
                )
            return rows, columns
        if skip_unit_axes:
            kept = sorted(kept, key=lambda place: self._source_length(place) > 1)
        return kept[-2], kept[-1]

    def _source_length(self, place: int) -> int:
        """Return the tensor's length along the axis of `_selections[place]`; 1 for a new axis."""
        if place not in self._source_places:
            return 1
        return self.source.shape[self._source_places.index(place)]

    def _find_center(self, place: int) -> int | None:
        """Return the index that `around` gave for the axis of `_selections[place]`, if any."""
        if self._center is None or place not in self._source_places:
            return None
        return self._center[self._source_places.index(place)]

    def _choose_shown(self, place: int, limit: int | None) -> Shown:
        length, center = len(self._selections[place].indices), self._find_center(place)
        return Shown.edges(length, limit) if center is None else Shown.around(length, limit, center)

    def _unravel_slice(self, nth: int) -> dict[int, int]:
        """Return the nth shown slice's position along each outer axis, by the axis's place."""
        if not self.slices.size:
            return {}
        positions = nditer.unravel(self.slices.position(nth), self._outer_shape)
        return dict(zip(self._outer_places, positions, strict=True))

    def _check_size(self) -> None:
        if (cells := math.prod(self.shape)) > MAX_CELLS:
            raise BadValueError(
                f"that would show {text.format_count(cells)} cells, and the limit is"
                f" {text.format_count(MAX_CELLS)}; set limits, or choose a window with at="
            )

    def _read_block(self, block: Region) -> Array:
        """Read a region of the shown cells, from the few boxes of the tensor that hold them."""
        row_runs, col_runs = self.rows.runs(block[1]), self.cols.runs(block[2])
        slice_runs = self.slices.runs(block[0])
        outer_boxes = [
            box for run in slice_runs for box in nditer.split_range(self._outer_shape, run)
        ]
        boxes = [
            self._select_box(outer, rows, cols)
            for outer in outer_boxes
            for rows in row_runs
            for cols in col_runs
        ]
        targets = [
            (slices, rows, cols)
            for slices in _consecutive_slices(
                [math.prod(nditer.region_shape(b)) for b in outer_boxes]
            )
            for rows in _consecutive_slices(list(map(len, row_runs)))
            for cols in _consecutive_slices(list(map(len, col_runs)))
        ]
        pieces = self.source.read_many([tuple(map(_to_ascending_slice, box)) for box in boxes])
        values = np.empty(nditer.region_shape(block), pieces[0].dtype)
        is_masked = any(type(piece) is not np.ndarray for piece in pieces)
        mask = np.zeros(values.shape, bool) if is_masked else None
        for box, target, piece in zip(boxes, targets, pieces, strict=True):
            data, hidden = split_mask(_restore_direction(piece, box).transpose(self._axis_order))
            target_shape = values[target].shape
            values[target] = data.reshape(target_shape)
            if mask is not None and hidden is not None:
                mask[target] = hidden.reshape(target_shape)
        return values if mask is None else apply_mask(values, mask)

    def _select_box(self, outer: Region, rows: range, cols: range) -> list[range]:
        """Return the tensor's indices along each axis, for a box of slices, rows and columns."""
        parts = dict(zip(self._outer_places, outer, strict=True))
        parts[self._row_place] = slice(rows.start, rows.stop)
        parts[self._col_place] = slice(cols.start, cols.stop)
        return [
            self._selections[place].indices[parts.get(place, slice(None))]
            for place in self._source_places
        ]


def read_at(source: Source, at: Any) -> Array:
    """Read what NumPy's basic indexing with `at` would give."""
    selections = select_axes(source.shape, at)
    shape = [len(selection.indices) for selection in selections if selection.is_kept]
    if 0 in shape:
        return np.empty(shape, source.dtype)
    box = [selection.indices for selection in selections if selection.in_source]
    return _restore_direction(source.read(tuple(map(_to_ascending_slice, box))), box).reshape(shape)


def format_slice_of_axis(indices: range, length: int) -> str:
    """Return the slice that selects `indices` of an axis of `length`, as one would write it."""
    first, end = (0, length) if indices.step > 0 else (length - 1, -1)
    start = "" if indices.start == first else indices.start
    stop = "" if indices.stop == end else indices.stop
    if indices.step == 1:
        return ":" if start == stop == "" else f"{indices.start}:{indices.stop}"
    return f"{start}:{stop}:{indices.step}"


def _to_ascending_slice(indices: range) -> slice:
    low, high = sorted((indices[0], indices[-1]))
    return slice(low, high + 1, abs(indices.step) if high > low else 1)


def _restore_direction(piece: Array, box: Sequence[range]) -> Array:
    """Reverse the axes of a piece that was read in ascending order, where the step is negative."""
    if all(indices.step > 0 for indices in box):
        return piece
    return piece[tuple(slice(None, None, 1 if indices.step > 0 else -1) for indices in box)]


def _consecutive_slices(lengths: Sequence[int]) -> Iterator[slice]:
    start = 0
    for length in lengths:
        yield slice(start, start + length)
        start += length
