"""The statistics of a block, reduced on its device."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from tensorprint import dtypes, nditer
from tensorprint.nditer import Region
from tensorprint.sources import devices
from tensorprint.sources.base import Device, Source
from tensorprint.sources.devices import DeviceBlock, first_true, position
from tensorprint.summary.moments import exact, summed
from tensorprint.summary.statistics import PartialStats

# Each takes 30 bits off every value: enough for float32 values up to 10^28 apart.
_EXACT_ROUNDS = 4


class BlockFigures(NamedTuple):
    """Arrays of rank 0: on the device, and then fetched."""

    finite: Any
    zeros: Any
    nans: Any
    first_nonfinite: Any
    low: Any
    high: Any
    pivot: Any
    total: Any
    squares: Any

    @classmethod
    def of(cls, xp: Any, values: Any) -> BlockFigures:
        is_finite = xp.isfinite(values)
        low, high = (
            xp.min(xp.where(is_finite, values, math.inf)),
            xp.max(xp.where(is_finite, values, -math.inf)),
        )
        # Far from zero, the squares would drown the spread.
        is_far = xp.isfinite(low) & (
            ((low > 0) & (high / 2 < low)) | ((high < 0) & (low / 2 > high))
        )
        pivot = xp.where(is_far, low, 0.0)
        spread = xp.where(is_finite, values - pivot, 0.0)
        finite, zeros, nans = map(xp.count_nonzero, (is_finite, values == 0, xp.isnan(values)))
        return cls(
            finite,
            zeros,
            nans,
            first_true(xp, ~is_finite),
            low,
            high,
            pivot,
            xp.sum(spread),
            xp.sum(spread * spread),
        )

    def statistics(self, source: Source, region: Region, device: Device) -> PartialStats | None:
        """None if the squares have left the range of the device's floats."""
        finite, size = int(self.finite), math.prod(nditer.region_shape(region))
        first = None if finite == size else position(self.first_nonfinite, region, source.shape)
        found = PartialStats(
            finite,
            int(self.zeros),
            int(self.nans),
            size - finite - int(self.nans),
            first_nonfinite=first,
        )
        if not finite:
            return found
        fmt = dtypes.FLOAT_FORMATS["float64" if device.has_float64 else "float32"]
        low, high, pivot = float(self.low), float(self.high), float(self.pivot)
        reach, limit = max(abs(low - pivot), abs(high - pivot)), fmt.largest**0.4
        if max(-low, high) > limit or 0 < reach < 1 / limit or 0 < max(-low, high) < 1 / limit:
            return None
        sums = summed(float(self.total), finite, reach, fmt.epsilon)._replace(
            squares=exact(float(self.squares))
        )
        number = float if dtypes.info(source.dtype).format else int
        if number is int and reach * finite * fmt.epsilon < 1:
            sums = sums._replace(doubt=Fraction(0))
        return found._replace(low=number(low), high=number(high), sums=(sums.moved(pivot, finite),))


def exact_total(device: Device, source: Source) -> Fraction | None:
    """Of the finite values: their leading bits sum with no rounding. None if some bits are left over."""
    xp = device.xp

    def reduction(region: Region, blocks: list[DeviceBlock]) -> list[Any]:
        values, totals = blocks[0].real(), []
        values = xp.where(xp.isfinite(values), values, 0.0)
        for _ in range(_EXACT_ROUNDS):
            binade = (xp.max(xp.abs(values))[None].view(xp.int64) & (0x7FF << 52)).view(xp.float64)
            grid = binade * (8.0 * devices.BLOCK_SIZE)
            leading = (values + grid) - grid
            values = values - leading
            totals.append(xp.sum(leading))
        return [xp.any(values != 0), xp.stack(totals)]

    found = (
        devices.reduce_blocks(device, [source], devices.regions_of([source]), reduction)
        if device.has_float64
        else [None]
    )
    totals = [each[1] for each in found if each is not None and not each[0]]
    return (
        sum(map(exact, np.concatenate(totals).tolist()), Fraction(0))
        if len(totals) == len(found)
        else None
    )
