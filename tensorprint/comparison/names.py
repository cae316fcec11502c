"""Pairing the contents of two files: choosing and changing their names."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tensorprint.comparison.pairing import TreeMatch, pair
from tensorprint.errors import BadValueError, did_you_mean
from tensorprint.formatting import text
from tensorprint.sources.base import Source
from tensorprint.sources.readers.files import Archive, Contents, Unopened
from tensorprint.sources.readers.folders import lone, unwrapped
from tensorprint.sources.readers.unread import IGNORED
from tensorprint.trees import fits


def pair_files(
    sides: Sequence[Contents],
    labels: Sequence[object],
    renames: Sequence[str],
    globs: Sequence[str],
    ignore: Sequence[str] = (),
) -> TreeMatch:
    """A lone tensor pairs with any name."""
    actual, expected = chosen_members(sides, labels, renames, globs, ignore)
    if isinstance(actual, Archive) and isinstance(expected, Archive):
        if not (actual or expected):
            raise BadValueError("neither side holds a tensor")
        if all(unwrapped(each) is each for each in (actual, expected)) or {
            len(actual),
            len(expected),
        } != {1}:
            return pair(actual, expected)
    return pair(_lone(labels[0], actual), _lone(labels[1], expected), ignore)


def chosen_members(
    sides: Sequence[Contents],
    labels: Sequence[object],
    renames: Sequence[str],
    globs: Sequence[str],
    ignore: Sequence[str] = (),
) -> list[Contents]:
    actual, expected = sides
    if isinstance(actual, Archive) and isinstance(expected, Archive):
        if actual.shards and actual.shards == expected.shards and labels[0] != labels[1]:
            raise BadValueError(
                f"{labels[0]} and {labels[1]} are shards of one model, and each opens all of it"
            )
        # Two models pair whatever their files are called, unless the caller names the files.
        prefixes = {
            name.partition("/")[0] for s in (actual, expected) if s.sole_model for name in s
        }
        names_file = any(f"{prefix}/" in word for prefix in prefixes for word in (*renames, *globs))
        if (
            not actual.keys() & expected.keys()
            and not names_file
            and not any(rule.partition("=")[0] in prefixes for rule in renames)
        ):
            actual, expected = actual.sole_model or actual, expected.sole_model or expected
    if isinstance(actual, Archive):
        actual = actual.holding(_renamed(actual, renames))
    archives = [side for side in (actual, expected) if isinstance(side, Archive)]
    known = [name for side in archives for name in side]
    chosen = [
        _without(_selected(side, globs), ignore) if isinstance(side, Archive) else side
        for side in (actual, expected)
    ]
    for member in (each for s in chosen if isinstance(s, Archive) for each in s.values()):
        if isinstance(member, Unopened):
            member.with_values()  # It says why that file does not open.
    for glob in globs:  # A misspelt one must not pass by comparing less.
        if not any(fits(name, glob) for name in known):
            raise BadValueError(f"no tensor fits --only {glob!r}{did_you_mean(glob, known)}")
    return chosen


def _lone(label: object, contents: Contents) -> Source:
    if isinstance(contents, Archive) and len(contents) != 1:
        raise BadValueError(
            f"{label} gives {text.counted(len(contents), 'tensor')} and the other side one;"
            " pick one with --only NAME"
        )
    return lone(contents) if isinstance(contents, Archive) else contents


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


def _selected(members: Archive, globs: Sequence[str]) -> Archive:
    """Those that fit any of the globs, or all if there are none."""

    def may_hide_one(name: str) -> bool:
        starts = (re.split(r"[*?[]", glob)[0] for glob in globs or "*")
        return any(name.startswith(start) or start.startswith(name) for start in starts)

    def is_wanted(name: str) -> bool:
        is_closed = isinstance(members[name], Unopened)
        return may_hide_one(name) if is_closed else any(fits(name, glob) for glob in globs or "*")

    chosen = members.holding({name: members[name] for name in filter(is_wanted, members)})
    chosen.unread = {
        name: why for name, why in members.unread.items() if may_hide_one(name) or why == "missing"
    }
    return chosen.in_order()


def _without(members: Archive, globs: Sequence[str]) -> Archive:
    ignored = [n for n in (*members, *members.unread) if any(fits(n, glob) for glob in globs)]
    account = dict.fromkeys(ignored, IGNORED)
    kept = members.holding({name: members[name] for name in members if name not in account})
    kept.unread = members.unread | account
    return kept
