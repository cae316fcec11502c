"""Mode DOT_PRODUCT: a limit on each element's scaled error, and two on the errors together."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from tensorprint.dtypes import Array, FloatFormat
from tensorprint.formatting.numbers import significant
from tensorprint.tosa.settings import Settings


class DotProduct(NamedTuple):
    fmt: FloatFormat
    error_limit: float
    variance_limit: float  # for each element
    checks_bias: bool
    is_older: bool

    @classmethod
    def of(cls, settings: Settings) -> DotProduct:
        fmt, numbers = settings.data_type.format, settings.numbers
        assert fmt is not None
        checks_bias = numbers["s"] in (3, 4, 5)
        if "ks" in numbers:
            return cls(fmt, numbers["ks"], 0.4 * numbers["ks"], checks_bias, True)
        error_limit = int(numbers["abs_bound"]) if numbers["abs_bound"] >= 1 else 2 * numbers["ksb"]
        variance = (
            numbers["variance_error_bound"]
            if numbers["variance_error_bound"] > 0
            else 1.6 * numbers["ksb"]
        )
        return cls(fmt, error_limit, variance, checks_bias, False)

    def error_unit(self, b: Array) -> Array:
        """What an error is measured in."""
        units: Array = np.maximum(b * (self.fmt.epsilon / 2), self.fmt.smallest_normal)
        return units

    def test_elements(self, x: Array, r: Array, b: Array) -> tuple[Array, Array]:
        """Which elements fail, and the scaled errors."""
        errors = (x - r) / self.error_unit(b)
        bad = ~(np.abs(errors) <= self.error_limit)
        special = np.flatnonzero(
            np.isnan(errors) | (b == 0) | ~(b < self._overflow_from() / self._growth() * 0.999)
        )
        x, r, b = x[special], r[special], b[special]
        steps = [
            (np.isnan(r) & (not self.is_older), ~np.isnan(x)),
            (np.isnan(b) & (not self.is_older), False),
            ((b * self._growth()).astype(np.float32) >= np.float64(self._overflow_from()), False),
            (b == 0, (r != 0) | (x != 0)),
        ]
        if not self.fmt.has_infinity:
            del steps[2]
        applies, fails = zip(*steps, strict=True)
        bad[special] = np.select(list(applies), list(fails), bad[special])
        errors[special[np.logical_or.reduce(applies)]] = 0
        return bad, errors

    def global_failures(self, total: float, squares: float, size: int) -> list[str]:
        # The older limit of 2 * sqrt(ks * T) is the same formula, as its variance limit is 0.4 * ks.
        variance_limit = self.variance_limit * size
        bias_limit = math.sqrt(max(10 * variance_limit, 0))
        found = []
        if squares > variance_limit:
            found.append(
                f"the squared errors sum to {significant(squares, 6)},"
                f" over the variance limit of {significant(float(variance_limit), 6)}"
            )
        if self.checks_bias and abs(total) > bias_limit:
            found.append(
                f"the errors sum to {significant(total, 6)},"
                f" beyond the bias limit of {significant(bias_limit, 6)}"
            )
        return found

    def _growth(self) -> float:
        return 1 + self.error_limit * self.fmt.epsilon / 2

    def _overflow_from(self) -> float:
        """The least value that rounds to infinity in the output type."""
        top = self.fmt.largest
        return top + 2.0 ** (math.frexp(top)[1] - 1) * self.fmt.epsilon / 2
