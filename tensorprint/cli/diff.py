"""`tensorprint diff`: compare the tensors in two files or folders."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tensorprint.api.calls import ignore_caller_settings
from tensorprint.api.compare import mismatch_rows
from tensorprint.api.files import write_atomically
from tensorprint.api.paired_tree import PairedTree
from tensorprint.api.results import Comparison, fit_to_terminal
from tensorprint.cli import flags, output, rule_flags
from tensorprint.comparison.names import pair_files, select_tensors
from tensorprint.comparison.options import CompareOptions
from tensorprint.comparison.rules import RelativeL2
from tensorprint.config import TensorPrintConfig
from tensorprint.errors import BadFileError, BadValueError
from tensorprint.formatting import html, text
from tensorprint.reports.comparison import trees
from tensorprint.reports.comparison.records import FLAGS, Leaf, Record
from tensorprint.reports.comparison.verdict import unread_clauses
from tensorprint.sources.readers.files import Archive, Contents
from tensorprint.sources.readers.folders import open_file_or_folder
from tensorprint.sources.readers.unread import find_blocking_items
from tensorprint.sources.suffixes import STANDARD_INPUT


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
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
    """Compare the two paths, write what the flags ask for, and return the status."""
    compare_options = rule_flags.read_compare_options(args)
    if args.html is not None:
        _check_page_path(args.html, args.actual, args.expected)
    config = fit_to_terminal(TensorPrintConfig(**flags.given_options(args)))
    contents = _open_sides(args)
    if args.trace:
        return _compare_traces(args, contents, compare_options, config)

    paired = _pair_tensors(args, contents, compare_options)
    size = sum(tensor_pair.actual.size for tensor_pair in paired.tensor_pairs.values())
    with output.progress_bar(size, enabled=not args.quiet):
        if args.html is not None:
            record = paired.examine(diagnose=True, diagnose_all=True, pictures="always")
        elif args.quiet and paired.proves_close():
            return 0
        else:
            record = paired.examine(diagnose=not (args.quiet or args.list), pictures="never")
    if args.html is not None:
        from tensorprint.reports.page.comparison import write_comparison_page

        _save_page(args, ignore_caller_settings(write_comparison_page)(record, config, FLAGS))
    if args.list:
        output.emit(_list_mismatches(paired, record, config))
    elif args.json:
        _emit_json(Comparison._of(record).to_dict())
    elif not args.quiet:
        report = ignore_caller_settings(trees.report)(record, config, FLAGS, list_passing=True)
        output.emit([output.rendered(report, config)])
    if unread := find_blocking_items(record.unread):
        raise BadFileError(
            f"not compared, and may hold data: {text.join_items(unread, 4)}; --ignore GLOB accepts that"
        )
    return 0 if record.ok else 1


def _open_sides(args: argparse.Namespace) -> list[Contents]:
    if str(args.actual) == str(args.expected) == STANDARD_INPUT:
        raise BadValueError("only one side can be standard input; save the other to a file")
    return [
        open_file_or_folder(args.actual, flags.raw_options(args)),
        open_file_or_folder(args.expected, flags.expected_raw_options(args)),
    ]


def _pair_tensors(
    args: argparse.Namespace, contents: Sequence[Contents], compare_options: CompareOptions
) -> PairedTree:
    """Pair the tensors of the two sides by name, and with --by-value the rest by their values."""
    paths = (args.actual, args.expected)
    if args.by_value and all(isinstance(side, Archive) for side in contents):
        actual, expected = select_tensors(contents, paths, args.rename, args.only, args.ignore)
        return PairedTree.by_value(actual, expected, compare_options)
    match = pair_files(contents, paths, args.rename, args.only, args.ignore)
    return PairedTree.of_paired(match, compare_options)


def _compare_traces(
    args: argparse.Namespace,
    contents: Sequence[Contents],
    compare_options: CompareOptions,
    config: TensorPrintConfig,
) -> int:
    """Compare two recorded runs step by step, for --trace. Write the report; return the status."""
    from tensorprint.harness.traces.compare import compare_traces
    from tensorprint.reports.harness import traces

    paths = (args.actual, args.expected)
    actual, expected = select_tensors(contents, paths, args.rename, args.only, args.ignore)
    noise = args.rel_l2 or 0
    if args.list or compare_options not in (CompareOptions(), CompareOptions(RelativeL2(noise))):
        args.parser.error(
            "--trace finds its own allowance, and of the rules takes only --rel-l2; nor does it --list"
        )
    result = compare_traces(actual, expected, noise=noise)
    if args.html is not None:
        from tensorprint.reports.page.port import write_port_page

        _save_page(args, ignore_caller_settings(write_port_page)(result._run, config, FLAGS))
    if args.json:
        _emit_json(result.to_dict())
    elif not args.quiet:
        output.emit([output.rendered(traces.report(result._run, config, FLAGS), config)])
    return 0 if result.ok else 1


def _emit_json(fields: dict[str, Any]) -> None:
    output.emit([json.dumps(fields, indent=2, allow_nan=False)])


def _save_page(args: argparse.Namespace, body: str) -> None:
    page = html.write_document(f"{args.actual} against {args.expected}", body)
    with write_atomically(args.html) as file:
        file.write(page.encode(errors="replace"))


def _check_page_path(target: Path, *inputs: Path) -> None:
    """Refuse to write the page over an input, or over any file with data that is not a page.

    The second test protects the shards and other files that an input refers to.
    """
    is_input = any(target.resolve() == path.resolve() for path in inputs)
    has_data = target.is_file() and target.stat().st_size > 0
    if is_input or (has_data and target.suffix.lower() not in (".html", ".htm")):
        raise BadValueError(
            f"--html would replace {target}, which is not a page; choose another name"
        )


def _list_mismatches(
    paired: PairedTree, record: Record, config: TensorPrintConfig
) -> Iterator[str]:
    """Yield the text of --list. For two tensors, anything but the rows goes to standard error."""
    if isinstance(record, Leaf):
        tensor_pair = paired.tensor_pairs[None]
        if tensor_pair.dtypes_differ:
            actual, expected = tensor_pair.actual.dtype_name, tensor_pair.expected.dtype_name
            output.note(f"dtype {actual} is not the expected {expected}")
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
            yield f"\n\n{text.escape_unprintable(name)}\n"
            yield from mismatch_rows(paired.tensor_pairs[name], None)
