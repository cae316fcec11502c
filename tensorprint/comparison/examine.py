"""Comparing two tensors in full, and gathering the record that their report is made from."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from tensorprint import dtypes, nditer
from tensorprint.comparison.elements import read_corner, read_elements
from tensorprint.comparison.measure import Measurement, measure
from tensorprint.comparison.options import TensorPair
from tensorprint.comparison.result import TensorResult
from tensorprint.comparison.rules import Ulp
from tensorprint.dtypes import Array
from tensorprint.nditer import Shape
from tensorprint.reduce.rule import as_float
from tensorprint.sources.aliasing import share_memory
from tensorprint.summary.grid import Grid
from tensorprint.summary.statistics import statistics
from tensorprint.summary.tensor_stats import TensorStats

_SAMPLE_SIZE = 8192  # elements; a share is then known to about 1%
_GRID_CELLS = 128  # along each side of the grid that counts mismatches


def examine(tensor_pair: TensorPair) -> tuple[TensorResult, Measurement]:
    """Compare every element of two tensors, and return the result for the report.

    Also return the raw measurement, which holds the sampled elements that diagnosis starts from.
    """
    if tensor_pair.shapes_differ:
        return _examine_different_shapes(tensor_pair), Measurement()
    actual, expected, comparator = tensor_pair.actual, tensor_pair.expected, tensor_pair.comparator
    shape, size = actual.shape, actual.size
    types = dtypes.info(actual.dtype), dtypes.info(expected.dtype)
    is_numeric = types[0].kind != "text" and types[1].kind != "text"
    has_floats = types[0].format is not None or types[1].format is not None

    grid, positions = _make_grid(shape), sample_positions(size)
    stats = measure(tensor_pair, grid, positions)

    fields = _describe_pair(tensor_pair)
    if not is_numeric and not stats.max_abs_error:
        fields["strictness"] = "equal"
    if stats.locations is not None:
        fields.update(read_elements(tensor_pair, stats)._asdict())
        fields["box"] = (tuple(stats.locations.low.tolist()), tuple(stats.locations.high.tolist()))
        fields["counts"] = stats.locations.counts
        if stats.nonfinite_mismatches:
            fields["nonfinite_counts"] = stats.locations.nonfinite_counts
        if is_numeric and has_floats:
            fields["typical_magnitude"] = _measure_typical_magnitude(stats)
    elif is_numeric:
        fields["atol_exceeds_values"] = _atol_exceeds_values(tensor_pair, stats)
    result = TensorResult(
        actual=TensorStats._of(actual, stats.actual, rough=True),
        expected=TensorStats._of(expected, stats.expected, rough=True),
        mismatches=stats.mismatches,
        nonfinite_mismatches=stats.nonfinite_mismatches,
        global_failures=(
            *tensor_pair.label_faults,
            *comparator.global_failures(stats.rule_sums, size),
        ),
        allowed_outliers=tensor_pair.allowed_outliers,
        norm_limit=comparator.norm_limit,
        is_over_norm_limit=comparator.is_over_norm_limit,
        has_floats=has_floats,
        norms=stats.norms,
        max_abs_error=(stats.max_abs_error or 0.0) if has_floats else stats.max_abs_error,
        max_rel_error=stats.max_rel_error,
        max_ulp_error=stats.max_ulp_error,
        accepts_nans=stats.expected.nans > stats.nonfinite_mismatches,
        shares_memory=share_memory(actual, expected),
        grid=grid,
        **fields,
    )
    return result, stats


def sample_positions(size: int) -> Array:
    """Return evenly spread row-major positions, at which `measure` keeps the values."""
    return nditer.sample_positions(size, _SAMPLE_SIZE)


@functools.lru_cache(maxsize=64)  # The tensors of a model have few distinct shapes.
def _make_grid(shape: Shape) -> Grid:
    return Grid.over(shape, _GRID_CELLS, _GRID_CELLS)


def _describe_pair(tensor_pair: TensorPair) -> dict[str, Any]:
    """Return the fields of a `TensorResult` that are known before any value is read."""
    sides, comparator = (tensor_pair.actual, tensor_pair.expected), tensor_pair.comparator
    is_untyped = [side.text_origin is not None and not side.text_origin.is_typed for side in sides]
    formats = [
        None if untyped else dtypes.info(side.dtype).format
        for side, untyped in zip(sides, is_untyped, strict=True)
    ]
    return {
        "dims": sides[0].dims or (None if tensor_pair.shapes_differ else sides[1].dims),
        "formats": tuple(formats),
        "is_untyped": tuple(is_untyped),
        "rule": comparator.name,
        "strictness": comparator.strictness,
        "rule_counts_ulps": isinstance(tensor_pair.rule, Ulp),
        "suggests_tolerance": comparator.is_adjustable,
        "dtypes_differ": tensor_pair.dtypes_differ,
    }


def _examine_different_shapes(tensor_pair: TensorPair) -> TensorResult:
    actual, expected = tensor_pair.actual, tensor_pair.expected
    return TensorResult(
        actual=TensorStats._of(actual, statistics(actual), rough=True),
        expected=TensorStats._of(expected, statistics(expected), rough=True),
        mismatches=max(actual.size, expected.size),
        corners=(read_corner(actual), read_corner(expected)),
        **_describe_pair(tensor_pair),
    )


def _compute_sample_magnitudes(stats: Measurement) -> Array:
    """Return the magnitudes of the sample of expected, as floats."""
    if stats.sample is None:
        return np.zeros(0)
    values = dtypes.widen(stats.sample.values[1])
    if values.dtype.kind not in "fc":  # The lowest integer has no positive counterpart.
        values = values.astype(np.float64)
    magnitudes: Array = np.abs(values)
    return magnitudes


def _measure_typical_magnitude(stats: Measurement) -> float:
    """Return the median of expected's distinct finite magnitudes.

    Each counts once, so that neither padding nor a mask's fill of -1e9 can set the scale.
    """
    magnitudes = _compute_sample_magnitudes(stats)
    magnitudes = np.sort(magnitudes[magnitudes < math.inf])
    is_new = np.ones(magnitudes.size, bool)
    np.not_equal(magnitudes[1:], magnitudes[:-1], out=is_new[1:])
    distinct = magnitudes[is_new]
    return float(distinct[(distinct.size - 1) // 2]) if distinct.size else 0.0


def _atol_exceeds_values(tensor_pair: TensorPair, stats: Measurement) -> bool:
    """Return whether atol is larger than most of expected's finite non-zero values."""
    atol = tensor_pair.comparator.atol
    if not atol or atol == math.inf or tensor_pair.comparator.norm_limit:
        return False
    magnitudes = _compute_sample_magnitudes(stats)
    below = np.count_nonzero(magnitudes < np.float64(as_float(atol)))
    if not below:
        return False
    zeros = magnitudes.size - np.count_nonzero(magnitudes)
    finite = np.count_nonzero(magnitudes < math.inf)
    return bool(2 * (below - zeros) > finite - zeros)
