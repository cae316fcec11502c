"""Sorting the port's activations into those that are wrong, harmless, or merely suspect."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping

import numpy as np

from tensorprint.harness.traces.activation import Activation
from tensorprint.harness.traces.counterparts import Counterparts
from tensorprint.harness.traces.gains import has_slight_gain, has_wrong_channel
from tensorprint.harness.traces.matching import Matching
from tensorprint.harness.traces.search import Pair
from tensorprint.harness.traces.weights import WeightEvidence

# If the run goes on matching, an activation is wrong only at this many times its tolerance.
_MARGIN = 2
# A tolerance that was measured by perturbing the weights is more exact, so its margin is smaller.
# Correct steps use about a third of such a tolerance.
_JITTER_MARGIN = 1.5
RECOVERY_LENGTH = 3  # After this many matching taps in a row, the earlier ones did no harm.
_MIN_FADING_LENGTH = 3  # A bias that a port moves to a later layer may put two tensors off.
GROSS_ERROR = 0.2  # No residual dilutes a relative error this large until it looks like rounding.
_MAX_SHRINKAGE = 5  # A step that shrinks a difference by more than this factor has undone it.
_MAX_DILUTION = 15  # An error that a whole block shrinks by more does not make the run fail.
_POOLING_RATIO = 8  # A tensor this many times smaller may be an average, in which errors cancel.
_USUAL_SHARE = 0.75  # If this share of the other layers match at some place, this layer should.
_MAX_EXAMINED = 64  # activations in a row, since finding a counterpart is slow


class Suspects:
    """The status of each activation of the port.

    `failed` holds the outputs or gradients that are known to be wrong, and `passed` the outputs
    that are right.
    """

    def __init__(
        self,
        matching: Matching,
        weights: WeightEvidence,
        counterparts: Counterparts,
        failed: Mapping[Activation, Pair | None],
        passed: Collection[Activation],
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
        # Those that fail the run, whatever follows them. Only the first of these matters.
        self.wrong = set(failed)
        doubtful = (x for x in activations if x in matching.matches or x not in passed)
        if first := next(filter(self._fails_the_run, doubtful), None):
            self.wrong.add(first)
        # A step that holds a wrong tensor is not sound, even if its outputs seem to be.
        self._wrong_steps = set() if first is None else {self._graph.find_enclosing_step(first)}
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
            if suspect in self.wrong:
                return suspect
            is_wrong = self._is_shown_wrong(suspect) or self._is_odd_one_out(suspect)
            if is_wrong and not self._leads_to_a_match(suspect):
                return suspect
        return next(x for x in self.in_order if x in self.wrong or not x.is_trivial)

    def is_in_sound_step(self, activation: Activation) -> bool:
        """Return whether the step that holds it, without returning it, has harmless outputs."""
        block = self._graph.find_enclosing_step(activation)
        return self._has_harmless_outputs(block, after=activation)

    def _leads_to_a_match(self, activation: Activation) -> bool:
        """Return whether it seems grossly off, but the next thing that is made of it is right.

        No step undoes such an error, so the counterpart is not the right one.
        """
        graph, matching = self._graph, self._matching
        block = graph.find_enclosing_step(activation)
        users = activation.consumers or ([] if block is None else [block])
        for later in graph.activations[activation.index + 1 : activation.index + _MAX_EXAMINED]:
            is_similar_in_size = later.size <= activation.size <= 2 * later.size  # It may be fused.
            if later.producer in users and is_similar_in_size and not later.is_trivial:
                partners = matching.get_partners(later)
                # A tensor that only repeats an earlier match may come from something else.
                if all(partner.index > matching.progress[later] for partner in partners):
                    return bool(partners) and self._get_error(activation) > GROSS_ERROR
        return False

    def is_unexplained(self, activation: Activation) -> bool:
        """Return whether a step returns what the reference lacks, and nothing excuses that."""
        return activation.is_output and not (
            self._matching.expected.is_flat  # Taps leave out most tensors.
            or activation in self.harmless
            or self._counterparts.is_equivalent(activation)
            or self._is_ports_own(activation)
            or self._leads_to_a_match(activation)
        )

    def _is_odd_one_out(self, activation: Activation) -> bool:
        """Return whether an output resembles nothing, though the layer before is right at this place."""
        is_equivalent = self._counterparts.is_equivalent
        if not activation.is_output or activation.is_trivial or is_equivalent(activation):
            return False
        earlier = self._graph.get_earlier_with_same_role(activation)[-1:]
        return any(x in self._matching.matches or is_equivalent(x) for x in earlier)

    def _fails_the_run(self, activation: Activation) -> bool:
        """Return whether an activation is wrong even if the outputs match.

        A match within a tight tolerance proves that what came before did no harm. Under a coarse
        one, a residual may merely have diluted an error. A tap has to be right for its own sake.
        """
        matching, step = self._matching, self._steps[activation.first_step]
        if activation.name in step.weight_grads:
            return False  # `backward.py` decides which of those have to match.
        is_coarse = matching.has_coarse_tolerance(activation)
        if not step.is_module and (same_name := self._counterparts.find_by_name(activation)):
            could_be_near_tie = activation.format is None and is_coarse
            return not could_be_near_tie and not matching.is_close(same_name)
        if activation.producer is None or activation.format is None:
            return False
        if is_coarse and self._is_scaled(activation):
            return True
        if activation in matching.matches:
            return False
        return self._fades(activation) or (
            (is_coarse or not step.is_module or self._may_be_diluted(activation))
            and self._should_match(activation)
            and not self._is_absorbed(activation)
            and not self._is_loosely_paired(activation)
            and self._is_shown_wrong(activation, self._choose_margin(activation))
        )

    def _may_be_diluted(self, activation: Activation) -> bool:
        """Return whether a block around it is judged coarsely, and none inside that matches."""
        graph, matching = self._graph, self._matching
        block = graph.find_enclosing_step(activation)
        while block is not None:
            outputs = [x for x in graph.get_outputs(block) if not x.is_trivial]
            if any(map(matching.has_coarse_tolerance, outputs)):
                return True
            if outputs and all(x in matching.matches for x in outputs):
                return False
            block = self._steps[block].parent
        return False

    def _is_scaled(self, activation: Activation) -> bool:
        """Return whether a layer with weights scales its output, or one channel of it."""
        matching, step = self._matching, activation.first_step
        if not (self._graph.is_layer(step) and self._steps[step].checksums):
            return False
        if self._graph.is_backward or not activation.is_output or activation.is_trivial:
            return False
        pairs = matching.matches.get(activation)
        model = matching.tolerance_model
        if model.noise.is_checked_by_step and any(
            model.get_jitter_allowance(x).any() for x in pairs or ()
        ):
            return False  # `correction.py` can tell a gain from rounding that has built up.
        if pairs is None and matching.misses_before[activation] < _MAX_EXAMINED:
            pairs = list(filter(None, [self._counterparts.find(activation)]))
        # With the reference's own weights, a wrong channel can only be a massive one's rounding.
        may_scale_channel = not self._weights.are_copied(step)
        return any(
            has_slight_gain(matching, pair)
            or (may_scale_channel and has_wrong_channel(matching, pair))
            for pair in pairs or ()
        )

    def _fades(self, activation: Activation) -> bool:
        """Return whether an error starts here and lasts until a coarse tolerance hides it.

        Where a correct port holds a tensor in another form, a later step undoes the difference.
        """
        matching, block = self._matching, self._graph.find_enclosing_step(activation)
        stretch = []
        for later in self._graph.activations[activation.index : activation.index + _MAX_EXAMINED]:
            if later.is_trivial:
                continue
            if later not in matching.matches:
                stretch.append(later)
            elif matching.has_coarse_tolerance(later):
                break
            elif block in later.returned_by or (
                later.producer == block and later.size >= activation.size
            ):
                return False  # The block has gone on to something that is exactly right.
        else:
            return False
        if len(stretch) < _MIN_FADING_LENGTH or not self._is_shown_wrong(activation, _MARGIN):
            return False
        errors = [self._get_error(x) for x in stretch if self._is_shown_wrong(x)]
        left = max(pair.difference.rel_l2 for pair in matching.matches[later])
        # The very last tensor may differ in form too, like a norm's output without its gain.
        return len(errors) >= _MIN_FADING_LENGTH and min(errors[-2:]) < _MAX_SHRINKAGE * left

    def _should_match(self, activation: Activation) -> bool:
        """Return whether the other layers, a name or weights show that the reference has it too."""
        matches, misses_before = self._matching.matches, self._matching.misses_before
        # A miss right after another may only have inherited its error.
        other_layers = [
            other
            for other in self._graph.same_role[activation]
            if other is not activation and (other in matches or not misses_before[other])
        ]
        matched = [matches[other] for other in other_layers if other in matches]
        if matched and len(matched) >= _USUAL_SHARE * len(other_layers):
            # A single layer may be a special case, as the first often is.
            pair = self._counterparts.find(activation)
            if len(matched) > 1 or pair is None or self._is_same_kind(pair, matched[0]):
                return True
        if self._counterparts.find_by_name(activation):
            return True
        # Weights are weaker evidence. They count if the run fails anyway, or if all that matches
        # later is small enough to have been pooled.
        is_pooled = activation.size > _POOLING_RATIO * self._largest_later_match[activation.index]
        if not activation.is_output or not (self._failed or is_pooled):
            return False
        twin = self._weights.find_twin(activation.first_step)
        twin_outputs = [] if twin is None else self._matching.expected.get_outputs(twin)
        return any(output.size == activation.size for output in twin_outputs)

    def _is_same_kind(self, pair: Pair, others: list[Pair]) -> bool:
        """Return whether steps of one class made the reference's side of `pair` and of another."""
        steps = self._matching.expected.steps
        kinds = {steps[other.expected.first_step].kind for other in others}
        return steps[pair.expected.first_step].kind in kinds

    def _is_absorbed(self, activation: Activation) -> bool:
        """Return whether a later match shows that its difference from the reference did no harm."""
        graph, matches = self._graph, self._matching.matches
        if any(x in matches and not x.is_trivial for x in graph.get_direct_results(activation)):
            return True
        block = graph.find_enclosing_step(activation)
        left: list[float] = []
        while self._failed and block is not None and not left:
            outputs = graph.get_outputs(block)[:1]
            left = [pair.difference.rel_l2 for x in outputs for pair in matches.get(x, ())]
            block = self._steps[block].parent
        limit = min(GROSS_ERROR, _MAX_DILUTION * max(left, default=0))
        return bool(left) and self._get_error(activation) > limit

    def _is_loosely_paired(self, activation: Activation) -> bool:
        """Return whether its counterpart only correlates with it, as a later tensor would too."""
        pair = self._counterparts.find(activation)
        return bool(pair and pair.line_axes and pair.difference.rel_l2 > GROSS_ERROR)

    def _choose_margin(self, activation: Activation) -> float:
        """Return how many times its tolerance an activation must be off to fail the run by itself."""
        pair = self._counterparts.find(activation)
        if pair and pair.difference.is_uneven:
            return 1
        margin = _JITTER_MARGIN if self._matching.tolerance_model.has_jittered_weights else _MARGIN
        # With one token there is no median row, and a sum may happen to cancel.
        return 2 * margin if activation.size == activation.shape[-1] else margin

    def _get_error(self, activation: Activation) -> float:
        """Return the relative error against the counterpart, or 1 if there is no counterpart."""
        pair = self._counterparts.find(activation)
        return pair.difference.rel_l2 if pair else 1

    def _find_harmless(self) -> None:
        """Fill `harmless`, from the end of the run to its start."""
        later_matches = 0  # in a row, right after this activation
        for activation in reversed(self._graph.activations):
            is_matched = activation in self._matching.matches
            is_tap = not self._steps[activation.first_step].is_module
            is_fine = functools.partial(self._has_harmless_outputs, after=activation)
            # A step that hands it on unchanged, as by adding a tiny epsilon, does not use it.
            users = [step for step in activation.consumers if step not in activation.returned_by]
            # A mask that works in one layer is right. Of other tensors, a layer may read a part.
            enough = any if activation.is_trivial else all
            is_harmless = activation not in self.wrong and (
                is_matched
                or (is_tap and later_matches >= RECOVERY_LENGTH)
                or self.is_in_sound_step(activation)
                or (bool(users) and enough(map(is_fine, users)))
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
        if step is None or step in self._wrong_steps:
            return False
        outputs = [
            output
            for output in self._graph.get_outputs(step)
            if output.index > after.index and (not output.is_trivial or output in self.wrong)
        ]
        return bool(outputs) and self.harmless.issuperset(outputs)

    def _is_shown_wrong(self, activation: Activation, margin: float = 1) -> bool:
        """Return whether it is off from a credible counterpart by `margin` times its tolerance."""
        pair = self._counterparts.find(activation)
        if pair is None or self._matching.compute_error_ratio(pair) <= margin:
            return False
        # It is right too if a layer makes something right of it.
        graph = self._graph
        results = [x for x in graph.get_direct_results(activation) if graph.is_layer(x.first_step)]
        is_equivalent = any(map(self._counterparts.is_equivalent, [activation, *results]))
        is_undone = any(
            _MAX_SHRINKAGE * match.difference.rel_l2 < pair.difference.rel_l2
            for result in results
            for match in self._matching.matches.get(result, ())
            if not result.is_trivial
        )
        return not (is_equivalent or is_undone or self._is_ports_own(activation))

    def _is_ports_own(self, activation: Activation) -> bool:
        """Return whether the earlier layers also have a tensor here that the reference lacks."""
        earlier = self._graph.get_earlier_with_same_role(activation)
        is_own = all(x in self.harmless and x not in self._matching.matches for x in earlier)
        return bool(earlier) and is_own and not self._counterparts.is_equivalent(earlier[-1])
