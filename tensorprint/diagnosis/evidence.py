"""What detectors work from: the wrong elements, the right ones, and a budget of further reads."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tensorprint import dtypes, nditer
from tensorprint.comparison.criteria import Job, Judge
from tensorprint.comparison.locations import Points
from tensorprint.comparison.measure import Measurement
from tensorprint.comparison.outcome import Outcome, spread_positions
from tensorprint.comparison.pair import Pair
from tensorprint.comparison.rules import Bitwise, Tolerance
from tensorprint.dtypes import Array
from tensorprint.nditer import Shape
from tensorprint.sources.base import ArraySource, Source

EXHAUSTIVE_SIZE = 2**17  # Up to here, a claim is verified on every element.
_IN_MEMORY_BYTES = 2**23  # A lazy tensor up to this size is read once, not piecemeal.
_LEAST_BUDGET = 2**28
NEARLY_ALL = 0.95
SIGNIFICANT = 9.0  # A pattern must be e^9 (about 8000) times less likely by chance than not.


class OverBudgetError(Exception):
    """Checking this would read a lazy tensor many times over."""


class Claim(NamedTuple):
    kind: str
    statement: str
    explained: Array  # over `Evidence.wrong`
    is_local: bool = False  # True if it does not hold for the elements that are right
    advice: str = ""
    exact_count: int | None = None  # of the mismatches that it explains, if that is known exactly
    is_sampled: bool = False  # True if only part of `Evidence.wrong` was checked


class Cloud:
    """Some elements, with their values as stored and as float64 or complex128 (`a` and `e`)."""

    def __init__(self, points: Points, shape: Shape) -> None:
        self.points, self.flat, self.size = points, points.flat, points.flat.size
        self._shape = shape
        self._thinned: dict[int, Cloud] = {}

    @cached_property
    def a(self) -> Array:
        return numbers(self.points.values[0])

    @cached_property
    def e(self) -> Array:
        return numbers(self.points.values[1])

    @cached_property
    def coordinates(self) -> list[Array]:
        return nditer.unravel_all(self.flat, self._shape)

    def subset(self, which: Array | slice) -> Cloud:
        return Cloud(self.points.subset(which), self._shape)

    def thinned(self, most: int) -> Cloud:
        if self.size > most and most not in self._thinned:
            self._thinned[most] = self.subset(nditer.scattered(self.size, most))
        return self._thinned.get(most, self)

    def joined(self, other: Cloud) -> Cloud:
        return Cloud(Points.joined([self.points, other.points]), self._shape)


def numbers(values: Array) -> Array:
    wide = dtypes.widen(values)
    return wide.astype(np.complex128 if wide.dtype.kind == "c" else np.float64)


def share(mask: Array) -> float:
    """The share that is true; of nothing, all."""
    return np.count_nonzero(mask) / mask.size if mask.size else 1.0


def commonest(values: Array) -> tuple[complex, int]:
    distinct, counts = np.unique(values, return_counts=True)
    return distinct[counts.argmax()].item(), int(counts.max())


class Reader:
    """Scattered reads of both sides, charged by what they cost each kind of source."""

    def __init__(self, job: Job) -> None:
        self._sources = [_held(source) for source in job.sources]
        self._budget = max(_LEAST_BUDGET, 4 * job.actual.size)

    def take(self, side: int, flat: Array) -> Array:
        source = self._sources[side]
        if not isinstance(source, ArraySource):
            cost = _cost(source, flat.ravel())
            if cost > self._budget:
                raise OverBudgetError
            self._budget -= cost
        return source.take(flat.ravel()).reshape(flat.shape)

    def points(self, flat: Array) -> Points:
        return Points(flat, tuple(self.take(side, flat) for side in range(len(self._sources))))

    def every_point(self) -> Points:
        """For small tensors, which are held in memory and so cost nothing more to read."""
        arrays = [np.asarray(each.read(nditer.whole(each.shape))).ravel() for each in self._sources]
        return Points(np.arange(arrays[0].size), tuple(arrays))


def _held(source: Source) -> Source:
    if isinstance(source, ArraySource) or source.size * source.dtype.itemsize > _IN_MEMORY_BYTES:
        return source
    return ArraySource(np.asarray(source.read(nditer.whole(source.shape))))


def _cost(source: Source, flat: Array) -> int:
    """In elements of a plain pass."""
    if source.random_access:
        return flat.size * 1024
    block = source.chunks or nditer.block_shape(source.shape, 2**16, [source.order])
    cells = np.stack(
        [c // n for c, n in zip(nditer.unravel_all(flat, source.shape), block, strict=True)]
    )
    return int(np.unique(cells, axis=1).shape[1]) * math.prod(block)


class Evidence:
    """The mismatches that are still to be explained, and the elements that are in order."""

    def __init__(self, job: Job, outcome: Outcome, measurement: Measurement) -> None:
        assert measurement.locations is not None and measurement.probes is not None
        self.shape, self.size, self.outcome = job.actual.shape, job.actual.size, outcome
        self.types = (dtypes.info(job.actual.dtype), dtypes.info(job.expected.dtype))
        self.reader = Reader(job)
        self.memo: dict[str, Any] = {}  # for what several detectors work out about `wrong`
        # A prediction is worked out in float64, so its bits mean nothing.
        self._judge = Judge(
            Tolerance(0, 0) if isinstance(job.judge.rule, Bitwise) else job.judge.rule, True
        )
        self.is_exhaustive = self.size <= EXHAUSTIVE_SIZE
        self.noise_level = 0.0  # as a share of the values' size, once it has been set aside
        self.total = float(outcome.mismatches)  # how many mismatches `wrong` stands for
        self.bounds: tuple[Array, Array] | None = (
            measurement.locations.low,
            measurement.locations.high,
        )
        if self.is_exhaustive:
            spread = self.reader.every_point()
        else:
            spread = measurement.probes.subset(np.argsort(measurement.probes.flat))
            spread = spread.subset(np.isin(spread.flat, spread_positions(self.size)))
        bad = job.judge.mismatches(spread.values)
        sample = measurement.locations.sample
        wrong = spread.subset(bad) if self.is_exhaustive else sample.subset(np.argsort(sample.flat))
        self.wrong, self.right = Cloud(wrong, self.shape), Cloud(spread.subset(~bad), self.shape)
        self.spread = Cloud(spread, self.shape).thinned(4096)  # a fair sample of everything

    def without(self, explained: Array, *, now_right: bool = False) -> Evidence:
        """What is left once some mismatches are accounted for."""
        rest = copy.copy(self)
        rest.wrong, rest.total = self.wrong.subset(~explained), self.total * share(~explained)
        rest.bounds, rest.memo = None, {}
        if now_right:
            rest.right = self.right.joined(self.wrong.subset(explained))
        rest.__dict__.pop("probes", None)
        return rest

    @property
    def long_axes(self) -> list[int]:
        return [axis for axis, length in enumerate(self.shape) if length > 1]

    @cached_property
    def finite_spread(self) -> Cloud:
        return self.spread.subset(np.isfinite(self.spread.a - self.spread.e))

    def is_local(self, holds: Array) -> bool:
        """Whether a claim fails on too many right elements, given where it `holds` among them."""
        # Weighed against the mismatches too: in sparse data, most right elements fit any claim.
        broken = (1 - share(holds)) * (self.size - self.total)
        return broken > (1 - NEARLY_ALL) * self.total

    @cached_property
    def probes(self) -> Cloud:
        """A dozen wrong elements to try guesses on. A common value would match anywhere."""
        some = self.wrong.thinned(256)
        telling = some.subset((some.a != commonest(some.a)[0]) & np.isfinite(some.a))
        return (telling if telling.size >= 3 else some).thinned(12)

    def cloud(self, flat: Array) -> Cloud:
        return Cloud(self.reader.points(flat), self.shape)

    def expected_at(self, flat: Array) -> Array:
        return self.reader.take(1, flat)

    def agrees(self, cloud: Cloud, predicted: Array, *, computed: bool = False) -> Array:
        """Where actual is close to a prediction: one value for each element, or rows of them.

        Close is by the comparison's own rule, or 50 times nearer than expected is: the noise on
        top of a bug may fail the rule by itself. `computed` allows for the bug's own rounding.
        """
        stored: Sequence[Array] = cloud.points.values
        if predicted.ndim > 1:
            stored = [np.broadcast_to(each, predicted.shape).ravel() for each in stored]
        pair = Pair(stored[0], predicted.ravel(), stored[2:], transient=True)
        close = ~self._judge(pair).bad.reshape(predicted.shape)
        layout = self.types[0].format
        if close.all():
            return close
        if layout is None:
            return close | (np.abs(cloud.a - predicted) <= 0.5) if computed else close
        residual, error = np.abs(cloud.a - numbers(predicted)), np.abs(cloud.a - cloud.e)
        slack = np.where(
            np.isfinite(error), np.minimum(error, np.abs(cloud.a) + self.typical_size) / 50, 0
        )
        if self.noise_level:
            slack = np.fmax(
                slack, self.noise_level * np.maximum(np.abs(cloud.a), self.typical_size)
            )
        if computed:
            rounding = 2 * layout.epsilon * np.maximum(np.abs(cloud.a), np.abs(cloud.e))
            slack = np.fmax(slack, np.minimum(rounding, error / 2))
        agreeing: Array = close | (residual <= slack)
        return agreeing

    @cached_property
    def typical_size(self) -> float:
        """The root mean square of expected's finite, non-zero values, less their top 1%."""
        sizes = np.abs(np.concatenate([self.spread.e, self.wrong.thinned(64).e]))
        sizes = np.sort(sizes[np.isfinite(sizes) & (sizes > 0)])
        sizes = sizes[: sizes.size - sizes.size // 100]
        return float(sizes[-1] * np.sqrt(np.mean((sizes / sizes[-1]) ** 2))) if sizes.size else 0.0

    def surprise(self, count: int, side: int = 1) -> float:
        """The log of the odds against `count` wrong values each matching some element of a side."""
        some = self.wrong.thinned(256)
        others = np.random.default_rng(0).integers(self.spread.size, size=(8, some.size))
        chance = share(self.agrees(some, self.spread.points.values[side][others]))
        # If most match anything, as nearly flat data does, no number of matches tells much.
        return -count * math.log(max(chance, 0.02)) if chance < 0.75 else 0.0
