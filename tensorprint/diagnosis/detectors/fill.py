"""Detect mismatches that all hold one value, as elements that were never written do."""

from __future__ import annotations

import cmath
import math
from typing import Literal

import numpy as np

from tensorprint.diagnosis.answers import REFUTED, Answer, Hypothesis, Untested
from tensorprint.diagnosis.evidence import Evidence
from tensorprint.diagnosis.explanations.values import Fill
from tensorprint.diagnosis.fitting.places import find_place
from tensorprint.diagnosis.sample import Sample, most_common, share
from tensorprint.diagnosis.thresholds import (
    MIN_CHANCE,
    MIN_LOG_ODDS,
    MIN_MISMATCHES,
    MOST,
    NEARLY_ALL,
    SMALL_SAMPLE,
)
from tensorprint.dtypes import Array

# The one value (the "fill") must explain this share of the mismatches, or else cover this share of
# a "place": a simple set of indices, such as a box or a border.
SOLID = 0.9
_MIN_SHARE = 0.2  # of the mismatches: beside a second bug, a fill may be the lesser one
_LOG_VALUE_CHOICES = 4  # is added to the log odds needed, since the value was picked from many
_ALL_BUT_ONE_TILE = 0.995  # A place may cover this share of the tensor: all but one tile.


def detect(evidence: Evidence) -> Answer:
    """Test whether one value of actual fills too many mismatches for chance, and find where."""
    failing = evidence.failing
    value, count = most_common(failing.thin(4 * SMALL_SAMPLE).actual)
    if count == 1 and failing.size > 1:
        return REFUTED

    def holds(sample: Sample) -> Array:
        return np.isnan(sample.actual) if cmath.isnan(value) else np.asarray(sample.actual == value)

    explained = holds(failing)
    if share(explained) < _MIN_SHARE:
        return REFUTED
    # In sparse data, up to half of any mismatches hold the common value.
    share_in_expected = share(evidence.overview.expected == value)
    chance = max(share_in_expected / (1 + share_in_expected), MIN_CHANCE)
    if -np.count_nonzero(explained) * math.log(chance) < MIN_LOG_ODDS + _LOG_VALUE_CHOICES:
        return Untested.INCONCLUSIVE

    filled = evidence if explained.all() else evidence.without(~explained, as_passing=True)
    fitted = find_place(filled)
    if fitted is None and filled.mismatch_count > MOST * evidence.size:
        fitted = find_place(filled, max_extent=_ALL_BUT_ONE_TILE)
    fills_place = fitted is not None and fitted.density > SOLID
    is_tile_tail = fitted is not None and fills_place and fitted.is_tile_tail
    if share(explained) < SOLID and not fills_place:
        return Untested.INCONCLUSIVE
    if not cmath.isfinite(value):
        # NaN or inf was more likely computed, unless it replaces varied values in a tile's tail.
        is_varied = np.unique(failing.expected[explained]).size >= MIN_MISMATCHES
        if not (is_tile_tail and is_varied):
            return Untested.INCONCLUSIVE
    explanation = Fill(
        value,
        is_bool=evidence.types[0].kind == "bool",
        extent="whole_place" if fills_place else _classify_extent(evidence, value),
        place=None if fitted is None else fitted.place,
        is_tile_tail=is_tile_tail,
    )
    return Hypothesis("unwritten", explanation, holds, explained)


def _classify_extent(
    evidence: Evidence, value: complex
) -> Literal["everywhere", "nearly_everywhere", "scattered"]:
    """Return how much of actual holds a value that fills no particular place."""
    stats = evidence.result.actual
    share_in_actual = share(evidence.overview.actual == value)
    if share_in_actual == 1 and stats.min == stats.max and not (stats.nans or stats.infs):
        return "everywhere"
    most_fail = evidence.mismatch_count >= SOLID * evidence.size
    if share_in_actual == 1 or (share_in_actual >= NEARLY_ALL and most_fail):
        return "nearly_everywhere"
    return "scattered"
