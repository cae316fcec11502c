"""The parts of an object that is not a plain container: its pytree children, or its attributes."""

from __future__ import annotations

import collections
import enum
import sys
import types
from typing import Any

# A torch.nn.Module keeps its contents in these dicts, and exposes their items as its attributes.
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")


def attributes(node: Any) -> dict[Any, Any] | None:
    """Return all of an object's state by name, or None if some of the state cannot be seen."""
    if type(node).__module__ == "builtins" or isinstance(node, enum.Enum | type):
        return None
    if isinstance(node, collections.deque):
        return dict(enumerate(node))
    cls: Any = type(node)
    # An instance of a class that is written in C has state outside its attributes.
    if cls.__new__ is not object.__new__ and cls is not types.SimpleNamespace:
        return _flatten_pytree_node(node)
    return _flatten_pytree_node(node) or _read_attributes(node) or None


def _read_attributes(node: Any) -> dict[Any, Any]:
    """Return the contents of an object's `__dict__` and of its slots."""
    state = dict(getattr(node, "__dict__", {}))
    for cls in type(node).__mro__:
        for name, member in vars(cls).items():
            is_slot = isinstance(member, types.MemberDescriptorType) and name != "__dict__"
            if is_slot and hasattr(node, name):
                state[name] = getattr(node, name)
    if not all(isinstance(state.get(part), dict) for part in _MODULE_PARTS):
        return state
    module_items = {name: item for part in _MODULE_PARTS for name, item in state.pop(part).items()}
    return module_items | state


def _flatten_pytree_node(node: Any) -> dict[Any, Any] | None:
    """Return the children and static data of a node that is registered with torch or JAX."""
    torch, jax = sys.modules.get("torch.utils._pytree"), sys.modules.get("jax.tree_util")
    if torch and (entry := torch.SUPPORTED_NODES.get(type(node))):
        items, static = entry.flatten_fn(node)
        with_keys = entry.flatten_with_keys_fn
        keyed_children = with_keys(node)[0] if with_keys else enumerate(items)
    elif jax:
        paths, structure = jax.tree_flatten_with_path(node, is_leaf=lambda child: child is not node)
        if structure.node_data() is None:
            return None
        keyed_children = [(path[0], child) for path, child in paths]
        static = structure.node_data()[1]
    else:
        return None
    children = {_unwrap_key(key): child for key, child in keyed_children}
    return children if static is None else children | {"(static)": static}


def _unwrap_key(key: Any) -> Any:
    """Return the attribute name, mapping key or index that a pytree's key object stands for."""
    for field in ("name", "key", "idx"):
        if hasattr(key, field):
            return getattr(key, field)
    return key
