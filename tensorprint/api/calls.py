"""What the public functions share: how they are called, and how they write to a file."""

from __future__ import annotations

import functools
import io
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import IO, Any, TypeVar, cast

import numpy as np

from tensorprint.config import TensorPrintConfig, resolve
from tensorprint.errors import BadTypeError
from tensorprint.sources.float_mode import in_standard_mode

_WRITE_SIZE = 2**16
_Function = TypeVar("_Function", bound=Callable[..., Any])


def ignore_caller_settings(function: _Function) -> _Function:
    """Decorate a public function so that the caller's numeric settings do not affect it.

    Those are np.seterr, flush-to-zero, and torch.compile, which would rewrite its NumPy calls.
    """

    def call_with_defaults(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        with np.errstate(all="ignore"):
            return in_standard_mode(function, *args, **kwargs)

    uncompiled: list[Callable[..., Any]] = []  # filled on the first call that may be compiled

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if "torch._dynamo" not in sys.modules:
            return call_with_defaults(*args, **kwargs)
        if not uncompiled:
            uncompiled.append(sys.modules["torch"].compiler.disable(call_with_defaults))
        return uncompiled[0](*args, **kwargs)

    return cast(_Function, call)


def parse_named_call(
    args: tuple[Any, ...], config: TensorPrintConfig | None, options: Mapping[str, Any]
) -> tuple[str | None, Any, TensorPrintConfig]:
    """Return the name, the tensor and the resolved options of `f([name,] tensor[, config])`."""
    name = None
    tensor_is_second = len(args) > 1 and not isinstance(args[1], TensorPrintConfig)
    if tensor_is_second and isinstance(args[0], str):
        name, args = args[0], args[1:]
    is_config = len(args) == 2 and config is None and isinstance(args[1], TensorPrintConfig | None)
    if len(args) != 1 and not is_config:
        given = ", ".join(type(arg).__name__ for arg in args)
        raise BadTypeError(f"the arguments are ([name,] tensor[, config]), not ({given})")
    return name, args[0], resolve(args[1] if is_config else config, options)


def resolve_file(file: IO[str] | None) -> IO[str]:
    """Return the file to print to: the caller's, once checked, or else standard output."""
    is_binary = isinstance(file, io.RawIOBase | io.BufferedIOBase)
    if file is not None and (is_binary or not hasattr(file, "write")):
        raise BadTypeError(f"file must be an open text file, not {file!r}")
    return sys.stdout if file is None else file


def write(file: IO[str], chunks: Iterable[str]) -> None:
    """Write the chunks and a newline. A short text is one write, so threads do not interleave it."""
    encoding = getattr(file, "encoding", None) or "utf-8"

    def flush(pending: list[str]) -> None:
        text = "".join(pending)
        file.write(text if text.isascii() else text.encode(encoding, "replace").decode(encoding))

    pending, size = [], 0
    for chunk in chunks:
        pending.append(chunk)
        size += len(chunk)
        if size >= _WRITE_SIZE:
            flush(pending)
            pending, size = [], 0
    flush([*pending, "\n"])
