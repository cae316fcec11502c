"""Index maps: for each position of actual, the position of expected that its value came from.

Flips, shifts, transposes, tilings and interleavings are all one kind of map, a `StridedMap`. So
one function evaluates any number of such guesses in a few array operations.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from tensorprint import nditer
from tensorprint.diagnosis.explanations.moves import BitXor, Transpose
from tensorprint.dtypes import Array
from tensorprint.nditer import Shape

NO_ORIGIN = -1  # for a position whose value came from outside expected


class Digit(NamedTuple):
    """One axis of a view of the tensor, which is one digit of a row-major position."""

    length: int
    actual_stride: int
    expected_stride: int
    sign: int = 1  # Index `i` of actual comes from index `sign * i + offset` of expected.
    offset: int = 0


class StridedMap(NamedTuple):
    """An index map that treats each axis of a view of the tensor separately."""

    digits: Sequence[Digit]
    wraps: bool = True  # If False, an index that leaves its axis has no origin.

    def __call__(self, positions: Array) -> Array:
        origins = np.zeros_like(positions)
        is_inside: Array | bool = True
        for length, actual_stride, expected_stride, sign, offset in self.digits:
            index = positions // actual_stride % length
            if offset:
                index = sign * index + offset
                if self.wraps:
                    index %= length
                else:
                    is_inside = is_inside & (index >= 0) & (index < length)
            origins += index * expected_stride
        return origins if self.wraps else np.where(is_inside, origins, NO_ORIGIN)


# A function from positions in actual to their origins in expected.
IndexMap: TypeAlias = StridedMap | Callable[[Array], Array]


def apply_maps(index_maps: Sequence[IndexMap], positions: Array) -> Array:
    """Return the origins of a few positions under many maps, with one row for each map."""
    strided = [index_map for index_map in index_maps if isinstance(index_map, StridedMap)]
    if len(strided) < len(index_maps):
        return np.array([index_map(positions) for index_map in index_maps])
    width = max(len(index_map.digits) for index_map in strided)
    padding = [Digit(length=1, actual_stride=1, expected_stride=0)] * width
    table = [
        number
        for index_map in strided
        for digit in [*index_map.digits, *padding][:width]
        for number in digit
    ]
    # Each field has the axes (map, digit, position).
    fields = np.array(table).reshape(len(strided), width, 1, -1).transpose(3, 0, 1, 2)
    length, actual_stride, expected_stride, sign, offset = fields
    index = positions // actual_stride % length * sign + offset
    wrapped = index % length
    wraps = np.array([index_map.wraps for index_map in strided])
    has_origin = wraps[:, None] | (index == wrapped).all(axis=1)
    return np.where(has_origin, (wrapped * expected_stride).sum(axis=1), NO_ORIGIN)


def map_flip(view: Shape, axes: Collection[int]) -> StridedMap:
    """Return the map of `np.flip(expected.reshape(view), axes)`."""
    digits = []
    for axis, (length, stride) in enumerate(zip(view, nditer.row_major_strides(view), strict=True)):
        if axis in axes:
            digits.append(Digit(length, stride, stride, sign=-1, offset=length - 1))
        elif length > 1:
            digits.append(Digit(length, stride, stride))
    return StridedMap(digits)


def map_shift(view: Shape, steps: Mapping[int, int], *, wraps: bool) -> StridedMap:
    """Return the map that moves `expected.reshape(view)` forward by a step count for each axis."""
    strides = nditer.row_major_strides(view)
    digits = [
        Digit(length, strides[axis], strides[axis], offset=-steps.get(axis, 0))
        for axis, length in enumerate(view)
        if length > 1
    ]
    return StridedMap(digits, wraps)


def map_transpose(transpose: Transpose) -> StridedMap:
    """Return the map of `expected.reshape(view).transpose(order)`."""
    view, order = transpose
    expected_strides = nditer.row_major_strides(view)
    digits = []
    actual_stride = 1
    for axis in reversed(order):
        if view[axis] > 1:
            digits.append(Digit(view[axis], actual_stride, expected_strides[axis]))
            actual_stride *= view[axis]
    return StridedMap(digits)


def map_slices(shape: Shape, axis: int, origins: Array) -> IndexMap:
    """Return the map of `np.take(expected, origins, axis)`. An origin may be `NO_ORIGIN`."""
    stride = nditer.row_major_strides(shape)[axis]

    def index_map(positions: Array) -> Array:
        index = positions // stride % shape[axis]
        origin = origins[index]
        return np.where(origin == NO_ORIGIN, NO_ORIGIN, positions + (origin - index) * stride)

    return index_map


def map_bit_xor(formula: BitXor) -> IndexMap:
    """Return the map that XORs shifted bits of a position into that position."""

    def index_map(positions: Array) -> Array:
        origins = positions ^ formula.constant
        for shift, mask in formula.masks.items():
            shifted = positions >> shift if shift >= 0 else positions << -shift
            origins ^= shifted & mask
        return origins

    return index_map


def split_axis(shape: Shape, axis: int, outer: int) -> tuple[int, int, int, int]:
    """Return a 4-D shape that splits `axis` into `outer` parts and merges the axes on each side."""
    return math.prod(shape[:axis]), outer, shape[axis] // outer, math.prod(shape[axis + 1 :])


def list_divisors(number: int) -> list[int]:
    """Return the divisors of a positive number in ascending order."""
    small = np.arange(1, math.isqrt(number) + 1)
    small = small[number % small == 0]
    return sorted({*small.tolist(), *(number // small).tolist()})
