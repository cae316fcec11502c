"""Which gradients have to match: those of the activations and weights that matched going forward."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tensorprint.comparison.by_value.views import WHOLE
from tensorprint.harness.traces.activation import SAMPLE_SIZE, Activation, to_real_float64
from tensorprint.harness.traces.difference import measure_difference
from tensorprint.harness.traces.graph import Graph
from tensorprint.harness.traces.lines import LineSearch
from tensorprint.harness.traces.matching import Matching
from tensorprint.harness.traces.search import Pair, align_axes
from tensorprint.harness.traces.weights import WeightEvidence
from tensorprint.reports.harness.trace_records import GradientGap

# A bias before a softmax or a norm has a true gradient of 0, so its computed one is pure rounding.
# It is skipped if its norm is below this many epsilons of the gradient that its step receives.
_CANCELLED_EPSILONS = 16
# A gradient's inner product with its weight may err by this many tolerances, and by at least this
# share of its size, since one model may have rounded the weight.
_PRODUCT_MARGIN = 4
_MIN_PRODUCT_ERROR = 0.02
_MIN_EPSILON = 1e-5  # Long float32 sums err by more than one float32 epsilon.


class GradientCheck:
    """The verdict on the final gradients: those of the weights, the inputs and the first activation."""

    def __init__(self, forward: Matching, backward: Matching) -> None:
        self._forward = forward
        self._backward = backward
        # The port's wrong gradients, each paired with the reference's nearest one.
        self.wrong: dict[Activation, Pair | None] = {}
        # The paths of the steps whose weights the reference holds in another form, or not at all.
        self.unchecked: list[str] = []
        self._check_first_activations()
        compared = set(backward.partners)
        weights = WeightEvidence(forward.actual, forward.expected)
        for index, step in enumerate(forward.actual.steps):
            if not step.weight_grads:
                continue
            # A weight that the port has derived from the reference's has another gradient.
            candidates = [] if weights.are_derived(index) else self._find_candidates(index)
            candidates = candidates or self._find_candidates_by_weights(index)
            compared.update(candidates)
            for gradient in self._list_telling_gradients(index):
                if candidates and self._can_be_found(gradient, candidates):
                    alike = [x for x in candidates if x.shape == gradient.shape]
                    is_alike = bool(alike) and weights.are_laid_out_alike(index)
                    self._check(gradient, alike if is_alike else candidates, is_alike)
                    # Only a weight may have its elements in another order.
                    may_be_reordered = gradient in self.wrong and not is_alike
                    if may_be_reordered and _matches_in_any_order(backward, gradient, candidates):
                        del self.wrong[gradient]
                    if not (is_alike or self._is_laid_out_like_its_weight(gradient, candidates)):
                        self.wrong.setdefault(gradient, None)
                elif gradient not in backward.matches and step.path not in self.unchecked:
                    self.unchecked.append(step.path)
        self.unchecked = self.unchecked or [
            step.path
            for index, step in enumerate(backward.expected.steps)
            if not compared.issuperset(_list_clear_gradients(backward, backward.expected, index))
        ]

    def _check_first_activations(self) -> None:
        """Check the inputs, or else the first activation that matched and has both gradients."""
        is_first = True
        for activation, pairs in self._forward.matches.items():
            if not is_first and (activation.producer is not None or activation.is_trivial):
                continue
            actual = _get_gradients(self._backward.actual, [activation])
            expected = _get_gradients(self._backward.expected, [x.expected for x in pairs])
            if actual and expected:
                is_alike = all(x.actual_view == x.expected_view == WHOLE for x in pairs)
                if not all(self._agrees_as_laid_out(actual[-1], pair) for pair in pairs):
                    self._check(actual[-1], expected, is_alike)
                is_first = False

    def _agrees_as_laid_out(self, gradient: Activation, forward: Pair) -> bool:
        """Return whether a gradient is right in the part and the layout in which its tensor matched."""
        return gradient.shape == forward.actual.shape and any(
            self._backward.is_close(dataclasses.replace(forward, actual=gradient, expected=other))
            for other in _get_gradients(self._backward.expected, [forward.expected])
            if other.shape == forward.expected.shape
        )

    def _check(self, gradient: Activation, candidates: list[Activation], is_alike: bool) -> None:
        """Require a match with one of `candidates`: as they lie if `is_alike`, else with permuted axes."""
        if not is_alike and set(self._backward.get_partners(gradient)) & set(candidates):
            return
        pair_up = Pair if is_alike else align_axes
        pairs = [pair_up(gradient, x) for x in candidates if x.size == gradient.size]
        if not any(map(self._backward.is_close, pairs)):
            self.wrong[gradient] = min(pairs, key=lambda x: x.difference.rel_l2, default=None)

    def _is_laid_out_like_its_weight(
        self, gradient: Activation, candidates: list[Activation]
    ) -> bool:
        """Return False if a fused or transposed matrix has the right gradients in the wrong places."""
        actual, expected = self._backward.actual, self._backward.expected
        own = actual.steps[gradient.first_step].weight_products.get(gradient.name)
        products = {x: expected.steps[x.first_step].weight_products.get(x.name) for x in candidates}
        others = {x: product[0] for x, product in products.items() if product}
        if own is None or _total_size(list(others)) != gradient.size:
            return True
        share = max(
            _MIN_PRODUCT_ERROR, _PRODUCT_MARGIN * self._backward.get_row_tolerance(gradient)
        )
        errors = np.abs(own[0] - np.sum(list(others.values()), axis=0))
        return bool((errors <= share * np.abs(own).max(0)).all())

    def _can_be_found(self, gradient: Activation, candidates: list[Activation]) -> bool:
        """Return False for a small fused or split bias, which a coarse tolerance lets match anything."""
        is_whole = any(x.size == gradient.size for x in candidates)
        is_small = gradient.size < SAMPLE_SIZE
        return is_whole or not (is_small and self._backward.has_coarse_tolerance(gradient))

    def _find_candidates(self, step: int) -> list[Activation]:
        """Return the gradients of the reference's weights that do the job of this step's weights.

        If the reference computes the step's output with as many weights, those are taken to be the
        same weights. Otherwise the result is empty.
        """
        forward, backward = self._forward, self._backward
        inputs, outputs = forward.actual.get_inputs(step), forward.actual.get_outputs(step)
        # A layer whose input is only an intermediate of the reference has something folded in.
        is_matched = all(
            any(partner.consumers or partner.returned_by for partner in forward.get_partners(x))
            for x in (*inputs[:1], *outputs[:1])
        )
        if not (outputs and is_matched):
            return []
        partners = forward.get_partners(outputs[0])
        actual = backward.actual.look_up(backward.actual.steps[step].weight_grads)
        expected: list[Activation] = []
        # Several steps may return the same values, as two norms with their initial weights do.
        own = [x for x in outputs[0].returned_by if backward.actual.steps[x].weight_grads]
        for partner in partners:
            others = [x for x in partner.returned_by if backward.expected.steps[x].weight_grads]
            position = own.index(step) if step in own and len(own) == len(others) else 0
            for other in others[position : position + 1]:
                expected += backward.expected.look_up(backward.expected.steps[other].weight_grads)
        # Fusing or splitting a layer keeps the number of weights for each element of the output.
        sizes = _total_size(actual) * _total_size(partners), _total_size(expected) * outputs[0].size
        return expected if sizes[0] == sizes[1] else []

    def _find_candidates_by_weights(self, step: int) -> list[Activation]:
        """Return the gradients of the very same weights in the reference, whatever they compute."""
        actual, expected = self._backward.actual, self._backward.expected
        twin = _find_holder_of_same_weights(self._backward, step)
        if twin is None:
            return []
        # If a model has folded a weight into another too, its copy has only a part of the gradient.
        may_be_folded = actual.steps_by_checksum.keys() != expected.steps_by_checksum.keys()
        checksum = actual.steps[step].checksums[0]
        calls = [len(graph.steps_by_checksum[checksum]) for graph in (actual, expected)]
        if may_be_folded and calls[0] == calls[1]:
            return []
        ours = actual.look_up(actual.steps[step].weight_grads)
        theirs = expected.look_up(expected.steps[twin].weight_grads)
        return theirs if _total_size(ours) == _total_size(theirs) else []

    def _list_telling_gradients(self, step: int) -> Iterator[Activation]:
        """Yield the gradients of a step's weights, without those that are pure rounding."""
        graph = self._backward.actual
        outputs = self._forward.actual.get_outputs(step)[:1]
        clear = _list_clear_gradients(self._backward, graph, step)
        for gradient in graph.look_up(graph.steps[step].weight_grads):
            is_bias = len(gradient.shape) == 1 or any(gradient.size <= x.shape[-1] for x in outputs)
            if gradient in clear or (not is_bias and _compute_norm(gradient)):
                yield gradient


def _list_clear_gradients(backward: Matching, graph: Graph, step: int) -> list[Activation]:
    """Return the gradients of a step's weights that are too large to be pure rounding."""
    gradients = graph.look_up(graph.steps[step].weight_grads)
    received = max(map(_compute_norm, graph.get_inputs(step) if gradients else ()), default=0)
    epsilon = max(backward.tolerance_model.coarsest_rounding, _MIN_EPSILON)
    return [x for x in gradients if _compute_norm(x) > _CANCELLED_EPSILONS * epsilon * received]


def _matches_in_any_order(
    backward: Matching, gradient: Activation, candidates: list[Activation]
) -> bool:
    """Return whether the gradient of a fused, split or reordered weight holds the right values."""
    lines = LineSearch().find(gradient, candidates)
    if lines and backward.is_close(lines):
        return True
    is_vector = len(gradient.shape) == 1
    holds_all = gradient.size == _total_size(candidates)  # as a flat parameter of FSDP does
    parts = [x.array.ravel() for x in candidates if holds_all or (len(x.shape) == 1) == is_vector]
    # Ignoring the order hides much of an error, so it is only evidence if the tolerance is tight.
    if not parts or backward.has_coarse_tolerance(gradient):
        return False
    values, pool = (np.sort(to_real_float64(x).ravel()) for x in (gradient.array, np.hstack(parts)))
    if is_vector and pool.size > values.size:  # a part of a fused bias
        pool = pool[np.searchsorted((pool[1:] + pool[:-1]) / 2, values)]
    tolerance = backward.get_row_tolerance(gradient)
    return pool.size == values.size and measure_difference(values, pool).rel_l2 <= tolerance


class OneSidedGradient(NamedTuple):
    """A step of the port at which only one of the models has a gradient."""

    step: int
    kind: GradientGap


def find_one_sided_gradient(forward: Matching, backward: Matching) -> OneSidedGradient | None:
    """Return the last step where one model has a gradient, and the other none or only zeros."""
    if gap := _find_cut(forward, backward):
        return gap
    for activation in reversed(forward.matches):
        partners = [] if activation.is_trivial else forward.get_partners(activation)
        for partner in partners:
            port, reference = (backward.actual, activation), (backward.expected, partner)
            if _is_unreached_input(*port) and _has_gradient(*reference):
                return OneSidedGradient(activation.first_step, "cut")
            if _is_unreached_input(*reference) and _has_gradient(*port):
                return OneSidedGradient(activation.first_step, "uncut")
            port_steps, reference_steps = ((graph, x.returned_by) for graph, x in (port, reference))
            if (step := _find_unreached_weights(backward, port_steps, reference_steps)) is not None:
                return OneSidedGradient(step, "lost")
            if _find_unreached_weights(backward, reference_steps, port_steps) is not None:
                steps = [x for x in activation.returned_by if backward.actual.steps[x].weight_grads]
                return OneSidedGradient(steps[0], "surplus")
    # A module that one model calls step by step, as an RNN, returns nothing that matches whole.
    for index in reversed(range(len(backward.actual.steps))):
        if (twin := _find_holder_of_same_weights(backward, index)) is not None:
            port_steps, reference_steps = (backward.actual, [index]), (backward.expected, [twin])
            if _find_unreached_weights(backward, port_steps, reference_steps) is not None:
                return OneSidedGradient(index, "lost")
            if _find_unreached_weights(backward, reference_steps, port_steps) is not None:
                return OneSidedGradient(index, "surplus")
    return None


def _find_holder_of_same_weights(backward: Matching, step: int) -> int | None:
    """Return the reference's step that has the gradients of these very weights, unless they are tied."""
    checksums = backward.actual.steps[step].checksums
    holders = []
    for graph in (backward.actual, backward.expected) if checksums else ():
        calls = graph.steps_by_checksum.get(checksums[0], [])
        if len({graph.steps[x].path for x in calls}) == 1:
            holders.append(calls[0])  # A module's first call has the gradients of its weights.
    if len(holders) < 2 or holders[0] != step:
        return None
    return holders[1] if backward.expected.steps[holders[1]].checksums == checksums else None


def _find_cut(forward: Matching, backward: Matching) -> OneSidedGradient | None:
    """Return the step to blame if the port's backward pass ends sooner than the reference's."""
    graph, last, end = forward.actual, None, None
    for activation in forward.matches:
        if _get_gradients(backward.actual, [activation]):
            end = activation.name
            break
        if _get_gradients(backward.expected, forward.get_partners(activation)):
            last = activation.producer
    if last is None:
        return None
    earlier = list(itertools.takewhile(lambda name: name != end, graph.trace))
    owners = {name: index for index, step in enumerate(graph.steps) for name in step.unreached}
    # The cut comes right after the last tensor that needed a gradient, and got none.
    if name := next(filter(owners.__contains__, reversed(earlier)), None):
        step = graph.steps[owners[name]]
        return OneSidedGradient(owners[name] if name in step.inputs else step.parent or 0, "cut")
    holders = {x: index for index in owners.values() for x in graph.steps[index].outputs}
    frozen = next(filter(holders.__contains__, reversed(earlier)), None)
    return OneSidedGradient(holders[frozen], "lost") if frozen else OneSidedGradient(last, "cut")


def _is_unreached_input(backward: Graph, activation: Activation) -> bool:
    """Return whether it is an input of the model that needed a gradient, and got none."""
    is_unreached = activation.name in backward.steps[activation.first_step].unreached
    is_input = activation.producer is None
    return is_input and is_unreached and not _get_gradients(backward, [activation])


def _has_gradient(backward: Graph, activation: Activation) -> bool:
    return any(map(_compute_norm, _get_gradients(backward, [activation])))


def _find_unreached_weights(
    backward: Matching, own: tuple[Graph, list[int]], other: tuple[Graph, list[int]]
) -> int | None:
    """Return a step that has weights with no gradient, if the other model's does have more.

    Each side is a backward pass, and its steps that do the job in question.
    """
    (graph, own_steps), (other_graph, steps) = own, other
    counts = {step: _count_gradients(graph, step) for step in own_steps}
    lacking = [step for step, (_, missing) in counts.items() if missing]
    if not lacking:
        return None
    present, missing = np.sum(list(counts.values()), axis=0)
    clear = sum(len(_list_clear_gradients(backward, other_graph, step)) for step in steps)
    total = sum(sum(_count_gradients(other_graph, step)) for step in steps)
    # Either count alone may differ because one model fuses its weights, or has an unused one.
    return lacking[0] if present < clear and missing > total - clear else None


def _count_gradients(backward: Graph, index: int) -> tuple[int, int]:
    """Return how many of a step's weights have a gradient other than 0, and how many have not."""
    step = backward.steps[index]
    present = sum(_compute_norm(x) > 0 for x in backward.look_up(step.weight_grads))
    # An input or output that was not reached is a tensor of the trace, unlike a weight.
    unreached = sum(name not in backward.trace._members for name in step.unreached)
    return present, len(step.weight_grads) - present + unreached


def _get_gradients(backward: Graph, activations: list[Activation]) -> list[Activation]:
    """Return the gradients of `activations` in order. The last is the sum over all consumers."""
    names = {name for activation in activations for name in activation.names}
    gradient_names = [
        gradient_name
        for activation in activations
        for step in (*activation.consumers, *activation.returned_by)
        for name, gradient_name in backward.steps[step].grads.items()
        if name in names
    ]
    return sorted(backward.look_up(gradient_names), key=lambda gradient: gradient.index)


def _total_size(activations: list[Activation]) -> int:
    return sum(activation.size for activation in activations)


def _compute_norm(activation: Activation) -> float:
    """Return the L2 norm, or inf if it is NaN."""
    return float(np.nan_to_num(np.linalg.norm(to_real_float64(activation.array)), nan=np.inf))
