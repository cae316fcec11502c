"""Finding the node of an ONNX graph to blame. Unlike a module, a node shows all that it reads.

A tensor is *sound* if it matches one of the reference, or if a sound one is computed from it. The
fault lies among the unsound tensors from which a wrong one is computed, and is mostly the first.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

from tensorprint.comparison.by_value.views import View
from tensorprint.harness.traces.activation import Activation
from tensorprint.harness.traces.counterparts import Counterparts
from tensorprint.harness.traces.early_returns import is_intermediate_result
from tensorprint.harness.traces.fault import Fault, is_gross
from tensorprint.harness.traces.matching import Matching

_SHAPE_READERS = ("Shape", "Size")
# A right part of a tensor does not vouch for the rest of it.
_PARTIAL_READERS = ("Gather", "Slice", "Split", *_SHAPE_READERS)


def blame_node(matching: Matching, counterparts: Counterparts, known_wrong: Activation) -> Fault:
    """Return the fault from which `known_wrong` has its error."""
    flow = _NodeFlow(matching)
    wrong = flow.find_first_wrong(known_wrong)
    pairs = list(filter(None, [counterparts.find(wrong)]))
    is_output = matching.actual.roots[-1] in wrong.returned_by
    if is_output and matching.matches_whole(wrong):
        # The node is right, but the graph ends too soon, or lists its outputs in another order.
        previous = wrong.producer if is_intermediate_result(matching, wrong) else None
        return Fault(matching.actual.roots[-1], wrong, pairs, previous_child=previous)
    unchecked = flow.list_unchecked(wrong, is_far_off=is_gross(pairs))
    fault = Fault(wrong.producer, wrong, pairs, unchecked=unchecked)
    # If the graph lacks a node, the reference's step takes a tensor that the graph never computes.
    if pairs and pairs[0].expected.is_output and wrong.is_output and not unchecked:
        given = matching.expected.get_inputs(pairs[0].expected.first_step)[:1]
        if given and matching.partners.isdisjoint(given):
            return fault._replace(expected_input=given[0])
    return fault


class _NodeFlow:
    """The dataflow of a port whose steps are the nodes of a graph."""

    def __init__(self, matching: Matching) -> None:
        self._matching = matching
        self._graph = graph = matching.actual
        self._sound: set[Activation] = set()
        for tensor in reversed(graph.activations):
            if matching.matches_whole(tensor) or self._feeds_sound(tensor):
                self._sound.add(tensor)
        # For each place in the graph's repeated structure, how its sound tensors match.
        self._match_by_role: dict[Hashable, list[list[View]]] = defaultdict(list)
        for tensor in self._sound:
            self._match_by_role[self._compute_role(tensor)].append(self._list_parts(tensor))
        self._variable: set[Activation] = set()  # not computed from weights alone
        self._data: set[Activation] = set()  # computed from the inputs' values, not their shapes
        for tensor in graph.activations:
            operands = self._get_operands(tensor)
            if not tensor.is_output or not self._variable.isdisjoint(operands):
                self._variable.add(tensor)
            reads_values = graph.steps[tensor.first_step].kind not in _SHAPE_READERS
            if not tensor.is_output or (reads_values and not self._data.isdisjoint(operands)):
                self._data.add(tensor)

    def find_first_wrong(self, wrong: Activation) -> Activation:
        """Return the earliest source of `wrong` that the reference should have had too."""
        return next(filter(self._should_match, self._list_unsound_sources(wrong)), wrong)

    def list_unchecked(self, wrong: Activation, *, is_far_off: bool) -> tuple[int, ...]:
        """Return the other nodes that could have caused the error of `wrong`, from the latest."""
        sources = [
            x
            for x in self._list_unsound_sources(wrong)[:-1]
            if x in self._data or not x.is_trivial or x.format
        ]
        # A tensor that matches only once it is transposed or sliced may not be the one needed.
        sources += [
            x
            for x in self._get_operands(wrong)
            for pair in self._matching.matches.get(x, ())
            if is_far_off and (pair.is_permuted or pair.expected_view.run)
        ]
        nodes = {x.first_step for x in sources if x.is_output and x in self._variable}
        return tuple(sorted(nodes - {wrong.first_step}, reverse=True))

    def _should_match(self, tensor: Activation) -> bool:
        """Return False for a weight, a mask, or what the graph holds in a form of its own."""
        graph = self._graph
        if not tensor.is_output or tensor not in self._variable:
            return False
        if tensor.is_trivial:
            return graph.is_quantised_activation(tensor)
        if elsewhere := self._match_by_role[self._compute_role(tensor)]:
            parts = self._list_parts(tensor)
            return any(elsewhere) and not (parts and parts in elsewhere)
        # The reference takes a part of a tensor as a view, which is not recorded.
        is_part = graph.steps[tensor.first_step].kind in _PARTIAL_READERS
        return not (is_part and graph.get_inputs(tensor.first_step))

    def _list_parts(self, tensor: Activation) -> list[View]:
        """Return the parts of a tensor that match, in the order of the reference's run."""
        pairs = sorted(self._matching.matches.get(tensor, ()), key=lambda x: x.expected.index)
        return [pair.actual_view for pair in pairs]

    def _feeds_sound(self, tensor: Activation) -> bool:
        graph = self._graph
        uses = [
            (graph.steps[node].kind, result in self._sound)
            for node in tensor.consumers
            for result in graph.get_outputs(node)
            # A mask or a shape may be right although the values that it was made from are not.
            if result.index > tensor.index and (tensor.is_trivial or not result.is_trivial)
        ]
        if any(is_sound and kind not in _PARTIAL_READERS for kind, is_sound in uses):
            return True
        return bool(uses) and all(is_sound for _, is_sound in uses)

    def _list_unsound_sources(self, wrong: Activation) -> list[Activation]:
        """Return, in order, the unsound tensors from which `wrong` is computed, and `wrong`."""
        found = {wrong}
        for tensor in reversed(self._graph.activations[: wrong.index + 1]):
            if tensor in found:
                found.update(x for x in self._get_operands(tensor) if x not in self._sound)
        return sorted(found, key=lambda tensor: tensor.index)

    def _get_operands(self, tensor: Activation) -> list[Activation]:
        graph = self._graph
        return graph.look_up(graph.steps[tensor.first_step].inputs) if tensor.is_output else []

    def _compute_role(self, tensor: Activation) -> Hashable:
        """Return the types of a tensor's node and its neighbours. Nodes' names follow no pattern."""
        steps = self._graph.steps
        before = tuple(steps[x.first_step].kind for x in self._get_operands(tensor))
        after = tuple(steps[node].kind for node in tensor.consumers)
        return before, steps[tensor.first_step].kind, after
