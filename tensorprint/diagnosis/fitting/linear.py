"""Fit `actual = factor * expected + offset`, once for the tensor or for each index of some axes.

A "group" is the elements that share an index on those axes, such as one row. Each group has its own
factor and offset. The "model" says which of the two are fitted.
"""

from __future__ import annotations

import itertools
import math
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from tensorprint import nditer
from tensorprint.diagnosis.answers import REFUTED, ElementTest, Hypothesis, NoHypothesis, Untested
from tensorprint.diagnosis.evidence import Evidence
from tensorprint.diagnosis.explanations import Explanation
from tensorprint.diagnosis.findings import Kind
from tensorprint.diagnosis.fitting.error_size import measure_level, rounding_level
from tensorprint.diagnosis.sample import Sample, median, quantile, share, spread_indices
from tensorprint.diagnosis.thresholds import (
    LARGE_SAMPLE,
    MAX_AXES,
    MOST,
    NEARLY_ALL,
    SMALL_SAMPLE,
)
from tensorprint.dtypes import Array

Model: TypeAlias = Literal["factor", "offset", "both"]

_PARAMETER_COUNTS = {"factor": 1, "offset": 1, "both": 2}
# A fit is a test, and not a copy of the data, only if each fitted number has several mismatches.
_MISMATCHES_PER_CONSTANT = 4
_MISMATCHES_PER_INDEXED_PARAMETER = 3
_SPARE_MISMATCHES = 4  # A per-index fit needs this many more in all.
_MIN_GROUP_SIZE = 4
_EXACT_FIT = 1e-4  # With very few mismatches, each residual must be under this share of its error.
_TIGHTER = 4  # A fit must be this many times nearer to actual than expected and actual's mean are.
_INLIERS = 0.9  # the share of elements that is fitted, since outliers would skew least squares
_TRIMMING_ROUNDS = 3
_RESOLUTION = 1e-13  # of the values' size: below this, float64's own rounding decides
_ROUGH_SAMPLE = 64  # mismatches, whose medians are enough to dismiss a model
# A model is worth fitting if it divides the squared error by this much in this share of the groups.
# A fit that is accepted divides it by 16 or more in most groups.
_PROMISING_REDUCTION = 9
_PROMISING_SHARE = 1 / 3
# The number of groups, and of elements in each, that are read to dismiss a guess and to verify it.
_TRIAL_GROUPS = (6, 16)
_VERIFIED_GROUPS = (128, 32)


class Fit(NamedTuple):
    """A verified fit, with one factor and one offset for each index of `axes`."""

    axes: tuple[int, ...]
    factors: Array
    offsets: Array
    holds: ElementTest
    explained: Array
    is_local: bool = False
    is_sampled: bool = False  # True if only some of the groups were fitted

    def to_hypothesis(self, kind: Kind, explanation: Explanation) -> Hypothesis:
        return Hypothesis(
            kind,
            explanation,
            self.holds,
            self.explained,
            is_local=self.is_local,
            is_universal=not self.is_local,
            is_fully_checked=not self.is_sampled,
            can_test_any_element=not self.is_sampled,
        )


def value_range(values: Array) -> tuple[float, float]:
    """Return the smallest and the largest value, or magnitude if the values are complex."""
    real = np.abs(values) if values.dtype.kind == "c" else values
    return float(real.min()), float(real.max())


def fit_constants(evidence: Evidence, model: Model) -> Fit | NoHypothesis:
    """Fit one factor, one offset, or one of each to all the mismatches."""
    failing = evidence.failing.thin(4 * SMALL_SAMPLE).finite()
    if failing.size < _PARAMETER_COUNTS[model] + 2:
        return Untested.TOO_FEW
    has_enough = failing.size >= _MISMATCHES_PER_CONSTANT * _PARAMETER_COUNTS[model]
    if not _is_roughly_linear(evidence, failing.thin(_ROUGH_SAMPLE), model):
        return REFUTED if has_enough else Untested.TOO_FEW

    inliers = failing
    for _ in range(_TRIMMING_ROUNDS):
        (factor,), (offset,) = _solve_groups(inliers, np.zeros(inliers.size, np.intp), model)
        predicted = factor * failing.expected + offset
        residuals = np.abs(failing.actual - predicted)
        inliers = failing.select(~(residuals > quantile(residuals, _INLIERS)))
    if share(evidence.resembles(failing, predicted)) < 1 - MOST:
        return REFUTED if has_enough else Untested.TOO_FEW
    if not has_enough:
        is_exact = (residuals <= _EXACT_FIT * failing.errors).all()
        if not (is_exact and evidence.is_small_and_distinct):
            return Untested.TOO_FEW
    if not _is_tight(failing, predicted, failing.actual.mean()):
        return Untested.INCONCLUSIVE
    return verify_constants(evidence, factor, offset) or Untested.INCONCLUSIVE


def _is_roughly_linear(evidence: Evidence, failing: Sample, model: Model) -> bool:
    """Return whether a line through the medians resembles enough mismatches to be worth fitting."""
    if evidence.is_complex:
        return True  # Complex numbers have no median.
    actual, expected = failing.actual, failing.expected
    if model == "offset":
        factor = 1.0
    elif model == "factor":
        factor = median(actual / expected)
    else:
        # Pairs that lie far apart give slopes that noise hardly changes.
        order, half = np.argsort(expected), failing.size // 2
        low, high = order[:half], order[-half:]
        factor = median((actual[high] - actual[low]) / (expected[high] - expected[low]))
    if not math.isfinite(factor):
        return True  # Expected is mostly one value, and least squares copes with that.
    predicted = factor * expected
    if model != "factor":
        predicted += median(actual - predicted)
    return share(evidence.resembles(failing, predicted)) >= 1 - MOST


def verify_constants(evidence: Evidence, factor: complex, offset: complex) -> Fit | None:
    """Return a fit with this factor and offset if they explain nearly all mismatches."""

    def holds(sample: Sample) -> Array:
        return evidence.agrees(sample, factor * sample.expected + offset, is_computed=True)

    explained = holds(evidence.failing)
    if share(explained) < NEARLY_ALL:
        return None
    is_local = evidence.is_local(holds(evidence.passing))
    return Fit((), np.array([factor]), np.array([offset]), holds, explained, is_local)


def fit_per_index(evidence: Evidence, model: Model) -> Fit | NoHypothesis:
    """Fit a model for each index of some axes, choosing the axes that need the fewest numbers."""
    float_format = evidence.types[0].format
    is_wide = float_format is not None and float_format.bits > 16
    if is_wide and evidence.cached(measure_level) <= rounding_level(evidence):
        return Untested.INCONCLUSIVE  # The rounding of a row's sum gives each row a factor too.
    answer: NoHypothesis = REFUTED
    for axes in evidence.cached(_list_groupings):
        outcome = _fit_grouping(evidence, axes, model)
        if isinstance(outcome, Fit):
            return outcome
        if isinstance(outcome, Untested):
            answer = outcome
    return answer


def _list_groupings(evidence: Evidence) -> list[tuple[int, ...]]:
    """Return the sets of axes whose indices may each have their own fit, the smallest first."""
    axes = evidence.long_axes[-MAX_AXES:]
    groupings: set[tuple[int, ...]] = {(axis,) for axis in axes}
    groupings.update(tuple(axes[:count]) for count in range(1, len(axes)))
    groupings.update(itertools.combinations(axes, max(len(axes) - 1, 1)))
    groupings.update(itertools.pairwise(axes))
    groupings.discard(tuple(evidence.long_axes))  # One number for each element is no model.
    return sorted(groupings, key=lambda grouping: (_count_groups(evidence, grouping), grouping))


def _count_groups(evidence: Evidence, axes: tuple[int, ...]) -> int:
    return math.prod(evidence.shape[axis] for axis in axes)


def _fit_grouping(evidence: Evidence, axes: tuple[int, ...], model: Model) -> Fit | NoHypothesis:
    """Fit each index of `axes`: first a few groups, and if they fit, all or many of them."""
    group_size = evidence.size // _count_groups(evidence, axes)
    if group_size < max(
        _MIN_GROUP_SIZE, _MISMATCHES_PER_INDEXED_PARAMETER * _PARAMETER_COUNTS[model]
    ):
        return Untested.TOO_FEW
    trial, group_count = evidence.cached(_sample_groups, axes, *_TRIAL_GROUPS)
    if model not in evidence.cached(_list_promising_models, trial, group_count):
        # A fault in a few elements of each group leaves the other elements to outvote it.
        differing = np.count_nonzero(trial.actual != trial.expected)
        return REFUTED if differing >= _count_needed(model, group_count) else Untested.TOO_FEW
    outcome = _fit_groups(evidence, trial, axes, model, MOST)
    if not isinstance(outcome, Fit):
        return outcome
    if evidence.is_exhaustive:
        sample = evidence.known
    else:
        sample, _ = _sample_groups(evidence, axes, *_VERIFIED_GROUPS)
    outcome = _fit_groups(evidence, sample, axes, model, NEARLY_ALL)
    if not isinstance(outcome, Fit):
        return Untested.INCONCLUSIVE
    return outcome._replace(explained=outcome.holds(evidence.failing))


def _count_needed(model: Model, group_count: int) -> int:
    """Return the number of mismatches that a fit of so many groups needs."""
    parameters = _PARAMETER_COUNTS[model] * group_count
    return _MISMATCHES_PER_INDEXED_PARAMETER * parameters + _SPARE_MISMATCHES


def _find_group_starts(evidence: Evidence, sample: Sample, axes: tuple[int, ...]) -> Array:
    """Return, for each element, the position of the first element of its group."""
    starts: Array = sample.coordinates[axes[0]] * evidence.strides[axes[0]]
    for axis in axes[1:]:
        starts += sample.coordinates[axis] * evidence.strides[axis]
    return starts


def _sample_groups(
    evidence: Evidence, axes: tuple[int, ...], groups: int, members: int
) -> tuple[Sample, int]:
    """Return about `members` elements of each of some groups with mismatches, and the group count.

    The elements come group by group, and are at the same offsets in every group.
    """
    failing = evidence.failing.thin(4 * groups + members)
    others = evidence.overview.thin(members)
    starts = _find_group_starts(evidence, failing, axes)
    # Half of the offsets are those of known mismatches, since sparse data would give only zeros.
    offsets = nditer.sorted_unique(
        (failing.positions - starts)[spread_indices(failing.size, members // 2)],
        (others.positions - _find_group_starts(evidence, others, axes))[
            : members // 2 + _MIN_GROUP_SIZE
        ],
    )
    starts = nditer.sorted_unique(starts)
    starts = starts[spread_indices(starts.size, groups)]
    return evidence.reader.sample_at((starts[:, None] + offsets).ravel()), starts.size


def _list_promising_models(evidence: Evidence, trial: Sample, group_count: int) -> list[Model]:
    """Return the models whose least-squares fit removes most of the error in enough groups."""
    if evidence.is_complex or not trial.is_finite.all():
        return ["factor", "offset", "both"]
    unit = evidence.typical_size or 1  # Otherwise the squares could leave float64's range.
    columns = np.empty((group_count, 3, trial.size // group_count))
    columns[:, 0] = 1
    columns[:, 1] = trial.expected.reshape(group_count, -1) / unit
    columns[:, 2] = (trial.actual - trial.expected).reshape(group_count, -1) / unit
    columns[:, 1:] = np.where(np.isfinite(columns[:, 1:]), columns[:, 1:], 0)
    votes: dict[Model, int] = {"factor": 0, "offset": 0, "both": 0}
    voters = 0
    # The sums of products of 1, the value x and the error y. For six groups, Python beats NumPy.
    for (count, sum_x, sum_y), (_, sum_xx, sum_xy), (_, _, sum_yy) in (
        columns @ columns.transpose(0, 2, 1)
    ).tolist():
        if not sum_yy:
            continue
        voters += 1
        by_offset = sum_y * sum_y / count
        variance = sum_xx - sum_x * sum_x / count
        covariance = sum_xy - sum_x * sum_y / count
        removed: dict[Model, float] = {
            "factor": sum_xy * sum_xy / sum_xx if sum_xx else 0,
            "offset": by_offset,
            "both": by_offset + covariance * covariance / variance if variance > 0 else sum_yy,
        }
        for model, amount in removed.items():
            if not (sum_yy - amount) * _PROMISING_REDUCTION > sum_yy:
                votes[model] += 1
    return [model for model, count in votes.items() if count >= _PROMISING_SHARE * voters]


def _fit_groups(
    evidence: Evidence, sample: Sample, axes: tuple[int, ...], model: Model, needed: float
) -> Fit | NoHypothesis:
    """Fit each group in a sample. The fit must explain the share `needed` of its mismatches."""
    lengths = tuple(evidence.shape[axis] for axis in axes)
    is_whole = sample is evidence.known and evidence.is_exhaustive
    groups = nditer.ravel_all([sample.coordinates[axis] for axis in axes], lengths)
    if not is_whole:
        groups = np.unique(groups, return_inverse=True)[1]  # Number only the groups that occur.
    failing = np.flatnonzero(~evidence.agrees(sample, sample.stored[1]))
    affected = np.flatnonzero(np.bincount(groups[failing]))
    if failing.size < _count_needed(model, affected.size):
        return Untested.TOO_FEW

    factors, offsets = _solve_groups(sample, groups, model)
    predicted = factors[groups] * sample.expected + offsets[groups]
    agrees = evidence.agrees(sample, predicted, is_computed=True)
    checked = failing[spread_indices(failing.size, LARGE_SAMPLE)]
    checked_sample = sample.select(checked)
    if np.count_nonzero(~agrees) > (1 - needed) * failing.size:
        resembles = agrees[checked] | evidence.resembles(checked_sample, predicted[checked])
        return REFUTED if share(resembles) < MOST else Untested.INCONCLUSIVE
    finite_actual = np.where(np.isfinite(sample.actual), sample.actual, 0)
    means = _sum_groups(groups, finite_actual) / np.bincount(groups)
    if not _is_tight(checked_sample, predicted[checked], means[groups[checked]]):
        return Untested.INCONCLUSIVE

    def holds(elements: Sample) -> Array:
        if is_whole:
            return np.asarray(agrees[elements.positions])
        return np.ones(elements.size, bool)  # The groups that were fitted stand for the others.

    return Fit(axes, factors[affected], offsets[affected], holds, agrees, is_sampled=not is_whole)


def _is_tight(sample: Sample, predicted: Array, means: Array) -> bool:
    """Return whether a prediction is far better than expected itself, and than actual's mean."""
    residuals = np.sort(np.abs(sample.actual - predicted))[: math.ceil(sample.size * _INLIERS)]
    residuals = residuals[~np.isnan(residuals)]
    if not residuals.size:
        return False
    limit = max(residuals.mean() * _TIGHTER, _RESOLUTION * median(np.abs(sample.actual)))
    return bool(median(sample.errors) > limit and median(np.abs(sample.actual - means)) > limit)


def _sum_groups(groups: Array, values: Array) -> Array:
    sums: Array = np.bincount(groups, values.real)
    return sums + 1j * np.bincount(groups, values.imag) if values.dtype.kind == "c" else sums


def _solve_groups(sample: Sample, groups: Array, model: Model) -> tuple[Array, Array]:
    """Return the least-squares factor and offset of each group, from its finite elements."""
    is_finite = sample.is_finite
    actual = np.where(is_finite, sample.actual, 0)
    expected = np.where(is_finite, sample.expected, 0)
    counts = np.maximum(np.bincount(groups, is_finite), 1)
    if model == "offset":
        return np.ones(counts.size), _sum_groups(groups, actual - expected) / counts
    actual_means = expected_means = np.zeros(counts.size)
    if model == "both":
        actual_means = _sum_groups(groups, actual) / counts
        expected_means = _sum_groups(groups, expected) / counts
        actual = (actual - actual_means[groups]) * is_finite
        expected = (expected - expected_means[groups]) * is_finite
    unit = (
        np.abs(expected).max(initial=0) or 1
    )  # Otherwise the squares could leave float64's range.
    actual, expected = actual / unit, expected / unit
    squares = np.bincount(groups, np.abs(expected) ** 2)
    factors = np.where(squares > 0, _sum_groups(groups, actual * expected.conj()) / squares, 1)
    return factors, actual_means - factors * expected_means
