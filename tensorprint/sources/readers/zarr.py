"""A zarr folder or zip: one array, or a group of them."""

from __future__ import annotations

import re
import warnings
from pathlib import Path
from typing import Any

from tensorprint.sources.base import Source
from tensorprint.sources.readers import unread
from tensorprint.sources.readers.files import (
    ATTRIBUTES,
    Archive,
    Contents,
    FileFingerprint,
    Guarded,
    Refused,
    library,
)
from tensorprint.sources.resolve import as_source

MARKERS = ("zarr.json", ".zarray", ".zgroup")
_OWN_FILES = (*MARKERS, ".zattrs", ".zmetadata")


def is_store(path: Path) -> bool:
    return any((path / marker).is_file() for marker in MARKERS)


def read(path: Path) -> Contents:
    zarr = library("zarr", "zarr", f"reading {path}")
    kind = zarr.storage.LocalStore if path.is_dir() else zarr.storage.ZipStore
    store = kind(path.absolute(), read_only=True)
    root = zarr.open(store, mode="r")
    if isinstance(root, zarr.Array):
        array = _array(root, path, str(path))
        array.unread = ATTRIBUTES if root.attrs else {}
        return array
    # Consolidated metadata is a cache, which lacks what was added after it.
    groups, members = [zarr.open_group(store, mode="r", use_consolidated=False)], Archive()
    for group in groups:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of stray files, which are named below
            nodes = dict(sorted(group.members()))
        for node in nodes.values():
            if isinstance(node, zarr.Array):
                members[node.path] = _array(node, path, f"{path}, array {node.path!r}")
            else:
                groups.append(node)
        members.unread |= ATTRIBUTES if any(node.attrs for node in (group, *nodes.values())) else {}
        for entry in (path / group.path).glob("*"):
            if entry.name not in (*nodes, *_OWN_FILES):
                name = entry.relative_to(path).as_posix()
                members.unread[name] = unread.reason_for_file(entry, "not zarr's")
    return members


def _array(array: Any, path: Path, label: str) -> Source:
    metadata = array.metadata.to_dict()
    codecs = [metadata.get(key) for key in ("filters", "compressor", "codecs")]
    if re.search("pickle", repr(codecs), re.IGNORECASE):
        return Refused(
            array.shape, array.dtype, label, "its codec needs pickle, which is never run"
        )
    headers = (path / array.path / marker for marker in MARKERS)
    return Guarded(
        as_source(array), label, FileFingerprint(next(filter(Path.is_file, headers), path))
    )
