"""The page of one tensor: its heading, its picture, and a table that needs no script."""

from __future__ import annotations

import dataclasses
import math

from tensorprint import dtypes
from tensorprint.config import TensorPrintConfig
from tensorprint.formatting import html, text
from tensorprint.formatting.axes import Axes
from tensorprint.formatting.cells import CellFormat, find_roles
from tensorprint.formatting.scaled import ScaledFormat
from tensorprint.formatting.styles import Span
from tensorprint.formatting.table import Table
from tensorprint.formatting.window import Window
from tensorprint.reports.page.explorer import draw_tensor
from tensorprint.reports.show import header
from tensorprint.reports.show.options import LIMITS, ShowOptions
from tensorprint.reports.show.values import TensorValue
from tensorprint.sources.base import Absent, Source
from tensorprint.sources.resolve import as_source
from tensorprint.summary.fit_picture import MAX_PICTURE_BYTES, choose_plane
from tensorprint.summary.inspection import Inspection, inspect_tensor

_MAX_TABLE_CELLS = 2500  # A page with more is slow, and bloats the saved notebook.
_MAX_TABLE_SLICES = 32
_MAX_SPELLED_SIZE = 256  # A tensor of up to this many elements has all its numbers shown.
_MIN_INTEGER_MAP_SIDE = 8  # Small integer tensors with a shorter side are ids, and not patterns.


def write_tensor_page(
    name: str | None,
    tensor: TensorValue,
    config: TensorPrintConfig,
    options: ShowOptions,
    *,
    read_all: bool,
) -> str:
    """Return the HTML of one tensor. A large lazy one is read only with `read_all`."""
    inspection = inspect_tensor(tensor.source, read_all=read_all)
    source, autograd = inspection.source, tensor.autograd
    axes = None if isinstance(source, Absent) else Axes.of(source.shape, config, source.dims)
    lines = header.draw_heading(name, inspection, axes, config, autograd=autograd)
    if autograd.grad is not None:
        gradient = inspect_tensor(as_source(autograd.grad))
        lines += header.describe_values(gradient, axes, config, prefix=".grad:")
    heading = html.write_lines(lines, wrap=True)
    if axes is None:
        return html.write_fragment(heading, has_script=False)
    picture = write_picture(inspection, axes, config, MAX_PICTURE_BYTES)
    values = write_values(name, inspection, config, options)
    return html.write_fragment(heading, picture, values, has_script=bool(picture))


def write_picture(
    inspection: Inspection, axes: Axes, config: TensorPrintConfig, max_bytes: int
) -> str:
    """Return the HTML of a tensor's heatmap, or "" if it was not read or is a few integers."""
    source, stats = inspection.source, inspection.stats
    if stats is None or _is_few_integers(source):
        return ""
    return draw_tensor(source, stats, axes, inspection.focus, config, max_bytes)


def write_values(
    name: str | None, inspection: Inspection, config: TensorPrintConfig, options: ShowOptions
) -> str:
    """Return the numbers of a small tensor, or a table of part of a large one."""
    source = inspection.source
    is_whole = is_small(source) and not options.has_window and not options.sets(config, *LIMITS)
    if is_whole and inspection.stats is not None and len(choose_plane(source.shape)) == 1:
        return _write_vector(source, config, options)
    if not options.has_window and len(choose_plane(source.shape)) == 2 and config.plane is None:
        rows, columns = choose_plane(source.shape)
        config = dataclasses.replace(config, plane=(rows, columns))
    if is_whole:
        config = dataclasses.replace(config, slice_limit=None, row_limit=None, col_limit=None)
    elif not options.sets(config, "slice_limit"):
        config = dataclasses.replace(config, slice_limit=1)
    around = options.around if options.has_window else inspection.focus
    table = Table(name, source, limit_table(source, config), options.at, around, own_names=True)
    table.title = text.escape_unprintable(name or "Tensor")
    return "" if table.remark else html.write_table(table)


def is_small(source: Source) -> bool:
    """Return whether a page shows all the numbers of a tensor."""
    return 0 < source.size <= _MAX_SPELLED_SIZE


def limit_table(source: Source, config: TensorPrintConfig) -> TensorPrintConfig:
    """Return the options with limits that keep a table small enough for a notebook."""
    if isinstance(source, Absent):
        return config
    limits = [max(length, 1) for length in Window(source, config).shape]
    if not is_small(source):
        limits[0] = min(limits[0], _MAX_TABLE_SLICES)
    while math.prod(limits) > _MAX_TABLE_CELLS:
        limits[limits.index(max(limits))] //= 2
    slices, rows, columns = limits
    return dataclasses.replace(
        config, show_indices=True, slice_limit=slices, row_limit=rows, col_limit=columns
    )


def _is_few_integers(source: Source) -> bool:
    """Return whether a tensor looks like a few token ids, of which a heatmap would say nothing."""
    if dtypes.info(source.dtype).kind != "int" or not is_small(source):
        return False
    sides = [source.shape[axis] for axis in choose_plane(source.shape)]
    return len(sides) < 2 or min(sides) < _MIN_INTEGER_MAP_SIDE


def _write_vector(source: Source, config: TensorPrintConfig, options: ShowOptions) -> str:
    values = source.read_whole().reshape(-1)
    is_float = dtypes.info(source.dtype).format is not None
    if is_float and not options.sets(config, "float_format", "float_precision"):
        texts = ScaledFormat.fit(config, values).texts(values)
    else:
        texts = CellFormat(config, lambda: [values]).texts(values)
    return html.write_vector(map(Span, texts, find_roles(values)))
