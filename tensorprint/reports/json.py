"""Results as strict JSON data."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

FORMAT_VERSION = 1


def strict(value: Any) -> Any:
    """Return a value in JSON's types. NaN and the infinities become "nan", "inf" and "-inf"."""
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    if isinstance(value, np.integer | np.bool_):
        return value.item()
    if isinstance(value, complex | np.complexfloating):
        return {"real": strict(value.real), "imag": strict(value.imag)}
    if isinstance(value, float | np.floating):
        # A longdouble that no float64 holds keeps its digits as a string.
        is_exact = math.isfinite(value) and float(value) == value
        return float(value) if is_exact else str(value)
    return value if isinstance(value, int | str | None) else str(value)
