"""Phrases that several detectors use."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np

from tensorprint.dtypes import Array
from tensorprint.formatting import numbers
from tensorprint.nditer import Shape


def number(value: complex, digits: int = 4) -> str:
    if value.imag:
        sign = "+" if value.imag > 0 else ""
        return f"({number(value.real, digits)}{sign}{number(value.imag, digits)}j)"
    is_whole = abs(value.real) < 2**53 and value.real == int(value.real)
    return str(int(value.real)) if is_whole else numbers.significant(float(value.real), digits)


def subscript(entries: Mapping[int, object], rank: int) -> str:
    """`[:, 96:100]` for entries by axis; `[..., 5]` where that is shorter."""
    if not entries:
        return ""
    first, last = min(entries), max(entries)
    if first > 2 and first > rank - 1 - last:
        return f"[..., {', '.join(str(entries.get(axis, ':')) for axis in range(first, rank))}]"
    return f"[{', '.join(str(entries.get(axis, ':')) for axis in range(last + 1))}]"


def slice_noun(axis: int, shape: Shape) -> str:
    """What one index of an axis picks out."""
    if len(shape) == 1:
        return "element"
    return {1: "column", 2: "row"}.get(len(shape) - axis, f"axis-{axis} slice")


def axes_text(axes: Iterable[int]) -> str:
    *others, last = map(str, axes)
    return f"axes {', '.join(others)} and {last}" if others else f"axis {last}"


def ordinal(n: int) -> str:
    suffix = "th" if 10 < n % 100 < 14 else {1: "st", 2: "nd", 3: "rd"}.get(n % 10, "th")
    return f"{n}{suffix}"


def extent(values: Array) -> str:
    real = np.abs(values) if values.dtype.kind == "c" else values
    return f"from {number(real.min())} to {number(real.max())}"


def per_index(noun: str, values: Array, axes: tuple[int, ...], shape: Shape) -> str:
    if len(axes) == 1:
        each = f"{slice_noun(axes[0], shape)}" + f" (axis {axes[0]})" * (
            len(shape) - axes[0] <= 2 < len(shape)
        )
    else:
        each = f"index of {axes_text(axes)}"
    return f"one {noun} for each {each}, {extent(values)}"
