"""Comparing two tensors in full, and gathering the record that their report is made from."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from tensorprint import dtypes, nditer
from tensorprint.comparison.elements import read_corner, read_elements
from tensorprint.comparison.measure import DiffStats, measure
from tensorprint.comparison.options import TensorPair
from tensorprint.comparison.result import TensorResult
from tensorprint.comparison.rules import Ulp
from tensorprint.comparison.tolerance import as_float
from tensorprint.dtypes import Array
from tensorprint.nditer import Shape
from tensorprint.sources.aliasing import share_memory
from tensorprint.summary.grid import Grid
from tensorprint.summary.statistics import statistics
from tensorprint.summary.tensor_stats import TensorStats

_SAMPLE_SIZE = 8192  # elements; a share is then known to about 1%
_GRID_CELLS = 128  # along each side of the grid that counts mismatches


def examine(tensor_pair: TensorPair) -> tuple[TensorResult, DiffStats]:
    """Compare two tensors. Also return the raw figures, whose samples diagnosis starts from."""
    if tensor_pair.shapes_differ:
        return _examine_different_shapes(tensor_pair), DiffStats()
    actual, expected, comparator = tensor_pair.actual, tensor_pair.expected, tensor_pair.judge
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
        if stats.hard:
            fields["nonfinite_counts"] = stats.locations.nonfinite_counts
        if is_numeric and has_floats:
            fields["typical_magnitude"] = _measure_typical_magnitude(stats)
    elif is_numeric:
        fields["atol_exceeds_values"] = _atol_exceeds_values(tensor_pair, stats)
    result = TensorResult(
        actual=TensorStats._of(actual, stats.actual, rough=True),
        expected=TensorStats._of(expected, stats.expected, rough=True),
        mismatches=stats.mismatches,
        nonfinite_mismatches=stats.hard,
        global_failures=(*tensor_pair.label_faults, *comparator.breaches(stats.tally, size)),
        allowed_outliers=tensor_pair.allowed_outliers,
        norm_limit=comparator.norm_limit,
        is_over_norm_limit=comparator.is_over_norm_limit,
        has_floats=has_floats,
        norms=stats.norms,
        max_abs_error=(stats.max_abs_error or 0.0) if has_floats else stats.max_abs_error,
        max_rel_error=stats.max_rel_error,
        max_ulp_error=stats.max_ulp_error,
        accepts_nans=stats.expected.nans > stats.hard,
        shares_memory=share_memory(actual, expected),
        grid=grid,
        **fields,
    )
    return result, stats


def sample_positions(size: int) -> Array:
    """Return a fair sample of row-major positions, whose values the measuring pass brings back."""
    return nditer.scattered(size, _SAMPLE_SIZE)


@functools.lru_cache(maxsize=64)  # The tensors of a model have few distinct shapes.
def _make_grid(shape: Shape) -> Grid:
    return Grid.over(shape, _GRID_CELLS, _GRID_CELLS)


def _describe_pair(tensor_pair: TensorPair) -> dict[str, Any]:
    """Return the fields of a `TensorResult` that are known before any value is read."""
    sides, comparator = (tensor_pair.actual, tensor_pair.expected), tensor_pair.judge
    is_untyped = [side.printing is not None and not side.printing.is_typed for side in sides]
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


def _sample_magnitudes(stats: DiffStats) -> Array:
    """Return the finite magnitudes in the sample of expected, as float64."""
    if stats.probes is None:
        return np.zeros(0)
    values = dtypes.widen(stats.probes.values[1])
    with np.errstate(all="ignore"):
        if values.dtype.kind != "c":
            values = values.astype(np.float64)
        magnitudes = np.abs(values).astype(np.float64, copy=False)
    finite: Array = magnitudes[magnitudes < math.inf]
    return finite


def _measure_typical_magnitude(stats: DiffStats) -> float:
    """Return the median of expected's distinct magnitudes.

    Each counts once, so that neither padding nor a mask's fill of -1e9 can set the scale.
    """
    magnitudes = np.sort(_sample_magnitudes(stats))
    if not magnitudes.size:
        return 0.0
    distinct = [0, *(np.flatnonzero(magnitudes[1:] != magnitudes[:-1]) + 1).tolist()]
    return float(magnitudes[distinct[(len(distinct) - 1) // 2]])


def _atol_exceeds_values(tensor_pair: TensorPair, stats: DiffStats) -> bool:
    """Return whether atol is larger than most of expected's non-zero values."""
    tolerance = tensor_pair.judge.sure
    if not tolerance or not 0 < tolerance.atol < math.inf or tensor_pair.judge.norm_limit:
        return False
    magnitudes = _sample_magnitudes(stats)
    nonzero = int(np.count_nonzero(magnitudes))
    at_least_atol = int(np.count_nonzero(magnitudes >= as_float(tolerance.atol)))
    return 2 * at_least_atol < nonzero
