"""Finding ties: elements at which the reference jumps, so that rounding may decide their value.

`round(x / scale)` has ties that rounding can break, since the quotient is rounded. `x > 1` and
`round(32 * x)` have none: the inputs are exact, and so is all that is computed before the jump.

To jitter the inputs is to move each value by a small random amount. The reference's native run is
in the inputs' own dtypes, and its wide run is usually in float64.
"""

from __future__ import annotations

import functools
import math

import numpy as np

from tensorprint.dtypes import Array, to_float64
from tensorprint.harness.kernels.baseline import Baseline
from tensorprint.harness.kernels.floats import (
    FLOAT32,
    add_jitter,
    draw_jitter,
    get_format,
    get_working_format,
)
from tensorprint.harness.kernels.under_test import Arrays
from tensorprint.harness.tensors import mask_unequal

# The sizes of the jitter that is added to the inputs, in half ulps of float32.
_ROUNDING_JITTER = 32  # as far as a few roundings, or a long sum, can move an intermediate value
_TINY_JITTER = 2**-10  # crosses only a jump that an input lies exactly on
_LARGE_JITTER = 2**12  # still less than half an ulp of float16
_JITTER_DRAWS = 2  # In a single draw, the jitter of two inputs may cancel.
_RAMP_HEIGHT = 2**-10  # enough to order equal values in the wide run, but rounded away in 16 bits


class TieFinder:
    """Runs the reference on jittered inputs to find ties. Each run is made once, when first needed."""

    def __init__(self, baseline: Baseline) -> None:
        self._baseline = baseline
        self._under_test = baseline.under_test
        self._inputs = baseline.under_test.float_arrays

    def list_nearby_results(self, name: str) -> list[Array]:
        """Return several results for one output, from inputs moved as far as rounding could."""
        return self._select_output(self._rounding_jitter_runs, name)

    def mask_breakable_ties(self, name: str, jump: float, dtype_gap: float) -> Array | bool:
        """Return where rounding could decide a jump of this size, as a mask or for all elements.

        `dtype_gap` is the largest difference between the reference's native and wide runs.
        """
        if dtype_gap >= jump / 2:
            return True  # The reference itself breaks these ties differently in different dtypes.
        if not self._has_jumps_between_inputs(name, jump):
            return False
        if any(values.itemsize <= 2 for values in self._inputs.values()):
            return True  # No 16-bit input can lie on those jumps, so they come from arithmetic.
        # float32 inputs are so dense that some lie near any jump. Only those exactly on one are safe
        # from rounding, and a tiny jitter finds them.
        wide = self._baseline.wide[name]
        results = self._select_output(self._tiny_jitter_runs, name)
        is_exactly_on_jump = [compute_distance(result, wide) >= jump / 2 for result in results]
        return np.asarray(~np.any(is_exactly_on_jump, axis=0))

    def breaks_ties_by_position(self, name: str, input_name: str, axis: int) -> bool:
        """Return whether the reference picks the first of equal values along `axis`, or always the last."""
        # Use an input that is nearly all ties, because a few ties could fall one way by chance.
        values = np.where(to_float64(self._inputs[input_name]) > 0, 1.0, 0.5)
        ramp = np.linspace(0, _RAMP_HEIGHT, values.shape[axis])
        ramp = np.expand_dims(ramp, tuple(range(1, values.ndim - axis)))
        with_ties = self._under_test.run_native({input_name: values})[name]
        for sign in (1, -1):
            without_ties = self._under_test.run_wide({input_name: values + sign * ramp})[name]
            if not mask_unequal(without_ties, with_ties).any():
                return True
        return False

    def _has_jumps_between_inputs(self, name: str, jump: float) -> bool:
        """Return whether the output also jumps at points near the inputs, and not only exactly on them."""
        results = self._select_output(self._large_jitter_runs, name)
        if len(results) < len(self._large_jitter_runs):
            return False
        near, middle, far = results
        if get_format(near) is None:
            return bool(mask_unequal(near, far).any())
        # The three points are evenly spaced, so a smooth function's second difference is about 0.
        second_difference = to_float64(near) - 2 * to_float64(middle) + to_float64(far)
        return bool((np.abs(second_difference) > jump / 2).any())

    @functools.cached_property
    def _rounding_jitter_runs(self) -> list[Arrays]:
        return [
            self._run_jittered(sign * _ROUNDING_JITTER, draw)
            for draw in range(_JITTER_DRAWS)
            for sign in (1, -1)
        ]

    @functools.cached_property
    def _tiny_jitter_runs(self) -> list[Arrays]:
        return [self._run_jittered(sign * _TINY_JITTER) for sign in (1, -1)]

    @functools.cached_property
    def _large_jitter_runs(self) -> list[Arrays]:
        return [self._run_jittered(fraction * _LARGE_JITTER) for fraction in (0.2, 0.6, 1)]

    def _run_jittered(self, size: float, draw: int = 0) -> Arrays:
        """Return the wide outputs for inputs moved by `size`. The same `draw` gives the same direction."""
        rng = np.random.default_rng([self._under_test.seed, 2, draw])
        jitter = {
            name: draw_jitter(values, get_working_format(get_format(values) or FLOAT32), rng)
            for name, values in self._inputs.items()
        }
        return self._under_test.run_wide(add_jitter(self._inputs, jitter, size))

    def _select_output(self, runs: list[Arrays], name: str) -> list[Array]:
        """Return one output from each run in which it kept its shape."""
        shape = self._baseline.wide[name].shape
        return [run[name] for run in runs if name in run and run[name].shape == shape]


def compute_distance(left: Array, right: Array) -> Array:
    """Return `|left - right|`, or 0 where that is not finite. Unequal integers are infinitely far apart."""
    if get_format(left) is None:
        return np.where(mask_unequal(left, right), math.inf, 0)
    return np.asarray(np.nan_to_num(np.abs(to_float64(left) - to_float64(right)), posinf=0))


def find_equivalent_indexing(
    actual: Array, expected: Array, inputs: Arrays
) -> tuple[str, int] | None:
    """Return an input and an axis along which two index arrays pick equal values, or None.

    That happens when `argmax`, `topk` or `sort` chooses differently among equal values.
    """
    if actual.dtype.kind not in "iu" or expected.dtype.kind not in "iu" or not actual.size:
        return None
    for name, values in inputs.items():
        for axis in reversed(range(values.ndim)):
            if _pick_equal_values(actual, expected, values, axis):
                return name, axis
    return None


def _pick_equal_values(actual: Array, expected: Array, values: Array, axis: int) -> bool:
    """Return whether both index arrays take equal `values` along `axis`, and `actual` none twice."""
    actual_indices = _to_indices_along(actual, values, axis)
    expected_indices = _to_indices_along(expected, values, axis)
    if actual_indices is None or expected_indices is None:
        return False
    has_repeats = (np.diff(np.sort(actual_indices, axis), axis=axis) == 0).any()
    actual_values = np.take_along_axis(values, actual_indices, axis)
    expected_values = np.take_along_axis(values, expected_indices, axis)
    return not has_repeats and not mask_unequal(actual_values, expected_values).any()


def _to_indices_along(indices: Array, values: Array, axis: int) -> Array | None:
    """Return `indices` in the form that `np.take_along_axis` needs, or None if they do not fit."""
    if indices.ndim == values.ndim - 1:
        indices = np.expand_dims(indices, axis)
    if indices.ndim != values.ndim:
        return None
    other_axes = [other for other in range(values.ndim) if other != axis]
    if any(indices.shape[other] != values.shape[other] for other in other_axes):
        return None
    if indices.min() < 0 or indices.max() >= values.shape[axis]:
        return None
    return indices.astype(np.intp)
