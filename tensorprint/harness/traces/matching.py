"""Which activations of a run match some of the other run's, to within the tolerance."""

from __future__ import annotations

import functools
from collections import defaultdict

import numpy as np

from tensorprint.comparison.by_value.views import View
from tensorprint.dtypes import Array
from tensorprint.harness.traces.difference import USUAL, Difference
from tensorprint.harness.traces.graph import Activation, Graph
from tensorprint.harness.traces.search import Finder, Link
from tensorprint.harness.traces.tolerance import COARSE, Noise, Tolerance

# After so many in a row that find nothing, the run has gone wrong, and the rest will not pair.
_DEEP_SEARCHES = 48


class Matching:
    def __init__(self, actual: Graph, expected: Graph, noise: Noise) -> None:
        self.actual, self.expected = actual, expected
        self.tolerance, self._finder = Tolerance(actual, expected, noise), Finder(expected)
        self.matches: dict[Activation, list[Link]] = {}  # a fused one has a link for each part
        self.near: dict[Activation, list[Link]] = {}  # the likeliest links of the others
        self.claims: dict[Activation, list[View]] = defaultdict(
            list
        )  # the expected parts that matched
        self.reached: dict[Activation, int] = {}  # how far the expected run had matched by then
        self._allowed: dict[Activation, Array] = {}
        self._last, self._misses = -1, 0
        for activation in actual.activations:
            self._match(activation)
        telling = [x for x in self.matches if not x.is_trivial]
        named = sum(any(set(p.names) & set(x.names) for p in self.partners(x)) for x in telling)
        self.shares_names = 2 * named > len(telling) or not telling

    def partners(self, activation: Activation) -> list[Activation]:
        return [link.expected for link in self.matches.get(activation, ())]

    def excess(self, link: Link, judged_as: Activation | None = None) -> float:
        """Its difference, where 1 is what the activation was allowed. Integers are allowed none."""
        if link.actual.format is None and link.expected.format is None:
            return np.inf if link.difference.overall else 0
        return float((link.difference.levels / self._allowed[judged_as or link.actual]).max())

    def passes(self, difference: Difference, activation: Activation) -> bool:
        return bool((difference.levels <= self._allowed[activation]).all())

    def allowed(self, activation: Activation) -> float:
        return float(self._allowed[activation][USUAL])

    def is_coarse(self, activation: Activation) -> bool:
        return self.allowed(activation) > COARSE

    def _match(self, activation: Activation) -> None:
        finder, inherited = self._finder, self.tolerance.inherited(activation)
        self.reached[activation] = self._last
        searches = [finder.find_namesake, finder.find_alike, finder.find_reordered]
        if self._misses < _DEEP_SEARCHES and not activation.is_trivial:
            searches.append(
                functools.partial(finder.find_fused, last=self._last, interleaved=False)
            )
            step = self.actual.steps[activation.first_step]
            if activation.is_output and (
                step.weights or not step.kind
            ):  # a projection, head by head
                searches.append(
                    functools.partial(finder.find_fused, last=self._last, interleaved=True)
                )
        near: list[Link] = []
        allowances = []
        for search in searches:
            parts: list[Link] = []
            for link in search(activation):
                if any(link.actual_view.overlaps(p.actual_view, activation.shape) for p in parts):
                    continue
                skipped = range(self._last + 1 + self._misses, link.expected.number)
                self._allowed[activation] = self.tolerance.allowed(link, inherited, skipped)
                allowances.append(self._allowed[activation])
                (parts if self.excess(link) <= 1 else near).append(link)
            if sum(link.size for link in parts) == activation.size:
                return self._accept(activation, parts)
            near += parts
        own = self.tolerance.allowed(Link(activation, activation), inherited)
        self._allowed[activation] = np.maximum(own, np.min(allowances or [own], axis=0))
        self.near[activation] = sorted(near, key=lambda link: link.distance)
        self._misses += 1
        return None

    def _accept(self, activation: Activation, parts: list[Link]) -> None:
        self.matches[activation] = sorted(parts, key=lambda link: (link.actual_view.run or [0])[0])
        for link in parts:
            self.claims[link.expected].append(link.expected_view._replace(order=None))
            if not activation.is_trivial:
                self._misses, self._last = 0, max(link.expected.number, self._last)
                self.tolerance.accept(link)
