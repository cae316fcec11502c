"""TOSA's mode DOT_PRODUCT, which limits each element's error and the errors' bias and variance.

The settings keep TOSA's names: `s` is the number of the test data set, and `ks` is the length of
the dot product. `ksb` is that length adjusted for a bias term. An element's bound is its dot
product computed on absolute values.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from tensorprint.dtypes import Array, FloatFormat
from tensorprint.formatting.numbers import format_significant
from tensorprint.tosa.settings import Settings

# Bounds that are within this share of overflowing go through the special cases, which round to
# float32 as the verifier does.
_NEAR_OVERFLOW = 0.999


class DotProduct(NamedTuple):
    """The limits of one output. An element's *scaled error* is its error over `error_unit`."""

    fmt: FloatFormat
    error_limit: float  # of each scaled error
    variance_limit: float  # of the mean of their squares
    checks_bias: bool
    is_older: bool  # whether the test is of the older kind, with `ks` in place of `ksb`

    @classmethod
    def of(cls, settings: Settings) -> DotProduct:
        """Return the limits that an output's settings give, with defaults derived from `ksb`."""
        fmt, numbers = settings.data_type.format, settings.numbers
        assert fmt is not None
        checks_bias = numbers["s"] in (3, 4, 5)
        if "ks" in numbers:
            return cls(fmt, numbers["ks"], 0.4 * numbers["ks"], checks_bias, True)
        error_limit = int(numbers["abs_bound"]) if numbers["abs_bound"] >= 1 else 2 * numbers["ksb"]
        variance_limit = numbers["variance_error_bound"]
        if not variance_limit > 0:
            variance_limit = 1.6 * numbers["ksb"]
        return cls(fmt, error_limit, variance_limit, checks_bias, False)

    def error_unit(self, bounds: Array) -> Array:
        """Return the unit that each element's error is measured in."""
        units: Array = np.maximum(bounds * (self.fmt.epsilon / 2), self.fmt.smallest_normal)
        return units

    def test_elements(self, result: Array, reference: Array, bounds: Array) -> tuple[Array, Array]:
        """Return a mask of the elements that fail, and the scaled errors."""
        errors = (result - reference) / self.error_unit(bounds)
        fails = ~(np.abs(errors) <= self.error_limit)
        is_safe = bounds < self._overflow_threshold() / self._growth() * _NEAR_OVERFLOW
        special = np.flatnonzero(np.isnan(errors) | (bounds == 0) | ~is_safe)
        result, reference, bounds = result[special], reference[special], bounds[special]

        # Each special case is where it applies, and whether an element then fails. The first wins.
        cases: list[tuple[Array, Array | bool]] = []
        if not self.is_older:
            cases.append((np.isnan(reference), ~np.isnan(result)))
            cases.append((np.isnan(bounds), False))
        if self.fmt.has_infinity:
            largest = (bounds * self._growth()).astype(np.float32)
            cases.append((largest >= np.float64(self._overflow_threshold()), False))
        cases.append((bounds == 0, (reference != 0) | (result != 0)))
        applies, case_fails = zip(*cases, strict=True)
        fails[special] = np.select(list(applies), list(case_fails), fails[special])
        errors[special[np.logical_or.reduce(applies)]] = 0
        return fails, errors

    def global_failures(self, total: float, squares: float, size: int) -> list[str]:
        """Describe each limit that the sum of the scaled errors, or of their squares, is over."""
        # The older limit of 2 * sqrt(ks * T) is the same formula, as its variance limit is 0.4 * ks.
        variance_limit = self.variance_limit * size
        bias_limit = math.sqrt(max(10 * variance_limit, 0))
        failures = []
        if squares > variance_limit:
            failures.append(
                f"the squared errors sum to {format_significant(squares, 6)},"
                f" over the variance limit of {format_significant(float(variance_limit), 6)}"
            )
        if self.checks_bias and abs(total) > bias_limit:
            failures.append(
                f"the errors sum to {format_significant(total, 6)},"
                f" beyond the bias limit of {format_significant(bias_limit, 6)}"
            )
        return failures

    def _growth(self) -> float:
        """Return the factor by which a result may exceed its bound, through allowed errors."""
        return 1 + self.error_limit * self.fmt.epsilon / 2

    def _overflow_threshold(self) -> float:
        """Return the least value that rounds to infinity in the output type."""
        top = self.fmt.largest
        return top + 2.0 ** (math.frexp(top)[1] - 1) * self.fmt.epsilon / 2
