"""The record of a kernel's check, and its report."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

from tensorprint.config import TensorPrintConfig
from tensorprint.formatting import numbers, text
from tensorprint.formatting.styles import Line, Role, folded, paragraphs
from tensorprint.reports.comparison import failure, trees
from tensorprint.reports.comparison.records import KEYWORDS, Leaf, Record, Tree
from tensorprint.reports.harness.runs import Problem, Raised, WroteOutside, problem_lines

Verdict: TypeAlias = Literal["correct", "imprecise", "wrong", "undecided"]
GradientStatus: TypeAlias = Literal[
    "checked",
    "turned off",
    "not applicable",
    "not asked for",
    "not required",
    "none from kernel",
    "none from reference",
]
_WHY_NO_GRADIENTS: dict[GradientStatus, str] = {
    "turned off": "grad=False",
    "not asked for": "grad=True",
    "not required": "no input requires grad",
    "none from kernel": "the kernel's output has no grad_fn",
    "none from reference": "the reference's output has no grad_fn",
}
_HEIGHT = 50
_LABELS = {
    "sizes": "Sizes:",
    "trigger": "Trigger:",
    "layout": "Layout:",
    "values": "Values:",
    "precision": "Precision:",
    "region": "Location:",
    "periodic": "Location:",
}
_ROLES: dict[Verdict, Role] = {
    "correct": "good",
    "imprecise": "cause",
    "wrong": "bad",
    "undecided": "cause",
}


class Finding(NamedTuple):
    """What a probe has verified, and the names of the inputs and sizes that it blames."""

    kind: str
    statement: str
    inputs: tuple[str, ...] = ()
    sizes: tuple[str, ...] = ()
    facts: Mapping[str, Any] = {}
    is_rounding: bool = False  # whether it shows the error to be a matter of precision


class Explored(NamedTuple):
    """Counts of the variants that `explore` tried."""

    passed: Mapping[str, int]  # by family
    refused: int  # by the kernel, which raised
    unsound: int  # on which the reference raised, or could not be trusted
    left: int  # when the calls or the time ran out


class KernelRun(NamedTuple):
    name: str
    verdict: Verdict
    ratio: float | None = None  # of the error to its allowance
    slack: float = 1
    sensitivity: float | None = None
    is_exact: bool = False  # whether every value is the reference's own
    dtype: str = ""  # whose rounding the allowance is of
    output: str = ""  # that the report is about
    outputs: tuple[str, ...] = ()
    failing: tuple[str, ...] = ()
    gradients: GradientStatus = "not applicable"
    has_sizes: bool = False
    explored: Explored | None = None
    findings: tuple[Finding, ...] = ()
    remarks: tuple[str, ...] = ()
    problems: tuple[Problem, ...] = ()
    record: Record | None = None  # of the comparison with the reference's widest result

    @property
    def leaf(self) -> Leaf | None:
        return self.record.leaves.get(self.output) if isinstance(self.record, Tree) else self.record


def report(run: KernelRun, config: TensorPrintConfig) -> list[Line]:
    width = failure.report_width(config)
    headline = text.escaped(_headline(run, config))
    lines = folded(f"{run.verdict.capitalize()}:", headline, width, _ROLES[run.verdict])
    has_cause = False
    for finding in run.findings:
        label = "Fit:" if finding.facts.get("fitted") else _LABELS.get(finding.kind)
        if label is None:
            label, has_cause = "Also:" if has_cause else "Cause:", True
        statement = text.escaped(finding.statement.replace(text.FIRM_SPACE, " "))
        unbroken = re.sub(r"\[[^][]*\]", lambda index: text.unbroken(index[0]), statement)
        lines += folded(label, unbroken, width, "cause")
    for remark in filter(None, (_other_outputs(run), *run.remarks, *_coverage(run))):
        lines += folded("", text.escaped(remark), width)
    # A stray write is among the findings, and has no more to show.
    problems = [problem for problem in run.problems if not isinstance(problem, WroteOutside)]
    sections = [lines, *(problem_lines(problem, config, KEYWORDS) for problem in problems)]
    if run.failing and run.leaf is not None:
        room = _HEIGHT - len(paragraphs(sections)) - 1
        # Its causes are among the findings.
        sections.append(failure.report(Leaf(run.leaf.outcome), config, KEYWORDS, room))
    elif run.failing and run.record is not None:
        sections.append(trees.report(run.record, config, KEYWORDS))
    return paragraphs(sections)


def _headline(run: KernelRun, config: TensorPrintConfig) -> str:
    if any(isinstance(problem, Raised) for problem in run.problems) and run.verdict == "wrong":
        return f"{run.name} failed as it ran."
    if run.ratio is None:
        return f"{run.name} could not be judged."
    if run.verdict == "undecided":
        return f"{run.name} cannot be told right or wrong by this reference."
    if run.problems and not run.failing:
        return f"{run.name} gives the right result, but writes where it must not."
    if run.verdict == "correct" and (run.is_exact or not run.ratio):
        return f"{run.name} gives {'exactly ' if run.is_exact else ''}the reference's result."
    name = f"{run.output} of {run.name}" if len(run.outputs) > 1 else run.name
    times = numbers.significant(run.ratio, 2)
    if run.verdict == "correct":
        slack = f", within slack={run.slack}" if run.ratio > 1 else ""
        return f"{run.name} errs {times} times as much as rounding in {run.dtype} may{slack}."
    extent = _extent(run.leaf, config)
    if run.ratio == math.inf:
        return f"{name} differs in a way that no rounding explains{extent}."
    sentence = f"{name} errs {times} times as much as rounding in {run.dtype} explains"
    sentence += f"{extent or ', by its mean'}."
    if run.verdict == "imprecise":
        sentence += f" It passes with slack={numbers.rounded_up(run.ratio)}."
    return sentence


def _extent(leaf: Leaf | None, config: TensorPrintConfig) -> str:
    if leaf is None or not leaf.outcome.mismatches:
        return ""
    wrong, size = leaf.outcome.mismatches, leaf.outcome.actual.size
    elements = text.counted(size, "element", config.thousands_sep)
    if wrong == size > 1:
        return f", in all {elements}"
    return f", in {text.count(wrong, config.thousands_sep)} of {elements}"


def _other_outputs(run: KernelRun) -> str:
    """Which of several outputs are right, for a failure in which each was judged."""
    if (
        not run.failing
        or not isinstance(run.record, Tree)
        or len(run.record.leaves) < len(run.outputs)
    ):
        return ""
    groups = {
        "Also wrong": [name for name in run.failing if name != run.output],
        "Right": [name for name in run.outputs if name not in run.failing],
    }
    return " ".join(f"{title}: {text.listed(names)}." for title, names in groups.items() if names)


def _coverage(run: KernelRun) -> list[str]:
    """What a pass has shown, and what it has not."""
    sentences = []
    if run.sensitivity is not None and 0 < run.sensitivity < math.inf:
        sentences.append(
            f"A relative error of {numbers.rounded_up(run.sensitivity)} would have failed."
        )
    elif run.sensitivity == 0:
        sentences.append("Any error would have failed.")
    if run.sensitivity is not None and len(run.outputs) > 1:
        sentences.append(f"Checked: {text.listed(run.outputs)}.")
    lines = [" ".join(sentences)]
    if run.explored is not None:
        lines.append(_explored_text(run.explored, is_complete=run.verdict == "correct"))
    if run.sensitivity is not None:
        untried = []
        if run.gradients in _WHY_NO_GRADIENTS:
            untried.append(f"gradients ({_WHY_NO_GRADIENTS[run.gradients]})")
        tried = run.explored.passed if run.explored else ()
        if families := [name for name in ("sizes", "layouts", "values") if name not in tried]:
            how = "sizes=" if families == ["sizes"] and not run.has_sizes else "explore=True"
            untried.append(f"other {_in_a_list(families)} ({how})")
        lines.append(f"Not tried: {'; '.join(untried)}." if untried else "")
    return lines


def _explored_text(explored: Explored, *, is_complete: bool) -> str:
    sentences = []
    if is_complete:
        counts = [
            text.counted(count, name[:-1] if name != "values" else "value pattern")
            for name, count in explored.passed.items()
        ]
        sentences.append(f"It also passes with {_in_a_list(counts)}.")
    if explored.refused:
        sentences.append(f"It refused {text.counted(explored.refused, 'variant')} by raising.")
    if explored.unsound and is_complete:
        sentences.append(
            f"On {text.counted(explored.unsound, 'variant')} the reference was unsound."
        )
    if explored.left:
        sentences.append(f"The calls or the time ran out with {text.count(explored.left)} left.")
    return " ".join(sentences)


def _in_a_list(items: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))
