"""A rule as it applies to two given tensors. Other code need not know the kind of rule."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

from tensorprint.dtypes import Array
from tensorprint.reduce import host
from tensorprint.reduce.block_diff import BlockDiff
from tensorprint.reduce.exact import CustomRule
from tensorprint.reduce.rule import ElementRule, NanPolicy
from tensorprint.sources.base import Source


@dataclasses.dataclass(frozen=True, eq=False)
class Comparator:
    """The test for each pair of elements, and what a report needs to know of the rule.

    A rule that also tests the tensor as a whole, or whose tolerance differs from element to
    element, has a subclass.
    """

    name: str  # completes "the mismatches are outside ..."
    rule: ElementRule | CustomRule
    strictness: Literal["close", "equal", "bitwise"] = "close"
    checks_dtype: bool = True
    is_adjustable: bool = True  # False where advice on a looser tolerance is no help
    norm_limit: float | None = None  # the limit of the relative L2 error, if that is the rule
    is_over_norm_limit: bool = False
    operands: Sequence[Source] = ()  # more tensors of the same shape that a custom rule reads

    @property
    def atol(self) -> Any:
        """The absolute tolerance, or 0 if the rule has none."""
        return self.rule.atol if isinstance(self.rule, ElementRule) else 0

    def mismatches(self, arrays: Sequence[Array]) -> Array:
        """Return a mask of the mismatches among actual, expected and the operands.

        The arrays have one shape, and may be masked.
        """
        return host.find_mismatches(arrays, self.rule)

    def global_failures(self, rule_sums: Sequence[float], size: int) -> list[str]:
        """Return a message for each failed test of the tensor as a whole.

        `rule_sums` are the totals that a custom rule gathered over all `size` elements.
        """
        return []

    def describe_bound(self, pair: BlockDiff) -> str | None:
        """Describe the error that one pair may have; None if the rule's name says it."""
        return None

    def for_predictions(self) -> Comparator:
        """Return a comparator for testing actual against values that a diagnosis predicts.

        A predicted NaN matches a NaN. Predictions are computed in float64, so a bitwise rule
        becomes a test for equal values.
        """
        if not isinstance(self.rule, ElementRule) or self.rule.nan_equals == "anything":
            return self
        if self.rule.kind == "bits":
            return EQUAL_VALUES
        return dataclasses.replace(self, rule=self.rule._replace(nan_equals="nan"))


# Passes equal values, and a NaN against a NaN.
EQUAL_VALUES = Comparator("equality", ElementRule(nan_equals="nan"), "equal")


def nan_policy(equal_nan: bool) -> NanPolicy:
    return "nan" if equal_nan else "nothing"
