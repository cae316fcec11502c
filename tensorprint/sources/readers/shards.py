"""A model that is saved as several files: named by an index, or numbered as in `-00001-of-00003`."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from tensorprint.errors import BadFileError, TensorPrintError
from tensorprint.sources.readers import formats
from tensorprint.sources.readers.files import Archive, json_object, reading, sibling

_MAX_INDEX = 100_000_000  # bytes
_NUMBERED = re.compile(r"(.*)-(\d+)-of-(\d+)((?:\.\w+)*\.(?:safetensors|gguf|bin|pth?))", re.DOTALL)
_MOST_SHARDS = 99_999  # as many as five digits count
_FORMAT_WORDS = re.compile(r"\.(index|json|safetensors|gguf|bin|pth?)(?=\.|$)")


class Model(NamedTuple):
    name: str
    files: tuple[Path, ...]
    members: Archive


def is_index(path: Path) -> bool:
    """As `model.safetensors.index.json`, or `pytorch_model.bin.index.fp16.json`."""
    if path.suffix != ".json" or "index" not in path.name or not path.is_file():
        return False
    with reading(path), path.open("rb") as file:
        return ".index." in path.name or b'"weight_map"' in file.read(_MAX_INDEX)


def name_of(path: Path) -> str:
    numbered = _NUMBERED.fullmatch(path.name)
    return _FORMAT_WORDS.sub("", numbered[1] + numbered[4] if numbered else path.name)


def read_index(path: Path) -> Archive:
    return indexed(path).members


def indexed(path: Path) -> Model:
    """With all that its shards hold, whether it lists that or not."""
    places = _weight_map(path)
    names = {str(shard): shard for shard in places.values()}  # A damaged one may not hash.
    files = {key: sibling(path, shard) for key, shard in names.items()}
    parts = {shard: _shard(file) for shard, file in files.items()}
    members = Archive()
    for name, shard in places.items():
        if name not in parts[str(shard)]:
            raise BadFileError(f"{path} places {name!r} in {shard!r}, which does not hold it")
        members[name] = parts[shard].pop(name)
    for shard, rest in parts.items():
        members.unread |= rest.unread
        members.unread |= {f"{shard}/{name}": "a second copy" for name in rest if name in members}
        members |= {name: each for name, each in rest.items() if name not in members}
    return Model(name_of(path), tuple(files.values()), members)


def model_around(shard: Path, indices: Iterable[Path] | None = None) -> Model | None:
    """The model that this file is a part of, if any."""
    for index in (
        sorted(filter(is_index, shard.parent.glob("*index*.json"))) if indices is None else indices
    ):
        with suppress(TensorPrintError):  # One that is stale must not hide a sound file.
            if shard.name in _weight_map(index).values():
                return indexed(index)
    numbered = _NUMBERED.fullmatch(shard.name)
    if numbered is None or not 1 < (count := int(numbered[3])) <= _MOST_SHARDS:
        return None
    stem, digits, total, suffix = numbered.groups()
    files = [
        shard.with_name(f"{stem}-{n:0{len(digits)}}-of-{total}{suffix}") for n in range(count + 1)
    ]
    # Some count from 0.
    files = files[: count + files[-1].exists()] if files[0].exists() else files[1:]
    if shard not in files:
        return None
    members = Archive(unread={file.name: "missing" for file in files if not file.exists()})
    for part in map(_shard, filter(Path.exists, files)):
        if part.keys() & members.keys():
            return None  # They are runs or ranks, and not parts of one model.
        members.update(part)
        members.unread |= part.unread
        members.ordered = part.ordered
    return Model(name_of(shard), tuple(files), members)


def _weight_map(path: Path) -> dict[str, Any]:
    with reading(path, "read as an index of shards"):
        if path.stat().st_size > _MAX_INDEX:
            raise BadFileError(
                f"{path} is over {_MAX_INDEX} bytes, too large for an index of shards"
            )
        places = json_object(path.read_bytes(), path).get("weight_map")
    if not isinstance(places, dict):
        raise BadFileError(f"{path} has no 'weight_map', so it is not an index of shards")
    return places


def _shard(path: Path) -> Archive:
    suffix = formats.format_of(path)
    if suffix not in formats.SHARDED:
        raise BadFileError(
            f"{path} is named as a shard, and is not a safetensors, torch or GGUF file"
        )
    contents = formats.read_as(path, suffix)
    assert isinstance(contents, Archive)
    return contents
