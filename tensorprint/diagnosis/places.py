"""Where the mismatches are confined to, if that could not be chance."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from tensorprint.diagnosis import periodic, region
from tensorprint.diagnosis.evidence import NEARLY_ALL, SIGNIFICANT, Claim, Cloud, Evidence, share
from tensorprint.diagnosis.region import Place


def find_place(evidence: Evidence, widest: float = 0.9) -> Place | None:
    """`widest` is the largest share of the tensor that is still worth calling a place."""
    key = f"place {widest}"
    if key not in evidence.memo:
        evidence.memo[key] = _tightest(evidence, widest) if evidence.wrong.size >= 3 else None
    place: Place | None = evidence.memo[key]
    return place


def detect(evidence: Evidence) -> Claim | None:
    place = find_place(evidence)
    if place is None:
        return None
    opening = (
        "the mismatches recur in" if place.kind == "periodic" else "the mismatches are confined to"
    )
    return Claim(
        place.kind, f"{opening} {place.text}", place.contains(evidence.wrong), advice=place.advice
    )


def _tightest(evidence: Evidence, widest: float) -> Place | None:
    wrong, right = evidence.wrong.thinned(4096), evidence.right.thinned(8192)
    # An element that is zero, or tiny, on both sides could not have shown the bug.
    live = right.subset(np.isfinite(right.e) & (np.abs(right.e) >= _small(wrong)))
    live_total = (evidence.size - evidence.total) * live.size / max(right.size, 1)
    if not live.size:
        return None

    best, best_extent = None, math.inf
    for place in _candidates(evidence):
        inside, spared = share(place.contains(wrong)), np.count_nonzero(place.contains(live))
        # The share, of the elements that could have been wrong, that lie in it.
        extent = (evidence.total + live_total * (spared + 0.5) / (live.size + 0.5)) / (
            evidence.total + live_total
        )
        surprise = -wrong.size * inside * math.log(extent) - place.freedom
        if (
            inside >= NEARLY_ALL
            and surprise >= SIGNIFICANT
            and extent <= min(widest, 0.7 * best_extent)
        ):
            fill = evidence.total / (evidence.total + live_total * spared / live.size)
            best, best_extent = place._replace(fill=fill), extent
    return best


def _candidates(evidence: Evidence) -> Iterator[Place]:
    """Simplest first: a later one has to be clearly tighter."""
    yield from periodic.candidates(evidence, evidence.long_axes)
    yield from region.candidates(evidence)
    if len(evidence.long_axes) > 1:  # Last, as any region of the inner axes recurs in flat order.
        yield from periodic.candidates(evidence, [None])


def _small(wrong: Cloud) -> float:
    sizes = np.abs(wrong.e[np.isfinite(wrong.e)])
    return float(np.quantile(sizes, 0.1)) / 2 if sizes.size else 0.0
