"""`tensorprint ls`."""

from __future__ import annotations

import argparse
from pathlib import Path

from tensorprint.api.summaries import summary_table
from tensorprint.cli import flags, output
from tensorprint.config import TensorPrintConfig
from tensorprint.reports.summaries import tensor_table
from tensorprint.sources.readers.formats import open_path
from tensorprint.trees import natural_key


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help=flags.FILE_KINDS)
    parser.add_argument(
        "--stats", action="store_true", help="read the values too, and summarise them"
    )
    flags.add_color_flag(parser)
    flags.add_raw_flags(parser)


def run(args: argparse.Namespace) -> int:
    config = TensorPrintConfig(color=args.color)
    contents = open_path(args.file, flags.raw_options(args))
    named = contents if isinstance(contents, dict) else {args.file.name: contents}
    sources = {name: named[name] for name in sorted(named, key=natural_key)}
    if args.stats:
        with output.progress_bar(sum(source.size for source in sources.values())):
            lines = summary_table(sources, config, sizes=True)
    else:
        lines = tensor_table(sources, None, config, sizes=True)
    output.emit_lines(lines, config)
    return 0
