"""What every reader needs: the `Archive` that it returns, errors that name the file, safe paths."""

from __future__ import annotations

import importlib
import io
import json
import math
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, Any, TypeAlias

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

if TYPE_CHECKING:
    import zipfile

# Entries for `Archive.unread` that several readers use.
METADATA = {"metadata": NOT_TENSORS}
ATTRIBUTES = {"attributes": NOT_TENSORS}
_MAX_ELEMENTS = 2**59  # At 16 bytes each, more would overflow NumPy's byte counts.
_CLOCK_TICK = 0.012  # seconds; two writes within one tick can get the same modification time


class Archive(dict[str, Source]):
    """The tensors of a file or folder by name, with a record of everything else that it holds."""

    def __init__(
        self,
        tensors: Mapping[str, Source] = {},
        unread: Mapping[str, str] = {},
        *,
        ordered: bool = False,
    ) -> None:
        super().__init__(tensors)
        self.unread = dict(unread)  # the name of each other item -> why it is not read
        self.ordered = ordered  # whether the tensors are in the order in which they were written
        self.run: Any = None  # for a saved trace: its steps, as its manifest lists them
        self.shards: tuple[Path, ...] = ()  # all the model's files, if one shard was opened
        # For a folder that holds just one model: its tensors, without the file's name as a prefix.
        self.sole_model: Archive | None = None

    def with_tensors(self, tensors: Mapping[str, Source]) -> Archive:
        """Return a copy of this archive that holds `tensors` in place of its own."""
        archive = Archive(tensors)
        vars(archive).update(vars(self))
        return archive

    def in_order(self) -> Archive:
        """Return a copy in the order of writing, or in natural order of names if that is unknown."""
        names = self if self.ordered else sorted(self, key=trees.natural_key)
        return self.with_tensors({name: self[name] for name in names})


Contents: TypeAlias = Source | Archive


class FileFingerprint:
    """A file's size, time and inode when its header was read, to detect a later change."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        status = path.stat()
        # Wait out the current tick, so that any later write gets a different time.
        if 0 <= (age := time.time() - status.st_mtime) < _CLOCK_TICK:
            time.sleep(_CLOCK_TICK - age)
        self.size = status.st_size
        self._identity = status.st_size, status.st_mtime_ns, status.st_ino

    def open(self) -> io.BufferedReader:
        """Open the file for reading, or raise an error if it has changed."""
        try:
            status = os.stat(self.path)
            if (status.st_size, status.st_mtime_ns, status.st_ino) == self._identity:
                return io.BufferedReader(io.FileIO(self.path))
        except OSError:
            with wrap_read_errors(self.path):  # Entered only on an error: this runs for every read.
                raise
        change = "become shorter" if status.st_size < self.size else "changed"
        raise BadFileError(f"{self.path} has {change} since it was opened; load it again")


@contextmanager
def wrap_read_errors(label: object, what: str = "read") -> Iterator[None]:
    """Turn any exception raised inside into one of our errors, which names the file `label`."""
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


def import_optional(module: str, extra: str, purpose: str) -> Any:
    """Import an optional library, or raise an error that names the extra to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs {module} ({first_line(error)}); install the extra tensorprint[{extra}]"
        ) from None


def find_sibling(owner: Path, name: object) -> Path:
    """Return the path of a file that `owner` refers to, which must lie in `owner`'s folder."""
    if not isinstance(name, str) or not name:
        raise BadFileError(f"{owner} gives {name!r} where a file's name belongs")
    as_written = PureWindowsPath(name)  # This class splits on both / and \.
    # Symbolic links are allowed: a model hub's cache links each file into a store elsewhere.
    if as_written.anchor or ".." in as_written.parts:
        raise BadFileError(
            f"{owner} points outside its folder, to {name!r}; move that file beside it"
        )
    path = owner.parent / name
    if not path.is_file():
        raise MissingFileError(f"{owner} needs {name!r} beside it, and there is no such file")
    return path


def check_shape(label: object, shape: Any) -> Shape:
    """Check a shape that was read from a header, and return it as a tuple."""
    is_valid = isinstance(shape, (list, tuple)) and all(type(n) is int and n >= 0 for n in shape)
    if not is_valid or len(shape) > MAX_RANK or math.prod(n for n in shape if n) >= _MAX_ELEMENTS:
        raise BadFileError(f"{label} has the impossible shape {str(shape)[:80]}; it is damaged")
    return tuple(shape)


class Refused(Absent):
    """A tensor in a file that can be listed but not read. Reading it raises `BadFileError`."""

    def __init__(self, shape: Shape | None, dtype: DType | str, label: object, reason: str) -> None:
        super().__init__(shape, dtype, reason)
        self.message = f"{label}: {reason}"

    def read(self, region: Region) -> Array:
        raise BadFileError(self.message)

    def with_values(self, role: str = "the tensor") -> Source:
        raise BadFileError(self.message)


class Unopened(Refused):
    """A file in a folder that failed to open. The error is raised only if the file is used."""

    def __init__(self, error: Exception) -> None:
        super().__init__(None, "file", "", str(error))
        self.message = str(error)


class Guarded(Source):
    """A source that another library reads from a file, with that library's errors made ours."""

    is_lazy = True

    def __init__(
        self, inner: Source, label: object, fingerprint: FileFingerprint | None = None
    ) -> None:
        self._inner, self._label, self._fingerprint = inner, label, fingerprint
        self.shape, self.dtype, self.chunks = inner.shape, inner.dtype, inner.chunks

    def read(self, region: Region) -> Array:
        if self._fingerprint is not None:
            self._fingerprint.open().close()
        with wrap_read_errors(self._label):
            return self._inner.read(region)


def describe_trailing_bytes(count: int) -> dict[str, str]:
    """Return the entry of `unread` for `count` bytes after the last tensor, if there are any."""
    return {f"the last {count} bytes": "after the last tensor"} if count > 0 else {}


def check_single_zip(path: Path, zip_file: zipfile.ZipFile) -> None:
    """Raise an error if other data, which `zipfile` would silently skip, precedes a zip's members."""
    if min((entry.header_offset for entry in zip_file.infolist()), default=0):
        raise BadFileError(
            f"{path} is several zip files end to end, of which only the last can be found; if it is"
            " from torch.distributed.checkpoint, convert it with dcp_to_torch_save"
        )


def parse_json_object(data: bytes, path: Path) -> dict[str, Any]:
    """Parse a JSON object, and refuse any key that appears twice."""

    def refuse_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for key, value in pairs:
            if key in fields:
                raise BadFileError(f"{path} names {key!r} twice, so one would be hidden")
            fields[key] = value
        return fields

    parsed = json.loads(data, object_pairs_hook=refuse_duplicates)
    if not isinstance(parsed, dict):
        raise BadFileError(f"{path} holds a JSON {type(parsed).__name__} where an object belongs")
    return parsed
