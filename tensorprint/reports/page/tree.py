"""The HTML page of a module or a tree of tensors: a table with an expandable row per tensor."""

from __future__ import annotations

import functools
from typing import Any

from tensorprint.config import TensorPrintConfig
from tensorprint.formatting import html, numbers, text
from tensorprint.formatting.axes import Axes, drop_unfit_axis_options
from tensorprint.formatting.styles import Span
from tensorprint.reports.page.budget import MAX_TREE_PAGE_BYTES, share_picture_bytes
from tensorprint.reports.page.tensor import is_small, write_picture, write_values
from tensorprint.reports.page.tensor_list import Cell, Column, Row, write_tensor_list
from tensorprint.reports.show.header import draw_heading
from tensorprint.reports.show.options import ShowOptions
from tensorprint.reports.show.patterns import name_fill
from tensorprint.reports.show.summaries import format_label
from tensorprint.reports.show.values import TensorValue, TreeValue
from tensorprint.sources.base import Absent
from tensorprint.summary.inspection import Inspection, inspect_tensor, reading_cost

_STATISTICS = ("min", "max", "mean", "std")
_COLUMNS = (
    Column("type"),
    Column("size", is_numeric=True),
    *(Column(name, is_numeric=True) for name in _STATISTICS),
    Column("notes"),
)


def write_tree_page(
    name: str | None, tree: TreeValue, config: TensorPrintConfig, *, read_all: bool
) -> str:
    """Return the HTML of a tree. Lazy tensors that are large in total are read only with `read_all`."""
    sources = {
        path: leaf.source for path, leaf in tree.leaves.items() if isinstance(leaf, TensorValue)
    }
    # A cost of 1 is the most that is read unless the user asks for more.
    skips_lazy = not read_all and sum(map(reading_cost, sources.values())) > 1
    sizes = {path: source.size for path, source in sources.items()}
    picture_bytes = share_picture_bytes(sizes, MAX_TREE_PAGE_BYTES)
    rows = []
    for path, leaf in tree.leaves.items():
        if isinstance(leaf, str):
            rows.append(Row(path, [Cell(leaf), *(Cell() for _ in _COLUMNS[1:])]))
            continue
        if skips_lazy and leaf.source.is_lazy:
            inspection = Inspection(leaf.source, is_too_large=True)
        else:
            inspection = inspect_tensor(leaf.source, read_all=read_all)
        row = Row(path, _list_cells(inspection, leaf.autograd.is_frozen, config))
        if inspection.stats is not None:
            max_bytes = picture_bytes.get(path, 0)
            write_details = functools.partial(_write_details, inspection, config, max_bytes)
            row = row._replace(is_flagged=inspection.has_fault, write_details=write_details)
        rows.append(row)

    tensors = text.format_count_of(len(sources), "tensor", config.thousands_sep)
    elements = text.format_count_of(sum(sizes.values()), "element", config.thousands_sep)
    facts = ", ".join(filter(None, [text.escape_unprintable(tree.type_name), tensors, elements]))
    lines = [[*format_label(name), Span(facts)]]
    lines += [[Span(text.escape_unprintable(remark), "bad")] for remark in tree.remarks]
    table = write_tensor_list(_COLUMNS, rows, "only those with NaN or inf", MAX_TREE_PAGE_BYTES)
    return html.write_fragment(html.write_lines(lines, wrap=True), table)


def _list_cells(inspection: Inspection, is_frozen: bool, config: TensorPrintConfig) -> list[Cell]:
    source, stats = inspection.source, inspection.unmasked_stats
    notes = _list_notes(inspection, config)
    if is_frozen:
        notes.append("frozen")
    return [
        Cell(source.dtype_name + text.format_shape_of(source)),
        Cell(text.format_count(source.size, config.thousands_sep), source.size),
        *(_make_number_cell(getattr(stats, name, None)) for name in _STATISTICS),
        Cell(", ".join(notes), role="bad" if inspection.has_fault else "plain"),
    ]


def _make_number_cell(value: Any) -> Cell:
    if value is None:
        return Cell()
    if isinstance(value, complex):
        return Cell(f"{value:.3g}", abs(value))
    if isinstance(value, int):
        return Cell(str(value), value)
    return Cell(numbers.format_significant(value, 3), float(value))


def _list_notes(inspection: Inspection, config: TensorPrintConfig) -> list[str]:
    source, stats = inspection.source, inspection.stats
    if isinstance(source, Absent):
        return [f"no values: {source.reason}"]
    if stats is None:
        return ["lazy, so not read; tp.view reads it"]
    counts = {"nan": stats.nans, "inf": stats.infs, "masked": stats.masked}
    notes = [
        f"{name} {text.format_count(count, config.thousands_sep)}"
        for name, count in counts.items()
        if count
    ]
    if inspection.fill is not None:
        notes.append(f"masked with {name_fill(inspection.fill)}")
    if stats.size and stats.zeros == stats.size:
        notes.append("all zeros")
    return [*notes, *filter(None, [source.device, source.storage])]


def _write_details(inspection: Inspection, config: TensorPrintConfig, picture_bytes: int) -> str:
    """Return the HTML of an expanded row: a heading, then a picture if `picture_bytes` allows.

    The values are written out too if the tensor is small or has no picture.
    """
    source = inspection.source
    config = drop_unfit_axis_options(config, source.shape, source.dims)
    axes = Axes.of(source.shape, config, source.dims)
    details = html.write_lines(draw_heading(None, inspection, axes, config), wrap=True)
    picture = write_picture(inspection, axes, config, picture_bytes) if picture_bytes else ""
    if is_small(source) or not picture:
        return details + picture + write_values(None, inspection, config, ShowOptions())
    return details + picture
