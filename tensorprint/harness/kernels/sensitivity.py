"""The smallest relative error that would have failed, found by putting wrong outputs to the judge."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from tensorprint.dtypes import Array
from tensorprint.harness.kernels.trial import Trial
from tensorprint.harness.tensors import to_float64

GROSS = 0.25  # A judge that would pass such an error has shown nothing.
_STEP = 1.25  # between the errors that are tried
_LARGEST = 1  # Zeros are the truth scaled by 1 - 1.
# A result this far below its noise is zero in exact arithmetic, and has no relative error.
_CANCELLED = 1e-4


def measure(trial: Trial) -> dict[str, float]:
    """For each output that is not all zeros. An exact one has 0, and one that passes zeros inf."""
    sensitivities = {}
    for name, truth in trial.truth.items():
        noise = trial.noise.get(name)
        if noise is None:
            sensitivities[name] = 0.0
            continue
        sizes = np.abs(to_float64(truth))[noise.computed]
        if sizes.size and (sizes > _CANCELLED * noise.unpooled[noise.computed]).any():
            sensitivities[name] = _of_output(trial, name)
    return sensitivities


def _of_output(trial: Trial, name: str) -> float:
    actual, noise = trial.actual[name], trial.noise[name]
    signs = np.random.default_rng([trial.under_test.seed, 3]).choice([-1, 1], actual.shape)

    def ratio(start: Array, direction: Array | int, error: float) -> float:
        values = to_float64(start)
        spoilt = np.where(noise.computed, values * (1 + error * direction), values).astype(
            start.dtype
        )
        # An overflow would fail for another reason.
        spoilt = np.where(np.isfinite(to_float64(spoilt)), spoilt, start)
        scores = trial.score(name, spoilt)
        # Signs that fall mostly one way by chance must not flatter the judge.
        return (scores._replace(bias=0) if direction is signs else scores).ratio / trial.slack

    # Less than this would be rounded away as the output is stored.
    error = noise.format.epsilon / 2
    # Rounding may add to an error or take from it, so both the exact and the rounded are spoilt.
    for start in (to_float64(trial.truth[name]), actual):
        for direction in (signs, 1, -1):
            if error < math.inf:
                error = _least_failing(functools.partial(ratio, start, direction), error)
    return error


def _least_failing(ratio: Callable[[float], float], least: float) -> float:
    """To within a step. The ratio grows about in proportion to the error, which guides the search."""
    passing, failing, error = least / _STEP, math.inf, least
    while failing > passing * _STEP * 1.01 and passing < _LARGEST:
        measured = ratio(error)
        if measured > 1:
            failing = error
        else:
            passing = error
        guess = error / max(measured, 1 / 16)
        error = min(max(guess, passing * _STEP), failing / _STEP, _LARGEST)
    return failing
