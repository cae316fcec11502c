"""Lazy views of a source: slices, transposes, reshapes, casts and the like. None copies data."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from tensorprint import dtypes, nditer
from tensorprint.dtypes import Array, DType
from tensorprint.errors import BadFileError
from tensorprint.nditer import Region, Shape
from tensorprint.sources.base import ArraySource, Source, apply_mask


class _View(Source):
    """The base class of views on one or more sources of one shape."""

    def __init__(self, *inner: Source) -> None:
        first = inner[0]
        if any(source.shape != first.shape for source in inner):
            shapes = [source.shape for source in inner]
            raise BadFileError(f"the parts of one tensor have shapes {shapes}")
        self._inner = inner
        self.shape, self.dtype, self.device = first.shape, first.dtype, first.device
        self.thread_safe = all(source.thread_safe for source in inner)
        self.is_lazy = any(source.is_lazy for source in inner)
        self.may_be_masked = any(source.may_be_masked for source in inner)


class _Slice(_View):
    """A region of another source."""

    def __init__(self, inner: Source, region: Region) -> None:
        super().__init__(inner)
        self._region = region
        self.shape = nditer.region_shape(region)
        self.strides, self.storage, self.text_origin = (
            inner.strides,
            inner.storage,
            inner.text_origin,
        )

    def read(self, region: Region) -> Array:
        return self._inner[0].read(nditer.offset_region(self._region, region))


class Retyped(_View):
    """The same bits as another type of the same width."""

    def __init__(self, inner: Source, dtype: DType) -> None:
        super().__init__(inner)
        if dtype.itemsize != inner.dtype.itemsize or dtype.hasobject:
            raise BadFileError(f"{inner.dtype_name} elements cannot be read as {dtype}")
        self._stored_dtype, self.dtype = dtype, dtypes.native_dtype(dtype)
        self.strides, self.chunks = inner.strides, inner.chunks
        self.portable, self.random_access = inner.portable, inner.random_access
        self.unread = inner.unread

    @property
    def read_unit(self) -> Shape | None:
        return self._inner[0].read_unit

    def read(self, region: Region) -> Array:
        return dtypes.to_native_order(self._inner[0].read(region).view(self._stored_dtype))

    def take(self, flat: Array) -> Array:
        return dtypes.to_native_order(self._inner[0].take(flat).view(self._stored_dtype))


class Masked(_View):
    """A source of data, combined with a source that is true where the data is hidden."""

    def __init__(self, data: Source, mask: Source) -> None:
        super().__init__(data, mask)
        self.may_be_masked = True

    def read(self, region: Region) -> Array:
        data, mask = self._inner
        return apply_mask(data.read(region), mask.read(region))


class Computed(_View):
    """An elementwise function of sources of one shape."""

    def __init__(self, function: Callable[..., Array], dtype: DType, *inner: Source) -> None:
        super().__init__(*inner)
        self._function, self.dtype = function, dtype

    def read(self, region: Region) -> Array:
        return self._function(*(source.read(region) for source in self._inner))


class _Field(_View):
    """One field of a structured array. If the field is itself an array, its axes come last."""

    def __init__(self, inner: Source, name: str) -> None:
        super().__init__(inner)
        self._name, self.dtype = name, dtypes.native_dtype(inner.dtype[name].base)
        self.shape = inner.shape + inner.dtype[name].shape

    def read(self, region: Region) -> Array:
        rank = len(self._inner[0].shape)
        records: Any = self._inner[0].read(region[:rank])
        # The extra axis keeps a 0-D array of records from decaying to a scalar.
        values: Array = records[None][self._name][(0, ..., *region[rank:])]
        return dtypes.to_native_order(values)


class Transposed(_View):
    """Another source with its axes permuted, as by `np.transpose`."""

    def __init__(self, inner: Source, axes: Sequence[int]) -> None:
        super().__init__(inner)
        self._axes, self.storage, self.text_origin = tuple(axes), inner.storage, inner.text_origin
        self.shape = self._permute(inner.shape)
        self.strides = self._permute(inner.strides or nditer.row_major_strides(inner.shape))
        self.chunks = inner.chunks and self._permute(inner.chunks)

    @property
    def read_unit(self) -> Shape | None:
        unit = self._inner[0].read_unit
        return None if unit is None else self._permute(unit)

    def read(self, region: Region) -> Array:
        stored = tuple(region[self._axes.index(axis)] for axis in range(len(region)))
        return self._inner[0].read(stored).transpose(self._axes)

    def _permute(self, values: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(values[axis] for axis in self._axes)


class Reshaped(_View):
    """Another source with a new shape, in row-major order.

    For each group of axes that the reshape merges or splits, a read fetches the smallest contiguous
    region that covers the wanted elements, and then picks them out of it.
    """

    def __init__(self, inner: Source, shape: Shape) -> None:
        super().__init__(inner)
        self.shape, self.storage, self.text_origin = shape, inner.storage, inner.text_origin
        self._axis_groups = nditer.group_reshaped_axes(inner.shape, shape)

    def read(self, region: Region) -> Array:
        if 0 in (shape := nditer.region_shape(region)):
            return np.empty(shape, self.dtype)
        covers = []  # for each group of axes: the region to read
        picks = []  # and the flat offsets of the wanted elements within that region
        for old, new in self._axis_groups:
            ranges = [np.arange(part.start, part.stop, part.step) for part in region[new]]
            flat = nditer.ravel_all(np.ix_(*ranges), self.shape[new]).ravel()
            cover, start = nditer.cover_range(
                self._inner[0].shape[old], int(flat[0]), int(flat[-1])
            )
            covers.append(cover)
            picks.append(flat - start)
        values = self._inner[0].read(sum(covers, ()))
        values = values.reshape([math.prod(nditer.region_shape(cover)) for cover in covers])
        for axis, pick in enumerate(picks):
            if pick.size < values.shape[axis]:
                values = values.take(pick, axis)
        return values.reshape(shape)


class Stacked(Source):
    """Sources of one shape and dtype, stacked along a new first axis."""

    def __init__(self, parts: Sequence[Source]) -> None:
        self._parts, self.shape, self.dtype = parts, (len(parts), *parts[0].shape), parts[0].dtype

    def read(self, region: Region) -> Array:
        pieces = [part.read(region[1:]) for part in self._parts[region[0]]]
        if not pieces:
            return np.empty(nditer.region_shape(region), self.dtype)
        is_plain = all(type(piece) is np.ndarray for piece in pieces)
        return np.stack(pieces) if is_plain else np.ma.stack(pieces)


class _Expanded(_View):
    """The base class of views that turn a few stored elements into a block of values.

    Each block of shape `block` comes from `stored` adjacent elements along the inner source's last
    axis. A subclass defines `_expand`.
    """

    def __init__(self, inner: Source, shape: Shape, block: Shape, stored: int = 1) -> None:
        super().__init__(inner)
        self.shape, self._block, self._stored = shape, block, stored

    def read(self, region: Region) -> Array:
        return self.read_many([region])[0]

    def read_many(self, regions: Sequence[Region]) -> list[Array]:
        pieces = self._inner[0].read_many([self._cover(region) for region in regions])
        return list(map(self._expand, regions, pieces))

    def _cover(self, region: Region) -> Region:
        """Return the region of the inner source that is needed to compute `region`."""
        cover = [
            part if size == 1 else slice(part.start // size, -(-part.stop // size))
            for part, size in zip(region, self._block, strict=True)
        ]
        if self._stored > 1:
            cover[-1] = slice(cover[-1].start * self._stored, cover[-1].stop * self._stored)
        return tuple(cover)

    def _expand(self, region: Region, piece: Array) -> Array:
        """Compute the values of `region` from `piece`, the stored elements that cover it."""
        raise NotImplementedError


class Stretched(_Expanded):
    """Another source with each element repeated over a block, as by `np.repeat` on every axis.

    For example, it gives each value of a quantised tensor the scale of the block that it is in.
    """

    def _expand(self, region: Region, piece: Array) -> Array:
        for axis, (part, size) in enumerate(zip(region, self._block, strict=True)):
            if size > 1:
                blocks = np.arange(part.start, part.stop, part.step) // size
                piece = piece.take(blocks - part.start // size, axis)
        return piece


class Decoded(_Expanded):
    """A source of bytes, decoded along the last axis.

    `decode` turns each group of `stored` bytes into `values` elements of `dtype`.
    """

    def __init__(
        self,
        inner: Source,
        dtype: DType,
        decode: Callable[[Array], Array],
        values: int,
        stored: int,
    ) -> None:
        *outer, length = inner.shape
        shape, block = (*outer, length // stored * values), (*[1] * len(outer), values)
        super().__init__(inner, shape, block, stored)
        self.dtype, self._decode = dtype, decode

    @property
    def nbytes(self) -> int:
        return self._inner[0].nbytes

    def _expand(self, region: Region, piece: Array) -> Array:
        if 0 in (shape := nditer.region_shape(region)):
            return np.empty(shape, self.dtype)
        with np.errstate(all="ignore"):
            values = self._decode(np.ascontiguousarray(piece)).reshape(*shape[:-1], -1)
        last = region[-1]
        lead = last.start % self._block[-1]  # values of the first block that are not wanted
        return values[..., lead : lead + last.stop - last.start : last.step].view(self.dtype)


def slice_source(source: Source, region: Region) -> Source:
    """Return a region of `source` without reading it. The region's steps must be 1."""
    return source.native_slice(region) or _Slice(source, region)


def split_fields(source: Source) -> Mapping[Hashable, Source] | None:
    """Return a source for each field of a structured array or column of a mixed data frame."""
    if source.dtype.names:
        return {name: _Field(source, name) for name in source.dtype.names}
    return source.split_columns()


def unpack(packed: Source, dtype: DType) -> Source:
    """View bytes as the sub-byte values that are packed along their last axis, lowest bit first."""
    bits = dtypes.info(dtype).bits
    group = math.lcm(bits, 8)
    decode = functools.partial(dtypes.unpack_bits, bits=bits)
    return Decoded(packed, dtype, decode, group // bits, group // 8)


def squeeze_source(source: Source) -> Source:
    """Return `source` without its axes of length 1."""
    return Reshaped(source, tuple(length for length in source.shape if length != 1))


def can_broadcast(shape: Shape, target: Shape) -> bool:
    """Return whether NumPy would broadcast `shape` to `target`, with one exception.

    A tensor that has elements is never broadcast to an empty shape, since a comparison would then
    pass with nothing compared.
    """
    fits = all(n in (1, wanted) for n, wanted in zip(shape[::-1], target[::-1], strict=False))
    return fits and len(shape) <= len(target) and (0 in shape or 0 not in target)


def broadcast(source: Source, shape: Shape) -> Source:
    """Return `source` broadcast to `shape`, as by `np.broadcast_to`."""
    if isinstance(source, ArraySource) and source.mask is None:
        spread = ArraySource(np.broadcast_to(source.array, shape))
        spread.text_origin = source.text_origin
        return spread
    padded = Reshaped(source, (1,) * (len(shape) - len(source.shape)) + source.shape)
    block = tuple(wanted if n == 1 else 1 for n, wanted in zip(padded.shape, shape, strict=True))
    return Stretched(padded, shape, block)
