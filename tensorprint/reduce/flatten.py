"""Copying strided arrays into the contiguous vectors that the arithmetic works on."""

from __future__ import annotations

import math

import numpy as np

from tensorprint import dtypes, nditer
from tensorprint.dtypes import Array
from tensorprint.reduce import native
from tensorprint.reduce.blocks import Block
from tensorprint.scratch import scratch

# A transposing copy with a power-of-two stride misses the cache at every element. In NumPy, going
# through a buffer whose rows are this many elements longer is several times faster.
_ROW_PADDING = 16
_LEAST_TRANSPOSED_LENGTH = 64  # Along a shorter axis, a plain copy is as fast.


def flat_arrays(block: Block) -> list[Array]:
    """Return a block's arrays as contiguous vectors, without masks.

    An array that has to be copied goes into a scratch buffer, which a later call overwrites.
    """
    vectors = []
    for number, array in enumerate(block.arrays):
        ordered = np.asarray(array).transpose(block.order)
        if ordered.flags.c_contiguous or dtypes.info(array.dtype).kind == "text":
            vectors.append(ordered.ravel())
        else:
            vectors.append(scratch(f"flat {number}", array.size, array.dtype))
            copy_array(ordered, vectors[-1].reshape(ordered.shape))
    return vectors


def copy_array(source: Array, target: Array) -> None:
    """Copy to a row-major array of the same shape and dtype, quickly even if that transposes."""
    source, target = source.squeeze(), target.squeeze()
    order = nditer.memory_order(source.strides)
    is_transposing = source.ndim > 1 and order[-1] != source.ndim - 1
    if not is_transposing or source.shape[order[-1]] < _LEAST_TRANSPOSED_LENGTH:
        target[...] = source
    elif native.can_transpose(source, target):
        native.transpose(source, target)
    else:
        as_stored = source.transpose(order)
        *leading, row_length = as_stored.shape
        shape = (*leading, row_length + _ROW_PADDING)
        padded = scratch("padded", math.prod(shape), source.dtype).reshape(shape)[..., :row_length]
        padded[...] = as_stored
        target[...] = padded.transpose(np.argsort(order))
