"""Scattered elements of both sides, and the small statistics that detectors take of them."""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np

from tensorprint import dtypes, nditer
from tensorprint.comparison.locations import Points
from tensorprint.dtypes import Array
from tensorprint.nditer import Shape


class Sample:
    """Some elements, with their values as stored and as float64 or complex128 (`a` and `e`)."""

    def __init__(self, points: Points, shape: Shape) -> None:
        self.points, self.flat, self.size = points, points.flat, points.flat.size
        self._shape = shape
        self._thinned: dict[int, Sample] = {}

    @cached_property
    def a(self) -> Array:
        return numbers(self.points.values[0])

    @cached_property
    def e(self) -> Array:
        return numbers(self.points.values[1])

    @cached_property
    def coordinates(self) -> list[Array]:
        return nditer.unravel_all(self.flat, self._shape)

    @cached_property
    def finite(self) -> Sample:
        return self.subset(np.isfinite(self.a) & np.isfinite(self.e))

    def subset(self, which: Array | slice) -> Sample:
        return Sample(self.points.subset(which), self._shape)

    def thinned(self, most: int) -> Sample:
        """An even sample, the same every time."""
        if self.size > most and most not in self._thinned:
            self._thinned[most] = self.subset(nditer.scattered(self.size, most))
        return self._thinned.get(most, self)

    def joined(self, other: Sample) -> Sample:
        return Sample(Points.joined([self.points, other.points]), self._shape)


def numbers(values: Array) -> Array:
    wide = dtypes.widen(values)
    return wide.astype(np.complex128 if wide.dtype.kind == "c" else np.float64)


def share(mask: Array) -> float:
    """The share that is true; of nothing, all."""
    return np.count_nonzero(mask) / mask.size if mask.size else 1.0


def commonest(values: Array) -> tuple[complex, int]:
    distinct, counts = np.unique(values, return_counts=True)
    return distinct[counts.argmax()].item(), int(counts.max())


def middle(values: Array) -> float:
    """The median of those that are not NaN, at a tenth of nanmedian's fixed cost."""
    return quantile(values, 0.5)


def quantile(values: Array, below: float) -> float:
    ordered = np.sort(values[~np.isnan(values)])
    return float(ordered[int(ordered.size * below)]) if ordered.size else math.nan
