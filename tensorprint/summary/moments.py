"""Sums for the mean and the standard deviation, held as fractions so that merging is exact."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, Literal, NamedTuple

import numpy as np

from tensorprint.dtypes import Array
from tensorprint.scratch import scratch

# "rough" gives just a total that is fit for display, "shown" such squares too, and "exact" a total
# with no rounding at all.
Effort = Literal["rough", "shown", "full", "exact"]
_ROW = 512
# The error of a sum, in epsilons of the larger of its size and the size that its terms would reach
# by chance. An estimate with a margin, and no bound: the tests hold it against exact sums.
_SUM_ERROR = 8
_SETTLED = 2**13  # A total this many times its doubt has the digits that a report prints.
_SHOWN_DIGITS = 3
_QUICK_FROM = 2**14  # elements; below, summing in float32 saves nothing
_TAME = 1e15  # Up to here, squares and their sums stay within float32's range.
_WIDEST_POWER = 400  # Beyond 2 to this power, the squares would leave float64's range.


class Moments(NamedTuple):
    total: Fraction = Fraction(0)
    squares: Fraction = Fraction(0)
    doubt: Fraction = Fraction(0)  # the square of how far rounding may have moved the total

    @classmethod
    def merged(cls, parts: Sequence[Moments]) -> Moments:
        return cls(*(sum(column, Fraction(0)) for column in zip(*parts, strict=True)))

    @property
    def is_settled(self) -> bool:
        return self.total**2 >= self.doubt * _SETTLED**2

    def moved(self, pivot: Any, count: int) -> Moments:
        """Given the sums of `count` values less `pivot`, those of the values."""
        if not pivot:
            return self
        shift = exact(pivot)
        return Moments(
            self.total + shift * count,
            self.squares + shift * (2 * self.total + shift * count),
            self.doubt,
        )

    def variance(self, count: int) -> Fraction:
        return max(self.squares / count - (self.total / count) ** 2, Fraction(0))

    def mean(self, count: int) -> Any:
        """With no digit that rounding may have changed, if there are many of those."""
        mean = nearest_float(self.total / count)
        if not self.doubt or self.total**2 > self.doubt * 10**20 or not isinstance(mean, float):
            return mean
        digits = math.floor(math.log10(max(float(self.total**2 / self.doubt), 100)) / 2)
        return float(f"{mean:.{digits}g}")


def effort_to_show(digits: int) -> Effort:
    return "shown" if digits <= _SHOWN_DIGITS else "full"


def moments(values: Array, low: Any, high: Any, effort: Effort = "full") -> Moments:
    """The sums of finite real `values` from `low` to `high`."""
    if low == high:
        return Moments(exact(low) * values.size, exact(low) ** 2 * values.size)
    # Far from zero, the squares would drown the spread: 1e9 + {0, 1}. So measure from `low`.
    pivot = low if (low > 0 and high / 2 < low) or (high < 0 and low / 2 > high) else 0
    reach, is_float = max(abs(high - pivot), abs(low - pivot)), values.dtype.kind == "f"
    is_plain = is_float and not pivot and float(reach) < 2.0**_WIDEST_POWER
    if effort in ("rough", "shown") and is_plain and values.size >= _QUICK_FROM:
        total = dot(values)
        if math.isfinite(total) and (quick := _summed(total, values, reach)).is_settled:
            if effort == "rough":
                return quick
            # If the mean makes up most of the squares, the spread would be lost in their rounding.
            if (
                1 / _TAME < reach < _TAME
                and 2 * total**2 < (sum_ := dot(values, values)) * values.size
            ):
                return quick._replace(squares=exact(sum_))
    work = scratch("moments", values.size, np.result_type(values.dtype, np.float64))
    shifted = values - values.dtype.type(pivot) if pivot and not is_float else values
    work[...] = shifted
    if pivot and is_float:
        work -= pivot
    power = int(np.frexp(work.dtype.type(reach))[1])
    power, scale = (power, Fraction(2) ** power) if abs(power) > _WIDEST_POWER else (0, 1)
    if power:
        np.ldexp(work, -power, out=work)
    total, _, doubt = found = _summed(dot(work), work, np.ldexp(work.dtype.type(reach), -power))
    squares = Fraction(0) if effort == "rough" else exact(dot(work, work))
    if not is_float:
        doubt = Fraction(0)
        if values.itemsize == 8:
            total = Fraction((int((shifted >> 32).sum()) << 32) + int((shifted & 0xFFFFFFFF).sum()))
    elif effort == "exact" or not found.is_settled:
        total, doubt = _exact_total(work), Fraction(0)
    if power:
        total, squares, doubt = total * scale, squares * scale**2, doubt * scale**2
    return Moments(total, squares, doubt).moved(pivot, values.size)


def summed(total: Any, count: int, reach: Any, epsilon: float) -> Moments:
    """A floating-point total of values up to `reach`, with its doubt."""
    size = max(abs(total), float(reach) * math.sqrt(count) / 4)
    return Moments(exact(total), doubt=exact(size * _SUM_ERROR * epsilon) ** 2)


def _summed(total: Any, values: Array, reach: Any) -> Moments:
    return summed(total, values.size, reach, float(np.finfo(values.dtype).eps))


def _exact_total(work: Array) -> Fraction:
    """Takes off the leading bits of every value, which sum with no rounding, until none is left."""
    total = Fraction(0)
    while top := max(work.max(), -work.min()):
        grid = np.ldexp(work.dtype.type(1), int(np.frexp(top)[1]) + work.size.bit_length() + 1)
        leading = work + grid
        leading -= grid
        work -= leading
        total += exact(leading.sum())
    return total


def dot(left: Array, right: Array | None = None) -> Any:
    """A dot product, or with no `right`, a sum. BLAS is quicker at both than NumPy's own loops.

    It gets short rows, because for one long one it would start threads of its own.
    """
    wide = np.promote_types(left.dtype, np.float64)
    if left.size <= _ROW:
        return left.sum(dtype=wide) if right is None else np.dot(left.astype(wide), right)
    cut = left.size - left.size % _ROW
    rows = np.ones(_ROW, left.dtype) if right is None else right[:cut].reshape(-1, _ROW)
    total = np.vecdot(left[:cut].reshape(-1, _ROW), rows).sum(dtype=wide)
    if cut < left.size:
        total += dot(left[cut:], None if right is None else right[cut:])
    return total


def exact(number: Any) -> Fraction:
    return Fraction(number) if isinstance(number, int) else Fraction(*number.as_integer_ratio())


def nearest_float(number: Fraction, *, root: bool = False) -> Any:
    """A fraction or its square root as a float; as a longdouble if it is beyond float's range."""
    half_power = (number.numerator.bit_length() - number.denominator.bit_length()) // 2
    above, below = number.as_integer_ratio()
    scaled = (above << max(-2 * half_power, 0)) / (below << max(2 * half_power, 0))
    mantissa, power = (math.sqrt(scaled), half_power) if root else (scaled, 2 * half_power)
    if abs(power) < _WIDEST_POWER:
        return math.ldexp(mantissa, power)
    with np.errstate(all="ignore"):
        wide = np.ldexp(np.longdouble(mantissa), power)
    return float(wide) if not number or 0 < abs(float(wide)) < math.inf else wide
