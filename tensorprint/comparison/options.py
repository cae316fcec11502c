"""Turning a caller's arguments into a `TensorPair`: two tensors and the rule that tests them."""

from __future__ import annotations

import math
import numbers
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from tensorprint import dtypes, trees
from tensorprint.comparison.comparators import Comparator
from tensorprint.comparison.labels import find_label_faults
from tensorprint.comparison.rules import Rule, Tolerance, default_tolerance
from tensorprint.dtypes import DType
from tensorprint.errors import BadTypeError, BadValueError
from tensorprint.sources import views
from tensorprint.sources.base import ArraySource, Source
from tensorprint.sources.resolve import as_leaf_source, as_source


class CompareOptions(NamedTuple):
    """The arguments of a comparison, other than the tensors."""

    rule: Rule | None = None  # None for the dtypes' defaults
    equal_nan: bool = False
    check_dtype: bool = True
    outliers: float = 0  # an int is a count, and a float is a share
    broadcast: bool = False

    @classmethod
    def from_arguments(
        cls,
        rule: Rule | None,
        rtol: float | None,
        atol: float | None,
        equal_nan: bool,
        check_dtype: bool = True,
        outliers: Any = 0,
        broadcast: bool = False,
    ) -> CompareOptions:
        """Check a caller's arguments, and turn `rtol` and `atol` into a rule."""
        if rule is not None and not isinstance(rule, Rule):
            raise BadTypeError(
                f"rule={rule!r} is not a rule such as tp.Tolerance(rtol, atol);"
                " give rtol= and atol= by keyword"
            )
        if rtol is not None or atol is not None:
            if rule is not None:
                raise BadValueError(f"both {rule!r} and rtol or atol were given; keep one")
            rule = Tolerance(0 if rtol is None else rtol, 0 if atol is None else atol)
        return cls(
            rule,
            _check_flag("equal_nan", equal_nan),
            _check_flag("check_dtype", check_dtype),
            _check_outliers(outliers),
            _check_flag("broadcast", broadcast),
        )


class TensorPair(NamedTuple):
    """Two tensors and the rule that tests them: all that one comparison needs."""

    actual: Source
    expected: Source
    rule: Rule
    comparator: Comparator
    dtypes_differ: bool  # False if the dtypes are not to be checked
    allowed_outliers: int
    label_faults: tuple[str, ...] = ()  # messages on axis names or coordinates that differ

    @property
    def sources(self) -> list[Source]:
        return [self.actual, self.expected, *self.comparator.operands]

    @property
    def shapes_differ(self) -> bool:
        return self.actual.shape != self.expected.shape


def prepare(
    actual: object, expected: object, options: CompareOptions, path: str | None = None
) -> TensorPair:
    """Wrap two tensors as sources, and choose their rule. `path` is their name within trees."""
    convert, where = (as_source, "") if path is None else (as_leaf_source, f" at {path}")
    labelled = convert(actual), convert(expected)
    left = labelled[0].with_values(f"actual{where}")
    right = labelled[1].with_values(f"expected{where}")

    # Python's numbers have no dtype of their own, so they take the other side's.
    left_is_python, right_is_python = _is_python_literal(actual), _is_python_literal(expected)
    default_dtypes = (left.dtype, right.dtype)
    if left_is_python and not right_is_python:
        default_dtypes = (right.dtype, right.dtype)
        left = _round_python_floats(actual, left, right.dtype)
    elif right_is_python and not left_is_python:
        default_dtypes = (left.dtype, left.dtype)
        right = _round_python_floats(expected, right, left.dtype)
    needs_broadcast = options.broadcast and left.shape != right.shape
    if needs_broadcast and views.can_broadcast(right.shape, left.shape):
        right = views.broadcast(right, left.shape)

    rule = options.rule or default_tolerance(*default_dtypes)
    comparator = rule._bind(left, right, options.equal_nan)
    has_python_side = left_is_python or right_is_python
    checks_dtype = options.check_dtype and comparator.checks_dtype and not has_python_side
    has_labels = labelled[0].dims or labelled[0].ticks
    return TensorPair(
        left,
        right,
        rule,
        comparator,
        checks_dtype and _dtypes_differ(left.dtype, right.dtype),
        _count_outliers(options.outliers, left),
        find_label_faults(*labelled) if has_labels else (),
    )


def _check_flag(name: str, flag: object) -> bool:
    if type(flag) is not bool and getattr(flag, "ndim", 0) > 0:
        raise BadTypeError(f"{name} must be True or False, not an array")
    return bool(flag)


def _check_outliers(outliers: Any) -> float:
    if not getattr(outliers, "ndim", 0) and outliers == 0:
        return 0
    is_count = isinstance(outliers, numbers.Integral)
    is_number = isinstance(outliers, numbers.Real) and not isinstance(outliers, bool)
    if not is_number or not 0 <= outliers < (math.inf if is_count else 1):
        raise BadValueError(
            f"outliers={outliers!r} is not allowed; use a count, or a share below 1"
        )
    return int(outliers) if is_count else float(outliers)


def _count_outliers(outliers: float, source: Source) -> int:
    """Return how many mismatches are allowed, given as a count or as a share of the elements."""
    if isinstance(outliers, int):
        return outliers
    return int(Fraction(repr(outliers)) * source.size)  # By its digits, so 0.29 of 100 is 29.


def _dtypes_differ(left: DType, right: DType) -> bool:
    """Strings that differ only in their greatest length count as one dtype."""
    return left != right and not (left.kind == right.kind and left.kind in "SU")


def _is_python_literal(value: object) -> bool:
    return not isinstance(value, np.ndarray | np.generic | Source) and trees.is_literal(value)


def _round_python_floats(literal: object, source: Source, dtype: DType) -> Source:
    """Return the `source` of a literal, with its floats rounded as `dtype` would store them."""
    target, own = dtypes.info(dtype), dtypes.info(source.dtype)
    if target.format is None or own.format is None or not isinstance(source, ArraySource):
        return source
    fmt = target.format
    values = source.array.reshape(-1).astype(np.result_type(source.dtype, np.float64))
    parts = values.view(values.real.dtype)
    with np.errstate(all="ignore"):
        rounded = fmt.rounded(parts) if fmt.bits < 64 else parts
        # What the format cannot hold stays as it is: 1e10 must not become float16's inf.
        rounded = np.where(np.abs(rounded) <= fmt.largest, rounded, parts).view(values.dtype)
        # An integer among the floats is exact, and stays so.
        is_float = [isinstance(x, float | complex) for x in np.array(literal, object).ravel()]
        rounded = np.where(is_float, rounded, values)
        if own.kind == "float" or target.kind == "complex":
            cast = rounded.astype(dtype)
            if np.array_equal(dtypes.widen(cast), rounded, equal_nan=True):
                rounded = cast
    return ArraySource(rounded.reshape(source.shape))
