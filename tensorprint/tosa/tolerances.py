"""The modes that give each element a tolerance, and the range check that they share.

The result, the reference and the bounds are all float64 here.
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from tensorprint.dtypes import Array, FloatFormat
from tensorprint.tosa.settings import Settings
from tensorprint.tosa.types import DataType

_MXINT8_STEP = 1 / 64


def allowed_errors(settings: Settings, reference: Array, bounds: Any) -> tuple[Any, Any]:
    """Return how far each element may lie from the reference: towards zero, and away from it."""
    fmt, numbers = settings.data_type.format, settings.numbers
    assert fmt is not None
    allowed: Any
    match settings.mode:
        case "ULP":
            unit = _MXINT8_STEP if settings.type_name == "MXINT8" else _ulp_sizes(fmt, reference)
            allowed = unit * numbers["ulp"]
            if numbers["ulp_lower"] != numbers["ulp"]:
                return unit * numbers["ulp_lower"], allowed
        case "ABS_ERROR":
            allowed = _abs_error_tolerance(fmt, numbers, reference, bounds)
        case "MAX_RELATIVE":
            floor = max(numbers["max"], fmt.smallest_normal) * fmt.epsilon * numbers["ulp_bound"]
            allowed = np.maximum(numbers["max"] * numbers["scale"], floor)
        case "RELATIVE":
            floor = numbers["ulp_bound"] * _ulp_sizes(fmt, reference)
            allowed = np.maximum(numbers["max"] * numbers["scale"], floor)
        case "REDUCE_PRODUCT":
            growth = np.float64(1 + fmt.epsilon / 2) ** numbers["n"] - 1
            allowed = np.maximum(np.abs(reference), fmt.smallest_normal) * growth
        case "PRECOMPUTED":
            allowed = bounds
        case "FROM_BLOCK":
            allowed = _from_block_tolerance(fmt, reference, bounds)
        case _:
            allowed = 0.0
    return allowed, allowed


def _ulp_sizes(fmt: FloatFormat, reference: Array) -> Array:
    """Return the size of an ulp at each value. TOSA gives none to a zero, a NaN or an infinity."""
    sizes = fmt.spacing(reference)
    sizes[(reference == 0) | ~np.isfinite(reference)] = 0
    return sizes


def _abs_error_tolerance(
    fmt: FloatFormat, numbers: dict[str, Any], reference: Array, bounds: Array
) -> Array:
    """Return each element's allowed absolute error in mode ABS_ERROR.

    It is a magnitude, times `2 ** (-mantissa_bits / normal_divisor)`, times a factor. The magnitude
    is the reference's and the factor is `bounds + base_bound`. With `bound_as_magnitude`, they are
    `bounds` and `base_bound`.
    """
    base = np.float64(numbers["base_bound"])
    factor: Any
    if numbers["bound_as_magnitude"]:
        magnitude, factor = bounds, base
    else:
        magnitude, factor = reference, bounds + base
    allowed: Array = np.maximum(np.abs(magnitude), fmt.smallest_normal)
    if numbers["lower_bound"] > 0:
        allowed = np.maximum(allowed, numbers["lower_bound"] / factor)
    allowed *= np.exp2(np.float64(-fmt.mantissa_bits) / numbers["normal_divisor"])
    allowed *= factor
    allowed[~np.isfinite(factor) & (magnitude == 0)] = 0
    if numbers["max_compare"] > 0:
        allowed = np.maximum(allowed, numbers["max_compare"])
    return allowed


def _from_block_tolerance(fmt: FloatFormat, reference: Array, scales: Array) -> Array:
    """Return one ulp of each value as it is stored under its block's scale."""
    stored = reference / scales
    stored[(stored == 0) | np.isinf(stored)] = 1
    allowed: Array = np.maximum(fmt.spacing(stored) * scales, fmt.smallest_normal)
    is_normal = np.isfinite(reference) & (np.abs(reference) >= sys.float_info.min)
    allowed[np.isnan(scales) | ~is_normal] = 0
    return allowed


def allowed_range(
    data_type: DataType, reference: Array, towards: Array, away: Array
) -> tuple[Array, Array]:
    """Return the lowest and highest value that may stand for `|reference|`, after any overflow."""
    fmt = data_type.format
    assert fmt is not None
    low, high = np.abs(reference) - towards, np.abs(reference) + away
    if fmt.nan_codes == "none":  # Such a type saturates.
        lowest = data_type.lowest or -fmt.largest
        floor = np.where(reference < 0, -fmt.largest, lowest)
        ceiling = np.where(reference < 0, -lowest, fmt.largest)
        return np.clip(low, floor, ceiling), np.clip(high, floor, ceiling)
    low = np.where(np.abs(low) > fmt.largest, np.copysign(np.inf, low), low)
    high = np.where(high > fmt.largest, np.inf, high)
    return low, high


def is_in_range(
    data_type: DataType, result: Array, reference: Array, towards: Array, away: Array
) -> Array:
    """Return a mask of the results that the allowed errors let pass."""
    fmt = data_type.format
    assert fmt is not None
    has_nan = fmt.nan_codes != "none"
    low, high = allowed_range(data_type, reference, towards, away)
    mirrored = np.where(reference < 0, -result, result)
    passes = (low <= mirrored) & (mirrored <= high)
    if data_type.flushes:
        passes |= (result == 0) & (low < fmt.smallest_normal)
    if has_nan and not fmt.has_infinity:  # Such a type overflows to NaN.
        passes |= np.isnan(result) & (high == np.inf)
    passes |= np.isinf(towards) & np.isinf(away)
    passes &= (towards >= 0) & (away >= 0)
    return np.where(np.isnan(reference), np.isnan(result) | (not has_nan), passes)
