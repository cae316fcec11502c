"""The range of values that a picture's colours, or a plot's height, stand for."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tensorprint.dtypes import Array

# Values this many times as large as all others may go off the scale, or the rest would look alike.
# Scores that are masked with -1e4, -1e9 or finfo.min are the usual case.
_OFF_SCALE_GAP = 100
# What stays on the scale must be more than the odd tiny value. A mask for padding can hide nearly
# all of its scores, so a small share is enough.
_MIN_INNER_SHARE = 0.01
_MAX_OUTLIER_SHARE = 0.05
_MAX_FILL_RATIO = 2.5  # Where two masks were added, some of the fill is twice the rest.


class ColorScale(NamedTuple):
    """The range `low` to `high` that the colours span, and the values' own `min` and `max`.

    All fields are finite. Values outside `low` to `high` get a colour of their own.
    """

    low: float
    high: float
    median: float  # Of several values under one pixel, the one furthest from this is drawn.
    min: float
    max: float

    @classmethod
    def fit(cls, values: Array) -> ColorScale:
        """Return the scale for float64 values, of which those that are not finite are ignored."""
        ordered = np.sort(values[np.isfinite(values)])
        if not ordered.size:
            return cls(0, 0, 0, 0, 0)
        on_scale = _drop_far_values(ordered)
        ends = on_scale[0], on_scale[-1], on_scale[on_scale.size // 2], ordered[0], ordered[-1]
        return cls(*map(float, ends))


def _drop_far_values(ordered: Array) -> Array:
    """Return sorted values without those that lie beyond a huge gap, on the side away from zero."""
    magnitudes: Array = np.sort(np.abs(ordered))
    with np.errstate(all="ignore"):
        is_gap = (magnitudes[1:] / _OFF_SCALE_GAP > magnitudes[:-1]) & (magnitudes[:-1] > 0)
    for last in np.flatnonzero(is_gap)[::-1]:
        is_inner = np.abs(ordered) <= magnitudes[last]
        inner: Array = ordered[is_inner]
        needs_scale = inner[0] < inner[-1] and inner.size >= _MIN_INNER_SHARE * ordered.size
        if needs_scale and _can_share_one_color(ordered[~is_inner], ordered.size):
            return inner
    return ordered


def _can_share_one_color(far: Array, total: int) -> bool:
    """Return whether sorted values are a few outliers among `total`, or else a mask's fill."""
    if far.size <= _MAX_OUTLIER_SHARE * total:
        return True
    with np.errstate(all="ignore"):
        return bool(1 / _MAX_FILL_RATIO <= far[0] / far[-1] <= _MAX_FILL_RATIO)
