"""Finding the tensor of the reference that an unmatched activation should have been.

That tensor is its counterpart. A counterpart helps to locate a bug, and never excuses one.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Literal

import numpy as np

from tensorprint.dtypes import Array
from tensorprint.harness.traces.activation import Activation, to_real_float64
from tensorprint.harness.traces.difference import measure_difference
from tensorprint.harness.traces.gains import MAX_SLIGHT_GAIN
from tensorprint.harness.traces.lines import LineSearch, fit_lines
from tensorprint.harness.traces.matching import Matching
from tensorprint.harness.traces.search import Pair, align_axes
from tensorprint.harness.traces.weights import WeightEvidence

# A counterpart is looked for among this many activations after and before the last match.
_LOOK_AHEAD = 32
_LOOK_BEHIND = 8
_MAX_CLAIMANTS = 8  # later tensors, about one block, which may be nearer to the same tap
_MAX_SPLIT = 8  # A layer with this many times fewer weights is a norm, which may be folded away.
_MAX_SKIPPED_TAPS = 3  # A tap is paired by its size alone only with one of the next few tensors.
_MAX_MISSES_IN_A_FORM = 16  # A port leaves the reference's form for less than one block.
_CLEARLY_NEARER = 0.5  # One pair replaces another only if its error is below this share.
_MIN_SCALED_SHARE = 0.125  # A factor on fewer lines than this is no fold, as of attention's scale.


class Counterparts:
    """Finds the counterparts of the port's activations.

    `known` holds the counterparts that need no search: those of outputs and of final gradients.
    """

    def __init__(
        self, matching: Matching, weights: WeightEvidence, known: Mapping[Activation, Pair | None]
    ) -> None:
        self._weights = weights
        self._matching = matching
        self._actual = matching.actual
        self._expected = matching.expected
        self._known = known
        self._line_search = LineSearch()
        # For each tensor of the reference, the index of the first activation that matches all of it.
        self._matched_at = {
            pair.expected: activation.index
            for activation, pairs in reversed(matching.matches.items())
            for pair in pairs
            if pair.expected_view.run is None
        }
        self.find = functools.cache(self._find)
        self.find_lines = functools.cache(self._find_lines)
        self._find_form = functools.cache(self._find_uncached_form)

    def _find(self, activation: Activation) -> Pair | None:
        """Return the nearest of the pairs that names, weights and values suggest, or None."""
        if known := self._known.get(activation):
            return known
        namesake, near_miss = self.find_by_name(activation), self._find_near_miss(activation)
        # A layer keeps its name when the next one is folded into it.
        step = activation.first_step
        may_be_folded = self._actual.is_layer(step) and not self._weights.are_copied(step)
        if namesake and not (near_miss and may_be_folded):
            return namesake
        pairs = [namesake or self._find_by_layer(activation), near_miss]
        best = min(filter(None, pairs), key=lambda pair: pair.difference.rel_l2, default=None)
        if not self._actual.steps[activation.first_step].is_module:
            return best or self._find_next_tap(activation)
        # What a module's own code computes may resemble anything, such as its unpadded self.
        lines = self.find_lines(activation) if activation.is_output or best else None
        if lines and best and lines.difference.rel_l2 >= _CLEARLY_NEARER * best.difference.rel_l2:
            lines = None
        pair = lines or best
        return None if pair and self._is_claimed(pair) else pair

    def _is_claimed(self, pair: Pair) -> bool:
        """Return whether a tensor that the port computes soon after is far nearer to the same tap."""
        tap = pair.sources[0] if pair.sources else pair.expected
        start = pair.actual.index + 1
        return self._expected.is_flat and any(
            other.expected is tap
            and other.difference.rel_l2 < _CLEARLY_NEARER * pair.difference.rel_l2
            for later in self._actual.activations[start : start + _MAX_CLAIMANTS]
            for other in self._matching.near_misses.get(later, ())
        )

    def find_by_name(self, activation: Activation) -> Pair | None:
        """Return the tensor of the same name and size, if the two runs use the same names."""
        names = filter(self._matching.is_name_binding, activation.names)
        return _pair_with_first(activation, self._expected.look_up(names))

    def find_same_layer(self, step: int) -> int | None:
        """Return the reference's step that does the job of `step`, a layer with weights."""
        actual, expected = self._actual, self._expected
        outputs, weights = actual.get_outputs(step), actual.steps[step].weights
        if not actual.is_layer(step) or not outputs:
            return None

        def is_alike(other: int) -> bool:
            # Fusing or splitting layers keeps the number of weights for each element of the output.
            return any(
                expected.steps[other].weights * outputs[0].size == weights * output.size
                for output in expected.get_outputs(other)[:1]
                if output.first_step >= other and not self._is_matched(output)
            )

        given = [y for x in actual.get_inputs(step)[:1] for y in self.list_stand_ins(x)]
        fed_alike = [other for x in given for other in x.consumers if is_alike(other)]
        twin = self._weights.find_twin(step)
        # The twin is further on if the port skips some layers. If it has them, it has mixed them up.
        if twin is not None:
            between = range(fed_alike[0], twin) if fed_alike else ()
            if twin in fed_alike or not any(map(self._weights.are_used, between)):
                return twin
        start = self._matching.progress[outputs[0]] + 1
        upcoming = [
            output.first_step
            for output in expected.activations[start : start + _LOOK_AHEAD]
            if output.is_output and expected.is_layer(output.first_step)
            if _MAX_SPLIT * expected.steps[output.first_step].weights >= weights
        ]
        return next(iter(fed_alike), None) or next(filter(is_alike, upcoming[:1]), None)

    def list_stand_ins(self, activation: Activation) -> list[Activation]:
        """Return the reference's tensors whose values it holds, or will once a norm's gain is applied."""
        partners = self._matching.get_partners(activation)
        norms = [x.first_step for x in partners if self._expected.is_layer(x.first_step)]
        return partners + [x for norm in norms for x in self._expected.get_outputs(norm)[:1]]

    def _find_by_layer(self, activation: Activation) -> Pair | None:
        """Return what the same layer of the reference gives or takes, as the port's does this."""
        candidates = []
        if activation.is_output and (layer := self.find_same_layer(activation.first_step)):
            candidates += self._expected.get_outputs(layer)
        for consumer in activation.consumers:
            is_main_input = self._actual.get_inputs(consumer)[:1] == [activation]
            if is_main_input and (layer := self.find_same_layer(consumer)):
                candidates += self._expected.get_inputs(layer)[:1]
        return _pair_with_first(activation, [x for x in candidates if not self._is_matched(x)])

    def _find_near_miss(self, activation: Activation) -> Pair | None:
        """Return the nearest unmatched tensor of the reference that has the same size."""
        for pair in self._matching.near_misses.get(activation, ()):
            is_whole = pair.size == activation.size
            is_same_kind = activation.is_trivial == pair.expected.is_trivial
            if is_whole and is_same_kind and not self._is_matched(pair.expected):
                return pair
        return None

    def _find_lines(self, activation: Activation) -> Pair | None:
        """Return `activation` as rebuilt from the lines of unmatched tensors near the last match."""
        if activation.is_trivial:
            return None
        last, step = self._matching.progress[activation], activation.first_step
        inputs = self._actual.get_inputs(step) if activation.is_output else []
        has_plain_input = any(x in self._matching.matches for x in inputs[:1])
        if has_plain_input and self._weights.are_laid_out_alike(step):
            return None  # With the reference's own input and weights, it has no other form.
        # What the step was given is not what it should return.
        given = [self.find_lines(x) for x in inputs if self._get_earlier_form(x, activation)]
        taken = {source for pair in given if pair for source in pair.sources}
        nearby = [
            candidate
            for candidate in (*self._expected.activations, *self._expected.intermediates)
            if -_LOOK_BEHIND < candidate.index - last < _LOOK_AHEAD
            if not candidate.is_trivial and candidate not in taken
            # A later activation may match because it is a part of this one.
            if not self._is_matched(candidate)
            or (candidate.size < activation.size and self._matched_at[candidate] > activation.index)
        ]
        return self._line_search.find(activation, nearby)

    def _find_next_tap(self, activation: Activation) -> Pair | None:
        """Return one of the next tensors that has the same size, since a tap has no weights."""
        start = self._matching.progress[activation] + 1
        ahead = self._expected.activations[start : start + _LOOK_AHEAD]
        candidates = [x for x in ahead if 2 * x.size >= activation.size][:_MAX_SKIPPED_TAPS]
        pair = _pair_with_first(activation, [x for x in candidates if not self._is_matched(x)])
        return pair if pair and activation.format else None

    def is_equivalent(self, activation: Activation) -> bool:
        """Return whether it holds the reference's values in a form that a later step can undo."""
        return self._find_form(activation) is not None

    def _find_uncached_form(self, activation: Activation) -> Literal["reordered", "scaled"] | None:
        """Return how an unmatched activation differs from the reference's, if only in form."""
        step = activation.first_step
        is_settled = activation in self._known or activation in self._matching.matches
        if is_settled or not self._actual.steps[step].is_module:
            return None
        if activation.is_trivial and (namesake := self.find_by_name(activation)):
            return "scaled" if _is_same_mask(namesake) else None
        is_layer = activation.is_output and self._actual.is_layer(step)
        given = self._actual.get_inputs(step)[:1] if activation.is_output else []

        def is_close(actual: Array, expected: Array) -> bool:
            difference = measure_difference(actual, expected)
            return self._matching.is_within_tolerance(difference, activation)

        pair = self.find_lines(activation)
        if pair is None and is_layer and not self._weights.are_laid_out_alike(step):
            pair = self.find(activation)
        if pair is None:
            return None
        actual, expected = pair.read_float64()
        # With too few tokens to tell the channels apart, compare each token's sorted values.
        if is_close(*((actual, expected) if pair.line_axes else map(np.sort, (actual, expected)))):
            return "reordered"
        # A port that folds a factor does so in every layer.
        earlier = self._actual.get_earlier_with_same_role(activation)[-1:]
        if any(x in self._matching.matches for x in earlier):
            return None
        gains, offsets = fit_lines(
            actual, expected, pair.line_axes or tuple(range(actual.ndim - 1))
        )
        # A factor is folded into weights, or applied by a block's own code. Other steps pass it on.
        may_be_scaled = (
            not activation.is_output
            or (is_layer and self._weights.find_twin(step) is None)
            or any(self._get_earlier_form(x, activation) == "scaled" for x in given)
        )
        if may_be_scaled and is_close(actual * _find_folded_factor(gains), expected):
            return "scaled"
        # A norm may leave its gain and bias to the next layer.
        norm_weights = self._expected.steps[pair.expected.first_step].weights
        is_bare_norm = not is_layer and norm_weights in (gains.size, 2 * gains.size)
        if is_bare_norm and not self._actual.is_backward:
            return "scaled" if is_close(actual * gains + offsets, expected) else None
        return None

    def _get_earlier_form(self, given: Activation, result: Activation) -> str | None:
        """Return the form of a step's unmatched input, unless the run has long gone wrong."""
        is_recent = self._matching.misses_before[given] < _MAX_MISSES_IN_A_FORM
        is_computed = given.producer is not None and given.index < result.index
        return self._find_form(given) if is_recent and is_computed else None

    def _is_matched(self, expected: Activation) -> bool:
        """Return whether the whole of a tensor of the reference has been matched."""
        return expected in self._matched_at


def _is_same_mask(pair: Pair) -> bool:
    """Return whether both sides mark the same positions, with booleans or with any two numbers."""
    # Padding reads as 0 in floats only, so it is not applied here.
    unpadded = (side.with_padded_values() for side in (pair.actual, pair.expected))
    sides = [to_real_float64(side.array).ravel() for side in unpadded]
    counts = [np.unique(side).size for side in sides]
    is_same_kind = (pair.actual.format is None) == (pair.expected.format is None)
    if max(counts) > 2 or (is_same_kind and min(counts) < 2):
        return False
    agree = np.equal(*(side == side.max() for side in sides))
    # True may stand for a position that is attended to, or for one that is not.
    return bool(agree.all() or not (is_same_kind or agree.any()))


def _find_folded_factor(gains: Array) -> Array:
    """Return the one factor that many lines share, for those lines, and 1 for the others."""
    is_scaled = np.abs(gains - 1) > MAX_SLIGHT_GAIN
    if is_scaled.sum() <= max(_MIN_SCALED_SHARE * is_scaled.size, 1):
        return np.ones(())
    return np.where(is_scaled, np.median(gains[is_scaled]), 1)


def _pair_with_first(activation: Activation, candidates: list[Activation]) -> Pair | None:
    """Pair `activation` with the first of `candidates` that has its size, if any has."""
    fitting = (candidate for candidate in candidates if candidate.size == activation.size)
    return next((align_axes(activation, candidate) for candidate in fitting), None)
