"""Small results from a block of any array library: one for each cell of a grid, or the box around flags."""

from __future__ import annotations

import itertools
from typing import Any

from tensorprint.nditer import Region, Shape
from tensorprint.sources.devices import first_true


def folded(xp: Any, operation: Any, values: Any, region: Region, cell: Shape) -> Any:
    """The values of a region, reduced over each cell that it touches."""
    for axis, (part, step) in enumerate(zip(region, cell, strict=True)):
        values = (
            _fold(xp, operation, values, axis, -part.start % step, step) if step > 1 else values
        )
    return values


def counted(xp: Any, flags: Any, region: Region, cell: Shape) -> Any:
    def total(runs: Any, axis: int) -> Any:
        # Counting is quick only in a narrow type.
        is_short = runs.dtype == xp.int8 and runs.shape[axis] < 2**15
        return xp.sum(runs, axis=axis, dtype=xp.int16 if is_short else xp.int32)

    return folded(xp, total, flags.view(xp.int8), region, cell)


def cells_under(region: Region, cell: Shape) -> Region:
    return tuple(slice(p.start // n, -(-p.stop // n)) for p, n in zip(region, cell, strict=True))


def box_ends(xp: Any, flags: Any) -> tuple[list[Any], Any]:
    """For each axis, the first and the last index with a flag; and the flags of the last two axes."""
    ends, matrix = [], flags
    for _ in range(flags.ndim):  # Each axis is the first in turn, which is the quick one to reduce.
        lines = xp.reshape(flags, (flags.shape[0], -1))
        used = xp.any(lines, axis=1) if lines.shape[1] > 1 else lines[:, 0]
        ends += [first_true(xp, used), used.shape[0] - 1 - first_true(xp, xp.flip(used))]
        matrix, flags = flags if flags.ndim == 2 else matrix, xp.any(flags, axis=0)
    return ends, matrix


def _fold(xp: Any, operation: Any, values: Any, axis: int, lead: int, step: int) -> Any:
    """Reduce runs of `step` along an axis, after a shorter run of `lead`."""
    shape, length = tuple(values.shape), values.shape[axis]
    lead = min(lead, length)
    parts = []
    for start, stop in itertools.pairwise((0, lead, length - (length - lead) % step, length)):
        if stop > start:
            runs = values[(*[slice(None)] * axis, slice(start, stop), ...)]
            runs = xp.reshape(
                runs, (*shape[:axis], -1, min(step, stop - start), *shape[axis + 1 :])
            )
            parts.append(operation(runs, axis=axis + 1))
    return xp.concat(parts, axis=axis)
