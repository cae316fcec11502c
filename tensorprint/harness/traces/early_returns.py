"""Finding a step whose result is right as far as it goes, while the reference's step goes on."""

from __future__ import annotations

import re

from tensorprint.harness.traces.activation import Activation
from tensorprint.harness.traces.fault import Fault
from tensorprint.harness.traces.matching import Matching
from tensorprint.harness.traces.search import align_axes
from tensorprint.harness.traces.suspects import Suspects

# Two blocks do the same job if their numbers of weights differ by less than this share, which
# allows for norms that are folded in.
_MAX_FOLDED_SHARE = 0.1


def is_intermediate_result(matching: Matching, output: Activation) -> bool:
    """Return whether the port's `output` matches a tensor that the reference does not return."""
    expected = matching.expected
    expected_outputs = {x for root in expected.roots for x in expected.get_outputs(root)}
    partners = matching.get_partners(output)
    return bool(partners) and expected_outputs.isdisjoint(partners)


def find_unfinished_step(matching: Matching, suspects: Suspects, wrong: Activation) -> Fault | None:
    """Return a step whose result is only halfway through the reference's step for the same job.

    An example is a layer that lacks its bias, or its LoRA adapter.
    """
    expected = matching.expected
    for result in matching.actual.activations[: wrong.index]:
        if not result.is_output or result.is_trivial or suspects.is_in_sound_step(result):
            continue
        for partner in matching.get_partners(result):
            block = _find_step_with_same_job(matching, result, partner)
            for output in [] if block is None else expected.get_outputs(block)[:1]:
                if output.size == result.size and output not in matching.partners:
                    return Fault(result.first_step, result, [align_axes(result, output)])
    return None


def _find_step_with_same_job(
    matching: Matching, result: Activation, partner: Activation
) -> int | None:
    """Return the reference's step that holds `partner`, if it should have given `result`."""
    graph, expected = matching.actual, matching.expected
    if partner.is_output:
        block, path = expected.find_enclosing_step(partner), graph.steps[result.first_step].path
        # A wrapper may prefix the names. Bare numbers agree by chance.
        has_same_name = block is not None and f".{expected.steps[block].path}".endswith(f".{path}")
        return block if has_same_name and re.search(r"[^\d.]", path) else None
    # `partner` may be the result of one op of a layer. The block before shows what is usual here.
    layer = partner.first_step
    usual = [
        expected.compute_step_role(x.first_step)
        for earlier in graph.get_earlier_with_same_role(result)[-1:]
        for x in matching.get_partners(earlier)
        if x.is_output
    ]
    is_usual = expected.is_layer(layer) and expected.compute_step_role(layer) in usual
    return layer if is_usual and not partner.consumers else None


def find_early_return(matching: Matching, step: int, previous_child: int | None) -> Fault | None:
    """Return a fault if `step` works on what a block returned, and the reference's returns more."""
    graph, expected = matching.actual, matching.expected
    results = graph.get_inputs(step)[:1]
    results += [] if previous_child is None else graph.get_outputs(previous_child)[:1]
    for result in filter(matching.matches.__contains__, results):
        for block in reversed(result.returned_by):
            outputs = {
                other: output
                for other in _find_same_blocks(matching, block, step)
                for output in expected.get_outputs(other)[:1]
                if output.size == result.size
                if any(
                    other <= x.first_step and x.index <= output.index
                    for x in matching.get_partners(result)
                )
            }
            # Blocks that wrap one another have the same weights. The port's others tell which.
            usual = _list_usual_kinds(matching, block)
            needed = [x for other, x in outputs.items() if expected.steps[other].kind in usual]
            if graph.children.get(block) and matching.partners.isdisjoint(outputs.values()):
                needed += outputs.values()
            for output in needed:
                if output not in matching.partners:
                    pair = align_axes(result, output)
                    return Fault(block, result, [pair], graph.find_last_child(block))
    return None


def _list_usual_kinds(matching: Matching, block: int) -> set[str]:
    """Return the classes of the reference that do the job of every earlier step of this class."""
    graph, expected = matching.actual, matching.expected
    kinds = [
        {expected.steps[other].kind for x in partners for other in x.returned_by}
        for earlier, step in enumerate(graph.steps[:block])
        if step.kind == graph.steps[block].kind
        for output in graph.get_outputs(earlier)[:1]
        if (partners := matching.get_partners(output))
    ]
    return set.intersection(*kinds) if kinds else set()


def _find_same_blocks(matching: Matching, block: int, rival: int) -> list[int]:
    """Return the reference's steps that take the input of `block`, and have about its weights.

    A step is left out if `rival` is the block's parent, and comes as near to its weights.
    """
    graph, expected = matching.actual, matching.expected
    weights = graph.steps[block].weights

    def is_alike(other: int) -> bool:
        gap, rival_gap = (
            abs(expected.steps[other].weights - graph.steps[x].weights) for x in (block, rival)
        )
        is_nearest = rival != graph.steps[block].parent or gap < rival_gap
        return gap < _MAX_FOLDED_SHARE * weights and is_nearest and other not in expected.roots

    return [
        other
        for given in graph.get_inputs(block)[:1]
        for partner in matching.get_partners(given)
        for other in filter(is_alike, partner.consumers)
    ]
