"""What every reader needs: errors that name the file, safe paths, and optional libraries."""

from __future__ import annotations

import importlib
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any, TypeAlias

from tensorprint.descriptor import MAX_RANK
from tensorprint.dtypes import Array, DType
from tensorprint.errors import (
    BadFileError,
    MissingExtraError,
    MissingFileError,
    TensorPrintError,
    UnreadableFileError,
    first_line,
)
from tensorprint.nditer import Region, Shape
from tensorprint.sources.base import Absent, Source

Contents: TypeAlias = Source | dict[str, Source]


@contextmanager
def reading(label: object, what: str = "read") -> Iterator[None]:
    """Turn whatever a parser raises into one of our errors, naming the file."""
    try:
        yield
    except TensorPrintError:
        raise
    except FileNotFoundError as error:
        raise MissingFileError(f"{error.filename or label}: no such file") from None
    except (PermissionError, IsADirectoryError, NotADirectoryError) as error:
        raise UnreadableFileError(f"{error.filename or label}: {error.strerror}") from None
    except Exception as error:
        raise BadFileError(
            f"{label} cannot be {what}: {first_line(error)}; it may be truncated or damaged"
        ) from error


def library(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs {module} ({first_line(error)}); install the extra tensorprint[{extra}]"
        ) from None


def sibling(owner: Path, name: object) -> Path:
    """A file that `owner` names. The name comes from a file, so it may not leave the folder."""
    if not isinstance(name, str) or not name:
        raise BadFileError(f"{owner} gives {name!r} where a file's name belongs")
    path, as_written = owner.parent / name, PureWindowsPath(name)  # It knows both separators.
    # A model hub's cache links every file, the owner too, into one store elsewhere.
    homes = (owner.parent.resolve(), owner.resolve().parent)
    is_inside = any(path.resolve().is_relative_to(home) for home in homes)
    if as_written.anchor or ".." in as_written.parts or not is_inside:
        raise BadFileError(
            f"{owner} points outside its folder, to {name!r}; move that file beside it"
        )
    if not path.is_file():
        raise MissingFileError(f"{owner} needs {name!r} beside it, and there is no such file")
    return path


def checked_shape(label: object, shape: Any) -> Shape:
    """A shape as a header gives it."""
    is_sound = isinstance(shape, list | tuple) and all(type(n) is int and n >= 0 for n in shape)
    if not is_sound or len(shape) > MAX_RANK or math.prod(n for n in shape if n) >= 2**59:
        raise BadFileError(f"{label} has the impossible shape {str(shape)[:80]}; it is damaged")
    return tuple(shape)


class Refused(Absent):
    """A member that can be listed but not read. Using it raises."""

    def __init__(self, shape: Shape | None, dtype: DType | str, label: object, reason: str) -> None:
        super().__init__(shape, dtype, reason)
        self.message = f"{label}: {reason}"

    def read(self, region: Region) -> Array:
        raise BadFileError(self.message)

    def with_values(self, role: str = "the tensor") -> Source:
        raise BadFileError(self.message)


class Guarded(Source):
    """A source that another library reads from a file, with its errors turned into ours."""

    def __init__(self, inner: Source, label: object) -> None:
        self._inner, self._label = inner, label
        self.shape, self.dtype, self.chunks = inner.shape, inner.dtype, inner.chunks

    def read(self, region: Region) -> Array:
        with reading(self._label):
            return self._inner.read(region)
