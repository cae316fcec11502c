"""Which gradients have to match: those of the activations and weights that matched going forward."""

from __future__ import annotations

import numpy as np

from tensorprint.harness.traces.activation import SAMPLE_SIZE, Activation, to_real_float64
from tensorprint.harness.traces.difference import measure_difference
from tensorprint.harness.traces.graph import Graph
from tensorprint.harness.traces.lines import LineSearch
from tensorprint.harness.traces.matching import Matching
from tensorprint.harness.traces.search import Pair, align_axes
from tensorprint.harness.traces.weights import WeightEvidence

# A bias before a softmax or a norm has a true gradient of 0, so its computed one is pure rounding.
# It is skipped if its norm is below this many epsilons of the gradient that its step receives.
_CANCELLED_EPSILONS = 16
_MIN_EPSILON = 1e-5  # Long float32 sums err by more than one float32 epsilon.

# For a gradient of the port, the reference's gradients of which it has to match one.
_Requirements = dict[Activation, list[Activation]]


def find_wrong_gradients(forward: Matching, backward: Matching) -> dict[Activation, Pair | None]:
    """Return the port's wrong final gradients, each paired with the reference's nearest one.

    The final gradients are those of the weights and of the first activation.
    """
    wrong = {
        gradient: _pair_with_nearest(gradient, candidates)
        for gradient, candidates in _require_first_activation(forward, backward).items()
        if not _matches_any(backward, gradient, candidates)
    }
    weights = WeightEvidence(forward.actual, forward.expected)
    for index, step in enumerate(forward.actual.steps):
        inputs, outputs = forward.actual.get_inputs(index), forward.actual.get_outputs(index)
        # A layer whose input is only an intermediate of the reference has something folded in.
        is_matched = all(
            any(partner.consumers or partner.returned_by for partner in forward.get_partners(x))
            for x in (*inputs[:1], *outputs[:1])
        )
        # A weight that the port has derived from the reference's has another gradient.
        if not (step.weight_grads and outputs and is_matched) or weights.are_derived(index):
            continue
        is_alike = weights.are_laid_out_alike(index)
        for gradient, candidates in _require_weights(forward, backward, index, outputs[0]).items():
            as_they_lie = [Pair(gradient, x) for x in candidates if x.shape == gradient.shape]
            if is_alike and as_they_lie:
                if not any(map(backward.is_close, as_they_lie)):
                    wrong[gradient] = min(as_they_lie, key=lambda pair: pair.difference.rel_l2)
            elif not _matches_in_any_order(backward, gradient, candidates):
                wrong[gradient] = _pair_with_nearest(gradient, candidates)
    return wrong


def _pair_with_nearest(gradient: Activation, candidates: list[Activation]) -> Pair | None:
    pairs = [align_axes(gradient, x) for x in candidates if x.size == gradient.size]
    return min(pairs, key=lambda pair: pair.distance, default=None)


def _matches_any(backward: Matching, gradient: Activation, candidates: list[Activation]) -> bool:
    """Return whether a gradient matches one of `candidates`, with its axes in any order."""
    pairs = (align_axes(gradient, x) for x in candidates if x.size == gradient.size)
    is_partner = not set(backward.get_partners(gradient)).isdisjoint(candidates)
    return is_partner or any(map(backward.is_close, pairs))


def _matches_in_any_order(
    backward: Matching, gradient: Activation, candidates: list[Activation]
) -> bool:
    """Return whether the gradient of a fused, split or reordered weight holds the right values."""
    if _matches_any(backward, gradient, candidates):
        return True
    lines = LineSearch().find(gradient, candidates)
    if lines and backward.is_close(lines):
        return True
    is_vector = len(gradient.shape) == 1
    parts = [x.array.ravel() for x in candidates if (len(x.shape) == 1) == is_vector]
    if sum(part.size for part in parts) != gradient.size:
        return False
    sides = (np.sort(to_real_float64(x)) for x in (gradient.array.ravel(), np.concatenate(parts)))
    error = measure_difference(*sides).rel_l2
    # Sorting hides much of an error, so this is only evidence if the tolerance is tight.
    return not backward.has_coarse_tolerance(gradient) and error <= backward.get_row_tolerance(
        gradient
    )


def find_detaching_step(forward: Matching, backward: Matching) -> int | None:
    """Return the step past which the port passes no gradient although the reference does."""
    step = None
    for activation in forward.matches:
        if _get_gradients(backward.actual, [activation]):
            break
        if _get_gradients(backward.expected, forward.get_partners(activation)):
            step = activation.producer
    return step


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


def _require_first_activation(forward: Matching, backward: Matching) -> _Requirements:
    """Map the port's gradient of one activation to the reference's gradients that it may match.

    That activation is the first that matched going forward and has a gradient in both runs.
    """
    for activation in forward.matches:
        actual = _get_gradients(backward.actual, [activation])
        expected = _get_gradients(backward.expected, forward.get_partners(activation))
        if actual and expected:
            return {actual[-1]: expected}
    return {}


def _require_weights(
    forward: Matching, backward: Matching, step: int, output: Activation
) -> _Requirements:
    """Map each weight gradient of `step` to the reference's gradients that it may match.

    `output` is the step's output, which matched going forward. If the reference's steps compute it
    with as many weights, those are taken to be the same weights. Otherwise the result is empty.
    """
    partners = forward.get_partners(output)
    actual = backward.actual.look_up(backward.actual.steps[step].weight_grads)
    expected: list[Activation] = []
    for partner in partners:
        names = (backward.expected.steps[index].weight_grads for index in partner.returned_by)
        expected += backward.expected.look_up(next(filter(None, names), ()))
    # Fusing or splitting a layer keeps the number of weights for each element of the output.
    if _total_size(actual) * _total_size(partners) != _total_size(expected) * output.size:
        return {}
    received = max(map(_compute_norm, backward.actual.get_inputs(step)), default=0)
    epsilon = max(backward.tolerance_model.coarsest_rounding, _MIN_EPSILON)
    is_fused = [partner.size for partner in partners] != [output.size]
    requirements = {}
    for gradient in actual:
        could_be_bias = gradient.size <= output.shape[-1] or len(gradient.shape) == 1
        rounding = _CANCELLED_EPSILONS * epsilon * received if could_be_bias else 0
        is_too_small_to_find = is_fused and gradient.size < SAMPLE_SIZE
        if _compute_norm(gradient) > rounding and not is_too_small_to_find:
            requirements[gradient] = expected
    return requirements


def _total_size(activations: list[Activation]) -> int:
    return sum(activation.size for activation in activations)


def _compute_norm(activation: Activation) -> float:
    """Return the L2 norm, or inf if it is NaN."""
    return float(np.nan_to_num(np.linalg.norm(to_real_float64(activation.array)), nan=np.inf))
