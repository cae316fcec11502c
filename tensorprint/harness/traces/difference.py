"""How far apart two tensors are, in a few relative figures that no large value can dominate."""

from __future__ import annotations

import itertools
import math
import operator
from typing import NamedTuple

import numpy as np

from tensorprint.dtypes import Array

# The figures: of the median row, of the worst tenth of the rows, of the worst row, of the worst
# channel, and of the common factor between the two tensors.
USUAL, UPPER, WORST, CHANNEL, SCALE = range(5)
_MASKED = -6e4  # float16's lowest is below this, as are the -1e9 and the like that masks use
_LEAST_ROW = 32  # elements: over fewer, the error of a row is mostly chance
_LEAST_CHANNEL = 8
_OUTLIER = 10  # times the large values of its row, which are those at this quantile:
_LARGE = 0.9


class Difference(NamedTuple):
    levels: Array
    overall: float  # the relative L2 error


def measure(actual: Array, expected: Array) -> Difference:
    """For float64 arrays of one shape."""
    if np.array_equal(actual, expected):
        return Difference(np.zeros(5), 0)
    shape = actual.shape
    width = next(
        (n for n in itertools.accumulate(shape[::-1], operator.mul) if n >= _LEAST_ROW), actual.size
    )
    actual, expected = (x.reshape(-1, width) for x in _without_masked(actual, expected))
    if not np.isfinite(actual).all() or not np.isfinite(expected).all():
        return Difference(np.full(5, math.inf), math.inf)
    sizes = np.abs(expected)
    largest = sizes.max() or np.abs(actual).max() or 1  # So that no square overflows.
    gaps, values = _with_outliers_shrunk(
        (actual - expected) / largest, expected / largest, sizes / largest
    )
    gap_squares, squares = gaps**2, values**2
    rows = np.sort(_relative(gap_squares.sum(1), squares.sum(1), len(shape)))
    channels = [0.0]
    for axis in {1, len(shape) - 1} if len(shape) > 1 else ():
        others = tuple(k for k in range(len(shape)) if k != axis)
        if actual.size >= _LEAST_CHANNEL * shape[axis]:
            sums = (x.reshape(shape).sum(others) for x in (gap_squares, squares))
            channels.append(_relative(next(sums), next(sums), len(shape)).max())
    total, last = squares.sum() or 1e-300, len(rows) - 1
    scale = abs(np.vdot(gaps, values)) / total
    levels = [rows[last // 2], rows[int(last * _LARGE)], rows[last], max(channels), scale]
    return Difference(np.array(levels), math.sqrt(min(gap_squares.sum() / total, 1e200)))


def _relative(gap_squares: Array, squares: Array, rank: int) -> Array:
    """A row far smaller than the others is measured against theirs."""
    sizes = np.sqrt(squares)
    # A few massive tokens would raise the mean. In a feature map most rows may be next to empty.
    usual = np.mean(np.minimum(sizes, np.quantile(sizes, _LARGE if rank < 4 else 1)))
    usual = usual or sizes.mean() or 1e-150
    return np.asarray(np.sqrt(gap_squares) / np.maximum(sizes, usual))


def _with_outliers_shrunk(gaps: Array, values: Array, sizes: Array) -> tuple[Array, Array]:
    """A fill value or a massive channel then keeps its relative error, and hides no other."""
    ordinary = np.where(sizes < 0.99, sizes, 0)  # A fill may be most of a row.
    if sizes.shape[1] < _LEAST_ROW or _OUTLIER * np.median(ordinary[:, ::7]) >= 1:
        return gaps, values
    nth = int(sizes.shape[1] * _LARGE)
    large = np.partition(ordinary, nth)[:, nth]
    large = np.where(large > 0, large, ordinary.max(1))
    large = np.maximum(large, np.median(large))[:, None]
    is_outlier = (sizes > _OUTLIER * large) & (large > 0)
    counts = is_outlier.sum(1, keepdims=True)
    # However many they are, together they weigh no more than the rest of their row.
    shares = np.sqrt(np.clip((sizes.shape[1] - counts) / np.maximum(4 * counts, 1), 0.01, 1))
    factors = np.where(is_outlier, shares * large / sizes, 1)
    return gaps * factors, values * factors


def _without_masked(left: Array, right: Array) -> tuple[Array, Array]:
    """Without what both have masked, each in its own way, or both have as the same NaN or inf."""
    if np.isfinite(left.sum() + right.sum()) and max(left.min(), right.min()) > _MASKED:
        return left, right
    is_fill = [(x < _MASKED) & (x <= x[~np.isnan(x)].min(initial=0) * 0.99) for x in (left, right)]
    gone = (
        (is_fill[0] & is_fill[1])
        | (np.isnan(left) & np.isnan(right))
        | (np.isinf(left) & (left == right))
    )
    return np.where(gone, 0, left), np.where(gone, 0, right)
