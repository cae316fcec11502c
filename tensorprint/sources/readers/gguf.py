"""Reading GGUF files. The gguf package dequantises the blocks.

The header is parsed here, because that package's reader takes seconds over a vocabulary, and trusts
the counts that it finds.
"""

from __future__ import annotations

import functools
import os
import re
import struct
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from tensorprint.descriptor import MAX_RANK, Layout
from tensorprint.dtypes import Array
from tensorprint.errors import BadFileError
from tensorprint.nditer import Shape
from tensorprint.sources.base import Source
from tensorprint.sources.readers.files import (
    METADATA,
    Archive,
    Refused,
    check_shape,
    describe_trailing_bytes,
    import_optional,
)
from tensorprint.sources.readers.stored import FileStore, StoredSource, check_fits
from tensorprint.sources.rounding import Precision, Rounding
from tensorprint.sources.views import Decoded

MAGIC = b"GGUF"
_PLAIN_TYPES = ("F16", "BF16", "F32", "F64", "I8", "I16", "I32", "I64")
# The size in bytes of each fixed-size type of metadata value, by its code.
_VALUE_SIZES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
_UINT32, _STRING, _ARRAY = 4, 8, 9
_MAX_COUNT = 2**22  # of tensors, of keys, or of the strings in one list
_SUBNORMAL_LOSS = 128 * 2.0**-25  # the largest code, times what a tiny float16 scale may lose
_MAX_NAME = 2**16  # bytes
_DEFAULT_ALIGNMENT = 32


class _TensorEntry(NamedTuple):
    """What the header says of one tensor."""

    lengths: list[int]
    type_code: int
    offset: int  # in bytes, from the start of the data section


class _HeaderReader:
    """Reads the fields of a GGUF header in order, and refuses counts that the file cannot hold."""

    def __init__(self, file: IO[bytes], path: Path) -> None:
        self._file, self._path = file, path
        self.file_size = path.stat().st_size

    def read_integer(self, code: str) -> int:
        """Read a little-endian integer of the type that `struct` calls `code`."""
        return int(struct.unpack(f"<{code}", self._file.read(struct.calcsize(code)))[0])

    def read_count(self, limit: int = _MAX_COUNT, code: str = "Q") -> int:
        count = self.read_integer(code)
        if count > min(limit, self.file_size):
            raise BadFileError(f"{self._path} claims a count or size of {count}; it is damaged")
        return count

    def read_name(self) -> str:
        return self._file.read(self.read_count(_MAX_NAME)).decode(errors="replace")

    def read_alignment(self, key_count: int) -> int:
        """Step over the metadata, and return the alignment of the tensor data that it gives."""
        alignment = _DEFAULT_ALIGNMENT
        for _ in range(key_count):
            key, value_type = self.read_name(), self.read_integer("I")
            if (key, value_type) == ("general.alignment", _UINT32):
                alignment = self.read_integer("I")
            else:
                self._skip_values(value_type)
        return alignment

    def read_tensor_entries(self, count: int) -> dict[str, _TensorEntry]:
        """Read the name, shape, type and offset of each of `count` tensors."""
        entries = {}
        for _ in range(count):
            name = self.read_name()
            if name in entries:
                raise BadFileError(f"{self._path} names {name!r} twice, so one would be hidden")
            rank = self.read_count(MAX_RANK, "I")
            lengths = [self.read_integer("Q") for _ in range(rank)]  # The fastest axis is first.
            entries[name] = _TensorEntry(
                lengths[::-1], self.read_integer("I"), self.read_integer("Q")
            )
        return entries

    def _skip_values(self, value_type: int, count: int = 1) -> None:
        """Step over `count` metadata values of one type, which may be arrays themselves."""
        if value_type in _VALUE_SIZES:
            self._file.seek(count * _VALUE_SIZES[value_type], os.SEEK_CUR)
        elif value_type == _STRING:
            for _ in range(count):
                self._file.seek(self.read_count(self.file_size), os.SEEK_CUR)
        elif value_type == _ARRAY:
            for _ in range(count):
                item_type = self.read_integer("I")
                limit = self.file_size if item_type in _VALUE_SIZES else _MAX_COUNT
                self._skip_values(item_type, self.read_count(limit))
        else:
            raise BadFileError(
                f"{self._path} has metadata of unknown type {value_type}; it is damaged"
            )


def read(path: Path) -> Archive:
    """Open the tensors of a GGUF file. Quantised ones are decoded to float32 as they are read."""
    gguf = import_optional("gguf", "gguf", f"reading {path}")
    with path.open("rb") as file:
        header = _HeaderReader(file, path)
        if file.read(4) != MAGIC or header.read_integer("I") not in (2, 3):
            raise BadFileError(f"{path} is not a little-endian GGUF file of version 2 or 3")
        tensor_count, key_count = header.read_count(), header.read_count()
        alignment = header.read_alignment(key_count)
        entries = header.read_tensor_entries(tensor_count)
        data_start = data_end = _round_up(file.tell(), alignment)
    archive = Archive(unread=METADATA if key_count else {}, ordered=True)
    store = FileStore(path)
    for name, (lengths, type_code, offset) in entries.items():
        label = f"{path}, tensor {name!r}"
        start = data_start + offset
        shape = check_shape(label, lengths)
        archive[name] = tensor = _open_tensor(
            gguf, store.starting_at(start), shape, type_code, label
        )
        check_fits(label, tensor.nbytes, header.file_size - start)
        data_end = max(data_end, start + tensor.nbytes)
    archive.unread |= describe_trailing_bytes(header.file_size - _round_up(data_end, alignment))
    return archive


def _round_up(offset: int, alignment: int) -> int:
    return -(-offset // alignment) * alignment


def _open_tensor(gguf: Any, store: FileStore, shape: Shape, type_code: int, label: str) -> Source:
    """Return the source for one tensor, with a bound on its error if it is quantised."""
    if type_code not in gguf.GGML_QUANT_SIZES:
        return Refused(shape, f"type {type_code}", label, "its type is unknown; upgrade gguf")
    quant_type = gguf.GGMLQuantizationType(type_code)
    if quant_type.name in _PLAIN_TYPES:
        return StoredSource(store, Layout(quant_type.name, shape))
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[quant_type]
    if not shape or shape[-1] % block_values:
        raise BadFileError(f"{label} has shape {list(shape)}, not whole {quant_type.name} blocks")
    try:
        gguf.dequantize(np.zeros((1, block_bytes), np.uint8), quant_type)
    except NotImplementedError:
        return Refused(
            shape, quant_type.name, label, f"the gguf package cannot dequantise {quant_type.name}"
        )
    stored = Layout(np.uint8, (*shape[:-1], shape[-1] // block_values * block_bytes))
    decode = functools.partial(gguf.dequantize, qtype=quant_type)
    values = Decoded(StoredSource(store, stored), np.dtype("f4"), decode, block_values, block_bytes)
    values.storage = quant_type.name
    precision = Precision(
        (*[1] * (len(shape) - 1), block_values),
        _error_share(quant_type.name),
        least=0 if "FP4" in quant_type.name else _SUBNORMAL_LOSS,
    )
    bound = functools.partial(_error_bounds, decode, precision)
    claimed = Decoded(StoredSource(store, stored), np.dtype("f4"), bound, block_values, block_bytes)
    values.rounding = Rounding(claimed, precision)
    return values


def _error_share(name: str) -> float:
    """Return the error that a quantised type may cause, as a share of a block's largest magnitude.

    The simple types, such as Q4_0, may clip a whole step at one end. The others search for their
    scales, which are quantised too, so they get more room.
    """
    bits = int(re.findall(r"\d", name)[0])
    if name == "Q8_0":
        return 0.6 / 127  # Half a step, and the rounding of its float16 scale.
    if "FP4" in name:
        return 0.34  # Values up to 8 are clipped to 6.
    steps = 1.05 if re.fullmatch(r"Q\d_\d", name) else 1.5
    return min(steps / 2.0 ** (bits - 1), 1)


def _error_bounds(decode: Callable[[Array], Array], precision: Precision, stored: Array) -> Array:
    """Return a bound on the error of each value that the bytes `stored` decode to."""
    block = precision.block[-1]
    largest = np.abs(decode(stored).reshape(-1, block)).max(axis=1)
    return np.repeat((largest * precision.of_range + precision.least).astype(np.float32), block)
