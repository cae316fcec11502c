"""A rule with a tolerance for each element, such as a quantised format's own rounding error."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from tensorprint import dtypes
from tensorprint.comparison.comparators import Comparator, nan_policy
from tensorprint.comparison.rules import Rule
from tensorprint.formatting import numbers
from tensorprint.reduce.block_diff import BlockDiff
from tensorprint.reduce.exact import BlockVerdict, verdict_from_excess
from tensorprint.reduce.rule import ElementRule
from tensorprint.sources.base import Source
from tensorprint.sources.rounding import Rounding, magnitudes
from tensorprint.sources.views import Computed


@dataclasses.dataclass(frozen=True)
class PerElementTolerance(Rule):
    """A rule under which each element may be off by its value in `bounds`.

    A non-empty `global_failure` is a message that fails the tensor, whatever its elements are.
    """

    name: str
    bounds: Source
    global_failure: str = ""

    def _bind(self, actual: Source, expected: Source, equal_nan: bool) -> Comparator:
        return _BoundsComparator(
            self.name,
            functools.partial(_test_bounds, equal_nan),
            checks_dtype=False,
            is_adjustable=False,
            operands=(self.bounds,),
            global_failure=self.global_failure,
        )


@dataclasses.dataclass(frozen=True, eq=False)
class _BoundsComparator(Comparator):
    global_failure: str = ""

    def global_failures(self, rule_sums: Sequence[float], size: int) -> list[str]:
        return [self.global_failure] if self.global_failure else []

    def describe_bound(self, pair: BlockDiff) -> str:
        return f"{numbers.format_significant(float(pair.operands[0][0]), 2)} is allowed"

    def for_predictions(self) -> Comparator:
        return dataclasses.replace(self, rule=functools.partial(_test_bounds, True))


def _test_bounds(equal_nan: bool, pair: BlockDiff) -> BlockVerdict:
    """Fail each element whose error exceeds its bound. The bounds are in `pair.operands[0]`."""
    # A bound that is NaN or infinite allows nothing.
    excess = pair.error if pair.is_text else pair.error - np.nan_to_num(pair.operands[0], posinf=0)
    return verdict_from_excess(pair, excess, ElementRule(nan_equals=nan_policy(equal_nan)))


def rounding_bounds(quantised: Source, original: Source) -> Source | None:
    """Return how far quantising `original` may have moved each element; None if not quantised."""
    if not isinstance(quantised.rounding, Rounding):
        return None
    if original.shape != quantised.shape or dtypes.info(original.dtype).kind == "text":
        return None
    return quantised.rounding.cap_for(original)


def largest_original(source: Source) -> Source:
    """Return the largest magnitudes that a tensor may have had before it was quantised.

    A tensor that is not quantised is returned as it is.
    """
    bounds = rounding_bounds(source, source)
    if bounds is None:
        return source
    return Computed(lambda values, error: magnitudes(values) + error, bounds.dtype, source, bounds)


def rounding_rule(sides: Sequence[Source], bounds: Sequence[Source | None]) -> Rule | None:
    """Return the rule that allows the sum of two sides' `rounding_bounds`, if either has any."""
    known = [side_bounds for side_bounds in bounds if side_bounds is not None]
    if not known or sides[0].shape != sides[1].shape:
        return None
    formats = [
        side.storage or "its format"
        for side, side_bounds in zip(sides, bounds, strict=True)
        if side_bounds is not None
    ]
    total = known[0] if len(known) == 1 else Computed(np.add, known[0].dtype, *known)
    return PerElementTolerance(f"the rounding of {' and '.join(formats)}", total)
