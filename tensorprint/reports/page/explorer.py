"""The data from which `formatting/assets/view.js` draws a tensor, or the two sides of a comparison."""

from __future__ import annotations

import base64
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorprint import dtypes, nditer
from tensorprint.comparison.locations import Points
from tensorprint.comparison.result import TensorResult
from tensorprint.config import TensorPrintConfig
from tensorprint.dtypes import Array
from tensorprint.formatting import html
from tensorprint.formatting.axes import Axes, fitting
from tensorprint.nditer import Index, Shape
from tensorprint.sources.base import split_mask
from tensorprint.summary.downsample import block_for, drawable, overview
from tensorprint.summary.inspection import Inspection, channel_axis, image_levels

_MOST_BYTES = 1_200_000  # As base64, beside the script and a table, this is under 2 MB.
_MOST_REDUCED = 2**17  # cells: more than a screen shows at once
_PLANE_WEIGHT = 8  # Slices are merged only once the maps are small.


def of_tensor(seen: Inspection, axes: Axes, config: TensorPrintConfig) -> str:
    source, profile = seen.source.with_values(), seen.profile
    described = dtypes.info(source.dtype)
    if profile is None or described.kind == "text" or source.size < 2:
        return ""
    channel = None if axes.plane else channel_axis(source)
    plane = (
        axes.drawn if channel is None else [k for k in range(len(axes.shape))[-3:] if k != channel]
    )
    data: dict[str, Any] = {
        "channel": channel,
        "levels": image_levels(profile) if channel is not None else None,
    }
    data["meaning"] = "magnitude" * (described.kind == "complex")
    block = (1,) * len(axes.shape)
    if source.size * (min(described.wide.itemsize, 8) + bool(profile.masked)) <= _MOST_BYTES:
        values, mask = split_mask(source.read(nditer.whole(source.shape)))
        data |= {
            "hidden": None if mask is None else _encoded(mask),
            "bool": described.kind == "bool",
        }
    else:
        weights = dict.fromkeys(plane, _PLANE_WEIGHT) | ({} if channel is None else {channel: 0})
        block = block_for(source.shape, _MOST_REDUCED, weights)
        values = overview(source, block, mean=channel is not None).values
        values = (
            values.astype(np.float32)
            if described.wide.itemsize <= 4 and described.kind != "int"
            else values
        )
        data["meaning"] = "largest" if channel is None else "mean"
        how = (
            "any NaN, or else the value of the largest magnitude" if channel is None else "the mean"
        )
        data["note"] = (
            f"The values are reduced: each cell shows {how}, of a block of {_size(block)}."
        )
    start = seen.notes.first_fault or (0,) * len(block)
    return _drawn(axes, plane, block, start, {"": values}, config, data)


def of_comparison(outcome: TensorResult | None, config: TensorPrintConfig) -> str:
    if outcome is None or outcome.pictures is None or outcome.actual.size < 2:
        return ""
    shape, (block, layers) = outcome.actual.shape, outcome.pictures
    grid, points = nditer.grid_of(shape, block), Points.joined(layers)
    coordinates = zip(nditer.unravel_all(points.flat, shape), block, strict=True)
    order = np.zeros(math.prod(grid), np.intp)
    np.maximum.at(
        order, nditer.ravel_all([c // n for c, n in coordinates], grid), np.arange(points.flat.size)
    )
    shown = points.subset(order)
    data: dict[str, Any] = {"channel": None}
    if math.prod(block) > 1:
        data["positions"] = _encoded(shown.flat)
        data["note"] = (
            f"The values are reduced: each cell shows one element of a block of {_size(block)},"
            " a mismatch where one was sampled."
        )
    axes = Axes.of(shape, fitting(config, shape, outcome.dims), outcome.dims)
    start = outcome.worst.index if outcome.worst else (0,) * len(shape)
    sides = dict(zip(("actual", "expected"), shown.values, strict=True))
    return _drawn(axes, axes.drawn, block, start, sides, config, data)


def _drawn(
    axes: Axes,
    plane: Sequence[int],
    block: Shape,
    start: Index,
    panels: Mapping[str, Array],
    config: TensorPrintConfig,
    more: Mapping[str, Any],
) -> str:
    layout = {
        "shape": axes.shape,
        "names": axes.names,
        "plane": plane,
        "block": block,
        "start": start,
    }
    encoded = [{"title": title, **_encoded(values)} for title, values in panels.items()]
    return html.explorer({**layout, "tile": config.tile, "panels": encoded, **more})


def _size(block: Shape) -> str:
    return " x ".join(map(str, block))


def _encoded(values: Array) -> dict[str, str]:
    """As one of JavaScript's typed arrays."""
    wide = dtypes.widen(values)
    if wide.dtype.kind == "c" or wide.itemsize > 8:
        wide = drawable(wide)
    code = "u1" if wide.dtype.kind == "b" else wide.dtype.str[1:]
    return {"type": code, "data": base64.b64encode(wide.astype(f"<{code}").tobytes()).decode()}
