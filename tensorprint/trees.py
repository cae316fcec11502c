"""Walking trees: nests of mappings, tuples, lists, dataclasses and other objects that hold tensors."""

from __future__ import annotations

import dataclasses
import fnmatch
import functools
import re
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeAlias

import numpy as np

from tensorprint.errors import BadValueError
from tensorprint.objects import attributes

Keys: TypeAlias = tuple[Hashable, ...]
IsTensor: TypeAlias = Callable[[object], bool]
_MAX_DEPTH = 200
_MAX_REPEATS = 20_000  # Forty lists that each hold the next twice make 2^40 paths.
_MAX_ITEMS = 2**32
_SCALARS = (bool, int, float, complex, np.generic)


class Walk:
    """Refuses a tree that is too deep, or whose shared branches multiply into too many paths."""

    def __init__(self) -> None:
        self._entered: dict[int, object] = {}
        self._repeats = 0

    def enter(self, branch: object, keys: Keys) -> None:
        if len(keys) >= _MAX_DEPTH:
            raise BadValueError(
                f"the tree is over {_MAX_DEPTH} levels deep at {path(keys[:6])}; does it contain itself?"
            )
        self._repeats += id(branch) in self._entered
        self._entered[id(branch)] = branch
        if self._repeats > _MAX_REPEATS:
            raise BadValueError(
                f"the tree repeats its shared branches over {_MAX_REPEATS} times; pass a part of it"
            )


def is_literal(value: object) -> bool:
    """Whether this is a scalar, or lists nested evenly down to scalars: one tensor and not a tree."""
    check_nested_size(value)
    return _literal_shape(value, 0) is not None


def check_nested_size(value: object) -> None:
    """Refuse lists that claim more items than memory holds, as only shared ones can."""
    size = 1
    for _ in range(_MAX_DEPTH):
        if not isinstance(value, list | tuple) or not value:
            break
        size, value = size * len(value), value[0]
    # Lists that are still not at their end contain themselves, which has its own message.
    if size > _MAX_ITEMS and not isinstance(value, list | tuple):
        raise BadValueError(
            f"the shared branches of these lists multiply to over {_MAX_ITEMS} items; pass a part of them"
        )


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
    items = _items(node)
    if items is None:
        return attributes(node) if objects and holds_tensor(node, is_tensor) else None
    attached = {} if isinstance(node, list | tuple) else attached_tensors(node, is_tensor)
    return {**items, **attached} if attached else items


def _items(node: Any) -> Mapping[Any, Any] | None:
    """What a container declares: its items or its fields."""
    if isinstance(node, Mapping):
        # An archive raises when asked for a member that it cannot read, but still lists it.
        return node._members if hasattr(type(node), "_members") else node  # type: ignore[attr-defined]
    if isinstance(node, list | tuple) and not is_literal(node):
        return dict(zip(getattr(node, "_fields", range(len(node))), node, strict=True))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return None


def attached_tensors(container: Any, is_tensor: IsTensor) -> dict[str, Any]:
    """The attributes that were set on a container besides its items, and that hold tensors."""
    state = getattr(container, "__dict__", None)
    if not state:
        return {}
    items = _items(container) or {}
    extras = {
        name: value
        for name, value in state.items()
        # A cached property is there only on the side that has used it.
        if not isinstance(getattr(type(container), name, None), functools.cached_property)
        and (is_tensor(value) or not isinstance(container, Mapping))
        and name not in items
    }
    return {name: each for name, each in extras.items() if holds_tensor(each, is_tensor, container)}


def holds_tensor(root: object, is_tensor: IsTensor, owner: object = None) -> bool:
    """What leads back to `owner` is not a part of that owner, and does not count."""
    pending, seen, found = [root], {id(root)}, False
    for node in pending:
        if is_tensor(node):
            if owner is None:
                return True
            found = True
        elif owner is not None and node is owner:
            return False
        else:
            parts = [*(_items(node) or {}).values()]
            if not isinstance(node, Mapping):
                parts += (attributes(node) or {}).values()
            fresh = {id(each): each for each in parts if id(each) not in seen}
            seen.update(fresh)
            pending += fresh.values()
    return found


def leaves(tree: object, is_tensor: IsTensor, *, objects: bool = False) -> dict[str, Any]:
    """Every leaf by path, in order. With `objects`, also the tensors that other objects hold."""
    found: dict[str, Any] = {}
    entered: dict[int, object] = {}
    limits = Walk()

    def walk(node: object, keys: Keys, in_object: bool) -> None:
        branches = children(node, is_tensor)
        if branches is None and objects and (branches := children(node, is_tensor, objects=True)):
            if id(node) in entered:  # Objects often point back at their owners.
                return
            entered[id(node)], in_object = node, True
        if branches is None and (not in_object or is_tensor(node)):
            found[unused_path(keys, found)] = node
        if branches:
            limits.enter(node, keys)
        for key in branches or ():
            walk(branches[key], (*keys, key), in_object)  # type: ignore[index]

    walk(tree, (), False)
    return found


def mapped(tree: Any, convert: Callable[[Any], Any], is_tensor: IsTensor) -> Any:
    """A tree that pairs as `tree` does, with each leaf converted."""
    limits = Walk()

    def walk(node: Any, keys: Keys) -> Any:
        branches = children(node, is_tensor)
        if branches is None:
            return convert(node)
        if branches:
            limits.enter(node, keys)
        items = {key: walk(branches[key], (*keys, key)) for key in branches}
        if hasattr(node, "_fields"):
            return node._make(items.values())
        return list(items.values()) if isinstance(node, list | tuple) else items

    return walk(tree, ())


def path(keys: Keys) -> str:
    """Keys as users write them: `encoder.layers[0].weight`."""
    steps = [f".{key}" if isinstance(key, str) else f"[{key!r}]" for key in keys]
    return "".join(steps).removeprefix(".") if keys else "(root)"


def natural_key(name: str) -> list[tuple[str, int, str]]:
    """A sort key that puts `layer2` before `layer10`."""
    parts = re.findall(r"([^0-9]*)0*([0-9]*)", name)
    return [(text, len(digits), digits) for text, digits in parts]


def fits(name: str, glob: str) -> bool:
    # Names hold brackets, as in state[0].step, so those may also stand for themselves.
    return any(fnmatch.fnmatchcase(name, each) for each in (glob, glob.replace("[", "[[]")))


def unused_path(keys: Keys, used: Mapping[str, Any]) -> str:
    """{"a.b": x} and {"a": {"b": y}} read the same, and neither may hide the other."""
    name = path(keys)
    if name in used:
        name = "".join(f"[{key!r}]" for key in keys)
    while name in used:
        name += "'"
    return name
