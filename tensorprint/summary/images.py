"""Deciding whether a tensor is a colour image. Its shape alone is not enough evidence."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from tensorprint import dtypes
from tensorprint.dtypes import Array
from tensorprint.nditer import Shape
from tensorprint.sources.base import Source
from tensorprint.summary.tensor_stats import TensorStats

_COLOR_AXIS_NAMES = ("rgb", "rgba", "color", "colour")
_MIN_SIDE = 8  # Anything smaller is more likely a convolution's kernel.
_SAMPLE_SIDE = 64
# In noise, neighbours differ by 1.4 times the mean deviation. In photographs it is far less.
_MAX_ROUGHNESS = 0.7
# The channels of a photograph rise and fall together. Those of a feature map need not.
_MIN_CHANNEL_CORRELATION = 0.5
_SOFTMAX_SUM_TOLERANCE = 0.02  # Wide enough for bfloat16.


class ImageLayout(NamedTuple):
    """How to draw a tensor as a colour image."""

    channel_axis: int
    plane: tuple[int, int]  # the axes of the rows and of the columns
    levels: tuple[float, float]  # the values that are drawn as black and as white
    # Why it is taken for an image. None means that it only has the shape of one.
    evidence: Literal["axis name", "uint8", "smooth"] | None = None


def detect_image(
    source: Source, stats: TensorStats | None, names: Sequence[str | None] = ()
) -> ImageLayout | None:
    """Return the layout of a tensor for which there is good evidence that it is a colour image."""
    layout = find_image_layout(source, stats, names)
    return layout if layout is not None and layout.evidence else None


def find_image_layout(
    source: Source, stats: TensorStats | None, names: Sequence[str | None] = ()
) -> ImageLayout | None:
    """Return the layout of a tensor that could be drawn as an image, with any evidence that it is one."""
    shape = source.shape
    is_real = dtypes.info(source.dtype).kind in ("int", "float")
    if len(shape) < 3 or not is_real or stats is None or stats.min is None or stats.masked:
        return None
    named_axis = _find_named_color_axis(shape, names)
    channel_axis = _find_channel_axis(shape) if named_axis is None else named_axis
    if channel_axis is None:
        return None
    *_, rows, columns = (axis for axis in range(len(shape)) if axis != channel_axis)
    layout = ImageLayout(channel_axis, (rows, columns), _choose_levels(stats))
    if named_axis is not None:
        return layout._replace(evidence="axis name")
    if shape[channel_axis] == 4 and channel_axis != len(shape) - 1:
        return layout  # Four leading slices are nearly always heads or a batch.
    if stats.dtype == "uint8" and stats.max > 1:
        return layout._replace(evidence="uint8")
    if _looks_like_photograph(source, layout):
        return layout._replace(evidence="smooth")
    return layout


def _find_named_color_axis(shape: Shape, names: Sequence[str | None]) -> int | None:
    for axis, name in enumerate(names):
        if name and name.lower() in _COLOR_AXIS_NAMES and shape[axis] in (3, 4):
            return axis
    return None


def _find_channel_axis(shape: Shape) -> int | None:
    """Return the channel axis of H x W x C or C x H x W, or of a batch of those with 3 channels."""
    rank = len(shape)
    channel_counts = {3: (3, 4), 4: (3,)}.get(rank, ())
    for channel_axis in (rank - 1, rank - 3):
        sides = [shape[axis] for axis in range(rank - 3, rank) if axis != channel_axis]
        if shape[channel_axis] in channel_counts and min(sides) >= _MIN_SIDE:
            return channel_axis
    return None


def _choose_levels(stats: TensorStats) -> tuple[float, float]:
    """Return black and white: the ends of a usual range if the values lie in one, or else their own."""
    low, high = float(stats.min), float(stats.max)
    if low >= 0 and high <= 1:
        return 0, 1
    if stats.dtype == "uint8":
        return 0, 255
    return (low, high) if low < high else (low - 1, low + 1)


def _looks_like_photograph(source: Source, layout: ImageLayout) -> bool:
    """Return whether a sample varies smoothly, and is neither a repeated mask nor a softmax."""
    with np.errstate(all="ignore"):
        pixels = _read_sample(source, layout, _SAMPLE_SIDE, _SAMPLE_SIDE)[:3]
        pixels = np.where(np.isfinite(pixels), pixels, 0)
        if (pixels == pixels[0]).all():
            return False
        deviations = pixels - pixels.mean(axis=(1, 2), keepdims=True)
        roughness = max(np.abs(np.diff(pixels, axis=axis)).mean() for axis in (1, 2))
        if not roughness <= _MAX_ROUGHNESS * np.abs(deviations).mean():
            return False
        if layout.levels != (0, 1):
            correlations = np.corrcoef(deviations.reshape(3, -1))
            return bool(correlations.min() >= _MIN_CHANNEL_CORRELATION)
        if layout.channel_axis == len(source.shape) - 1:
            return True
        row_sums = _read_sample(source, layout, 4, source.shape[-1]).sum(axis=-1)
        return bool((np.abs(row_sums - 1) > _SOFTMAX_SUM_TOLERANCE).any())


def _read_sample(source: Source, layout: ImageLayout, rows: int, columns: int) -> Array:
    """Return evenly spaced pixels of the first image, as float64 of shape (channel, row, column)."""
    region = [slice(0, 1)] * len(source.shape)
    region[layout.channel_axis] = slice(0, source.shape[layout.channel_axis])
    for axis, count in zip(layout.plane, (rows, columns), strict=True):
        length = source.shape[axis]
        region[axis] = slice(0, length, -(-length // count))
    values = dtypes.widen(np.asarray(source.read(tuple(region)))).astype(np.float64)
    values = np.moveaxis(values, (layout.channel_axis, *layout.plane), (0, 1, 2))
    return values.reshape(values.shape[:3])
