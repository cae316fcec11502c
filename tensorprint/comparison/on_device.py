"""The measuring pass on a device with float64, where each step rounds just as it does on the host."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorprint import dtypes, nditer
from tensorprint.comparison import locations, ulp
from tensorprint.comparison.comparators import Comparator, WithinTolerance
from tensorprint.comparison.locations import Locations, Points
from tensorprint.comparison.measure import DiffStats, Worst, merge
from tensorprint.comparison.norms import Norms
from tensorprint.comparison.tolerance import ToleranceFormula
from tensorprint.dtypes import Array
from tensorprint.nditer import Region
from tensorprint.sources import devices, map_reduce
from tensorprint.sources.base import Device, Job, Source
from tensorprint.sources.devices import DeviceBlock, first_true, position
from tensorprint.summary.block_reduce import box_ends, counted
from tensorprint.summary.grid import Grid
from tensorprint.summary.moments import exact
from tensorprint.summary.on_device import BlockFigures

_LEAST_ERROR = 1e-140  # The square of a smaller one would underflow.
_MOST_ULPS = 2**53  # Past this, a distance is not exact as a float, and may wrap as an integer.


class DevicePair:
    """`BlockDiff` for two blocks on a device. Where either is not finite, both count as 0."""

    def __init__(self, xp: Any, blocks: Sequence[DeviceBlock], judge: Comparator) -> None:
        self.xp, self._format = xp, blocks[0].type.format
        a, e = (block.real() for block in blocks)
        self.is_finite = xp.isfinite(a) & xp.isfinite(e)
        are_same_bits = judge.strictness == "bitwise"
        if are_same_bits:
            unlike = blocks[0].codes != blocks[1].codes
        else:
            unlike = (a != e) & ~judge.accepts_nan(xp.isnan(a), xp.isnan(e))
        self.hard = unlike & ~self.is_finite
        self.a, self.e = (xp.where(self.is_finite, side, 0.0) for side in (a, e))
        del a, e
        self.error = xp.abs(self.a - self.e)
        self.excess = judge.excess_on_device(self)
        self.soft = unlike & self.is_finite if are_same_bits else self.excess > 0

    @functools.cached_property
    def ulps(self) -> Any:
        """Negative where it has wrapped."""
        xp = self.xp
        if self._format is None:
            return xp.astype(xp.ceil(self.error), xp.int64)
        left, right = (ulp.ranks_of_float64(xp, side, self._format) for side in (self.a, self.e))
        return xp.maximum(left, right) - xp.minimum(left, right)

    def norms(self) -> Any:
        pairs = ((self.a, self.a), (self.e, self.e), (self.error, self.error), (self.a, self.e))
        return self.xp.stack([self.xp.sum(left * right) for left, right in pairs])


def device_to_measure_on(sources: Sequence[Source], judge: Comparator) -> Device | None:
    device = devices.device_for(sources) if judge.runs_on_device else None
    types = [dtypes.info(source.dtype) for source in sources]
    # The host takes a longer float for a 64-bit integer against a float.
    is_long = any(each.kind == "int" and each.bits == 64 for each in types) and any(
        each.format for each in types
    )
    is_unlike = judge.strictness == "bitwise" and sources[0].dtype != sources[1].dtype
    return device if device and device.has_float64 and not (is_long or is_unlike) else None


class _Found(NamedTuple):
    """Of one block, after the figures of its two sides."""

    counts: Any  # of the finite pairs, the mismatches and the hard ones
    offsets: Any  # of the first hard one, and of the worst finite one
    errors: Any  # the worst one's excess and error; the largest absolute and relative errors
    ulps: Any  # the largest, with its top bit flipped so that it orders as unsigned
    norms: Any


class DeviceMeasure:
    def __init__(self, device: Device, sources: Sequence[Source], judge: Comparator) -> None:
        self._device, self._xp, self._sources, self._judge = device, device.xp, sources, judge
        self._shape = sources[0].shape
        self._failing: list[tuple[Region, int]] = []  # the blocks with mismatches, and how many

    def figures(self, job: Job[DiffStats]) -> DiffStats:
        """All but the places of the mismatches on the device. `job` takes the blocks that it cannot."""
        return map_reduce.on_device(
            self._device, self._sources, self._reduction, self._gathered, job, merge
        )

    def located(self, found: DiffStats, grid: Grid) -> DiffStats:
        """A second pass, over the blocks with mismatches, now that their share of the sample is known."""
        if not self._failing:
            return found
        rate = min(1.0, locations.SAMPLE_SIZE / found.mismatches)
        ranks = {
            repr(region): np.concatenate(
                [
                    np.arange(min(count, locations.LISTED)),
                    nditer.scattered(count, math.ceil(count * rate)),
                ]
            )
            for region, count in self._failing
        }

        def reduction(region: Region, blocks: list[DeviceBlock]) -> list[Any]:
            xp, pair = self._xp, DevicePair(self._xp, blocks, self._judge)
            bad, hard = pair.soft | pair.hard, pair.hard
            del pair
            passed = xp.cumulative_sum(xp.reshape(xp.astype(bad, xp.int32), (-1,)), dtype=xp.int32)
            offsets = xp.searchsorted(
                passed, self._device.put(ranks[repr(region)].astype(np.int32) + 1)
            )
            counts = [
                counted(xp, flags, region, grid.cell)
                for flags in (bad, hard)[: 1 + bool(found.hard)]
            ]
            return [offsets, xp.stack(box_ends(xp, bad)[0]), *counts]

        results = devices.reduce_blocks(
            self._device, self._sources, [region for region, _ in self._failing], reduction
        )
        counts, boxes, firsts, chosen = np.zeros((2, *grid.shape), np.int64), [], [], []
        for (region, count), result in zip(self._failing, results, strict=True):
            assert result is not None  # The first pass found these blocks exact.
            offsets, ends, *cells = result
            origin, listed = [part.start for part in region], min(count, locations.LISTED)
            inside = nditer.unravel_all(offsets, nditer.region_shape(region))
            flat = nditer.ravel_all(
                [c + n for c, n in zip(inside, origin, strict=True)], self._shape
            )
            firsts += flat[:listed].tolist()
            chosen.append(flat[listed:])
            boxes += list(ends.reshape(-1, 2).T + origin)
            for target, each in zip(counts, cells, strict=False):
                grid.add(target, region, each, self._shape)
        flat = np.concatenate(chosen)
        earliest = tuple(sorted(firsts)[: locations.LISTED])
        own = Locations(
            counts[0], counts[1], np.min(boxes, axis=0), np.max(boxes, axis=0), earliest,
            self.points(flat), np.random.default_rng(0).random(flat.size) * rate, rate,
        )  # fmt: skip
        return found._replace(
            locations=own if found.locations is None else locations.merge([own, found.locations])
        )

    def points(self, flat: Array) -> Points:
        return Points(flat, tuple(source.take(flat) for source in self._sources))

    def _reduction(self, region: Region, blocks: list[DeviceBlock]) -> list[Any]:
        xp = self._xp
        sides = [each for block in blocks for each in BlockFigures.of(xp, block.real())]
        pair = DevicePair(xp, blocks, self._judge)
        excess = xp.max(xp.where(pair.soft, pair.excess, -math.inf))
        tied = xp.where(pair.soft & (pair.excess == excess), pair.error, -1.0)
        worst = xp.max(tied), xp.argmax(xp.reshape(tied, (-1,)))
        del tied, pair.excess
        relative = xp.max(xp.where(pair.error > 0, pair.error / xp.abs(pair.e), 0.0))
        found = _Found(
            xp.stack([xp.count_nonzero(flags) for flags in (pair.is_finite, pair.soft, pair.hard)]),
            xp.stack([first_true(xp, pair.hard), worst[1]]),
            xp.stack([excess, worst[0], xp.max(pair.error), relative]),
            xp.max(pair.ulps ^ -(2**63)),
            pair.norms(),
        )
        return [*sides, *found]

    def _gathered(self, region: Region, arrays: Sequence[Array]) -> DiffStats | None:
        each = len(BlockFigures._fields)
        actual, expected = (
            BlockFigures(*arrays[nth * each : (nth + 1) * each]).statistics(
                source, region, self._device
            )
            for nth, source in enumerate(self._sources)
        )
        found = _Found(*arrays[2 * each :])
        (finite, soft, hard), (excess, error, largest, relative) = (
            found.counts.tolist(),
            found.errors.tolist(),
        )
        ulps = int(found.ulps) + 2**63
        is_by_ulps = self._judge.strictness == "close" and not self._judge.is_just_sure
        if (
            actual is None
            or expected is None
            or (is_by_ulps and ulps >= _MOST_ULPS)
            or 0 < largest < _LEAST_ERROR
        ):
            return None
        number = float if any(dtypes.info(source.dtype).format for source in self._sources) else int
        first_hard, worst = (position(offset, region, self._shape) for offset in found.offsets)
        self._failing += [(region, soft + hard)] * bool(soft + hard)
        return DiffStats(
            actual, expected, soft + hard, hard, first_hard if hard else None,
            Worst(excess, number(error), -worst) if soft else None,
            number(largest), relative, ulps, Norms(finite, *map(exact, found.norms.tolist())),
        )  # fmt: skip


def norms_on_device(device: Device, sources: Sequence[Source], job: Job[Norms]) -> Norms:
    def on_host(region: Region, arrays: Sequence[Array]) -> DiffStats:
        return DiffStats(norms=job(region, arrays))

    return (
        DeviceMeasure(device, sources, WithinTolerance("", True, ToleranceFormula(0, 0)))
        .figures(on_host)
        .norms
    )
