"""Comparing what a call leaves beside its outputs: a cache that it returns, and what it writes to.

A port is free to leave such a tensor out, or to lay it out in its own way. So one is wrong only if
the names say which tensor of the reference it stands for. Any other has to hold the values of a
tensor that it could stand for, or else there is no verdict.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from tensorprint import dtypes
from tensorprint.comparison.by_value.name_parts import parse_name
from tensorprint.dtypes import Array
from tensorprint.harness.traces.activation import Activation, to_real_float64
from tensorprint.harness.traces.difference import measure_difference
from tensorprint.harness.traces.graph import Graph
from tensorprint.harness.traces.matching import Matching
from tensorprint.harness.traces.search import Pair, align_axes
from tensorprint.reports.harness.trace_records import OutputNote

_POSITIONAL = re.compile(r"argument input \d+")


class SideResults:
    """Compares side results under the tolerance of `output`, the loosest of the port's outputs."""

    def __init__(self, matching: Matching, output: Activation) -> None:
        self._matching = matching
        self._output = output
        self._actual, self._expected = matching.actual, matching.expected

    def compare_returned(self, surplus: list[str], missing: list[str]) -> Iterator[OutputNote]:
        """Compare the tensors in returned objects, and the outputs that only one model has.

        An export returns `present.0.key` where its model returns `past_key_values.layers[0].keys`.
        """
        yield from self._compare_texts()
        ours, theirs = (
            _list_returned(surplus, self._actual),
            _list_returned(missing, self._expected),
        )
        our_roles = _index_by_role(ours, self._actual)
        their_roles = _index_by_role(theirs, self._expected)
        namesakes = {x: their_roles[role] for role, x in our_roles.items() if role in their_roles}
        namesakes |= {name: name for name in ours if name in theirs}
        leftovers = [name for name in theirs if name not in namesakes.values()]
        compared = set()
        for name in ours:
            other, is_output = namesakes.get(name), name in surplus
            is_binding = other and (other == name or is_output or other in missing)
            if is_binding and other and (pair := self._pair_up(name, other)):
                compared.add(other)
                if not self._agrees(pair):
                    yield OutputNote("differs", name, other)
            elif self._holds(name, [other] if other else leftovers, in_any_order=not is_output):
                continue
            elif is_output and not other:
                yield self._judge_surplus(name, leftovers)
            elif rival := other or self._find_of_same_size(name, leftovers):
                yield OutputNote("other values", name, rival)
        yield from (OutputNote("missing", "", x) for x in missing if x in leftovers)
        yield from (OutputNote("held", "", x) for x in theirs if x not in compared)

    def compare_written(self) -> Iterator[OutputNote]:
        """Compare the arguments and buffers that the models have written to."""
        actual, expected = self._actual.trace, self._expected.trace
        held = {expected._members[name] for name in expected._held_outputs}
        leftovers = []
        for name in expected._written:
            pair = self._pair_up(name, name)
            if pair is None and expected._members[name] not in held:  # It may be returned too.
                leftovers.append(name)
                yield OutputNote("unwritten", "", name)
            elif pair and not self._agrees(pair):
                is_reordered = self._may_be_reordered(pair)
                yield OutputNote("reordered" if is_reordered else "left wrong", name, name)
        for name in (name for name in actual._written if name not in expected._written):
            if name.startswith("argument "):
                yield OutputNote("overwritten", name, "")
            rival = self._find_of_same_size(name, leftovers)
            if rival and not self._holds(name, leftovers, in_any_order=True):
                yield OutputNote("other values", name, rival)

    def _compare_texts(self) -> Iterator[OutputNote]:
        """Compare the texts that returned objects hold under one name, as a distribution's class."""
        actual, expected = self._actual.trace, self._expected.trace
        for name in filter(actual.__contains__, expected._held_outputs):
            if _is_text(name, self._expected) and not np.array_equal(actual[name], expected[name]):
                yield OutputNote("differs", name, name)

    def _judge_surplus(self, name: str, leftovers: list[str]) -> OutputNote:
        """Excuse an output that the reference computes too, unless it is shaped like its cache."""
        output = self._actual.by_name.get(name)
        if output is None or output not in self._matching.matches:
            return OutputNote("surplus", name, "")
        for other in leftovers:
            shape = self._expected.trace._members[other].shape
            if self._actual.trace._members[name].shape[-len(shape) :] == shape:
                return OutputNote("other values", name, other)
        return OutputNote("extra", name, self._matching.get_partners(output)[0].name)

    def _pair_up(self, name: str, other: str) -> Pair | None:
        """Pair a tensor of the port with one of the reference, if the two have one shape."""
        source = self._actual.trace._members.get(name)
        if source is None or source.shape != self._expected.trace._members[other].shape:
            return None
        return Pair(self._actual.load_in_own_shape(name), self._expected.load_in_own_shape(other))

    def _find_of_same_size(self, name: str, candidates: Sequence[str]) -> str | None:
        """Return a tensor of the reference that has as many floats. Counters and masks are free."""
        ours = self._actual.load_in_own_shape(name)
        others = map(self._expected.load_in_own_shape, candidates if ours.format else ())
        return next((x.name for x in others if x.format and x.size == ours.size), None)

    def _is_near(self, ours: Array, theirs: Array) -> bool:
        return self._matching.is_within_tolerance(measure_difference(ours, theirs), self._output)

    def _agrees(self, pair: Pair) -> bool:
        """Compare a pair, but for the slots of a cache that are still 0 in the reference."""
        if pair.is_integer:
            return np.array_equal(*pair.read_arrays())
        ours, theirs = pair.read_float64()
        is_unused = theirs == 0
        before = self._expected.trace._before_writing.get(pair.expected.name)
        if before and before.shape == theirs.shape:
            is_unused &= to_real_float64(before.read_whole()) == 0
        return self._is_near(np.where(is_unused, 0, ours), theirs)

    def _holds(self, name: str, candidates: Sequence[str], *, in_any_order: bool) -> bool:
        """Return whether a tensor has the values of one of `candidates`, or stacks some in order."""
        ours = self._actual.load_in_own_shape(name).with_padded_values()
        values, stacked = to_real_float64(ours.array), 0
        for other in candidates:
            theirs = self._expected.load_in_own_shape(other).with_padded_values()
            wanted = to_real_float64(theirs.array)
            if ours.size != theirs.size:
                forms = _list_overlaps(values, wanted) if len(candidates) == 1 else []
            elif in_any_order:
                forms = [(np.sort(values, None), np.sort(wanted, None))]
            else:
                forms = [align_axes(ours, theirs).read_float64()]
            part = values.ravel()[stacked : stacked + theirs.size]
            if part.size == theirs.size and self._is_near(part.reshape(theirs.shape), wanted):
                stacked += part.size
            if stacked == ours.size or any(self._is_near(*form) for form in forms):
                return True
        return False

    def _may_be_reordered(self, pair: Pair) -> bool:
        """Return whether the port has the right values in another layout, or in another argument."""
        ours, theirs = pair.read_float64()
        if pair.is_integer or ours.ndim < 2:
            return False
        # A model may keep its buffers in any layout, and its keys in another rotary one.
        axis = None if pair.actual.name.startswith("buffer ") else -1
        # With `port_inputs`, one position need not mean the same argument.
        arguments = filter(_POSITIONAL.fullmatch, self._actual.trace._written)
        others = filter(None, (self._pair_up(name, pair.expected.name) for name in arguments))
        is_sorted_alike = self._is_near(np.sort(ours, axis), np.sort(theirs, axis))
        return is_sorted_alike or any(map(self._agrees, others))


def _list_returned(outputs: list[str], graph: Graph) -> list[str]:
    held = (x for x in graph.trace._held_outputs if graph.trace._members[x].size)
    return [*outputs, *(x for x in held if not _is_text(x, graph))]


def _is_text(name: str, graph: Graph) -> bool:
    return dtypes.info(graph.trace._members[name].dtype).kind == "text"


def _index_by_role(names: list[str], graph: Graph) -> dict[Hashable, str]:
    """Return each name by its layer and its part of the cache, unless two names share those."""
    by_role = defaultdict(list)
    for name in (name for name in names if "#" not in name):  # Only a first call's cache is kept.
        parts = parse_name(re.sub(r"key_?values|(?<=key)s|(?<=value)s|s$", "", name))
        key_or_value = [word for word in parts.words if word in ("k", "v")][-1:]
        is_cross_attention = not {"cross", "encoder"}.isdisjoint(parts.words)
        role: Hashable = (*key_or_value, is_cross_attention)
        if not key_or_value:
            role = (parts.words[-1:], graph.trace._members[name].shape)
        by_role[parts.numbers[-1:], role].append(name)
    return {role: found[0] for role, found in by_role.items() if len(found) == 1}


def _list_overlaps(ours: Array, theirs: Array) -> list[tuple[Array, Array]]:
    """Return what two caches of different lengths may share: their first tokens, or their last."""
    if ours.ndim != theirs.ndim or np.count_nonzero(np.subtract(ours.shape, theirs.shape)) != 1:
        return []
    lengths = np.minimum(ours.shape, theirs.shape)
    first, last = tuple(slice(x) for x in lengths), tuple(slice(-x, None) for x in lengths)
    # The first tokens alone suffice only if the longer cache has no more in it.
    is_rest_unused = all(np.count_nonzero(x) == np.count_nonzero(x[first]) for x in (ours, theirs))
    return [(ours[x], theirs[x]) for x in ([first, last] if is_rest_unused else [last])]
