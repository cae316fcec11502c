"""Detect where the mismatches lie, such as in a box or in every n-th row, but not why."""

from __future__ import annotations

from tensorprint.diagnosis.answers import Answer, Hypothesis, Untested
from tensorprint.diagnosis.evidence import Evidence
from tensorprint.diagnosis.explanations.places import Period
from tensorprint.diagnosis.fitting.error_size import relative_errors, rounding_level
from tensorprint.diagnosis.fitting.places import find_place
from tensorprint.diagnosis.sample import median, quantile
from tensorprint.diagnosis.thresholds import LARGE_SAMPLE

# The errors inside must be this many times the larger errors outside. Otherwise the errors merely
# grow past the tolerance there.
_STANDS_OUT = 2.5
_LARGER_ERRORS = 0.9  # the quantile that stands for the larger errors


def detect(evidence: Evidence) -> Answer:
    """Return the place of the mismatches, if their errors stand out from those elsewhere."""
    fitted = find_place(evidence)
    if fitted is None:
        return Untested.INCONCLUSIVE
    failing, passing = evidence.failing.thin(LARGE_SAMPLE), evidence.passing.thin(LARGE_SAMPLE)
    error_outside = quantile(passing.select(~fitted.contains(passing)).errors, _LARGER_ERRORS)
    if median(failing.errors) < _STANDS_OUT * error_outside:
        return Untested.INCONCLUSIVE
    is_rounding = median(relative_errors(evidence, failing)) <= rounding_level(evidence)
    if is_rounding and error_outside > 0:
        return Untested.INCONCLUSIVE
    return Hypothesis(
        "periodic" if isinstance(fitted.place, Period) else "region",
        fitted.place,
        fitted.contains,
        fitted.contains(evidence.failing),
    )
