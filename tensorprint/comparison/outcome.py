"""All that a report needs of one comparison, with no reference to the tensors."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from tensorprint import dtypes, nditer
from tensorprint.comparison.allowance import as_float
from tensorprint.comparison.criteria import Matchup
from tensorprint.comparison.locations import Points
from tensorprint.comparison.measure import Measurement, measure
from tensorprint.comparison.norms import Norms
from tensorprint.comparison.pair import Pair
from tensorprint.dtypes import Array
from tensorprint.nditer import Index, Region, Shown
from tensorprint.sources.base import Source, split_mask
from tensorprint.summary.grid import Grid
from tensorprint.summary.overview import PICTURE_CELLS, drawable
from tensorprint.summary.profile import Profile
from tensorprint.summary.statistics import statistics

_WINDOW_ROWS, _WINDOW_COLUMNS = 5, 6
_SPREAD_SAMPLE = 8192


class Patch(NamedTuple):
    """A copy of a small region of one tensor, as a matrix."""

    region: Region
    values: Array
    mask: Array

    @classmethod
    def of(cls, region: Region, piece: Array) -> Patch:
        shape = (1, 1, *piece.shape)[-2:]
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
    errors: tuple[Any, float, int] | None  # absolute, relative and in ulp, for finite numbers
    bound: str | None


class Neighbourhood(NamedTuple):
    actual: Patch
    expected: Patch
    bad: Array


@dataclasses.dataclass(frozen=True, eq=False)
class Outcome:
    actual: Profile
    expected: Profile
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
    pictures: Array | None = None  # actual and expected, one element for each cell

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


def examine(matchup: Matchup, *, pictures: bool = True) -> tuple[Outcome, Measurement]:
    """Compare in full. The measurement has the samples that diagnosis starts from."""
    judge, shape = matchup.judge, matchup.actual.shape
    if matchup.shapes_differ:
        profiles = [
            Profile._of(side, statistics(side), rough=True)
            for side in (matchup.actual, matchup.expected)
        ]
        return Outcome(
            profiles[0],
            profiles[1],
            judge.name,
            judge.strictness,
            matchup.dtypes_differ,
            mismatches=max(matchup.actual.size, matchup.expected.size),
            corners=(_corner(matchup.actual), _corner(matchup.expected)),
        ), Measurement()
    size = matchup.actual.size
    grid = Grid.over(shape, PICTURE_CELLS, PICTURE_CELLS)
    is_numeric = all(
        dtypes.info(side.dtype).kind != "text" for side in (matchup.actual, matchup.expected)
    )
    pictures = pictures and is_numeric and size > 0
    spread = spread_positions(size)
    found = measure(
        matchup,
        grid,
        nditer.distinct(spread, grid.corners()) if pictures and spread.size < size else spread,
    )
    is_float = any(dtypes.info(side.dtype).format for side in (matchup.actual, matchup.expected))
    outcome = Outcome(
        Profile._of(matchup.actual, found.actual, rough=True),
        Profile._of(matchup.expected, found.expected, rough=True),
        judge.name,
        judge.strictness if is_numeric or found.max_abs_error else "equal",
        matchup.dtypes_differ,
        mismatches=found.mismatches,
        hard=found.hard,
        allowed_outliers=matchup.allowed_outliers,
        breaches=(*matchup.label_faults, *judge.breaches(found.tally, size)),
        max_abs_error=(found.max_abs_error or 0.0) if is_float else found.max_abs_error,
        max_rel_error=found.max_rel_error,
        max_ulp_error=found.max_ulp_error,
        suggests_tolerance=judge.is_adjustable,
        norm_limit=judge.norm_limit,
        is_over_norm_limit=judge.is_over_norm_limit,
        accepts_nans=found.expected.nans > found.hard,
        atol_over_most=_atol_over_most(matchup, found) if is_numeric else None,
        norms=found.norms,
        grid=grid,
        **_details(matchup, found),
    )
    if pictures:
        outcome = dataclasses.replace(outcome, pictures=_pictures(grid, found, outcome))
    return outcome, found


def spread_positions(size: int) -> Array:
    """A fair sample of all positions, whose values the measuring pass brings back."""
    return nditer.scattered(size, _SPREAD_SAMPLE)


def _atol_over_most(matchup: Matchup, found: Measurement) -> float | None:
    """Zeros do not count: any atol is larger than those."""
    sure = matchup.judge.sure
    if not sure or not 0 < sure.atol < math.inf or found.probes is None or matchup.judge.norm_limit:
        return None
    sizes = np.abs(drawable(found.probes.values[1]))
    sizes = sizes[(sizes > 0) & (sizes < np.inf)]
    return sure.atol if 2 * np.count_nonzero(sizes < as_float(sure.atol)) > sizes.size else None


def _details(matchup: Matchup, found: Measurement) -> dict[str, Any]:
    """The few elements that a report shows, read again in one trip to each source."""
    if found.locations is None:
        return {}
    shape = matchup.actual.shape
    finite = None if found.worst_finite is None else -found.worst_finite.negated_position
    worst = finite if found.first_hard is None else found.first_hard
    assert worst is not None
    indices = {
        flat: nditer.unravel(flat, shape)
        for flat in (worst, finite, *found.locations.first)
        if flat is not None
    }
    regions = [tuple(slice(n, n + 1) for n in index) for index in indices.values()]
    regions.append(_window(indices[worst], shape))
    *singles, window = zip(*(source.read_many(regions) for source in matchup.sources), strict=True)
    elements = {
        flat: _element(matchup, index, region, arrays)
        for (flat, index), region, arrays in zip(indices.items(), regions, singles, strict=False)
    }
    actual, expected = (Patch.of(regions[-1], side) for side in window[:2])
    return {
        "worst": elements[worst],
        "worst_finite": None if finite is None else elements[finite],
        "listed": tuple(elements[flat] for flat in found.locations.first),
        "around": Neighbourhood(
            actual, expected, matchup.judge.mismatches(window).reshape(actual.mask.shape)
        ),
        "counts": found.locations.counts,
        "hard_counts": found.locations.nonfinite_counts if found.hard else None,
    }


def _element(matchup: Matchup, index: Index, region: Region, arrays: tuple[Array, ...]) -> Element:
    actual, expected = (Patch.of(region, side) for side in arrays[:2])
    flat = [np.asarray(each).ravel() for each in arrays]
    with np.errstate(all="ignore"):
        pair, errors = Pair(flat[0], flat[1], flat[2:]), None
        if not (pair.is_text or pair.nonfinite.size or actual.mask.any() or expected.mask.any()):
            errors = (pair.largest_error(), pair.largest_relative_error(), int(pair.ulps()[0]))
        return Element(index, actual, expected, errors, matchup.judge.bound(pair))


def _window(centre: Index, shape: nditer.Shape) -> Region:
    limits = [1] * len(shape) + [_WINDOW_ROWS, _WINDOW_COLUMNS]
    runs = (
        Shown.around(n, limit, i).head
        for n, limit, i in zip(shape, limits[2:], centre, strict=True)
    )
    return tuple(slice(run.start, run.stop) for run in runs)


def _corner(source: Source) -> Patch | None:
    region = _window((0,) * len(source.shape), source.shape)
    return Patch.of(region, source.read(region)) if source.size else None


def _pictures(grid: Grid, found: Measurement, outcome: Outcome) -> Array:
    """Each cell shows its first element, or better a mismatch, or best the worst one."""
    assert found.probes is not None
    pictures = np.zeros((2, *grid.shape))
    layers: list[Points] = [found.probes.subset(np.argsort(found.probes.flat)[::-1])]
    if found.locations is not None:
        layers.append(found.locations.sample.subset(np.argsort(found.locations.sample.flat)))
    for element in (outcome.worst_finite, outcome.worst):
        if element is not None:
            flat = nditer.ravel_all(
                [np.array(n) for n in element.index], outcome.actual.shape
            ).reshape(1)
            layers.append(Points(flat, (element.actual.values[0], element.expected.values[0])))
    for points in layers:
        for picture, values in zip(pictures, points.values, strict=False):
            picture[grid.cells_of(points.flat)] = drawable(values)
    return pictures
