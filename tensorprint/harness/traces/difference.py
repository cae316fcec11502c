"""How far apart two tensors are, in a few relative errors that no large value can dominate."""

from __future__ import annotations

import itertools
import math
import operator
from typing import NamedTuple

import numpy as np

from tensorprint.dtypes import Array

# The indices of `Difference.errors`. Each is a relative L2 error.
MEDIAN_ROW = 0
UPPER_ROW = 1  # the row that only a tenth of the rows exceed
WORST_ROW = 2
WORST_CHANNEL = 3
SCALE = 4  # how far the common factor between the two tensors is from 1
ERROR_COUNT = 5

_UPPER_QUANTILE = 0.9
_MIN_ROW_LENGTH = 32  # Over fewer elements, the error of a row is mostly chance.
MIN_CHANNEL_LENGTH = 8
FILL_THRESHOLD = -6e4  # Masks fill with less: float16's lowest value, or -1e9 and the like.
_LOWEST_RESULT = -1e8  # Anything lower is a fill, even if it occurs only once.
_FILL_TOLERANCE = 0.99  # A fill is at least this share of the most extreme value.
_OUTLIER_RATIO = 10  # An outlier is this many times the upper quantile of its row.
_UNEVEN_RATIO = 8  # Rounding never makes a tenth of the rows this much worse than the median row.
_SCREEN_STRIDE = 7  # Every seventh column is enough to see that a tensor has no outlier.


class Difference(NamedTuple):
    """Several measures of the relative error between two tensors."""

    errors: Array  # indexed by the constants above
    rel_l2: float  # the relative L2 error of the whole tensor

    @property
    def is_uneven(self) -> bool:
        """Whether some rows err far more than the rest, as with a wrong mask but not rounding."""
        return bool(self.errors[UPPER_ROW] > _UNEVEN_RATIO * self.errors[MEDIAN_ROW])


def measure_difference(actual: Array, expected: Array) -> Difference:
    """Return the relative errors of `actual`. Both arrays are float64, and have the same shape."""
    if np.array_equal(actual, expected):
        return Difference(np.zeros(ERROR_COUNT), 0)
    shape = actual.shape
    # A row spans as few of the last axes as make it long enough.
    lengths = itertools.accumulate(reversed(shape), operator.mul)
    row_length = next((length for length in lengths if length >= _MIN_ROW_LENGTH), actual.size)
    actual, expected = (x.reshape(-1, row_length) for x in _zero_shared_fills(actual, expected))
    if not np.isfinite(actual).all() or not np.isfinite(expected).all():
        return Difference(np.full(ERROR_COUNT, math.inf), math.inf)

    magnitudes = np.abs(expected)
    largest = magnitudes.max() or np.abs(actual).max() or 1  # Dividing by it prevents overflow.
    residuals, values = _shrink_outliers(
        (actual - expected) / largest, expected / largest, magnitudes / largest
    )
    residual_squares, squares = residuals**2, values**2
    row_residuals, row_squares = residual_squares.sum(1), squares.sum(1)
    # Padded rows are 0 on both sides, and would pull the median down.
    is_used = (row_residuals + row_squares > 0) | (not row_squares.any())
    row_errors = np.sort(_relative_errors(row_residuals[is_used], row_squares[is_used], len(shape)))
    last_row = len(row_errors) - 1
    total = squares.sum() or 1e-300
    errors = [
        row_errors[last_row // 2],
        row_errors[int(last_row * _UPPER_QUANTILE)],
        row_errors[last_row],
        _find_worst_channel_error(residual_squares.reshape(shape), squares.reshape(shape)),
        abs(np.vdot(residuals, values)) / total,
    ]
    return Difference(np.array(errors), math.sqrt(min(residual_squares.sum() / total, 1e200)))


def _find_worst_channel_error(residual_squares: Array, squares: Array) -> float:
    """Return the largest relative error of a channel, where channels are on axis 1 or the last."""
    rank = squares.ndim
    worst = 0.0
    for axis in {1, rank - 1} if rank > 1 else ():
        if squares.size >= MIN_CHANNEL_LENGTH * squares.shape[axis]:
            others = tuple(other for other in range(rank) if other != axis)
            errors = _relative_errors(residual_squares.sum(others), squares.sum(others), rank)
            worst = max(worst, errors.max())
    return worst


def _relative_errors(residual_squares: Array, squares: Array, rank: int) -> Array:
    """Return the error of each row, relative to its own norm or the typical norm, if that is larger.

    The arguments are the rows' sums of squares, and the rank of the whole tensor.
    """
    norms = np.sqrt(squares)
    if rank < 4:
        # A few massive tokens would raise the mean, so clip them.
        typical = np.mean(np.minimum(norms, np.quantile(norms, _UPPER_QUANTILE))) or norms.mean()
    else:
        # In a feature map most rows may be nearly empty, so the others have to count for more.
        typical = np.sqrt(squares.mean())
    return np.asarray(np.sqrt(residual_squares) / np.maximum(norms, typical or 1e-150))


def _shrink_outliers(residuals: Array, values: Array, magnitudes: Array) -> tuple[Array, Array]:
    """Scale down a fill value or a massive channel, so that it does not hide the others' errors.

    An outlier keeps its own relative error. The arrays are 2-D, and the largest magnitude is 1.
    """
    row_length = magnitudes.shape[1]
    without_fills = np.where(magnitudes < _FILL_TOLERANCE, magnitudes, 0)  # They may fill a row.
    if row_length < _MIN_ROW_LENGTH:
        return residuals, values
    if _OUTLIER_RATIO * np.median(without_fills[:, ::_SCREEN_STRIDE]) >= 1:
        return residuals, values
    position = int(row_length * _UPPER_QUANTILE)
    large = np.partition(without_fills, position)[:, position]
    large = np.where(large > 0, large, without_fills.max(1))
    large = np.maximum(large, np.median(large))[:, None]
    is_outlier = (magnitudes > _OUTLIER_RATIO * large) & (large > 0)
    # However many outliers a row has, together they weigh no more than the rest of the row.
    counts = is_outlier.sum(1, keepdims=True)
    weights = np.sqrt(np.clip((row_length - counts) / np.maximum(4 * counts, 1), 0.01, 1))
    factors = np.divide(weights * large, magnitudes, out=np.ones_like(values), where=is_outlier)
    return residuals * factors, values * factors


def _zero_shared_fills(actual: Array, expected: Array) -> tuple[Array, Array]:
    """Zero the elements that both tensors mask, each with its own fill, or that are equal NaN or inf."""
    is_finite = np.isfinite(actual.sum() + expected.sum())
    if is_finite and max(actual.min(), expected.min()) > FILL_THRESHOLD:
        return actual, expected
    is_fill = _find_fills(actual) & _find_fills(expected)
    # A fill repeats, unlike the log-likelihoods of long sequences, which may be as low.
    fills = (actual[is_fill], expected[is_fill])
    is_mask = any(2 * np.unique(x).size <= x.size or (x < _LOWEST_RESULT).all() for x in fills)
    is_ignored = (
        (is_fill & is_mask)
        | (np.isnan(actual) & np.isnan(expected))
        | (np.isinf(actual) & (actual == expected))
    )
    return np.where(is_ignored, 0, actual), np.where(is_ignored, 0, expected)


def _find_fills(values: Array) -> Array:
    """Return a mask of the elements that hold an attention mask's large negative fill value."""
    lowest = values[~np.isnan(values)].min(initial=0)
    return np.asarray((values < FILL_THRESHOLD) & (values <= lowest * _FILL_TOLERANCE))
