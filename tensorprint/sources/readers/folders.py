"""The named tensors of a folder."""

from __future__ import annotations

import json
import re
from collections import Counter
from pathlib import Path

from tensorprint.errors import BadFileError
from tensorprint.sources import suffixes
from tensorprint.sources.base import Source
from tensorprint.sources.readers.files import Contents
from tensorprint.sources.readers.formats import RawOptions, format_of, open_path

_UNNAMED = (["tensor"], ["arr_0"])  # what torch.save and np.savez make of a lone tensor
_INDEX_SUFFIX = ".safetensors.index.json"


def contents_of(path: Path, options: RawOptions, skipped: list[Path]) -> Contents:
    """In a folder, a tensor's name is its file's path without the suffix, then its own name."""
    if not path.is_dir() or format_of(path) is not None:
        return open_path(path, options, strict=False)
    files = _tensor_files(path, options, skipped)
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
            or entry.suffix.lower() in suffixes.RAW
            or (options.shape is not None and entry.suffix.lower() not in suffixes.TEXT)
        ):
            files.append(entry)
        else:
            skipped.append(entry)
    return files
