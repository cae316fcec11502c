"""The one output that the probes ask about."""

from __future__ import annotations

import functools

import numpy as np

from tensorprint.dtypes import Array
from tensorprint.harness.kernels.noise import spacing
from tensorprint.harness.kernels.scores import element_allowance
from tensorprint.harness.kernels.trial import Trial
from tensorprint.harness.kernels.under_test import CannotRunError, Values
from tensorprint.harness.tensors import differing, to_float64


class FailingOutput:
    def __init__(self, trial: Trial) -> None:
        self.trial, self.under_test, self.name = trial, trial.under_test, trial.worst
        self.actual, self.truth = trial.actual[self.name], trial.truth[self.name]
        self.wide = trial.baseline.truth[self.name]  # the truth before ties and overflows
        self.noise, self.ratio = trial.noise.get(self.name), trial.scores[self.name].ratio
        # As in "it gives the reference's output".
        self.title = self.name if len(trial.actual) > 1 else "output"

    def from_kernel(self, changes: Values) -> Array:
        return self.picked(self.under_test.run_kernel(changes).outputs)

    def from_reference(self, changes: Values) -> Array:
        return self.picked(self.under_test.run_wide(changes))

    def picked(self, outputs: Values) -> Array:
        if self.name not in outputs or outputs[self.name].shape != self.actual.shape:
            raise CannotRunError("the shape of its result changed")
        return np.asarray(outputs[self.name])

    def passes(self, values: Array) -> bool:
        return self.trial.score(self.name, values).ratio <= self.trial.slack

    @functools.cached_property
    def is_repeatable(self) -> bool:
        """Whether another run gives the very same values."""
        return not differing(self.actual, self.from_kernel({})).any()

    @functools.cached_property
    def broken(self) -> Array:
        """Where the kernel gives NaN or inf, and the reference does not give the same."""
        if self.noise is None:
            return np.zeros(self.actual.shape, bool)
        return np.asarray(
            ~np.isfinite(to_float64(self.actual)) & differing(self.actual, self.truth)
        )

    def moved(self, before: Array, after: Array) -> Array:
        """Where two results differ by more than rounding could make them."""
        changed = differing(before, after)
        if self.noise is None:
            return changed
        distance = np.abs(to_float64(before) - to_float64(after))
        own = spacing(np.nan_to_num(to_float64(before)), self.noise.format)
        return np.asarray(
            changed & ~(distance <= np.maximum(element_allowance(self.noise), 2 * own))
        )
