"""The statistics of a whole tensor, and its histogram."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorprint.reduce import driver
from tensorprint.reduce.results import PartialStats
from tensorprint.scratch import scratch
from tensorprint.sources.base import Source

HISTOGRAM_BINS = 10
# With this many values, a bin's count is right to well within the eighth of a bar that is drawn.
_SAMPLE_SIZE = 2**16


def statistics(source: Source) -> PartialStats:
    """Return the statistics of a tensor, with a sample of its values for the histogram."""
    return driver.stats(source, _SAMPLE_SIZE)


def histogram(stats: PartialStats) -> tuple[int, ...]:
    """Return the counts of equal bins from the minimum to the maximum, scaled up from the sample."""
    if not stats.finite:
        return ()
    counts = [0] * HISTOGRAM_BINS
    if stats.low == stats.high:
        counts[HISTOGRAM_BINS // 2] = stats.finite
        return tuple(counts)
    if stats.sample:
        sampled = _count_in_bins(np.concatenate(stats.sample), stats.low, stats.high)
        counts = [round(count * stats.finite / max(sum(sampled), 1)) for count in sampled]
    # A sample can miss the extremes, which are known to be there.
    counts[0], counts[-1] = max(counts[0], 1), max(counts[-1], 1)
    return tuple(counts)


def _count_in_bins(values: Any, low: Any, high: Any) -> list[int]:
    # Everything is halved, so that the width of the range cannot overflow. Only a longdouble tells
    # apart 64-bit values that are close together or subnormal.
    needs_longdouble = values.itemsize >= 8 and (values.dtype != np.float64 or high - low < 1e-290)
    wide: Any = np.longdouble if needs_longdouble else np.float64
    half_low, half_high = wide(low) / 2, wide(high) / 2
    bins = scratch("histogram", values.size, wide)
    with np.errstate(all="ignore"):
        np.multiply(values, 0.5, out=bins, dtype=wide)
        bins -= half_low
        bins /= half_high - half_low
        bins *= HISTOGRAM_BINS
        np.fmin(bins, HISTOGRAM_BINS - 1, out=bins)
    counts: list[int] = np.bincount(bins.astype(np.uint8), minlength=HISTOGRAM_BINS).tolist()
    return counts
