"""`tensorprint diff`."""

from __future__ import annotations

import argparse
import json
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tensorprint import trees
from tensorprint.api.compare import compare_by, mismatch_rows, screened
from tensorprint.api.files import written_whole
from tensorprint.api.results import Comparison
from tensorprint.cli import flags, output, pairing, rule_flags
from tensorprint.comparison.criteria import Criteria, prepare
from tensorprint.config import TensorPrintConfig
from tensorprint.dtypes import parse_dtype
from tensorprint.errors import BadValueError, did_you_mean
from tensorprint.formatting import html, text
from tensorprint.reports.failure import WIDTH
from tensorprint.sources.readers.files import Contents
from tensorprint.sources.resolve import is_tensor


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = """The status is 0 if they are equal within the rule, 1 if they differ, and 2 for trouble.

examples:
  tensorprint diff out.npy ref.npy --atol 1e-3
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
        "--rename",
        action="append",
        default=[],
        metavar="OLD=NEW",
        help="change a prefix of ACTUAL's names, or with stars all of one: '*.gamma=*.weight'",
    )
    rule_flags.add_rule_flags(parser)
    flags.add_raw_flags(parser).add_argument(
        "--expected-dtype", metavar="DTYPE", help="EXPECTED's type, if it is not that of --dtype"
    )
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


def run(args: argparse.Namespace) -> int:
    criteria = rule_flags.criteria(args)
    if args.html is not None:
        _check_not_an_input(args.html, args.actual, args.expected)
    actual, expected = _sides(args)
    leaves = trees.pair(actual, expected, is_tensor).leaves
    with output.progress_bar(sum(left.size for left, _ in leaves.values()), enabled=not args.quiet):
        if args.quiet and args.html is None and screened(actual, expected, criteria):
            return 0
        comparison = compare_by(
            actual,
            expected,
            criteria,
            diagnose=args.html is not None or not (args.quiet or args.list),
        )
    if args.html is not None:
        page = html.page(f"{args.actual} against {args.expected}", comparison.to_html())
        with written_whole(args.html) as file:
            file.write(page.encode(errors="replace"))
    if args.json:
        output.emit([json.dumps(comparison.to_dict(), indent=2, allow_nan=False)])
    elif args.list:
        output.emit(_listing(actual, expected, criteria, comparison))
    elif not args.quiet:
        output.emit([_report(comparison, args.color)])
    return 0 if comparison.ok else 1


def _report(comparison: Comparison, color: Any) -> str:
    config = TensorPrintConfig(color=color, line_width=min(output.terminal_width() or WIDTH, WIDTH))
    report = rule_flags.in_flags(
        output.rendered(comparison._lines(config, list_passing=True), config)
    )
    rename = pairing.likely_rename(comparison.only_in_actual, comparison.only_in_expected)
    if rename is not None:
        report += f"\n\nMore names would pair up with --rename {text.escaped(shlex.quote(rename))}"
    return report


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


def _sides(args: argparse.Namespace) -> tuple[Contents, Contents]:
    options = flags.raw_options(args)
    actual = pairing.contents_of(args.actual, options)
    if args.expected_dtype is not None:
        options = options._replace(dtype=parse_dtype(args.expected_dtype))
    expected = pairing.contents_of(args.expected, options)
    if isinstance(actual, dict):
        actual = pairing.renamed(actual, args.rename)
    known = {name: None for side in (actual, expected) if isinstance(side, dict) for name in side}
    for glob in args.only:  # A misspelt one must not pass by comparing less.
        if not any(pairing.fits(name, glob) for name in known):
            raise BadValueError(f"no tensor fits --only {glob!r}{did_you_mean(glob, known)}")
    actual, expected = (
        pairing.selected(side, args.only) if isinstance(side, dict) else side
        for side in (actual, expected)
    )
    if isinstance(actual, dict) and isinstance(expected, dict):
        if not actual and not expected:
            raise BadValueError("neither side holds a tensor")
        are_named = all(pairing.unwrapped(side) is side for side in (actual, expected))
        if are_named or len(actual) != 1 or len(expected) != 1:
            return actual, expected
    return _lone(actual, args.actual), _lone(expected, args.expected)


def _lone(contents: Contents, path: Path) -> Contents:
    if isinstance(contents, dict) and len(contents) != 1:
        raise BadValueError(
            f"{path} gives {text.counted(len(contents), 'tensor')} and the other side one;"
            " pick one with --only NAME"
        )
    return next(iter(contents.values())) if isinstance(contents, dict) else contents


def _listing(
    actual: Contents, expected: Contents, criteria: Criteria, comparison: Comparison
) -> Iterator[str]:
    if not isinstance(actual, dict) or not isinstance(expected, dict):
        job = prepare(actual, expected, criteria)
        if job.dtypes_differ:
            output.note(
                f"dtype {job.actual.dtype_name} is not the expected {job.expected.dtype_name}"
            )
        yield from [str(comparison)] if job.shapes_differ else mismatch_rows(job, None)
        return
    yield str(comparison).partition("\n\n")[0]
    for name, leaf in comparison.leaves.items():
        if leaf.first is not None:
            yield f"\n\n{text.escaped(name)}\n"
            yield from mismatch_rows(prepare(actual[name], expected[name], criteria), None)
