"""The digits of many numbers at once, by integer array arithmetic.

Each function fills `out`, a uint8 matrix of blanks, with one right-aligned number in each row. The
functions for floats return a mask of the values that they could not round with certainty. The
caller writes those one at a time.
"""

from __future__ import annotations

import numpy as np

from tensorprint.dtypes import Array
from tensorprint.formatting.numbers import AUTO_SCIENTIFIC_FROM

MAX_PRECISION = 14
_ZERO, _BLANK, _MINUS = np.uint8(ord("0")), np.uint8(ord(" ")), np.uint8(ord("-"))
_POWERS = np.array([float(f"1e{power}") for power in range(-128, 128)])


def write_integers(out: Array, values: Array) -> None:
    """Write integers in decimal."""
    negative = values < 0
    magnitudes = values.astype(np.uint64)
    np.negative(magnitudes, out=magnitudes, where=negative)  # Right for the lowest int64 too.
    _write_decimal(out, magnitudes, negative, 0)


def write_fixed(out: Array, values: Array, precision: int, *, automatic: bool) -> Array:
    """Write floats as `%f` does. With `automatic`, skip those that need scientific notation."""
    magnitudes = np.abs(values, dtype=np.float64)
    scaled = magnitudes * 10.0**precision
    rounded = np.rint(scaled)
    skipped: Array = ~(scaled < 2.0**52)
    # 24 bits times 5^12 fit in 53, so for float32 the product is exact and rint ties as C does.
    if values.dtype.itemsize > 4 or precision > 12:
        skipped |= _is_near_tie(scaled, rounded)
    if automatic:
        skipped |= (magnitudes >= AUTO_SCIENTIFIC_FROM) | ((rounded == 0) & (magnitudes != 0))
    rounded[skipped] = 0
    if not skipped.all():
        _write_decimal(out, rounded, np.signbit(values) & ~skipped, precision)
    return skipped


def write_scientific(out: Array, values: Array, precision: int) -> Array:
    """Write floats as `%e` does."""
    magnitudes = np.abs(values, dtype=np.float64)
    zero = magnitudes == 0
    skipped: Array = ~((magnitudes > 1e-98) & (magnitudes < 1e98) | zero)
    magnitudes[skipped | zero] = 1
    exponents = np.floor(np.log10(magnitudes)).astype(np.int64)
    scaled = magnitudes * _POWERS[128 + precision - exponents]
    rounded = np.rint(scaled)
    # At either end of the decade, log10 or the rounding may have picked the wrong exponent.
    in_decade = (scaled >= 10.0**precision * (1 + 2.0**-50)) | (magnitudes == 1)
    skipped |= _is_near_tie(scaled, rounded) | ~in_decade | (rounded >= 10.0 ** (precision + 1))
    rounded[skipped | zero] = 0
    if not skipped.all():
        _write_decimal(out[:, :-4], rounded, np.signbit(values) & ~skipped, precision)
        out[:, -4] = ord("e")
        out[:, -3] = np.where(exponents < 0, ord("-"), ord("+"))
        tens, units = np.divmod(np.abs(exponents).astype(np.uint8), 10)
        out[:, -2], out[:, -1] = tens + _ZERO, units + _ZERO
    return skipped


def _is_near_tie(scaled: Array, rounded: Array) -> Array:
    """Return a mask of the values so near a tie that the error of scaling may have decided it."""
    near: Array = 0.5 - np.abs(scaled - rounded) <= scaled * 2.0**-50
    return near


def _write_decimal(out: Array, magnitudes: Array, negative: Array, decimals: int) -> None:
    """Write whole numbers, with a point before their last `decimals` digits."""
    largest = int(magnitudes.max())
    rest: Array = magnitudes.astype(np.uint32 if largest < 2**32 else np.uint64)
    digit_count = max(len(str(largest)), decimals + 1)
    column = out.shape[1] - 1
    needs_sign = negative
    for place in range(digit_count):
        if place == decimals and decimals:
            out[:, column] = ord(".")
            column -= 1
        higher = rest // 10
        digit = (rest - higher * 10).astype(np.uint8) + _ZERO
        if place > decimals:
            has_digit = rest != 0
            digit = np.where(has_digit, digit, _encode_signs(needs_sign))
            needs_sign = needs_sign & has_digit
        out[:, column] = digit
        rest = higher
        column -= 1
    if needs_sign.any():
        out[:, column] = _encode_signs(needs_sign)


def _encode_signs(negative: Array) -> Array:
    """Return the character code of a minus where `negative` is set, and of a blank elsewhere."""
    signs: Array = negative.view(np.uint8) * (_MINUS - _BLANK) + _BLANK
    return signs
