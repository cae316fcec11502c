"""Buffers that each thread reuses from block to block: fresh ones cost a page fault every 4 KB.

A buffer is valid until the same thread next asks for its name.
"""

from __future__ import annotations

import threading
from typing import Any

import numpy as np

_LEAST_KEPT_BYTES = 2**15  # The allocator recycles smaller buffers by itself.


class _Scratch(threading.local):
    """One thread's reusable buffers, by name. Call the instance `scratch` to get one."""

    def __init__(self) -> None:
        self._buffers: dict[str, np.ndarray[Any, Any]] = {}

    def __call__(
        self, name: str | None, size: int, dtype: np.typing.DTypeLike
    ) -> np.ndarray[Any, np.dtype[Any]]:
        """Return an uninitialised 1-D array in the buffer `name`, or a new one for None."""
        needed = size * np.dtype(dtype).itemsize
        if name is None or needed < _LEAST_KEPT_BYTES:
            return np.empty(size, dtype)
        if name not in self._buffers or self._buffers[name].size < needed:
            self._buffers[name] = np.empty(needed, np.uint8)
        return self._buffers[name][:needed].view(dtype)

    def release(self) -> None:
        """Free this thread's buffers."""
        self._buffers.clear()


scratch = _Scratch()
