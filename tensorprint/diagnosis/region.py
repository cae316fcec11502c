"""Mismatches confined to a box, a few slices or tiles, a border, a triangle or a flat range."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from tensorprint import nditer
from tensorprint.diagnosis import words
from tensorprint.diagnosis.evidence import SIGNIFICANT, Cloud, Evidence
from tensorprint.dtypes import Array
from tensorprint.formatting import text

_MOST_RUNS = 8
_MOST_CELLS = 16
_STRAYS = 0.03  # the share of the mismatches that a shape may leave out at each side


class Place(NamedTuple):
    kind: str
    text: str
    contains: Callable[[Cloud], Array]
    freedom: float  # the log of the number of places that this one was picked from
    advice: str = ""
    is_tile_tail: bool = False
    fill: float = 0  # the share of it that is wrong


def candidates(evidence: Evidence) -> Iterator[Place]:
    """Simplest first. Whether one is tight, and beyond chance, is for the caller to say."""
    if (found := box(evidence)) is not None:
        yield found
    pairs = list(itertools.combinations(evidence.long_axes[-4:], 2))[::-1]
    if pairs:
        yield from _flat_range(evidence)
    for pair in pairs:
        yield from _border(evidence, pair)
        yield _diagonals(evidence, *pair)
    if len(evidence.long_axes) > 2:
        yield from _border(evidence, tuple(evidence.long_axes[-3:]))
    if pairs:
        yield from _cells(evidence)


def used_indices(along: Array) -> Array:
    """The indices that have mismatches, less those that have only a stray few."""
    indices, counts = np.unique(along, return_counts=True)
    stray = counts * 16 < counts.max()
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

    def contains(cloud: Cloud) -> Array:
        inside = np.ones(cloud.size, bool)
        for axis, ranges in runs.items():
            edges = [edge for run in ranges for edge in (run.start, run.stop)]
            inside &= np.searchsorted(edges, cloud.coordinates[axis], "right") % 2 == 1
        return inside

    freedom = sum(
        min(len(run), 2) * math.log(evidence.shape[axis]) for axis in runs for run in runs[axis]
    )
    description, is_tail = _box_text(evidence.shape, runs)
    return Place(
        "region", description, contains, freedom, "A bug in the tail tile?" * is_tail, is_tail
    )


def _runs(evidence: Evidence, axis: int) -> list[range]:
    along, length = evidence.wrong.coordinates[axis], evidence.shape[axis]
    used = used_indices(along)
    # A gap ends a run only if, with this many mismatches, it could not be empty by chance.
    density = along.size / used.size
    steps = np.diff(used)
    spacing = float(np.median(steps)) if density < 4 and steps.size else 1 / density
    is_complete = along.size >= evidence.total
    least_gap = (SIGNIFICANT / (2 if is_complete else 1) + math.log(used.size)) * spacing
    if not is_complete and density < 64:  # In a sample, one index can be left thin by chance.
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
        noun = words.slice_noun(axis, shape) + "s" * (len(ranges) > 1 or len(ranges[0]) > 1)
        parts.append(f"{noun} {', '.join(map(spelled, ranges))}")
        start, length = ranges[0].start, shape[axis]
        if len(ranges) == 1 and ranges[0].stop == length:
            tiles = [
                t
                for t in (4, 8, 16, 32, 64, 128, 256, 512, 1024)
                if start % t == 0 and t > length - start
            ]
            if tiles:
                tile = next((t for t in tiles[::-1] if t <= 32), tiles[0])
                parts[-1] += f", the tail of {length} = {start // tile} x {tile} + {length - start}"
            else:
                parts[-1] += f", the last {length - start} of {length}" * (length - start > 1)
            is_tail |= bool(tiles) or start % 8 == 0
    description = (", and " if is_tail else " and ").join(parts)
    if all(len(ranges) == 1 for ranges in runs.values()) and len(shape) > 1:
        cut = words.subscript({axis: spelled(r[0]) for axis, r in runs.items()}, len(shape))
        description += f" (actual{cut})"
    return description, is_tail


def _flat_range(evidence: Evidence) -> Iterator[Place]:
    flat, listed = evidence.wrong.flat, evidence.outcome.listed
    start, stop = int(flat.min()), int(flat.max()) + 1
    if evidence.bounds is not None and not evidence.is_exhaustive:
        start = int(nditer.ravel_all([np.array(n) for n in listed[0].index], evidence.shape))
        if evidence.size - stop < 8 * (stop - start) / flat.size:
            stop = evidence.size
    is_tail = stop == evidence.size and start % 32 == 0
    description = (
        f"one run of memory, actual.ravel()[{start}:{stop}]"
        + f", the last {stop - start} elements" * (stop == evidence.size)
    )
    yield Place(
        "region",
        description,
        lambda cloud: (cloud.flat >= start) & (cloud.flat < stop),
        2 * math.log(evidence.size),
        is_tile_tail=is_tail,
    )


def _border(evidence: Evidence, axes: tuple[int, ...]) -> Iterator[Place]:
    shape = evidence.shape
    sides = {
        "a border": (True, True),
        "the leading edges": (True, False),
        "the trailing edges": (False, True),
    }
    for name, (leading, trailing) in sides.items():

        def depth(cloud: Cloud, leading: bool = leading, trailing: bool = trailing) -> Array:
            distances = [cloud.coordinates[axis] for axis in axes if leading]
            distances += [shape[axis] - 1 - cloud.coordinates[axis] for axis in axes if trailing]
            nearest: Array = np.minimum.reduce(distances)
            return nearest

        depths = np.sort(depth(evidence.wrong.thinned(4096)))
        width = int(depths[-1 - int(_STRAYS * depths.size)]) + 1
        if width * 3 <= min(shape[axis] for axis in axes):
            yield Place(
                "region",
                f"{name} of {words.axes_text(axes)}, {width} wide",
                lambda cloud, depth=depth, width=width: depth(cloud) < width,  # type: ignore[misc]
                math.log(64),
                "Padding, or a halo?" if leading else "Bounds checks in the edge tiles?",
            )


def _diagonals(evidence: Evidence, rows: int, columns: int) -> Place:
    def offsets(cloud: Cloud) -> Array:
        difference: Array = cloud.coordinates[columns] - cloud.coordinates[rows]
        return difference

    found, shape = offsets(evidence.wrong), evidence.shape
    low, high = int(found.min()), int(found.max())
    # A triangle's far corner has so few elements that the mismatches may well miss it.
    if high > 0.7 * (shape[columns] - 1) and -low < 0.7 * (shape[rows] - 1):
        name, high = f"the upper triangle, np.triu(actual, {low})", shape[columns]
    elif -low > 0.7 * (shape[rows] - 1) and high < 0.7 * (shape[columns] - 1):
        name, low = f"the lower triangle, np.tril(actual, {high})", -shape[rows]
    else:
        name = "the diagonal" if low == high == 0 else f"diagonals {low} to {high}"
    if (rows, columns) != (len(shape) - 2, len(shape) - 1):
        name = f"{name.partition(',')[0]} of {words.axes_text((rows, columns))}"
    freedom = 2 * math.log(shape[rows] + shape[columns])
    return Place(
        "region",
        name,
        lambda cloud: (offsets(cloud) >= low) & (offsets(cloud) <= high),
        freedom,
        "A mask, or symmetry?",
    )


def _cells(evidence: Evidence) -> Iterator[Place]:
    """A few whole rows, matrices or tiles that share no box."""
    shape, wrong = evidence.shape, evidence.wrong.thinned(4096)
    rows, columns = shape[-2:]
    tiles = [(rows, columns, "slice"), (1, columns, "row")]
    tiles += [(n, n, "tile") for n in (128, 64, 32, 16, 8) if n < max(rows, columns)]
    for height, width, noun in tiles:

        def corners(cloud: Cloud, height: int = height, width: int = width) -> Array:
            *_, row, column = cloud.coordinates
            first: Array = cloud.flat - row % height * columns - column % width
            return first

        used = used_indices(corners(wrong))
        if (
            used.size <= _MOST_CELLS
            and wrong.size >= 4 * used.size
            and evidence.total >= 0.3 * used.size * height * width
        ):
            size = f" of {height} x {width}" * (noun == "tile")
            kept = len(shape) - {"slice": 2, "row": 1}.get(noun, 0)
            starts = [text.bracketed(nditer.unravel(n, shape)[:kept]) for n in used.tolist()]
            yield Place(
                "region",
                f"{text.counted(used.size, noun)}{size}, at {text.listed(starts, 4)}",
                lambda cloud, corners=corners, used=used: np.isin(corners(cloud), used),  # type: ignore[misc]
                used.size * math.log(evidence.size / (height * width) + 1),
            )
