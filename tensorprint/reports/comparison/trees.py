"""The report of two trees: a table of the leaves, and the full report of the first that differs."""

from __future__ import annotations

import math
import os
import shlex
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from tensorprint.comparison.pairing import likely_rename
from tensorprint.config import TensorPrintConfig
from tensorprint.formatting import numbers, text
from tensorprint.formatting.axes import fitting
from tensorprint.formatting.styles import (
    Line,
    Span,
    aligned,
    clipped,
    folded,
    line_width,
    paragraphs,
)
from tensorprint.reports.comparison import failure
from tensorprint.reports.comparison.records import Leaf, Record, Tree, Vocabulary

if TYPE_CHECKING:
    from tensorprint.comparison.by_value.patterns import Pattern

_MOST_ROWS = 16  # They leave the full report of one leaf its usual room.
_MOST_LISTED_FAULTS = 40  # Past this many, even a listing of every leaf gives way to groups.
_MOST_STRAYS = 3
_LEAST_NAME = 24  # columns
_FIGURES = ("max abs", "rel L2", "cosine")
_WORTH = ("rel L2", "cosine", "max abs")  # A narrow table keeps them in this order.


class _Row(NamedTuple):
    status: Span
    name: str
    facts: str
    causes: str = ""
    error: float | None = None  # the relative L2 error
    figures: Mapping[str, str] = {}
    likeness: Hashable = None  # Rows with the same are grouped, if there are too many.


def report(
    record: Record, config: TensorPrintConfig, words: Vocabulary, *, list_passing: bool = False
) -> list[Line]:
    """Of two tensors or of two trees."""
    if isinstance(record, Leaf):
        return failure.report(record, config, words)
    width = failure.report_width(config)
    rows = _rows(record, config, words, with_passing=False)
    lists_all = list_passing and not record.patterns and len(rows) <= _MOST_LISTED_FAULTS
    if lists_all:
        rows = _rows(record, config, words, with_passing=True)
    table = _table(rows if lists_all or len(rows) <= _MOST_ROWS else _grouped(rows), width)
    headline = _headline(record, config, words, width)
    # After a long list, the verdict belongs where the eye lands: at the end.
    sections = [table, headline] if lists_all else [headline + table]
    sections[-1] += _budget_note(record, width)
    sections[:0] = [_map(record, width)]
    rename = words.rename and likely_rename(record.only_in_actual, record.only_in_expected)
    advice = []
    if rename:
        flag = text.unbroken(words.rename.format(text.escaped(shlex.quote(rename))))
        advice = folded("", f"More names would pair up with {flag}", width)
    if (path := record.featured) is not None:
        in_values = " in values" * (
            path != next(p for p, leaf in record.leaves.items() if not leaf.ok)
        )
        label = f"First difference{in_values}: "
        title = [
            Span(label),
            Span(text.shortened(text.escaped(path), width - len(label)), "heading"),
        ]
        room = failure.HEIGHT - (0 if lists_all else len(paragraphs([*sections, [title], advice])))
        leaf = record.leaves[path]
        own = fitting(config, leaf.outcome.actual.shape, leaf.outcome.dims)
        sections.append([title, *failure.report(leaf, own, words, room)])
    return paragraphs([*sections, advice])


def faults(tree: Tree, config: TensorPrintConfig, words: Vocabulary) -> list[Line]:
    """The verdict, and a row for every leaf that fails, however many."""
    width = failure.report_width(config)
    return _headline(tree, config, words, width) + _table(
        _rows(tree, config, words, with_passing=False), width
    )


def _rows(
    tree: Tree, config: TensorPrintConfig, words: Vocabulary, *, with_passing: bool
) -> list[_Row]:
    rows = [
        _row(path, leaf, config, words)
        for path, leaf in tree.leaves.items()
        if with_passing or not leaf.ok
    ]
    for side, paths in (("actual", tree.only_in_actual), ("expected", tree.only_in_expected)):
        rows += [
            _Row(Span("FAIL", "bad"), path, f"only in {side}", likeness=side) for path in paths
        ]
    return rows


def _headline(tree: Tree, config: TensorPrintConfig, words: Vocabulary, width: int) -> list[Line]:
    outcomes = [leaf.outcome for leaf in tree.leaves.values()]
    failing = [outcome for outcome in outcomes if not outcome.ok]
    total = text.counted(len(outcomes), "tensor", config.thousands_sep)
    facts = [f"{total} compared, none differs" if outcomes or tree.ok else "no names in common"]
    if failing:
        facts = [f"{len(failing)} of {total} {'differs' if len(failing) == 1 else 'differ'}"]
    if by_dtype := sum(outcome.values_pass for outcome in failing):
        facts[0] += f", {by_dtype} of them only in dtype"
    for side, paths in (("actual", tree.only_in_actual), ("expected", tree.only_in_expected)):
        facts += [f"{len(paths)} only in {side}"] if paths else []
    if tree.ok:
        fillings = Counter(map(failure.uniform_filling, outcomes))
        facts += [f"{count} {filling}" for filling, count in fillings.items() if filling]
        if loose := sum(bool(outcome.atol_over_most) for outcome in outcomes):
            facts.append(f"in {loose}, atol is larger than most of the values")
    label = Span("Match:", "good")
    if not tree.ok:
        label = Span("Incomplete:" if tree.agrees else "Mismatch:", "bad")
    facts += failure.unread_account(tree.unread, words)
    return folded(label.text, "; ".join(facts), width, label.role)


def _map(tree: Tree, width: int) -> list[Line]:
    """The patterns that were found, and what breaks them."""

    def sentence(pattern: Pattern) -> str:
        (ours, theirs, (order, rows, is_reshaped), shift, _) = pattern
        ways = ["transposed" if order == (1, 0) else f"with axes {order}"] * bool(order) + [
            "reshaped"
        ] * is_reshaped
        ways += [f"rows permuted as {text.unbroken(f'reshape{rows}.swapaxes(1, 2)')}"] * bool(rows)
        ways += [f"numbered {abs(shift)} {'higher' if shift > 0 else 'lower'}"] * bool(shift)
        names = (
            text.escaped(part.name) + text.unbroken(part.view.subscript())
            for part in (ours, theirs)
        )
        return ", ".join([" = ".join(names), *ways])

    shown = sorted(tree.patterns, key=lambda each: -each.tensor_count)[:_MOST_ROWS]
    lines = [
        [Span("  "), *line]
        for each in tree.patterns
        if each in shown
        for line in folded("", sentence(each), width - 2)
    ]
    lines += [[Span(f"  and {len(tree.patterns) - len(shown)} more", "faint")]] * (
        len(shown) < len(tree.patterns)
    )
    failing = [
        (ours, theirs)
        for ours, theirs in tree.misplaced.items()
        if not (ours in tree.leaves and tree.leaves[ours].ok)
    ]
    for ours, theirs in failing[:_MOST_STRAYS]:
        lines += folded(
            "", text.escaped(f"{ours} breaks its pattern: it starts as {theirs} does."), width
        )
    return [[Span("Paired by value:", "heading")], *lines] if lines else []


def _budget_note(tree: Tree, width: int) -> list[Line]:
    skipped = [path for path, leaf in tree.leaves.items() if leaf.diagnosis is None]
    if not skipped:
        return []
    where = text.shortened(text.escaped(skipped[0]), width // 2)
    note = f"The budget for diagnosis ran out at {where}: {len(skipped)} got none."
    return folded("", f"{note} Compare one alone for its cause.", width)


def _row(path: str, leaf: Leaf, config: TensorPrintConfig, words: Vocabulary) -> _Row:
    outcome = leaf.outcome
    status = Span("ok", "good") if outcome.ok else Span("FAIL", "bad")
    if outcome.dtypes_differ and outcome.values_pass:
        facts = text.escaped(
            f"{outcome.actual.dtype}, not {outcome.expected.dtype}; the values pass"
        )
        return _Row(Span("dtype", "cause"), path, facts, likeness=facts)
    if outcome.shapes_differ or outcome.breaches:
        facts = failure.verdict(outcome, config, words)[0].replace(text.FIRM_SPACE, " ")
        return _Row(status, path, facts, likeness=outcome.shapes_differ)
    error = outcome.norms.relative_error if outcome.max_abs_error else None
    parts = []
    if outcome.mismatches:
        counts = (
            text.count(n, config.thousands_sep) for n in (outcome.mismatches, outcome.actual.size)
        )
        parts.append(
            f"{' of '.join(counts)} ({text.percent(outcome.mismatches, outcome.actual.size)})"
        )
    figures = {}
    if outcome.max_abs_error:
        texts = (numbers.significant(outcome.max_abs_error, 3), *failure.norm_texts(outcome.norms))
        figures = {
            name: f"{name} {each}" for name, each in zip(_FIGURES, texts, strict=True) if each
        }
    facts = ", ".join(
        filter(None, parts if parts or figures else ["equal", failure.uniform_filling(outcome)])
    )
    causes = (
        "not diagnosed"
        if leaf.diagnosis is None
        else ", ".join(c.kind for c in leaf.diagnosis.causes)
    )
    decade = round(math.log10(error)) if error and error < math.inf else None
    return _Row(status, path, facts, causes, error, figures, (causes, decade, bool(outcome.hard)))


def _grouped(rows: Sequence[_Row]) -> list[_Row]:
    """A row for all that fail alike. Those with few members are the odd ones, so they are kept."""
    groups: dict[Hashable, list[_Row]] = {}
    for row in rows:
        groups.setdefault(row.likeness, []).append(row)
    kept = sorted(groups, key=lambda key: len(groups[key]))[: _MOST_ROWS - 1]
    merged = [_merged(members) for key, members in groups.items() if key in kept]
    rest = len(rows) - sum(len(groups[key]) for key in kept)
    return merged + [_Row(Span("FAIL", "bad"), f"and {rest} more", "")] * bool(rest)


def _merged(rows: Sequence[_Row]) -> _Row:
    first, names = rows[0], [row.name for row in rows]
    if len(rows) == 1:
        return first
    start = os.path.commonprefix(names)  # noqa: RUF071
    end = os.path.commonprefix([name[len(start) :][::-1] for name in names])[::-1]  # noqa: RUF071
    facts = (
        first.facts if all(row.facts == first.facts for row in rows) else f"first: {first.facts}"
    )
    if errors := [row.error for row in rows if row.error is not None]:
        ends = dict.fromkeys(numbers.significant(end, 3) for end in (min(errors), max(errors)))
        facts = f"rel L2 {' to '.join(ends)}"
    name = f"{start}*{end}" if start or end else f"{first.name}, ..."
    return first._replace(name=f"{len(rows)} x {name}", facts=facts, figures={})


def _table(rows: Sequence[_Row], width: int) -> list[Line]:
    """To fit, the rows lose their lesser figures, then the middle of long names, then their ends."""
    names = [text.escaped(row.name) for row in rows]
    longest = max(map(text.display_width, names), default=0)
    for kept in range(len(_FIGURES), 0, -1):
        facts = [
            ", ".join(
                filter(
                    None,
                    [
                        row.facts,
                        *(row.figures.get(name) for name in _FIGURES if name in _WORTH[:kept]),
                    ],
                )
            )
            for row in rows
        ]
        cells = [
            [
                Span(f"  {row.status.text}", row.status.role),
                Span(name),
                Span(fact),
                Span(row.causes, "cause"),
            ]
            for row, name, fact in zip(rows, names, facts, strict=True)
        ]
        excess = max(map(line_width, aligned(cells, "<<<<")), default=0) - width
        if excess <= 0:
            break
    for line in cells:
        line[1] = Span(
            text.shortened(line[1].text, max(longest - max(excess, 0), min(_LEAST_NAME, longest)))
        )
    return [clipped(line, width) for line in aligned(cells, "<<<<")]
