"""Sums of squares over the finite pairs, for the relative L2 error and the cosine.

They are held as fractions, so that no size overflows and merging is exact.
"""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from tensorprint.comparison.block_diff import BlockDiff
from tensorprint.dtypes import Array
from tensorprint.nditer import Region
from tensorprint.sources import devices, map_reduce
from tensorprint.sources.base import Source, split_mask
from tensorprint.summary.moments import dot, exact, nearest_float

# By itemsize: sums in this range have neither overflowed nor lost digits to underflow.
_SAFE_SUMS = {4: (1e-24, 1e36), 8: (1e-280, 1e300)}
# The product follows from the three norms, but cancels once one side is far the larger.
_LOPSIDED = 16
_RUN = 2**16  # elements that are widened at a time
_DIGITS = 12  # The later ones depend on the order of the sums.


class Norms(NamedTuple):
    count: int = 0  # type: ignore[assignment]
    actual: Fraction = Fraction(0)
    expected: Fraction = Fraction(0)
    difference: Fraction = Fraction(0)
    product: Fraction = Fraction(0)

    @classmethod
    def merged(cls, parts: Sequence[Norms]) -> Norms:
        filled = [part for part in parts if part.count]
        if len(filled) < 2:
            return filled[0] if filled else cls()
        return cls(*(sum(column[1:], column[0]) for column in zip(*filled, strict=True)))

    @classmethod
    def of(cls, a: Array, e: Array, difference: Fraction) -> Norms:
        """Of finite values, given the `squares` of their difference."""
        actual, expected = squares(a), squares(e)
        product = (actual + expected - difference) / 2
        if actual and expected and not 1 / _LOPSIDED < actual / expected < _LOPSIDED:
            product = _product(a, e)
        return cls(a.size, actual, expected, difference, product)

    @classmethod
    def of_pair(cls, pair: BlockDiff) -> Norms:
        if pair.is_text:
            return cls()
        a, e, error = pair.a, pair.e, pair.error  # The error is 0 where they are not finite.
        if pair.overflowed.size:
            difference = squares(np.delete(error, pair.overflowed))
            difference += 16 * squares(pair.quartered()[0])
        else:
            difference = squares(error)
        if pair.nonfinite.size:
            a, e = np.delete(a, pair.nonfinite), np.delete(e, pair.nonfinite)
        return cls.of(a, e, difference)

    @property
    def relative_error(self) -> float | None:
        if not self.expected:
            return None
        return _trimmed(nearest_float(self.difference / self.expected, root=True))

    @property
    def cosine(self) -> float | None:
        if not (self.actual and self.expected):
            return None
        size = nearest_float(self.product**2 / (self.actual * self.expected), root=True)
        return min(_trimmed(size), 1.0) * (-1 if self.product < 0 else 1)


def squares(values: Array) -> Fraction:
    """The sum of the squared magnitudes of finite values."""
    return _product(values, values)


def _product(left: Array, right: Array) -> Fraction:
    """The real part of the inner product of finite values of one dtype."""
    if left.dtype == object:
        return Fraction(sum(left * right))
    if left.dtype.kind == "f" and left.itemsize in _SAFE_SUMS:
        low, high = _SAFE_SUMS[left.itemsize]
        if low < abs(total := dot(left, right)) < high:
            return exact(total)
    total = Fraction(0)
    for run in (slice(n, n + _RUN) for n in range(0, left.size if left.any() else 0, _RUN)):
        one, scale = _normalised(left[run])
        other, other_scale = (one, scale) if right is left else _normalised(right[run])
        total += exact(dot(one, other)) * scale * other_scale
    return total


def _normalised(values: Array) -> tuple[Array, Fraction]:
    """Real values near 1 at most, in float64 or wider, and the power of two that restores them."""
    wide = values.astype(np.result_type(values.dtype, np.float64))
    if values.dtype.kind in "biu":  # No square of theirs overflows.
        return wide, Fraction(1)
    parts = wide.view(wide.real.dtype)
    power = int(np.frexp(max(parts.max(), -parts.min()))[1])
    return np.ldexp(parts, -power, out=parts), Fraction(2) ** power


def _trimmed(figure: Any) -> float:
    return float(f"{float(figure):.{_DIGITS}g}")


def exact_norms(actual: Source, expected: Source) -> Norms:
    """In float64 or wider throughout, as a verdict needs."""
    device = devices.device_for(sources := [actual, expected])
    if device is None or not device.has_float64:
        return map_reduce.run(sources, _task_norms, Norms.merged)
    from tensorprint.comparison.on_device import norms_on_device

    return norms_on_device(device, sources, _task_norms)


def _task_norms(region: Region, arrays: Sequence[Array]) -> Norms:
    data, masks = zip(*map(split_mask, arrays), strict=True)
    parts = []
    for _, flat in map_reduce.flat_blocks(
        region, [*data, *(m for m in masks if m is not None)], 0.5
    ):
        seen = ~np.logical_or.reduce(flat[2:]) if flat[2:] else slice(None)
        parts.append(Norms.of_pair(BlockDiff(flat[0][seen], flat[1][seen], transient=True)))
    return Norms.merged(parts)
