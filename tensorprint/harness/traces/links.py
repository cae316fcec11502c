"""Finding a value's counterpart in the other run, and measuring how far apart the two are."""

from __future__ import annotations

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorprint import nditer
from tensorprint.comparison.by_value.aspects import WHOLE, Aspect, pieces, reorderings
from tensorprint.dtypes import Array
from tensorprint.harness.traces.values import SAMPLE, Flow, Value, comparable, unmasked
from tensorprint.nditer import Shape

_NEAR = 0.5  # Samples further apart than this share of their size differ by more than rounding,
UNRELATED = 0.9  # and past this they have nothing in common.
_CHANCE = 8  # Unrelated samples of n values can correlate by a few over n, once squared.
_WINDOW = 24  # values on each side of the last counterpart that may be fused with this one
_LEAST_ROW = 32  # elements: over fewer, the error of a row is mostly chance
_NEGLIGIBLE = 0.2  # of the usual row: a ReLU may leave or take so much
_LEAST_MAP = 2**15  # elements: among its thousand rows, the worst is mostly chance
_LEAST_COLUMN = 6  # rows, by which a column is told from the others
_UPPER = 0.9  # the share of rows that keep to the upper level
_TRIED = 2  # of the nearest samples get an exact look


class Error(NamedTuple):
    """Relative, for each row. A row far smaller than the others is measured against theirs."""

    usual: float  # the median
    upper: float  # the level that all but a few rows keep to
    worst: float
    overall: float
    rows: Array

    @classmethod
    def of(cls, rows: Array, overall: float) -> Error:
        ranked = np.sort(rows).tolist()
        last = len(ranked) - 1
        return cls(ranked[last // 2], ranked[int(last * _UPPER)], ranked[last], overall, rows)


class Link(NamedTuple):
    actual: Value
    actual_view: Aspect
    expected: Value
    expected_view: Aspect
    distance: float = math.inf  # of their samples

    def arrays(self) -> tuple[Array, Array]:
        """In the shape of actual, or of its part."""
        own = self.actual_view._replace(order=None).of(self.actual.array)
        theirs = self.expected_view.of(self.expected.array).reshape(
            self.actual_view.shape_of(self.actual.shape)
        )
        return own, theirs if self.actual_view.order is None else theirs.transpose(
            np.argsort(self.actual_view.order)
        )

    @property
    def size(self) -> int:
        return math.prod(self.actual_view.shape_of(self.actual.shape))

    def error(self) -> Error:
        return self._error_of(*unmasked(*map(comparable, self.arrays())))

    def error_by_columns(self) -> Error | None:
        """With each of some columns against its nearest; None with too few rows to tell one by."""
        actual, expected = (
            comparable(each).reshape(-1, each.shape[-1])[:SAMPLE] for each in self.arrays()
        )
        if len(actual) < _LEAST_COLUMN:
            return None
        actual = actual[:, nditer.scattered(actual.shape[1], SAMPLE)]
        nearest = ((expected**2).sum(0) - 2 * actual.T @ expected).argmin(1)
        return self._error_of(actual, expected[:, nearest])

    def error_by_sorted_rows(self) -> Error:
        return self._error_of(*(np.sort(comparable(each)) for each in self.arrays()))

    def is_rotary(self, allowed: float) -> bool:
        """Whether one is the other with a rotary embedding: each row has its length, and position 0
        its values."""
        actual, expected = (comparable(each).reshape(-1, each.shape[-1]) for each in self.arrays())
        lengths = [np.linalg.norm(each, axis=1) for each in (actual, expected)]
        gaps = np.stack(
            [np.abs(lengths[0] - lengths[1]), np.linalg.norm(actual - expected, axis=1)]
        )
        keeps_length, keeps_values = gaps <= allowed * lengths[1]
        return bool(
            keeps_length.all()
            and keeps_values[0]
            and (gaps[1] > 2 * allowed * lengths[1]).mean() > 1 / 2
        )

    @staticmethod
    def _error_of(actual: Array, expected: Array) -> Error:
        width = next(
            (n for n in itertools.accumulate(actual.shape[::-1], operator.mul) if n >= _LEAST_ROW),
            actual.size,
        )
        scale = np.abs(expected).max() or 1  # So that no square overflows.
        gaps, sizes = (
            np.linalg.norm((each / scale).reshape(-1, width), axis=1)
            for each in (actual - expected, expected)
        )
        # A few massive tokens would raise the mean; in a sparse feature map the median is nothing.
        usual = max(np.median(sizes), sizes.mean() * is_feature_map(actual.shape)) or sizes.mean()
        rows = np.where(gaps, gaps / np.maximum(sizes, usual), 0)
        rows[np.isnan(rows)] = np.inf
        # A row that is lost altogether counts in full, unless it is next to nothing.
        rows = np.where((gaps >= sizes) & (sizes > _NEGLIGIBLE * usual), np.maximum(rows, 1), rows)
        overall = np.linalg.norm(gaps) / np.linalg.norm(sizes) if gaps.any() else 0
        return Error.of(rows, math.inf if np.isnan(overall) else float(overall))


class Finder:
    """Over the values of the expected run."""

    def __init__(self, expected: Flow) -> None:
        self._expected = expected
        self._by_size: dict[int, list[Value]] = defaultdict(list)
        for value in expected.values:
            self._by_size[value.size].append(value)
        self._tables: dict[tuple[int, bool], tuple[list[tuple[Value, Aspect]], Array]] = {}

    def alike(self, value: Value) -> list[Link]:
        """With the same elements in the same order; one of the same name first."""
        namesakes = (each for each in self._expected.named(value.names) if each.size == value.size)
        hinted = [
            Link(value, WHOLE, each, WHOLE, _distance(value.sample(WHOLE), each.sample(WHOLE)))
            for each in namesakes
        ]
        return [*hinted[:1], *self._nearest(value, [WHOLE], is_reordered=False)]

    def reordered(self, value: Value) -> list[Link]:
        links = self._nearest(value, reorderings(value.shape), is_reordered=False)
        return sorted(
            links + self._nearest(value, [WHOLE], is_reordered=True), key=lambda link: link.distance
        )[:_TRIED]

    def fused(self, value: Value, last: int, interleaved: bool) -> list[Link]:
        """With one side a part of the other, for each part that has a near one."""
        found: dict[Aspect, Link] = {}
        reach = _WINDOW // 3 if interleaved else _WINDOW
        for other in self._expected.values[max(last - reach, 0) : last + reach]:
            large, small = (value, other) if value.size > other.size else (other, value)
            if small.is_plain or small.size < SAMPLE // 4:
                continue
            if not (parts := pieces(large.shape, small.size, interleaved=interleaved)):
                continue
            orders = (WHOLE, *reorderings(small.shape))
            distances = _distances(large.samples(parts), small.samples(orders))
            for i, j in np.argwhere(distances < _NEAR):
                distance = _distance(large.sample(parts[i]), small.sample(orders[j]))
                ours, theirs = (parts[i], orders[j]) if large is value else (orders[j], parts[i])
                key = ours._replace(order=None)
                if key not in found or distance < found[key].distance:
                    found[key] = Link(value, ours, other, theirs, distance)
        return sorted(found.values(), key=lambda link: link.distance)

    def _nearest(self, value: Value, views: Sequence[Aspect], *, is_reordered: bool) -> list[Link]:
        if (key := (value.size, is_reordered)) not in self._tables:
            others = self._by_size[value.size]
            entries = [
                (each, view)
                for each in others
                for view in (reorderings(each.shape) if is_reordered else [WHOLE])
            ]
            self._tables[key] = entries, np.array([each.sample(view) for each, view in entries])
        entries, table = self._tables[key]
        if not (entries and views):
            return []
        ours = value.samples(views)
        rough = _distances(ours, table)
        best = np.argpartition(rough, min(_TRIED, rough.size) - 1, axis=None)[:_TRIED]
        pairs = zip(*np.unravel_index(np.sort(best), rough.shape), strict=True)
        links = [
            Link(value, views[i], entries[j][0], entries[j][1], _distance(ours[i], table[j]))
            for i, j in pairs
        ]
        return sorted(
            (link for link in links if link.distance < _NEAR), key=lambda link: link.distance
        )


def is_feature_map(shape: Shape) -> bool:
    return len(shape) >= 4 and math.prod(shape) >= _LEAST_MAP


def nearest_view(value: Value, part: Aspect, other: Value, other_part: Aspect) -> Link:
    """Of two parts of one size, in the order of axes that suits them best; as they lie if none does."""
    ways = [
        (part, other_part),
        *(
            (part._replace(order=v.order), other_part)
            for v in reorderings(part.shape_of(value.shape))
        ),
    ]
    ways += [
        (part, other_part._replace(order=v.order))
        for v in reorderings(other_part.shape_of(other.shape))
    ]
    links = [
        Link(value, ours, other, theirs, _unlikeness(value.sample(ours), other.sample(theirs)))
        for ours, theirs in ways
    ]
    best = min(links, key=lambda link: link.distance)
    return best if best.distance < UNRELATED else links[0]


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
    """The same whatever their scales and offsets, and more for a sample so small that chance could do it."""
    left, right = (each - each.mean() for each in (left, right))
    scale = math.sqrt(float(left @ left) * float(right @ right))
    return (
        math.sqrt(max(2 - 2 * abs(float(left @ right)) / scale, 0) + _CHANCE / left.size)
        if scale
        else math.sqrt(2)
    )
