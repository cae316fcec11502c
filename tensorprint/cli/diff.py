"""`tensorprint diff`."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tensorprint.api.calls import untraced
from tensorprint.api.compare import mismatch_rows
from tensorprint.api.files import written_whole
from tensorprint.api.paired_tree import PairedTree
from tensorprint.api.results import Comparison, fit_to_terminal
from tensorprint.cli import flags, output, rule_flags
from tensorprint.comparison.names import chosen_members, pair_files
from tensorprint.comparison.options import CompareOptions
from tensorprint.comparison.rules import RelativeL2
from tensorprint.config import TensorPrintConfig
from tensorprint.errors import BadFileError, BadValueError
from tensorprint.formatting import html, text
from tensorprint.formatting.styles import Line
from tensorprint.reports.comparison import trees
from tensorprint.reports.comparison.records import FLAGS, Leaf, Record
from tensorprint.reports.comparison.verdict import unread_clauses
from tensorprint.sources.readers.files import Archive, Contents
from tensorprint.sources.readers.folders import contents_of
from tensorprint.sources.readers.unread import obstacles
from tensorprint.sources.suffixes import STANDARD_INPUT


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = """The status is 0 if they are equal within the rule, 1 if they differ, and 2 for trouble.

examples:
  tensorprint diff out.npy ref.npy --atol 1e-3
  tensorprint diff sim.log golden.npy
  tensorprint diff out.bin ref.npy --dtype BF16 --shape 64,128 --ignore-dtype
  tensorprint diff port.safetensors model.pt --rename 'module.=' --only '*.attention.*'"""
    parser.add_argument(
        "actual", type=Path, metavar="ACTUAL", help=f"{flags.FILE_KINDS}; or a folder of them"
    )
    parser.add_argument(
        "expected", type=Path, metavar="EXPECTED", help="the reference, in any of those formats"
    )
    names = parser.add_argument_group("pairing by name (each may be repeated)")
    names.add_argument(
        "--only", action="append", default=[], metavar="GLOB", help="compare only these names"
    )
    names.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="GLOB",
        help="leave out these names, be they tensors or things that cannot be read",
    )
    names.add_argument(
        "--rename",
        action="append",
        default=[],
        metavar="OLD=NEW",
        help="change a prefix of ACTUAL's names, or with stars all of one: '*.gamma=*.weight'",
    )
    ways = parser.add_argument_group("pairing by value").add_mutually_exclusive_group()
    ways.add_argument(
        "--by-value",
        action="store_true",
        help="checkpoints: pair the tensors that names leave over, and allow quantised ones their rounding",
    )
    ways.add_argument(
        "--trace",
        action="store_true",
        help="runs: name the first step that errs by more than rounding; --rel-l2 gives a step's own noise",
    )
    rule_flags.add_rule_flags(parser)
    flags.add_expected_raw_flags(flags.add_raw_flags(parser))
    group = parser.add_argument_group("output")
    form = group.add_mutually_exclusive_group()
    form.add_argument(
        "--list", action="store_true", help="list every mismatch instead of the report"
    )
    form.add_argument(
        "--json", action="store_true", help="write the result as JSON instead of the report"
    )
    form.add_argument("-q", "--quiet", action="store_true", help="give the status alone")
    group.add_argument(
        "--html", type=Path, metavar="FILE", help="also write the report with heatmaps"
    )
    flags.add_color_flag(group)
    flags.add_axis_flags(group)
    flags.add_long_report_flag(group)


def run(args: argparse.Namespace) -> int:
    compare_options = rule_flags.read_compare_options(args)
    if args.html is not None:
        _check_not_an_input(args.html, args.actual, args.expected)
    config = fit_to_terminal(TensorPrintConfig(**flags.given_options(args)))
    opened = (_opened(args), (args.actual, args.expected), args.rename, args.only, args.ignore)
    if args.trace:
        return _run_trace(args, chosen_members(*opened), compare_options, config)
    if args.by_value and all(isinstance(side, Archive) for side in opened[0]):
        actual, expected = chosen_members(*opened)
        prepared = PairedTree.by_value(actual, expected, compare_options)
    else:
        prepared = PairedTree.of_paired(pair_files(*opened), compare_options)
    size = sum(tensor_pair.actual.size for tensor_pair in prepared.tensor_pairs.values())
    with output.progress_bar(size, enabled=not args.quiet):
        if args.quiet and args.html is None and prepared.surely_passes():
            return 0
        if args.html is None:
            record = prepared.examined(diagnose=not (args.quiet or args.list), pictures="never")
        else:
            record = prepared.examined(diagnose=True, diagnose_all=True, pictures="always")
    if args.html is not None:
        from tensorprint.reports.page.comparison import write_comparison_page

        _save_page(args, untraced(write_comparison_page)(record, config, FLAGS))
    comparison = Comparison._of(record)
    if args.list:
        output.emit(_listing(prepared, record, config))
    _write(args, comparison, trees.report(record, config, FLAGS, list_passing=True), config)
    if unread := obstacles(record.unread):
        raise BadFileError(
            f"not compared, and may hold data: {text.listed(unread, 4)}; --ignore GLOB accepts that"
        )
    return 0 if comparison.ok else 1


def _run_trace(
    args: argparse.Namespace,
    sides: Sequence[Contents],
    compare_options: CompareOptions,
    config: TensorPrintConfig,
) -> int:
    from tensorprint.harness.traces.compare import compare_traces
    from tensorprint.reports.harness import traces

    if args.list or (
        compare_options != CompareOptions()
        and compare_options != CompareOptions(RelativeL2(args.rel_l2 or 0))
    ):
        args.parser.error(
            "--trace finds its own allowance, and of the rules takes only --rel-l2; nor does it --list"
        )
    result = compare_traces(sides[0], sides[1], noise=args.rel_l2 or 0)
    if args.html is not None:
        from tensorprint.reports.page.port import write_port_page

        _save_page(args, untraced(write_port_page)(result._run, config, FLAGS))
    _write(args, result, traces.report(result._run, config, FLAGS), config)
    return 0 if result.ok else 1


def _save_page(args: argparse.Namespace, body: str) -> None:
    page = html.write_document(f"{args.actual} against {args.expected}", body)
    with written_whole(args.html) as file:
        file.write(page.encode(errors="replace"))


def _write(
    args: argparse.Namespace, result: Any, report: list[Line], config: TensorPrintConfig
) -> None:
    if args.json:
        output.emit([json.dumps(result.to_dict(), indent=2, allow_nan=False)])
    elif not (args.list or args.quiet):
        output.emit([output.rendered(report, config)])


def _check_not_an_input(target: Path, *inputs: Path) -> None:
    """Nor may it be a shard or other file that an input names, so only a page is ever replaced."""
    is_input = any(target.resolve() == path.resolve() for path in inputs)
    if is_input or (
        target.is_file()
        and target.stat().st_size
        and target.suffix.lower() not in (".html", ".htm")
    ):
        raise BadValueError(
            f"--html would replace {target}, which is not a page; choose another name"
        )


def _opened(args: argparse.Namespace) -> list[Contents]:
    if str(args.actual) == str(args.expected) == STANDARD_INPUT:
        raise BadValueError("only one side can be standard input; save the other to a file")
    return [
        contents_of(args.actual, flags.raw_options(args)),
        contents_of(args.expected, flags.expected_raw_options(args)),
    ]


def _listing(prepared: PairedTree, record: Record, config: TensorPrintConfig) -> Iterator[str]:
    if isinstance(record, Leaf):
        tensor_pair = prepared.tensor_pairs[None]
        if tensor_pair.dtypes_differ:
            output.note(
                f"dtype {tensor_pair.actual.dtype_name} is not the expected {tensor_pair.expected.dtype_name}"
            )
        for remark in (*tensor_pair.label_faults, *unread_clauses(record.unread)):
            output.note(remark)
        if tensor_pair.shapes_differ:
            yield output.rendered(trees.report(record, config, FLAGS), config)
        else:
            yield from mismatch_rows(tensor_pair, None)
        return
    yield output.rendered(trees.list_failures(record, config, FLAGS), config)
    for name, leaf in record.leaves.items():
        if leaf.result.first_mismatches:
            yield f"\n\n{text.escaped(name)}\n"
            yield from mismatch_rows(prepared.tensor_pairs[name], None)
