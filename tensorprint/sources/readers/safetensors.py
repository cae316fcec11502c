"""safetensors, parsed here because its own NumPy loader refuses fp8, fp6 and fp4."""

from __future__ import annotations

from collections.abc import Container
from pathlib import Path
from typing import Any

from tensorprint.descriptor import Layout
from tensorprint.errors import BadFileError
from tensorprint.sources.base import Source
from tensorprint.sources.readers.files import METADATA, Archive, Refused, checked_shape, json_object
from tensorprint.sources.readers.stored import FileStore, StoredSource, check_fits, stored_size
from tensorprint.sources.readers.unread import NOT_TENSORS

COMFY_METADATA = "_quantization_metadata"  # Its scales lie otherwise, under the usual names.
_MAX_HEADER = 100_000_000  # The reference reader's limit.
_DTYPES = {
    **{f"{sign}{bits}": f"{sign}{bits}" for sign in "IU" for bits in (8, 16, 32, 64)},
    "BOOL": "bool", "F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64",
    "C64": "complex64", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu", "F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F6_E2M3": "float6_e2m3fn", "F6_E3M2": "float6_e3m2fn", "F4": "float4_e2m1fn",
}  # fmt: skip
_PACKED_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}


def read(path: Path) -> Archive:
    file_size = path.stat().st_size
    check_fits(path, 8, file_size)
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        if header_size > _MAX_HEADER:
            raise BadFileError(
                f"{path} claims a header of {header_size} bytes; it is not safetensors"
            )
        check_fits(path, header_size, file_size - 8)
        header = json_object(file.read(header_size), path)
    notes = dict(header.pop("__metadata__", None) or {})
    notes.pop("format", None)  # That names the writer alone.
    store = FileStore(path, 8 + header_size)
    members = {
        name: _member(store, entry, f"{path}, tensor {name!r}") for name, entry in header.items()
    }
    end = 0
    for begin, stop in sorted(entry["data_offsets"] for entry in header.values()):
        if begin != end:
            raise BadFileError(
                f"{path} has tensors that overlap or leave a gap at byte {end} of its data"
            )
        end = stop
    check_fits(path, end, file_size - 8 - header_size)
    if extra := file_size - 8 - header_size - end:
        raise BadFileError(f"{path} has {extra} bytes after its last tensor; it is damaged")
    twins = {name: members[kept] for name, kept in notes.items() if _is_tie(name, kept, members)}
    unread = {COMFY_METADATA: NOT_TENSORS} if COMFY_METADATA in notes else {}
    if notes.keys() - twins.keys() - unread.keys():
        unread |= METADATA
    return Archive(members | twins, unread)


def _is_tie(name: str, kept: object, stored: Container[str]) -> bool:
    """`save_model` stores tied weights under the first of their names, and notes it for the others.
    A key that is no parameter's path, and comes first, is some other note."""
    is_named = isinstance(kept, str) and kept in stored and ("." in name or kept < name)
    return is_named and name not in stored


def _member(store: FileStore, entry: Any, label: str) -> Source:
    if not isinstance(entry, dict) or not {"dtype", "shape", "data_offsets"} <= entry.keys():
        raise BadFileError(f"{label} lacks its dtype, shape or data_offsets; the header is damaged")
    shape, offsets, name = (
        checked_shape(label, entry["shape"]),
        entry["data_offsets"],
        str(entry["dtype"]),
    )
    if (
        not isinstance(offsets, list)
        or list(map(type, offsets)) != [int, int]
        or offsets[0] > offsets[1]
    ):
        raise BadFileError(f"{label} has the impossible data_offsets {offsets!r}")
    if name not in _DTYPES:
        return Refused(shape, name, label, f"its dtype {name!r} is not one that tensorprint knows")
    layout, bits = Layout(_DTYPES[name], shape), _PACKED_BITS.get(name)
    if (needed := stored_size(layout, bits)) != offsets[1] - offsets[0]:
        raise BadFileError(
            f"{label} is {name} of shape {list(shape)}, which takes {needed} bytes,"
            f" but its offsets span {offsets[1] - offsets[0]}"
        )
    return StoredSource(store, layout, offsets[0], bits)
