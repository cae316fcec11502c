"""The memory layouts in which an input can be tried, and checks on a tensor's layout.

The `place_*` functions only compute strides and offsets. `memory.GuardedCopies` makes the tensors.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from tensorprint import nditer
from tensorprint.descriptor import to_integers
from tensorprint.errors import BadValueError
from tensorprint.harness.memory import Placement, get_placement
from tensorprint.sources.base import Source

VECTOR_BYTES = 16  # the alignment that a 128-bit load needs
_PADDING = 3  # elements; an odd number, so that nothing stays aligned by luck


def place_in_layout(tensor: Any, layout: str) -> Placement:
    """Return the placement that `tensor` would have in the named layout.

    | layout       | as in                                             |
    |--------------|---------------------------------------------------|
    | contiguous   | a new tensor                                      |
    | column-major | Fortran order                                     |
    | transposed   | `x.mT`, of a tensor with the last two axes swapped |
    | permuted     | torch's channels-last: axis 1 is innermost        |
    | padded       | `x[..., :n]`, of a tensor with longer rows        |
    | stepped      | `x[..., ::2]`                                     |
    | offset       | `x[3:]`, of a flat buffer                         |
    """
    shape = tuple(tensor.shape)
    contiguous_strides = nditer.row_major_strides(shape)
    # A vector has only one row, so padding it would change nothing.
    if layout == "stepped" or (layout == "padded" and len(shape) == 1):
        return _make_placement(tensor, [2 * stride for stride in contiguous_strides])
    if layout == "padded" and shape:
        padded_shape = (*shape[:-1], shape[-1] + _PADDING)
        return _make_placement(tensor, nditer.row_major_strides(padded_shape))
    if layout == "offset":
        return _make_placement(tensor, contiguous_strides, offset=_PADDING)
    axes = list(range(len(shape)))
    axis_orders = {
        "column-major": axes[::-1],
        "permuted": [*axes[:1], *axes[2:], *axes[1:2]],
        "transposed": [*axes[:-2], *reversed(axes[-2:])],
    }
    return place_in_axis_order(tensor, axis_orders.get(layout, axes))


def place_in_axis_order(tensor: Any, order: Sequence[int]) -> Placement:
    """Return a placement with no gaps, whose axes lie in `order`, outermost first."""
    strides = nditer.row_major_strides(tuple(tensor.shape[axis] for axis in order))
    stride_of_axis = dict(zip(order, strides, strict=True))
    return _make_placement(tensor, [stride_of_axis[axis] for axis in range(len(order))])


def place_expanded(tensor: Any, axes: Sequence[int]) -> Placement:
    """Return a placement with a stride of 0 on `axes`, as `Tensor.expand` gives."""
    stored_shape = tuple(1 if axis in axes else length for axis, length in enumerate(tensor.shape))
    strides = list(nditer.row_major_strides(stored_shape))
    for axis in axes:
        strides[axis] = 0
    return _make_placement(tensor, strides)


def has_default_layout(tensor: Any) -> bool:
    """Return whether a tensor is contiguous, starts its storage, and is aligned for vector loads."""
    placement = get_placement(tensor)
    if placement.storage_offset or placement.address % VECTOR_BYTES:
        return False
    contiguous = place_in_layout(tensor, "contiguous")
    axes = zip(placement.strides, contiguous.strides, tensor.shape, strict=True)
    return all(stride == wanted or length < 2 for stride, wanted, length in axes)


def validate_axis_order(order: Sequence[int], rank: int | None, what: str) -> tuple[int, ...]:
    """Return `order` as a tuple, or raise if it is not a permutation of `rank` axes.

    A `rank` of None accepts any number of axes. `what` names the argument in the error.
    """
    axes = to_integers(what, order)
    if rank is None:
        rank = len(axes)
    if sorted(axes) != list(range(rank)):
        raise BadValueError(f"{what} is {axes}; give each of the {rank} axes once, outermost first")
    return axes


def has_axis_order(source: Source, order: Sequence[int]) -> bool:
    """Return whether a tensor's axes lie in memory in `order`. An axis of length 1 fits anywhere."""
    if not source.size:
        return True
    strides = source.strides or nditer.row_major_strides(source.shape)
    ordered_strides = [abs(strides[axis]) for axis in order if source.shape[axis] > 1]
    return all(outer > inner for outer, inner in itertools.pairwise(ordered_strides))


def _make_placement(tensor: Any, strides: Sequence[int], offset: int = 0) -> Placement:
    """Convert strides and an offset from elements to bytes."""
    byte_strides = tuple(stride * tensor.itemsize for stride in strides)
    byte_offset = offset * tensor.itemsize
    return Placement(address=byte_offset, strides=byte_strides, storage_offset=byte_offset)
