"""Sums for the mean and the standard deviation, which merge with no rounding and no overflow."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

ZERO = Fraction(0)

# The rounding error of a sum, in epsilons of the larger of its own size and the size that its
# terms would reach by chance. This is an estimate with a margin, tested against exact sums.
_SUM_ERROR = 8
# A total that is this many times its rounding error has the 3 or 4 digits that a report prints.
_ACCURATE_RATIO = 2**13
# With this many correct digits, a mean is given in full and not cut to them.
_FULL_DIGITS = 10
# Within 2 to plus or minus this power, a value and its square are far from float64's limits.
SAFE_EXPONENT = 400


class Moments(NamedTuple):
    """The sum of some real values and the sum of their squares.

    One block's sums may be floats, since making fractions would be much of the cost of a small
    tensor. All arithmetic that could round them is done in fractions.
    """

    total: Fraction | float = ZERO
    squares: Fraction | float = ZERO
    error_squared: Fraction | float = ZERO  # the square of how far rounding may have moved `total`

    @classmethod
    def of_constant(cls, value: Any, count: int) -> Moments:
        """Return the exact sums of `count` copies of a value."""
        exact = to_fraction(value)
        return cls(exact * count, exact * exact * count)

    @classmethod
    def merge(cls, parts: Sequence[Moments]) -> Moments:
        return cls(*map(add_fractions, zip(*parts, strict=True)))

    @property
    def is_accurate(self) -> bool:
        """Whether `total` is far larger than its rounding error. It is not if the values cancel."""
        return self._total_exceeds_error(_ACCURATE_RATIO)

    def add_pivot(self, pivot: Any, count: int) -> Moments:
        """Turn the sums of `count` values minus `pivot` into the sums of the values themselves."""
        if not pivot:
            return self
        shift, total, squares = map(to_fraction, (pivot, self.total, self.squares))
        return Moments(
            total + shift * count,
            squares + shift * (2 * total + shift * count),
            to_fraction(self.error_squared),
        )

    def variance(self, count: int) -> Fraction:
        mean, mean_square = to_fraction(self.total) / count, to_fraction(self.squares) / count
        return max(mean_square - mean**2, ZERO)

    def mean(self, count: int) -> Any:
        """Return the mean. If rounding has left few digits correct, it is cut to those."""
        quotient = self.total / count
        mean = quotient if isinstance(quotient, float) else nearest_float(quotient)
        if self._total_exceeds_error(10**_FULL_DIGITS) or not isinstance(mean, float):
            return mean
        ratio_squared = float(self.total**2 / self.error_squared)
        digits = math.floor(math.log10(max(ratio_squared, 100)) / 2)
        return float(f"{mean:.{digits}g}")

    def _total_exceeds_error(self, ratio: int) -> bool:
        return self.total**2 >= self.error_squared * ratio**2


def estimate_sum_error(total: float, count: int, largest: float, epsilon: float) -> float:
    """Estimate the rounding error of a float sum of `count` values up to `largest`."""
    by_chance = largest * math.sqrt(count) / 4
    return max(abs(total), by_chance) * _SUM_ERROR * epsilon


def needs_pivot(low: Any, high: Any) -> Any:
    """Return whether values lie so far from zero that a variance from their squares is inexact.

    Such values, as 1e9 and 1e9 + 1, are summed after subtracting a "pivot", which is `low`.
    """
    return ((low > 0) & (high / 2 < low)) | ((high < 0) & (low / 2 > high))


def to_fraction(number: Any) -> Fraction:
    """Convert an integer, or a float of any width, exactly."""
    if not number:
        return ZERO
    return Fraction(*number.as_integer_ratio())


def add_fractions(terms: Iterable[Fraction | float]) -> Fraction:
    """Return the sum. It is reduced once, where `sum` would reduce it after every term."""
    ratios = [term.as_integer_ratio() for term in terms]
    common = math.lcm(*(denominator for _, denominator in ratios))
    return Fraction(sum(above * (common // below) for above, below in ratios), common)


def nearest_float(number: Fraction, *, root: bool = False) -> Any:
    """Return a fraction, or its square root, as a float; beyond float's range, as a longdouble."""
    above, below = number.as_integer_ratio()
    half_power = (above.bit_length() - below.bit_length()) // 2
    near_one = (above << max(-2 * half_power, 0)) / (below << max(2 * half_power, 0))
    if root:
        mantissa, power = math.sqrt(near_one), half_power
    else:
        mantissa, power = near_one, 2 * half_power
    if abs(power) < SAFE_EXPONENT:
        return math.ldexp(mantissa, power)
    with np.errstate(all="ignore"):
        wide = np.ldexp(np.longdouble(mantissa), power)
    return float(wide) if not number or 0 < abs(float(wide)) < math.inf else wide
