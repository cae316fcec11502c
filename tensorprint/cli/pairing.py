"""The named tensors of a file or a folder, and pairing those of two by name."""

from __future__ import annotations

import fnmatch
import heapq
import itertools
import json
import operator
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from tensorprint.cli import output
from tensorprint.errors import BadFileError, BadValueError, did_you_mean
from tensorprint.formatting import text
from tensorprint.sources.base import Source
from tensorprint.sources.readers.files import Contents
from tensorprint.sources.readers.formats import RawOptions, format_of, open_path
from tensorprint.trees import natural_key

_RAW_SUFFIXES = (".bin", ".raw", ".dat", ".dump")
_TEXT_SUFFIXES = (
    ".txt",
    ".md",
    ".log",
    ".json",
    ".yaml",
    ".yml",
    ".toml",
    ".csv",
    ".html",
    ".py",
    ".sh",
)
_UNNAMED = (["tensor"], ["arr_0"])  # what torch.save and np.savez make of a lone tensor
_INDEX_SUFFIX = ".safetensors.index.json"


def contents_of(path: Path, options: RawOptions) -> Contents:
    """In a folder, a tensor's name is its file's path without the suffix, then its own name."""
    if not path.is_dir() or format_of(path) is not None:
        return open_path(path, options, strict=False)
    skipped: list[Path] = []
    files = _tensor_files(path, options, skipped)
    if skipped:
        output.note(
            f"skipped {text.counted(len(skipped), 'file')} in no tensor format: {text.listed(skipped, 4)}"
        )
    stems = {
        file: re.sub(
            rf"({re.escape(_INDEX_SUFFIX)}|\.[^./]*)$", "", file.relative_to(path).as_posix()
        )
        for file in files
    }
    uses = Counter(stems.values())
    named: dict[str, Source] = {}
    for file, stem in stems.items():
        prefix = stem if uses[stem] == 1 else file.relative_to(path).as_posix()
        found = unwrapped(open_path(file, options, strict=False))
        members = (
            {f"{prefix}/{name}": each for name, each in found.items()}
            if isinstance(found, dict)
            else {prefix: found}
        )
        if clash := members.keys() & named.keys():
            raise BadFileError(
                f"two tensors in {path} would be named {min(clash)!r}; compare their files singly"
            )
        named |= members
    return named


def unwrapped(contents: Contents) -> Contents:
    """An archive of one tensor that was given no name, as that tensor."""
    if isinstance(contents, dict) and list(contents) in _UNNAMED:
        return next(iter(contents.values()))
    return contents


def _tensor_files(folder: Path, options: RawOptions, skipped: list[Path]) -> list[Path]:
    entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    indices = [entry for entry in entries if entry.name.endswith(_INDEX_SUFFIX)]
    shards = set()
    for index in indices:
        open_path(index, options, strict=False)  # So that a bad one gets its proper message.
        shards |= {folder / name for name in json.loads(index.read_bytes())["weight_map"].values()}
    files = []
    for entry in (entry for entry in entries if entry not in shards):
        suffix = format_of(entry)
        if entry.is_dir() and suffix is None:
            if folder.resolve().is_relative_to(entry.resolve()):
                continue  # A link back up.
            files += _tensor_files(entry, options, skipped)
        elif (
            entry in indices
            or suffix not in (None, ".json")
            or entry.suffix.lower() in _RAW_SUFFIXES
            or (options.shape is not None and entry.suffix.lower() not in _TEXT_SUFFIXES)
        ):
            files.append(entry)
        else:
            skipped.append(entry)
    return files


def renamed(named: dict[str, Source], rules: Sequence[str]) -> dict[str, Source]:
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
        16, (name for name in shared if shared[name]), key=shared.__getitem__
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
    return {name: named[name] for name in sorted(names, key=natural_key)}
