"""The probe that finds at which sizes a kernel fails, and shrinks the failure.

A few runs suggest a hypothesis such as `K % 32 != 0`. It is reported only if it then also predicts
the results at sizes that played no part in suggesting it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from tensorprint.harness.kernels.budget import OutOfBudgetError
from tensorprint.harness.kernels.evaluation import Evaluation, evaluate_cheaply
from tensorprint.harness.kernels.sizes import SizeChoices, Sizes
from tensorprint.harness.kernels.under_test import CannotRunError, KernelUnderTest
from tensorprint.harness.memory import round_up
from tensorprint.reports.harness.kernels.size_findings import FailsAtSizes, SizeCondition

_TILE_SIZES = tuple(2**power for power in range(1, 11))
_MIN_THRESHOLD = 8  # A smaller size passes just because there is little to get wrong.
_SIZE_RANGE = 4  # Sizes up to this many times larger or smaller than the failing one are tried.
# This fraction of a hypothesis's failing sizes must fail. At the others, a slight bug may hide.
_MIN_FAILING_FRACTION = 0.6
_MIN_CONFIRMING_PASSES = 2
_NEAR_MISS_RATIO = 1.5  # A smaller failure than this counts neither way.
# A smaller error ratio may just grow with the size, and cross the tolerance at any size.
_GROSS_RATIO = 20
_MAX_SHRINKING_RUNS = 30


class _Hypothesis(NamedTuple):
    """A condition on one size, with the values of that size that would put it to the test."""

    condition: SizeCondition
    should_pass: Sequence[int]
    should_fail: Sequence[int]
    fails_at_boundary: bool = True  # False if the first size that meets the condition passed.


class _Confirmed(NamedTuple):
    condition: SizeCondition
    always_fails: bool  # False if the kernel passed at some sizes that meet the condition.


class SizeSweep:
    """Runs a kernel at other sizes than `failing_sizes`, at which it gave `failure`.

    After `probe`, the attribute `smallest_failure` holds the smallest sizes that were seen to fail.
    """

    def __init__(
        self,
        build: Callable[[Sizes], KernelUnderTest],
        choices: SizeChoices,
        failing_sizes: Sizes,
        failure: Evaluation,
    ) -> None:
        self._build, self._choices, self._failure = build, choices, failure
        self._start = dict(failing_sizes)
        self._results: dict[tuple[int, ...], bool | None] = {tuple(failing_sizes.values()): True}
        self._confirmed: list[_Confirmed] = []
        self.smallest_failure = dict(failing_sizes)

    def probe(self) -> FailsAtSizes | None:
        """Look for a condition on each size, and then for a smaller failure, as the budget allows."""
        with suppress(OutOfBudgetError):
            for name in self._start:
                confirmed = self._find_condition(name)
                if confirmed is not None:
                    self._confirmed.append(confirmed)
            self._shrink()
        was_shrunk = self.smallest_failure != self._start
        if not self._confirmed and not was_shrunk:
            return None
        return FailsAtSizes(
            conditions=tuple(confirmed.condition for confirmed in self._confirmed),
            always_fails=all(confirmed.always_fails for confirmed in self._confirmed),
            smallest=self.smallest_failure,
            was_shrunk=was_shrunk,
        )

    def _find_condition(self, name: str) -> _Confirmed | None:
        """Return the first condition on the size `name` that predicts the failures, or None."""
        for suggest in (self._suggest_tiles, self._suggest_threshold):
            for hypothesis in suggest(name):
                confirmed = self._test_hypothesis(hypothesis)
                if confirmed is not None:
                    return confirmed
        return self._try_listed_values(name)

    def _suggest_tiles(self, name: str) -> Iterator[_Hypothesis]:
        """Suggest that the kernel needs this size to be a multiple of a tile, or a power of two."""
        size, step = self._start[name], self._choices.get_step(name)
        tiles = [tile for tile in _TILE_SIZES if size % tile and tile <= 2 * size]
        # If it also fails at a multiple of every tile, then tiles are not the cause.
        if not tiles or self._fails({name: round_up(size, tiles[-1])}):
            return
        for tile in tiles:
            # Odd multiples of this tile are multiples of no larger one. Try the next one up first.
            odd_multiples = sorted(
                range(tile, max(_SIZE_RANGE * size, 3 * tile) + 1, 2 * tile),
                key=lambda multiple: (multiple < size, abs(multiple - size)),
            )
            if not self._passes({name: odd_multiples[0]}):
                continue
            below = size // tile * tile
            other_remainder = size - step if (size - step) % tile else size + step
            should_fail = [below + tile // 2, size + tile, other_remainder + 2 * tile]
            yield _Hypothesis(
                SizeCondition(name, "not a multiple of", tile),
                should_pass=[*odd_multiples[1:3], below + tile, 2 * (below + tile)],
                should_fail=[value for value in should_fail if value % tile],
            )
        if size.bit_count() > 1 and size > _MIN_THRESHOLD:
            power = 1 << size.bit_length()
            yield _Hypothesis(
                SizeCondition(name, "not a power of two"),
                should_pass=[power // 2, power, 2 * power],
                should_fail=[3 * power // 4, 3 * power // 2],
            )

    def _suggest_threshold(self, name: str) -> Iterator[_Hypothesis]:
        """Suggest that the kernel fails above the largest power of two at which it passes."""
        size, step = self._start[name], self._choices.get_step(name)
        if size <= _MIN_THRESHOLD or self._fails({name: max(_MIN_THRESHOLD, step)}):
            return
        threshold = 1 << ((size - 1).bit_length() - 1)  # the largest power of two below `size`
        while not self._passes({name: threshold}):
            threshold //= 2
            if threshold < _MIN_THRESHOLD:
                return
        fails_at_boundary = self._fails({name: threshold + step})
        # The first size past the threshold may pass by luck, but only a gross error makes that likely.
        if fails_at_boundary or self._failure.error_ratio > _GROSS_RATIO * self._failure.slack:
            yield _Hypothesis(
                SizeCondition(name, "greater than", threshold),
                should_pass=[threshold - step, threshold // 2 + step],
                should_fail=[2 * threshold, 2 * threshold + 3 * step, 3 * threshold],
                fails_at_boundary=fails_at_boundary,
            )

    def _test_hypothesis(self, hypothesis: _Hypothesis) -> _Confirmed | None:
        """Run the sizes that a hypothesis makes predictions for, and return it if they come true."""
        name = hypothesis.condition.name
        should_pass = [{name: value} for value in hypothesis.should_pass]
        # A bug that depends on the values may hide at one size by luck. So also scale the others.
        blamed = {name, *(confirmed.condition.name for confirmed in self._confirmed)}
        for scale in (2, 1 / _SIZE_RANGE):
            scaled = {
                other: self._scale(other, scale) for other in self._start if other not in blamed
            }
            should_pass.append(scaled | should_pass[0])
        if any(self._fails(sizes) for sizes in should_pass):
            return None
        if sum(self._passes(sizes) for sizes in should_pass) < _MIN_CONFIRMING_PASSES:
            return None

        results = [self._run({name: value}) for value in hypothesis.should_fail]
        failures, passes = results.count(True), results.count(False)
        if not failures or failures < _MIN_FAILING_FRACTION * (failures + passes):
            return None
        return _Confirmed(hypothesis.condition, passes == 0 and hypothesis.fails_at_boundary)

    def _try_listed_values(self, name: str) -> _Confirmed | None:
        """For a size that the user gave as a list, report which of its other values pass."""
        if name not in self._choices.listed:
            return None
        values = self._choices.sample_listed(name)
        passing = tuple(value for value in values if self._passes({name: value}))
        if not passing:
            return None
        return _Confirmed(SizeCondition(name, "equal to", self._start[name], passing), True)

    def _scale(self, name: str, scale: float) -> int:
        """Return a size times `scale`, rounded up to an allowed value; or unscaled if there is none."""
        value = round_up(math.ceil(self._start[name] * scale), self._choices.get_step(name))
        return value if self._choices.allows(name, value) else self._start[name]

    def _shrink(self) -> None:
        """Lower each size in turn to the smallest of a few candidates at which the kernel still fails."""
        max_results = len(self._results) + _MAX_SHRINKING_RUNS
        for name in self._start:
            for value in self._list_smaller_values(name):
                if len(self._results) >= max_results:
                    return
                if self._fails(self.smallest_failure | {name: value}):
                    self.smallest_failure[name] = value
                    break

    def _list_smaller_values(self, name: str) -> list[int]:
        """Return, in ascending order, the listed values or else those at and just past each tile size."""
        size, step = self._start[name], self._choices.get_step(name)
        if name in self._choices.listed:
            values = self._choices.sample_listed(name)
        else:
            tiles = [step * 2**power for power in range(size.bit_length())]
            values = [*tiles, *(tile + step for tile in tiles)]
        return sorted({value for value in values if value < size})

    def _fails(self, changed: Sizes) -> bool:
        return self._run(changed) is True

    def _passes(self, changed: Sizes) -> bool:
        return self._run(changed) is False

    def _run(self, changed: Sizes) -> bool | None:
        """Return whether the kernel fails when some of the starting sizes are changed.

        Return None if those sizes are not allowed, if the user's code refuses them, or for a near miss.
        """
        sizes = self._start | dict(changed)
        key = tuple(sizes.values())
        if key not in self._results:
            if not all(self._choices.allows(name, value) for name, value in sizes.items()):
                return None
            self._results[key] = self._evaluate(sizes)
        return self._results[key]

    def _evaluate(self, sizes: Sizes) -> bool | None:
        """Return whether the kernel fails at `sizes`, or None if it cannot run or barely fails."""
        slack = self._failure.slack
        try:
            evaluation = evaluate_cheaply(self._build(sizes), slack)
        except CannotRunError:
            return None
        if evaluation.problems:
            return True
        if (
            slack
            < evaluation.error_ratio
            < min(self._failure.error_ratio, _NEAR_MISS_RATIO * slack)
        ):
            return None
        return bool(evaluation.failing_outputs)
