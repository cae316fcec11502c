"""The report of one comparison: it fits 60 lines of 100 columns whatever the size or rank."""

from __future__ import annotations

import decimal
import math
import re
import textwrap
from collections.abc import Sequence
from typing import Any

from tensorprint.comparison.outcome import Element, Outcome
from tensorprint.config import TensorPrintConfig
from tensorprint.diagnosis.findings import Diagnosis
from tensorprint.formatting import numbers, text
from tensorprint.formatting.pairs import PairFormat, with_bits
from tensorprint.formatting.styles import Line, Role, Span, aligned, line_width
from tensorprint.reports import places
from tensorprint.reports.summaries import summary_fields, type_text

WIDTH = 100
_LISTED = 3
_EXPRESSION = re.compile(r"actual[^ ]*(?: [^ ]*[],])* ≈ .*?\.(?= |$)")
_INDEX = re.compile(r"\[[^][]{,30}\]")


def report(outcome: Outcome, diagnosis: Diagnosis, config: TensorPrintConfig) -> list[Line]:
    width = max(config.line_width or WIDTH, 40)
    opening = f"Tensors {'match' if outcome.ok else 'differ'}:"
    sections = [
        wrapped(opening, verdict(outcome, config), width, "good" if outcome.ok else "bad")
        + _sides(outcome, config, width),
        _causes(diagnosis, width),
    ]
    if outcome.corners is not None:
        for title, patch in zip(("actual", "expected"), outcome.corners, strict=True):
            sections.append([] if patch is None else places.corner(title, patch, config, width))
    elif outcome.worst is not None and not outcome.values_pass:
        sections += [
            [line for sentence in _worst(outcome, config) for line in wrapped("", sentence, width)],
            _listing(outcome, config, width),
            places.neighbourhood(outcome, config, width),
            places.mismatch_map(outcome, width),
        ]
    elif outcome.max_abs_error:
        errors = (outcome.max_abs_error, outcome.max_rel_error, outcome.max_ulp_error)
        sections[0] += wrapped("", f"Largest errors: {_errors(errors, outcome, config)}.", width)
    return [line for section in sections if section for line in ([], *section)][1:]


def wrapped(label: str, sentence: str, width: int, role: Role = "plain") -> list[Line]:
    """A sentence after a styled label, folded to a width."""
    whole = f"{label} {sentence}".lstrip()
    for unbroken in (_EXPRESSION, _INDEX):  # So that they can be pasted.
        for found in unbroken.findall(whole):
            if len(found) <= width - 2:
                whole = whole.replace(found, found.replace(" ", "\0"))
    folded = textwrap.wrap(whole, width, subsequent_indent="  ", break_on_hyphens=False)
    first, *rest = (line.replace("\0", " ") for line in folded)
    return [
        [Span(first[: len(label)], role), Span(first[len(label) :])],
        *([Span(line)] for line in rest),
    ]


def verdict(outcome: Outcome, config: TensorPrintConfig) -> str:
    """What passed or failed, in a clause or two."""
    actual, expected = outcome.actual, outcome.expected
    clauses = []
    if outcome.shapes_differ:
        shapes = [text.shortened(text.bracketed(side.shape), 80) for side in (actual, expected)]
        clauses.append(f"shape {shapes[0]} is not the expected {shapes[1]}")
    if outcome.dtypes_differ:
        clauses.append(text.escaped(f"dtype {actual.dtype} is not the expected {expected.dtype}"))
    if not outcome.shapes_differ:
        clauses += [*outcome.breaches, _count_clause(outcome, config.thousands_sep)]
    if outcome.dtypes_differ and outcome.values_pass and outcome.suggests_tolerance:
        clauses[-1] += ", so it would pass with check_dtype=False"
    return "; ".join(clauses)


def uniform_filling(outcome: Outcome) -> str:
    """What both tensors are full of, if that makes a pass worth little."""
    actual, expected = outcome.actual, outcome.expected
    if actual.zeros == expected.zeros == actual.size > 0:
        return "all zeros"
    return "all NaN" if actual.nans == expected.nans == actual.size > 0 else ""


def _count_clause(outcome: Outcome, separator: str) -> str:
    size, wrong = outcome.actual.size, outcome.mismatches
    passing, failing = {
        "equal": ("equal", "not equal"),
        "bitwise": ("identical bit for bit", "not identical bit for bit"),
    }.get(outcome.strictness, (f"within {outcome.rule}", f"outside {outcome.rule}"))
    elements = text.counted(size, "element", separator)
    if not size:
        return "both are empty"
    if not wrong:
        clause = f"all {elements} are {passing}" if size > 1 else f"the one element is {passing}"
        if outcome.actual.masked == size:
            return f"all {elements} are masked on both sides"
        filling = uniform_filling(outcome)
        return clause + (f", but both tensors are {filling}" if filling else "")
    share = text.percent(wrong, size)
    clause = f"{text.count(wrong, separator)} of {elements} ({share}) {'is' if wrong == 1 else 'are'} {failing}"
    if outcome.allowed_outliers:
        clause += f", with {text.counted(outcome.allowed_outliers, 'outlier', separator)} allowed"
        clause += " (a NaN, inf or masked element is never one)" * bool(outcome.hard)
    return clause


def _sides(outcome: Outcome, config: TensorPrintConfig, width: int) -> list[Line]:
    profiles = {"actual": outcome.actual, "expected": outcome.expected}
    types = [
        type_text(
            text.shortened(each.dtype, 24),
            text.shortened(text.bracketed(each.shape), 40),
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


def _causes(diagnosis: Diagnosis, width: int) -> list[Line]:
    lines = []
    for nth, finding in enumerate(diagnosis.findings):
        lines += wrapped(
            "Also:" if nth else "Likely cause:",
            text.shortened(finding.message, 350),
            width,
            "cause",
        )
    return lines or (wrapped("", diagnosis.remark, width) if diagnosis.remark else [])


def _worst(outcome: Outcome, config: TensorPrintConfig) -> list[str]:
    def described(title: str, element: Element) -> str:
        actual, expected = _texts([element], config)[0]
        facts = [] if element.errors is None else [_errors(element.errors, outcome, config)]
        facts += [element.bound] if element.bound else []
        details = f" ({'; '.join(facts)})" if facts else ""
        return f"{title} at {text.index_text(element.index)}: {actual} against {expected}{details}."

    assert outcome.worst is not None
    sentences = [described("Worst", outcome.worst)]
    if outcome.hard and outcome.worst_finite is not None:
        sentences.append(described("Worst finite", outcome.worst_finite))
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
            f" The rest would pass with {passing_tolerances(outcome)}."
            if outcome.worst_finite and outcome.max_abs_error
            else ""
        )
        sentences.append(f"No tolerance covers the {hard} with {kind}.{rest}")
    elif outcome.max_abs_error:
        sentences.append(f"Would pass with {passing_tolerances(outcome)}.")
    return sentences


def passing_tolerances(outcome: Outcome) -> str:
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


def _errors(errors: tuple[Any, Any, Any], outcome: Outcome, config: TensorPrintConfig) -> str:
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


def _listing(outcome: Outcome, config: TensorPrintConfig, width: int) -> list[Line]:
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
