"""Findings about which parts of its inputs a kernel's output depends on."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tensorprint.formatting import text
from tensorprint.nditer import Index, Shape
from tensorprint.reports.harness.kernels.findings import KernelFinding
from tensorprint.reports.harness.kernels.regions import Output, Region, describe_regions


class IgnoredPart(NamedTuple):
    """Ranges along one axis of an input that the reference uses and the kernel does not."""

    name: str
    shape: Shape
    axis: int
    ranges: tuple[range, ...]
    is_complete: bool = True  # False if the kernel also ignores indices outside these ranges.

    @property
    def length(self) -> int:
        """The number of indices in the ranges."""
        return sum(map(len, self.ranges))

    @property
    def is_whole_input(self) -> bool:
        return not self.shape or self.length == self.shape[self.axis]

    @property
    def regions(self) -> list[Region]:
        return [Region(self.name, self.shape, {self.axis: indices}) for indices in self.ranges]


@dataclasses.dataclass(frozen=True)
class IgnoresParts(KernelFinding):
    """Parts of the inputs can change with no effect on the output, although the reference uses them."""

    kind = "ignores"
    output: Output
    parts: tuple[IgnoredPart, ...]
    # With the parts set to this value, the reference gives the kernel's output. None if none does.
    reproducing_fill: float | None

    @property
    def blamed_inputs(self) -> tuple[str, ...]:
        return tuple(part.name for part in self.parts)

    @property
    def details(self) -> Mapping[str, Any]:
        ranges = [
            {
                "input": part.name,
                "axis": part.axis,
                "range": [indices.start, indices.stop, indices.step],
            }
            for part in self.parts
            for indices in part.ranges
        ]
        return {"parts": ranges, "reproduced": self.reproducing_fill is not None}

    def describe(self) -> str:
        regions = [region for part in self.parts for region in part.regions]
        subject = "it" if self.output.is_only_output else f"its {self.output.name}"
        sentence = f"{subject} ignores {describe_regions(regions)}"
        if not all(part.is_complete for part in self.parts):
            sentence += ", among other parts"
        if self.reproducing_fill is None:
            return f"{sentence}."
        pronoun = "those" if len(regions) > 1 else "that"
        return (
            f"{sentence}. With {pronoun} set to {self.reproducing_fill}, the reference gives its"
            f" {self.output.describe()}."
        )


@dataclasses.dataclass(frozen=True)
class WrongDependencies(KernelFinding):
    """One wrong element depends on other parts of the inputs than it does in the reference."""

    output_name: str
    index: Index
    extra: Mapping[str, Sequence[Region]]  # by input, what only the kernel's element depends on
    missed: Mapping[str, Sequence[Region]]  # by input, what only the reference's depends on

    @property
    def kind(self) -> str:
        return "depends" if self.extra else "ignores"

    @property
    def blamed_inputs(self) -> tuple[str, ...]:
        return tuple({**self.extra, **self.missed})

    @property
    def details(self) -> Mapping[str, Any]:
        return {
            "output": self.output_name,
            "index": self.index,
            "depends": _describe_by_input(self.extra),
            "ignores": _describe_by_input(self.missed),
        }

    def describe(self) -> str:
        subject = self.output_name
        if self.index:
            subject += text.format_bracketed(self.index)
        sentences = []
        if self.extra:
            parts = " and ".join(_describe_by_input(self.extra).values())
            sentences.append(f"{subject} depends on {parts}; the reference's does not.")
            subject = "It"
        if self.missed:
            parts = " and ".join(_describe_by_input(self.missed).values())
            sentences.append(f"{subject} ignores {parts}, which the reference's depends on.")
        return " ".join(sentences)


@dataclasses.dataclass(frozen=True)
class PropagatesNonfinite(KernelFinding):
    """The output's NaN or inf goes away when the non-finite elements of an input are set to 0."""

    kind = "nonfinite input"
    output: Output
    source: Region
    has_nan: bool  # False if the source holds only infinities.
    is_used_by_reference: bool

    @property
    def blamed_inputs(self) -> tuple[str, ...]:
        return (self.source.name,)

    @property
    def details(self) -> Mapping[str, Any]:
        return {"output": self.output.name}

    def describe(self) -> str:
        value = "NaN" if self.has_nan else "inf"
        sentence = f"the {value} in {self.source.describe()} reaches its {self.output.describe()}."
        if self.is_used_by_reference:
            return f"{sentence} The reference's result stays finite."
        return f"{sentence} The reference does not use those elements; 0 times {value} is NaN."


def _describe_by_input(regions: Mapping[str, Sequence[Region]]) -> dict[str, str]:
    return {name: describe_regions(parts) for name, parts in regions.items()}
