"""Where the mismatches are confined to, if that could not be chance."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from tensorprint.diagnosis import periodic, region
from tensorprint.diagnosis.evidence import NEARLY_ALL, SIGNIFICANT, Claim, Cloud, Evidence, share
from tensorprint.diagnosis.region import Place


def find_place(evidence: Evidence) -> Place | None:
    if "place" not in evidence.memo:
        evidence.memo["place"] = _tightest(evidence) if evidence.wrong.size >= 3 else None
    place: Place | None = evidence.memo["place"]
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


def _tightest(evidence: Evidence) -> Place | None:
    wrong, right = evidence.wrong.thinned(4096), evidence.right.thinned(8192)
    # An element that is zero, or tiny, on both sides could not have shown the bug.
    live = right.subset(np.isfinite(right.e) & (np.abs(right.e) >= _small(wrong)))
    live_total = (evidence.size - evidence.total) * live.size / max(right.size, 1)
    if not live.size:
        return None

    def tightest(
        places: Iterable[Place], best: tuple[float, Place] | None
    ) -> tuple[float, Place] | None:
        for place in places:
            inside = share(place.contains(wrong))
            spared = live_total * (np.count_nonzero(place.contains(live)) + 0.5) / (live.size + 0.5)
            extent = (evidence.total + spared) / (evidence.total + live_total)
            surprise = -wrong.size * inside * math.log(extent) - place.freedom
            if inside < NEARLY_ALL or extent > 0.9 or surprise < SIGNIFICANT:
                continue
            if best is None or extent < 0.7 * best[0]:  # The simpler shapes come first.
                unspared = live_total * np.count_nonzero(place.contains(live)) / live.size
                best = (extent, place._replace(fill=evidence.total / (evidence.total + unspared)))
        return best

    found = tightest(region.candidates(evidence), tightest(periodic.candidates(evidence), None))
    return None if found is None else found[1]


def _small(wrong: Cloud) -> float:
    sizes = np.abs(wrong.e[np.isfinite(wrong.e)])
    return float(np.quantile(sizes, 0.1)) / 2 if sizes.size else 0.0
