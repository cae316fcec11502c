"""Estimating the noise: the standard deviation of each output element's rounding error.

The reference is run several times to sample three sources of error:

- "native": its own error, which is its native run minus its wide run, on inputs near the given ones.
- "inputs": the change in its wide run when the inputs move by half an ulp.
- "ops": the change in its wide run when every torch op adds a random rounding error.

An element's noise is the largest of these and of a floor, which is the rounding of the element itself
and of a serial sum that leads to it.

The native run is in the inputs' own dtypes, and the wide run is usually in float64. Pooling raises
the noise of an output's small elements to the usual level of that output, because an element may be
small only through the cancellation of large terms.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from tensorprint import dtypes, nditer
from tensorprint.dtypes import Array, FloatFormat, to_float64
from tensorprint.harness.kernels import patterns
from tensorprint.harness.kernels.baseline import Baseline
from tensorprint.harness.kernels.floats import (
    BFLOAT16,
    add_jitter,
    compute_ulps,
    draw_jitter,
    get_format,
    get_working_format,
    zero_nonfinite,
)
from tensorprint.harness.kernels.under_test import Arrays, CannotRunError
from tensorprint.harness.tensors import mask_unequal

ErrorSource: TypeAlias = Literal["native", "inputs", "ops"]
_SOURCES: tuple[ErrorSource, ...] = ("native", "inputs", "ops")

_ROUNDING_STD = 12**-0.5  # in ulps; a rounding error is uniform over one ulp
# The limits on how many times a sum's error exceeds that of one term. No kernel adds up more than
# about 2^14 terms serially, which gives the upper one.
_MIN_SUM_GROWTH, _MAX_SUM_GROWTH = 4, 64
# The quantiles that stand for a small and a large element of an output.
_SMALL_QUANTILE, _LARGE_QUANTILE = 0.25, 0.9
_MAX_LARGE_TO_SMALL = 256  # Beyond this ratio, the small elements are not just cancelled sums.
_SAMPLE_SIZE = 4096  # elements, from which medians and quantiles are taken
_MIN_POOL_SIZE = 16  # elements; the median of fewer means little
_MIN_SIGN_FRACTION = 0.1  # An output has both signs if each has this fraction of its elements.
# The noise of evenly sized elements spreads by less than this factor, so pooling leaves it alone.
_LARGE_NOISE_DIVISOR = 4
# An input's row or column that is this many times smaller than the median one is small by design.
_UNEVEN_RATIO = 16
_MIN_ROWS_AND_COLUMNS = 8  # With fewer, a row's or a column's mean is too uncertain to compare.
# A float32 input is moved this many times further than half an ulp, and the effect is scaled back.
# A reference that casts to float32 would round a smaller move away.
_FLOAT32_JITTER_GAIN = 32
# The reference's mean error shows another formula only if it is this many times the modelled noise,
# and this many times its own standard deviation from sample to sample.
_BIAS_TO_NOISE, _BIAS_TO_SCATTER = 8, 3
_MAX_SCALED_ERROR = 1e100  # The square of anything larger could overflow.


class SampleCounts(NamedTuple):
    """How many samples to take of each source of error."""

    native: int  # Each after the first takes two calls of the reference.
    inputs: int  # Each takes two calls.
    ops: int


FULL_SAMPLES = SampleCounts(native=4, inputs=5, ops=4)
FEW_SAMPLES = SampleCounts(native=2, inputs=3, ops=2)
NO_SAMPLES = SampleCounts(native=0, inputs=0, ops=0)  # This leaves only the floor.


class Noise(NamedTuple):
    """The noise of each element of one output."""

    std: Array
    unpooled_std: Array  # `std` before that of the smallest elements was raised to the usual level
    format: FloatFormat  # whose rounding the noise is of
    # False for the elements that involve no rounding: a zero, a NaN or inf, or an element of a
    # buffer that the reference leaves as it was.
    is_computed: Array
    # True if the reference's native and wide runs are too far apart to be the same formula.
    is_dtype_dependent: bool = False


class NoiseEstimate(NamedTuple):
    noise: dict[str, Noise]  # for the float outputs
    # For every output, the largest difference between the reference's native and wide runs, beyond
    # the rounding of the result itself.
    dtype_gaps: dict[str, float]


class _Sample(NamedTuple):
    """Two runs of the reference, whose difference times `scale` is one sample of an error."""

    source: ErrorSource
    disturbed: Arrays
    undisturbed: Arrays
    scale: float = 1


def estimate_noise(
    baseline: Baseline, formats: Mapping[str, FloatFormat], counts: SampleCounts
) -> NoiseEstimate:
    """Estimate the noise of each output in `formats`, which gives the format that it is stored in."""
    under_test = baseline.under_test
    longest_axis = max(
        (length for values in under_test.arrays.values() for length in values.shape), default=1
    )
    estimators = {
        name: _NoiseEstimator(baseline.wide[name], fmt, longest_axis, under_test.arrays.get(name))
        for name, fmt in formats.items()
    }
    default_format = _choose_default_input_format(formats)
    input_formats = {
        name: _choose_input_format(values, default_format)
        for name, values in under_test.float_arrays.items()
    }
    coarsest_input = max(
        input_formats.values(), key=lambda fmt: fmt.epsilon, default=default_format
    )

    rng = np.random.default_rng([under_test.seed, 1])
    dtype_gaps = dict.fromkeys(baseline.wide, 0.0)

    def add_sample(sample: _Sample) -> None:
        for name, wide in baseline.wide.items():
            runs = sample.disturbed.get(name), sample.undisturbed.get(name)
            if any(run is None or run.shape != wide.shape for run in runs):
                continue
            disturbed, undisturbed = sample.disturbed[name], sample.undisturbed[name]
            if name in estimators:
                error = (to_float64(disturbed) - to_float64(undisturbed)) * sample.scale
                estimators[name].add(sample.source, error)
            if sample.source == "native":
                dtype_gaps[name] = max(dtype_gaps[name], _measure_dtype_gap(disturbed, undisturbed))

    for sample in _sample_native_errors(baseline, counts.native, rng):
        add_sample(sample)
    if estimators and input_formats:
        gain = _FLOAT32_JITTER_GAIN if coarsest_input.bits >= 32 else 1
        for sample in _sample_input_errors(baseline, input_formats, gain, counts.inputs, rng):
            add_sample(sample)
    if estimators and under_test.uses_shadows:
        for sample in _sample_op_errors(baseline, counts.ops, rng):
            add_sample(sample)

    has_even_inputs = all(map(_has_even_scale, under_test.float_arrays.values()))
    noise = {
        name: estimator.finish(coarsest_input, has_even_inputs)
        for name, estimator in estimators.items()
    }
    return NoiseEstimate(noise, dtype_gaps)


def _sample_native_errors(
    baseline: Baseline, count: int, rng: np.random.Generator
) -> Iterator[_Sample]:
    """Yield the reference's own error, first on the given inputs and then on neighbouring ones."""
    under_test = baseline.under_test
    wide_sums = baseline.native_with_wide_sums is not None
    if count:
        yield _Sample("native", baseline.native_with_wide_sums or baseline.native, baseline.wide)
    for _ in range(count - 1):
        neighbours = {
            name: _draw_neighbours(values, rng) for name, values in under_test.float_arrays.items()
        }
        # The reference may refuse moved inputs, as when it checks that they are sorted or sum to 1.
        with suppress(CannotRunError):
            native = under_test.run_native(neighbours, wide_sums=wide_sums)
            yield _Sample("native", native, under_test.run_wide(neighbours))


def _sample_input_errors(
    baseline: Baseline,
    input_formats: Mapping[str, FloatFormat],
    gain: float,
    count: int,
    rng: np.random.Generator,
) -> Iterator[_Sample]:
    """Yield the effect of rounding the inputs. They are moved `gain` times further to measure it."""
    under_test = baseline.under_test
    inputs = under_test.float_arrays
    for _ in range(count):
        jitter = {
            name: draw_jitter(values, input_formats[name], rng) * gain
            for name, values in inputs.items()
        }
        with suppress(CannotRunError):
            # Measure from halfway, so as not to cross a step that an input lies exactly on.
            halfway = under_test.run_wide(add_jitter(inputs, jitter, 0.5))
            all_the_way = under_test.run_wide(add_jitter(inputs, jitter, 1))
            yield _Sample("inputs", all_the_way, halfway, scale=2 / gain)


def _sample_op_errors(
    baseline: Baseline, count: int, rng: np.random.Generator
) -> Iterator[_Sample]:
    """Yield the effect of a random rounding error in every torch op."""
    for _ in range(count):
        with suppress(CannotRunError):
            rounded = baseline.under_test.run_wide(rounding_seed=int(rng.integers(2**31)))
            yield _Sample("ops", rounded, baseline.wide)


def _choose_default_input_format(output_formats: Mapping[str, FloatFormat]) -> FloatFormat:
    """Return the most precise output format of at least 16 bits, or else bfloat16."""
    candidates = [fmt for fmt in output_formats.values() if fmt.bits >= 16]
    return min(candidates, key=lambda fmt: fmt.epsilon, default=BFLOAT16)


def _choose_input_format(values: Array, default: FloatFormat) -> FloatFormat:
    """Return the format whose ulp an input is moved by. No kernel rounds to 8 bits internally."""
    fmt = get_format(values)
    return fmt if fmt is not None and fmt.bits >= 16 else default


def _draw_neighbours(values: Array, rng: np.random.Generator) -> Array:
    """Return values of the same dtype within an ulp, on which the reference rounds differently."""
    fmt = get_format(values)
    if fmt is None or fmt.bits < 16:
        return values
    moved = to_float64(values) + 2 * draw_jitter(values, fmt, rng)
    neighbours = np.asarray(moved).astype(values.dtype)
    return np.where(np.isfinite(dtypes.widen(neighbours)), neighbours, values)


def _measure_dtype_gap(native: Array, wide: Array) -> float:
    """Return the largest difference between two runs that rounding the result does not explain."""
    fmt = get_format(native)
    if fmt is None:
        return math.inf if mask_unequal(native, wide).any() else 0
    wide = to_float64(wide)
    gaps = np.abs(to_float64(native) - wide) - compute_ulps(wide, fmt)
    return float(np.max(gaps, initial=0, where=np.isfinite(gaps)))


def _has_even_scale(values: Array) -> bool:
    """Return whether no row or column of an input is much smaller than the others, zeros aside."""
    if values.ndim < 2:
        return True
    magnitudes = np.abs(zero_nonfinite(to_float64(values))).reshape(-1, values.shape[-1])
    if min(magnitudes.shape) < _MIN_ROWS_AND_COLUMNS:
        return True
    for axis in (0, 1):
        means = magnitudes.mean(axis)
        means = means[means > 0]
        if means.size and not np.median(means) <= _UNEVEN_RATIO * means.min():
            return False
    return True


def _list_distinct_magnitudes(values: Array) -> Array:
    """Return the magnitudes that differ in bfloat16, so that a mask's many -1e9 count only once."""
    return np.unique(BFLOAT16.rounded(np.abs(values)))


class _NoiseEstimator:
    """Accumulates the error samples of one output, and turns them into its noise.

    Errors are held as multiples of each element's floor, so that no square overflows. `before` is
    the old contents of the buffer, if the output is an argument that the reference writes to.
    """

    def __init__(
        self, wide: Array, fmt: FloatFormat, longest_axis: int, before: Array | None
    ) -> None:
        self._wide = wide = to_float64(wide)
        self._format = fmt
        self._working_format = get_working_format(fmt)
        self._is_computed = np.asarray(np.isfinite(wide) & (wide != 0))
        if before is not None and before.shape == wide.shape:
            self._is_computed &= mask_unequal(wide, before)
        # A serial sum of n terms errs about sqrt(n) / 2 times as much as rounding one term does.
        self._sum_growth = min(max(math.sqrt(longest_axis) / 2, _MIN_SUM_GROWTH), _MAX_SUM_GROWTH)

        magnitudes = np.where(np.isfinite(wide), np.abs(wide), 0)
        term_size = self._estimate_term_size(magnitudes)
        sum_error = self._sum_growth * compute_ulps(
            np.maximum(magnitudes, term_size), self._working_format
        )
        floor = _ROUNDING_STD * np.maximum(compute_ulps(magnitudes, fmt), sum_error)
        self._floor: Array = np.maximum(floor, math.ulp(0.0))
        self._ulp_of_large_element = float(
            compute_ulps(np.array(term_size * self._sum_growth), fmt)
        )

        self._counts = dict.fromkeys(_SOURCES, 0)
        self._sums_of_squares: dict[ErrorSource, Array | float] = dict.fromkeys(_SOURCES, 0.0)
        self._sum_of_native_errors: Array = np.zeros(wide.shape)

    def add(self, source: ErrorSource, error: Array) -> None:
        """Add one sample of every element's error."""
        scaled = error / self._floor
        scaled = np.where(np.abs(scaled) < _MAX_SCALED_ERROR, scaled, 0)  # This drops NaN too.
        self._counts[source] += 1
        self._sums_of_squares[source] = self._sums_of_squares[source] + np.abs(scaled) ** 2
        if source == "native":
            self._sum_of_native_errors = self._sum_of_native_errors + scaled

    def finish(self, input_format: FloatFormat, has_even_inputs: bool) -> Noise:
        """Combine the samples. `input_format` is the coarsest format among the inputs."""
        native, inputs, ops = (self._compute_rms(source) for source in _SOURCES)
        # Moving the inputs also stands for rounding the terms of a sum, in the working format.
        sum_factor = self._sum_growth * self._working_format.epsilon / input_format.epsilon
        modelled = np.maximum(np.maximum(inputs * max(sum_factor, 1), ops), 1)

        native_bias = self._sum_of_native_errors / max(self._counts["native"], 1)
        native_scatter = np.sqrt(np.maximum(native**2 - np.abs(native_bias) ** 2, 0))
        is_dtype_dependent = self._is_dtype_dependent(native_bias, native_scatter, modelled)
        if is_dtype_dependent:
            native = native_scatter  # The bias is not rounding, so it must not excuse an error.

        if self._format.bits >= 32:
            # A float32 result gets 16-bit noise only as far as the reference has it too.
            inputs = inputs * max(sum_factor, self._compute_median_ratio(native, inputs))
            ops = ops * max(min(sum_factor, 1), self._compute_median_ratio(native, ops))
            modelled = np.maximum(np.maximum(inputs, ops), 1)
            # A rounded constant errs alike in every sample, and by luck spares some elements.
            if native.size:
                native = np.maximum(native, np.quantile(native, _LARGE_QUANTILE))

        unpooled = np.asarray(np.maximum(modelled, native) * self._floor)
        # Terms that cancel exactly in the reference's formula need not cancel in the kernel's. So a
        # small element may err as much as the others do, unless it is small because its inputs are.
        may_cancel = has_even_inputs | (self._wide == 0)
        pooled = np.where(may_cancel, np.maximum(unpooled, self._pool(unpooled)), unpooled)
        return Noise(pooled, unpooled, self._format, self._is_computed, is_dtype_dependent)

    def _estimate_term_size(self, magnitudes: Array) -> float:
        """Return the size of the terms whose cancellation may have left a small element."""
        distinct = _list_distinct_magnitudes(self._sample_computed(magnitudes))
        if not distinct.size:
            return 0
        small, large = np.quantile(distinct, (_SMALL_QUANTILE, _LARGE_QUANTILE), method="lower")
        return float(max(small, min(large, small * _MAX_LARGE_TO_SMALL) / self._sum_growth))

    def _pool(self, std: Array) -> float:
        """Return a typical value of `std`, as a lower limit for elements whose terms cancelled."""
        stds = self._sample_computed(std)
        if stds.size < _MIN_POOL_SIZE:
            return 0
        max_ulps = self._sum_growth if self._format.bits >= 32 else 1
        usual = min(float(np.median(stds)), self._ulp_of_large_element * max_ulps)
        # Most of a gradient may have cancelled, as in peaked attention, so that the median is too
        # low. That takes both signs: the tiny elements of a softmax are all positive, and are exact.
        values = self._sample_computed(self._wide.real)
        has_both_signs = _MIN_SIGN_FRACTION < np.mean(values < 0) < 1 - _MIN_SIGN_FRACTION
        if not has_both_signs:
            return usual
        large_value = np.quantile(
            _list_distinct_magnitudes(values), _LARGE_QUANTILE, method="lower"
        )
        large_std = np.quantile(stds, _LARGE_QUANTILE) / _LARGE_NOISE_DIVISOR
        return max(usual, float(min(large_std, compute_ulps(large_value, self._format) * max_ulps)))

    def _sample_computed(self, values: Array) -> Array:
        """Return a fixed sample of `values`, where the output is finite, nonzero and written."""
        computed = np.asarray(values)[self._is_computed]
        return np.asarray(computed[nditer.sample_positions(computed.size, _SAMPLE_SIZE)])

    def _compute_rms(self, source: ErrorSource) -> Array:
        """Return each element's root mean square over the samples of one source, or 0 without any."""
        if not self._counts[source]:
            return np.zeros(self._wide.shape)
        return np.asarray(np.sqrt(self._sums_of_squares[source] / self._counts[source]))

    def _compute_median_ratio(self, native: Array, modelled: Array) -> float:
        """Return the median of `native / modelled`, capped at 1."""
        native, modelled = self._sample_computed(native), self._sample_computed(modelled)
        if not modelled.any():
            return 0
        is_positive = modelled > 0
        return min(float(np.median(native[is_positive] / modelled[is_positive])), 1)

    def _is_dtype_dependent(self, bias: Array, scatter: Array, modelled: Array) -> bool:
        """Return whether the reference's own error is too steady and too patterned to be rounding.

        A rounding error changes from one set of neighbouring inputs to the next.
        """
        if self._counts["native"] < 2:
            return False
        error = np.asarray(bias * self._floor)
        limit = max(
            _BIAS_TO_NOISE * np.linalg.norm(modelled * self._floor),
            _BIAS_TO_SCATTER * np.linalg.norm(scatter * self._floor),
        )
        if np.linalg.norm(error) <= limit:
            return False
        return not patterns.could_be_rounding(error.real, zero_nonfinite(self._wide.real))
