"""The fallback: any object that supports an array protocol, DLPack or the buffer protocol."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from tensorprint.dtypes import Array
from tensorprint.errors import first_line
from tensorprint.nditer import Region
from tensorprint.sources.base import Absent, ArraySource, SlicedSource, Source

_DLPACK_HOST = (1, 0)  # kDLCPU, and its only index


def adapt(tensor: Any) -> Source:
    """Return the source for an array-like object, or an `Absent` if converting it fails."""
    try:
        if _is_on_gpu(tensor) and _is_capturing():
            reason = "a CUDA graph is being captured; look at it after its launch"
            return Absent(tensor.shape, str(tensor.dtype), reason, device="cuda")
        return _as_sliced_source(tensor) or ArraySource(_to_host(tensor))
    except Exception as error:  # Unknown code, which may raise anything.
        dtype = str(getattr(tensor, "dtype", type(tensor).__name__))
        reason = f"converting {type(tensor).__name__} failed: {first_line(error)}"
        return Absent(getattr(tensor, "shape", None), dtype, reason)


def _as_sliced_source(tensor: Any) -> Source | None:
    """Return a source that slices the tensor before copying it, or None if it cannot be sliced."""
    try:
        shape = tuple(map(int, tensor.shape))
        corner = _to_host(tensor[(slice(0, 1),) * len(shape)])
        if corner.shape != tuple(min(length, 1) for length in shape) or not shape:
            return None
    except Exception:
        return None

    def fetch(region: Region) -> Array:
        return _to_host(tensor[region])

    source = SlicedSource(shape, corner.dtype, fetch)
    if _is_on_gpu(tensor):
        source.device = (
            f"cuda:{tensor.__dlpack_device__()[1]}"
            if hasattr(tensor, "__dlpack_device__")
            else "cuda"
        )
    return source


def _is_on_gpu(tensor: Any) -> bool:
    return hasattr(tensor, "__cuda_array_interface__")


def _is_capturing() -> bool:
    """Return whether a CUDA graph is being captured, which a copy to the host would abort."""
    cupy, torch = sys.modules.get("cupy"), sys.modules.get("torch")
    if torch and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return True
    return cupy is not None and bool(cupy.cuda.get_current_stream().is_capturing())


class _HostExport:
    """Asks a DLPack producer for a copy on the host, as `from_dlpack(device=)` does from NumPy 2.1."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def __dlpack__(self, **options: Any) -> Any:
        return self._tensor.__dlpack__(**{**options, "dl_device": _DLPACK_HOST})


def _to_host(tensor: Any) -> Array:
    """Convert a tensor to a NumPy array, copying it from its device if need be."""
    if _is_on_gpu(tensor):
        for method in ("get", "copy_to_host"):  # CuPy, Numba
            if hasattr(tensor, method):
                return np.asarray(getattr(tensor, method)())
    if hasattr(tensor, "__dlpack__") and not hasattr(tensor, "__array__"):
        device = (
            tensor.__dlpack_device__() if hasattr(tensor, "__dlpack_device__") else _DLPACK_HOST
        )
        return np.from_dlpack(tensor if device[0] == _DLPACK_HOST[0] else _HostExport(tensor))
    array: Array = np.asanyarray(tensor)  # It may be masked.
    if array.dtype == object and array.shape == () and array[()] is tensor:
        raise TypeError("it offers no way to copy its values to the host")
    return array
