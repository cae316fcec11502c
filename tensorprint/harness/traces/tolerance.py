"""How far an activation may be off. A correct step magnifies its inputs' error, and adds rounding.

Errors and tolerances are arrays that are indexed like `Difference.errors`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tensorprint import dtypes
from tensorprint.dtypes import Array
from tensorprint.harness.quantisation_error import LARGEST_INT8
from tensorprint.harness.traces.activation import Activation, to_real_float64
from tensorprint.harness.traces.difference import ERROR_COUNT, MEDIAN_ROW, SCALE, Difference
from tensorprint.harness.traces.graph import Graph
from tensorprint.harness.traces.search import Pair

# Sharp attention, and sums that cancel, magnify each kind of error by up to these factors.
_GAINS = np.array([5, 6, 16, 8, 3])
# In trained models, some steps magnify the errors of a few channels by up to these further
# factors. A ReLU in T5 was measured at 5.6, and attention in DINOv2 at 3.2.
_RARE_GAINS = np.array([2, 2, 2, 6, 8])
# Errors above these are never rounding, whatever came before: 60% for the median row.
_CEILINGS = 0.6 * _GAINS / _GAINS[MEDIAN_ROW]
# A step rounds an input, a weight and a result. Each adds 0.22 epsilons, and they add in quadrature.
_STEP_ROUNDING_IN_EPSILONS = 0.4
_MIN_ROUNDING = 3e-6  # Float32 sums of a few thousand terms differ by this when they are reordered.
_SKIPPED_PER_STEP = 3  # This many unmatched tensors of the reference count as one more step.
_RECENT_MATCHES = 8  # These stand in for inputs that were not recorded, such as a residual.
_UPCOMING_ACTIVATIONS = 8  # An unmatched tensor probably stands for one of these.
_RECURRENCE_MARGIN = 2  # This many times the largest error so far is allowed anywhere.
_JITTER_MARGIN = 4  # A few draws of the jitter underestimate its effect.
# The jitter predicts one step's own error in the median row well, if there are enough rows. In 917
# steps of correct ports, that error was at most 1.7 times the prediction.
_OWN_JITTER_MARGIN = 2.5
_MIN_STEADY_SIZE = 512  # elements
_SCALE_SIGMAS = 4  # The common factor of n elements errs by their error over sqrt(n).


class KnownNoise(NamedTuple):
    """What is known about the rounding errors of two runs, beyond their dtypes."""

    per_step: float = 0  # the relative error that any step may add
    # Whether float32 values that fit a 16-bit dtype exactly are taken to have been rounded to it.
    infers_dtypes: bool = True
    # For each tensor by name: how far it moves when the weights that the other model lacks are
    # jittered, that is, moved at random within their rounding error.
    actual_jitter: Mapping[str, Array] = {}
    expected_jitter: Mapping[str, Array] = {}
    jitter_covers_quantisation: bool = False
    # Whether each step that the jitter affects will also be checked from exact inputs.
    is_checked_by_step: bool = False
    is_own_jitter: bool = False  # whether the jitter holds each step's own error alone
    allows_rare_gains: bool = False


class ToleranceModel:
    """Computes each activation's tolerance from the errors of the matches so far."""

    def __init__(self, actual: Graph, expected: Graph, noise: KnownNoise) -> None:
        # The largest epsilon or quantisation error among the inexact matches.
        self.coarsest_rounding = 0.0
        self.is_quantised = False
        effects = (*noise.actual_jitter.values(), *noise.expected_jitter.values())
        self.has_jittered_weights = any(effect.any() for effect in effects)
        self._actual = actual
        self._expected = expected
        self.noise = noise
        # It reads the whole input, and several checks ask for it.
        self.estimate_input_quantisation = functools.cache(self._estimate_input_quantisation)
        self._errors: dict[Activation, Array] = {}
        self._history: list[Array] = []
        self._largest = np.zeros(ERROR_COUNT)
        self._unmatched_quantisation: set[float] = set()  # of the port's steps since the last match
        # The very same quantised weights on both sides add no error.
        self._shared_quantisation = {step.weight_noise for step in actual.steps}
        self._shared_quantisation &= {step.weight_noise for step in expected.steps}

    def estimate_input_error(self, activation: Activation) -> Array:
        """Estimate the error in the inputs of the step that produced `activation`."""
        if not self._history:
            return np.zeros(ERROR_COUNT)
        errors = [np.median(self._history[-_RECENT_MATCHES:], axis=0), self._history[-1]]
        if activation.producer is not None:
            inputs = self._actual.get_inputs(activation.producer)
            errors += [self._errors[x] for x in inputs if x in self._errors]
        return np.asarray(np.max(errors, axis=0))

    def compute_tolerance(self, pair: Pair, input_error: Array, skipped: range = range(0)) -> Array:
        """Return the errors that `pair` may have.

        `skipped` holds the indices of the reference's activations that the port has no tensors
        for, between the last match and this one. Each stands for more rounding.
        """
        rounding = max(
            _STEP_ROUNDING_IN_EPSILONS * self.get_epsilon(pair),
            self.get_quantisation_error(pair, skipped),
            self.estimate_input_quantisation(pair.actual) if self.noise.allows_rare_gains else 0,
            _MIN_ROUNDING,
        )
        rounding *= math.sqrt(1 + len(skipped) / _SKIPPED_PER_STEP)
        # An input may have been too small to measure its channels' errors.
        base = np.maximum(input_error, max(rounding, input_error[MEDIAN_ROW]))
        # Rounding is unbiased, so it moves the common factor less than it moves a row.
        base[SCALE] = max(input_error[SCALE], base[MEDIAN_ROW] / 2)
        tolerance = np.maximum(_GAINS * base, _RECURRENCE_MARGIN * self._largest)
        tolerance = np.minimum(tolerance, np.maximum(_CEILINGS, _RECURRENCE_MARGIN * base))
        tolerance += self.get_jitter_allowance(pair)
        # With a single token, a norm turns the error of one large channel into a common factor.
        is_one_token = pair.actual.shape[-1] == pair.actual.size
        chance_share = 1 if is_one_token else min(_SCALE_SIGMAS / math.sqrt(pair.size), 1)
        chance_scale = tolerance[MEDIAN_ROW] * chance_share
        tolerance[SCALE] = max(tolerance[SCALE], chance_scale)
        if self.noise.allows_rare_gains and self.may_only_magnify(pair):
            tolerance *= _RARE_GAINS
        return np.asarray(tolerance)

    def _estimate_input_quantisation(self, activation: Activation) -> float:
        """Return the error that a layer with quantised weights adds if it quantises its input too."""
        graph = self._actual
        step = graph.steps[activation.first_step]
        if not (activation.is_output and step.weight_noise):
            return 0
        for given in graph.get_inputs(activation.first_step)[:1]:
            # At worst one scale serves the whole tensor, so an outlier makes all steps coarse.
            values = np.abs(to_real_float64(given.array))
            spacing = values.max() / LARGEST_INT8
            return float(spacing / np.sqrt(12 * np.mean(values[values > 0] ** 2)))
        return 0

    def fits_quantised_input(self, activation: Activation, own_error: Difference) -> bool:
        """Return whether quantising an input would explain the error that arose in `activation`."""
        return bool(
            (own_error.errors <= _GAINS * self.estimate_input_quantisation(activation)).all()
        )

    def may_only_magnify(self, pair: Pair) -> bool:
        """Return whether a pair has coarse rounding, and its step no weights that could be wrong."""
        step = pair.actual.producer
        rounding = max(self.get_epsilon(pair), self.coarsest_rounding if self.is_quantised else 0)
        if step is None or rounding < dtypes.FLOAT_FORMATS["float16"].epsilon:
            return False
        return not self._actual.is_layer(step) or self._actual.shares_weights(step, self._expected)

    def add_match(self, pair: Pair) -> None:
        """Note the error of a pair that matches, which later activations inherit."""
        # The effect of jitter is measured anew for each activation, so it is not inherited.
        errors = np.maximum(pair.difference.errors - self.get_jitter_allowance(pair), 0)
        self._errors[pair.actual] = errors
        self._history.append(errors)
        self._largest = np.maximum(self._largest, errors)
        if pair.difference.rel_l2:
            epsilon = self.get_epsilon(pair)
            quantisation_error = self.get_quantisation_error(pair)
            self.coarsest_rounding = max(self.coarsest_rounding, epsilon, quantisation_error)
            if quantisation_error > epsilon:
                self.is_quantised = True
        self._unmatched_quantisation.clear()

    def add_miss(self, activation: Activation) -> None:
        """Note an activation that matches nothing, whose step may still have added an error."""
        self._unmatched_quantisation.add(self._actual.steps[activation.first_step].weight_noise)

    def get_epsilon(self, pair: Pair) -> float:
        """Return the epsilon of the less precise side of a pair."""
        sides = (pair.actual, pair.expected)
        epsilons = [side.format.epsilon for side in sides if side.format]
        if self.noise.infers_dtypes:
            epsilons += [side.inferred_epsilon for side in sides]
        return max(epsilons, default=0)

    def get_quantisation_error(self, pair: Pair, skipped: range = range(0)) -> float:
        """Return the largest error of the quantised weights in the steps that led to `pair`."""
        if self.noise.jitter_covers_quantisation:
            return self.noise.per_step
        expected = self._expected.activations[skipped.start : skipped.stop]
        if pair.expected is not pair.actual:
            expected.append(pair.expected)
        errors = {self._expected.steps[x.first_step].weight_noise for x in expected}
        errors.add(self._actual.steps[pair.actual.first_step].weight_noise)
        errors |= self._unmatched_quantisation
        return max([self.noise.per_step, *(errors - self._shared_quantisation)])

    def get_jitter_allowance(self, pair: Pair) -> Array:
        """Return the extra tolerance for the rounding of weights that only one model has."""
        no_effect = np.zeros(ERROR_COUNT)
        actual = self.noise.actual_jitter.get(pair.actual.name, no_effect)
        expected = self.noise.expected_jitter.get(pair.expected.name, no_effect)
        if pair.expected is pair.actual:  # Its name may be that of another tensor in the reference.
            expected = no_effect
        margins = np.full(ERROR_COUNT, float(_JITTER_MARGIN))
        if self.noise.is_own_jitter and pair.actual.size >= _MIN_STEADY_SIZE:
            margins[MEDIAN_ROW] = _OWN_JITTER_MARGIN
        return np.asarray(margins * np.hypot(actual, expected))

    def get_upcoming_jitter_allowance(self, start: int) -> Array:
        """Return the largest allowance of the reference's next few activations, from index `start`."""
        upcoming = self._expected.activations[start : start + _UPCOMING_ACTIVATIONS]
        effects = [self.noise.expected_jitter.get(x.name, np.zeros(ERROR_COUNT)) for x in upcoming]
        return np.asarray(_JITTER_MARGIN * np.max(effects, axis=0, initial=0))
