"""The probe for errors that follow the values: a smooth function of one input, or a constant sign."""

from __future__ import annotations

import math

import numpy as np

from tensorprint.dtypes import Array, to_float64
from tensorprint.harness.kernels.probes.failing_output import FailingOutput
from tensorprint.harness.kernels.scores import compute_errors
from tensorprint.reports.harness.kernels.numeric_findings import BiasedErrors, OtherFormula

_MIN_ERROR_SIGMAS = 2  # Smaller errors are mostly rounding, which would blur a pattern.
_MIN_WRONG_ELEMENTS = 64  # Among fewer, a pattern may be chance.
_MIN_BIASED_FRACTION = 0.99
# The rank correlation of neighbouring errors, in the order of an input's values. Rounding gives 0.
_MIN_SMOOTHNESS = 0.8


def probe(output: FailingOutput) -> OtherFormula | BiasedErrors | None:
    """Report if the errors are a function of one elementwise input, or nearly all go one way."""
    if output.noise is None or output.error_ratio == math.inf:
        return None
    error = compute_errors(output.actual, output.expected).real
    is_wrong = np.abs(error) > _MIN_ERROR_SIGMAS * output.noise.unpooled_std
    if is_wrong.sum() < _MIN_WRONG_ELEMENTS:
        return None
    error = error[is_wrong]
    expected = to_float64(output.expected).real[is_wrong]
    for name, array in output.under_test.float_arrays.items():
        if array.shape != is_wrong.shape:
            continue
        values = to_float64(array).real[is_wrong]
        is_absolute = _is_smooth_function(error, values)
        # Another input may multiply the result, as an upstream gradient does. That divides out.
        if is_absolute or _is_smooth_function(np.nan_to_num(error / expected), values):
            peak = np.abs(error).argmax()
            return OtherFormula(
                output.name,
                name,
                is_relative=not is_absolute,
                largest_error=float(error[peak]),
                at_value=float(values[peak]),
            )
    return _find_bias(error, expected)


def _is_smooth_function(error: Array, values: Array) -> bool:
    """Return whether elements with neighbouring `values` have similar errors."""
    if np.unique(values).size < _MIN_WRONG_ELEMENTS:
        return False
    ranks = np.argsort(np.argsort(error))[np.argsort(values)]
    return bool(np.corrcoef(ranks[1:], ranks[:-1])[0, 1] > _MIN_SMOOTHNESS)


def _find_bias(error: Array, expected: Array) -> BiasedErrors | None:
    """Return the direction that nearly all errors share, if there is one."""
    # With values of only one sign, "toward zero" and "too low" could not be told apart.
    if not ((expected < 0).any() and (expected > 0).any()):
        return None
    directions = {
        "toward zero": error * expected < 0,
        "away from zero": error * expected > 0,
        "too low": error < 0,
        "too high": error > 0,
    }
    for direction, mask in directions.items():
        if mask.mean() > _MIN_BIASED_FRACTION:
            return BiasedErrors(direction, int(mask.sum()), error.size)
    return None
