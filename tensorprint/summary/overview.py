"""A whole tensor scaled down to a picture in which no NaN, inf or outlier is averaged away."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorprint import dtypes
from tensorprint.dtypes import Array
from tensorprint.nditer import Region, Shape
from tensorprint.sources import passes
from tensorprint.sources.base import Source, split_mask
from tensorprint.summary.grid import Grid

PICTURE_CELLS = 128


class Overview(NamedTuple):
    grid: Grid
    values: Array  # for each cell: NaN if it has one, else its value of the largest magnitude


def drawable(values: Array) -> Array:
    """Values as the float64 that pictures are drawn from; complex ones by magnitude."""
    wide = dtypes.widen(values)
    with np.errstate(all="ignore"):
        return (np.abs(wide) if wide.dtype.kind == "c" else wide).astype(np.float64)


def overview(source: Source) -> Overview:
    grid = Grid.over(source.shape, PICTURE_CELLS, PICTURE_CELLS)
    if (entries := source.entries()) is None:
        job = functools.partial(_task_reach, grid, source.shape)
        above, below = passes.run([source], job, functools.partial(_merge, grid))
    else:
        above, below = reach = np.zeros((2, *grid.shape))
        for side, values in zip(reach, (drawable(entries[1]), -drawable(entries[1])), strict=True):
            with np.errstate(invalid="ignore"):
                np.maximum.at(side, grid.cells_of(entries[0]), values)
    return Overview(grid, np.where(below > above, -below, above))


def _task_reach(grid: Grid, shape: Shape, region: Region, arrays: Sequence[Array]) -> Array:
    """How far each cell reaches above zero, and how far below."""
    data, mask = split_mask(arrays[0])
    values = drawable(data) if mask is None else np.where(mask, 0, drawable(data))
    reach = np.zeros((2, *grid.shape))
    grid.accumulate(np.maximum, reach[0], values, region, shape)
    grid.accumulate(np.minimum, reach[1], values, region, shape)
    reach[1] *= -1
    return reach


def _merge(grid: Grid, parts: Sequence[Array]) -> Array:
    return functools.reduce(np.maximum, parts, np.zeros((2, *grid.shape)))
