"""The two passes of a comparison: a quick check that all is close, and a full measurement."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from tensorprint.comparison import locations
from tensorprint.comparison.locations import Locations, Points
from tensorprint.comparison.options import CompareOptions, TensorPair
from tensorprint.comparison.rules import Tolerance, default_tolerance
from tensorprint.dtypes import Array
from tensorprint.nditer import Region, Shape
from tensorprint.reduce import driver, host
from tensorprint.reduce.blocks import Block
from tensorprint.reduce.exact import CustomRule
from tensorprint.reduce.results import DiffStats
from tensorprint.reduce.rule import ElementRule, fits_float64
from tensorprint.sources import map_reduce
from tensorprint.sources.base import Device, Source
from tensorprint.summary.grid import Grid

# Up to this many elements, wrapping two arrays as sources would cost more than comparing them.
_SMALL_ARRAY = 2**16


@dataclasses.dataclass(frozen=True, eq=False)
class Measurement(DiffStats):
    """The statistics of a difference, and the elements that reports and diagnosis start from."""

    locations: Locations | None = None  # None if there is no mismatch
    sample: Points | None = None  # the values at the positions that were asked for


def proves_close(tensor_pair: TensorPair) -> bool:
    """Return True only if the tensors surely pass. False means that `measure` must decide."""
    comparator = tensor_pair.comparator
    if tensor_pair.shapes_differ or tensor_pair.dtypes_differ or tensor_pair.label_faults:
        return False
    # A custom rule may also test the tensor as a whole.
    if comparator.is_over_norm_limit or not isinstance(comparator.rule, ElementRule):
        return False
    return driver.proves_close(tensor_pair.sources, comparator.rule)


def proves_arrays_close(actual: object, expected: object, options: CompareOptions) -> bool:
    """A shortcut to `proves_close` for two small NumPy arrays of one shape and dtype."""
    if type(actual) is not np.ndarray or type(expected) is not np.ndarray:
        return False
    dtype = actual.dtype
    if dtype is not expected.dtype or actual.shape != expected.shape:
        return False
    if not (0 < actual.size <= _SMALL_ARRAY and dtype.isnative and fits_float64(dtype)):
        return False
    rule = options.rule or default_tolerance(dtype, dtype)
    if type(rule) is not Tolerance:
        return False
    element_rule = rule._element_rule(options.equal_nan)
    return bool(host.vectors_all_close(actual.ravel(), expected.ravel(), element_rule))


def measure(tensor_pair: TensorPair, grid: Grid, sample_positions: Array) -> Measurement:
    """Compare every element, and bring back the values at the ascending `sample_positions`."""
    sources, rule = tensor_pair.sources, tensor_pair.comparator.rule
    device = driver.device_to_compare_on(sources, rule)
    if device is None:
        task = functools.partial(_measure_task, rule, sources[0].shape, grid, sample_positions)
        measurement = map_reduce.run(sources, task, _merge, long_tasks=True)
    else:
        assert isinstance(rule, ElementRule)
        measurement = _measure_on_device(device, sources, rule, grid, sample_positions)
    actual = driver.with_accurate_mean(tensor_pair.actual, measurement.actual)
    expected = driver.with_accurate_mean(tensor_pair.expected, measurement.expected)
    if actual is measurement.actual and expected is measurement.expected:
        return measurement
    return dataclasses.replace(measurement, actual=actual, expected=expected)


def _measure_task(
    rule: ElementRule | CustomRule,
    shape: Shape,
    grid: Grid,
    sample_positions: Array | None,
    region: Region,
    arrays: Sequence[Array],
) -> Measurement:
    """Compare one region in host memory, locate its mismatches, and keep its sampled values."""
    stats, marks = host.compare(Block.of(shape, region, arrays), rule)
    unmasked = [np.asarray(array) for array in arrays]
    located = sample = None
    if stats.mismatches:
        located = locations.locate(marks, stats, region, shape, grid, unmasked)
    if sample_positions is not None and sample_positions.size:
        sample = Points.pick(sample_positions, region, shape, unmasked)
    return Measurement(**vars(stats), locations=located, sample=sample)


def _merge(parts: Sequence[Measurement]) -> Measurement:
    if len(parts) == 1:
        return parts[0]
    located = [part.locations for part in parts if part.locations is not None]
    samples = [part.sample for part in parts if part.sample is not None]
    return Measurement(
        **vars(DiffStats.merge(parts)),
        locations=Locations.merge(located) if located else None,
        sample=Points.concatenate(samples) if samples else None,
    )


def _measure_on_device(
    device: Device,
    sources: Sequence[Source],
    rule: ElementRule,
    grid: Grid,
    sample_positions: Array,
) -> Measurement:
    """Compare on a device. Blocks that it cannot compare exactly are fetched to the host."""
    blocks = driver.compare_on_device(device, sources, rule)
    parts = [Measurement(**vars(stats)) for _, stats in blocks if stats is not None]
    if undecided := [region for region, stats in blocks if stats is None]:
        task = functools.partial(_measure_task, rule, sources[0].shape, grid, None)
        parts.append(map_reduce.run_on_fetched(sources, undecided, task, _merge))
    if failing := [(region, stats) for region, stats in blocks if stats and stats.mismatches]:
        mismatches = sum(part.mismatches for part in parts)
        located = locations.locate_on_device(device, sources, rule, failing, grid, mismatches)
        parts.append(Measurement(locations=located))
    parts.append(Measurement(sample=Points.read(sources, sample_positions)))
    return _merge(parts)
