"""What every reader needs: errors that name the file, safe paths, and optional libraries."""

from __future__ import annotations

import copy
import importlib
import io
import json
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any, TypeAlias

from tensorprint import trees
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
from tensorprint.sources.readers.unread import NOT_TENSORS

METADATA, ATTRIBUTES = {"metadata": NOT_TENSORS}, {"attributes": NOT_TENSORS}
_CLOCK_TICK = 0.012  # seconds: two writes within one can get the same time


class Archive(dict[str, Source]):
    """The tensors of a file or folder by name, and an account of all else that it holds."""

    def __init__(
        self,
        tensors: Mapping[str, Source] = {},
        unread: Mapping[str, str] = {},
        *,
        ordered: bool = False,
    ) -> None:
        super().__init__(tensors)
        self.unread = dict(unread)  # name -> why it is not read
        self.ordered = ordered  # whether the order is the writer's, and so may mean something
        self.run: Any = None  # of a saved trace: its steps, as the manifest gives them
        self.shards: tuple[Path, ...] = ()  # all the files, if one of several was named
        self.sole_model: Archive | None = None  # of a folder with one: under its own names

    def holding(self, tensors: Mapping[str, Source]) -> Archive:
        """The same account, with other tensors."""
        changed = copy.copy(self)
        changed.clear()
        changed.update(tensors)
        return changed

    def in_order(self) -> Archive:
        """The writer's, or where none is stored, natural order."""
        names = self if self.ordered else sorted(self, key=trees.natural_key)
        return self.holding({name: self[name] for name in names})


Contents: TypeAlias = Source | Archive


class FileFingerprint:
    """What a file was when its header was read, so that it is never read by a stale one."""

    def __init__(self, path: Path) -> None:
        self.path, status = path.absolute(), path.stat()
        if 0 <= (age := time.time() - status.st_mtime) < _CLOCK_TICK:
            time.sleep(_CLOCK_TICK - age)
        self._marks = status.st_size, status.st_mtime_ns, status.st_ino

    def open(self) -> io.BufferedReader:
        with reading(self.path):
            status = self.path.stat()
            if (status.st_size, status.st_mtime_ns, status.st_ino) != self._marks:
                change = "become shorter" if status.st_size < self._marks[0] else "changed"
                raise BadFileError(f"{self.path} has {change} since it was opened; load it again")
            return self.path.open("rb")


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
    # Links are followed: a model hub's cache links each file into some store elsewhere.
    if as_written.anchor or ".." in as_written.parts:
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


class Unopened(Refused):
    """A file in a folder that does not open. It is trouble only for whoever wants what it holds."""

    def __init__(self, error: Exception) -> None:
        super().__init__(None, "file", "", str(error))
        self.message = str(error)


class Guarded(Source):
    """A source that another library reads from a file, with its errors turned into ours."""

    is_lazy = True

    def __init__(self, inner: Source, label: object, stamp: FileFingerprint | None = None) -> None:
        self._inner, self._label, self._stamp = inner, label, stamp
        self.shape, self.dtype, self.chunks = inner.shape, inner.dtype, inner.chunks

    def read(self, region: Region) -> Array:
        if self._stamp is not None:
            self._stamp.open().close()
        with reading(self._label):
            return self._inner.read(region)


def trailing(count: int) -> dict[str, str]:
    """The account of bytes after the last tensor."""
    return {f"the last {count} bytes": "after the last tensor"} if count > 0 else {}


def json_object(data: bytes, path: Path) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for key, value in pairs:
            if key in fields:
                raise BadFileError(f"{path} names {key!r} twice, so one would be hidden")
            fields[key] = value
        return fields

    parsed = json.loads(data, object_pairs_hook=without_repeats)
    if not isinstance(parsed, dict):
        raise BadFileError(f"{path} holds a JSON {type(parsed).__name__} where an object belongs")
    return parsed
