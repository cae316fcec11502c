"""Python scalars and nested lists as arrays."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from tensorprint import dtypes, trees
from tensorprint.descriptor import MAX_RANK
from tensorprint.dtypes import Array
from tensorprint.errors import BadValueError

_PLAIN = (bool, int, float, complex, str, bytes, type(None), np.generic)


def from_literal(value: Any, to_array: Callable[[Any], Any]) -> Array:
    """`value` as an array. `to_array` converts the tensors that it may hold."""
    trees.check_nested_size(value)
    first, depth = value, 0
    while isinstance(first, list | tuple) and first and depth <= MAX_RANK:
        first, depth = first[0], depth + 1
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
        if max(len(shape), depth) > MAX_RANK:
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
    """In the first type that changes no value. NumPy would round, cut and decode to find one."""
    kinds = set(map(type, items))
    if kinds <= {float} or kinds == {bool}:
        return np.array(items)
    plain = (
        [item.item() if _is_number(item) else item for item in items] if kinds != {int} else items
    )
    texts = {issubclass(kind, str | bytes) for kind in kinds}
    is_dated = any(issubclass(kind, np.datetime64 | np.timedelta64) for kind in kinds)
    if is_dated and len({getattr(item, "dtype", None) for item in items}) == 1:
        return np.array(items)
    if all(issubclass(kind, _PLAIN) for kind in kinds) and len(texts) == 1 and not is_dated:
        with suppress(TypeError, UnicodeError):  # NumPy has no common type for some.
            array = np.array(items)
            are_integers = all(isinstance(item, int) for item in plain)
            if not (are_integers and array.dtype.kind == "f") and _holds(array, plain):
                return array
            if array.dtype.kind in "fc" and not are_integers:
                wide = np.array([_longest(item) for item in plain])
                if _holds(wide, plain):
                    return wide
    return np.fromiter(plain, object, len(items))


def _is_number(item: object) -> bool:
    return isinstance(item, np.generic) and dtypes.info(item.dtype).kind != "text"


def _longest(number: Any) -> Any:
    return np.clongdouble(number) if np.iscomplexobj(number) else np.longdouble(number)


def _holds(array: Array, items: list[Any]) -> bool:
    if array.dtype.kind not in "fcSU":
        return True
    if array.dtype.kind in "SU":
        return bool(array.tolist() == items)
    return all(int(array[n].real) == item for n, item in enumerate(items) if type(item) is int)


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
