"""Pictures for a terminal: a mask in characters, and an image or a heatmap in half blocks."""

import math
from collections.abc import Mapping

import numpy as np

from tensorprint import nditer
from tensorprint.dtypes import Array
from tensorprint.formatting import colors, numbers, text
from tensorprint.formatting.axes import Axes
from tensorprint.formatting.styles import Line, Span
from tensorprint.nditer import Index, Shape
from tensorprint.sources.base import Source
from tensorprint.sources.views import slice_source
from tensorprint.summary.color_scale import ColorScale
from tensorprint.summary.downsample import compute_block_means, downsample, to_real_float64
from tensorprint.summary.extremes import find_blocks

_MAX_SPELLED_MASK = 16  # A mask with no more elements is printed as True and False.
_INDENT = "  "
_SLICE_GAP = "   "
_MASK_SYMBOLS = {"#": "True", ".": "False", "+": "half or more", ":": "some"}


def is_mask(source: Source) -> bool:
    """Return whether a tensor is boolean, and large enough to be drawn."""
    return source.dtype == np.bool_ and source.size > _MAX_SPELLED_MASK


def draw_mask(
    source: Source, axes: Axes, height: int, width: int, thousands_sep: str
) -> list[Line]:
    """Draw as many slices of a boolean tensor as fit side by side."""
    margin = len(str(axes.shape[axes.drawn[0]])) + 2 if len(axes.drawn) > 1 else 0
    outer_shape = tuple(axes.shape[axis] for axis in axes.outer)
    slice_count = math.prod(outer_shape)
    title_lines = 1 if slice_count > 1 else 0
    room = width - margin - len(_INDENT)
    block = _choose_block(axes, height - 1 - title_lines, room)

    panels: list[list[str]] = []
    for number in range(slice_count):
        index = dict(zip(axes.outer, nditer.unravel(number, outer_shape), strict=True))
        shares = _to_matrix(compute_block_means(_take_slice(source, index), block), axes)
        symbols = np.select([shares == 0, shares == 1, shares >= 0.5], [".", "#", "+"], ":")
        lines = [_format_slice(axes, index)] if title_lines else []
        lines += map("".join, symbols)
        panel_width = max(map(text.display_width, lines))
        if panels and panel_width > room:
            break
        panels.append([text.align_left(line, panel_width) for line in lines])
        room -= panel_width + len(_SLICE_GAP)

    row_step, column_step = _get_plane_steps(axes, block)
    picture = []
    for number, parts in enumerate(zip(*panels, strict=True), start=-title_lines):
        label = str(number * row_step) if margin and number >= 0 else ""
        row = _SLICE_GAP.join(parts).rstrip()
        picture.append([Span(f"{label:>{margin}} ", "faint"), Span(f" {row}")])
    used = {symbol for panel in panels for line in panel[title_lines:] for symbol in line}
    legend = [", ".join(f"{key} {word}" for key, word in _MASK_SYMBOLS.items() if key in used)]
    if (row_step, column_step) != (1, 1):
        legend.append(f"a character is {row_step} x {column_step}")
    if len(panels) < slice_count:
        legend.append(f"{len(panels)} of {text.format_count(slice_count, thousands_sep)} slices")
    return [*picture, [Span(_INDENT + "; ".join(legend), "faint")]]


def draw_heatmap(source: Source, axes: Axes, through: Index, height: int, width: int) -> list[Line]:
    """Draw the slice that holds the element at `through`."""
    index = {axis: through[axis] for axis in axes.outer}
    block = _choose_block(axes, 2 * (height - 1), width - len(_INDENT))
    with np.errstate(all="ignore"):
        values, scale = _reduce_to_pixels(_take_slice(source, index), block)
        values = _to_matrix(values, axes)
        pixels = colors.color_values(values, scale.low, scale.high)
        ends = np.unique([scale.low, scale.high])
        end_colors = colors.color_values(ends, scale.low, scale.high).tolist()
    keys = list(zip(end_colors, _format_ends(ends), strict=True))
    if scale.min < scale.low:
        keys.insert(0, (colors.BELOW_SCALE, numbers.format_significant(scale.min, 3)))
    if scale.max > scale.high:
        keys.append((colors.ABOVE_SCALE, numbers.format_significant(scale.max, 3)))
    remarks = [_format_slice(axes, index)] if index else []
    if math.prod(block) > 1:
        row_step, column_step = _get_plane_steps(axes, block)
        remarks.append(f"a pixel is the most unusual of {row_step} x {column_step}")
    return [*_draw_half_blocks(pixels), _write_legend(keys, values, remarks)]


def draw_image(
    source: Source, axes: Axes, channel: int, levels: tuple[float, float], height: int, width: int
) -> list[Line]:
    """Draw the first image of a tensor whose colours lie along the axis `channel`.

    `levels` are the values that are drawn as black and as white.
    """
    rows, columns = (axes.shape[axis] for axis in axes.drawn)
    step = max(-(-rows // (2 * (height - 1))), -(-columns // (width - len(_INDENT))))
    index = {axis: 0 for axis in axes.outer if axis != channel}
    block = tuple(step if axis in axes.drawn else 1 for axis in range(len(axes.shape)))
    with np.errstate(all="ignore"):
        means = np.moveaxis(compute_block_means(_take_slice(source, index), block), channel, -1)
        means = means.reshape(-(-rows // step), -(-columns // step), -1)
        black, white = levels
        brightness = np.clip(np.nan_to_num((means[..., :3] - black) / (white - black)), 0, 1)
        totals = means.sum(axis=-1)  # A NaN or an infinity in any channel carries over.
    pixels = np.broadcast_to(np.rint(255 * brightness).astype(int), (*totals.shape, 3))
    remarks = [_format_slice(axes, index)] if index else []
    remarks.append(
        f"as an image (plane=(-2, -1) for numbers): {describe_image(axes, channel, levels)}"
    )
    if step > 1:
        remarks.append(f"means of {step} x {step}")
    picture = _draw_half_blocks(colors.color_nonfinite(pixels, totals))
    return [*picture, _write_legend([], totals, remarks)]


def describe_image(axes: Axes, channel: int, levels: tuple[float, float]) -> str:
    """Return how a tensor's values become the colours of an image."""
    black, white = (numbers.format_significant(level, 3) for level in levels)
    description = f"RGB from {black} to {white}"
    if axes.shape[channel] == 4:
        description += ", without the fourth channel"
    return description


def _reduce_to_pixels(source: Source, block: Shape) -> tuple[Array, ColorScale]:
    """Return the value that each block shows, by the page's rule, and the scale of all values.

    A block shows any NaN, or else any infinity, or else its value furthest from the median.
    """
    elements = downsample([source], block)
    assert elements.positions is not None
    values = to_real_float64(elements.values[0])
    scale = ColorScale.fit(values)
    labels = find_blocks(elements.positions, source.shape, block)
    # NaN sorts last, and an infinity before it.
    order = np.lexsort((np.abs(values / 2 - scale.median / 2), labels))
    is_last_of_block = np.diff(labels[order], append=-1) != 0
    return values[order[is_last_of_block]].reshape(nditer.grid_shape(source.shape, block)), scale


def _choose_block(axes: Axes, max_rows: int, max_columns: int) -> Shape:
    """Return the smallest block that reduces one slice to at most this many rows and columns."""
    limits = dict(zip(axes.drawn[::-1], (max_columns, max_rows), strict=False))
    return tuple(
        -(-length // max(limits.get(axis, length), 1)) for axis, length in enumerate(axes.shape)
    )


def _get_plane_steps(axes: Axes, block: Shape) -> tuple[int, int]:
    """Return the rows and the columns that a block spans."""
    *_, row_step, column_step = 1, *(block[axis] for axis in axes.drawn)
    return row_step, column_step


def _take_slice(source: Source, index: Mapping[int, int]) -> Source:
    """Return the part of a tensor at these entries of some axes, which keep a length of 1."""
    whole = nditer.full_region(source.shape)
    region = tuple(
        slice(index[axis], index[axis] + 1) if axis in index else part
        for axis, part in enumerate(whole)
    )
    return source if region == whole else slice_source(source, region)


def _to_matrix(values: Array, axes: Axes) -> Array:
    """Return the values of one slice as rows and columns."""
    ordered = values.transpose(*axes.outer, *axes.drawn)
    return ordered.reshape(-1, ordered.shape[-1])


def _format_slice(axes: Axes, index: Mapping[int, int]) -> str:
    return axes.format_index(index.get(axis, ":") for axis in range(len(axes.shape)))


def _format_ends(ends: Array) -> list[str]:
    """Return the ends of a scale, with enough digits to tell them apart."""
    for digits in range(3, 18):
        texts = [numbers.format_significant(end, digits) for end in ends.tolist()]
        if len(set(texts)) == len(texts):
            break
    return texts


def _write_legend(keys: list[tuple[colors.Color, str]], values: Array, remarks: list[str]) -> Line:
    """Return a legend: a swatch for each (colour, label) in `keys`, and then the remarks.

    Any NaN or infinity in `values` gets a swatch too.
    """
    nonfinite_keys = [
        (color, label) for label, color, flags in colors.find_nonfinite(values) if flags.any()
    ]
    legend = [Span(_INDENT)]
    for color, label in [*keys, *nonfinite_keys]:
        legend += [Span("▀", pixels=(color, color)), Span(f" {label}  ", "faint")]
    return [*legend, Span("; ".join(remarks), "faint")]


def _draw_half_blocks(pixels: Array) -> list[Line]:
    """Return a line for each two rows of RGB pixels."""
    rows = pixels.tolist()
    if len(rows) % 2:
        rows.append(rows[-1])
    return [
        [Span(_INDENT), *(Span("▀", pixels=pair) for pair in zip(above, below, strict=True))]
        for above, below in zip(rows[::2], rows[1::2], strict=True)
    ]
