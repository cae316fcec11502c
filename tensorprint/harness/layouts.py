"""The memory layouts in which an input can be tried, and checks on a tensor's axis order."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from tensorprint import nditer
from tensorprint.descriptor import integers
from tensorprint.errors import BadValueError
from tensorprint.harness.memory import Placement, placement_of
from tensorprint.sources.base import Source

# Each layout, and the least rank at which it differs from those before it.
LEAST_RANKS = {"column-major": 2, "permuted": 3, "padded": 1, "offset": 0}
_PADDING = 3  # elements: odd, so that nothing stays aligned


def placement_in(layout: str, tensor: Any) -> Placement:
    """Where `tensor` would lie in one of LEAST_RANKS, or "contiguous", "transposed" or "stepped"."""
    shape = tuple(tensor.shape)
    axes = list(range(len(shape)))
    if layout == "stepped" or (layout == "padded" and len(shape) == 1):
        return _placement(tensor, [2 * step for step in nditer.row_major_strides(shape)])
    if layout == "padded" and shape:
        return _placement(tensor, nditer.row_major_strides((*shape[:-1], shape[-1] + _PADDING)))
    if layout == "offset":
        return _placement(tensor, nditer.row_major_strides(shape), _PADDING)
    orders = {
        "column-major": axes[::-1],
        "permuted": [*axes[:1], *axes[2:], *axes[1:2]],
        "transposed": [*axes[:-2], *axes[-2:][::-1]],
    }
    return placement_in_order(orders.get(layout, axes), tensor)


def placement_in_order(order: Sequence[int], tensor: Any) -> Placement:
    """Densely packed, with the axes in that order, outermost first."""
    strides = nditer.row_major_strides(tuple(tensor.shape[axis] for axis in order))
    by_axis = dict(zip(order, strides, strict=True))
    return _placement(tensor, [by_axis[axis] for axis in range(len(order))])


def expanded_placement(axes: Sequence[int], tensor: Any) -> Placement:
    """With a stride of 0 on those axes."""
    kept = tuple(1 if axis in axes else length for axis, length in enumerate(tensor.shape))
    strides = nditer.row_major_strides(kept)
    return _placement(tensor, [0 if axis in axes else step for axis, step in enumerate(strides)])


def is_plain(tensor: Any) -> bool:
    """Whether it is contiguous, at the start of its storage, and aligned for a 16-byte load."""
    address, strides, storage_offset = placement_of(tensor)
    wanted = placement_in("contiguous", tensor).strides
    return not (storage_offset or address % 16) and all(
        step == dense or length < 2
        for step, dense, length in zip(strides, wanted, tensor.shape, strict=True)
    )


def _placement(tensor: Any, strides: Sequence[int], offset: int = 0) -> Placement:
    itemsize = tensor.itemsize
    return Placement(offset * itemsize, tuple(s * itemsize for s in strides), offset * itemsize)


def checked_order(order: Sequence[int], rank: int | None, what: str) -> tuple[int, ...]:
    axes = integers(what, order)
    rank = len(axes) if rank is None else rank
    if sorted(axes) != list(range(rank)):
        raise BadValueError(f"{what} is {axes}; give each of the {rank} axes once, outermost first")
    return axes


def follows(source: Source, order: Sequence[int]) -> bool:
    """Whether its axes lie in memory in that order. Axes of length 1 can be anywhere."""
    strides = source.strides or nditer.row_major_strides(source.shape)
    steps = [abs(strides[axis]) for axis in order if source.shape[axis] > 1]
    return not source.size or all(outer > inner for outer, inner in itertools.pairwise(steps))
