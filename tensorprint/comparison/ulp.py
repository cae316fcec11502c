"""The distance between floats, counted in representable values. The two zeros count as one."""

from __future__ import annotations

import numpy as np

from tensorprint import dtypes
from tensorprint.dtypes import Array, FloatFormat


def distances(actual: Array, expected: Array, a: Array, e: Array, nonfinite: Array) -> Array:
    """In actual's format, from the values as stored and as widened. Of complex: the further part."""
    described = dtypes.info(actual.dtype)
    layout = described.format
    assert layout is not None
    if actual.dtype == expected.dtype and described.kind == "float" and layout.bits <= 64:
        return _between_codes(dtypes.codes(actual), dtypes.codes(expected), layout)
    if nonfinite.size:
        a, e = a.copy(), e.copy()
        a[nonfinite] = e[nonfinite] = 0
    parts = [(a.real, e.real), (a.imag, e.imag)] if a.dtype.kind == "c" else [(a, e)]
    ranked = [(_ordinals(x, layout), _ordinals(y, layout)) for x, y in parts]
    gaps = [np.maximum(x, y) - np.minimum(x, y) for x, y in ranked]
    gaps = [gap if gap.dtype == object else gap.view(np.uint64) for gap in gaps]
    return gaps[0] if len(gaps) == 1 else np.maximum(*gaps)


def _between_codes(left: Array, right: Array, layout: FloatFormat) -> Array:
    """Codes are a sign and a magnitude, and the magnitudes are in the order of the values."""
    below_sign = left.dtype.type(2 ** (layout.bits - layout.signed) - 1)
    left_size, right_size = left & below_sign, right & below_sign
    gaps: Array = np.maximum(left_size, right_size)
    nearer = np.minimum(left_size, right_size, out=left_size)
    gaps -= nearer
    opposite = np.bitwise_xor(left, right, out=right_size) > below_sign
    if opposite.any():  # The way leads through zero.
        nearer *= opposite
        gaps += nearer
        gaps += nearer
    return gaps


def _ordinals(values: Array, layout: FloatFormat) -> Array:
    """The signed rank, from zero, of the nearest value of the format."""
    sizes = np.abs(values)
    if sizes.dtype == np.float64 and layout.mantissa_bits < 52:
        # A normal float64's code is its rank already, but for the extra bits and the exponent's bias.
        dropped, ranks = 52 - layout.mantissa_bits, sizes.view(np.int64)
        tiny = np.flatnonzero(sizes < layout.smallest_normal)
        tiny_ranks = np.rint(sizes[tiny] / (layout.smallest_normal * layout.epsilon))
        ranks -= (1022 + layout.min_exponent) << 52
        ranks += (ranks >> dropped & 1) + (2 ** (dropped - 1) - 1)  # To nearest, ties to even.
        ranks >>= dropped
        ranks[tiny] = tiny_ranks
        signs = values.view(np.int64) >> 63
        ranks ^= signs
        ranks -= signs
        return ranks
    gap = layout.spacing(sizes)
    binades = np.frexp(gap)[1] - 1 - (layout.min_exponent - layout.mantissa_bits)
    steps = np.rint(sizes / gap)
    if layout.bits <= 64 and binades.max(initial=0) < 2 ** (63 - layout.mantissa_bits) - 2:
        ranks = (binades.astype(np.int64) << layout.mantissa_bits) + steps.astype(np.int64)
    else:
        pairs = zip(binades.tolist(), steps, strict=True)
        ranks = np.array([(n << layout.mantissa_bits) + int(step) for n, step in pairs], object)
    return np.where(values < 0, -ranks, ranks)
