"""Summaries of a tensor or of a tree of them."""

from __future__ import annotations

import dataclasses
from typing import IO, Any

from tensorprint import trees
from tensorprint.api.calls import ignore_caller_settings, parse_named_call, resolve_file, write
from tensorprint.config import TensorPrintConfig, resolve
from tensorprint.errors import NoDataError, TensorPrintError
from tensorprint.formatting import styles, text
from tensorprint.formatting.styles import Line, Span
from tensorprint.reports import json
from tensorprint.reports.show.summaries import summary_line
from tensorprint.reports.show.tensor_table import TensorRow, format_listing
from tensorprint.sources.base import Absent, Source
from tensorprint.sources.readers.files import Refused
from tensorprint.sources.resolve import as_leaf_source, as_source, is_tensor
from tensorprint.sources.unreadable import mark_unreadable
from tensorprint.summary.statistics import statistics
from tensorprint.summary.tensor_stats import TensorStats


class Summary(TensorStats):
    """A tensor's statistics; `str()` is one line. `docs/show.md` describes each field."""

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as strict JSON data, plus `version`."""
        return {"version": json.FORMAT_VERSION, **json.strict(dataclasses.asdict(self))}

    @ignore_caller_settings
    def __str__(self) -> str:
        return styles.to_text([summary_line(None, self, resolve(None, {}))], color=False)

    def __repr__(self) -> str:
        return f"<Summary {self}>"


@ignore_caller_settings
def summarize(tensor: object) -> Summary:
    """Compute the statistics of a tensor, in constant memory and without overflow in any dtype.

    >>> summarize(np.ones(3000, ml_dtypes.bfloat16)).mean
    1.0
    """
    source = as_source(tensor).with_values()
    return Summary._of(source, statistics(source))


@ignore_caller_settings
def print_summary(
    *args: Any, config: TensorPrintConfig | None = None, file: IO[str] | None = None, **options: Any
) -> None:
    """Print a line for a tensor, or a table for a tree: `print_summary([name,] tensor[, config])`.

    >>> print_summary("x", [0.0, 1.0, 4.0, np.nan])
    x: float64[4]  min 0  max 4  mean 1.67  std 1.7  █ █      █  zeros 1  nan 1 (first at [3])
    """
    name, tree, config = parse_named_call(args, config, options)
    out = resolve_file(file)
    write(
        out, [styles.to_text(_summary_lines(name, tree, config), styles.wants_color(config, out))]
    )


@ignore_caller_settings
def format_summary(*args: Any, config: TensorPrintConfig | None = None, **options: Any) -> str:
    """Return what `print_summary` writes, without the last newline."""
    name, tree, config = parse_named_call(args, config, options)
    return styles.to_text(_summary_lines(name, tree, config), styles.wants_color(config, None))


def summarize_row(name: str, source: Source) -> TensorRow:
    """Read all of a tensor, and return its row for a table of statistics."""
    summary = _summarize_safely(source)
    if isinstance(summary, Absent):
        return TensorRow(name, summary)
    return TensorRow(name, source, summary, has_fault=summary.first_nonfinite is not None)


def _summarize_safely(source: Source) -> Summary | Absent:
    """Return a tensor's statistics, or the reason why it has none. Printing must not crash."""
    try:
        if isinstance(source, Refused):
            return source
        values = source.with_values()
        return Summary._of(values, statistics(values))
    except Exception as error:
        if isinstance(error, NoDataError) and isinstance(source, Absent):
            return source
        if isinstance(error, TensorPrintError):
            raise
        return mark_unreadable(source, error)


def _summary_lines(name: str | None, tree: object, config: TensorPrintConfig) -> list[Line]:
    """Return one line of statistics for a tensor, or a table with a row per leaf for a tree."""
    if trees.children(tree, is_tensor, objects=True) is None:
        return [summary_line(name, _summarize_safely(as_source(tree)), config)]
    leaves = trees.leaves(tree, is_tensor, objects=True, struct_fields=True)
    rows = [summarize_row(path, as_leaf_source(leaf)) for path, leaf in leaves.items()]
    title = [] if name is None else [[Span(f"{text.escape_unprintable(name)}:", "heading")]]
    return [*title, *format_listing(rows, config, sizes=False)]
