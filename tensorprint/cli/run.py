"""`tensorprint run`."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from tensorprint.api.results import Comparison
from tensorprint.cli import output, rule_flags
from tensorprint.errors import BadValueError
from tensorprint.formatting import text
from tensorprint.harness.onnx_model import OnnxModel
from tensorprint.harness.run import feeds_for, open_model, run_both
from tensorprint.sources.readers.formats import RawOptions, open_path

_SLIGHT = 1e-3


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
    criteria = rule_flags.criteria(args)._replace(equal_nan=True)
    model = open_model(args.model)
    nodes: dict[str, str] = {}
    if args.layers:
        if not isinstance(model, OnnxModel):
            raise BadValueError("--layers is for ONNX models only")
        model, nodes = model.with_every_layer()
    inputs = None if args.inputs is None else open_path(args.inputs, RawOptions())
    feeds, notes = feeds_for(model, inputs, dict(args.dim), args.seed)
    result = run_both(model, model, feeds, notes, criteria, not args.no_optimize, args.seed)
    if result.comparison is None:
        print(result, file=sys.stderr)
        return 2
    verdicts = _divergence(result.comparison, nodes) if nodes and not result.ok else []
    output.emit(["\n\n".join([rule_flags.in_flags(str(result)), *verdicts])])
    return 0 if result.ok else 1


def _divergence(comparison: Comparison, nodes: dict[str, str]) -> list[str]:
    """The first node outside the rule and, if that one may be mere rounding, the first that is not."""

    def named(path: str) -> str:
        node = nodes.get(path) or nodes.get(path.rpartition("[")[0], "no node")
        return text.escaped(f"{node} (output {path!r})")

    failing = {path: leaf for path, leaf in comparison.leaves.items() if not leaf.ok}
    first, gross = (
        next(iter(failing)),
        next((p for p in failing if not _is_slight(failing[p])), None),
    )
    lines = [f"The first to diverge is {named(first)}."]
    if gross is None:
        lines.append(
            f"No tensor is off by over {_SLIGHT:.1%} of its largest value, so it may all be rounding."
        )
    elif gross != first:
        lines.append(
            f"That may be rounding. The first that is off by over {_SLIGHT:.1%} is {named(gross)}."
        )
    return lines


def _is_slight(comparison: Comparison) -> bool:
    assert comparison._leaf is not None
    outcome = comparison._leaf.outcome
    if outcome.hard or outcome.max_abs_error is None or outcome.expected.max is None:
        return False
    return bool(outcome.max_abs_error <= _SLIGHT * max(outcome.expected.max, -outcome.expected.min))
