"""Phrases that several detectors use.

A statement is a template for `str.format`. The report fills in what depends on its reader: the names
of the axes, and `{equal_nan}` as a keyword or as a flag.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np

from tensorprint.dtypes import Array
from tensorprint.formatting import numbers, text
from tensorprint.nditer import Shape


def number(value: complex, digits: int = 4) -> str:
    if value.imag:
        sign = "+" if value.imag > 0 else ""
        return f"({number(value.real, digits)}{sign}{number(value.imag, digits)}j)"
    if isinstance(value, int | np.integer):
        return str(value)
    is_whole = abs(value.real) < 2**53 and value.real == int(value.real)
    return str(int(value.real)) if is_whole else numbers.significant(float(value.real), digits)


def plus(value: complex, digits: int = 4) -> str:
    return f"- {number(-value, digits)}" if value.real < 0 else f"+ {number(value, digits)}"


def subscript(entries: Mapping[int, object], rank: int) -> str:
    """`[:, 96:100]` for entries by axis; `[..., 5]` where that is shorter."""
    if not entries:
        return ""
    first, last = min(entries), max(entries)
    if first > 2 and first > rank - 1 - last:
        return f"[..., {', '.join(str(entries.get(axis, ':')) for axis in range(first, rank))}]"
    return f"[{', '.join(str(entries.get(axis, ':')) for axis in range(last + 1))}]"


def noun(axis: int, *, plural: bool = False) -> str:
    """What one index of an axis picks out, such as a row."""
    return f"{{{'nouns' if plural else 'noun'}[{axis}]}}"


def axes_text(axes: Iterable[int]) -> str:
    *others, last = (f"{{axis[{axis}]}}" for axis in axes)
    return f"axes {', '.join(others)} and {last}" if others else f"axis {last}"


def pasted(code: str) -> str:
    return f"({text.unbroken(code)})"


def ordinal(n: int) -> str:
    suffix = "th" if 10 < n % 100 < 14 else {1: "st", 2: "nd", 3: "rd"}.get(n % 10, "th")
    return f"{n}{suffix}"


def extent(values: Array) -> str:
    real = np.abs(values) if values.dtype.kind == "c" else values
    return f"from {number(real.min())} to {number(real.max())}"


def per_index(what: str, values: Array, axes: tuple[int, ...], shape: Shape) -> str:
    if len(axes) == 1:
        is_ambiguous = len(shape) - axes[0] <= 2 < len(shape)
        each = noun(axes[0]) + f" ({axes_text(axes)})" * is_ambiguous
    else:
        each = f"index of {axes_text(axes)}"
    return f"one {what} for each {each}, {extent(values)}"


def within(extent: Shape, shape: Shape) -> str:
    """How far values moved, given the block that none leaves."""
    if extent == shape:
        return ", across the whole tensor"
    *outer, last = extent
    if last == shape[-1] and set(outer) == {1}:
        return f", each within its own {noun(len(shape) - 2)}"
    return f", each within its own block of {text.unbroken(' x '.join(map(str, extent)))}"
