"""Which gradients have to match: those of the activations and weights that matched in the forward pass."""

from __future__ import annotations

import numpy as np

from tensorprint.harness.traces.graph import SAMPLE, Activation, Graph, to_real
from tensorprint.harness.traces.matching import Matching
from tensorprint.harness.traces.search import Link, align

# A bias before a softmax or a norm has a gradient of 0, of which only rounding is left.
_CANCELLED, _LEAST_EPSILON = 16, 1e-5  # epsilons of the gradient that its step is given


def find_wrong_gradients(forward: Matching, backward: Matching) -> dict[Activation, list[Link]]:
    """Among the gradients that the pass ends in: the weights', and that of the first activation."""
    required: dict[Activation, list[Activation]] = {}
    for activation in forward.matches:
        ours, theirs = (
            _gradients(backward.actual, [activation]),
            _gradients(backward.expected, forward.partners(activation)),
        )
        if ours and theirs:
            required[ours[-1]] = theirs
            break
    for number, step in enumerate(forward.actual.steps):
        given, made = forward.actual.inputs(number)[:1], forward.actual.outputs(number)[:1]
        if step.weight_grads and made and all(x in forward.matches for x in (*given, *made)):
            required |= _of_weights(forward, backward, number, made[0])
    return {
        ours: sorted(
            (align(ours, x) for x in theirs if x.size == ours.size), key=lambda link: link.distance
        )[:1]
        for ours, theirs in required.items()
        if not set(backward.partners(ours)) & set(theirs)
        and not _is_equal_to_one(backward, ours, theirs)
    }


def find_cut(forward: Matching, backward: Matching) -> int | None:
    """The step past which the port passes no gradient, where the reference does."""
    cut = None
    for activation in forward.matches:
        if _gradients(backward.actual, [activation]):
            break
        if _gradients(backward.expected, forward.partners(activation)):
            cut = activation.maker
    return cut


def _gradients(backward: Graph, activations: list[Activation]) -> list[Activation]:
    """In the order in which they arose. The last is the sum over all that use the activation."""
    steps = (backward.steps[n] for x in activations for n in (*x.users, *x.returners))
    names = {name for x in activations for name in x.names}
    grads = backward.named(
        grad for step in steps for name, grad in step.grads.items() if name in names
    )
    return sorted(grads, key=lambda grad: grad.number)


def _of_weights(
    forward: Matching, backward: Matching, number: int, made: Activation
) -> dict[Activation, list[Activation]]:
    """If steps of the reference give the same output with as many weights, those are the same weights."""
    partners, steps = forward.partners(made), backward.expected.steps
    ours = backward.actual.named(backward.actual.steps[number].weight_grads)
    owners = [next((n for n in x.returners if steps[n].weight_grads), None) for x in partners]
    theirs = [
        grad
        for n in owners
        if n is not None
        for grad in backward.expected.named(steps[n].weight_grads)
    ]
    if (
        sum(x.size for x in ours) * sum(x.size for x in partners)
        != sum(x.size for x in theirs) * made.size
    ):
        return {}
    given = max((_norm(x) for x in backward.actual.inputs(number)), default=0)
    floor = _CANCELLED * max(backward.tolerance.coarsest, _LEAST_EPSILON) * given
    is_fused = [x.size for x in partners] != [made.size]  # A small part cannot be found.
    return {
        x: theirs
        for x in ours
        if _norm(x) > floor * (x.size <= made.shape[-1] or len(x.shape) == 1)
        and (x.size >= SAMPLE or not is_fused)
    }


def _is_equal_to_one(backward: Matching, ours: Activation, theirs: list[Activation]) -> bool:
    return any(backward.excess(align(ours, x)) <= 1 for x in theirs if x.size == ours.size)


def _norm(activation: Activation) -> float:
    return float(np.nan_to_num(np.linalg.norm(to_real(activation.array)), nan=np.inf))
