"""`tensorprint ls`: list the tensors in a file or a folder."""

from __future__ import annotations

import argparse
from pathlib import Path

from tensorprint.api.summaries import summarize_row
from tensorprint.cli import flags, output
from tensorprint.config import TensorPrintConfig
from tensorprint.formatting.styles import wrap_sentence
from tensorprint.reports.comparison.failure import WIDTH
from tensorprint.reports.comparison.verdict import unread_clauses
from tensorprint.reports.show.tensor_table import TensorRow, format_listing
from tensorprint.sources.readers.files import Archive
from tensorprint.sources.readers.folders import open_file_or_folder


def configure(parser: argparse.ArgumentParser) -> None:
    """Add this subcommand's arguments and help to `parser`."""
    parser.add_argument(
        "file", type=Path, metavar="FILE", help=f"{flags.FILE_KINDS}; or a folder of them"
    )
    parser.add_argument(
        "--stats", action="store_true", help="read the values too, and summarise them"
    )
    flags.add_color_flag(parser)
    flags.add_raw_flags(parser)


def run(args: argparse.Namespace) -> int:
    """Print the table of tensors, and return the exit status."""
    config = TensorPrintConfig(color=args.color, line_width=output.terminal_width())
    contents = open_file_or_folder(args.file, flags.raw_options(args), strict=True)
    sources = contents.in_order() if isinstance(contents, Archive) else {args.file.name: contents}
    if args.stats:
        with output.progress_bar(sum(source.size for source in sources.values())):
            rows = [summarize_row(name, source) for name, source in sources.items()]
    else:
        rows = [TensorRow(name, source) for name, source in sources.items()]
    lines = format_listing(rows, config, sizes=True)
    for clause in unread_clauses(contents.unread, "Not read"):
        lines += wrap_sentence("", clause, config.line_width or WIDTH)
    output.emit([output.rendered(lines, config)])
    return 0
