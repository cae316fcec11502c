"""Sorting the arguments of `show` into tensors, trees of tensors, and other objects."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensorprint import trees
from tensorprint.errors import first_line
from tensorprint.formatting import text
from tensorprint.sources.base import Source
from tensorprint.sources.resolve import as_source, is_tensor
from tensorprint.summary.autograd import AutogradState, read_autograd_state

_MAX_REPR_LENGTH = 200  # characters, before the text is cut to the line


class TensorValue(NamedTuple):
    """One tensor, and what autograd knows about it."""

    source: Source
    autograd: AutogradState = AutogradState()


class TreeValue(NamedTuple):
    """The leaves of a tree by path. A leaf that is not a tensor is given by its repr."""

    leaves: Mapping[str, TensorValue | str]
    type_name: str = ""  # empty for a plain dict, list or tuple
    remarks: tuple[str, ...] = ()


Value: TypeAlias = TensorValue | TreeValue | str  # A str is the repr of any other object.


class Remarked:
    """The base of our own trees, such as a trace, that add remarks below their table."""

    def _remarks(self) -> list[str]:
        raise NotImplementedError


def classify(value: object) -> Value:
    """Return a value as a tensor, as a tree, or else as text. This never raises."""
    try:
        if _is_one_tensor(value):
            return TensorValue(as_source(value), read_autograd_state(value))
        if leaves := find_leaves(value):
            return TreeValue(
                {path: _classify_leaf(leaf) for path, leaf in _add_gradients(leaves).items()},
                "" if type(value) in (dict, list, tuple) else type(value).__name__,
                tuple(value._remarks()) if isinstance(value, Remarked) else (),
            )
    except Exception as error:  # Users' containers and adapters may raise anything.
        return _describe_error(value, error)
    return _format_repr(value)


def find_leaves(value: Any) -> dict[str, object]:
    """Return the leaves of a tree or of a torch module by path, or {} for any other value."""
    if hasattr(type(value), "named_parameters") and hasattr(type(value), "named_buffers"):
        return dict(value.named_parameters()) | dict(value.named_buffers())
    if not trees.children(value, is_tensor, objects=True):
        return {}
    return trees.leaves(value, is_tensor, objects=True, struct_fields=True)


def _is_one_tensor(value: object) -> bool:
    if is_tensor(value) or isinstance(value, np.generic):
        return True
    return isinstance(value, list | tuple) and bool(value) and trees.is_literal(value)


def _add_gradients(leaves: Mapping[str, object]) -> dict[str, object]:
    """Return the leaves with each one's `.grad`, if it has one, right after it."""
    extended: dict[str, object] = {}
    for path, leaf in leaves.items():
        extended[path] = leaf
        grad = read_autograd_state(leaf).grad
        if grad is not None and f"{path}.grad" not in leaves:
            extended[f"{path}.grad"] = grad
    return extended


def _classify_leaf(leaf: object) -> TensorValue | str:
    try:
        if _is_one_tensor(leaf):
            return TensorValue(as_source(leaf), read_autograd_state(leaf))
    except Exception as error:
        return _describe_error(leaf, error)
    return _format_repr(leaf)


def _describe_error(value: object, error: Exception) -> str:
    return text.escape_unprintable(f"<{type(value).__name__}: {first_line(error)}>")


def _format_repr(value: object) -> str:
    """Return an object's repr on one line, and of bounded length."""
    limited = reprlib.Repr()
    limited.maxstring = limited.maxother = limited.maxlong = _MAX_REPR_LENGTH
    try:
        return text.escape_unprintable(re.sub(r"\n\s*", " ", limited.repr(value)))
    except Exception:
        return text.escape_unprintable(f"<{type(value).__name__}>")
