"""`tensorprint check`: a stand-in for Arm's TOSA result checker."""

from __future__ import annotations

import argparse
import sys

from tensorprint.cli import output
from tensorprint.tosa import Status, check_result


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Status: 0 pass, 1 missing file, 2 incorrect format, 3 mismatch, 4 internal error."
    )
    parser.add_argument(
        "ref", metavar="REF", help="the reference's .npy; block-scaled: data.npy,scale.npy"
    )
    parser.add_argument("imp", metavar="IMP", help="the implementation's result, likewise")
    compliance = parser.add_argument_group("by the test's compliance settings")
    compliance.add_argument(
        "--test-path", metavar="DIR", help="the test's folder, which holds desc.json"
    )
    compliance.add_argument("--test_path", dest="test_path", help=argparse.SUPPRESS)
    compliance.add_argument(
        "--bnd-result-path", metavar="FILE", help="the bounds, for modes that need them"
    )
    compliance.add_argument(
        "--ofm-name", metavar="NAME", help="which output, if the test has several"
    )
    for flag in ("--verify-lib-path", "--verify-path"):
        compliance.add_argument(flag, metavar="PATH", help="accepted, and not needed")
    plain = parser.add_argument_group("without compliance settings")
    plain.add_argument(
        "--fp-tolerance", type=float, default=1e-3, metavar="X", help="for floats (default: 1e-3)"
    )
    plain.add_argument(
        "--quantize-tolerance", type=int, default=0, metavar="N", help="for integers (default: 0)"
    )
    plain.add_argument("--bf16", action="store_true", help="the values must be exactly bfloat16")


def run(args: argparse.Namespace) -> int:
    """Check the result, write the message, and return the status that Arm's checker would."""
    result = check_result(
        args.ref,
        args.imp,
        fp_tolerance=args.fp_tolerance,
        test_path=args.test_path,
        bnd_result_path=args.bnd_result_path,
        ofm_name=args.ofm_name,
        quantize_tolerance=args.quantize_tolerance,
        bf16=args.bf16,
    )
    if result.status in (Status.PASS, Status.MISMATCH):
        output.emit([result.message])
    else:
        print(f"tensorprint: error: {result.message}", file=sys.stderr)
    return int(result.status)
