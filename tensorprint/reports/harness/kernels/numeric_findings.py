"""Findings about a kernel's arithmetic: its precision, its formula, its range and its ties."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from tensorprint.formatting import numbers, text
from tensorprint.reports.harness.kernels.findings import KernelFinding
from tensorprint.reports.harness.kernels.regions import Output


@dataclasses.dataclass(frozen=True)
class TruncatesOutput(KernelFinding):
    """The result is right, but it is stored by truncating instead of rounding to nearest."""

    kind = "altered"
    shows_imprecision = True
    output: Output

    @property
    def details(self) -> Mapping[str, Any]:
        return {"how": "truncated store"}

    def describe(self) -> str:
        return f"its store truncates: its {self.output.describe()} is the reference's, cut toward zero."


@dataclasses.dataclass(frozen=True)
class NarrowsOutput(KernelFinding):
    """The result is right, but it is rounded to a narrower dtype than it should be."""

    kind = "altered"
    shows_imprecision = True
    output: Output
    dtype: str

    @property
    def details(self) -> Mapping[str, Any]:
        return {"how": "narrow store"}

    def describe(self) -> str:
        return f"it gives the reference's {self.output.describe()}, rounded to {self.dtype}."


@dataclasses.dataclass(frozen=True)
class LowPrecision(KernelFinding):
    """The errors are distributed as rounding errors are, but are too large."""

    kind = "precision"
    label = "Precision"
    shows_imprecision = True
    relative_error: float
    correct_bits: int
    dtype_bits: int  # the precision of the output's dtype

    @property
    def details(self) -> Mapping[str, Any]:
        return {"relative_error": self.relative_error}

    def describe(self) -> str:
        return (
            "the errors are spread as those of rounding are. They are"
            f" {numbers.format_significant(self.relative_error, 2)} of the values, as from keeping"
            f" {self.correct_bits} bits where its type has {self.dtype_bits}."
        )


@dataclasses.dataclass(frozen=True)
class OtherFormula(KernelFinding):
    """The error of an element is a smooth function of the same element of one input."""

    kind = "formula"
    output_name: str
    input_name: str
    is_relative: bool  # True if the relative error is the smooth one.
    largest_error: float
    at_value: float  # the input's value where the error is largest

    @property
    def blamed_inputs(self) -> tuple[str, ...]:
        return (self.input_name,)

    @property
    def details(self) -> Mapping[str, Any]:
        return {"output": self.output_name}

    def describe(self) -> str:
        name = self.input_name
        error = "relative error" if self.is_relative else "error"
        return (
            f"the {error} is a function of {name}'s value, and the error reaches"
            f" {numbers.format_significant(self.largest_error, 2)} near"
            f" {name} = {numbers.format_significant(self.at_value, 2)}."
            f" So it computes another function of {name} than the reference does."
        )


@dataclasses.dataclass(frozen=True)
class BiasedErrors(KernelFinding):
    """Nearly all errors have the same direction."""

    kind = "biased"
    direction: str  # "toward zero", "away from zero", "too low" or "too high"
    in_direction: int
    errors: int

    @property
    def details(self) -> Mapping[str, Any]:
        return {"side": self.direction}

    def describe(self) -> str:
        return (
            f"the errors go one way: {text.format_count_of(self.in_direction, 'error')} of"
            f" {text.format_count(self.errors)} are {self.direction}."
        )


@dataclasses.dataclass(frozen=True)
class PassesNormalized(KernelFinding):
    """The kernel passes once one input is shifted or scaled into the usual range of activations."""

    kind = "values"
    label = "Values"
    input_name: str
    how: Literal["centred", "smaller", "larger"]
    # What was unusual about the input: its mean, its largest magnitude, or its root mean square.
    statistic: float
    factor: float = 1  # by which the input was made smaller or larger
    had_overflow: bool = False  # True if the failing output held NaN or inf.

    @property
    def blamed_inputs(self) -> tuple[str, ...]:
        return (self.input_name,)

    @property
    def details(self) -> Mapping[str, Any]:
        return {"how": self.how}

    def describe(self) -> str:
        opening = f"it passes for {self.input_name} with"
        if self.how == "centred":
            return (
                f"{opening} its mean of {numbers.format_significant(self.statistic, 3)} taken away."
            )
        if self.how == "larger":
            return (
                f"{opening} its values, of about {numbers.format_significant(self.statistic, 2)}, times"
                f" {self.factor:.0f}, where no epsilon or underflow matters."
            )
        sentence = (
            f"{opening} its values, which reach {numbers.format_significant(self.statistic, 3)}, divided"
            f" by {self.factor:.0f}."
        )
        if self.had_overflow:
            sentence += " So its NaN or inf comes from an overflow."
        return sentence


class TiedElements(NamedTuple):
    """The wrong elements of an output, when every one of them is at a tie.

    A tie is either a step of the reference, as in `round` or `>`, or a choice among equal values,
    as in `argmax` or `topk`.
    """

    output_name: str
    elements: int
    is_excused: bool  # True if a correct kernel may break these ties differently.
    equal_values_in: str | None = None  # the input with the equal values; None for a step

    def describe(self) -> str:
        return f"{text.format_count_of(self.elements, 'element')} of {self.output_name}"


@dataclasses.dataclass(frozen=True)
class BreaksTiesDifferently(KernelFinding):
    """The kernel differs only at ties, which the reference always breaks in the same way."""

    kind = "ties"
    ties: TiedElements

    @property
    def blamed_inputs(self) -> tuple[str, ...]:
        source = self.ties.equal_values_in
        return () if source is None else (source,)

    @property
    def details(self) -> Mapping[str, Any]:
        return {"output": self.ties.output_name, "elements": self.ties.elements}

    def describe(self) -> str:
        opening = f"it differs only at ties: in {self.ties.describe()},"
        if self.ties.equal_values_in is not None:
            return (
                f"{opening} it picks other, equal values of {self.ties.equal_values_in}. The"
                " reference breaks ties by position, always the same way."
            )
        return (
            f"{opening} the inputs lie exactly on a step, which the reference takes the same way in"
            " every type. So the rule differs, as > does from >=, or rounding half away from zero"
            " does from half to even."
        )
