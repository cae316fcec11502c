"""Where the mismatches are confined to, if that could not be chance."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from tensorprint.diagnosis.evidence import (
    FAIR_SAMPLE,
    FEWEST_MISMATCHES,
    NEARLY_ALL,
    SIGNIFICANT,
    Evidence,
)
from tensorprint.diagnosis.fitting import periodic, region
from tensorprint.diagnosis.fitting.region import Place
from tensorprint.diagnosis.sample import quantile, share

WIDEST = 0.9  # the largest share of the tensor that is still worth calling a place
_TIGHTER = 0.7  # A less simple place must have at most this share of the extent of a simpler one.
_LOW_QUANTILE = 0.1  # Values far under nearly all that went wrong could not have shown the bug.


def find_place(evidence: Evidence, widest: float = WIDEST) -> Place | None:
    return evidence.once(_tightest, widest) if evidence.wrong.size >= FEWEST_MISMATCHES else None


def _tightest(evidence: Evidence, widest: float) -> Place | None:
    wrong, right = evidence.wrong.thinned(FAIR_SAMPLE), evidence.right.thinned(2 * FAIR_SAMPLE)
    small = np.nan_to_num(quantile(np.abs(wrong.e[np.isfinite(wrong.e)]), _LOW_QUANTILE)) / 2
    live = right.subset(np.isfinite(right.e) & (np.abs(right.e) >= small))
    if not live.size:
        return None
    live_total = (evidence.size - evidence.total) * live.size / right.size
    best, best_extent = None, math.inf
    for place in _candidates(evidence):
        inside, spared = share(place.contains(wrong)), np.count_nonzero(place.contains(live))
        # The share, of the elements that could have been wrong, that lie in it.
        live_inside = live_total * (spared + 0.5) / (live.size + 0.5)
        extent = (evidence.total + live_inside) / (evidence.total + live_total)
        surprise = -wrong.size * inside * math.log(extent) - place.freedom
        fill = evidence.total / (evidence.total + live_total * spared / live.size)
        is_tight = extent <= min(widest, _TIGHTER * best_extent)
        is_telling = not place.is_loose or extent <= _TIGHTER or fill >= NEARLY_ALL
        if inside >= NEARLY_ALL and surprise >= SIGNIFICANT and is_tight and is_telling:
            best, best_extent = place._replace(fill=float(fill)), extent
    return best


def _candidates(evidence: Evidence) -> Iterator[Place]:
    """Simplest first: a later one has to be clearly tighter."""
    yield from periodic.candidates(evidence, evidence.long_axes)
    yield from region.candidates(evidence)
    if len(evidence.long_axes) > 1:  # Last, as any region of the inner axes recurs in flat order.
        yield from periodic.candidates(evidence, [None])
