"""The findings that say which variant of the inputs made a kernel fail under `explore`."""

from __future__ import annotations

import abc
import dataclasses
import enum
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, TypeAlias

from tensorprint.reports.harness.kernels.findings import KernelFinding
from tensorprint.reports.harness.kernels.size_findings import describe_sizes

Family: TypeAlias = Literal["sizes", "layouts", "values"]
FAMILIES: tuple[Family, ...] = ("sizes", "layouts", "values")

_LAYOUT_PHRASES = {
    "transposed": "transposed",
    "padded": "a slice of wider rows",
    "stepped": "stepped, as [..., ::2] is",
    "offset": "at an odd offset in its storage",
    "expanded": "expanded, with a stride of 0",
    "expanded scalar": "one expanded number, as after .sum()",
}


class ValuePattern(enum.Enum):
    """The kinds of edge values that `explore` tries. Each value is the phrase after an input's name."""

    LARGE = "is large"
    HUGE = "is huge"
    SMALL = "is small"
    LARGE_MEAN = "has a large mean"
    FAR_BELOW_ZERO = "is far below zero"
    NEGATIVE_ROWS = "has rows that are all negative"
    ZERO_ROWS = "has rows of zeros"
    TIES = "has ties"
    HALVES = "holds exact halves"
    ROUND_NUMBERS = "holds round numbers, such as 0, 1 and 3/32"
    OUTLIERS = "has a few outliers"
    CONSTANT_ROWS = "has constant rows"
    ALL_ZEROS = "is all zeros"
    ZEROS_AND_ONES = "holds exact zeros and ones"
    EQUAL_ROWS = "has the same values in some rows"
    BANNED_COLUMNS = "has columns of -1e9, or of its dtype's minimum"
    MINUS_INF_COLUMNS = "has columns of -inf"
    LOWEST_ROWS = "has rows of its dtype's minimum"
    LONG_POSITIONS = "is beyond 65,536"
    REVERSED = "is reversed along its last axis, as by padding on the other side"
    ALL_FALSE = "is all False"
    FALSE_ENDS = "has rows that end with False"
    MASKED_ENDS = "has rows that end masked"
    FALSE_ROWS = "has rows that are all False"
    TRUE_ROWS = "has rows that are all True"
    FALSE_STARTS = "has rows that start with False"
    MASKED_ROWS = "has fully masked rows"
    MASKED_STARTS = "has rows that start masked"


# The patterns that change several inputs at once.
_PLURAL_PHRASES = {
    ValuePattern.LARGE_MEAN: "have a large mean",
    ValuePattern.EQUAL_ROWS: "have the same values in some rows",
}


class Trigger(KernelFinding):
    """The change to the given inputs that makes the kernel fail."""

    kind = "trigger"
    label = "Trigger"
    family: ClassVar[Family]

    @property
    def details(self) -> Mapping[str, Any]:
        return {"family": self.family}

    @abc.abstractmethod
    def describe_change(self) -> str:
        """Return a phrase such as "x is transposed"."""

    def describe(self) -> str:
        return f"it passes on the inputs given, and fails only when {self.describe_change()}."


@dataclasses.dataclass(frozen=True)
class SizeTrigger(Trigger):
    family = "sizes"
    changed_sizes: Mapping[str, int]

    def describe_change(self) -> str:
        return describe_sizes(self.changed_sizes)

    def describe(self) -> str:
        return f"it passes at the sizes given, and fails at {self.describe_change()}."


@dataclasses.dataclass(frozen=True)
class LayoutTrigger(Trigger):
    family = "layouts"
    input_name: str
    layout: str

    @property
    def blamed_inputs(self) -> tuple[str, ...]:
        return (self.input_name,)

    def describe_change(self) -> str:
        return f"{self.input_name} is {_LAYOUT_PHRASES[self.layout]}"


@dataclasses.dataclass(frozen=True)
class ValueTrigger(Trigger):
    family = "values"
    input_names: tuple[str, ...]
    pattern: ValuePattern

    @property
    def blamed_inputs(self) -> tuple[str, ...]:
        """The changed input. When several were changed together, none of them is singled out."""
        return self.input_names if len(self.input_names) == 1 else ()

    def describe_change(self) -> str:
        if len(self.input_names) == 1:
            return f"{self.input_names[0]} {self.pattern.value}"
        return f"{' and '.join(self.input_names)} {_PLURAL_PHRASES[self.pattern]}"
