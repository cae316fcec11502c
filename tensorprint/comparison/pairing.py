"""Pairing the leaves of two trees by name, and choosing and changing the names."""

from __future__ import annotations

import fnmatch
import heapq
import itertools
import operator
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from tensorprint import trees
from tensorprint.errors import BadValueError, did_you_mean
from tensorprint.formatting import text
from tensorprint.sources.base import Source
from tensorprint.sources.resolve import is_tensor, stacked

_RENAMES_TRIED = 16  # The right one shares the longest ending with a name, or nearly.


class Paired(NamedTuple):
    """Two trees side by side, by path, in the order of `actual`. Two tensors have the path None."""

    leaves: dict[Any, tuple[Any, Any]]
    only_in_actual: list[str]
    only_in_expected: list[str]


def pair(actual: object, expected: object) -> Paired:
    """Match the leaves of two trees. A branch that one side lacks is named once, at its top."""
    paired = Paired({}, [], [])

    def visit(left: Any, right: Any, keys: trees.Keys) -> None:
        trees.check_depth(keys)
        if is_tensor(left) != is_tensor(right):  # A list of rows faces the whole.
            left, right = stacked(left) or left, stacked(right) or right
        lefts, rights = trees.children(left, is_tensor), trees.children(right, is_tensor)
        if lefts is None and rights is None:
            paired.leaves[trees.unused_path(keys, paired.leaves) if keys else None] = (left, right)
            return
        # Sequences pair by position, unless both name their fields. So a list of scalars, which
        # is otherwise one tensor, can face a branch: (1.0, 2) and (tensor, 2).
        both_sequences = isinstance(left, list | tuple) and isinstance(right, list | tuple)
        if both_sequences and not (hasattr(left, "_fields") and hasattr(right, "_fields")):
            lefts, rights = dict(enumerate(left)), dict(enumerate(right))
        if lefts is None:
            paired.only_in_actual.append(trees.path(keys))
        if rights is None:
            paired.only_in_expected.append(trees.path(keys))
        lefts, rights = lefts or {}, rights or {}
        for key in lefts:
            if key in rights:
                visit(lefts[key], rights[key], (*keys, key))
            else:
                paired.only_in_actual.append(trees.path((*keys, key)))
        paired.only_in_expected.extend(trees.path((*keys, k)) for k in rights if k not in lefts)

    visit(actual, expected, ())
    return paired


def pair_files(
    sides: Sequence[Source | dict[str, Source]],
    labels: Sequence[object],
    renames: Sequence[str],
    globs: Sequence[str],
) -> Paired:
    """Pair the contents of two files. A lone tensor pairs with any name."""
    from tensorprint.sources.readers.folders import unwrapped

    actual, expected = sides
    if isinstance(actual, dict):
        actual = _renamed(actual, renames)
    known = [name for side in (actual, expected) if isinstance(side, dict) for name in side]
    for glob in globs:  # A misspelt one must not pass by comparing less.
        if not any(fits(name, glob) for name in known):
            raise BadValueError(f"no tensor fits --only {glob!r}{did_you_mean(glob, known)}")
    chosen = [selected(s, globs) if isinstance(s, dict) else s for s in (actual, expected)]
    archives = [side for side in chosen if isinstance(side, dict)]
    if len(archives) == 2:
        if not any(archives):
            raise BadValueError("neither side holds a tensor")
        if all(unwrapped(each) is each for each in archives) or set(map(len, archives)) != {1}:
            return pair(*archives)
    return pair(*map(_lone, labels, chosen))


def _lone(label: object, contents: Source | dict[str, Source]) -> Source:
    if isinstance(contents, dict) and len(contents) != 1:
        raise BadValueError(
            f"{label} gives {text.counted(len(contents), 'tensor')} and the other side one;"
            " pick one with --only NAME"
        )
    return next(iter(contents.values())) if isinstance(contents, dict) else contents


def _renamed(named: dict[str, Source], rules: Sequence[str]) -> dict[str, Source]:
    """Apply each `OLD=NEW` in turn: to a name's start, or with `*`s, to the whole name."""
    for rule in rules:
        old, equals, new = rule.partition("=")
        if not equals or new.count("*") > old.count("*"):
            raise BadValueError(
                f"--rename {rule!r} is not OLD=NEW with at most as many * in NEW as in OLD"
            )
        if "*" not in old:
            old, new = f"{old}*", f"{new}*"
        pattern = re.compile("(.*)".join(map(re.escape, old.split("*"))), re.DOTALL)
        if not any(map(pattern.fullmatch, named)):
            raise BadValueError(
                f"--rename {rule!r} fits no name in ACTUAL{did_you_mean(old.strip('*'), named)}"
            )
        result = {}
        for name, source in named.items():
            if match := pattern.fullmatch(name):
                first, *rest = new.split("*")
                name = first + "".join(
                    part + piece for part, piece in zip(match.groups(), rest, strict=False)
                )
            if name in result:
                raise BadValueError(f"--rename {rule!r} gives two tensors the name {name!r}")
            result[name] = source
        named = result
    return named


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


def fits(name: str, glob: str) -> bool:
    # Names hold brackets, as in state[0].step, so those may also stand for themselves.
    return any(fnmatch.fnmatchcase(name, each) for each in (glob, glob.replace("[", "[[]")))


def selected(named: dict[str, Source], globs: Sequence[str]) -> dict[str, Source]:
    """Those that fit any of the globs, or all if there are none, in natural order."""
    names = [name for name in named if not globs or any(fits(name, glob) for glob in globs)]
    return {name: named[name] for name in sorted(names, key=trees.natural_key)}
