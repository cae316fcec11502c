"""Summaries of a tensor or of a tree of them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import IO, Any

from tensorprint import trees
from tensorprint.api.calls import destination, named_arguments, untraced, write
from tensorprint.config import TensorPrintConfig, resolve
from tensorprint.errors import NoDataError, TensorPrintError, first_line
from tensorprint.formatting import styles, text
from tensorprint.formatting.styles import Line, Span
from tensorprint.reports import json
from tensorprint.reports.show.summaries import summary_line, tensor_table
from tensorprint.sources.base import Absent, Source
from tensorprint.sources.readers.files import Refused
from tensorprint.sources.resolve import as_leaf_source, as_source, is_tensor
from tensorprint.summary.moments import effort_to_show
from tensorprint.summary.statistics import statistics
from tensorprint.summary.tensor_stats import TensorStats


class Summary(TensorStats):
    """A tensor's statistics; `str()` is one line. `docs/summaries.md` describes each field."""

    def to_dict(self) -> dict[str, Any]:
        """The fields as strict JSON data, plus `version`."""
        return {"version": json.FORMAT_VERSION, **json.strict(dataclasses.asdict(self))}

    @untraced
    def __str__(self) -> str:
        return styles.to_text([summary_line(None, self, resolve(None, {}))], color=False)

    def __repr__(self) -> str:
        return f"<Summary {self}>"


@untraced
def summarize(tensor: object) -> Summary:
    """The statistics of a tensor, in constant memory and without overflow in any dtype.

    >>> summarize(np.ones(3000, ml_dtypes.bfloat16)).mean
    1.0
    """
    source = as_source(tensor).with_values()
    return Summary._of(source, statistics(source))


@untraced
def print_summary(
    *args: Any, config: TensorPrintConfig | None = None, file: IO[str] | None = None, **options: Any
) -> None:
    """Print a line for a tensor, or a table for a tree: `print_summary([name,] tensor[, config])`.

    >>> print_summary("x", [0.0, 1.0, 4.0, np.nan])
    x: float64[4]  min 0  max 4  mean 1.67  std 1.7  █ █      █  zeros 1  nan 1 (first at [3])
    """
    name, tree, config = named_arguments(args, config, options)
    out = destination(file)
    write(out, [styles.to_text(_lines(name, tree, config), styles.wants_color(config, out))])


@untraced
def format_summary(*args: Any, config: TensorPrintConfig | None = None, **options: Any) -> str:
    """What `print_summary` writes, without the last newline."""
    name, tree, config = named_arguments(args, config, options)
    return styles.to_text(_lines(name, tree, config), styles.wants_color(config, None))


def _summary_or_absent(source: Source, config: TensorPrintConfig) -> Summary | Absent:
    """For printing, which must not be what crashes the user's program."""
    try:
        if isinstance(source, Refused):
            return source
        values = source.with_values()
        return Summary._of(values, statistics(values, effort_to_show(config.float_precision)))
    except Exception as error:
        if isinstance(error, NoDataError) and isinstance(source, Absent):
            return source
        if isinstance(error, TensorPrintError):
            raise
        reason = f"reading them failed: {first_line(error)}"
        return Absent(source.shape, source.dtype, reason, device=source.device)


def summary_table(
    sources: Mapping[str, Source], config: TensorPrintConfig, *, sizes: bool
) -> list[Line]:
    results = {name: _summary_or_absent(source, config) for name, source in sources.items()}
    profiles = {name: each for name, each in results.items() if isinstance(each, Summary)}
    absent = {name: each for name, each in results.items() if isinstance(each, Absent)}
    return tensor_table({**sources, **absent}, profiles, config, sizes=sizes)


def _lines(name: str | None, tree: object, config: TensorPrintConfig) -> list[Line]:
    if trees.children(tree, is_tensor, objects=True) is None:
        return [summary_line(name, _summary_or_absent(as_source(tree), config), config)]
    sources = {
        path: as_leaf_source(leaf)
        for path, leaf in trees.leaves(tree, is_tensor, objects=True).items()
    }
    title = [] if name is None else [[Span(f"{text.escaped(name)}:", "heading")]]
    return [*title, *summary_table(sources, config, sizes=False)]
