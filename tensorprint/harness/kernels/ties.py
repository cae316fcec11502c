"""Elements at which the reference takes a step, and whether rounding could really break that tie.

`round(x / scale)` has real ties, since the quotient is rounded. `x > 1` and `round(32 * x)` have
none: the inputs are exact, and so is all that is computed from them before the step.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

import numpy as np

from tensorprint import dtypes
from tensorprint.dtypes import Array, FloatFormat
from tensorprint.harness.kernels.baseline import Baseline
from tensorprint.harness.kernels.noise import FLOAT32, moved_by, random_moves
from tensorprint.harness.kernels.under_test import Values
from tensorprint.harness.tensors import differing, to_float64

# The sizes of nudges, in half ulps of float32:
_AS_ROUNDING = 32  # as far as a few roundings, or a long sum's, could take an intermediate value
_HAIRLINE = 2**-10  # crosses only a step that an input lies exactly on
_FAR = 2**12  # and still less than half an ulp of float16
_RAMP = 2**-10  # orders equal values, and rounds away in 16 bits
_DRAWS = 2  # In one, the nudges of two inputs may cancel.


class Ties:
    """Each question costs calls of the reference, so it is put only once and only if needed."""

    def __init__(self, baseline: Baseline) -> None:
        self._baseline, self._under_test = baseline, baseline.under_test
        self._inputs = {name: self._under_test.tensors[name] for name in self._under_test.floats}

    def other_sides(self, name: str) -> list[Array]:
        """The output for inputs that are nudged as far as rounding could."""
        return self._of_output(self._rounded_runs, name)

    def are_real(self, name: str, jump: float, type_gap: float) -> Array | bool:
        """Where a step of size `jump` is one that rounding could take or not."""
        if type_gap >= jump / 2:  # The reference itself takes other sides in other types.
            return True
        if not self._has_steps_between_inputs(name, jump):
            return False
        if any(values.itemsize <= 2 for values in self._inputs.values()):
            return True  # No 16-bit input could lie on those, so they come from arithmetic.
        # float32 inputs lie so densely that some are near any step.
        truth = self._baseline.truth[name]
        hairline = self._of_output(self._hairline_runs, name)
        return np.asarray(~np.any([distance(x, truth) >= jump / 2 for x in hairline], axis=0))

    def breaks_equal_values_by_position(self, name: str, source: str, axis: int) -> bool:
        """Whether the reference always takes the first of equal values, or always the last."""
        # Asked of an input that is nearly all ties: a few could fall that way by chance.
        values = np.where(to_float64(self._inputs[source]) > 0, 1.0, 0.5)
        length = values.shape[axis]
        ramp = np.linspace(0, _RAMP, length).reshape(length, *[1] * (values.ndim - axis - 1))
        tied = self._under_test.run_reference({source: values})[name]
        runs = (self._under_test.run_wide({source: values + sign * ramp}) for sign in (1, -1))
        return any(not differing(run[name], tied).any() for run in runs)

    def _has_steps_between_inputs(self, name: str, jump: float) -> bool:
        runs = self._of_output(self._far_runs, name)
        if len(runs) < len(self._far_runs):
            return False
        near, middle, far = runs
        if dtypes.info(near.dtype).format is None:
            return bool(differing(near, far).any())
        # A smooth function moves as far in the second stretch as in the first.
        bend = np.abs(to_float64(near) - 2 * to_float64(middle) + to_float64(far))
        return bool((bend > jump / 2).any())

    @functools.cached_property
    def _rounded_runs(self) -> list[Values]:
        sizes = (_AS_ROUNDING, -_AS_ROUNDING)
        return [self._nudged(draw, size) for draw in range(_DRAWS) for size in sizes]

    @functools.cached_property
    def _hairline_runs(self) -> list[Values]:
        return [self._nudged(0, size) for size in (_HAIRLINE, -_HAIRLINE)]

    @functools.cached_property
    def _far_runs(self) -> list[Values]:
        return [self._nudged(0, _FAR * share) for share in (0.2, 0.6, 1)]

    def _nudged(self, draw: int, size: float) -> Values:
        random = np.random.default_rng([self._under_test.seed, 2, draw])
        moves = {n: random_moves(x, _working_format(x), random) for n, x in self._inputs.items()}
        return self._under_test.run_wide(moved_by(self._inputs, moves, size))

    def _of_output(self, runs: list[Values], name: str) -> list[Array]:
        shape = self._baseline.truth[name].shape
        return [run[name] for run in runs if name in run and run[name].shape == shape]


def distance(left: Array, right: Array) -> Array:
    """For integers and the like, inf wherever they differ."""
    if dtypes.info(left.dtype).format is None:
        return np.where(differing(left, right), math.inf, 0)
    return np.asarray(np.nan_to_num(np.abs(to_float64(left) - to_float64(right)), posinf=0))


def sources_of_equal_values(
    actual: Array, expected: Array, inputs: Values
) -> Iterator[tuple[str, int]]:
    """Each input and axis in which both arrays of indices pick the same values, none twice."""
    if actual.dtype.kind not in "iu" or expected.dtype.kind not in "iu" or not actual.size:
        return
    for name, values in inputs.items():
        for axis in reversed(range(values.ndim)):
            picks = [
                np.expand_dims(x, axis) if x.ndim < values.ndim else x for x in (actual, expected)
            ]
            others = (k for k in range(values.ndim) if k != axis)
            if picks[0].ndim != values.ndim or any(
                picks[0].shape[k] != values.shape[k] for k in others
            ):
                continue
            if any(x.min() < 0 or x.max() >= values.shape[axis] for x in picks):
                continue
            picked = [np.take_along_axis(values, x.astype(np.intp), axis) for x in picks]
            repeats = np.diff(np.sort(picks[0], axis), axis=axis) == 0
            if not differing(*picked).any() and not repeats.any():
                yield name, axis


def _working_format(values: Array) -> FloatFormat:
    return min(dtypes.info(values.dtype).format or FLOAT32, FLOAT32, key=lambda fmt: fmt.epsilon)
