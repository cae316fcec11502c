"""At which sizes it fails. A rule is told only once it has held on sizes that did not suggest it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from tensorprint.harness.kernels.sizes import SizeChoices, Sizes, sizes_text
from tensorprint.harness.kernels.trial import Trial
from tensorprint.harness.kernels.under_test import CannotRunError, KernelUnderTest, OutOfBudgetError
from tensorprint.reports.harness.kernels import Finding

_LARGEST_TILE = 1024
_LEAST_THRESHOLD = 8  # Below, a size passes because there is little to get wrong.
_GROWTH = 4  # times the given size is the most that is tried
# The share of a rule's sizes that must fail: a slight bug hides in the noise at some.
_MOSTLY = 0.6
_GROSS = 20  # times the allowance. A lesser error may just grow with a size, and cross the line anywhere.
_SHRINKING_CALLS = 30


class _Rule(NamedTuple):
    name: str
    text: str
    passing: Sequence[int]  # fresh values to test it on
    failing: Sequence[int]
    is_sharp: bool = True  # whether it failed at the first size that the rule allows
    follows_tiles: bool = False


class Sweep:
    """`trial` failed at the sizes `failing`. `smallest` is the smallest failure found so far."""

    def __init__(
        self,
        make: Callable[[Sizes], KernelUnderTest],
        choices: SizeChoices,
        failing: Sizes,
        trial: Trial,
    ) -> None:
        self._make, self._choices, self._given, self._trial = make, choices, dict(failing), trial
        self._slack = trial.slack
        self._known: dict[tuple[int, ...], bool | None] = {tuple(failing.values()): True}
        self._rules: list[tuple[_Rule, bool]] = []
        self.smallest = dict(failing)

    def probe(self) -> Finding | None:
        with suppress(OutOfBudgetError):
            for name in self._given:
                self._rules += (
                    self._first_that_holds(self._multiples(name))
                    or self._first_that_holds(self._thresholds(name))
                    or self._listed(name)
                )
            self._shrink()
        sentences = []
        if self._rules:
            when = "when" if all(always for _, always in self._rules) else "only when"
            sentences.append(
                f"it fails {when} {' and '.join(rule.text for rule, _ in self._rules)}."
            )
        if self.smallest != self._given:
            article = "The" if sentences else "the"
            sentences.append(f"{article} smallest found to fail is {sizes_text(self.smallest)}.")
        facts = {
            "rules": [rule.text for rule, _ in self._rules],
            "follows_tiles": any(rule.follows_tiles for rule, _ in self._rules),
            "smallest": self.smallest,
        }
        blamed = tuple(rule.name for rule, _ in self._rules)
        return Finding("sizes", " ".join(sentences), (), blamed, facts) if sentences else None

    def _fails(self, changed: Sizes) -> bool | None:
        """None if those sizes are not to be tried, or if a side or the inputs' maker refuses them."""
        sizes = self._given | dict(changed)
        if (key := tuple(sizes.values())) not in self._known:
            if not all(self._choices.allows(name, size) for name, size in sizes.items()):
                return None
            self._known[key] = None
            with suppress(CannotRunError):
                trial = Trial.run(self._make(sizes), self._slack)
                is_near_miss = self._slack < trial.ratio < min(self._trial.ratio, 1.5 * self._slack)
                if trial.call.problems or not is_near_miss:
                    self._known[key] = bool(trial.call.problems or trial.failing)
        return self._known[key]

    def _listed(self, name: str) -> list[tuple[_Rule, bool]]:
        """Among a few listed values there is no rule to find, only those that fail."""
        if name not in self._choices.listed:
            return []
        results = {size: self._fails({name: size}) for size in self._choices.some_listed(name)}
        passing = [size for size, fails in results.items() if fails is False]
        if not passing:
            return []
        words = f"{name}={self._given[name]}, and not {' or '.join(map(str, passing))}"
        return [(_Rule(name, words, passing, []), True)]

    def _multiples(self, name: str) -> Iterator[_Rule]:
        size, step = self._given[name], self._choices.step(name)
        tiles = [
            2**power
            for power in range(1, _LARGEST_TILE.bit_length())
            if size % 2**power and 2**power <= 2 * size
        ]
        if not tiles or self._fails({name: -(-size // tiles[-1]) * tiles[-1]}):
            return
        for tile in tiles:
            # They suit no larger tile.
            odd = range(tile, max(_GROWTH * size, 3 * tile) + 1, 2 * tile)
            near = sorted(odd, key=lambda n: (n < size, abs(n - size)))
            if self._fails({name: near[0]}) is False:
                whole = size // tile * tile
                failing = [
                    whole + tile // 2,
                    size + tile,
                    size + 2 * tile + (-step if (size - step) % tile else step),
                ]
                failing = [n for n in failing if n % tile]
                yield _Rule(
                    name,
                    f"{name} % {tile} != 0",
                    [*near[1:3], whole + tile, 2 * (whole + tile)],
                    failing,
                    follows_tiles=True,
                )
        top = 1 << size.bit_length()
        if size & (size - 1) and size > _LEAST_THRESHOLD:
            yield _Rule(
                name,
                f"{name} is not a power of two",
                [top // 2, top, 2 * top],
                [3 * top // 4, 3 * top // 2],
            )

    def _thresholds(self, name: str) -> Iterator[_Rule]:
        size, step = self._given[name], self._choices.step(name)
        if size <= _LEAST_THRESHOLD or self._fails({name: max(_LEAST_THRESHOLD, step)}):
            return
        for edge in (2**power for power in range((size - 1).bit_length() - 1, 2, -1)):
            if self._fails({name: edge}) is False:
                is_sharp = bool(self._fails({name: edge + step}))
                # One past the edge may pass by luck, and then only a gross error vouches for the rule.
                if is_sharp or self._trial.ratio > _GROSS * self._slack:
                    yield _Rule(
                        name,
                        f"{name} > {edge}",
                        [edge - step, edge // 2 + step],
                        [2 * edge, 2 * edge + 3 * step, 3 * edge],
                        is_sharp,
                    )
                return

    def _first_that_holds(self, rules: Iterable[_Rule]) -> list[tuple[_Rule, bool]]:
        """With whether it failed at every size where the rule says so."""
        for rule in rules:
            # With more or less of everything else, a bug that depends on values shows where it had hidden.
            blamed = {rule.name, *(each.name for each, _ in self._rules)}
            others = {name: size for name, size in self._given.items() if name not in blamed}
            trials = [{rule.name: n} for n in rule.passing]
            for scale in (2, 1 / _GROWTH):
                scaled = {
                    name: self._allowed_near(name, size * scale) for name, size in others.items()
                }
                trials.append(scaled | trials[0])
            if (
                any(map(self._fails, trials))
                or [self._fails(each) for each in trials].count(False) < 2
            ):
                continue
            results = [
                each for n in rule.failing if (each := self._fails({rule.name: n})) is not None
            ]
            if results and sum(results) >= _MOSTLY * len(results):
                return [(rule, all(results) and rule.is_sharp)]
        return []

    def _allowed_near(self, name: str, size: float) -> int:
        step = self._choices.step(name)
        near = math.ceil(size / step) * step
        return near if self._choices.allows(name, near) else self._given[name]

    def _shrink(self) -> None:
        end = len(self._known) + _SHRINKING_CALLS
        for name, size in self._given.items():
            step = self._choices.step(name)
            edges = [
                step * 2**power + more for power in range(size.bit_length()) for more in (0, step)
            ]
            if name in self._choices.listed:
                edges = self._choices.some_listed(name)
            for smaller in sorted({edge for edge in edges if edge < size}):
                if len(self._known) < end and self._fails(self.smallest | {name: smaller}):
                    self.smallest[name] = smaller
                    break
