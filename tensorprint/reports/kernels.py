"""The record of a kernel's check, and its report."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

from tensorprint.config import TensorPrintConfig
from tensorprint.formatting import numbers, text
from tensorprint.formatting.styles import Line, Role, folded, paragraphs
from tensorprint.reports import failure, trees
from tensorprint.reports.records import KEYWORDS, Leaf, Record, Tree
from tensorprint.reports.runs import Problem, problem_lines

Verdict: TypeAlias = Literal["correct", "imprecise", "wrong", "undecided"]
_HEIGHT = 50
_LABELS = {
    "sizes": "Sizes:",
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


class Probed(NamedTuple):
    """What a probe has verified, and the names of the inputs and sizes that it blames."""

    kind: str
    statement: str
    inputs: tuple[str, ...] = ()
    sizes: tuple[str, ...] = ()
    facts: Mapping[str, Any] = {}
    is_rounding: bool = False  # whether it shows the error to be a matter of precision


class KernelRun(NamedTuple):
    name: str
    verdict: Verdict
    ratio: float | None = None  # of the error to its allowance
    slack: float = 1
    dtype: str = ""  # whose rounding the allowance is of
    output: str | None = None  # that fares worst, if there are several
    beyond: int = 0  # of its elements
    size: int = 0
    has_ties: bool = False
    findings: tuple[Probed, ...] = ()
    remarks: tuple[str, ...] = ()
    problems: tuple[Problem, ...] = ()
    record: Record | None = None  # of the comparison with the reference's widest result


def report(run: KernelRun, config: TensorPrintConfig) -> list[Line]:
    width = failure.report_width(config)
    lines = folded(
        f"{run.verdict.capitalize()}:",
        text.escaped(_headline(run, config)),
        width,
        _ROLES[run.verdict],
    )
    has_cause = False
    for finding in run.findings:
        label = _LABELS.get(finding.kind, "Also:" if has_cause else "Cause:")
        has_cause |= finding.kind not in _LABELS
        statement = text.escaped(finding.statement.replace(text.FIRM_SPACE, " "))
        lines += folded(
            label,
            re.sub(r"\[[^][]*\]", lambda index: text.unbroken(index[0]), statement),
            width,
            "cause",
        )
    for remark in run.remarks:
        lines += folded("", text.escaped(remark), width)
    sections = [lines, *(problem_lines(problem, config, KEYWORDS) for problem in run.problems)]
    record = run.record
    if isinstance(record, Tree):
        record = record.leaves.get(run.output or "", record)
    if record is not None and run.verdict != "correct":
        room = _HEIGHT - len(paragraphs(sections)) - 1
        # Its causes are among the findings.
        sections.append(
            failure.report(Leaf(record.outcome), config, KEYWORDS, room)
            if isinstance(record, Leaf)
            else trees.report(record, config, KEYWORDS)
        )
    return paragraphs(sections)


def _headline(run: KernelRun, config: TensorPrintConfig) -> str:
    name = run.name if run.output is None else f"{run.output} of {run.name}"
    if run.ratio is None:
        return (
            f"{name} could not be judged."
            if run.verdict == "undecided"
            else f"{name} failed as it ran."
        )
    elements = text.counted(run.size, "element", config.thousands_sep)
    extent = f"{text.count(run.beyond, config.thousands_sep)} of {elements}"
    extent = f"all {elements}" if run.beyond == run.size > 1 else extent
    if run.verdict == "undecided":
        return f"{name} cannot be told right or wrong by this reference."
    if not run.ratio:
        return f"{name} gives {'exactly ' * (not run.has_ties)}the reference's result."
    if run.ratio == math.inf:
        return (
            f"{name} differs in a way that no rounding explains"
            + f", in {extent}" * bool(run.beyond)
            + "."
        )
    times = numbers.significant(run.ratio, 2)
    if run.verdict == "correct":
        slack = f", within slack={run.slack}" * (run.ratio > 1)
        return f"{name} errs {times} times as much as rounding in {run.dtype} may{slack}."
    sentence = f"{name} errs {times} times as much as rounding in {run.dtype} explains"
    sentence += f", in {extent}." if run.beyond else ", by its mean."
    return sentence + f" It passes with slack={numbers.rounded_up(run.ratio)}." * (
        run.verdict == "imprecise"
    )
