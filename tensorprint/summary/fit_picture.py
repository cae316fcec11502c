"""Gathering the most detailed picture of a tensor, or of a pair, that fits a number of bytes."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tensorprint import dtypes, nditer
from tensorprint.dtypes import DType
from tensorprint.nditer import Index, Region, Shape, Shown
from tensorprint.sources.base import Source
from tensorprint.summary import extremes
from tensorprint.summary.downsample import FindMismatches, choose_block, downsample, read_region
from tensorprint.summary.picture import Elements, Picture

# As base64, beside the script and a table, this many bytes make a page of under 2 MB.
MAX_PICTURE_BYTES = 1_200_000
_MAX_SIZE = 2**53  # The page's script holds positions as float64.
_WINDOW_SIDE = 7  # The rows and columns of the table that the page shows around an element.
_MIN_ELEMENTS = 64  # Enough for all the elements that one block of a comparison may keep.
# NaNs, infinities and mismatches are kept one by one while a kind takes at most this share.
_RARE_SHARE = 1 / 16
_LONGDOUBLE_BYTES = 48  # The page is given its digits as text.


def can_draw(source: Source) -> bool:
    """Return whether a tensor holds numbers, and enough of them for a picture."""
    return dtypes.info(source.dtype).kind != "text" and 2 <= source.size <= _MAX_SIZE


def choose_plane(shape: Shape) -> tuple[int, ...]:
    """Return the axes to draw by default: the last two that are longer than 1, or the only one."""
    return tuple(axis for axis, length in enumerate(shape) if length > 1)[-2:]


def fit_picture(
    sources: Sequence[Source],
    max_bytes: int,
    plane: Sequence[int],
    *,
    focus: Index | None = None,
    find_mismatches: FindMismatches | None = None,
) -> Picture:
    """Return all the elements if they fit in `max_bytes` of a page, and else a reduced picture.

    A reduced one also holds the neighbours of the element at `focus`. `sources` are as for
    `downsample`.
    """
    shape = sources[0].shape
    sides = sources[:2]
    element_bytes = sum(_count_bytes(side.dtype) + 1 / 8 for side in sides)  # with a flag each
    if find_mismatches is not None:
        element_bytes += 1 / 8
    if sources[0].size * element_bytes <= max_bytes:
        whole = read_region(sources, nditer.full_region(shape), find_mismatches)
        return Picture(shape, (1,) * len(shape), whole)

    element_bytes += np.min_scalar_type(sources[0].size).itemsize  # for its position
    max_elements = int(max_bytes / element_bytes) - _WINDOW_SIDE**2
    max_elements = max(max_elements, _MIN_ELEMENTS)
    keep_all_up_to = int(max_elements * _RARE_SHARE)
    # A minimum and a maximum of each side, and for a pair a mismatch.
    per_block = 2 if find_mismatches is None else 5
    block = choose_block(shape, max_elements // per_block, plane, (1,) * len(shape))
    with np.errstate(all="ignore"):
        elements = downsample(sources, block, find_mismatches, keep_all_up_to)
        while elements.size > max_elements:  # Special values in many blocks take more room.
            block_count = math.prod(nditer.grid_shape(shape, block))
            block = choose_block(shape, block_count - 1, plane, block)
            elements = extremes.thin_out(elements, shape, block, keep_all_up_to)
    if focus is not None:
        window = _read_window(sources, _choose_window(shape, plane, focus), find_mismatches)
        elements = _join_in_order([elements, window])
    return Picture(shape, block, elements)


def _count_bytes(dtype: DType) -> float:
    """Return the most that one value takes in a page, before base64."""
    info = dtypes.info(dtype)
    if info.kind == "bool":
        return 1 / 8
    if info.format is None:
        return info.wide.itemsize
    part_bytes = _LONGDOUBLE_BYTES if info.format.bits > 64 else max(info.format.bits // 8, 2)
    return 2 * part_bytes if info.kind == "complex" else part_bytes


def _choose_window(shape: Shape, plane: Sequence[int], centre: Index) -> Region:
    runs = [
        Shown.around(length, _WINDOW_SIDE if axis in plane else 1, centre[axis]).head
        for axis, length in enumerate(shape)
    ]
    return tuple(slice(run.start, run.stop) for run in runs)


def _read_window(
    sources: Sequence[Source], region: Region, find_mismatches: FindMismatches | None
) -> Elements:
    elements = read_region(sources, region, find_mismatches)
    within = nditer.unravel_all(np.arange(elements.size), nditer.region_shape(region))
    indices = [part.start + index for part, index in zip(region, within, strict=True)]
    return elements._replace(positions=nditer.ravel_all(indices, sources[0].shape))


def _join_in_order(parts: Sequence[Elements]) -> Elements:
    """Return the elements of several lists in row-major order, each once."""
    joined = Elements.concatenate(parts)
    assert joined.positions is not None
    return joined.take(np.unique(joined.positions, return_index=True)[1])
