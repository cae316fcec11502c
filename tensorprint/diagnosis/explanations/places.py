"""Parts of a tensor that the mismatches can be confined to."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, NamedTuple, TypeAlias

from tensorprint.nditer import Index


class Box(NamedTuple):
    """The elements whose index on each restricted axis lies in one of a few ranges."""

    ranges: Mapping[int, tuple[range, ...]]  # by axis
    tail_tiles: Mapping[int, int]  # by axis: the tile size, if the range is the last, partial tile


class FlatRange(NamedTuple):
    """The elements at the row-major positions from `start` up to `stop`."""

    start: int
    stop: int


class Border(NamedTuple):
    """The elements within `width` of the leading or trailing edges of some axes."""

    axes: tuple[int, ...]
    width: int
    leading: bool
    trailing: bool


class Diagonals(NamedTuple):
    """The elements whose column minus row lies between `low` and `high`, both included."""

    axes: tuple[int, int]
    low: int
    high: int
    triangle: Literal["upper", "lower"] | None  # None for a band that reaches neither corner


class Blocks(NamedTuple):
    """A few whole matrices, rows or square tiles of the last two axes."""

    unit: Literal["slice", "row", "tile"]
    shape: tuple[int, int]
    corners: tuple[Index, ...]  # the first index of each block, without the axes that it spans


class Period(NamedTuple):
    """The elements whose index modulo `period` is one of `remainders`."""

    axis: int | None  # None for the row-major position
    period: int
    remainders: tuple[int, ...]
    box: Box | None  # the restriction on the other axes, if there is one


Place: TypeAlias = Box | FlatRange | Border | Diagonals | Blocks | Period
