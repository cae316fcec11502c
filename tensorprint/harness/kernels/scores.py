"""Scoring an output's errors against its noise, with four statistical tests.

The noise is the estimated standard deviation of each element's rounding error. An error ratio is an
error divided by its tolerance.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from tensorprint.dtypes import Array, to_float64
from tensorprint.harness.kernels.noise import Noise

# The tolerances, in standard deviations of the noise. The noise is itself an upper estimate, so the
# errors of most correct kernels are below 1.
_RMS_LIMIT = 1.7  # three times the variance, as from a few more roundings than were modelled
_SLICE_RMS_LIMIT = 3.5  # The errors of a row may all come from one rounded mean or norm.
_ELEMENT_LIMIT = 5.0  # for one element among a few; the largest of many is allowed more
_BIAS_LIMIT = 0.5  # Truncating instead of rounding gives a bias of 1.7 times the store's noise.

# In float32, no coarse final rounding hides the heavy tails that exp and its like give an error.
_FLOAT32_TAIL_FACTOR = 2
# If this fraction of the errors is toward zero, the store truncates, and the bias counts for more.
_TRUNCATION_FRACTION, _TRUNCATION_FACTOR = 0.97, 1.5
_CHANCE_SIGMAS = 3.5  # the standard errors by which a statistic of few elements may stray
_MIN_INDEPENDENT_ERRORS = 64  # Even a single long row counts as this many.
_MAX_SCALED_ERROR = 1e100  # The square of anything larger could overflow.


class Scores(NamedTuple):
    """The error ratio of one output in each test. A ratio of 1 is exactly at the tolerance."""

    rms: float = 0  # of the whole tensor
    slice_rms: float = 0  # of the worst slice or row
    element: float = 0  # of the worst element
    bias: float = 0  # of the signed mean

    @property
    def ratio(self) -> float:
        """The largest of the four, which decides whether the output passes."""
        return max(self)


def compute_element_tolerance(noise: Noise) -> Array:
    """Return the absolute error that each single element may have."""
    # The largest of n normal values is about sqrt(2 log n) standard deviations.
    sigmas = _ELEMENT_LIMIT + math.sqrt(2 * math.log(max(noise.std.size, 1)))
    if noise.format.bits >= 32:
        sigmas *= _FLOAT32_TAIL_FACTOR
    return np.asarray(sigmas * noise.std)


def compute_errors(actual: Array, expected: Array) -> Array:
    """Return `actual - expected` in float64, with no NaN.

    The error is 0 where `expected` is NaN or both are the same infinity. At any other NaN or inf it
    is inf.
    """
    actual, expected = to_float64(actual), to_float64(expected)
    error = actual - expected
    is_finite = np.isfinite(error)
    if is_finite.all():
        return np.asarray(error)
    is_excused = np.isnan(expected) | (actual == expected)
    return np.where(is_finite, error, np.where(is_excused, 0, np.inf))


def compute_scores(actual: Array, expected: Array, noise: Noise) -> Scores:
    """Return the error ratios of a float output."""
    error = compute_errors(actual, expected)
    if not np.isfinite(error).all():
        return Scores(element=math.inf)
    if not error.any():
        return Scores()
    # The zeros that a mask leaves on both sides would only dilute the means.
    is_counted = (error != 0) | noise.is_computed
    count = int(np.count_nonzero(is_counted))
    squares = np.minimum(np.abs(error / noise.std), _MAX_SCALED_ERROR) ** 2
    mean_square = squares.sum() / count
    # `noise.std` is raised for small elements, which can hide their errors. So the errors are also
    # measured against `unpooled_std`, which is not raised.
    # Clipping keeps a few cancelled elements from deciding that mean.
    clipped_squares = np.minimum(np.abs(error) / noise.unpooled_std, _ELEMENT_LIMIT) ** 2
    unpooled_mean_square = clipped_squares.sum() / count

    rms_limit = _RMS_LIMIT + _CHANCE_SIGMAS / math.sqrt(count)
    return Scores(
        rms=math.sqrt(max(mean_square, unpooled_mean_square)) / rms_limit,
        slice_rms=_score_worst_slice(squares, is_counted),
        element=float((np.abs(error) / compute_element_tolerance(noise)).max()),
        bias=_score_bias(error, expected, noise, count, unpooled_mean_square),
    )


def _score_worst_slice(squares: Array, is_counted: Array) -> float:
    """Return the largest error ratio among the rows, and among the slices at one index of any axis.

    `squares` holds the squared errors, in units of the noise.
    """
    rank = squares.ndim
    if rank < 2:
        return 0.0
    reductions = {tuple(axis for axis in range(rank) if axis != kept) for kept in range(rank)}
    reductions.add((rank - 1,))
    worst = 0.0
    for axes in reductions:
        counts = np.maximum(is_counted.sum(axes), 1)
        rms = np.sqrt(squares.sum(axes) / counts)
        # The limit goes from that of a single element, for a slice of one, down to that of a slice.
        chance = math.sqrt(2 * math.log(counts.size + 1)) + _ELEMENT_LIMIT - _SLICE_RMS_LIMIT
        limits = _SLICE_RMS_LIMIT + chance / np.sqrt(counts)
        worst = max(worst, float((rms / limits).max()))
    return worst


def _score_bias(
    error: Array, expected: Array, noise: Noise, count: int, mean_square: float
) -> float:
    """Return the error ratio of the mean error, taken upward or away from zero, whichever is larger."""
    upward = np.clip((error / noise.unpooled_std).real, -_ELEMENT_LIMIT, _ELEMENT_LIMIT)
    outward = (upward * np.conj(np.sign(np.nan_to_num(to_float64(expected))))).real
    mean = max(abs(upward.sum()), abs(outward.sum())) / count

    # The errors within a row may move together, so only whole rows count as independent.
    rows = error.size // error.shape[-1] if error.ndim > 1 else error.size
    independent = min(count, max(rows, _MIN_INDEPENDENT_ERRORS))
    standard_error = math.sqrt(min(mean_square, 1) / independent)
    ratio = float(mean / (_BIAS_LIMIT + _CHANCE_SIGMAS * standard_error / 2))

    toward_zero = (outward < 0).sum()
    min_toward_zero = max(_TRUNCATION_FRACTION * np.count_nonzero(upward), _MIN_INDEPENDENT_ERRORS)
    if noise.format.bits < 32 and toward_zero >= min_toward_zero:
        ratio *= _TRUNCATION_FACTOR
    return ratio
