"""Finding, by a sample of its values, the tensor of the other run that an activation may be."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tensorprint.comparison.by_value.views import WHOLE, View, axis_permutations, fused_slices
from tensorprint.dtypes import Array
from tensorprint.harness.traces.difference import Difference, measure
from tensorprint.harness.traces.graph import SAMPLE, Activation, Graph, to_real

_NEAR = 0.5  # Samples further apart than this share of their size differ by more than rounding,
UNRELATED = 0.9  # and past this they have nothing in common.
_CHANCE = 8  # Unrelated samples of n values can correlate by a few over n, once squared.
_WINDOW = 24  # activations on each side of the last match that may be fused with this one
_TRIED = 2  # of the nearest samples get an exact look


@dataclass(frozen=True)
class Link:
    """An activation of each run, or a part of one, each in some order of its axes."""

    actual: Activation
    expected: Activation
    actual_view: View = WHOLE
    expected_view: View = WHOLE
    distance: float = math.inf  # of their samples

    @property
    def size(self) -> int:
        return math.prod(self.actual_view.result_shape(self.actual.shape))

    def arrays(self) -> tuple[Array, Array]:
        """In the shape of actual, or of its part."""
        order = self.actual_view.order
        own = self.actual_view._replace(order=None).apply(self.actual.array)
        theirs = self.expected_view.apply(self.expected.array).reshape(
            self.actual_view.result_shape(self.actual.shape)
        )
        return own, theirs if order is None else theirs.transpose(np.argsort(order))

    @functools.cached_property
    def difference(self) -> Difference:
        actual, expected = self.arrays()
        if (
            self.actual.format is None
            and self.expected.format is None
            and not np.array_equal(actual, expected)
        ):
            return Difference(np.ones(5), float(np.mean(actual != expected)))
        return measure(to_real(actual), to_real(expected))


class Finder:
    """Over the activations of the expected run."""

    def __init__(self, expected: Graph) -> None:
        self._expected = expected
        self._by_size: dict[int, list[Activation]] = defaultdict(list)
        for activation in expected.activations:
            self._by_size[activation.size].append(activation)
        self._tables: dict[tuple[int, bool], tuple[list[tuple[Activation, View]], Array]] = {}

    def find_namesake(self, ours: Activation) -> list[Link]:
        namesakes = [x for x in self._expected.named(ours.names) if x.size == ours.size][:1]
        links = (
            Link(ours, x, distance=_distance(ours.sample(WHOLE), x.sample(WHOLE)))
            for x in namesakes
        )
        return [link for link in links if link.distance < _NEAR]

    def find_alike(self, ours: Activation) -> list[Link]:
        """With the same elements in the same order."""
        return self._nearest(ours, [WHOLE], is_reordered=False)

    def find_reordered(self, ours: Activation) -> list[Link]:
        links = self._nearest(ours, axis_permutations(ours.shape), is_reordered=False)
        links += self._nearest(ours, [WHOLE], is_reordered=True)
        return sorted(links, key=lambda link: link.distance)[:_TRIED]

    def find_fused(self, ours: Activation, last: int, interleaved: bool) -> list[Link]:
        """With one side a part of the other, for each part that has a near one."""
        links: dict[View, Link] = {}
        reach = _WINDOW // 3 if interleaved else _WINDOW
        for other in self._expected.activations[max(last - reach, 0) : last + reach]:
            large, small = (ours, other) if ours.size > other.size else (other, ours)
            parts = fused_slices(large.shape, small.size, interleaved=interleaved)
            if small.is_trivial or small.size < SAMPLE // 4 or not parts:
                continue
            orders = (WHOLE, *axis_permutations(small.shape))
            for i, j in np.argwhere(
                _distances(_samples(large, parts), _samples(small, orders)) < _NEAR
            ):
                distance = _distance(large.sample(parts[i]), small.sample(orders[j]))
                own, theirs = (parts[i], orders[j]) if large is ours else (orders[j], parts[i])
                key = own._replace(order=None)
                if key not in links or distance < links[key].distance:
                    links[key] = Link(ours, other, own, theirs, distance)
        return sorted(links.values(), key=lambda link: link.distance)

    def _nearest(
        self, ours: Activation, views: Sequence[View], *, is_reordered: bool
    ) -> list[Link]:
        if (key := (ours.size, is_reordered)) not in self._tables:
            others = self._by_size[ours.size]
            entries = [
                (x, view)
                for x in others
                for view in (axis_permutations(x.shape) if is_reordered else [WHOLE])
            ]
            self._tables[key] = entries, np.array([x.sample(view) for x, view in entries])
        entries, table = self._tables[key]
        if not (entries and views):
            return []
        samples = _samples(ours, views)
        rough = _distances(samples, table)
        best = np.argpartition(rough, min(_TRIED, rough.size) - 1, axis=None)[:_TRIED]
        links = [
            Link(ours, entries[j][0], views[i], entries[j][1], _distance(samples[i], table[j]))
            for i, j in zip(*np.unravel_index(np.sort(best), rough.shape), strict=True)
        ]
        return sorted(
            (link for link in links if link.distance < _NEAR), key=lambda link: link.distance
        )


def align(
    ours: Activation, other: Activation, part: View = WHOLE, other_part: View = WHOLE
) -> Link:
    """Two parts of one size, in the order of axes that suits them best; as they lie if none does."""
    ways = [(part, other_part)]
    ways += [
        (part._replace(order=v.order), other_part)
        for v in axis_permutations(part.result_shape(ours.shape))
    ]
    ways += [
        (part, other_part._replace(order=v.order))
        for v in axis_permutations(other_part.result_shape(other.shape))
    ]
    links = [Link(ours, other, a, b, _unlikeness(ours.sample(a), other.sample(b))) for a, b in ways]
    best = min(links, key=lambda link: link.distance)
    return best if best.distance < UNRELATED else links[0]


def _samples(activation: Activation, views: Iterable[View]) -> Array:
    return np.array([activation.sample(view) for view in views])


def _distance(left: Array, right: Array) -> float:
    """0 for the same values, and about 1.4 for unrelated ones."""
    gap = left - right
    return math.sqrt(float(gap @ gap) / (max(float(left @ left), float(right @ right)) or 1))


def _distances(left: Array, right: Array) -> Array:
    """`_distance` of each row to each, too roughly to rank the nearest."""
    ours, theirs = np.vecdot(left, left)[:, None], np.vecdot(right, right)
    squares = np.maximum(ours - 2 * left @ right.T + theirs, 0)
    return np.asarray(np.sqrt(squares / np.maximum(np.maximum(ours, theirs), 1e-300)))


def _unlikeness(left: Array, right: Array) -> float:
    """The same whatever their scales and offsets; more for a sample so small that chance could do it."""
    left, right = left - left.mean(), right - right.mean()
    scale = math.sqrt(float(left @ left) * float(right @ right))
    correlation = abs(float(left @ right)) / scale if scale else 0
    return math.sqrt(max(2 - 2 * correlation, 0) + _CHANCE / left.size)
