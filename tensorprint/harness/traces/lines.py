"""Pairing tensors line by line, where a line is one channel, one token or the like.

A port may reorder its channels or tokens, fuse projections in any pattern, or fold a gain into each
channel. Its tensor then matches nothing as a whole, but each line still correlates with one of the
reference's.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorprint.dtypes import Array
from tensorprint.harness.traces.activation import Activation, to_real_float64
from tensorprint.harness.traces.search import Pair
from tensorprint.sources.base import ArraySource

MIN_LINE_LENGTH = 6  # A gain and an offset fit a shorter line by chance.
_SAMPLED_LENGTH = 64  # This many values of a line tell it from the others.
_PROBES = 24  # lines, which choose the axes and the tensors that are then searched in full
_MAX_LINES = 2**14  # These two bound the work and the size of a matrix of correlations.
_LINES_PER_CHUNK = 256
_MAX_AXES = 5
_CACHED_SAMPLES = 256  # The sample of a large tensor takes 8 MiB.
_MAX_UNEXPLAINED = 0.5  # Related lines share at least half of their variance.
_CHANCE_MARGIN = 4  # They also fit this many times better than the best of as many random lines.
# Of lines that correlate equally, as before and after a batch norm, this favours the nearer.
_DISTANCE_WEIGHT = 1e-3


class Lines(NamedTuple):
    """An activation as a matrix. Each row is a line, which runs along `axes` in that order."""

    activation: Activation
    axes: tuple[int, ...]
    length: int

    def arrange(self, values: Array) -> Array:
        """Return a view of `values`, which has the activation's shape, with `axes` last."""
        return np.moveaxis(values, self.axes, range(-len(self.axes), 0))

    def read(self) -> Array:
        return self.arrange(self.activation.array).reshape(-1, self.length)


class _Sample(NamedTuple):
    """Some values of each line, as a mean, a spread, and a direction of length 1."""

    means: Array
    spreads: Array
    directions: Array


class LineSearch:
    """Rebuilds activations of the port from the most similar lines of the reference's."""

    def __init__(self) -> None:
        self._sample = functools.lru_cache(_CACHED_SAMPLES)(_sample_lines)

    def find(self, actual: Activation, candidates: Sequence[Activation]) -> Pair | None:
        """Pair `actual` with lines of `candidates`, put in its own order, if they resemble it."""
        trials = []
        for axes, length in _list_cuts(actual.shape, any_order=False).items():
            sources = [
                Lines(candidate, other_axes, length)
                for candidate in candidates
                for other_axes, other_length in _list_cuts(candidate.shape, any_order=True).items()
                if other_length == length
            ]
            if sources:
                trials.append(self._probe(Lines(actual, axes, length), sources))
        cost, lines, sources = min(trials, key=lambda trial: trial[0], default=(1, None, []))
        if lines is None or cost >= 1:
            return None
        nearest = _find_nearest(self._sample(lines), self._pool(sources))[0]
        if np.unique(nearest).size <= len(nearest) / 2:
            return None
        values = np.empty(actual.shape)
        target = lines.arrange(values)
        pool = np.concatenate([to_real_float64(source.read()) for source in sources])
        target[...] = pool[nearest].reshape(target.shape)
        name = " | ".join(dict.fromkeys(source.activation.name for source in sources))
        expected = Activation(name, ArraySource(values), None, sources[0].activation.index)
        expected.first_step = sources[0].activation.first_step
        return Pair(
            actual,
            expected,
            distance=0,
            line_axes=lines.axes,
            line_order=tuple(nearest.tolist()),
            sources=tuple(source.activation for source in sources),
        )

    def _probe(self, lines: Lines, sources: list[Lines]) -> tuple[float, Lines, list[Lines]]:
        """Return how badly a few lines fit (1 is too badly), and the sources that they fit."""
        sample, pool = self._sample(lines), self._pool(sources)
        varying = np.flatnonzero(sample.spreads)
        chosen = varying[_choose(varying.size, _PROBES)]
        if not chosen.size:
            return 1, lines, []
        nearest, costs = _find_nearest(_Sample(*(part[chosen] for part in sample)), pool)
        chance = len(pool.means) ** (-2 / (pool.directions.shape[1] - 2))
        costs = costs / min(_MAX_UNEXPLAINED, chance / _CHANCE_MARGIN)
        ends = np.cumsum([len(self._sample(source).means) for source in sources])
        votes = Counter(np.searchsorted(ends, nearest[costs < 1], side="right").tolist())
        # Several tensors may be fused, but lines are never picked from more than it takes.
        winners: list[int] = []
        for index, _ in votes.most_common():
            if sum(sources[winner].activation.size for winner in winners) < lines.activation.size:
                winners.append(index)
        return float(np.minimum(costs, 2).mean()), lines, [sources[x] for x in sorted(winners)]

    def _pool(self, sources: list[Lines]) -> _Sample:
        return _Sample(*map(np.concatenate, zip(*map(self._sample, sources), strict=True)))


def fit_lines(actual: Array, expected: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    """Return the gain and the offset for each line that bring `actual` nearest to `expected`."""
    centred = actual - actual.mean(axes, keepdims=True)
    squares = (centred**2).sum(axes, keepdims=True)
    gains = np.where(squares > 0, (centred * expected).sum(axes, keepdims=True) / squares, 1)
    return gains, (expected - gains * actual).mean(axes, keepdims=True)


@functools.lru_cache(256)
def _list_cuts(shape: tuple[int, ...], *, any_order: bool) -> dict[tuple[int, ...], int]:
    """Return each way to cut a tensor into lines: the axes of a line, and its length."""
    long_axes = [axis for axis, length in enumerate(shape) if length > 1]
    choose = itertools.permutations if any_order else itertools.combinations
    counts = range(1, len(long_axes)) if len(long_axes) <= _MAX_AXES else ()
    shortest = max(MIN_LINE_LENGTH, math.prod(shape) / _MAX_LINES)
    return {
        axes: length
        for count in counts
        for axes in choose(long_axes, count)
        if (length := math.prod(shape[axis] for axis in axes)) >= shortest
    }


@functools.lru_cache(256)
def _choose(count: int, limit: int) -> Array:
    """Return up to `limit` indices below `count`, which are random but the same each time."""
    return np.random.default_rng(0).choice(count, min(count, limit), replace=False)


def _sample_lines(lines: Lines) -> _Sample:
    positions = _choose(lines.length, _SAMPLED_LENGTH)
    indices = np.unravel_index(positions, [lines.activation.shape[axis] for axis in lines.axes])
    picked = np.moveaxis(lines.activation.array, lines.axes, range(len(lines.axes)))[indices]
    values = to_real_float64(picked.reshape(len(positions), -1).T)
    values[~np.isfinite(values)] = 0
    centred = values - values.mean(1, keepdims=True)
    spreads = np.linalg.norm(centred, axis=1)
    directions = centred / np.where(spreads > 0, spreads, 1)[:, None]
    return _Sample(values.sum(1) / math.sqrt(len(positions)), spreads, directions)


def _find_nearest(lines: _Sample, pool: _Sample) -> tuple[Array, Array]:
    """Return the index of each line's best fit in `pool`, and the share of variance that is left."""
    nearest, costs = [], []
    for start in range(0, len(lines.means), _LINES_PER_CHUNK):
        means, spreads, directions = (part[start : start + _LINES_PER_CHUNK] for part in lines)
        correlations = directions @ pool.directions.T
        unexplained = 1 - correlations**2
        # Only the lines that correlate about best are told apart by their distance.
        rows, columns = np.nonzero(
            unexplained <= unexplained.min(1, keepdims=True) + 2 * _DISTANCE_WEIGHT
        )
        products = spreads[rows] * pool.spreads[columns] * correlations[rows, columns]
        products += means[rows] * pool.means[columns]
        squares = (spreads**2 + means**2)[rows] + (pool.spreads**2 + pool.means**2)[columns]
        distances = np.sqrt(np.abs(1 - 2 * products / (squares + 1e-300)))
        unexplained[rows, columns] += _DISTANCE_WEIGHT * distances
        nearest.append(unexplained.argmin(1))
        costs.append(unexplained.min(1))
    return np.concatenate(nearest), np.concatenate(costs)
