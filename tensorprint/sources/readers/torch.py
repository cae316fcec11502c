"""Reading what `torch.save` writes. Files are only ever loaded with `weights_only=True`."""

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
from tensorprint.sources.readers.files import (
    Archive,
    Refused,
    describe_trailing_bytes,
    import_optional,
)
from tensorprint.sources.readers.npz import find_data_start
from tensorprint.sources.readers.pickled import Placeholder, extract_data
from tensorprint.sources.readers.stored import FileStore, StoredSource
from tensorprint.sources.readers.unread import NOT_TENSORS
from tensorprint.sources.resolve import as_leaf_source, is_tensor

_MIN_LAZY_SIZE = 2**25  # bytes; a smaller file is simply loaded whole


def read(path: Path) -> Archive:
    """Open the tensors of a torch file. Those of a large file are read from it region by region."""
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"
    meta_tensors = _locate_tensors(path) if is_zip and path.stat().st_size >= _MIN_LAZY_SIZE else {}
    leaves, unread = _load(path, "cpu", mapped=bool(meta_tensors))
    sources = {name: _open_leaf(leaf, f"{path}, {name!r}") for name, leaf in leaves.items()}
    for name, meta_tensor in meta_tensors.items():
        sources[name] = _read_from_file(path, sources[name], meta_tensor)
    return Archive(sources, unread, ordered=True)


def _open_leaf(leaf: object, label: str) -> Source:
    try:
        return as_leaf_source(leaf)
    except BadValueError as error:  # An odd setting, such as a ragged list, must not hide the rest.
        return Refused(None, "list", label, str(error))


def _load(path: Path, device: str, *, mapped: bool) -> tuple[dict[str, Any], dict[str, str]]:
    """Load a file, and return its leaves by path, and the reason for each item that is not read."""
    torch = import_optional("torch", "torch", f"reading {path}")
    try:
        with warnings.catch_warnings(), path.open("rb") as file:
            warnings.simplefilter("ignore")
            is_zip = file.peek(2).startswith(b"PK")
            unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_zip else []
            placeholders = [(type(name, (Placeholder,), {}), name) for name in unsafe]
            with torch.serialization.safe_globals(placeholders):
                loaded = torch.load(
                    path if is_zip else file, weights_only=True, mmap=mapped, map_location=device
                )
            trailing_bytes = 0 if is_zip else path.stat().st_size - file.tell()
    except pickle.UnpicklingError as error:
        wanted = re.search(r"GLOBAL (\S+)", str(error))
        raise _pickle_error(path, wanted[1] if wanted else None) from None
    leaves, unread = _flatten(loaded)
    if isinstance(loaded, Placeholder) and "tensor" not in leaves:  # It may be a whole model.
        raise _pickle_error(path, type(loaded).__name__)
    if unsafe and not any(map(is_tensor, leaves.values())):
        raise _pickle_error(path, min(unsafe))
    return leaves, describe_trailing_bytes(trailing_bytes) | unread


def _flatten(loaded: object) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the leaves of a loaded object by path, and the reason for each that is not read."""
    is_tree = trees.children(loaded, is_tensor) is not None
    items = trees.leaves(loaded, is_tensor) if is_tree else {"tensor": loaded}
    leaves: dict[str, Any] = {}
    unread = {}
    for name, leaf in items.items():
        if isinstance(leaf, Placeholder):
            data, is_rest_plain = extract_data(leaf, name, set())
            leaves |= data
            if name not in data:
                reason = f"needs pickle for {type(leaf).__name__}"
                unread[name] = NOT_TENSORS if is_rest_plain else reason
        elif isinstance(leaf, type) and issubclass(leaf, Placeholder):
            unread[name] = NOT_TENSORS
        else:
            leaves[name] = leaf
    return leaves, unread


def _pickle_error(path: Path, class_name: str | None) -> BadFileError:
    advice = (
        "only tensors are loaded; if you trust it, load it yourself and save just its state_dict"
    )
    if class_name:
        return NeedsPickleError(f"{path} needs pickle for {class_name}, and {advice}")
    return BadFileError(f"{path} needs pickle or is damaged, and {advice}")


def _locate_tensors(path: Path) -> dict[str, Any]:
    """Load the dense tensors to the "meta" device, where a storage knows its offset in the file.

    torch computes those offsets and maps them unchecked. So this returns nothing unless each
    storage is exactly one uncompressed zip member, which in a damaged or repacked file it is not.
    """
    with path.open("rb") as file, zipfile.ZipFile(file) as zip_file:
        entries = zip_file.infolist()
        byte_orders = [
            zip_file.read(entry) for entry in entries if entry.filename.endswith("/byteorder")
        ]
        is_compressed = any(entry.compress_type != zipfile.ZIP_STORED for entry in entries)
        if b"big" in byte_orders or is_compressed:
            return {}
        member_extents = {(find_data_start(file, entry), entry.file_size) for entry in entries}
    try:
        leaves, _ = _load(path, "meta", mapped=False)
    except NotImplementedError:  # Quantized tensors have no meta form.
        return {}
    meta_tensors = {
        name: leaf
        for name, leaf in leaves.items()
        if str(getattr(leaf, "layout", None)) == "torch.strided"
    }
    storages = (tensor.untyped_storage() for tensor in meta_tensors.values())
    storage_extents = {
        (getattr(storage, "_checkpoint_offset", None), storage.nbytes())
        for storage in storages
        if storage.nbytes()
    }
    return meta_tensors if storage_extents <= member_extents else {}


def _read_from_file(path: Path, mapped: Source, meta_tensor: Any) -> Source:
    """Replace a memory-mapped tensor by one that reads the file: mapped pages count as resident."""
    if not isinstance(mapped, ArraySource) or mapped.storage or not mapped.size:
        return mapped
    store = FileStore(path, meta_tensor.untyped_storage()._checkpoint_offset)
    layout = Layout(mapped.dtype, mapped.shape, meta_tensor.stride())
    return StoredSource(store, layout, meta_tensor.storage_offset() * mapped.dtype.itemsize)
