"""Groups of flags that several subcommands share, and the parsers of their values."""

from __future__ import annotations

import argparse
import functools
import re
from typing import Any

from tensorprint.config import FLOAT_FORMATS, INT_FORMATS, TensorPrintConfig
from tensorprint.sources.bits import Bits
from tensorprint.sources.readers.opening import RawOptions
from tensorprint.sources.suffixes import READERS

FILE_KINDS = f"{', '.join(READERS)}, a raw dump, or text ('-' for standard input)"
_DEFAULTS = TensorPrintConfig()
_TEXT_OPTIONS = {
    "row_prefix": "the start of each row",
    "row_field_sep": "what goes before each cell",
    "row_skip_val": "what stands for skipped columns",
    "matrix_row_skip_val": "what fills the row that stands for skipped rows",
    "nan_str": "the text of NaN",
    "inf_str": "the text of infinity",
    "thousands_sep": "the separator in counts",
}


def integer_list(text: str) -> tuple[int, ...]:
    """Parse a list of integers, written as `2,3`, `2x3`, `2 3`, `[2, 3]` or `(2, 3)`."""
    try:
        return tuple(int(word) for word in re.split(r"[\s,x]+", text.strip("[]() ")) if word)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a list of integers such as '2,3'"
        ) from None


def basic_index(text: str) -> tuple[Any, ...]:
    """Parse an index such as `2, 60:70, ::2`, written as between brackets in Python."""

    def parse_entry(word: str) -> Any:
        if word in ("...", "None"):
            return ... if word == "..." else None
        if ":" not in word:
            return int(word)
        return slice(*(int(end) if end.strip() else None for end in word.split(":")))

    try:
        return tuple(
            parse_entry(word.strip()) for word in text.strip("[] ").removesuffix(",").split(",")
        )
    except (ValueError, TypeError):
        raise argparse.ArgumentTypeError(f"{text!r} is not an index such as '2, 60:70'") from None


def _parse_limit(text: str) -> int | None:
    """Parse a positive count, or "all" or "none" for no limit."""
    if text.lower() in ("all", "none"):
        return None
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not allowed; use 1 or more, or 'all'")
    return int(text)


def add_raw_flags(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    """Add the flags that give the dtype and layout of a raw dump, and return their group."""
    group = parser.add_argument_group("files that do not describe themselves")
    group.add_argument(
        "--dtype",
        help="the type of a raw dump, of text, or of a bf16 or fp8 .npy: bfloat16, FP8, ...",
    )
    group.add_argument(
        "--shape",
        type=integer_list,
        help="the shape of a raw dump or of rows of text: 64,128; one may be -1",
    )
    group.add_argument(
        "--strides", type=integer_list, help="a raw dump's strides in elements (default: row-major)"
    )
    group.add_argument(
        "--offset", type=int, default=0, metavar="BYTES", help="the bytes before its data"
    )
    group.add_argument(
        "--dequantize",
        action="store_true",
        help="join quantised weights to their scales, by their names",
    )
    return group


def raw_options(args: argparse.Namespace) -> RawOptions:
    """Return what the flags of `add_raw_flags` say about a file."""
    bits = None if args.dtype is None else Bits.parse(args.dtype)
    return RawOptions(bits, args.shape, args.strides, args.offset, args.dequantize)


def add_expected_raw_flags(group: argparse._ActionsContainer) -> None:
    """Add the flags that describe EXPECTED where its dtype or layout is not that of ACTUAL."""
    group.add_argument(
        "--expected-dtype", metavar="DTYPE", help="EXPECTED's type, if it is not that of --dtype"
    )
    group.add_argument(
        "--expected-strides",
        type=integer_list,
        metavar="STRIDES",
        help="EXPECTED's strides, if they are not those of --strides",
    )


def expected_raw_options(args: argparse.Namespace) -> RawOptions:
    """Return `raw_options`, overridden by the flags of `add_expected_raw_flags`."""
    options = raw_options(args)
    if args.expected_dtype is not None:
        options = options._replace(bits=Bits.parse(args.expected_dtype))
    if args.expected_strides is not None:
        options = options._replace(strides=args.expected_strides)
    return options


def add_color_flag(parser: argparse._ActionsContainer) -> None:
    """Add `--color`."""
    parser.add_argument(
        "--color",
        choices=("auto", "always", "never"),
        default="auto",
        help="default: on a terminal",
    )


def _parse_axes(text: str) -> list[int | str]:
    """Parse a list of axes, each a number or a name."""
    return [
        int(word) if re.fullmatch(r"-?[0-9]+", word) else word
        for word in text.replace(",", " ").split()
    ]


def add_axis_flags(group: argparse._ActionsContainer) -> None:
    """Add `--dims`, `--plane` and `--tile`."""
    add = functools.partial(group.add_argument, default=argparse.SUPPRESS)
    add("--dims", metavar="NAMES", help="name the axes, as in 'batch,head,q,k'")
    add(
        "--plane",
        type=_parse_axes,
        metavar="AXES",
        help="the axes of the rows and the columns, as in 0,2",
    )
    add("--tile", type=integer_list, metavar="SIZE", help="mark tiles of this size, as in 16,8")


def add_long_report_flag(group: argparse._ActionsContainer) -> None:
    """Add `--long-report` to a command that prints comparison reports."""
    group.add_argument(
        "--long-report",
        action="store_true",
        default=argparse.SUPPRESS,
        help="give every figure of a failure, and not only those that help",
    )


def add_table_flags(parser: argparse.ArgumentParser) -> None:
    """Add a flag for each field of TensorPrintConfig that affects how one tensor is printed."""
    group = parser.add_argument_group("how it is shown")

    def add(field: str, meaning: str, **details: Any) -> None:
        default = getattr(_DEFAULTS, field)
        if default:
            meaning += f" (default: {default!r})"
        group.add_argument(
            f"--{field.replace('_', '-')}", default=argparse.SUPPRESS, help=meaning, **details
        )

    group.add_argument("--all", action="store_true", help="show every element")
    for field, noun in (("col_limit", "columns"), ("row_limit", "rows"), ("slice_limit", "slices")):
        add(field, f"the most {noun} to show, or 'all'", type=_parse_limit, metavar="N")
    add(
        "line_width",
        "show fewer columns to fit, or 'none' (default: the terminal's)",
        type=_parse_limit,
        metavar="N",
    )
    add("float_precision", "digits after the point", type=int, metavar="N")
    add("float_format", "how floats are written", choices=FLOAT_FORMATS)
    add("int_format", "how integers are written", choices=INT_FORMATS)
    add("show_indices", "row and column numbers in the margins", action="store_true")
    add("heatmap", "shade cells by value", action="store_true")
    add_color_flag(group)
    add_axis_flags(group)
    add("signed_nan", "write -nan when the sign bit is set", action=argparse.BooleanOptionalAction)
    for field, meaning in _TEXT_OPTIONS.items():
        add(field, meaning, metavar="TEXT")


def given_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return the print options that were given as flags."""
    return {
        name: value for name, value in vars(args).items() if name in _DEFAULTS.__dataclass_fields__
    }
