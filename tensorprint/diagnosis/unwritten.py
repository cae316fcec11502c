"""The wrong elements all hold one value."""

from __future__ import annotations

import math

import numpy as np

from tensorprint.diagnosis import words
from tensorprint.diagnosis.evidence import SIGNIFICANT, Claim, Evidence, commonest, share
from tensorprint.diagnosis.places import find_place


def detect(evidence: Evidence) -> Claim | None:
    wrong = evidence.wrong
    value, _ = commonest(wrong.thinned(1024).a)
    holding = np.isnan(wrong.a) if value != value else wrong.a == value
    count = int(np.count_nonzero(holding))
    if share(holding) < 0.2:
        return None
    # In sparse data, half of any wrong elements hold the common value.
    usual = share(evidence.spread.e == value)
    if -count * math.log(max(usual / (1 + usual), 0.02)) < SIGNIFICANT + 4:
        return None
    filled = evidence if holding.all() else evidence.without(~holding, now_right=True)
    place = find_place(filled)
    if place is None and filled.total > 0.8 * evidence.size:  # Only the first tile was written.
        place = find_place(filled, widest=0.995)
    is_solid = place is not None and place.fill > 0.9
    if share(holding) < 0.9 and not is_solid:
        return None
    # A NaN or inf was more likely computed, unless it fills a tail that starts on a tile's edge.
    fills_a_tail = place is not None and is_solid and place.is_tile_tail
    if not np.isfinite(value) and not (fills_a_tail and np.unique(wrong.e[holding]).size >= 3):
        return None
    shown = "NaN" if value != value else words.number(value, 9 if abs(value) > 1e6 else 4)
    if evidence.types[0].kind == "bool":
        shown = str(bool(value))
    if place is not None and is_solid:
        statement = f"actual is {shown} in {place.text}"
    elif evidence.total >= 0.98 * evidence.size or share(evidence.spread.a == value) == 1:
        is_constant = evidence.outcome.actual.min == evidence.outcome.actual.max
        statement = f"actual is {shown} {'everywhere' if is_constant else 'nearly everywhere'}"
    else:
        where = f", all in {place.text}" if place is not None else ""
        statement = f"the wrong elements hold one value, {shown}{where}"
    advice = (
        "A tail tile that was never written?"
        if place and place.is_tile_tail
        else "Never written, or masked off?"
    )
    return Claim("unwritten", statement, holding, advice=advice)
