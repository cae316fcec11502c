"""Ways in which actual can hold the right values at the wrong positions."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, NamedTuple, TypeAlias

from tensorprint.nditer import Shape


class Transpose(NamedTuple):
    """In row-major order, actual is `expected.reshape(view).transpose(order)`."""

    view: Shape
    order: tuple[int, ...]

    @property
    def result_shape(self) -> Shape:
        return tuple(self.view[axis] for axis in self.order)


class BitXor(NamedTuple):
    """Position `i` holds expected's element at `i ^ (i >> shift & mask) ^ ... ^ constant`."""

    masks: Mapping[int, int]  # by shift; a negative shift goes to the left
    constant: int


class Flip(NamedTuple):
    """Actual is expected reversed along some axes."""

    axes: tuple[int, ...]


class Shift(NamedTuple):
    """Actual is expected moved by one step count for each of some axes."""

    axes: tuple[int, ...] | None  # None for a shift of the flattened tensor
    steps: tuple[int, ...]
    wraps: bool


class AxisPermutation(NamedTuple):
    """Whole axes are in another order, or memory was written or read as if they were."""

    transpose: Transpose


class Regrouping(NamedTuple):
    """The last two axes are cut into tiles or heads, and the pieces are transposed."""

    pattern: Literal["within_tiles", "tile_grid", "stored_as_tiles", "read_as_tiles", "heads"]
    number: int  # the side of a tile, or the number of heads
    transpose: Transpose


class GroupReversal(NamedTuple):
    """Each group of `group_size` neighbouring indices of an axis is reversed."""

    axis: int
    group_size: int


class Interleaving(NamedTuple):
    """Expected's axis is cut into `parts` equal parts, and actual takes from each in turn."""

    axis: int
    parts: int


class SliceOrder(NamedTuple):
    """Along an axis, actual's slice `moved[k]` is expected's slice `origins[k]`."""

    axis: int
    moved: tuple[int, ...]  # only the first few hundred
    origins: tuple[int, ...]
    are_copies: bool  # True if slices were duplicated, False if they were only reordered


class RepeatedSlice(NamedTuple):
    """All slices of actual along an axis are the same."""

    axis: int
    origin: int | None  # the slice of expected that they equal, if one was found


class Shuffle(NamedTuple):
    """Actual holds expected's values in another order, and no value leaves its block."""

    block: Shape
    formula: Transpose | BitXor | None = None


class Reshape(NamedTuple):
    """The shapes differ, and a reshape, with or without a transpose, makes the values match."""

    expected_shape: Shape
    transpose: Transpose | None


Move: TypeAlias = (
    Flip
    | Shift
    | AxisPermutation
    | Regrouping
    | GroupReversal
    | Interleaving
    | SliceOrder
    | RepeatedSlice
    | Shuffle
    | Reshape
)
