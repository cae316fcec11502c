"""Holding taps and dumps to their names. Each may be a result of its own, whatever follows it."""

from __future__ import annotations

from collections.abc import Iterator

from tensorprint.formatting import text
from tensorprint.harness.traces.activation import Activation
from tensorprint.harness.traces.matching import Matching
from tensorprint.harness.traces.search import Pair, align_axes
from tensorprint.reports.harness.trace_records import OutputNote

_MAX_LISTED = 3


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
    right = {*matching.matches, *right_outputs}
    if unmatched := [x.name for x in actual.look_up(names) if x not in right]:
        yield OutputNote("unmatched", text.join_items(unmatched, _MAX_LISTED), "")
