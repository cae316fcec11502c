"""Pictures for a terminal: a mask in characters, and an image or a heatmap in half blocks."""

import math
from collections.abc import Mapping

import numpy as np

from tensorprint import nditer
from tensorprint.dtypes import Array
from tensorprint.formatting import numbers, text
from tensorprint.formatting.axes import Axes
from tensorprint.formatting.styles import Line, Span
from tensorprint.nditer import Index
from tensorprint.sources.base import Source
from tensorprint.sources.views import slice_source
from tensorprint.summary.downsample import overview

_NEGATIVE, _ZERO, _POSITIVE = (33, 92, 176), (244, 244, 240), (204, 92, 8)  # as in assets/view.js
_NAN, _INF = (224, 38, 154), (19, 156, 70)
_FAINTEST = 0.08  # so that no value but zero looks like zero
_LEAST_MASK = 16  # elements; fewer read better as words
_GAP = "   "


def is_mask(source: Source) -> bool:
    return source.dtype == np.bool_ and source.size > _LEAST_MASK


def mask(source: Source, axes: Axes, height: int, width: int) -> list[Line]:
    """As many of its slices, side by side, as fit."""
    margin = len(str(axes.shape[axes.drawn[0]])) + 2 if len(axes.drawn) > 1 else 0
    outer_shape = tuple(axes.shape[axis] for axis in axes.outer)
    count, columns, symbols = math.prod(outer_shape), [], set()
    room = width - margin - 2
    for nth in range(count):
        index = dict(zip(axes.outer, nditer.unravel(nth, outer_shape), strict=True))
        steps, shares = _plane(
            source, axes, index, height - 1 - (count > 1), width - margin - 2, mean=True
        )
        cells = np.select([shares == 0, shares == 1, shares >= 0.5], [".", "#", "+"], ":")
        title = [axes.spelled(index.get(axis, ":") for axis in range(len(axes.shape)))] * (
            count > 1
        )
        column = [*title, *map("".join, cells)]
        if (
            room := room - max(map(text.display_width, column)) - len(_GAP) * bool(nth)
        ) < 0 and nth:
            break
        columns.append(column)
        symbols |= set(cells.ravel())
    labels = [""] * (count > 1) + [str(row * steps[0]) for row in range(len(cells))]
    widths = [max(map(text.display_width, column)) for column in columns]
    lines = [
        [
            Span(f"{label:>{margin}} " if margin else " ", "faint"),
            Span(" " + _GAP.join(map(text.left_aligned, row, widths)).rstrip()),
        ]
        for label, row in zip(labels, zip(*columns, strict=True), strict=True)
    ]
    meanings = {"#": "True", ".": "False", "+": "half or more", ":": "some"}
    legend = [", ".join(f"{key} {meaning}" for key, meaning in meanings.items() if key in symbols)]
    legend += [f"a character is {steps[0]} x {steps[1]}"] * (steps != (1, 1))
    legend += [f"{len(columns)} of {text.count(count)} slices"] * (len(columns) < count)
    return [*lines, [Span(f"  {'; '.join(legend)}", "faint")]]


def heatmap(source: Source, axes: Axes, through: Index, height: int, width: int) -> list[Line]:
    """Of the slice that holds the element `through`."""
    index = {axis: through[axis] for axis in axes.outer}
    steps, values = _plane(source, axes, index, 2 * (height - 1), width - 2, mean=False)
    finite = np.where(np.isfinite(values), values, 0)
    share = finite / (scale := np.abs(finite).max()) if finite.any() else finite
    # The root keeps ordinary values visible beside an outlier.
    strength = np.where(values != 0, np.maximum(np.sqrt(np.abs(share)), _FAINTEST), 0)[..., None]
    pixels = _ZERO + strength * (np.where((share < 0)[..., None], _NEGATIVE, _POSITIVE) - _ZERO)
    legend = [Span("  ")]
    ends = ((_NEGATIVE, -1), (_POSITIVE, 1))
    keys = [
        (color, numbers.significant(sign * scale, 3))
        for color, sign in ends
        if (sign * finite > 0).any()
    ]
    keys += [(_NAN, "nan")] * bool(np.isnan(values).any()) + [(_INF, "inf")] * bool(
        np.isinf(values).any()
    )
    for color, label in keys:
        legend += [Span("▀", pixels=(color, color)), Span(f" {label}  ", "faint")]
    legend.append(
        Span(f"{_place(axes, index)}a pixel is the largest of {steps[0]} x {steps[1]}", "faint")
    )
    return [*_half_blocks(pixels, values), legend]


def image(
    source: Source, axes: Axes, channel: int, levels: tuple[float, float], height: int, width: int
) -> list[Line]:
    rows, columns = (axes.shape[axis] for axis in axes.drawn)
    step = max(-(-rows // (2 * (height - 1))), -(-columns // (width - 2)))
    index = {axis: 0 for axis in axes.outer if axis != channel}
    block = tuple(step if axis in axes.drawn else 1 for axis in range(len(axes.shape)))
    values = overview(_slice(source, index), block, mean=True).values
    values = np.moveaxis(values, channel, -1).reshape(-(-rows // step), -(-columns // step), -1)[
        ..., :3
    ]
    pixels = np.clip(np.nan_to_num((values - levels[0]) / (levels[1] - levels[0])), 0, 1) * 255
    ends = " to ".join(numbers.significant(end, 3) for end in levels)
    legend = f"  {_place(axes, index)}{'grey' if values.shape[-1] == 1 else 'RGB'} from {ends}"
    legend += ", without the fourth channel" * (
        axes.shape[channel] == 4
    ) + f"; a pixel is {step} x {step}" * (step > 1)
    return [
        *_half_blocks(np.broadcast_to(pixels, (*values.shape[:2], 3)), values.sum(-1)),
        [Span(legend, "faint")],
    ]


def _place(axes: Axes, index: Mapping[int, int]) -> str:
    return f"{axes.spelled(index.get(axis, ':') for axis in range(len(axes.shape)))}; " * bool(
        index
    )


def _slice(source: Source, index: Mapping[int, int]) -> Source:
    whole = nditer.whole(source.shape)
    region = tuple(
        slice(index[k], index[k] + 1) if k in index else part for k, part in enumerate(whole)
    )
    return source if region == whole else slice_source(source, region)


def _plane(
    source: Source, axes: Axes, index: Mapping[int, int], rows: int, columns: int, *, mean: bool
) -> tuple[tuple[int, int], Array]:
    """One slice as a matrix of at most that size, and the elements to a cell."""
    limits = dict(zip(axes.drawn[::-1], (columns, rows), strict=False))
    block = tuple(-(-n // max(limits.get(axis, n), 1)) for axis, n in enumerate(axes.shape))
    values = overview(_slice(source, index), block, mean=mean).values.transpose(
        *axes.outer, *axes.drawn
    )
    *_, down, across = 1, *(block[axis] for axis in axes.drawn)
    return (down, across), values.reshape(-1, values.shape[-1])


def _half_blocks(pixels: Array, values: Array) -> list[Line]:
    colors = np.rint(pixels).astype(int)
    colors[np.isinf(values)], colors[np.isnan(values)] = _INF, _NAN
    rows = colors.tolist()
    rows += rows[-1:] * (len(rows) % 2)
    return [
        [Span("  "), *(Span("▀", pixels=pair) for pair in zip(above, below, strict=True))]
        for above, below in zip(rows[::2], rows[1::2], strict=True)
    ]
