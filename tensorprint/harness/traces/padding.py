"""The padded tokens of a batch. Their values mean nothing, so they are not compared."""

from __future__ import annotations

import numpy as np

from tensorprint import dtypes, nditer
from tensorprint.dtypes import Array
from tensorprint.harness.traces.trace import Trace


def find_padding(*traces: Trace) -> Array | None:
    """Return a `[batch, tokens]` mask that is True where the model's `attention_mask` is 0.

    It comes from the first trace that holds exactly one call of a model, with such a mask.
    """
    for trace in traces:
        roots = [step for step in trace._steps if step.is_root]
        if len(roots) != 1:
            continue
        name = roots[0].mask or f"{roots[0].path or '(root)'}:attention_mask"
        source = trace._members.get(name)
        if source is None or len(source.shape) != 2:
            continue
        # A decoder's tokens are not the masked ones, and only their number tells the two apart.
        decoder_inputs = (trace._members[x] for x in roots[0].inputs if ":decoder_input" in x)
        if any(tokens.shape[:2] == source.shape for tokens in decoder_inputs):
            return None
        mask = dtypes.widen(np.asarray(source.read_whole()))
        if np.unique(mask).tolist() == [0, 1]:
            return np.asarray(mask == 0)
    return None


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
