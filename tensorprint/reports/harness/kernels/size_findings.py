"""The finding that says at which sizes a kernel fails."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from tensorprint.reports.harness.kernels.findings import KernelFinding


class SizeCondition(NamedTuple):
    """A condition on one size, under which the kernel fails."""

    name: str
    relation: Literal["not a multiple of", "not a power of two", "greater than", "equal to"]
    operand: int = 0
    passing_values: tuple[int, ...] = ()  # for "equal to": the other listed values, which pass

    def describe(self) -> str:
        if self.relation == "not a multiple of":
            return f"{self.name} % {self.operand} != 0"
        if self.relation == "not a power of two":
            return f"{self.name} is not a power of two"
        if self.relation == "greater than":
            return f"{self.name} > {self.operand}"
        others = " or ".join(map(str, self.passing_values))
        return f"{self.name}={self.operand}, and not {others}"


@dataclasses.dataclass(frozen=True)
class FailsAtSizes(KernelFinding):
    """The conditions on the sizes under which the kernel fails, and its smallest known failure."""

    kind = "sizes"
    label = "Sizes"
    conditions: tuple[SizeCondition, ...]
    always_fails: bool  # False if it passed at some sizes that meet the conditions.
    smallest: Mapping[str, int]
    was_shrunk: bool  # False if `smallest` is where the search began.

    @property
    def follows_tiles(self) -> bool:
        """Whether it fails when a size is not a multiple of some tile size."""
        return any(condition.relation == "not a multiple of" for condition in self.conditions)

    @property
    def blamed_sizes(self) -> tuple[str, ...]:
        return tuple(condition.name for condition in self.conditions)

    @property
    def details(self) -> Mapping[str, Any]:
        return {
            "rules": [condition.describe() for condition in self.conditions],
            "follows_tiles": self.follows_tiles,
            "smallest": self.smallest,
        }

    def describe(self) -> str:
        smallest = f"smallest found to fail is {describe_sizes(self.smallest)}."
        if not self.conditions:
            return f"the {smallest}"
        when = "when" if self.always_fails else "only when"
        conditions = " and ".join(condition.describe() for condition in self.conditions)
        sentence = f"it fails {when} {conditions}."
        return f"{sentence} The {smallest}" if self.was_shrunk else sentence


def describe_sizes(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())
