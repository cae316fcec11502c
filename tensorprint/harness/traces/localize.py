"""Finding the step to blame for the first wrong activation.

A step is one call of a module. Its own code is what its `forward` does between the calls of its
children. A suspect is an activation of the port that is not known to be harmless, and its partners
are the reference's activations that it matches.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np

from tensorprint.harness.traces.activation import Activation, to_real_float64
from tensorprint.harness.traces.counterparts import Counterparts
from tensorprint.harness.traces.forms import is_off_by_channel
from tensorprint.harness.traces.matching import Matching
from tensorprint.harness.traces.search import Pair, align_axes
from tensorprint.harness.traces.suspects import GROSS_ERROR, RECOVERY_LENGTH, Suspects
from tensorprint.harness.traces.weights import WeightEvidence

# Two blocks do the same job if their numbers of weights differ by less than this share, which
# allows for norms that are folded in.
_MAX_FOLDED_SHARE = 0.1


class Fault(NamedTuple):
    """Where a run goes wrong. Steps are given by their indices."""

    step: int | None  # None if the fault lies outside all steps
    activation: Activation
    pairs: list[Pair]  # with what the activation should have been, if that is known
    # For a fault in the step's own code: the children that run just before and just after it.
    previous_child: int | None = None
    next_child: int | None = None
    is_misordered: bool = False  # whether the activation has the right values in a wrong layout
    has_odd_weights: bool = False  # whether the step's weights are unlike the other layers'
    expected_input: Activation | None = None  # what `next_child` should have been given
    unchecked: tuple[int, ...] = ()  # other steps that could be to blame


def find_fault(matching: Matching, failed: Mapping[Activation, list[Pair]]) -> Fault | None:
    """Return the first fault of the port's run, or None if it has none.

    `failed` holds the activations that are known to be wrong, each with what it should have been.
    """
    return _Localizer(matching, failed).find_fault()


class _Localizer:
    """Goes from the first wrong activation to the step that caused its error."""

    def __init__(self, matching: Matching, failed: Mapping[Activation, list[Pair]]) -> None:
        self._matching = matching
        self._failed = failed
        self._graph = matching.actual
        self._expected = matching.expected
        self._steps = matching.actual.steps
        self._weights = WeightEvidence(matching.actual, matching.expected)
        self._counterparts = Counterparts(matching, self._weights, failed)
        self._suspects = Suspects(matching, self._weights, self._counterparts, failed)

    def find_fault(self) -> Fault | None:
        if not self._suspects.wrong:
            return None
        wrong = self._suspects.find_first_wrong()
        fault = self._assign_blame(wrong)
        if fault.step == wrong.first_step and self._suspects.comes_from_odd_weights(wrong):
            fault = fault._replace(has_odd_weights=True)
        if fault.step is None or fault.is_misordered or fault.expected_input:
            return fault
        return fault._replace(unchecked=self._list_unchecked_steps(wrong, fault.step))

    def _list_unchecked_steps(self, wrong: Activation, blamed: int) -> tuple[int, ...]:
        """Return the producers of the suspects shortly before `wrong`, from the latest."""
        parent = self._steps[blamed].parent or 0
        steps = [
            suspect.producer
            for suspect in reversed(self._suspects.in_order)
            if suspect.index < wrong.index and suspect.first_step >= parent
            if suspect.size > 1 and not suspect.is_trivial
            if suspect.producer is not None and suspect.producer != blamed
            if not self._suspects.is_equivalent(suspect)
        ]
        return tuple(dict.fromkeys(steps))

    def _assign_blame(self, wrong: Activation) -> Fault:
        """Return the fault that explains `wrong`: in its producer, or in what came just before."""
        graph = self._graph
        # If a reordering explains the whole error, then the order is what is wrong.
        pairs = [
            dataclasses.replace(pair, reordering=None) if self._matching.is_close(pair) else pair
            for pair in self._counterparts.find(wrong)
        ]
        if wrong in self._failed and graph.roots and self._is_intermediate_result(wrong):
            return Fault(graph.roots[-1], wrong, pairs, graph.find_last_child(graph.roots[-1]))
        step = wrong.producer
        next_child = None if wrong.is_output else wrong.first_step
        # A step with wrong weights is at fault whatever it was given.
        has_wrong_weights = self._has_wrong_weights(wrong, pairs)
        while step is not None and not has_wrong_weights and self._has_suspect_input(step):
            step, next_child = self._steps[step].parent, step
        if step is None:
            return Fault(None, wrong, pairs)
        if next_child is None and not has_wrong_weights:
            omission = self._find_omitted_step(step, wrong, pairs)
            if omission is not None:
                return omission
        if next_child is None:
            previous_child = graph.find_last_child(step)
        else:
            previous_child = graph.find_previous_sibling(next_child)
        if odd_child := self._find_child_with_odd_weights(step, wrong):
            return odd_child
        fault = Fault(step, wrong, pairs, previous_child, next_child)
        if pairs and max(pair.difference.rel_l2 for pair in pairs) <= GROSS_ERROR:
            return fault
        # A gross error may come from an earlier tensor that matches, but is not the one needed.
        return (
            self._find_misordered(step, wrong) or self._find_early_return(previous_child) or fault
        )

    def _find_child_with_odd_weights(self, step: int, wrong: Activation) -> Fault | None:
        """Return a fault in a layer of `step` whose weights are unlike the other layers'.

        Its output may even match, as when only this layer lacks a factor that the port folds in.
        """
        for child in self._graph.children.get(step, ()):
            outputs = [x for x in self._graph.get_outputs(child) if x.index < wrong.index]
            if (
                outputs
                and not self._graph.children.get(child)
                and self._weights.break_pattern(child)
            ):
                return Fault(child, outputs[0], [], has_odd_weights=True)
        return None

    def _is_intermediate_result(self, output: Activation) -> bool:
        """Return whether the port's `output` matches a tensor that the reference does not return."""
        expected = self._expected
        expected_outputs = {x for root in expected.roots for x in expected.get_outputs(root)}
        partners = self._matching.get_partners(output)
        return bool(partners) and expected_outputs.isdisjoint(partners)

    def _has_wrong_weights(self, wrong: Activation, pairs: list[Pair]) -> bool:
        """Return whether the weights of the step that returned `wrong` explain its error."""
        if self._suspects.comes_from_odd_weights(wrong):
            return True
        step = wrong.first_step
        return bool(
            wrong.is_output
            and self._steps[step].checksums
            and pairs
            and self._weights.find_twin(step) is None
            and not any(map(self._counterparts.find, self._graph.get_inputs(step)))
            and is_off_by_channel(self._matching, pairs[0])
        )

    def _has_suspect_input(self, step: int) -> bool:
        """Return whether the step's first input may be wrong through its parent's own code.

        It is cleared if an input of the step is known to be harmless, or if it only holds right
        values in another form or order.
        """
        inputs, parent = self._graph.get_inputs(step), self._steps[step].parent
        if parent is None or not inputs or inputs[0].is_output:
            return False
        if not self._suspects.harmless.isdisjoint(inputs):
            # Any slice of a right tensor matches, so a match does not show that it is the right one.
            return self._weights.are_copied(step) and self._is_unused_slice(inputs[0])
        first = inputs[0]
        if any(
            map(self._suspects.is_equivalent, [first, *self._suspects.get_direct_results(first)])
        ):
            return False
        return not (self._steps[step].weights and self._is_only_moved(first, parent))

    def _is_unused_slice(self, activation: Activation) -> bool:
        """Return whether it matches a part of a tensor that no step of the reference takes."""
        pairs = self._matching.matches.get(activation, ())
        return any(pair.expected_view.run and not pair.expected.consumers for pair in pairs)

    def _is_only_moved(self, activation: Activation, parent: int) -> bool:
        """Return whether the parent's code merely rearranged or sliced a trusted tensor to get it.

        Examples are the patches of an image, and one time step of a projected sequence. The
        output of a sibling is trusted if that has the reference's weights and a matching input.
        """
        graph = self._graph
        originals = [
            original
            for original in graph.get_inputs(parent)
            if original.size == activation.size and original.shape != activation.shape
        ]
        if not self._counterparts.find(activation):
            for sibling in graph.children[parent]:
                is_fed_rightly = self._suspects.harmless.issuperset(graph.get_inputs(sibling))
                if is_fed_rightly and self._weights.are_copied(sibling):
                    originals += [
                        x for x in graph.get_outputs(sibling) if x.index < activation.index
                    ]
        values = to_real_float64(activation.array)
        return any(np.isin(values, to_real_float64(original.array)).all() for original in originals)

    def _find_omitted_step(self, step: int, wrong: Activation, pairs: list[Pair]) -> Fault | None:
        """Return a fault before `step`, if the reference does that step's job on another input."""
        expected_input = self._find_expected_input(step, pairs)
        if expected_input is None:
            return None
        # Skip the enclosing steps that only pass the input on, if the reference has such steps too.
        consumers = self._graph.get_inputs(step)[0].consumers
        if len(expected_input.consumers) > 1:
            while (parent := self._steps[step].parent) and parent in consumers:
                step = parent
        previous = self._graph.find_previous_sibling(step)
        return self._find_early_return(previous) or Fault(
            self._steps[step].parent, wrong, pairs, previous, step, expected_input=expected_input
        )

    def _find_expected_input(self, step: int, pairs: list[Pair]) -> Activation | None:
        """Return the input of the reference's step for the same job, if `step` got another tensor."""
        inputs, actual_step = self._graph.get_inputs(step), self._steps[step]
        if not (pairs and inputs and actual_step.weights) or actual_step.parent is None:
            return None
        if inputs[0] not in self._matching.matches:
            return None
        twin = self._weights.find_twin(step)
        if twin is not None:
            same_job = [twin]
        else:
            output = pairs[0].expected
            same_job = [
                index
                for index in output.returned_by
                if self._expected.steps[index].weights * pairs[0].size
                == actual_step.weights * output.size
            ]
        expected_inputs = [
            candidate
            for index in same_job
            for candidate in self._expected.get_inputs(index)[:1]
            if candidate.size == inputs[0].size
        ]
        expected_inputs = expected_inputs or self._find_skipped_outputs(step, inputs[0])
        # A step that first adds a residual takes the terms of that input, and returns their sum.
        seen = {
            partner
            for activation in (*inputs, *self._graph.get_outputs(step))
            for partner in self._matching.get_partners(activation)
        }
        return expected_inputs[-1] if expected_inputs and seen.isdisjoint(expected_inputs) else None

    def _find_skipped_outputs(self, step: int, given: Activation) -> list[Activation]:
        """Return what the reference makes of `given` with weights that the port never uses.

        If `step` has a copy of the reference's weights, it cannot have folded those in.
        """
        if not self._weights.are_copied(step):
            return []
        outputs = []
        for partner in self._matching.get_partners(given):
            for consumer in partner.consumers:
                skipped = self._expected.steps[consumer]
                is_unused = self._graph.steps_by_checksum.keys().isdisjoint(skipped.checksums)
                if skipped.checksums and is_unused and skipped.weights != self._steps[step].weights:
                    outputs += self._expected.get_outputs(consumer)[:1]
        return [output for output in outputs if output.size == given.size]

    def _find_early_return(self, block: int | None) -> Fault | None:
        """Return a fault if `block` returns a tensor that the reference's block processes further."""
        graph, matching, expected = self._graph, self._matching, self._expected
        if block is None or not graph.children.get(block):
            return None
        inputs, outputs = graph.get_inputs(block), graph.get_outputs(block)
        if not inputs or not outputs or outputs[0] not in matching.matches:
            return None
        weights = self._steps[block].weights
        same_job = [
            step
            for partner in matching.get_partners(inputs[0])
            for step in partner.consumers
            if step not in expected.roots
            if abs(expected.steps[step].weights - weights) < _MAX_FOLDED_SHARE * weights
        ]
        expected_outputs = expected.get_outputs(same_job[0]) if same_job else []
        if not expected_outputs or expected_outputs[0].size != outputs[0].size:
            return None
        if expected_outputs[0] in matching.matched_parts:
            return None
        pair = align_axes(outputs[0], expected_outputs[0])
        return Fault(block, outputs[0], [pair], graph.find_last_child(block))

    def _find_misordered(self, step: int, wrong: Activation) -> Fault | None:
        """Return a fault if `step` works on a tensor that has the right values in a wrong layout."""
        earlier = self._graph.activations[: wrong.index]
        candidates = []
        if step != 0:  # The first step is the whole model, which has too many children to suspect.
            candidates += [x for x in earlier if self._steps[x.first_step].parent == step]
        if self._steps[step].is_module:
            candidates += self._graph.get_inputs(step)
        else:
            candidates += earlier[-RECOVERY_LENGTH:]
        for candidate in candidates:
            pairs = self._matching.matches.get(candidate)
            is_result = candidate.is_output and not candidate.is_trivial
            if pairs and is_result and self._has_odd_layout(candidate):
                return Fault(candidate.producer, candidate, pairs, is_misordered=True)
        return None

    def _has_odd_layout(self, activation: Activation) -> bool:
        """Return whether an activation has the right values in an unexpected layout.

        A projection's output is compared with the same output in earlier layers, if there are any.
        Otherwise the test is whether its fused parts are in another order than the reference's.
        """
        step = self._steps[activation.first_step]
        order = [partner.index for partner in self._matching.get_partners(activation)]
        is_projection = step.checksums or (not step.is_module and len(order) > 1)
        earlier = self._graph.get_earlier_with_same_role(activation)
        if earlier and is_projection:
            return self._describe_layout(activation) not in map(self._describe_layout, earlier)
        return order != sorted(order)

    def _describe_layout(self, activation: Activation) -> list[Hashable]:
        """Return which tensors an activation matches and through which views, in any layer."""
        return [
            (self._expected.compute_role(pair.expected), pair.actual_view, pair.expected_view)
            for pair in self._matching.matches.get(activation, ())
        ]
