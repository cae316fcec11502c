"""The modes that give each element an allowance, and the range check that they share.

`x` is the result, `r` the reference and `b` the bounds, all float64.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorprint.dtypes import Array, FloatFormat
from tensorprint.tosa.settings import Settings
from tensorprint.tosa.types import DataType


def allowed_errors(settings: Settings, r: Array, b: Any) -> tuple[Any, Any]:
    """How far each element may lie from the reference: towards zero, and away from it."""
    fmt, numbers = settings.data_type.format, settings.numbers
    assert fmt is not None
    allowed: Any
    match settings.mode:
        case "ULP":
            unit = 1 / 64 if settings.type_name == "MXINT8" else _ulp(fmt, r)
            away = unit * numbers["ulp"]
            return away if numbers["ulp_lower"] == numbers["ulp"] else unit * numbers[
                "ulp_lower"
            ], away
        case "ABS_ERROR":
            allowed = _abs_error(fmt, numbers, r, b)
        case "MAX_RELATIVE":
            floor = max(numbers["max"], fmt.smallest_normal) * fmt.epsilon * numbers["ulp_bound"]
            allowed = np.maximum(numbers["max"] * numbers["scale"], floor)
        case "RELATIVE":
            allowed = np.maximum(
                numbers["max"] * numbers["scale"], numbers["ulp_bound"] * _ulp(fmt, r)
            )
        case "REDUCE_PRODUCT":
            growth = np.float64(1 + fmt.epsilon / 2) ** numbers["n"] - 1
            allowed = np.maximum(np.abs(r), fmt.smallest_normal) * growth
        case "PRECOMPUTED":
            allowed = b
        case "FROM_BLOCK":
            allowed = _from_block(fmt, r, b)
        case _:
            allowed = 0.0
    return allowed, allowed


def _ulp(fmt: FloatFormat, r: Array) -> Array:
    unit = fmt.spacing(r)
    unit[(r == 0) | ~np.isfinite(r)] = 0
    return unit


def _abs_error(fmt: FloatFormat, numbers: dict[str, Any], r: Array, b: Array) -> Array:
    base = np.float64(numbers["base_bound"])
    magnitude, factor = (b, base) if numbers["bound_as_magnitude"] else (r, b + base)
    allowed: Array = np.maximum(np.abs(magnitude), fmt.smallest_normal)
    if numbers["lower_bound"] > 0:
        allowed = np.maximum(allowed, numbers["lower_bound"] / factor)
    allowed *= np.exp2(np.float64(-fmt.mantissa_bits) / numbers["normal_divisor"])
    allowed *= factor
    allowed[~np.isfinite(factor) & (magnitude == 0)] = 0
    return np.maximum(allowed, numbers["max_compare"]) if numbers["max_compare"] > 0 else allowed


def _from_block(fmt: FloatFormat, r: Array, b: Array) -> Array:
    scaled = r / b
    scaled[(scaled == 0) | np.isinf(scaled)] = 1
    allowed: Array = np.maximum(fmt.spacing(scaled) * b, fmt.smallest_normal)
    allowed[np.isnan(b) | ~np.isfinite(r) | (np.abs(r) < 2.0**-1022)] = 0
    return allowed


def allowed_range(
    data_type: DataType, r: Array, towards: Array, away: Array
) -> tuple[Array, Array]:
    """The lowest and highest value that may stand for `|r|`, with overflow allowed for."""
    fmt = data_type.format
    assert fmt is not None
    low, high, top = np.abs(r) - towards, np.abs(r) + away, fmt.largest
    if fmt.nan_codes == "none":  # It saturates.
        bottom = data_type.lowest or -top
        floor, ceiling = np.where(r < 0, -top, bottom), np.where(r < 0, -bottom, top)
        return np.clip(low, floor, ceiling), np.clip(high, floor, ceiling)
    return np.where(np.abs(low) > top, np.copysign(np.inf, low), low), np.where(
        high > top, np.inf, high
    )


def is_in_range(data_type: DataType, x: Array, r: Array, towards: Array, away: Array) -> Array:
    fmt = data_type.format
    assert fmt is not None
    has_nan = fmt.nan_codes != "none"
    low, high = allowed_range(data_type, r, towards, away)
    mirrored = np.where(r < 0, -x, x)
    passes = (low <= mirrored) & (mirrored <= high)
    if data_type.flushes:
        passes |= (x == 0) & (low < fmt.smallest_normal)
    if has_nan and not fmt.has_infinity:  # It overflows to NaN.
        passes |= np.isnan(x) & (high == np.inf)
    passes |= np.isinf(towards) & np.isinf(away)
    passes &= (towards >= 0) & (away >= 0)
    return np.where(np.isnan(r), np.isnan(x) | (not has_nan), passes)
