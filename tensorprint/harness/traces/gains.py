"""Errors that are as small as 16-bit rounding, but too regular to be rounding.

Rounding moves elements up and down at random. It neither scales a whole tensor nor one channel.
"""

from __future__ import annotations

import itertools
import math

import numpy as np

from tensorprint import dtypes
from tensorprint.harness.traces.difference import (
    MEDIAN_ROW,
    SCALE,
    UPPER_ROW,
    WORST_CHANNEL,
    WORST_ROW,
)
from tensorprint.harness.traces.matching import Matching
from tensorprint.harness.traces.search import Pair

# A rounded constant scales a tensor by up to half an epsilon. A gain has to be more than that.
_MIN_GAIN_IN_EPSILONS = 0.65
MIN_BFLOAT16_GAIN = _MIN_GAIN_IN_EPSILONS * dtypes.FLOAT_FORMATS["bfloat16"].epsilon
# A port may fold in a larger factor on purpose, such as the scale of attention.
MAX_SLIGHT_GAIN = 0.05
_MIN_EXPLAINED = 1 / 3  # A gain has to explain this share of the error.
# The median of n draws errs by 1.85 median deviations over sqrt(n). This is four times that.
_CHANCE_SPREADS = 7.4
_MIN_CHANNELS = 8  # Fewer do not show their spread.
# A norm rounds one factor for each row, so with few rows its rounding looks like a gain.
_MIN_NORM_ROWS = 8
_CHANNEL_RATIO = 3  # A wrong channel errs this many times more than any other.


def has_slight_gain(matching: Matching, pair: Pair) -> bool:
    """Return whether the step that produced `pair.actual` scales it by a few percent or less."""
    activation, difference = pair.actual, pair.difference
    has_matrix = matching.actual.steps[activation.first_step].weights > 2 * activation.shape[-1]
    if not has_matrix and pair.size < _MIN_NORM_ROWS * activation.shape[-1]:
        return False
    model = matching.tolerance_model
    if model.noise.allows_rare_gains and model.may_only_magnify(pair):
        return False
    threshold = max(
        MIN_BFLOAT16_GAIN,
        _MIN_GAIN_IN_EPSILONS * model.get_epsilon(pair),
        _MIN_EXPLAINED * difference.rel_l2,
        model.get_quantisation_error(pair),
    )
    if not threshold < difference.errors[SCALE] < MAX_SLIGHT_GAIN:
        return False
    source_pairs = _get_source(matching, pair)
    # A layer passes on the gain of its input. Over few tokens, any error may come out as a gain.
    tokens = activation.size / activation.shape[-1]
    inherited = max(
        (x.difference.errors[SCALE] + 2 * x.difference.rel_l2 / tokens for x in source_pairs),
        default=0,
    )
    gain, chance = measure_gain(pair)
    return bool(gain > max(threshold, chance) + inherited)


def is_mostly_gain(pair: Pair) -> bool:
    """Return whether one factor on all channels explains most of the typical row's error."""
    gain, chance = measure_gain(pair)
    # Attention scales each token by chance, when it moves weight to or from a sink.
    has_many_tokens = pair.size >= _MIN_NORM_ROWS * pair.actual.shape[-1]
    return has_many_tokens and bool(
        gain > max(chance, (1 - _MIN_EXPLAINED) * pair.difference.errors[MEDIAN_ROW])
    )


def _get_source(matching: Matching, pair: Pair) -> list[Pair]:
    """Return the match of a layer's input, or else of the last tensor before it that has one."""
    earlier = reversed(matching.actual.activations[: pair.actual.index])
    sources = itertools.chain(matching.actual.get_inputs(pair.actual.first_step), earlier)
    return next(filter(None, map(matching.matches.get, sources)), [])


def measure_gain(pair: Pair) -> tuple[float, float]:
    """Return how far the median channel's gain is from 1, and how far chance may move it.

    Each token and each channel counts once, since the error of a massive one is a single draw.
    """
    actual, expected = np.atleast_2d(*pair.read_float64())
    # The channels lie on axis 1 or the last: the one along which the means differ more.
    matrices = [
        [np.moveaxis(x, axis, -1).reshape(-1, x.shape[axis]) for x in (actual, expected)]
        for axis in (1, -1)
    ]
    actual, expected = min(matrices, key=lambda sides: sides[1].var(0).mean())
    token_squares = (expected**2).sum(1, keepdims=True)
    weighted = expected / np.maximum(token_squares, np.median(token_squares) or 1)
    products, squares = (actual * weighted).sum(0), (expected * weighted).sum(0)
    gains = products[squares > 0] / squares[squares > 0]
    if gains.size < _MIN_CHANNELS:
        return 0, math.inf
    median = np.median(gains)
    spread = np.median(np.abs(gains - median))
    return float(abs(median - 1)), float(_CHANCE_SPREADS * spread / math.sqrt(gains.size))


def has_wrong_channel(matching: Matching, pair: Pair) -> bool:
    """Return whether one channel, on axis 1 or the last, is off while all the others agree."""
    errors = pair.difference.errors
    # Two lines take the same source if the reference simply lacks one of them.
    lacks_a_source = len(set(pair.line_order)) < len(pair.line_order)
    if lacks_a_source or not errors[UPPER_ROW] < errors[WORST_CHANNEL] < math.inf:
        return False
    # One token or channel that is off in the input may be up to twice as far off here.
    inherited = max(
        (
            x.difference.errors[[WORST_ROW, WORST_CHANNEL]].max()
            for x in _get_source(matching, pair)
        ),
        default=0,
    )
    sides = pair.read_float64()
    for axis in {1, sides[0].ndim - 1} if sides[0].ndim > 1 else ():
        actual, expected = (np.moveaxis(x, axis, 0).reshape(x.shape[axis], -1) for x in sides)
        if min(actual.shape) < _MIN_CHANNELS:
            continue
        residuals, norms = (np.linalg.norm(x, axis=1) for x in (actual - expected, expected))
        second, worst = np.argsort(residuals)[-2:]
        # The rounding error of a massive channel is the largest too, but not relative to its size.
        is_large = residuals[worst] > max(MAX_SLIGHT_GAIN, 2 * inherited) * norms[worst]
        others_agree = np.median(residuals) < MAX_SLIGHT_GAIN * np.median(norms)
        if is_large and others_agree and residuals[worst] > _CHANNEL_RATIO * residuals[second]:
            return True
    return False
