"""What counts as close. The methods of a rule are private: only tensorprint defines rules."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, ClassVar, NamedTuple

import numpy as np

from tensorprint import dtypes
from tensorprint.comparison.pair import Pair, as_floats
from tensorprint.dtypes import Array
from tensorprint.errors import BadTypeError, BadValueError
from tensorprint.sources.base import Source


class Judgement(NamedTuple):
    bad: Array
    excess: Array  # how far each finite pair is beyond its allowance
    tally: tuple[float, ...] = ()  # sums for the rule's tests of the whole tensor


class Rule:
    _passes_equal_values: ClassVar[bool] = True  # so that they need not be judged
    _checks_dtype: ClassVar[bool] = True
    _is_adjustable: ClassVar[bool] = True  # For a standard, suggesting a looser check is no help.

    def _judge(self, pair: Pair, equal_nan: bool) -> Judgement:
        excess = pair.error if pair.is_text else self._excess(pair)
        bad = excess > 0
        if pair.nonfinite.size:
            a, e = pair.a[pair.nonfinite], pair.e[pair.nonfinite]
            bad[pair.nonfinite] = (a != e) & ~self._accepts_nan(np.isnan(a), np.isnan(e), equal_nan)
        return Judgement(bad, excess)

    def _excess(self, pair: Pair) -> Array:
        raise NotImplementedError

    def _accepts_nan(self, actual: Array, expected: Array, equal_nan: bool) -> Array:
        accepted: Array = actual & expected & equal_nan
        return accepted

    def _name(self) -> str:
        """What failing elements are outside of."""
        raise NotImplementedError

    def _sure_tolerance(self) -> tuple[float, float] | None:
        """An rtol and atol within which every pair passes, for the quick screens."""
        return None

    def _operands(self, actual: Source, expected: Source) -> Sequence[Source]:
        """More tensors of the same shape that the rule reads, such as bounds."""
        return ()

    def _breaches(self, tally: Sequence[float], size: int) -> list[str]:
        """The tests of the whole tensor that failed."""
        return []

    def _bound(self, pair: Pair) -> str | None:
        """What one element was allowed, where the rule's name does not tell."""
        return None


def _check_amount(rule: Rule, name: str, *, whole: bool = False, finite: bool = False) -> None:
    value = getattr(rule, name)
    if isinstance(value, np.generic) or getattr(value, "shape", None) == ():
        value = value.item()
    if isinstance(value, bool) or not isinstance(
        value, numbers.Integral if whole else numbers.Real | np.floating
    ):
        raise BadTypeError(f"{name}={value!r} is not {'an integer' if whole else 'a number'}")
    amount: Any = value if isinstance(value, int) else float(value)
    if not amount >= 0 or (finite and _as_float(amount) == math.inf):
        raise BadValueError(f"{name}={value!r} is not allowed; use a finite number of 0 or more")
    object.__setattr__(rule, name, amount)


def _amount_text(amount: float) -> str:
    return repr(amount).removesuffix(".0")


def _as_float(amount: float) -> float:
    return float(amount) if amount < 2**1023 * 1.9999999999999998 else math.inf


def _beyond_allowance(pair: Pair, rtol: float, atol: float, combine: Callable[..., Any]) -> Array:
    """`error - combine(rtol * |e|, atol)`, with the right sign even where floats give out."""
    error = pair.error if pair.error.dtype.kind == "f" else as_floats(pair.error)
    excess = pair.buffer("excess", error.dtype)
    if rtol:
        np.multiply(pair.magnitude, rtol, out=excess)
        np.subtract(error, combine(excess, _as_float(atol), out=excess), out=excess)
    else:
        np.subtract(error, _as_float(atol), out=excess)
    if pair.overflowed.size:
        quarter_error, quarter_size = pair.quartered()
        quarter_atol = quarter_error.dtype.type(atol // 4 if isinstance(atol, int) else atol / 4)
        excess[pair.overflowed] = 4 * (quarter_error - combine(quarter_size * rtol, quarter_atol))
    if pair.error.dtype.kind != "f" and atol != math.inf:
        rounded = (error >= 2**53) | ((pair.magnitude >= 2**53) & (rtol > 0))
        for nth in np.flatnonzero(rounded & ~(np.abs(excess) > error * 2.0**-48)).tolist():
            allowance = combine(Fraction(rtol) * abs(int(pair.e[nth])), Fraction(atol))
            excess[nth] = min(max(int(pair.error[nth]) - allowance, -1), 2**1000)
    return excess


@dataclasses.dataclass(frozen=True)
class Tolerance(Rule):
    """Close means `|actual - expected| <= atol + rtol * |expected|`.

    >>> tp.compare([1.0], [1.05], Tolerance(rtol=0.1, atol=0)).ok
    True
    """

    rtol: float
    atol: float

    def __post_init__(self) -> None:
        _check_amount(self, "rtol", finite=True)
        _check_amount(self, "atol")

    def _excess(self, pair: Pair) -> Array:
        return _beyond_allowance(pair, self.rtol, self.atol, np.add)

    def _name(self) -> str:
        return f"rtol={_amount_text(self.rtol)}, atol={_amount_text(self.atol)}"

    def _sure_tolerance(self) -> tuple[float, float]:
        return self.rtol, min(self.atol, 1e300)


@dataclasses.dataclass(frozen=True)
class ErrorSpec(Rule):
    """XLA's rule: within `abs` or within `rel`. NaN equals NaN; with `relaxed_nans`, an expected
    NaN accepts anything.

    >>> tp.compare([1.0], [np.nan], ErrorSpec(1e-3, relaxed_nans=True)).ok
    True
    """

    abs: float
    rel: float = 0
    relaxed_nans: bool = False

    def __post_init__(self) -> None:
        _check_amount(self, "abs")
        _check_amount(self, "rel", finite=True)

    def _excess(self, pair: Pair) -> Array:
        return _beyond_allowance(pair, self.rel, self.abs, np.maximum)

    def _accepts_nan(self, actual: Array, expected: Array, equal_nan: bool) -> Array:
        return expected if self.relaxed_nans else actual & expected

    def _name(self) -> str:
        return f"both abs={_amount_text(self.abs)} and rel={_amount_text(self.rel)}"

    def _sure_tolerance(self) -> tuple[float, float]:
        return (0, min(self.abs, 1e300)) if self.abs else (self.rel, 0)


@dataclasses.dataclass(frozen=True)
class Ulp(Rule):
    """At most `n` representable values apart, in actual's dtype.

    >>> tp.compare(np.float16([1.001]), np.float16([1.0]), Ulp(1)).ok
    True
    """

    n: int

    def __post_init__(self) -> None:
        _check_amount(self, "n", whole=True)

    def _excess(self, pair: Pair) -> Array:
        ulps = pair.ulps()
        return np.where(ulps > self.n, np.maximum(as_floats(ulps) - _as_float(self.n), 1), 0)

    def _name(self) -> str:
        return f"{self.n} ulp"

    def _sure_tolerance(self) -> tuple[float, float]:
        return 0, 0


@dataclasses.dataclass(frozen=True)
class Bitwise(Rule):
    """The same bits. Differing dtypes are widened exactly first.

    >>> tp.compare([0.0], [-0.0], Bitwise()).ok
    False
    """

    _passes_equal_values: ClassVar[bool] = False

    def _judge(self, pair: Pair, equal_nan: bool) -> Judgement:
        dtype = pair.actual.dtype
        if dtype == pair.expected.dtype and dtype.itemsize in (1, 2, 4, 8) and not dtype.hasobject:
            bad = dtypes.codes(pair.actual) != dtypes.codes(pair.expected)
        elif pair.is_text or pair.is_integer:
            bad = pair.error != 0
        else:
            bad = _floats_differ(pair.a.real, pair.e.real)
            if pair.a.dtype.kind == "c":
                bad |= _floats_differ(pair.a.imag, pair.e.imag)
        return Judgement(bad, as_floats(pair.error))

    def _name(self) -> str:
        return "the same bits"


def _floats_differ(left: Array, right: Array) -> Array:
    if left.itemsize == 8:
        differ = dtypes.codes(left) != dtypes.codes(right)
    else:  # A longdouble is padded with bytes that hold anything, so go by its value and sign.
        differ = (left != right) & ~(np.isnan(left) & np.isnan(right))
        differ |= np.signbit(left) != np.signbit(right)
    return np.asarray(differ)
