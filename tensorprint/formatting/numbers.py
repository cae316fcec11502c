"""The text of one finite number, from its exact stored value."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any

import numpy as np

from tensorprint.dtypes import FloatFormat

AUTO_SCIENTIFIC_FROM = 1e12
_NUMPY_TYPES: dict[int, Any] = {10: np.float16, 23: np.float32, 52: np.float64}  # by mantissa bits


def fixed(value: Any, precision: int) -> str:
    """C's `%.{precision}f`. `value` is a float, or a longdouble, which `%` would round first."""
    if isinstance(value, float):
        return f"{value:.{precision}f}"
    return np.format_float_positional(value, precision, unique=False, trim="k").rstrip(".")


def scientific(value: Any, precision: int) -> str:
    """C's `%.{precision}e`."""
    if isinstance(value, float):
        return f"{value:.{precision}e}"
    return np.format_float_scientific(value, precision, unique=False, trim="k").replace(".e", "e")


def automatic(value: Any, precision: int) -> str:
    """`fixed`, except for what would be very long or would read as zero."""
    if abs(value) >= AUTO_SCIENTIFIC_FROM:
        return scientific(value, precision)
    text = fixed(value, precision)
    return scientific(value, 0) if value and not text.strip("-0.") else text


def shortest(value: Any, fmt: FloatFormat) -> str:
    """The fewest digits that read back as `value` in its format, with all its integer digits."""
    size = abs(value)
    if size < 1e16 and size == int(size):
        return fixed(value, 0)
    if fmt.bits > 64 or fmt.mantissa_bits in _NUMPY_TYPES:
        typed = _NUMPY_TYPES.get(fmt.mantissa_bits, np.longdouble)(size)
        mantissa, _, power = np.format_float_scientific(typed, unique=True, trim="-").partition("e")
        digits, exponent = mantissa.replace(".", ""), int(power)
    else:
        digits, exponent = _narrow_digits(size, fmt)
    sign = "-" if value < 0 else ""
    if size >= 1e16 or exponent < -4:
        return f"{sign}{digits[0]}{'.' * (len(digits) > 1)}{digits[1:]}e{exponent:+03d}"
    if exponent < 0:
        return f"{sign}0.{'0' * (-exponent - 1)}{digits}"
    return f"{sign}{digits[: exponent + 1]}.{digits[exponent + 1 :]}"


def significant(value: Any, digits: int) -> str:
    """Like C's `%.{digits}g`, but it keeps a number's integer digits below a million."""
    if isinstance(value, int):
        return str(value)
    if not np.isfinite(value):
        return str(float(value))
    text = scientific(value, digits - 1)
    mantissa, _, power = text.partition("e")
    exponent = int(power)
    if -4 <= exponent < max(digits, 6):
        return _trimmed(fixed(value, max(digits - 1 - exponent, 0)))
    return f"{_trimmed(mantissa)}e{power}"


def _trimmed(text: str) -> str:
    return text.rstrip("0").rstrip(".") if "." in text else text


@lru_cache(maxsize=2**16)
def _narrow_digits(size: float, fmt: FloatFormat) -> tuple[str, int]:
    """Digits and exponent of the shortest decimal that is nearer to `size` than to a neighbour."""
    fraction, power = math.frexp(size)
    gap = 2.0 ** (max(power - 1, fmt.min_exponent) - fmt.mantissa_bits)
    at_binade_start = fraction == 0.5 and power - 1 > fmt.min_exponent
    low, high = size - gap / (4 if at_binade_start else 2), size + gap / 2
    wins_ties = size / gap % 2 == 0
    for precision in range(17):
        mantissa, _, power_of_ten = f"{size:.{precision}e}".partition("e")
        nearest, scale = int(mantissa.replace(".", "")), int(power_of_ten) - precision
        # Above a power of two the gap is wider, so the decimal after the nearest may fit.
        for candidate in (nearest, nearest + 1):
            read_back = float(f"{candidate}e{scale}")
            if low < read_back < high or (wins_ties and read_back in (low, high)):
                return str(candidate).rstrip("0"), scale + len(str(candidate)) - 1
    raise AssertionError("17 digits always read back")


def rounded_up(value: Any) -> str:
    """A text of three digits that reads back as no less than the positive `value`."""
    from decimal import ROUND_CEILING, Context, Decimal

    nearest = Context(prec=3).divide(*map(Decimal, value.as_integer_ratio()))
    if float(nearest) < value:
        nearest = Context(prec=3, rounding=ROUND_CEILING).divide(
            *map(Decimal, value.as_integer_ratio())
        )
    return significant(max(float(nearest), math.ulp(0.0)), 3)
