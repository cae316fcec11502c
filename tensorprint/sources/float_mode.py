"""Running a function with IEEE arithmetic, whatever floating-point mode the thread is in.

XLA's callbacks, `torch.set_flush_denormal` and libraries built with -ffast-math make the processor
flush subnormals to zero. Then 1e-40 equals 0, and prints as 0.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from tensorprint.errors import TensorPrintError

_Result = TypeVar("_Result")
_SMALLEST_NORMAL = sys.float_info.min
_UNDER_HALF_AN_ULP = sys.float_info.epsilon / 8  # on either side of 1
_ENVIRONMENT_BYTES = 512  # More than any platform's fenv_t.
_WINDOWS_MODE_BITS = 0x03000300  # _MCW_DN | _MCW_RC, all of which are 0 by default


def is_standard() -> bool:
    """Return whether this thread keeps subnormals and rounds to the nearest value."""
    return _SMALLEST_NORMAL / 2 > 0 and 1 + _UNDER_HALF_AN_ULP == 1 - _UNDER_HALF_AN_ULP


def in_standard_mode(function: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> _Result:
    """Call `function` in the default floating-point mode, then restore the thread's mode."""
    __tracebackhide__ = True
    if is_standard():
        return function(*args, **kwargs)
    restore = _reset()
    try:
        if not is_standard():
            raise TensorPrintError(
                "this thread flushes subnormals to zero or rounds one way, and that cannot be"
                " turned off here; call tensorprint from another thread"
            )
        return function(*args, **kwargs)
    finally:
        restore()


def _reset() -> Callable[[], object]:
    """Set the default floating-point mode, and return a function that restores the old one."""
    import ctypes

    library = _load_c_library()
    if sys.platform == "win32":
        before = library._controlfp(0, 0)
        library._controlfp(0, _WINDOWS_MODE_BITS)
        return functools.partial(library._controlfp, before, _WINDOWS_MODE_BITS)
    saved = (ctypes.c_uint64 * (_ENVIRONMENT_BYTES // 8))()
    library.fegetenv(saved)
    # FE_DFL_ENV is a macro: the address of an object on macOS, and -1 in glibc and musl.
    default = getattr(library, "_FE_DFL_ENV", None) or getattr(library, "__fe_dfl_env", None)
    library.fesetenv(default or ctypes.c_void_p(-1))
    return functools.partial(library.fesetenv, saved)


@functools.cache
def _load_c_library() -> Any:
    import ctypes.util

    if sys.platform == "win32":
        return ctypes.CDLL("ucrtbase")
    loaded = ctypes.CDLL(None)
    return loaded if hasattr(loaded, "fesetenv") else ctypes.CDLL(ctypes.util.find_library("m"))
