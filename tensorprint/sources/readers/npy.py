"""Reading NumPy's .npy. The header is parsed here: `np.load` refuses float8_e5m2 and complex32."""

from __future__ import annotations

import ast
import functools
import re
import warnings
from pathlib import Path

import numpy as np

from tensorprint import dtypes
from tensorprint.dtypes import DType
from tensorprint.errors import BadFileError
from tensorprint.sources.base import Source
from tensorprint.sources.readers.files import (
    Archive,
    Contents,
    Refused,
    check_shape,
    describe_trailing_bytes,
    wrap_read_errors,
)
from tensorprint.sources.readers.stored import (
    FileStore,
    Store,
    StoredSource,
    check_fits,
    contiguous_layout,
)

MAGIC = b"\x93NUMPY"
_MAX_HEADER = 2**16  # bytes
_PREAMBLE = 12  # bytes: the signature, the version and the header's length, at most
_UNREADABLE_BY_NUMPY = {"f1": "float8_e5m2", "c4": "complex32"}


def read(path: Path) -> Contents:
    """Open an .npy file. If `np.save` appended several arrays, they are named as in an .npz."""
    size = path.stat().st_size
    start = 0
    arrays: list[Source] = []
    with path.open("rb") as file:
        while not arrays or file.read(len(MAGIC)) == MAGIC:
            source, used = open_array(FileStore(path, start), size - start, path)
            arrays.append(source)
            start = file.seek(start + used)
    if len(arrays) == 1:
        arrays[0].unread = describe_trailing_bytes(size - start)
        return arrays[0]
    named = {f"arr_{number}": array for number, array in enumerate(arrays)}
    return Archive(named, describe_trailing_bytes(size - start), ordered=True)


def open_array(store: Store, size: int, label: object) -> tuple[Source, int]:
    """Open the array at the start of a store of `size` bytes. Also return the bytes that it takes."""
    header, encoding, data_start = _read_header(store, size, label)
    with wrap_read_errors(label, "read as .npy"):
        dtype, lengths, fortran_order = _parse_header(header.decode(encoding))
        shape = check_shape(label, lengths)
        if dtype.subdtype or not isinstance(fortran_order, bool):
            raise BadFileError(f"{label} has a header that NumPy does not write; it is damaged")
        layout = contiguous_layout(dtype, shape, column_major=fortran_order)
    if dtype.hasobject:
        reason = "it holds pickled Python objects, which are never loaded; save numbers instead"
        return Refused(shape, dtype, label, reason), size
    nbytes = layout.nbytes
    check_fits(label, nbytes, size - data_start)
    return StoredSource(store, layout, data_start), data_start + nbytes


def _read_header(store: Store, size: int, label: object) -> tuple[bytes, str, int]:
    """Return an .npy header, its encoding, and the offset of the data that follows it."""
    with store.open() as read_bytes:
        preamble = read_bytes(0, min(size, _PREAMBLE)).tobytes()
        if not preamble.startswith(MAGIC[: max(size, 1)]):
            raise BadFileError(
                f"{label} is not a .npy file: it lacks NumPy's signature; if it is a raw dump,"
                " give it another suffix and pass its dtype and shape"
            )
        check_fits(label, _PREAMBLE, size)
        version = preamble[6]
        if version not in (1, 2, 3):
            raise BadFileError(f"{label} has .npy version {version}, and only 1 to 3 are known")
        header_start = 10 if version == 1 else 12  # Version 1 gives the length in two bytes.
        header_size = int.from_bytes(preamble[8:header_start], "little")
        if header_size > _MAX_HEADER:
            raise BadFileError(f"{label} claims a header of {header_size} bytes; it is damaged")
        check_fits(label, header_start + header_size, size)
        header = read_bytes(header_start, header_size).tobytes()
    return header, "utf-8" if version == 3 else "latin-1", header_start + header_size


@functools.lru_cache(256)  # The members of an .npz mostly share a few headers.
def _parse_header(header: str) -> tuple[DType, object, object]:
    """Return the dtype, and the unchecked shape and `fortran_order`, that a header states."""
    header = re.sub(r"(?<=\d)L(?=[,)])", "", header)  # Python 2 wrote 3 as 3L.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # A damaged header draws warnings from both parsers.
        fields = ast.literal_eval(header.strip())
        descr = fields["descr"]
        if isinstance(descr, str) and descr[1:] in _UNREADABLE_BY_NUMPY:
            dtype = dtypes.parse_dtype(_UNREADABLE_BY_NUMPY[descr[1:]])
            if descr == ">c4":
                dtype = dtype.newbyteorder(">")
        else:
            dtype = np.lib.format.descr_to_dtype(descr)
    return dtype, fields["shape"], fields["fortran_order"]
