"""The results of the reductions. The results of blocks merge into that of the whole, in any order.

A *position* is an element's row-major index in the whole tensor.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from tensorprint.dtypes import Array
from tensorprint.reduce.moments import ZERO, Moments, add_fractions, nearest_float

# Later digits of a relative error or a cosine depend on the order of the sums.
_STABLE_DIGITS = 12


class PartialStats(NamedTuple):
    """The statistics of some elements of a tensor. The range and the sums are of finite values."""

    finite: int = 0
    zeros: int = 0
    nans: int = 0
    infs: int = 0
    masked: int = 0
    low: Any = None  # For complex numbers, the range is that of their magnitudes.
    high: Any = None
    first_nonfinite: int | None = None  # a position
    sums: tuple[Moments, ...] = ()  # of the real parts and, for complex numbers, the imaginary
    sample: tuple[Array, ...] = ()  # finite values for the histogram, if they were asked for

    @classmethod
    def merge(cls, parts: Sequence[PartialStats]) -> PartialStats:
        parts = [part for part in parts if part.finite or part.nans or part.infs or part.masked]
        if len(parts) == 1:
            return parts[0]
        with_values = [part for part in parts if part.finite]
        sums = zip(*(part.sums for part in with_values), strict=False)
        return cls(
            finite=sum(part.finite for part in parts),
            zeros=sum(part.zeros for part in parts),
            nans=sum(part.nans for part in parts),
            infs=sum(part.infs for part in parts),
            masked=sum(part.masked for part in parts),
            low=min((part.low for part in with_values), default=None),
            high=max((part.high for part in with_values), default=None),
            first_nonfinite=_earliest(part.first_nonfinite for part in parts),
            sums=tuple(map(Moments.merge, sums)),
            sample=tuple(values for part in parts for values in part.sample),
        )

    @property
    def mean(self) -> Any:
        if not self.sums:
            return None
        real = self.sums[0].mean(self.finite)
        return real if len(self.sums) == 1 else complex(real, self.sums[1].mean(self.finite))

    @property
    def std(self) -> Any:
        if not self.sums:
            return None
        variance = add_fractions(moments.variance(self.finite) for moments in self.sums)
        return nearest_float(variance, root=True)


class Norms(NamedTuple):
    """Sums over the finite pairs, for the relative L2 error and the cosine.

    They are held as fractions, so that none overflows and merging is exact.
    """

    count: int = 0  # type: ignore[assignment]
    actual: Fraction = ZERO  # the sum of |actual|²
    expected: Fraction = ZERO  # the sum of |expected|²
    difference: Fraction = ZERO  # the sum of |actual - expected|²
    product: Fraction = ZERO  # the real part of the inner product

    @classmethod
    def merge(cls, parts: Sequence[Norms]) -> Norms:
        filled = [part for part in parts if part.count]
        if len(filled) < 2:
            return filled[0] if filled else cls()
        counts, *sums = zip(*filled, strict=True)
        return cls(sum(counts), *map(add_fractions, sums))

    @property
    def relative_error(self) -> float | None:
        if not self.expected:
            return None
        return _keep_stable_digits(nearest_float(self.difference / self.expected, root=True))

    @property
    def cosine(self) -> float | None:
        if not (self.actual and self.expected):
            return None
        size = nearest_float(self.product**2 / (self.actual * self.expected), root=True)
        size = min(_keep_stable_digits(size), 1.0)
        return -size if self.product < 0 else size


class Worst(NamedTuple):
    """A finite mismatch. The fields are ordered so that `max` picks the worst, then the first.

    `excess` is how far its error lies beyond what the rule allows.
    """

    excess: Any
    error: Any
    negated_position: int


@dataclasses.dataclass(frozen=True, eq=False)
class DiffStats:
    """The figures of the difference between some elements of two tensors."""

    actual: PartialStats = PartialStats()  # noqa: RUF009
    expected: PartialStats = PartialStats()  # noqa: RUF009
    mismatches: int = 0
    nonfinite_mismatches: int = 0  # the mismatches with a NaN, an inf or a mask: never outliers
    first_nonfinite_mismatch: int | None = None  # a position
    worst_finite: Worst | None = None
    max_abs_error: Any = 0
    max_rel_error: float = 0.0
    max_ulp_error: int = 0
    norms: Norms = Norms()  # noqa: RUF009
    rule_sums: tuple[float, ...] = ()  # for a rule that also tests the tensor as a whole

    @staticmethod
    def merge(parts: Sequence[DiffStats]) -> DiffStats:
        if len(parts) < 2:
            return parts[0] if parts else DiffStats()
        worst = (part.worst_finite for part in parts if part.worst_finite is not None)
        rule_sums = zip(*(part.rule_sums for part in parts if part.rule_sums), strict=True)
        return DiffStats(
            actual=PartialStats.merge([part.actual for part in parts]),
            expected=PartialStats.merge([part.expected for part in parts]),
            mismatches=sum(part.mismatches for part in parts),
            nonfinite_mismatches=sum(part.nonfinite_mismatches for part in parts),
            first_nonfinite_mismatch=_earliest(part.first_nonfinite_mismatch for part in parts),
            worst_finite=max(worst, default=None),
            max_abs_error=max(part.max_abs_error for part in parts),
            max_rel_error=max(part.max_rel_error for part in parts),
            max_ulp_error=max(part.max_ulp_error for part in parts),
            norms=Norms.merge([part.norms for part in parts]),
            rule_sums=tuple(map(sum, rule_sums)),
        )


def _earliest(positions: Iterable[int | None]) -> int | None:
    return min((position for position in positions if position is not None), default=None)


def _keep_stable_digits(number: Any) -> float:
    return float(f"{float(number):.{_STABLE_DIGITS}g}")
