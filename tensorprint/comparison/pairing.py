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
from tensorprint.sources.resolve import Backed, as_source, is_tensor, stacked
from tensorprint.sources.views import split_fields

_RENAMES_TRIED = 16  # The right one shares the longest ending with a name, or nearly.
Branches: TypeAlias = Mapping[Any, Any] | None


class TreeMatch(NamedTuple):
    """Two trees side by side, by path, in the order of `actual`. Two tensors have the path None."""

    leaves: dict[Any, tuple[Any, Any]]
    only_in_actual: list[str]
    only_in_expected: list[str]
    unread: dict[str, str]  # what either side's files hold besides, and why it is not read


def pair(actual: object, expected: object, ignore: Sequence[str] = ()) -> TreeMatch:
    """Match the leaves of two trees. A branch that one side lacks is named once, at its top."""
    if type(actual) is type(expected) is np.ndarray and not actual.dtype.names:
        return TreeMatch({None: (actual, expected)}, [], [], {})
    paired = TreeMatch({}, [], [], {})
    entered: dict[tuple[int, int], object] = {}
    limits = trees.Walk()

    def is_ignored(*keys: Any) -> bool:
        if found := any(trees.fits(trees.path(keys), glob) for glob in ignore):
            paired.unread[trees.path(keys)] = IGNORED
        return found

    def visit(left: Any, right: Any, keys: trees.Keys) -> None:
        if is_tensor(left) != is_tensor(right):  # A list of rows faces the whole.
            left, right = stacked(left) or left, stacked(right) or right
        lefts, rights = trees.children(left, is_tensor), trees.children(right, is_tensor)
        if lefts is None and rights is None:
            lefts, rights = _parts(left, right, is_root=not keys)
            if lefts is not None and not is_tensor(left):
                if (id(left), id(right)) in entered:  # Objects often point back at their owners.
                    return
                entered[id(left), id(right)] = left, right
        # An archive's account covers its members.
        is_member = bool(keys) and any(isinstance(side, Source) for side in (left, right))
        for side in (
            ()
            if is_member
            else (
                lefts,
                rights,
                *(s._source if isinstance(s, Backed) else s for s in (left, right)),
            )
        ):
            for name, why in side.unread.items() if isinstance(side, Source | Archive) else ():
                path = trees.path((*keys, name))
                # A harmless reason on one side must not hide a grave one on the other.
                if not is_ignored(*keys, name) and paired.unread.get(path) in (None, NOT_TENSORS):
                    paired.unread[path] = why
        if lefts is None and rights is None:
            paired.leaves[trees.unused_path(keys, paired.leaves) if keys else None] = (left, right)
            return
        # Sequences pair by position, unless both name their fields. So a list of scalars, which
        # is otherwise one tensor, can face a branch: (1.0, 2) and (tensor, 2).
        both_sequences = isinstance(left, list | tuple) and isinstance(right, list | tuple)
        if both_sequences and not (hasattr(left, "_fields") and hasattr(right, "_fields")):
            lefts, rights = dict(enumerate(left)), dict(enumerate(right))
        if both_sequences:
            lefts = {**(lefts or {}), **trees.attached_tensors(left, is_tensor)}
            rights = {**(rights or {}), **trees.attached_tensors(right, is_tensor)}
        if lefts is None:
            paired.only_in_actual.append(trees.path(keys))
        if rights is None:
            paired.only_in_expected.append(trees.path(keys))
        lefts, rights = lefts or {}, rights or {}
        if lefts:
            limits.enter(left, keys)
        for key in lefts:
            if is_ignored(*keys, key):
                continue
            if key in rights:
                visit(lefts[key], rights[key], (*keys, key))
            else:
                paired.only_in_actual.append(trees.path((*keys, key)))
        paired.only_in_expected.extend(
            trees.path((*keys, key))
            for key in rights
            if key not in lefts and not is_ignored(*keys, key)
        )

    visit(actual, expected, ())
    return paired


def _parts(left: Any, right: Any, *, is_root: bool) -> tuple[Branches, Branches]:
    """The fields of two records, or the attributes of two objects of one class."""
    parts: tuple[Branches, Branches] = None, None
    if is_tensor(left) and is_tensor(right):
        if all(hasattr(type(side), "columns") or _has_fields(side) for side in (left, right)):
            parts = split_fields(as_source(left)), split_fields(as_source(right))
    elif type(left) is type(right) and not is_tensor(left):
        kind: Any = type(left)
        is_bare = kind.__eq__ is object.__eq__ and left is not right and not is_root
        if is_bare or (trees.holds_tensor(left, is_tensor) or trees.holds_tensor(right, is_tensor)):
            parts = attributes(left), attributes(right)
    return (None, None) if None in parts else parts


def _has_fields(tensor: object) -> bool:
    return bool(getattr(getattr(tensor, "dtype", None), "names", None))


def likely_rename(ours: Sequence[str], theirs: Sequence[str]) -> str | None:
    """The change of prefix that would pair most of the names that each side has alone."""
    if not ours:
        return None
    sample, wanted = ours[len(ours) // 2], set(theirs)
    shared = {name: _common_ending(sample, name) for name in theirs}
    for name in heapq.nlargest(
        _RENAMES_TRIED, (name for name in shared if shared[name]), key=shared.__getitem__
    ):
        old, new = sample[: -shared[name]], name[: -shared[name]]
        paired = sum(each.startswith(old) and new + each[len(old) :] in wanted for each in ours)
        if paired >= max(2, len(ours) / 2):
            return f"{old}={new}"
    return None


def _common_ending(left: str, right: str) -> int:
    return len(list(itertools.takewhile(bool, map(operator.eq, left[::-1], right[::-1]))))
