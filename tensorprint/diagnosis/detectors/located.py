"""Where the mismatches lie. That is no cause, so it guesses at none."""

from __future__ import annotations

import numpy as np

from tensorprint.diagnosis.answers import (
    BY_CHANCE,
    Answer,
    Hypothesis,
)
from tensorprint.diagnosis.evidence import (
    FAIR_SAMPLE,
    Evidence,
)
from tensorprint.diagnosis.fitting import precision
from tensorprint.diagnosis.fitting.places import find_place
from tensorprint.diagnosis.sample import middle, quantile

# Errors must be this many times the larger ones elsewhere, or the rule's edge drew the place.
_STANDS_OUT = 2.5
_LARGER = 0.9  # the quantile that stands for those


def detect(evidence: Evidence) -> Answer:
    if (place := find_place(evidence)) is None:
        return BY_CHANCE
    inside, others = evidence.wrong.thinned(FAIR_SAMPLE), evidence.right.thinned(FAIR_SAMPLE)
    others = others.subset(~place.contains(others))
    elsewhere = quantile(np.abs(others.a - others.e), _LARGER)
    is_rounding = middle(precision.relative_errors(evidence, inside)) <= precision.explained_level(
        evidence
    )
    if middle(np.abs(inside.a - inside.e)) < _STANDS_OUT * elsewhere or (
        is_rounding and elsewhere > 0
    ):
        return BY_CHANCE
    return Hypothesis(
        place.kind, place.text, place.contains, place.contains(evidence.wrong), place.facts
    )
