"""`tensorprint run`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from tensorprint import trees
from tensorprint.cli import output, rule_flags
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
        type=_dim,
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
    rule_flags.add_rule_flags(parser)


def _dim(word: str) -> tuple[str, int]:
    name, _, length = word.rpartition("=")
    if not name or not length.isdecimal():
        raise argparse.ArgumentTypeError(f"{word!r} is not a name and a length, such as batch=2")
    return name, int(length)


def run(args: argparse.Namespace) -> int:
    compare_options = rule_flags.read_compare_options(args)._replace(equal_nan=True)
    model = open_model(args.model)
    nodes: dict[str, str] = {}
    if args.layers:
        if not isinstance(model, OnnxModel):
            raise BadValueError("--layers is for ONNX models only")
        model, nodes = model.with_every_layer()
    inputs = None if args.inputs is None else open_path(args.inputs, RawOptions())
    feeds = make_feeds(model, inputs, dict(args.dim), args.seed)
    has_rule = compare_options.rule is not None or bool(compare_options.outliers)
    if nodes and not has_rule and (status := _judge_layers(model, feeds, nodes, args)) is not None:
        return status
    result = run_both(model, model, feeds, compare_options, not args.no_optimize, args.seed)
    report = runs.report(result._run, TensorPrintConfig(), FLAGS)
    if result.comparison is None:
        print(styles.to_text(report, color=False), file=sys.stderr)
        return 2
    failing = (path for path, leaf in result.comparison.leaves.items() if not leaf.ok)
    if nodes and (first := next(failing, None)) is not None:
        report = styles.paragraphs([report, runs.divergence_lines(first, nodes)])
    output.emit([styles.to_text(report, color=False)])
    return 0 if result.ok else 1


def _judge_layers(
    model: Model, feeds: Feeds, nodes: Mapping[str, str], args: argparse.Namespace
) -> int | None:
    """As two traces are judged. None if the outputs differ in structure, which a plain run reports."""
    sides, config = make_model_sides(model, model, not args.no_optimize), TensorPrintConfig()
    outputs, problems = zip(*(side.call(feeds.values) for side in sides), strict=True)
    names = name_model_sides(model, model, not args.no_optimize)
    run = Run(
        names,
        args.seed,
        (Trial("", tuple(problems[0] + problems[1])),),
        None,
        False,
        feeds.assumed_sizes,
        feeds.unused,
    )
    if not run.ok:
        print(styles.to_text(runs.report(run, config, FLAGS), color=False), file=sys.stderr)
        return 2
    shapes = [
        {n: np.shape(x) for n, x in trees.leaves(side, is_tensor).items()} for side in outputs
    ]
    if shapes[0] != shapes[1]:
        return None
    layers = compare_traces(*outputs)._run
    sections = [
        runs.heading(run, layers.ok),
        [[Span(f"{text.counted(len(outputs[0]), 'tensor')} compared.")]],
        traces.report(layers, config, FLAGS),
    ]
    sections += [runs.divergence_lines(layers.culprit.step.name, nodes)] if layers.culprit else []
    output.emit([styles.to_text(styles.paragraphs(sections), color=False)])
    return 0 if layers.ok else 1
