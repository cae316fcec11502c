"""Sorting the port's activations into those that are wrong, harmless, or merely suspect.

A step is a call of a module, or a tap: a single value that was recorded by hand. An activation
matches if the reference has the same values, within the tolerance. Otherwise its counterpart is the
tensor of the reference that it probably should have equalled.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from tensorprint.harness.traces.activation import Activation
from tensorprint.harness.traces.counterparts import Counterparts
from tensorprint.harness.traces.difference import MEDIAN_ROW, UPPER_ROW
from tensorprint.harness.traces.forms import is_equivalent_form
from tensorprint.harness.traces.gains import has_scaled_channel, has_slight_gain
from tensorprint.harness.traces.matching import Matching
from tensorprint.harness.traces.search import Pair
from tensorprint.harness.traces.weights import WeightEvidence

# If the run goes on matching, an activation is wrong only at this many times its tolerance.
_MARGIN = 2
# A tolerance that was measured by perturbing the weights is more exact, so its margin is smaller.
# Correct steps use about a third of such a tolerance.
_JITTER_MARGIN = 1.5
RECOVERY_LENGTH = 3  # After this many matching taps in a row, the earlier ones did no harm.
GROSS_ERROR = 0.2  # No residual dilutes a relative error this large until it looks like rounding.
_SLIGHT_ERROR = 0.05  # An equivalent form, such as one with a gain folded in, is further off.
# No step shrinks a real error by more than this factor. If one seems to, the counterpart is wrong.
_MAX_SHRINKAGE = 5
_POOLING_RATIO = 8  # A tensor this many times smaller may be an average, in which errors cancel.
_UNEVEN_RATIO = 8  # Rounding never makes a tenth of the rows this much worse than the median row.
_USUAL_SHARE = 0.75  # If this share of the other layers match at some place, this layer should.
_MAX_EXAMINED = 64  # suspects, since finding a counterpart is slow


class Suspects:
    """The status of each activation of the port.

    `failed` holds the outputs or gradients that are known to be wrong.
    """

    def __init__(
        self,
        matching: Matching,
        weights: WeightEvidence,
        counterparts: Counterparts,
        failed: Mapping[Activation, list[Pair]],
    ) -> None:
        self._matching = matching
        self._weights = weights
        self._counterparts = counterparts
        self._failed = failed
        self._graph = matching.actual
        self._steps = matching.actual.steps
        activations = self._graph.activations
        matched_sizes = [x.size if x in matching.matches else 0 for x in activations]
        self._largest_later_match = np.maximum.accumulate(matched_sizes[::-1])[::-1]
        # Those that match, or that feed a harmless one. A port may have tensors of its own.
        self.harmless: set[Activation] = set()
        self._scaled = set(filter(self._is_scaled, activations))
        # Those that fail the run, whatever follows them.
        self.wrong = {*failed, *self._scaled, *filter(self._is_wrong_by_itself, activations)}
        if self.wrong:
            self._find_harmless()
        # Those that could be where the run goes wrong, in order. The model's inputs are not.
        self.in_order = [
            x
            for x in activations
            if x not in self.harmless and (x.producer is not None or x in self.wrong)
        ]

    def find_first_wrong(self) -> Activation:
        """Return the first suspect that is shown to be wrong, or else the first suspect."""
        for suspect in self.in_order[:_MAX_EXAMINED]:
            if self._is_shown_wrong(suspect) or self.comes_from_odd_weights(suspect):
                return suspect
        return next(x for x in self.in_order if x in self.wrong or not x.is_trivial)

    def comes_from_odd_weights(self, activation: Activation) -> bool:
        """Return whether it is the output of a layer whose weights seem to be ported wrongly.

        Either the reference has the weights of every such layer but this one, or this layer alone
        arranges them differently and its output is no harmless variation of the reference's.
        """
        if not activation.is_output or self._graph.children.get(activation.first_step):
            return False
        step = activation.first_step
        if self._weights.are_altered(step):
            return True
        return self._weights.break_pattern(step) and not self.is_equivalent(activation)

    def is_equivalent(self, activation: Activation) -> bool:
        """Return whether it holds its counterpart's values in a form that a later step can undo."""
        pairs = self._counterparts.find(activation)
        return bool(pairs) and all(is_equivalent_form(self._matching, pair) for pair in pairs)

    def _is_scaled(self, activation: Activation) -> bool:
        """Return whether a layer with weights scales its 16-bit output, or one channel of it."""
        matching, step = self._matching, activation.first_step
        is_layer = bool(self._steps[step].checksums) and not self._graph.children.get(step)
        if not (is_layer and activation.is_output) or activation.is_trivial:
            return False
        if self._graph.is_backward or not matching.has_coarse_tolerance(activation):
            return False
        pairs = matching.matches.get(activation)
        if pairs is None and matching.misses_before[activation] < _MAX_EXAMINED:
            pairs = self._counterparts.find(activation)
        # With the reference's own weights, a wrong channel can only be a massive one's rounding.
        may_scale_channel = not self._weights.are_copied(step)
        return any(
            has_slight_gain(matching, pair) or (may_scale_channel and has_scaled_channel(pair))
            for pair in pairs or ()
        )

    def _is_wrong_by_itself(self, activation: Activation) -> bool:
        """Return whether an activation should match and clearly does not, even if the outputs do.

        In float32, a later match proves that it did no harm. In 16 bits, a residual may merely
        have diluted its error. A tap or a dump has to be right for its own sake.
        """
        matching = self._matching
        step = self._steps[activation.first_step]
        if activation.name in step.weight_grads:
            return False  # `backward.py` decides which of those have to match.
        is_coarse = matching.has_coarse_tolerance(activation)
        if not step.is_module and (same_name := self._counterparts.find_by_name(activation)):
            could_be_near_tie = activation.format is None and is_coarse
            return not could_be_near_tie and not matching.is_close(same_name[0])
        if activation in matching.matches:
            return False
        if activation.producer is None or activation.format is None:
            return False
        if step.is_module and (not is_coarse or self._feeds_a_match(activation)):
            return False
        if (
            self._failed
            and self._get_block_output(activation) in matching.matches
            and self._get_error(activation) > GROSS_ERROR
        ):
            return False  # Its block would not match if this were a real error.
        if not (self._should_match(activation) or self._spoils_its_block(activation)):
            return False
        return self._has_matching_input(activation) and self._is_shown_wrong(
            activation, self._choose_margin(activation)
        )

    def _should_match(self, activation: Activation) -> bool:
        """Return whether the other layers, a name or weights show that the reference has it too."""
        other_layers = [
            other
            for other in self._graph.same_role[activation]
            if other is not activation and self._has_matching_input(other)
        ]
        matched = sum(other in self._matching.matches for other in other_layers)
        if other_layers and matched >= _USUAL_SHARE * len(other_layers):
            return True
        if self._counterparts.find_by_name(activation):
            return True
        # Weights are weaker evidence. They count if the run fails anyway, or if all that matches
        # later is small enough to have been pooled.
        is_pooled = activation.size > _POOLING_RATIO * self._largest_later_match[activation.index]
        if not activation.is_output or not (self._failed or is_pooled):
            return False
        return self._weights.find_twin(activation.first_step) is not None

    def _choose_margin(self, activation: Activation) -> float:
        """Return how many times its tolerance an activation must be off to fail the run by itself."""
        for pair in self._counterparts.find(activation):
            errors = pair.difference.errors
            # Rounding is about the same in every row, but the effect of a wrong mask is not.
            if errors[UPPER_ROW] > _UNEVEN_RATIO * errors[MEDIAN_ROW]:
                return 1
        return _JITTER_MARGIN if self._matching.tolerance_model.has_jittered_weights else _MARGIN

    def _get_error(self, activation: Activation) -> float:
        """Return the relative error against the counterpart, or 1 if there is no counterpart."""
        pairs = self._counterparts.find(activation)
        return max((pair.difference.rel_l2 for pair in pairs), default=1)

    def _get_block_output(self, activation: Activation) -> Activation | None:
        """Return the first output of the innermost step that uses `activation` internally."""
        block = self._graph.find_enclosing_step(activation)
        return None if block is None else next(iter(self._graph.get_outputs(block)), None)

    def _spoils_its_block(self, activation: Activation) -> bool:
        """Return whether it is slightly off, and the enclosing module's output is off by less."""
        output = self._get_block_output(activation)
        return (
            output is not None
            and output not in self._matching.matches
            and self._get_error(output) < self._get_error(activation) < _SLIGHT_ERROR
            and self._is_shown_wrong(output)
        )

    def _has_matching_input(self, activation: Activation) -> bool:
        """Return whether the first input of the step that produced `activation` matches.

        If the reference does not show that input, as inside a fused attention, look further back.
        """
        matches = self._matching.matches
        if not self._steps[activation.first_step].is_module:
            return activation.index == 0 or self._graph.activations[activation.index - 1] in matches
        inputs = [] if activation.producer is None else self._graph.get_inputs(activation.producer)
        if not inputs or inputs[0] in matches:
            return True
        first = inputs[0]
        return (
            first.index < activation.index
            and first.producer not in (None, activation.producer)
            and not self._counterparts.find(first)
            and self._has_matching_input(first)
        )

    def get_direct_results(self, activation: Activation) -> list[Activation]:
        """Return the first output of each childless step that takes `activation`."""
        return [
            output
            for step in activation.consumers
            if not self._graph.children.get(step)
            for output in self._graph.get_outputs(step)[:1]
            if output.index > activation.index
        ]

    def _feeds_a_match(self, activation: Activation) -> bool:
        results = self.get_direct_results(activation)
        return any(x in self._matching.matches and not x.is_trivial for x in results)

    def _find_harmless(self) -> None:
        """Fill `harmless`, from the end of the run to its start."""
        later_matches = 0  # in a row, right after this activation
        for activation in reversed(self._graph.activations):
            is_matched = activation in self._matching.matches
            is_tap = not self._steps[activation.first_step].is_module
            users = (self._graph.find_enclosing_step(activation), *activation.consumers)
            is_harmless = activation not in self.wrong and (
                is_matched
                or (is_tap and later_matches >= RECOVERY_LENGTH)
                or any(self._has_harmless_outputs(step, after=activation) for step in users)
            )
            if is_harmless:
                self.harmless.add(activation)
            if activation.is_trivial:
                continue
            if not is_harmless:
                later_matches = 0
            elif is_matched:
                later_matches += 1

    def _has_harmless_outputs(self, step: int | None, *, after: Activation) -> bool:
        """Return whether a step has outputs that come after `after`, and all are harmless."""
        if step is None:
            return False
        outputs = [
            output
            for output in self._graph.get_outputs(step)
            if output.index > after.index and (not output.is_trivial or output in self.wrong)
        ]
        return bool(outputs) and self.harmless.issuperset(outputs)

    def _is_shown_wrong(self, activation: Activation, margin: float = 1) -> bool:
        """Return whether it is off from its counterpart by `margin` times its tolerance.

        It must not be an equivalent form of the counterpart, and the counterpart must be credible.
        """
        if activation in self._failed or activation in self._scaled:
            return True
        if activation.is_output and self._weights.are_altered(activation.first_step):
            return True
        pairs = self._counterparts.find(activation)
        if not pairs or max(map(self._matching.compute_error_ratio, pairs)) <= margin:
            return False
        if self.is_equivalent(activation):
            return False
        # If the earlier layers match nothing here and still do no harm, the tensor is the port's
        # own, unless they hold the reference's values in another form.
        earlier = self._graph.get_earlier_with_same_role(activation)
        is_own = all(x in self.harmless and x not in self._matching.matches for x in earlier)
        if earlier and is_own and not self.is_equivalent(earlier[-1]):
            return False
        error = self._get_error(activation)
        return not any(
            _MAX_SHRINKAGE * pair.difference.rel_l2 < error < np.inf
            for result in self.get_direct_results(activation)
            for pair in self._counterparts.find(result)
        )
