"""Sums for the mean and the standard deviation, held as fractions so that merging is exact."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from tensorprint.dtypes import Array
from tensorprint.scratch import scratch

_ROW = 512


class Moments(NamedTuple):
    total: Fraction = Fraction(0)
    squares: Fraction = Fraction(0)

    @classmethod
    def merged(cls, parts: Sequence[Moments]) -> Moments:
        return cls(*(sum(column, Fraction(0)) for column in zip(*parts, strict=True)))

    def variance(self, count: int) -> Fraction:
        return max(self.squares / count - (self.total / count) ** 2, Fraction(0))


def moments(values: Array, low: Any, high: Any, *, rough: bool = False) -> Moments:
    """The sums of finite real `values` from `low` to `high`. If `rough`, only a quick total."""
    if low == high:
        return Moments(exact(low) * values.size, exact(low) ** 2 * values.size)
    if rough and values.dtype.kind == "f" and math.isfinite(total := _dot(values)):
        return Moments(exact(total))
    # Far from zero, the squares would drown the spread: 1e9 + {0, 1}. So measure from `low`.
    pivot = low if (low > 0 and high / 2 < low) or (high < 0 and low / 2 > high) else 0
    work = scratch("moments", values.size, np.result_type(values.dtype, np.float64))
    if pivot and values.dtype.kind in "iu":
        values = values - values.dtype.type(pivot)
    work[...] = values
    if pivot and values.dtype.kind == "f":
        work -= pivot
    power = int(np.frexp(work.dtype.type(max(abs(low), abs(high))))[1])
    scale = Fraction(2) ** power if abs(power) > 400 else 1  # The squares would leave the range.
    if scale != 1:
        np.ldexp(work, -power, out=work)
    total, squares = exact(_dot(work)) * scale, exact(_dot(work, work)) * scale**2
    if values.dtype.kind in "iu" and values.dtype.itemsize == 8:
        total = Fraction((int((values >> 32).sum()) << 32) + int((values & 0xFFFFFFFF).sum()))
    if not pivot:
        return Moments(total, squares)
    shift = exact(pivot)
    return Moments(total + shift * values.size, squares + shift * (2 * total + shift * values.size))


def _dot(left: Array, right: Array | None = None) -> Any:
    """A dot product, or with no `right`, a sum. BLAS is quicker at both than NumPy's own loops.

    It gets short rows, because for one long one it would start threads of its own.
    """
    cut = left.size - left.size % _ROW
    rows = np.ones(_ROW, left.dtype) if right is None else right[:cut].reshape(-1, _ROW)
    total = np.vecdot(left[:cut].reshape(-1, _ROW), rows).sum()
    if cut < left.size:
        total += left[cut:].sum() if right is None else np.dot(left[cut:], right[cut:])
    return total


def exact(number: Any) -> Fraction:
    return Fraction(number) if isinstance(number, int) else Fraction(*number.as_integer_ratio())


def nearest_float(number: Fraction, *, root: bool = False) -> Any:
    """A fraction or its square root as a float; as a longdouble if it is beyond float's range."""
    half_power = (number.numerator.bit_length() - number.denominator.bit_length()) // 2
    scaled = float(number / Fraction(4) ** half_power)
    mantissa, power = (math.sqrt(scaled), half_power) if root else (scaled, 2 * half_power)
    with np.errstate(all="ignore"):
        wide = np.ldexp(np.longdouble(mantissa), power)
    return float(wide) if not number or 0 < abs(float(wide)) < math.inf else wide
