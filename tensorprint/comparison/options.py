"""From a caller's arguments to one matchup: two sources, a rule, and how strictly to apply it."""

from __future__ import annotations

import math
import numbers
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from tensorprint import dtypes, trees
from tensorprint.comparison.comparators import Comparator
from tensorprint.comparison.labels import label_faults
from tensorprint.comparison.rules import Rule, Tolerance, default_tolerance
from tensorprint.dtypes import DType
from tensorprint.errors import BadTypeError, BadValueError
from tensorprint.sources import views
from tensorprint.sources.base import ArraySource, Source
from tensorprint.sources.resolve import as_leaf_source, as_source


class CompareOptions(NamedTuple):
    rule: Rule | None = None  # None for the dtypes' defaults
    equal_nan: bool = False
    check_dtype: bool = True
    outliers: float = 0
    broadcast: bool = False

    @classmethod
    def checked(
        cls,
        rule: Rule | None,
        rtol: float | None,
        atol: float | None,
        equal_nan: bool,
        check_dtype: bool = True,
        outliers: Any = 0,
        broadcast: bool = False,
    ) -> CompareOptions:
        if rule is not None and not isinstance(rule, Rule):
            raise BadTypeError(
                f"rule={rule!r} is not a rule such as tp.Tolerance(rtol, atol); give rtol= and atol= by keyword"
            )
        if rtol is not None or atol is not None:
            if rule is not None:
                raise BadValueError(f"both {rule!r} and rtol or atol were given; keep one")
            rule = Tolerance(0 if rtol is None else rtol, 0 if atol is None else atol)
        if not bool is type(equal_nan) is type(check_dtype) is type(broadcast):
            flags = {"equal_nan": equal_nan, "check_dtype": check_dtype, "broadcast": broadcast}
            if arrays := [name for name, flag in flags.items() if getattr(flag, "ndim", 0)]:
                raise BadTypeError(f"{arrays[0]} must be True or False, not an array")
        if getattr(outliers, "ndim", 0) or outliers != 0:
            is_count = isinstance(outliers, numbers.Integral)
            is_number = isinstance(outliers, numbers.Real) and not isinstance(outliers, bool)
            if not is_number or not 0 <= outliers < (math.inf if is_count else 1):
                raise BadValueError(
                    f"outliers={outliers!r} is not allowed; use a count, or a share below 1"
                )
            outliers = int(outliers) if is_count else float(outliers)
        return cls(rule, bool(equal_nan), bool(check_dtype), outliers, bool(broadcast))


class TensorPair(NamedTuple):
    """Two tensors and their bound rule: all that one comparison needs."""

    actual: Source
    expected: Source
    rule: Rule
    judge: Comparator
    dtypes_differ: bool  # and it matters
    allowed_outliers: int
    label_faults: tuple[str, ...] = ()

    @property
    def sources(self) -> list[Source]:
        return [self.actual, self.expected, *self.judge.operands]

    @property
    def shapes_differ(self) -> bool:
        return self.actual.shape != self.expected.shape


def prepare(
    actual: object, expected: object, compare_options: CompareOptions, path: str | None = None
) -> TensorPair:
    """`path` names the leaf, if the two are leaves of trees."""
    convert, where = (as_source, "") if path is None else (as_leaf_source, f" at {path}")
    sides = convert(actual), convert(expected)
    left, right = sides[0].with_values(f"actual{where}"), sides[1].with_values(f"expected{where}")
    left_is_python, right_is_python = _is_python(actual), _is_python(expected)
    deciding = (left.dtype, right.dtype)
    if left_is_python and not right_is_python:
        left, deciding = _as_floats_of(actual, left, right.dtype), (right.dtype, right.dtype)
    elif right_is_python and not left_is_python:
        right, deciding = _as_floats_of(expected, right, left.dtype), (left.dtype, left.dtype)
    rule = compare_options.rule or default_tolerance(*deciding)
    if (
        compare_options.broadcast
        and left.shape != right.shape
        and views.can_broadcast(right.shape, left.shape)
    ):
        right = views.broadcast(right, left.shape)
    judge = rule._bind(left, right, compare_options.equal_nan)
    dtypes_matter = (
        compare_options.check_dtype
        and judge.checks_dtype
        and not (left_is_python or right_is_python)
    )
    are_strings = left.dtype.kind == right.dtype.kind and left.dtype.kind in "SU"
    outliers = compare_options.outliers
    return TensorPair(
        left,
        right,
        rule,
        judge,
        dtypes_matter and left.dtype != right.dtype and not are_strings,
        # By its decimal text, so that 0.29 of 100 is 29.
        outliers if isinstance(outliers, int) else int(Fraction(repr(outliers)) * left.size),
        label_faults(*sides) if sides[0].dims or sides[0].ticks else (),
    )


def _is_python(value: object) -> bool:
    return not isinstance(value, np.generic) and trees.is_literal(value)


def _as_floats_of(given: object, literal: Source, dtype: DType) -> Source:
    """Python floats, rounded as the other side would store them."""
    target, own = dtypes.info(dtype), dtypes.info(literal.dtype)
    if target.format is None or own.format is None or not isinstance(literal, ArraySource):
        return literal
    fmt, values = (
        target.format,
        literal.array.reshape(-1).astype(np.result_type(literal.dtype, np.float64)),
    )
    parts = values.view(values.real.dtype)
    with np.errstate(all="ignore"):
        rounded = fmt.rounded(parts) if fmt.bits < 64 else parts
        # What the format cannot hold stays as it is: 1e10 must not become float16's inf.
        rounded = np.where(np.abs(rounded) <= fmt.largest, rounded, parts).view(values.dtype)
        # An integer among them is exact, and stays so.
        is_float = [isinstance(x, float | complex) for x in np.array(given, object).ravel()]
        rounded = np.where(is_float, rounded, values)
        if own.kind == "float" or target.kind == "complex":
            cast = rounded.astype(dtype)
            if np.array_equal(dtypes.widen(cast), rounded, equal_nan=True):
                rounded = cast
    return ArraySource(rounded.reshape(literal.shape))
