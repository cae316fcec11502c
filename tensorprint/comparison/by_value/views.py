"""The ways in which one tensor can hold another's values: a part of it, with its axes in another order."""

from __future__ import annotations

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from tensorprint import nditer
from tensorprint.dtypes import Array
from tensorprint.formatting import text
from tensorprint.nditer import Shape

_MOST_PERMUTED = 5  # axes: 120 orders
_MOST_PIECES, _MOST_INTERLEAVED = 16, 6  # that a fused tensor is cut into
_MOST_HEADS = 64


class View(NamedTuple):
    """First the cut, then the order. The cut takes `run` from each of `groups` equal stretches of an axis."""

    axis: int = 0
    run: range | None = None
    order: tuple[int, ...] | None = None
    groups: int = 1

    def indices(self, shape: Shape) -> Array:
        """Those that it takes along its axis."""
        taken = np.arange(shape[self.axis]).reshape(self.groups, -1)
        return (taken if self.run is None else taken[:, self.run.start : self.run.stop]).ravel()

    def result_shape(self, shape: Shape) -> Shape:
        if self.run is not None:
            shape = (*shape[: self.axis], self.groups * len(self.run), *shape[self.axis + 1 :])
        return shape if self.order is None else tuple(shape[axis] for axis in self.order)

    def apply(self, values: Array) -> Array:
        values = values if self.run is None else values.take(self.indices(values.shape), self.axis)
        return values if self.order is None else values.transpose(self.order)

    def overlaps(self, other: View, shape: Shape) -> bool:
        if self.run is None or other.run is None or self.axis != other.axis:
            return True
        return bool(
            np.intersect1d(self.indices(shape), other.indices(shape), assume_unique=True).size
        )

    def subscript(self) -> str:
        if self.run is None:
            return ""
        groups = f" of each of {self.groups} groups" * (self.groups > 1)
        return text.bracketed([*":" * self.axis, f"{self.run.start}:{self.run.stop}{groups}"])


WHOLE = View()


@functools.lru_cache(1024)
def axis_permutations(shape: Shape) -> tuple[View, ...]:
    """Those that move elements, with axes of length 1 left where they are."""
    long_axes = [axis for axis, length in enumerate(shape) if length > 1]
    views = []
    for moved in itertools.permutations(long_axes if len(long_axes) <= _MOST_PERMUTED else ()):
        places = dict(zip(long_axes, moved, strict=False))
        views.append(View(order=tuple(places.get(axis, axis) for axis in range(len(shape)))))
    return tuple(views[1:])


@functools.lru_cache(4096)
def fused_slices(shape: Shape, size: int, *, interleaved: bool = False) -> tuple[View, ...]:
    """The parts of that size that a fused tensor may be cut into: side by side, or head by head."""
    found, whole = [], math.prod(shape)
    for axis, length in enumerate(shape if 0 < size < whole else ()):
        width, rest = divmod(size * length, whole)
        step = math.gcd(width, length)
        if rest or (interleaved and (axis < len(shape) - 1 or length > step * _MOST_INTERLEAVED)):
            continue
        starts = (
            range(0, length - width + 1, step)
            if length <= step * _MOST_PIECES
            else (0, length - width)
        )
        counts = (
            [n for n in range(2, step + 1) if step % n == 0 and (n <= _MOST_HEADS or n == step)]
            if interleaved
            else [1]
        )
        found += [
            View(axis, range(start // n, (start + width) // n), None, n)
            for n in counts
            for start in starts
        ]
    return tuple(found)


@functools.lru_cache(4096)
def sample_indices(shape: Shape, view: View, count: int) -> Array:
    """Where in a tensor lie the same few row-major positions of any view of it that has this size."""
    seen = view.result_shape(shape)
    coordinates = nditer.unravel_all(nditer.scattered(math.prod(seen), count), seen)
    if view.order is not None:
        coordinates = [coordinates[view.order.index(axis)] for axis in range(len(shape))]
    if view.run is not None:
        coordinates[view.axis] = view.indices(shape)[coordinates[view.axis]]
    return nditer.ravel_all(coordinates, shape).reshape(-1)
