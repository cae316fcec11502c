"""Errors that are as small as 16-bit rounding, but too regular to be rounding.

Rounding moves elements up and down at random. It neither scales a whole tensor nor one channel.
"""

from __future__ import annotations

import math

import numpy as np

from tensorprint.harness.traces.difference import SCALE, UPPER_ROW, WORST_CHANNEL
from tensorprint.harness.traces.matching import Matching
from tensorprint.harness.traces.search import Pair

# A rounded constant scales a tensor by up to half an epsilon. A gain has to be more than that.
_MIN_GAIN_IN_EPSILONS = 0.65
_MAX_GAIN = 0.05  # A port may fold in a larger factor on purpose, such as the scale of attention.
_INPUT_GAIN_MARGIN = 2  # A gated unit squares the gain of its input.
# A gain has to explain this share of the error. In a small tensor, chance explains more.
_MIN_EXPLAINED = 1 / 3
_CHANCE_SIGMAS = 4
# A norm rounds one factor for each row, so with few rows its rounding looks like a gain.
_MIN_NORM_ROWS = 8
_MIN_CHANNEL_LENGTH = 8
# A channel is scaled if its error is this many times that of any other channel, and this many
# times what is left of it once its gain is undone.
_CHANNEL_RATIO = 4


def has_slight_gain(matching: Matching, pair: Pair) -> bool:
    """Return whether the step that produced `pair.actual` scales it by a few percent or less."""
    activation, difference = pair.actual, pair.difference
    has_matrix = matching.actual.steps[activation.first_step].weights > 2 * activation.shape[-1]
    if not has_matrix and pair.size < _MIN_NORM_ROWS * activation.shape[-1]:
        return False
    model = matching.tolerance_model
    rounding = _MIN_GAIN_IN_EPSILONS * model.get_epsilon(pair)
    rounding += model.get_jitter_allowance(pair)[SCALE]
    chance = difference.rel_l2 * max(_MIN_EXPLAINED, _CHANCE_SIGMAS / math.sqrt(pair.size))
    inherited = _INPUT_GAIN_MARGIN * matching.input_errors[activation][SCALE]
    threshold = max(rounding, chance, model.get_quantisation_error(pair)) + inherited
    if not threshold < difference.errors[SCALE] < _MAX_GAIN:
        return False
    # A few massive channels can dominate the fitted factor. They do not move the median ratio.
    actual, expected = pair.read_float64()
    is_large = np.abs(expected) > np.median(np.abs(expected))
    return bool(abs(np.median(actual[is_large] / expected[is_large]) - 1) > threshold)


def has_scaled_channel(pair: Pair) -> bool:
    """Return whether one channel, on axis 1 or the last, is scaled while all the others agree."""
    errors = pair.difference.errors
    if not errors[UPPER_ROW] < errors[WORST_CHANNEL] < math.inf:
        return False
    sides = pair.read_float64()
    for axis in {1, sides[0].ndim - 1} if sides[0].ndim > 1 else ():
        actual, expected = (np.moveaxis(x, axis, 0).reshape(x.shape[axis], -1) for x in sides)
        if min(actual.shape) < _MIN_CHANNEL_LENGTH:
            continue
        residuals = np.linalg.norm(actual - expected, axis=1)
        second, worst = np.argsort(residuals)[-2:]
        gain = (actual[worst] @ expected[worst]) / (expected[worst] @ expected[worst])
        unexplained = np.linalg.norm(actual[worst] - gain * expected[worst])
        # The rounding error of a massive channel is the largest too, but not relative to its size.
        is_large = abs(gain - 1) > _MAX_GAIN
        if is_large and residuals[worst] > _CHANNEL_RATIO * max(residuals[second], unexplained):
            return True
    return False
