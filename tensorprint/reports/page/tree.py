"""The page of a module or of a tree of tensors: a table whose rows open."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from tensorprint.config import TensorPrintConfig
from tensorprint.formatting import html, numbers, text
from tensorprint.formatting.axes import fitting
from tensorprint.formatting.styles import Span
from tensorprint.reports.page.budget import MAX_TREE_PAGE_BYTES, share_picture_bytes
from tensorprint.reports.page.tensor import is_small, write_overview, write_values
from tensorprint.reports.page.tensor_list import Cell, Column, Row, write_tensor_list
from tensorprint.reports.show.options import ShowOptions
from tensorprint.sources.base import Absent, Source
from tensorprint.summary.inspection import Inspection, inspect_tensor, reading_cost

_STATISTICS = ("min", "max", "mean", "std")
_COLUMNS = (
    Column("type"),
    Column("size", is_numeric=True),
    *(Column(name, is_numeric=True) for name in _STATISTICS),
    Column("notes"),
)


def write_tree_page(
    title: str, leaves: Mapping[str, Source | str], config: TensorPrintConfig, *, read_all: bool
) -> str:
    """Return the HTML of a tree, whose leaves are tensors or the text of other objects.

    Lazy tensors that are large in total are read only with `read_all`.
    """
    sources = {path: leaf for path, leaf in leaves.items() if isinstance(leaf, Source)}
    is_too_large = not read_all and sum(map(reading_cost, sources.values())) > 1
    sizes = {path: source.size for path, source in sources.items()}
    picture_bytes = share_picture_bytes(sizes, MAX_TREE_PAGE_BYTES)
    rows = []
    for path, leaf in leaves.items():
        if isinstance(leaf, str):
            rows.append(Row(path, [*[Cell()] * (len(_COLUMNS) - 1), Cell(leaf)]))
            continue
        if is_too_large and leaf.is_lazy:
            inspection = Inspection(leaf, is_too_large=True)
        else:
            inspection = inspect_tensor(leaf, read_all=read_all)
        rows.append(_make_row(path, inspection, config, picture_bytes.get(path, 0)))

    tensors = text.counted(len(sources), "tensor", config.thousands_sep)
    elements = text.counted(sum(sizes.values()), "element", config.thousands_sep)
    heading = [Span(f"{tensors}, {elements}")]
    if title:
        heading[:0] = [Span(text.escaped(title), "heading"), Span(": ")]
    table = write_tensor_list(_COLUMNS, rows, "only those with NaN or inf", MAX_TREE_PAGE_BYTES)
    return html.write_fragment(html.write_lines([heading], wrap=True), table)


def _make_row(
    path: str, inspection: Inspection, config: TensorPrintConfig, picture_bytes: int
) -> Row:
    source, stats = inspection.source, inspection.stats
    cells = [
        Cell(source.dtype_name + text.shape_text(source)),
        Cell(text.count(source.size, config.thousands_sep), source.size),
        *(_make_number_cell(getattr(stats, name, None)) for name in _STATISTICS),
        _make_notes_cell(inspection, config),
    ]
    if stats is None:
        return Row(path, cells)
    own_config = fitting(config, source.shape, source.dims)
    write_details = functools.partial(_write_details, inspection, own_config, picture_bytes)
    return Row(path, cells, _has_faults(inspection), write_details)


def _has_faults(inspection: Inspection) -> bool:
    """Return whether a tensor has NaNs, or infinities other than those of an attention mask."""
    stats = inspection.stats
    return stats is not None and bool(
        stats.nans or (stats.infs and not inspection.nonfinite.is_mask)
    )


def _make_number_cell(value: Any) -> Cell:
    if value is None:
        return Cell()
    if isinstance(value, complex):
        return Cell(f"{value:.3g}", abs(value))
    if isinstance(value, int):
        return Cell(str(value), value)
    return Cell(numbers.significant(value, 3), float(value))


def _make_notes_cell(inspection: Inspection, config: TensorPrintConfig) -> Cell:
    source, stats = inspection.source, inspection.stats
    if isinstance(source, Absent):
        return Cell(f"no values: {source.reason}", role="faint")
    if stats is None:
        return Cell("lazy and large, so not read; tp.view reads it", role="faint")
    counts = {"nan": stats.nans, "inf": stats.infs, "masked": stats.masked}
    notes = [
        f"{name} {text.count(count, config.thousands_sep)}"
        for name, count in counts.items()
        if count
    ]
    if stats.size and stats.zeros == stats.size:
        notes.append("all zeros")
    notes += filter(None, [source.device, source.storage])
    return Cell(", ".join(notes), role="bad" if _has_faults(inspection) else "plain")


def _write_details(inspection: Inspection, config: TensorPrintConfig, picture_bytes: int) -> str:
    details = write_overview(None, inspection, config, picture_bytes)
    if is_small(inspection.source) or not picture_bytes:
        details += write_values(None, inspection, config, ShowOptions())
    return details
