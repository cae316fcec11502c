"""`all_close`, `compare` and `stats` in the compiled C extension, on contiguous vectors.

Each of the three returns None if float64 cannot hold a value or a difference.
"""

from __future__ import annotations

import functools
from typing import NamedTuple, get_args

import numpy as np

from tensorprint import dtypes
from tensorprint.dtypes import Array, DType
from tensorprint.reduce.figures import ComparisonFigures, PairFigures, ValueFigures
from tensorprint.reduce.moments import needs_pivot
from tensorprint.reduce.rule import ElementRule, NanPolicy, RuleKind, as_float

_INTERFACE_VERSION = 2  # as in core/module.c
# In the order of `Encoding` in core/core.h.
_ENCODINGS = (
    "float64", "float32", "float16", "bfloat16", "byte table",
    "int16", "uint16", "int32", "uint32", "int64", "uint64",
)  # fmt: skip

# The instruction set that the loops run with, or None if there is no core to run.
instruction_set: str | None = None
try:
    import tensorprint.reduce._core as _core
except ImportError:
    pass
else:
    if _core.INTERFACE_VERSION == _INTERFACE_VERSION:
        instruction_set = _core.instruction_sets()[0]


class Format(NamedTuple):
    """A dtype as the core takes it."""

    encoding: int
    mantissa_bits: int  # -1 for an integer type
    min_exponent: int
    has_sign_bit: bool  # whether the top bit is the sign, and the other bits the magnitude
    table: bytes  # for a type of one byte: the value of each bit pattern, as float64


def all_close(actual: Array, expected: Array, rule: ElementRule) -> bool | None:
    assert instruction_set is not None
    return _core.all_close(
        instruction_set,
        actual,
        _format_of(actual.dtype),
        expected,
        _format_of(expected.dtype),
        _encode_rule(rule),
    )


def compare(
    actual: Array, expected: Array, rule: ElementRule, marks: Array
) -> ComparisonFigures | None:
    """Return the counts, extremes and sums of the difference.

    Each element of `marks` is set to 0 for a pass, 1 for a finite mismatch, and 2 for any other.
    """
    assert instruction_set is not None
    figures = _core.compare(
        instruction_set,
        actual,
        _format_of(actual.dtype),
        expected,
        _format_of(expected.dtype),
        _encode_rule(rule),
        marks,
    )
    if figures is None:
        return None
    return ComparisonFigures(
        ValueFigures._make(figures[0]),
        ValueFigures._make(figures[1]),
        PairFigures._make(figures[2]),
    )


def stats(values: Array, pivot: float = 0.0) -> ValueFigures | None:
    """Return the counts, extremes and sums of a vector. `pivot` is subtracted before summing."""
    assert instruction_set is not None
    fields = _core.stats(instruction_set, values, _format_of(values.dtype), pivot)
    if fields is None:
        return None
    figures = ValueFigures._make(fields)
    if not pivot and figures.low < figures.high and needs_pivot(figures.low, figures.high):
        return stats(values, pivot=figures.low)
    return figures


def can_transpose(source: Array, target: Array) -> bool:
    """Return whether `source` is a matrix with contiguous columns, and `target` is contiguous."""
    if instruction_set is None or source.ndim != 2 or source.itemsize not in (1, 2, 4, 8):
        return False
    return source.strides[0] == source.itemsize and target.flags.c_contiguous


def transpose(source: Array, target: Array) -> None:
    """Copy a matrix for which `can_transpose` holds."""
    _core.transpose(dtypes.codes(source), dtypes.codes(target))


@functools.cache
def _format_of(dtype: DType) -> Format:
    described = dtypes.info(dtype)
    encoding, table = described.name, b""
    if dtype.itemsize == 1:
        with np.errstate(invalid="ignore"):
            values = dtypes.widen(np.arange(256, dtype=np.uint8).view(dtype)).astype(np.float64)
        encoding, table = "byte table", values.tobytes()
    elif described.kind == "float" and dtype.itemsize == 8:
        encoding = "float64"  # On some platforms a longdouble is one too.
    fmt = described.format
    if fmt is None:
        return Format(_ENCODINGS.index(encoding), -1, 0, False, table)
    has_sign_bit = fmt.signed and fmt.bits == 8 * dtype.itemsize
    return Format(
        _ENCODINGS.index(encoding), fmt.mantissa_bits, fmt.min_exponent, has_sign_bit, table
    )


@functools.lru_cache(64)
def _encode_rule(rule: ElementRule) -> tuple[int, float, float, float, int]:
    return (
        get_args(RuleKind).index(rule.kind),
        as_float(rule.rtol),
        as_float(rule.atol),
        as_float(rule.max_ulps),
        get_args(NanPolicy).index(rule.nan_equals),
    )
