"""Filling memory that was allocated and not written, so that it cannot hold an old, right result."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Literal, TypeAlias

import numpy as np

Fill: TypeAlias = Literal["nan", "zeros"]

# Places in NumPy's table of C functions, which its ABI fixes (NEP 49).
_SET_HANDLER, _DEFAULT_HANDLER = 304, 306
_CAPSULE_NAME = b"mem_handler"
_Malloc = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)


class _Handler(ctypes.Structure):
    """NumPy's `PyDataMem_Handler`."""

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
def filled(fill: Fill) -> Iterator[None]:
    """Inside, `np.empty` and `torch.empty` give NaN, or an extreme integer; or else zeros."""
    set_handler = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(_numpy_api()[_SET_HANDLER])
    before = set_handler(_filling_handler(0xFF if fill == "nan" else 0))
    try:
        torch = sys.modules.get("torch")
        torch_fill = _torch_gives_nan if fill == "nan" else _torch_gives_zeros
        with torch_fill(torch) if torch else nullcontext():
            yield
    finally:
        set_handler(before)


@contextmanager
def _torch_gives_nan(torch: Any) -> Iterator[None]:
    """torch fills new tensors while its deterministic algorithms are on."""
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


def _torch_gives_zeros(torch: Any) -> Any:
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
def _numpy_api() -> Any:
    table = _capsule_pointer(np._core._multiarray_umath._ARRAY_API, None)  # type: ignore[attr-defined]
    return ctypes.cast(table, ctypes.POINTER(ctypes.c_void_p))


@functools.cache
def _filling_handler(byte: int) -> object:
    """NumPy's own allocator, except that `malloc` fills what it returns."""
    default_capsule = ctypes.py_object.from_address(_numpy_api()[_DEFAULT_HANDLER]).value
    default = _Handler.from_address(_capsule_pointer(default_capsule, _CAPSULE_NAME))

    def malloc(context: int, size: int) -> int | None:
        address: int | None = default.malloc(context, size)
        if address:
            ctypes.memset(address, byte, size)
        return address

    handler = _Handler.from_buffer_copy(default)
    handler.malloc = _Malloc(malloc)
    # Never freed: arrays that it allocated refer to it until the process ends.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((handler, _CAPSULE_NAME)))
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
    new_capsule = signature(("PyCapsule_New", ctypes.pythonapi))
    return new_capsule(ctypes.addressof(handler), _CAPSULE_NAME, None)


def _capsule_pointer(capsule: object, name: bytes | None) -> int:
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return int(signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name))
