"""Comparing what a call leaves beside its outputs: a cache that it returns, and what it writes to.

A port is free to leave such a tensor out, or to build it in another way. So one is compared only
if the names say which tensor of the reference it stands for.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np

from tensorprint.comparison.by_value.name_parts import parse_name
from tensorprint.harness.traces.activation import Activation, to_real_float64
from tensorprint.harness.traces.difference import Difference, measure_difference
from tensorprint.harness.traces.graph import Graph
from tensorprint.harness.traces.matching import Matching
from tensorprint.harness.traces.search import Pair
from tensorprint.harness.traces.suspects import GROSS_ERROR
from tensorprint.reports.harness.trace_records import OutputNote

_POSITIONAL = re.compile(r"argument input \d+")


def is_near(matching: Matching, difference: Difference, output: Activation) -> bool:
    """Judge a side result by an output's tolerance. In 16 bits, only a gross error fails.

    There a cache may hold a step's magnified rounding, which the output no longer shows.
    """
    is_narrow = matching.tolerance_model.noise.infers_dtypes and matching.has_coarse_tolerance(
        output
    )
    is_slight = is_narrow and difference.rel_l2 < GROSS_ERROR
    return is_slight or matching.is_within_tolerance(difference, output)


def compare_held(matching: Matching, loosest: Activation, done: set[str]) -> Iterator[OutputNote]:
    """Compare the tensors in returned objects, but for those that are `done`."""
    for name in matching.expected.trace._held_outputs:
        if name in done or not matching.expected.trace._members[name].size:
            continue
        pair = _pair_namesakes(matching, name)
        if pair is None:
            yield OutputNote("held", "", name)
        elif not _agrees(matching, pair, loosest):
            yield OutputNote("differs", name, name)


def compare_written(matching: Matching, loosest: Activation) -> Iterator[OutputNote]:
    """Compare the arguments and buffers that both models have written to."""
    actual, expected = matching.actual.trace, matching.expected.trace
    held = {expected._members[name] for name in expected._held_outputs}
    for name in expected._written:
        pair = _pair_namesakes(matching, name)
        if pair is None:
            if expected._members[name] not in held:  # A cache may be passed in and returned too.
                yield OutputNote("unwritten", "", name)
        elif not _agrees(matching, pair, loosest):
            is_reordered = _may_be_reordered(matching, pair, loosest)
            yield OutputNote("reordered" if is_reordered else "left wrong", name, name)
    for name in actual._written:
        if name.startswith("argument ") and name not in expected._written:
            yield OutputNote("overwritten", name, "")


def _agrees(matching: Matching, pair: Pair, loosest: Activation) -> bool:
    """Compare a pair, but for the slots of a cache that are still 0 in the reference."""
    ours, theirs = pair.read_float64()
    if pair.is_integer:
        return np.array_equal(ours, theirs)
    is_unused = theirs == 0
    before = matching.expected.trace._before_writing.get(pair.expected.name)
    if before and before.shape == theirs.shape:
        is_unused &= to_real_float64(before.read_whole()) == 0
    return is_near(matching, measure_difference(np.where(is_unused, 0, ours), theirs), loosest)


def _may_be_reordered(matching: Matching, pair: Pair, loosest: Activation) -> bool:
    """Return whether the port has the right values in another layout, or in another argument."""
    graph, name = matching.actual, pair.actual.name
    ours, theirs = pair.read_float64()
    if pair.is_integer or ours.ndim < 2:
        return False
    # A model may keep its buffers in any layout, and its keys in another rotary one.
    axis = None if name.startswith("buffer ") else -1
    difference = measure_difference(np.sort(ours, axis), np.sort(theirs, axis))
    # With `port_inputs`, one position need not mean the same argument.
    return is_near(matching, difference, loosest) or any(
        _agrees(matching, Pair(graph.load_in_own_shape(other), pair.expected), loosest)
        for other in graph.trace._written
        if graph.trace._members[other].shape == ours.shape and _POSITIONAL.fullmatch(other)
    )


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
