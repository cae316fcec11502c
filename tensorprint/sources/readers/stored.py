"""A tensor that lies in a run of bytes, and reading just a region of it.

Files are read, not mapped: mapped pages count as resident, and if the file shrinks, touching
them kills the process.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Protocol, TypeAlias

import numpy as np

from tensorprint import dtypes, nditer
from tensorprint.descriptor import Layout
from tensorprint.dtypes import Array
from tensorprint.errors import BadFileError
from tensorprint.nditer import Region
from tensorprint.sources.base import Source
from tensorprint.sources.readers.files import FileFingerprint

ReadBytes: TypeAlias = Callable[[int, int], Array]  # (offset, size) -> uint8
_SEEK_COST = 8192  # bytes that can be read in the time of one more call
_STREAMING_FROM = 2**20  # bytes
_MAX_SPAN = 2**22  # bytes read at once for the sake of a part of them


class Store(Protocol):
    is_plain_file: bool
    read_unit: int  # the bytes that any read costs, if it is compressed

    def opened(self) -> AbstractContextManager[ReadBytes]: ...


class FileStore:
    """A file from an offset on. It is open only during a read, so thousands can be held."""

    is_plain_file, read_unit = True, 0

    def __init__(self, path: Path, start: int = 0) -> None:
        self._stamp, self._start = FileFingerprint(path), start

    @contextmanager
    def opened(self) -> Iterator[ReadBytes]:
        file = self._stamp.open()

        def read(offset: int, size: int) -> Array:
            data = np.empty(size, np.uint8)
            file.seek(self._start + offset)
            if file.readinto(data.data) != size:
                raise BadFileError(
                    f"{self._stamp.path} has become shorter since it was opened; load it again"
                )
            if size >= _STREAMING_FROM and hasattr(os, "posix_fadvise"):
                # A pass will want what follows, so let the disk fetch it while we work.
                for ahead in range(file.tell() + size, file.tell() + 3 * size, _STREAMING_FROM):
                    os.posix_fadvise(file.fileno(), ahead, _STREAMING_FROM, os.POSIX_FADV_WILLNEED)
            return data

        with file:
            yield read


class MemoryStore:
    is_plain_file, read_unit = False, 0

    def __init__(self, data: bytes) -> None:
        self._data = np.frombuffer(data, np.uint8)

    def opened(self) -> AbstractContextManager[ReadBytes]:
        return nullcontext(lambda offset, size: self._data[offset : offset + size])


def stored_size(layout: Layout, packed_bits: int | None = None) -> int:
    return layout.nbytes if packed_bits is None else -(-layout.space * packed_bits // 8)


def check_fits(label: object, needed: int, available: int) -> None:
    if needed > available:
        raise BadFileError(
            f"{label} is truncated: it needs {needed} bytes of data and has {max(available, 0)};"
            " write or download it again"
        )


class StoredSource(Source):
    """Elements laid out from `offset` on; with `packed_bits`, a bit stream filled from the low end."""

    thread_safe = is_lazy = True
    may_be_masked = False

    def __init__(
        self, store: Store, layout: Layout, offset: int = 0, packed_bits: int | None = None
    ) -> None:
        self._store, self._layout, self._offset, self._bits = store, layout, offset, packed_bits
        self.shape, self.strides = layout.lengths, layout.strides
        self.dtype = dtypes.native_dtype(layout.dtype)
        self.portable = self.random_access = store.is_plain_file
        self._origin = layout.offset([0] * len(self.shape)) if layout.size else 0

    @property
    def nbytes(self) -> int:
        return super().nbytes if self._bits is None else stored_size(self._layout, self._bits)

    @property
    def read_unit(self) -> nditer.Shape | None:
        elements = self._store.read_unit // max(self.dtype.itemsize, 1)
        return nditer.block_shape(self.shape, elements, [self.order]) if elements else None

    def unpacked(self, dtype: dtypes.DType, bits: int) -> StoredSource:
        """These bytes, in row-major order, as a stream of narrower values along the last axis."""
        layout = Layout(dtype, (*self.shape[:-1], self.shape[-1] * 8 // bits))
        if self.strides == nditer.row_major_strides(self.shape):
            return StoredSource(self._store, layout, self._offset, bits)
        return StoredSource(
            MemoryStore(self.read(nditer.whole(self.shape)).tobytes()), layout, 0, bits
        )

    def read(self, region: Region) -> Array:
        return self.read_many([region])[0]

    def read_many(self, regions: Sequence[Region]) -> list[Array]:
        with self._store.opened() as read:
            return [dtypes.native(self._region(read, region)) for region in regions]

    def take(self, flat: Array) -> Array:
        coordinates = zip(nditer.unravel_all(flat, self.shape), self._layout.strides, strict=True)
        offsets = sum(
            (along * step for along, step in coordinates), np.full(flat.shape, self._origin)
        )
        taken = np.empty(flat.shape, self._layout.dtype)
        with self._store.opened() as read:
            for nth in np.argsort(offsets).tolist():
                taken[nth : nth + 1] = self._elements(read, int(offsets[nth]), 1)
        return dtypes.native(taken)

    def _region(self, read: ReadBytes, region: Region) -> Array:
        shape, strides = nditer.region_shape(region), self._layout.strides
        if 0 in shape or not self.dtype.itemsize:
            return np.empty(shape, self._layout.dtype)
        first = self._origin + sum(
            part.start * step for part, step in zip(region, strides, strict=True)
        )
        steps = [(part.step or 1) * step for part, step in zip(region, strides, strict=True)]
        if self._worth_one_read(shape, steps):
            return self._span(read, first, shape, steps)
        values = np.empty(shape, self._layout.dtype)
        self._fill(read, values, first, steps)
        return values

    def _fill(self, read: ReadBytes, target: Array, first: int, steps: list[int]) -> None:
        if self._worth_one_read(target.shape, steps):
            target[...] = self._span(read, first, target.shape, steps)
            return
        axis = max(range(target.ndim), key=lambda k: abs(steps[k]) if target.shape[k] > 1 else -1)
        run_axis = min(range(target.ndim), key=lambda k: steps[k] != 1)
        is_matrix = target.size == target.shape[axis] * target.shape[run_axis]
        if (
            is_matrix
            and axis != run_axis
            and steps[run_axis] == 1
            and (abs(steps[axis]) - target.shape[run_axis]) * target.itemsize > _SEEK_COST
        ):
            # Rows that lie far apart, as in the corners of a large file, need no search for spans.
            rows = np.moveaxis(target, (axis, run_axis), (0, -1))
            for nth, row in enumerate(rows):
                row[...] = self._elements(read, first + nth * steps[axis], row.size)
            return
        before, half = (slice(None),) * axis, target.shape[axis] // 2
        self._fill(read, target[(*before, slice(half))], first, steps)
        self._fill(read, target[(*before, slice(half, None))], first + half * steps[axis], steps)

    def _worth_one_read(self, shape: nditer.Shape, steps: list[int]) -> bool:
        axes, item = list(zip(shape, steps, strict=True)), self.dtype.itemsize
        span = item * (1 + sum((length - 1) * abs(step) for length, step in axes))
        runs = math.prod(length for length, step in axes if abs(step) > 1)
        wanted = item * math.prod(shape)
        return span <= wanted or span <= min(_MAX_SPAN, wanted + (runs - 1) * _SEEK_COST)

    def _span(self, read: ReadBytes, first: int, shape: nditer.Shape, steps: list[int]) -> Array:
        reaches = [(length - 1) * step for length, step in zip(shape, steps, strict=True)]
        below, item = -sum(reach for reach in reaches if reach < 0), self.dtype.itemsize
        elements = self._elements(read, first - below, 1 + sum(map(abs, reaches)))
        byte_steps = [
            step * item if length > 1 else 0 for length, step in zip(shape, steps, strict=True)
        ]
        return np.ndarray(
            shape, elements.dtype, elements.view(np.uint8).data, below * item, byte_steps
        )

    def _elements(self, read: ReadBytes, first: int, count: int) -> Array:
        dtype, bits = self._layout.dtype, self._bits
        if bits is None:
            return read(self._offset + first * dtype.itemsize, count * dtype.itemsize).view(dtype)
        lead = first % (8 // math.gcd(bits, 8))  # A row can begin in the middle of a byte.
        packed = read(self._offset + (first - lead) * bits // 8, -(-(lead + count) * bits // 8))
        return dtypes.unpack_bits(packed, bits)[lead : lead + count].view(dtype)
