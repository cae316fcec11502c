"""NumPy's .npy. Its header is parsed here because np.load refuses float8_e5m2 and complex32."""

from __future__ import annotations

import ast
import re
import warnings
from pathlib import Path

import numpy as np

from tensorprint import dtypes, nditer
from tensorprint.descriptor import Layout
from tensorprint.errors import BadFileError
from tensorprint.sources.base import Source
from tensorprint.sources.readers.files import (
    Archive,
    Contents,
    Refused,
    checked_shape,
    reading,
    trailing,
)
from tensorprint.sources.readers.stored import FileStore, Store, StoredSource, check_fits

MAGIC = b"\x93NUMPY"
_MAX_HEADER = 2**16
_UNREADABLE_BY_NUMPY = {"f1": "float8_e5m2", "c4": "complex32"}


def read(path: Path) -> Contents:
    """Calling np.save again on an open file appends an array. They are named as np.savez would."""
    size, start, arrays = path.stat().st_size, 0, list[Source]()
    with path.open("rb") as file:
        while not arrays or file.read(len(MAGIC)) == MAGIC:
            source, used = read_store(FileStore(path, start), size - start, path)
            arrays.append(source)
            start = file.seek(start + used)
    if len(arrays) == 1:
        arrays[0].unread = trailing(size - start)
        return arrays[0]
    named = {f"arr_{nth}": each for nth, each in enumerate(arrays)}
    return Archive(named, trailing(size - start), ordered=True)


def read_store(store: Store, size: int, label: object) -> tuple[Source, int]:
    """The array at the start of `size` bytes, and how many of them it takes."""
    with store.opened() as read_bytes:
        start = read_bytes(0, min(size, 12)).tobytes()
        if not start.startswith(MAGIC[: max(size, 1)]):
            raise BadFileError(
                f"{label} is not a .npy file: it lacks NumPy's signature; if it is a raw dump,"
                " give it another suffix and pass its dtype and shape"
            )
        check_fits(label, 12, size)
        if start[6] not in (1, 2, 3):
            raise BadFileError(f"{label} has .npy version {start[6]}, and only 1 to 3 are known")
        header_start = 10 if start[6] == 1 else 12
        header_size = int.from_bytes(start[8:header_start], "little")
        if header_size > _MAX_HEADER:
            raise BadFileError(f"{label} claims a header of {header_size} bytes; it is damaged")
        check_fits(label, header_start + header_size, size)
        header = read_bytes(header_start, header_size).tobytes()
    with reading(label, "read as .npy"):
        layout = _layout(header.decode("utf-8" if start[6] == 3 else "latin-1"), label)
    if layout.dtype.hasobject:
        reason = "it holds pickled Python objects, which are never loaded; save numbers instead"
        return Refused(layout.lengths, layout.dtype, label, reason), size
    data_start = header_start + header_size
    check_fits(label, layout.nbytes, size - data_start)
    return StoredSource(store, layout, data_start), data_start + layout.nbytes


def _layout(header: str, label: object) -> Layout:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # A damaged header draws warnings from both parsers.
        fields = ast.literal_eval(re.sub(r"(?<=\d)L(?=[,)])", "", header).strip())  # Python 2: 3L
        descr = fields["descr"]
        if isinstance(descr, str) and descr[1:] in _UNREADABLE_BY_NUMPY:
            dtype = dtypes.parse_dtype(_UNREADABLE_BY_NUMPY[descr[1:]])
            dtype = dtype.newbyteorder(">") if descr == ">c4" else dtype
        else:
            dtype = np.lib.format.descr_to_dtype(descr)
    shape = checked_shape(label, fields["shape"])
    if dtype.subdtype or not isinstance(fields["fortran_order"], bool):
        raise BadFileError(f"{label} has a header that NumPy does not write; it is damaged")
    return Layout(
        dtype, shape, nditer.column_major_strides(shape) if fields["fortran_order"] else None
    )
