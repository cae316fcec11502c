"""Fitting `actual = factor * expected + offset`, for the whole tensor or for each index of some axes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from tensorprint import nditer
from tensorprint.diagnosis.answers import (
    BY_CHANCE,
    REFUTED,
    TOO_FEW,
    Hypothesis,
    Refuted,
    Untested,
)
from tensorprint.diagnosis.evidence import (
    FAIR_SAMPLE,
    GLANCE,
    MOST,
    NEARLY_ALL,
    Evidence,
)
from tensorprint.diagnosis.fitting.precision import explained_level, level
from tensorprint.diagnosis.sample import Sample, middle, quantile, share
from tensorprint.dtypes import Array

Model = Literal["factor", "offset", "both"]
_PARAMETERS = {"factor": 1, "offset": 1, "both": 2}
_PER_PARAMETER = 3  # mismatches for each fitted number, so that the fit is a test and not a copy
_FEWEST = 4  # mismatches for one parameter, and spare ones for an indexed fit
_EXACTLY = 1e-4  # of the error: two spare elements that fit so well are no chance either
_TIGHTER = 4  # times the fit must be than each of its rivals
_INLIERS = 0.9  # The rest may be strays, which would pull a least-squares fit off.
_RESOLVED = 1e-13  # of the values' size: below, float64's own rounding decides
# Groups, and members of each: to reject a guess, and to verify it.
_TRIAL, _SAMPLED = (6, 16), (128, 32)
_MOST_AXES = 6  # Groupings grow with the square of their number.


class Fit(NamedTuple):
    axes: tuple[int, ...]  # there is one factor and offset for each index of these
    factors: Array
    offsets: Array
    holds: Callable[[Sample], Array]
    explained: Array
    is_local: bool = False

    def claim(self, kind: str, statement: str, expression: str = "", **facts: Any) -> Hypothesis:
        facts["axes"] = self.axes
        return Hypothesis(
            kind, statement, self.holds, self.explained, facts, expression,
            is_local=self.is_local, is_universal=not self.is_local,
        )  # fmt: skip


def span(values: Array) -> tuple[float, float]:
    real = np.abs(values) if values.dtype.kind == "c" else values
    return float(real.min()), float(real.max())


def constant_fit(evidence: Evidence, model: Model) -> Fit | Refuted | Untested:
    some = evidence.wrong.thinned(4 * GLANCE).finite
    if some.size < _PARAMETERS[model] + 2:
        return TOO_FEW
    inliers = some
    for _ in range(3):  # Twice more without the worst.
        (factor,), (offset,) = _solved(inliers, np.zeros(inliers.size, np.intp), model)
        predicted = factor * some.e + offset
        residual = np.abs(some.a - predicted)
        inliers = some.subset(~(residual > quantile(residual, _INLIERS)))
    if share(evidence.resembles(some, predicted)) < 1 - MOST:
        return REFUTED if some.size >= _FEWEST * _PARAMETERS[model] else TOO_FEW
    is_exact = (
        evidence.is_small_and_distinct and (residual <= _EXACTLY * np.abs(some.a - some.e)).all()
    )
    if some.size < _FEWEST * _PARAMETERS[model] and not is_exact:
        return TOO_FEW
    if not _is_tight(some, predicted, np.full(some.size, some.a.mean())):
        return BY_CHANCE
    return verified_constant(evidence, factor, offset) or BY_CHANCE


def verified_constant(evidence: Evidence, factor: complex, offset: complex) -> Fit | None:
    def holds(cloud: Sample) -> Array:
        return evidence.agrees(cloud, factor * cloud.e + offset, computed=True)

    if share(explained := holds(evidence.wrong)) < NEARLY_ALL:
        return None
    is_local = evidence.is_local(holds(evidence.right))
    return Fit((), np.array([factor]), np.array([offset]), holds, explained, is_local)


def indexed_fit(evidence: Evidence, model: Model) -> Fit | Refuted | Untested:
    """With the fewest parameters that will do."""
    fmt = evidence.types[0].format
    if fmt and fmt.bits > 16 and evidence.once(level) <= explained_level(evidence):
        return BY_CHANCE  # The rounding of a row's sum gives each row a factor too.
    answer: Refuted | Untested = REFUTED
    for axes in _groupings(evidence):
        found: Fit | Refuted | Untested = TOO_FEW
        if math.prod(evidence.shape[axis] for axis in axes) * _FEWEST <= evidence.size:
            found = _fitted(
                evidence, evidence.once(_whole_groups, axes, *_TRIAL), axes, model, MOST
            )
        if isinstance(found, Fit):
            cloud = (
                evidence.known
                if evidence.is_exhaustive
                else _whole_groups(evidence, axes, *_SAMPLED)
            )
            found = _fitted(evidence, cloud, axes, model, NEARLY_ALL)
            if isinstance(found, Fit):
                return found._replace(explained=found.holds(evidence.wrong))
            found = BY_CHANCE
        answer = found if isinstance(found, Untested) else answer
    return answer


def _groupings(evidence: Evidence) -> list[tuple[int, ...]]:
    axes = evidence.long_axes[-_MOST_AXES:]
    chosen = {(axis,) for axis in axes} | {tuple(axes[:n]) for n in range(1, len(axes))}
    chosen |= {*itertools.combinations(axes, max(len(axes) - 1, 1)), *itertools.pairwise(axes)}
    chosen.discard(tuple(evidence.long_axes))  # A number for each element is no model.
    return sorted(chosen, key=lambda each: (math.prod(evidence.shape[a] for a in each), each))


def _group_starts(evidence: Evidence, cloud: Sample, axes: tuple[int, ...]) -> Array:
    strides = nditer.row_major_strides(evidence.shape)
    return sum(
        (cloud.coordinates[axis] * strides[axis] for axis in axes), np.zeros(cloud.size, np.int64)
    )


def _whole_groups(evidence: Evidence, axes: tuple[int, ...], groups: int, members: int) -> Sample:
    """Several elements of each of some groups that have mismatches."""
    some = evidence.wrong.thinned(4 * groups + members)
    starts = _group_starts(evidence, some, axes)
    others = evidence.spread.thinned(members)
    # Half where mismatches are known to be, since sparse data would give little but zeros.
    inside = nditer.distinct(
        (some.flat - starts)[nditer.scattered(some.size, members // 2)],
        (others.flat - _group_starts(evidence, others, axes))[: members // 2 + _FEWEST],
    )
    starts = nditer.distinct(starts)
    return evidence.cloud((starts[nditer.scattered(starts.size, groups), None] + inside).ravel())


def _fitted(
    evidence: Evidence, cloud: Sample, axes: tuple[int, ...], model: Model, needed: float
) -> Fit | Refuted | Untested:
    lengths, is_whole = tuple(evidence.shape[axis] for axis in axes), cloud.size == evidence.size
    groups = nditer.ravel_all([cloud.coordinates[axis] for axis in axes], lengths)
    if not is_whole:  # Number just the groups that are there.
        groups = np.unique(groups, return_inverse=True)[1]
    factors, offsets = _solved(cloud, groups, model)
    predicted = factors[groups] * cloud.e + offsets[groups]
    wrong = np.flatnonzero(~evidence.agrees(cloud, cloud.points.values[1]))
    affected = np.flatnonzero(np.bincount(groups[wrong]))
    if wrong.size < _PER_PARAMETER * _PARAMETERS[model] * affected.size + _FEWEST:
        return TOO_FEW
    agrees = evidence.agrees(cloud, predicted, computed=True)
    some = wrong[nditer.scattered(wrong.size, FAIR_SAMPLE)]
    if np.count_nonzero(~agrees) > (1 - needed) * wrong.size:
        resembling = agrees[some] | evidence.resembles(cloud.subset(some), predicted[some])
        return REFUTED if share(resembling) < MOST else BY_CHANCE
    means = _sums(groups, np.where(np.isfinite(cloud.a), cloud.a, 0)) / np.bincount(groups)
    if not _is_tight(cloud.subset(some), predicted[some], means[groups[some]]):
        return BY_CHANCE

    def holds(asked: Sample) -> Array:  # The groups of a sample stand for the others.
        return agrees[asked.flat] if is_whole else np.ones(asked.size, bool)

    return Fit(axes, factors[affected], offsets[affected], holds, agrees)


def _is_tight(cloud: Sample, predicted: Array, means: Array) -> bool:
    """Whether the fit is far better than no change, and than ignoring expected altogether."""
    least = np.sort(np.abs(cloud.a - predicted))[: math.ceil(cloud.size * _INLIERS)]
    residual = np.nansum(least) / np.count_nonzero(~np.isnan(least))
    floor = max(residual * _TIGHTER, _RESOLVED * middle(np.abs(cloud.a)))
    return all(middle(np.abs(cloud.a - rival)) > floor for rival in (cloud.e, means))


def _sums(groups: Array, values: Array) -> Array:
    sums: Array = np.bincount(groups, values.real)
    return sums + 1j * np.bincount(groups, values.imag) if values.dtype.kind == "c" else sums


def _solved(cloud: Sample, groups: Array, model: Model) -> tuple[Array, Array]:
    """Least squares in each group, over the finite pairs."""
    finite = np.isfinite(cloud.a) & np.isfinite(cloud.e)
    a, e = np.where(finite, cloud.a, 0), np.where(finite, cloud.e, 0)
    counts = np.maximum(np.bincount(groups, finite), 1)
    if model == "offset":
        return np.ones(counts.size), _sums(groups, a - e) / counts
    mean_a = mean_e = np.zeros(counts.size)
    if model == "both":
        mean_a, mean_e = _sums(groups, a) / counts, _sums(groups, e) / counts
        a, e = (a - mean_a[groups]) * finite, (e - mean_e[groups]) * finite
    unit = np.abs(e).max(initial=0) or 1  # Or the squares could leave float64's range.
    a, e = a / unit, e / unit
    energy = np.bincount(groups, np.abs(e) ** 2)
    factors = np.where(energy > 0, _sums(groups, a * e.conj()) / energy, 1)
    return factors, mean_a - factors * mean_e
