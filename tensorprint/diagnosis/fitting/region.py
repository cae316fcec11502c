"""Mismatches confined to a box, a few slices or tiles, a border, a triangle or a flat range."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tensorprint import nditer
from tensorprint.diagnosis.evidence import (
    FAIR_SAMPLE,
    MOST,
    SIGNIFICANT,
    Evidence,
)
from tensorprint.diagnosis.fitting import words
from tensorprint.diagnosis.sample import Sample
from tensorprint.dtypes import Array
from tensorprint.formatting import text

_MOST_RUNS, _MOST_CELLS = 8, 16  # More would not fit a sentence.
_MOST_AXES = 4  # of which pairs are tried, from the last
_STRAYS = 0.03  # the share of the mismatches that a shape may leave out at each side
_STRAY_RATIO = 16  # An index with this many times fewer mismatches than the fullest is a stray.
_DENSE, _SURELY_SEEN = 4, 64  # mismatches for each index: enough to count on, and to never miss one
_TILES = (4, 8, 16, 32, 64, 128, 256, 512, 1024)
_WARP = 32  # the likeliest tile, where several fit
_SQUARE_TILES = (128, 64, 32, 16, 8)
_BORDER_DEPTH = 1 / 3  # of the shortest axis: a deeper one leaves hardly any middle
_BORDER_CHOICES = 64  # about: three kinds, each of some widths
_CELL_FILL = 0.3  # of a row or tile must be wrong for it to be wrong as a whole


class Place(NamedTuple):
    kind: str
    text: str
    contains: Callable[[Sample], Array]
    freedom: float  # the log of the number of places that this one was picked from
    facts: Mapping[str, Any]
    is_tile_tail: bool = False
    is_loose: bool = False  # True for a shape that fits round almost any mismatches
    fill: float = 0  # the share of it that is wrong


def candidates(evidence: Evidence) -> Iterator[Place]:
    """Simplest first. Whether one is tight, and beyond chance, is for the caller to say."""
    if (found := box(evidence)) is not None:
        yield found
    pairs = list(itertools.combinations(evidence.long_axes[-_MOST_AXES:], 2))[::-1]
    if pairs:
        yield from _flat_range(evidence)
        yield from _cells(evidence, tiles_only=True)  # Before a border that the same tiles make up.
    for pair in pairs:
        yield from _border(evidence, pair)
        yield _diagonals(evidence, *pair)
    if len(evidence.long_axes) > 2:
        yield from _border(evidence, tuple(evidence.long_axes[-3:]))
    if pairs:
        yield from _cells(evidence, tiles_only=False)


def used_indices(along: Array) -> Array:
    """The indices that have mismatches, less those that have only a stray few."""
    indices, counts = np.unique(along, return_counts=True)
    stray = counts * _STRAY_RATIO < counts.max()
    return indices[~stray] if counts[stray].sum() <= _STRAYS * along.size else indices


def box(evidence: Evidence, skip: int | None = None) -> Place | None:
    """On each axis that restricts the mismatches, a range or a few runs of indices."""
    runs = {
        axis: found
        for axis in evidence.long_axes
        if axis != skip and (found := _runs(evidence, axis))
    }
    if not runs:
        return None

    def contains(cloud: Sample) -> Array:
        inside = np.ones(cloud.size, bool)
        for axis, ranges in runs.items():
            edges = [edge for run in ranges for edge in (run.start, run.stop)]
            inside &= np.searchsorted(edges, cloud.coordinates[axis], "right") % 2 == 1
        return inside

    freedom = sum(
        min(len(run), 2) * math.log(evidence.shape[axis]) for axis in runs for run in runs[axis]
    )
    description, is_tail = _box_text(evidence.shape, runs)
    ranges = [
        [(run.start, run.stop) for run in runs.get(axis, [range(length)])]
        for axis, length in enumerate(evidence.shape)
    ]
    return Place("region", description, contains, freedom, {"region": ranges}, is_tail)


def _runs(evidence: Evidence, axis: int, *, with_strays: bool = False) -> list[range]:
    along, length = evidence.wrong.coordinates[axis], evidence.shape[axis]
    used = nditer.distinct(along) if with_strays else used_indices(along)
    # A gap ends a run only if, with this many mismatches, it could not be empty by chance.
    density = along.size / used.size
    steps = np.diff(used)
    spacing = float(np.median(steps)) if density < _DENSE and steps.size else 1 / density
    is_complete = along.size >= evidence.total
    least_gap = (SIGNIFICANT / (2 if is_complete else 1) + math.log(used.size)) * spacing
    # In a sample, one index can be left thin by chance.
    if not is_complete and density < _SURELY_SEEN:
        least_gap = max(least_gap, 2)
    breaks = np.flatnonzero(steps - 1 >= least_gap)
    if breaks.size >= _MOST_RUNS:
        breaks = breaks[:0]
    starts, stops = used[np.r_[0, breaks + 1]].tolist(), (used[np.r_[breaks, -1]] + 1).tolist()
    if evidence.bounds is not None:  # They are exact, where a sample falls a little short.
        low, high = (int(each[axis]) for each in evidence.bounds)
        starts[0] = low if starts[0] - low <= least_gap else starts[0]
        stops[-1] = high + 1 if high + 1 - stops[-1] <= least_gap else stops[-1]
    ranges = list(map(range, starts, stops))
    covered = sum(map(len, ranges))
    if covered > MOST * length and len(ranges) > 1 and density < _SURELY_SEEN:
        return []  # Thin gaps among thin mismatches.
    if 2 * covered > length and np.isin(along, used, invert=True).any():
        # Beside most of the axis, the others are no strays: they merely have fewer mismatches.
        return _runs(evidence, axis, with_strays=True)
    return (
        ranges
        if along.size * math.log(length / covered) > SIGNIFICANT / 2 + math.log(length)
        else []
    )


def _box_text(shape: nditer.Shape, runs: Mapping[int, list[range]]) -> tuple[str, bool]:
    def spelled(run: range) -> str:
        return str(run.start) if len(run) == 1 else f"{run.start}:{run.stop}"

    parts, is_tail = [], False
    for axis, ranges in runs.items():
        noun = words.noun(axis, plural=len(ranges) > 1 or len(ranges[0]) > 1)
        parts.append(f"{noun} {', '.join(map(spelled, ranges))}")
        start, length = ranges[0].start, shape[axis]
        if len(ranges) == 1 and ranges[0].stop == length:
            tiles = [t for t in _TILES if start % t == 0 and t > length - start]
            if tiles:
                tile = next((t for t in tiles[::-1] if t <= _WARP), tiles[0])
                parts[-1] += f", the tail of {length} = {start // tile} x {tile} + {length - start}"
            else:
                parts[-1] += f", the last {length - start} of {length}" * (length - start > 1)
            is_tail |= bool(tiles) or start % _TILES[1] == 0
    description = (", and " if is_tail else " and ").join(parts)
    if all(len(ranges) == 1 for ranges in runs.values()) and len(shape) > 1:
        cut = words.subscript({axis: spelled(r[0]) for axis, r in runs.items()}, len(shape))
        description += " " + words.pasted(f"actual{cut}")
    return description, is_tail


def _flat_range(evidence: Evidence) -> Iterator[Place]:
    flat, listed = evidence.wrong.flat, evidence.outcome.listed
    start, stop = int(flat.min()), int(flat.max()) + 1
    if evidence.bounds is not None and not evidence.is_exhaustive:
        start = int(nditer.ravel_all([np.array(n) for n in listed[0].index], evidence.shape))
        if evidence.size - stop < SIGNIFICANT * (stop - start) / flat.size:
            stop = evidence.size
    is_tail = stop == evidence.size and start % _WARP == 0
    description = (
        f"one run of memory, actual.ravel()[{start}:{stop}]"
        + f", the last {stop - start} elements" * (stop == evidence.size)
    )
    yield Place(
        "region",
        description,
        lambda cloud: (cloud.flat >= start) & (cloud.flat < stop),
        2 * math.log(evidence.size),
        {"flat_range": (start, stop)},
        is_tail,
        is_loose=True,
    )


def _border(evidence: Evidence, axes: tuple[int, ...]) -> Iterator[Place]:
    shape = evidence.shape
    sides = {
        "a border": (True, True),
        "the leading edges": (True, False),
        "the trailing edges": (False, True),
    }
    for name, (leading, trailing) in sides.items():

        def depth(cloud: Sample, leading: bool = leading, trailing: bool = trailing) -> Array:
            distances = [cloud.coordinates[axis] for axis in axes if leading]
            distances += [shape[axis] - 1 - cloud.coordinates[axis] for axis in axes if trailing]
            nearest: Array = np.minimum.reduce(distances)
            return nearest

        depths = np.sort(depth(evidence.wrong.thinned(FAIR_SAMPLE)))
        width = int(depths[-1 - int(_STRAYS * depths.size)]) + 1
        if width <= _BORDER_DEPTH * min(shape[axis] for axis in axes):
            yield Place(
                "region",
                f"{name} of {words.axes_text(axes)}, {width} wide",
                lambda cloud, depth=depth, width=width: depth(cloud) < width,  # type: ignore[misc]
                math.log(_BORDER_CHOICES),
                {"axes": axes, "border": width, "leading": leading, "trailing": trailing},
            )


def _diagonals(evidence: Evidence, rows: int, columns: int) -> Place:
    def offsets(cloud: Sample) -> Array:
        difference: Array = cloud.coordinates[columns] - cloud.coordinates[rows]
        return difference

    found, shape = offsets(evidence.wrong), evidence.shape
    low, high = int(found.min()), int(found.max())
    # A triangle's far corner has so few elements that the mismatches may well miss it.
    if high > MOST * (shape[columns] - 1) and -low < MOST * (shape[rows] - 1):
        name, code, high = "the upper triangle", f"np.triu(actual, {low})", shape[columns]
    elif -low > MOST * (shape[rows] - 1) and high < MOST * (shape[columns] - 1):
        name, code, low = "the lower triangle", f"np.tril(actual, {high})", -shape[rows]
    else:
        name, code = "the diagonal" if low == high == 0 else f"diagonals {low} to {high}", ""
    if (rows, columns) != (len(shape) - 2, len(shape) - 1):
        name += f" of {words.axes_text((rows, columns))}"
    elif code:
        name += f", {text.unbroken(code)}"
    freedom = 2 * math.log(shape[rows] + shape[columns])
    return Place(
        "region",
        name,
        lambda cloud: (offsets(cloud) >= low) & (offsets(cloud) <= high),
        freedom,
        {"axes": (rows, columns), "diagonals": (low, high)},
        is_loose=True,
    )


def _cells(evidence: Evidence, *, tiles_only: bool) -> Iterator[Place]:
    """A few whole rows, matrices or tiles that share no box."""
    shape, wrong = evidence.shape, evidence.wrong.thinned(FAIR_SAMPLE)
    rows, columns = shape[-2:]
    tiles = [(rows, columns, "slice"), (1, columns, "row")]
    if tiles_only:
        tiles = [(n, n, "tile") for n in _SQUARE_TILES if 2 * n <= max(rows, columns)]
    for height, width, noun in tiles:

        def corners(cloud: Sample, height: int = height, width: int = width) -> Array:
            *_, row, column = cloud.coordinates
            first: Array = cloud.flat - row % height * columns - column % width
            return first

        used = used_indices(corners(wrong))
        if (
            used.size <= _MOST_CELLS
            and wrong.size >= _DENSE * used.size
            and evidence.total >= _CELL_FILL * used.size * height * width
        ):
            size = f" of {height} x {width}" * (noun == "tile")
            kept = len(shape) - {"slice": 2, "row": 1}.get(noun, 0)
            starts = [nditer.unravel(n, shape)[:kept] for n in used.tolist()]
            listed = text.listed((text.unbroken(text.bracketed(each)) for each in starts), 5)
            yield Place(
                "region",
                f"{text.counted(used.size, noun)}{size}, at {listed}",
                lambda cloud, corners=corners, used=used: np.isin(corners(cloud), used),  # type: ignore[misc]
                used.size * math.log(evidence.size / (height * width) + 1),
                {"corners": starts, "tile": (height, width)},
            )
