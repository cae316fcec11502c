"""Measuring how far a model's tensors move when its weights are jittered.

To jitter a weight is to move it at random within its rounding error.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable

import numpy as np

from tensorprint import dtypes
from tensorprint.dtypes import Array
from tensorprint.harness.traces.activation import Activation, read_cached, to_real_float64
from tensorprint.harness.traces.difference import (
    SCALE,
    WORST_CHANNEL,
    WORST_ROW,
    Difference,
    measure_difference,
)
from tensorprint.harness.traces.trace import Trace
from tensorprint.sources.base import Source


def measure_changes(
    changed: Trace, baseline: Trace, padding: Array | None
) -> dict[str, Difference]:
    """Return the difference between two runs of one model, for each float tensor by name."""

    @functools.cache
    def measure(*sources: Source) -> Difference:
        after, before = (
            to_real_float64(Activation("", source, padding).array) for source in sources
        )
        return measure_difference(after, before)

    differences = {}
    for name, source in changed._members.items():
        other = baseline._members.get(name)
        is_float = dtypes.info(source.dtype).format is not None
        if other is not None and other.shape == source.shape and source.size and is_float:
            differences[name] = measure(source, other)
    read_cached.cache_clear()
    return differences


def measure_jitter(
    runs: Iterable[Trace], baseline: Trace, padding: Array | None
) -> dict[str, Array]:
    """Return, for each tensor by name, its largest errors in any of the jittered `runs`."""
    largest: dict[str, Array] = {}
    for run in runs:
        for name, difference in measure_changes(run, baseline, padding).items():
            errors = difference.errors
            # The common factor is a single number, so a few draws may all leave it near 0.
            errors[SCALE] = max(2 * errors[SCALE], difference.rel_l2 / 8)
            # The other model may hold this tensor in a shape whose channels can be measured.
            errors[WORST_CHANNEL] = errors[WORST_CHANNEL] or errors[WORST_ROW]
            largest[name] = np.maximum(largest.get(name, 0), np.nan_to_num(errors, posinf=0))
    return largest
