"""Reducing tensors on the device that holds them, against the array API standard.

Blocks travel as the integers that hold their bits, since devices have no arithmetic on fp8 and few
operations on unsigned types. The results of all blocks are copied to the host together.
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
from tensorprint.nditer import Region
from tensorprint.sources.base import Device, Source

BLOCK_SIZE = 2**21  # elements: a dozen float64 temporaries of this size are 200 MB
# A smaller tensor is copied to the host in less time than its reductions take to launch.
LEAST_BYTES = 2**14
# Within this many binades of float64's subnormals, the difference of two values may be subnormal.
_FLOAT64_LOW_BINADES = 64


class DeviceBlock:
    """A region of one source, on a device. A source that lives elsewhere is copied there."""

    def __init__(self, device: Device, source: Source, region: Region) -> None:
        self._device, self._dtype = device, source.dtype
        self.type = dtypes.info(source.dtype)
        own_device = source.on_device()
        if own_device is not None and own_device.place == device.place:
            self.codes = own_device.codes(region)
        else:
            values = np.array(source.read(region), order="C")
            self.codes = device.put(values.view(f"i{values.itemsize}"))

    def widened(self) -> Any:
        """Return the exact values: floats as float32 or float64, and integers as a signed type."""
        xp, codes, name = self._device.xp, self.codes, self.type.name
        is_float = self.type.kind == "float"
        if self._dtype.itemsize == 1 and name not in ("bool", "int8"):
            values = dtypes.widen(np.arange(256, dtype=np.uint8).view(self._dtype))
            table = self._device.put(values if is_float else values.astype(np.int16))
            indices = xp.reshape(xp.astype(codes, xp.int32) & 255, (-1,))
            return xp.reshape(xp.take(table, indices), codes.shape)
        if name == "bfloat16":
            return (xp.astype(codes, xp.int32) << 16).view(xp.float32)
        if is_float:
            wide = getattr(xp, self.type.wide.name)
            return xp.astype(codes.view(getattr(xp, name)), wide, copy=False)
        if name in ("uint16", "uint32"):
            return xp.astype(codes, xp.int64) & (2**self.type.bits - 1)
        return codes

    def as_floats(self) -> Any:
        """Return the values in the widest float type that the device has."""
        xp = self._device.xp
        return xp.astype(self.widened(), xp.float64 if self._device.has_float64 else xp.float32)

    def is_inexact(self) -> Any:
        """Return whether `as_floats` would round a long integer, or flush a subnormal to zero."""
        xp, codes, fmt = self._device.xp, self.codes, self.type.format
        mantissa_digits = 53 if self._device.has_float64 else 24
        if fmt is None and self.type.bits > mantissa_digits:
            limit = 2 ** (mantissa_digits - 1)  # Half the range, so that a difference is exact too.
            lowest = 0 if self.type.wide.kind == "u" else -limit
            return xp.any((codes >= limit) | (codes < lowest))
        if fmt is None or self._device.keeps_subnormals or fmt.min_exponent > -126:
            return xp.zeros((), dtype=xp.bool, device=self._device.place)
        if not fmt.signed:
            return xp.any(codes == 0)  # e8m0's lowest code is below float32's normal range.
        magnitudes = codes & (2 ** (fmt.bits - 1) - 1)
        binades = _FLOAT64_LOW_BINADES if fmt.bits == 64 else 1
        return xp.any((magnitudes > 0) & (magnitudes < binades * 2**fmt.mantissa_bits))


def device_for(sources: Sequence[Source]) -> Device | None:
    """Return the device on which a pass over these tensors should run, or None for the host."""
    device = next(filter(None, (source.on_device() for source in sources)), None)
    if device is None or not sources[0].shape:
        return None
    if max(source.nbytes for source in sources) <= LEAST_BYTES:
        return None
    return device if all(_can_hold(device, source) for source in sources) else None


def _can_hold(device: Device, source: Source) -> bool:
    """Return whether a tensor is of real numbers that the device has a type for, with no mask."""
    kind = dtypes.info(source.dtype).kind
    widest = 4 if kind == "float" and not device.has_float64 else 8
    if kind not in ("bool", "int", "float") or source.dtype.itemsize > widest:
        return False
    return source.on_device() is not None or not source.may_be_masked


def regions_of(sources: Sequence[Source]) -> list[Region]:
    """Return the regions of the blocks that a pass on a device visits."""
    shape = sources[0].shape
    block_shape = nditer.block_shape(shape, BLOCK_SIZE, [source.order for source in sources])
    return list(nditer.blocks(shape, block_shape))


def reduce_blocks(
    device: Device,
    sources: Sequence[Source],
    regions: Iterable[Region],
    reduction: Callable[[Region, list[DeviceBlock]], Sequence[Any]],
) -> list[list[Array] | None]:
    """Run `reduction` on each region, and fetch the small arrays that it returns in one copy.

    The result for a region is None if the device cannot hold its values exactly.
    """
    with device.active():
        launched = []
        for region in regions:
            blocks = [DeviceBlock(device, source, region) for source in sources]
            is_inexact = functools.reduce(operator.or_, (block.is_inexact() for block in blocks))
            launched.append([is_inexact, *reduction(region, blocks)])
        arrays = [array for block_arrays in launched for array in block_arrays]
        fetched = iter(device.fetch(arrays) if arrays else ())
    results: list[list[Array] | None] = []
    for block_arrays in launched:
        is_inexact, *result = itertools.islice(fetched, len(block_arrays))
        results.append(None if is_inexact else result)
    return results


def first_true(xp: Any, flags: Any) -> Any:
    """Return the row-major offset of the first true flag, or 0 if there is none."""
    if xp is not np:
        flags = xp.astype(flags, xp.uint8)  # torch has no argmax of bools.
    return xp.argmax(xp.reshape(flags, (-1,)))
