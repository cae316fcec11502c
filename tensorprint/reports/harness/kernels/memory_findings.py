"""Findings about the memory that a kernel reads and writes."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from tensorprint.reports.harness.kernels.findings import KernelFinding
from tensorprint.reports.harness.kernels.regions import Output, Region
from tensorprint.reports.harness.problems import WroteOutside, describe_stray_write

_POISON_NOTE = "Any NaN there is what the check filled it with."
_PASSES_WITH_ZEROS = "With zeros there, it passes."


@dataclasses.dataclass(frozen=True)
class WritesOutOfBounds(KernelFinding):
    """The kernel wrote to the memory just before or after an input, or between its elements."""

    kind = "writes"
    write: WroteOutside

    @property
    def blamed_inputs(self) -> tuple[str, ...]:
        return (self.write.name,)

    @property
    def details(self) -> Mapping[str, Any]:
        write = self.write
        return {"where": write.where, "distance": write.distance, "elements": write.elements}

    def describe(self) -> str:
        return f"it {describe_stray_write(self.write)}."


@dataclasses.dataclass(frozen=True)
class _WritesInsideInput(KernelFinding):
    """The kernel wrote other elements of the argument `input_name` than the reference does."""

    kind = "writes"
    input_name: str

    @property
    def blamed_inputs(self) -> tuple[str, ...]:
        return (self.input_name,)

    @property
    def details(self) -> Mapping[str, Any]:
        return {"where": "inside"}


@dataclasses.dataclass(frozen=True)
class ChangesInput(_WritesInsideInput):
    """The kernel changed an input that the reference only reads."""

    def describe(self) -> str:
        return (
            f"it changes {self.input_name}, which the reference leaves as it is. If it may, pass"
            f" scratch=({self.input_name!r},)."
        )


@dataclasses.dataclass(frozen=True)
class WritesOtherElements(_WritesInsideInput):
    """Both sides update a part of an argument, such as a KV cache, but not the same part."""

    extra: Region | None  # what only the kernel changes
    missed: Region | None  # what only the reference changes

    def describe(self) -> str:
        clauses = []
        if self.extra is not None:
            clauses.append(f"changes {self.extra.describe()}, which the reference leaves as it is")
        if self.missed is not None:
            clauses.append(
                f"leaves {self.missed.describe()} as it was, which the reference changes"
            )
        return f"it {'; and '.join(clauses)}."


@dataclasses.dataclass(frozen=True)
class UsesUninitializedMemory(KernelFinding):
    """A region of the output changes with what `np.empty` or `torch.empty` returned."""

    kind = "unwritten"
    region: Region
    is_never_written: bool
    passes_with_zeros: bool

    @property
    def details(self) -> Mapping[str, Any]:
        return {"output": self.region.name}

    def describe(self) -> str:
        place = self.region.describe()
        if self.is_never_written:
            return f"it never writes {place}, which keeps what its new memory held. {_POISON_NOTE}"
        sentences = [f"it reads new memory before writing it, and that reaches {place}."]
        if self.passes_with_zeros:
            sentences.append(_PASSES_WITH_ZEROS)
        return " ".join([*sentences, _POISON_NOTE])


@dataclasses.dataclass(frozen=True)
class UsesOldBufferContents(KernelFinding):
    """A region of the output changes with the contents of a buffer that the reference overwrites."""

    kind = "unwritten"
    buffer_name: str
    region: Region
    effect: Literal["never written", "accumulated", "read"]
    passes_with_zeros: bool

    @property
    def blamed_inputs(self) -> tuple[str, ...]:
        return (self.buffer_name,)

    @property
    def details(self) -> Mapping[str, Any]:
        return {"output": self.region.name}

    def describe(self) -> str:
        place = self.region.describe()
        if self.effect == "never written":
            sentences = [f"it never writes {place}."]
        elif self.effect == "accumulated":
            sentences = [f"it adds to what {place} held, where the reference overwrites it."]
        else:
            sentences = [
                f"{place} depends on what {self.buffer_name} held before the call; the"
                " reference's does not."
            ]
        if self.passes_with_zeros:
            sentences.append(f"It passes if {self.buffer_name} starts as zeros.")
        return " ".join([*sentences, _POISON_NOTE])


@dataclasses.dataclass(frozen=True)
class ReadsOutOfBounds(KernelFinding):
    """The output changes with the memory around or between the elements of some inputs."""

    kind = "outside"
    output: Output
    input_names: tuple[str, ...]
    passes_with_zeros: bool

    @property
    def blamed_inputs(self) -> tuple[str, ...]:
        return self.input_names

    @property
    def details(self) -> Mapping[str, Any]:
        return {"output": self.output.name}

    def describe(self) -> str:
        sentence = (
            f"it reads outside {' and '.join(self.input_names)}: its {self.output.describe()}"
            " changes with the memory between and around the elements."
        )
        return f"{sentence} {_PASSES_WITH_ZEROS}" if self.passes_with_zeros else sentence


@dataclasses.dataclass(frozen=True)
class Nondeterministic(KernelFinding):
    """Two calls with the same inputs differ by more than rounding."""

    kind = "unstable"
    region: Region
    elements: int

    @property
    def details(self) -> Mapping[str, Any]:
        return {"output": self.region.name, "differing": self.elements}

    def describe(self) -> str:
        return (
            "two runs on the same inputs differ by more than rounding, in"
            f" {self.region.describe()}. That takes a race, a random draw, or memory that it does"
            " not reset."
        )


class UnusualLayout(NamedTuple):
    """How an input lies in memory. The strides and the offset count elements."""

    name: str
    strides: tuple[int, ...]
    contiguous_strides: tuple[int, ...]
    storage_offset: int
    misalignment: int  # bytes past a 16-byte boundary

    def describe(self) -> str:
        """Return the first way in which it differs from a new contiguous tensor."""
        if self.strides != self.contiguous_strides:
            return f"{self.name} has the strides {self.strides}, not {self.contiguous_strides}"
        if self.storage_offset:
            return f"{self.name} has a storage offset of {self.storage_offset}"
        return f"{self.name} starts {self.misalignment} bytes past a 16-byte boundary"


@dataclasses.dataclass(frozen=True)
class FailsOnLayout(KernelFinding):
    """The kernel passes once these inputs are replaced by contiguous copies."""

    kind = "layout"
    label = "Layout"
    layouts: tuple[UnusualLayout, ...]

    @property
    def blamed_inputs(self) -> tuple[str, ...]:
        return tuple(layout.name for layout in self.layouts)

    def describe(self) -> str:
        reasons = " and ".join(layout.describe() for layout in self.layouts)
        return f"it fails as {reasons}. On contiguous copies it passes."


@dataclasses.dataclass(frozen=True)
class FailsOnAliasing(KernelFinding):
    """The kernel passes once inputs that share memory are replaced by separate copies."""

    kind = "layout"
    label = "Layout"
    alias_groups: tuple[tuple[str, ...], ...]
    copied_inputs: tuple[str, ...]

    @property
    def blamed_inputs(self) -> tuple[str, ...]:
        return self.copied_inputs

    def describe(self) -> str:
        groups = "; ".join(" and ".join(group) for group in self.alias_groups)
        return f"it fails as {groups} share memory. On separate copies it passes."
