"""A raw dump: bytes whose dtype and layout the user supplies."""

import dataclasses
import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from tensorprint.descriptor import Layout, integers
from tensorprint.dtypes import info
from tensorprint.errors import BadFileError, BadValueError
from tensorprint.sources.base import Source
from tensorprint.sources.bits import Bits
from tensorprint.sources.readers.files import checked_shape
from tensorprint.sources.readers.stored import FileStore, StoredSource, stored_size


def lengths_of(shape: Iterable[int] | int | None) -> list[int]:
    return (
        [-1]
        if shape is None
        else list(integers("shape", [shape] if isinstance(shape, int) else shape))
    )


def read(
    path: Path, bits: Bits, shape: Iterable[int] | None, strides: Iterable[int] | None, offset: int
) -> Source:
    dtype, file_size, name = bits.dtype, path.stat().st_size, info(bits.dtype).name
    if dtype.hasobject or not dtype.itemsize or dtype.subdtype:
        raise BadValueError(f"a raw dump cannot hold {dtype}; name a number type")
    if not 0 <= offset <= file_size:
        raise BadValueError(f"offset {offset} is outside {path}; use 0 to {file_size}")
    store, available, lengths = FileStore(path, offset), file_size - offset, lengths_of(shape)
    # Left-over bytes usually mean a wrong dtype, unless the caller is picking a part out.
    is_part = bool(offset) or strides is not None
    if lengths.count(-1) == 1 and strides is None:
        is_packed = bits.width and bits.are_packed_in(_bytes(store, available), path)
        packing = bits.width if is_packed else None
        step = -math.prod(lengths) * (packing or 8 * dtype.itemsize)
        if step <= 0 or 8 * available % step:
            raise BadFileError(
                f"{path} has {available} bytes, which do not divide into {name} of shape {lengths};"
                " check the dtype, the shape and the offset"
            )
        lengths[lengths.index(-1)] = 8 * available // step
        layout = Layout(dtype, lengths)
    else:
        layout = Layout(dtype, lengths, strides)
        # torch's shapes count bytes.
        if bits.is_packed and layout.nbytes == available and not is_part:
            return bits.reinterpret(StoredSource(store, Layout("uint8", lengths)), path)
        packing = bits.width if _is_packed(path, store, bits, layout, available, is_part) else None
    checked_shape(path, layout.lengths)
    needed = stored_size(layout, packing)
    facts = f"{path} has {available} bytes{f' after offset {offset}' if offset else ''}, but {name}"
    facts += f" of shape {lengths} takes {needed}"
    if needed > available:
        raise BadFileError(f"{facts}; it is truncated, or the dtype or shape is wrong")
    if needed < available and not is_part:
        raise BadFileError(f"{facts}; check the dtype and shape, or give strides to read a part")
    return StoredSource(store, layout, 0, packing)


def _bytes(store: FileStore, count: int) -> Source:
    return StoredSource(store, Layout("uint8", [count]))


def _is_packed(
    path: Path, store: FileStore, bits: Bits, layout: Layout, available: int, is_part: bool
) -> bool:
    """By the size if that tells, and else by the high bits."""
    if bits.width is None or bits.is_packed is not None:
        return bool(bits.is_packed)
    if layout.nbytes > available:
        return True
    spread = StoredSource(store, dataclasses.replace(layout, dtype=np.dtype(np.uint8)))
    is_packed = bits.are_packed_in(spread, path, if_zeros=False)
    if is_packed and not is_part and layout.nbytes == available and layout.size > 1:
        raise BadValueError(
            f"{path} has a byte for each value of shape {list(layout.lengths)}, but their high bits are in use;"
            f" {bits.packing_advice}"
        )
    return is_packed
