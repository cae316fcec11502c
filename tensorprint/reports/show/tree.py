"""A tree of tensors on one screen: a table of as many leaves as fit.

The first leaf that holds a fault (a NaN, or an inf that is not part of a mask) is always listed.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from tensorprint import dtypes
from tensorprint.config import TensorPrintConfig
from tensorprint.formatting import text
from tensorprint.formatting.cells import CellFormat
from tensorprint.formatting.scaled import ScaledFormat
from tensorprint.formatting.styles import Line, Span, strip_line, wrap_fields
from tensorprint.reports.show import header, patterns, summaries, tensor_table
from tensorprint.reports.show.options import WIDTH, ShowOptions
from tensorprint.reports.show.tensor_table import Row, TensorRow, TextRow
from tensorprint.reports.show.values import TensorValue, TreeValue
from tensorprint.sources.base import Source
from tensorprint.summary.inspection import Inspection, inspect_tensor, reading_cost

_MAX_LISTED_VALUES = 6  # A tensor with no more elements is shown whole in its row.
_ROWS_BEFORE_FAULT = 2  # They show what fed the first faulty tensor.


def draw_tree(
    name: str | None, tree: TreeValue, config: TensorPrintConfig, options: ShowOptions, height: int
) -> list[Line]:
    """Return at most `height` lines on a tree, or more if the caller set `row_limit`."""
    width = config.line_width or WIDTH
    sources = [leaf.source for leaf in tree.leaves.values() if isinstance(leaf, TensorValue)]
    is_too_large = sum(map(reading_cost, sources)) > 1
    rows: list[Row] = [
        TextRow(path, leaf)
        if isinstance(leaf, str)
        else _inspect_leaf(path, leaf, is_too_large, config, options)
        for path, leaf in tree.leaves.items()
    ]
    title = strip_line(
        [*summaries.format_label(name), Span(text.escape_unprintable(tree.type_name))]
    )
    title_lines = wrap_fields([title], width) if title else []
    remarks = [Span(text.escape_unprintable(remark), "bad") for remark in tree.remarks]
    if is_too_large:
        remarks.insert(0, summaries.describe_unread(sum(source.nbytes for source in sources)))
    remark_lines = [line for remark in remarks for line in wrap_fields([[remark]], width)]

    has_limit = options.sets(config, "row_limit")
    most_rows = (config.row_limit or len(rows)) if has_limit else height - 2
    while True:
        table, shared = tensor_table.format_table(
            _choose_rows(rows, most_rows, config.thousands_sep), config, strict=True
        )
        totals = tensor_table.format_totals(rows, config, shared) if sources else []
        lines = [*title_lines, *table, *wrap_fields(totals, width, gap=" "), *remark_lines]
        if has_limit or len(lines) <= height or most_rows <= 1:
            return lines
        # A row can take two lines, so drop half as many rows as there are lines too many.
        most_rows = min(most_rows, len(rows)) - (len(lines) - height + 1) // 2


def _inspect_leaf(
    path: str, leaf: TensorValue, skip_lazy: bool, config: TensorPrintConfig, options: ShowOptions
) -> TensorRow:
    """Return a tensor's row of the table. With `skip_lazy`, a lazy tensor is not read."""
    inspection = Inspection(leaf.source)
    if not (skip_lazy and leaf.source.is_lazy):
        inspection = inspect_tensor(leaf.source, depth="masks")
    source, stats = inspection.source, inspection.unmasked_stats
    row = TensorRow(path, source, stats, is_frozen=leaf.autograd.is_frozen)
    if stats is None:
        return row
    if inspection.fill is not None:
        row = row._replace(mask=patterns.name_fill(inspection.fill))
    elif inspection.nonfinite.is_mask:
        row = row._replace(mask="-inf")
    if 0 < source.size <= _MAX_LISTED_VALUES:
        row = row._replace(values=_format_values(source, config, options))
    return row._replace(has_fault=inspection.has_fault)


def _format_values(source: Source, config: TensorPrintConfig, options: ShowOptions) -> str:
    if source.size == 1:
        return header.format_first_value(source, config).text
    values = source.read_whole().reshape(-1)
    is_float = dtypes.info(source.dtype).format is not None
    if is_float and not options.sets(config, "float_format", "float_precision"):
        return " ".join(ScaledFormat.fit(config, values).texts(values))
    return " ".join(CellFormat(config, lambda: [values]).texts(values))


def _choose_rows(rows: Sequence[Row], most: int, thousands_sep: str) -> list[Row]:
    """Return about `most` rows: the first, the last, and those around the first NaN or inf.

    A remark in each gap says how many were left out.
    """
    if len(rows) <= most:
        return list(rows)
    faults = (nth for nth, row in enumerate(rows) if isinstance(row, TensorRow) and row.has_fault)
    middle, gap_count = range(0), 1
    if (fault := next(faults, None)) is not None:
        start = max(fault - min(_ROWS_BEFORE_FAULT, most // 6), 0)
        middle, gap_count = range(start, min(fault + max(most // 3, 1), len(rows))), 2
    at_ends = max(most - len(middle) - gap_count, 0)
    kept = sorted(
        {*range((at_ends + 1) // 2), *middle, *range(len(rows) - at_ends // 2, len(rows))}
    )
    chosen: list[Row] = []
    for previous, nth in itertools.pairwise([-1, *kept, len(rows)]):
        if skipped := nth - previous - 1:
            count = text.format_count(skipped, thousands_sep)
            chosen.append(TextRow(None, f"({count} more; row_limit=None lists all)"))
        chosen += rows[nth : nth + 1]
    return chosen
