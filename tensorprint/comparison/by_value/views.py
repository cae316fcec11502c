"""The ways in which one tensor can hold another's values: as a slice, or with permuted axes."""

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

# These limits keep the number of views that are tried for one tensor in the hundreds.
_MAX_PERMUTED_AXES = 5  # which gives 120 orders
_MAX_SLICES = 16  # If an axis would split into more, only its two ends are tried.
_MAX_INTERLEAVED_SLICES = 6
_MAX_HEADS = 64


class View(NamedTuple):
    """A slice of a tensor along one axis, followed by a permutation of its axes.

    The axis is split into `groups` equal groups, such as attention heads, and the indices `run` are
    taken from each. A `run` of None takes everything, and an `order` of None permutes nothing.
    """

    axis: int = 0
    run: range | None = None
    order: tuple[int, ...] | None = None
    groups: int = 1

    def indices(self, shape: Shape) -> Array:
        """Return the indices that the slice takes along its axis, in a tensor of this shape."""
        taken = np.arange(shape[self.axis]).reshape(self.groups, -1)
        return (taken if self.run is None else taken[:, self.run.start : self.run.stop]).ravel()

    def result_shape(self, shape: Shape) -> Shape:
        """Return the shape that this view gives to a tensor of shape `shape`."""
        if self.run is not None:
            shape = (*shape[: self.axis], self.groups * len(self.run), *shape[self.axis + 1 :])
        return shape if self.order is None else tuple(shape[axis] for axis in self.order)

    def apply(self, values: Array) -> Array:
        """Slice and permute an array."""
        if self.run is not None:
            values = values.take(self.indices(values.shape), self.axis)
        return values if self.order is None else values.transpose(self.order)

    def overlaps(self, other: View, shape: Shape) -> bool:
        """Return whether two views of a tensor of this shape have an element in common."""
        if self.run is None or other.run is None or self.axis != other.axis:
            return True
        common = np.intersect1d(self.indices(shape), other.indices(shape), assume_unique=True)
        return bool(common.size)

    def subscript(self) -> str:
        """Return the slice as it is written after a name, such as "[:, 0:64]"; "" if there is none."""
        if self.run is None:
            return ""
        bounds = f"{self.run.start}:{self.run.stop}"
        if self.groups > 1:
            bounds += f" of each of {self.groups} groups"
        return text.format_bracketed([":"] * self.axis + [bounds])


WHOLE = View()


@functools.lru_cache(1024)
def axis_permutations(shape: Shape) -> tuple[View, ...]:
    """Return each permutation of the axes that moves elements. Axes of length 1 stay in place."""
    long_axes = [axis for axis, length in enumerate(shape) if length > 1]
    if len(long_axes) > _MAX_PERMUTED_AXES:
        return ()
    views = []
    for permuted in itertools.permutations(long_axes):
        moves = dict(zip(long_axes, permuted, strict=True))
        views.append(View(order=tuple(moves.get(axis, axis) for axis in range(len(shape)))))
    return tuple(views[1:])  # The first is the identity.


@functools.lru_cache(4096)
def fused_slices(shape: Shape, size: int, *, interleaved: bool = False) -> tuple[View, ...]:
    """Return the slices of `size` elements that a fused tensor of this shape may consist of.

    They lie side by side along any axis, or, if `interleaved`, head by head along the last.
    """
    total = math.prod(shape)
    if not 0 < size < total:
        return ()
    views = []
    for axis, length in enumerate(shape):
        width, remainder = divmod(size * length, total)
        if remainder:
            continue
        # The slices may differ in width, as q does from k and v, but share a common divisor.
        step = math.gcd(width, length)
        group_counts = [1]
        if interleaved:
            if axis < len(shape) - 1 or length > step * _MAX_INTERLEAVED_SLICES:
                continue
            divisors = (count for count in range(2, step + 1) if step % count == 0)
            group_counts = [count for count in divisors if count <= _MAX_HEADS or count == step]
        starts = [0, length - width]
        if length <= step * _MAX_SLICES:
            starts = list(range(0, length - width + 1, step))
        views += [
            View(axis, range(start // groups, (start + width) // groups), None, groups)
            for groups in group_counts
            for start in starts
        ]
    return tuple(views)


@functools.lru_cache(4096)
def sample_indices(shape: Shape, view: View, count: int) -> Array:
    """Return the flat indices, in the tensor, of a fixed sample of `count` elements of a view.

    Views of equal size sample corresponding elements.
    """
    view_shape = view.result_shape(shape)
    coordinates = nditer.unravel_all(
        nditer.sample_positions(math.prod(view_shape), count), view_shape
    )
    if view.order is not None:
        coordinates = [coordinates[view.order.index(axis)] for axis in range(len(shape))]
    if view.run is not None:
        coordinates[view.axis] = view.indices(shape)[coordinates[view.axis]]
    return nditer.ravel_all(coordinates, shape).reshape(-1)
