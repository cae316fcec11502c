"""All that a report needs of one comparison, with no reference to the tensors."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorprint import dtypes, nditer
from tensorprint.comparison.block_diff import BlockDiff
from tensorprint.comparison.locations import Points
from tensorprint.comparison.measure import DiffStats, measure
from tensorprint.comparison.norms import Norms
from tensorprint.comparison.options import TensorPair
from tensorprint.comparison.tolerance import as_float
from tensorprint.dtypes import Array
from tensorprint.nditer import Index, Region, Shape, Shown
from tensorprint.sources.base import Source, split_mask
from tensorprint.summary.downsample import block_for, drawable
from tensorprint.summary.grid import Grid
from tensorprint.summary.statistics import statistics
from tensorprint.summary.tensor_stats import TensorStats

_WINDOW_ROWS, _WINDOW_COLUMNS = 5, 6
_MOST_AROUND = 1024  # elements around the worst
_SPREAD_SAMPLE = 8192
_GRID_CELLS = 128  # a side of the grid that counts mismatches
_PICTURE_CELLS = 2**14  # Each is picked out in the measuring pass, so more would slow it.


class Patch(NamedTuple):
    """A copy of a small region of one tensor, as a matrix whose rows are all axes but the last."""

    region: Region
    values: Array
    mask: Array

    @classmethod
    def of(cls, region: Region, piece: Array) -> Patch:
        shape = (math.prod(piece.shape[:-1]), *(piece.shape[-1:] or (1,)))
        data, mask = split_mask(piece)
        if data.dtype.hasobject:  # Users' objects are neither kept alive nor sure to pickle.
            kept = (x if isinstance(x, int | float | str | None) else repr(x) for x in data.ravel())
            data = np.fromiter(kept, object, data.size)
        return cls(
            region,
            data.reshape(shape).copy(),
            np.zeros(shape, bool) if mask is None else mask.reshape(shape).copy(),
        )

    def item(self) -> Any:
        """The first value as a Python scalar; None if it is masked."""
        with np.errstate(all="ignore"):
            return None if self.mask[0, 0] else dtypes.widen(self.values).item(0)


@dataclasses.dataclass(frozen=True, eq=False)
class Element:
    index: Index
    actual: Patch
    expected: Patch
    errors: tuple[Any, float, int] | None  # absolute, relative and in ulp, for a finite worst
    bound: str | None


class Neighbourhood(NamedTuple):
    """A few elements each way from the worst, along every axis: the report chooses its plane later."""

    actual: Patch
    expected: Patch
    bad: Array

    def through(self, centre: Index, drawn: Sequence[int]) -> Neighbourhood:
        """As matrices."""
        region = self.actual.region
        cut = tuple(
            slice(None) if k in drawn else n - region[k].start for k, n in enumerate(centre)
        )

        def matrix(values: Array) -> Array:
            plane = values.reshape(nditer.region_shape(region))[(*cut, ...)]
            return np.atleast_2d(plane if list(drawn) == sorted(drawn) else plane.T)

        shown = tuple(region[axis] for axis in drawn)
        actual, expected = (Patch(shown, matrix(p.values), matrix(p.mask)) for p in self[:2])
        return Neighbourhood(actual, expected, matrix(self.bad))


class Pictures(NamedTuple):
    """Elements to draw both sides from. Of those in one cell, the last counts."""

    block: Shape
    layers: tuple[Points, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class TensorResult:
    actual: TensorStats
    expected: TensorStats
    rule: str
    strictness: str = "close"  # or "equal", or "bitwise"
    dtypes_differ: bool = False
    mismatches: int = 0
    hard: int = 0
    allowed_outliers: int = 0
    breaches: tuple[str, ...] = ()
    suggests_tolerance: bool = True
    norm_limit: float | None = None
    is_over_norm_limit: bool = False
    accepts_nans: bool = False  # whether some NaN passed, as by a plain tolerance it would not
    atol_over_most: float | None = None  # the atol, if it is larger than most expected values
    norms: Norms = Norms()  # noqa: RUF009
    max_abs_error: Any = None
    max_rel_error: float | None = None
    max_ulp_error: int | None = None
    worst: Element | None = None
    worst_finite: Element | None = None
    listed: tuple[Element, ...] = ()
    around: Neighbourhood | None = None
    corners: tuple[Patch | None, Patch | None] | None = None  # when the shapes differ
    grid: Grid | None = None
    counts: Array | None = None  # of the mismatches in each cell of the grid
    hard_counts: Array | None = None
    box: tuple[Index, Index] | None = None  # the corners around all the mismatches
    pictures: Pictures | None = None
    dims: tuple[str | None, ...] | None = None

    @property
    def size(self) -> int:
        """The number of elements; of the larger tensor, if the shapes differ."""
        return max(self.actual.size, self.expected.size)

    @property
    def shapes_differ(self) -> bool:
        return self.actual.shape != self.expected.shape

    @property
    def values_pass(self) -> bool:
        return (
            not (self.shapes_differ or self.breaches or self.hard or self.is_over_norm_limit)
            and self.mismatches <= self.allowed_outliers
        )

    @property
    def takes_a_tolerance(self) -> bool:
        """Whether a larger atol, with no other change, would make it pass."""
        obstacles = (self.hard, self.dtypes_differ, self.accepts_nans, self.norm_limit is not None)
        return self.suggests_tolerance and not any(obstacles) and 0 < self.max_abs_error < 1e307

    @property
    def ok(self) -> bool:
        return self.values_pass and not self.dtypes_differ


def examine(tensor_pair: TensorPair, *, pictures: bool = True) -> tuple[TensorResult, DiffStats]:
    """Compare in full. The measurement has the samples that diagnosis starts from."""
    judge, shape = tensor_pair.judge, tensor_pair.actual.shape
    if tensor_pair.shapes_differ:
        profiles = [
            TensorStats._of(side, statistics(side), rough=True)
            for side in (tensor_pair.actual, tensor_pair.expected)
        ]
        return TensorResult(
            profiles[0],
            profiles[1],
            judge.name,
            judge.strictness,
            tensor_pair.dtypes_differ,
            mismatches=max(tensor_pair.actual.size, tensor_pair.expected.size),
            dims=tensor_pair.actual.dims,
            corners=(_corner(tensor_pair.actual), _corner(tensor_pair.expected)),
        ), DiffStats()
    size = tensor_pair.actual.size
    grid = Grid.over(shape, _GRID_CELLS, _GRID_CELLS)
    is_numeric = all(
        dtypes.info(side.dtype).kind != "text"
        for side in (tensor_pair.actual, tensor_pair.expected)
    )
    pictures = pictures and is_numeric and size > 0
    spread = spread_positions(size)
    block = block_for(shape, _PICTURE_CELLS, {len(shape) - 1: 4, len(shape) - 2: 4})
    found = measure(
        tensor_pair,
        grid,
        nditer.distinct(spread, _lattice(shape, block))
        if pictures and spread.size < size
        else spread,
    )
    is_float = any(
        dtypes.info(side.dtype).format for side in (tensor_pair.actual, tensor_pair.expected)
    )
    outcome = TensorResult(
        TensorStats._of(tensor_pair.actual, found.actual, rough=True),
        TensorStats._of(tensor_pair.expected, found.expected, rough=True),
        judge.name,
        judge.strictness if is_numeric or found.max_abs_error else "equal",
        tensor_pair.dtypes_differ,
        mismatches=found.mismatches,
        hard=found.hard,
        allowed_outliers=tensor_pair.allowed_outliers,
        breaches=(*tensor_pair.label_faults, *judge.breaches(found.tally, size)),
        max_abs_error=(found.max_abs_error or 0.0) if is_float else found.max_abs_error,
        max_rel_error=found.max_rel_error,
        max_ulp_error=found.max_ulp_error,
        suggests_tolerance=judge.is_adjustable,
        norm_limit=judge.norm_limit,
        is_over_norm_limit=judge.is_over_norm_limit,
        accepts_nans=found.expected.nans > found.hard,
        atol_over_most=_atol_over_most(tensor_pair, found) if is_numeric else None,
        norms=found.norms,
        grid=grid,
        dims=tensor_pair.actual.dims or tensor_pair.expected.dims,
        **_details(tensor_pair, found),
    )
    if pictures:
        outcome = dataclasses.replace(outcome, pictures=Pictures(block, _layers(found, outcome)))
    return outcome, found


def spread_positions(size: int) -> Array:
    """A fair sample of all positions, whose values the measuring pass brings back."""
    return nditer.scattered(size, _SPREAD_SAMPLE)


def _atol_over_most(tensor_pair: TensorPair, found: DiffStats) -> float | None:
    """Zeros do not count: any atol is larger than those."""
    sure = tensor_pair.judge.sure
    if (
        not sure
        or not 0 < sure.atol < math.inf
        or found.probes is None
        or tensor_pair.judge.norm_limit
    ):
        return None
    sizes = np.abs(drawable(found.probes.values[1]))
    sizes = sizes[(sizes > 0) & (sizes < np.inf)]
    return sure.atol if 2 * np.count_nonzero(sizes < as_float(sure.atol)) > sizes.size else None


def _details(tensor_pair: TensorPair, found: DiffStats) -> dict[str, Any]:
    """The few elements that a report shows, read again in one trip to each source."""
    if found.locations is None:
        return {}
    shape = tensor_pair.actual.shape
    finite = None if found.worst_finite is None else -found.worst_finite.negated_position
    worst = finite if found.first_hard is None else found.first_hard
    assert worst is not None
    indices = {
        flat: nditer.unravel(flat, shape)
        for flat in (worst, finite, *found.locations.first)
        if flat is not None
    }
    regions = [tuple(slice(n, n + 1) for n in index) for index in indices.values()]
    is_cheap = all(side.random_access or not side.is_lazy for side in tensor_pair.sources)
    regions.append(_window(indices[worst], shape, _WINDOW_ROWS if is_cheap else 1))
    *singles, window = zip(
        *(source.read_many(regions) for source in tensor_pair.sources), strict=True
    )
    elements = {
        flat: _element(tensor_pair, index, region, arrays, flat in (worst, finite))
        for (flat, index), region, arrays in zip(indices.items(), regions, singles, strict=False)
    }
    actual, expected = (Patch.of(regions[-1], side) for side in window[:2])
    return {
        "worst": elements[worst],
        "worst_finite": None if finite is None else elements[finite],
        "listed": tuple(elements[flat] for flat in found.locations.first),
        "around": Neighbourhood(actual, expected, tensor_pair.judge.mismatches(window)),
        "box": (tuple(found.locations.low.tolist()), tuple(found.locations.high.tolist())),
        "counts": found.locations.counts,
        "hard_counts": found.locations.nonfinite_counts if found.hard else None,
    }


def _element(
    tensor_pair: TensorPair, index: Index, region: Region, arrays: tuple[Array, ...], is_worst: bool
) -> Element:
    actual, expected = (Patch.of(region, side) for side in arrays[:2])
    if not is_worst:
        return Element(index, actual, expected, None, None)
    flat = [np.asarray(each).ravel() for each in arrays]
    with np.errstate(all="ignore"):
        pair, errors = BlockDiff(flat[0], flat[1], flat[2:]), None
        if not (pair.is_text or pair.nonfinite.size or actual.mask.any() or expected.mask.any()):
            errors = (pair.largest_error(), pair.largest_relative_error(), int(pair.ulps()[0]))
        return Element(index, actual, expected, errors, tensor_pair.judge.bound(pair))


def _window(centre: Index, shape: nditer.Shape, depth: int = 1) -> Region:
    while (
        depth > 1
        and math.prod(min(n, depth) for n in shape[:-2]) * _WINDOW_ROWS * _WINDOW_COLUMNS
        > _MOST_AROUND
    ):
        depth -= 1
    limits = [depth] * len(shape) + [_WINDOW_ROWS, _WINDOW_COLUMNS]
    runs = (
        Shown.around(n, limit, i).head
        for n, limit, i in zip(shape, limits[2:], centre, strict=True)
    )
    return tuple(slice(run.start, run.stop) for run in runs)


def _corner(source: Source) -> Patch | None:
    region = _window((0,) * len(source.shape), source.shape)
    return Patch.of(region, source.read(region)) if source.size else None


def _lattice(shape: Shape, block: Shape) -> Array:
    """The row-major position of each cell's first element."""
    flat = np.zeros(1, np.int64)
    for length, step in zip(shape, block, strict=True):
        flat = (flat[:, None] * length + np.arange(0, length, step)).ravel()
    return flat


def _layers(found: DiffStats, outcome: TensorResult) -> tuple[Points, ...]:
    """Each cell shows any of its elements, or better a mismatch, or best the worst one."""
    assert found.probes is not None
    layers = [found.probes, *([] if found.locations is None else [found.locations.sample])]
    strides = nditer.row_major_strides(outcome.actual.shape)
    for element in (each for each in (outcome.worst_finite, outcome.worst) if each is not None):
        flat = np.array([sum(map(operator.mul, element.index, strides))])
        layers.append(Points(flat, (element.actual.values[0], element.expected.values[0])))
    return tuple(Points(layer.flat, layer.values[:2]) for layer in layers)
