"""`tensorprint run`: run a model on a backend and on a reference, and compare the outputs."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from tensorprint import trees
from tensorprint.api.results import fit_to_terminal
from tensorprint.cli import flags, output, rule_flags
from tensorprint.config import TensorPrintConfig
from tensorprint.errors import BadValueError
from tensorprint.formatting import styles, text
from tensorprint.formatting.styles import Span
from tensorprint.harness.model import Model
from tensorprint.harness.onnx_model import OnnxModel
from tensorprint.harness.run import (
    Feeds,
    make_feeds,
    make_model_sides,
    name_model_sides,
    open_model,
    run_both,
)
from tensorprint.harness.traces.compare import compare_traces
from tensorprint.reports.comparison.records import FLAGS
from tensorprint.reports.harness import runs, traces
from tensorprint.reports.harness.runs import Run, Trial
from tensorprint.sources.readers.opening import RawOptions, open_path
from tensorprint.sources.resolve import is_tensor


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = """ONNX runs on ONNX Runtime and onnx's reference evaluator;
StableHLO on XLA and its interpreter.

The status is 0 if they agree, 1 if they differ, and 2 for trouble. NaN equals NaN."""
    parser.add_argument(
        "model", type=Path, metavar="MODEL", help="an .onnx file, or StableHLO text in .mlir"
    )
    parser.add_argument(
        "--dim",
        type=_parse_dim,
        action="append",
        default=[],
        metavar="NAME=N",
        help="a symbolic size (default: 2)",
    )
    parser.add_argument(
        "--inputs",
        type=Path,
        metavar="FILE",
        help="tensors by name, such as an .npz (default: made up)",
    )
    parser.add_argument("--seed", type=int, default=0, help="for the made-up inputs (default: 0)")
    parser.add_argument(
        "--no-optimize", action="store_true", help="turn the backend's optimisation passes off"
    )
    parser.add_argument(
        "--layers", action="store_true", help="ONNX: compare every intermediate tensor"
    )
    flags.add_long_report_flag(parser)
    rule_flags.add_rule_flags(parser)


def _parse_dim(word: str) -> tuple[str, int]:
    name, _, length = word.rpartition("=")
    if not name or not length.isdecimal():
        raise argparse.ArgumentTypeError(f"{word!r} is not a name and a length, such as batch=2")
    return name, int(length)


def run(args: argparse.Namespace) -> int:
    """Run the model on its backend and on its reference, write the report, and return the status."""
    compare_options = rule_flags.read_compare_options(args)._replace(equal_nan=True)
    config = fit_to_terminal(TensorPrintConfig(**flags.given_options(args)))
    model = open_model(args.model)
    nodes: dict[str, str] = {}  # the node that produces each tensor, with --layers
    if args.layers:
        if not isinstance(model, OnnxModel):
            raise BadValueError("--layers is for ONNX models only")
        model, nodes = model.with_every_layer()
    inputs = None if args.inputs is None else open_path(args.inputs, RawOptions())
    feeds = make_feeds(model, inputs, dict(args.dim), args.seed)
    has_rule = compare_options.rule is not None or bool(compare_options.outliers)
    if nodes and not has_rule:
        status = _compare_layers_as_traces(model, feeds, nodes, args, config)
        if status is not None:
            return status

    result = run_both(model, model, feeds, compare_options, not args.no_optimize, args.seed)
    report = runs.report(result._run, config, FLAGS)
    if result.comparison is None:
        print(styles.to_text(report, color=False), file=sys.stderr)
        return 2
    failing = [path for path, leaf in result.comparison.leaves.items() if not leaf.ok]
    if nodes and failing:
        report = styles.join_paragraphs([report, runs.divergence_lines(failing[0], nodes, config)])
    output.emit([styles.to_text(report, color=False)])
    return 0 if result.ok else 1


def _compare_layers_as_traces(
    model: Model,
    feeds: Feeds,
    nodes: Mapping[str, str],
    args: argparse.Namespace,
    config: TensorPrintConfig,
) -> int | None:
    """Find the first layer that errs by more than rounding, write the report, and return the status.

    Return None if the two runs give tensors of different names or shapes. A plain run reports that.
    """
    is_optimized = not args.no_optimize
    backend, reference = make_model_sides(model, model, is_optimized)
    actual, backend_problems = backend.call(feeds.values)
    expected, reference_problems = reference.call(feeds.values)
    run = Run(
        names=name_model_sides(model, model, is_optimized),
        seed=args.seed,
        trials=(Trial("", (*backend_problems, *reference_problems)),),
        record=None,
        assumed_sizes=feeds.assumed_sizes,
        unused_inputs=feeds.unused,
    )
    if not run.ok:
        print(styles.to_text(runs.report(run, config, FLAGS), color=False), file=sys.stderr)
        return 2
    if _collect_shapes(actual) != _collect_shapes(expected):
        return None
    layers = compare_traces(actual, expected)._run
    sections = [
        runs.heading(run, layers.ok, config),
        [[Span(f"{text.format_count_of(len(actual), 'tensor')} compared.")]],
        traces.report(layers, config, FLAGS),
    ]
    if layers.culprit:
        sections.append(runs.divergence_lines(layers.culprit.step.name, nodes, config))
    output.emit([styles.to_text(styles.join_paragraphs(sections), color=False)])
    return 0 if layers.ok else 1


def _collect_shapes(outputs: object) -> dict[str, tuple[int, ...]]:
    return {name: np.shape(tensor) for name, tensor in trees.leaves(outputs, is_tensor).items()}
