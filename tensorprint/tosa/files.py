"""The .npy files of a TOSA test, decoded by the data type that desc.json gives."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from tensorprint import dtypes
from tensorprint.errors import BadFileError
from tensorprint.nditer import Shape
from tensorprint.sources.base import Source
from tensorprint.sources.readers import npy
from tensorprint.sources.readers.files import Refused, wrap_read_errors
from tensorprint.sources.readers.formats import detect_format
from tensorprint.sources.readers.stored import StoredSource
from tensorprint.sources.views import Computed, Retyped, squeeze_source
from tensorprint.tosa.settings import Settings


class NonCompliantFileError(Exception):
    """A file is readable, but its type or shape is wrong for the test."""


def open_npy(path: Path) -> StoredSource:
    """Open a .npy file lazily, without decoding it. Raise `BadFileError` for any other file."""
    if detect_format(path) != ".npy":
        raise BadFileError(f"{path} is not a .npy file; 'tensorprint diff' reads other formats")
    with wrap_read_errors(path, "read as .npy"):
        source = npy.read(path)
    if isinstance(source, Refused):
        raise BadFileError(source.message)
    assert isinstance(source, StoredSource)
    return source


def open_result(path: Path, settings: Settings) -> Source:
    """Open the output of the implementation under test, decoded as the test's data type.

    Raise `NonCompliantFileError` if the file's type or shape does not fit the test.
    """
    data_type, source = settings.data_type, open_npy(path)
    if settings.shape is None and _type_string(source) == _oldest_type_string(settings):
        return squeeze_source(source)
    _check_type(source, data_type.stored_as, path, settings.type_name)
    dtype, bits = dtypes.parse_dtype(data_type.dtype), data_type.packed_bits
    if bits is not None:
        return _check_shape(_unpack(source, dtype, bits, path), path, settings)
    if settings.numbers.get("unsigned_data"):
        dtype = np.dtype(f"u{dtype.itemsize}")
    decoded: Source = Retyped(source, dtype)
    if settings.type_name == "MXINT8":  # This is a fixed-point type with 6 fraction bits.
        decoded = Computed(
            lambda codes: np.asarray(codes / np.float32(64)), np.dtype(np.float32), decoded
        )
    return _check_shape(decoded, path, settings)


def open_reference(path: Path, settings: Settings) -> Source:
    """Open the reference's values or the bounds, which are float64 for every float type."""
    if settings.data_type.format is None:
        return open_result(path, settings)
    source = open_npy(path)
    if settings.shape is not None or source.dtype.kind != "f":
        _check_type(source, ("f8",), path, "a reference or bounds file")
    return _check_shape(source, path, settings)


def _type_string(source: Source) -> str:
    """Return NumPy's code for the dtype without its byte order, such as "f4"."""
    return source.dtype.str[1:]


def _oldest_type_string(settings: Settings) -> str | None:
    """Return the wider type that the oldest tests stored this data type in, if they did."""
    return {"BF16": "f4", "INT4": "i4", "INT8": "i4", "INT16": "i4"}.get(settings.type_name)


def _check_type(source: Source, allowed: tuple[str, ...], path: Path, what: str) -> None:
    if _type_string(source) not in allowed:
        first = np.dtype(allowed[0])
        wanted = f"untyped {first.itemsize}-byte elements" if first.kind == "V" else first.name
        order = "; the reference goes first" if _type_string(source) == "f8" else ""
        raise NonCompliantFileError(
            f"{path} holds {source.dtype_name}, but {what} is stored as {wanted}{order}"
        )


def _unpack(source: StoredSource, dtype: dtypes.DType, bits: int, path: Path) -> Source:
    if not source.shape or source.shape[-1] * 8 % bits:
        raise NonCompliantFileError(
            f"{path} has shape {list(source.shape)}, whose rows are not whole {bits}-bit values"
        )
    return source.unpack(dtype, bits)


def _check_shape(source: Source, path: Path, settings: Settings) -> Source:
    """Return the source if it has the test's shape. If the test gives none, return it squeezed."""
    if settings.shape is None:
        return squeeze_source(source)
    # A SHAPE value that describes rank 0 has no entries.
    wanted: Shape = (0,) if settings.type_name == "SHAPE" and not settings.shape else settings.shape
    if source.shape != wanted:
        raise NonCompliantFileError(
            f"{path} holds values of shape {list(source.shape)}, but desc.json gives {list(wanted)}"
        )
    if 0 in settings.shape:
        raise NonCompliantFileError(f"{path} is empty, and an empty tensor is never compliant")
    return source
