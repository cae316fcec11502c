"""The probe for a kernel that fails because an input is very large, very small or far off centre.

Only an input that is out of the ordinary is changed, since shrinking any input would hide most bugs.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from tensorprint.dtypes import Array, to_float64
from tensorprint.harness.kernels.evaluation import evaluate_cheaply
from tensorprint.harness.kernels.probes.failing_output import FailingOutput
from tensorprint.harness.kernels.under_test import CannotRunError
from tensorprint.reports.harness.kernels.numeric_findings import PassesNormalized

# Between these magnitudes an exp or a square is safe, and an epsilon has no effect.
_MIN_ORDINARY, _MAX_ORDINARY = 0.125, 16
_SHRUNK_MAXIMUM = 4  # Large values are scaled down to at most this.
_OFF_CENTRE_SIGMAS = 1.5  # A mean is unusual this many standard deviations from 0.
_MAX_ORDINARY_MEAN = 8  # Smaller positive means are common, as in variances and gates.
_CLEAR_PASS_RATIO = 0.75  # The kernel must pass with room to spare, not by luck.


def probe(output: FailingOutput) -> PassesNormalized | None:
    """Report an input that makes the kernel pass once it is shifted or scaled to an ordinary range."""
    under_test = output.under_test
    for name in under_test.float_arrays:
        for normalized, finding in _generate_normalizations(output, name):
            try:
                changed = under_test.with_changes({name: normalized})
                evaluation = evaluate_cheaply(changed, _CLEAR_PASS_RATIO)
            except CannotRunError:
                continue
            # An integer output may pass only because it has become all zeros.
            if (
                not evaluation.failing_outputs
                and np.unique(evaluation.actual[output.name]).size > 1
            ):
                return finding
    return None


def _generate_normalizations(
    output: FailingOutput, name: str
) -> Iterator[tuple[Array, PassesNormalized]]:
    """Yield each ordinary version of an unusual input, with the finding to report if it passes."""
    arrays = output.under_test.arrays
    values = to_float64(arrays[name])
    finite = values[np.isfinite(values)].real
    if finite.size < 2 or not finite.std():
        return
    mean, std, largest = float(finite.mean()), float(finite.std()), float(np.abs(finite).max())

    if abs(mean) > _OFF_CENTRE_SIGMAS * std and not 0 <= mean <= _MAX_ORDINARY_MEAN:
        yield values - mean, PassesNormalized(name, "centred", mean)

    # The factors are powers of two, so that scaling is exact.
    if largest > _MAX_ORDINARY:
        divisor = 2.0 ** math.ceil(math.log2(largest / _SHRUNK_MAXIMUM))
        had_overflow = bool(output.is_wrongly_nonfinite.any())
        yield values / divisor, PassesNormalized(name, "smaller", largest, divisor, had_overflow)

    # Weights and biases are small as a rule, so only the main input counts as unusually small.
    is_main_input = values.ndim > 1 and values.size >= max(other.size for other in arrays.values())
    rms = math.hypot(mean, std)
    if is_main_input and rms < _MIN_ORDINARY:
        factor = 2.0 ** round(-math.log2(rms))
        yield values * factor, PassesNormalized(name, "larger", rms, factor)
