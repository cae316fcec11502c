"""Phrases that the sentences of several causes share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tensorprint.formatting import numbers, text
from tensorprint.nditer import Shape

_EXACT_IN_FLOAT64 = 2**53  # float64 holds every integer up to here.


class Description(NamedTuple):
    """The parts of what a report says about one cause. Only `advice` ends in a full stop."""

    statement: str
    details: Mapping[str, Any]  # for `Finding.details`
    expression: str = ""  # in NumPy, to be pasted
    advice: str = ""
    summary: str = ""  # a shorter or more telling form of the statement for the short report


class Axes:
    """The words for a tensor's axes: "row" and "column", or the names that the user gave them."""

    def __init__(self, shape: Shape, names: Sequence[str | None] = ()) -> None:
        self.shape = shape
        self.rank = len(shape)
        self._names = {
            axis: text.escape_unprintable(name) for axis, name in enumerate(names) if name
        }

    def noun(self, axis: int, *, plural: bool = False) -> str:
        """Return what one index of an axis picks out, such as "row"."""
        if axis in self._names:
            return self._names[axis]
        if self.rank == 1:
            noun = "element"
        else:
            noun = {self.rank - 2: "row", self.rank - 1: "column"}.get(axis, f"axis-{axis} slice")
        return f"{noun}s" if plural else noun

    def name(self, axes: Iterable[int]) -> str:
        """Return "axis 1" for one axis, and "axes 0, 1 and 2" for several."""
        *others, last = (self._names.get(axis, str(axis)) for axis in axes)
        return f"axes {', '.join(others)} and {last}" if others else f"axis {last}"


def format_number(value: complex, digits: int = 4) -> str:
    """Return a number with `digits` significant digits, or with all of them if it is whole."""
    if value.imag:
        sign = "+" if value.imag > 0 else ""
        return f"({format_number(value.real, digits)}{sign}{format_number(value.imag, digits)}j)"
    if isinstance(value, int):
        return str(value)
    if abs(value.real) < _EXACT_IN_FLOAT64 and value.real == int(value.real):
        return str(int(value.real))
    return numbers.format_significant(float(value.real), digits)


def format_addend(value: complex, digits: int = 4) -> str:
    """Return "+ 3" or "- 3"."""
    if value.real < 0:
        return f"- {format_number(-value, digits)}"
    return f"+ {format_number(value, digits)}"


def subscript(entries: Mapping[int, object], rank: int) -> str:
    """Return a NumPy subscript from its entries by axis: `[:, 96:100]`, or `[..., 5]` if shorter."""
    if not entries:
        return ""
    first, last = min(entries), max(entries)
    if first > 2 and first > rank - 1 - last:
        return f"[..., {', '.join(str(entries.get(axis, ':')) for axis in range(first, rank))}]"
    return f"[{', '.join(str(entries.get(axis, ':')) for axis in range(last + 1))}]"
