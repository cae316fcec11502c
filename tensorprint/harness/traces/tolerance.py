"""How far an activation may be off: a correct step magnifies its inputs' error, and adds its rounding."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tensorprint.dtypes import Array
from tensorprint.harness.traces.difference import SCALE, USUAL
from tensorprint.harness.traces.graph import Activation, Graph
from tensorprint.harness.traces.search import Link

# Sharp attention and sums that cancel magnify an error by up to this, in each figure of a difference.
_GAINS = np.array([5, 6, 16, 8, 3])
_HOPELESS = 0.6  # An error past this is no rounding, whatever came before.
_FRESH = 0.4  # epsilons: three roundings, of an input, a weight and a result, of 0.22 each
_LEAST_FRESH = 3e-6  # Float32 sums of a few thousand terms, in another order, differ by this.
_RECENT = 8  # matches that stand for the inputs that were not recorded, such as a residual
_SEEN_AGAIN = 2  # times the largest error of a match so far is allowed anywhere
_MEASURED = 4  # times what jittering the weights moved it: a few draws underestimate
COARSE = 1e-3  # With an allowance above this, a match proves little about the tensors that fed it.


class Noise(NamedTuple):
    """What is known of the two runs' noise, beyond their dtypes."""

    stated: float = 0  # by the user, for each step
    trusts_grids: bool = True  # whether float32 values on a 16-bit grid count as rounded to it
    # By tensor name, for each run: what jittering the weights that the other run lacks did to it.
    measured: tuple[Mapping[str, Array], Mapping[str, Array]] = ({}, {})
    has_measured_quantisation: bool = False


class Tolerance:
    def __init__(self, actual: Graph, expected: Graph, noise: Noise) -> None:
        self._graphs, self._noise = (actual, expected), noise
        self._errors: dict[Activation, Array] = {}
        self._recent: list[Array] = []
        self._largest = np.zeros(5)
        # The very same quantised weights on both sides add no noise.
        self._shared = {s.weight_noise for s in actual.steps} & {
            s.weight_noise for s in expected.steps
        }
        self.coarsest = 0.0  # the epsilon or the quantisation noise, among the matches
        self.is_quantised = False
        self.has_jittered_weights = any(noise.measured)

    def inherited(self, activation: Activation) -> Array:
        """The error of what its step was given, as far as the run has come."""
        given = [] if activation.maker is None else self._graphs[0].inputs(activation.maker)
        errors = [self._errors[x] for x in given if x in self._errors] + self._recent[-1:]
        return np.asarray(
            np.max([np.median(self._recent[-_RECENT:] or [np.zeros(5)], axis=0), *errors], axis=0)
        )

    def allowed(self, link: Link, inherited: Array, skipped: range = range(0)) -> Array:
        """`skipped` are the activations of the expected run that the actual run went past."""
        fresh = max(_FRESH * self._epsilon(link), self._quantisation(link, skipped), _LEAST_FRESH)
        given = np.maximum(inherited, fresh * math.sqrt(1 + len(skipped) / 3))
        given[SCALE] = max(inherited[SCALE], given[USUAL] / 2)
        allowed = np.maximum(_GAINS * given, _SEEN_AGAIN * self._largest)
        allowed = np.minimum(
            allowed, np.maximum(_HOPELESS * _GAINS / _GAINS[USUAL], _SEEN_AGAIN * given)
        )
        allowed += self._measured(link)
        # Rounding hardly moves the common factor of many elements, but it does that of a few.
        allowed[SCALE] = max(allowed[SCALE], allowed[USUAL] * min(4 / math.sqrt(link.size), 1))
        return np.asarray(allowed)

    def accept(self, link: Link) -> None:
        # What the weights' jitter explains is measured anew at each step, and so not inherited.
        error = self._errors[link.actual] = np.maximum(
            link.difference.levels - self._measured(link), 0
        )
        self._recent.append(error)
        self._largest = np.maximum(self._largest, error)
        if link.difference.overall:
            quantisation = self._quantisation(link, range(0))
            self.coarsest = max(self.coarsest, self._epsilon(link), quantisation)
            self.is_quantised |= quantisation > self._epsilon(link)

    def _epsilon(self, link: Link) -> float:
        pair = (link.actual, link.expected)
        # Weights that were trained in 16 bits put both sides on the grid, with no error.
        on_grid = [x.grid_epsilon for x in pair if self._noise.trusts_grids]
        return max([x.format.epsilon for x in pair if x.format] + on_grid, default=0)

    def _quantisation(self, link: Link, skipped: range) -> float:
        actual, expected = self._graphs
        theirs = expected.activations[skipped.start : skipped.stop]
        theirs += [link.expected] if link.expected is not link.actual else []
        noises = {expected.steps[x.first_step].weight_noise for x in theirs}
        noises = (noises | {actual.steps[link.actual.first_step].weight_noise}) - self._shared
        if self._noise.has_measured_quantisation:
            noises = set()
        return max([self._noise.stated, *noises])

    def _measured(self, link: Link) -> Array:
        ours, theirs = self._noise.measured
        return np.asarray(
            _MEASURED
            * (np.zeros(5) + ours.get(link.actual.name, 0) + theirs.get(link.expected.name, 0))
        )
