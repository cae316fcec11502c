"""The entry point: parses the command line, and turns an error into one line and a status."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from tensorprint import __version__
from tensorprint.errors import TensorPrintError, did_you_mean

TROUBLE = 2  # The status for an error. 1 means that the tensors differ.
_INTERRUPTED = 130  # as shells report Ctrl-C
_COMMANDS = {
    "show": "print a tensor from a file",
    "ls": "list the tensors in a file",
    "diff": "compare two files or folders, and say where, by how much and why they differ",
    "check": "check a result against a TOSA reference",
    "run": "run an ONNX or StableHLO model two ways and compare",
    "gdb": "print the path of the script that adds 'tp' and 'tp-diff' to gdb",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(TROUBLE, f"{self.prog}: error: {_escape(message)} (see '{self.prog} --help')\n")


class _PrintVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *arguments: Any, **keywords: Any) -> None:
        from tensorprint.reduce import native  # Only now, so that --help need not load NumPy.

        if native.instruction_set:
            print(f"tensorprint {__version__} (compiled core, {native.instruction_set})")
        else:
            print(f"tensorprint {__version__} (no compiled core: NumPy does the arithmetic)")
        parser.exit()


def _build_parser(chosen: str | None) -> argparse.ArgumentParser:
    """Return the parser. Only the `chosen` command is imported and configured, for a quick start."""
    parser = _Parser(
        prog="tensorprint", description="Print and compare N-D tensors.", allow_abbrev=False
    )
    parser.add_argument(
        "--version",
        action=_PrintVersion,
        nargs=0,
        help="show the version and the arithmetic in use",
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, purpose in _COMMANDS.items():
        # No abbreviations: a later flag would break the scripts that used them.
        command = commands.add_parser(
            name,
            help=purpose,
            description=f"{purpose[0].upper()}{purpose[1:]}.",
            allow_abbrev=False,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        if name == chosen:
            module = importlib.import_module(f"tensorprint.cli.{name}")
            module.configure(command)
            command.set_defaults(run=module.run, parser=command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    parser = _build_parser(words[0] if words else None)
    if not words:
        parser.print_help(sys.stderr)
        return TROUBLE
    args, unknown = parser.parse_known_args(_attach_negative_values(words))
    if unknown:
        _reject_unknown_argument(args.parser, unknown[0])
    try:
        status: int = args.run(args)
    except (TensorPrintError, OSError, MemoryError) as error:
        print(f"tensorprint: error: {_escape(str(error) or 'out of memory')}", file=sys.stderr)
        return TROUBLE
    except Exception as error:
        # Python's own status for a crash is 1, which would mean "they differ".
        print(f"tensorprint: internal error: {_escape(repr(error))}", file=sys.stderr)
        return TROUBLE
    except KeyboardInterrupt:
        return _INTERRUPTED
    return status


def _attach_negative_values(words: list[str]) -> list[str]:
    """Join `--at -1,:` into `--at=-1,:`, since argparse would take the value for a flag."""
    joined: list[str] = []
    for word in words:
        is_negative = word[:1] == "-" and word[1:2].isdigit()
        if is_negative and joined and joined[-1].startswith("--") and "=" not in joined[-1]:
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def _reject_unknown_argument(parser: argparse.ArgumentParser, word: str) -> NoReturn:
    flags = [flag for flag in parser._option_string_actions if flag.startswith("--")]
    parser.error(f"unknown argument {word!r}{did_you_mean(word.partition('=')[0], flags)}")


def _escape(message: str) -> str:
    from tensorprint.formatting.text import escape_unprintable

    return escape_unprintable(message)
