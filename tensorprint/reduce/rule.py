"""The test for one pair of elements, as plain data that C, NumPy or a device can apply."""

from __future__ import annotations

import math
import sys
from typing import Any, Literal, NamedTuple

from tensorprint import dtypes
from tensorprint.dtypes import DType

EXACT_INTEGER_LIMIT = 2**53  # float64 holds every integer up to here.

# A comparison gives each element one of these marks. A masked element counts as not finite.
CLOSE, MISMATCH, NONFINITE_MISMATCH = 0, 1, 2

RuleKind = Literal["sum", "max", "ulps", "bits"]
# What an expected NaN is equal to.
NanPolicy = Literal["nothing", "nan", "anything"]


class ElementRule(NamedTuple):
    """When two elements are close. The default is that they are equal.

    - "sum": `|actual - expected| <= atol + rtol * |expected|`
    - "max": `|actual - expected| <= max(atol, rtol * |expected|)`
    - "ulps": they are at most `max_ulps` values of actual's dtype apart
    - "bits": they have the same bits

    A pair's *excess* is how far it is beyond what the rule allows, so it is positive for a
    mismatch. Under "bits" it is 1 for every mismatch.
    """

    kind: RuleKind = "sum"
    rtol: Any = 0
    atol: Any = 0
    max_ulps: int = 0
    nan_equals: NanPolicy = "nothing"

    def allowed_error(self, magnitude: Any) -> Any:
        """Return the tolerance for `|expected|`, which is a number or an array of any library."""
        relative = magnitude * self.rtol
        if self.kind == "sum":
            return relative + self.atol
        if hasattr(relative, "clip"):
            return relative.clip(min=self.atol)
        return max(relative, self.atol)

    def accepts_nans(self, actual_is_nan: Any, expected_is_nan: Any) -> Any:
        """Return a mask of the pairs that pass because of a NaN."""
        if self.nan_equals == "anything":
            return expected_is_nan
        return actual_is_nan & expected_is_nan & (self.nan_equals == "nan")

    def with_float_tolerances(self) -> ElementRule:
        """Return this rule with `rtol` and `atol` as floats, which may have been huge integers."""
        return self._replace(rtol=as_float(self.rtol), atol=as_float(self.atol))

    def runs_in_float64(self, actual: DType, expected: DType) -> bool:
        """Return whether float64 arithmetic is enough to apply this rule to these dtypes."""
        if not fits_float64(actual) or self.max_ulps >= EXACT_INTEGER_LIMIT:
            return False
        if actual == expected:
            return True
        if not fits_float64(expected) or self.kind == "bits":
            return False
        # The exact path subtracts a 64-bit integer from a float in longdouble.
        left, right = dtypes.info(actual), dtypes.info(expected)
        if (left.format is None) == (right.format is None):
            return True
        integer = left if left.format is None else right
        return integer.bits < 64


def fits_float64(dtype: DType) -> bool:
    """Return whether a dtype holds real numbers of at most 64 bits.

    The values of a 64-bit integer type must still be checked.
    """
    return dtypes.info(dtype).kind in ("bool", "int", "float") and dtype.itemsize <= 8


def as_float(amount: float) -> float:
    """Convert to float. An integer beyond float's range gives infinity, where `float` raises."""
    return float(amount) if amount <= sys.float_info.max else math.inf
