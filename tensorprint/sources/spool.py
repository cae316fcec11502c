"""Copying a compressed tensor to a temporary file, so that each chunk is decompressed once."""

from __future__ import annotations

import itertools
import math
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from tensorprint import dtypes, nditer
from tensorprint.descriptor import Layout
from tensorprint.dtypes import Array
from tensorprint.nditer import Index, Region, Shape
from tensorprint.sources.base import Source
from tensorprint.sources.readers.stored import FileStore, StoredSource

# Making a copy costs about as much as reading the source twice, so it pays only if each chunk would
# otherwise be decompressed more often than this.
_MAX_REREADS = 2


def crosses_chunks(source: Source, block: Shape) -> bool:
    """Return whether reading `source` in blocks of this shape decompresses its chunks many times."""
    if source.read_unit is None or dtypes.info(source.dtype).kind == "text":
        return False
    axes = zip(block, source.read_unit, source.shape, strict=True)
    decompressed = math.prod(
        min(-(-wanted // unit) * unit, length) for wanted, unit, length in axes
    )
    return decompressed > _MAX_REREADS * math.prod(block)


@contextmanager
def copy_to_disk(source: Source, limit: int) -> Iterator[Source]:
    """Yield an uncompressed copy of `source` on disk, made in blocks of about `limit` elements."""
    order = source.order
    block = nditer.block_shape(source.shape, limit, [order], source.read_unit)
    written: dict[Index, tuple[Layout, int]] = {}  # by a block's corner: its layout and offset
    with tempfile.TemporaryDirectory(prefix="tensorprint-") as folder:
        path = Path(folder, "spool")
        with path.open("wb") as file:
            for region in nditer.blocks(source.shape, block, order):
                values = np.ascontiguousarray(source.read(region).transpose(order))
                byte_strides = values.transpose(np.argsort(order)).strides
                strides = [step // values.itemsize for step in byte_strides]
                layout = Layout(source.dtype, nditer.region_shape(region), strides)
                written[tuple(part.start for part in region)] = layout, file.tell()
                file.write(values.view(np.uint8).data)
        store = FileStore(path)
        parts = {corner: StoredSource(store, *location) for corner, location in written.items()}
        yield _BlockGrid(source, block, parts)


class _BlockGrid(Source):
    """A tensor that is assembled from equal blocks, each a source keyed by its first index."""

    thread_safe = True

    def __init__(self, like: Source, block: Shape, parts: Mapping[Index, Source]) -> None:
        self.shape, self.dtype, self.strides = like.shape, like.dtype, like.strides
        self._block, self._parts = block, parts

    def read(self, region: Region) -> Array:
        shape, order = nditer.region_shape(region), self.order
        values = np.empty([shape[axis] for axis in order], self.dtype).transpose(np.argsort(order))
        axes = list(zip(region, self._block, strict=True))
        starts = [range(part.start // step * step, part.stop, step) for part, step in axes]
        for corner in itertools.product(*starts):
            overlaps = (
                nditer.intersect_slice(part, range(start, start + step))
                for (part, step), start in zip(axes, corner, strict=True)
            )
            in_result, in_block = zip(*overlaps, strict=True)
            values[in_result] = self._parts[corner].read(in_block)
        return values
