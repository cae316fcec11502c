"""Fitting `actual = factor * expected + offset`, for the whole tensor or for each index of some axes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from tensorprint import nditer
from tensorprint.diagnosis.evidence import NEARLY_ALL, Cloud, Evidence, share
from tensorprint.dtypes import Array

Model = Literal["factor", "offset", "both"]
_LEAST_PER_GROUP = {"factor": 3, "offset": 3, "both": 6}


class Fit(NamedTuple):
    axes: tuple[int, ...]  # there is one factor and offset for each index of these
    factors: Array
    offsets: Array
    explained: Array
    is_local: bool = False


def constant_fit(evidence: Evidence, model: Model) -> Fit | None:
    some = evidence.wrong.thinned(1024)
    some = some.subset(np.isfinite(some.a) & np.isfinite(some.e))
    if some.size < (8 if model == "both" else 4):
        return None
    factors, offsets = _solved(some, np.zeros(some.size, np.intp), model)
    for _ in range(2):  # Again without the worst, so that a few strays cannot pull it off.
        residual = np.abs(some.a - (factors[0] * some.e + offsets[0]))
        inliers = some.subset(residual <= np.quantile(residual, 0.9, method="higher"))
        if inliers.size:
            factors, offsets = _solved(inliers, np.zeros(inliers.size, np.intp), model)
    if not _is_tight(some, factors[0] * some.e + offsets[0], np.full(some.size, some.a.mean())):
        return None
    return verified_constant(evidence, factors[0], offsets[0])


def verified_constant(evidence: Evidence, factor: complex, offset: complex) -> Fit | None:
    wrong, right = evidence.wrong, evidence.right
    explained = evidence.agrees(wrong, factor * wrong.e + offset, computed=True)
    if share(explained) < NEARLY_ALL:
        return None
    is_local = evidence.is_local(evidence.agrees(right, factor * right.e + offset, computed=True))
    return Fit((), np.array([factor]), np.array([offset]), explained, is_local)


def indexed_fit(evidence: Evidence, model: Model) -> Fit | None:
    """With the fewest parameters that will do."""
    for axes in _groupings(evidence):
        if _fitted(evidence, _whole_groups(evidence, axes, 6, 16), axes, model, 0.7) is None:
            continue
        if evidence.is_exhaustive:
            cloud = evidence.wrong.joined(evidence.right)
        else:
            cloud = _whole_groups(evidence, axes, 128, 32)
        if (fit := _fitted(evidence, cloud, axes, model, NEARLY_ALL)) is not None:
            explained = (
                fit.explained[: evidence.wrong.size]
                if evidence.is_exhaustive
                else np.ones(evidence.wrong.size, bool)
            )
            return fit._replace(explained=explained)
    return None


def _groupings(evidence: Evidence) -> Iterator[tuple[int, ...]]:
    axes = evidence.long_axes[-6:]
    chosen = {(axis,) for axis in axes} | {tuple(axes[:n]) for n in range(1, len(axes))}
    chosen |= set(itertools.combinations(axes, max(len(axes) - 1, 1))) | set(
        itertools.pairwise(axes)
    )
    counts = {each: math.prod(evidence.shape[axis] for axis in each) for each in chosen}
    yield from (
        each
        for each in sorted(chosen, key=lambda e: (counts[e], e))
        if counts[each] * 4 <= evidence.size
    )


def _group_starts(evidence: Evidence, cloud: Cloud, axes: tuple[int, ...]) -> Array:
    strides = nditer.row_major_strides(evidence.shape)
    return sum(
        (cloud.coordinates[axis] * strides[axis] for axis in axes), np.zeros(cloud.size, np.int64)
    )


def _whole_groups(evidence: Evidence, axes: tuple[int, ...], groups: int, members: int) -> Cloud:
    """Several elements of each of some groups that have mismatches."""
    some = evidence.wrong.thinned(4 * groups + members)
    starts = _group_starts(evidence, some, axes)
    others = evidence.spread.thinned(members)
    # Half where mismatches are known to be, since sparse data would give little but zeros.
    inside = nditer.distinct(
        (some.flat - starts)[nditer.scattered(some.size, members // 2)],
        (others.flat - _group_starts(evidence, others, axes))[: members // 2 + 4],
    )
    starts = nditer.distinct(starts)
    return evidence.cloud((starts[nditer.scattered(starts.size, groups), None] + inside).ravel())


def _fitted(
    evidence: Evidence, cloud: Cloud, axes: tuple[int, ...], model: Model, needed: float
) -> Fit | None:
    lengths = tuple(evidence.shape[axis] for axis in axes)
    groups = nditer.ravel_all([cloud.coordinates[axis] for axis in axes], lengths)
    if cloud.size < evidence.size:  # Number just the groups that are there.
        groups = np.unique(groups, return_inverse=True)[1]
    factors, offsets = _solved(cloud, groups, model)
    predicted = factors[groups] * cloud.e + offsets[groups]
    wrong = ~evidence.agrees(cloud, cloud.points.values[1])
    affected = np.flatnonzero(np.bincount(groups[wrong]))
    if np.count_nonzero(wrong) < _LEAST_PER_GROUP[model] * affected.size + 4:
        return None
    agrees = evidence.agrees(cloud, predicted, computed=True)
    if np.count_nonzero(~agrees) > (1 - needed) * np.count_nonzero(wrong):
        return None
    means = _sums(groups, np.where(np.isfinite(cloud.a), cloud.a, 0)) / np.bincount(groups)
    some = np.flatnonzero(wrong)
    some = some[nditer.scattered(some.size, 4096)]
    if not _is_tight(cloud.subset(some), predicted[some], means[groups[some]]):
        return None
    return Fit(axes, factors[affected], offsets[affected], agrees)


def _is_tight(cloud: Cloud, predicted: Array, means: Array) -> bool:
    """Whether the fit is far better than no change, and than ignoring expected altogether."""
    least = np.sort(np.abs(cloud.a - predicted))[: cloud.size - cloud.size // 10]
    residual = np.nansum(least) / np.count_nonzero(~np.isnan(least))
    rivals = (_middle(np.abs(cloud.a - rival)) for rival in (cloud.e, means))
    return all(
        residual * 4 < rival and rival > 1e-13 * _middle(np.abs(cloud.a)) for rival in rivals
    )


def _middle(values: Array) -> float:
    """The median of those that are not NaN, at a tenth of nanmedian's fixed cost."""
    ordered = np.sort(values[~np.isnan(values)])
    return float(ordered[ordered.size // 2]) if ordered.size else math.nan


def _sums(groups: Array, values: Array) -> Array:
    sums: Array = np.bincount(groups, values.real)
    return sums + 1j * np.bincount(groups, values.imag) if values.dtype.kind == "c" else sums


def _solved(cloud: Cloud, groups: Array, model: Model) -> tuple[Array, Array]:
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
