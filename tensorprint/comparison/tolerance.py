"""The tolerance formula: how far an element may lie from the expected value."""

from __future__ import annotations

import math
from typing import Any, NamedTuple


class ToleranceFormula(NamedTuple):
    """`atol + rtol * |expected|`; with `either`, the larger of the two parts."""

    rtol: Any
    atol: Any
    either: bool = False

    def at(self, magnitude: Any) -> Any:
        """For a number, or an array of any library. An array is overwritten with the result."""
        magnitude *= self.rtol
        if self.either:
            is_array = hasattr(magnitude, "clip")
            return magnitude.clip(min=self.atol) if is_array else max(magnitude, self.atol)
        if self.atol:
            magnitude += self.atol
        return magnitude

    def narrowed(self, margin: float, least: float, most: float) -> ToleranceFormula:
        """A sum that is no wider. A part under `least` becomes 0, and none is over `most`."""
        parts = (0, self.atol) if self.either and self.atol else self[:2]
        rtol, atol = (min(part, most) * margin if part > least else 0.0 for part in parts)
        return ToleranceFormula(rtol, atol)


def as_float(amount: float) -> float:
    """An integer beyond float's range is infinite here, where `float` would raise."""
    return float(amount) if amount <= 1.7976931348623157e308 else math.inf
