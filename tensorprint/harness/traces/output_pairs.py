"""Which output of the reference an output of the port stands for, and which part of it."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Iterator

import numpy as np

from tensorprint import dtypes
from tensorprint.comparison.by_value.name_parts import parse_name
from tensorprint.comparison.by_value.views import WHOLE, View
from tensorprint.harness.traces.activation import Activation
from tensorprint.harness.traces.search import Pair
from tensorprint.harness.traces.trace import get_key
from tensorprint.sources.base import ArraySource, Source


def pair_names(actual: list[str], expected: list[str]) -> Iterator[tuple[str | None, str | None]]:
    """Pair two steps' inputs or outputs by key, or by the words of their keys, or else by position.

    A name that has no partner is paired with None.
    """
    ours, theirs = ({get_key(x): x for x in names} for names in (actual, expected))
    shared = [key for key in theirs if key in ours]
    yield from ((ours.pop(key), theirs.pop(key)) for key in shared)
    # An export may call `start_logits` just `start`, or `start_scores`.
    words = _list_telling_words(ours) | _list_telling_words(theirs)
    alike = [
        (ours[x], theirs[y])
        for x, y in itertools.product(ours, theirs)
        if words[x] and words[y] and (words[x] <= words[y] or words[y] <= words[x])
    ]
    if len(ours) == len(theirs) == len(alike) == len(dict(alike)) == len({x for _, x in alike}):
        yield from alike
    elif shared or all(re.fullmatch(r"\[\d+\]", key) for key in ours | theirs):
        yield from ((None, name) for name in theirs.values())
        yield from ((name, None) for name in ours.values())
    else:
        yield from itertools.zip_longest(actual, expected)


def _list_telling_words(keys: Collection[str]) -> dict[str, set[str]]:
    """Return the words and numbers of each key, without those that all the keys have."""
    words = {x: {*parse_name(x).words, *map(str, parse_name(x).numbers)} for x in keys}
    common = set.intersection(*words.values()) if words else set()
    return {key: (own - common) or own for key, own in words.items()}


def find_token_axis(output: Activation, inputs: list[Source] | None) -> int | None:
    """Return the axis of an output that holds tokens, and not samples or the rows of an image."""
    rank = len(output.shape)
    if rank not in (2, 3):
        return None
    if inputs is None:
        return rank - 2
    ids = [x.shape for x in inputs if not dtypes.info(x.dtype).format]
    vectors = [x.shape[:-1] for x in inputs if dtypes.info(x.dtype).format]
    # A model that takes a sequence may add tokens, as for an image, or merge some.
    takes_sequence = any(0 < len(shape) < 3 for shape in ids + vectors)
    lengths = [shape[-1] for shape in ids + vectors if shape]
    # If the last axis has the input's length, as in a signal, the one before it holds channels.
    may_have_other_length = rank == 3 and takes_sequence and output.shape[-1] not in lengths
    is_token_axis = output.shape[-2] in lengths or may_have_other_length
    return rank - 2 if is_token_axis else None


def pair_by_position(
    actual: Activation, expected: Activation, token_axis: int | None
) -> Pair | None:
    """Pair two outputs element by element, or return None if their shapes do not allow it.

    Axes of length 1 are ignored, and the port may keep only the last token.
    """
    views = [WHOLE]
    if token_axis is not None:
        tokens = expected.shape[token_axis]
        views.append(View(token_axis, range(tokens - 1, tokens)))
    for view in views:
        if _squeeze(view.result_shape(expected.shape)) == _squeeze(actual.shape):
            return Pair(actual, expected, expected_view=view)
    return None


def take_last_unpadded(output: Activation) -> Activation | None:
    """Return the last real token of each sequence, if padding follows any of those."""
    padding = output.padding
    if padding is None or padding.shape[:2] != output.shape[:2] or not padding[:, -1].any():
        return None
    last = -1 - np.argmin(padding[:, ::-1, 0], axis=1)
    values = output.array[np.arange(len(last)), last]
    return Activation(f"{output.name} at each last unpadded token", ArraySource(values), None)


def _squeeze(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]
