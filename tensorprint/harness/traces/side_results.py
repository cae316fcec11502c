"""Comparing what a call leaves beside its outputs: a cache that it returns, and what it writes to.

A port is free to leave such a tensor out, or to build it in another way. So one is compared only
if the names say which tensor of the reference it stands for.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tensorprint.comparison.by_value.name_parts import parse_name
from tensorprint.dtypes import Array
from tensorprint.harness.traces.activation import Activation
from tensorprint.harness.traces.difference import Difference, measure_difference
from tensorprint.harness.traces.graph import Graph
from tensorprint.harness.traces.matching import Matching
from tensorprint.harness.traces.search import Pair
from tensorprint.harness.traces.suspects import GROSS_ERROR
from tensorprint.reports.harness.trace_records import OutputNote


def is_near(matching: Matching, difference: Difference, output: Activation) -> bool:
    """Judge a side result by an output's tolerance. In 16 bits, only a gross error fails.

    There a cache may hold a step's magnified rounding, which the output no longer shows.
    """
    is_slight = matching.has_coarse_tolerance(output) and difference.rel_l2 < GROSS_ERROR
    return is_slight or matching.is_within_tolerance(difference, output)


def compare_held(matching: Matching, loosest: Activation, done: set[str]) -> Iterator[OutputNote]:
    """Compare the tensors in returned objects, but for those that are `done`."""
    for name in matching.expected.trace._held_outputs:
        if name in done or not matching.expected.trace._members[name].size:
            continue
        pair = _pair_namesakes(matching, name)
        if pair is None:
            yield OutputNote("held", "", name)
        elif not is_near(matching, pair.difference, loosest):
            yield OutputNote("differs", name, name)


def compare_written(matching: Matching, loosest: Activation) -> Iterator[OutputNote]:
    """Compare the inputs and buffers that both models have written to."""
    actual, expected = matching.actual.trace._written, matching.expected.trace._written

    def is_close(ours: Array, theirs: Array) -> bool:
        return is_near(matching, measure_difference(ours, theirs), loosest)

    # A cache that is passed in may be returned too.
    held = {id(matching.expected.trace._members[x]) for x in matching.expected.trace._held_outputs}
    for name in expected:
        if id(matching.expected.trace._members[name]) in held:
            continue
        pair = _pair_namesakes(matching, name)
        if pair is None:
            yield OutputNote("unwritten", "", name)
            continue
        ours, theirs = pair.read_float64()
        # The slots of a cache that the reference leaves at 0 may hold anything.
        if not is_close(np.where(theirs == 0, 0, ours), theirs):
            # A model may keep its buffers in any layout, and its keys in another rotary one.
            axis = None if name.startswith("buffer ") else -1
            is_reordered = ours.ndim > 1 and is_close(np.sort(ours, axis), np.sort(theirs, axis))
            yield OutputNote("reordered" if is_reordered else "left wrong", name, name)
    for name in actual:
        if name.startswith("argument ") and name not in expected:
            yield OutputNote("overwritten", name, "")


def find_held_namesake(output: str, own: Graph, other: Graph) -> str | None:
    """Return the tensor in the other model's returned objects that an output stands for.

    An export returns `present.0.key` where its model returns `past_key_values.layers[0].keys`.
    """
    shape, numbers = own.trace._members[output].shape, parse_name(output).numbers[-1:]
    fitting = [
        name
        for name in other.trace._held_outputs
        if other.trace._members[name].shape == shape and parse_name(name).numbers[-1:] == numbers
        if _get_last_word(name) == _get_last_word(output)
    ]
    return fitting[0] if len(fitting) == 1 else None


def _get_last_word(name: str) -> tuple[str, ...]:
    return parse_name(name.removesuffix("s")).words[-1:]


def _pair_namesakes(matching: Matching, name: str) -> Pair | None:
    graphs = (matching.actual, matching.expected)
    sources = [graph.trace._members.get(name) for graph in graphs]
    if not (sources[0] and sources[1]) or sources[0].shape != sources[1].shape:
        return None
    return Pair(graphs[0].load_in_own_shape(name), graphs[1].load_in_own_shape(name))
