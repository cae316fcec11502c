"""A zarr folder: one array, or a group of them."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from tensorprint.sources.base import Source
from tensorprint.sources.readers.files import Contents, Guarded, Refused, library
from tensorprint.sources.resolve import as_source

_MARKERS = ("zarr.json", ".zarray", ".zgroup")


def is_store(path: Path) -> bool:
    return any((path / marker).is_file() for marker in _MARKERS)


def read(path: Path) -> Contents:
    zarr = library("zarr", "zarr", f"reading {path}")
    root = zarr.open(zarr.storage.LocalStore(path, read_only=True), mode="r")
    if isinstance(root, zarr.Array):
        return _array(root, str(path))
    nodes = sorted(_nodes(root, zarr, ""), key=lambda node: node[0])
    return {name: _array(node, f"{path}, array {name!r}") for name, node in nodes}


def _nodes(group: Any, zarr: Any, prefix: str) -> list[tuple[str, Any]]:
    found = [(prefix + name, array) for name, array in group.arrays()]
    for name, inner in group.groups():
        found += _nodes(inner, zarr, f"{prefix}{name}/")
    return found


def _array(array: Any, label: str) -> Source:
    metadata = array.metadata.to_dict()
    codecs = [metadata.get(key) for key in ("filters", "compressor", "codecs")]
    if re.search("pickle", repr(codecs), re.IGNORECASE):
        return Refused(
            array.shape, array.dtype, label, "its codec needs pickle, which is never run"
        )
    return Guarded(as_source(array), label)
