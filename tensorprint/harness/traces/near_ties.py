"""Telling whether two runs part at a choice that rounding may have changed, such as a router's."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tensorprint.dtypes import Array
from tensorprint.harness.traces.difference import measure_difference
from tensorprint.harness.traces.fault import Fault
from tensorprint.harness.traces.matching import Matching
from tensorprint.harness.traces.search import Pair

_MAX_REROUTED_SHARE = 0.34  # Near ties can send at most this share of tokens to other experts.
_MAX_TOP_K = 8
_MIN_ROUTER_NARROWING = 4  # A token has at least this many times more channels than scores.


def may_have_flipped(forward: Matching, step: int | None) -> bool:
    """Return whether a value in a step has another sign in the reference, as a ReLU would notice."""
    graph = forward.actual
    steps = [] if step is None else [step, *graph.children.get(step, ())]
    return any(
        np.not_equal(*map(np.sign, pair.read_float64())).any()
        for index in steps
        for activation in (*graph.get_inputs(index), *graph.get_outputs(index))
        for pair in forward.matches.get(activation, ())
    )


def is_given_other_choices(matching: Matching, step: int | None) -> bool:
    """Return whether a step takes indices of which a few differ from their namesakes.

    It may sort its tokens by those indices, so that all of them seem wrong.
    """
    if step is None or not matching.shares_names:
        return False
    for name in matching.actual.steps[step].inputs:
        actual, expected = (x.by_name.get(name) for x in (matching.actual, matching.expected))
        if actual and expected and actual.format is None and actual.shape == expected.shape:
            share = np.mean(actual.array != expected.array)
            # Indices that are computed from no floats, such as positions, know no rounding.
            is_chosen = actual.producer is not None and matching.actual.get_inputs(actual.producer)
            if is_chosen and 0 < share <= _MAX_REROUTED_SHARE:
                return True
    return False


def is_explained_by_rerouting(matching: Matching, fault: Fault) -> bool:
    """Return whether the only wrong tokens are those for which a router chose other experts."""
    if not fault.pairs or fault.activation in matching.matches:
        return False
    return any(
        all(_is_close_except_for(matching, pair, rerouted) for pair in fault.pairs)
        for scores in _find_router_scores(matching, fault)
        for rerouted in _find_rerouted_tokens(scores)
    )


def _find_router_scores(matching: Matching, fault: Fault) -> Iterator[Pair]:
    """Yield the matches shortly before `fault` that have a few numbers for each token."""
    graph, step = matching.actual, fault.step or 0
    parent = graph.steps[step].parent or 0
    routed = [*graph.get_inputs(parent), *graph.get_inputs(step), fault.activation][0]
    channels = routed.shape[-1]
    for scores in graph.activations[: fault.activation.index]:
        pairs = matching.matches.get(scores, [])
        if scores.first_step < parent or len(pairs) != 1 or scores.is_trivial:
            continue
        experts = scores.shape[-1]
        has_row_per_token = scores.size // experts == routed.size // channels
        if has_row_per_token and experts * _MIN_ROUTER_NARROWING <= channels:
            yield pairs[0]


def _find_rerouted_tokens(scores: Pair) -> Iterator[Array]:
    """For each plausible k, yield a mask of the tokens whose top k scores differ or are tied."""
    experts = scores.actual.shape[-1]
    # Negated, so that the best score sorts first.
    actual, expected = (-side.reshape(-1, experts) for side in scores.read_float64())
    actual_ranks, expected_ranks = (np.argsort(np.argsort(side)) for side in (actual, expected))
    in_order = np.sort(actual)
    for k in range(1, min(_MAX_TOP_K + 1, experts)):
        rerouted = ((actual_ranks < k) != (expected_ranks < k)).any(1)
        rerouted |= in_order[:, k - 1] == in_order[:, k]
        if 0 < rerouted.mean() <= _MAX_REROUTED_SHARE:
            yield rerouted


def _is_close_except_for(matching: Matching, pair: Pair, tokens: Array) -> bool:
    """Return whether `pair` is within its tolerance once the tokens in a mask are left out."""
    is_one_batch = len(pair.actual.shape) == 2 and pair.actual.shape[0] < tokens.size
    if is_one_batch or len(pair.sources) > 1:
        return (
            True  # In the batches of one or more experts, a rerouted token shifts all later rows.
        )
    if pair.size % tokens.size:
        return False
    actual, expected = (side.reshape(tokens.size, -1)[~tokens] for side in pair.read_float64())
    return matching.is_within_tolerance(measure_difference(actual, expected), pair.actual)
