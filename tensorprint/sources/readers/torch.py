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
from tensorprint.errors import BadFileError, BadValueError, NeedsPickleError
from tensorprint.sources.base import ArraySource, Source
from tensorprint.sources.readers.files import Archive, Refused, library, trailing
from tensorprint.sources.readers.npz import data_start
from tensorprint.sources.readers.pickled import Inert, data_in
from tensorprint.sources.readers.stored import FileStore, StoredSource
from tensorprint.sources.readers.unread import NOT_TENSORS
from tensorprint.sources.resolve import as_leaf_source, is_tensor

_LARGE = 2**25  # bytes of file from which it is read in parts


def read(path: Path) -> Archive:
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"
    ghosts = _placed_tensors(path) if is_zip and path.stat().st_size >= _LARGE else {}
    leaves, unread = _load(path, "cpu", mapped=bool(ghosts))
    members = {name: _member(leaf, f"{path}, {name!r}") for name, leaf in leaves.items()}
    members |= {name: _unmapped(path, members[name], ghost) for name, ghost in ghosts.items()}
    return Archive(members, unread, ordered=True)


def _member(leaf: object, label: str) -> Source:
    try:
        return as_leaf_source(leaf)
    except BadValueError as error:  # An odd setting must not hide the weights.
        return Refused(None, "list", label, str(error))


def _load(path: Path, device: str, *, mapped: bool) -> tuple[dict[str, Any], dict[str, str]]:
    """Its leaves by path, and the account of those that are not read."""
    torch = library("torch", "torch", f"reading {path}")
    try:
        with warnings.catch_warnings(), path.open("rb") as file:
            warnings.simplefilter("ignore")
            is_zip = file.peek(2).startswith(b"PK")
            foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_zip else []
            with torch.serialization.safe_globals([(type(n, (Inert,), {}), n) for n in foreign]):
                loaded = torch.load(
                    path if is_zip else file, weights_only=True, mmap=mapped, map_location=device
                )
            unread = trailing(0 if is_zip else path.stat().st_size - file.tell())
    except pickle.UnpicklingError as error:
        wanted = re.search(r"GLOBAL (\S+)", str(error))
        raise _needs_pickle(path, wanted and wanted[1]) from None
    is_tree = trees.children(loaded, is_tensor) is not None
    leaves: dict[str, Any] = {}
    for name, leaf in (trees.leaves(loaded, is_tensor) if is_tree else {"tensor": loaded}).items():
        if isinstance(leaf, Inert):
            found, is_rest_plain = data_in(leaf, name, set())
            leaves |= found
            if name not in found:
                reason = f"needs pickle for {type(leaf).__name__}"
                unread[name] = NOT_TENSORS if is_rest_plain else reason
        elif isinstance(leaf, type) and issubclass(leaf, Inert):
            unread[name] = NOT_TENSORS
        else:
            leaves[name] = leaf
    if isinstance(loaded, Inert) and "tensor" not in leaves:  # Such as a whole model.
        raise _needs_pickle(path, type(loaded).__name__)
    if foreign and not any(map(is_tensor, leaves.values())):
        raise _needs_pickle(path, min(foreign))
    return leaves, unread


def _needs_pickle(path: Path, wanted: str | None) -> BadFileError:
    return (NeedsPickleError if wanted else BadFileError)(
        f"{path} needs pickle{f' for {wanted}' if wanted else ' or is damaged'}, and only"
        " tensors are loaded; if you trust it, load it yourself and save just its state_dict"
    )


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
        leaves, _ = _load(path, "meta", mapped=False)
    except NotImplementedError:  # Quantized tensors have no meta form.
        return {}
    ghosts = {
        name: ghost
        for name, ghost in leaves.items()
        if str(getattr(ghost, "layout", None)) == "torch.strided"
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
