"""Two runs of elements, and their differences in a type where nothing wraps or is rounded away."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from fractions import Fraction
from typing import Any

import numpy as np

from tensorprint import dtypes
from tensorprint.comparison import ulp
from tensorprint.dtypes import Array
from tensorprint.scratch import scratch

_NOWHERE = np.zeros(0, np.intp)
_LONG = np.finfo(np.longdouble)
_EXACT_BELOW = 2 ** (_LONG.nmant + 1)  # A longdouble holds every integer up to here.


class BlockDiff:
    """Flat `actual` and `expected` of one length, as stored, with any `operands` of the rule.

    `a` and `e` are their values in one type that holds both exactly, or for Python's huge integers,
    that keeps them apart. `error` is `|a - e|` and `magnitude` is `|e|`;
    at the `nonfinite` positions they are 0 and 1. Use it under
    `np.errstate(all="ignore")`. A `transient` pair borrows buffers that the next one overwrites.
    """

    a: Array
    e: Array
    error: Array
    magnitude: Array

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
        self.nonfinite = self.overflowed = _NOWHERE
        kinds = {_kind(actual), _kind(expected)}
        self.is_text, self.is_integer = "text" in kinds, kinds <= {"int", "bool"}
        if self.is_text:
            self._compare_as_text()
        elif self.is_integer and max(actual.itemsize, expected.itemsize) == 8:
            self._subtract_integers()
        else:
            self._subtract_floats("complex" in kinds)

    def buffer(self, name: str, dtype: np.typing.DTypeLike) -> Array:
        size = self.actual.size
        return scratch(name, size, dtype) if self._transient else np.empty(size, dtype)

    def largest_error(self) -> Any:
        """Exact for integers. A float difference beyond the largest float is given as an int."""
        if self.is_integer:
            return int(self.error.max())
        if self.overflowed.size and np.isinf(self.error[self.overflowed]).any():
            return 4 * int(self.quartered()[0].max())
        return self.error.max().item()

    def largest_relative_error(self) -> float:
        """Infinite if something differs from an expected 0."""
        error = self.error if self.error.dtype.kind == "f" else as_floats(self.error)
        relative = np.divide(error, self.magnitude, out=self.buffer("relative", error.dtype))
        if self.overflowed.size:
            relative[self.overflowed] = np.divide(*self.quartered())
        largest = np.fmax.reduce(relative, initial=0)  # fmax skips the NaN of 0 / 0.
        # A longdouble is rounded up, so that it still passes as an rtol.
        return math.nextafter(largest, math.inf) if float(largest) < largest else float(largest)

    def quartered(self) -> tuple[Array, Array]:
        """A quarter of the error and of the magnitude, at the positions where one `overflowed`."""
        a, e = self.a[self.overflowed] / 4, self.e[self.overflowed] / 4
        return np.abs(a - e), np.abs(e)

    def ulps(self) -> Array:
        """How many of actual's representable values apart they are; 0 where not finite."""
        if dtypes.info(self.actual.dtype).format is None:
            return np.ceil(self.error) if self.error.dtype.kind == "f" else self.error
        distances = ulp.distances(self.actual, self.expected, self.a, self.e, self.nonfinite)
        distances[self.nonfinite] = 0
        return distances

    def _subtract_floats(self, is_complex: bool) -> None:
        a, e = (_numeric(side) for side in (self.actual, self.expected))
        is_long = any(side.dtype.kind in "iu" and side.itemsize == 8 for side in (a, e))
        common = np.result_type(a, e, np.longdouble if is_long else np.float64)
        self.a, self.e = self._cast("a", a, common), self._cast("e", e, common)
        if is_complex:
            self.error, self.magnitude = np.abs(self.a - self.e), np.abs(self.e)
        else:
            self.error = np.subtract(self.a, self.e, out=self.buffer("error", common))
            np.abs(self.error, out=self.error)
            self.magnitude = np.abs(self.e, out=self.buffer("magnitude", common))
        if is_complex or not np.isfinite(self.error.max(initial=0)):
            odd = np.flatnonzero(~(np.isfinite(self.error) & np.isfinite(self.magnitude)))
            finite = np.isfinite(self.a[odd]) & np.isfinite(self.e[odd])
            self.nonfinite, self.overflowed = odd[~finite], odd[finite]
            self.error[self.nonfinite], self.magnitude[self.nonfinite] = 0, 1
        if self.actual.dtype == object or self.expected.dtype == object:
            self._subtract_huge_integers()

    def _subtract_huge_integers(self) -> None:
        """Where the common type has rounded one of Python's integers, go by the integer itself."""
        sides = ((self.actual, self.a), (self.expected, self.e))
        huge = {
            nth: side
            for side, (given, _) in enumerate(sides)
            if given.dtype == object
            for nth, value in enumerate(given)
            if _is_huge(value)
        }
        for nth in huge.keys() - set(self.nonfinite.tolist()):
            actual, expected = (
                Fraction(
                    *(given[nth] if _is_huge(given[nth]) else cast[nth].real).as_integer_ratio()
                )
                for given, cast in sides
            )
            gap = _long(math.ceil(abs(actual - expected)))
            self.error[nth] = np.hypot(gap, self.a[nth].imag - self.e[nth].imag)
            if gap and self.a[nth] == self.e[nth]:
                rounded = sides[huge[nth]][1].real
                rounded[nth] = np.nextafter(rounded[nth], 0)

    def _cast(self, name: str, values: Array, dtype: dtypes.DType) -> Array:
        if values.dtype == dtype:
            return values
        cast = self.buffer(name, dtype)
        cast[...] = values
        return cast

    def _subtract_integers(self) -> None:
        a, e = dtypes.widen(self.actual), dtypes.widen(self.expected)
        low, high = (
            min(int(x.min(initial=0)) for x in (a, e)),
            max(int(x.max(initial=0)) for x in (a, e)),
        )
        fits = low >= -(2**63) and high < (2**63 if low < 0 else 2**64)
        common = object if not fits else np.int64 if low < 0 else np.uint64
        self.a, self.e = a.astype(common, copy=False), e.astype(common, copy=False)
        # Larger minus smaller, as uint64: the gap between two int64 values can overflow int64.
        gap = np.maximum(self.a, self.e) - np.minimum(self.a, self.e)
        self.error = gap.view(np.uint64) if fits else gap
        self.magnitude = np.abs(as_floats(self.e))

    def _compare_as_text(self) -> None:
        self.a, self.e = self.actual, self.expected
        if self.a.dtype.kind == self.e.dtype.kind and self.a.dtype.kind in "SUMm":
            same = self.a == self.e if self.a.dtype.kind in "SU" else _same_times(self.a, self.e)
        else:
            same = np.array([_same(x, y) for x, y in zip(self.a, self.e, strict=True)], bool)
        self.error, self.magnitude = (~same).astype(np.float64), np.ones(same.shape)


def as_floats(values: Array) -> Array:
    """Whole numbers, which may be Python's and of any size, as float64."""
    if values.dtype == object:
        return np.array([float(n) if abs(n) < 2**1023 else math.inf for n in values], np.float64)
    return values.astype(np.float64, copy=False)


def _kind(values: Array) -> str:
    if values.dtype == object and values.size:
        types = set(map(type, values))
        if types <= {int, bool}:
            return "int"
        if types <= {int, bool, float}:
            return "float"
    return dtypes.info(values.dtype).kind


def _numeric(values: Array) -> Array:
    if values.dtype != object:
        return dtypes.widen(values)
    return np.array([_long(value) for value in values], np.longdouble)


def _is_huge(value: object) -> bool:
    return type(value) is int and abs(value) > _EXACT_BELOW


def _long(number: Any) -> Any:
    """As a longdouble. An integer stays finite, however large it is."""
    if not _is_huge(number):
        return np.longdouble(number if type(number) is float else int(number))
    excess = max(number.bit_length() - _LONG.nmant - 1, 0)
    size = min(np.ldexp(np.longdouble(abs(number) >> excess), excess), _LONG.max)
    return size if number > 0 else -size


def _same_times(left: Array, right: Array) -> Array:
    """In the coarser unit, since the finer one may overflow. NaT equals NaT."""
    same: Array = np.isnat(left) & np.isnat(right)
    with suppress(TypeError, OverflowError):  # Years and days, for one, have no common unit.
        is_finer = np.promote_types(left.dtype, right.dtype) == left.dtype
        fine, coarse = (left, right) if is_finer else (right, left)
        cut = fine.astype(coarse.dtype)
        same = same | ((cut == coarse) & (cut.astype(fine.dtype) == fine))
    return same


def _same(left: Any, right: Any) -> bool:
    if left is right:
        return True
    if type(left) is type(right) and isinstance(left, np.datetime64 | np.timedelta64):
        return bool(_same_times(np.array([left]), np.array([right]))[0])
    if isinstance(left, np.ndarray) or isinstance(right, np.ndarray):  # Rows of differing lengths.
        are_alike = np.shape(left) == np.shape(right)
        return are_alike and all(map(_same, np.ravel(left), np.ravel(right)))
    # NumPy would round an integer to compare it with a float.
    left, right = (
        x.item() if isinstance(x, np.number) and x.dtype.kind != "m" else x for x in (left, right)
    )
    try:
        return bool(left == right)
    except Exception:  # Users' objects may raise anything.
        return False
