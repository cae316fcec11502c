"""One tensor on one screen: its heading, then its cells, a picture of it, or both."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from tensorprint.config import TensorPrintConfig
from tensorprint.formatting.axes import Axes
from tensorprint.formatting.styles import Line, Span, clipped
from tensorprint.reports.show import header, pictures
from tensorprint.reports.show.layout import MIN_HEIGHT, CellLayout
from tensorprint.reports.show.options import LIMITS, ShowOptions
from tensorprint.reports.show.top import draw_top_values
from tensorprint.sources.base import Absent
from tensorprint.summary.images import detect_image
from tensorprint.summary.inspection import Inspection

_WINDOW_HEIGHT = 7  # lines for the cells below a picture: five rows, their numbers and a title
_MIN_PICTURE_HEIGHT = 8
_MIN_HEATMAP_SIDE = 17  # A matrix with fewer rows or columns is better read as numbers.


class Gradient(NamedTuple):
    """What autograd adds to the heading of a tensor."""

    grad_fn: str | None = None
    grad: Inspection | None = None


def draw_tensor(
    name: str | None,
    inspection: Inspection,
    gradient: Gradient,
    config: TensorPrintConfig,
    options: ShowOptions,
    height: int,
    color: bool,
) -> list[Line]:
    """Return at most `height` lines on a tensor, or more if the caller's limits ask for more."""
    source = inspection.source
    axes = None if isinstance(source, Absent) else Axes.of(source.shape, config, source.dims)
    sets_format = options.sets(config, "float_format", "float_precision")
    is_scalar = axes is not None and source.size == 1 and not (options.has_window or sets_format)
    suffix = [header.format_first_value(source, config)] if is_scalar else []
    lines = header.heading(name, inspection, axes, config, grad_fn=gradient.grad_fn, suffix=suffix)
    if gradient.grad is not None:
        lines += header.describe_values(gradient.grad, axes, config, prefix=".grad:")
    room = height - len(lines)
    if room < MIN_HEIGHT and not options.sets(config, *LIMITS):
        return lines[: max(height, 1)]
    if axes is None or not source.size or is_scalar:
        return lines
    return lines + _draw_body(
        CellLayout(inspection, config, options, color), axes, max(room, MIN_HEIGHT)
    )


def _draw_body(layout: CellLayout, axes: Axes, height: int) -> list[Line]:
    """Return what goes below the heading: the top values, a picture, or cells."""
    inspection, options, window = layout.inspection, layout.options, layout.open_window()
    if 0 in window.extent:
        return [[Span("  (empty)", "faint")]]
    if options.top:
        return draw_top_values(layout, window, options.top, height)
    source, stats, width = inspection.source, inspection.stats, layout.width
    image = None
    if axes.plane is None and not options.has_window:
        image = detect_image(source, stats, axes.names)
    if image is not None:
        axes = axes._replace(plane=image.plane)
        layout = layout._replace(config=dataclasses.replace(layout.config, plane=image.plane))
        window = layout.open_window()
    axes = axes.skip_unit_axes()
    is_free = not (options.has_window or options.sets(layout.config, *LIMITS))
    if stats is None or stats.masked or not is_free:
        return layout.draw_whole(window, height) or layout.draw_part(window, height)
    if pictures.is_mask(source):
        return [clipped(line, width) for line in pictures.draw_mask(source, axes, height, width)]

    can_paint = layout.color and height >= _MIN_PICTURE_HEIGHT + _WINDOW_HEIGHT
    picture: list[Line] = []
    if can_paint and image is not None:
        picture_height = height if inspection.focus is None else height - _WINDOW_HEIGHT
        picture = pictures.draw_image(
            source, axes, image.channel_axis, image.levels, picture_height, width
        )
        if inspection.focus is None:
            return [clipped(line, width) for line in picture]
    elif whole := layout.draw_whole(window, height):
        return whole
    elif can_paint and stats.min is not None and min(window.extent[1:]) >= _MIN_HEATMAP_SIDE:
        through = inspection.focus or (0,) * len(axes.shape)
        picture = pictures.draw_heatmap(source, axes, through, height - _WINDOW_HEIGHT, width)
    picture = [clipped(line, width) for line in picture]
    return picture + layout.draw_part(window, height - len(picture))
