"""Finding the step to blame for the first wrong activation.

A step is one call of a module. Its own code is what its `forward` does between the calls of its
children. A suspect is an activation of the port that is not known to be harmless, and its partners
are the reference's activations that it matches.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np

from tensorprint.harness.traces.activation import Activation, to_real_float64
from tensorprint.harness.traces.counterparts import Counterparts
from tensorprint.harness.traces.difference import measure_difference
from tensorprint.harness.traces.early_returns import (
    find_early_return,
    find_unfinished_step,
    is_intermediate_result,
)
from tensorprint.harness.traces.fault import Fault, is_gross
from tensorprint.harness.traces.graph import Graph
from tensorprint.harness.traces.layouts import find_misordered, is_first_to_move_channels
from tensorprint.harness.traces.lines import MIN_LINE_LENGTH, fit_lines
from tensorprint.harness.traces.matching import Matching
from tensorprint.harness.traces.nodes import blame_node
from tensorprint.harness.traces.search import UNRELATED_DISTANCE, Pair, align_axes
from tensorprint.harness.traces.suspects import Suspects
from tensorprint.harness.traces.weights import WeightEvidence

_MAX_LATER_TAPS = 8  # about one block


def find_fault(
    matching: Matching,
    failed: Mapping[Activation, Pair | None],
    passed: Collection[Activation] = (),
) -> Fault | None:
    """Return the first fault of the port's run, or None if it has none.

    `failed` holds the activations that are known to be wrong, each with what it should have been.
    `passed` holds the outputs that are right, even if they match nothing as a whole.
    """
    fault = _Localizer(matching, failed, passed).find_fault()
    return fault and fault._replace(is_contained=not failed)


class _Localizer:
    """Goes from the first wrong activation to the step that caused its error."""

    def __init__(
        self,
        matching: Matching,
        failed: Mapping[Activation, Pair | None],
        passed: Collection[Activation],
    ) -> None:
        self._matching = matching
        self._failed = failed
        self._graph = matching.actual
        self._expected = matching.expected
        self._steps = matching.actual.steps
        self._weights = WeightEvidence(matching.actual, matching.expected)
        self._counterparts = Counterparts(matching, self._weights, failed)
        self._suspects = Suspects(matching, self._weights, self._counterparts, failed, passed)

    def find_fault(self) -> Fault | None:
        if not self._suspects.wrong:
            return None
        if self._graph.is_onnx:
            first = min(self._suspects.wrong, key=lambda x: x.index)
            return blame_node(self._matching, self._counterparts, first)
        wrong = self._suspects.find_first_wrong()
        if unfinished := find_unfinished_step(self._matching, self._suspects, wrong):
            return unfinished
        fault = self._assign_blame(wrong)
        if fault.step == wrong.first_step and self._has_odd_weights(fault.step):
            fault = fault._replace(has_odd_weights=True)
        if fault.step is None or fault.is_misordered or fault.expected_input:
            return fault
        unchecked = self._list_unchecked_steps(wrong, fault.step) + self._list_later_taps(wrong)
        return fault._replace(unchecked=unchecked)

    def _list_later_taps(self, wrong: Activation) -> tuple[int, ...]:
        """Return the next tap that is shown to be wrong, if `wrong` is a tap that resembles nothing.

        The reference may simply not record such a tensor, as with queries after their rotation.
        """

        def is_related(tap: Activation) -> bool:
            pair = self._counterparts.find(tap)
            return pair is not None and pair.distance < UNRELATED_DISTANCE

        is_known = wrong in self._failed or self._counterparts.find_by_name(wrong)
        if not self._graph.is_flat or is_known or is_related(wrong):
            return ()
        later = [x for x in self._suspects.in_order if x.index > wrong.index][:_MAX_LATER_TAPS]
        return tuple(x.first_step for x in filter(is_related, later))[:1]

    def _list_unchecked_steps(self, wrong: Activation, blamed: int) -> tuple[int, ...]:
        """Return the producers of the suspects shortly before `wrong`, from the latest.

        A mask or a table that the blamed step is given counts too, wherever it was made.
        """
        parent = self._steps[blamed].parent or 0
        steps = [
            suspect.producer
            for suspect in reversed(self._suspects.in_order)
            if suspect.index < wrong.index and suspect.size > 1
            if blamed in suspect.consumers
            or (suspect.first_step >= parent and not suspect.is_trivial)
            if suspect.producer is not None and suspect.producer != blamed
            if not self._counterparts.is_equivalent(suspect)
        ]
        return tuple(dict.fromkeys(steps))

    def _assign_blame(self, wrong: Activation) -> Fault:
        """Return the fault that explains `wrong`: in its producer, or in what came just before."""
        graph = self._graph
        if wrong in self._matching.matches and wrong not in self._failed:
            # Only a layer with a slight gain or one wrong channel is wrong although it matches.
            # So is a tap that matches another tensor than its namesake.
            is_tap = not self._steps[wrong.first_step].is_module
            namesake = self._counterparts.find_by_name(wrong) if is_tap else None
            pairs = [namesake] if namesake else self._matching.matches[wrong]
            return Fault(wrong.producer, wrong, pairs)
        pairs = list(filter(None, [self._counterparts.find(wrong)]))
        is_final_output = wrong in self._failed and graph.roots and not graph.is_backward
        if is_final_output and is_intermediate_result(self._matching, wrong):
            # If the reference is then in the middle of a step, the port's step has left out the rest.
            if not any(x.consumers or x.returned_by for x in self._matching.get_partners(wrong)):
                return Fault(wrong.producer, wrong, pairs)
            return Fault(graph.roots[-1], wrong, pairs, graph.find_last_child(graph.roots[-1]))
        if is_final_output and (returner := self._find_step_that_swaps(wrong)) is not None:
            return Fault(returner, wrong, [], graph.find_last_child(returner))
        step = wrong.producer
        next_child = None if wrong.is_output else wrong.first_step
        if step is not None and not self._has_guilty_weights(step, wrong, pairs):
            if fault := self._find_wrong_input(step, wrong, pairs):
                return fault
            while step is not None and self._has_suspect_input(step):
                step, next_child = self._steps[step].parent, step
        if step is None:
            return Fault(None, wrong, pairs)
        for given in graph.get_inputs(step)[:1]:
            if given.index < wrong.index and self._suspects.is_unexplained(given):
                return self._assign_blame(given)
        if next_child is None:
            previous = graph.find_last_child(step)
        else:
            previous = graph.find_previous_sibling(next_child)
        fault = self._find_guilty_child(step, wrong, pairs)
        if fault is None and is_gross(pairs):
            # A gross error may come from an earlier tensor that matches, but is not the one needed.
            fault = self._find_misordered(step, wrong) or find_early_return(
                self._matching, step, previous
            )
        return fault or Fault(step, wrong, pairs, previous, next_child)

    def _find_step_that_swaps(self, wrong: Activation) -> int | None:
        """Return the innermost step that returns the misplaced outputs in the model's order."""
        matches = self._matching.matches
        misplaced = [x for x in self._failed if x in matches and not matches[x][0].is_permuted]
        if wrong not in misplaced or len(misplaced) < 2:
            return None
        orders = {
            step: [x for x in self._graph.get_outputs(step) if x in misplaced]
            for step in wrong.returned_by
        }
        return max(step for step, order in orders.items() if order == orders[min(orders)])

    def _has_odd_weights(self, step: int) -> bool:
        return self._graph.is_layer(step) and self._weights.break_pattern(step)

    def _has_guilty_weights(self, step: int, wrong: Activation, pairs: list[Pair]) -> bool:
        """Return whether a layer's weights explain its error, whatever it was given."""
        is_derived = self._graph.is_layer(step) and not self._weights.are_copied(step)
        return self._has_odd_weights(step) or (is_derived and self._explains_error(wrong, pairs))

    def _find_guilty_child(self, step: int, wrong: Activation, pairs: list[Pair]) -> Fault | None:
        """Return a fault in a child of `step` whose output could not be shown wrong by itself."""
        graph, harmless = self._graph, self._suspects.harmless
        results = [
            output
            for child in graph.children.get(step, ())
            for output in graph.get_outputs(child)
            if output.index < wrong.index and output.is_output and output.first_step > step
        ]
        for result in results:
            # A layer may match precisely because it lacks what the other layers have folded in.
            is_cleared = result in harmless and result not in self._matching.matches
            if not is_cleared and self._has_odd_weights(result.first_step):
                return Fault(result.first_step, result, [], has_odd_weights=True)
        for result in reversed(results):
            is_right = result in harmless or self._counterparts.is_equivalent(result)
            if not is_right and self._explains_error(result, pairs):
                return Fault(result.first_step, result, [])
        return None

    def _has_suspect_input(self, step: int) -> bool:
        """Return whether the step's first input may be wrong through its parent's own code."""
        inputs, parent = self._graph.get_inputs(step), self._steps[step].parent
        if parent is None or not inputs or inputs[0].is_output:
            return False
        if not self._suspects.harmless.isdisjoint(inputs):
            return False
        first = inputs[0]
        if any(
            map(self._counterparts.is_equivalent, [first, *self._graph.get_direct_results(first)])
        ):
            return False
        may_be_misloaded = self._steps[step].weights and not self._is_loaded_like_earlier(step)
        return not (may_be_misloaded and self._is_only_moved(first, parent))

    def _is_loaded_like_earlier(self, step: int) -> bool:
        """Return whether a layer has the reference's weights, as does one before it that is right."""
        graph = self._graph
        earlier = [
            y for x in graph.get_outputs(step)[:1] for y in graph.get_earlier_with_same_role(x)
        ]
        return self._weights.are_copied(step) and any(x in self._matching.matches for x in earlier)

    def _is_only_moved(self, activation: Activation, parent: int) -> bool:
        """Return whether the parent's code merely rearranged or sliced a tensor to get it.

        Examples are the patches of an image, and one time step of a projected sequence.
        """
        graph = self._graph
        originals = graph.get_inputs(parent)
        originals += [x for sibling in graph.children[parent] for x in graph.get_outputs(sibling)]
        values = to_real_float64(activation.array)
        return any(
            np.isin(values, to_real_float64(original.array)).all()
            for original in originals
            if original.index < activation.index
        )

    def _find_wrong_input(self, step: int, wrong: Activation, pairs: list[Pair]) -> Fault | None:
        """Return a fault before a layer, if the reference does that layer's job on another input."""
        graph, parent = self._graph, self._steps[step].parent
        inputs = _get_inputs_or_indices(graph, step)
        if not inputs or not graph.is_layer(step) or parent is None:
            return None
        given, layer = inputs[0], self._counterparts.find_same_layer(step)
        if layer is None and len(pairs) == 1 and not is_gross(pairs):
            # The step that made a close counterpart does the same job, wherever it runs.
            other = pairs[0].expected.first_step
            is_alike = self._expected.steps[other].weights == self._steps[step].weights
            layer = other if is_alike and self._expected.is_layer(other) else None
        if layer is None:
            needed = self._find_skipped_outputs(step, given)
        else:
            needed = _get_inputs_or_indices(self._expected, layer)
        if not needed:
            return None
        if needed[0].size != given.size:
            # The port runs the very same layer at another point, such as before a pooling.
            is_moved = given in self._matching.matches and self._weights.are_laid_out_alike(step)
            return Fault(parent, wrong, [], next_child=step) if is_moved else None
        # A step that first adds a residual takes the terms of that input, and returns their sum.
        seen = map(self._counterparts.list_stand_ins, (*inputs, *graph.get_outputs(step)))
        pair = align_axes(given, needed[0])
        if any(needed[0] in stand_ins for stand_ins in seen) or self._matching.is_close(pair):
            return None
        if self._may_take_other_order(step, pair):
            return None
        if given not in self._matching.matches and not given.is_trivial:
            if not (
                is_gross(pairs) and is_first_to_move_channels(graph, self._counterparts, given)
            ):
                return None
            return self._find_misordered(given.first_step, given) or Fault(
                given.producer, given, [pair]
            )
        # Skip the enclosing steps that only pass the input on, if the reference has such steps too.
        # One that has already made something right of the input was right to take it.
        right = [x for x in graph.get_direct_results(given) if x in self._matching.matches]
        last_use = max((x.first_step for x in right if x.index < wrong.index), default=0)
        while len(needed[0].consumers) > 1 and parent > last_use and parent in given.consumers:
            step, parent = parent, self._steps[parent].parent or 0
        previous = graph.find_previous_sibling(step)
        return (
            self._find_misordered(step, wrong)
            or find_early_return(self._matching, parent, previous)
            or Fault(parent, wrong, pairs, previous, step, expected_input=needed[0])
        )

    def _may_take_other_order(self, step: int, inputs: Pair) -> bool:
        """Return whether a layer with re-laid weights gets the right values, only in another order."""
        matching, given = self._matching, inputs.actual
        if given not in matching.matches or self._weights.are_laid_out_alike(step):
            return False
        difference = measure_difference(*(np.sort(x, axis=None) for x in inputs.read_float64()))
        # Under a coarse tolerance, any two tensors of like statistics agree once they are sorted.
        is_telling = not matching.has_coarse_tolerance(given)
        return is_telling and matching.is_within_tolerance(difference, given)

    def _find_skipped_outputs(self, step: int, given: Activation) -> list[Activation]:
        """Return what the reference makes of `given` with weights that the port never uses.

        If `step` has a copy of the reference's weights, it cannot have folded those in.
        """
        return [
            output
            for partner in self._matching.get_partners(given)
            for consumer in partner.consumers
            if self._weights.are_copied(step) and self._expected.steps[consumer].checksums
            if not self._weights.are_used(consumer)
            for output in self._expected.get_outputs(consumer)[:1]
        ]

    def _find_misordered(self, step: int, wrong: Activation) -> Fault | None:
        """Return a fault if `step` works on a tensor that has the right values in a wrong order."""
        pairs = find_misordered(self._matching, self._counterparts, self._suspects, step, wrong)
        if not pairs:
            return None
        return Fault(pairs[0].actual.producer, pairs[0].actual, pairs, is_misordered=True)

    def _explains_error(self, suspect: Activation, pairs: list[Pair]) -> bool:
        """Return whether an error is `suspect` itself, with a gain and an offset for each channel."""
        if len(pairs) != 1 or len(suspect.shape) < 2:
            return False
        actual, expected = pairs[0].read_float64()
        values = to_real_float64(suspect.array)
        for channel_axis in {1, actual.ndim - 1} if values.shape == actual.shape else ():
            if actual.size < MIN_LINE_LENGTH * actual.shape[channel_axis]:
                continue
            axes = tuple(axis for axis in range(actual.ndim) if axis != channel_axis)
            gains, offsets = fit_lines(values, actual - expected, axes)
            rest = measure_difference(actual - values * gains - offsets, expected)
            is_mostly_gone = rest.rel_l2 < pairs[0].difference.rel_l2 / 2
            if is_mostly_gone and self._matching.is_within_tolerance(rest, pairs[0].actual):
                return True
        return False


def _get_inputs_or_indices(graph: Graph, step: int) -> list[Activation]:
    """Return a step's inputs. For a step such as an embedding, those are its indices."""
    return graph.get_inputs(step) or graph.look_up(graph.steps[step].inputs)
