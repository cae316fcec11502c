"""Converting Python scalars and nested lists to arrays, without changing any value."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from tensorprint import dtypes, trees
from tensorprint.descriptor import MAX_RANK
from tensorprint.dtypes import Array
from tensorprint.errors import BadValueError

_SCALAR_TYPES = (bool, int, float, complex, str, bytes, type(None), np.generic)


def from_literal(value: Any, to_array: Callable[[Any], Any]) -> Array:
    """Convert a scalar or nested lists to an array. `to_array` converts any tensors inside."""
    trees.check_nested_size(value)
    # The depth is measured first, so that a list that contains itself is refused at once.
    first, depth = value, 0
    while isinstance(first, list | tuple) and first and depth <= MAX_RANK:
        first, depth = first[0], depth + 1
    items = [value]
    shape: list[int] = []
    while True:  # Each round flattens one level of nesting, and finds the length of one axis.
        types = set(map(type, items))
        if all(issubclass(item_type, _SCALAR_TYPES) for item_type in types):
            break
        if not types <= {list, tuple}:
            items = [_tensor_to_list(item, to_array) for item in items]
        lengths = [len(item) if isinstance(item, list | tuple) else None for item in items]
        if len(set(lengths)) > 1:
            raise _ragged_error(lengths, shape)
        if lengths[0] is None:
            break
        shape.append(lengths[0])
        if max(len(shape), depth) > MAX_RANK:
            raise BadValueError(f"the lists are nested over {MAX_RANK} deep, the limit of axes")
        items = [inner for item in items for inner in item]
    return _flat_array(items).reshape(shape)


def _tensor_to_list(item: Any, to_array: Callable[[Any], Any]) -> Any:
    """Return a tensor as a list of its rows, or a scalar at rank 0. Other items are unchanged."""
    if isinstance(item, (list, tuple, *_SCALAR_TYPES)):
        return item
    array = to_array(item)
    if not isinstance(array, np.ndarray):
        return item
    return list(array) if array.ndim else array[()]


def _flat_array(items: list[Any]) -> Array:
    """Convert scalars to a 1-D array, in a dtype that changes none of them.

    Left to itself, NumPy would round integers, strip strings and decode bytes to find a dtype.
    """
    types = set(map(type, items))
    if types <= {float} or types == {bool}:
        return np.array(items)
    python_values = items if types == {int} else [_to_python_number(item) for item in items]
    if any(issubclass(item_type, np.datetime64 | np.timedelta64) for item_type in types):
        if len({getattr(item, "dtype", None) for item in items}) == 1:
            return np.array(items)
    elif _are_all_text_or_no_text(types):
        with suppress(TypeError, UnicodeError):  # NumPy has no common type for some.
            if (array := _convert_exactly(items, python_values)) is not None:
                return array
    return np.fromiter(python_values, object, len(items))


def _are_all_text_or_no_text(types: set[type]) -> bool:
    """Return whether all are scalar types, with no mix of strings and other values."""
    if not all(issubclass(item_type, _SCALAR_TYPES) for item_type in types):
        return False
    return len({issubclass(item_type, str | bytes) for item_type in types}) == 1


def _convert_exactly(items: list[Any], python_values: list[Any]) -> Array | None:
    """Return the items in NumPy's choice of dtype or in longdouble; None if both change a value."""
    array = np.array(items)
    are_integers = all(isinstance(value, int) for value in python_values)
    if are_integers and array.dtype.kind == "f":
        return None
    if _keeps_values(array, python_values):
        return array
    if array.dtype.kind in "fc" and not are_integers:
        wide = np.array([_to_longdouble(value) for value in python_values])
        if _keeps_values(wide, python_values):
            return wide
    return None


def _to_python_number(item: object) -> object:
    if isinstance(item, np.generic) and dtypes.info(item.dtype).kind != "text":
        return item.item()
    return item


def _to_longdouble(number: Any) -> Any:
    return np.clongdouble(number) if np.iscomplexobj(number) else np.longdouble(number)


def _keeps_values(array: Array, items: list[Any]) -> bool:
    """Return whether `array` holds the strings and integers among `items` unchanged."""
    if array.dtype.kind not in "fcSU":
        return True
    if array.dtype.kind in "SU":
        return bool(array.tolist() == items)
    return all(int(array[n].real) == item for n, item in enumerate(items) if type(item) is int)


def _ragged_error(lengths: list[int | None], shape: list[int]) -> BadValueError:
    """Build the error that names the first two items whose lengths differ. None is a scalar."""

    def describe(position: int) -> str:
        index = "".join(f"[{i}]" for i in np.unravel_index(position, shape))
        length = lengths[position]
        return f"{index} is a scalar" if length is None else f"{index} has length {length}"

    other = next(position for position, length in enumerate(lengths) if length != lengths[0])
    return BadValueError(
        f"the lists are ragged: {describe(0)} but {describe(other)};"
        " pad them to one length, or pass each on its own"
    )
