"""The record of running two sides, and its report."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, NamedTuple, TypeAlias

from tensorprint.config import TensorPrintConfig
from tensorprint.formatting import text
from tensorprint.formatting.styles import Line, Span, paragraphs
from tensorprint.reports.comparison import trees
from tensorprint.reports.comparison.records import Record, Vocabulary
from tensorprint.reports.harness import specs

_BUFFER_ADVICE = (
    "If it fills an output buffer, wrap it in a function that allocates and returns that."
)


class Raised(NamedTuple):
    side: str
    error: str  # its class
    traceback: tuple[str, ...]


class ChangedInput(NamedTuple):
    side: str
    name: str
    change: Record
    advice: str = _BUFFER_ADVICE


class WroteOutside(NamedTuple):
    side: str
    name: str
    where: Literal["before", "between", "after"]
    distance: int  # in elements
    elements: int


class ReturnedNone(NamedTuple):
    side: str


class Differs(NamedTuple):
    record: Record


class UnfitOutputs(NamedTuple):
    rows: tuple[specs.SpecRow, ...]


class WrongLayout(NamedTuple):
    path: str | None
    found: tuple[int, ...]
    required: tuple[int, ...]


Problem: TypeAlias = (
    Raised | ChangedInput | WroteOutside | ReturnedNone | Differs | UnfitOutputs | WrongLayout
)


class Trial(NamedTuple):
    layout: str  # of the inputs; "" for the reference's trial, and "given" for their own
    problems: tuple[Problem, ...]


class Run(NamedTuple):
    names: tuple[str, str]
    seed: int
    trials: tuple[Trial, ...]
    record: Record | None
    lists_layouts: bool = False
    assumed_sizes: Mapping[str, int] = {}
    unused_inputs: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        return not any(trial.problems for trial in self.trials)


def heading(run: Run, is_ok: bool) -> list[Line]:
    head = [f"{'Passed' if is_ok else 'FAILED'}: {' against '.join(run.names)} (seed {run.seed})"]
    if run.lists_layouts and (
        passed := [t.layout for t in run.trials if t.layout and not t.problems]
    ):
        head.append(f"Layouts that pass: {', '.join(passed)}.")
    if run.assumed_sizes:
        sizes = ", ".join(f"{name}={length}" for name, length in run.assumed_sizes.items())
        head.append(f"Symbolic sizes were taken as {sizes}; --dim or inputs= sets them.")
    if run.unused_inputs:
        head.append(f"Unused inputs: {', '.join(run.unused_inputs)}.")
    return _plain(*head)


def report(run: Run, config: TensorPrintConfig, words: Vocabulary) -> list[Line]:
    sections, is_told = [heading(run, run.ok)], False
    for layout, problems in (trial for trial in run.trials if trial.problems):
        if is_told:  # One layout in full is enough to read.
            sections.append(_plain(f"It also fails with {layout} inputs."))
            continue
        title = _plain(f"With {layout} inputs:") if layout not in ("", "given") else []
        sections += [title + problem_lines(problem, config, words) for problem in problems]
        is_told = bool(layout)
    if run.ok and run.record is not None:
        sections.append(trees.report(run.record, config, words))
    return paragraphs(sections)


def problem_lines(problem: Problem, config: TensorPrintConfig, words: Vocabulary) -> list[Line]:
    match problem:
        case Raised(side, error, traceback):
            return _plain(f"{side} raised {error}:", *traceback)
        case ChangedInput(side, name, change, advice):
            title = (
                f"{side} changed its input {name!r} (actual is after the call, expected before):"
            )
            return [
                *_plain(title),
                *trees.report(change, config, words),
                *(_plain("", advice) if advice else []),
            ]
        case WroteOutside():
            return _plain(f"{problem.side} {stray_write_text(problem)}.")
        case ReturnedNone(side):
            return _plain(f"{side} returned None. {_BUFFER_ADVICE}")
        case Differs(record):
            return trees.report(record, config, words)
        case UnfitOutputs(rows):
            return _plain("The test function's outputs do not fit output_specs:") + specs.report(
                rows
            )
        case WrongLayout(path, found, required):
            which = "The result" if path is None else f"Result {path}"
            return _plain(
                f"{which} has the layout {found}, where result_layout requires {required}."
            )


def stray_write_text(write: WroteOutside) -> str:
    distance = text.count(write.distance)
    places = {
        "before": f"up to {distance} before its start",
        "between": f"in the gaps that its strides leave, the first at offset {distance}",
        "after": f"up to {distance} past its end",
    }
    elements = text.counted(write.elements, "element")
    return f"wrote outside {write.name}: {elements}, {places[write.where]}"


def divergence_lines(path: str, nodes: Mapping[str, str]) -> list[Line]:
    """`nodes` describes the node that makes each output."""
    node = nodes.get(path) or nodes.get(path.rpartition("[")[0], "no node")
    return _plain(f"The first to diverge is {node} (output {path!r}).")


def _plain(*lines: str) -> list[Line]:
    return [[Span(text.escaped(line))] for line in lines]
