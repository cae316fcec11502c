"""Remarks on a kernel check: facts that qualify its verdict, mostly weaknesses of the reference."""

from __future__ import annotations

import abc
import dataclasses
from typing import Literal

from tensorprint.formatting import text
from tensorprint.reports.harness.kernels.numeric_findings import TiedElements


class Remark(abc.ABC):
    """A fact that qualifies the verdict on a kernel, and is printed after the findings."""

    @abc.abstractmethod
    def describe(self) -> str:
        """Return the remark as whole sentences."""


@dataclasses.dataclass(frozen=True)
class RandomReference(Remark):
    def describe(self) -> str:
        return (
            "The reference is random: two runs on the same inputs differ by more than rounding."
            " Turn its dropout off, as with .eval(), or seed it in each call."
        )


@dataclasses.dataclass(frozen=True)
class RaisedInBackward(Remark):
    """Both forward passes ran, so the exception came from computing the gradients."""

    def describe(self) -> str:
        return "The forward pass alone ran. grad=False checks only that."


@dataclasses.dataclass(frozen=True)
class NoElements(Remark):
    def describe(self) -> str:
        return "Neither side returns or writes any element."


@dataclasses.dataclass(frozen=True)
class NoFloat64Reference(Remark):
    """The reference cannot run in float64. If neither field is set, its result changes shape there."""

    error: str | None = None  # the exception that it raises
    narrow_ops: tuple[str, ...] = ()  # the torch ops in it that have no float64 version

    def describe(self) -> str:
        if self.error is not None:
            reason = self.error
        elif self.narrow_ops:
            reason = f"{', '.join(self.narrow_ops)} does not"
        else:
            reason = "its result then has another shape"
        return (
            f"The reference cannot run in float64 ({reason}), so its own rounding is in the"
            " expected values."
        )


@dataclasses.dataclass(frozen=True)
class MissingOutput(Remark):
    side: Literal["kernel", "reference"]
    output_name: str

    def describe(self) -> str:
        return f"The {self.side} returns no {self.output_name}."


@dataclasses.dataclass(frozen=True)
class OtherDtype(Remark):
    output_name: str
    kernel_dtype: str
    reference_dtype: str

    def describe(self) -> str:
        return (
            f"The kernel's {self.output_name} is {self.kernel_dtype}, where the reference's is"
            f" {self.reference_dtype}."
        )


@dataclasses.dataclass(frozen=True)
class ExcusedTies(Remark):
    """The kernel breaks ties differently from the reference, as a correct kernel may."""

    ties: TiedElements

    def describe(self) -> str:
        elements = self.ties.describe()
        if self.ties.equal_values_in is None:
            return f"It takes the other side of a tie in {elements}, as rounding may."
        return (
            f"At ties, in {elements}, it picks other, equal values of {self.ties.equal_values_in}."
            " The reference's order among those follows no rule."
        )


@dataclasses.dataclass(frozen=True)
class DtypeDependentReference(Remark):
    """The reference's own run and its float64 run differ by more than rounding."""

    output_name: str
    kernel_matches_only_float64: bool

    def describe(self) -> str:
        remark = (
            f"In float64 the reference's {self.output_name} changes by more than rounding: it sums"
            " in 16 bits, or goes by its inputs' dtype, as finfo(x.dtype) or a random draw does."
        )
        if self.kernel_matches_only_float64:
            return (
                f"{remark} The kernel matches only the float64 run, which may be another formula."
            )
        return f"{remark} So the kernel was held to the reference's own run."


@dataclasses.dataclass(frozen=True)
class NonfiniteReference(Remark):
    """The reference's output holds NaN, or nothing but infinities."""

    output_name: str
    elements: int  # that are NaN or inf
    disagreements: int  # where the reference gives NaN and the kernel does not

    def describe(self) -> str:
        if self.disagreements:
            kernel = f"differs from it in {text.format_count(self.disagreements)} of those"
        else:
            kernel = "agrees with it there"
        return (
            f"The reference is itself not finite in {text.format_count_of(self.elements, 'element')} of"
            f" {self.output_name}, and the kernel {kernel}."
        )


@dataclasses.dataclass(frozen=True)
class AllZeroReference(Remark):
    def describe(self) -> str:
        return "The reference's result is all zeros, so these inputs show little. Try others."


@dataclasses.dataclass(frozen=True)
class IllConditioned(Remark):
    """The tolerance of an output is so wide that a gross error would pass."""

    output_name: str

    def describe(self) -> str:
        return (
            f"Rounding alone moves the reference's {self.output_name} so far that a gross error"
            " would pass. Let the reference sum in float32, or use inputs on which less cancels."
        )
