"""GGUF. The gguf package dequantises; the header is walked here, because that package's reader
takes seconds over a vocabulary and trusts the counts that it finds."""

from __future__ import annotations

import functools
import re
import struct
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np

from tensorprint.descriptor import Layout
from tensorprint.dtypes import Array
from tensorprint.errors import BadFileError
from tensorprint.nditer import Shape
from tensorprint.sources.base import Source
from tensorprint.sources.readers.files import (
    METADATA,
    Archive,
    Refused,
    checked_shape,
    library,
    trailing,
)
from tensorprint.sources.readers.stored import FileStore, StoredSource, check_fits
from tensorprint.sources.rounding import Precision, Rounding
from tensorprint.sources.views import Decoded

MAGIC = b"GGUF"
_PLAIN_TYPES = ("F16", "BF16", "F32", "F64", "I8", "I16", "I32", "I64")
_VALUE_SIZES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
_UINT32, _STRING, _ARRAY = 4, 8, 9
_MAX_COUNT = 2**22  # of tensors, of keys, or of the strings in one list
_SUBNORMAL_LOSS = 128 * 2.0**-25  # the largest code, times what a tiny float16 scale may lose
_MAX_NAME = 2**16


class _Header:
    def __init__(self, file: IO[bytes], path: Path) -> None:
        self._file, self._path, self.file_size = file, path, path.stat().st_size

    def number(self, code: str) -> int:
        return int(struct.unpack(f"<{code}", self._file.read(struct.calcsize(code)))[0])

    def count(self, limit: int = _MAX_COUNT, code: str = "Q") -> int:
        claimed = self.number(code)
        if claimed > min(limit, self.file_size):
            raise BadFileError(f"{self._path} claims a count or size of {claimed}; it is damaged")
        return claimed

    def name(self) -> str:
        return self._file.read(self.count(_MAX_NAME)).decode(errors="replace")

    def skip(self, value_type: int, count: int = 1) -> None:
        if value_type in _VALUE_SIZES:
            self._file.seek(count * _VALUE_SIZES[value_type], 1)
        elif value_type == _STRING:
            for _ in range(count):
                self._file.seek(self.count(self.file_size), 1)
        elif value_type == _ARRAY:
            for _ in range(count):
                self.skip(
                    item_type := self.number("I"),
                    self.count(self.file_size if item_type in _VALUE_SIZES else _MAX_COUNT),
                )
        else:
            raise BadFileError(
                f"{self._path} has metadata of unknown type {value_type}; it is damaged"
            )


def read(path: Path) -> Archive:
    gguf = library("gguf", "gguf", f"reading {path}")
    with path.open("rb") as file:
        header = _Header(file, path)
        if file.read(4) != MAGIC or header.number("I") not in (2, 3):
            raise BadFileError(f"{path} is not a little-endian GGUF file of version 2 or 3")
        tensor_count, key_count, alignment = header.count(), header.count(), 32
        for _ in range(key_count):
            key, value_type = header.name(), header.number("I")
            if (key, value_type) == ("general.alignment", _UINT32):
                alignment = header.number("I")
            else:
                header.skip(value_type)
        entries = {}
        for _ in range(tensor_count):
            name = header.name()
            if name in entries:
                raise BadFileError(f"{path} names {name!r} twice, so one would be hidden")
            lengths = [header.number("Q") for _ in range(header.count(64, "I"))]
            entries[name] = (lengths[::-1], header.number("I"), header.number("Q"))
        start = -(-file.tell() // alignment) * alignment
    members, end = Archive(unread=METADATA if key_count else {}, ordered=True), start
    for name, (lengths, type_code, offset) in entries.items():
        label = f"{path}, tensor {name!r}"
        store = FileStore(path, start + offset)
        members[name] = member = _member(
            gguf, store, checked_shape(label, lengths), type_code, label
        )
        check_fits(label, member.nbytes, header.file_size - start - offset)
        end = max(end, start + offset + member.nbytes)
    members.unread |= trailing(header.file_size - -(-end // alignment) * alignment)
    return members


def _member(gguf: Any, store: FileStore, shape: Shape, type_code: int, label: str) -> Source:
    if type_code not in gguf.GGML_QUANT_SIZES:
        return Refused(shape, f"type {type_code}", label, "its type is unknown; upgrade gguf")
    kind = gguf.GGMLQuantizationType(type_code)
    if kind.name in _PLAIN_TYPES:
        return StoredSource(store, Layout(kind.name, shape))
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    if not shape or shape[-1] % block_values:
        raise BadFileError(f"{label} has shape {list(shape)}, not whole {kind.name} blocks")
    try:
        gguf.dequantize(np.zeros((1, block_bytes), np.uint8), kind)
    except NotImplementedError:
        return Refused(shape, kind.name, label, f"the gguf package cannot dequantise {kind.name}")
    stored = Layout(np.uint8, (*shape[:-1], shape[-1] // block_values * block_bytes))
    decode = functools.partial(gguf.dequantize, qtype=kind)
    values = Decoded(StoredSource(store, stored), np.dtype("f4"), decode, block_values, block_bytes)
    values.storage = kind.name
    precision = Precision(
        (*[1] * (len(shape) - 1), block_values),
        _rounding_share(kind.name),
        least=0 if "FP4" in kind.name else _SUBNORMAL_LOSS,
    )
    bound = functools.partial(_rounding, decode, precision)
    claimed = Decoded(StoredSource(store, stored), np.dtype("f4"), bound, block_values, block_bytes)
    values.rounding = Rounding(claimed, precision)
    return values


def _rounding_share(name: str) -> float:
    """Of a block's largest magnitude. The simple formats may clip a whole step at one end, and the
    others search for their scales, which are quantised too."""
    bits = int(re.findall(r"\d", name)[0])
    if name == "Q8_0":
        return 0.6 / 127  # Half a step, and the rounding of its float16 scale.
    if "FP4" in name:
        return 0.34  # Values up to 8 are clipped to 6.
    return min((1.05 if re.fullmatch(r"Q\d_\d", name) else 1.5) / 2 ** (bits - 1), 1)


def _rounding(decode: Callable[[Array], Array], precision: Precision, stored: Array) -> Array:
    block = precision.block[-1]
    largest = np.abs(decode(stored).reshape(-1, block)).max(axis=1)
    return np.repeat((largest * precision.of_range + precision.least).astype(np.float32), block)
