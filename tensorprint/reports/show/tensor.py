"""One tensor on one screen: its heading, then its cells, a picture of it, or both."""

from __future__ import annotations

import dataclasses

from tensorprint.config import TensorPrintConfig
from tensorprint.formatting.axes import Axes
from tensorprint.formatting.styles import Line, Span, clip_line
from tensorprint.formatting.window import Window
from tensorprint.reports.show import header, pictures
from tensorprint.reports.show.layout import MIN_HEIGHT, CellLayout
from tensorprint.reports.show.options import LIMITS, ShowOptions
from tensorprint.reports.show.top import draw_top_values
from tensorprint.sources.base import Absent
from tensorprint.sources.resolve import as_source
from tensorprint.summary.autograd import AutogradState
from tensorprint.summary.images import ImageLayout, detect_image
from tensorprint.summary.inspection import Inspection, inspect_tensor
from tensorprint.summary.mask_fill import IsZero

_WINDOW_HEIGHT = 7  # lines for the cells below a picture: five rows, their numbers and a title
_MIN_PICTURE_HEIGHT = 8
_MAX_FETCHED_MASK = 2**18  # elements of an additive mask that are copied from a device to draw it
_MIN_HEATMAP_SIDE = 17  # A matrix with fewer rows or columns is better read as numbers.


def draw_tensor(
    name: str | None,
    inspection: Inspection,
    autograd: AutogradState,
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
    lines = header.draw_heading(name, inspection, axes, config, autograd=autograd, suffix=suffix)
    if autograd.grad is not None:
        gradient = inspect_tensor(as_source(autograd.grad))
        lines += header.describe_values(gradient, axes, config, prefix=".grad:")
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
    source, stats = inspection.source, inspection.stats
    if 0 in window.extent:
        return [[Span("  (empty)", "faint")]]
    if options.top:
        return draw_top_values(layout, window, options.top, height)
    image = None
    if axes.plane is None and not options.has_window:
        image = detect_image(source, stats, axes.names)
    if image is not None:
        layout = layout._replace(config=dataclasses.replace(layout.config, plane=image.plane))
        axes, window = axes._replace(plane=image.plane), layout.open_window()
    axes = axes.skip_unit_axes()

    wants_cells = options.has_window or options.sets(layout.config, *LIMITS)
    if wants_cells or stats is None or stats.masked:
        return layout.draw_whole(window, height) or layout.draw_part(window, height)
    separator = layout.config.thousands_sep
    if pictures.is_mask(source):
        picture = pictures.draw_mask(source, axes, height, layout.width, separator)
        return _clip(picture, layout.width)
    can_paint = layout.color and height >= _MIN_PICTURE_HEIGHT + _WINDOW_HEIGHT
    if can_paint and image is not None:
        return _draw_image(layout, window, axes, image, height)
    if whole := layout.draw_whole(window, height):
        return whole
    if _is_additive_mask(inspection):
        picture = pictures.draw_mask(IsZero(source), axes, height - 1, layout.width, separator)
        return [[Span("  where it is 0:", "faint")], *_clip(picture, layout.width)]
    picture = []
    if can_paint and stats.min is not None and min(window.extent[1:]) >= _MIN_HEATMAP_SIDE:
        through = inspection.focus or (0,) * len(axes.shape)
        picture = pictures.draw_heatmap(
            source, axes, through, height - _WINDOW_HEIGHT, layout.width
        )
    return _clip(picture, layout.width) + layout.draw_part(window, height - len(picture))


def _draw_image(
    layout: CellLayout, window: Window, axes: Axes, image: ImageLayout, height: int
) -> list[Line]:
    """Return a colour image, and below it the cells around any NaN, inf or outlier."""
    source, has_fault = layout.inspection.source, layout.inspection.focus is not None
    picture_height = height - _WINDOW_HEIGHT if has_fault else height
    picture = pictures.draw_image(
        source, axes, image.channel_axis, image.levels, picture_height, layout.width
    )
    cells = layout.draw_part(window, height - len(picture)) if has_fault else []
    return _clip(picture, layout.width) + cells


def _is_additive_mask(inspection: Inspection) -> bool:
    """Return whether a tensor holds only 0 and -inf or a fill like -1e9, and is cheap to draw."""
    source, stats = inspection.source, inspection.unmasked_stats
    has_mask = inspection.fill is not None or inspection.nonfinite.is_mask
    if stats is None or not has_mask or inspection.has_fault:
        return False
    return stats.min == stats.max == 0 and (not source.device or source.size <= _MAX_FETCHED_MASK)


def _clip(lines: list[Line], width: int) -> list[Line]:
    return [clip_line(line, width) for line in lines]
