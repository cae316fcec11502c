"""Comparing what a call leaves beside its outputs: a cache that it returns, and what it writes to.

A port is free to leave such a tensor out, or to lay it out in its own way. So one is wrong only if
the names say which tensor of the reference it stands for. Any other has to hold the values of a
tensor that it could stand for, or else there is no verdict.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorprint import dtypes
from tensorprint.dtypes import Array
from tensorprint.harness.traces.activation import Activation, to_real_float64
from tensorprint.harness.traces.cache_names import (
    index_by_role,
    order_by_layer,
    parse_role,
    without_tuple_caches,
)
from tensorprint.harness.traces.difference import measure_difference
from tensorprint.harness.traces.graph import Graph
from tensorprint.harness.traces.matching import Matching
from tensorprint.harness.traces.search import Pair, align_axes
from tensorprint.reports.harness.trace_records import OutputNote
from tensorprint.sources.base import ArraySource, Source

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
        ours, theirs = _list_numeric(surplus, self._actual), _list_numeric(missing, self._expected)
        namesakes = self._find_namesakes(ours, theirs)
        # Two outputs that stand for each other have been paired already, unless they are a cache's.
        namesakes = {
            x: y
            for x, y in namesakes.items()
            if x not in surplus or y not in missing or parse_role(y).is_of_cache
        }
        compared = set(namesakes.values())
        for name, other in namesakes.items():
            pair = self._pair_up(name, other)
            if pair and (name == other or name in surplus or other in missing):
                if not self._agrees(pair):
                    yield OutputNote("differs", name, other)
            elif not self._holds(self._actual.trace._members[name], other):
                yield OutputNote("other values", name, other)
        held = sorted(set(theirs).difference(compared, missing), key=order_by_layer)
        in_tuples = [x for x in theirs if x in missing and not without_tuple_caches([x])]
        leftovers = held + [x for x in in_tuples if x not in compared]
        unnamed = [name for name in ours if name not in namesakes]
        if all(parse_role(name).is_of_cache for name in unnamed):
            unnamed.sort(key=order_by_layer)
        found, doubt = self._pair_by_values(unnamed, leftovers, in_order=True)
        for name in (x for x in surplus if x not in namesakes and x not in found):
            output = self._actual.by_name.get(name)
            if output and (partners := self._matching.get_partners(output)):
                yield OutputNote("extra", name, partners[0].name)  # The reference computes it too.
            elif not doubt:
                yield OutputNote("surplus", name, "")
        yield from doubt
        compared.update(*found.values())
        # A port may leave out a cache, but not one layer of it.
        roles = {x: role for x in theirs if (role := parse_role(x)).is_of_cache}
        layers = {role.layer for x, role in roles.items() if x in compared}
        lost = [x for x in held if layers and x in roles and roles[x].layer not in layers]
        for name in (*missing, *lost):
            if name not in compared and not (doubt and name in leftovers):
                yield OutputNote("missing", "", name)
        yield from (OutputNote("held", "", x) for x in held if x not in compared)

    def compare_written(self) -> Iterator[OutputNote]:
        """Compare the arguments and buffers that the models have written to."""
        actual, expected = self._actual.trace, self._expected.trace
        held = {expected._members[name] for name in expected._held_outputs}
        leftovers = []
        for name in expected._written:
            pair = self._pair_up(name, name)
            if pair is None and expected._members[name] not in held:  # It may be returned too.
                leftovers.append(name)
            elif pair and not self._agrees(pair):
                is_reordered = self._may_be_reordered(pair)
                yield OutputNote("reordered" if is_reordered else "left wrong", name, name)
        own = [name for name in actual._written if name not in expected._written]
        found, doubt = self._pair_by_values(own, leftovers, in_order=False)
        compared = set().union(*found.values())
        yield from doubt
        yield from (OutputNote("unwritten", "", x) for x in leftovers if x not in compared)
        yield from (OutputNote("overwritten", x, "") for x in own if x.startswith("argument "))

    def _find_namesakes(self, ours: list[str], theirs: list[str]) -> dict[str, str]:
        roles = index_by_role(ours, self._actual), index_by_role(theirs, self._expected)
        by_role = {name: roles[1][role] for role, name in roles[0].items() if role in roles[1]}
        layers = [
            {x.layer for x in map(parse_role, side) if x.is_of_cache} for side in (ours, theirs)
        ]
        if len(layers[0]) == len(layers[1]) and layers[0] != layers[1]:  # One counts from 1.
            by_role = {}
        return by_role | {name: name for name in ours if name in theirs}

    def _compare_texts(self) -> Iterator[OutputNote]:
        """Compare the texts that returned objects hold under one name, as a distribution's class."""
        actual, expected = self._actual.trace, self._expected.trace
        for name in filter(actual.__contains__, expected._held_outputs):
            if _is_text(name, self._expected) and not np.array_equal(actual[name], expected[name]):
                yield OutputNote("differs", name, name)

    def _pair_by_values(
        self, names: list[str], leftovers: list[str], *, in_order: bool
    ) -> tuple[dict[str, list[str]], list[OutputNote]]:
        """Return the leftovers that each tensor holds or stacks, and the first that fits but fails."""
        found: dict[str, list[str]] = defaultdict(list)
        queues: dict[str, list[str]] = {}  # A port may list all its keys, then its values.
        are_parts_named = any(parse_role(name).part for name in leftovers)
        for name in names:
            part = parse_role(name).part if are_parts_named else ""
            if part not in queues:
                queues[part] = [
                    x for x in leftovers if not part or parse_role(x).part in (part, "")
                ]
            queue = queues[part]
            source = self._actual.trace._members[name]
            rival = next((x for x in (*queue, *leftovers) if self._could_hold(source, x)), None)
            if rival is None:
                continue
            theirs = self._expected.trace._members[rival]
            values = np.asarray(source.read_whole())
            pieces = values.reshape(-1, *theirs.shape) if _is_stack(source, theirs) else [values]
            for piece in map(ArraySource, pieces):
                other = next((x for x in queue if self._holds(piece, x)), None)
                if other is None:
                    return found, [OutputNote("other values", name, rival)]
                found[name].append(other)
                index = queue.index(other)
                del queue[0 if in_order else index : index + 1]
        return found, []

    def _could_hold(self, source: Source, other: str) -> bool:
        """Return whether a tensor has the size of another, of a stack, or of other tokens or heads."""
        theirs = self._expected.trace._members[other]
        has_like_heads = (
            len(source.shape) == len(theirs.shape) > 3 and source.shape[-1] == theirs.shape[-1]
        )
        are_floats = all(
            dtypes.info(x.dtype).format for x in (source, theirs)
        )  # Counters are free.
        return are_floats and (
            source.size == theirs.size or has_like_heads or _is_stack(source, theirs)
        )

    def _pair_up(self, name: str, other: str) -> Pair | None:
        """Pair a tensor of the port with one of the reference, if the two have one shape."""
        source = self._actual.trace._members.get(name)
        if source is None or source.shape != self._expected.trace._members[other].shape:
            return None
        return Pair(self._actual.load_in_own_shape(name), self._expected.load_in_own_shape(other))

    def _is_near(self, ours: Array, theirs: Array, epsilon: float = 0) -> bool:
        """Compare two arrays. A cache may be stored in a narrower dtype, which has `epsilon`."""
        tolerance = np.maximum(self._matching.tolerances[self._output], epsilon)
        return bool((measure_difference(ours, theirs).errors <= tolerance).all())

    def _agrees(self, pair: Pair) -> bool:
        """Compare a pair, but for the slots of a cache that are still 0 in the reference."""
        if pair.is_integer:
            return np.array_equal(*pair.read_arrays())
        ours, theirs = pair.read_float64()
        is_unused = theirs == 0
        before = self._expected.trace._before_writing.get(pair.expected.name)
        if before and before.shape == theirs.shape:
            is_unused &= to_real_float64(before.read_whole()) == 0
        epsilon = max(x.format.epsilon for x in (pair.actual, pair.expected) if x.format)
        return self._is_near(np.where(is_unused, 0, ours), theirs, epsilon)

    def _holds(self, source: Source, other: str) -> bool:
        """Return whether a tensor is `other` with its axes in any order, or with another length."""
        ours = Activation("", source, None)
        theirs = self._expected.load_in_own_shape(other).with_padded_values()
        if ours.size == theirs.size:
            pair = align_axes(theirs, ours)
            shapes = (
                pair.actual_view.result_shape(theirs.shape),
                pair.expected_view.result_shape(ours.shape),
            )
            # A reshape may merge axes or split them. One that does both has missed a transpose.
            first, second = ({1, *np.cumprod(shape)} for shape in shapes)
            if not (first <= second or second <= first):
                return False
            wanted, values = pair.read_arrays()
        elif shared := self._find_shared_tokens(ours.array, theirs.array):
            values, wanted = ours.array[shared], theirs.array[shared]
        else:
            return False
        padding = self._expected.get_padding(other)
        ours, theirs = (Activation("", ArraySource(x), padding) for x in (values, wanted))
        return self._agrees(Pair(ours, theirs))

    def _find_shared_tokens(self, ours: Array, theirs: Array) -> tuple[Any, ...] | None:
        """Return the index of what two caches share, if one has unused slots or only the new tokens."""
        if (
            ours.ndim < 2
            or ours.shape[:-2] + ours.shape[-1:] != theirs.shape[:-2] + theirs.shape[-1:]
        ):
            return None
        shorter, longer = sorted((ours, theirs), key=np.size)
        length = shorter.shape[-2]
        if not longer[..., length:, :].any():
            return np.s_[..., :length, :]
        graph = self._expected
        inputs = [
            graph.trace._members[x].shape
            for root in graph.roots[:1]
            for x in graph.steps[root].inputs
        ]
        is_new = shorter is ours and any(
            shape[1:2] == (length,) for shape in inputs if len(shape) < 4
        )
        return np.s_[..., -length:, :] if is_new else None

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


def _is_stack(whole: Source, part: Source) -> bool:
    return len(part.shape) > 1 and whole.shape[-len(part.shape) :] == part.shape


def _list_numeric(outputs: list[str], graph: Graph) -> list[str]:
    """Return those of `outputs`, and of the tensors in returned objects, that hold any numbers."""
    names = (*outputs, *graph.trace._held_outputs)
    return [x for x in names if graph.trace._members[x].size and not _is_text(x, graph)]


def _is_text(name: str, graph: Graph) -> bool:
    return dtypes.info(graph.trace._members[name].dtype).kind == "text"
