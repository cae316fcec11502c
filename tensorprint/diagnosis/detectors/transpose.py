"""Detect swapped axes, transposed tiles or heads, and memory that was read in another axis order."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from tensorprint.diagnosis.answers import Answer, Untested, combine_answers
from tensorprint.diagnosis.evidence import Evidence
from tensorprint.diagnosis.explanations.moves import AxisPermutation, Regrouping, Transpose
from tensorprint.diagnosis.fitting.index_maps import map_transpose
from tensorprint.diagnosis.fitting.moves import Guess, choose_move
from tensorprint.nditer import Shape

_TILE_SIDES = (2, 4, 8, 16, 32, 64, 128)
_MAX_HEADS = 128
_MAX_AXES_FOR_EVERY_ORDER = 5  # Five axes have 120 orders.
_MAX_MOVED_AXES = 8  # With more axes than five, one or two of this many of the last are moved.


def detect(evidence: Evidence) -> Answer:
    """Test the permutations of whole axes, and the usual regroupings of the last two axes."""
    shape = evidence.shape
    moves: list[AxisPermutation | Regrouping] = list(_list_axis_permutations(shape))
    if len(shape) >= 2:
        batch, (rows, columns) = math.prod(shape[:-2]), shape[-2:]
        moves += _list_tilings(batch, rows, columns)
        moves += _list_head_swaps(batch, rows, columns)
    answer = choose_move(
        evidence, (Guess("permuted", move, map_transpose(move.transpose)) for move in moves)
    )
    if len(evidence.long_axes) > _MAX_AXES_FOR_EVERY_ORDER:
        return combine_answers(answer, Untested.TOO_COSTLY)
    return answer


def list_axis_orders(shape: Shape) -> list[tuple[int, ...]]:
    """Return the orders of the axes that are worth trying, those that move the fewest axes first.

    Axes of length 1 stay where they are.
    """
    axes = [axis for axis, length in enumerate(shape) if length > 1]
    orders = set()
    for arrangement in _list_arrangements(axes):
        placed = dict(zip(axes, arrangement, strict=True))
        orders.add(tuple(placed.get(axis, axis) for axis in range(len(shape))))
    orders.discard(tuple(range(len(shape))))
    return sorted(orders, key=lambda order: (_count_moved_axes(order), order))


def transpose_into(shape: Shape, order: tuple[int, ...]) -> Transpose:
    """Return the transpose by `order` whose result has the given shape."""
    return Transpose(tuple(shape[order.index(axis)] for axis in range(len(shape))), order)


def _count_moved_axes(order: tuple[int, ...]) -> int:
    return sum(axis != position for position, axis in enumerate(order))


def _list_arrangements(axes: list[int]) -> Iterator[list[int]]:
    """Yield every order of a few axes.

    For many axes, yield only the reversal, the swaps of two axes, and the moves of one.
    """
    if len(axes) <= _MAX_AXES_FOR_EVERY_ORDER:
        yield from map(list, itertools.permutations(axes))
        return
    yield axes[::-1]
    for source, target in itertools.permutations(axes[-_MAX_MOVED_AXES:], 2):
        moved = [axis for axis in axes if axis != source]
        moved.insert(axes.index(target), source)
        yield moved
        yield [{source: target, target: source}.get(axis, axis) for axis in axes]


def _list_axis_permutations(shape: Shape) -> Iterator[AxisPermutation]:
    """Yield the permutations that keep the shape, and then those that need a reshape too."""
    with_reshape = []
    for order in list_axis_orders(shape):
        transpose = Transpose(shape, order)
        if transpose.result_shape == shape:
            yield AxisPermutation(transpose)
        else:
            with_reshape += [transpose, transpose_into(shape, order)]
    yield from map(AxisPermutation, with_reshape)


def _list_tilings(batch: int, rows: int, columns: int) -> Iterator[Regrouping]:
    """Yield four ways to mix up the square tiles of a matrix, for each tile size that fits."""
    for side in _TILE_SIDES:
        if rows % side or columns % side or side * side >= rows * columns:
            continue
        row_major = (batch, rows // side, side, columns // side, side)
        tile_major = (batch, rows // side, columns // side, side, side)
        yield Regrouping("within_tiles", side, _drop_unit_batch(row_major, (0, 1, 4, 3, 2)))
        yield Regrouping("tile_grid", side, _drop_unit_batch(row_major, (0, 3, 2, 1, 4)))
        yield Regrouping("stored_as_tiles", side, _drop_unit_batch(row_major, (0, 1, 3, 2, 4)))
        yield Regrouping("read_as_tiles", side, _drop_unit_batch(tile_major, (0, 1, 3, 2, 4)))


def _list_head_swaps(batch: int, rows: int, columns: int) -> Iterator[Regrouping]:
    """Yield the splits and merges of attention heads that leave out the transpose."""
    if rows == 1:
        return
    for heads in range(2, min(columns // 2, _MAX_HEADS) + 1):
        if columns % heads == 0:
            width = columns // heads
            for view in ((batch, rows, heads, width), (batch, heads, rows, width)):
                yield Regrouping("heads", heads, _drop_unit_batch(view, (0, 2, 1, 3)))


def _drop_unit_batch(view: Shape, order: tuple[int, ...]) -> Transpose:
    """Return the transpose, without its first axis if that has length 1."""
    if view[0] == 1:
        return Transpose(view[1:], tuple(axis - 1 for axis in order[1:]))
    return Transpose(view, order)
