"""`tensorprint show`: print one tensor from a file."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from tensorprint.api.loading import LoadedArchive
from tensorprint.cli import flags, output
from tensorprint.config import TensorPrintConfig
from tensorprint.errors import BadValueError
from tensorprint.formatting.descriptor import describe_layout
from tensorprint.formatting.styles import wants_color
from tensorprint.formatting.table import Table, write_table_text
from tensorprint.formatting.text import format_count_of
from tensorprint.reports.show.options import LIMITS, ShowOptions
from tensorprint.sources.base import Source
from tensorprint.sources.readers.folders import open_file_or_folder
from tensorprint.sources.resolve import as_source


def configure(parser: argparse.ArgumentParser) -> None:
    """Add this subcommand's arguments and help to `parser`."""
    parser.epilog = """examples:
  tensorprint show out.npy --at '2, 60:70'
  tensorprint show bf16_weights.npy --dtype bfloat16 --heatmap
  tensorprint show model.safetensors encoder.layer.0.output.dense.weight
  tensorprint show dump.bin --dtype FP16 --shape 64,128 --strides 136,1
  ./sim | tensorprint show - --brief"""
    parser.add_argument("file", type=Path, metavar="FILE", help=flags.FILE_KINDS)
    parser.add_argument("name", nargs="?", metavar="NAME", help="which tensor of an archive")
    window = parser.add_mutually_exclusive_group()
    window.add_argument(
        "--at", type=flags.basic_index, metavar="INDEX", help="a window, such as '2, 60:70'"
    )
    window.add_argument(
        "--around", type=flags.integer_list, metavar="INDEX", help="centre on one element"
    )
    window.add_argument(
        "--descriptor", action="store_true", help="print the layout instead of the values"
    )
    parser.add_argument(
        "--brief",
        action="store_true",
        help="one screen: statistics, what is odd, and a window, as tp.show gives",
    )
    # For gdb, whose files have no telling name.
    parser.add_argument("--title", help=argparse.SUPPRESS)
    flags.add_raw_flags(parser)
    flags.add_table_flags(parser)


def run(args: argparse.Namespace) -> int:
    """Print the tensor, and return the exit status."""
    options = flags.given_options(args)
    given = [*options, *LIMITS] if args.all else list(options)
    wants_every_column = options["col_limit"] is None if "col_limit" in options else args.all
    if not wants_every_column:
        options.setdefault("line_width", output.terminal_width())
    config = TensorPrintConfig.unlimited(**options) if args.all else TensorPrintConfig(**options)
    name, source = _open_tensor(args)
    name = args.title or name
    if args.descriptor:
        output.emit([describe_layout(name, source, config, source.device)])
    elif args.brief:
        # Imported here, so that a plain table starts sooner.
        from tensorprint.api.show import format_for
        from tensorprint.reports.show.objects import NamedValue

        show_options = ShowOptions(args.at, args.around, given=given)
        output.emit([format_for(sys.stdout, [NamedValue(name, source)], config, show_options)])
    else:
        table = Table(name, source, config, args.at, args.around)
        output.emit(write_table_text(table, wants_color(config, sys.stdout)))
    return 0


def _open_tensor(args: argparse.Namespace) -> tuple[str, Source]:
    """Return the name and the tensor that FILE and NAME choose."""
    contents = open_file_or_folder(args.file, flags.raw_options(args), strict=True)
    if not isinstance(contents, dict):
        if args.name is not None:
            raise BadValueError(
                f"{args.file} holds one unnamed tensor; leave out the name {args.name!r}"
            )
        return args.file.name, contents
    if contents.sole_model and args.name not in contents:
        contents = contents.sole_model
    if args.name is None and len(contents) != 1:
        example = f", such as {next(iter(contents))!r}" if contents else ""
        holder = f"the folder {args.file}" if args.file.is_dir() else args.file
        raise BadValueError(
            f"{holder} holds {format_count_of(len(contents), 'tensor')}; name one{example}"
            " ('tensorprint ls' lists them)"
        )
    name = next(iter(contents)) if args.name is None else args.name
    return name, as_source(LoadedArchive(args.file, contents)[name])
