"""Pairing the leaves of two trees by name."""

from __future__ import annotations

import heapq
import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensorprint import trees
from tensorprint.objects import attributes
from tensorprint.sources.base import Source
from tensorprint.sources.readers.files import Archive
from tensorprint.sources.readers.unread import IGNORED, NOT_TENSORS
from tensorprint.sources.resolve import SourceWrapper, as_source, is_tensor, stack_nested
from tensorprint.sources.views import split_fields

# The right partner shares the longest suffix with a name, or nearly, so a few tries are enough.
_RENAMES_TRIED = 16
Children: TypeAlias = Mapping[Any, Any] | None  # None for a leaf


class TreeMatch(NamedTuple):
    """The leaves of two trees, paired by path in the order of `actual`.

    If both sides are single tensors, their path is None.
    """

    leaves: dict[Any, tuple[Any, Any]]
    only_in_actual: list[str]
    only_in_expected: list[str]
    unread: dict[str, str]  # the other contents of either side's files: name -> why not read


def pair(actual: object, expected: object, ignore: Sequence[str] = ()) -> TreeMatch:
    """Match the leaves of two trees. A branch that one side lacks is named once, at its top."""
    if type(actual) is type(expected) is np.ndarray and not actual.dtype.names:
        return TreeMatch({None: (actual, expected)}, [], [], {})
    walk = _PairingWalk(ignore)
    walk.visit(actual, expected, ())
    return walk.result


class _PairingWalk:
    """Walks two trees in step, and collects what it finds in `result`."""

    def __init__(self, ignore: Sequence[str]) -> None:
        self.result = TreeMatch({}, [], [], {})
        self._ignore = ignore
        self._limits = trees.Walk()
        # The pairs of objects entered so far. They are kept alive, so that their ids stay unique.
        self._entered: dict[tuple[int, int], object] = {}

    def visit(self, left: Any, right: Any, keys: trees.Keys) -> None:
        """Pair the node `left` of actual with the node `right` of expected, both at `keys`."""
        if keys and _is_plain_source(left) and _is_plain_source(right):
            # Every tensor of a file takes this branch, so it is tested first, for speed.
            self._add_leaves(left, right, keys)
            return
        if is_tensor(left) != is_tensor(right):  # A list of rows may face a whole tensor.
            left, right = stack_nested(left) or left, stack_nested(right) or right
        lefts, rights = trees.children(left, is_tensor), trees.children(right, is_tensor)
        if lefts is None and rights is None:
            lefts, rights = _split_leaves(left, right, is_root=not keys)
            if lefts is not None and not is_tensor(left):
                if (id(left), id(right)) in self._entered:  # Objects often point at their owners.
                    return
                self._entered[id(left), id(right)] = left, right
        # The unread items of a tensor inside an archive are already listed by that archive.
        if not (keys and (isinstance(left, Source) or isinstance(right, Source))):
            for node in (lefts, rights, left, right):
                self._add_unread(node, keys)
        if lefts is None and rights is None:
            self._add_leaves(left, right, keys)
            return
        if isinstance(left, list | tuple) and isinstance(right, list | tuple):
            lefts, rights = _key_sequences(left, right, lefts, rights)
        if lefts is None:
            self.result.only_in_actual.append(trees.path(keys))
        if rights is None:
            self.result.only_in_expected.append(trees.path(keys))
        if lefts:
            self._limits.enter(left, keys)
        self._visit_children(lefts or {}, rights or {}, keys)

    def _visit_children(
        self, lefts: Mapping[Any, Any], rights: Mapping[Any, Any], keys: trees.Keys
    ) -> None:
        """Visit each key that both nodes have, and record the keys that only one has."""
        for key in lefts:
            if self._skip_if_ignored((*keys, key)):
                continue
            if key in rights:
                self.visit(lefts[key], rights[key], (*keys, key))
            else:
                self.result.only_in_actual.append(trees.path((*keys, key)))
        for key in rights:
            if key not in lefts and not self._skip_if_ignored((*keys, key)):
                self.result.only_in_expected.append(trees.path((*keys, key)))

    def _add_leaves(self, left: object, right: object, keys: trees.Keys) -> None:
        path = trees.unused_path(keys, self.result.leaves) if keys else None
        self.result.leaves[path] = left, right

    def _add_unread(self, node: object, keys: trees.Keys) -> None:
        """Record the items that were not read from the file behind `node`, if it has one."""
        if isinstance(node, SourceWrapper):
            node = node._source
        if not isinstance(node, Source | Archive):
            return
        for name, reason in node.unread.items():
            if self._skip_if_ignored((*keys, name)):
                continue
            path = trees.path((*keys, name))
            # "Not tensors" is harmless, and must not hide a failure to read on the other side.
            if self.result.unread.get(path) in (None, NOT_TENSORS):
                self.result.unread[path] = reason

    def _skip_if_ignored(self, keys: trees.Keys) -> bool:
        """Return whether the user ignores the path `keys`, and if so, record that."""
        for glob in self._ignore:
            if trees.matches_glob(path := trees.path(keys), glob):
                self.result.unread[path] = IGNORED
                return True
        return False


def _is_plain_source(node: object) -> bool:
    """Return whether `node` is a source that cannot be split into fields or columns."""
    return isinstance(node, Source) and not node.dtype.names and node.split_columns() is None


def _key_sequences(
    left: Any, right: Any, lefts: Children, rights: Children
) -> tuple[Children, Children]:
    """Return the children of two lists or tuples: by position, unless both are named tuples.

    A list of scalars otherwise counts as one tensor. Splitting it lets `(1.0, 2)` be compared with
    `(tensor, 2)` item by item.
    """
    if not (hasattr(left, "_fields") and hasattr(right, "_fields")):
        lefts, rights = dict(enumerate(left)), dict(enumerate(right))
    return (
        {**(lefts or {}), **trees.attached_tensors(left, is_tensor)},
        {**(rights or {}), **trees.attached_tensors(right, is_tensor)},
    )


def _split_leaves(left: Any, right: Any, *, is_root: bool) -> tuple[Children, Children]:
    """Return the fields of two structured arrays, or the attributes of two objects of one class.

    Return None for both if the two should be compared whole.
    """
    lefts: Children = None
    rights: Children = None
    if is_tensor(left) and is_tensor(right):
        if _may_have_fields(left) and _may_have_fields(right):
            lefts, rights = split_fields(as_source(left)), split_fields(as_source(right))
    elif type(left) is type(right) and not is_tensor(left):
        node_type: Any = type(left)
        # Without its own `__eq__`, an object would differ from every other, whatever it holds.
        lacks_equality = node_type.__eq__ is object.__eq__ and left is not right and not is_root
        if lacks_equality or any(trees.holds_tensor(node, is_tensor) for node in (left, right)):
            lefts, rights = attributes(left), attributes(right)
    return (None, None) if lefts is None or rights is None else (lefts, rights)


def _may_have_fields(tensor: object) -> bool:
    """Return whether a tensor is a data frame or has a structured dtype."""
    dtype_fields = getattr(getattr(tensor, "dtype", None), "names", None)
    return hasattr(type(tensor), "columns") or bool(dtype_fields)


def suggest_rename(actual_names: Sequence[str], expected_names: Sequence[str]) -> str | None:
    """Return a rule `OLD=NEW` for a prefix that would pair at least half of the unpaired names."""
    if not actual_names:
        return None
    sample = actual_names[len(actual_names) // 2]
    wanted = set(expected_names)
    suffix_lengths = {name: _common_suffix_length(sample, name) for name in expected_names}
    candidates = (name for name, length in suffix_lengths.items() if length)
    for candidate in heapq.nlargest(_RENAMES_TRIED, candidates, key=suffix_lengths.__getitem__):
        old = sample[: -suffix_lengths[candidate]]
        new = candidate[: -suffix_lengths[candidate]]
        renamed = (new + name[len(old) :] for name in actual_names if name.startswith(old))
        if sum(name in wanted for name in renamed) >= max(2, len(actual_names) / 2):
            return f"{old}={new}"
    return None


def _common_suffix_length(left: str, right: str) -> int:
    return len(list(itertools.takewhile(bool, map(operator.eq, left[::-1], right[::-1]))))
