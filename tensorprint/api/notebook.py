"""`view`: a tensor in a notebook."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from tensorprint import dtypes
from tensorprint.api.calls import named_arguments, untraced
from tensorprint.api.summaries import summary_or_absent
from tensorprint.config import TensorPrintConfig
from tensorprint.formatting import html
from tensorprint.formatting.table import Table, table_text
from tensorprint.formatting.window import Window
from tensorprint.reports import heatmap
from tensorprint.reports.summaries import summary_line
from tensorprint.sources.base import Absent, Source
from tensorprint.sources.resolve import as_source
from tensorprint.summary.overview import overview

_MOST_CELLS = 2500  # A page with more is slow, and bloats the saved notebook.
_MOST_SLICES = 32


class View:
    """A tensor as it was when `view` was called. It holds text only, not the tensor."""

    def __init__(self, page: str, text: str) -> None:
        self._page, self._text = page, text

    def _repr_html_(self) -> str:
        return self._page

    def __repr__(self) -> str:
        return self._text


@untraced
def view(*args: Any, config: TensorPrintConfig | None = None, **options: Any) -> View:
    """A table and a heatmap of the whole tensor, for a notebook: `view([name,] tensor[, config])`.

    >>> "<table>" in view(np.eye(3))._repr_html_()
    True
    """
    name, tensor, config = named_arguments(args, config, options)
    source = as_source(tensor)
    bounded = _bounded(source, config)
    table = Table(name, source, bounded)
    summary = source if isinstance(source, Absent) else summary_or_absent(source)
    parts = []
    if table.remark is None:
        if not isinstance(summary, Absent) and dtypes.info(source.dtype).kind != "text":
            grid, values = overview(source.with_values())
            title = f"Largest magnitudes ({heatmap.cell_size_text(grid)})"
            parts.append(heatmap.heatmap(title, values, heatmap.largest_finite(values), 384))
        parts.append(html.table_html(table))
    page = html.fragment(
        html.preformatted([summary_line(name, summary, config)], wrap=True),
        html.side_by_side(parts),
    )
    if not config.show_indices:
        table = Table(name, source, dataclasses.replace(bounded, show_indices=False))
    return View(page, "".join(table_text(table, color=False)))


def _bounded(source: Source, config: TensorPrintConfig) -> TensorPrintConfig:
    limits = [max(length, 1) for length in Window(source, config).shape]
    limits[0] = min(limits[0], _MOST_SLICES)
    while math.prod(limits) > _MOST_CELLS:
        limits[limits.index(max(limits))] //= 2
    return dataclasses.replace(
        config, show_indices=True, slice_limit=limits[0], row_limit=limits[1], col_limit=limits[2]
    )
