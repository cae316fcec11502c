"""Walking trees: nests of mappings, tuples, lists and dataclasses of tensors."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from tensorprint.errors import BadValueError

Keys: TypeAlias = tuple[Hashable, ...]
IsTensor: TypeAlias = Callable[[object], bool]
_MAX_DEPTH = 200
_SCALARS = (bool, int, float, complex, np.generic)


def is_literal(value: object, depth: int = 0) -> bool:
    """Whether this is a scalar, or lists nested down to scalars: one tensor and not a tree."""
    if type(value) in (list, tuple) and depth < _MAX_DEPTH:
        items: Any = value
        if all(issubclass(kind, _SCALARS) for kind in set(map(type, items))):
            return True
        return all(is_literal(item, depth + 1) for item in items)
    return isinstance(value, _SCALARS)


def children(node: Any, is_tensor: IsTensor) -> Mapping[Any, Any] | None:
    """The branches of a node by key, or None for a leaf."""
    if is_tensor(node):
        return None
    if isinstance(node, Mapping):
        # An archive raises when asked for a member that it cannot read, but still lists it.
        return node._members if hasattr(type(node), "_members") else node  # type: ignore[attr-defined]
    if isinstance(node, list | tuple) and not is_literal(node):
        return dict(zip(getattr(node, "_fields", range(len(node))), node, strict=True))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return None


def leaves(tree: object, is_tensor: IsTensor) -> dict[str, Any]:
    """Every leaf by path, in order."""
    found: dict[str, Any] = {}
    for keys, leaf in _walk(tree, is_tensor, ()):
        found[unused_path(keys, found)] = leaf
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


def _walk(node: object, is_tensor: IsTensor, keys: Keys) -> Iterator[tuple[Keys, Any]]:
    check_depth(keys)
    branches = children(node, is_tensor)
    if branches is None:
        yield keys, node
    else:
        for key in branches:
            yield from _walk(branches[key], is_tensor, (*keys, key))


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
