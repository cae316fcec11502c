"""What the harness needs of a model format."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from tensorprint.dtypes import Array, DType


class Input(NamedTuple):
    name: str
    dtype: DType
    shape: tuple[int | str, ...] | None  # A string is a symbolic length; None is any rank.
    is_optional: bool = False


class Model(Protocol):
    """One file for each format implements this."""

    backend: str
    interpreter: str
    inputs: list[Input]
    signature: object

    def edited(self, edit: Callable[[Any], Any]) -> Model: ...
    def run_backend(self, feeds: Mapping[str, Array], optimize: bool) -> dict[str, Any]: ...
    def run_reference(self, feeds: Mapping[str, Array]) -> dict[str, Any]: ...
