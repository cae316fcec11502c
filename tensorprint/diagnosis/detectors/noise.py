"""Small errors with no pattern, as rounding or another summation order gives."""

from __future__ import annotations

import math

import numpy as np

from tensorprint.diagnosis.answers import (
    BY_CHANCE,
    NOT_APPLICABLE,
    REFUTED,
    TOO_FEW,
    Answer,
    Hypothesis,
    Untested,
)
from tensorprint.diagnosis.evidence import (
    FAIR_SAMPLE,
    FEWEST_MISMATCHES,
    Evidence,
)
from tensorprint.diagnosis.fitting import patterns, precision, words
from tensorprint.diagnosis.fitting.places import find_place
from tensorprint.diagnosis.sample import Sample, middle, quantile
from tensorprint.dtypes import Array

# The step in lower precision that leaves errors of up to this size, as a share of the values' size.
_SOURCES = ((3e-5, "float32"), (1.2e-3, "float16 or tf32"), (2e-2, "bfloat16"))
_TAIL = 10  # times the level's ceiling may the largest error be,
_LARGEST = 0.5  # but never more than this share of its value.
_UNSEEN = 4  # times the sample's largest error is a gross one that the sample missed
_TOUCHED, _LARGER = 8, 0.9  # passing errors that are needed, and the quantile that stands for them
# How many times that quantile the mismatches may be, with a place and without.
_JUST_OVER, _WELL_OVER = 3, 12
_LAST_BITS = 4  # epsilons: a few such errors need no others to be noise
_WIDESPREAD = 0.3  # nor do larger ones in this share of the elements


def detect(evidence: Evidence, *, beside_bug: bool = False) -> Answer:
    own = precision.coarser_type(evidence)
    if own.format is None or any(each.format is None for each in evidence.types):
        return NOT_APPLICABLE
    if evidence.size < patterns.FEWEST_TESTED:
        return TOO_FEW
    epsilon, level = own.format.epsilon, evidence.once(precision.level)
    wrong, ceiling = (
        precision.relative_errors(evidence, evidence.wrong),
        max(_SOURCES[-1][0], epsilon),
    )
    if patterns.has_pattern(evidence):
        return REFUTED
    if not (0 < level <= ceiling and wrong.max() <= min(_TAIL * ceiling, _LARGEST)):
        return Untested("too large to tell from a bug")
    worst = evidence.outcome.worst_finite
    if not beside_bug and worst is not None and worst.errors is not None:
        size = max(abs(worst.expected.item()), evidence.typical_size)
        if worst.errors[0] > size * _UNSEEN * wrong.max():
            return BY_CHANCE
    if not _is_everywhere(evidence, wrong, epsilon) or (
        level > 2 * epsilon and _drowns_the_signal(evidence, epsilon)
    ):
        return BY_CHANCE
    is_explained, advice = level <= precision.explained_level(evidence), ""
    statement = f"no pattern was found in the errors, and they are about {words.number(level, 2)}"
    statement += " of the values' size"
    if is_explained:
        statement += f", as rounding in {own.name} or another summation order gives"
    else:
        source = next((name for limit, name in _SOURCES if level <= limit), "8 bits")
        statement += f", which is more than rounding in {own.name} explains"
        advice = f"A step in {source}, a sum that cancels or a small bug could each give that."
        if source == own.name:
            advice = "A long sum in that type or a small bug could each give that."

    def holds(cloud: Sample) -> Array:
        return np.asarray(precision.relative_errors(evidence, cloud) <= wrong.max())

    facts = {"level": level, "within_dtype": is_explained}
    return Hypothesis("noise", statement, holds, np.ones(wrong.size, bool), facts, advice=advice)


def _is_everywhere(evidence: Evidence, wrong: Array, epsilon: float) -> bool:
    """Noise touches the passing elements too, and the mismatches are only its tail."""
    right = precision.relative_errors(evidence, evidence.right.thinned(2 * FAIR_SAMPLE).finite)
    touched = right[right > 0]
    over = middle(wrong) / quantile(touched, _LARGER) if touched.size >= _TOUCHED else math.inf
    if over <= _JUST_OVER:
        return True
    is_widespread = (
        evidence.total > _WIDESPREAD * evidence.size and wrong.size >= patterns.FEWEST_TESTED
    )
    are_last_bits = wrong.size > FEWEST_MISMATCHES and wrong.max() <= _LAST_BITS * epsilon
    return (
        bool(over <= _WELL_OVER or is_widespread or are_last_bits) and find_place(evidence) is None
    )


def _drowns_the_signal(evidence: Evidence, epsilon: float) -> bool:
    """Around a large mean, even unrelated values are near each other."""
    cloud = evidence.spread.finite
    spread, error = (np.mean(np.abs(cloud.e - other)) for other in (cloud.e.mean(), cloud.a))
    # Sums that should all be 1 have no signal to drown.
    return bool(_LAST_BITS * epsilon * evidence.typical_size < spread < 2 * error)
