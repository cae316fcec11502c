"""Reading safetensors. The header is parsed here: the library's NumPy loader refuses fp8 and fp4."""

from __future__ import annotations

from collections.abc import Container
from pathlib import Path
from typing import Any

from tensorprint.errors import BadFileError
from tensorprint.sources.base import Source
from tensorprint.sources.readers.files import (
    METADATA,
    Archive,
    Refused,
    check_shape,
    parse_json_object,
)
from tensorprint.sources.readers.stored import (
    FileStore,
    StoredSource,
    check_fits,
    contiguous_layout,
    stored_size,
)
from tensorprint.sources.readers.unread import NOT_TENSORS

# ComfyUI writes this key. Its scales have the usual names, but another layout.
COMFY_METADATA = "_quantization_metadata"
_MAX_HEADER = 100_000_000  # The reference reader's limit.
_DTYPES = {
    **{f"{sign}{bits}": f"{sign}{bits}" for sign in "IU" for bits in (8, 16, 32, 64)},
    "BOOL": "bool", "F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64",
    "C64": "complex64", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu", "F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F6_E2M3": "float6_e2m3fn", "F6_E3M2": "float6_e3m2fn", "F4": "float4_e2m1fn",
}  # fmt: skip
_ENTRY_KEYS = {"dtype", "shape", "data_offsets"}
_PACKED_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}


def read(path: Path) -> Archive:
    """Open the tensors of a safetensors file, with tied weights under each of their names."""
    header, data_start = _read_header(path)
    metadata = dict(header.pop("__metadata__", None) or {})
    metadata.pop("format", None)  # This only names the framework that wrote the file.
    store = FileStore(path, data_start)
    tensors = {
        name: _open_tensor(store, entry, f"{path}, tensor {name!r}")
        for name, entry in header.items()
    }
    _check_coverage(path, [entry["data_offsets"] for entry in header.values()], store.size)
    tied = {
        name: tensors[target] for name, target in metadata.items() if _is_tie(name, target, tensors)
    }
    unread = {COMFY_METADATA: NOT_TENSORS} if COMFY_METADATA in metadata else {}
    if metadata.keys() - tied.keys() - unread.keys():
        unread |= METADATA
    return Archive(tensors | tied, unread)


def _read_header(path: Path) -> tuple[dict[str, Any], int]:
    """Return the JSON header, and the offset of the data that follows it."""
    file_size = path.stat().st_size
    check_fits(path, 8, file_size)
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        if header_size > _MAX_HEADER:
            raise BadFileError(
                f"{path} claims a header of {header_size} bytes; it is not safetensors"
            )
        check_fits(path, header_size, file_size - 8)
        return parse_json_object(file.read(header_size), path), 8 + header_size


def _check_coverage(path: Path, byte_ranges: list[list[int]], data_size: int) -> None:
    """Check that the tensors cover the data exactly, so that no byte goes uncompared."""
    end = 0
    for start, stop in sorted(byte_ranges):
        if start != end:
            raise BadFileError(
                f"{path} has tensors that overlap or leave a gap at byte {end} of its data"
            )
        end = stop
    check_fits(path, end, data_size)
    if extra := data_size - end:
        raise BadFileError(f"{path} has {extra} bytes after its last tensor; it is damaged")


def _is_tie(name: str, target: object, stored: Container[str]) -> bool:
    """Return whether the metadata entry `name: target` records a tied weight.

    `save_model` stores tied weights once, under the name that sorts first, and maps the other names
    to that one. So a key that has no dot and sorts before its value is some other note.
    """
    if not isinstance(target, str) or target not in stored or name in stored:
        return False
    return "." in name or target < name


def _open_tensor(store: FileStore, entry: Any, label: str) -> Source:
    """Check one entry of the header, and return the source for its tensor."""
    if not isinstance(entry, dict) or not entry.keys() >= _ENTRY_KEYS:
        raise BadFileError(f"{label} lacks its dtype, shape or data_offsets; the header is damaged")
    shape = check_shape(label, entry["shape"])
    offsets = entry["data_offsets"]
    are_two_integers = isinstance(offsets, list) and list(map(type, offsets)) == [int, int]
    if not are_two_integers or offsets[0] > offsets[1]:
        raise BadFileError(f"{label} has the impossible data_offsets {offsets!r}")
    name = str(entry["dtype"])
    if name not in _DTYPES:
        return Refused(shape, name, label, f"its dtype {name!r} is not one that tensorprint knows")
    layout = contiguous_layout(_DTYPES[name], shape)
    packed_bits = _PACKED_BITS.get(name)
    if (needed := stored_size(layout, packed_bits)) != offsets[1] - offsets[0]:
        raise BadFileError(
            f"{label} is {name} of shape {list(shape)}, which takes {needed} bytes,"
            f" but its offsets span {offsets[1] - offsets[0]}"
        )
    return StoredSource(store, layout, offsets[0], packed_bits)
