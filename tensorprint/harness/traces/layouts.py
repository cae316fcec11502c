"""Finding a tensor that has the right values, but its channels in the wrong order.

Any order may be right if the next step expects it. So these rules apply only once that step has
gone grossly wrong.
"""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from tensorprint.harness.traces.activation import Activation
from tensorprint.harness.traces.counterparts import Counterparts
from tensorprint.harness.traces.graph import Graph
from tensorprint.harness.traces.matching import Matching
from tensorprint.harness.traces.search import Pair
from tensorprint.harness.traces.suspects import RECOVERY_LENGTH, Suspects


def find_misordered(
    matching: Matching, counterparts: Counterparts, suspects: Suspects, step: int, wrong: Activation
) -> list[Pair]:
    """Return the pairs of the first misordered output that `step` had to work on, if there is one."""
    graph = matching.actual
    earlier = graph.activations[: wrong.index]
    given = graph.get_inputs(step) if graph.steps[step].is_module else earlier[-RECOVERY_LENGTH:]
    # Search the innermost block whose input is right. A whole model has too much to suspect.
    block = step if graph.children.get(step) else graph.steps[step].parent
    while block and not any(x in matching.matches for x in graph.get_inputs(block)):
        block = graph.steps[block].parent
    inside = [
        x for x in earlier if block and x.first_step > block and not suspects.is_in_sound_step(x)
    ]

    def get_pairs(activation: Activation) -> list[Pair]:
        return matching.matches.get(activation) or _find_channel_pairs(counterparts, activation)

    for candidate in inside + given:
        pairs = get_pairs(candidate) if candidate.is_output and not candidate.is_trivial else []
        if not pairs:
            continue
        own_step = graph.steps[candidate.first_step]
        peers = [
            other
            for other in graph.get_earlier_with_same_role(candidate)
            if graph.steps[other.first_step].parent != own_step.parent
        ]
        if peers:  # The layer before works, so its order is the right one.
            could_choose = graph.is_layer(candidate.first_step) or len(pairs) > 1
            is_odd = could_choose and _differ_in_order(pairs, get_pairs(peers[-1]))
        elif pairs[0].line_axes:
            is_odd = candidate in given and pairs[0].is_reordered and not own_step.weights
        else:
            is_odd = _rank_parts(pairs) != list(range(len(pairs)))
        if is_odd:
            return pairs
    return []


def is_first_to_move_channels(graph: Graph, counterparts: Counterparts, given: Activation) -> bool:
    """Return whether code with no weights reordered the channels of `given`, and no layer before."""
    pairs = _find_channel_pairs(counterparts, given)
    if given.producer is None or graph.is_layer(given.producer) or not pairs:
        return False
    earlier = [
        output
        for child in graph.children.get(given.producer, ())
        for output in graph.get_outputs(child)
        if output.index < given.index
    ]
    return pairs[0].is_reordered and not any(map(counterparts.is_equivalent, earlier))


def _find_channel_pairs(counterparts: Counterparts, activation: Activation) -> list[Pair]:
    """Return its pair by lines, if that is right and the lines are channels and not tokens."""
    pair = counterparts.find_lines(activation) if counterparts.is_equivalent(activation) else None
    rank = len(activation.shape)
    if pair and (rank - 1 not in pair.line_axes or (rank > 3 and 1 not in pair.line_axes)):
        return [pair]
    return []


def _differ_in_order(pairs: list[Pair], usual: list[Pair]) -> bool:
    """Return whether two layers take their parts or channels from the reference differently."""

    def describe(parts: list[Pair]) -> list[Hashable]:
        return [*_rank_parts(parts), *((x.expected_view.run, x.line_order) for x in parts)]

    # Lines that were cut in different ways cannot be compared.
    cuts = {pair.line_axes for pair in pairs + usual if pair.line_axes}
    return bool(usual) and len(cuts) <= 1 and describe(pairs) != describe(usual)


def _rank_parts(pairs: list[Pair]) -> list[int]:
    """Return the order in which the reference computes the parts of a fused tensor."""
    return [int(rank) for rank in np.argsort([x.expected.index for x in pairs], stable=True)]
