"""Searching the reference's run for the tensors that resemble an activation, by sampled values."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from tensorprint.comparison.by_value.views import WHOLE, View, axis_permutations, fused_slices
from tensorprint.dtypes import Array
from tensorprint.harness.traces.activation import MIN_TELLING_SIZE, Activation, to_real_float64
from tensorprint.harness.traces.difference import ERROR_COUNT, Difference, measure_difference
from tensorprint.harness.traces.graph import Graph

# The distance between two samples is 0 for the same values, and about 1.4 for unrelated ones.
_MAX_CANDIDATE_DISTANCE = 0.5  # Samples further apart differ by more than rounding.
UNRELATED_DISTANCE = 0.9  # Samples further apart have nothing in common.
# The squared correlation of unrelated samples of n values can reach this number over n.
_CHANCE_CORRELATION = 8
# How many activations on each side of the last match are tried as parts of a fused tensor.
# Interleaved parts have many more layouts to try, so their window is smaller.
_FUSION_WINDOW = 24
_INTERLEAVED_WINDOW = 8
_MAX_CANDIDATES = 2  # Only this many of the nearest samples are compared in full.


@dataclass(frozen=True, eq=False)
class Pair:
    """An activation of the port (`actual`) and one of the reference (`expected`), to compare.

    Each side has a view, which selects a part of the activation and orders its axes.
    """

    actual: Activation
    expected: Activation
    actual_view: View = WHOLE
    expected_view: View = WHOLE
    distance: float = math.inf  # between the samples of the two views
    # For an expected side that `lines.py` put together: the axes of the actual side along which
    # the lines run, the index of each line's source line, and the activations that hold those.
    line_axes: tuple[int, ...] = ()
    line_order: tuple[int, ...] = ()
    sources: tuple[Activation, ...] = ()

    @property
    def size(self) -> int:
        return math.prod(self.actual_view.result_shape(self.actual.shape))

    @property
    def is_permuted(self) -> bool:
        """Whether the two sides have their axes in different orders."""
        return bool(self.actual_view.order or self.expected_view.order)

    @property
    def is_reordered(self) -> bool:
        """Whether the two sides have their lines in different orders."""
        return list(self.line_order) != sorted(self.line_order)

    def read_arrays(self) -> tuple[Array, Array]:
        """Return the values of both sides, laid out as the actual activation is."""
        order = self.actual_view.order
        actual = self.actual_view._replace(order=None).apply(self.actual.array)
        expected = self.expected_view.apply(self.expected.array)
        expected = expected.reshape(self.actual_view.result_shape(self.actual.shape))
        if order is not None:
            expected = expected.transpose(np.argsort(order))
        return actual, expected

    def read_float64(self) -> tuple[Array, Array]:
        actual, expected = self.read_arrays()
        return to_real_float64(actual), to_real_float64(expected)

    @property
    def is_integer(self) -> bool:
        return self.actual.format is None and self.expected.format is None

    @functools.cached_property
    def difference(self) -> Difference:
        """The errors of the actual side. For integers, `rel_l2` is the share that differ."""
        actual, expected = self.read_arrays()
        if self.is_integer and not np.array_equal(actual, expected):
            return Difference(np.ones(ERROR_COUNT), float(np.mean(actual != expected)))
        return measure_difference(to_real_float64(actual), to_real_float64(expected))


def sort_by_distance(pairs: Iterable[Pair]) -> list[Pair]:
    return sorted(pairs, key=lambda pair: pair.distance)


class CandidateSearch:
    """An index of the reference's activations. Each search returns the nearest pairs first."""

    def __init__(self, expected: Graph, activations: list[Activation]) -> None:
        self._expected = expected
        self._by_size: dict[int, list[Activation]] = defaultdict(list)
        for activation in activations:
            self._by_size[activation.size].append(activation)
        self._tables: dict[tuple[int, bool], tuple[list[tuple[Activation, View]], Array]] = {}

    def find_by_name(self, actual: Activation) -> list[Pair]:
        """Return the activation that has the same name and size, if its values are near."""
        for expected in self._expected.look_up(actual.names):
            if expected.size == actual.size:
                distance = _measure_distance(actual.sample(WHOLE), expected.sample(WHOLE))
                is_near = distance < _MAX_CANDIDATE_DISTANCE
                return [Pair(actual, expected, distance=distance)] if is_near else []
        return []

    def find_reshaped(self, actual: Activation) -> list[Pair]:
        """Return the activations that have about the same elements in the same order."""
        return self._find_nearest(actual, (WHOLE,), permute_expected=False)

    def find_permuted(self, actual: Activation) -> list[Pair]:
        """Return the activations that are near once the axes of one side are permuted."""
        pairs = self._find_nearest(actual, axis_permutations(actual.shape), permute_expected=False)
        # Either side's permutation may do. Keep this order, so that all layers get the same one.
        return pairs + self._find_nearest(actual, (WHOLE,), permute_expected=True)

    def find_fused(self, actual: Activation, *, around: int, interleaved: bool) -> list[Pair]:
        """Return pairs in which one side is a part of the other: the nearest for each actual part.

        Only the reference's activations near the index `around` are tried.
        """
        best_by_part: dict[View, Pair] = {}
        window = _INTERLEAVED_WINDOW if interleaved else _FUSION_WINDOW
        for expected in self._expected.activations[max(around - window, 0) : around + window]:
            for pair in _pair_with_parts(actual, expected, interleaved):
                part = pair.actual_view._replace(order=None)
                if part not in best_by_part or pair.distance < best_by_part[part].distance:
                    best_by_part[part] = pair
        return sort_by_distance(best_by_part.values())

    def _find_nearest(
        self, actual: Activation, views: tuple[View, ...], *, permute_expected: bool
    ) -> list[Pair]:
        """Return the nearest pairs between `views` of `actual` and activations of the same size."""
        entries, table = self._get_table(actual.size, permute_expected)
        if not entries or not views:
            return []
        samples = actual.sample_views(views)
        estimates = _estimate_distances(samples, table)
        count = min(_MAX_CANDIDATES, estimates.size)
        nearest = np.sort(np.argpartition(estimates, count - 1, axis=None)[:count])
        pairs = []
        for row, column in zip(*np.unravel_index(nearest, estimates.shape), strict=True):
            expected, expected_view = entries[column]
            distance = _measure_distance(samples[row], table[column])
            if distance < _MAX_CANDIDATE_DISTANCE:
                pairs.append(Pair(actual, expected, views[row], expected_view, distance))
        return sort_by_distance(pairs)

    def _get_table(
        self, size: int, is_permuted: bool
    ) -> tuple[list[tuple[Activation, View]], Array]:
        """Return the views of the reference's activations of `size`, and a matrix of their samples."""
        if (size, is_permuted) not in self._tables:
            entries = [
                (activation, view)
                for activation in self._by_size[size]
                for view in (axis_permutations(activation.shape) if is_permuted else [WHOLE])
            ]
            samples = np.array([activation.sample(view) for activation, view in entries])
            self._tables[size, is_permuted] = entries, samples
        return self._tables[size, is_permuted]


def _pair_with_parts(actual: Activation, expected: Activation, interleaved: bool) -> list[Pair]:
    """Return the near pairs between the smaller activation and the parts of the larger one."""
    large, small = (actual, expected) if actual.size > expected.size else (expected, actual)
    parts = fused_slices(large.shape, small.size, interleaved=interleaved)
    if small.is_trivial or small.size < MIN_TELLING_SIZE or not parts:
        return []
    orders = (WHOLE, *axis_permutations(small.shape))
    part_samples, order_samples = large.sample_views(parts), small.sample_views(orders)
    estimates = _estimate_distances(part_samples, order_samples)
    pairs = []
    for row, column in np.argwhere(estimates < _MAX_CANDIDATE_DISTANCE):
        part, order = parts[row], orders[column]
        distance = _measure_distance(part_samples[row], order_samples[column])
        actual_view, expected_view = (part, order) if large is actual else (order, part)
        pairs.append(Pair(actual, expected, actual_view, expected_view, distance))
    return pairs


def align_axes(actual: Activation, expected: Activation) -> Pair:
    """Pair two activations of equal size, in the order of axes in which they correlate best.

    If they correlate in no order, they are paired in the order that they have.
    """
    views = [(view, WHOLE) for view in (WHOLE, *axis_permutations(actual.shape))]
    views += [(WHOLE, view) for view in axis_permutations(expected.shape)]
    pairs = []
    for actual_view, expected_view in views:
        distance = _measure_decorrelation(
            actual.sample(actual_view), expected.sample(expected_view)
        )
        pairs.append(Pair(actual, expected, actual_view, expected_view, distance))
    best = min(pairs, key=lambda pair: pair.distance)
    return best if best.distance < UNRELATED_DISTANCE else pairs[0]


def _measure_distance(left: Array, right: Array) -> float:
    """Return the L2 distance between two samples, relative to the larger norm."""
    residual = left - right
    larger_square = max(float(left @ left), float(right @ right)) or 1
    return math.sqrt(float(residual @ residual) / larger_square)


def _estimate_distances(left: Array, right: Array) -> Array:
    """Return the distance from each row of `left` to each row of `right`.

    Cancellation makes the smallest distances too rough to rank.
    """
    left_squares, right_squares = np.vecdot(left, left)[:, None], np.vecdot(right, right)
    squares = np.maximum(left_squares - 2 * left @ right.T + right_squares, 0)
    larger_squares = np.maximum(np.maximum(left_squares, right_squares), 1e-300)
    return np.asarray(np.sqrt(squares / larger_squares))


def _measure_decorrelation(left: Array, right: Array) -> float:
    """Return a distance that ignores scale and offset. A small sample gets a penalty for chance."""
    left, right = left - left.mean(), right - right.mean()
    norms = math.sqrt(float(left @ left) * float(right @ right))
    correlation = abs(float(left @ right)) / norms if norms else 0
    return math.sqrt(max(2 - 2 * correlation, 0) + _CHANCE_CORRELATION / left.size)
