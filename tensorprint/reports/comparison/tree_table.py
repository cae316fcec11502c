"""The table of a tree's report: one row for each leaf, or for each group that fails alike."""

from __future__ import annotations

import math
import os
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from tensorprint.comparison.result import TensorResult
from tensorprint.config import TensorPrintConfig
from tensorprint.formatting import numbers, text
from tensorprint.formatting.styles import Line, Span, align_columns, line_width, wrap_sentence
from tensorprint.reports.comparison.figures import format_absolute_error, format_norms
from tensorprint.reports.comparison.records import Leaf, Tree, Vocabulary
from tensorprint.reports.comparison.verdict import describe_verdict, name_common_fill

_MIN_NAME_WIDTH = 24  # A name that is cut shorter no longer tells its tensor from the others.
_FIGURES = ("max abs", "rel L2", "cosine")
# The figures that a table shows, from the widest layout to the narrowest.
_FIGURE_CHOICES = (_FIGURES, ("rel L2", "cosine"), ("rel L2",))
_OK, _FAIL = Span("ok", "good"), Span("FAIL", "bad")


class Row(NamedTuple):
    """What the table says of one leaf, or of one group of leaves."""

    status: Span
    name: str
    facts: str
    causes: str = ""
    relative_error: float | None = None
    figures: Mapping[str, str] = {}  # by their titles
    group_key: Hashable = None  # Rows with equal keys are merged if there are too many.


def make_rows(
    tree: Tree, config: TensorPrintConfig, words: Vocabulary, *, with_passing: bool
) -> list[Row]:
    """Return a row for each leaf that fails, or for each leaf, and one for each unpaired name."""
    rows = [
        _make_row(path, leaf, config, words)
        for path, leaf in tree.leaves.items()
        if with_passing or not leaf.ok
    ]
    for side, paths in (("actual", tree.only_in_actual), ("expected", tree.only_in_expected)):
        rows += [Row(_FAIL, path, f"only in {side}", group_key=side) for path in paths]
    return rows


def group_rows(rows: Sequence[Row], max_rows: int) -> list[Row]:
    """Merge the rows that fail alike. The smallest groups are kept, since they are the odd ones."""
    groups: dict[Hashable, list[Row]] = {}
    for row in rows:
        groups.setdefault(row.group_key, []).append(row)
    kept = sorted(groups, key=lambda key: len(groups[key]))[: max_rows - 1]
    merged = [_merge_rows(members) for key, members in groups.items() if key in kept]
    if left_out := len(rows) - sum(len(groups[key]) for key in kept):
        merged.append(Row(_FAIL, f"and {left_out} more", ""))
    return merged


def format_table(rows: Sequence[Row], width: int) -> list[Line]:
    """Lay the rows out within `width`.

    To fit, they lose their lesser figures, and then the middle of long names. If that is not
    enough, the facts go on lines of their own.
    """
    names = [text.escape_unprintable(row.name) for row in rows]
    excess = 0
    for titles in _FIGURE_CHOICES:
        lines = _align_rows(rows, names, titles)
        excess = max(map(line_width, lines), default=0) - width
        if excess <= 0:
            return lines
    name_width = max(map(text.display_width, names))
    cut_width = max(name_width - excess, min(_MIN_NAME_WIDTH, name_width))
    lines = _align_rows(rows, [text.shorten(name, cut_width) for name in names], titles)
    fitted = []
    for row, name, line in zip(rows, names, lines, strict=True):
        fitted += [line] if line_width(line) <= width else _stack_row(row, name, width)
    return fitted


def _align_rows(rows: Sequence[Row], names: Sequence[str], titles: Sequence[str]) -> list[Line]:
    cells = []
    for row, name in zip(rows, names, strict=True):
        status = Span(f"  {row.status.text}", row.status.role)
        facts = _join_facts(row, titles).replace(text.FIRM_SPACE, " ")
        # A row without causes stops short, so that its long facts do not widen the column.
        causes = [Span(row.causes, "cause")] if row.causes else []
        cells.append([status, Span(name), Span(facts), *causes])
    return align_columns(cells, "<<<<")


def _stack_row(row: Row, name: str, width: int) -> list[Line]:
    """Return a line with the status and the name, and the facts folded below it."""
    status = Span(f"  {row.status.text:<4}  ", row.status.role)
    lines = [[status, Span(text.shorten(name, width - len(status.text)))]]
    facts = "; ".join(filter(None, [_join_facts(row, _FIGURE_CHOICES[-1]), row.causes]))
    if facts:
        lines += [[Span("    "), *line] for line in wrap_sentence("", facts, width - 4)]
    return lines


def _join_facts(row: Row, titles: Sequence[str]) -> str:
    """Return the row's facts with the figures that have these titles, or else its only figure."""
    shown = [title for title in titles if title in row.figures] or list(row.figures)[:1]
    figures = [text.protect_spaces(f"{title} {row.figures[title]}") for title in shown]
    return ", ".join(filter(None, [row.facts, *figures]))


def _make_row(path: str, leaf: Leaf, config: TensorPrintConfig, words: Vocabulary) -> Row:
    result = leaf.result
    status = _OK if result.ok else _FAIL
    if result.dtypes_differ and result.values_pass:
        facts = text.escape_unprintable(
            f"{result.actual.dtype}, not {result.expected.dtype}; the values pass"
        )
        return Row(Span("dtype", "cause"), path, facts, group_key=facts)
    if result.shapes_differ or result.global_failures:
        facts = describe_verdict(result, config, words)[0]
        return Row(status, path, facts, group_key=result.shapes_differ)

    causes = "not diagnosed"
    if leaf.diagnosis is not None:
        causes = ", ".join(cause.kind for cause in leaf.diagnosis.causes)
    error = result.norms.relative_error if result.max_abs_error else None
    decade = round(math.log10(error)) if error and error < math.inf else None
    group_key = (causes, decade, bool(result.nonfinite_mismatches))
    facts = _describe_counts(result, config.thousands_sep)
    return Row(status, path, facts, causes, error, _format_figures(result), group_key)


def _describe_counts(result: TensorResult, separator: str) -> str:
    """Return the count of mismatches, or what is notable about a leaf that has none."""
    count, size = result.mismatches, result.actual.size
    if count:
        share = text.format_percent(count, size)
        return f"{text.format_count(count, separator)} of {text.format_count(size, separator)} ({share})"
    facts = [] if result.max_abs_error else ["equal"]
    if fill := name_common_fill(result):
        facts.append(fill)
    if result.shares_memory:
        facts.append("shared memory")
    return ", ".join(facts)


def _format_figures(result: TensorResult) -> dict[str, str]:
    if not result.max_abs_error:
        return {}
    error, cosine = format_norms(result.norms)
    if result.size == 1:  # The cosine of two numbers is only their sign.
        cosine = ""
    texts = (format_absolute_error(result.max_abs_error), error, cosine)
    return {title: figure for title, figure in zip(_FIGURES, texts, strict=True) if figure}


def _merge_rows(rows: Sequence[Row]) -> Row:
    """Return one row for a group, named by what its names have in common."""
    first, names = rows[0], [row.name for row in rows]
    if len(rows) == 1:
        return first
    prefix = os.path.commonprefix(names)  # noqa: RUF071
    reversed_rests = [name[len(prefix) :][::-1] for name in names]
    suffix = os.path.commonprefix(reversed_rests)[::-1]  # noqa: RUF071
    name = f"{prefix}*{suffix}" if prefix or suffix else f"{first.name}, ..."

    errors = [row.relative_error for row in rows if row.relative_error is not None]
    if errors:
        low, high = (
            numbers.format_significant(min(errors), 3),
            numbers.format_significant(max(errors), 3),
        )
        facts = f"rel L2 {low}" if low == high else f"rel L2 {low} to {high}"
    elif all(row.facts == first.facts for row in rows):
        facts = first.facts
    else:
        facts = f"first: {first.facts}"
    return first._replace(name=f"{len(rows)} x {name}", facts=facts, figures={})
