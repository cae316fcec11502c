"""Python scalars and nested lists as arrays."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorprint.descriptor import MAX_RANK
from tensorprint.dtypes import Array
from tensorprint.errors import BadValueError

_PLAIN = (bool, int, float, complex, str, bytes, type(None), np.generic)


def from_literal(value: Any, to_array: Callable[[Any], Any]) -> Array:
    """`value` as an array. `to_array` converts the tensors that it may hold."""
    items = [value]
    shape: list[int] = []
    while True:
        kinds = set(map(type, items))
        if all(issubclass(kind, _PLAIN) for kind in kinds):
            break
        if not kinds <= {list, tuple}:
            items = [_opened(item, to_array) for item in items]
        lengths = [len(item) if isinstance(item, list | tuple) else None for item in items]
        if len(set(lengths)) > 1:
            raise _ragged(lengths, shape)
        if lengths[0] is None:
            break
        shape.append(lengths[0])
        if len(shape) > MAX_RANK:
            raise BadValueError(f"the lists are nested over {MAX_RANK} deep, the limit of axes")
        items = [inner for item in items for inner in item]
    return _flat_array(items).reshape(shape)


def _opened(item: Any, to_array: Callable[[Any], Any]) -> Any:
    if isinstance(item, (list, tuple, *_PLAIN)):
        return item
    array = to_array(item)
    if not isinstance(array, np.ndarray):
        return item
    return list(array) if array.ndim else array[()]


def _flat_array(items: list[Any]) -> Array:
    kinds = set(map(type, items))
    is_text = [issubclass(kind, str | bytes) for kind in kinds]
    if all(issubclass(kind, _PLAIN) for kind in kinds) and (all(is_text) or not any(is_text)):
        try:
            array = np.array(items)
        except TypeError:  # Narrow types that NumPy has no common type for.
            return np.fromiter(items, object, len(items))
        if array.dtype.kind != "f" or not items:
            return array
        if not kinds <= {int, bool}:  # NumPy rounds [2**63, -1] to floats, and [2**53 + 1, 0.5].
            is_exact = int not in kinds or all(float(n) == n for n in items if type(n) is int)
            return array if is_exact else np.array(items, np.longdouble)
    return np.fromiter(items, object, len(items))


def _ragged(lengths: list[int | None], shape: list[int]) -> BadValueError:
    def described(position: int) -> str:
        index = "".join(f"[{i}]" for i in np.unravel_index(position, shape))
        length = lengths[position]
        return f"{index} is a scalar" if length is None else f"{index} has length {length}"

    other = next(position for position, length in enumerate(lengths) if length != lengths[0])
    return BadValueError(
        f"the lists are ragged: {described(0)} but {described(other)};"
        " pad them to one length, or pass each on its own"
    )
