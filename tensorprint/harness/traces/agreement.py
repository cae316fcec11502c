"""Which values of a run agree with the other run's, to within what rounding explains.

A sound step passes on the error of its inputs, times some gain, and adds its own rounding. So it is
allowed a multiple of the larger of the two: the error of what it was given, and a fresh one.
"""

from __future__ import annotations

import functools
import math
import re
from typing import NamedTuple

import numpy as np

from tensorprint.comparison.by_value.aspects import WHOLE
from tensorprint.dtypes import Array
from tensorprint.harness.traces.links import Error, Finder, Link, is_feature_map
from tensorprint.harness.traces.trace import Step
from tensorprint.harness.traces.values import Flow, Value, comparable

# Sharp attention and sums that cancel multiply an error by up to this: in the usual row, in the upper
# tenth, and in one row, such as the token in which a massive activation arises.
_GAINS = np.array([5, 6, 16])
_HOPELESS = 0.6  # of a row's size: an error past this is no rounding, whatever came before
_SEEN_AGAIN = 2  # times the largest error of a sound step so far, whatever the inputs' error
_RECENT = 8  # sound values that stand for the inputs that were not recorded, such as a residual
_SPREAD = 0.15  # of a rerouted token's error may reach the others, through attention
_FRESH = 0.4  # epsilons: three roundings, of an input, a weight and a result, of 0.22 each
_LEAST_FRESH = 3e-6  # Float32 sums of a few thousand terms, in another order, differ by this.
# After so many in a row that find nothing, the run has gone wrong, and the rest will not pair.
_DEEP_SEARCHES = 48
_MOSTLY = 0.5  # of a fused value must have counterparts
_ROUTED = (1, 2, 4, 6, 8)  # experts that a router picks
_MOST_EXPERTS, _MOST_TIED = 512, 0.34  # and the share of tokens that near ties can send elsewhere


def is_of_experts(step: Step) -> bool:
    return bool(re.search("expert|rout|moe", step.path + step.kind, re.IGNORECASE))


class Leeway(NamedTuple):
    levels: Array  # for the usual row, the upper ones and the worst
    epsilon: float  # of the coarsest type so far

    def excess(self, error: Error) -> float:
        return float((error[:3] / self.levels).max())


class Measured(NamedTuple):
    link: Link
    error: Error


class Agreement:
    def __init__(self, actual: Flow, expected: Flow, noise: float) -> None:
        self.actual, self.expected, self._finder = actual, expected, Finder(expected)
        self.sound: dict[Value, list[Measured]] = {}
        self.near: dict[Value, list[Measured]] = {}  # the likeliest counterparts of the rest
        self.allowances: dict[Value, Leeway] = {}
        self.last: dict[Value, int] = {}  # how far the expected run had been paired when each came
        self.rerouted: list[Value] = []  # that differ only in tokens routed on a near tie
        self._largest, self.epsilon = np.zeros(3), 0.0
        self.noise, self._last, self._misses = noise, -1, 0
        self._levels: dict[Value, Array] = {}
        self._recent: list[Array] = []
        self._tainted: Array | None = None  # the rows of the tokens that were routed otherwise
        self._has_experts = any(map(is_of_experts, actual.steps + expected.steps))
        for value in actual.values:
            self._judge(value)

    def _judge(self, value: Value) -> None:
        self.last[value], finder = self._last, self._finder
        self.noise = max(self.noise, self.actual.steps[value.first_step].weight_noise)
        self.allowances[value] = self._allowance(Link(value, WHOLE, value, WHOLE), 0)
        searches = [finder.alike, finder.reordered]
        is_deep = self._misses < _DEEP_SEARCHES and not value.is_plain
        is_projection = value.is_output and (
            self.actual.is_flat or self.actual.steps[value.first_step].weights
        )
        for interleaved in (False, True)[: is_deep * (1 + bool(is_projection))]:
            searches.append(
                functools.partial(finder.fused, last=self._last, interleaved=interleaved)
            )
        near: list[Measured] = []
        for search in searches[: 1 if value.format is None else None]:
            parts: list[Measured] = []
            for link in search(value):
                if any(
                    link.actual_view.overlaps(each.link.actual_view, value.shape) for each in parts
                ):
                    continue
                found = self._untainted(Measured(link, link.error()))
                (parts if self._is_sound(found) else near).append(found)
            if sum(each.link.size for each in parts) >= _MOSTLY * value.size:
                return self._accept(
                    value, sorted(parts, key=lambda each: (each.link.actual_view.run or [0])[0])
                )
            near += parts
        self.near[value] = sorted(near, key=lambda each: each.link.distance)
        self._misses += 1
        return None

    def _allowance(self, link: Link, unseen: int) -> Leeway:
        """Each value of the reference that was passed over stands for about one more rounding."""
        epsilon = max(self.epsilon, link.actual.epsilon, link.expected.epsilon)
        fresh = max(_FRESH * epsilon, _LEAST_FRESH, self.noise) * math.sqrt(1 + unseen / 3)
        steps, maker = self.actual.steps, link.actual.maker
        given = self.actual.named(steps[maker].inputs) if maker is not None else []
        before = [self._levels[each] for each in given if each in self._levels] + self._recent[-1:]
        typical = np.median(self._recent[-_RECENT:] or [np.zeros(3)], axis=0)
        given_error = np.maximum(np.max([typical, *before], axis=0), fresh)
        allowed = np.maximum(_GAINS * given_error, _SEEN_AGAIN * self._largest)
        caps = np.maximum(_HOPELESS, _SEEN_AGAIN * given_error)
        # Where an image is flat, a whole row crosses a ReLU's edge at once.
        if is_feature_map(link.actual.shape):
            caps[-1] = math.inf
        return Leeway(np.minimum(allowed, caps), epsilon)

    def _is_sound(self, found: Measured) -> bool:
        link, error = found
        if link.actual.format is None or link.expected.format is None:
            return not error.worst
        steps = (
            self.expected.steps[each.first_step]
            for each in self.expected.values[self._last + 1 : link.expected.number + 1]
        )
        self.noise = max(self.noise, *(step.weight_noise for step in steps), 0)
        allowed = self._allowance(
            link, max(link.expected.number - self._last - 1 - self._misses, 0)
        )
        if allowed.excess(error) <= 1:
            return True
        off = error.rows > allowed.levels[1]
        if error.usual <= allowed.levels[0] and self._is_rerouted(
            link.actual, off, allowed.epsilon
        ):
            self.rerouted.append(link.actual)
            self._tainted = (
                off
                if self._tainted is None or self._tainted.size != off.size
                else off | self._tainted
            )
            self._largest[1:] = np.maximum(self._largest[1:], _SPREAD * error.worst)
            return True
        return False

    def _untainted(self, found: Measured) -> Measured:
        """Without the tokens that were routed otherwise. Where they cannot be found, no row counts alone."""
        link, error = found
        if self._tainted is None:
            return found
        is_tainted = (
            self._tainted if error.rows.size == self._tainted.size else error.rows > error.usual
        )
        rows = np.where(is_tainted & (error.rows < math.inf), error.usual, error.rows)
        return Measured(link, Error.of(rows, error.overall))

    def _is_rerouted(self, value: Value, rows: Array, epsilon: float) -> bool:
        """Whether a router in the same step had, in each of those rows, a tie within its own error."""
        scope = value.maker if self._has_experts else None
        for scores in self.actual.values[: value.number][::-1] if rows.mean() <= _MOST_TIED else ():
            if scope is None or scores.first_step < (self.actual.steps[scope].parent or 0):
                break
            experts = scores.shape[-1]
            is_narrow = scores.size == rows.size * experts and 1 < experts < min(
                value.size // rows.size, _MOST_EXPERTS
            )
            if (
                is_narrow
                and not scores.is_plain
                and [each.link.size for each in self.sound.get(scores, ())] == [scores.size]
            ):
                ours, theirs = (
                    comparable(each).reshape(-1, experts)
                    for each in self.sound[scores][0].link.arrays()
                )
                ranked = -np.sort(-ours)
                reach = 2 * np.abs(ours - theirs).max(1) + epsilon * np.maximum(
                    np.abs(ours).max(1), 1
                )
                if any(
                    (ranked[:, k - 1] - ranked[:, k] <= reach)[rows].all()
                    for k in _ROUTED
                    if k < experts
                ):
                    return True
        return False

    def _accept(self, value: Value, parts: list[Measured]) -> None:
        self.sound[value] = parts
        for link, error in () if value.is_plain else map(self._untainted, parts):
            self._misses, self._last = 0, max(link.expected.number, self._last)
            self._levels[value] = np.array(error[:3])
            self._largest = np.maximum(self._largest, self._levels[value])
            self._recent.append(self._levels[value])
            # Weights that were trained in 16 bits give such values in any type, so only an error counts.
            if error.worst > (epsilon := max(link.actual.epsilon, link.expected.epsilon)) / 64:
                self.epsilon = max(self.epsilon, epsilon)
