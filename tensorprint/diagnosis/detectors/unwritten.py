"""The wrong elements all hold one value."""

from __future__ import annotations

import math

import numpy as np

from tensorprint.diagnosis.answers import (
    BY_CHANCE,
    REFUTED,
    Answer,
    Hypothesis,
)
from tensorprint.diagnosis.evidence import (
    FEWEST_MISMATCHES,
    GLANCE,
    LEAST_CHANCE,
    MOST,
    NEARLY_ALL,
    SIGNIFICANT,
    Evidence,
)
from tensorprint.diagnosis.fitting import words
from tensorprint.diagnosis.fitting.places import find_place
from tensorprint.diagnosis.sample import Sample, commonest, share
from tensorprint.dtypes import Array

SOLID = 0.9  # of the mismatches must hold the value, or of the place that those lie in be filled
_LEAST_SHARE = 0.2  # of the mismatches: beside a second bug, a fill may be the lesser one
_ANY_VALUE = 4  # more log odds, since the value was picked from many
_ALL_BUT_A_TILE = 0.995  # of the tensor is still a place, where only the first tile was written
_MAGIC_FROM = 1e6  # A larger fill is likely a bit pattern, and is told with all its digits.


def detect(evidence: Evidence) -> Answer:
    wrong = evidence.wrong
    value, times = commonest(wrong.thinned(4 * GLANCE).a)

    def holds(cloud: Sample) -> Array:
        return np.isnan(cloud.a) if value != value else np.asarray(cloud.a == value)

    if share(holding := holds(wrong)) < _LEAST_SHARE or times == 1 < wrong.size:
        return REFUTED
    # In sparse data, half of any wrong elements hold the common value.
    usual = share(evidence.spread.e == value)
    if -holding.sum() * math.log(max(usual / (1 + usual), LEAST_CHANCE)) < SIGNIFICANT + _ANY_VALUE:
        return BY_CHANCE
    filled = evidence if holding.all() else evidence.without(~holding, now_right=True)
    place = find_place(filled)
    if place is None and filled.total > MOST * evidence.size:
        place = find_place(filled, widest=_ALL_BUT_A_TILE)
    is_solid = place is not None and place.fill > SOLID
    fills_a_tail = place is not None and is_solid and place.is_tile_tail
    # A NaN or inf was more likely computed, unless it fills a tail that starts on a tile's edge.
    is_computed = not np.isfinite(value) and not (
        fills_a_tail and np.unique(wrong.e[holding]).size >= FEWEST_MISMATCHES
    )
    if is_computed or (share(holding) < SOLID and not is_solid):
        return BY_CHANCE
    shown = "NaN" if value != value else words.number(value, 9 if abs(value) > _MAGIC_FROM else 4)
    if evidence.types[0].kind == "bool":
        shown = str(bool(value))
    if place is not None and is_solid:
        statement = f"actual is {shown} in {place.text}"
    elif (
        share(evidence.spread.a == value) >= NEARLY_ALL and evidence.total >= SOLID * evidence.size
    ) or (evidence.spread.a == value).all():
        is_constant = evidence.outcome.actual.min == evidence.outcome.actual.max
        statement = f"actual is {shown} {'everywhere' if is_constant else 'nearly everywhere'}"
    else:
        statement = f"the wrong elements hold one value, {shown}"
        statement += f", all in {place.text}" if place else ""
    facts = {"value": value, **(place.facts if place else {})}
    advice = "A tail tile that was never written?" * fills_a_tail
    return Hypothesis("unwritten", statement, holds, holding, facts, advice=advice)
