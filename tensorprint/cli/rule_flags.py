"""The flags that say what counts as equal."""

from __future__ import annotations

import argparse
from decimal import Decimal

from tensorprint.comparison.options import CompareOptions
from tensorprint.comparison.rules import Bitwise, RelativeL2, Rule, Ulp


def _parse_count_or_share(text: str) -> float:
    """Parse a count such as "3" as an int, and a share such as "0.01" or "1%" as a float."""
    try:
        if text.isdecimal():
            return int(text)
        if text.endswith("%"):
            return float(Decimal(text[:-1]) / 100)
        return float(text)
    except (ValueError, ArithmeticError):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a count, or a share such as 0.01 or 1%"
        ) from None


def add_rule_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `read_compare_options` reads."""
    group = parser.add_argument_group(
        "what counts as equal (default: torch's tolerances for the dtype)"
    )
    group.add_argument("--rtol", type=float, help="allow rtol * |expected|; alone, it makes atol 0")
    group.add_argument(
        "--atol", type=_parse_number, help="allow this absolute error; alone, it makes rtol 0"
    )
    group.add_argument("--ulp", type=int, metavar="N", help="allow N representable values")
    group.add_argument(
        "--rel-l2",
        type=float,
        metavar="X",
        help="allow the difference this share of EXPECTED's norm",
    )
    group.add_argument("--bitwise", action="store_true", help="require the same bits")
    group.add_argument("--equal-nan", action="store_true", help="NaN equals NaN")
    group.add_argument(
        "--outliers",
        type=_parse_count_or_share,
        default=0,
        metavar="N",
        help="let a count, or a share such as 0.01, of finite mismatches pass",
    )
    group.add_argument(
        "--ignore-dtype", action="store_true", help="compare the values of differing dtypes"
    )


def _parse_number(text: str) -> float:
    """Parse a number. An integer is kept as one, since a float would round 2^64 - 1."""
    try:
        return int(text) if text.isdecimal() else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number") from None


def read_compare_options(args: argparse.Namespace) -> CompareOptions:
    """Return the options that the flags give. Exit with a usage error if they give two rules."""
    rules: list[Rule] = []
    if args.bitwise:
        rules.append(Bitwise())
    if args.ulp is not None:
        rules.append(Ulp(args.ulp))
    if args.rel_l2 is not None:
        rules.append(RelativeL2(args.rel_l2))
    has_tolerance = args.rtol is not None or args.atol is not None
    if len(rules) > 1 or (rules and has_tolerance):
        args.parser.error(
            "--rtol and --atol, --ulp, --rel-l2 and --bitwise are four rules; choose one"
        )
    return CompareOptions.from_arguments(
        rules[0] if rules else None,
        args.rtol,
        args.atol,
        args.equal_nan,
        not args.ignore_dtype,
        args.outliers,
    )
