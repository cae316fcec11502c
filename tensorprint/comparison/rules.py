"""What counts as close. The methods of a rule are private: only tensorprint defines rules."""

from __future__ import annotations

import dataclasses
import functools
import math
import numbers
from fractions import Fraction
from typing import Any

import numpy as np

from tensorprint import dtypes
from tensorprint.comparison.comparators import Comparator, SameBits, WithinTolerance, WithinUlps
from tensorprint.comparison.norms import Norms, exact_norms
from tensorprint.comparison.tolerance import ToleranceFormula, as_float
from tensorprint.dtypes import DType
from tensorprint.errors import BadTypeError, BadValueError
from tensorprint.sources.base import Source
from tensorprint.summary.moments import nearest_float

# torch.testing's (rtol, atol), by the format of a float or of a complex number's parts.
_DEFAULT_TOLERANCES = {
    "FP128": (1e-7, 1e-7),
    "FP64": (1e-7, 1e-7),
    "FP32": (1.3e-6, 1e-5),
    "FP16": (1e-3, 1e-5),
    "BF16": (1.6e-2, 1e-5),
}


class Rule:
    def _bind(self, actual: Source, expected: Source, equal_nan: bool) -> Comparator:
        raise NotImplementedError

    def _for_any_tensors(self, equal_nan: bool) -> Comparator | None:
        """Its judge, if that is at hand and needs no look at the tensors."""
        return None

    def _flags(self) -> list[str] | None:
        """The same rule as flags of the command, if it has any."""
        return None


def _check_amount(rule: Rule, name: str, *, whole: bool = False, finite: bool = False) -> None:
    value = getattr(rule, name)
    if type(value) in (int, int if whole else float) and 0 <= value < 1e308:
        return
    if isinstance(value, np.generic) or getattr(value, "shape", None) == ():
        value = value.item()
    if isinstance(value, bool) or not isinstance(
        value, numbers.Integral if whole else numbers.Real | np.floating
    ):
        raise BadTypeError(f"{name}={value!r} is not {'an integer' if whole else 'a number'}")
    amount: Any = value if isinstance(value, int) else float(value)
    if not amount >= 0 or (finite and as_float(amount) == math.inf):
        raise BadValueError(f"{name}={value!r} is not allowed; use a finite number of 0 or more")
    object.__setattr__(rule, name, amount)


def _amount_text(amount: float) -> str:
    return repr(amount).removesuffix(".0")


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

    def _bind(self, actual: Source, expected: Source, equal_nan: bool) -> Comparator:
        return _tolerance_judge(self.rtol, self.atol, equal_nan)

    def _for_any_tensors(self, equal_nan: bool) -> Comparator:
        return _shared_judge(self.rtol, self.atol, equal_nan)

    def _flags(self) -> list[str]:
        return [f"--rtol={self.rtol}", f"--atol={self.atol}"]


def _tolerance_judge(rtol: float, atol: float, equal_nan: bool) -> Comparator:
    name = f"rtol={_amount_text(rtol)}, atol={_amount_text(atol)}"
    return WithinTolerance(name, equal_nan, ToleranceFormula(rtol, atol))


# For the screen alone, which only reads it. What `_bind` returns is the caller's to change.
_shared_judge = functools.lru_cache(64, typed=True)(_tolerance_judge)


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

    def _bind(self, actual: Source, expected: Source, equal_nan: bool) -> Comparator:
        name = f"both abs={_amount_text(self.abs)} and rel={_amount_text(self.rel)}"
        return WithinTolerance(
            name, True, ToleranceFormula(self.rel, self.abs, True), self.relaxed_nans
        )


@dataclasses.dataclass(frozen=True)
class Ulp(Rule):
    """At most `n` representable values apart, in actual's dtype.

    >>> tp.compare(np.float16([1.001]), np.float16([1.0]), Ulp(1)).ok
    True
    """

    n: int

    def __post_init__(self) -> None:
        _check_amount(self, "n", whole=True)

    def _bind(self, actual: Source, expected: Source, equal_nan: bool) -> Comparator:
        return WithinUlps(self.n, equal_nan)

    def _flags(self) -> list[str]:
        return [f"--ulp={self.n}"]


@dataclasses.dataclass(frozen=True)
class Bitwise(Rule):
    """The same bits. Differing dtypes are widened exactly first.

    >>> tp.compare([0.0], [-0.0], Bitwise()).ok
    False
    """

    def _bind(self, actual: Source, expected: Source, equal_nan: bool) -> Comparator:
        return SameBits("the same bits", equal_nan)

    def _flags(self) -> list[str]:
        return ["--bitwise"]


@dataclasses.dataclass(frozen=True)
class RelativeL2(Rule):
    """The norm of the difference is at most `limit` times the norm of expected.

    If it is not, the mismatches are the elements that are off by over `limit` times expected's
    root mean square. A NaN or inf mismatch fails it too.

    >>> tp.compare([3.0, 4.04], [3.0, 4.0], RelativeL2(0.01)).ok
    True
    """

    limit: float

    def __post_init__(self) -> None:
        _check_amount(self, "limit", finite=True)

    def _bind(self, actual: Source, expected: Source, equal_nan: bool) -> Comparator:
        name, share = f"a relative L2 error of {_amount_text(self.limit)}", math.inf
        norms = exact_norms(actual, expected) if actual.shape == expected.shape else Norms()
        allowed = Fraction(self.limit) ** 2 * norms.expected
        if is_over := norms.difference > allowed:
            share = nearest_float(allowed / norms.count, root=True)
        judge = WithinTolerance(name, equal_nan, ToleranceFormula(0, share))
        judge.norm_limit, judge.is_over_norm_limit, judge.strictness = self.limit, is_over, "close"
        return judge

    def _flags(self) -> list[str]:
        return [f"--rel-l2={self.limit}"]


@functools.cache
def default_tolerance(left: DType, right: DType) -> Tolerance:
    """The looser of the two dtypes' defaults."""
    formats = (dtypes.info(dtype).format for dtype in (left, right))
    defaults = [_DEFAULT_TOLERANCES.get(fmt.short_name if fmt else "", (0, 0)) for fmt in formats]
    return Tolerance(*map(max, zip(*defaults, strict=True)))
