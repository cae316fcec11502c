"""The counts, range and sums of a tensor, block by block."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorprint import dtypes, nditer
from tensorprint.dtypes import Array
from tensorprint.nditer import Region, Shape
from tensorprint.scratch import scratch
from tensorprint.sources import devices, map_reduce
from tensorprint.sources.base import Device, Job, Source, split_mask
from tensorprint.summary.moments import Effort, Moments, moments, nearest_float

HISTOGRAM_BINS = 10
_SAMPLE_SIZE = 2**16


class PartialStats(NamedTuple):
    """Of some elements. The range and the sums are over the finite ones."""

    finite: int = 0
    zeros: int = 0
    nans: int = 0
    infs: int = 0
    masked: int = 0
    low: Any = None  # Of complex numbers, the range is that of their magnitudes.
    high: Any = None
    first_nonfinite: int | None = None  # a row-major position
    sums: tuple[Moments, ...] = ()  # of the real parts and, if there are any, the imaginary
    sample: tuple[Array, ...] = ()

    @property
    def mean(self) -> Any:
        parts = [each.mean(self.finite) for each in self.sums]
        return complex(*parts) if len(parts) == 2 else parts[0] if parts else None

    @property
    def std(self) -> Any:
        if not self.sums:
            return None
        variances = [each.variance(self.finite) for each in self.sums]
        return nearest_float(sum(variances[1:], variances[0]), root=True)

    def histogram(self) -> tuple[int, ...]:
        """Counts in equal bins from `low` to `high`, scaled up if they come from a sample."""
        if not self.finite:
            return ()
        counts = np.zeros(HISTOGRAM_BINS)
        if self.low == self.high:
            counts[HISTOGRAM_BINS // 2] = 1
        elif self.sample:
            sample = np.concatenate(self.sample)
            wide: Any = np.float64 if sample.itemsize < 8 else np.longdouble
            low, high = wide(self.low) / 2, wide(self.high) / 2
            with np.errstate(all="ignore"):
                share = (sample.astype(wide) / 2 - low) / (high - low)
                bins = np.clip(np.nan_to_num(share * HISTOGRAM_BINS), 0, HISTOGRAM_BINS - 1)
            counts += np.bincount(bins.astype(np.intp), minlength=HISTOGRAM_BINS)
        scaled = [round(float(n) * self.finite / max(counts.sum(), 1)) for n in counts]
        if self.low != self.high:  # A sample can miss the ends, which are known to be there.
            scaled[0], scaled[-1] = max(scaled[0], 1), max(scaled[-1], 1)
        return tuple(scaled)


def merge(parts: Sequence[PartialStats]) -> PartialStats:
    parts = [part for part in parts if part.finite or part.nans or part.infs or part.masked]
    if len(parts) == 1:
        return parts[0]
    with_values = [part for part in parts if part.finite]
    return PartialStats(
        finite=sum(part.finite for part in parts),
        zeros=sum(part.zeros for part in parts),
        nans=sum(part.nans for part in parts),
        infs=sum(part.infs for part in parts),
        masked=sum(part.masked for part in parts),
        low=min((part.low for part in with_values), default=None),
        high=max((part.high for part in with_values), default=None),
        first_nonfinite=min(
            (p.first_nonfinite for p in parts if p.first_nonfinite is not None), default=None
        ),
        sums=tuple(map(Moments.merged, zip(*(part.sums for part in with_values), strict=False))),
        sample=tuple(each for part in parts for each in part.sample),
    )


def block_statistics(
    wide: Array,
    mask: Array | None,
    block: map_reduce.Block,
    shape: Shape,
    *,
    effort: Effort = "full",
    sample_rate: float = 0,
) -> PartialStats:
    """Of one flat block of widened values."""
    hidden = 0 if mask is None else int(np.count_nonzero(mask))
    if wide.dtype.kind not in "biufc":
        return PartialStats(masked=hidden)
    if wide.dtype.kind == "b":
        wide = wide.astype(np.uint8)
    found = PartialStats(masked=hidden)
    low: Any
    high: Any
    low, high = (wide.min(), wide.max()) if wide.dtype.kind != "c" else (np.nan, np.nan)
    if hidden or not (np.isfinite(low) and np.isfinite(high)):
        visible = np.ones(wide.shape, bool) if mask is None else ~mask
        finite = np.isfinite(wide)
        if (nonfinite := np.flatnonzero(~finite & visible)).size:
            nans, first = int(np.isnan(wide[nonfinite]).sum()), block.earliest(nonfinite, shape)
            found = found._replace(nans=nans, infs=nonfinite.size - nans, first_nonfinite=first)
        wide = wide[finite & visible]
        if not wide.size:
            return found
        low = high = None
    parts, sizes = [wide], wide
    if wide.dtype.kind == "c":
        parts = [wide.real, wide.imag]
        sizes = np.abs(wide.astype(np.result_type(wide.dtype, np.complex128)))
        if np.isinf(sizes.max()):  # Finite parts can have a magnitude beyond float64.
            sizes = np.abs(wide.astype(np.clongdouble))
    low, high = (
        (sizes.min().item(), sizes.max().item()) if low is None else (low.item(), high.item())
    )
    ranges = [(low, high)] if len(parts) == 1 else [(p.min().item(), p.max().item()) for p in parts]
    return found._replace(
        finite=wide.size,
        zeros=int(np.count_nonzero(np.equal(wide, 0, out=scratch("flags", wide.size, bool))))
        if low <= 0 <= high
        else 0,
        low=low,
        high=high,
        sums=tuple(moments(part, *ends, effort) for part, ends in zip(parts, ranges, strict=True)),
        sample=(_sample(sizes, sample_rate),) if sample_rate else (),
    )


def patched(found: PartialStats, size: int, old: Array, new: Array) -> PartialStats | None:
    """The rough statistics of a block once a few values are replaced; None if it takes a new look."""
    if found.finite != size:
        return None
    if not old.size:
        return found
    if old.dtype.kind not in "iuf" or not np.isfinite(new).all():
        return None
    ends = [(each.min().item(), each.max().item()) for each in (old, new)]
    (old_low, old_high), (new_low, new_high) = ends
    if old_low == found.low < new_low or old_high == found.high > new_high:
        return None  # An end of the range may have gone.
    removed, added = (
        moments(each, *end, "rough") for each, end in zip((old, new), ends, strict=True)
    )
    return found._replace(
        zeros=found.zeros + int(np.count_nonzero(old)) - int(np.count_nonzero(new)),
        low=min(found.low, new_low),
        high=max(found.high, new_high),
        sums=(Moments.merged([found.sums[0], added, removed._replace(total=-removed.total)]),),
    )


def _sample(values: Array, rate: float) -> Array:
    if rate >= 1:
        return values.copy()
    return values[_sample_positions(values.size, max(1, round(values.size * rate)))]


_sample_positions = functools.lru_cache(8)(nditer.scattered)  # Most blocks are of one size.


def _task_statistics(
    shape: Shape, sample_rate: float, effort: Effort, region: Region, arrays: Sequence[Array]
) -> PartialStats:
    data, mask = split_mask(arrays[0])
    parts = [
        block_statistics(
            dtypes.widen(flat[0], "actual"),
            None if mask is None else flat[1],
            block,
            shape,
            effort=effort,
            sample_rate=sample_rate,
        )
        for block, flat in map_reduce.flat_blocks(
            region, [data] if mask is None else [data, mask], 2
        )
    ]
    return merge(parts)


def statistics(source: Source, effort: Effort = "full") -> PartialStats:
    """Of all of a source, wherever it lives."""
    return settled(source, _statistics(source, effort))


def settled(source: Source, found: PartialStats) -> PartialStats:
    """`found`, unless its blocks' sums cancel down to their rounding: that takes another pass."""
    if all(each.is_settled for each in found.sums):
        return found
    if device := devices.device_for([source]):
        from tensorprint.summary.on_device import exact_total

        if (total := exact_total(device, source)) is not None:
            return found._replace(sums=(Moments(total, found.sums[0].squares),))
    return _statistics(source, "exact")


def _on_device(device: Device, source: Source, job: Job[PartialStats]) -> PartialStats:
    from tensorprint.summary.on_device import BlockFigures

    found = map_reduce.on_device(
        device,
        [source],
        lambda region, blocks: BlockFigures.of(device.xp, blocks[0].real()),
        lambda region, figures: BlockFigures(*figures).statistics(source, region, device),
        job,
        merge,
    )
    sample = dtypes.widen(source.take(nditer.scattered(source.size, _SAMPLE_SIZE)))
    return found._replace(sample=(sample[np.isfinite(sample)],))


def _statistics(source: Source, effort: Effort) -> PartialStats:
    sample_rate = _SAMPLE_SIZE / max(source.size, 1)
    if (entries := source.entries()) is None:
        job = functools.partial(_task_statistics, source.shape, sample_rate, effort)
        device = None if effort == "exact" else devices.device_for([source])
        return (
            map_reduce.run([source], job, merge)
            if device is None
            else _on_device(device, source, job)
        )
    positions, values = entries
    with np.errstate(all="ignore"):
        stored = _task_statistics(
            values.shape, sample_rate, effort, nditer.whole(values.shape), [values]
        )
    if stored.first_nonfinite is not None:
        stored = stored._replace(first_nonfinite=int(positions[stored.first_nonfinite]))
    implied, described = source.size - values.size, dtypes.info(source.dtype)
    zero = 0 if described.kind in ("int", "bool") else 0.0
    sums = (Moments(),) * (2 if described.kind == "complex" else 1)
    sample = (np.zeros(round(implied * min(sample_rate, 1))),)
    return merge(
        [stored, PartialStats(implied, implied, low=zero, high=zero, sums=sums, sample=sample)]
    )
