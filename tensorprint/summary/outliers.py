"""Finding the few elements, rows or channels that lie far from all the rest of a tensor.

There must be a gap between the outliers and the rest, so a long tail alone has no outliers.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorprint import dtypes
from tensorprint.dtypes import Array
from tensorprint.nditer import Index, Region, Shape
from tensorprint.sources import map_reduce
from tensorprint.sources.base import Source
from tensorprint.summary.structure import BoundingBox, locate
from tensorprint.summary.tensor_stats import TensorStats
from tensorprint.summary.trimmed import Trim, can_trim, compute_trimmed_stats, read_sample

# An outlier is at least this many times as far from the median as a typical value is. For the
# farthest of a billion normal values, that ratio is 9.
_MIN_DISTANCE = 10
_MIN_GAP = 4  # The nearest outlier is this many times as far out as the farthest other value.
_MIN_INTEGER_GAP = 200  # Token ids and counts are often far apart, and nothing is wrong.
_MAX_SHARE = 1 / 4  # More than this is a second population.
_MIN_SIZE = 9  # With fewer elements, such gaps arise by chance.
_MIN_COUNT = 3  # Of two distances, neither is the odd one.
_SAMPLE_SIZE = 512
_MAX_AXIS_LENGTH = 2**16  # Longer axes get no peak for each index, which bounds the memory.


class Outliers(NamedTuple):
    """A tensor's outliers, and the statistics of its other values."""

    box: BoundingBox
    farthest: Any  # the value that is farthest from the median
    farthest_index: Index
    indices: Mapping[int, tuple[int, ...]]  # by axis: the indices at which there are outliers
    rest: TensorStats


def find_outliers(source: Source, stats: TensorStats, floor: float = -math.inf) -> Outliers | None:
    """Return the outliers among the finite values above `floor`, which `stats` describes."""
    if source.size < _MIN_SIZE or not can_trim(source, stats):
        return None
    sample = read_sample(source, _SAMPLE_SIZE).astype(np.float64)
    sample = np.sort(sample[(sample > floor) & (sample < math.inf)])
    if not sample.size:
        return None
    center = float(sample[sample.size // 2])
    farthest = max(stats.min, stats.max, key=lambda end: abs(end - center))
    reach, distances = abs(farthest - center), np.abs(sample - center)
    typical = np.sort(distances[distances > 0])
    if typical.size >= _MIN_SIZE and reach < _MIN_DISTANCE * typical[typical.size // 2]:
        return None  # Most tensors end here, with no pass over the data.

    gap = _MIN_INTEGER_GAP if dtypes.info(source.dtype).kind == "int" else _MIN_GAP
    peaks = _compute_peaks(source, Trim(floor, center))
    if max(source.shape) > _MAX_AXIS_LENGTH:
        distances = np.append(distances, reach)
    axis_radius = _choose_radius_from_peaks(peaks, gap)
    radius = axis_radius or _choose_radius_from_sample(distances, gap)
    if radius is None:
        return None
    trim = Trim(floor, center, radius)
    rest, _, nearest = compute_trimmed_stats(source, stats, trim)
    if axis_radius is None and nearest < gap * max(rest.max - center, center - rest.min):
        return None  # The gap was only in the sample.
    predicates = [functools.partial(_is_outside, trim), functools.partial(_equals, farthest)]
    box, farthest_box = locate(source, predicates)
    if box is None or farthest_box is None:
        return None
    indices = {axis: tuple(np.flatnonzero(peaks[axis] > radius).tolist()) for axis in peaks}
    return Outliers(box, farthest, farthest_box.first, indices, rest)


def _find_gap(distances: Array, gap: float) -> tuple[float, float] | None:
    """Return the two distances on either side of a jump that sets the largest few apart.

    A jump is a ratio of at least `gap` between neighbours in sorted order. Of several, the one at
    the smallest distance is chosen. Return None if there is none.
    """
    descending = np.sort(distances[distances > 0])[::-1]
    if descending.size < _MIN_COUNT:
        return None
    most = max(int(descending.size * _MAX_SHARE), 1)
    above, below = descending[:most], descending[1 : most + 1]
    is_far = above / _MIN_DISTANCE >= descending[descending.size // 2]
    gaps = np.flatnonzero(is_far & (above / gap >= below) & (below < math.inf))
    return (float(below[gaps[-1]]), float(above[gaps[-1]])) if gaps.size else None


def _choose_radius_from_peaks(peaks: Mapping[int, Array], gap: float) -> float | None:
    """Return the distance from the median beyond which values are outliers, or None.

    `peaks` holds, for each axis, the largest distance in each slice along it. This finds outliers
    that lie in a few rows or channels.
    """
    gaps = [_find_gap(along, gap) for along in peaks.values()]
    radii = [ends[0] for ends in gaps if ends is not None]
    if not radii:
        return None
    # A lone element stands out on every axis. Its slices also hold ordinary values, which may be
    # a little farther out than those of any other slice.
    return max(radii) * 2 if len(radii) == len(gaps) else max(radii)


def _choose_radius_from_sample(distances: Array, gap: float) -> float | None:
    """Return a distance in the middle of a jump in the sampled distances, or None.

    This finds outliers that occur in every row and column, which the peaks cannot.
    """
    ends = _find_gap(distances, gap)
    if ends is None or ends[1] == math.inf:
        return None
    return math.sqrt(ends[0]) * math.sqrt(ends[1])


def _compute_peaks(source: Source, trim: Trim) -> dict[int, Array]:
    """Return, by axis, the largest distance from the center at each index of that axis."""
    shape = source.shape
    axes = [axis for axis, length in enumerate(shape) if _MIN_COUNT <= length <= _MAX_AXIS_LENGTH]
    if not axes:
        return {}
    peaks = map_reduce.run_reduction(
        [source],
        functools.partial(_measure_block, trim, axes),
        functools.partial(_place_peaks, shape, axes),
        _merge_peaks,
    )
    return dict(zip(axes, peaks, strict=True))


def _measure_block(
    trim: Trim, axes: Sequence[int], xp: Any, region: Region, arrays: Sequence[Any]
) -> list[Any]:
    """Return one block's largest distance from the center at each index of each of `axes`."""
    distances = trim.distances(xp, arrays[0])
    if distances.ndim == 1:
        return [distances]
    others = [tuple(other for other in range(distances.ndim) if other != axis) for axis in axes]
    return [xp.max(distances, axis=other_axes) for other_axes in others]


def _place_peaks(
    shape: Shape, axes: Sequence[int], region: Region, results: Sequence[Array]
) -> list[Array]:
    """Return one region's peaks in arrays as long as the tensor's axes, with zeros elsewhere."""
    peaks = [np.zeros(shape[axis]) for axis in axes]
    for along, axis, result in zip(peaks, axes, results, strict=True):
        along[region[axis]] = result
    return peaks


def _merge_peaks(parts: Sequence[list[Array]]) -> list[Array]:
    return [functools.reduce(np.maximum, along) for along in zip(*filter(None, parts), strict=True)]


def _is_outside(trim: Trim, xp: Any, values: Any) -> Any:
    return trim.distances(xp, values) > trim.radius


def _equals(value: Any, xp: Any, values: Any) -> Any:
    return values == value
