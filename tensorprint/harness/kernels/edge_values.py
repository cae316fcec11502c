"""The edge values that `explore` gives an input, each made from the input's own values.

To add a pattern, give it a member of `ValuePattern`, a function in `_TRANSFORMS`, and a place in
the lists of the inputs that it suits.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from tensorprint.dtypes import Array, to_float64
from tensorprint.harness.kernels.floats import get_format
from tensorprint.reports.harness.kernels.variants import ValuePattern

ACTIVATION_PATTERNS = (
    ValuePattern.LARGE,
    ValuePattern.LARGE_MEAN,
    ValuePattern.NEGATIVE_ROWS,
    ValuePattern.TIES,
    ValuePattern.FAR_BELOW_ZERO,
    ValuePattern.HUGE,
    ValuePattern.SMALL,
    ValuePattern.HALVES,
    ValuePattern.ZERO_ROWS,
    ValuePattern.ROUND_NUMBERS,
    ValuePattern.OUTLIERS,
    ValuePattern.CONSTANT_ROWS,
    ValuePattern.ALL_ZEROS,
)
LOGIT_PATTERNS = (
    ValuePattern.BANNED_COLUMNS,
    ValuePattern.MINUS_INF_COLUMNS,
)
KEEP_MASK_PATTERNS = (
    ValuePattern.FALSE_ROWS,
    ValuePattern.TRUE_ROWS,
    ValuePattern.FALSE_STARTS,
    ValuePattern.FALSE_ENDS,
    ValuePattern.REVERSED,
    ValuePattern.ALL_FALSE,
)
ADDITIVE_MASK_PATTERNS = (
    ValuePattern.MASKED_ROWS,
    ValuePattern.MASKED_STARTS,
    ValuePattern.ZERO_ROWS,
    ValuePattern.MASKED_ENDS,
    ValuePattern.REVERSED,
    ValuePattern.LOWEST_ROWS,
)

_LARGE_RMS = 64  # Some values then overflow exp in float32.
_HUGE_RMS = 2**17  # beyond float16's range, and beyond a mask of -1e4
_HUGE_FLOAT16_RMS = 2**13  # as large as float16 can hold; squares and sums overflow
_SMALL_RMS = 2**-9  # An epsilon of 1e-5 or 1e-6 then matters beside a mean square.
_UNDERFLOW_SHIFT = 128  # exp(-128) is 0 in float32.
# A large mean is this many times the spread, which the dtype must still resolve.
_FLOAT32_MEAN_RATIO, _16_BIT_MEAN_RATIO = 1024, 16
_HIGHEST_MASK_FILL = -1e4  # Additive masks hold this or less.
_BANNED_LOGIT = -1e9
_OUTLIER_RATIO = 256  # times the root mean square, as in the activations of large language models
# float16 cannot hold such a position, int16 wraps, and bfloat16 rounds it to a multiple of 512.
_LONG_POSITION = 2**16 + 1
_MAX_FRACTION_BITS = 8  # of a round number


def apply_pattern(pattern: ValuePattern, values: Array) -> Array:
    """Return new values of the same shape. The caller rounds them to the input's dtype."""
    return np.asarray(_TRANSFORMS[pattern](values))


def is_additive_mask(values: Array) -> bool:
    """Return whether a float input holds the very negative values of a mask that is added to scores."""
    return _find_mask_fill(values) <= _HIGHEST_MASK_FILL


def mask_some_columns(values: Array) -> Array:
    """Return a mask, which broadcasts, of every seventh column from the second. Seven divides no tile."""
    return np.asarray(_index_columns(values) % 7 == 1)


def make_long_positions(values: Array) -> Array:
    return values + _LONG_POSITION


def copy_some_rows(values: Array, source: Array) -> Array:
    """Return `values` with some rows taken from `source`, which has the same shape."""
    return np.where(_mask_some_rows(values), to_float64(source), to_float64(values))


def _get_lowest(values: Array) -> float:
    """Return `finfo(dtype).min` for a float array."""
    fmt = get_format(values)
    assert fmt is not None
    return -float(fmt.largest)


def _find_mask_fill(values: Array) -> float:
    """Return the value with which an additive mask hides scores: its minimum, or at most 0."""
    return float(np.nanmin(to_float64(values), initial=0))


def _compute_rms(values: Array) -> float:
    """Return the root mean square of the finite values, or 1 if they are all 0."""
    exact = to_float64(values)
    finite = exact[np.isfinite(exact)]
    return float(np.sqrt(np.mean(finite**2))) if finite.any() else 1


def _scale_to_rms(values: Array, rms: float) -> Array:
    """Scale the values by a power of two, which is exact, to about this root mean square."""
    exponent = round(math.log2(rms / _compute_rms(values)))
    return np.asarray(to_float64(values) * 2.0**exponent)


def _make_large(values: Array) -> Array:
    return _scale_to_rms(values, max(_LARGE_RMS, 4 * _compute_rms(values)))


def _make_huge(values: Array) -> Array:
    return _scale_to_rms(values, _HUGE_FLOAT16_RMS if values.dtype == np.float16 else _HUGE_RMS)


def _add_large_mean(values: Array) -> Array:
    spread = 2.0 ** math.ceil(math.log2(_compute_rms(values)) - 0.5)  # the nearest power of two
    ratio = _FLOAT32_MEAN_RATIO if values.itemsize > 2 else _16_BIT_MEAN_RATIO
    return np.asarray(to_float64(values) + ratio * spread)


def _shift_far_below_zero(values: Array) -> Array:
    shift = max(_UNDERFLOW_SHIFT, _16_BIT_MEAN_RATIO * _compute_rms(values))
    return np.asarray(to_float64(values) - shift)


def _make_rows_negative(values: Array) -> Array:
    exact = to_float64(values)
    return np.where(_mask_some_rows(values), -np.abs(exact) - _compute_rms(values), exact)


def _make_ties(values: Array) -> Array:
    """Quantise to four levels, none of them 0, so that even the largest value repeats."""
    scale = 2.0 ** round(math.log2(_compute_rms(values)))
    levels = np.clip(np.floor(to_float64(values) / scale * 2), -2, 1) + 0.5
    return np.asarray(levels * scale)


def _make_halves(values: Array) -> Array:
    """Return values that end in .5, with 127 in each row so that an int8 quantiser's scale is 1."""
    halves = np.atleast_1d(np.floor(_scale_to_rms(values, 16).clip(-100, 100)) + 0.5)
    halves[..., 0] = 127
    return np.asarray(halves.reshape(values.shape))


def _make_round_numbers(values: Array) -> Array:
    """Round each value to a few bits, so that many land exactly on a threshold or on a half step."""
    fraction_bits = np.arange(values.size).reshape(values.shape) % (_MAX_FRACTION_BITS + 1)
    steps = 2.0 ** (round(math.log2(_compute_rms(values))) - fraction_bits)
    return np.asarray(np.round(to_float64(values) / steps) * steps + 0.0)  # Adding 0 drops -0.


def _add_outliers(values: Array) -> Array:
    """Make the last element of some rows large, after every earlier tile has set a running maximum."""
    columns = _index_columns(values)
    is_outlier = _mask_some_rows(values) & (columns == columns.max())
    return np.where(is_outlier, _OUTLIER_RATIO * _compute_rms(values), to_float64(values))


def _make_rows_constant(values: Array) -> Array:
    """Repeat the first element through some rows, whose variance and range are then 0."""
    first_column = values[..., :1] if values.ndim else values
    return np.where(_mask_some_rows(values), first_column, values)


def _round_some_probabilities(values: Array) -> Array:
    """Round every third probability to 0 or 1."""
    exact = to_float64(values)
    is_chosen = np.arange(values.size).reshape(values.shape) % 3 == 0
    return np.where(is_chosen, np.round(exact), exact)


def _index_columns(values: Array) -> Array:
    """Return each element's index along the last axis, in a shape that broadcasts."""
    return np.arange(values.shape[-1]) if values.ndim else np.array(0)


def _mask_some_rows(values: Array) -> Array:
    """Return a mask, which broadcasts, of every third row from the first. A vector is one row."""
    if values.ndim == 0:
        return np.array(True)
    is_chosen: Array = np.arange(math.prod(values.shape[:-1])) % 3 == 0
    return is_chosen.reshape(*values.shape[:-1], 1)


def _fill(values: Array, mask: Array, fill: float) -> Array:
    return np.where(mask, np.asarray(fill).astype(values.dtype), values)


def _fill_rows(values: Array, fill: float) -> Array:
    return _fill(values, _mask_some_rows(values), fill)


def _fill_columns(values: Array, fill: float) -> Array:
    return _fill(values, mask_some_columns(values), fill)


def _fill_row_starts(values: Array, fill: float) -> Array:
    """Fill the first three quarters of some rows, as left padding does. That covers whole tiles."""
    columns = _index_columns(values)
    return _fill(values, _mask_some_rows(values) & (columns < columns.size * 3 // 4), fill)


def _fill_row_ends(values: Array, fill: float) -> Array:
    """Fill all but the first element of some rows, as right padding does for a single token."""
    return _fill(values, _mask_some_rows(values) & (_index_columns(values) > 0), fill)


_TRANSFORMS: dict[ValuePattern, Callable[[Array], Array]] = {
    ValuePattern.LARGE: _make_large,
    ValuePattern.HUGE: _make_huge,
    ValuePattern.SMALL: lambda values: _scale_to_rms(values, _SMALL_RMS),
    ValuePattern.LARGE_MEAN: _add_large_mean,
    ValuePattern.FAR_BELOW_ZERO: _shift_far_below_zero,
    ValuePattern.NEGATIVE_ROWS: _make_rows_negative,
    ValuePattern.ZERO_ROWS: lambda values: _fill_rows(values, 0),
    ValuePattern.TIES: _make_ties,
    ValuePattern.HALVES: _make_halves,
    ValuePattern.ROUND_NUMBERS: _make_round_numbers,
    ValuePattern.OUTLIERS: _add_outliers,
    ValuePattern.CONSTANT_ROWS: _make_rows_constant,
    ValuePattern.ALL_ZEROS: np.zeros_like,
    ValuePattern.ZEROS_AND_ONES: _round_some_probabilities,
    ValuePattern.BANNED_COLUMNS: lambda values: _fill_columns(
        values, max(_BANNED_LOGIT, _get_lowest(values))
    ),
    ValuePattern.MINUS_INF_COLUMNS: lambda values: _fill_columns(values, -math.inf),
    ValuePattern.LOWEST_ROWS: lambda values: _fill_rows(values, _get_lowest(values)),
    ValuePattern.LONG_POSITIONS: make_long_positions,
    ValuePattern.REVERSED: lambda values: values[..., ::-1] if values.ndim else values,
    ValuePattern.ALL_FALSE: np.zeros_like,
    ValuePattern.FALSE_ENDS: lambda values: _fill_row_ends(values, False),
    ValuePattern.MASKED_ENDS: lambda values: _fill_row_ends(values, _find_mask_fill(values)),
    ValuePattern.FALSE_ROWS: lambda values: _fill_rows(values, False),
    ValuePattern.TRUE_ROWS: lambda values: _fill_rows(values, True),
    ValuePattern.FALSE_STARTS: lambda values: _fill_row_starts(values, False),
    ValuePattern.MASKED_ROWS: lambda values: _fill_rows(values, _find_mask_fill(values)),
    ValuePattern.MASKED_STARTS: lambda values: _fill_row_starts(values, _find_mask_fill(values)),
}
