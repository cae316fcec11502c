"""Every mismatch, in row-major order, a block at a time."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tensorprint import nditer
from tensorprint.comparison.options import TensorPair
from tensorprint.dtypes import Array
from tensorprint.sources import map_reduce


def mismatching_values(tensor_pair: TensorPair, limit: int | None) -> Iterator[tuple[Array, Array]]:
    """Runs of actual and expected values, which may be masked, up to `limit` pairs in all."""
    left = tensor_pair.actual.size if limit is None else limit
    for region in nditer.row_major_blocks(tensor_pair.actual.shape, map_reduce.BLOCK_SIZE):
        if not left:
            return
        arrays = [source.read(region) for source in tensor_pair.sources]
        found = np.flatnonzero(tensor_pair.judge.mismatches(arrays))[:left]
        left -= found.size
        for start in range(0, found.size, 2**14):
            run = found[start : start + 2**14]
            yield arrays[0].reshape(-1)[run], arrays[1].reshape(-1)[run]
