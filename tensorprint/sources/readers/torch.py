"""What `torch.save` writes, loaded with `weights_only=True` and in no other way."""

from __future__ import annotations

import pickle
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

from tensorprint import trees
from tensorprint.descriptor import Layout
from tensorprint.errors import BadFileError
from tensorprint.sources.base import ArraySource, Source
from tensorprint.sources.readers.files import library
from tensorprint.sources.readers.stored import FileStore, StoredSource
from tensorprint.sources.resolve import as_leaf_source, is_tensor

_UNMAPPED_FROM = 2**26  # bytes of file from which the mapped pages would weigh on memory


def is_torch_zip(path: Path) -> bool:
    return zipfile.is_zipfile(path) and _has_member(path, "/data.pkl")


def _has_member(path: Path, ending: str) -> bool:
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith(ending) for name in archive.namelist())


def read(path: Path) -> dict[str, Source]:
    is_zip = is_torch_zip(path)  # The older format cannot be mapped.
    if is_zip and _has_member(path, "/constants.pkl"):
        raise BadFileError(
            f"{path} is a TorchScript program, which is never run; save its state_dict instead"
        )
    members = {name: as_leaf_source(leaf) for name, leaf in _load(path, "cpu", is_zip).items()}
    if is_zip and path.stat().st_size >= _UNMAPPED_FROM and _is_plainly_stored(path):
        for name, ghost in _load(path, "meta", False).items():
            members[name] = _unmapped(path, members[name], ghost)
    return members


def _load(path: Path, device: str, mapped: bool) -> dict[str, Any]:
    torch = library("torch", "torch", f"reading {path}")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            loaded = torch.load(path, weights_only=True, mmap=mapped, map_location=device)
    except pickle.UnpicklingError as error:
        wanted = re.search(r"GLOBAL (\S+)", str(error))
        raise BadFileError(
            f"{path} needs pickle{f' for {wanted[1]}' if wanted else ' or is damaged'}, and only"
            " tensors are loaded; if you trust it, load it yourself and save just its state_dict"
        ) from None
    if trees.children(loaded, is_tensor) is None:
        return {"tensor": loaded}
    return trees.leaves(loaded, is_tensor)


def _is_plainly_stored(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        entries = archive.infolist()
        orders = [archive.read(each) for each in entries if each.filename.endswith("/byteorder")]
    return b"big" not in orders and all(
        each.compress_type == zipfile.ZIP_STORED for each in entries
    )


def _unmapped(path: Path, mapped: Source, ghost: Any) -> Source:
    """The same tensor read from the file. A storage loaded to "meta" knows its place there."""
    if not isinstance(mapped, ArraySource) or not is_tensor(ghost) or mapped.storage:
        return mapped
    start = getattr(ghost.untyped_storage(), "_checkpoint_offset", None)
    if start is None:
        return mapped
    layout = Layout(mapped.dtype, mapped.shape, ghost.stride())
    return StoredSource(
        FileStore(path, start), layout, ghost.storage_offset() * mapped.dtype.itemsize
    )
