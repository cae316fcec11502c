"""The data inside objects that a torch file names, found without importing or running anything."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any

import numpy as np

from tensorprint import dtypes, trees
from tensorprint.dtypes import DType
from tensorprint.sources.resolve import is_tensor


class Inert:
    """Stands in for a class or function that a file names."""

    arguments: Any = None
    state: Any = None

    def __new__(cls, *arguments: object) -> Inert:
        made = super().__new__(cls)
        made.arguments = arguments
        return made

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"


def data_in(foreign: Inert, name: str, inside: set[int]) -> tuple[dict[str, Any], bool]:
    """Its tensors and lists of numbers by path, and whether all the rest is plain settings."""
    if type(foreign).__name__.startswith("numpy.") and (array := _as_array(foreign)) is not None:
        return {name: array}, True
    inside.add(id(foreign))
    state: dict[Any, Any] = (
        foreign.state if isinstance(foreign.state, dict) else {"state": foreign.state}
    )
    parts = {**dict(enumerate(foreign.arguments or ())), **state}
    found: dict[str, Any] = {}
    is_plain = not type(foreign).__name__.endswith("._reconstruct")  # an array of objects
    for key, leaf in trees.leaves(parts, is_tensor).items():
        path = name + "." * (not key.startswith("[")) + key
        if is_tensor(leaf) or (isinstance(leaf, list | tuple) and leaf):
            found[path] = leaf
        elif isinstance(leaf, Inert) and id(leaf) not in inside:
            more, is_rest_plain = data_in(leaf, path, inside)
            found |= more
            is_plain &= is_rest_plain
        elif isinstance(leaf, bytes | bytearray):
            is_plain = False
    return found, is_plain


def _as_array(foreign: Inert) -> Any:
    """A NumPy array or scalar, from the bytes that NumPy pickles it as; None if it is anything else."""
    kind = type(foreign).__name__.rpartition(".")[2]
    with suppress(TypeError, ValueError, AttributeError, IndexError):
        if kind == "scalar":
            dtype, data = foreign.arguments
            return np.frombuffer(data, _as_dtype(dtype)).reshape(())
        if kind == "_reconstruct":
            _version, shape, dtype, is_fortran, data = foreign.state
            values = np.frombuffer(data, _as_dtype(dtype), math.prod(shape))
            return values.reshape(shape, order="F" if is_fortran else "C")
    return None


def _as_dtype(foreign: Inert) -> DType:
    code, byte_order = foreign.arguments[0], foreign.state[1]
    if isinstance(code, type):  # such as ml_dtypes.bfloat16
        return dtypes.parse_dtype(code.__name__.rpartition(".")[2])
    dtype: DType = np.dtype(str(code))
    if dtype.kind not in "biufcSU":  # Records and dates keep a part of their type elsewhere.
        raise TypeError(code)
    return dtype.newbyteorder(byte_order)
