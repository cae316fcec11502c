"""Axes swapped, or memory read in another axis order."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from tensorprint.diagnosis.answers import (
    REFUTED,
    TOO_COSTLY,
    Answer,
    together,
)
from tensorprint.diagnosis.evidence import (
    Evidence,
)
from tensorprint.diagnosis.fitting import words
from tensorprint.diagnosis.fitting.moves import (
    Move,
    best_move,
    transposed,
)
from tensorprint.nditer import Shape

_TILES = (2, 4, 8, 16, 32, 64, 128)
_MOST_HEADS = 128
_EVERY_ORDER_UP_TO = 5  # long axes, which have 120 orders
_MOST_MOVED_AXES = 8
_LAYOUT_NAMES = {
    (0, 2, 3, 1): " (NHWC for NCHW)",
    (0, 3, 1, 2): " (NCHW for NHWC)",
    (1, 0): " (column-major for row-major)",
}


def detect(evidence: Evidence) -> Answer:
    shape = evidence.shape
    answer = best_move(evidence, [*_whole_axes(shape), *_tiles(shape), *_heads(shape)])
    return together(
        answer, REFUTED if len(evidence.long_axes) <= _EVERY_ORDER_UP_TO else TOO_COSTLY
    )


def axis_orders(shape: Shape) -> Iterator[tuple[int, ...]]:
    """The orders worth trying, simplest first: all up to five long axes, else swaps and moves."""
    axes = [axis for axis, length in enumerate(shape) if length > 1]
    if len(axes) <= _EVERY_ORDER_UP_TO:
        arrangements = list(map(list, itertools.permutations(axes)))
    else:
        arrangements = [axes[::-1]]
        for left, right in itertools.permutations(axes[-_MOST_MOVED_AXES:], 2):
            moved = [axis for axis in axes if axis != left]
            moved.insert(axes.index(right), left)
            arrangements += [moved, [{left: right, right: left}.get(axis, axis) for axis in axes]]
    placements = (dict(zip(axes, each, strict=True)) for each in arrangements if each != axes)
    orders = {tuple(placed.get(axis, axis) for axis in range(len(shape))) for placed in placements}
    yield from sorted(orders, key=lambda order: (len(_displaced(order)), order))


def transposition(order: Sequence[int]) -> tuple[str, str]:
    """What an order does, in words and as a method call."""
    if len(moved := _displaced(order)) == 2:
        call = ".T" if len(order) == 2 else f".swapaxes({moved[0]}, {moved[1]})"
        return f"with {words.axes_text(moved)} swapped", call
    return "with its axes permuted", f".transpose{tuple(order)}"


def _displaced(order: Sequence[int]) -> list[int]:
    return [position for position, axis in enumerate(order) if position != axis]


def transposing(
    statement: str, code: str, view: Shape, order: Sequence[int], kind: str = "permuted"
) -> Move:
    facts = {"view": view, "axes": tuple(order)}
    return Move(kind, statement, f"actual ≈ {code}", transposed(view, order), facts)


def _whole_axes(shape: Shape) -> Iterator[Move]:
    relaid = []
    for order in axis_orders(shape):
        result, name = tuple(shape[axis] for axis in order), _LAYOUT_NAMES.get(order, "")
        change, call = transposition(order)
        if result == shape:
            yield transposing(f"actual is expected {change}", f"expected{call}", shape, order)
            continue
        view = tuple(shape[order.index(axis)] for axis in range(len(shape)))
        written, read = (
            f"actual was written in another axis order{name}",
            "expected's memory was read in another axis order",
        )
        relaid += [
            transposing(written, f"expected{call}.reshape{shape}", shape, order),
            transposing(read, f"expected.reshape{view}{call}", view, order),
        ]
    yield from relaid


def _regrouped(what: str, shape: Shape, view: Shape, order: tuple[int, ...]) -> Move:
    if view[0] == 1:  # Drop the batch axis that the tensor does not have.
        view, order = view[1:], tuple(axis - 1 for axis in order[1:])
    expression = f"expected.reshape{view}{transposition(order)[1]}.reshape{shape}"
    return transposing(what, expression, view, order)


def _tiles(shape: Shape) -> Iterator[Move]:
    if len(shape) < 2:
        return
    batch, rows, columns = math.prod(shape[:-2]), *shape[-2:]
    for tile in (t for t in _TILES if rows % t == columns % t == 0 and t * t < rows * columns):
        down, across, size = rows // tile, columns // tile, f"{tile} x {tile}"
        view = (batch, down, tile, across, tile)
        yield _regrouped(f"each {size} tile is transposed", shape, view, (0, 1, 4, 3, 2))
        yield _regrouped(f"the grid of {size} tiles is transposed", shape, view, (0, 3, 2, 1, 4))
        yield _regrouped(f"actual is stored tile by tile ({size})", shape, view, (0, 1, 3, 2, 4))
        tiled = (batch, down, across, tile, tile)
        yield _regrouped(
            f"row-major memory was read as {size} tiles", shape, tiled, (0, 1, 3, 2, 4)
        )


def _heads(shape: Shape) -> Iterator[Move]:
    """Groups of columns, such as attention heads, split or merged without the transpose."""
    if len(shape) < 2:
        return
    batch, rows, columns = math.prod(shape[:-2]), *shape[-2:]
    for heads in (
        n for n in range(2, min(columns // 2, _MOST_HEADS) + 1) if columns % n == 0 and rows > 1
    ):
        what, width = (
            f"the rows and {heads} groups of columns (heads?) are swapped",
            columns // heads,
        )
        yield _regrouped(what, shape, (batch, rows, heads, width), (0, 2, 1, 3))
        yield _regrouped(what, shape, (batch, heads, rows, width), (0, 2, 1, 3))
