"""Every mismatch, in row-major order, a block at a time."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tensorprint import nditer
from tensorprint.comparison.criteria import Matchup
from tensorprint.dtypes import Array
from tensorprint.sources import passes


def mismatching_values(matchup: Matchup, limit: int | None) -> Iterator[tuple[Array, Array]]:
    """Runs of actual and expected values, which may be masked, up to `limit` pairs in all."""
    left = matchup.actual.size if limit is None else limit
    for region in nditer.row_major_blocks(matchup.actual.shape, passes.BLOCK_SIZE):
        if not left:
            return
        arrays = [source.read(region) for source in matchup.sources]
        found = np.flatnonzero(matchup.judge.mismatches(arrays))[:left]
        left -= found.size
        for start in range(0, found.size, 2**14):
            run = found[start : start + 2**14]
            yield arrays[0].reshape(-1)[run], arrays[1].reshape(-1)[run]
