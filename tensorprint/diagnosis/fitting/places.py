"""Find the place that the mismatches are confined to, if chance could not have put them there.

A place is a simple set of indices, such as a box, a border, some diagonals or every n-th row. Its
extent is the share of the tensor that it covers.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from tensorprint.diagnosis.evidence import Evidence
from tensorprint.diagnosis.fitting import periods, regions
from tensorprint.diagnosis.fitting.regions import FittedPlace
from tensorprint.diagnosis.sample import quantile, share
from tensorprint.diagnosis.thresholds import LARGE_SAMPLE, MIN_LOG_ODDS, MIN_MISMATCHES, NEARLY_ALL

_MAX_EXTENT = 0.9  # A larger share of the tensor is not worth calling a place.
_TIGHTER = 0.7  # A more complex place replaces a simpler one only if it is at most 0.7 as large.
# A small element may pass although the bug affects it. So passing elements are ignored if their
# magnitude is under half of this quantile of the mismatches' expected magnitudes.
_LOW_QUANTILE = 0.1


def find_place(evidence: Evidence, max_extent: float = _MAX_EXTENT) -> FittedPlace | None:
    """Return the smallest place that holds nearly all mismatches, or None if there is none.

    The place may cover at most the share `max_extent` of the tensor.
    """
    if evidence.failing.size < MIN_MISMATCHES:
        return None
    # A place cannot be smaller than the mismatches that it holds.
    if evidence.mismatch_count > max_extent * evidence.size:
        return None
    return evidence.cached(_find_tightest, max_extent)


def _find_tightest(evidence: Evidence, max_extent: float) -> FittedPlace | None:
    """Return the smallest candidate that holds nearly all mismatches, and not by chance."""
    failing = evidence.failing.thin(LARGE_SAMPLE)
    passing = evidence.passing.thin(2 * LARGE_SAMPLE)
    sizes = np.abs(failing.expected[np.isfinite(failing.expected)])
    min_size = quantile(sizes, _LOW_QUANTILE) / 2 if sizes.size else 0
    # Extents are measured among the elements that could have failed: the mismatches, and the
    # passing elements that are large enough, which are called "spared" here.
    spared = passing.select(np.isfinite(passing.expected) & (np.abs(passing.expected) >= min_size))
    if not spared.size:
        return None
    mismatches = evidence.mismatch_count
    spared_count = (evidence.size - mismatches) * spared.size / passing.size

    best, best_extent = None, math.inf
    for place in _list_candidates(evidence):
        failing_inside = share(place.contains(failing))
        if failing_inside < NEARLY_ALL:
            continue
        spared_inside = int(np.count_nonzero(place.contains(spared)))
        # The added halves keep a sample with nothing inside from giving infinite odds.
        estimated_inside = spared_count * (spared_inside + 0.5) / (spared.size + 0.5)
        extent = (mismatches + estimated_inside) / (mismatches + spared_count)
        # By chance, n mismatches all fall inside with probability extent**n. The odds are lowered
        # by the number of places that could have been fitted instead.
        log_odds = -failing.size * failing_inside * math.log(extent) - place.log_choices
        density = mismatches / (mismatches + spared_count * spared_inside / spared.size)
        is_tight = extent <= min(max_extent, _TIGHTER * best_extent)
        is_telling = not place.fits_anything or extent <= _TIGHTER or density >= NEARLY_ALL
        if log_odds >= MIN_LOG_ODDS and is_tight and is_telling:
            best, best_extent = place._replace(density=density), extent
            if not spared_inside:
                break  # No place can be tighter.
    return best


def _list_candidates(evidence: Evidence) -> Iterator[FittedPlace]:
    """Yield places that fit round the mismatches, the simplest first."""
    yield from periods.fit_periods(evidence, evidence.long_axes)
    yield from regions.fit_regions(evidence)
    if len(evidence.long_axes) > 1:
        # This comes last, since any region of the inner axes also recurs in row-major order.
        yield from periods.fit_periods(evidence, [None])
