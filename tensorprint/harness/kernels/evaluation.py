"""Judging one call of a kernel against the reference's results and their rounding error.

The reference's native run is in the inputs' own dtypes, and its wide run is usually in float64. The
noise is the estimated standard deviation of each element's rounding error. An error ratio is an
error divided by its tolerance, and an output fails if its ratio is above `slack`.
"""

from __future__ import annotations

import math
from contextlib import suppress

import numpy as np

from tensorprint.dtypes import Array, FloatFormat, to_float64
from tensorprint.harness.kernels.baseline import Baseline, get_shapes, run_baseline
from tensorprint.harness.kernels.floats import FLOAT32, get_format
from tensorprint.harness.kernels.noise import (
    FEW_SAMPLES,
    FULL_SAMPLES,
    NO_SAMPLES,
    Noise,
    SampleCounts,
    estimate_noise,
)
from tensorprint.harness.kernels.scores import (
    Scores,
    compute_element_tolerance,
    compute_errors,
    compute_scores,
)
from tensorprint.harness.kernels.ties import TieFinder, compute_distance, find_equivalent_indexing
from tensorprint.harness.kernels.under_test import CannotRunError, KernelCall, KernelUnderTest
from tensorprint.harness.tensors import mask_unequal
from tensorprint.reports.harness.kernels.numeric_findings import TiedElements

_HOPELESS_RATIO = 10  # More samples of the noise would not make such an error ratio pass.


class Evaluation:
    """The scores of one call of the kernel. Every dict is keyed by output name.

    `expected` starts as the reference's wide result. Where another value is just as right, such as
    the other side of a tie or an overflow to inf, it takes the one that the kernel gave.
    """

    def __init__(
        self, baseline: Baseline, call: KernelCall, samples: SampleCounts, slack: float
    ) -> None:
        self.baseline, self.under_test = baseline, baseline.under_test
        self.slack = slack
        self.problems = call.problems
        self.actual = call.outputs
        self.expected = dict(baseline.wide)
        # If False, an output is missing or has another shape, and no values are compared.
        self.shapes_match = get_shapes(self.actual) == get_shapes(self.expected)
        self.noise: dict[str, Noise] = {}  # An output that has none is compared exactly.
        self.scores: dict[str, Scores] = {}
        self.ties: dict[str, TiedElements] = {}  # for the outputs that differ only at ties
        # The outputs that match the wide run, although it differs from the native run by more
        # than rounding.
        self.matching_only_wide: list[str] = []
        if self.shapes_match:
            self._score_values(samples)
        else:
            self._score_shapes()

    @property
    def error_ratio(self) -> float:
        """The largest error ratio among the outputs."""
        return max((scores.ratio for scores in self.scores.values()), default=0)

    @property
    def failing_outputs(self) -> list[str]:
        return [name for name, scores in self.scores.items() if scores.ratio > self.slack]

    @property
    def worst_output(self) -> str:
        """The output to report on. It is a gradient only if the forward pass is right."""
        gradients = self.under_test.gradient_outputs
        failing_forward = [name for name in self.failing_outputs if name not in gradients]
        return max(failing_forward or self.scores, key=lambda name: self.scores[name].ratio)

    @property
    def is_exact(self) -> bool:
        """Whether every value equals that of the reference's native run."""
        return self.shapes_match and not any(
            mask_unequal(values, self.baseline.native[name]).any()
            for name, values in self.actual.items()
        )

    def score(self, name: str, values: Array) -> Scores:
        """Return the scores that the output `name` would get if it held `values`."""
        if name in self.noise:
            return compute_scores(values, self.expected[name], self.noise[name])
        is_equal = not mask_unequal(values, self.expected[name]).any()
        return Scores() if is_equal else Scores(element=math.inf)

    def _score_shapes(self) -> None:
        """Fail the outputs that are missing on one side or differ in shape, and pass the others."""
        actual_shapes, expected_shapes = get_shapes(self.actual), get_shapes(self.expected)
        for name in self.actual | self.expected:
            is_alike = actual_shapes.get(name) == expected_shapes.get(name)
            self.scores[name] = Scores() if is_alike else Scores(element=math.inf)

    def _score_values(self, samples: SampleCounts) -> None:
        """Estimate each float output's noise, then score every output, allowing for ties."""
        formats = {}
        for name in self.expected:
            fmt = _choose_output_format(
                self.actual[name], self.baseline.native[name], self.under_test
            )
            if fmt is not None:
                formats[name] = fmt
        self.noise, dtype_gaps = estimate_noise(self.baseline, formats, samples)
        tie_finder = TieFinder(self.baseline)
        for name, actual in self.actual.items():
            self._choose_expected(name)
            self.scores[name] = self.score(name, actual)
            if self.scores[name].ratio > self.slack and samples != NO_SAMPLES:
                with suppress(CannotRunError):
                    self._excuse_ties(name, tie_finder, dtype_gaps[name])
                self.scores[name] = self.score(name, actual)

    def _choose_expected(self, name: str) -> None:
        """Decide between the reference's wide and native values for one output."""
        actual, wide, native = self.actual[name], self.expected[name], self.baseline.native[name]
        if name not in self.noise:
            # An integer may equal that of either run, since each is the result of a real rounding.
            self.expected[name] = np.where(mask_unequal(actual, native), wide, native)
            return
        self.expected[name] = _apply_overflows(wide, actual, native)
        matches_wide = self.score(name, actual).ratio <= self.slack
        if self.noise[name].is_dtype_dependent:
            if matches_wide:
                self.matching_only_wide.append(name)
            elif self.baseline.native_with_wide_sums is None:
                self.expected[name] = native
        if not matches_wide and not mask_unequal(actual, native).any():
            self.expected[name] = native  # A kernel that equals its reference exactly is correct.

    def _excuse_ties(self, name: str, tie_finder: TieFinder, dtype_gap: float) -> None:
        """Accept a failing output's errors at the ties that a correct kernel may break differently."""
        if not self.under_test.float_arrays:
            return
        if name not in self.noise:
            native, inputs = self.baseline.native[name], self.under_test.float_arrays
            indexing = find_equivalent_indexing(self.actual[name], native, inputs)
            if indexing is not None:
                self._excuse_choice_among_equal_values(name, tie_finder, *indexing)
                return
        self._excuse_jumps(name, tie_finder, dtype_gap)

    def _excuse_choice_among_equal_values(
        self, name: str, tie_finder: TieFinder, input_name: str, axis: int
    ) -> None:
        """Accept indices that pick other equal values, unless the reference picks them by a rule."""
        actual = self.actual[name]
        is_excused = not tie_finder.breaks_ties_by_position(name, input_name, axis)
        count = int(np.count_nonzero(mask_unequal(actual, self.baseline.native[name])))
        self.ties[name] = TiedElements(name, count, is_excused, equal_values_in=input_name)
        if is_excused:
            self.expected[name] = actual

    def _excuse_jumps(self, name: str, tie_finder: TieFinder, dtype_gap: float) -> None:
        """Accept errors where the reference is discontinuous, as `round` and `>` are.

        An element is excused if rounding could move it to the other side of the discontinuity.
        `dtype_gap` is the largest difference between the reference's native and wide runs.
        """
        actual, expected, noise = self.actual[name], self.expected[name], self.noise.get(name)
        tolerance = 0 if noise is None else compute_element_tolerance(noise)
        distance = compute_distance(actual, expected)
        is_wrong = distance > tolerance
        nearby = tie_finder.list_nearby_results(name)
        jumps = np.max([compute_distance(result, expected) for result in nearby], axis=0, initial=0)
        is_tie = jumps > tolerance
        if noise is None:  # An integer must be exactly the value on the other side.
            is_tie &= np.any([~mask_unequal(actual, result) for result in nearby], axis=0)
        if not (is_tie & is_wrong).any():
            return

        typical_jump = float(np.median(jumps[is_tie & is_wrong]))
        is_breakable = is_tie & tie_finder.mask_breakable_ties(name, typical_jump, dtype_gap)
        if noise is None:
            self.expected[name] = np.where(is_breakable, actual, expected)
        else:
            # Several ties may add up in one element, so it gets more noise and not another value.
            tie_std = np.where(is_breakable, jumps / 2, 0)
            self.noise[name] = noise._replace(
                std=np.maximum(noise.std, tie_std),
                unpooled_std=np.maximum(noise.unpooled_std, tie_std),
            )
        # The report mentions ties only if they account for every wrong element.
        is_explained = is_tie & (distance <= 2 * jumps)
        if is_explained[is_wrong].all():
            count = int(np.count_nonzero(is_wrong))
            self.ties[name] = TiedElements(name, count, bool(is_breakable[is_wrong].all()))


def evaluate_cheaply(under_test: KernelUnderTest, slack: float) -> Evaluation:
    """Call the kernel once and judge it, sampling the noise only as far as the verdict needs.

    This is for the many inputs that exploring and probing make up.
    """
    baseline = run_baseline(under_test)
    call = baseline.under_test.run_kernel()
    evaluation = Evaluation(baseline, call, NO_SAMPLES, slack)
    if evaluation.error_ratio <= slack:
        return evaluation
    evaluation = Evaluation(baseline, call, FEW_SAMPLES, slack)
    if evaluation.error_ratio <= slack or evaluation.error_ratio > _HOPELESS_RATIO * slack:
        return evaluation
    return Evaluation(baseline, call, FULL_SAMPLES, slack)


def pick_worst_call(calls: list[KernelCall], baseline: Baseline) -> KernelCall:
    """Return the call with the most forbidden writes, and among those the largest total error."""
    return max(calls, key=lambda call: (len(call.problems), _sum_errors(call, baseline)))


def _sum_errors(call: KernelCall, baseline: Baseline) -> float:
    """Return the sum of a call's absolute errors. A wrong integer counts as 1."""
    total = 0.0
    for name, wide in baseline.wide.items():
        actual = call.outputs.get(name)
        if actual is None or actual.shape != wide.shape:
            return math.inf
        if get_format(actual) and get_format(wide):
            total += float(np.abs(compute_errors(actual, wide)).sum())
        else:
            total += np.count_nonzero(mask_unequal(actual, wide))
    return total


def _choose_output_format(
    actual: Array, native: Array, under_test: KernelUnderTest
) -> FloatFormat | None:
    """Return the format whose rounding an output is allowed, or None if it must be exact.

    That is the kernel's own, unless it is coarser than the reference's output and all the inputs.
    A kernel must not widen its tolerance just by returning a narrower dtype.
    """
    kernel_format, reference_format = get_format(actual), get_format(native)
    if kernel_format is None or reference_format is None:
        return None
    input_formats = list(filter(None, map(get_format, under_test.float_arrays.values())))
    if reference_format.bits > 32:
        # `.item()` turns a float32 result into a Python float, which still has only 24 bits.
        is_float32_item = (
            native.ndim == 0
            and input_formats
            and all(fmt.bits <= 32 for fmt in input_formats)
            and native == native.astype(np.complex64)
        )
        if is_float32_item:
            return FLOAT32
        # A reference that returns float64 says nothing about the dtype that a kernel should store.
        if kernel_format.bits >= 32 or not input_formats:
            return kernel_format
    coarsest = max([reference_format, *input_formats], key=lambda fmt: fmt.epsilon)
    return kernel_format if kernel_format.epsilon <= coarsest.epsilon else coarsest


def _apply_overflows(wide: Array, actual: Array, native: Array) -> Array:
    """Return the wide result, with inf or NaN wherever a right result has them in its own dtype."""
    wide_values, actual_values, native_values = map(to_float64, (wide, actual, native))
    if np.isfinite(actual_values).all() and np.isfinite(native_values).all():
        return wide
    stored_values = to_float64(wide_values.astype(actual.dtype))
    overflows_when_stored = ~np.isfinite(stored_values)
    takes_stored = overflows_when_stored & ~mask_unequal(actual_values, stored_values)
    takes_native = ~np.isfinite(native_values) & (
        overflows_when_stored | ~mask_unequal(actual_values, native_values)
    )
    return np.where(takes_stored, stored_values, np.where(takes_native, native_values, wide_values))
