"""The lines above a tensor's cells in `show`: its type, its statistics, and what is odd in it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from tensorprint.config import TensorPrintConfig
from tensorprint.formatting import text
from tensorprint.formatting.axes import Axes
from tensorprint.formatting.cells import CellFormat, find_roles
from tensorprint.formatting.styles import Line, Span, wrap_fields
from tensorprint.reports.show import patterns, summaries
from tensorprint.reports.show.options import WIDTH
from tensorprint.sources.base import Absent, Source
from tensorprint.summary.autograd import AutogradState
from tensorprint.summary.inspection import Inspection
from tensorprint.summary.tensor_stats import TensorStats, is_uniform

Fields: TypeAlias = list[Line]  # the parts of one line, between which it may wrap
_NO_AUTOGRAD = AutogradState()
_MIN_NOTED_BYTES = 10_000  # The memory that a smaller tensor takes is of no interest.
_MIN_SIZE_FOR_SHARES = 100  # In a smaller tensor, a count is as clear as a percentage.


def draw_heading(
    name: str | None,
    inspection: Inspection,
    axes: Axes | None,
    config: TensorPrintConfig,
    *,
    autograd: AutogradState = _NO_AUTOGRAD,
    suffix: Sequence[Span] = (),
) -> list[Line]:
    """Return a tensor's title and the lines that describe its values, wrapped to the line width.

    `axes` is None for a tensor with no values. `suffix` goes on the title's line, after the type.
    """
    source = inspection.source
    shape = text.format_shape_of(source) if axes is None else axes.format_index(source.shape)
    dtype = "record" if source.dtype.names else text.escape_unprintable(source.dtype_name)
    title = [[*summaries.format_label(name), Span(dtype + shape)], *([span] for span in suffix)]
    title += [
        [Span(text.escape_unprintable(trait), "faint")] for trait in _list_traits(source, autograd)
    ]
    lines = wrap_fields(title, config.line_width or WIDTH)
    if source.size == 1 and inspection.stats is not None:
        return lines
    return lines + describe_values(inspection, axes, config)


def describe_values(
    inspection: Inspection, axes: Axes | None, config: TensorPrintConfig, prefix: str = ""
) -> list[Line]:
    """Return the indented lines on a tensor's values. Each begins with `prefix`, if one is given."""
    width, lines = config.line_width or WIDTH, []
    for fields, gap in _list_remarks(inspection, axes, config):
        if fields and prefix:
            fields = [[Span(prefix, "faint"), Span(" "), *fields[0]], *fields[1:]]
        lines += wrap_fields(fields, width, indent="  ", gap=gap)
    return lines


def format_first_value(source: Source, config: TensorPrintConfig) -> Span:
    """Return a tensor's first element, with all the digits that its type holds."""
    value = source.read(tuple(slice(0, 1) for _ in source.shape)).reshape(1)
    exact = CellFormat(dataclasses.replace(config, float_format="shortest"), lambda: [value])
    is_nonfinite = find_roles(value)[0] in ("nan", "inf")
    return Span(exact.texts(value)[0], "bad" if is_nonfinite else "plain")


def _list_traits(source: Source, autograd: AutogradState) -> list[str]:
    """Return what follows a tensor's type in its title: its device, its size and so on."""
    traits = [trait for trait in (source.device, source.storage) if trait]
    if not source.size and not isinstance(source, Absent):
        traits.append("(empty)")
    if source.nbytes >= _MIN_NOTED_BYTES and not source.storage:
        traits.append(summaries.format_byte_size(source.nbytes))
    if autograd.is_parameter:
        traits.append("frozen Parameter" if autograd.is_frozen else "Parameter")
    if autograd.grad_fn:
        traits.append(f"grad_fn={autograd.grad_fn}")
    elif source.requires_grad:
        traits.append("requires_grad")
    return traits


def _list_remarks(
    inspection: Inspection, axes: Axes | None, config: TensorPrintConfig
) -> Iterator[tuple[Fields, str]]:
    """Yield the fields of each line on the values, and the gap that goes between those fields."""
    source, stats = inspection.source, inspection.unmasked_stats
    if isinstance(source, Absent):
        yield [[summaries.describe_absence(source)]], " "
    elif inspection.is_too_large:
        yield [[summaries.describe_unread(source.nbytes)]], " "
    if stats is None or axes is None or not source.size:
        return
    axes = axes.skip_unit_axes()
    has_numbers = stats.dtype != "bool" and stats.min is not None
    is_one_number = has_numbers and is_uniform(stats) and inspection.fill is None
    if not is_one_number:
        yield _list_statistics(stats, inspection.outliers is None, config), "  "
    for fields in patterns.describe_faults(inspection, axes, config):
        yield fields, " "
    if (outliers := inspection.outliers) is not None:
        yield patterns.describe_outliers(outliers, axes, config), " "
        first, *others = summaries.distribution_fields(outliers.rest, config)
        yield [[Span("rest: "), first], *([field] for field in others)], "  "
    notes = patterns.describe_structure(inspection, axes, config)
    if is_one_number:
        notes.insert(
            0, f"all {'zeros' if stats.zeros else format_first_value(source, config).text}"
        )
    yield [[Span(f"{note};")] for note in notes[:-1]] + [[Span(note)] for note in notes[-1:]], " "


def _list_statistics(stats: TensorStats, with_histogram: bool, config: TensorPrintConfig) -> Fields:
    """Return the fields of the line of statistics: range, mean, std, histogram and counts."""

    def describe_count(kind: str, count: int, with_share: bool) -> Span:
        share = f" ({text.format_percent(count, stats.size)})" if with_share else ""
        return Span(f"{kind} {text.format_count(count, config.thousands_sep)}{share}")

    if stats.dtype == "bool":
        fields = [describe_count("True", stats.size - stats.zeros - stats.masked, True)]
    else:
        # Beside an outlier, all the other values would fall in one bin.
        shown = stats if with_histogram else dataclasses.replace(stats, histogram=())
        fields = summaries.distribution_fields(shown, config)
        if stats.min == stats.max == 0:
            fields = []  # The count of zeros says it all.
        if stats.zeros:
            fields.append(describe_count("zeros", stats.zeros, stats.size >= _MIN_SIZE_FOR_SHARES))
    if stats.masked:
        fields.append(describe_count("masked", stats.masked, False))
    return [[field] for field in fields]
