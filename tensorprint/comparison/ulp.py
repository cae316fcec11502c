"""The distance between floats, counted in representable values. The two zeros count as one."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorprint import dtypes
from tensorprint.dtypes import Array, FloatFormat
from tensorprint.scratch import scratch


def distances(actual: Array, expected: Array, a: Array, e: Array, nonfinite: Array) -> Array:
    """In actual's format, from the values as stored and as widened. Of complex: the further part."""
    described = dtypes.info(actual.dtype)
    fmt = described.format
    assert fmt is not None
    if actual.dtype == expected.dtype and described.kind == "float" and fmt.bits <= 64:
        return between_codes(dtypes.codes(actual), dtypes.codes(expected), fmt)
    if actual.dtype == np.float32 and e.dtype == np.float64:  # The usual kind of reference.
        nearest = scratch("nearest", e.size, np.float32)
        nearest[...] = e
        if np.isfinite(nearest).all():
            return between_codes(dtypes.codes(actual), dtypes.codes(nearest), fmt)
    if nonfinite.size:
        a, e = a.copy(), e.copy()
        a[nonfinite] = e[nonfinite] = 0
    parts = [(a.real, e.real), (a.imag, e.imag)] if a.dtype.kind == "c" else [(a, e)]
    ranked = [(_ordinals(x, fmt), _ordinals(y, fmt)) for x, y in parts]
    gaps = [np.maximum(x, y) - np.minimum(x, y) for x, y in ranked]
    gaps = [gap if gap.dtype == object else gap.view(np.uint64) for gap in gaps]
    return gaps[0] if len(gaps) == 1 else np.maximum(*gaps)


def between_codes(left: Array, right: Array, fmt: FloatFormat) -> Array:
    """Codes are a sign and a magnitude, and the magnitudes are in the order of the values.

    The result is in a scratch buffer.
    """
    signed, sign_bit = np.dtype(f"i{left.itemsize}"), fmt.bits - fmt.signed
    below_sign = left.dtype.type(2**sign_bit - 1)
    gaps, other, opposite = (scratch(f"ulp {nth}", left.size, left.dtype) for nth in range(3))
    np.bitwise_and(left, below_sign, out=gaps)
    np.bitwise_and(right, below_sign, out=other)
    if sign_bit == 8 * left.itemsize:
        np.subtract(np.maximum(gaps, other), np.minimum(gaps, other), out=gaps)
        return gaps
    # With equal signs the gap is |l - r|. With opposite ones it is l + r, which is no less.
    np.bitwise_xor(left, right, out=opposite)
    opposite >>= sign_bit
    gaps += other
    opposite *= gaps
    gaps -= other
    gaps -= other
    np.abs(gaps.view(signed), out=gaps.view(signed))
    np.maximum(gaps, opposite, out=gaps)
    return gaps


def _ordinals(values: Array, fmt: FloatFormat) -> Array:
    """The signed rank, from zero, of the nearest value of the format."""
    if values.dtype == np.float64 and fmt.mantissa_bits < 52:
        return np.asarray(ranks_of_float64(np, values, fmt))
    sizes = np.abs(values)
    gap = fmt.spacing(sizes)
    binades = np.frexp(gap)[1] - 1 - (fmt.min_exponent - fmt.mantissa_bits)
    steps = np.rint(sizes / gap)
    if fmt.bits <= 64 and binades.max(initial=0) < 2 ** (63 - fmt.mantissa_bits) - 2:
        ranks = (binades.astype(np.int64) << fmt.mantissa_bits) + steps.astype(np.int64)
    else:
        pairs = zip(binades.tolist(), steps, strict=True)
        ranks = np.array([(n << fmt.mantissa_bits) + int(step) for n, step in pairs], object)
    return np.asarray(np.where(values < 0, -ranks, ranks))


def ranks_of_float64(xp: Any, values: Any, fmt: FloatFormat) -> Any:
    """`_ordinals` for any array library. A normal float64's code is its rank already, but for the
    extra bits and the exponent's bias."""
    sizes = xp.abs(values)
    ranks = sizes.view(xp.int64)
    if dropped := 52 - fmt.mantissa_bits:
        is_tiny = sizes < fmt.smallest_normal
        tiny = xp.astype(
            xp.round(xp.where(is_tiny, sizes, 0.0) / (fmt.smallest_normal * fmt.epsilon)), xp.int64
        )
        ranks -= (1022 + fmt.min_exponent) << 52
        ranks += (ranks >> dropped & 1) + (2 ** (dropped - 1) - 1)  # To nearest, ties to even.
        ranks >>= dropped
        ranks = xp.where(is_tiny, tiny, ranks)
    signs = values.view(xp.int64) >> 63
    ranks ^= signs
    ranks -= signs
    return ranks
