"""The report of one comparison: it fits 60 lines of 100 columns whatever the size or rank."""

from __future__ import annotations

import decimal
import math
from collections.abc import Mapping, Sequence
from typing import Any

from tensorprint.comparison.norms import Norms
from tensorprint.comparison.result import Element, TensorResult
from tensorprint.config import TensorPrintConfig
from tensorprint.diagnosis.findings import Diagnosis
from tensorprint.formatting import numbers, text
from tensorprint.formatting.axes import Axes
from tensorprint.formatting.pairs import PairFormat, with_bits
from tensorprint.formatting.styles import Line, Span, aligned, folded, line_width, paragraphs
from tensorprint.reports.comparison import causes, places
from tensorprint.reports.comparison.records import Leaf, Vocabulary
from tensorprint.reports.show.summaries import summary_fields, type_text
from tensorprint.sources.readers.unread import IGNORED, NOT_TENSORS, obstacles
from tensorprint.sources.views import can_broadcast

WIDTH, HEIGHT = 100, 60
_LISTED = 3
_MOST_UNREAD, _LONGEST_UNREAD = 5, 48  # names for each reason, and reasons; columns of a name
_NORM_DOUBT = 1e-5  # The reported norms may be summed in float32.
_NEAREST_COSINE = 1e-6  # A cosine gets the digits that tell it from 1, up to this gap.


def report_width(config: TensorPrintConfig) -> int:
    return max(config.line_width or WIDTH, 40)


def report(
    leaf: Leaf, config: TensorPrintConfig, words: Vocabulary, height: int = HEIGHT
) -> list[Line]:
    """Sections are left out, from the last, until it is no more than `height` lines."""
    outcome, width = leaf.outcome, report_width(config)
    opening = f"Tensors {'match' if outcome.ok else 'differ'}:"
    if outcome.ok and not leaf.ok:
        opening = "Incomplete:"
    axes, rank = Axes.of(outcome.actual.shape, config, outcome.dims), len(outcome.expected.shape)
    names = axes.names if rank == len(axes.shape) else ()
    wording = causes.Wording(max(len(axes.shape), rank), words, config.thousands_sep, names)
    sections = [
        folded(
            opening,
            "; ".join([*verdict(outcome, config, words), *unread_account(leaf.unread, words)]),
            width,
            "good" if leaf.ok else "bad",
        )
        + _sides(outcome, axes, config, width),
        causes.diagnosis_lines(leaf.diagnosis or Diagnosis(), wording, outcome.actual.size, width),
    ]
    error, cosine = norm_texts(outcome.norms)
    if outcome.max_abs_error and error:
        figures = f"relative L2 error {error}" + f", cosine {cosine}" * bool(cosine)
        sections[0] += folded("  overall  ", figures, width)
    if outcome.corners is not None:
        for title, patch in zip(("actual", "expected"), outcome.corners, strict=True):
            sections.append([] if patch is None else places.corner(title, patch, config, width))
    elif outcome.worst is not None and not outcome.values_pass:
        sections += [
            [
                line
                for sentence in _worst(outcome, axes, config, words)
                for line in folded("", sentence, width)
            ],
            _listing(outcome, config, width),
            places.neighbourhood(outcome, axes, config, width),
            places.mismatch_map(outcome, axes, width),
        ]
    elif outcome.max_abs_error:
        errors = (outcome.max_abs_error, outcome.max_rel_error, outcome.max_ulp_error)
        sections[0] += folded("", f"Largest errors: {_errors(errors, outcome, config)}.", width)
    while len(paragraphs(sections)) > height and len(sections) > 2:
        sections.pop()
    return paragraphs(sections)


def norm_texts(norms: Norms) -> tuple[str, str]:
    """The relative L2 error and the cosine; empty where undefined."""
    error, cosine = norms.relative_error, norms.cosine
    nines = int(-math.log10(max(1 - abs(cosine or 0), _NEAREST_COSINE)))
    return (
        "" if error is None else numbers.significant(error, 3),
        ""
        if cosine is None
        else numbers.fixed(cosine, max(nines + 1, 4))
        if abs(cosine) > 0.1
        else numbers.significant(cosine, 2),
    )


def verdict(outcome: TensorResult, config: TensorPrintConfig, words: Vocabulary) -> list[str]:
    """What passed or failed, in a clause or two."""
    actual, expected = outcome.actual, outcome.expected
    clauses = []
    if outcome.shapes_differ:
        shapes = [text.unbroken(text.index_text(side.shape)) for side in (actual, expected)]
        clauses.append(f"shape {shapes[0]} is not the expected {shapes[1]}")
        if words.broadcast and can_broadcast(expected.shape, actual.shape):
            clauses.append(f"{words.broadcast} would broadcast expected to it")
    if outcome.dtypes_differ:
        clauses.append(text.escaped(f"dtype {actual.dtype} is not the expected {expected.dtype}"))
    if outcome.is_over_norm_limit:
        error = outcome.norms.relative_error
        shown = (
            "undefined, as expected is all zeros"
            if error is None
            else numbers.significant(error, 3)
        )
        clauses.append(f"the relative L2 error is {shown}, and the limit {outcome.norm_limit}")
    if not outcome.shapes_differ:
        clauses += [*outcome.breaches, _count_clause(outcome, config.thousands_sep)]
    if outcome.dtypes_differ and outcome.values_pass and outcome.suggests_tolerance:
        clauses[-1] += f", so it would pass with {words.ignore_dtype}"
    return clauses


def unread_account(unread: Mapping[str, str], words: Vocabulary) -> list[str]:
    """What was not compared, and how to accept that where it may hold data."""
    clauses = unread_clauses(unread)
    if names := obstacles(unread):
        option = words.ignore.format(text.escaped(repr(names[0])))
        clauses.append(f"what may hold data must be compared, or accepted as with {option}")
    return clauses


def unread_clauses(unread: Mapping[str, str], label: str = "not compared") -> list[str]:
    """The names by their reason, in a few lines at most."""
    groups: dict[str, list[str]] = {}
    for name, reason in unread.items():
        groups.setdefault(reason, []).append(text.shortened(text.escaped(name), _LONGEST_UNREAD))
    # What may hold data first: a missing shard matters more than a dozen texts.
    kinds = sorted(
        groups.items(), key=lambda group: (group[0] in (NOT_TENSORS, IGNORED), len(group[1]))
    )
    parts = [
        f"{text.listed(names, _MOST_UNREAD)} ({text.escaped(why)})"
        for why, names in kinds[:_MOST_UNREAD]
    ]
    rest = sum(len(names) for _, names in kinds[_MOST_UNREAD:])
    return [f"{label}: {', '.join(parts)}" + f" and {rest} more" * bool(rest)] if parts else []


def uniform_filling(outcome: TensorResult) -> str:
    """What both tensors are full of, if that makes a pass worth little."""
    actual, expected = outcome.actual, outcome.expected
    if actual.zeros == expected.zeros == actual.size > 0:
        return "all zeros"
    return "all NaN" if actual.nans == expected.nans == actual.size > 0 else ""


def _count_clause(outcome: TensorResult, separator: str) -> str:
    size, wrong = outcome.actual.size, outcome.mismatches
    passing, failing = {
        "equal": ("equal", "not equal"),
        "bitwise": ("identical bit for bit", "not identical bit for bit"),
    }.get(outcome.strictness, (f"within {outcome.rule}", f"outside {outcome.rule}"))
    elements = text.counted(size, "element", separator)
    if outcome.norm_limit is not None:
        passing = f"together within {outcome.rule}" if size > 1 else passing
        failing = "off by over that share of expected's root mean square"
        failing = (
            failing
            if outcome.is_over_norm_limit
            else "NaN, inf, masked or text, and unlike the other side"
        )
    if not size:
        return "both are empty"
    if not wrong:
        clause = f"all {elements} are {passing}" if size > 1 else f"the one element is {passing}"
        if outcome.actual.masked == size:
            return f"all {elements} are masked on both sides"
        if filling := uniform_filling(outcome):
            return f"{clause}, but both tensors are {filling}"
        return clause + ", but atol is larger than most of the values, so this shows little" * bool(
            outcome.atol_over_most
        )
    share = text.percent(wrong, size)
    verb = "is" if wrong == 1 else "are"
    clause = f"{text.count(wrong, separator)} of {elements} ({share}) {verb} {failing}"
    if outcome.allowed_outliers:
        clause += f", with {text.counted(outcome.allowed_outliers, 'outlier', separator)} allowed"
        clause += " (a NaN, inf or masked element is never one)" * bool(outcome.hard)
    return clause


def _sides(outcome: TensorResult, axes: Axes, config: TensorPrintConfig, width: int) -> list[Line]:
    profiles = {"actual": outcome.actual, "expected": outcome.expected}
    types = [
        type_text(
            text.shortened(each.dtype, 24),
            text.shortened(
                axes.spelled(each.shape) if each is outcome.actual else text.bracketed(each.shape),
                48 if any(axes.names) else 40,
            ),
            each.device,
        )
        for each in profiles.values()
    ]
    lines = []
    for (name, profile), described in zip(profiles.items(), types, strict=True):
        line = [Span(f"  {name:<10}{text.left_aligned(described, max(map(len, types)))} ")]
        for field in summary_fields(profile, config):
            if line_width(line) + 2 + len(field.text) > width:
                lines.append(line)
                line = [Span(" " * 10)]
            line += [Span("  "), Span(text.shortened(field.text, width - 12), field.role)]
        lines.append(line)
    return [[*line[:-1], Span(line[-1].text.rstrip(), line[-1].role)] for line in lines]


def _worst(
    outcome: TensorResult, axes: Axes, config: TensorPrintConfig, words: Vocabulary
) -> list[str]:
    def described(title: str, element: Element) -> str:
        actual, expected = _texts([element], config)[0]
        facts = [] if element.errors is None else [_errors(element.errors, outcome, config)]
        facts += [element.bound] if element.bound else []
        details = f" ({'; '.join(facts)})" if facts else ""
        index = text.unbroken(text.shortened(axes.spelled(element.index), 60))
        return f"{title} at {index}: {actual} against {expected}{details}."

    assert outcome.worst is not None
    sentences = [described("Worst", outcome.worst)]
    if outcome.hard and outcome.worst_finite is not None:
        sentences.append(described("Worst finite", outcome.worst_finite))
    if config.tile and axes.shape:
        sentences.append(places.tile_sentence(outcome, axes, config.tile))
    if not outcome.suggests_tolerance:
        return sentences
    if outcome.hard:
        hard = text.counted(outcome.hard, "mismatch", config.thousands_sep)
        kind = (
            "a mask, NaN or inf"
            if outcome.actual.masked or outcome.expected.masked
            else "NaN or inf"
        )
        rest = (
            f" The rest would pass with {_passing_options(outcome, words)}."
            if outcome.worst_finite and outcome.max_abs_error
            else ""
        )
        sentences.append(f"No tolerance covers the {hard} with {kind}.{rest}")
    elif outcome.max_abs_error:
        sentences.append(f"Would pass with {_passing_options(outcome, words)}.")
    return sentences


def _passing_options(outcome: TensorResult, words: Vocabulary) -> str:
    """Tolerances that pass, with all else that they need."""
    needs = [words.ignore_dtype] * outcome.dtypes_differ + [words.equal_nan] * outcome.accepts_nans
    choices, error = _passing_tolerances(outcome), outcome.norms.relative_error
    if outcome.norm_limit is not None and error is not None and error < math.inf:
        choices = words.relative_l2.format(numbers.rounded_up(error * (1 + _NORM_DOUBT)))
    return choices + (f", given {' and '.join(needs)}" if needs else "")


def _passing_tolerances(outcome: TensorResult) -> str:
    """The smallest atol, and the smallest rtol, that would each pass alone."""
    error, relative = outcome.max_abs_error, outcome.max_rel_error or 0.0
    options = [
        f"atol={error if isinstance(error, int) and error < 2**66 else numbers.rounded_up(error)}"
    ]
    # The quotient was rounded, so leave room, unless multiplying it back is exact.
    if math.frexp(relative)[0] != 0.5 or (isinstance(error, int) and error >= 2**53):
        relative *= 1 + 2.0**-48
    if 0 < relative < 1e308:
        options.append(f"rtol={numbers.rounded_up(relative)}")
    if error > 1.79e308:  # No float holds that atol.
        del options[0]
    return " or ".join(options or ["atol=inf"])


def _errors(errors: tuple[Any, Any, Any], outcome: TensorResult, config: TensorPrintConfig) -> str:
    absolute, relative, ulps = errors
    if isinstance(absolute, int) and absolute >= 2**66:
        absolute = f"{decimal.Decimal(absolute):.3g}"
    else:
        absolute = numbers.significant(absolute, 3)
    figures = f"abs {absolute}, rel {numbers.significant(relative, 3)}"
    is_float = "float" in outcome.actual.dtype or "complex" in outcome.actual.dtype
    unit = (
        "ulp"
        if outcome.actual.dtype == outcome.expected.dtype
        else f"ulp of {outcome.actual.dtype}"
    )
    return figures + (f", {text.count(ulps, config.thousands_sep)} {unit}" if is_float else "")


def _texts(elements: Sequence[Element], config: TensorPrintConfig) -> list[tuple[str, str]]:
    actual = places.flat_values(*(each.actual for each in elements))
    expected = places.flat_values(*(each.expected for each in elements))
    return with_bits(
        PairFormat(actual, expected, config).each(), actual, expected, [True] * len(elements)
    )


def _listing(outcome: TensorResult, config: TensorPrintConfig, width: int) -> list[Line]:
    total = outcome.mismatches
    shown = outcome.listed if total == len(outcome.listed) else outcome.listed[:_LISTED]
    texts = _texts(shown, config)
    left, right = (
        max(text.display_width(pair[side]) for pair in [*texts, ("Actual", "Reference")])
        for side in (0, 1)
    )
    room = max(width - left - right - 4, 12)
    rows = [
        [Span("Index", "heading"), Span(f"{'Actual':>{left}}, {'Reference':>{right}}", "heading")]
    ]
    for element, (actual, expected) in zip(shown, texts, strict=True):
        values = f"{text.right_aligned(actual, left)}, {text.right_aligned(expected, right)}"
        rows.append([Span(text.shortened(text.index_text(element.index), room)), Span(values)])
    lines = aligned(rows, "<<")
    if max(map(line_width, lines)) > max(width, WIDTH):
        return []  # Complex values with all their digits. The worst is given above.
    note = Span(
        f"    (the first {len(shown)} of {text.count(total, config.thousands_sep)})", "faint"
    )
    if total > len(shown):
        if line_width([*lines[0], note]) <= width:
            lines[0].append(note)
        else:
            lines.append([note])
    return lines
