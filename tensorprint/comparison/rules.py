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
from tensorprint.comparison.comparators import Comparator, nan_policy
from tensorprint.dtypes import DType
from tensorprint.errors import BadTypeError, BadValueError
from tensorprint.reduce import driver
from tensorprint.reduce.moments import nearest_float
from tensorprint.reduce.results import Norms
from tensorprint.reduce.rule import ElementRule, NanPolicy, as_float
from tensorprint.sources.base import Source

# torch.testing's (rtol, atol), by the format of a float or of a complex number's parts.
_DEFAULT_TOLERANCES = {
    "FP128": (1e-7, 1e-7),
    "FP64": (1e-7, 1e-7),
    "FP32": (1.3e-6, 1e-5),
    "FP16": (1e-3, 1e-5),
    "BF16": (1.6e-2, 1e-5),
}


class Rule:
    """The base class of the rules. A rule is bound once to each pair of tensors that it judges."""

    def _bind(self, actual: Source, expected: Source, equal_nan: bool) -> Comparator:
        """Return the comparator that applies this rule to these two tensors."""
        raise NotImplementedError

    def _flags(self) -> list[str] | None:
        """Return the command-line flags that ask for this rule, or None if there are none."""
        return None


def _check_amount(rule: Rule, name: str, *, whole: bool = False, finite: bool = False) -> None:
    """Check that a rule's field is a number of 0 or more, and store it as an int or a float."""
    value = getattr(rule, name)
    is_plain = type(value) is int or (type(value) is float and not whole)
    if is_plain and 0 <= value < 1e308:
        return
    if isinstance(value, np.generic) or getattr(value, "shape", None) == ():
        value = value.item()
    allowed_types = numbers.Integral if whole else numbers.Real | np.floating
    if isinstance(value, bool) or not isinstance(value, allowed_types):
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
        return _tolerance_comparator(self.rtol, self.atol, equal_nan)

    def _element_rule(self, equal_nan: bool) -> ElementRule:
        return ElementRule("sum", self.rtol, self.atol, 0, nan_policy(equal_nan))

    def _flags(self) -> list[str]:
        return [f"--rtol={self.rtol}", f"--atol={self.atol}"]


@functools.lru_cache(64, typed=True)  # The tensors of a checkpoint share a few.
def _tolerance_comparator(rtol: float, atol: float, equal_nan: bool) -> Comparator:
    return Comparator(
        f"rtol={_amount_text(rtol)}, atol={_amount_text(atol)}",
        Tolerance(rtol, atol)._element_rule(equal_nan),
        strictness="close" if rtol or atol else "equal",
    )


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
        nan_equals: NanPolicy = "anything" if self.relaxed_nans else "nan"
        return Comparator(name, ElementRule("max", self.rel, self.abs, nan_equals=nan_equals))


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
        rule = ElementRule("ulps", max_ulps=self.n, nan_equals=nan_policy(equal_nan))
        return Comparator(f"{self.n} ulp", rule)

    def _flags(self) -> list[str]:
        return [f"--ulp={self.n}"]


@dataclasses.dataclass(frozen=True)
class Bitwise(Rule):
    """The same bits. Differing dtypes are widened exactly first.

    >>> tp.compare([0.0], [-0.0], Bitwise()).ok
    False
    """

    def _bind(self, actual: Source, expected: Source, equal_nan: bool) -> Comparator:
        return Comparator("the same bits", ElementRule("bits"), strictness="bitwise")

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
        norms = driver.norms(actual, expected) if actual.shape == expected.shape else Norms()
        allowed_squares = Fraction(self.limit) ** 2 * norms.expected
        is_over = norms.difference > allowed_squares
        atol = nearest_float(allowed_squares / norms.count, root=True) if is_over else math.inf
        return Comparator(
            f"a relative L2 error of {_amount_text(self.limit)}",
            ElementRule(atol=atol, nan_equals=nan_policy(equal_nan)),
            norm_limit=self.limit,
            is_over_norm_limit=is_over,
        )

    def _flags(self) -> list[str]:
        return [f"--rel-l2={self.limit}"]


@functools.cache
def default_tolerance(left: DType, right: DType) -> Tolerance:
    """Return the looser of the two dtypes' default tolerances."""
    formats = (dtypes.info(dtype).format for dtype in (left, right))
    defaults = [_DEFAULT_TOLERANCES.get(fmt.short_name if fmt else "", (0, 0)) for fmt in formats]
    return Tolerance(*map(max, zip(*defaults, strict=True)))
