"""The parts of an object that is no plain container: a registered pytree node, or its attributes."""

from __future__ import annotations

import collections
import enum
import sys
import types
from typing import Any

# The attributes of torch.nn.Module whose items read as attributes.
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")


def attributes(node: Any) -> dict[Any, Any] | None:
    """All of its state by name, or None if some of that cannot be seen."""
    if type(node).__module__ == "builtins" or isinstance(node, enum.Enum | type):
        return None
    if isinstance(node, collections.deque):
        return dict(enumerate(node))
    # An instance of a class that is written in C has state outside its attributes.
    kind: Any = type(node)
    if kind.__new__ is not object.__new__ and kind is not types.SimpleNamespace:
        return _registered(node)
    return _registered(node) or _plain(node) or None


def _plain(node: Any) -> dict[Any, Any]:
    state = dict(getattr(node, "__dict__", {}))
    for cls in type(node).__mro__:
        for name, slot in vars(cls).items():
            if (
                isinstance(slot, types.MemberDescriptorType)
                and name != "__dict__"
                and hasattr(node, name)
            ):
                state[name] = getattr(node, name)
    if all(isinstance(state.get(part), dict) for part in _MODULE_PARTS):
        items = {name: each for part in _MODULE_PARTS for name, each in state.pop(part).items()}
        return items | state
    return state


def _registered(node: Any) -> dict[Any, Any] | None:
    """The children of a pytree node, and what else it was flattened to."""
    torch, jax = sys.modules.get("torch.utils._pytree"), sys.modules.get("jax.tree_util")
    if torch and (entry := torch.SUPPORTED_NODES.get(type(node))):
        items, static = entry.flatten_fn(node)
        keyed = (
            entry.flatten_with_keys_fn(node)[0] if entry.flatten_with_keys_fn else enumerate(items)
        )
    elif jax:
        paths, structure = jax.tree_flatten_with_path(node, is_leaf=lambda each: each is not node)
        if structure.node_data() is None:
            return None
        keyed, static = [(path[0], each) for path, each in paths], structure.node_data()[1]
    else:
        return None
    named = {
        next(
            (getattr(key, part) for part in ("name", "key", "idx") if hasattr(key, part)), key
        ): each
        for key, each in keyed
    }
    return named if static is None else named | {"(static)": static}
