"""A raw dump: bytes whose dtype and layout the user supplies."""

from __future__ import annotations

import math
from collections.abc import Iterable
from pathlib import Path

from tensorprint.descriptor import Layout, integers
from tensorprint.dtypes import DType, info
from tensorprint.errors import BadFileError, BadValueError
from tensorprint.sources.base import Source
from tensorprint.sources.readers.files import checked_shape
from tensorprint.sources.readers.stored import FileStore, StoredSource


def read(
    path: Path,
    dtype: DType,
    shape: Iterable[int] | None,
    strides: Iterable[int] | None,
    offset: int,
) -> Source:
    file_size, name = path.stat().st_size, info(dtype).name
    if dtype.hasobject or not dtype.itemsize or dtype.subdtype:
        raise BadValueError(f"a raw dump cannot hold {dtype}; name a number type")
    if not 0 <= offset <= file_size:
        raise BadValueError(f"offset {offset} is outside {path}; use 0 to {file_size}")
    available = file_size - offset
    lengths = (
        [-1]
        if shape is None
        else list(integers("shape", [shape] if isinstance(shape, int) else shape))
    )
    if lengths.count(-1) == 1 and strides is None:
        step = -math.prod(lengths) * dtype.itemsize
        if step <= 0 or available % step:
            raise BadFileError(
                f"{path} has {available} bytes, which do not divide into {name} of shape {lengths};"
                " check the dtype, the shape and the offset"
            )
        lengths[lengths.index(-1)] = available // step
    layout = Layout(dtype, lengths, strides)
    checked_shape(path, layout.lengths)
    facts = f"{path} has {available} bytes{f' after offset {offset}' if offset else ''}, but {name}"
    facts += f" of shape {lengths} takes {layout.nbytes}"
    if layout.nbytes > available:
        raise BadFileError(f"{facts}; it is truncated, or the dtype or shape is wrong")
    # Left-over bytes usually mean a wrong dtype, unless the caller is picking a part out.
    if layout.nbytes < available and not offset and strides is None:
        raise BadFileError(f"{facts}; check the dtype and shape, or give strides to read a part")
    return StoredSource(FileStore(path, offset), layout)
