"""The opening of a report on two tensors: what passed or failed, and what was not compared."""

from __future__ import annotations

from collections.abc import Mapping

from tensorprint.comparison.result import TensorResult
from tensorprint.config import TensorPrintConfig
from tensorprint.formatting import numbers, text
from tensorprint.formatting.styles import Line, wrap_sentence
from tensorprint.reports.comparison.records import Leaf, Vocabulary
from tensorprint.sources.readers.unread import IGNORED, NOT_TENSORS, find_blocking_items
from tensorprint.sources.views import can_broadcast

_MAX_UNREAD_REASONS = 5
_MAX_UNREAD_NAMES = 5  # for each reason
_MAX_NAME_WIDTH = 48
_PERCENT_FROM = 100  # A tensor with fewer elements gets a count of mismatches but no percentage.


def format_verdict(
    leaf: Leaf, config: TensorPrintConfig, words: Vocabulary, width: int
) -> list[Line]:
    """Return the first sentence of a report."""
    label = "Tensors differ:"
    if leaf.result.ok:
        label = "Tensors match:" if leaf.ok else "Incomplete:"
    clauses = describe_verdict(leaf.result, config, words)
    if leaf.result.ok and leaf.result.shares_memory:
        clauses.append("the two share memory, so this may compare a buffer with itself")
    clauses += describe_unread_with_advice(leaf.unread, words)
    return wrap_sentence(label, "; ".join(clauses), width, "good" if leaf.ok else "bad")


def describe_verdict(
    result: TensorResult, config: TensorPrintConfig, words: Vocabulary
) -> list[str]:
    """Return one clause for each check that failed, or one that says what passed."""
    actual, expected = result.actual, result.expected
    clauses = []
    if result.shapes_differ:
        shapes = [
            text.protect_spaces(text.format_short_index(side.shape)) for side in (actual, expected)
        ]
        clauses.append(f"shape {shapes[0]} is not the expected {shapes[1]}")
        if words.broadcast and can_broadcast(expected.shape, actual.shape):
            clauses.append(f"{words.broadcast} would broadcast expected to it")
    if result.dtypes_differ:
        clauses.append(
            text.escape_unprintable(f"dtype {actual.dtype} is not the expected {expected.dtype}")
        )
    if result.is_over_norm_limit:
        error = result.norms.relative_error
        shown = "undefined, as expected is all zeros"
        if error is not None:
            shown = numbers.format_significant(error, 3)
        clauses.append(f"the relative L2 error is {shown}, and the limit {result.norm_limit}")
    if not result.shapes_differ:
        clauses += result.global_failures
        if result.mismatches:
            clauses.append(_describe_mismatches(result, config.thousands_sep))
        else:
            clauses.append(_describe_pass(result, config.thousands_sep))
    if result.dtypes_differ and result.values_pass and result.suggests_tolerance:
        clauses[-1] += f", so it would pass with {words.ignore_dtype}"
    return clauses


def name_common_fill(result: TensorResult) -> str:
    """Return "all zeros" or "all NaN" if both tensors hold nothing else, and otherwise ""."""
    actual, expected = result.actual, result.expected
    if actual.zeros == expected.zeros == actual.size > 0:
        return "all zeros"
    if actual.nans == expected.nans == actual.size > 0:
        return "all NaN"
    return ""


def describe_unread_with_advice(unread: Mapping[str, str], words: Vocabulary) -> list[str]:
    """Return clauses on the items of a file that were not compared.

    `unread` maps each item's name to the reason. If an item may hold data, a further clause names
    the option that ignores it.
    """
    clauses = unread_clauses(unread)
    if names := find_blocking_items(unread):
        option = words.ignore.format(text.escape_unprintable(repr(names[0])))
        clauses.append(f"what may hold data must be compared, or accepted as with {option}")
    return clauses


def unread_clauses(unread: Mapping[str, str], label: str = "not compared") -> list[str]:
    """Return a clause that lists the unread names by their reason, or no clause if none is."""
    if not unread:
        return []
    names_by_reason: dict[str, list[str]] = {}
    for name, reason in unread.items():
        shown = text.shorten(text.escape_unprintable(name), _MAX_NAME_WIDTH)
        names_by_reason.setdefault(reason, []).append(shown)
    # What may hold data comes first: a missing shard matters more than a dozen text files.
    reasons = sorted(
        names_by_reason,
        key=lambda reason: (reason in (NOT_TENSORS, IGNORED), len(names_by_reason[reason])),
    )
    parts = [
        f"{text.join_items(names_by_reason[reason], _MAX_UNREAD_NAMES)} ({text.escape_unprintable(reason)})"
        for reason in reasons[:_MAX_UNREAD_REASONS]
    ]
    clause = f"{label}: {', '.join(parts)}"
    if rest := sum(len(names_by_reason[reason]) for reason in reasons[_MAX_UNREAD_REASONS:]):
        clause += f" and {rest} more"
    return [clause]


def _describe_pass(result: TensorResult, separator: str) -> str:
    """Say that no element differs, with a warning if the pass is trivial, as for all zeros."""
    size = result.actual.size
    if not size:
        return "both are empty"
    subject = _name_all_elements(size, separator)
    if result.actual.masked == size:
        return f"{subject} masked on both sides"
    if result.norm_limit is not None and size > 1:
        clause = f"{subject} together within {result.rule}"
    elif result.strictness == "equal":
        clause = f"{subject} equal"
    elif result.strictness == "bitwise":
        clause = f"{subject} identical bit for bit"
    else:
        clause = f"{subject} within {result.rule}"
    if fill := name_common_fill(result):
        return f"{clause}, but both tensors are {fill}"
    if result.atol_exceeds_values:
        return f"{clause}, but atol is larger than most of the values, so this shows little"
    return clause


def _describe_mismatches(result: TensorResult, separator: str) -> str:
    """Say how many elements fail the rule."""
    size, count = result.actual.size, result.mismatches
    if size == 1:
        subject = _name_all_elements(size, separator)
    else:
        subject = f"{text.format_count(count, separator)} of {text.format_count_of(size, 'element', separator)}"
        if size >= _PERCENT_FROM and count < size:
            subject += f" ({text.format_percent(count, size)})"
        subject += " is" if count == 1 else " are"
    if result.is_over_norm_limit:
        clause = f"{subject} off by over that share of expected's root mean square"
    elif result.norm_limit is not None:
        clause = f"{subject} NaN, inf, masked or text, and unlike the other side"
    elif result.strictness == "close":
        clause = f"{subject} outside {result.rule}"
    elif result.strictness == "equal":
        clause = f"{subject} not equal"
    else:
        clause = f"{subject} not identical bit for bit"
    if result.allowed_outliers:
        clause += (
            f", with {text.format_count_of(result.allowed_outliers, 'outlier', separator)} allowed"
        )
        if result.nonfinite_mismatches:
            clause += " (a NaN, inf or masked element is never one)"
    return clause


def _name_all_elements(size: int, separator: str) -> str:
    if size == 1:
        return "the one element is"
    return f"all {text.format_count_of(size, 'element', separator)} are"
