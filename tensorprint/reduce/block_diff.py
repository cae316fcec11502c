"""Two vectors of any dtypes, and their difference in a type where nothing wraps or is lost."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from fractions import Fraction
from typing import Any

import numpy as np

from tensorprint import dtypes
from tensorprint.dtypes import Array
from tensorprint.reduce import ulp
from tensorprint.scratch import scratch

_NO_OFFSETS = np.zeros(0, np.intp)
_LONGDOUBLE = np.finfo(np.longdouble)
_LONGDOUBLE_INTEGER_LIMIT = 2 ** (_LONGDOUBLE.nmant + 1)  # It holds every integer up to here.


class BlockDiff:
    """The difference of two vectors of one length. Use it under `np.errstate(all="ignore")`.

    With `transient`, the arrays are scratch buffers, which the next such object overwrites.
    """

    actual: Array  # as stored
    expected: Array
    operands: Sequence[Array]  # more vectors that a rule reads, such as bounds
    a: Array  # actual and expected in one type that holds both, or at least keeps them apart
    e: Array
    error: Array  # |a - e|, or 0 where a value is not finite
    magnitude: Array  # |e|, or 1 where a value is not finite
    nonfinite: Array  # the offsets of the pairs with a NaN or an inf
    overflowed: Array  # the offsets of the finite pairs whose error or magnitude is infinite

    def __init__(
        self,
        actual: Array,
        expected: Array,
        operands: Sequence[Array] = (),
        *,
        transient: bool = False,
    ) -> None:
        self.actual, self.expected, self.operands = actual, expected, operands
        self._transient = transient
        self.nonfinite = self.overflowed = _NO_OFFSETS
        kinds = {_kind_of(actual), _kind_of(expected)}
        self.is_text = "text" in kinds
        self.is_integer = kinds <= {"int", "bool"}
        if self.is_text:
            self._compare_as_text()
        elif self.is_integer and max(actual.itemsize, expected.itemsize) == 8:
            self._subtract_integers()
        else:
            self._subtract_floats(is_complex="complex" in kinds)

    def largest_error(self) -> Any:
        """Return the largest error. It is an int if both sides are integers, or if no float holds it."""
        if self.is_integer:
            return int(self.error.max())
        if self.overflowed.size and np.isinf(self.error[self.overflowed]).any():
            quarter_error, _ = self.quarters_of_overflowed()
            return 4 * int(quarter_error.max())
        return self.error.max().item()

    def largest_relative_error(self) -> float:
        """Return the largest relative error, which is infinite if a value differs from a 0."""
        relative = as_floats(self.error) / self.magnitude
        if self.overflowed.size:
            relative[self.overflowed] = np.divide(*self.quarters_of_overflowed())
        largest = np.fmax.reduce(relative, initial=0)  # fmax skips the NaN of 0 / 0.
        # A longdouble is rounded up, so that the result still passes when it is used as an rtol.
        return math.nextafter(largest, math.inf) if float(largest) < largest else float(largest)

    def quarters_of_overflowed(self) -> tuple[Array, Array]:
        """Return a quarter of the error and of the magnitude of the `overflowed` pairs.

        The full values are beyond the range of the float type, but a quarter of each fits.
        """
        a, e = self.a[self.overflowed] / 4, self.e[self.overflowed] / 4
        return np.abs(a - e), np.abs(e)

    def ulps(self) -> Array:
        """Return how many values of actual's dtype each pair is apart, or 0 if it is not finite."""
        fmt = dtypes.info(self.actual.dtype).format
        if fmt is None:
            return np.ceil(self.error) if self.error.dtype.kind == "f" else self.error
        a, e = self.a, self.e
        if self.nonfinite.size:
            a, e = a.copy(), e.copy()
            a[self.nonfinite] = e[self.nonfinite] = 0
        return ulp.distances(a, e, fmt)

    def _buffer(self, name: str, dtype: dtypes.DType) -> Array:
        return scratch(name if self._transient else None, self.actual.size, dtype)

    def _cast(self, name: str, values: Array, dtype: dtypes.DType) -> Array:
        if values.dtype == dtype:
            return values
        cast = self._buffer(name, dtype)
        cast[...] = values
        return cast

    def _subtract_floats(self, *, is_complex: bool) -> None:
        a, e = _to_numpy_numbers(self.actual), _to_numpy_numbers(self.expected)
        has_long_integers = any(side.dtype.kind in "iu" and side.itemsize == 8 for side in (a, e))
        common = np.result_type(a, e, np.longdouble if has_long_integers else np.float64)
        self.a, self.e = self._cast("a", a, common), self._cast("e", e, common)
        if is_complex:
            self.error, self.magnitude = np.abs(self.a - self.e), np.abs(self.e)
        else:
            self.error = np.subtract(self.a, self.e, out=self._buffer("error", common))
            np.abs(self.error, out=self.error)
            self.magnitude = np.abs(self.e, out=self._buffer("magnitude", common))
        if is_complex or not np.isfinite(self.error.max(initial=0)):
            offsets = np.flatnonzero(~(np.isfinite(self.error) & np.isfinite(self.magnitude)))
            is_finite = np.isfinite(self.a[offsets]) & np.isfinite(self.e[offsets])
            self.nonfinite, self.overflowed = offsets[~is_finite], offsets[is_finite]
            self.error[self.nonfinite] = 0
            self.magnitude[self.nonfinite] = 1
        if self.actual.dtype == object or self.expected.dtype == object:
            self._correct_huge_integers()

    def _correct_huge_integers(self) -> None:
        """Redo the subtraction for each of Python's integers that the common type has rounded."""
        rounded_side: dict[int, Array] = {}
        for stored, cast in ((self.actual, self.a), (self.expected, self.e)):
            if stored.dtype == object:
                rounded_side |= {n: cast for n, value in enumerate(stored) if _is_huge(value)}
        for offset in rounded_side.keys() - set(self.nonfinite.tolist()):
            actual = _exact_real_part(self.actual[offset], self.a[offset])
            expected = _exact_real_part(self.expected[offset], self.e[offset])
            gap = _to_longdouble(math.ceil(abs(actual - expected)))
            self.error[offset] = np.hypot(gap, self.a[offset].imag - self.e[offset].imag)
            if gap and self.a[offset] == self.e[offset]:
                # Rounding made unequal values equal, so move one of them by an ulp.
                rounded = rounded_side[offset].real
                rounded[offset] = np.nextafter(rounded[offset], 0)

    def _subtract_integers(self) -> None:
        a, e = dtypes.widen(self.actual), dtypes.widen(self.expected)
        low = min(int(a.min(initial=0)), int(e.min(initial=0)))
        high = max(int(a.max(initial=0)), int(e.max(initial=0)))
        common: type = object
        if low >= 0 and high < 2**64:
            common = np.uint64
        elif low >= -(2**63) and high < 2**63:
            common = np.int64
        self.a, self.e = a.astype(common, copy=False), e.astype(common, copy=False)
        # Larger minus smaller, as uint64: the gap between two int64 values can overflow int64.
        gap = np.maximum(self.a, self.e) - np.minimum(self.a, self.e)
        self.error = gap if common is object else gap.view(np.uint64)
        self.magnitude = np.abs(as_floats(self.e))

    def _compare_as_text(self) -> None:
        """Give an error of 1 to each pair of strings, dates or objects that is not equal."""
        self.a, self.e = a, e = self.actual, self.expected
        kind = a.dtype.kind if a.dtype.kind == e.dtype.kind else None
        if kind in ("S", "U"):
            is_equal = a == e
        elif kind in ("M", "m"):
            is_equal = _are_equal_times(a, e)
        else:
            is_equal = np.array([_are_equal(x, y) for x, y in zip(a, e, strict=True)], bool)
        self.error, self.magnitude = (~is_equal).astype(np.float64), np.ones(is_equal.shape)


def as_floats(values: Array) -> Array:
    """Return integers, which may be Python's and of any size, as float64. Floats are unchanged."""
    if values.dtype == object:
        return np.array([float(n) if abs(n) < 2**1023 else math.inf for n in values], np.float64)
    return values if values.dtype.kind == "f" else values.astype(np.float64)


def _kind_of(values: Array) -> str:
    """Return the dtype's kind, or for an array of Python's numbers, the kind of those."""
    if values.dtype == object and values.size:
        types = set(map(type, values))
        if types <= {int, bool}:
            return "int"
        if types <= {int, bool, float}:
            return "float"
    return dtypes.info(values.dtype).kind


def _to_numpy_numbers(values: Array) -> Array:
    if values.dtype != object:
        return dtypes.widen(values)
    return np.array([_to_longdouble(value) for value in values], np.longdouble)


def _is_huge(value: object) -> bool:
    return type(value) is int and abs(value) > _LONGDOUBLE_INTEGER_LIMIT


def _exact_real_part(stored: Any, cast: Any) -> Fraction:
    return Fraction(stored) if _is_huge(stored) else Fraction(*cast.real.as_integer_ratio())


def _to_longdouble(number: Any) -> Any:
    """Convert one of Python's numbers. An integer stays finite, however large it is."""
    if not _is_huge(number):
        return np.longdouble(number if type(number) is float else int(number))
    dropped = max(number.bit_length() - _LONGDOUBLE.nmant - 1, 0)
    size = min(np.ldexp(np.longdouble(abs(number) >> dropped), dropped), _LONGDOUBLE.max)
    return size if number > 0 else -size


def _are_equal_times(left: Array, right: Array) -> Array:
    """Compare in the coarser unit, since the finer one may overflow. NaT equals NaT."""
    is_equal: Array = np.isnat(left) & np.isnat(right)
    with suppress(TypeError, OverflowError):  # Years and days, for one, have no common unit.
        is_left_finer = np.promote_types(left.dtype, right.dtype) == left.dtype
        fine, coarse = (left, right) if is_left_finer else (right, left)
        truncated = fine.astype(coarse.dtype)
        is_equal = is_equal | ((truncated == coarse) & (truncated.astype(fine.dtype) == fine))
    return is_equal


def _are_equal(left: Any, right: Any) -> bool:
    """Compare two elements of object arrays."""
    if left is right:
        return True
    if type(left) is type(right) and isinstance(left, np.datetime64 | np.timedelta64):
        return bool(_are_equal_times(np.array([left]), np.array([right]))[0])
    if isinstance(left, np.ndarray) or isinstance(right, np.ndarray):  # Rows of a ragged array.
        if np.shape(left) != np.shape(right):
            return False
        return all(map(_are_equal, np.ravel(left), np.ravel(right)))
    try:
        return bool(_to_python_number(left) == _to_python_number(right))
    except Exception:  # Users' objects may raise anything.
        return False


def _to_python_number(value: Any) -> Any:
    """Python compares an integer with a float exactly, where NumPy would round the integer."""
    return value.item() if isinstance(value, np.number) and value.dtype.kind != "m" else value
