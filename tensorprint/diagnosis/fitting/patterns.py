"""Structure in the errors that is no cause by itself. It refutes noise, and points a way."""

from __future__ import annotations

import itertools
import math

import numpy as np

from tensorprint import nditer
from tensorprint.diagnosis.evidence import (
    GLANCE,
    MOST,
    Evidence,
)
from tensorprint.diagnosis.fitting import words
from tensorprint.diagnosis.fitting.precision import level
from tensorprint.diagnosis.reader import OverBudgetError
from tensorprint.diagnosis.sample import quantile, share
from tensorprint.dtypes import Array

FEWEST_TESTED = 16  # errors; fewer show no pattern, whatever made them
_SMOOTH_FROM = 128  # distinct values, so that neighbours in value are near each other
_SMOOTHER = 8  # times smaller than the errors' spread must most steps between such neighbours be
_WIDESPREAD = 0.2  # of the elements must be wrong for their errors to make a curve
_SAME_SIGN = 0.9  # Noise gives neighbours in value the same sign half the time.
_BANDS, _CURVED = 32, 0.2  # By chance, the bands of the value tell under 1/16 of the variance.
_LAGS = (1, 2, 3)  # No wave is uncorrelated at all three.
_CORRELATED = 0.5  # High, since errors that come from shared, rounded operands correlate a little.
_SIGMAS = 4  # by which a correlation must exceed what chance gives
_SIDES = 24, 64  # of a sampled matrix: the least that tells a rank, and the most that is quick
_HIGHEST_RANK = 8
_MOST_ENERGY = 0.85  # of the errors' squares lie within their rank; the rest is rounding
_SIGNS_ENERGY = 0.2  # beyond what chance gives


def hint(evidence: Evidence) -> str:
    """A sentence on what the errors are like, for when no cause is found."""
    if any(each.kind != "float" for each in evidence.types):
        return ""
    if _is_smooth(evidence):
        return "The error is a smooth function of the expected value, as another formula gives."
    if rank := evidence.once(_low_rank):
        terms = "one wrong term" if rank == 1 else "a few wrong terms"
        return f"The error is nearly a matrix of rank {rank}, as {terms} in a product's sum would give."
    if (axis := evidence.once(_correlated_axis)) is not None:
        return f"The error follows a curve along {words.axes_text([axis])}, so it is not noise."
    if (
        evidence.total > MOST * evidence.size
        and evidence.size >= GLANCE
        and not has_pattern(evidence)
    ):
        size = evidence.once(level)
        if 0 < size < 1 / 2:
            return (
                f"No pattern was found in the errors, but at {words.number(size, 2)} of the values'"
                " size they are too large for rounding."
            )
    return ""


def has_pattern(evidence: Evidence) -> bool:
    """Whether the errors follow the values, their neighbours, or their row and column."""
    return (
        _follows_the_values(evidence)
        or evidence.once(_correlated_axis) is not None
        or evidence.once(_low_rank) is not None
    )


def _errors_by_value(evidence: Evidence) -> tuple[Array, Array]:
    some = evidence.spread.finite
    order = np.unique(some.e, return_index=True)[1]
    return some.a[order], (some.a - some.e)[order]


def _is_smooth(evidence: Evidence) -> bool:
    actual, errors = evidence.once(_errors_by_value)
    if errors.size < _SMOOTH_FROM or evidence.total < _WIDESPREAD * evidence.size:
        return False
    # Beside actual's spread too, or tiny junk in place of large values would pass.
    return bool(
        quantile(np.abs(np.diff(errors)), 0.8) * _SMOOTHER < min(errors.std(), actual.std())
    )


def _follows_the_values(evidence: Evidence) -> bool:
    """A wrong formula gives like values like errors; noise does not."""
    cloud, errors = evidence.spread.finite, evidence.once(_errors_by_value)[1]
    signs = np.sign(errors.real[errors != 0])
    if signs.size >= FEWEST_TESTED and share(signs[1:] == signs[:-1]) > _SAME_SIGN:
        return True
    is_enough = cloud.size >= FEWEST_TESTED * _BANDS
    return is_enough and _curve_share(cloud.e.real, (cloud.a - cloud.e).real) > _CURVED


def _curve_share(values: Array, errors: Array) -> float:
    """How much of the errors' variance the band of the value tells, beyond a straight line:
    truncation gives noise a slope."""
    order = np.argsort(values)[: values.size - values.size % _BANDS]
    x, y = (side[order] / np.abs(side).max() for side in (values, errors))
    x, y = x - x.mean(), y - y.mean()
    bent = y - x * (np.dot(x, y) / np.dot(x, x))
    return float(bent.reshape(_BANDS, -1).mean(axis=1).var() / y.var())


def _correlated_axis(evidence: Evidence) -> int | None:
    """An axis along which the sign of one error tells that of the next."""
    some = evidence.spread.finite.thinned(GLANCE * 2)
    some = some.subset(some.a != some.e)
    strides, signs = nditer.row_major_strides(evidence.shape), np.sign((some.a - some.e).real)
    for axis, lag in itertools.product(evidence.long_axes[::-1], _LAGS):
        inside = some.coordinates[axis] + lag < evidence.shape[axis]
        if np.count_nonzero(inside) < FEWEST_TESTED:
            continue
        try:
            after = evidence.cloud(some.flat[inside] + lag * strides[axis])
        except OverBudgetError:
            return None
        # A copy of a value has its error too, whatever made that.
        counts = (after.a != after.e) & (after.e != some.e[inside]) & np.isfinite(after.a - after.e)
        left, right = signs[inside][counts], np.sign((after.a - after.e).real[counts])
        if left.size >= FEWEST_TESTED:
            correlation = np.mean(left * right) - left.mean() * right.mean()
            if abs(correlation) > max(_CORRELATED, min(_SIGMAS / math.sqrt(left.size), MOST)):
                return axis
    return None


def _low_rank(evidence: Evidence) -> int | None:
    """The rank of the errors in a sample of rows and columns, if it is low and expected's is not."""
    length = evidence.shape[evidence.long_axes[-1]] if evidence.long_axes else 1
    rows, columns = (nditer.scattered(n, _SIDES[1]) for n in (evidence.size // length, length))
    if (side := min(rows.size, columns.size)) < _SIDES[0]:
        return None
    try:
        cloud = evidence.cloud((rows[:, None] * length + columns).ravel())
    except OverBudgetError:
        return None
    errors, expected = (x.real.reshape(rows.size, -1) for x in (cloud.a - cloud.e, cloud.e))
    if not np.isfinite(errors).all() or np.count_nonzero(errors) < errors.size / 2:
        return None
    rank = int(np.searchsorted(_energy(errors), _MOST_ENERGY)) + 1
    if rank > _HIGHEST_RANK or _energy(expected)[rank - 1] > MOST:
        return None
    # A few large channels would give the same, but would not show in the signs. By chance, each
    # direction holds up to 4 / side of those.
    return rank if _energy(np.sign(errors))[rank - 1] > _SIGNS_ENERGY + 4 * rank / side else None


def _energy(matrix: Array) -> Array:
    """The share of the sum of squares that the first 1, 2, ... singular values hold."""
    matrix = matrix / (np.abs(matrix).max() or 1)
    squares = np.cumsum(np.linalg.eigvalsh(matrix.T @ matrix)[::-1].clip(0))
    shares: Array = squares / (squares[-1] or 1)
    return shares
