"""What detectors work from: the wrong elements, the right ones, and how to test a prediction."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from tensorprint import dtypes, nditer
from tensorprint.comparison.block_diff import BlockDiff
from tensorprint.comparison.comparators import WithinTolerance
from tensorprint.comparison.examine import sample_positions
from tensorprint.comparison.measure import DiffStats
from tensorprint.comparison.options import TensorPair
from tensorprint.comparison.result import TensorResult
from tensorprint.comparison.tolerance import ToleranceFormula
from tensorprint.diagnosis.reader import EXHAUSTIVE_SIZE, Reader
from tensorprint.diagnosis.sample import Sample, commonest, numbers, share
from tensorprint.dtypes import Array

NEARLY_ALL = 0.95  # The rest may be a second, rare fault, or the tail of the noise.
MOST = 0.7  # A guess that suits this share of a few elements is worth verifying.
SIGNIFICANT = 9.0  # A pattern must be e^9 (about 8000) times less likely by chance than not.
FEWEST_MISMATCHES = 3  # Any two can be fitted.
GLANCE = 256  # A sample this large gives a share to within a few percent,
FAIR_SAMPLE = 4096  # and this one to within one.
LEAST_CHANCE = 0.02  # A sample cannot vouch for a smaller one.

_PROBES = 12  # Few enough to try thousands of guesses on, and too many to suit one by chance.
_FAR_NEARER = 50  # times nearer to a prediction than to expected: that bears the prediction out
_NEARER = 4  # And if it is only this much nearer, that still does not contradict it.
_MATCHES_ANYTHING = 0.75  # as nearly flat data does, where no number of matches tells much
_SHUFFLES = 8  # random partners for each element, to estimate the chance of a match
_Worked = TypeVar("_Worked")


class Evidence:
    """The mismatches that are still to be explained, and the elements that are in order."""

    def __init__(
        self, tensor_pair: TensorPair, outcome: TensorResult, measurement: DiffStats
    ) -> None:
        located, probed = measurement.locations, measurement.probes
        assert located is not None and probed is not None
        self.shape, self.size, self.outcome = (
            tensor_pair.actual.shape,
            tensor_pair.actual.size,
            outcome,
        )
        self.types = (
            dtypes.info(tensor_pair.actual.dtype),
            dtypes.info(tensor_pair.expected.dtype),
        )
        self.printings = (tensor_pair.actual.printing, tensor_pair.expected.printing)
        self.reader, self.judge = Reader(tensor_pair), tensor_pair.judge.for_predictions()
        self._memo: dict[Any, Any] = {}
        self.is_exhaustive = self.size <= EXHAUSTIVE_SIZE
        self.noise_level = 0.0  # as a share of the values' size, once it has been set aside
        self.total = float(outcome.mismatches)  # how many mismatches `wrong` stands for
        self.bounds: tuple[Array, Array] | None = (located.low, located.high)
        if self.is_exhaustive:
            known = self.reader.every_point()
        else:
            known = probed.subset(np.argsort(probed.flat))
            known = known.subset(np.isin(known.flat, sample_positions(self.size)))
        bad, sample = tensor_pair.judge.mismatches(known.values), located.sample
        wrong = known.subset(bad) if self.is_exhaustive else sample.subset(np.argsort(sample.flat))
        self.wrong, self.right = Sample(wrong, self.shape), Sample(known.subset(~bad), self.shape)
        self.known = Sample(known, self.shape)  # every element, or a fair sample of them
        self.spread = self.known.thinned(FAIR_SAMPLE)

    def without(self, explained: Array, *, now_right: bool = False) -> Evidence:
        """What is left once some mismatches are accounted for."""
        right = self.right.joined(self.wrong.subset(explained)) if now_right else self.right
        return self._with(self.wrong.subset(~explained), right, self.total * share(~explained))

    def strict(self) -> Evidence:
        """With every element that differs at all as a mismatch, whatever the rule lets pass."""
        known = self.known.finite
        differs = known.a != known.e
        total = self.size * np.count_nonzero(differs) / self.known.size
        strict = self._with(known.subset(differs), known.subset(~differs), total)
        strict.judge = WithinTolerance("", True, ToleranceFormula(0, 0))
        return strict

    def _with(self, wrong: Sample, right: Sample, total: float) -> Evidence:
        other = copy.copy(self)
        other.wrong, other.right, other.total = wrong, right, total
        other.bounds, other._memo = None, {}
        vars(other).pop("probes", None)
        return other

    def once(self, work: Callable[..., _Worked], *settings: Any) -> _Worked:
        """`work(self, *settings)`, kept for the other detectors that need it."""
        if (key := (work, *settings)) not in self._memo:
            self._memo[key] = work(self, *settings)
        worked: _Worked = self._memo[key]
        return worked

    @property
    def long_axes(self) -> list[int]:
        return [axis for axis, length in enumerate(self.shape) if length > 1]

    @property
    def is_complex(self) -> bool:
        return any(each.kind == "complex" for each in self.types)

    @cached_property
    def probes(self) -> Sample:
        """A few wrong elements to try guesses on. A common value would match anywhere."""
        some = self.wrong.thinned(GLANCE)
        telling = some.subset((some.a != commonest(some.a)[0]) & np.isfinite(some.a))
        return (telling if telling.size >= FEWEST_MISMATCHES else some).thinned(_PROBES)

    @cached_property
    def typical_size(self) -> float:
        """The root mean square of expected's finite, non-zero values, less their top 1%."""
        sizes = np.abs(np.concatenate([self.spread.e, self.wrong.thinned(GLANCE // 4).e]))
        sizes = np.sort(sizes[np.isfinite(sizes) & (sizes > 0)])
        sizes = sizes[: sizes.size - sizes.size // 100]
        return float(sizes[-1] * np.sqrt(np.mean((sizes / sizes[-1]) ** 2))) if sizes.size else 0.0

    @cached_property
    def is_small_and_distinct(self) -> bool:
        """Whether each value names its own position, so that a few matches are no chance."""
        return self.size <= GLANCE and np.unique(self.known.e).size == self.size

    def cloud(self, flat: Array) -> Sample:
        return Sample(self.reader.points(flat), self.shape)

    def expected_at(self, flat: Array) -> Array:
        return self.reader.take(1, flat)

    def passes(self, cloud: Sample, predicted: Array) -> Array:
        """Where actual meets a prediction by the comparison's rule. It may have several rows."""
        stored: Sequence[Array] = cloud.points.values
        if predicted.ndim > 1:
            stored = [np.broadcast_to(each, predicted.shape).ravel() for each in stored]
        pair = BlockDiff(stored[0], predicted.ravel(), stored[2:], transient=True)
        return ~self.judge(pair).bad.reshape(predicted.shape)

    def agrees(self, cloud: Sample, predicted: Array, *, computed: bool = False) -> Array:
        """Where actual passes against a prediction, or is far nearer to it than to expected: the
        noise on top of a bug may fail the rule by itself. `computed` allows for the bug's rounding."""
        close, fmt = self.passes(cloud, predicted), self.types[0].format
        if close.all():
            return close
        if fmt is None:
            return close | (np.abs(cloud.a - predicted) <= 0.5) if computed else close
        sizes, error = np.abs(cloud.a), np.abs(cloud.a - cloud.e)
        slack = np.where(np.isfinite(error), np.minimum(error, sizes + self.typical_size), 0)
        slack /= _FAR_NEARER
        if self.noise_level:
            slack = np.fmax(slack, self.noise_level * np.maximum(sizes, self.typical_size))
        if computed:
            rounding = 2 * fmt.epsilon * np.maximum(sizes, np.abs(cloud.e))
            slack = np.fmax(slack, np.minimum(rounding, error / 2))
        agreeing: Array = close | (np.abs(cloud.a - numbers(predicted)) <= slack)
        return agreeing

    def resembles(self, cloud: Sample, predicted: Array) -> Array:
        """Where a prediction is not contradicted: it could be right, under heavy noise."""
        near: Array = np.abs(cloud.a - numbers(predicted)) * _NEARER <= np.abs(cloud.a - cloud.e)
        return near

    def is_local(self, holds: Array) -> bool:
        """Whether a claim fails on too many right elements, given where it `holds` among them."""
        # Weighed against the mismatches too: in sparse data, most right elements fit any claim.
        broken = (1 - share(holds)) * (self.size - self.total)
        return bool(broken > (1 - NEARLY_ALL) * self.total)

    def surprise(self, count: int, side: int = 1) -> float:
        """The log of the odds against `count` wrong values each matching some element of a side."""
        some = self.wrong.thinned(GLANCE)
        scattered = nditer.scattered(self.spread.size * 2**20, _SHUFFLES * some.size)
        others = (scattered % self.spread.size).reshape(_SHUFFLES, -1)
        chance = share(self.agrees(some, self.spread.points.values[side][others]))
        return -count * math.log(max(chance, LEAST_CHANCE)) if chance < _MATCHES_ANYTHING else 0.0
