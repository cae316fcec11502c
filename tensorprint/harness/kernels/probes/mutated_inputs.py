"""The probes that seek a change to the inputs that makes the reference give the kernel's output.

Such a change is called a mutation. The noise is the estimated standard deviation of each element's
rounding error.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from tensorprint import nditer
from tensorprint.dtypes import Array, to_float64
from tensorprint.harness.kernels.floats import compute_ulps
from tensorprint.harness.kernels.noise import Noise
from tensorprint.harness.kernels.probes import mutations
from tensorprint.harness.kernels.probes.failing_output import FailingOutput
from tensorprint.harness.kernels.probes.mutations import Candidate
from tensorprint.harness.kernels.scores import compute_errors, compute_scores
from tensorprint.harness.kernels.under_test import Arrays, CannotRunError
from tensorprint.harness.memory import round_up
from tensorprint.harness.tensors import mask_unequal
from tensorprint.reports.harness.kernels.mutation_findings import (
    FittedFactor,
    LengthRatio,
    ReproducedByMutation,
)

_MAX_REMAINING_ERROR = 0.4  # the fraction of the error that may remain after a mutation explains it
_MAX_REMAINING_AFTER_SCALING = 0.1  # the same, for a factor on the whole output
# Among a hundred mutations, one may match a single wrong number by chance. So the errors must hold
# this many bits of information, and a wrong integer counts for this many.
_MIN_ERROR_BITS, _BITS_PER_WRONG_INTEGER = 16, 2
_FLOAT32_ULPS = 8  # A float32 result has been rounded several times; a narrower one mainly once.

_MAX_FIT_STEPS = 6
_FIRST_FIT_STEP = 0.01  # The first factor that is tried is 1 plus this.
# A fit is dropped if more than this fraction of the squared error remains at this step.
_MAX_REMAINING_IN_FIT, _FIT_CHECK_STEP = 0.5, 2
# These two are relative to the factor's distance from 1.
_FIT_TOLERANCE = 0.001
_RATIO_MATCH_TOLERANCE = 0.01


def probe_common_mutations(output: FailingOutput) -> ReproducedByMutation | None:
    """Report the first of the common misreadings of an input that reproduces the kernel's output."""
    candidates = mutations.generate_common_mutations(output.under_test)
    return _make_finding(output, find_reproducing_mutation(output, candidates))


def probe_scale_factors(output: FailingOutput) -> ReproducedByMutation | None:
    """Report an input that reproduces the kernel's output when it is multiplied by a fitted factor."""
    # A factor on the output fits every input that the output is linear in, so it blames none.
    if output.noise is None or _is_whole_output_scaled(output):
        return None
    return _make_finding(output, find_reproducing_mutation(output, _generate_scalings(output)))


def find_reproducing_mutation(
    output: FailingOutput, candidates: Iterable[Candidate]
) -> Candidate | None:
    """Return the first candidate that reproduces the output, if the errors are enough to tell."""
    residuals = np.abs(_compute_residuals(output, output.expected))
    if output.noise is None:
        error_bits = residuals.sum() * _BITS_PER_WRONG_INTEGER
    else:
        error_bits = np.log2(np.maximum(residuals, 1)).sum()
    if error_bits < _MIN_ERROR_BITS:
        return None
    for candidate in candidates:
        if reproduces_output(output, candidate.changes):
            return candidate
    return None


def reproduces_output(output: FailingOutput, changes: Arrays) -> bool:
    """Return whether the reference, on changed inputs, gives the kernel's output to within rounding.

    It must also fit much better than before, and in the finite elements: many mutations give NaN.
    """
    mutated = _run_reference(output, changes)
    if mutated is None:
        return False
    original_misfit = _measure_misfit(output, output.expected)
    if _measure_misfit(output, mutated) >= _MAX_REMAINING_ERROR * original_misfit:
        return False
    if output.noise is None:
        return not mask_unequal(output.actual, mutated).any()
    if (np.isfinite(to_float64(output.actual)) != np.isfinite(to_float64(mutated))).any():
        return False
    noise = _adapt_noise(output.noise, output.actual)
    return compute_scores(output.actual, mutated, noise).ratio <= 1


def _make_finding(
    output: FailingOutput, candidate: Candidate | None
) -> ReproducedByMutation | None:
    if candidate is None:
        return None
    return ReproducedByMutation(output.reported_as, candidate.mutation, tuple(candidate.changes))


def _run_reference(output: FailingOutput, changes: Arrays) -> Array | None:
    """Return the reference's output on changed inputs, cropped if padding grew it; or None."""
    try:
        result = output.under_test.run_wide(changes).get(output.name)
    except CannotRunError:
        return None
    if result is None or result.ndim != output.actual.ndim:
        return None
    cropped = nditer.view_region(result, nditer.full_region(output.actual.shape))
    return cropped if cropped.shape == output.actual.shape else None


def _adapt_noise(noise: Noise, actual: Array) -> Noise:
    """Raise the noise to suit the kernel's output, whose large values may lie in other places."""
    ulps = _FLOAT32_ULPS if noise.format.bits >= 32 else 1
    own_rounding = ulps * compute_ulps(np.nan_to_num(to_float64(actual)), noise.format) / 2
    std = np.maximum(np.maximum(noise.std, own_rounding), np.median(noise.std))
    return noise._replace(std=std, unpooled_std=std)


def _compute_residuals(output: FailingOutput, reference: Array) -> Array:
    """Return a vector of the kernel's finite elements minus `reference`, in units of the noise.

    For an output that is compared exactly, a residual is 1 where the two differ and 0 elsewhere.
    """
    if output.noise is None:
        return mask_unequal(output.actual, reference).reshape(-1).astype(float)
    # Both limits keep the sum of the squares finite.
    error = np.nan_to_num(compute_errors(output.actual, reference).real, posinf=1e30)
    sigmas = np.asarray(error / np.maximum(output.noise.std, np.median(output.noise.std)))
    return np.asarray(np.clip(sigmas[np.isfinite(to_float64(output.actual))], -1e100, 1e100))


def _measure_misfit(output: FailingOutput, reference: Array) -> float:
    """Return the norm of the part of the residuals that the noise does not explain."""
    residuals = _compute_residuals(output, reference)
    if output.noise is None:
        return float(np.linalg.norm(residuals))
    return _compute_norm_beyond_noise(residuals)


def _compute_norm_beyond_noise(residuals: Array) -> float:
    return float(np.linalg.norm(np.maximum(np.abs(residuals) - 1, 0)))


def _is_whole_output_scaled(output: FailingOutput) -> bool:
    """Return whether the kernel's output is the expected one times a constant."""
    residuals = _compute_residuals(output, output.expected)
    # The residuals change in this direction as the factor grows. Project it out.
    direction = residuals - _compute_residuals(output, to_float64(output.expected) * 2)
    remainder = residuals - direction * (direction @ residuals) / (direction @ direction)
    limit = _MAX_REMAINING_AFTER_SCALING * _compute_norm_beyond_noise(residuals)
    return _compute_norm_beyond_noise(remainder) < limit


def _generate_scalings(output: FailingOutput) -> Iterator[Candidate]:
    """Yield each float argument and tensor, multiplied by the factor that best fits the output."""
    under_test = output.under_test
    inputs: Arrays = {
        name: value
        for name, value in under_test.arguments.items()
        if type(value) is float and value
    }
    inputs |= {name: to_float64(values) for name, values in under_test.float_arrays.items()}
    lengths = {length for values in under_test.arrays.values() for length in values.shape}
    for name, values in inputs.items():
        factor = _fit_factor(output, name, values)
        if factor is not None:
            mutation = FittedFactor(name, factor, _match_length_ratio(factor, lengths))
            yield Candidate(mutation, {name: values * factor})


def _fit_factor(output: FailingOutput, name: str, values: Array) -> float | None:
    """Fit a factor on one input by the secant method. Return None if it does not converge."""
    previous_factor, factor = 1.0, 1 + _FIRST_FIT_STEP
    previous_residuals = _compute_residuals(output, output.expected)
    original_squared_error = previous_residuals @ previous_residuals
    for step in range(_MAX_FIT_STEPS):
        result = _run_reference(output, {name: values * factor})
        if result is None:
            return None
        residuals = _compute_residuals(output, result)
        improvement = previous_residuals - residuals
        is_poor = residuals @ residuals > _MAX_REMAINING_IN_FIT * original_squared_error
        if not improvement.any() or (step == _FIT_CHECK_STEP and is_poor):
            return None
        # This step minimises the squared residuals if they are linear in the factor.
        steps_to_go = float(improvement @ residuals / (improvement @ improvement))
        change = (factor - previous_factor) * steps_to_go
        previous_factor, previous_residuals = factor, residuals
        factor += change
        if step > 0 and abs(change) < _FIT_TOLERANCE * abs(factor - 1):
            return factor
    return None


def _match_length_ratio(factor: float, lengths: set[int]) -> LengthRatio | None:
    """Return the ratio of axis lengths that equals `factor`, if there is exactly one.

    A length n is compared with 1, with n - 1, and with itself padded to a whole number of tiles.
    """
    ratios = set()
    for length in lengths - {0, 1}:
        padded = {round_up(length, 2**power) for power in range(3, length.bit_length() + 1)}
        for other in {1, length - 1, *padded} - {length}:
            for is_square_root in (False, True):
                ratios.add(LengthRatio(length, other, is_square_root))
                ratios.add(LengthRatio(other, length, is_square_root))
    tolerance = _RATIO_MATCH_TOLERANCE * abs(factor - 1)
    matches = [ratio for ratio in ratios if abs(ratio.value - factor) <= tolerance]
    return matches[0] if len(matches) == 1 else None
