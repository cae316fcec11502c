"""Reading a zarr folder or zip file, which holds one array or a group of them."""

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
    import_optional,
)
from tensorprint.sources.resolve import as_source

MARKERS = ("zarr.json", ".zarray", ".zgroup")
_OWN_FILES = (*MARKERS, ".zattrs", ".zmetadata")


def is_store(path: Path) -> bool:
    """Return whether a folder is a zarr array or group."""
    return any((path / marker).is_file() for marker in MARKERS)


def read(path: Path) -> Contents:
    """Open a zarr array, or every array in a group by its path."""
    zarr = import_optional("zarr", "zarr", f"reading {path}")
    store_type = zarr.storage.LocalStore if path.is_dir() else zarr.storage.ZipStore
    store = store_type(path.absolute(), read_only=True)
    root = zarr.open(store, mode="r")
    if isinstance(root, zarr.Array):
        array = _open_array(root, path, str(path))
        array.unread = ATTRIBUTES if root.attrs else {}
        return array
    # Consolidated metadata is a cache, which lacks what was added after it.
    groups = [zarr.open_group(store, mode="r", use_consolidated=False)]
    archive = Archive()
    for group in groups:  # The list grows as subgroups are found.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # zarr warns of other files, which are listed below.
            nodes = dict(sorted(group.members()))
        for node in nodes.values():
            if isinstance(node, zarr.Array):
                archive[node.path] = _open_array(node, path, f"{path}, array {node.path!r}")
            else:
                groups.append(node)
        if any(node.attrs for node in (group, *nodes.values())):
            archive.unread |= ATTRIBUTES
        for entry in (path / group.path).glob("*"):
            if entry.name not in (*nodes, *_OWN_FILES):
                name = entry.relative_to(path).as_posix()
                archive.unread[name] = unread.reason_for_file(entry, "not zarr's")
    return archive


def _open_array(array: Any, path: Path, label: str) -> Source:
    """Return the source for one array, or refuse it if decoding it would run pickle."""
    metadata = array.metadata.to_dict()
    codecs = [metadata.get(key) for key in ("filters", "compressor", "codecs")]
    if re.search("pickle", repr(codecs), re.IGNORECASE):
        return Refused(
            array.shape, array.dtype, label, "its codec needs pickle, which is never run"
        )
    # A folder is watched through the array's metadata file, and a zip file as a whole.
    candidates = (path / array.path / marker for marker in MARKERS)
    watched = next(filter(Path.is_file, candidates), path)
    return Guarded(as_source(array), label, FileFingerprint(watched))
