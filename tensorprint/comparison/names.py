"""Pairing the contents of two files, after applying `--rename`, `--only` and `--ignore`."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tensorprint import trees
from tensorprint.comparison.pairing import TreeMatch, pair
from tensorprint.errors import BadValueError, did_you_mean
from tensorprint.formatting import text
from tensorprint.sources.base import Source
from tensorprint.sources.readers.files import Archive, Contents, Unopened
from tensorprint.sources.readers.folders import extract_only_tensor, is_unnamed_tensor
from tensorprint.sources.readers.unread import IGNORED, MISSING


def pair_files(
    sides: Sequence[Contents],
    labels: Sequence[object],
    renames: Sequence[str],
    globs: Sequence[str],
    ignore: Sequence[str] = (),
) -> TreeMatch:
    """Pair the tensors of two files by name. A tensor that has no name pairs with any one tensor.

    The arguments are those of `select_tensors`.
    """
    actual, expected = select_tensors(sides, labels, renames, globs, ignore)
    if isinstance(actual, Archive) and isinstance(expected, Archive):
        if not (actual or expected):
            raise BadValueError("neither side holds a tensor")
        is_unnamed = is_unnamed_tensor(actual) or is_unnamed_tensor(expected)
        if not (is_unnamed and len(actual) == len(expected) == 1):
            return pair(actual, expected)
    return pair(_only_tensor(actual, labels[0]), _only_tensor(expected, labels[1]), ignore)


def select_tensors(
    sides: Sequence[Contents],
    labels: Sequence[object],
    renames: Sequence[str],
    globs: Sequence[str],
    ignore: Sequence[str] = (),
) -> list[Contents]:
    """Return both sides with only the tensors that are to be compared, under their final names.

    `sides` are actual and expected, and `labels` name them in errors. `renames` are rules of the
    form `OLD=NEW` for actual. A name is kept if it matches one of `globs`, or there are none, and
    matches none of `ignore`.
    """
    actual, expected = sides
    if isinstance(actual, Archive) and isinstance(expected, Archive):
        if actual.shards and actual.shards == expected.shards and labels[0] != labels[1]:
            raise BadValueError(
                f"{labels[0]} and {labels[1]} are shards of one model, and each opens all of it"
            )
        # Two models pair whatever their files are called, unless the user names the files.
        if actual.keys().isdisjoint(expected) and not _mentions_file(
            (actual, expected), renames, globs
        ):
            actual, expected = actual.sole_model or actual, expected.sole_model or expected
    if isinstance(actual, Archive):
        for rule in renames:
            actual = _rename(actual, rule)
    known: list[str] = []
    chosen = []
    for side in (actual, expected):
        if isinstance(side, Archive):
            known += side
            side = _drop_ignored(_select(side, globs), ignore)
            for source in side.values():
                if isinstance(source, Unopened):
                    source.with_values()  # This raises the error that the file gave.
        chosen.append(side)
    for glob in globs:  # A misspelt glob must not cause a pass by leaving tensors out.
        if not any(trees.matches_glob(name, glob) for name in known):
            raise BadValueError(f"no tensor fits --only {glob!r}{did_you_mean(glob, known)}")
    return chosen


def _mentions_file(
    archives: Sequence[Archive], renames: Sequence[str], globs: Sequence[str]
) -> bool:
    """Return whether a rename or a glob names the file of a folder that holds only one model.

    In a folder, each tensor's name starts with its file's name and a slash.
    """
    prefixes = {name.partition("/")[0] for side in archives if side.sole_model for name in side}
    if any(f"{prefix}/" in argument for prefix in prefixes for argument in (*renames, *globs)):
        return True
    return any(rule.partition("=")[0] in prefixes for rule in renames)


def _only_tensor(contents: Contents, label: object) -> Source:
    if not isinstance(contents, Archive):
        return contents
    if len(contents) != 1:
        raise BadValueError(
            f"{label} gives {text.format_count_of(len(contents), 'tensor')} and the other side one;"
            " pick one with --only NAME"
        )
    return extract_only_tensor(contents)


def _rename(archive: Archive, rule: str) -> Archive:
    """Apply the rule `OLD=NEW` to the start of each name, or, if it has stars, to the whole name."""
    old, equals, new = rule.partition("=")
    if not equals or new.count("*") > old.count("*"):
        raise BadValueError(
            f"--rename {rule!r} is not OLD=NEW with at most as many * in NEW as in OLD"
        )
    if "*" not in old:
        old, new = f"{old}*", f"{new}*"
    pattern = re.compile("(.*)".join(map(re.escape, old.split("*"))), re.DOTALL)
    if not any(map(pattern.fullmatch, archive)):
        raise BadValueError(
            f"--rename {rule!r} fits no name in ACTUAL{did_you_mean(old.strip('*'), archive)}"
        )
    before_stars, *after_stars = new.split("*")
    renamed = {}
    for name, source in archive.items():
        if match := pattern.fullmatch(name):
            filled = zip(match.groups(), after_stars, strict=False)
            name = before_stars + "".join(matched + literal for matched, literal in filled)
        if name in renamed:
            raise BadValueError(f"--rename {rule!r} gives two tensors the name {name!r}")
        renamed[name] = source
    return archive.with_tensors(renamed)


def _select(archive: Archive, globs: Sequence[str]) -> Archive:
    """Keep the tensors that match any glob, and the unread items that may hold such a tensor."""
    if not globs:
        return archive.in_order()
    literal_starts = [re.split(r"[*?[]", glob)[0] for glob in globs]

    def may_hide_match(name: str) -> bool:
        return any(name.startswith(start) or start.startswith(name) for start in literal_starts)

    def is_wanted(name: str) -> bool:
        if isinstance(archive[name], Unopened):
            return may_hide_match(name)
        return any(trees.matches_glob(name, glob) for glob in globs)

    selected = archive.with_tensors({name: archive[name] for name in filter(is_wanted, archive)})
    selected.unread = {
        name: reason
        for name, reason in archive.unread.items()
        if may_hide_match(name) or reason == MISSING
    }
    return selected.in_order()


def _drop_ignored(archive: Archive, globs: Sequence[str]) -> Archive:
    """Remove the tensors that match any of the globs, and record all that match as ignored."""
    names = (*archive, *archive.unread)
    ignored = {
        name: IGNORED for name in names if any(trees.matches_glob(name, glob) for glob in globs)
    }
    kept = archive.with_tensors({name: archive[name] for name in archive if name not in ignored})
    kept.unread = archive.unread | ignored
    return kept
