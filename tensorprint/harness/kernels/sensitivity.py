"""Measuring the sensitivity of a pass: the smallest relative error that would have failed.

Outputs with known errors are scored in the same way as the kernel's own.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from tensorprint.dtypes import Array, to_float64
from tensorprint.harness.kernels.evaluation import Evaluation

GROSS_ERROR = 0.25  # A check that would pass this relative error has shown nothing.
_SEARCH_STEP = 1.25  # the factor to within which the sensitivity is found
_MAX_ERROR = 1  # An output of zeros has this relative error.
_MAX_GUESS_GROWTH = 16  # One step of the search multiplies the error by at most this.
# An element this far below its noise is zero in exact arithmetic, so it has no relative error.
_CANCELLED_FRACTION = 1e-4


def measure_sensitivities(evaluation: Evaluation) -> dict[str, float]:
    """Return the sensitivity of each output that is not all zeros.

    It is 0 for an output that is compared exactly, and inf for one where even zeros would pass.
    """
    sensitivities = {}
    for name, expected in evaluation.expected.items():
        noise = evaluation.noise.get(name)
        if noise is None:
            sensitivities[name] = 0.0
            continue
        is_significant = np.abs(to_float64(expected)) > _CANCELLED_FRACTION * noise.unpooled_std
        if (is_significant & noise.is_computed).any():
            sensitivities[name] = _measure_sensitivity(evaluation, name)
    return sensitivities


def _measure_sensitivity(evaluation: Evaluation, name: str) -> float:
    """Return the smallest relative error that fails whether it is upward, downward or of random sign."""
    actual, noise = evaluation.actual[name], evaluation.noise[name]
    rng = np.random.default_rng([evaluation.under_test.seed, 3])
    random_signs = rng.choice([-1, 1], actual.shape)

    def score_with_error(original: Array, signs: Array | int, error: float) -> float:
        values = to_float64(original)
        scaled = np.where(noise.is_computed, values * (1 + error * signs), values)
        scaled = scaled.astype(original.dtype)
        # An overflow would fail for another reason than the size of the error.
        scaled = np.where(np.isfinite(to_float64(scaled)), scaled, original)
        scores = evaluation.score(name, scaled)
        if signs is random_signs:
            # Signs that lean one way by chance must not make the check look more sensitive.
            scores = scores._replace(bias=0)
        return scores.ratio / evaluation.slack

    error = noise.format.epsilon / 2  # Anything less is rounded away when the output is stored.
    # Rounding may add to an error or cancel it, so start from both the exact and the rounded values.
    for original in (to_float64(evaluation.expected[name]), actual):
        for signs in (random_signs, 1, -1):
            score = functools.partial(score_with_error, original, signs)
            error = _find_smallest_failing_error(score, error)
            if error == math.inf:
                return error
    return error


def _find_smallest_failing_error(score: Callable[[float], float], lowest: float) -> float:
    """Return the smallest error from `lowest` up whose score exceeds 1, or inf if there is none."""
    passing, failing = lowest / _SEARCH_STEP, math.inf
    error = lowest
    # The factor 1.01 keeps rounding from adding a step once the two bounds are one step apart.
    while failing > passing * _SEARCH_STEP * 1.01 and passing < _MAX_ERROR:
        ratio = score(error)
        if ratio > 1:
            failing = error
        else:
            passing = error
        # The ratio grows about in proportion to the error, so this guess should score about 1.
        guess = error / max(ratio, 1 / _MAX_GUESS_GROWTH)
        error = min(max(guess, passing * _SEARCH_STEP), failing / _SEARCH_STEP, _MAX_ERROR)
    return failing
