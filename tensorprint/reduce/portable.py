"""`all_close`, `compare` and `stats` in the array API, for devices and installs with no compiler.

`xp` is the array namespace. Nothing here reads a value back from a device, so a whole pass can be
launched before the first wait. core/loops.h does the same operations in the same precision.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from tensorprint.dtypes import FloatFormat
from tensorprint.reduce import ulp
from tensorprint.reduce.figures import ComparisonFigures, PairFigures, ValueFigures
from tensorprint.reduce.moments import needs_pivot
from tensorprint.reduce.rule import ElementRule
from tensorprint.sources.devices import first_true

_TOP_BIT = -(2**63)
# The float32 screen narrows the tolerance by this factor, which covers its few roundings.
_SCREEN_MARGIN = 1 - 2.0**-20
# It takes a smaller tolerance as 0, since underflow would lose the margin, and caps a larger one.
_SCREEN_LEAST, _SCREEN_MOST = 1e-30, 1e38


class Operand(NamedTuple):
    """The values of actual or of expected in one block."""

    values: Any  # exact, in float32 or float64
    codes: Any  # the stored bits, as integers
    format: FloatFormat | None  # of the stored type; None for an integer type


class Difference:
    """The rule applied to two operands in float64. A pair that is not finite counts as two zeros."""

    def __init__(self, xp: Any, actual: Operand, expected: Operand, rule: ElementRule) -> None:
        self._xp, self._format = xp, actual.format
        a, e = (xp.astype(side.values, xp.float64, copy=False) for side in (actual, expected))
        self.is_finite = xp.isfinite(a) & xp.isfinite(e)
        if rule.kind == "bits":
            differs = actual.codes != expected.codes
        else:
            differs = (a != e) & ~rule.accepts_nans(xp.isnan(a), xp.isnan(e))
        self.is_nonfinite_mismatch = differs & ~self.is_finite
        self.actual = _where(xp, self.is_finite, a, 0.0)
        self.expected = _where(xp, self.is_finite, e, 0.0)
        del a, e  # A device has a budget for memory.

        self.error = xp.abs(self.actual - self.expected)
        if rule.kind == "bits":
            self.excess = xp.astype(differs & self.is_finite, xp.float64)
        elif rule.kind == "ulps":
            self.excess = self._ulps_as_floats() - float(rule.max_ulps)
        else:
            allowed = rule.with_float_tolerances().allowed_error(xp.abs(self.expected))
            self.excess = self.error - allowed
        self.is_finite_mismatch = self.excess > 0

    @functools.cached_property
    def ulps(self) -> Any:
        """For a float type, how many representable values apart each pair is, modulo 2**64."""
        assert self._format is not None
        return ulp.float64_distances(self._xp, self.actual, self.expected, self._format)

    def _ulps_as_floats(self) -> Any:
        xp = self._xp
        if self._format is None:
            return xp.ceil(self.error)
        return xp.where(self.ulps < 0, math.inf, xp.astype(self.ulps, xp.float64))


def all_close(xp: Any, actual: Operand, expected: Operand, rule: ElementRule) -> Any:
    """Return whether every pair is close. It is also false if a difference overflows."""
    difference = Difference(xp, actual, expected, rule)
    return xp.all((difference.excess <= 0) & ~difference.is_nonfinite_mismatch)


def passes_float32_screen(xp: Any, actual: Operand, expected: Operand, rule: ElementRule) -> Any:
    """Return true only if every pair is close, without needing float64.

    It is also false for a pair within rounding of the tolerance, which `all_close` must decide.
    """
    if rule.kind == "bits":
        return xp.all(actual.codes == expected.codes)
    a, e = actual.values, expected.values
    allowed = _narrow_tolerance(rule).allowed_error(xp.abs(e))
    # Strictly less, because a subnormal tolerance may have been rounded up.
    is_close = (xp.abs(a - e) < allowed) | (a == e)
    if rule.nan_equals != "nothing":
        is_close |= rule.accepts_nans(xp.isnan(a), xp.isnan(e))
    return xp.all(is_close)


def compare(
    xp: Any, actual: Operand, expected: Operand, rule: ElementRule
) -> tuple[ComparisonFigures, Difference]:
    """Return the counts, extremes and sums, and the `Difference` that masks the mismatches."""
    sides = [
        stats(xp, xp.astype(side.values, xp.float64, copy=False)) for side in (actual, expected)
    ]
    difference = Difference(xp, actual, expected, rule)
    a, e, error = difference.actual, difference.expected, difference.error

    worst_excess = xp.max(difference.excess)
    is_candidate = difference.excess == worst_excess
    worst_error = xp.max(xp.where(is_candidate, error, 0.0))
    is_worst = is_candidate & (error == worst_error) & difference.is_finite_mismatch
    del difference.excess

    finite = xp.count_nonzero(difference.is_finite)
    # With the top bit flipped, signed integers sort as the unsigned distances do.
    max_ulps = xp.max(difference.ulps ^ _TOP_BIT) ^ _TOP_BIT if actual.format else finite * 0
    pair = PairFigures(
        finite=finite,
        finite_mismatches=xp.count_nonzero(difference.is_finite_mismatch),
        nonfinite_mismatches=xp.count_nonzero(difference.is_nonfinite_mismatch),
        first_nonfinite_mismatch=first_true(xp, difference.is_nonfinite_mismatch),
        worst=first_true(xp, is_worst),
        worst_is_tied=xp.count_nonzero(is_worst) > 1,
        worst_excess=worst_excess,
        worst_error=worst_error,
        max_abs_error=xp.max(error),
        max_rel_error=_max_relative_error(xp, error, e),
        max_ulp_error=max_ulps,
        actual_squares=xp.sum(a * a),
        expected_squares=xp.sum(e * e),
        error_squares=xp.sum(error * error),
        product=xp.sum(a * e),
    )
    return ComparisonFigures(sides[0], sides[1], pair), difference


def stats(xp: Any, values: Any) -> ValueFigures:
    """Return the figures of a float array, with sums in its own type."""
    is_finite = xp.isfinite(values)
    low = xp.min(_where(xp, is_finite, values, math.inf))
    high = xp.max(_where(xp, is_finite, values, -math.inf))
    pivot = xp.where(xp.isfinite(low) & needs_pivot(low, high), low, 0.0)
    shifted = _where(xp, is_finite, values - pivot, 0.0)
    return ValueFigures(
        finite=xp.count_nonzero(is_finite),
        zeros=xp.count_nonzero(values == 0),
        nans=xp.count_nonzero(xp.isnan(values)),
        first_nonfinite=first_true(xp, ~is_finite),
        low=low,
        high=high,
        pivot=pivot,
        total=xp.sum(shifted),
        squares=xp.sum(shifted * shifted),
    )


def _max_relative_error(xp: Any, error: Any, expected: Any) -> Any:
    relative = error / xp.abs(expected)
    return xp.max(_where(xp, ~xp.isnan(relative), relative, 0.0))  # 0 / 0 is no error.


def _where(xp: Any, condition: Any, values: Any, filler: float) -> Any:
    """`xp.where` for a condition that mostly holds throughout, which the host can check first."""
    if xp is np and condition.all():
        return values
    return xp.where(condition, values, filler)


@functools.lru_cache(64)
def _narrow_tolerance(rule: ElementRule) -> ElementRule:
    """Return a tolerance that is within the rule's even after rounding to float32."""
    rtol, atol = (
        min(part, _SCREEN_MOST) * _SCREEN_MARGIN if part > _SCREEN_LEAST else 0.0
        for part in (rule.rtol, rule.atol)
    )
    return ElementRule("max" if rule.kind == "max" else "sum", rtol, atol)
