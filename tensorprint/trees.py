"""Walking trees: nests of mappings, tuples, lists, dataclasses and other objects that hold tensors."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeAlias

import numpy as np

from tensorprint.errors import BadValueError
from tensorprint.objects import attributes

Keys: TypeAlias = tuple[Hashable, ...]
IsTensor: TypeAlias = Callable[[object], bool]
_MAX_DEPTH = 200
_SCALARS = (bool, int, float, complex, np.generic)


def is_literal(value: object) -> bool:
    """Whether this is a scalar, or lists nested evenly down to scalars: one tensor and not a tree."""
    return _literal_shape(value, 0) is not None


def _literal_shape(value: Any, depth: int) -> tuple[int, ...] | None:
    if type(value) not in (list, tuple) or depth >= _MAX_DEPTH:
        return () if isinstance(value, _SCALARS) else None
    if all(issubclass(kind, _SCALARS) for kind in set(map(type, value))):
        return (len(value),)
    shapes = (_literal_shape(item, depth + 1) for item in value)
    first = next(shapes)
    return (len(value), *first) if first is not None and all(s == first for s in shapes) else None


def children(node: Any, is_tensor: IsTensor, *, objects: bool = False) -> Mapping[Any, Any] | None:
    """The branches of a node by key, or None for a leaf. With `objects`, any that holds a tensor is a node."""
    if is_tensor(node):
        return None
    if isinstance(node, Mapping):
        # An archive raises when asked for a member that it cannot read, but still lists it.
        return node._members if hasattr(type(node), "_members") else node  # type: ignore[attr-defined]
    if isinstance(node, list | tuple) and not is_literal(node):
        return dict(zip(getattr(node, "_fields", range(len(node))), node, strict=True))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return attributes(node) if objects and holds_tensor(node, is_tensor) else None


def holds_tensor(root: object, is_tensor: IsTensor) -> bool:
    pending, seen = [root], {id(root)}
    for node in pending:
        if is_tensor(node):
            return True
        branches = children(node, is_tensor) or attributes(node) or {}
        fresh = {id(each): each for each in branches.values() if id(each) not in seen}
        seen.update(fresh)
        pending += fresh.values()
    return False


def leaves(tree: object, is_tensor: IsTensor, *, objects: bool = False) -> dict[str, Any]:
    """Every leaf by path, in order. With `objects`, also the tensors that other objects hold."""
    found: dict[str, Any] = {}
    entered: dict[int, object] = {}

    def walk(node: object, keys: Keys, in_object: bool) -> None:
        check_depth(keys)
        branches = children(node, is_tensor)
        if branches is None and objects and (branches := children(node, is_tensor, objects=True)):
            if id(node) in entered:  # Objects often point back at their owners.
                return
            entered[id(node)], in_object = node, True
        if branches is None and (not in_object or is_tensor(node)):
            found[unused_path(keys, found)] = node
        for key in branches or ():
            walk(branches[key], (*keys, key), in_object)  # type: ignore[index]

    walk(tree, (), False)
    return found


def mapped(tree: Any, convert: Callable[[Any], Any], is_tensor: IsTensor, keys: Keys = ()) -> Any:
    """A tree that pairs as `tree` does, with each leaf converted."""
    check_depth(keys)
    branches = children(tree, is_tensor)
    if branches is None:
        return convert(tree)
    items = {key: mapped(branches[key], convert, is_tensor, (*keys, key)) for key in branches}
    if hasattr(tree, "_fields"):
        return tree._make(items.values())
    return list(items.values()) if isinstance(tree, list | tuple) else items


def path(keys: Keys) -> str:
    """Keys as users write them: `encoder.layers[0].weight`."""
    steps = [f".{key}" if isinstance(key, str) else f"[{key!r}]" for key in keys]
    return "".join(steps).removeprefix(".") if keys else "(root)"


def natural_key(name: str) -> list[tuple[str, int, str]]:
    """A sort key that puts `layer2` before `layer10`."""
    parts = re.findall(r"([^0-9]*)0*([0-9]*)", name)
    return [(text, len(digits), digits) for text, digits in parts]


def check_depth(keys: Keys) -> None:
    if len(keys) > _MAX_DEPTH:
        raise BadValueError(
            f"the tree is over {_MAX_DEPTH} levels deep at {path(keys[:6])}; does it contain itself?"
        )


def unused_path(keys: Keys, used: Mapping[str, Any]) -> str:
    """{"a.b": x} and {"a": {"b": y}} read the same, and neither may hide the other."""
    name = path(keys)
    if name in used:
        name = "".join(f"[{key!r}]" for key in keys)
    while name in used:
        name += "'"
    return name
