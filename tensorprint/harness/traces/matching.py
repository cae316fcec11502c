"""Which activations of the port match activations of the reference, to within the tolerance."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Callable

import numpy as np

from tensorprint.dtypes import Array
from tensorprint.harness.traces.activation import Activation
from tensorprint.harness.traces.difference import MEDIAN_ROW, Difference
from tensorprint.harness.traces.graph import Graph
from tensorprint.harness.traces.search import CandidateSearch, Pair, sort_by_distance
from tensorprint.harness.traces.tolerance import KnownNoise, ToleranceModel

# After this many unmatched activations in a row the run has gone wrong, so the slow search for
# fused tensors stops.
_MAX_MISSES = 48
# Under a tolerance above this, a match proves little about the tensors that it was computed from.
_COARSE_TOLERANCE = 1e-3


class Matching:
    """The result of searching the reference's run for each activation of the port's, in order."""

    def __init__(self, actual: Graph, expected: Graph, noise: KnownNoise) -> None:
        self.actual = actual
        self.expected = expected
        self.tolerance_model = ToleranceModel(actual, expected, noise)
        # These four are keyed by the port's activations. A fused one has a pair for each part.
        self.matches: dict[Activation, list[Pair]] = {}
        self.near_misses: dict[Activation, list[Pair]] = {}  # of each unmatched one, nearest first
        # The index of the furthest activation of the reference that was matched before this one.
        self.progress: dict[Activation, int] = {}
        self.misses_before: dict[Activation, int] = {}  # unmatched ones in a row, right before it
        # The reference's activations that have been matched, in whole or in part.
        self.partners: set[Activation] = set()
        self._search = CandidateSearch(expected, expected.activations)
        self._intermediate_search = CandidateSearch(expected, expected.intermediates)
        self.tolerances: dict[Activation, Array] = {}
        self._last_matched = -1
        self._misses = 0  # since the last match
        for activation in actual.activations:
            self._match(activation)
        self.shares_names = self._do_names_agree()
        # A name that the runs tap different numbers of times does not say which tap is meant.
        counts = [
            Counter(x.path for x in run.steps if not x.is_module) for run in (actual, expected)
        ]
        self._ambiguous_names = {
            name
            for step in actual.steps
            if 0 < counts[1][step.path] != counts[0][step.path] > 0
            for name in step.outputs
        }

    def is_name_binding(self, name: str) -> bool:
        """Return whether a tensor of the port stands for the reference's of the same name."""
        return self.shares_names and name not in self._ambiguous_names

    def get_partners(self, activation: Activation) -> list[Activation]:
        """Return the reference's activations that `activation` matches."""
        return [pair.expected for pair in self.matches.get(activation, ())]

    def matches_whole(self, activation: Activation) -> bool:
        """Return whether it matches one tensor, and is not just several in some order."""
        pairs = self.matches.get(activation, ())
        joined = self._intermediate_search.find_reshaped(activation) if len(pairs) > 1 else ()
        return len(pairs) == 1 or any(map(self.is_close, joined))

    def compute_error_ratio(self, pair: Pair, tolerance_of: Activation | None = None) -> float:
        """Return a pair's error divided by its tolerance, so that up to 1 is a match.

        The tolerance is that of `tolerance_of`, or else of `pair.actual`. Integers must be equal.
        """
        if pair.is_integer:
            return np.inf if pair.difference.rel_l2 else 0
        tolerance = self.tolerances[tolerance_of or pair.actual]
        return float((pair.difference.errors / tolerance).max())

    def is_close(self, pair: Pair, tolerance_of: Activation | None = None) -> bool:
        return self.compute_error_ratio(pair, tolerance_of) <= 1

    def is_within_tolerance(self, difference: Difference, activation: Activation) -> bool:
        return bool((difference.errors <= self.tolerances[activation]).all())

    def get_row_tolerance(self, activation: Activation) -> float:
        """Return the relative error that the median row of `activation` may have."""
        return float(self.tolerances[activation][MEDIAN_ROW])

    def has_coarse_tolerance(self, activation: Activation) -> bool:
        """Return whether its tolerance is loose, as it is with 16-bit or quantised arithmetic."""
        return self.get_row_tolerance(activation) > _COARSE_TOLERANCE

    def _match(self, activation: Activation) -> None:
        """Try each search in turn, until close pairs cover all of `activation`."""
        model = self.tolerance_model
        input_error = model.estimate_input_error(activation)
        self.progress[activation] = self._last_matched
        self.misses_before[activation] = self._misses
        near_misses: list[Pair] = []
        tolerances = []
        for search in self._choose_searches(activation):
            parts: list[Pair] = []
            for pair in search(activation):
                if any(pair.actual_view.overlaps(x.actual_view, activation.shape) for x in parts):
                    continue
                skipped = range(self._last_matched + 1 + self._misses, pair.expected.index)
                self.tolerances[activation] = model.compute_tolerance(pair, input_error, skipped)
                tolerances.append(self.tolerances[activation])
                if self.is_close(pair):
                    parts.append(pair)
                else:
                    near_misses.append(pair)
            if sum(pair.size for pair in parts) == activation.size:
                self._add_match(activation, parts)
                return
            near_misses += parts
        # Later checks judge it by the strictest tolerance that a candidate was given, but by no
        # less than its own dtype calls for.
        own = model.compute_tolerance(Pair(activation, activation), input_error)
        if not tolerances:
            own += model.get_upcoming_jitter_allowance(self._last_matched + 1)
        self.tolerances[activation] = np.maximum(own, np.min(tolerances or [own], axis=0))
        self.near_misses[activation] = sort_by_distance(near_misses)
        self._misses += 1
        model.add_miss(activation)

    def _choose_searches(self, activation: Activation) -> list[Callable[[Activation], list[Pair]]]:
        """Return the searches that are worth trying for `activation`, from the cheapest."""
        search = self._search
        searches: list[Callable[[Activation], list[Pair]]]
        searches = [search.find_by_name, search.find_reshaped, search.find_permuted]
        if self._misses >= _MAX_MISSES or activation.is_trivial:
            return searches
        find_fused = functools.partial(search.find_fused, around=self._last_matched)
        searches.append(functools.partial(find_fused, interleaved=False))
        step = self.actual.steps[activation.first_step]
        could_be_projection = activation.is_output and (step.weights or not step.is_module)
        if could_be_projection:  # It may hold q, k and v head by head.
            searches.append(functools.partial(find_fused, interleaved=True))
        intermediates = self._intermediate_search
        return [*searches, intermediates.find_reshaped, intermediates.find_permuted]

    def _add_match(self, activation: Activation, parts: list[Pair]) -> None:
        self.matches[activation] = sorted(
            parts, key=lambda pair: pair.actual_view.run.start if pair.actual_view.run else 0
        )
        for pair in parts:
            self.partners.add(pair.expected)
            if not activation.is_trivial:
                self._misses = 0
                self._last_matched = max(pair.expected.index, self._last_matched)
                self.tolerance_model.add_match(pair)

    def _do_names_agree(self) -> bool:
        """Return whether taps have the very same names, or most matches have one name in both runs."""
        names = set(self.actual.trace)
        are_numbers = len({re.sub(r"\d+", "", name) for name in names}) == 1
        if self.actual.is_flat and names == set(self.expected.trace) and not are_numbers:
            return True
        matched = [activation for activation in self.matches if not activation.is_trivial]
        same_name = [
            activation
            for activation in matched
            if any(set(x.names) & set(activation.names) for x in self.get_partners(activation))
        ]
        return not matched or 2 * len(same_name) > len(matched)
