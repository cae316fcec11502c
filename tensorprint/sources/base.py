"""The `Source`: a tensor that describes itself and hands over the regions that are asked for."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tensorprint import nditer
from tensorprint.dtypes import Array, DType, info, native_dtype, to_native_order
from tensorprint.errors import NoDataError
from tensorprint.nditer import Region, Shape

Partial = TypeVar("Partial")
Job = Callable[[Region, Sequence[Array]], Partial]
Merge = Callable[[Sequence[Partial]], Partial]
Reduction = Callable[[Any, Region, Sequence[Any]], Sequence[Any]]  # (namespace, region, blocks)
_TAKE_BLOCK = 2**16  # elements; `take` reads at most this many to get at one
_TAKE_BATCH = 2**21  # elements that `take` holds at a time


class Digits(NamedTuple):
    """The most decimal places and significant digits that the numbers in a text have.

    A field is None if the numbers cannot have been rounded in that way.
    """

    decimals: int | None
    significant: int | None


class TextOrigin(NamedTuple):
    """What is known about values that were parsed from text."""

    is_typed: bool  # False if neither the text nor the user named the dtype
    digits: Digits | None


class PrintedArray(np.ndarray[Any, np.dtype[Any]]):
    """An array that was parsed from text. Views of it keep `text_origin`; computed arrays do not."""

    text_origin: TextOrigin | None = None

    def __array_finalize__(self, parent: Any) -> None:
        if isinstance(parent, PrintedArray) and parent.dtype == self.dtype:
            self.text_origin = parent.text_origin

    def __array_wrap__(
        self, array: Any, context: Any = None, return_scalar: bool = False, /
    ) -> Any:
        return array[()] if return_scalar else np.asarray(array)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


class Device:
    """The operations that an adapter provides for computing on a tensor on its accelerator."""

    xp: Any  # the array API namespace
    place: Any  # the framework's own object for the device
    has_float64: bool
    keeps_subnormals: bool

    def codes(self, region: Region) -> Any:
        """Return the bits of a region of the tensor, as signed integers of the same width."""
        raise NotImplementedError

    def put(self, values: Array) -> Any:
        """Copy a NumPy array to the device."""
        raise NotImplementedError

    def get(self, values: Any) -> Array:
        """Copy a device array to the host."""
        raise NotImplementedError

    def active(self) -> AbstractContextManager[object]:
        """Return the context in which all work on the device must be done."""
        raise NotImplementedError

    def fetch(self, arrays: Sequence[Any]) -> list[Array]:
        """Copy several device arrays to the host in one transfer, as float64 or else int64."""
        xp = self.xp
        float_type, int_type = ("float64", "int64") if self.has_float64 else ("float32", "int32")
        are_float = [xp.isdtype(array.dtype, "real floating") for array in arrays]
        # Everything travels as int64, with floats as their bits, so that no value is rounded.
        encoded = []
        for array, is_float in zip(arrays, are_float, strict=True):
            flat = xp.reshape(array, (-1,))
            if is_float:
                flat = xp.astype(flat, getattr(xp, float_type)).view(getattr(xp, int_type))
            encoded.append(xp.astype(flat, xp.int64, copy=False))
        ends = np.cumsum([flat.shape[0] for flat in encoded])
        parts = np.split(self.get(xp.concat(encoded)), ends[:-1])
        fetched = []
        for part, array, is_float in zip(parts, arrays, are_float, strict=True):
            if is_float:
                values = part.astype(int_type).view(float_type).astype(np.float64)
            else:
                values = part.astype(np.int64)
            fetched.append(values.reshape(array.shape))
        return fetched


class Source:
    """A tensor from any framework or file. A subclass sets the attributes and defines `read`."""

    shape: Shape
    dtype: DType  # the dtype of the arrays that `read` returns
    device: str | None = None  # None for the host
    strides: tuple[float, ...] | None = None  # in elements, if the tensor has any
    storage: str | None = None  # a special form of storage, such as "sparse" or "Q4_K"
    chunks: Shape | None = None  # the shape of its chunks, if it is stored in chunks
    dims: tuple[str | None, ...] | None = None  # the names of its axes
    ticks: Mapping[int | str, Any] = {}  # coordinate labels, by axis or else by their own name
    rounding: Source | None = None  # if it is quantised: a bound on each element's error
    unread: Mapping[str, str] = {}  # the other contents of its file: name -> why not read
    text_origin: TextOrigin | None = None  # if it was read from text
    thread_safe = False  # whether reads from several threads are safe and useful
    random_access = False  # whether `take` costs only the elements taken
    requires_grad = False
    may_be_masked = True  # False if `read` never returns a masked array
    is_lazy = False  # whether reading it means computing it, or fetching it from a file
    portable = False  # whether it is cheap to pickle and can be read in another process

    def read(self, region: Region) -> Array:
        """Return the elements of a region in native byte order, perhaps as a masked array."""
        raise NotImplementedError

    def read_whole(self) -> Array:
        return self.read(nditer.full_region(self.shape))

    def read_many(self, regions: Sequence[Region]) -> list[Array]:
        """Read several regions. A subclass overrides this if one trip is cheaper than several."""
        return [self.read(region) for region in regions]

    def take(self, flat: Array) -> Array:
        """Return the elements at a 1-D array of flat row-major positions. The rank must be over 0.

        The positions are grouped by block, and the bounding box of each group is read once.
        """
        coordinates = nditer.unravel_all(flat, self.shape)
        block = nditer.block_shape(self.shape, _TAKE_BLOCK, [self.order], self.chunks)
        groups = _group_by_block(coordinates, self.shape, block) if flat.size else []
        taken = np.empty(flat.shape, self.dtype)
        batch_size = max(1, _TAKE_BATCH // math.prod(block))
        for start in range(0, len(groups), batch_size):
            batch = groups[start : start + batch_size]
            indices = [[along[group] for along in coordinates] for group in batch]
            boxes = self.read_many([_bounding_box(index) for index in indices])
            for group, index, box in zip(batch, indices, boxes, strict=True):
                offsets = nditer.ravel_all([along - along.min() for along in index], box.shape)
                taken[group] = np.asarray(box).reshape(-1)[offsets]
        return taken

    def entries(self) -> tuple[Array, Array] | None:
        """Return a sparse tensor's ascending flat positions and their values; None if dense."""
        return None

    def native_slice(self, region: Region) -> Source | None:
        """Return a region as the framework's own view, if it has one. See `views.slice_source`."""
        return None

    def get_address(self) -> int | None:
        """Return the address of the first element on `device`, if `strides` locate the others."""
        return None

    def split_columns(self) -> Mapping[Hashable, Source] | None:
        """Return a source for each column, if this is a data frame whose columns differ in type."""
        return None

    def with_values(self, role: str = "the tensor") -> Source:
        """Return a source for reading all of this tensor, or raise if it has no values.

        `role` is what the error calls the tensor.
        """
        return self

    def run_remotely(
        self, sources: Sequence[Source], job: Job[Partial], merge: Merge[Partial]
    ) -> Partial | None:
        """Run a whole pass where the data lives, or return None to have it run here."""
        return None

    def on_device(self) -> Device | None:
        """If it is a dense tensor off the host: the way to work on it there."""
        return None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype_name(self) -> str:
        return info(self.dtype).name

    @property
    def nbytes(self) -> int:
        """The number of bytes that the values take where they are stored."""
        return self.size * self.dtype.itemsize

    @property
    def read_unit(self) -> Shape | None:
        """The shape of the smallest block that can be read without decoding more, if any."""
        return self.chunks

    @property
    def order(self) -> tuple[int, ...]:
        """The axes, from the slowest to read along to the fastest."""
        strides: Any = self.strides
        return nditer.memory_order(strides) if strides else tuple(range(len(self.shape)))


def _group_by_block(coordinates: Sequence[Array], shape: Shape, block: Shape) -> list[Array]:
    """Group elements by the block that holds them. A group lists indices into the coordinates."""
    in_grid = [along // length for along, length in zip(coordinates, block, strict=True)]
    block_numbers = nditer.ravel_all(in_grid, nditer.grid_shape(shape, block))
    order = np.argsort(block_numbers, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(block_numbers[order])) + 1)


def _bounding_box(coordinates: Sequence[Array]) -> Region:
    return tuple(slice(int(along.min()), int(along.max()) + 1) for along in coordinates)


class ArraySource(Source):
    """A NumPy array, or another framework's tensor that is viewed as one at no cost."""

    thread_safe = True
    random_access = True

    def __init__(self, array: Array, storage: str | None = None) -> None:
        self.array = np.asarray(array)  # This drops subclasses: np.matrix would stay 2-D.
        self.shape = self.array.shape
        self.dtype = native_dtype(self.array.dtype)
        self.storage = storage
        self.mask = None if type(array) is np.ndarray else _get_mask(array)
        self.may_be_masked = self.mask is not None
        # A field of a structured array can have a stride that is not a whole number of elements.
        itemsize = self.dtype.itemsize or 1
        self.strides = tuple(
            [
                step / itemsize if step % itemsize else step // itemsize
                for step in self.array.strides
            ]
        )
        if isinstance(array, PrintedArray):
            self.text_origin = array.text_origin

    def read(self, region: Region) -> Array:
        values = to_native_order(nditer.view_region(self.array, region))
        return (
            values
            if self.mask is None
            else apply_mask(values, nditer.view_region(self.mask, region))
        )

    def native_slice(self, region: Region) -> Source | None:
        if self.mask is not None:
            return None
        part = ArraySource(nditer.view_region(self.array, region))
        part.text_origin = self.text_origin
        return part

    def take(self, flat: Array) -> Array:
        if self.array.flags.c_contiguous:
            return to_native_order(self.array.reshape(-1)[flat])
        squeezed = self.array.squeeze()  # NumPy takes at most 63 index arrays.
        return to_native_order(squeezed[tuple(nditer.unravel_all(flat, squeezed.shape))])


def _get_mask(array: Any) -> Array | None:
    """Return the mask of a masked array, without importing `numpy.ma`, which is slow to load."""
    # The class is asked, because a record array may have a field named "mask".
    mask = array.mask if hasattr(type(array), "mask") else None
    if not isinstance(mask, np.ndarray | np.generic) or mask is np.False_:
        return None
    return np.broadcast_to(mask, np.shape(array))


class SlicedSource(Source):
    """A lazy array, such as an HDF5 dataset. `fetch(region)` returns the values of a region."""

    is_lazy = True

    def __init__(
        self,
        shape: Shape,
        dtype: DType,
        fetch: Callable[[Region], Any],
        chunks: Shape | None = None,
    ) -> None:
        self.shape, self.dtype = tuple(map(int, shape)), native_dtype(dtype)
        self._fetch, self.chunks = fetch, chunks

    def read(self, region: Region) -> Array:
        return to_native_order(np.asanyarray(self._fetch(region)))


class Absent(Source):
    """A tensor that has a shape and a type but no readable values, for the given `reason`.

    If `recover` is given, `with_values` calls it to get a readable source at some cost.
    """

    def __init__(
        self,
        shape: Sequence[Any] | None,
        dtype: DType | str,
        reason: str,
        *,
        device: str | None = None,
        recover: Callable[[], Source] | None = None,
    ) -> None:
        # Unlike `shape`, this may be unknown or hold symbolic lengths.
        self.described_shape = None if shape is None else tuple(shape)
        self.shape = tuple(n if isinstance(n, int) else 0 for n in shape or ())
        self.dtype = np.dtype("V0") if isinstance(dtype, str) else dtype
        self._dtype_name = dtype if isinstance(dtype, str) else info(dtype).name
        self.reason = reason
        self.device = device
        self._recover = recover

    @property
    def size(self) -> int:
        return 0 if self.described_shape is None else super().size

    @property
    def dtype_name(self) -> str:
        return self._dtype_name

    def read(self, region: Region) -> Array:
        raise NoDataError(f"the tensor has no values: {self.reason}")

    def with_values(self, role: str = "the tensor") -> Source:
        if self._recover is None:
            raise NoDataError(f"{role} has no values: {self.reason}")
        return self._recover()


def apply_mask(values: Array, mask: Array) -> Array:
    """Return a masked array, in which the elements where `mask` is true are hidden."""
    return np.ma.MaskedArray(values, mask)


def split_mask(values: Array) -> tuple[Array, Array | None]:
    """Return the plain data of an array, and its mask, or None if no element is masked."""
    if type(values) is np.ndarray:
        return values, None
    mask: Any = np.ma.getmaskarray(values)
    if mask.dtype.names:  # A record is hidden if any of its fields is.
        mask = np.ascontiguousarray(mask).view(bool).reshape(*mask.shape, mask.itemsize).any(-1)
    return np.asarray(values), mask if mask.any() else None
