"""An output's error against float64, in units of its noise. Each score is 1 at its allowance."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from tensorprint.dtypes import Array
from tensorprint.harness.kernels.noise import Noise
from tensorprint.harness.tensors import to_float64

# In standard deviations. The noise is itself an upper estimate, so most correct kernels lie below 1.
_WHOLE = 1.7  # the root mean square: three times the variance, as from a few more roundings
_SLICE = 3.5  # of a slice or row, whose errors may all come from one rounded statistic
_ELEMENT = 5.0  # of one element of a few; the largest of many is allowed more
_BIAS = 0.5  # the signed mean. Truncating in place of rounding gives 1.7 times the store's noise.
_FINE_TAILS = 2  # In float32 no coarse store evens out what exp and its kind do to an error.
# A mean counts for more where this share of the errors is toward zero.
_ONE_WAY, _TRUNCATED = 0.97, 1.5
_CHANCE = 3.5  # standard errors that a statistic of few elements may stray
_LEAST_ROWS = 64
_HUGE = 1e100


class Scores(NamedTuple):
    whole: float = 0
    part: float = 0  # of the worst slice or row
    element: float = 0
    bias: float = 0

    @property
    def ratio(self) -> float:
        return max(self)


def element_allowance(noise: Noise) -> Array:
    deviations = _ELEMENT + math.sqrt(2 * math.log(max(noise.typical.size, 1)))
    deviations *= _FINE_TAILS if noise.format.bits >= 32 else 1
    return np.asarray(deviations * noise.typical)


def errors(actual: Array, truth: Array) -> Array:
    """inf where only one side is finite, or the infinities differ; 0 where the truth is NaN."""
    actual, truth = to_float64(actual), to_float64(truth)
    error = actual - truth
    if np.isfinite(error).all():
        return np.asarray(error)
    return np.where(
        np.isfinite(error), error, np.where(np.isnan(truth) | (actual == truth), 0, np.inf)
    )


def score(actual: Array, truth: Array, noise: Noise) -> Scores:
    error = errors(actual, truth)
    if not np.isfinite(error).all():
        return Scores(element=math.inf)
    if not error.any():
        return Scores()
    element = float((np.abs(error) / element_allowance(noise)).max())
    z = error / noise.typical
    squares = np.minimum(np.abs(z), _HUGE) ** 2
    # Zeros that a mask leaves on both sides say nothing of the rest.
    live = (error != 0) | noise.computed
    count = int(np.count_nonzero(live))
    whole = math.sqrt(squares.sum() / count) / (_WHOLE + _CHANCE / math.sqrt(count))
    # Small elements count by their own noise too, but none for more than a few others.
    clipped = np.minimum(np.abs(error) / noise.unpooled, _ELEMENT) ** 2
    whole = max(whole, math.sqrt(clipped.sum() / count) / (_WHOLE + _CHANCE / math.sqrt(count)))
    rank, part = error.ndim, 0.0
    groups = {tuple(k for k in range(rank) if k != axis) for axis in range(rank)} | {(rank - 1,)}
    for axes in groups if rank > 1 else ():
        counts = np.maximum(live.sum(axes), 1)
        chance = math.sqrt(2 * math.log(counts.size + 1)) + _ELEMENT - _SLICE
        part = max(
            part,
            float(
                (np.sqrt(squares.sum(axes) / counts) / (_SLICE + chance / np.sqrt(counts))).max()
            ),
        )
    z = np.clip((error / noise.unpooled).real, -_ELEMENT, _ELEMENT)
    toward_zero = z * np.conj(np.sign(np.nan_to_num(to_float64(truth))))
    # The errors of a row may move together, so only rows count as independent.
    rows = min(count, max(error.size // (error.shape[-1] if rank > 1 else 1), _LEAST_ROWS))
    bias = (
        max(abs(z.sum()), abs(toward_zero.real.sum()))
        / count
        / (_BIAS + _CHANCE * math.sqrt(min(clipped.sum() / count, 1) / rows) / 2)
    )
    if noise.format.bits < 32 and (toward_zero.real < 0).sum() >= max(
        _ONE_WAY * np.count_nonzero(z), _LEAST_ROWS
    ):
        bias *= _TRUNCATED
    return Scores(whole, part, element, float(bias))
