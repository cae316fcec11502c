"""The flags that say what counts as equal."""

from __future__ import annotations

import argparse
from decimal import Decimal

from tensorprint.comparison.options import CompareOptions
from tensorprint.comparison.rules import Bitwise, RelativeL2, Rule, Ulp


def _count_or_share(text: str) -> float:
    try:
        return (
            int(text)
            if text.isdecimal()
            else float(Decimal(text[:-1]) / 100 if text.endswith("%") else text)
        )
    except (ValueError, ArithmeticError):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a count, or a share such as 0.01 or 1%"
        ) from None


def add_rule_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "what counts as equal (default: torch's tolerances for the dtype)"
    )
    group.add_argument("--rtol", type=float, help="allow rtol * |expected|; alone, it makes atol 0")
    group.add_argument(
        "--atol", type=_number, help="allow this absolute error; alone, it makes rtol 0"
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
        type=_count_or_share,
        default=0,
        metavar="N",
        help="let a count, or a share such as 0.01, of finite mismatches pass",
    )
    group.add_argument(
        "--ignore-dtype", action="store_true", help="compare the values of differing dtypes"
    )


def _number(text: str) -> float:
    """An integer stays one: 2^64 - 1 is no float."""
    try:
        return int(text) if text.isdecimal() else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number") from None


def compare_options(args: argparse.Namespace) -> CompareOptions:
    rules: list[Rule] = [Bitwise()] * args.bitwise
    rules += [] if args.ulp is None else [Ulp(args.ulp)]
    rules += [] if args.rel_l2 is None else [RelativeL2(args.rel_l2)]
    if len(rules) + (args.rtol is not None or args.atol is not None) > 1:
        args.parser.error(
            "--rtol and --atol, --ulp, --rel-l2 and --bitwise are four rules; choose one"
        )
    return CompareOptions.checked(
        next(iter(rules), None),
        args.rtol,
        args.atol,
        args.equal_nan,
        not args.ignore_dtype,
        args.outliers,
    )
