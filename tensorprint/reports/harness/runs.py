"""The record and the report of `run_and_compare` and `run_model`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from tensorprint.config import TensorPrintConfig
from tensorprint.formatting.styles import Line, join_paragraphs
from tensorprint.reports.comparison import trees
from tensorprint.reports.comparison.records import Record, Vocabulary
from tensorprint.reports.harness.problems import Problem, format_problem, format_sentence

# Values of `Trial.layout` that are not among the layouts of `layouts="all"`.
REFERENCE_CALL = ""
GIVEN_LAYOUT = "given"
REORDERED_LAYOUT = "reordered"


class Trial(NamedTuple):
    """What went wrong in the call of the reference, or in one call of the test function."""

    layout: str  # the memory layout of the inputs
    problems: tuple[Problem, ...]
    axis_orders: Mapping[str, tuple[int, ...]] = {}  # by input, for REORDERED_LAYOUT

    def describe_layout(self) -> str:
        if self.layout != REORDERED_LAYOUT:
            return self.layout
        orders = (f"{name} in axis order {order}" for name, order in self.axis_orders.items())
        return f"reordered ({', '.join(orders)})"


class Run(NamedTuple):
    """The outcome of running a test function and its reference on the same inputs."""

    names: tuple[str, str]  # of the test function and of the reference
    seed: int
    trials: tuple[Trial, ...]
    record: Record | None  # the first failing comparison, or else a passing one
    lists_layouts: bool = False  # True if the report names the layouts that pass.
    assumed_sizes: Mapping[str, int] = {}  # of a model's symbolic axes that the user did not set
    unused_inputs: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        return not any(trial.problems for trial in self.trials)


def report(run: Run, config: TensorPrintConfig, words: Vocabulary) -> list[Line]:
    """Return the whole report. Only the first failing layout is shown in full."""
    sections = [heading(run, run.ok, config)]
    has_shown_layout = False
    for trial in run.trials:
        if not trial.problems:
            continue
        layout = trial.describe_layout()
        if has_shown_layout:
            sections.append(format_sentence(f"It also fails with {layout} inputs.", config))
            continue
        problems = join_paragraphs(
            format_problem(problem, config, words) for problem in trial.problems
        )
        if trial.layout not in (REFERENCE_CALL, GIVEN_LAYOUT):
            problems = format_sentence(f"With {layout} inputs:", config) + problems
        sections.append(problems)
        has_shown_layout = trial.layout != REFERENCE_CALL
    if run.ok and run.record is not None:
        sections.append(trees.report(run.record, config, words))
    return join_paragraphs(sections)


def heading(run: Run, is_ok: bool, config: TensorPrintConfig | None = None) -> list[Line]:
    """Return the lines that open the report: the verdict, and what was assumed to reach it."""
    verdict = "Passed" if is_ok else "FAILED"
    sentences = [f"{verdict}: {' against '.join(run.names)} (seed {run.seed})"]
    passing_layouts = [
        trial.layout
        for trial in run.trials
        if trial.layout != REFERENCE_CALL and not trial.problems
    ]
    if run.lists_layouts and passing_layouts:
        sentences.append(f"Layouts that pass: {', '.join(passing_layouts)}.")
    if run.assumed_sizes:
        sizes = ", ".join(f"{name}={length}" for name, length in run.assumed_sizes.items())
        sentences.append(f"Symbolic sizes were taken as {sizes}; --dim or inputs= sets them.")
    if run.unused_inputs:
        sentences.append(f"Unused inputs: {', '.join(run.unused_inputs)}.")
    config = config or TensorPrintConfig()
    return [line for sentence in sentences for line in format_sentence(sentence, config)]


def divergence_lines(
    path: str, nodes: Mapping[str, str], config: TensorPrintConfig | None = None
) -> list[Line]:
    """Name the graph node that produced the first wrong tensor. `nodes` is keyed by output name."""
    sequence_name = path.rpartition("[")[0]  # The path of a sequence's element ends in an index.
    node = nodes.get(path) or nodes.get(sequence_name, "no node")
    sentence = f"The first to diverge is {node} (output {path!r})."
    return format_sentence(sentence, config or TensorPrintConfig())


def describe_node(number: int, node_count: int, op_type: str, name: str) -> str:
    """Return a phrase such as "node 3 of 10, Add residual". The name may be empty."""
    return f"node {number} of {node_count}, {op_type} {name}".rstrip()


def describe_backend(backend: str, is_optimized: bool) -> str:
    """Return the backend's name as it stands before "against" in the heading."""
    return backend if is_optimized else f"{backend}, unoptimised,"
