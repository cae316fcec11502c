"""Sums of values of any size and type, scaled so that they neither overflow nor underflow."""

from __future__ import annotations

from fractions import Fraction
from typing import Any

import numpy as np

from tensorprint.dtypes import Array
from tensorprint.reduce.moments import (
    SAFE_EXPONENT,
    ZERO,
    Moments,
    estimate_sum_error,
    needs_pivot,
    to_fraction,
)

# A sum of products in this range has neither overflowed nor lost digits to underflow.
_LEAST_SAFE_SUM, _MOST_SAFE_SUM = 1e-280, 1e300


def sum_moments(values: Array, low: Any, high: Any, *, exact_total: bool = False) -> Moments:
    """Return the sum and the sum of squares of finite real values from `low` to `high`.

    The sum has no rounding error for integers, if the values cancel, or with `exact_total`.
    """
    if low == high:
        return Moments.of_constant(low, values.size)
    pivot = low if needs_pivot(low, high) else 0
    if values.dtype.kind != "f":
        shifted = values - values.dtype.type(pivot)
        as_floats = shifted.astype(np.float64)
        moments = Moments(_sum_integers(shifted), to_fraction((as_floats * as_floats).sum()))
        return moments.add_pivot(pivot, values.size)

    shifted = values.astype(np.result_type(values.dtype, np.float64))
    shifted -= pivot
    largest = shifted.dtype.type(max(abs(high - pivot), abs(low - pivot)))
    power = int(np.frexp(largest)[1])
    if abs(power) > SAFE_EXPONENT:
        np.ldexp(shifted, -power, out=shifted)
        largest = np.ldexp(largest, -power)
    else:
        power = 0
    total, squares = to_fraction(shifted.sum()), to_fraction((shifted * shifted).sum())
    epsilon = float(np.finfo(shifted.dtype).eps)
    error = to_fraction(estimate_sum_error(float(total), values.size, float(largest), epsilon))
    if exact_total or not Moments(total, squares, error**2).is_accurate:
        total, error = _sum_without_rounding(shifted), ZERO
    scale = Fraction(2) ** power
    moments = Moments(total * scale, squares * scale**2, (error * scale) ** 2)
    return moments.add_pivot(pivot, values.size)


def inner_product(left: Array, right: Array) -> Fraction:
    """Return the real part of the inner product of finite vectors of one dtype."""
    if left.dtype == object:
        return Fraction(sum(left * right))
    left, right = _to_real_floats(left), _to_real_floats(right)
    total = (left * right).sum()
    if _LEAST_SAFE_SUM < abs(total) < _MOST_SAFE_SUM:
        return to_fraction(total)
    if not left.any():
        return ZERO
    left_power, right_power = (int(np.frexp(np.abs(side).max())[1]) for side in (left, right))
    total = (np.ldexp(left, -left_power) * np.ldexp(right, -right_power)).sum()
    return to_fraction(total) * Fraction(2) ** (left_power + right_power)


def _to_real_floats(values: Array) -> Array:
    """Convert to float64 or wider. A complex number becomes two elements."""
    wide = np.ascontiguousarray(values, np.result_type(values.dtype, np.float64))
    return wide.view(wide.real.dtype)


def _sum_integers(values: Array) -> Fraction:
    if values.itemsize < 8:
        return Fraction(int(values.sum(dtype=np.int64)))
    # The halves are summed apart, so that neither sum overflows.
    return Fraction((int((values >> 32).sum()) << 32) + int((values & 0xFFFFFFFF).sum()))


def _sum_without_rounding(values: Array) -> Fraction:
    """Return the exact sum, and overwrite `values`.

    Each round takes off the leading bits of every value, few enough that their sum is exact.
    """
    total = ZERO
    while largest := max(values.max(), -values.min()):
        power = int(np.frexp(largest)[1]) + values.size.bit_length() + 1
        rounder = np.ldexp(values.dtype.type(1), power)
        leading = values + rounder
        leading -= rounder
        values -= leading
        total += to_fraction(leading.sum())
    return total
