"""Pairs whose rows or columns are in different orders.

A port may group its tokens by expert or by window, or lay out its rotary pairs differently. The
tensors in between then match nothing, but can still be checked once the order is recovered.
"""

from __future__ import annotations

import dataclasses
from typing import Literal

import numpy as np

from tensorprint.dtypes import Array
from tensorprint.harness.traces.graph import Graph
from tensorprint.harness.traces.search import Pair, Reordering

MIN_FEATURES = 6  # With fewer values in a line, one line cannot be told from another.
_MAX_FEATURES = 64  # This many values of each line are enough to tell it from the others.
_MAX_LINES = 2048  # Of a larger tensor, only this many evenly spaced lines are compared.
_LINES_PER_CHUNK = 64  # This bounds the size of the matrix of distances.
_MAX_TOKEN_RANK = 3  # Tensors of tokens have at most the axes [batch, tokens, channels].
# A true reordering at least halves the error. Picking the nearest of unrelated lines does not.
_MAX_ERROR_LEFT = 0.5


def recover_order(graph: Graph, pair: Pair) -> Pair:
    """Return `pair` with its rows or columns reordered, if that explains most of its error.

    `graph` is the port's. Only the tensors of modules are reordered, not those from files or `tap`.
    """
    best = pair
    for lines in list_movable_lines(graph, pair):
        reordering = _find_reordering(pair, lines)
        if reordering is not None:
            reordered = dataclasses.replace(pair, reordering=reordering)
            if reordered.difference.rel_l2 < _MAX_ERROR_LEFT * best.difference.rel_l2:
                best = reordered
    return best


def list_movable_lines(graph: Graph, pair: Pair) -> list[Literal["rows", "columns"]]:
    """Return which of "rows" and "columns" a correct port may have in another order here."""
    step = graph.steps[pair.actual.first_step]
    holds_tokens = min(len(pair.actual.shape), len(pair.expected.shape)) <= _MAX_TOKEN_RANK
    if not step.is_module or step.is_root or not holds_tokens or pair.is_integer:
        return []
    # Only a layer with weights can reorder its channels for free.
    return ["rows", "columns"] if step.checksums and pair.actual.is_output else ["rows"]


def _find_reordering(pair: Pair, lines: Literal["rows", "columns"]) -> Reordering | None:
    """Match each line of the actual side to the nearest expected line, unless most choose the same."""
    actual, expected = (side.reshape(-1, side.shape[-1]) for side in pair.read_float64())
    if lines == "columns":
        actual, expected = actual.T, expected.T
    count, features = actual.shape
    if count < 2 or features < MIN_FEATURES:
        return None
    chosen = np.arange(0, count, -(-count // _MAX_LINES))
    stride = max(features // _MAX_FEATURES, 1)
    nearest = _find_nearest_lines(actual[chosen, ::stride], expected[:, ::stride])
    if np.unique(nearest).size <= len(chosen) / 2:
        return None
    return Reordering(lines, chosen, nearest)


def _find_nearest_lines(lines: Array, candidates: Array) -> Array:
    """Return, for each row of `lines`, the index of the nearest row of `candidates`."""
    squares = np.vecdot(candidates, candidates)
    chunks = [lines[i : i + _LINES_PER_CHUNK] for i in range(0, len(lines), _LINES_PER_CHUNK)]
    return np.concatenate([(squares - 2 * chunk @ candidates.T).argmin(1) for chunk in chunks])
