"""A temporary copy of a compressed tensor, for a pass that would cut across its chunks."""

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

_MOST_REREADS = 2  # A copy costs one read of the source, and about as much again.


def is_cut_across(source: Source, block: Shape) -> bool:
    """Whether reading it in such blocks would decompress each part over and over."""
    if source.read_unit is None or dtypes.info(source.dtype).kind == "text":
        return False
    sizes = zip(block, source.read_unit, source.shape, strict=True)
    touched = math.prod(
        min(-(-wanted // read_unit) * read_unit, length) for wanted, read_unit, length in sizes
    )
    return touched > _MOST_REREADS * math.prod(block)


@contextmanager
def spooled(source: Source, limit: int) -> Iterator[Source]:
    """It is read once, in blocks of about `limit` elements that suit it."""
    block = nditer.block_shape(source.shape, limit, [source.order], source.read_unit)
    order, places = source.order, {}
    with tempfile.TemporaryDirectory(prefix="tensorprint-") as folder:
        path = Path(folder, "spool")
        with path.open("wb") as file:
            for region in nditer.blocks(source.shape, block, order):
                values = np.ascontiguousarray(source.read(region).transpose(order))
                strides = [
                    step // values.itemsize for step in values.transpose(np.argsort(order)).strides
                ]
                layout = Layout(source.dtype, nditer.region_shape(region), strides)
                places[tuple(part.start for part in region)] = layout, file.tell()
                file.write(values.view(np.uint8).data)
        store = FileStore(path)
        yield _Blocks(
            source, block, {at: StoredSource(store, *place) for at, place in places.items()}
        )


class _Blocks(Source):
    thread_safe = True

    def __init__(self, like: Source, block: Shape, parts: Mapping[Index, Source]) -> None:
        self.shape, self.dtype, self.strides = like.shape, like.dtype, like.strides
        self._block, self._parts = block, parts

    def read(self, region: Region) -> Array:
        shape, order = nditer.region_shape(region), self.order
        values = np.empty([shape[axis] for axis in order], self.dtype).transpose(np.argsort(order))
        steps = list(zip(region, self._block, strict=True))
        for corner in itertools.product(*(range(p.start // n * n, p.stop, n) for p, n in steps)):
            places = (
                nditer.overlap(p, range(at, at + n))
                for (p, n), at in zip(steps, corner, strict=True)
            )
            target, local = zip(*places, strict=True)
            values[target] = self._parts[corner].read(local)
        return values
