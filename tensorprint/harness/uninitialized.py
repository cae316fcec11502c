"""Filling the memory that `np.empty` and `torch.empty` return.

An allocator often returns the block that held the reference's result a moment ago. An element that
a kernel never writes would then look right.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Literal, TypeAlias

import numpy as np

Fill: TypeAlias = Literal["nan", "zeros"]

# Indices in NumPy's table of C functions, which its ABI fixes (NEP 49).
_SET_HANDLER_INDEX, _DEFAULT_HANDLER_INDEX = 304, 306
_CAPSULE_NAME = b"mem_handler"
_Malloc = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)


class _Handler(ctypes.Structure):
    """The layout of NumPy's C struct `PyDataMem_Handler`, which is an allocator."""

    _fields_ = (
        ("name", ctypes.c_char * 127),
        ("version", ctypes.c_uint8),
        ("context", ctypes.c_void_p),
        ("malloc", _Malloc),
        ("calloc", ctypes.c_void_p),
        ("realloc", ctypes.c_void_p),
        ("free", ctypes.c_void_p),
    )


@contextmanager
def fill_new_memory(fill: Fill) -> Iterator[None]:
    """Make `np.empty` and `torch.empty` return filled memory inside the block.

    With "nan", an integer array gets an unlikely value, such as -1 or its dtype's maximum.
    """
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)
    set_handler = signature(_get_numpy_api()[_SET_HANDLER_INDEX])
    previous_handler = set_handler(_make_filling_handler(0xFF if fill == "nan" else 0))
    try:
        torch = sys.modules.get("torch")
        fill_torch_memory = _fill_torch_with_nan if fill == "nan" else _fill_torch_with_zeros
        with fill_torch_memory(torch) if torch else nullcontext():
            yield
    finally:
        set_handler(previous_handler)


@contextmanager
def _fill_torch_with_nan(torch: Any) -> Iterator[None]:
    """Turn on torch's deterministic algorithms, under which it fills new tensors with NaN."""
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    did_fill = torch.utils.deterministic.fill_uninitialized_memory
    # The public switch also imports and reconfigures the compiler, which takes seconds.
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = True
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(was_on, warn_only=only_warned)
        torch.utils.deterministic.fill_uninitialized_memory = did_fill


def _fill_torch_with_zeros(torch: Any) -> Any:
    """Return a context manager under which torch's `empty` functions return zeros."""
    allocators = (torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty)

    class Zeroing(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(
            self, function: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            result = function(*args, **(kwargs or {}))
            if function in allocators:
                result.detach().zero_()
            return result

    return Zeroing()


@functools.cache
def _get_numpy_api() -> Any:
    """Return NumPy's table of C functions, as an array of pointers."""
    table = _get_capsule_pointer(np._core._multiarray_umath._ARRAY_API, None)  # type: ignore[attr-defined]
    return ctypes.cast(table, ctypes.POINTER(ctypes.c_void_p))


@functools.cache
def _make_filling_handler(byte: int) -> object:
    """Return a capsule with NumPy's own allocator, changed so that `malloc` fills with `byte`."""
    default_capsule = ctypes.py_object.from_address(_get_numpy_api()[_DEFAULT_HANDLER_INDEX]).value
    default = _Handler.from_address(_get_capsule_pointer(default_capsule, _CAPSULE_NAME))

    def malloc(context: int, size: int) -> int | None:
        address: int | None = default.malloc(context, size)
        if address:
            ctypes.memset(address, byte, size)
        return address

    handler = _Handler.from_buffer_copy(default)
    handler.malloc = _Malloc(malloc)
    # Leak the handler on purpose: the arrays that it allocates use it until the process ends.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((handler, _CAPSULE_NAME)))
    signature = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p
    )
    new_capsule = signature(("PyCapsule_New", ctypes.pythonapi))
    return new_capsule(ctypes.addressof(handler), _CAPSULE_NAME, None)


def _get_capsule_pointer(capsule: object, name: bytes | None) -> int:
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return int(signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name))
