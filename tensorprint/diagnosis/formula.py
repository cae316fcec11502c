"""A hint for when no cause fits: actual is some other function of expected, element by element."""

from __future__ import annotations

import numpy as np

from tensorprint.diagnosis.evidence import Evidence

HINT = (
    "The error is a smooth function of the expected value: another activation, or another"
    " approximation of it?"
)


def is_smooth(evidence: Evidence) -> bool:
    some = evidence.wrong.thinned(2048)
    some = some.subset(np.isfinite(some.a - some.e))
    if some.size < 128 or some.a.dtype.kind == "c" or some.e.dtype.kind == "c":
        return False
    order = np.argsort(some.e)
    actual, errors = some.a[order], (some.a - some.e)[order]
    steps = np.abs(np.diff(errors))
    # Beside actual's spread too, or tiny junk in place of large values would pass.
    return bool(np.quantile(steps, 0.8) * 20 < min(errors.std(), actual.std()))
