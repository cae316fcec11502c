"""The interface between `run_model` and a model format."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from tensorprint.dtypes import Array, DType


class Input(NamedTuple):
    """An input that a model declares."""

    name: str
    dtype: DType
    shape: tuple[int | str, ...] | None  # A string is a symbolic length, and None allows any shape.
    is_optional: bool = False


class Model(Protocol):
    """A model that can run in two ways. `onnx_model` and `stablehlo_model` implement this."""

    backend: str  # the name of the optimising runtime, which is under test
    interpreter: str  # the name of the format's reference implementation
    inputs: list[Input]
    signature: object  # equal for two models whose inputs and outputs have the same types

    def apply_preprocessor(self, preprocessor: Callable[[Any], Any]) -> Model:
        """Return the model that a user's `reference_preprocessor` makes from a copy of this one."""

    def run_backend(self, feeds: Mapping[str, Array], optimize: bool) -> dict[str, Any]:
        """Run the model on the backend, and return its outputs by name."""

    def run_reference(self, feeds: Mapping[str, Array]) -> dict[str, Any]:
        """Run the model on the interpreter, and return its outputs by name."""
