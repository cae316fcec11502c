"""`load`, and the lazy objects that it returns."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tensorprint import nditer
from tensorprint.descriptor import integers
from tensorprint.dtypes import Array, DType, parse_dtype
from tensorprint.errors import (
    BadFileError,
    BadTypeError,
    BadValueError,
    UnknownNameError,
    did_you_mean,
)
from tensorprint.formatting import text
from tensorprint.formatting.window import read_at
from tensorprint.sources.base import Source
from tensorprint.sources.readers.files import Refused
from tensorprint.sources.readers.formats import RawOptions, open_path
from tensorprint.sources.resolve import Backed


class LoadedTensor(Backed):
    """A tensor in a file. Nothing is read until it is printed, indexed or given to `np.asarray`."""

    def __init__(self, source: Source) -> None:
        self._source = source

    @property
    def shape(self) -> tuple[int, ...]:
        return self._source.shape

    @property
    def dtype(self) -> DType:
        return self._source.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self._source.size

    def __getitem__(self, index: Any) -> Array:
        return np.array(read_at(self._source, index))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise BadValueError("a tensor in a file has to be copied to become an array")
        values = self._source.read(nditer.whole(self.shape))
        # Only an array that was just read from a plain file is ours to hand out.
        return np.array(values, dtype, copy=None if self._source.portable else True)

    def __repr__(self) -> str:
        return f"<{self._source.dtype_name}{text.shape_text(self._source)} in a file>"


class Archive(Mapping[str, LoadedTensor]):
    """The tensors of a file, by name."""

    _members: dict[str, Source] = {}  # noqa: RUF012 - On the class too, where trees look for it.

    def __init__(self, path: Path, members: dict[str, Source]) -> None:
        self._path, self._members = path, members

    def __getitem__(self, name: str) -> LoadedTensor:
        if name not in self._members:
            some = text.listed(map(repr, self._members), 5)
            hint = did_you_mean(str(name), self._members, 3) or f"; it has {some or 'none'}"
            raise UnknownNameError(f"{self._path} has no tensor named {name!r}{hint}")
        if isinstance(member := self._members[name], Refused):
            raise BadFileError(member.message)
        return LoadedTensor(member)

    def __contains__(self, name: object) -> bool:
        return name in self._members

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    def __repr__(self) -> str:
        return f"<{text.counted(len(self), 'tensor')} in {str(self._path)!r}>"


def load(
    path: str | os.PathLike[str],
    *,
    dtype: object = None,
    shape: Iterable[int] | None = None,
    strides: Iterable[int] | None = None,
    offset: int = 0,
) -> Any:
    """Open a file lazily: one tensor for .npy, .pb and raw dumps, a mapping by name for archives.

    `dtype` names the type where the file does not. `shape`, `strides` (in elements) and `offset`
    (in bytes) describe a raw dump.

    >>> np.save("w.npy", np.arange(6, dtype=np.float32).astype(ml_dtypes.bfloat16))
    >>> load("w.npy", dtype="bfloat16")
    <bfloat16[6] in a file>
    """
    if not isinstance(path, str | os.PathLike):
        raise BadTypeError(f"load takes a path, not {type(path).__name__}")
    known = None if dtype is None else parse_dtype(dtype)
    contents = open_path(
        Path(path), RawOptions(known, shape, strides, *integers("offset", [offset]))
    )
    return Archive(Path(path), contents) if isinstance(contents, dict) else LoadedTensor(contents)
