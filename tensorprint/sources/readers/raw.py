"""Reading a raw dump: bytes whose dtype and layout the user supplies."""

import dataclasses
import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from tensorprint.descriptor import Layout, to_integers
from tensorprint.dtypes import DType, info
from tensorprint.errors import BadFileError, BadValueError
from tensorprint.sources.base import Source
from tensorprint.sources.bits import Bits
from tensorprint.sources.readers.files import check_shape
from tensorprint.sources.readers.stored import FileStore, StoredSource, stored_size


def parse_shape(shape: Iterable[int] | int | None) -> list[int]:
    """Return a user's shape as a list. No shape means one axis of unknown length, `[-1]`."""
    if shape is None:
        return [-1]
    return list(to_integers("shape", [shape] if isinstance(shape, int) else shape))


def read(
    path: Path, bits: Bits, shape: Iterable[int] | None, strides: Iterable[int] | None, offset: int
) -> Source:
    """Open a raw dump, and check that the layout accounts for the file's size."""
    dtype = bits.dtype
    file_size = path.stat().st_size
    if dtype.hasobject or not dtype.itemsize or dtype.subdtype:
        raise BadValueError(f"a raw dump cannot hold {dtype}; name a number type")
    if not 0 <= offset <= file_size:
        raise BadValueError(f"offset {offset} is outside {path}; use 0 to {file_size}")
    store = FileStore(path, offset)
    lengths = parse_shape(shape)
    # Left-over bytes usually mean a wrong dtype, unless the caller is picking a part out.
    is_part = bool(offset) or strides is not None
    if lengths.count(-1) == 1 and strides is None:
        all_bytes = StoredSource(store, Layout("uint8", [store.size]))
        packed_bits = bits.width if bits.width and bits.are_packed_in(all_bytes, path) else None
        lengths = _infer_length(path, lengths, dtype, packed_bits, store.size)
        layout = Layout(dtype, lengths)
    else:
        layout = Layout(dtype, lengths, strides)
        if bits.is_packed and layout.nbytes == store.size and not is_part:
            # The shape counts bytes and not values, as torch's shapes of packed types do.
            return bits.reinterpret(StoredSource(store, Layout("uint8", lengths)), path)
        packed_bits = bits.width if _is_packed(path, store, bits, layout, is_part) else None
    check_shape(path, layout.lengths)
    needed = stored_size(layout, packed_bits)
    where = f" after offset {offset}" if offset else ""
    sizes = (
        f"{path} has {store.size} bytes{where}, but {info(dtype).name} of shape {lengths}"
        f" takes {needed}"
    )
    if needed > store.size:
        raise BadFileError(f"{sizes}; it is truncated, or the dtype or shape is wrong")
    if needed < store.size and not is_part:
        raise BadFileError(f"{sizes}; check the dtype and shape, or give strides to read a part")
    return StoredSource(store, layout, 0, packed_bits)


def _infer_length(
    path: Path, lengths: list[int], dtype: DType, packed_bits: int | None, available: int
) -> list[int]:
    """Replace the -1 in `lengths` with the length that uses exactly `available` bytes."""
    bits_per_step = -math.prod(lengths) * (packed_bits or 8 * dtype.itemsize)
    if bits_per_step <= 0 or 8 * available % bits_per_step:
        raise BadFileError(
            f"{path} has {available} bytes, which do not divide into {info(dtype).name} of shape"
            f" {lengths}; check the dtype, the shape and the offset"
        )
    return [8 * available // bits_per_step if length == -1 else length for length in lengths]


def _is_packed(path: Path, store: FileStore, bits: Bits, layout: Layout, is_part: bool) -> bool:
    """Return whether sub-byte values are packed, going by the file's size or else its high bits."""
    if bits.width is None or bits.is_packed is not None:
        return bool(bits.is_packed)
    if layout.nbytes > store.size:
        return True
    as_bytes = StoredSource(store, dataclasses.replace(layout, dtype=np.dtype(np.uint8)))
    is_packed = bits.are_packed_in(as_bytes, path, if_zeros=False)
    if is_packed and not is_part and layout.nbytes == store.size and layout.size > 1:
        raise BadValueError(
            f"{path} has a byte for each value of shape {list(layout.lengths)},"
            f" but their high bits are in use; {bits.packing_advice}"
        )
    return is_packed
