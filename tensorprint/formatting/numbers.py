"""The text of one finite number, from its exact stored value."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any

import numpy as np

from tensorprint.dtypes import FloatFormat

AUTO_SCIENTIFIC_FROM = 1e12
_NUMPY_TYPES: dict[int, Any] = {10: np.float16, 23: np.float32, 52: np.float64}  # by mantissa bits


def format_fixed(value: Any, precision: int) -> str:
    """Format as C's `%.{precision}f`. `value` may be a longdouble, which `%` would round first."""
    if isinstance(value, float):
        return f"{value:.{precision}f}"
    return np.format_float_positional(value, precision, unique=False, trim="k").rstrip(".")


def format_scientific(value: Any, precision: int) -> str:
    """Format as C's `%.{precision}e`."""
    if isinstance(value, float):
        return f"{value:.{precision}e}"
    return np.format_float_scientific(value, precision, unique=False, trim="k").replace(".e", "e")


def format_automatic(value: Any, precision: int) -> str:
    """Format in fixed notation, unless the text would be very long or would read as zero."""
    if abs(value) >= AUTO_SCIENTIFIC_FROM:
        return format_scientific(value, precision)
    text = format_fixed(value, precision)
    return format_scientific(value, 0) if value and not text.strip("-0.") else text


def format_shortest(value: Any, fmt: FloatFormat) -> str:
    """Return the fewest digits that read back as `value` in the format `fmt`.

    A whole number below 1e16 is written in full.
    """
    magnitude = abs(value)
    if magnitude < 1e16 and magnitude == int(magnitude):
        return format_fixed(value, 0)
    if fmt.bits > 64 or fmt.mantissa_bits in _NUMPY_TYPES:
        typed = _NUMPY_TYPES.get(fmt.mantissa_bits, np.longdouble)(magnitude)
        mantissa, _, power = np.format_float_scientific(typed, unique=True, trim="-").partition("e")
        digits, exponent = mantissa.replace(".", ""), int(power)
    else:
        digits, exponent = _find_shortest_digits(magnitude, fmt)
    sign = "-" if value < 0 else ""
    if magnitude >= 1e16 or exponent < -4:
        mantissa = f"{digits[0]}.{digits[1:]}".removesuffix(".")
        return f"{sign}{mantissa}e{exponent:+03d}"
    if exponent < 0:
        return f"{sign}0.{'0' * (-exponent - 1)}{digits}"
    return f"{sign}{digits[: exponent + 1]}.{digits[exponent + 1 :]}"


def format_significant(value: Any, digits: int) -> str:
    """Format as C's `%.{digits}g`, but keep all the integer digits of a number below a million."""
    if isinstance(value, int):
        return str(value)
    if not np.isfinite(value):
        return str(float(value))
    text = format_scientific(value, digits - 1)
    mantissa, _, power = text.partition("e")
    exponent = int(power)
    if -4 <= exponent < max(digits, 6):
        return _trim_zeros(format_fixed(value, max(digits - 1 - exponent, 0)))
    return f"{_trim_zeros(mantissa)}e{power}"


def _trim_zeros(text: str) -> str:
    return text.rstrip("0").rstrip(".") if "." in text else text


@lru_cache(maxsize=2**16)
def _find_shortest_digits(magnitude: float, fmt: FloatFormat) -> tuple[str, int]:
    """Return the digits and exponent of the shortest decimal that rounds to `magnitude` in `fmt`."""
    fraction, power = math.frexp(magnitude)
    gap = 2.0 ** (max(power - 1, fmt.min_exponent) - fmt.mantissa_bits)
    at_binade_start = fraction == 0.5 and power - 1 > fmt.min_exponent
    low, high = magnitude - gap / (4 if at_binade_start else 2), magnitude + gap / 2
    wins_ties = magnitude / gap % 2 == 0
    for precision in range(17):
        mantissa, _, power_of_ten = f"{magnitude:.{precision}e}".partition("e")
        nearest, scale = int(mantissa.replace(".", "")), int(power_of_ten) - precision
        # Above a power of two the gap is wider, so the decimal after the nearest may fit.
        for candidate in (nearest, nearest + 1):
            read_back = float(f"{candidate}e{scale}")
            if low < read_back < high or (wins_ties and read_back in (low, high)):
                return str(candidate).rstrip("0"), scale + len(str(candidate)) - 1
    raise AssertionError("17 digits always read back")


def format_rounded_up(value: Any) -> str:
    """Format a positive `value` to three digits, so that it reads back as no less than `value`."""
    from decimal import ROUND_CEILING, Context, Decimal

    nearest = Context(prec=3).divide(*map(Decimal, value.as_integer_ratio()))
    if float(nearest) < value:
        nearest = Context(prec=3, rounding=ROUND_CEILING).divide(
            *map(Decimal, value.as_integer_ratio())
        )
    return format_significant(max(float(nearest), math.ulp(0.0)), 3)
