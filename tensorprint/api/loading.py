"""`load`, and the lazy objects that it returns."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tensorprint.api.calls import ignore_caller_settings
from tensorprint.descriptor import Layout, to_integers
from tensorprint.dtypes import Array, DType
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
from tensorprint.sources.bits import Bits
from tensorprint.sources.readers.files import Archive, Refused
from tensorprint.sources.readers.folders import open_file_or_folder
from tensorprint.sources.readers.opening import RawOptions
from tensorprint.sources.resolve import SourceWrapper, as_lasting_source
from tensorprint.sources.scaled import dequantize_source
from tensorprint.sources.views import Reshaped, Transposed


class LoadedTensor(SourceWrapper):
    """A lazy tensor. Nothing is read until it is printed, indexed or given to `np.asarray`."""

    def __init__(self, source: Source, origin: str = "in a file") -> None:
        self._source, self._origin = source, origin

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

    @property
    def T(self) -> LoadedTensor:
        return self.transpose()

    def transpose(self, *axes: Any) -> LoadedTensor:
        """Permute the axes as `ndarray.transpose` does, without reading anything."""
        given = (
            _parse_integers("axes", axes)
            if axes and axes[0] is not None
            else range(self.ndim)[::-1]
        )
        order = [axis + self.ndim if axis < 0 else axis for axis in given]
        if sorted(order) != list(range(self.ndim)):
            raise BadValueError(f"axes {order} do not name each of the {self.ndim} axes once")
        return self._wrap_view(Transposed(self._source, order))

    def reshape(self, *shape: Any) -> LoadedTensor:
        """Reshape in row-major order, without reading anything. One length may be -1."""
        given = _parse_integers("shape", shape)
        known = -math.prod(given)  # With one -1, this is the product of the other lengths.
        lengths = [self.size // known if n == -1 and known > 0 else n for n in given]
        if math.prod(lengths) != self.size or min(lengths, default=0) < 0 or given.count(-1) > 1:
            raise BadValueError(f"shape {list(self.shape)} cannot be reshaped to {list(given)}")
        return self._wrap_view(Reshaped(self._source, Layout(self.dtype, lengths).lengths))

    def _wrap_view(self, view: Source) -> LoadedTensor:
        view.unread = self._source.unread
        return LoadedTensor(view, self._origin)

    @ignore_caller_settings
    def __getitem__(self, index: Any) -> Array:
        return np.array(read_at(self._source, index))

    @ignore_caller_settings
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise BadValueError("a tensor in a file has to be copied to become an array")
        values = self._source.read_whole()
        # A read from a plain file gives a fresh array. Other sources may return their own memory,
        # so that is copied.
        return np.array(values, dtype, copy=None if self._source.portable else True)

    def __repr__(self) -> str:
        return f"<{self._source.dtype_name}{text.format_shape_of(self._source)} {self._origin}>"


def _parse_integers(name: str, given: tuple[Any, ...]) -> tuple[int, ...]:
    """Return integers that were passed either one by one or as a single sequence."""
    return to_integers(
        name, given[0] if len(given) == 1 and isinstance(given[0], Iterable) else given
    )


class LoadedArchive(Mapping[str, LoadedTensor]):
    """The tensors of a file or folder, as a read-only mapping from their names."""

    # `tensorprint.trees` checks whether the class has this attribute, and then reads it directly.
    _members: dict[str, Source] = {}  # noqa: RUF012

    def __init__(self, path: Path, members: dict[str, Source]) -> None:
        self._path, self._members = path, members

    def __getitem__(self, name: str) -> LoadedTensor:
        if name not in self._members:
            some = text.join_items(map(repr, self._members), 5)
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
        return f"<{text.format_count_of(len(self), 'tensor')} in {str(self._path)!r}>"


@ignore_caller_settings
def load(
    path: str | os.PathLike[str],
    *,
    dtype: object = None,
    shape: Iterable[int] | None = None,
    strides: Iterable[int] | None = None,
    offset: int = 0,
    dequantize: bool = False,
) -> Any:
    """Open a file or folder lazily: one tensor, or for an archive or a model a mapping by name.

    Text is read at once, as by `parse`, and the path "-" is standard input.
    `dtype` names the type where the file does not. `shape`, `strides` (in elements) and `offset`
    (in bytes) describe a raw dump. `dequantize` joins quantised weights to their scales.

    >>> np.save("w.npy", np.arange(6, dtype=np.float32).astype(ml_dtypes.bfloat16))
    >>> load("w.npy", dtype="bfloat16")
    <bfloat16[6] in a file>
    """
    if not isinstance(path, str | os.PathLike):
        raise BadTypeError(f"load takes a path, not {type(path).__name__}")
    bits = None if dtype is None else Bits.parse(dtype)
    options = RawOptions(bits, shape, strides, to_integers("offset", [offset])[0], bool(dequantize))
    contents = open_file_or_folder(Path(path), options, strict=True)
    if isinstance(contents, Archive):
        return LoadedArchive(Path(path), contents.sole_model or contents)
    return LoadedTensor(contents)


def dequantize(
    values: object,
    scales: object,
    *,
    dtype: object = None,
    block: int | Iterable[int] | None = None,
) -> LoadedTensor:
    """Return quantised values times their scales, as a lazy tensor.

    `dtype` names the type of values that are given as raw bytes. `block` is the shape that one
    scale covers along the last axes, and is needed only if the shapes do not imply it. Scales of
    uint8 are read as e8m0.

    >>> fp4 = dequantize(np.uint8([0x72] * 16), np.uint8([128]), dtype="float4_e2m1fn")
    >>> fp4, fp4[:4]
    (<float32[32] dequantised>, array([ 2., 12.,  2., 12.], dtype=float32))
    """
    source = dequantize_source(
        as_lasting_source(values).with_values("values"),
        as_lasting_source(scales).with_values("scales"),
        None if dtype is None else Bits.parse(dtype),
        None if block is None else _parse_integers("block", (block,)),
    )
    return LoadedTensor(source, "dequantised")
