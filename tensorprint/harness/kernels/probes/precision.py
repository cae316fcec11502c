"""The probes that tell an imprecise kernel, which rounds too coarsely, from one with a bug."""

from __future__ import annotations

import math

import numpy as np

from tensorprint import dtypes
from tensorprint.dtypes import Array, FloatFormat, to_float64
from tensorprint.harness.kernels import patterns
from tensorprint.harness.kernels.evaluation import Evaluation
from tensorprint.harness.kernels.floats import compute_ulps, zero_nonfinite
from tensorprint.harness.kernels.probes import mutations
from tensorprint.harness.kernels.probes.failing_output import FailingOutput
from tensorprint.harness.kernels.probes.mutated_inputs import find_reproducing_mutation
from tensorprint.harness.kernels.scores import compute_errors
from tensorprint.reports.harness.kernels.findings import KernelFinding
from tensorprint.reports.harness.kernels.mutation_findings import ReproducedByMutation
from tensorprint.reports.harness.kernels.numeric_findings import (
    LowPrecision,
    NarrowsOutput,
    TruncatesOutput,
)

# A correct kernel that rounds more often than expected errs by less than this many tolerances.
NEAR_MISS_RATIO = 2
_MAX_16_BIT_RATIO = 20  # Even a 16-bit sum of ten thousand terms stays below this error ratio.
# The largest rounding error is at most this many times the root mean square of all of them.
_MAX_PEAK_TO_RMS = 12
# Rounding is widespread: at least this fraction of the elements err by more than half their noise.
_MIN_AFFECTED_FRACTION = 0.25
_MIN_ELEMENTS = 16  # Fewer errors say nothing about how they were rounded.
# A few elements lie so near a rounding boundary that the kernel's own error takes them across.
_MIN_MATCHING_FRACTION = 0.95


def probe_narrow_step(output: FailingOutput) -> KernelFinding | None:
    """Report if the kernel is right except for one coarse rounding, of its output or of its inputs."""
    coarse_store = _probe_store(output)
    if coarse_store is not None:
        return coarse_store
    under_test = output.under_test
    candidate = find_reproducing_mutation(output, mutations.generate_roundings(under_test))
    if candidate is None:
        return None
    # A rounded index is a wrong index, and not an imprecise one.
    only_rounds_floats = candidate.changes.keys() <= under_test.float_arrays.keys()
    return ReproducedByMutation(
        output.reported_as, candidate.mutation, tuple(candidate.changes), only_rounds_floats
    )


def looks_like_rounding(evaluation: Evaluation) -> bool:
    """Return whether each output's errors are a near miss, or are distributed as rounding errors are."""
    return all(
        scores.ratio <= NEAR_MISS_RATIO or _is_distributed_like_rounding(evaluation, name)
        for name, scores in evaluation.scores.items()
    )


def measure_precision(output: FailingOutput) -> LowPrecision | None:
    """Return the relative error of an output and the number of bits that it amounts to."""
    noise = output.noise
    if noise is None or noise.is_computed.sum() < _MIN_ELEMENTS:
        return None
    error_norm = np.linalg.norm(compute_errors(output.actual, output.expected))
    expected_norm = np.linalg.norm(to_float64(output.expected)[noise.is_computed])
    relative_error = float(error_norm / expected_norm)
    correct_bits = max(round(-math.log2(relative_error) - 1), 1)
    return LowPrecision(relative_error, correct_bits, noise.format.mantissa_bits + 1)


def _is_distributed_like_rounding(evaluation: Evaluation, name: str) -> bool:
    """Return whether an output's errors are small, widespread, even in size and without a pattern."""
    error_ratio = evaluation.scores[name].ratio
    if error_ratio == math.inf:
        return False
    noise = evaluation.noise[name]
    if noise.format.bits < 32 and error_ratio > _MAX_16_BIT_RATIO:
        return False
    error = compute_errors(evaluation.actual[name], evaluation.expected[name]).real
    is_counted = (error != 0) | noise.is_computed
    # An internal rounding errs in proportion to the terms, however small the element that they leave.
    std = np.maximum(noise.std, np.median(noise.std[is_counted]))
    sigmas = np.abs(error / std)[is_counted]
    is_even = sigmas.max() <= _MAX_PEAK_TO_RMS * np.sqrt(np.mean(sigmas**2))
    is_widespread = np.mean(sigmas > 0.5) >= _MIN_AFFECTED_FRACTION
    if not (is_even and is_widespread):
        return False
    expected = zero_nonfinite(to_float64(evaluation.expected[name]).real)
    return patterns.could_be_rounding(error, np.where(is_counted, expected, 0))


def _probe_store(output: FailingOutput) -> TruncatesOutput | NarrowsOutput | None:
    """Report if the output is the expected one, truncated or rounded to a narrower dtype."""
    if output.noise is None or output.is_wrongly_nonfinite.any():
        return None
    fmt = output.noise.format
    actual = np.atleast_1d(to_float64(output.actual).real)
    expected = np.atleast_1d(to_float64(output.expected).real)
    if fmt.bits < 32 and _is_truncated_to(fmt, actual, expected):
        return TruncatesOutput(output.reported_as)
    for dtype in dict.fromkeys([dtypes.info(output.actual.dtype).name, "bfloat16", "float16"]):
        narrow = dtypes.FLOAT_FORMATS.get(dtype)
        if narrow and narrow.epsilon > fmt.epsilon and _is_rounded_to(narrow, actual, expected):
            return NarrowsOutput(output.reported_as, dtype)
    return None


def _is_rounded_to(fmt: FloatFormat, actual: Array, expected: Array) -> bool:
    """Return whether `actual` is `expected` rounded to the nearest value of `fmt`."""
    rounded = fmt.rounded(expected)
    is_inexact = rounded != expected
    is_within_an_ulp = np.abs(actual - expected) <= compute_ulps(expected, fmt)
    if not is_inexact.any() or not is_within_an_ulp.all():
        return False
    return bool(np.mean((actual == rounded)[is_inexact]) > _MIN_MATCHING_FRACTION)


def _is_truncated_to(fmt: FloatFormat, actual: Array, expected: Array) -> bool:
    """Return whether `actual` is `expected` rounded toward zero in `fmt`, and not to nearest."""
    truncated = fmt.rounded(expected, truncate=True)
    is_decisive = truncated != fmt.rounded(expected)
    if is_decisive.sum() < _MIN_ELEMENTS:
        return False
    matches = actual == truncated
    return bool(min(matches[is_decisive].mean(), matches.mean()) > _MIN_MATCHING_FRACTION)
