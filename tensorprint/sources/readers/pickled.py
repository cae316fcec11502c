"""Finding the data inside pickled objects in a torch file, without importing or running anything."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any

import numpy as np

from tensorprint import dtypes, trees
from tensorprint.dtypes import DType
from tensorprint.sources.resolve import is_tensor


class Placeholder:
    """A harmless stand-in for a class or function that a pickle names. It records what it is given."""

    arguments: Any = None
    state: Any = None

    def __new__(cls, *arguments: object) -> Placeholder:
        instance = super().__new__(cls)
        instance.arguments = arguments
        return instance

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"


def extract_data(
    placeholder: Placeholder, name: str, visited: set[int]
) -> tuple[dict[str, Any], bool]:
    """Return the tensors and lists of numbers in a pickled object, keyed by paths under `name`.

    The second result is False if data may have been missed, because the object also holds raw bytes
    or a NumPy array that could not be rebuilt. `visited` has the ids of the objects seen so far,
    since objects may refer to each other.
    """
    class_name = type(placeholder).__name__
    if class_name.startswith("numpy.") and (array := _rebuild_array(placeholder)) is not None:
        return {name: array}, True
    visited.add(id(placeholder))
    state: Any = placeholder.state
    attributes = state if isinstance(state, dict) else {"state": state}
    parts = {**dict(enumerate(placeholder.arguments or ())), **attributes}
    data: dict[str, Any] = {}
    is_plain = not class_name.endswith("._reconstruct")  # That is a NumPy array of objects.
    for key, leaf in trees.leaves(parts, is_tensor).items():
        path = name + key if key.startswith("[") else f"{name}.{key}"
        if is_tensor(leaf) or (isinstance(leaf, list | tuple) and leaf):
            data[path] = leaf
        elif isinstance(leaf, Placeholder) and id(leaf) not in visited:
            inner_data, is_inner_plain = extract_data(leaf, path, visited)
            data |= inner_data
            is_plain &= is_inner_plain
        elif isinstance(leaf, bytes | bytearray):
            is_plain = False
    return data, is_plain


def _rebuild_array(placeholder: Placeholder) -> Any:
    """Rebuild a pickled NumPy array or scalar from its bytes. Return None for anything else."""
    kind = type(placeholder).__name__.rpartition(".")[2]
    with suppress(TypeError, ValueError, AttributeError, IndexError):
        if kind == "scalar":
            dtype, data = placeholder.arguments
            return np.frombuffer(data, _rebuild_dtype(dtype)).reshape(())
        if kind == "_reconstruct":
            _version, shape, dtype, is_fortran, data = placeholder.state
            values = np.frombuffer(data, _rebuild_dtype(dtype), math.prod(shape))
            return values.reshape(shape, order="F" if is_fortran else "C")
    return None


def _rebuild_dtype(placeholder: Placeholder) -> DType:
    """Rebuild a pickled NumPy dtype, or raise `TypeError` unless it is a number or string type."""
    code, byte_order = placeholder.arguments[0], placeholder.state[1]
    if isinstance(code, type):  # such as ml_dtypes.bfloat16
        return dtypes.parse_dtype(code.__name__.rpartition(".")[2])
    dtype: DType = np.dtype(str(code))
    if dtype.kind not in "biufcSU":  # Records and dates keep a part of their type elsewhere.
        raise TypeError(code)
    return dtype.newbyteorder(byte_order)
