"""At which sizes it fails. A rule is told only once it has held on sizes that did not suggest it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeAlias

from tensorprint.harness.kernels.subject import CannotRunError, OutOfBudgetError, Subject
from tensorprint.harness.kernels.trial import KernelTrial
from tensorprint.reports.kernels import Probed

Sizes: TypeAlias = Mapping[str, int]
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


class Sweep:
    def __init__(
        self, subject_at: Callable[[Sizes], Subject], given: Sizes, trial: KernelTrial, slack: float
    ) -> None:
        self._subject_at, self._given, self._trial, self._slack = (
            subject_at,
            dict(given),
            trial,
            slack,
        )
        self._known: dict[tuple[int, ...], bool | None] = {tuple(given.values()): True}
        self._rules: list[tuple[_Rule, bool]] = []

    def probe(self) -> Probed | None:
        smallest = dict(self._given)
        with suppress(OutOfBudgetError):
            for name in self._given:
                self._rules += self._first_that_holds(
                    self._multiples(name)
                ) or self._first_that_holds(self._thresholds(name))
            self._shrink(smallest)
        sentences = []
        if self._rules:
            is_sure = all(always for _, always in self._rules)
            sentences.append(
                f"it fails {'only ' * (not is_sure)}when {' and '.join(rule.text for rule, _ in self._rules)}."
            )
        if smallest != self._given:
            listed = ", ".join(f"{name}={size}" for name, size in smallest.items())
            sentences.append(f"{'The' if sentences else 'the'} smallest found to fail is {listed}.")
        facts = {"rules": [rule.text for rule, _ in self._rules], "smallest": smallest}
        blamed = tuple(rule.name for rule, _ in self._rules)
        return Probed("sizes", " ".join(sentences), (), blamed, facts) if sentences else None

    def _fails(self, sizes: Sizes) -> bool | None:
        """None if a side, or the maker of the inputs, refuses those sizes."""
        sizes = self._given | dict(sizes)
        if (key := tuple(sizes.values())) not in self._known:
            self._known[key] = None
            with suppress(CannotRunError):
                trial = KernelTrial.of(self._subject_at(sizes), {}, self._trial.seed)
                # A near miss is taken for neither.
                is_clear = not self._slack < trial.ratio < min(self._trial.ratio, 1.5 * self._slack)
                self._known[key] = trial.ratio > self._slack if is_clear else None
        return self._known[key]

    def _multiples(self, name: str) -> Iterator[_Rule]:
        size = self._given[name]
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
                    size + 2 * tile - 1 if (size - 1) % tile else size + 2 * tile + 1,
                ]
                failing = [n for n in failing if n % tile]
                yield _Rule(
                    name,
                    f"{name} % {tile} != 0",
                    [*near[1:3], whole + tile, 2 * (whole + tile)],
                    failing,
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
        size = self._given[name]
        if size <= _LEAST_THRESHOLD or self._fails({name: _LEAST_THRESHOLD}):
            return
        for edge in (2**power for power in range((size - 1).bit_length() - 1, 2, -1)):
            if self._fails({name: edge}) is False:
                is_sharp = bool(self._fails({name: edge + 1}))
                # One past the edge may pass by luck, and then only a gross error vouches for the rule.
                if is_sharp or self._trial.ratio > _GROSS * self._slack:
                    yield _Rule(
                        name,
                        f"{name} > {edge}",
                        [edge - 1, edge // 2 + 1],
                        [2 * edge, 2 * edge + 3, 3 * edge],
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
                trials.append(
                    {name: math.ceil(size * scale) for name, size in others.items()} | trials[0]
                )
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

    def _shrink(self, sizes: dict[str, int]) -> None:
        end = len(self._known) + _SHRINKING_CALLS
        for name in sizes:
            edges = (
                2**power + step for power in range(sizes[name].bit_length()) for step in (0, 1)
            )
            for size in (
                n for n in dict.fromkeys(edges) if n < sizes[name] and len(self._known) < end
            ):
                if self._fails(sizes | {name: size}):
                    sizes[name] = size
                    break
