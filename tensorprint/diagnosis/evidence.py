"""What detectors work from: the failing and passing elements, and ways to test a prediction.

A prediction is the value that actual would hold at an element if some guessed cause were true.
There are three tests of it. From the strictest, they are `passes`, `agrees` and `resembles`.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from tensorprint import dtypes, nditer
from tensorprint.comparison.comparators import EQUAL_VALUES
from tensorprint.comparison.examine import sample_positions
from tensorprint.comparison.measure import Measurement
from tensorprint.comparison.options import TensorPair
from tensorprint.comparison.result import TensorResult
from tensorprint.diagnosis.reader import EXPECTED, Reader
from tensorprint.diagnosis.sample import Sample, most_common, share, spread_indices, to_double
from tensorprint.diagnosis.thresholds import (
    EXHAUSTIVE_SIZE,
    LARGE_SAMPLE,
    MIN_CHANCE,
    MIN_MISMATCHES,
    NEARLY_ALL,
    SMALL_SAMPLE,
)
from tensorprint.dtypes import Array

_TRIAL_SIZE = 12  # Few enough to try thousands of guesses on, and too many to fit one by chance.
# An element agrees with a prediction if it is this many times nearer to it than to expected.
_AGREES_RATIO = 50
RESEMBLES_RATIO = 4  # If it is only this many times nearer, it resembles the prediction.
_MAX_TELLING_CHANCE = 0.75  # In nearly constant data, no number of matches shows anything.
_RANDOM_PARTNERS = 8  # for each mismatch, to estimate the chance that two unrelated elements match

_Result = TypeVar("_Result")


class Evidence:
    """The mismatches that are still to be explained, and the elements that pass.

    Up to `EXHAUSTIVE_SIZE`, `failing` and `passing` together are the whole tensor. Beyond it they
    are fair samples, and `failing` stands for `mismatch_count` mismatches.
    """

    def __init__(
        self, tensor_pair: TensorPair, result: TensorResult, measurement: Measurement
    ) -> None:
        assert measurement.locations is not None
        actual, expected = tensor_pair.actual, tensor_pair.expected
        self.result = result
        self.shape = actual.shape
        self.size = actual.size
        self.strides = nditer.row_major_strides(self.shape)
        self.long_axes = [axis for axis, length in enumerate(self.shape) if length > 1]
        self.types = (dtypes.info(actual.dtype), dtypes.info(expected.dtype))
        self.is_complex = any(info.kind == "complex" for info in self.types)
        # How each side was printed, if it was parsed from text; otherwise None.
        self.printings = (actual.text_origin, expected.text_origin)
        self.reader = Reader(tensor_pair)
        self.is_exhaustive = self.size <= EXHAUSTIVE_SIZE
        self.mismatch_count = float(result.mismatches)
        # The exact lowest and highest index of a mismatch on each axis; None for a subset of them.
        self.bounds: tuple[Array, Array] | None = (
            measurement.locations.low,
            measurement.locations.high,
        )
        self.noise_level = 0.0  # the relative size of the noise that has been set aside, if any
        self._rule = tensor_pair.comparator
        self.comparator = self._rule.for_predictions()
        self._cache: dict[Any, Any] = {}

        # `known` is every element, or a fair sample of all elements.
        if self.is_exhaustive:
            self.known = self.reader.sample_in([nditer.full_region(self.shape)])
        else:
            self.known = _spread_sample(measurement, self.shape)
        fails = self.find_mismatches(self.known)
        self.passing = self.known.select(~fails)
        if self.is_exhaustive:
            self.failing = self.known.select(fails)
        else:
            points = measurement.locations.sample
            unordered = Sample(points.flat, points.values, self.shape)
            self.failing = unordered.select(np.argsort(unordered.positions))
        self.overview = self.known.thin(LARGE_SAMPLE)  # a fair sample that is quick to work on

    @property
    def has_every_mismatch(self) -> bool:
        """Whether `failing` is complete, and not a sample."""
        return self.failing.size >= round(self.mismatch_count)

    def without(self, explained: Array, *, as_passing: bool = False) -> Evidence:
        """Return a copy without the mismatches that `explained`, a mask over `failing`, selects.

        With `as_passing`, those mismatches join the elements that pass.
        """
        passing = self.passing.join(self.failing.select(explained)) if as_passing else self.passing
        count = self.mismatch_count * share(~explained)
        return self._replace_samples(self.failing.select(~explained), passing, count)

    def count_differing(self) -> float:
        """Return about how many elements are not identical on both sides, whether or not they pass."""
        actual, expected = (dtypes.widen(values) for values in self.known.stored[:2])
        return self.size * share(actual != expected)

    def with_zero_tolerance(self) -> Evidence:
        """Return evidence in which every finite element that differs at all is a mismatch."""
        known = self.known.finite()
        differs = known.actual != known.expected
        count = self.size * np.count_nonzero(differs) / self.known.size
        exact = self._replace_samples(known.select(differs), known.select(~differs), count)
        exact.comparator = EQUAL_VALUES
        return exact

    def _replace_samples(self, failing: Sample, passing: Sample, count: float) -> Evidence:
        other = copy.copy(self)
        other.failing = failing
        other.passing = passing
        other.mismatch_count = count
        other.bounds = None
        other._cache = {}
        vars(other).pop("trial", None)
        return other

    def cached(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
        """Return `function(self, *arguments)`, computed only once for all detectors."""
        key = (function, *arguments)
        if key not in self._cache:
            self._cache[key] = function(self, *arguments)
        result: _Result = self._cache[key]
        return result

    @cached_property
    def trial(self) -> Sample:
        """A dozen mismatches to try guesses on.

        They avoid the most common value of actual, which would match at any position.
        """
        failing = self.failing.thin(SMALL_SAMPLE)
        common_value, _ = most_common(failing.actual)
        telling = failing.select((failing.actual != common_value) & np.isfinite(failing.actual))
        return (telling if telling.size >= MIN_MISMATCHES else failing).thin(_TRIAL_SIZE)

    @cached_property
    def typical_size(self) -> float:
        """The root mean square of expected's finite, non-zero values, without the largest 1%."""
        failing = self.failing.thin(SMALL_SAMPLE // 4)
        sizes = np.abs(np.concatenate([self.overview.expected, failing.expected]))
        sizes = np.sort(sizes[np.isfinite(sizes) & (sizes > 0)])
        sizes = sizes[: sizes.size - sizes.size // 100]
        if not sizes.size:
            return 0.0
        scaled = sizes / sizes[-1]  # The squares of the sizes themselves could overflow.
        return float(sizes[-1]) * math.sqrt(scaled.dot(scaled) / sizes.size)

    @cached_property
    def is_small_and_distinct(self) -> bool:
        """Whether expected is small and has no repeated value, so that matches are no accident."""
        return self.size <= SMALL_SAMPLE and most_common(self.known.expected)[1] == 1

    def expected_at(self, positions: Array) -> Array:
        """Return expected's stored values at row-major positions."""
        return self.reader.take(EXPECTED, positions)

    def find_mismatches(self, sample: Sample) -> Array:
        """Return a mask of the elements that fail the comparison."""
        return self._rule.mismatches(sample.stored)

    def passes(self, sample: Sample, predicted: Array) -> Array:
        """Return a mask of where actual is close to a prediction by the comparison's own rule.

        `predicted` has one value for each element of the sample, or one row for each of several
        predictions. The same goes for `agrees` and `resembles`.
        """
        if not predicted.size:
            return np.zeros(predicted.shape, bool)
        actual, _, *operands = sample.stored
        if predicted.ndim > 1:
            rows = predicted.shape[0]
            actual, *operands = (values[None].repeat(rows, 0) for values in (actual, *operands))
        return ~self.comparator.mismatches([actual, predicted, *operands])

    def agrees(self, sample: Sample, predicted: Array, *, is_computed: bool = False) -> Array:
        """Return a mask of the elements that confirm a prediction.

        An element does so if it `passes`, or if it is far nearer to the prediction than to
        expected. The second test is needed because noise on top of a bug may itself exceed the
        tolerance. `is_computed` allows for the rounding of a value that the bug computed rather
        than copied.
        """
        passes = self.passes(sample, predicted)
        is_integer = self.types[0].format is None
        if (is_integer and not is_computed) or passes.all():
            return passes
        slack = 0.5 if is_integer else self._slack(sample, is_computed)
        agrees: Array = passes | (np.abs(sample.actual - to_double(predicted)) <= slack)
        return agrees

    def _slack(self, sample: Sample, is_computed: bool) -> Array:
        """Return how far each float may lie from a prediction and still agree with it."""
        assert self.types[0].format is not None
        sizes, errors = np.abs(sample.actual), sample.errors
        capped = np.where(np.isfinite(errors), np.minimum(errors, sizes + self.typical_size), 0)
        slack: Array = capped / _AGREES_RATIO
        if self.noise_level:
            slack = np.fmax(slack, self.noise_level * np.maximum(sizes, self.typical_size))
        if is_computed:
            rounding = 2 * self.types[0].format.epsilon * np.maximum(sizes, np.abs(sample.expected))
            slack = np.fmax(slack, np.minimum(rounding, errors / 2))
        return slack

    def resembles(self, sample: Sample, predicted: Array) -> Array:
        """Return a mask of the elements for which a prediction could be right under heavy noise."""
        distances = np.abs(sample.actual - to_double(predicted))
        resembles: Array = distances * RESEMBLES_RATIO <= sample.errors
        return resembles

    def is_local(self, holds_for_passing: Array) -> bool:
        """Return whether a hypothesis is false for too many passing elements to hold everywhere.

        `holds_for_passing` is a mask of the passing elements for which it is true.
        """
        # The count is weighed against the mismatches, since in sparse data most passing elements
        # fit any hypothesis.
        exceptions = (1 - share(holds_for_passing)) * (self.size - self.mismatch_count)
        return bool(exceptions > (1 - NEARLY_ALL) * self.mismatch_count)

    def log_odds_of_matches(self, count: int, side: int = EXPECTED) -> float:
        """Return the log of the odds against `count` mismatches each matching a random element."""
        chance = self.cached(Evidence._chance_of_match, side)
        if chance >= _MAX_TELLING_CHANCE:
            return 0.0
        return -count * math.log(max(chance, MIN_CHANCE))

    def _chance_of_match(self, side: int) -> float:
        """Estimate the probability that a mismatch agrees with a random element of one side."""
        failing, pool = self.failing.thin(SMALL_SAMPLE), self.overview.stored[side]
        # Positions that are spread over a far larger range have remainders that are as if random.
        partners = spread_indices(pool.size * 2**20, _RANDOM_PARTNERS * failing.size) % pool.size
        return share(self.agrees(failing, pool[partners.reshape(_RANDOM_PARTNERS, -1)]))


def _spread_sample(measurement: Measurement, shape: nditer.Shape) -> Sample:
    """Return the evenly spread elements that the comparison kept, in row-major order."""
    assert measurement.sample is not None
    positions, stored = measurement.sample.flat, measurement.sample.values
    order = np.argsort(positions, kind="stable")  # This sort is quick on a few ascending runs.
    wanted = positions[order].searchsorted(sample_positions(math.prod(shape)))
    return Sample(positions, stored, shape).select(order[wanted])
