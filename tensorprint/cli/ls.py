"""`tensorprint ls`."""

from __future__ import annotations

import argparse
from pathlib import Path

from tensorprint.api.summaries import summary_table
from tensorprint.cli import flags, output
from tensorprint.comparison import pairing
from tensorprint.config import TensorPrintConfig
from tensorprint.reports.summaries import tensor_table
from tensorprint.sources.readers.formats import open_path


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
    opener = output.contents_of if args.file.is_dir() else open_path
    contents = opener(args.file, flags.raw_options(args))
    named = contents if isinstance(contents, dict) else {args.file.name: contents}
    sources = pairing.selected(named, globs=())
    if args.stats:
        with output.progress_bar(sum(source.size for source in sources.values())):
            lines = summary_table(sources, config, sizes=True)
    else:
        lines = tensor_table(sources, None, config, sizes=True)
    output.emit([output.rendered(lines, config)])
    return 0
