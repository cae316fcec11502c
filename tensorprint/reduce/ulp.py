"""The distance between floats, counted in representable values. The two zeros count as one.

A value's *rank* is its signed number of steps from zero, once it is rounded to a given format.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tensorprint.dtypes import Array, FloatFormat

_MANTISSA_BITS = 52  # of float64


def float64_distances(xp: Any, left: Any, right: Any, fmt: FloatFormat) -> Any:
    """Return the distances of finite float64 arrays of any library, as int64.

    A distance of 2**63 or more wraps around to a negative number.
    """
    left, right = _float64_ranks(xp, left, fmt), _float64_ranks(xp, right, fmt)
    return xp.maximum(left, right) - xp.minimum(left, right)


def distances(left: Array, right: Array, fmt: FloatFormat) -> Array:
    """Return the distances of finite NumPy arrays. For complex numbers, the further part counts."""
    if left.dtype.kind == "c":
        real, imaginary = (
            distances(left.real, right.real, fmt),
            distances(left.imag, right.imag, fmt),
        )
        return np.asarray(np.maximum(real, imaginary))
    if left.dtype == np.float64 and fmt.mantissa_bits <= _MANTISSA_BITS:
        return np.asarray(float64_distances(np, left, right, fmt)).view(np.uint64)
    left, right = _longdouble_ranks(left, fmt), _longdouble_ranks(right, fmt)
    gaps: Array = np.maximum(left, right) - np.minimum(left, right)
    return gaps if gaps.dtype == object else gaps.view(np.uint64)


def _float64_ranks(xp: Any, values: Any, fmt: FloatFormat) -> Any:
    """Return the ranks in `fmt` of float64 values.

    The bits of a float64 already count steps from zero. It remains to correct the exponent's bias,
    and to round off the mantissa bits that `fmt` lacks.
    """
    sizes = xp.abs(values)
    ranks = sizes.view(xp.int64)
    if dropped := _MANTISSA_BITS - fmt.mantissa_bits:
        is_subnormal = sizes < fmt.smallest_normal
        # The last bit of this number is worth one subnormal step, so adding it rounds to steps.
        rounder = math.ldexp(fmt.smallest_normal, dropped)
        subnormal = (sizes + rounder).view(xp.int64) - int(np.float64(rounder).view(np.int64))
        ranks -= (1022 + fmt.min_exponent) << _MANTISSA_BITS
        ranks += (ranks >> dropped & 1) + (2 ** (dropped - 1) - 1)  # To nearest, ties to even.
        ranks >>= dropped
        ranks = xp.where(is_subnormal, subnormal, ranks)
    signs = values.view(xp.int64) >> 63  # -1 or 0, so the next two lines negate or do nothing.
    ranks ^= signs
    ranks -= signs
    return ranks


def _longdouble_ranks(values: Array, fmt: FloatFormat) -> Array:
    """Return ranks as int64 if they fit, and otherwise as Python's integers."""
    sizes = np.abs(values)
    spacing = fmt.spacing(sizes)
    binades = np.frexp(spacing)[1] - 1 - (fmt.min_exponent - fmt.mantissa_bits)
    steps = np.rint(sizes / spacing)
    if fmt.bits <= 64 and binades.max(initial=0) < 2 ** (63 - fmt.mantissa_bits) - 2:
        ranks = (binades.astype(np.int64) << fmt.mantissa_bits) + steps.astype(np.int64)
    else:
        pairs = zip(binades.tolist(), steps, strict=True)
        ranks = np.array([(n << fmt.mantissa_bits) + int(step) for n, step in pairs], object)
    return np.asarray(np.where(values < 0, -ranks, ranks))
