"""Reducing tensors on the device that holds them, against the array API standard.

Blocks travel as the integers that hold their bits, since devices have no arithmetic on fp8 and few
operations on unsigned types. All that a pass needs of them crosses to the host in one copy.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tensorprint import dtypes, nditer
from tensorprint.dtypes import Array
from tensorprint.nditer import Region, Shape
from tensorprint.sources.base import Device, Source

BLOCK_SIZE = 2**21  # elements: a dozen float64 temporaries of this size are 200 MB
# A smaller tensor crosses whole in less time than its reductions take to launch.
LEAST_BYTES = 2**14


class DeviceBlock:
    """A region of one source, on a device."""

    def __init__(self, device: Device, source: Source, region: Region) -> None:
        self._device, self._xp, self.type, self._dtype = (
            device,
            device.xp,
            dtypes.info(source.dtype),
            source.dtype,
        )
        own = source.on_device()
        if own is not None and own.place == device.place:
            self.codes = own.codes(region)
        else:
            values = np.array(source.read(region), order="C")
            self.codes = device.put(values.view(f"i{values.itemsize}"))

    def widened(self) -> Any:
        """Exact: floats as float32 or float64, and integers as a signed type."""
        xp, codes, (name, kind, bits, wide, *_) = self._xp, self.codes, self.type
        if self._dtype.itemsize == 1 and kind != "bool" and name != "int8":
            table = dtypes.widen(np.arange(256, dtype=np.uint8).view(self._dtype))
            table = self._device.put(table if kind == "float" else table.astype(np.int16))
            return xp.reshape(
                xp.take(table, xp.reshape(xp.astype(codes, xp.int32) & 255, (-1,))), codes.shape
            )
        if name == "bfloat16":
            return (xp.astype(codes, xp.int32) << 16).view(xp.float32)
        if kind == "float":
            return xp.astype(codes.view(getattr(xp, name)), getattr(xp, wide.name), copy=False)
        return xp.astype(codes, xp.int64) & (2**bits - 1) if name in ("uint16", "uint32") else codes

    def real(self) -> Any:
        """In the widest float type that the device has."""
        return self._xp.astype(
            self.widened(), self._xp.float64 if self._device.has_float64 else self._xp.float32
        )

    def is_inexact(self) -> Any:
        """Whether `real` would change a value: an integer that is too long, or a subnormal that is flushed."""
        xp, codes, fmt = self._xp, self.codes, self.type.format
        digits = 53 if self._device.has_float64 else 24
        if fmt is None and self.type.bits > digits:
            is_unsigned = self.type.wide.kind == "u"
            # Half the range, so that a difference is exact too.
            return xp.any(
                (codes >= 2 ** (digits - 1))
                | (codes < (0 if is_unsigned else -(2 ** (digits - 1))))
            )
        if fmt is None or self._device.keeps_subnormals or fmt.min_exponent > -126:
            return xp.zeros((), dtype=xp.bool, device=self._device.place)
        if not fmt.signed:
            return xp.any(codes == 0)  # e8m0's lowest code is below float32's normal range.
        size = codes & (2 ** (fmt.bits - 1) - 1)
        # In float64, the difference of two values that are near the bottom is subnormal too.
        return xp.any((size > 0) & (size < (64 if fmt.bits == 64 else 1) * 2**fmt.mantissa_bits))


def device_for(sources: Sequence[Source]) -> Device | None:
    """Where a pass over these can run, if any lives off the host and all hold real numbers."""
    device = next(filter(None, (source.on_device() for source in sources)), None)
    if (
        device is None
        or max(source.nbytes for source in sources) <= LEAST_BYTES
        or not sources[0].shape
    ):
        return None
    widest = 8 if device.has_float64 else 4
    are_real = all(
        dtypes.info(s.dtype).kind in ("bool", "int", "float")
        and s.dtype.itemsize <= (widest if dtypes.info(s.dtype).format else 8)
        for s in sources
    )
    are_plain = all(s.on_device() or not s.may_be_masked for s in sources)
    return device if are_real and are_plain else None


def regions_of(sources: Sequence[Source]) -> list[Region]:
    shape = sources[0].shape
    return list(
        nditer.blocks(
            shape, nditer.block_shape(shape, BLOCK_SIZE, [source.order for source in sources])
        )
    )


def reduce_blocks(
    device: Device,
    sources: Sequence[Source],
    regions: Iterable[Region],
    reduction: Callable[[Region, list[DeviceBlock]], Sequence[Any]],
) -> list[list[Array] | None]:
    """For each region, the small arrays that `reduction` makes of it; None where its values would
    not be exact."""
    with device.active():
        results = []
        for region in regions:
            blocks = [DeviceBlock(device, source, region) for source in sources]
            is_inexact = functools.reduce(operator.or_, (block.is_inexact() for block in blocks))
            results.append([is_inexact, *reduction(region, blocks)])
        fetched = iter(
            device.fetch([each for result in results for each in result]) if results else ()
        )
    found = [list(itertools.islice(fetched, len(result))) for result in results]
    return [None if result[0] else result[1:] for result in found]


def first_true(xp: Any, flags: Any) -> Any:
    """The row-major offset; 0 if there is none. torch has no argmax of bools."""
    return xp.argmax(xp.reshape(flags if xp is np else xp.astype(flags, xp.uint8), (-1,)))


def position(offset: Any, region: Region, shape: Shape) -> int:
    """In the whole tensor, of a row-major offset into a region."""
    index = nditer.unravel(operator.index(offset), nditer.region_shape(region))
    return sum(
        (part.start + n) * step
        for part, n, step in zip(region, index, nditer.row_major_strides(shape), strict=True)
    )
