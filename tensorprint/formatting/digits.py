"""The digits of many numbers at once, by integer array arithmetic.

Each function fills `out`, a uint8 matrix of blanks with one right-aligned cell a row. The float
ones return a mask of the cells that they cannot vouch for, which the scalar path then writes.
"""

from __future__ import annotations

import numpy as np

from tensorprint.dtypes import Array
from tensorprint.formatting.numbers import AUTO_SCIENTIFIC_FROM

MAX_PRECISION = 14
_ZERO, _BLANK, _MINUS = np.uint8(ord("0")), np.uint8(ord(" ")), np.uint8(ord("-"))
_POWERS = np.array([float(f"1e{power}") for power in range(-128, 128)])


def write_integers(out: Array, values: Array) -> None:
    negative = values < 0
    sizes = values.astype(np.uint64)
    np.negative(sizes, out=sizes, where=negative)  # Right for the lowest int64 too.
    _write_decimal(out, sizes, negative, 0)


def write_fixed(out: Array, values: Array, precision: int, *, automatic: bool) -> Array:
    sizes = np.abs(values, dtype=np.float64)
    scaled = sizes * 10.0**precision
    rounded = np.rint(scaled)
    doubtful: Array = ~(scaled < 2.0**52)
    # 24 bits times 5^12 fit in 53, so for float32 the product is exact and rint ties as C does.
    if values.dtype.itemsize > 4 or precision > 12:
        doubtful |= _near_tie(scaled, rounded)
    if automatic:
        doubtful |= (sizes >= AUTO_SCIENTIFIC_FROM) | ((rounded == 0) & (sizes != 0))
    rounded[doubtful] = 0
    if not doubtful.all():
        _write_decimal(out, rounded, np.signbit(values) & ~doubtful, precision)
    return doubtful


def write_scientific(out: Array, values: Array, precision: int) -> Array:
    sizes = np.abs(values, dtype=np.float64)
    zero = sizes == 0
    doubtful: Array = ~((sizes > 1e-98) & (sizes < 1e98) | zero)
    sizes[doubtful | zero] = 1
    exponents = np.floor(np.log10(sizes)).astype(np.int64)
    scaled = sizes * _POWERS[128 + precision - exponents]
    rounded = np.rint(scaled)
    # At either end of the decade, log10 or the rounding may have picked the wrong exponent.
    in_decade = (scaled >= 10.0**precision * (1 + 2.0**-50)) | (sizes == 1)
    doubtful |= _near_tie(scaled, rounded) | ~in_decade | (rounded >= 10.0 ** (precision + 1))
    rounded[doubtful | zero] = 0
    if not doubtful.all():
        _write_decimal(out[:, :-4], rounded, np.signbit(values) & ~doubtful, precision)
        out[:, -4] = ord("e")
        out[:, -3] = np.where(exponents < 0, ord("-"), ord("+"))
        tens, units = np.divmod(np.abs(exponents).astype(np.uint8), 10)
        out[:, -2], out[:, -1] = tens + _ZERO, units + _ZERO
    return doubtful


def _near_tie(scaled: Array, rounded: Array) -> Array:
    near: Array = 0.5 - np.abs(scaled - rounded) <= scaled * 2.0**-50
    return near


def _write_decimal(out: Array, sizes: Array, negative: Array, decimals: int) -> None:
    """Write whole numbers, with a point before their last `decimals` digits."""
    largest = int(sizes.max())
    rest: Array = sizes.astype(np.uint32 if largest < 2**32 else np.uint64)
    digit_count = max(len(str(largest)), decimals + 1)
    column = out.shape[1] - 1
    sign_is_due = negative
    for place in range(digit_count):
        if place == decimals and decimals:
            out[:, column] = ord(".")
            column -= 1
        higher = rest // 10
        digit = (rest - higher * 10).astype(np.uint8) + _ZERO
        if place > decimals:
            has_digit = rest != 0
            digit = np.where(has_digit, digit, _sign(sign_is_due))
            sign_is_due = sign_is_due & has_digit
        out[:, column] = digit
        rest = higher
        column -= 1
    if sign_is_due.any():
        out[:, column] = _sign(sign_is_due)


def _sign(negative: Array) -> Array:
    signs: Array = negative.view(np.uint8) * (_MINUS - _BLANK) + _BLANK
    return signs
