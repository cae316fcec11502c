"""Fit a period to the mismatches, along an axis or in row-major order."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

import numpy as np

from tensorprint.diagnosis.evidence import Evidence
from tensorprint.diagnosis.explanations.places import Period
from tensorprint.diagnosis.fitting import regions
from tensorprint.diagnosis.fitting.regions import FittedPlace
from tensorprint.diagnosis.sample import Sample, most_common
from tensorprint.diagnosis.thresholds import LARGE_SAMPLE, MIN_LOG_ODDS, MIN_MISMATCHES
from tensorprint.dtypes import Array

_USUAL_PERIODS = (*range(2, 65), *(2**n for n in range(7, 17)))  # Others come from the gaps.
_MAX_LAG = 4  # A pattern of up to this many remainders shows its period in the gaps at some lag.
_MAX_REMAINDER_SHARE = 0.75  # If more of a period's remainders fail, it is hardly a pattern.
_MIN_RECURRENCES = 2.5  # Each remainder must occur this often on average.


def fit_periods(evidence: Evidence, axes: Iterable[int | None]) -> Iterator[FittedPlace]:
    """Yield the best period on each axis that has one. The axis None is row-major order."""
    failing = evidence.failing.thin(LARGE_SAMPLE)
    for axis in axes:
        length = evidence.size if axis is None else evidence.shape[axis]
        indices = regions.list_main_indices(_indices_on(failing, axis))
        if not MIN_MISMATCHES <= indices.size < length:
            continue
        best = _choose_period(indices, length)
        if best is None:
            continue
        period, remainders = best
        # In row-major order, a period of one row is only a set of columns.
        if axis is not None or period != evidence.shape[evidence.long_axes[-1]]:
            yield _make_place(evidence, axis, period, remainders)


def _indices_on(sample: Sample, axis: int | None) -> Array:
    return sample.positions if axis is None else sample.coordinates[axis]


def _list_periods(indices: Array) -> list[int]:
    """Return the periods that are worth trying on some ascending indices."""
    if indices[-1] - indices[0] + 1 == indices.size:
        return []  # An unbroken run has every remainder.
    periods = {*_USUAL_PERIODS, int(np.gcd.reduce(np.diff(indices)))}
    for lag in range(1, min(indices.size, _MAX_LAG + 1)):
        commonest_gap, _ = most_common(indices[lag:] - indices[:-lag])
        periods.add(int(commonest_gap.real))
    longest = min(int(indices[-1] - indices[0]) / 2, _USUAL_PERIODS[-1])
    return sorted(period for period in periods if 2 <= period <= longest)


def _choose_period(indices: Array, length: int) -> tuple[int, Array] | None:
    """Return the period whose pattern in `indices` is least likely to be chance, or None.

    Also return the remainders that the indices leave when divided by it.
    """
    best: tuple[int, Array] | None = None
    best_log_odds = 0.0
    for period in _list_periods(indices):
        most_remainders = min(_MAX_REMAINDER_SHARE * period, indices.size / _MIN_RECURRENCES)
        # A few indices are enough to dismiss most periods, and are much quicker than thousands.
        if np.count_nonzero(np.bincount(indices[: 4 * period] % period)) > most_remainders:
            continue
        remainders = np.flatnonzero(np.bincount(indices % period))
        if remainders.size > most_remainders:
            continue
        if best and period % best[0] == 0 and remainders.size * best[0] == best[1].size * period:
            continue  # This is the same pattern with a multiple of its period.
        rarity = math.log(period / remainders.size)
        log_odds = (indices.size - remainders.size) * rarity - remainders.size
        # A short axis cannot give long odds, but a pattern with no exception still counts.
        if indices.size == sum(len(range(start, length, period)) for start in remainders.tolist()):
            log_odds += MIN_LOG_ODDS + 2 * remainders.size
        if log_odds > max(MIN_LOG_ODDS, best_log_odds + 1):
            best, best_log_odds = (period, remainders), log_odds
    return best


def _make_place(
    evidence: Evidence, axis: int | None, period: int, remainders: Array
) -> FittedPlace:
    """Return a period as a place, limited to the box that holds the mismatches on other axes."""
    box = None if axis is None else regions.find_box(evidence, ignored_axis=axis)

    def contains(sample: Sample) -> Array:
        recurs = np.isin(_indices_on(sample, axis) % period, remainders)
        return recurs if box is None else recurs & regions.box_contains(box, sample)

    log_choices = (remainders.size + 1) * math.log(period)
    if box is not None:
        log_choices += regions.count_log_boxes(box, evidence.shape)
    return FittedPlace(Period(axis, period, tuple(remainders.tolist()), box), contains, log_choices)
