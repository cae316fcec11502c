"""The report of `check_kernel`."""

from __future__ import annotations

import math
import re

from tensorprint.config import TensorPrintConfig
from tensorprint.formatting import numbers, text
from tensorprint.formatting.styles import Line, Role, join_paragraphs, wrap_sentence
from tensorprint.reports.comparison import failure, trees
from tensorprint.reports.comparison.records import KEYWORDS, Leaf, Tree
from tensorprint.reports.harness.kernels.run import (
    ExploreCounts,
    GradientStatus,
    KernelRun,
    Verdict,
)
from tensorprint.reports.harness.kernels.variants import FAMILIES, Family
from tensorprint.reports.harness.problems import (
    ChangedInput,
    Raised,
    format_changed_input,
    format_exception,
)

# The rule of the comparison inside this report, as in "12 elements are outside ...".
TOLERANCE_DESCRIPTION = "what rounding explains"
# Why that comparison fails when no single element does.
AGGREGATE_FAILURE = "together the errors are beyond rounding"

_MAX_LINES = 50  # one screen
_VERDICT_ROLES: dict[Verdict, Role] = {
    "correct": "good",
    "imprecise": "cause",
    "wrong": "bad",
    "undecided": "cause",
}
# For gradients that were not checked: the reason, or the option that would check them.
_GRADIENT_HINTS: dict[GradientStatus, str] = {
    "turned off": "grad=False",
    "not asked for": "grad=True",
    "not required": "no input requires grad",
    "none from kernel": "the kernel's output has no grad_fn",
    "none from reference": "the reference's output has no grad_fn",
}
_VARIANT_NOUNS: dict[Family, str] = {
    "sizes": "size",
    "layouts": "layout",
    "values": "value pattern",
}


def report(run: KernelRun, config: TensorPrintConfig) -> list[Line]:
    """Return the verdict, the findings, the remarks, and then the comparison of a failing output."""
    width = failure.report_width(config)
    headline = text.escape_unprintable(_describe_verdict(run, config))
    summary = wrap_sentence(
        f"{run.verdict.capitalize()}:", headline, width, _VERDICT_ROLES[run.verdict]
    )
    summary += _format_findings(run, width)
    notes = [
        _describe_other_outputs(run),
        *(remark.describe() for remark in run.remarks),
        _describe_sensitivity(run),
        _describe_exploration(run),
        _describe_untried(run),
    ]
    for note in filter(None, notes):
        summary += wrap_sentence("", text.escape_unprintable(note), width)
    sections = [summary]
    # A write outside a tensor is among the findings, and has nothing more to show.
    for problem in run.problems:
        if isinstance(problem, Raised):
            sections.append(format_exception(problem, config))
        elif isinstance(problem, ChangedInput):
            sections.append(format_changed_input(problem, config, KEYWORDS))
    if run.failing_outputs and run.leaf is not None:
        lines_left = _MAX_LINES - len(join_paragraphs(sections)) - 1
        without_causes = Leaf(run.leaf.result)  # They are among the findings.
        sections.append(failure.report(without_causes, config, KEYWORDS, lines_left))
    elif run.failing_outputs and run.comparison is not None:
        sections.append(trees.report(run.comparison, config, KEYWORDS))
    return join_paragraphs(sections)


def _describe_verdict(run: KernelRun, config: TensorPrintConfig) -> str:
    """Return the sentence that follows "Correct:", "Wrong:" and so on."""
    kernel = run.kernel_name
    if run.verdict == "wrong" and any(isinstance(problem, Raised) for problem in run.problems):
        return f"{kernel} failed as it ran."
    if run.error_ratio is None:
        return f"{kernel} could not be judged."
    if run.verdict == "undecided":
        return f"{kernel} cannot be told right or wrong by this reference."
    if run.problems and not run.failing_outputs:
        return f"{kernel} gives the right result, but writes where it must not."
    if run.verdict == "correct":
        return _describe_pass(run, run.error_ratio)
    return _describe_failure(run, run.error_ratio, config)


def _describe_pass(run: KernelRun, error_ratio: float) -> str:
    if run.is_exact:
        return f"{run.kernel_name} gives exactly the reference's result."
    if error_ratio == 0:
        return f"{run.kernel_name} gives the reference's result."
    sentence = f"{run.kernel_name} {_describe_error_ratio(run, error_ratio)} may"
    if error_ratio > 1:
        sentence += f", within slack={run.slack}"
    return f"{sentence}."


def _describe_failure(run: KernelRun, error_ratio: float, config: TensorPrintConfig) -> str:
    subject = run.kernel_name
    if len(run.outputs) > 1:
        subject = f"{run.worst_output} of {subject}"
    extent = _describe_extent(run.leaf, config)
    if error_ratio == math.inf:
        return f"{subject} differs in a way that no rounding explains{extent}."
    sentence = f"{subject} {_describe_error_ratio(run, error_ratio)} explains"
    sentence += f"{extent or ', by its mean'}."
    if run.verdict == "imprecise":
        sentence += f" It passes with slack={numbers.format_rounded_up(error_ratio)}."
    return sentence


def _describe_error_ratio(run: KernelRun, error_ratio: float) -> str:
    dtype = run.rounding_dtype or "its type"
    return f"errs {numbers.format_significant(error_ratio, 2)} times as much as rounding in {dtype}"


def _describe_extent(leaf: Leaf | None, config: TensorPrintConfig) -> str:
    """Return a clause that counts the wrong elements, or "" if no single element is wrong."""
    if leaf is None or not leaf.result.mismatches:
        return ""
    mismatches, size = leaf.result.mismatches, leaf.result.actual.size
    elements = text.format_count_of(size, "element", config.thousands_sep)
    if mismatches == size > 1:
        return f", in all {elements}"
    return f", in {text.format_count(mismatches, config.thousands_sep)} of {elements}"


def _format_findings(run: KernelRun, width: int) -> list[Line]:
    """Return the findings. The first that has no label of its own is the "Cause"."""
    lines: list[Line] = []
    default_label = "Cause"
    for finding in run.findings:
        label = finding.label
        if label is None:
            label, default_label = default_label, "Also"
        sentence = _keep_subscripts_whole(text.escape_unprintable(finding.describe()))
        lines += wrap_sentence(f"{label}:", sentence, width, "cause")
    return lines


def _keep_subscripts_whole(sentence: str) -> str:
    """Forbid line breaks between square brackets, so that `a[:, 96:100]` can be pasted."""
    return re.sub(r"\[[^][]*\]", lambda subscript: text.protect_spaces(subscript[0]), sentence)


def _describe_other_outputs(run: KernelRun) -> str:
    """Say which outputs of a failing kernel are right, and which others are wrong."""
    if not run.failing_outputs or not isinstance(run.comparison, Tree):
        return ""
    if len(run.comparison.leaves) < len(run.outputs):
        return ""  # A shape is wrong or an output is missing, so the others were not judged.
    also_wrong = [name for name in run.failing_outputs if name != run.worst_output]
    right = [name for name in run.outputs if name not in run.failing_outputs]
    sentences = []
    if also_wrong:
        sentences.append(f"Also wrong: {text.join_items(also_wrong)}.")
    if right:
        sentences.append(f"Right: {text.join_items(right)}.")
    return " ".join(sentences)


def _describe_sensitivity(run: KernelRun) -> str:
    """Say, for a pass, how small an error would have failed and which outputs were checked."""
    if run.sensitivity is None:
        return ""
    sentences = []
    if run.sensitivity == 0:
        sentences.append("Any error would have failed.")
    elif run.sensitivity < math.inf:
        error = numbers.format_rounded_up(run.sensitivity)
        sentences.append(f"A relative error of {error} would have failed.")
    if len(run.outputs) > 1:
        sentences.append(f"Checked: {text.join_items(run.outputs)}.")
    return " ".join(sentences)


def _describe_exploration(run: KernelRun) -> str:
    """Count the variants of the inputs that `explore` tried."""
    counts = run.explored
    if counts is None:
        return ""
    sentences = []
    if run.verdict == "correct":
        sentences.append(f"It also passes with {_describe_passed_variants(counts)}.")
    if counts.refused:
        sentences.append(
            f"It refused {text.format_count_of(counts.refused, 'variant')} by raising."
        )
    if counts.unsound and run.verdict == "correct":
        sentences.append(
            f"On {text.format_count_of(counts.unsound, 'variant')} the reference was unsound."
        )
    if counts.untried:
        sentences.append(
            f"The calls or the time ran out with {text.format_count(counts.untried)} left."
        )
    return " ".join(sentences)


def _describe_passed_variants(counts: ExploreCounts) -> str:
    return _join_with_and(
        [
            text.format_count_of(count, _VARIANT_NOUNS[family])
            for family, count in counts.passed.items()
        ]
    )


def _describe_untried(run: KernelRun) -> str:
    """Say, for a pass, what was not checked and which option would check it."""
    if run.sensitivity is None:
        return ""
    untried = []
    if run.gradients in _GRADIENT_HINTS:
        untried.append(f"gradients ({_GRADIENT_HINTS[run.gradients]})")
    explored = run.explored.passed if run.explored else ()
    families: list[str] = [family for family in FAMILIES if family not in explored]
    if families:
        option = "sizes=" if families == ["sizes"] and not run.has_sizes else "explore=True"
        untried.append(f"other {_join_with_and(families)} ({option})")
    return f"Not tried: {'; '.join(untried)}." if untried else ""


def _join_with_and(items: list[str]) -> str:
    """Return "a", "a and b", or "a, b and c"."""
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last
