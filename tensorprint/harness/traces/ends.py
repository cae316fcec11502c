"""Pairing the results of two runs where those are taps or dumps, and not outputs of a model."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tensorprint import trees
from tensorprint.comparison.by_value.name_parts import NameParts, parse_name
from tensorprint.formatting import text
from tensorprint.harness.traces.activation import Activation
from tensorprint.harness.traces.graph import Graph
from tensorprint.harness.traces.matching import Matching
from tensorprint.harness.traces.search import UNRELATED_DISTANCE, align_axes
from tensorprint.harness.traces.trace import get_key
from tensorprint.reports.harness.trace_records import OutputNote

# A run recorded with `tap` may stop this many tensors early (a norm, a head and a softmax), or by
# this share of the run.
_MAX_UNTAPPED = 3
_MAX_UNTAPPED_SHARE = 0.25
_MAX_LISTED_CALLS = 12

_Links = set[tuple[Activation, Activation]]  # pairs of tensors that match


class _Loop(NamedTuple):
    outputs: list[str]  # the name of one output in each call of a model
    taps: list[Activation]
    calls: list[int]  # for each tap that matches, the number of its call; empty if calls repeat


class Ends(NamedTuple):
    """A result of each run. They need not agree, since either run may stop early."""

    actual: Activation
    expected: Activation
    must_agree: bool = False  # whether the tap's name or place says that it is that output


def pair_ends(matching: Matching) -> list[Ends]:
    """Pair each output of a whole model with the tap that stands for it, or else the last tensors."""
    actual, expected = matching.actual, matching.expected
    if not (actual.final_output and expected.final_output):
        return []
    if actual.roots and expected.roots:
        # Code after the models, such as a sampler's last step, may end in a tap.
        ours, theirs = _get_closing_tap(actual), _get_closing_tap(expected)
        return [Ends(ours, theirs)] if ours and theirs and ours.size == theirs.size else []
    last = Ends(actual.final_output, expected.final_output)
    links = _list_links(matching)
    if actual.roots:
        found = _find_taps(actual, expected, links)
        ends = [Ends(output, tap, is_named) for output, tap, is_named in found]
        is_last_paired = any(_is_same(x.expected, last.expected) for x in ends)
    else:
        found = _find_taps(expected, actual, {(y, x) for x, y in links}) if expected.roots else []
        ends = [Ends(tap, output, is_named) for output, tap, is_named in found]
        is_last_paired = any(_is_same(x.actual, last.actual) for x in ends)
    return ends if is_last_paired else [*ends, last]


def _get_closing_tap(graph: Graph) -> Activation | None:
    last = graph.children[None][-1]
    return None if graph.steps[last].is_module else next(iter(graph.get_outputs(last)), None)


def _is_same(first: Activation, second: Activation) -> bool:
    """Return whether two taps hold one tensor, as those of a last layer and of its model do."""
    return first is second or np.array_equal(first.array, second.array)


def _find_taps(
    model: Graph, tapped: Graph, links: _Links
) -> list[tuple[Activation, Activation, bool]]:
    """Return each output of `model`, its tap, and whether their names pair them.

    `links` holds each tensor of the model with each tap that matches it.
    """
    linked = defaultdict(list)  # from the latest tap
    for tensor, tap in sorted(links, key=lambda link: -link[1].index):
        linked[tensor].append(tap)
    taken = {tap for root in model.roots for x in model.get_outputs(root) for tap in linked[x]}
    by_size = defaultdict(list)
    for tap in reversed(tapped.activations) if tapped.is_flat else ():
        by_size[tap.size].append(tap)

    def find_rival(output: Activation, root: int) -> list[Activation]:
        """Return the tap that is most like an unmatched output, of those that could be meant as it."""
        # An output from which a tapped tensor is rightly computed needs no tap of its own.
        if any(linked[x] for x in model.get_direct_results(output)):
            return []
        # A tap that holds this call's input, or a tensor of another call, stands for that.
        elsewhere = taken | {
            tap
            for tensor, tap in links
            if tensor.producer is None or tensor.first_step < root or tensor.index > output.index
        }
        rivals = [tap for tap in by_size[output.size] if tap not in elsewhere]
        rivals.sort(key=lambda tap: min(align_axes(output, tap).distance, UNRELATED_DISTANCE))
        return rivals[:1]

    # If a loop has a tap for each call, one that matches nothing stands for the call at its place.
    matched_taps = {tap for _, tap in links}
    by_call = {
        name: tap
        for loop in _list_loops(model, tapped, links)
        if len(loop.taps) == len(loop.outputs)
        for name, tap in zip(loop.outputs, loop.taps, strict=True)
        if tap not in matched_taps
    }
    found = [(model.by_name[name], tap, True) for name, tap in by_call.items()]
    for root in model.roots[:-1]:
        outputs = model.look_up(x for x in model.steps[root].outputs if x not in by_call)
        found += [(x, linked[x][0], False) for x in outputs if linked[x]]
        rivals = [(x, tap, False) for x in outputs if not linked[x] for tap in find_rival(x, root)]
        if rivals:  # The runs no longer pass, and each search is slow.
            found += rivals
            break
        # The first call may be a prefill, of which a tap keeps only the last token.
        for output in outputs[:1] if root == model.roots[0] else ():
            last_token = output.size // output.shape[1] if len(output.shape) == 3 else 0
            free = [x for x in by_size[last_token] if x not in matched_taps and not x.is_trivial]
            found += [(output, free[0], False)] if len(free) == 1 and not linked[output] else []
    root = model.roots[-1]
    of_earlier_calls = {tap for output, tap, _ in found if tap in linked[output]}
    for name in filter(model.by_name.__contains__, model.steps[root].outputs):
        if name in by_call:
            continue
        output = model.by_name[name]
        matched, key = linked[output], parse_name(get_key(name))
        named = [tap for tap in by_size[output.size] if _is_called(tap, key)]
        if named and named[0] in of_earlier_calls and not matched:  # The loop has stopped sooner.
            named = []
        # A later tap may finish what the named one began, as a soft cap does the logits.
        is_finished = named and matched and matched[0].index >= named[0].index
        if named and (not is_finished or named[0] in taken):
            found.append((output, named[0], True))
        else:
            candidates = matched or find_rival(output, root) or tapped.activations[-1:]
            found.append((output, candidates[0], False))
    return found


def _list_loops(model: Graph, tapped: Graph, links: _Links) -> Iterator[_Loop]:
    """Yield each output that several calls give, with the taps of one name that hold only that."""
    series, families, sources = defaultdict(list), defaultdict(list), defaultdict(set)
    for root in model.roots:
        for name in filter(model.by_name.__contains__, model.steps[root].outputs):
            series[model.steps[root].path, get_key(name)].append(name)
    for tap in tapped.activations if tapped.is_flat else ():
        families[re.sub(r"#?\d+", "", tap.name)].append(tap)
    for tensor, tap in links:
        sources[tap].add(tensor)
    for names in (names for names in series.values() if len(names) > 1):
        numbers = {output: number for number, output in enumerate(model.look_up(names), 1)}
        for taps in families.values():
            taps.sort(key=lambda tap: trees.natural_key(tap.name))
            calls = [max(numbers.get(x, 0) for x in sources[tap]) for tap in taps if sources[tap]]
            if calls and all(calls):
                yield _Loop(names, taps, calls if len(numbers) == len(names) else [])


def check_call_order(matching: Matching, compared: list[Activation]) -> Iterator[OutputNote]:
    """Yield a note if a loop's taps lose, repeat or swap a step, or leave out the first calls."""
    actual, expected = matching.actual, matching.expected
    links = _list_links(matching)
    loops = list(_list_loops(expected, actual, {(y, x) for x, y in links}))
    seen = {*matching.partners, *compared}
    for loop in loops:
        if untapped := [x for x in expected.look_up(loop.outputs) if x not in seen]:
            yield OutputNote("stops early", "", untapped[0].name)
    for loop in (*loops, *_list_loops(actual, expected, links)):
        strides = set(np.diff(loop.calls))
        if len(strides) > 1 or min(strides, default=1) < 1:
            calls = text.join_items(list(map(str, loop.calls)), _MAX_LISTED_CALLS)
            yield OutputNote("call order", loop.taps[0].name, calls)


def _list_links(matching: Matching) -> _Links:
    return {(ours, x.expected) for ours, pairs in matching.matches.items() for x in pairs}


def _is_called(tap: Activation, key: NameParts) -> bool:
    name = parse_name(re.split(r"[./](?=\D)", tap.name)[-1])  # A tapped dict adds its keys.
    return bool(key.words) and name.words == key.words and key.numbers in ((), name.numbers)


def may_end_apart(matching: Matching, ends: Ends, *, stops_early: bool) -> bool:
    """Return whether one run may stop before the other, and what both have still pass."""
    actual, expected = matching.actual, matching.expected
    # A port that lacks its last norm, or has one too many, ends in a tensor of the right size.
    is_selection = (actual.roots or expected.roots) and not (actual.is_flat or expected.is_flat)
    if ends.actual.size == ends.expected.size and not is_selection:
        return False
    if not stops_early:
        return actual.is_flat or not (expected.roots or ends.actual in matching.matches)
    last_matched = max((x.index for x in matching.partners), default=0)
    remaining = sum(not x.is_trivial for x in expected.activations[last_matched + 1 :])
    allowed = max(_MAX_UNTAPPED, _MAX_UNTAPPED_SHARE * len(expected.activations))
    return not actual.roots and (not actual.is_flat or remaining <= allowed)
