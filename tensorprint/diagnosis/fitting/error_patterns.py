"""Look for structure in the errors. It is no cause, but it refutes noise and hints at the bug."""

from __future__ import annotations

import itertools
import math

import numpy as np

from tensorprint.diagnosis.evidence import Evidence
from tensorprint.diagnosis.findings import Remark
from tensorprint.diagnosis.fitting.error_size import measure_level
from tensorprint.diagnosis.reader import OverBudgetError
from tensorprint.diagnosis.sample import Sample, quantile, share, spread_indices
from tensorprint.diagnosis.thresholds import MIN_ERRORS_FOR_PATTERN, MOST, SMALL_SAMPLE
from tensorprint.dtypes import Array

_UNRELATED_LEVEL = 0.5  # Errors of this share of the values' size are no small disturbance.

# The error as a function of the expected value:
_MIN_DISTINCT_VALUES = 128  # With fewer, neighbours in value are too far apart to show a curve.
_MIN_FAILING_SHARE = 0.2  # Fewer mismatches than this share of the elements make no curve.
_SMOOTHNESS = 8  # Steps between neighbours must be this many times smaller than the errors' spread,
_SMOOTH_SHARE = 0.8  # for this share of the steps.
_SAME_SIGN_SHARE = 0.9  # Noise gives neighbours in value the same sign only half the time.
_BANDS = 32  # The values are sorted into this many bands.
_MIN_BAND_VARIANCE = 0.2  # By chance, the bands explain under 1/16 of the errors' variance.

# The error as a function of the position:
_LAGS = (1, 2, 3)  # No wave is uncorrelated at all three.
# This is high, since errors from shared, rounded operands correlate a little.
_MIN_CORRELATION = 0.5
_SIGMAS = 4  # A correlation must exceed what chance gives by this many standard deviations.

# The errors as a matrix:
_MIN_MATRIX_SIDE = 24  # A smaller matrix does not show a rank.
_MAX_MATRIX_SIDE = 64  # A larger one is slow to decompose.
_MAX_RANK = 8
# The rank is the number of singular values that hold this share of the sum of squared errors.
_RANK_ENERGY = 0.85
_SIGN_ENERGY = 0.2  # For the errors' signs, that share must exceed what chance gives by this much.


def describe_errors(evidence: Evidence) -> Remark | None:
    """Return a remark on what the errors are like, for a failure that has no cause."""
    if any(info.kind != "float" for info in evidence.types):
        return None
    if _is_smooth_in_value(evidence):
        return Remark("smooth_error")
    if (rank := evidence.cached(_find_low_rank)) is not None:
        return Remark("low_rank_error", (rank,))
    if (axis := evidence.cached(_find_correlated_axis)) is not None:
        return Remark("correlated_error", (axis,))
    if evidence.mismatch_count > MOST * evidence.size and evidence.size >= SMALL_SAMPLE:
        level = evidence.cached(measure_level)
        if 0 < level < _UNRELATED_LEVEL and not has_pattern(evidence):
            return Remark("large_random_error", (level,))
    return None


def has_pattern(evidence: Evidence) -> bool:
    """Return whether the errors depend on the value, on their neighbours, or on row and column."""
    return (
        _depends_on_value(evidence)
        or evidence.cached(_find_correlated_axis) is not None
        or evidence.cached(_find_low_rank) is not None
    )


def _sort_by_expected(evidence: Evidence) -> tuple[Sample, Array]:
    """Return a sample of the finite elements, sorted by expected value.

    Also return a mask of the first element with each distinct value.
    """
    finite = evidence.overview.finite()
    ordered = finite.select(np.argsort(finite.expected))
    is_first = np.ones(ordered.size, bool)
    is_first[1:] = ordered.expected[1:] != ordered.expected[:-1]
    return ordered, is_first


def _is_smooth_in_value(evidence: Evidence) -> bool:
    """Return whether the error is a smooth function of the expected value."""
    is_widespread = evidence.mismatch_count >= _MIN_FAILING_SHARE * evidence.size
    if evidence.size < _MIN_DISTINCT_VALUES or not is_widespread:
        return False
    ordered, is_first = evidence.cached(_sort_by_expected)
    actual = ordered.actual[is_first]
    errors = actual - ordered.expected[is_first]
    if errors.size < _MIN_DISTINCT_VALUES:
        return False
    step = quantile(np.abs(np.diff(errors)), _SMOOTH_SHARE)
    # Actual must vary too, or tiny junk in place of large values would count as smooth.
    return bool(step * _SMOOTHNESS < min(errors.std(), actual.std()))


def _depends_on_value(evidence: Evidence) -> bool:
    """Return whether similar values have similar errors, as they do under a wrong formula."""
    ordered, is_first = evidence.cached(_sort_by_expected)
    errors = (ordered.actual - ordered.expected).real
    is_positive = errors[is_first & (errors != 0)] > 0
    has_enough = is_positive.size >= MIN_ERRORS_FOR_PATTERN
    if has_enough and share(is_positive[1:] == is_positive[:-1]) > _SAME_SIGN_SHARE:
        return True
    if ordered.size < MIN_ERRORS_FOR_PATTERN * _BANDS:
        return False
    return _measure_band_variance(ordered.expected.real, errors) > _MIN_BAND_VARIANCE


def _measure_band_variance(ascending_values: Array, errors: Array) -> float:
    """Return the share of the errors' variance that lies between bands of similar values.

    A straight line is subtracted first, because truncation gives noise a slope.
    """
    count = errors.size - errors.size % _BANDS
    x = ascending_values[:count] / np.abs(ascending_values).max()
    y = errors[:count] / np.abs(errors).max()
    x, y = x - x.mean(), y - y.mean()
    curved = y - x * (np.dot(x, y) / np.dot(x, x))
    return float(curved.reshape(_BANDS, -1).mean(axis=1).var() / y.var())


def _find_correlated_axis(evidence: Evidence) -> int | None:
    """Return an axis along which the sign of one error predicts the sign of the next."""
    if evidence.size <= MIN_ERRORS_FOR_PATTERN:
        return None
    sample = evidence.overview.finite().thin(2 * SMALL_SAMPLE)
    sample = sample.select(sample.actual != sample.expected)
    if sample.size < MIN_ERRORS_FOR_PATTERN:
        return None
    # Each row of the arrays below stands for one axis and one lag.
    trials = list(itertools.product(reversed(evidence.long_axes), _LAGS))
    is_inside = np.array(
        [sample.coordinates[axis] + lag < evidence.shape[axis] for axis, lag in trials]
    )
    distances = np.array([[lag * evidence.strides[axis]] for axis, lag in trials])
    try:
        later = evidence.reader.sample_at(sample.positions + distances * is_inside)
    except OverBudgetError:
        return None
    later_errors = (later.actual - later.expected).real
    # A copy of a value has the same error, whatever caused it, so equal values do not count.
    is_usable = (
        (later.expected != sample.expected) & (later_errors != 0) & np.isfinite(later_errors)
    )
    is_usable &= is_inside
    signs = np.sign((sample.actual - sample.expected).real) * is_usable
    later_signs = np.where(is_usable, np.sign(later_errors), 0)
    counts = is_usable.sum(axis=1)
    means = signs.sum(axis=1) / counts, later_signs.sum(axis=1) / counts
    correlations = (signs * later_signs).sum(axis=1) / counts - means[0] * means[1]
    for (axis, _), count, correlation in zip(trials, counts, correlations, strict=True):
        if count >= MIN_ERRORS_FOR_PATTERN:
            by_chance = min(_SIGMAS / math.sqrt(count), MOST)
            if abs(correlation) > max(_MIN_CORRELATION, by_chance):
                return axis
    return None


def _find_low_rank(evidence: Evidence) -> int | None:
    """Return the rank of a sampled matrix of the errors, if it is low and expected's is not."""
    row_length = evidence.shape[evidence.long_axes[-1]] if evidence.long_axes else 1
    side = min(evidence.size // row_length, row_length, _MAX_MATRIX_SIDE)
    if side < _MIN_MATRIX_SIDE:
        return None
    rows = spread_indices(evidence.size // row_length, _MAX_MATRIX_SIDE)
    columns = spread_indices(row_length, _MAX_MATRIX_SIDE)
    try:
        matrix = evidence.reader.sample_at(rows[:, None] * row_length + columns)
    except OverBudgetError:
        return None
    errors = (matrix.actual - matrix.expected).real
    if not np.isfinite(errors).all() or np.count_nonzero(errors) < errors.size / 2:
        return None
    rank = int(np.searchsorted(_cumulative_energy(errors), _RANK_ENERGY)) + 1
    if rank > _MAX_RANK or _cumulative_energy(matrix.expected.real)[rank - 1] > MOST:
        return None
    # A few large channels give a low rank too, but not in the signs. By chance, each singular
    # direction holds up to 4 / side of the signs' energy.
    by_chance = 4 * rank / side
    sign_energy = _cumulative_energy(np.sign(errors))[rank - 1]
    return rank if sign_energy > _SIGN_ENERGY + by_chance else None


def _cumulative_energy(matrix: Array) -> Array:
    """Return the share of the sum of squares that the largest 1, 2, ... singular values hold."""
    matrix = matrix / (np.abs(matrix).max() or 1)
    squares = np.cumsum(np.linalg.eigvalsh(matrix.T @ matrix)[::-1].clip(0))
    shares: Array = squares / (squares[-1] or 1)
    return shares
