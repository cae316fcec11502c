"""The finding that the reference gives the kernel's output on mutated inputs, and the mutations."""

from __future__ import annotations

import abc
import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, NamedTuple

from tensorprint.formatting import numbers
from tensorprint.reports.causes.phrases import subscript
from tensorprint.reports.harness.kernels.findings import KernelFinding
from tensorprint.reports.harness.kernels.regions import Output


class Mutation(abc.ABC):
    """A change to the inputs that imitates a common bug."""

    how: ClassVar[str]  # the public name of this kind of change, in `Finding.details`

    @abc.abstractmethod
    def describe(self) -> str:
        """Return a noun phrase for the mutated input, such as "x with axes 0 and 1 swapped"."""


@dataclasses.dataclass(frozen=True)
class ReproducedByMutation(KernelFinding):
    """On mutated inputs, the reference gives the kernel's output."""

    kind = "altered"
    output: Output
    mutation: Mutation
    mutated_inputs: tuple[str, ...]
    only_rounds_floats: bool = False

    @property
    def is_fitted(self) -> bool:
        """Whether the mutation has a free parameter, which could fit an error of another cause."""
        return isinstance(self.mutation, FittedFactor)

    @property
    def label(self) -> str | None:
        return "Fit" if self.is_fitted else None

    @property
    def blamed_inputs(self) -> tuple[str, ...]:
        return self.mutated_inputs

    @property
    def shows_imprecision(self) -> bool:
        return self.only_rounds_floats

    @property
    def details(self) -> Mapping[str, Any]:
        if self.is_fitted:
            return {"how": self.mutation.how, "fitted": True}
        return {"how": self.mutation.how}

    def describe(self) -> str:
        output, mutation = self.output.describe(), self.mutation.describe()
        sentence = f"it gives the reference's {output} for {mutation}."
        if self.is_fitted:
            sentence += " That factor was fitted, and may stand for another cause."
        return sentence


@dataclasses.dataclass(frozen=True)
class Inverted(Mutation):
    """A boolean mask is negated, or a float input is replaced by its reciprocal."""

    how = "inverted"
    name: str
    is_boolean: bool

    def describe(self) -> str:
        return f"{self.name} inverted" if self.is_boolean else f"1 / {self.name}"


@dataclasses.dataclass(frozen=True)
class Dropped(Mutation):
    """An input is replaced by a constant that has no effect in a sum or a product."""

    how = "dropped"
    name: str
    constant: int

    def describe(self) -> str:
        return f"{self.name} set to {self.constant}, as if it were dropped"


@dataclasses.dataclass(frozen=True)
class OffByOne(Mutation):
    """Every element of an input is 1 higher, or 1 lower."""

    how = "offset"
    name: str
    step: int  # 1 or -1

    def describe(self) -> str:
        return f"{self.name} + 1" if self.step > 0 else f"{self.name} - 1"


@dataclasses.dataclass(frozen=True)
class Negated(Mutation):
    how = "scaled"
    name: str

    def describe(self) -> str:
        return f"-{self.name}"


@dataclasses.dataclass(frozen=True)
class Transposed(Mutation):
    """Two axes of an input are swapped.

    Axes of equal length swap in place. Otherwise the shape is kept, and either the transposed
    tensor's memory is read with the original shape, or the original memory with the transposed one.
    """

    how = "transposed"
    name: str
    axes: tuple[int, int]
    way: Literal["in place", "transposed memory", "transposed reading"]

    def describe(self) -> str:
        axes = f"axes {self.axes[0]} and {self.axes[1]}"
        if self.way == "in place":
            return f"{self.name} with {axes} swapped"
        if self.way == "transposed memory":
            return f"the memory of {self.name} with {axes} swapped"
        return f"{self.name} read as if {axes} were stored the other way round"


@dataclasses.dataclass(frozen=True)
class Reindexed(Mutation):
    """An input is read at a wrong index along one axis."""

    how = "indexed"
    name: str
    ndim: int
    axis: int
    expression: str  # the index that is read, as Python code in the right index `i`

    def describe(self) -> str:
        wrong = subscript({self.axis: self.expression}, self.ndim)
        right = subscript({self.axis: "i"}, self.ndim)
        return f"{self.name}{wrong} in place of {self.name}{right}"


@dataclasses.dataclass(frozen=True)
class WrongRowStride(Mutation):
    how = "stride"
    name: str
    stride: int
    right_stride: int

    def describe(self) -> str:
        return f"{self.name} read with a row stride of {self.stride}, not {self.right_stride}"


@dataclasses.dataclass(frozen=True)
class Swapped(Mutation):
    """Two inputs of one shape change places."""

    how = "swapped"
    first: str
    second: str

    def describe(self) -> str:
        return f"{self.first} and {self.second} swapped"


@dataclasses.dataclass(frozen=True)
class Substituted(Mutation):
    """One input is used for another of the same shape as well as for itself."""

    how = "swapped"
    used: str
    replaced: str

    def describe(self) -> str:
        return f"{self.used} in place of {self.replaced}"


@dataclasses.dataclass(frozen=True)
class ZeroPadded(Mutation):
    """Axes of one length are padded with zeros up to a whole number of tiles."""

    how = "padded"
    names: tuple[str, ...]
    axes: tuple[int, ...]
    length: int
    padded_length: int

    def describe(self) -> str:
        axes = " and ".join(map(str, self.axes))
        return (
            f"axis {axes} of {', '.join(self.names)} padded with zeros from {self.length} to"
            f" {self.padded_length}"
        )


@dataclasses.dataclass(frozen=True)
class OtherArgument(Mutation):
    """An argument that is a Python number or a flag has another value."""

    how = "argument"
    name: str
    value: float
    given_value: float

    def describe(self) -> str:
        return f"{self.name}={self.value}, not {self.given_value}"


@dataclasses.dataclass(frozen=True)
class Rounded(Mutation):
    """Inputs are converted to a narrower float format."""

    how = "rounded"
    names: tuple[str, ...]
    format_name: str
    is_truncated: bool

    def describe(self) -> str:
        verb = "truncated" if self.is_truncated else "rounded"
        return f"{' and '.join(self.names)} {verb} to {self.format_name}"


class LengthRatio(NamedTuple):
    """A ratio of two axis lengths, or its square root, such as the n/(n - 1) of a sample variance."""

    numerator: int
    denominator: int
    is_square_root: bool

    @property
    def value(self) -> float:
        ratio = self.numerator / self.denominator
        return math.sqrt(ratio) if self.is_square_root else ratio

    def describe(self) -> str:
        ratio = str(self.numerator)
        if self.denominator != 1:
            ratio += f"/{self.denominator}"
        return f"sqrt({ratio})" if self.is_square_root else ratio


@dataclasses.dataclass(frozen=True)
class FittedFactor(Mutation):
    """An input is multiplied by a factor that was fitted to the kernel's output."""

    how = "scaled"
    name: str
    factor: float
    matching_ratio: LengthRatio | None

    def describe(self) -> str:
        # Three digits of the factor's distance from 1, so that 1.00193 does not read as 1.
        distance_from_one = abs(self.factor - 1) or 1
        digits = 3 + max(int(-math.log10(distance_from_one)), 0)
        phrase = f"{self.name} times {numbers.format_significant(self.factor, digits)}"
        is_whole_number = float(f"{self.factor:.{digits}g}").is_integer()
        if self.matching_ratio is not None and not is_whole_number:
            phrase += f" (about {self.matching_ratio.describe()})"
        return phrase
