"""The statistics of a tensor once a mask's fill or its outliers are left out."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorprint import dtypes, nditer
from tensorprint.dtypes import Array
from tensorprint.nditer import Region
from tensorprint.sources import map_reduce
from tensorprint.sources.base import Source
from tensorprint.summary.tensor_stats import TensorStats

_HISTOGRAM_SAMPLE = 4096  # Enough to get bars of eight heights right.
_sample_positions = functools.lru_cache(32)(
    nditer.sample_positions
)  # A loop shows the same sizes again.


class Trim(NamedTuple):
    """Keeps the finite values that are above `floor` and within `radius` of `center`."""

    floor: float = -math.inf
    center: float = 0.0
    radius: float = math.inf

    def distances(self, xp: Any, values: Any) -> Any:
        """Return each value's distance from `center`; 0 for NaN, inf and values up to `floor`."""
        real = as_real(xp, values)
        is_counted = xp.isfinite(real) & (real > self.floor)
        return xp.where(is_counted, xp.abs(real - self.center), xp.zeros_like(real))

    def keeps(self, xp: Any, values: Any) -> Any:
        """Return a mask of the values that are kept."""
        real = as_real(xp, values)
        return xp.isfinite(real) & (real > self.floor) & (xp.abs(real - self.center) <= self.radius)


class TrimmedStats(NamedTuple):
    """The statistics of the kept values, and how near to them the others come."""

    stats: TensorStats
    highest_below_floor: float  # -inf if there is no such finite value
    least_distance_outside: float  # of the values beyond the radius; inf if there are none


def can_trim(source: Source, stats: TensorStats) -> bool:
    """Return whether a tensor is dense and holds differing real numbers that float64 can hold."""
    type_info = dtypes.info(source.dtype)
    is_real = type_info.kind in ("int", "float") and type_info.bits <= 64
    return is_real and stats.min != stats.max and not stats.masked and source.entries() is None


def as_real(xp: Any, values: Any) -> Any:
    """Return integers as floats: float64 in NumPy, else float32, as a device may lack float64."""
    if xp.isdtype(values.dtype, "real floating"):
        return values
    return xp.astype(values, xp.float64 if xp is np else xp.float32)


def read_sample(source: Source, count: int) -> Array:
    """Return up to `count` values from all over the tensor, in a standard NumPy dtype."""
    return dtypes.widen(source.take(_sample_positions(source.size, count)))


def compute_trimmed_stats(source: Source, stats: TensorStats, trim: Trim) -> TrimmedStats:
    """Return `stats` with the range, mean, std and histogram of the values that `trim` keeps.

    At least one value must be kept. The figures are good to the digits that `show` prints.
    """
    sample = read_sample(source, _HISTOGRAM_SAMPLE)
    with np.errstate(all="ignore"):
        sample = sample[trim.keeps(np, sample)].astype(np.float64)
    # The sums are of (value - pivot) / unit, so that the squares neither overflow nor cancel.
    pivot = float(sample[0]) if sample.size else trim.center
    unit = float(np.abs(sample - pivot).max(initial=0)) or 1.0
    reduction = functools.partial(_measure_block, trim, pivot, unit)
    blocks = np.array(map_reduce.run_reduction([source], reduction, _decode_block, _concatenate))
    counts, totals, squares, lows, highs, below_floor, outside = blocks.T
    count, low, high = float(counts.sum()), float(lows.min()), float(highs.max())
    mean = float(totals.sum()) / count
    as_element = int if dtypes.info(source.dtype).kind == "int" else float
    trimmed = dataclasses.replace(
        stats,
        min=as_element(low),
        max=as_element(high),
        mean=pivot + mean * unit,
        std=math.sqrt(max(float(squares.sum()) / count - mean * mean, 0)) * unit,
        histogram=_count_bins(sample, low, high, len(stats.histogram)),
    )
    return TrimmedStats(trimmed, float(below_floor.max()), float(outside.min()))


def _measure_block(
    trim: Trim, pivot: float, unit: float, xp: Any, region: Region, arrays: Sequence[Any]
) -> list[Any]:
    """Return seven numbers on one block, from which `compute_trimmed_stats` builds its result.

    For the kept values: their count, the sum and the sum of squares of `(value - pivot) / unit`,
    their minimum and their maximum. Then the highest value at or below the floor, and the least
    distance beyond the radius.
    """
    values = as_real(xp, arrays[0])
    is_kept, distances = trim.keeps(xp, values), trim.distances(xp, values)
    inf = xp.full_like(values, math.inf)
    wide = values.astype(np.float64) if xp is np else values
    terms = xp.where(is_kept, (wide - pivot) / unit, xp.zeros_like(wide))
    return [
        xp.count_nonzero(is_kept),
        xp.sum(terms),
        xp.sum(terms * terms),
        xp.min(xp.where(is_kept, values, inf)),
        xp.max(xp.where(is_kept, values, -inf)),
        xp.max(xp.where(values <= trim.floor, values, -inf)),
        xp.min(xp.where(distances > trim.radius, distances, inf)),
    ]


def _decode_block(region: Region, results: Sequence[Array]) -> list[list[float]]:
    return [[float(result) for result in results]]


def _concatenate(parts: Sequence[list[list[float]]]) -> list[list[float]]:
    return list(itertools.chain.from_iterable(parts))


def _count_bins(sample: Array, low: float, high: float, bins: int) -> tuple[int, ...]:
    """Return the sample's counts in equal bins from `low` to `high`."""
    if not low / 2 < high / 2 or not bins:
        return ()
    shares = (sample / 2 - low / 2) / (high / 2 - low / 2)  # Halved, so that nothing overflows.
    counts = np.bincount(np.clip(shares * bins, 0, bins - 1).astype(int), minlength=bins)
    counts[[0, -1]] = np.maximum(counts[[0, -1]], 1)  # A sample can miss the two extremes.
    return tuple(counts.tolist())
