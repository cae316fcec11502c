"""Why two runs get no verdict: no pass, and no step to blame."""

from __future__ import annotations

from collections import Counter

import numpy as np

from tensorprint.dtypes import Array
from tensorprint.harness.traces.difference import measure
from tensorprint.harness.traces.graph import to_real
from tensorprint.harness.traces.localize import Fault
from tensorprint.harness.traces.matching import Matching
from tensorprint.harness.traces.outputs import Outputs, count_nans, pair_names
from tensorprint.harness.traces.search import UNRELATED, Link
from tensorprint.reports.harness.traces import Doubt

_LEAST_PAIRED = 0.25  # of the shorter run's tensors, if its outputs are not known
_HEAD = 3  # tensors, or that share of them, may follow the last tap: a norm, a head and a softmax
GROSS = 0.25  # A judge that would pass such an error has shown nothing.
_MOST_REROUTED = 0.34  # of the tokens can near ties send elsewhere
_MOST_CHOSEN = 8  # of a router's scores
_NARROWER = 4  # times than the tensor that it routes are a router's scores, at least


def doubt_the_runs(matching: Matching) -> Doubt | None:
    graphs = matching.actual, matching.expected
    for side, graph in zip(("actual", "expected"), graphs, strict=True):
        if not graph.activations or (graph.roots and graph.result is None):
            return Doubt("empty", side)
    calls = [max(Counter(g.steps[n].path for n in g.roots).values(), default=0) for g in graphs]
    return Doubt("calls", *calls) if all(calls) and calls[0] != calls[1] else None


def doubt_the_fault(matching: Matching, fault: Fault) -> Doubt | None:
    actual, expected = matching.actual, matching.expected
    for call in zip(actual.roots, expected.roots, strict=False):
        ours, theirs = actual.steps[call[0]].inputs, expected.steps[call[1]].inputs
        for own, other in pair_names(ours, theirs):
            pair = [*actual.named([own or ""]), *expected.named([other or ""])]
            is_alike = len(pair) == 2 and len({(x.size, x.format is None) for x in pair}) == 1
            # A port with another signature may take the same inputs in another order.
            if (
                is_alike
                and not any(
                    matching.excess(Link(pair[0], x)) <= 1
                    for x in expected.named(theirs)
                    if x.size == pair[0].size
                )
                and not set(matching.partners(pair[0])) & set(expected.named(theirs))
            ):
                return Doubt("inputs", own, other)
        if ours and theirs and not any(x in matching.matches for x in actual.named(ours)):
            return Doubt("inputs", ours[0], theirs[0])
    is_related = any(
        x.distance < UNRELATED or x.expected.name == x.actual.name for x in fault.links
    )
    if not matching.matches and not is_related:
        return Doubt("unpaired")
    if matching.is_coarse(fault.activation) and (
        fault.activation.format is None or _is_rerouted(matching, fault)
    ):
        return Doubt("near tie", fault.activation.name)
    return None


def doubt_the_pass(matching: Matching, outputs: Outputs, sensitivity: float) -> Doubt | None:
    actual, expected = matching.actual, matching.expected
    for link, _ in outputs.passed:
        if count_nans(link) == np.count_nonzero(to_real(link.arrays()[0])) > 0:
            return Doubt("all NaN", link.actual.name)
    shorter = min(sum(not x.is_trivial for x in graph.activations) for graph in (actual, expected))
    paired = sum(not (shorter and x.is_trivial) for x in matching.matches)
    if not (actual.roots and expected.roots) and paired < _LEAST_PAIRED * (
        shorter or len(actual.activations)
    ):
        return Doubt("too few", len(matching.matches), len(actual.activations))
    last = max(matching.claims, key=lambda x: x.number, default=expected.activations[0])
    left = sum(not x.is_trivial for x in expected.activations[last.number + 1 :])
    for note in outputs.remarks:
        is_cut_short = actual.is_flat and left > max(
            _HEAD, _LEAST_PAIRED * len(expected.activations)
        )
        is_past_the_end = expected.roots or actual.result in matching.matches
        if (note.kind == "stops early" and (is_cut_short or actual.roots)) or (
            note.kind == "goes on" and is_past_the_end
        ):
            return Doubt("ends", note.actual, note.expected)
    return Doubt("insensitive", sensitivity) if sensitivity > GROSS else None


def _is_rerouted(matching: Matching, fault: Fault) -> bool:
    """Whether just those tokens are off whose scores, in a narrow tensor before, rank otherwise."""
    graph, wrong = matching.actual, fault.activation
    start = graph.steps[fault.step or 0].parent or 0
    routed = [*graph.inputs(start), *graph.inputs(fault.step or 0), wrong][0]
    for scores in graph.activations[: wrong.number]:
        links, count = matching.matches.get(scores, []), scores.shape[-1]
        is_narrow = (
            scores.size * routed.shape[-1] == routed.size * count
            and count * _NARROWER <= routed.shape[-1]
        )
        if scores.first_step < start or len(links) != 1 or scores.is_trivial or not is_narrow:
            continue
        ours, theirs = (-to_real(x).reshape(-1, count) for x in links[0].arrays())
        ranks, ranked = [np.argsort(np.argsort(x)) for x in (ours, theirs)], np.sort(ours)
        for chosen in range(1, min(_MOST_CHOSEN + 1, count)):
            rerouted = ((ranks[0] < chosen) != (ranks[1] < chosen)).any(1)
            rerouted |= ranked[:, chosen - 1] == ranked[:, chosen]
            if (
                0 < rerouted.mean() <= _MOST_REROUTED
                and fault.links
                and all(_is_off_only_in(matching, link, rerouted) for link in fault.links)
            ):
                return True
    return False


def _is_off_only_in(matching: Matching, link: Link, tokens: Array) -> bool:
    if len(link.actual.shape) == 2 and link.actual.shape[0] < tokens.size:
        return True  # An expert's batch, in which one token moves all that follow.
    if link.size % tokens.size:
        return False
    kept = (to_real(x).reshape(tokens.size, -1)[~tokens] for x in link.arrays())
    return matching.passes(measure(*kept), link.actual)
