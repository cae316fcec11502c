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
_MAX_DEPTH = 200  # well inside Python's recursion limit
_MAX_REPEATS = 20_000  # Forty lists that each hold the next twice make 2^40 paths.
_MAX_ITEMS = 2**32
_SCALARS = (bool, int, float, complex, np.generic)


class Walk:
    """Guards one walk over a tree against too great a depth and too many repeats of a branch."""

    def __init__(self) -> None:
        self._entered: dict[int, object] = {}
        self._repeats = 0

    def enter(self, branch: object, keys: Keys) -> None:
        """Record that the walk enters `branch` at the path `keys`. Raise if that passes a limit."""
        if len(keys) >= _MAX_DEPTH:
            raise BadValueError(
                f"the tree is over {_MAX_DEPTH} levels deep at {path(keys[:6])}; does it contain itself?"
            )
        if id(branch) in self._entered:
            self._repeats += 1
        self._entered[id(branch)] = branch
        if self._repeats > _MAX_REPEATS:
            raise BadValueError(
                f"the tree repeats its shared branches over {_MAX_REPEATS} times; pass a part of it"
            )


def is_literal(value: object) -> bool:
    """Return whether a value is a scalar or evenly nested lists of them, and so one tensor."""
    check_nested_size(value)
    return _literal_shape(value, 0) is not None


def check_nested_size(value: object) -> None:
    """Raise if nested lists would expand to more items than memory can hold.

    A few small lists can do that, if each holds the next one many times.
    """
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
    """Return the shape of evenly nested lists of scalars, or None for any other value."""
    if type(value) not in (list, tuple) or depth >= _MAX_DEPTH:
        return () if isinstance(value, _SCALARS) else None
    if all(issubclass(kind, _SCALARS) for kind in set(map(type, value))):
        return (len(value),)
    shapes = (_literal_shape(item, depth + 1) for item in value)
    first = next(shapes)
    if first is None or any(shape != first for shape in shapes):
        return None
    return (len(value), *first)


def children(node: Any, is_tensor: IsTensor, *, objects: bool = False) -> Mapping[Any, Any] | None:
    """Return a node's children by key, or None for a leaf.

    With `objects`, any object that holds a tensor is a node, and its attributes are its children.
    """
    if is_tensor(node):
        return None
    items = _declared_items(node)
    if items is None:
        return attributes(node) if objects and holds_tensor(node, is_tensor) else None
    attached = {} if isinstance(node, list | tuple) else attached_tensors(node, is_tensor)
    return {**items, **attached} if attached else items


def _declared_items(node: Any) -> Mapping[Any, Any] | None:
    """Return the items of a mapping or a sequence, or the fields of a dataclass; else None."""
    if isinstance(node, Mapping):
        # An archive raises when asked for a member that it cannot read, but still lists it.
        return node._members if hasattr(type(node), "_members") else node  # type: ignore[attr-defined]
    if isinstance(node, list | tuple) and not is_literal(node):
        return dict(zip(getattr(node, "_fields", range(len(node))), node, strict=True))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return None


def attached_tensors(container: Any, is_tensor: IsTensor) -> dict[str, Any]:
    """Return the attributes that were set on a container besides its items and hold tensors."""
    state = getattr(container, "__dict__", None)
    if not state:
        return {}
    items = _declared_items(container) or {}
    attached = {}
    for name, value in state.items():
        # A cached property exists only once it has been used, so two equal objects may differ in it.
        is_cached = isinstance(getattr(type(container), name, None), functools.cached_property)
        # A mapping's other attributes are usually the storage of its items.
        is_storage = isinstance(container, Mapping) and not is_tensor(value)
        if is_cached or is_storage or name in items:
            continue
        if holds_tensor(value, is_tensor, container):
            attached[name] = value
    return attached


def holds_tensor(root: object, is_tensor: IsTensor, owner: object = None) -> bool:
    """Return whether a tensor can be reached from `root` through items and attributes.

    `owner` is the object that has `root` as an attribute. If `root` leads back to it, `root` is a
    back-reference, such as a parent, and the answer is False.
    """
    pending, visited, has_tensor = [root], {id(root)}, False
    for node in pending:
        if is_tensor(node):
            if owner is None:
                return True
            has_tensor = True
        elif owner is not None and node is owner:
            return False
        else:
            parts = [*(_declared_items(node) or {}).values()]
            if not isinstance(node, Mapping):
                parts += (attributes(node) or {}).values()
            unvisited = {id(part): part for part in parts if id(part) not in visited}
            visited.update(unvisited)
            pending += unvisited.values()
    return has_tensor


def leaves(
    tree: object, is_tensor: IsTensor, *, objects: bool = False, struct_fields: bool = False
) -> dict[str, Any]:
    """Return every leaf of a tree by its path, in order.

    With `objects`, include the tensors that other objects hold. With `struct_fields`, use the field
    names of tuples that are defined in C, such as the result of torch's `x.max(1)`.
    """
    collector = _LeafCollector(is_tensor, objects, struct_fields)
    collector.visit(tree, (), in_object=False)
    return collector.leaves


class _LeafCollector:
    """Walks one tree for `leaves`. A recursive closure would keep the leaves alive in a cycle."""

    def __init__(self, is_tensor: IsTensor, objects: bool, struct_fields: bool) -> None:
        self.leaves: dict[str, Any] = {}
        self._is_tensor, self._objects, self._struct_fields = is_tensor, objects, struct_fields
        self._entered_objects: dict[int, object] = {}
        self._limits = Walk()

    def visit(self, node: object, keys: Keys, in_object: bool) -> None:
        """Collect the leaves under `node`. Inside a plain object, only tensors count."""
        branches = children(node, self._is_tensor)
        if branches is None and self._objects:
            branches = children(node, self._is_tensor, objects=True)
            if branches and id(node) in self._entered_objects:
                return  # Objects often point back at their owners.
            if branches:
                self._entered_objects[id(node)], in_object = node, True
        if branches is None:
            if not in_object or self._is_tensor(node):
                self.leaves[unused_path(keys, self.leaves)] = node
            return
        if self._struct_fields and isinstance(node, tuple):
            names = getattr(node, "__match_args__", ())
            if len(names) == len(node):
                branches = dict(zip(names, node, strict=True))
        if branches:
            self._limits.enter(node, keys)
        for key in branches:
            self.visit(branches[key], (*keys, key), in_object)


def map_leaves(tree: Any, convert: Callable[[Any], Any], is_tensor: IsTensor) -> Any:
    """Return a tree with the same paths as `tree`, and with `convert` applied to each leaf."""
    return _map_node(tree, (), convert, is_tensor, Walk())


def _map_node(
    node: Any, keys: Keys, convert: Callable[[Any], Any], is_tensor: IsTensor, limits: Walk
) -> Any:
    branches = children(node, is_tensor)
    if branches is None:
        return convert(node)
    if branches:
        limits.enter(node, keys)
    items = {
        key: _map_node(branches[key], (*keys, key), convert, is_tensor, limits) for key in branches
    }
    if hasattr(node, "_fields"):
        return node._make(items.values())
    return list(items.values()) if isinstance(node, list | tuple) else items


def path(keys: Keys) -> str:
    """Return a path as a user would write it, as in `encoder.layers[0].weight`."""
    steps = [f".{key}" if isinstance(key, str) else f"[{key!r}]" for key in keys]
    return "".join(steps).removeprefix(".") if keys else "(root)"


def natural_key(name: str) -> list[tuple[str, int, str]]:
    """Return a sort key that puts `layer2` before `layer10`."""
    parts = re.findall(r"([^0-9]*)0*([0-9]*)", name)
    return [(text, len(digits), digits) for text, digits in parts]


def matches_glob(name: str, glob: str) -> bool:
    """Return whether a name matches a glob, in which brackets may also stand for themselves."""
    literal_brackets = glob.replace("[", "[[]")  # Names hold brackets, as in state[0].step.
    return fnmatch.fnmatchcase(name, glob) or fnmatch.fnmatchcase(name, literal_brackets)


def unused_path(keys: Keys, used: Mapping[str, Any]) -> str:
    """Return the path of `keys`, spelled so that it is not among the `used` paths.

    {"a.b": x} and {"a": {"b": y}} have the same usual path, and neither may hide the other.
    """
    name = path(keys)
    if name in used:
        name = "".join(f"[{key!r}]" for key in keys)
    while name in used:
        name += "'"
    return name
