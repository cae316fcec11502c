"""Holding taps and dumps to their names. Each may be a result of its own, whatever follows it."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterator

from tensorprint.formatting import text
from tensorprint.harness.traces.activation import Activation
from tensorprint.harness.traces.graph import Graph
from tensorprint.harness.traces.matching import Matching
from tensorprint.harness.traces.search import Pair, align_axes
from tensorprint.harness.traces.suspects import RECOVERY_LENGTH
from tensorprint.reports.harness.trace_records import OutputNote

_MAX_LISTED = 3
_LOOK_AHEAD = 8  # matches, which is about one block
_MAX_REORDERING = 3  # A port may compute its results in another order, by this many places.


def compare_taps(matching: Matching, right_outputs: list[Activation]) -> Iterator[OutputNote]:
    """Yield what is amiss with the port's taps. `suspects.py` blames those that are merely off."""
    actual, expected = matching.actual, matching.expected
    names = [name for step in actual.steps if not step.is_module for name in step.outputs]
    for name in filter(matching.is_name_binding, names):
        ours, theirs = actual.trace._members[name], expected.trace._members.get(name)
        activation = actual.by_name.get(name)
        if theirs is None:
            continue
        if activation is None or activation not in matching.matches:
            if ours.size != theirs.size:
                yield OutputNote("sizes", name, name)
        elif ours.size < theirs.size:
            yield OutputNote("part", name, name)
        elif ours.shape == theirs.shape and name in expected.by_name:
            pair = Pair(actual.load_in_own_shape(name), expected.load_in_own_shape(name))
            lengths = [length for length in ours.shape if length > 1]
            if len(set(lengths)) < len(lengths):  # Equal axes may be swapped by convention.
                pair = align_axes(pair.actual, pair.expected)
            if not matching.is_close(pair, activation):
                yield OutputNote("differs", name, name)
    yield from _find_rivals(matching, right_outputs)
    right = {*matching.matches, *right_outputs}
    if unmatched := [x.name for x in actual.look_up(names) if x not in right]:
        yield OutputNote("unmatched", text.join_items(unmatched, _MAX_LISTED), "")


def _find_rivals(matching: Matching, right_outputs: list[Activation]) -> Iterator[OutputNote]:
    """Yield the taps that match nothing, where the reference has such a tap of the same size."""
    actual, matches = matching.actual, matching.matches
    leftovers = [x for x in _list_results(matching.expected) if x not in matching.partners]
    matched = [x for x in matches if not x.is_trivial]
    for tap in _list_results(actual):
        # What matches in no layer is the port's own form of a tensor, and no result.
        layers = actual.same_role[tap]
        is_own_form = len(layers) > 1 and not any(x in matches for x in layers)
        if tap in matches or tap in right_outputs or is_own_form:
            continue
        first_later = bisect.bisect(matched, tap.index, key=lambda x: x.index)
        later = matched[first_later : first_later + _LOOK_AHEAD]
        # Nor is it a result if the run goes on from it, to tensors of its size that match.
        if len(later) >= RECOVERY_LENGTH and any(x.size == tap.size for x in later):
            continue
        start = matching.progress[tap]
        stop = matching.get_partners(later[0])[0].index if later else math.inf
        for other in leftovers:
            is_near = start - _MAX_REORDERING < other.index < max(start, stop) + _MAX_REORDERING
            if is_near and other.size == tap.size and not (tap.is_trivial and other.is_trivial):
                yield OutputNote("rivals", tap.name, other.name)
                return


def _list_results(graph: Graph) -> list[Activation]:
    """Return the taps, and the outputs of the outermost modules that `only=` has selected."""
    return [
        output
        for index, step in enumerate(graph.steps)
        if not step.is_module or (step.parent is None and not step.is_root)
        for output in graph.get_outputs(index)
    ]
