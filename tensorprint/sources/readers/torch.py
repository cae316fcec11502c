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
from tensorprint.errors import BadFileError, BadValueError
from tensorprint.sources.base import ArraySource, Source
from tensorprint.sources.readers.files import Refused, library
from tensorprint.sources.readers.npz import data_start
from tensorprint.sources.readers.stored import FileStore, StoredSource
from tensorprint.sources.resolve import as_leaf_source, is_tensor

_LARGE = 2**25  # bytes of file from which it is read in parts


def is_torch_zip(path: Path) -> bool:
    return zipfile.is_zipfile(path) and _has_member(path, "/data.pkl")


def _has_member(path: Path, ending: str) -> bool:
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith(ending) for name in archive.namelist())


def read(path: Path) -> dict[str, Source]:
    is_zip = is_torch_zip(path)
    if is_zip and _has_member(path, "/constants.pkl"):
        raise BadFileError(
            f"{path} is a TorchScript program, which is never run; save its state_dict instead"
        )
    ghosts = _placed_tensors(path) if is_zip and path.stat().st_size >= _LARGE else {}
    members = {
        name: _member(leaf, f"{path}, {name!r}")
        for name, leaf in _load(path, "cpu", mapped=bool(ghosts)).items()
    }
    return members | {name: _unmapped(path, members[name], ghost) for name, ghost in ghosts.items()}


def _member(leaf: object, label: str) -> Source:
    try:
        return as_leaf_source(leaf)
    except BadValueError as error:  # Ragged lists among its settings must not hide the weights.
        return Refused(None, "list", label, str(error))


def _load(path: Path, device: str, *, mapped: bool) -> dict[str, Any]:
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


def _placed_tensors(path: Path) -> dict[str, Any]:
    """The tensors as loaded to "meta", where a storage knows its place in the file; or none.

    torch works those places out, and maps them unchecked. So each must be a whole record, which in
    a damaged or repacked file it is not.
    """
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        entries = archive.infolist()
        orders = [archive.read(each) for each in entries if each.filename.endswith("/byteorder")]
        if b"big" in orders or any(each.compress_type != zipfile.ZIP_STORED for each in entries):
            return {}
        records = {(data_start(file, each), each.file_size) for each in entries}
    try:
        leaves = _load(path, "meta", mapped=False)
    except NotImplementedError:  # Quantized tensors have no meta form.
        return {}
    ghosts = {
        name: ghost
        for name, ghost in leaves.items()
        if is_tensor(ghost) and str(ghost.layout) == "torch.strided"
    }
    storages = (ghost.untyped_storage() for ghost in ghosts.values())
    places = {
        (getattr(each, "_checkpoint_offset", None), each.nbytes())
        for each in storages
        if each.nbytes()
    }
    return ghosts if places <= records else {}


def _unmapped(path: Path, mapped: Source, ghost: Any) -> Source:
    """The same tensor, read from the file: mapped pages would weigh on memory."""
    if not isinstance(mapped, ArraySource) or mapped.storage or not mapped.size:
        return mapped
    store = FileStore(path, ghost.untyped_storage()._checkpoint_offset)
    layout = Layout(mapped.dtype, mapped.shape, ghost.stride())
    return StoredSource(store, layout, ghost.storage_offset() * mapped.dtype.itemsize)
