"""Opening a model that is saved as several files: listed in an index, or numbered
`-00001-of-00003`.
"""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from tensorprint.errors import BadFileError, TensorPrintError
from tensorprint.sources.readers import formats
from tensorprint.sources.readers.files import (
    Archive,
    find_sibling,
    parse_json_object,
    wrap_read_errors,
)
from tensorprint.sources.readers.unread import MISSING

_MAX_INDEX = 100_000_000  # bytes
_NUMBERED = re.compile(r"(.*)-(\d+)-of-(\d+)((?:\.\w+)*\.(?:safetensors|gguf|bin|pth?))", re.DOTALL)
_MAX_SHARDS = 99_999  # as many as five digits count
_FORMAT_WORDS = re.compile(r"\.(index|json|safetensors|gguf|bin|pth?)(?=\.|$)")


class ShardedModel(NamedTuple):
    """The tensors of all the shards of one model."""

    name: str  # the files' name, without their numbers and format
    files: tuple[Path, ...]
    archive: Archive


def is_index(path: Path) -> bool:
    """Return whether a file is an index of shards, such as `model.safetensors.index.json`."""
    if path.suffix != ".json" or "index" not in path.name or not path.is_file():
        return False
    with wrap_read_errors(path), path.open("rb") as file:
        return ".index." in path.name or b'"weight_map"' in file.read(_MAX_INDEX)


def read_index(path: Path) -> Archive:
    """Open the tensors of the model that an index describes."""
    return open_indexed(path).archive


def open_model_of(shard: Path) -> ShardedModel | None:
    """Open the model that a file is a shard of, going by an index beside it or by its number."""
    for index in sorted(filter(is_index, shard.parent.glob("*index*.json"))):
        with suppress(TensorPrintError):  # A stale index must not hide a sound file.
            if shard.name in _read_weight_map(index).values():
                return open_indexed(index)
    return open_numbered(shard)


def open_indexed(index: Path) -> ShardedModel:
    """Open the shards that an index lists, including any tensors in them that it leaves out."""
    weight_map = _read_weight_map(index)
    # Keyed by `str`, because a damaged index may give a list, which is not hashable.
    names = {str(shard): shard for shard in weight_map.values()}
    files = {key: find_sibling(index, shard) for key, shard in names.items()}
    parts = {shard: _read_shard(file) for shard, file in files.items()}
    archive = Archive()
    for name, shard in weight_map.items():
        if name not in parts[str(shard)]:
            raise BadFileError(f"{index} places {name!r} in {shard!r}, which does not hold it")
        archive[name] = parts[shard].pop(name)
    for shard, unlisted in parts.items():
        archive.unread |= unlisted.unread
        for name, source in unlisted.items():
            if name in archive:
                archive.unread[f"{shard}/{name}"] = "a second copy"
            else:
                archive[name] = source
    return ShardedModel(_model_name(index), tuple(files.values()), archive)


def open_numbered(shard: Path) -> ShardedModel | None:
    """Open all the files that are numbered like `shard`, if together they are one model."""
    files = _list_numbered_files(shard)
    if shard not in files:
        return None
    archive = Archive(unread={file.name: MISSING for file in files if not file.exists()})
    for part in map(_read_shard, filter(Path.exists, files)):
        if part.keys() & archive.keys():
            return None  # They are separate runs or ranks, and not parts of one model.
        archive.update(part)
        archive.unread |= part.unread
        archive.ordered = part.ordered
    return ShardedModel(_model_name(shard), tuple(files), archive)


def _list_numbered_files(shard: Path) -> list[Path]:
    """Return the paths of all the shards that a numbered name implies, whether they exist or not."""
    numbered = _NUMBERED.fullmatch(shard.name)
    if numbered is None or not 1 < (count := int(numbered[3])) <= _MAX_SHARDS:
        return []
    stem, digits, total, suffix = numbered.groups()
    files = [
        shard.with_name(f"{stem}-{n:0{len(digits)}}-of-{total}{suffix}") for n in range(count + 1)
    ]
    if not files[0].exists():
        return files[1:]
    # Some writers count from 0, and end at either the total or one less.
    return files if files[-1].exists() else files[:-1]


def _model_name(path: Path) -> str:
    numbered = _NUMBERED.fullmatch(path.name)
    return _FORMAT_WORDS.sub("", numbered[1] + numbered[4] if numbered else path.name)


def _read_weight_map(path: Path) -> dict[str, Any]:
    """Return an index's map from each tensor's name to its shard's file name."""
    with wrap_read_errors(path, "read as an index of shards"):
        if path.stat().st_size > _MAX_INDEX:
            raise BadFileError(
                f"{path} is over {_MAX_INDEX} bytes, too large for an index of shards"
            )
        weight_map = parse_json_object(path.read_bytes(), path).get("weight_map")
    if not isinstance(weight_map, dict):
        raise BadFileError(f"{path} has no 'weight_map', so it is not an index of shards")
    return weight_map


def _read_shard(path: Path) -> Archive:
    suffix = formats.detect_format(path)
    if suffix not in formats.SHARDED:
        raise BadFileError(
            f"{path} is named as a shard, and is not a safetensors, torch or GGUF file"
        )
    contents = formats.read_as(path, suffix)
    assert isinstance(contents, Archive)
    return contents
