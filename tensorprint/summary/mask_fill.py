"""Finding the "fill": the large negative number that an additive mask uses in place of -inf."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from tensorprint import dtypes
from tensorprint.dtypes import Array, FloatFormat
from tensorprint.nditer import Region
from tensorprint.sources.base import Source
from tensorprint.summary.structure import BoundingBox, locate, looks_like_mask
from tensorprint.summary.tensor_stats import TensorStats
from tensorprint.summary.trimmed import Trim, can_trim, compute_trimmed_stats

_USUAL_FILLS = (-1e4, -1e9)  # Even one such value is a fill. So is one finfo.min.
_HIGHEST_FILL = -9e3  # The mildest fill in use is -1e4, and scores may have been added to it.
_FLOOR_SHARE = 0.4  # Where two masks were added, the lowest value is twice the fill.
_MAX_SPREAD = 0.1  # The share of the fill by which added scores may move it.


class MaskFill(NamedTuple):
    """The elements of a tensor that hold a mask's fill, and the statistics of all the others."""

    value: float  # the highest of the filled elements
    is_exact: bool  # False if they differ, as when scores were added to -1e4
    is_dtype_min: bool
    floor: float  # Every finite value at or below this one is fill.
    box: BoundingBox
    rest: TensorStats


class IsZero(Source):
    """The bool tensor `source == 0`, computed as it is read. It is True where a mask lets through."""

    may_be_masked = False

    def __init__(self, source: Source) -> None:
        self._source, self.shape, self.dtype = source, source.shape, np.dtype(bool)

    def read(self, region: Region) -> Array:
        is_zero: Array = dtypes.widen(self._source.read(region)) == 0
        return is_zero


def find_mask_fill(source: Source, stats: TensorStats) -> MaskFill | None:
    """Return a tensor's fill: a tight cluster of very negative values, far below all the others."""
    fmt = dtypes.info(source.dtype).format
    if fmt is None or stats.min is None or stats.min > _HIGHEST_FILL or not can_trim(source, stats):
        return None
    lowest = float(stats.min)
    max_rest = -lowest * _MAX_SPREAD
    if abs(stats.max) > max_rest:
        return None
    floor = lowest * _FLOOR_SHARE
    rest, highest, _ = compute_trimmed_stats(source, stats, Trim(floor))
    is_tight = any(abs(highest * masks / lowest - 1) <= _MAX_SPREAD for masks in (1, 2))
    if not is_tight or rest.min < -max_rest:
        return None
    (box,) = locate(source, [functools.partial(_is_fill, floor)])
    assert box is not None
    if not (_is_usual_fill(highest, fmt) or looks_like_mask(box, source.shape)):
        return None
    return MaskFill(highest, highest == lowest, highest == -fmt.largest, floor, box, rest)


def _is_usual_fill(value: float, fmt: FloatFormat) -> bool:
    return value == -fmt.largest or value in fmt.rounded(np.array(_USUAL_FILLS))


def _is_fill(floor: float, xp: Any, values: Any) -> Any:
    return (values <= floor) & xp.isfinite(values)
