"""Guessing which tensor of the reference an unmatched activation should have been.

That tensor is its counterpart. A counterpart helps to locate a bug, and never excuses one.

The port is the model under test. A step is a call of a module, or a tap: a single value that was
recorded by hand. A near miss is a tensor of the reference that resembles an activation, but does
not match it within the tolerance.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping

import numpy as np

from tensorprint.comparison.by_value.views import WHOLE, View, fused_slices
from tensorprint.harness.traces.activation import Activation
from tensorprint.harness.traces.matching import Matching
from tensorprint.harness.traces.reordering import list_movable_lines, recover_order
from tensorprint.harness.traces.search import UNRELATED_DISTANCE, Pair, align_axes
from tensorprint.harness.traces.weights import WeightEvidence

# A counterpart is looked for among this many activations after and before the last match.
_LOOK_AHEAD = 48
_LOOK_BEHIND = 12
_MAX_NEAR_MISS = 0.03  # No two different stages of a model have a relative error this small.
_MAX_SKIPPED_TAPS = 3  # A tap is paired by its size alone only with one of the next few tensors.
# A reordered tensor is a counterpart if its line sums, and then its values, are at least this near.
_MAX_REORDERED_ERROR = 0.3


class Counterparts:
    """Finds the counterparts of the port's activations. Each method returns [] if it finds none.

    `known` holds the counterparts that need no guess: those of outputs and of final gradients.
    """

    def __init__(
        self, matching: Matching, weights: WeightEvidence, known: Mapping[Activation, list[Pair]]
    ) -> None:
        self._weights = weights
        self._matching = matching
        self._actual = matching.actual
        self._expected = matching.expected
        self._counterparts = {activation: pairs for activation, pairs in known.items() if pairs}
        near_misses = itertools.chain(*matching.near_misses.values())
        farthest_first = sorted(near_misses, key=lambda pair: -pair.distance)
        self._nearest_miss_of = {pair.expected: pair for pair in farthest_first}

    def find(self, activation: Activation) -> list[Pair]:
        """Return the counterpart by the surest method that finds one: a pair for each fused part."""
        if activation not in self._counterparts:
            methods = (
                self.find_by_name,
                self._find_by_weights,
                self._find_by_near_miss,
                self._find_reordered,
                self._find_by_input,
                self._find_by_consumer,
                self._find_by_previous_layer,
                self._find_by_correlation,
                self._find_by_position,
            )
            results = (method(activation) for method in methods)
            pairs = next(filter(None, results), [])
            if len(pairs) == 1 and pairs[0].reordering is None:
                pairs = [recover_order(self._actual, pairs[0])]
            self._counterparts[activation] = pairs
        return self._counterparts[activation]

    def find_by_name(self, activation: Activation) -> list[Pair]:
        """Return the tensor of the same name and size, if the two runs use the same names."""
        if not self._matching.shares_names:
            return []
        return _pair_with_first(activation, self._expected.look_up(activation.names))

    def _find_by_weights(self, activation: Activation) -> list[Pair]:
        """Return the output of the reference's step with the same weights as the producing step."""
        twin = self._weights.find_twin(activation.first_step) if activation.is_output else None
        if twin is None:
            return []
        outputs = self._expected.get_outputs(twin)
        unmatched = [x for x in outputs if self._get_unmatched_parts(x, activation.size)]
        return _pair_with_first(activation, unmatched)

    def _find_by_near_miss(self, activation: Activation) -> list[Pair]:
        """Return an unmatched tensor of the reference that is only slightly different."""
        for pair in self._matching.near_misses.get(activation, ()):
            is_whole = pair.size == activation.size == pair.expected.size
            if not is_whole or self._is_matched(pair.expected) or self._has_nearer_rival(pair):
                continue
            if pair.difference.rel_l2 < _MAX_NEAR_MISS:
                return [pair]
        return []

    def _find_reordered(self, activation: Activation) -> list[Pair]:
        """Return the unmatched tensor nearby that is closest once its rows or columns are reordered."""
        pairs = []
        for candidate in self._list_nearby(activation):
            if (candidate.size, candidate.shape[-1]) != (activation.size, activation.shape[-1]):
                continue
            pair = Pair(activation, candidate, distance=0)
            movable = [] if self._is_matched(candidate) else list_movable_lines(self._actual, pair)
            if any(_have_similar_sums(pair, lines) for lines in movable):
                pair = recover_order(self._actual, pair)
                if pair.reordering and pair.difference.rel_l2 < _MAX_REORDERED_ERROR:
                    pairs.append(pair)
        return sorted(pairs, key=lambda pair: pair.difference.rel_l2)[:1]

    def _find_by_input(self, activation: Activation) -> list[Pair]:
        """Return the output of a reference step that has the same input and as many weights."""
        if not activation.is_output:
            return []
        for step in activation.returned_by:
            has_weights = bool(self._actual.steps[step].weights)
            candidates = self._find_outputs_of_similar_steps(step, activation)
            pairs = [
                align_axes(activation, candidate, WHOLE, part)
                for candidate in candidates
                for part in self._get_unmatched_parts(candidate, activation.size)
            ]
            if not has_weights:  # Nothing but the values then shows that it does the same job.
                pairs = [pair for pair in pairs if pair.distance < UNRELATED_DISTANCE]
            if pairs:
                return [min(pairs, key=_rank_candidate)]
            if has_weights and (parts := self._pair_as_concatenation(activation, candidates)):
                return parts
        return []

    def _find_outputs_of_similar_steps(self, step: int, output: Activation) -> list[Activation]:
        """Return the outputs of the reference's steps that could do the job of `step`."""
        actual_step = self._actual.steps[step]
        inputs = self._actual.get_inputs(step) or self._actual.look_up(actual_step.inputs)
        if not inputs:
            return []
        partners = self._matching.get_partners(inputs[0]) or [
            pair.expected
            for pair in self._find_reordered(inputs[0])
            if self._matching.is_close(pair)
        ]
        candidates = []
        for consumer in sorted({index for partner in partners for index in partner.consumers}):
            weights = self._expected.steps[consumer].weights
            for candidate in self._expected.get_outputs(consumer):
                is_new = candidate.first_step >= consumer
                is_same_kind = (candidate.format is None) == (output.format is None)
                # Fusing projections keeps the number of weights for each element of the output.
                has_same_weights = weights * output.size == actual_step.weights * candidate.size
                if is_new and is_same_kind and has_same_weights:
                    candidates.append(candidate)
        return list(dict.fromkeys(candidates))

    def _pair_as_concatenation(self, fused: Activation, candidates: list[Activation]) -> list[Pair]:
        """Pair consecutive column ranges of `fused` with the first unmatched candidates, in order."""
        columns = fused.shape[-1]
        parts: list[tuple[Activation, range]] = []
        start = 0
        for candidate in candidates:
            if start == columns:
                break
            if candidate.size >= fused.size or self._is_matched(candidate):
                continue
            width, remainder = divmod(candidate.size * columns, fused.size)
            if remainder or start + width > columns:
                return []
            parts.append((candidate, range(start, start + width)))
            start += width
        if start != columns:
            return []
        last_axis = len(fused.shape) - 1
        return [align_axes(fused, part, View(last_axis, run)) for part, run in parts]

    def _find_by_consumer(self, activation: Activation) -> list[Pair]:
        """Return the input of the reference's step with the same weights as a consuming step.

        Only the steps that take `activation` as their first input count.
        """
        candidates = []
        for consumer in activation.consumers:
            twin = self._weights.find_twin(consumer)
            if twin is not None and self._actual.get_inputs(consumer)[:1] == [activation]:
                candidates += self._expected.get_inputs(twin)[:1]
        return _pair_with_first(activation, [x for x in candidates if not self._is_matched(x)])

    def _find_by_previous_layer(self, activation: Activation) -> list[Pair]:
        """Take the previous layer's match, and advance it by one layer."""
        earlier = self._actual.get_earlier_with_same_role(activation)
        if not earlier or earlier[-1].shape != activation.shape:
            return []
        pairs = []
        for match in self._matching.matches.get(earlier[-1], ()):
            later = [
                candidate
                for candidate in self._expected.same_role[match.expected]
                if candidate.index > match.expected.index
                and candidate.shape == match.expected.shape
            ]
            if not later or later[0].index >= self._matching.progress[activation] + _LOOK_AHEAD:
                continue
            if match.expected_view.run or not self._is_matched(later[0]):
                pairs.append(
                    dataclasses.replace(
                        match, actual=activation, expected=later[0], distance=UNRELATED_DISTANCE
                    )
                )
        return pairs

    def _find_by_correlation(self, activation: Activation) -> list[Pair]:
        """Return the unmatched tensor or part, near the last match, whose values correlate best."""
        pairs = [
            align_axes(activation, candidate, WHOLE, part)
            for candidate in self._list_nearby(activation)
            for part in self._get_unmatched_parts(candidate, activation.size)
        ]
        near_misses = self._matching.near_misses.get(activation, ())
        pairs += [pair for pair in near_misses if pair.actual_view.run]
        best = min(pairs, key=lambda pair: pair.distance, default=None)
        if best is None or best.distance >= UNRELATED_DISTANCE or self._has_nearer_rival(best):
            return []
        return [best]

    def _find_by_position(self, activation: Activation) -> list[Pair]:
        """Return the next unmatched tensor of the same size, from a step with as many weights."""
        start = self._matching.progress[activation] + 1
        ahead = self._expected.activations[start : start + _LOOK_AHEAD]
        if self._actual.steps[activation.first_step].is_module:
            counts = {self._actual.steps[step].weights for step in activation.returned_by} - {0}
            candidates = [
                candidate
                for candidate in ahead
                if any(self._expected.steps[x].weights in counts for x in candidate.returned_by)
            ]
        elif activation.format:  # A tap has no weights to go by.
            candidates = [x for x in ahead if 2 * x.size >= activation.size][:_MAX_SKIPPED_TAPS]
        else:
            return []
        for candidate in candidates:
            if candidate.size == activation.size and not self._is_matched(candidate):
                pair = align_axes(activation, candidate)
                if not self._has_nearer_rival(pair):
                    return [pair]
        return []

    def _list_nearby(self, activation: Activation) -> list[Activation]:
        """Return the reference's tensors around the last match, if values can tell them apart."""
        if activation.is_trivial:
            return []
        last = self._matching.progress[activation]
        nearby = self._expected.activations[max(last - _LOOK_BEHIND, 0) : last + _LOOK_AHEAD]
        return [candidate for candidate in nearby if not candidate.is_trivial]

    def _is_matched(self, expected: Activation) -> bool:
        """Return whether any part of a tensor of the reference has been matched."""
        return expected in self._matching.matched_parts

    def _has_nearer_rival(self, pair: Pair) -> bool:
        """Return whether another activation of the port is at least twice as near to `pair.expected`."""
        rival = self._nearest_miss_of.get(pair.expected)
        if rival is None or rival.actual is pair.actual:
            return False
        return 2 * rival.difference.rel_l2 < pair.difference.rel_l2

    def _get_unmatched_parts(self, expected: Activation, size: int) -> list[View]:
        """Return the parts of `size` elements, of a tensor of the reference, that nothing matched."""
        matched = self._matching.matched_parts.get(expected, [])
        if expected.size == size:
            # The steps of a loop may have matched it piece by piece, which leaves the whole free.
            return [] if any(part.run is None for part in matched) else [WHOLE]
        return [
            part
            for part in fused_slices(expected.shape, size)
            if not any(part.overlaps(other, expected.shape) for other in matched)
        ]


def _pair_with_first(activation: Activation, candidates: list[Activation]) -> list[Pair]:
    """Pair `activation` with the first of `candidates` that has its size, if any has."""
    for candidate in candidates:
        if candidate.size == activation.size:
            return [align_axes(activation, candidate)]
    return []


def _have_similar_sums(pair: Pair, lines: str) -> bool:
    """Return whether the two sides could be the same "rows" or "columns" in different orders."""
    actual, expected = pair.actual.line_sums[lines], pair.expected.line_sums[lines]
    return bool(np.linalg.norm(actual - expected) < _MAX_REORDERED_ERROR * np.linalg.norm(expected))


def _rank_candidate(pair: Pair) -> tuple[float, int, int]:
    """Return a sort key: the best correlated first, and else the smallest and earliest."""
    return min(pair.distance, UNRELATED_DISTANCE), pair.expected.size, pair.expected.index
