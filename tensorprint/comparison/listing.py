"""Listing every mismatch of two tensors in row-major order, in bounded memory."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tensorprint import nditer
from tensorprint.comparison.options import TensorPair
from tensorprint.dtypes import Array
from tensorprint.sources import map_reduce

# The caller formats a batch at once, and text takes far more memory than values.
_BATCH_SIZE = 2**14


def iterate_mismatches(tensor_pair: TensorPair, limit: int | None) -> Iterator[tuple[Array, Array]]:
    """Yield batches of the actual and expected values that mismatch, up to `limit` pairs in all.

    The arrays may be masked.
    """
    remaining = tensor_pair.actual.size if limit is None else limit
    for region in nditer.row_major_blocks(tensor_pair.actual.shape, map_reduce.BLOCK_SIZE):
        if not remaining:
            return
        arrays = [source.read(region) for source in tensor_pair.sources]
        offsets = np.flatnonzero(tensor_pair.comparator.mismatches(arrays))[:remaining]
        remaining -= offsets.size
        for start in range(0, offsets.size, _BATCH_SIZE):
            batch = offsets[start : start + _BATCH_SIZE]
            yield arrays[0].reshape(-1)[batch], arrays[1].reshape(-1)[batch]
