"""The one failing output that the probes investigate.

A probe is an experiment that calls the kernel or the reference again to find the cause of a
failure.
"""

from __future__ import annotations

import functools

import numpy as np

from tensorprint.dtypes import Array, to_float64
from tensorprint.harness.kernels.evaluation import Evaluation
from tensorprint.harness.kernels.floats import compute_ulps
from tensorprint.harness.kernels.scores import compute_element_tolerance
from tensorprint.harness.kernels.under_test import Arrays, CannotRunError
from tensorprint.harness.tensors import mask_unequal
from tensorprint.reports.harness.kernels.regions import Output


class FailingOutput:
    """The worst output of an evaluation, with methods that compute it again on other inputs."""

    def __init__(self, evaluation: Evaluation) -> None:
        self.evaluation = evaluation
        self.under_test = evaluation.under_test
        self.name = name = evaluation.worst_output
        self.reported_as = Output(name, is_only_output=len(evaluation.actual) == 1)
        self.actual = evaluation.actual[name]
        self.expected = evaluation.expected[name]
        # This is `expected` before ties and overflows adjusted it. Compare reruns with this one.
        self.wide = evaluation.baseline.wide[name]
        self.noise = evaluation.noise.get(name)  # None for an output that is compared exactly
        self.error_ratio = evaluation.scores[name].ratio

    def rerun_kernel(self, changes: Arrays) -> Array:
        """Return the kernel's value of this output when some inputs are changed."""
        return self.select_from(self.under_test.run_kernel(changes).outputs)

    def rerun_reference(self, changes: Arrays) -> Array:
        """Return the reference's value of this output, usually in float64, on changed inputs."""
        return self.select_from(self.under_test.run_wide(changes))

    def select_from(self, outputs: Arrays) -> Array:
        """Return this output from another run. Raise CannotRunError if its shape has changed."""
        if self.name not in outputs or outputs[self.name].shape != self.actual.shape:
            raise CannotRunError("the shape of its result changed")
        return np.asarray(outputs[self.name])

    def would_pass(self, values: Array) -> bool:
        """Return whether this output would pass if it held `values`."""
        return self.evaluation.score(self.name, values).ratio <= self.evaluation.slack

    @functools.cached_property
    def is_bitwise_repeatable(self) -> bool:
        """Whether another call of the kernel gives exactly the same values."""
        return not mask_unequal(self.actual, self.rerun_kernel({})).any()

    @functools.cached_property
    def is_wrongly_nonfinite(self) -> Array:
        """A mask of the elements where the kernel gives a NaN or inf that is not expected."""
        if self.noise is None:
            return np.zeros(self.actual.shape, bool)
        is_nonfinite = ~np.isfinite(to_float64(self.actual))
        return np.asarray(is_nonfinite & mask_unequal(self.actual, self.expected))

    def mask_changed(self, before: Array, after: Array) -> Array:
        """Return a mask of the elements where two values of this output differ beyond rounding."""
        is_unequal = mask_unequal(before, after)
        if self.noise is None:
            return is_unequal
        before, after = to_float64(before), to_float64(after)
        # The noise is that of the expected values, and a wrong value may be much larger.
        ulps = compute_ulps(np.nan_to_num(before), self.noise.format)
        tolerance = np.maximum(compute_element_tolerance(self.noise), 2 * ulps)
        is_close = np.abs(before - after) <= tolerance
        return np.asarray(is_unequal & ~is_close)
