"""Choosing the reader for a path, and naming the dtype of files that do not tell it."""

from __future__ import annotations

import importlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tensorprint import dtypes
from tensorprint.dtypes import DType
from tensorprint.errors import BadFileError, BadValueError, MissingFileError
from tensorprint.sources.base import Absent, Source
from tensorprint.sources.readers import raw, zarr
from tensorprint.sources.readers.files import Contents, Refused, reading
from tensorprint.sources.suffixes import READERS
from tensorprint.sources.views import Retyped

_SIGNATURES = {
    b"\x93NUMPY": ".npy", b"GGUF": ".gguf", b"\x89HDF\r\n\x1a\n": ".h5", b"PK\x03\x04": ".npz",
    b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46": ".pt",
}  # fmt: skip
_LFS_POINTER = b"version https://git-lfs"


class RawOptions(NamedTuple):
    """What a user says about a file that does not say it itself."""

    dtype: DType | None = None
    shape: Iterable[int] | None = None
    strides: Iterable[int] | None = None
    offset: int = 0

    @property
    def has_layout(self) -> bool:
        return self.shape is not None or self.strides is not None or self.offset != 0


def format_of(path: Path) -> str | None:
    """The usual suffix of a path's format, by its first bytes or else by its name."""
    if path.is_dir():
        return ".zarr" if zarr.is_store(path) else None
    if not path.exists():
        raise MissingFileError(f"{path}: no such file")
    if not path.is_file():
        raise BadFileError(
            f"{path} is a pipe or a device, which cannot be read in parts; save it to a file"
        )
    with reading(path), path.open("rb") as file:
        start = file.read(32)
    if start.startswith(_LFS_POINTER):
        raise BadFileError(f"{path} is a Git LFS pointer, not the data; run 'git lfs pull'")
    signed = next(
        (suffix for magic, suffix in _SIGNATURES.items() if start.startswith(magic)), None
    )
    if signed == ".npz":
        from tensorprint.sources.readers.torch import is_torch_zip

        with reading(path):
            return ".pt" if is_torch_zip(path) else signed
    suffix = path.suffix.lower()
    return signed or (
        suffix if suffix in READERS else ".safetensors" if start[8:10] == b'{"' else None
    )


def open_path(path: Path, options: RawOptions, *, strict: bool = True) -> Contents:
    """The tensor or tensors in a file. Unless `strict`, options apply only where they are needed."""
    suffix = format_of(path)
    if suffix is None and path.is_dir():
        raise BadFileError(f"{path} is a folder, and not a zarr one; name a file in it")
    if suffix is None or (strict and options.has_layout):
        if options.dtype is None:
            raise BadValueError(
                f"{path} {'is read as a raw dump' if suffix else 'is in no format that tensorprint knows'};"
                " for a raw dump, pass --dtype and --shape (dtype= and shape= in Python)"
            )
        with reading(path):
            return raw.read(path, options.dtype, options.shape, options.strides, options.offset)
    module, function = READERS[suffix].split(".")
    reader = getattr(importlib.import_module(f"{__package__}.{module}"), function)
    with reading(path, f"read as {suffix}"):
        contents: Contents = reader(path)
    carriers = _carrier_kinds(contents, suffix, options.dtype)
    if isinstance(contents, dict):
        return {
            name: _typed(each, options.dtype, f"{path}, {name!r}", carriers, insist=False)
            for name, each in contents.items()
        }
    source = _typed(contents, options.dtype, str(path), carriers, insist=strict)
    if isinstance(source, Refused):
        raise BadFileError(source.message)
    return source


def is_untyped(dtype: DType) -> bool:
    return dtype.type is np.void and dtype.names is None and dtype.itemsize > 0


def _carrier_kinds(contents: Contents, suffix: str, dtype: DType | None) -> str:
    """The kinds of integer that are taken for the bits of `dtype`. torch hands NumPy its narrow
    floats as signed ones, but beside untyped members, or in a richer format, those are real."""
    members = contents.values() if isinstance(contents, dict) else [contents]
    is_narrow = dtype is not None and dtypes.info(dtype).extension and suffix in (".npy", ".npz")
    return "iu" if is_narrow and not any(is_untyped(each.dtype) for each in members) else "u"


def _typed(
    source: Source, dtype: DType | None, label: str, carriers: str, *, insist: bool
) -> Source:
    """`source` as `dtype`, if it holds bare bits of that width or the user insists."""
    if isinstance(source, Absent):
        return source
    width = source.dtype.itemsize
    if dtype is not None and dtype != source.dtype:
        is_carrier = source.dtype.kind in carriers and dtypes.info(dtype).kind != "int"
        holds_bits = is_untyped(source.dtype) or is_carrier
        is_number = dtypes.info(dtype).kind != "text" and not source.dtype.hasobject
        if dtype.itemsize == width and is_number and (insist or holds_bits):
            return Retyped(source, dtype)
        if insist:
            raise BadValueError(
                f"{label} holds {width}-byte elements ({source.dtype_name}), which cannot be read as"
                f" {dtypes.info(dtype).name}; the dtype names what the bits are, and converts nothing"
            )
    if not is_untyped(source.dtype):
        return source
    example = {1: "float8_e4m3fn", 2: "bfloat16"}.get(width, "NAME")
    reason = f"the file does not tell the type of its {width}-byte elements; pass --dtype {example}"
    return Refused(
        source.shape, source.dtype, label, f"{reason} or whichever it is (dtype= in Python)"
    )
