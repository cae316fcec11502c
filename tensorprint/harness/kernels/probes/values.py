"""Whether the failure goes away once an input's values are brought to an ordinary size or mean.

Only an input that is out of the ordinary is tried: shrinking any other would hide most bugs.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from tensorprint.dtypes import Array
from tensorprint.formatting import numbers
from tensorprint.harness.kernels.probes.failing import FailingOutput
from tensorprint.harness.kernels.trial import Trial
from tensorprint.harness.kernels.under_test import CannotRunError
from tensorprint.harness.tensors import to_float64
from tensorprint.reports.harness.kernels import Finding

# Activations lie between: an exp or a square is safe, and an epsilon idle.
_LARGE, _SMALL = 16, 0.125
_OFF_CENTRE = 1.5  # standard deviations between the mean and 0
_CLEARLY = 0.75  # of the allowance may the error then be


def probe(output: FailingOutput) -> Finding | None:
    for name in output.under_test.floats:
        for how, changed, words in _ordinary_values(output, name):
            with suppress(CannotRunError):
                trial = Trial.run(output.under_test.with_inputs({name: changed}), _CLEARLY)
                # An integer output may pass only because it has become all zeros.
                if not trial.failing and np.unique(trial.actual[output.name]).size > 1:
                    statement = f"it passes for {name} with {words}."
                    return Finding("values", statement, (name,), facts={"how": how})
    return None


def _ordinary_values(output: FailingOutput, name: str) -> Iterator[tuple[str, Array, str]]:
    tensors = output.under_test.tensors
    values = to_float64(tensors[name])
    finite = values[np.isfinite(values)].real
    if finite.size < 2 or not (spread := float(finite.std())):
        return
    largest, mean = float(np.abs(finite).max()), float(finite.mean())
    if abs(mean) > _OFF_CENTRE * spread and (mean < 0 or mean > _LARGE / 2):
        yield "centred", values - mean, f"its mean of {numbers.significant(mean, 3)} taken away"
    if largest > _LARGE:
        divisor = 2.0 ** math.ceil(math.log2(largest / (_LARGE / 4)))
        words = (
            f"its values, which reach {numbers.significant(largest, 3)}, divided by {divisor:.0f}"
        )
        if output.broken.any():
            words += ". So its NaN or inf comes from an overflow"
        yield "smaller", values / divisor, words
    size = math.hypot(mean, spread)
    if size < _SMALL and values.ndim > 1 and values.size >= max(x.size for x in tensors.values()):
        factor = 2.0 ** round(-math.log2(size))
        words = f"its values, of about {numbers.significant(size, 2)}, times {factor:.0f}"
        yield "larger", values * factor, words + ", where no epsilon or underflow matters"
