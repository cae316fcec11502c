"""`tensorprint ls`."""

from __future__ import annotations

import argparse
from pathlib import Path

from tensorprint.api.summaries import summary_table
from tensorprint.cli import flags, output
from tensorprint.config import TensorPrintConfig
from tensorprint.formatting.styles import folded
from tensorprint.reports.comparison.failure import WIDTH
from tensorprint.reports.comparison.verdict import unread_clauses
from tensorprint.reports.show.summaries import tensor_table
from tensorprint.sources.readers.files import Archive
from tensorprint.sources.readers.folders import contents_of


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", type=Path, metavar="FILE", help=f"{flags.FILE_KINDS}; or a folder of them"
    )
    parser.add_argument(
        "--stats", action="store_true", help="read the values too, and summarise them"
    )
    flags.add_color_flag(parser)
    flags.add_raw_flags(parser)


def run(args: argparse.Namespace) -> int:
    config = TensorPrintConfig(color=args.color, line_width=output.terminal_width())
    contents = contents_of(args.file, flags.raw_options(args), strict=True)
    sources = contents.in_order() if isinstance(contents, Archive) else {args.file.name: contents}
    if args.stats:
        with output.progress_bar(sum(source.size for source in sources.values())):
            lines = summary_table(sources, config, sizes=True)
    else:
        lines = tensor_table(sources, None, config, sizes=True)
    for clause in unread_clauses(contents.unread, "Not read"):
        lines += folded("", clause, config.line_width or WIDTH)
    output.emit([output.rendered(lines, config)])
    return 0
