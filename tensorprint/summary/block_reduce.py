"""Pooling a region of a tensor onto a coarse grid, and finding the bounding box of a mask.

The grid divides the whole tensor into cells of shape `cell`, so a region may cover a cell only in
part. `xp` is the array API namespace of the library that holds the values.
"""

from __future__ import annotations

import itertools
from typing import Any

from tensorprint.nditer import Region, Shape
from tensorprint.sources.devices import first_true


def reduce_cells(xp: Any, operation: Any, values: Any, region: Region, cell: Shape) -> Any:
    """Reduce the values of a region with `operation`, to one result for each cell that it touches."""
    for axis, (part, step) in enumerate(zip(region, cell, strict=True)):
        if step > 1:
            values = _reduce_axis(xp, operation, values, axis, split_into_runs(part, step))
    return values


def count_in_cells(xp: Any, flags: Any, region: Region, cell: Shape) -> Any:
    """Count the true flags of a region in each cell that it touches."""

    def add_up(runs: Any, axis: int) -> Any:
        # Summing is much faster in a narrow integer type, so use one that cannot overflow.
        fits_int16 = runs.dtype == xp.int8 and runs.shape[axis] < 2**15
        return xp.sum(runs, axis=axis, dtype=xp.int16 if fits_int16 else xp.int32)

    return reduce_cells(xp, add_up, flags.view(xp.int8), region, cell)


def find_cells_under(region: Region, cell: Shape) -> Region:
    """Return the slices of the grid of cells that a region of the tensor touches."""
    return tuple(
        slice(part.start // step, -(-part.stop // step))
        for part, step in zip(region, cell, strict=True)
    )


def find_box_ends(xp: Any, flags: Any) -> tuple[list[Any], Any]:
    """Return the bounding box of the true flags, and the flags projected onto the last two axes.

    The box is a flat list: the first and the last flagged index of axis 0, then of axis 1, and so on.
    """
    ends, matrix = [], flags
    # Each axis becomes the first in turn, since that is the quick one to reduce.
    for _ in range(flags.ndim):
        lines = xp.reshape(flags, (flags.shape[0], -1))
        has_flag = xp.any(lines, axis=1) if lines.shape[1] > 1 else lines[:, 0]
        ends.append(first_true(xp, has_flag))
        ends.append(has_flag.shape[0] - 1 - first_true(xp, xp.flip(has_flag)))
        if flags.ndim == 2:
            matrix = flags
        flags = xp.any(flags, axis=0)
    return ends, matrix


def split_into_runs(part: slice, step: int) -> list[tuple[slice, int]]:
    """Split part of an axis into a partial cell, a run of whole cells, and another partial cell.

    Return those that are not empty, each as its slice within the part and the length of its cells.
    """
    length = part.stop - part.start
    head = min(-part.start % step, length)
    edges = (0, head, length - (length - head) % step, length)
    return [
        (slice(start, stop), min(step, stop - start))
        for start, stop in itertools.pairwise(edges)
        if stop > start
    ]


def _reduce_axis(
    xp: Any, operation: Any, values: Any, axis: int, runs: list[tuple[slice, int]]
) -> Any:
    """Reduce each cell along one axis, given the result of `split_into_runs` for that axis."""
    shape = tuple(values.shape)
    results = []
    for run, step in runs:
        part = values[(*[slice(None)] * axis, run, ...)]
        cells = xp.reshape(part, (*shape[:axis], -1, step, *shape[axis + 1 :]))
        results.append(operation(cells, axis=axis + 1))
    return xp.concat(results, axis=axis)
