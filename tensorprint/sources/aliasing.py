"""Finding out whether two tensors share memory, on the host or on a device."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import numpy as np

from tensorprint.dtypes import Array
from tensorprint.sources.base import ArraySource, Source

# Whether two strided views overlap is an NP-complete question. Ordinary views take a few steps.
_MAX_OVERLAP_STEPS: Any = 1000


def share_memory(first: Source, second: Source) -> bool:
    """Return whether two tensors overlap in memory. If that cannot be found out, return False."""
    if first.device != second.device:
        return False
    first_addresses, second_addresses = _as_addresses(first), _as_addresses(second)
    if first_addresses is None or second_addresses is None:
        return False
    try:
        return bool(np.shares_memory(first_addresses, second_addresses, _MAX_OVERLAP_STEPS))
    except (np.exceptions.TooHardError, OverflowError):
        return False


def _as_addresses(source: Source) -> Array | None:
    """Return a NumPy array that points at the tensor's memory, or None if its address is unknown.

    Its values must never be read, since the memory may be on a device.
    """
    if isinstance(source, ArraySource):
        return source.array
    address = source.get_address()
    if not address or source.strides is None or not source.size:
        return None
    itemsize = source.dtype.itemsize
    interface = {
        "version": 3,
        "data": (address, True),
        "typestr": f"|V{itemsize}",
        "shape": source.shape,
        "strides": tuple(int(stride * itemsize) for stride in source.strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
