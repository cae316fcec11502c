"""Scattered elements of both tensors, and the small statistics that detectors take of them."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from tensorprint import dtypes, nditer
from tensorprint.dtypes import Array
from tensorprint.nditer import Shape


class Sample:
    """Some elements of a pair of tensors of one shape.

    `positions` are row-major. `stored` has the values in their own dtypes: first actual's, then
    expected's, then those of any tensor that the rule reads, such as per-element bounds.
    """

    def __init__(self, positions: Array, stored: Sequence[Array], shape: Shape) -> None:
        self.positions = positions
        self.stored = stored
        self.size = positions.size
        self._shape = shape
        self._thinned: dict[int, Sample] = {}

    @cached_property
    def actual(self) -> Array:
        """Actual's values as float64 or complex128."""
        return to_double(self.stored[0])

    @cached_property
    def expected(self) -> Array:
        """Expected's values as float64 or complex128."""
        return to_double(self.stored[1])

    @cached_property
    def errors(self) -> Array:
        """The absolute difference at each element."""
        errors: Array = np.abs(self.actual - self.expected)
        return errors

    @cached_property
    def coordinates(self) -> list[Array]:
        """The elements' indices, as one array for each axis."""
        return nditer.unravel_all(self.positions, self._shape)

    @cached_property
    def is_finite(self) -> Array:
        """A mask of the elements that are finite on both sides."""
        is_finite: Array = np.isfinite(self.actual) & np.isfinite(self.expected)
        return is_finite

    def finite(self) -> Sample:
        """Return the elements that are finite on both sides."""
        return self.select(self.is_finite)

    def select(self, chosen: Array | slice) -> Sample:
        """Return the elements that a mask, an index array or a slice picks."""
        if not isinstance(chosen, slice) and chosen.dtype == bool:
            chosen = chosen.nonzero()[0]  # Indices are quicker than a mask to use several times.
            if chosen.size == self.size:
                return self
        stored = [values[chosen] for values in self.stored]
        return Sample(self.positions[chosen], stored, self._shape)

    def thin(self, limit: int) -> Sample:
        """Return at most `limit` elements, evenly spread and the same on every call."""
        if self.size <= limit:
            return self
        if limit not in self._thinned:
            self._thinned[limit] = self.select(spread_indices(self.size, limit))
        return self._thinned[limit]

    def join(self, *others: Sample) -> Sample:
        """Return the elements of this sample followed by those of the others."""
        samples = (self, *others)
        columns = zip(*(sample.stored for sample in samples), strict=True)
        return Sample(
            np.concatenate([sample.positions for sample in samples]),
            [np.concatenate(column) for column in columns],
            self._shape,
        )


@functools.lru_cache(maxsize=64)
def spread_indices(size: int, count: int) -> Array:
    """Return up to `count` evenly spread indices below `size`, as a cached, read-only array."""
    indices = nditer.sample_positions(size, count)
    indices.flags.writeable = False
    return indices


def to_double(values: Array) -> Array:
    """Return the values as float64, or as complex128 if they are complex."""
    wide = dtypes.widen(values)
    return wide.astype(np.complex128 if wide.dtype.kind == "c" else np.float64, copy=False)


def share(mask: Array) -> float:
    """Return the fraction of a mask that is true. An empty mask counts as all true."""
    return int(np.count_nonzero(mask)) / mask.size if mask.size else 1.0


def most_common(values: Array) -> tuple[complex, int]:
    """Return the value that occurs most often, and its count. All NaNs count as one value."""
    ordered = np.sort(values)
    is_last_of_run = np.ones(ordered.size, bool)
    is_last_of_run[:-1] = (ordered[1:] != ordered[:-1]) & (ordered[:-1] == ordered[:-1])
    ends = is_last_of_run.nonzero()[0]
    counts = ends + 1
    counts[1:] = ends[1:] - ends[:-1]
    longest = counts.argmax()
    return ordered[ends[longest]].item(), int(counts[longest])


def median(values: Array) -> float:
    """Return the upper median, ignoring NaN. It has a tenth of `np.nanmedian`'s fixed cost."""
    return quantile(values, 0.5)


def quantile(values: Array, fraction: float) -> float:
    """Return the value that `fraction` of the values lie below, ignoring NaN; NaN if none is left."""
    ordered = np.sort(values)
    count = ordered.size
    if count and math.isnan(ordered[-1]):  # Sorting puts NaN last.
        count -= int(np.count_nonzero(np.isnan(ordered)))
    return float(ordered[int(count * fraction)]) if count else math.nan
