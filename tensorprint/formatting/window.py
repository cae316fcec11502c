"""Which cells of a tensor are shown, and reading just those."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorprint import nditer
from tensorprint.config import TensorPrintConfig
from tensorprint.descriptor import checked_index, checked_position
from tensorprint.dtypes import Array
from tensorprint.errors import BadIndexError, BadTypeError, BadValueError
from tensorprint.formatting.axes import Axes
from tensorprint.formatting.text import bracketed, count
from tensorprint.nditer import Region, Shape, Shown
from tensorprint.sources.base import Source, masked, split_mask

MAX_CELLS = 10**9
_PIECE_CELLS = 2**16  # formatted at a time: it stays in the processor's cache
_KEPT_CELLS = 2**21  # up to this many, the cells are read once and kept


class Axis(NamedTuple):
    """The indices that are chosen along one axis. An integer index leaves an axis not `kept`."""

    indices: range
    kept: bool = True
    in_source: bool = True  # False for np.newaxis and for the padding of ranks 0 and 1


_EXTRA_AXIS = Axis(range(1), in_source=False)


def chosen_axes(shape: Shape, at: Any) -> list[Axis]:
    """The axes that NumPy basic indexing would choose."""
    entries = list(at) if isinstance(at, tuple) else [at]
    ellipses = [position for position, entry in enumerate(entries) if entry is ...]
    used = sum(entry is not None and entry is not ... for entry in entries)
    if len(ellipses) > 1:
        raise BadIndexError("at= has more than one '...'; keep one")
    if used > len(shape):
        raise BadIndexError(
            f"at= has {used} indices, but shape {list(shape)} has {len(shape)} axes"
        )
    place = ellipses[0] if ellipses else len(entries)
    entries[place : place + 1] = [slice(None)] * (len(shape) - used)
    axes, axis = [], 0
    for entry in entries:
        if entry is None:
            axes.append(_EXTRA_AXIS)
        else:
            axes.append(_chosen_axis(entry, axis, shape))
            axis += 1
    return axes


def _chosen_axis(entry: Any, axis: int, shape: Shape) -> Axis:
    try:
        if isinstance(entry, slice):
            if entry.step == 0:
                raise BadValueError(f"at= has a step of 0 on axis {axis}; use 1 for every index")
            return Axis(range(shape[axis])[entry])
        if isinstance(entry, bool):
            raise TypeError
        position = checked_position(operator.index(entry), axis, shape)
    except TypeError:
        raise BadTypeError(
            f"at= takes integers, slices and '...', as in np.s_[2, 60:70], not {entry!r}"
        ) from None
    return Axis(range(position, position + 1), kept=False)


class Window:
    """The shown cells of a tensor, as slices of rows and columns."""

    def __init__(
        self,
        source: Source,
        config: TensorPrintConfig,
        at: Any = None,
        around: Any = None,
        own_names: bool = False,
    ) -> None:
        if at is not None and around is not None:
            raise BadValueError("at= and around= both choose a window; give one of them")
        shape = source.shape
        self.source, self.is_chosen = source, at is not None or around is not None
        self.axes = axes = Axes.of(shape, config, source.dims)
        # A tensor's own names serve for choosing, but print_tensor's text is fixed without dims=.
        self.spelled = bracketed if config.dims is None and not own_names else axes.spelled
        at, around = axes.positional(at, "at", slice(None)), axes.positional(around, "around", 0)
        self._centre = None if around is None else checked_index(around, shape)
        if self._centre is not None:
            at = tuple(slice(None) if k in axes.drawn else n for k, n in enumerate(self._centre))
        self._axes = chosen_axes(shape, at) if self.is_chosen else [Axis(range(n)) for n in shape]
        self.rank = sum(axis.kept for axis in self._axes)
        self._axes[:0] = [_EXTRA_AXIS] * (2 - self.rank)
        self._real = [position for position, axis in enumerate(self._axes) if axis.in_source]
        kept = [position for position, axis in enumerate(self._axes) if axis.kept]
        drawn = kept[-2:] if axes.plane is None else [self._real[axis] for axis in axes.plane]
        if not set(drawn) <= set(kept):
            raise BadIndexError(
                "at= picks one index of an axis that plane= is to show; give a slice"
            )
        self._row_axis, self._col_axis = drawn
        self._outer = [position for position in kept if position not in drawn]
        self._order = np.argsort(
            [(*drawn, p).index(p) - 3 * (p not in drawn) for p in self._real], kind="stable"
        )
        self._outer_shape = tuple(len(self._axes[position].indices) for position in self._outer)
        self.slices = Shown.edges(math.prod(self._outer_shape), config.slice_limit)
        self.rows = self._shown(self._row_axis, config.row_limit)
        self.cols = self._shown(self._col_axis, config.col_limit)
        self._kept: Array | None = None

    @property
    def shape(self) -> Shape:
        return (self.slices.size, self.rows.size, self.cols.size)

    def limit_columns(self, limit: int) -> None:
        """Show fewer columns, out of those that were read if any were."""
        before = self.cols
        self.cols = self._shown(self._col_axis, min(limit, before.size))
        if self._kept is not None:
            start, head, tail = self.cols.head.start - before.head.start, *map(len, self.cols[:2])
            self._kept = self._kept[
                ..., np.r_[start : start + head, before.size - tail : before.size]
            ]

    def row_index(self, nth: int) -> int:
        return self._axes[self._row_axis].indices[self.rows.position(nth)]

    def col_index(self, nth: int) -> int:
        return self._axes[self._col_axis].indices[self.cols.position(nth)]

    def slice_label(self, nth: int) -> str:
        """The index that gives the nth shown slice: `[2, 60:70, :]`."""
        outer = (
            nditer.unravel(self.slices.position(nth), self._outer_shape) if self.slices.size else ()
        )
        fixed = dict(zip(self._outer, outer, strict=False))
        lengths = iter(self.source.shape)
        entries = []
        for position, (indices, kept, in_source) in enumerate(self._axes):
            if in_source:
                length = next(lengths)
                if self._centre is not None and kept:
                    indices = (self.rows if position == self._row_axis else self.cols).head
                single = position in fixed or not kept
                entries.append(
                    indices[fixed.get(position, 0)] if single else slice_text(indices, length)
                )
        return self.spelled(entries)

    def row_places(self, nth_slice: int, nth_row: int) -> list[int | range]:
        """The index that gives a shown row, with all its chosen columns."""
        outer = nditer.unravel(self.slices.position(nth_slice), self._outer_shape)
        fixed = dict(zip(self._outer, outer, strict=True)) | {
            self._row_axis: self.rows.position(nth_row)
        }
        chosen = [(position, self._axes[position].indices) for position in self._real]
        return [each if p == self._col_axis else each[fixed.get(p, 0)] for p, each in chosen]

    @property
    def extent(self) -> Shape:
        """The slices, rows and columns that there are to choose from."""
        return (
            math.prod(self._outer_shape),
            *(len(self._axes[p].indices) for p in (self._row_axis, self._col_axis)),
        )

    def pieces(self) -> Iterator[tuple[Region, Array]]:
        """The shown cells in reading order, in bounded parts, each with its place in `shape`."""
        cells = math.prod(self.shape)
        if cells > MAX_CELLS:
            raise BadValueError(
                f"that would show {count(cells)} cells, and the limit is {count(MAX_CELLS)};"
                " set limits, or choose a window with at="
            )
        if self._kept is None and cells <= _KEPT_CELLS:
            self._kept = self._read(nditer.whole(self.shape))
        for part in nditer.row_major_blocks(self.shape, _PIECE_CELLS):
            yield part, self._read(part) if self._kept is None else self._kept[part]

    def _shown(self, position: int, limit: int | None) -> Shown:
        indices, _, in_source = self._axes[position]
        if self._centre is not None and in_source:
            return Shown.around(len(indices), limit, self._centre[self._real.index(position)])
        return Shown.edges(len(indices), limit)

    def _read(self, part: Region) -> Array:
        row_runs, col_runs = self.rows.runs(part[1]), self.cols.runs(part[2])
        outer = [
            box for run in self.slices.runs(part[0]) for box in nditer.boxes(self._outer_shape, run)
        ]
        choices = [
            self._indices(box, rows, cols)
            for box in outer
            for rows in row_runs
            for cols in col_runs
        ]
        found = self.source.read_many([tuple(map(_ascending, choice)) for choice in choices])
        values = np.empty(nditer.region_shape(part), found[0].dtype)
        is_masked = any(type(each) is not np.ndarray for each in found)
        mask = np.zeros(values.shape, bool) if is_masked else None
        pending = zip(choices, found, strict=True)
        for slices in _places([math.prod(nditer.region_shape(box)) for box in outer]):
            for rows in _places(list(map(len, row_runs))):
                for cols in _places(list(map(len, col_runs))):
                    choice, piece = next(pending)
                    piece = _as_chosen(piece, choice).transpose(self._order)
                    target = values[slices, rows, cols]
                    target[...] = np.asarray(piece).reshape(target.shape)
                    if mask is not None:
                        hidden = split_mask(piece)[1]
                        mask[slices, rows, cols] = (
                            False if hidden is None else hidden.reshape(target.shape)
                        )
        return values if mask is None else masked(values, mask)

    def _indices(self, box: Region, rows: range, cols: range) -> list[range]:
        parts = dict(zip(self._outer, box, strict=True))
        parts[self._row_axis] = slice(rows.start, rows.stop)
        parts[self._col_axis] = slice(cols.start, cols.stop)
        return [
            axis.indices[parts[position]] if axis.kept else axis.indices
            for position, axis in enumerate(self._axes)
            if axis.in_source
        ]


def read_at(source: Source, at: Any) -> Array:
    """What NumPy basic indexing would give."""
    axes = chosen_axes(source.shape, at)
    shape = [len(axis.indices) for axis in axes if axis.kept]
    if 0 in shape:
        return np.empty(shape, source.dtype)
    choice = [axis.indices for axis in axes if axis.in_source]
    return _as_chosen(source.read(tuple(map(_ascending, choice))), choice).reshape(shape)


def slice_text(indices: range, length: int) -> str:
    """`indices` of an axis as one would write the slice."""
    first, end = (0, length) if indices.step > 0 else (length - 1, -1)
    start = "" if indices.start == first else indices.start
    stop = "" if indices.stop == end else indices.stop
    if indices.step == 1:
        return ":" if start == stop == "" else f"{indices.start}:{indices.stop}"
    return f"{start}:{stop}:{indices.step}"


def _ascending(indices: range) -> slice:
    low, high = sorted((indices[0], indices[-1]))
    return slice(low, high + 1, abs(indices.step) if high > low else 1)


def _as_chosen(piece: Array, choice: Sequence[range]) -> Array:
    """A piece that was read in ascending order, turned round where the steps are negative."""
    if all(indices.step > 0 for indices in choice):
        return piece
    return piece[tuple(slice(None, None, 1 if indices.step > 0 else -1) for indices in choice)]


def _places(lengths: Sequence[int]) -> Iterator[slice]:
    start = 0
    for length in lengths:
        yield slice(start, start + length)
        start += length
