"""The compiled core. An operation returns None if float64 cannot hold a value or a difference."""

from typing import Any, TypeAlias

from tensorprint.dtypes import Array

_Format: TypeAlias = tuple[int, int, int, bool, bytes]
_Rule: TypeAlias = tuple[int, float, float, float, int]

INTERFACE_VERSION: int

def transpose(source: Array, target: Array, /) -> None: ...
def instruction_sets() -> tuple[str, ...]: ...
def all_close(
    instruction_set: str,
    actual: Array,
    actual_format: _Format,
    expected: Array,
    expected_format: _Format,
    rule: _Rule,
    /,
) -> bool | None: ...
def compare(
    instruction_set: str,
    actual: Array,
    actual_format: _Format,
    expected: Array,
    expected_format: _Format,
    rule: _Rule,
    marks: Array,
    /,
) -> tuple[tuple[Any, ...], tuple[Any, ...], tuple[Any, ...]] | None: ...
def stats(
    instruction_set: str, values: Array, values_format: _Format, pivot: float, /
) -> tuple[Any, ...] | None: ...
