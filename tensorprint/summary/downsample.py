"""A whole tensor scaled down to a picture in which no NaN, inf or outlier is averaged away."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorprint import dtypes, nditer
from tensorprint.dtypes import Array
from tensorprint.nditer import Region, Shape
from tensorprint.sources import map_reduce
from tensorprint.sources.base import Source
from tensorprint.summary.block_reduce import cells_under, folded


class Overview(NamedTuple):
    block: Shape  # what one cell covers
    values: Array


def drawable(values: Array) -> Array:
    """Values as the float64 that pictures are drawn from; complex ones by magnitude."""
    wide = dtypes.widen(values)
    with np.errstate(all="ignore"):
        return (np.abs(wide) if wide.dtype.kind == "c" else wide).astype(np.float64)


def block_for(shape: Shape, most_cells: int, weights: Mapping[int, float]) -> Shape:
    """Powers of two, so that cells line up with tiles. An axis of more weight is reduced sooner."""
    block = [1] * len(shape)
    while math.prod(cells := nditer.grid_of(shape, block)) > most_cells:
        block[max(range(len(shape)), key=lambda k: (cells[k] - 1) * weights.get(k, 1))] *= 2
    return tuple(block)


def overview(source: Source, block: Shape, *, mean: bool = False) -> Overview:
    """For each cell, NaN if it has one, or else its value of the largest magnitude; or its mean."""
    grid = nditer.grid_of(source.shape, block)
    merge = functools.partial(_merge, mean)
    if mean or (entries := source.entries()) is None:
        pieces = map_reduce.reduced(
            [source],
            functools.partial(_folds, block, mean),
            functools.partial(_placed, block),
            merge,
        )
        reach = np.zeros((2, *grid))
        for place, piece in pieces:
            reach[place] = (np.add if mean else np.maximum)(reach[place], piece)
    else:
        reach = _sparse_reach(*entries, source.shape, block)
    if not mean:
        return Overview(block, np.where(reach[1] > reach[0], -reach[1], reach[0]))
    edges = [
        np.diff(np.arange(0, n, step), append=n)
        for n, step in zip(source.shape, block, strict=True)
    ]
    return Overview(block, reach[0] / math.prod(np.ix_(*edges)))


def _sparse_reach(flat: Array, values: Array, shape: Shape, block: Shape) -> Array:
    cells = tuple(c // n for c, n in zip(nditer.unravel_all(flat, shape), block, strict=True))
    reach = np.zeros((2, *nditer.grid_of(shape, block)))
    for side, sign in zip(reach, (1, -1), strict=True):
        np.maximum.at(side, cells, sign * drawable(values))
    return reach


def _folds(block: Shape, mean: bool, xp: Any, region: Region, arrays: Sequence[Any]) -> list[Any]:
    values = arrays[0]
    if not xp.isdtype(values.dtype, "real floating"):
        values = (
            xp.abs(values)
            if xp.isdtype(values.dtype, "complex floating")
            else xp.astype(values, xp.float32)
        )
    return [
        folded(xp, each, values, region, block) for each in ([xp.sum] if mean else [xp.max, xp.min])
    ]


def _placed(block: Shape, region: Region, found: Sequence[Array]) -> list[tuple[Any, Array]]:
    """How far each cell reaches above zero and below it, and where those cells lie."""
    return [((slice(None), *cells_under(region, block)), np.stack([found[0], -found[-1]]))]


def _merge(mean: bool, parts: Sequence[list[tuple[Any, Array]]]) -> list[tuple[Any, Array]]:
    merged: dict[str, tuple[Any, Array]] = {}
    for place, piece in itertools.chain.from_iterable(parts):
        if (key := repr(place)) in merged:
            piece = (np.add if mean else np.maximum)(merged[key][1], piece, dtype=np.float64)
        merged[key] = place, piece
    return list(merged.values())
