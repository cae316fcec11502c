"""The report on two trees: a verdict, a table of the leaves, and the first leaf that differs.

A tree is a nested container of tensors, such as a state dict. `words` says how the advice spells
each option: as a Python keyword or as a command-line flag.
"""

from __future__ import annotations

import shlex
from collections import Counter
from typing import TYPE_CHECKING

from tensorprint.comparison.pairing import suggest_rename
from tensorprint.config import TensorPrintConfig
from tensorprint.formatting import text
from tensorprint.formatting.axes import drop_unfit_axis_options
from tensorprint.formatting.styles import Line, Span, join_paragraphs, wrap_sentence
from tensorprint.reports.comparison import failure, tree_table, verdict
from tensorprint.reports.comparison.records import Leaf, Record, Tree, Vocabulary

if TYPE_CHECKING:
    from tensorprint.comparison.by_value.patterns import Pattern

_MAX_ROWS = 16  # They leave room on one screen for the report on one leaf.
_MAX_LISTED = 40  # Among more rows than this, the failures would scroll off the screen.
_MAX_MISPLACED = 3


def report(
    record: Record, config: TensorPrintConfig, words: Vocabulary, *, list_passing: bool = False
) -> list[Line]:
    """Return the report on two tensors or two trees.

    With `list_passing`, the leaves that pass get rows too, if there are few or the report is long.
    """
    if isinstance(record, Leaf):
        return failure.report(record, config, words)
    width = failure.report_width(config)
    rows = tree_table.make_rows(record, config, words, with_passing=False)
    passing = sum(leaf.ok for leaf in record.leaves.values())
    may_list_all = list_passing and not record.patterns
    lists_all = may_list_all and (config.long_report or len(rows) + passing <= _MAX_LISTED)
    if lists_all:
        rows = tree_table.make_rows(record, config, words, with_passing=True)
    elif len(rows) > (_MAX_LISTED if may_list_all else _MAX_ROWS):
        rows = tree_table.group_rows(rows, _MAX_ROWS)
    table = tree_table.format_table(rows, width)
    headline = _format_verdict(record, config, words, width)
    notes = _format_budget_note(record, width)
    if may_list_all and not lists_all:
        notes += wrap_sentence("", f"{words.long_report} gives every tensor a row.", width)

    sections = [_format_patterns(record, width)]
    if lists_all:  # After a long list, the verdict belongs at the end, where the eye lands.
        sections += [table, headline + notes]
    else:
        sections.append(headline + table + notes)
    advice = _format_rename_advice(record, words, width)
    if (path := record.featured) is not None:
        title = _format_leaf_title(record, path, width)
        height = failure.HEIGHT
        if not may_list_all:
            height -= len(join_paragraphs([*sections, [title], advice]))
        leaf = record.leaves[path]
        leaf_config = drop_unfit_axis_options(config, leaf.result.actual.shape, leaf.result.dims)
        sections.append([title, *failure.report(leaf, leaf_config, words, height)])
    return join_paragraphs([*sections, advice])


def overview(tree: Tree, config: TensorPrintConfig, words: Vocabulary) -> list[Line]:
    """Return what the report says of the whole tree, without the table or any one leaf."""
    width = failure.report_width(config)
    return join_paragraphs(
        [
            _format_patterns(tree, width),
            _format_verdict(tree, config, words, width),
            _format_rename_advice(tree, words, width),
        ]
    )


def list_failures(tree: Tree, config: TensorPrintConfig, words: Vocabulary) -> list[Line]:
    """Return the verdict, and a row for every leaf that fails, however many there are."""
    width = failure.report_width(config)
    rows = tree_table.make_rows(tree, config, words, with_passing=False)
    return _format_verdict(tree, config, words, width) + tree_table.format_table(rows, width)


def _format_verdict(
    tree: Tree, config: TensorPrintConfig, words: Vocabulary, width: int
) -> list[Line]:
    clauses = [_describe_counts(tree, config.thousands_sep)]
    for side, paths in (("actual", tree.only_in_actual), ("expected", tree.only_in_expected)):
        if paths:
            clauses.append(f"{len(paths)} only in {side}")
    if tree.ok:
        clauses += _describe_weak_passes(tree)
    clauses += verdict.describe_unread_with_advice(tree.unread, words)
    if tree.ok:
        return wrap_sentence("Match:", "; ".join(clauses), width, "good")
    return wrap_sentence(
        "Incomplete:" if tree.agrees else "Mismatch:", "; ".join(clauses), width, "bad"
    )


def _describe_counts(tree: Tree, separator: str) -> str:
    """Say how many of the paired tensors differ."""
    if not tree.leaves and not tree.ok:
        return "no names in common"
    total = text.format_count_of(len(tree.leaves), "tensor", separator)
    failing = [leaf.result for leaf in tree.leaves.values() if not leaf.result.ok]
    if not failing:
        return f"{total} compared, none differs"
    verb = "differs" if len(failing) == 1 else "differ"
    clause = f"{text.format_count(len(failing), separator)} of {total} {verb}"
    if only_in_dtype := sum(result.values_pass for result in failing):
        clause += f", {only_in_dtype} of them only in dtype"
    return clause


def _describe_weak_passes(tree: Tree) -> list[str]:
    """Return clauses that count the leaves which pass trivially, such as those of all zeros."""
    results = [leaf.result for leaf in tree.leaves.values()]
    fills = Counter(map(verdict.name_common_fill, results))
    clauses = [f"{count} {fill}" for fill, count in fills.items() if fill]
    if loose := sum(result.atol_exceeds_values for result in results):
        clauses.append(f"in {loose}, atol is larger than most of the values")
    if shared := sum(result.shares_memory for result in results):
        clauses.append(f"in {shared}, the two sides share memory")
    return clauses


def _format_leaf_title(tree: Tree, path: str, width: int) -> Line:
    first_failing = next(name for name, leaf in tree.leaves.items() if not leaf.ok)
    label = "First difference: " if path == first_failing else "First difference in values: "
    return [
        Span(label),
        Span(text.shorten(text.escape_unprintable(path), width - len(label)), "heading"),
    ]


def _format_rename_advice(tree: Tree, words: Vocabulary, width: int) -> list[Line]:
    rename = words.rename and suggest_rename(tree.only_in_actual, tree.only_in_expected)
    if not rename:
        return []
    flag = text.protect_spaces(words.rename.format(text.escape_unprintable(shlex.quote(rename))))
    return wrap_sentence("", f"More names would pair up with {flag}", width)


def _format_budget_note(tree: Tree, width: int) -> list[Line]:
    """Return a note if the budget for diagnosis ran out before every leaf was diagnosed."""
    skipped = [path for path, leaf in tree.leaves.items() if leaf.diagnosis is None]
    if not skipped:
        return []
    first = text.shorten(text.escape_unprintable(skipped[0]), width // 2)
    note = f"The budget for diagnosis ran out at {first}: {len(skipped)} got none."
    return wrap_sentence("", f"{note} Compare one alone for its cause.", width)


def _format_patterns(tree: Tree, width: int) -> list[Line]:
    """Return the section on tensors that were paired by their values and not by their names.

    A pattern is a correspondence of names that holds for several layers. The section lists the
    patterns, and then the tensors that resemble another partner than their pattern predicts.
    """
    largest = sorted(tree.patterns, key=lambda pattern: -pattern.tensor_count)[:_MAX_ROWS]
    lines = []
    for pattern in tree.patterns:
        if pattern in largest:
            folded_lines = wrap_sentence("", _describe_pattern(pattern), width - 2)
            lines += [[Span("  "), *line] for line in folded_lines]
    if left_out := len(tree.patterns) - len(largest):
        lines.append([Span(f"  and {left_out} more", "faint")])
    misplaced = [
        path for path in tree.misplaced if path not in tree.leaves or not tree.leaves[path].ok
    ]
    for path in misplaced[:_MAX_MISPLACED]:
        sentence = f"{path} breaks its pattern: it starts as {tree.misplaced[path]} does."
        lines += wrap_sentence("", text.escape_unprintable(sentence), width)
    return [[Span("Paired by value:", "heading")], *lines] if lines else []


def _describe_pattern(pattern: Pattern) -> str:
    """Say which names of actual go with which of expected, and how the values were moved."""
    (actual, expected, (axis_order, row_split, is_reshaped), shift, _) = pattern
    names = [
        text.escape_unprintable(part.name) + text.protect_spaces(part.view.subscript())
        for part in (actual, expected)
    ]
    phrases = [" = ".join(names)]
    if axis_order:
        phrases.append("transposed" if axis_order == (1, 0) else f"with axes {axis_order}")
    if is_reshaped:
        phrases.append("reshaped")
    if row_split:
        phrases.append(
            f"rows permuted as {text.protect_spaces(f'reshape{row_split}.swapaxes(1, 2)')}"
        )
    if shift:
        phrases.append(f"numbered {abs(shift)} {'higher' if shift > 0 else 'lower'}")
    return ", ".join(phrases)
