"""Tensors that are stored as plain bytes, and reading just a region of one.

Files are read, not mapped: mapped pages count as resident, and if the file shrinks, touching
them kills the process.
"""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Protocol, TypeAlias

import numpy as np

from tensorprint import dtypes, nditer
from tensorprint.descriptor import Layout
from tensorprint.dtypes import Array, DType
from tensorprint.errors import BadFileError
from tensorprint.nditer import Region, Shape
from tensorprint.sources.base import Source
from tensorprint.sources.readers.files import FileFingerprint

ReadBytes: TypeAlias = Callable[[int, int], Array]  # (offset, size) -> uint8
_SEEK_COST = 8192  # bytes that can be read in the time of one more system call
_PREFETCH_SIZE = 2**20  # bytes; after a read this large, we assume that the next bytes are wanted
_MAX_SPAN = 2**22  # the most bytes that are read at once in order to use only some of them


class Store(Protocol):
    """A sequence of bytes with random access: a file, a member of a zip, or memory."""

    is_plain_file: bool
    read_unit: int  # if it is compressed, the number of bytes that even the smallest read costs

    def open(self) -> AbstractContextManager[ReadBytes]:
        """Return a context that gives a function for reading bytes."""
        ...


class FileStore:
    """The bytes of a file from `start` on. The file is open only during a read, so it costs no handle."""

    is_plain_file = True
    read_unit = 0

    def __init__(self, file: Path | FileFingerprint, start: int = 0) -> None:
        self._file = file if isinstance(file, FileFingerprint) else FileFingerprint(file)
        self._start = start
        self.size = self._file.size - start

    def starting_at(self, offset: int) -> FileStore:
        """Return a store of the same file that starts `offset` bytes later."""
        return FileStore(self._file, self._start + offset)

    def open(self) -> AbstractContextManager[ReadBytes]:
        return _OpenFile(self._file, self._start)


class _OpenFile(AbstractContextManager[ReadBytes]):
    """An open `FileStore`."""

    def __init__(self, fingerprint: FileFingerprint, start: int) -> None:
        self._path = fingerprint.path
        self._start = start
        self._file = fingerprint.open()

    def __enter__(self) -> ReadBytes:
        return self._read

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    def _read(self, offset: int, size: int) -> Array:
        file = self._file
        data = np.empty(size, np.uint8)
        file.seek(self._start + offset)
        if file.readinto(data.data) != size:
            raise BadFileError(
                f"{self._path} has become shorter since it was opened; load it again"
            )
        if size >= _PREFETCH_SIZE and hasattr(os, "posix_fadvise"):
            # A scan will want what follows, so let the disk fetch it while we work.
            for ahead in range(file.tell() + size, file.tell() + 3 * size, _PREFETCH_SIZE):
                os.posix_fadvise(file.fileno(), ahead, _PREFETCH_SIZE, os.POSIX_FADV_WILLNEED)
        return data


class MemoryStore:
    """Bytes that are already in memory."""

    is_plain_file = False
    read_unit = 0

    def __init__(self, data: bytes) -> None:
        self._data = np.frombuffer(data, np.uint8)

    def open(self) -> AbstractContextManager[ReadBytes]:
        return nullcontext(lambda offset, size: self._data[offset : offset + size])


@functools.lru_cache(1024)
def contiguous_layout(dtype: DType | str, shape: Shape, *, column_major: bool = False) -> Layout:
    """Return the layout of a tensor with no gaps. It is cached: a file's tensors share a few."""
    return Layout(dtype, shape, nditer.column_major_strides(shape) if column_major else None)


def stored_size(layout: Layout, packed_bits: int | None = None) -> int:
    """Return the size of a layout in bytes. `packed_bits` is the width of a packed element."""
    return layout.nbytes if packed_bits is None else -(-layout.space * packed_bits // 8)


def check_fits(label: object, needed: int, available: int) -> None:
    """Raise an error that calls a file truncated, if it has fewer bytes than are needed."""
    if needed > available:
        raise BadFileError(
            f"{label} is truncated: it needs {needed} bytes of data and has {max(available, 0)};"
            " write or download it again"
        )


class StoredSource(Source):
    """A tensor that lies in a store from the byte `offset` on, with the given layout.

    With `packed_bits`, each element takes that many bits, and bytes are filled from the lowest bit.
    A slot is a position in the store, counted in elements from `offset`. In the private methods,
    `first` is the slot of a region's first element, and `steps` are its strides in elements.
    """

    thread_safe = is_lazy = True
    may_be_masked = False

    def __init__(
        self, store: Store, layout: Layout, offset: int = 0, packed_bits: int | None = None
    ) -> None:
        self._store, self._layout = store, layout
        self._offset, self._packed_bits = offset, packed_bits
        self.shape, self.strides = layout.lengths, layout.strides
        self.dtype = dtypes.native_dtype(layout.dtype)
        self.portable = self.random_access = store.is_plain_file
        # The slot of element [0, ..., 0], which is not the lowest if a stride is negative.
        self._origin = 0
        if min(layout.strides, default=0) < 0 and layout.size:
            self._origin = layout.offset([0] * len(self.shape))

    @property
    def nbytes(self) -> int:
        if self._packed_bits is None:
            return super().nbytes
        return stored_size(self._layout, self._packed_bits)

    @property
    def read_unit(self) -> Shape | None:
        elements = self._store.read_unit // max(self.dtype.itemsize, 1)
        return nditer.block_shape(self.shape, elements, [self.order]) if elements else None

    def unpack(self, dtype: DType, bits: int) -> StoredSource:
        """Read these bytes, in row-major order, as values of `bits` bits along the last axis."""
        layout = Layout(dtype, (*self.shape[:-1], self.shape[-1] * 8 // bits))
        if self.strides == nditer.row_major_strides(self.shape):
            return StoredSource(self._store, layout, self._offset, bits)
        row_major = self.read_whole().tobytes()
        return StoredSource(MemoryStore(row_major), layout, 0, bits)

    def read(self, region: Region) -> Array:
        with self._store.open() as read:
            return dtypes.to_native_order(self._read_region(read, region))

    def read_many(self, regions: Sequence[Region]) -> list[Array]:
        with self._store.open() as read:
            return [dtypes.to_native_order(self._read_region(read, region)) for region in regions]

    def take(self, flat: Array) -> Array:
        slots = np.full(flat.shape, self._origin)
        coordinates = nditer.unravel_all(flat, self.shape)
        for along, stride in zip(coordinates, self._layout.strides, strict=True):
            slots = slots + along * stride
        taken = np.empty(flat.shape, self._layout.dtype)
        with self._store.open() as read:
            for index in np.argsort(slots).tolist():
                taken[index : index + 1] = self._read_slots(read, int(slots[index]), 1)
        return dtypes.to_native_order(taken)

    def _read_region(self, read: ReadBytes, region: Region) -> Array:
        """Read a region in the file's byte order, in as few reads as its gaps allow."""
        shape = nditer.region_shape(region)
        if 0 in shape or not self.dtype.itemsize:
            return np.empty(shape, self._layout.dtype)
        if shape == self.shape and self.strides == nditer.row_major_strides(shape):
            # Small tensors are read whole, and the general path would take longer than the read.
            return self._read_slots(read, 0, math.prod(shape)).reshape(shape)
        axes = list(zip(region, self._layout.strides, strict=True))
        first = self._origin + sum(part.start * stride for part, stride in axes)
        steps = [(part.step or 1) * stride for part, stride in axes]
        if self._is_worth_one_read(shape, steps):
            return self._read_span(read, first, shape, steps)
        values = np.empty(shape, self._layout.dtype)
        self._fill(read, values, first, steps)
        return values

    def _fill(self, read: ReadBytes, target: Array, first: int, steps: list[int]) -> None:
        """Read a region into `target`, halving its slowest axis until each part is worth one read."""
        shape = target.shape
        if self._is_worth_one_read(shape, steps):
            target[...] = self._read_span(read, first, shape, steps)
            return
        slowest = max(
            range(target.ndim), key=lambda axis: abs(steps[axis]) if shape[axis] > 1 else -1
        )
        row_axis = steps.index(1) if 1 in steps else slowest
        is_matrix = row_axis != slowest and target.size == shape[slowest] * shape[row_axis]
        if is_matrix and (abs(steps[slowest]) - shape[row_axis]) * target.itemsize > _SEEK_COST:
            # Rows that lie far apart, as in the corners of a large file, are read one by one.
            rows = np.moveaxis(target, (slowest, row_axis), (0, -1))
            for number, row in enumerate(rows):
                row[...] = self._read_slots(read, first + number * steps[slowest], row.size)
            return
        leading = (slice(None),) * slowest
        half = shape[slowest] // 2
        self._fill(read, target[(*leading, slice(half))], first, steps)
        self._fill(
            read, target[(*leading, slice(half, None))], first + half * steps[slowest], steps
        )

    def _is_worth_one_read(self, shape: Shape, steps: list[int]) -> bool:
        """Return whether reading a region with its gaps is cheaper than seeking over them."""
        axes = list(zip(shape, steps, strict=True))
        itemsize = self.dtype.itemsize
        span = itemsize * (1 + sum((length - 1) * abs(step) for length, step in axes))
        wanted = itemsize * math.prod(shape)
        seeks = math.prod(length for length, step in axes if abs(step) > 1) - 1
        return span <= wanted or span <= min(_MAX_SPAN, wanted + seeks * _SEEK_COST)

    def _read_span(self, read: ReadBytes, first: int, shape: Shape, steps: list[int]) -> Array:
        """Read all slots from a region's lowest to its highest, and return a strided view of them."""
        axes = list(zip(shape, steps, strict=True))
        itemsize = self.dtype.itemsize
        extents = [(length - 1) * step for length, step in axes]
        before_first = -sum(extent for extent in extents if extent < 0)
        span = self._read_slots(read, first - before_first, 1 + sum(map(abs, extents)))
        byte_strides = [step * itemsize if length > 1 else 0 for length, step in axes]
        memory = span.view(np.uint8).data
        return np.ndarray(shape, span.dtype, memory, before_first * itemsize, byte_strides)

    def _read_slots(self, read: ReadBytes, first: int, count: int) -> Array:
        """Read `count` adjacent elements as a 1-D array, unpacking them if they are packed."""
        dtype, bits = self._layout.dtype, self._packed_bits
        if bits is None:
            return read(self._offset + first * dtype.itemsize, count * dtype.itemsize).view(dtype)
        # An element can begin in the middle of a byte, so start at the last one that does not.
        lead = first % (8 // math.gcd(bits, 8))
        packed = read(self._offset + (first - lead) * bits // 8, -(-(lead + count) * bits // 8))
        return dtypes.unpack_bits(packed, bits)[lead : lead + count].view(dtype)
