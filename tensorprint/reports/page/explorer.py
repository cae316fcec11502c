"""The data for the explorer: the page's interactive heatmap of a tensor or of a comparison.

`formatting/assets/data.js` lists its fields.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorprint import dtypes, nditer
from tensorprint.comparison.result import TensorResult
from tensorprint.config import TensorPrintConfig
from tensorprint.formatting import html, text
from tensorprint.formatting.axes import Axes, drop_unfit_axis_options
from tensorprint.nditer import Index, Shape
from tensorprint.reports.comparison.records import Leaf
from tensorprint.reports.page.encoding import encode_array, encode_counts, encode_side
from tensorprint.reports.show.pictures import describe_image
from tensorprint.sources.base import Source
from tensorprint.summary.color_scale import ColorScale
from tensorprint.summary.downsample import to_real_float64
from tensorprint.summary.fit_picture import can_draw, choose_plane, fit_picture
from tensorprint.summary.grid import Grid
from tensorprint.summary.images import ImageLayout, find_image_layout
from tensorprint.summary.picture import Picture
from tensorprint.summary.tensor_stats import TensorStats

_COUNTS_NOTE = (
    "This map counts all the mismatches, in blocks of {block}. For maps of the values as well, use"
    " diff --html, or compare() in a notebook on tensors in the host's memory."
)
_IMAGE_EVIDENCE = {
    "axis name": "the name of its axis",
    "uint8": "its shape and type",
    "smooth": "its shape and smooth values",
}


def draw_tensor(
    source: Source,
    stats: TensorStats,
    axes: Axes,
    start: Index | None,
    config: TensorPrintConfig,
    max_bytes: int,
) -> str:
    """Return the explorer of one tensor, opened at the index `start`. It reads the whole tensor."""
    source = source.with_values()
    if not can_draw(source):
        return ""
    image = None if axes.plane else find_image_layout(source, stats, axes.names)
    plane = axes.plane or choose_plane(source.shape)
    start = start or (0,) * len(source.shape)
    favoured_plane = image.plane if image is not None and image.evidence else plane
    picture = fit_picture([source], max_bytes, favoured_plane, focus=start)
    data = _describe_layout(axes, picture.block, plane, start, config) | _encode_picture(picture)
    data["totals"] = {"nan": stats.nans, "inf": stats.infs}
    if image is not None and picture.block[image.channel_axis] == 1:
        data["image"] = _describe_image_layout(image, axes)
    return html.write_explorer(data)


def draw_comparison(leaf: Leaf, config: TensorPrintConfig, max_bytes: int) -> str:
    """Return the HTML of the explorer for two compared tensors, or "" if none can be drawn.

    If the leaf has a picture, it shows both tensors and their mismatches. Otherwise it shows only
    the counts of mismatches, in at most `max_bytes`.
    """
    result, picture = leaf.result, leaf.picture
    shape = result.actual.shape
    if result.shapes_differ or result.actual.size < 2:
        return ""
    axes = Axes.of(shape, drop_unfit_axis_options(config, shape, result.dims), result.dims)
    start = (0,) * len(shape) if result.worst is None else result.worst.index
    if picture is None:
        return _draw_mismatch_counts(result, axes, start, config, max_bytes)
    plane = axes.plane or choose_plane(shape)
    data = _describe_layout(axes, picture.block, plane, start, config) | _encode_picture(picture)
    data["totals"] = {
        "mismatch": result.mismatches,
        "nan": max(result.actual.nans, result.expected.nans),
        "inf": max(result.actual.infs, result.expected.infs),
    }
    return html.write_explorer(data)


def _draw_mismatch_counts(
    result: TensorResult, axes: Axes, start: Index, config: TensorPrintConfig, max_bytes: int
) -> str:
    """Return an explorer that shows only the number of mismatches in each block."""
    if result.grid is None or result.counts is None:
        return ""
    grid, counts = result.grid, result.counts
    max_cells = max_bytes // np.min_scalar_type(result.mismatches).itemsize
    if counts.size > max_cells:
        grid = Grid.over(axes.shape, math.isqrt(max_cells), math.isqrt(max_cells))
        counts = grid.coarsen(counts, result.grid)
    block = grid.cell
    plane = choose_plane(nditer.grid_shape(axes.shape, block))
    if not plane:
        return ""
    data = _describe_layout(axes, block, plane, start, config)
    data["sides"] = []
    data["counts"] = encode_counts(counts.reshape(-1))
    data["totals"] = {"mismatch": result.mismatches}
    data["note"] = _COUNTS_NOTE.format(block=_format_block(block, axes.shape))
    return html.write_explorer(data)


def _describe_layout(
    axes: Axes, block: Shape, plane: Sequence[int], start: Index, config: TensorPrintConfig
) -> dict[str, Any]:
    """Return the explorer's fields on the axes, the block size and the index that it opens at."""
    return {
        "shape": axes.shape,
        "names": [text.escape_unprintable(name) if name else None for name in axes.names],
        "block": block,
        "plane": plane,
        "start": [int(entry) for entry in start],
        "tile": config.tile,
    }


def _encode_picture(picture: Picture) -> dict[str, Any]:
    """Return the explorer's fields for a picture's values, colour scale and mismatches."""
    elements = picture.elements
    data: dict[str, Any] = {
        "sides": list(map(encode_side, elements.values, elements.masks)),
        "scale": _fit_scale(picture)._asdict(),
    }
    if elements.mismatches is not None:
        data["mismatches"] = encode_array(elements.mismatches)
    if elements.positions is not None:
        data["positions"] = encode_counts(elements.positions)
        kinds = "NaN or inf" if len(elements.values) == 1 else "NaN, inf or mismatch"
        data["note"] = (
            f"The values are reduced: of each block of {_format_block(picture.block, picture.shape)},"
            f" the page keeps the minimum, the maximum and any {kinds}, and draws the most unusual."
        )
    return data


def _fit_scale(picture: Picture) -> ColorScale:
    """Return the one scale that all sides of a picture share."""
    sides = picture.elements.values
    if all(dtypes.info(side.dtype).kind == "bool" for side in sides):
        return ColorScale(low=0, high=1, median=0, min=0, max=1)
    visible = [
        side if mask is None else side[~mask]
        for side, mask in zip(sides, picture.elements.masks, strict=True)
    ]
    return ColorScale.fit(np.concatenate([to_real_float64(side) for side in visible]))


def _describe_image_layout(image: ImageLayout, axes: Axes) -> dict[str, Any]:
    reason = f", because of {_IMAGE_EVIDENCE[image.evidence]}" if image.evidence else ""
    return {
        "channelAxis": image.channel_axis,
        "plane": image.plane,
        "levels": image.levels,
        "note": f"Shown as an image{reason}: {describe_image(axes, image.channel_axis, image.levels)}.",
        "isDefault": image.evidence is not None,
    }


def _format_block(block: Shape, shape: Shape) -> str:
    if math.prod(block) == 1:
        return "one element"
    return " x ".join(str(min(step, length)) for step, length in zip(block, shape, strict=True))
