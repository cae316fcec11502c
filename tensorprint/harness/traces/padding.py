"""The padded tokens of a batch. Their values mean nothing, so they are not compared."""

from __future__ import annotations

from collections import Counter

import numpy as np

from tensorprint import dtypes, nditer
from tensorprint.dtypes import Array
from tensorprint.harness.traces.trace import Step, Trace

# For each call of a model: a `[batch, tokens]` mask that is True at padded tokens, if it has any.
Paddings = list["Array | None"]


def find_padding(trace: Trace) -> Array | None:
    """Return the padding of a trace that holds one call of a model."""
    return next(iter(_list_paddings(trace)), None)


def find_paddings(actual: Trace, expected: Trace) -> tuple[Paddings, Paddings]:
    """Return the paddings of two runs. A run that shows none, as of taps, takes the other's."""
    first, second = _list_paddings(actual), _list_paddings(expected)
    if len(first) == len(second):
        merged = list(map(_merge, first, second))
        return merged, merged
    if not (first and second):
        shared = _drop_ambiguous(first or second)
        return shared, shared
    return _borrow(first, second), _borrow(second, first)


def _merge(first: Array | None, second: Array | None) -> Array | None:
    """Return the tokens that both runs take for padding, or that the only one with a mask does."""
    if first is None or second is None or first.shape != second.shape:
        return second if first is None else first
    return np.asarray(first & second)


def _borrow(own: Paddings, other: Paddings) -> Paddings:
    return other if len(other) == 1 and all(padding is None for padding in own) else own


def _drop_ambiguous(paddings: Paddings) -> Paddings:
    """Drop the masks that share their shape with another, since a tap does not show its call."""
    distinct = {(x.shape, x.tobytes()) for x in paddings if x is not None}
    counts = Counter(shape for shape, _ in distinct)
    return [None if x is None or counts[x.shape] > 1 else x for x in paddings]


def _list_paddings(trace: Trace) -> Paddings:
    return [_read_padding(trace, step) for step in trace._steps if step.is_root]


def _read_padding(trace: Trace, root: Step) -> Array | None:
    """Return where the `attention_mask` of a call is 0, if that marks padding."""
    source = trace._members.get(root.mask or f"{root.path or '(root)'}:attention_mask")
    if source is None or len(source.shape) != 2:
        return None
    # A decoder's tokens are not the masked ones, and only their number tells the two apart.
    decoder_inputs = (trace._members[x] for x in root.inputs if ":decoder_input" in x)
    if any(tokens.shape[:2] == source.shape for tokens in decoder_inputs):
        return None
    mask = dtypes.widen(np.asarray(source.read_whole()))
    # In torch's own convention True marks the padding, so the longest sequence is all False.
    is_inverted = source.dtype == bool and not mask.any(1).all() and not mask.all(1).any()
    return np.asarray(mask == 0) if np.unique(mask).tolist() == [0, 1] and not is_inverted else None


def is_told_of(padding: Array, trace: Trace) -> bool:
    """Return whether a model is given this padding, as a mask of any kind or as the lengths."""
    batch, tokens = padding.shape
    for name in (name for step in trace._steps if step.is_root for name in step.inputs):
        shape = trace._members[name].shape
        if shape == (batch,) and np.array_equal(trace[name], (~padding).sum(1)):
            return True
        if shape[:1] + shape[-1:] == padding.shape:  # A mask may have a row for each query.
            mask = np.asarray(trace[name]).reshape(batch, -1, tokens)
            values = np.unique(mask)
            if len(values) == 2 and any(((mask == x).any(1) != padding).all() for x in values):
                return True
    return False


def list_maskable_inputs(trace: Trace) -> list[str]:
    """Return the sequences that a call's mask could belong to, such as queries and their context."""
    for root in (step for step in trace._steps if step.is_root):
        padding = _read_padding(trace, root)
        if padding is None:
            continue
        by_content: dict[bytes, str] = {}  # Labels often repeat the ids.
        for name in root.inputs:
            if trace._members[name].shape[:2] == padding.shape:
                values = dtypes.widen(np.asarray(trace[name]))
                if values.ndim > 2 or not _describes_tokens(values, padding):
                    by_content.setdefault(values[~padding].tobytes(), name)
        return list(by_content.values())
    return []


def _describes_tokens(values: Array, padding: Array) -> bool:
    """Return whether these are token types, positions, or labels that ignore the padding."""
    rows = (row[~is_padded] for row, is_padded in zip(values, padding, strict=True))
    is_ascending = all((row[1:] >= row[:-1]).all() for row in rows)
    return np.unique(values).size <= 2 or is_ascending or bool((values[padding] < 0).all())


def could_be_packed(padding: Array | None, shape: nditer.Shape) -> bool:
    """Return whether a tensor has the shape `[real tokens, ...]`, with or without a batch of 1."""
    if padding is None or broadcast_padding(padding, shape) is not None:
        return False
    shape = _drop_batch(shape)
    return len(shape) > 1 and shape[0] == np.count_nonzero(~padding)


def take_real_tokens(padding: Array, values: Array) -> Array | None:
    """Return an output's values at the real tokens, in a row for each, if its shape shows those.

    Unlike `broadcast_padding`, this also looks for tokens on the last axis.
    """
    is_real = ~padding
    if values.shape[:2] == padding.shape:
        return np.asarray(values[is_real])
    if values.shape[:1] + values.shape[2:] == padding.shape:
        return np.asarray(values.swapaxes(1, 2)[is_real])
    values = values.reshape(_drop_batch(values.shape))
    if values.shape[:1] == (padding.size,):
        return np.asarray(values[is_real.ravel()])
    return values if values.shape[:1] == (is_real.sum(),) else None


def compute_unpacked_shape(padding: Array, shape: nditer.Shape) -> nditer.Shape:
    return (*padding.shape, *_drop_batch(shape)[1:])


def _drop_batch(shape: nditer.Shape) -> nditer.Shape:
    return shape[1:] if shape[:1] == (1,) else shape


def broadcast_padding(padding: Array | None, shape: nditer.Shape) -> Array | None:
    """Reshape a `[batch, tokens]` mask to broadcast against `shape`, or return None if it cannot."""
    if padding is None:
        return None
    batch, tokens = padding.shape
    if shape[:-1] == (batch * tokens,):
        return padding.reshape(-1, 1)
    if len(shape) > 2 and shape[0] == batch and tokens in shape[1:-1]:
        mask_shape = [1] * len(shape)
        mask_shape[0] = batch
        mask_shape[shape.index(tokens, 1)] = tokens
        return padding.reshape(mask_shape)
    if shape[:-1] == (tokens, batch):
        return padding.T[..., None]
    return None
