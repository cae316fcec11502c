"""Where a tensor's elements lie in memory: its dtype, lengths and strides."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Iterable
from typing import Any, SupportsIndex

import numpy as np

from tensorprint.dtypes import Array, DType, parse_dtype
from tensorprint.errors import BadIndexError, BadTypeError, BadValueError, first_line
from tensorprint.nditer import Index, Shape, row_major_strides

MAX_RANK = 64  # NumPy's own limit.


def to_integers(name: str, values: Iterable[SupportsIndex]) -> tuple[int, ...]:
    """Return `values` as a tuple of ints. `name` is the argument's name, for the error message."""
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        raise BadTypeError(f"{name} must be a sequence of integers, not {values!r}") from None


def normalize_position(position: int, axis: int, shape: Shape) -> int:
    """Check a position along `axis`, and return it with a negative one counted from the end."""
    length = shape[axis]
    if not -length <= position < length:
        advice = f"use {-length} to {length - 1}" if length else "that axis is empty"
        raise BadIndexError(
            f"index {position} is out of range for axis {axis} of shape {list(shape)}; {advice}"
        )
    return position % length


def normalize_index(index: Iterable[SupportsIndex] | SupportsIndex, shape: Shape) -> Index:
    """Check the index of one element, and return it with no negative entries."""
    is_single = not isinstance(index, Iterable) or getattr(index, "ndim", 1) == 0
    entries: Any = [index] if is_single else index
    positions = to_integers("an index", entries)
    if len(positions) != len(shape):
        raise BadIndexError(
            f"index {list(positions)} does not name one element of shape {list(shape)};"
            f" give {len(shape)} integers"
        )
    return tuple(
        normalize_position(position, axis, shape) for axis, position in enumerate(positions)
    )


@dataclasses.dataclass(frozen=True, init=False)
class Layout:
    """A dtype, a shape and strides in elements: the arithmetic behind `TensorDescriptor`."""

    dtype: DType
    lengths: Shape
    strides: tuple[int, ...]

    def __init__(
        self,
        dtype: object,
        lengths: Iterable[SupportsIndex],
        strides: Iterable[SupportsIndex] | None = None,
    ) -> None:
        shape = to_integers("lengths", lengths)
        if len(shape) > MAX_RANK:
            raise BadValueError(f"rank {len(shape)} is over the limit of {MAX_RANK} axes")
        if any(length < 0 for length in shape):
            raise BadValueError(f"lengths {list(shape)} hold a negative one; use 0 or more")
        steps = row_major_strides(shape) if strides is None else to_integers("strides", strides)
        if len(steps) != len(shape):
            raise BadValueError(
                f"strides {list(steps)} do not fit lengths {list(shape)}; give one for each axis"
            )
        object.__setattr__(self, "dtype", parse_dtype(dtype))
        object.__setattr__(self, "lengths", shape)
        object.__setattr__(self, "strides", steps)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.lengths)

    @property
    def space(self) -> int:
        """The number of element slots from the lowest address to the highest."""
        if 0 in self.lengths:
            return 0
        return 1 + sum((length - 1) * abs(step) for length, step in self._axes())

    @property
    def nbytes(self) -> int:
        """The number of bytes from the lowest address to the end of the highest element."""
        return self.space * self.dtype.itemsize

    @property
    def packed(self) -> bool:
        """Whether the elements fill the space, with no gap or overlap, in some axis order."""
        dense_step = 1
        for step, length in sorted((abs(step), n) for n, step in self._axes() if n != 1):
            if step != dense_step:
                return self.size == 0
            dense_step *= length
        return True

    def offset(self, index: Iterable[SupportsIndex]) -> int:
        """Return the distance of an element from the lowest address, in elements."""
        positions = normalize_index(index, self.lengths)
        lowest = sum((n - 1) * step for n, step in self._axes() if step < 0)
        return sum(map(operator.mul, positions, self.strides)) - lowest

    def view(self, buffer: Any, offset: int = 0) -> Array:
        """View raw memory as a tensor with this layout.

        `offset` is the number of bytes from the start of `buffer` to the tensor's lowest address.
        """
        if self.dtype.hasobject:
            raise BadTypeError("raw memory cannot be viewed as Python objects; name a number type")
        memory = _view_as_bytes(buffer)
        (offset,) = to_integers("offset", [offset])
        if offset < 0:
            raise BadValueError(f"offset {offset} is negative; count bytes from the buffer's start")
        if offset + self.nbytes > memory.size:
            raise BadValueError(
                f"the buffer has {memory.size} bytes, but lengths {list(self.lengths)} with strides"
                f" {list(self.strides)} need {self.nbytes} from offset {offset};"
                " check the dtype, and that the strides count elements"
            )
        if not self.size:
            return np.empty(self.lengths, self.dtype)
        itemsize = self.dtype.itemsize
        if self.size * itemsize >= 2**63:
            raise BadValueError(
                f"lengths {list(self.lengths)} are more than a NumPy array can have"
            )
        start = offset + itemsize * self.offset([0] * len(self.lengths))
        byte_strides = [step * itemsize if length > 1 else 0 for length, step in self._axes()]
        return np.ndarray(self.lengths, self.dtype, memory.data, start, byte_strides)

    def _axes(self) -> Iterable[tuple[int, int]]:
        """Return the length and the stride of each axis."""
        return zip(self.lengths, self.strides, strict=True)


def _view_as_bytes(buffer: Any) -> Array:
    try:
        if not isinstance(buffer, np.ndarray):
            return np.frombuffer(buffer, np.uint8)
        if buffer.flags.forc:  # ml_dtypes' types do not support the buffer protocol.
            return np.asarray(buffer).ravel("K").view(np.uint8)
        reason = "the array has gaps; pass the array that it is a view of"
    except (TypeError, ValueError, BufferError) as error:
        reason = f"{first_line(error)}; pass bytes, a memoryview, an mmap or a NumPy array"
    raise BadTypeError(f"cannot use {type(buffer).__name__} as raw memory: {reason}")
