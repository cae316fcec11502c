"""The check of a result whose test has no compliance settings: a plain tolerance."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tensorprint import dtypes
from tensorprint.api.compare import compare
from tensorprint.api.results import Comparison
from tensorprint.comparison.comparators import Comparator
from tensorprint.comparison.rules import Bitwise, Rule, Tolerance
from tensorprint.dtypes import Array
from tensorprint.errors import BadFileError, BadValueError
from tensorprint.formatting import numbers
from tensorprint.nditer import Region
from tensorprint.reduce.block_diff import BlockDiff
from tensorprint.reduce.exact import BlockVerdict, apply_rule
from tensorprint.reduce.rule import ElementRule
from tensorprint.reports.comparison.records import Leaf
from tensorprint.sources import map_reduce
from tensorprint.sources.base import Source
from tensorprint.sources.bits import is_untyped
from tensorprint.sources.views import Retyped, squeeze_source
from tensorprint.tosa.files import open_npy

_CHECKER_RTOL = 1e-5  # Fixed in Arm's checker, which has no flag for it.


@dataclasses.dataclass(frozen=True)
class _CheckerTolerance(Tolerance):
    """The checker's own rule, whose relative part is of the result and not of the reference."""

    def _bind(self, actual: Source, expected: Source, equal_nan: bool) -> Comparator:
        rule = self._element_rule(equal_nan=True)
        # It is not adjustable, since the advice is given in the checker's flags instead.
        if not self.rtol:
            return Comparator(f"a tolerance of {self.atol}", rule, is_adjustable=False)
        name = f"{self.atol} + {self.rtol} * |result|"
        return Comparator(name, functools.partial(_test_swapped, rule), is_adjustable=False)


def _test_swapped(rule: ElementRule, pair: BlockDiff) -> BlockVerdict:
    """Apply `rule` with the sides exchanged, so that `rtol` multiplies the result's magnitude."""
    return apply_rule(rule, BlockDiff(pair.expected, pair.actual))


def check(
    ref_path: Path, imp_path: Path, fp_tolerance: float, quantize_tolerance: int, bf16: bool
) -> tuple[Comparison, str]:
    """Return the comparison, and advice on the tolerance if it failed."""
    for flag, amount in (
        ("--fp-tolerance", fp_tolerance),
        ("--quantize-tolerance", quantize_tolerance),
    ):
        if not amount >= 0:
            raise BadValueError(f"{flag} {amount} is not allowed; use 0 or more")
    reference, result = (_open(path, bf16) for path in (ref_path, imp_path))
    if reference.shape != result.shape:
        reference, result = squeeze_source(reference), squeeze_source(result)
    kind = dtypes.info(result.dtype).kind
    rule: Rule
    if is_untyped(result.dtype) and result.dtype == reference.dtype:
        rule = Bitwise()
    elif kind == "int":
        rule = _CheckerTolerance(0, quantize_tolerance)
    elif kind == "bool":
        rule = _CheckerTolerance(0, 0)
    else:
        rule = _CheckerTolerance(_CHECKER_RTOL, fp_tolerance)
    comparison = compare(result, reference, rule, equal_nan=True)
    if comparison.first is None or result.dtype != reference.dtype:
        return comparison, ""
    if is_untyped(result.dtype):
        raise BadFileError(
            f"the bits of {imp_path} differ from the reference's, but the file does not tell its type;"
            " pass --bf16 or --test-path, or use 'tensorprint diff --dtype'"
        )
    assert isinstance(comparison._record, Leaf)
    if comparison._record.result.nonfinite_mismatches or kind in ("bool", "text"):
        return comparison, ""
    error = comparison.max_abs_error
    if error > 1.79e308:  # No float holds that tolerance.
        return comparison, ""
    flag = (
        f"--quantize-tolerance {error}"
        if kind == "int"
        else f"--fp-tolerance {numbers.format_rounded_up(error)}"
    )
    return comparison, f"It would pass with {flag}."


def _open(path: Path, bf16: bool) -> Source:
    """Open a file. With `bf16`, untyped elements are bfloat16, and float32 ones must fit that."""
    source = open_npy(path)
    if bf16 and is_untyped(source.dtype) and source.dtype.itemsize == 2:
        return Retyped(source, dtypes.parse_dtype("bfloat16"))
    if bf16 and source.dtype == np.float32:
        inexact = map_reduce.run(
            [source],
            _find_non_bfloat16,
            lambda parts: [x for part in parts for x in part],
            until=bool,
        )
        if inexact:
            raise BadFileError(f"{path} holds {inexact[0]!r}, which is not exactly a bfloat16")
    return source


def _find_non_bfloat16(region: Region, arrays: Sequence[Array]) -> list[float]:
    """Return a list of the first float32 value that bfloat16 cannot hold, if there is one."""
    values = arrays[0].ravel()
    return list(values[(dtypes.codes(values) & 0xFFFF != 0) & ~np.isnan(values)][:1].tolist())
