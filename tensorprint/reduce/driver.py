"""Closeness, comparison and statistics of whole tensors, wherever they are stored.

The work runs block by block on the tensors' accelerator if it can, and otherwise as NumPy tasks, on
threads or on Dask's workers. If the accelerator cannot give a block's result exactly, that block is
copied to the host and run as a task.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from tensorprint import dtypes, nditer
from tensorprint.dtypes import Array
from tensorprint.nditer import Region, Shape
from tensorprint.reduce import exact, figures, host, portable
from tensorprint.reduce.blocks import Block
from tensorprint.reduce.exact import CustomRule
from tensorprint.reduce.figures import ComparisonFigures, PairFigures, ValueFigures
from tensorprint.reduce.moments import Moments, add_fractions, to_fraction
from tensorprint.reduce.results import DiffStats, Norms, PartialStats
from tensorprint.reduce.rule import ElementRule
from tensorprint.sources import devices, map_reduce
from tensorprint.sources.base import Device, Source, split_mask
from tensorprint.sources.devices import DeviceBlock

# Each round of an exact sum takes 30 bits off every value: enough for float32 values 10^28 apart.
_EXACT_SUM_ROUNDS = 4
_FLOAT64_EXPONENT_BITS = 0x7FF << 52


def proves_close(sources: Sequence[Source], rule: ElementRule) -> bool:
    """Return true only if every pair passes.

    False means a mismatch or, on a device, that the quick test could not decide.
    """
    task = functools.partial(_task_is_close, sources[0].shape, rule)
    device = devices.device_for(sources)
    needs_widened_bits = rule.kind == "bits" and sources[0].dtype != sources[1].dtype
    if device is None or needs_widened_bits:
        return map_reduce.run(sources, task, all, until=operator.not_, long_tasks=True)
    xp, is_decisive = device.xp, device_to_compare_on(sources, rule) is not None
    test = portable.all_close if is_decisive else portable.passes_float32_screen

    def reduction(region: Region, blocks: list[DeviceBlock]) -> list[Any]:
        return [test(xp, to_operand(blocks[0]), to_operand(blocks[1]), rule)]

    def gather(region: Region, fetched: Sequence[Array]) -> bool | None:
        return bool(fetched[0]) if fetched[0] or is_decisive else None

    return map_reduce.run_on_device(
        device, sources, reduction, gather, task, all, until=operator.not_
    )


def device_to_compare_on(
    sources: Sequence[Source], rule: ElementRule | CustomRule
) -> Device | None:
    """Return the tensors' device if each step of the rule rounds there as it does on the host."""
    device = devices.device_for(sources)
    if device is None or not device.has_float64 or not isinstance(rule, ElementRule):
        return None
    return device if rule.runs_in_float64(sources[0].dtype, sources[1].dtype) else None


def compare_on_device(
    device: Device, sources: Sequence[Source], rule: ElementRule
) -> list[tuple[Region, DiffStats | None]]:
    """Return each block's region and its error statistics, or None if the host must compare it."""

    def reduction(region: Region, blocks: list[DeviceBlock]) -> list[Any]:
        sides, _ = portable.compare(device.xp, to_operand(blocks[0]), to_operand(blocks[1]), rule)
        return [*sides.actual, *sides.expected, *sides.pair]

    def convert(region: Region, fetched: Sequence[Array]) -> DiffStats | None:
        numbers, count = [array.item() for array in fetched], len(ValueFigures._fields)
        raw = ComparisonFigures(
            ValueFigures._make(numbers[:count]),
            ValueFigures._make(numbers[count : 2 * count]),
            PairFigures._make(numbers[2 * count :]),
        )
        block = Block.of(sources[0].shape, region)
        return figures.to_diff_stats(raw, block, sources[0].dtype, sources[1].dtype, rule)

    regions = devices.regions_of(sources)
    results = devices.reduce_blocks(device, sources, regions, reduction)
    return [
        (region, None if fetched is None else convert(region, fetched))
        for region, fetched in zip(regions, results, strict=True)
    ]


def to_operand(block: DeviceBlock) -> portable.Operand:
    """Return a device block in the form that the functions of `portable` take."""
    return portable.Operand(block.as_floats(), block.codes, block.type.format)


def norms(actual: Source, expected: Source) -> Norms:
    """Return the norms of two tensors of one shape, summed in float64 or wider."""
    sources, rule = [actual, expected], ElementRule()
    task = functools.partial(_task_norms, actual.shape)
    device = device_to_compare_on(sources, rule)
    if device is None:
        return map_reduce.run(sources, task, Norms.merge)
    results = compare_on_device(device, sources, rule)
    parts = [result.norms for _, result in results if result is not None]
    if undecided := [region for region, result in results if result is None]:
        parts.append(map_reduce.run_on_fetched(sources, undecided, task, Norms.merge))
    return Norms.merge(parts)


def stats(source: Source, sample_size: int = 0) -> PartialStats:
    """Return the statistics of a tensor, with a sample of about `sample_size` finite values."""
    sample_rate = sample_size / max(source.size, 1)
    if (entries := source.entries()) is not None:
        result = _sparse_stats(source, *entries, sample_rate, exact_total=False)
    elif device := devices.device_for([source]):
        result = _stats_on_device(device, source, sample_size)
    else:
        task = functools.partial(_task_stats, source.shape, sample_rate, False)
        result = map_reduce.run([source], task, PartialStats.merge, long_tasks=True)
    return with_accurate_mean(source, result)


def with_accurate_mean(source: Source, result: PartialStats) -> PartialStats:
    """Return `result`, summed again exactly if cancellation has made its total inaccurate."""
    if all(moments.is_accurate for moments in result.sums):
        return result
    device = devices.device_for([source])
    if device and (total := _exact_total_on_device(device, source)) is not None:
        return result._replace(sums=(Moments(total, result.sums[0].squares),))
    if (entries := source.entries()) is not None:
        exact_result = _sparse_stats(source, *entries, 0, exact_total=True)
    else:
        task = functools.partial(_task_stats, source.shape, 0, True)
        exact_result = map_reduce.run([source], task, PartialStats.merge)
    return result._replace(sums=exact_result.sums)


# The tasks are functions of this module, so that Dask can pickle them.
def _task_is_close(
    shape: Shape, rule: ElementRule, region: Region, arrays: Sequence[Array]
) -> bool:
    return host.all_close(Block.of(shape, region, arrays), rule)


def _task_norms(shape: Shape, region: Region, arrays: Sequence[Array]) -> Norms:
    result, _ = host.compare(Block.of(shape, region, arrays), ElementRule())
    return result.norms


def _task_stats(
    shape: Shape, sample_rate: float, exact_total: bool, region: Region, arrays: Sequence[Array]
) -> PartialStats:
    block = Block.of(shape, region, arrays)
    result = host.stats(block, exact_total=exact_total)
    if sample_rate and result.finite:
        return result._replace(sample=(_sample_finite_values(block, sample_rate),))
    return result


_sample_offsets = functools.lru_cache(8)(nditer.sample_positions)  # Most tasks are of one size.


def _sample_finite_values(block: Block, rate: float) -> Array:
    def take_sample(array: Array) -> Array:
        ordered = array.transpose(block.order)
        if rate >= 1:
            return ordered.ravel()
        offsets = _sample_offsets(block.size, max(1, round(block.size * rate)))
        if ordered.flags.c_contiguous:
            return ordered.reshape(-1)[offsets]
        return np.asarray(ordered.squeeze().flat[offsets])

    data, mask = split_mask(block.arrays[0])
    values = dtypes.widen(take_sample(data))
    is_kept = np.isfinite(values) if mask is None else np.isfinite(values) & ~take_sample(mask)
    return exact.magnitudes_if_complex(values[is_kept])


def _sparse_stats(
    source: Source, positions: Array, values: Array, sample_rate: float, *, exact_total: bool
) -> PartialStats:
    """Combine the statistics of a sparse tensor's stored values with those of its implied zeros."""
    stored = PartialStats()
    if values.size:
        with np.errstate(all="ignore"):
            region = nditer.full_region(values.shape)
            stored = _task_stats(values.shape, sample_rate, exact_total, region, [values])
    if stored.first_nonfinite is not None:
        stored = stored._replace(first_nonfinite=int(positions[stored.first_nonfinite]))
    count, kind = source.size - values.size, dtypes.info(source.dtype).kind
    zero = 0 if kind in ("int", "bool") else 0.0
    implied = PartialStats(
        finite=count,
        zeros=count,
        low=zero,
        high=zero,
        sums=(Moments(), Moments()) if kind == "complex" else (Moments(),),
        sample=(np.zeros(round(count * min(sample_rate, 1))),),
    )
    return PartialStats.merge([stored, implied])


def _stats_on_device(device: Device, source: Source, sample_size: int) -> PartialStats:
    working = dtypes.FLOAT_FORMATS["float64" if device.has_float64 else "float32"]

    def reduction(region: Region, blocks: list[DeviceBlock]) -> ValueFigures:
        return portable.stats(device.xp, blocks[0].as_floats())

    def gather(region: Region, fetched: Sequence[Array]) -> PartialStats | None:
        raw = ValueFigures._make(array.item() for array in fetched)
        return figures.to_stats(raw, Block.of(source.shape, region), source.dtype, working)

    task = functools.partial(_task_stats, source.shape, 0, False)
    result = map_reduce.run_on_device(device, [source], reduction, gather, task, PartialStats.merge)
    if not sample_size:
        return result
    sample = dtypes.widen(source.take(nditer.sample_positions(source.size, sample_size)))
    return result._replace(sample=(sample[np.isfinite(sample)],))


def _exact_total_on_device(device: Device, source: Source) -> Fraction | None:
    """Return the exact sum of the finite values, or None if the device cannot give it.

    Each round takes off the leading bits of every value, few enough that their sum is exact.
    """
    if not device.has_float64:
        return None
    xp = device.xp

    def reduction(region: Region, blocks: list[DeviceBlock]) -> list[Any]:
        values = blocks[0].as_floats()
        values = xp.where(xp.isfinite(values), values, 0.0)
        totals = []
        for _ in range(_EXACT_SUM_ROUNDS):
            largest = xp.max(xp.abs(values))[None]
            power_of_two = (largest.view(xp.int64) & _FLOAT64_EXPONENT_BITS).view(xp.float64)
            # Adding and subtracting a much larger number rounds away the low bits of each value.
            rounder = power_of_two * (8.0 * devices.BLOCK_SIZE)
            leading = (values + rounder) - rounder
            values = values - leading
            totals.append(xp.sum(leading))
        return [xp.any(values != 0), xp.stack(totals)]

    totals = []
    for fetched in devices.reduce_blocks(device, [source], devices.regions_of([source]), reduction):
        if fetched is None:
            return None
        has_bits_left, block_totals = fetched
        if has_bits_left:
            return None
        totals += block_totals.tolist()
    return add_fractions(map(to_fraction, totals))
