"""Copies of a tensor, in its own memory layout or in another."""

from __future__ import annotations

import copy
import itertools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorprint import nditer, trees
from tensorprint.descriptor import Layout, integers
from tensorprint.errors import BadValueError
from tensorprint.nditer import Shape
from tensorprint.sources.base import Source
from tensorprint.sources.resolve import Backed, is_tensor

OTHER_LAYOUTS = ("column-major", "permuted", "padded", "offset")
_PADDING = 3  # elements: odd, so that nothing stays aligned


def copied(tree: Any, layout: str | None = None) -> Any:
    """A copy of the same type and device, with the same strides or in one of OTHER_LAYOUTS."""
    if trees.children(tree, is_tensor) is not None:
        # deepcopy keeps the containers' types, and takes from the memo what is already copied.
        return copy.deepcopy(
            tree,
            {id(leaf): copied(leaf, layout) for leaf in trees.leaves(tree, is_tensor).values()},
        )
    if isinstance(tree, Backed):
        tree = np.asarray(tree)
    if has_strides(tree):
        if layout is not None:
            return _in_layout(tree, layout)
        strides = _strides(tree)
        if strides is not None:
            return _relaid(tree, strides, 0)
    if _is_torch(tree):
        return tree.detach().clone().requires_grad_(tree.requires_grad)
    return tree.copy() if hasattr(tree, "copy") and is_tensor(tree) else copy.deepcopy(tree)


def has_strides(tensor: Any) -> bool:
    """Whether its layout is ours to choose. A JAX array, for one, has none."""
    if _is_torch(tensor):
        return bool(
            tensor.layout == sys.modules["torch"].strided
            and not (tensor.is_quantized or tensor.is_nested)
        )
    return (
        type(tensor) in (np.ndarray, np.memmap)
        and not tensor.dtype.hasobject
        and tensor.itemsize > 0
    )


def _in_layout(tensor: Any, layout: str) -> Any:
    shape = tuple(tensor.shape)
    axes = list(range(len(shape)))
    if layout == "padded" and shape:
        return _relaid(
            tensor,
            nditer.row_major_strides((*shape[:-1], shape[-1] + _PADDING))
            if len(shape) > 1
            else (2,),
            0,
        )
    order = {"column-major": axes[::-1], "permuted": [*axes[:1], *axes[2:], *axes[1:2]]}.get(
        layout, axes
    )
    return _relaid(tensor, _strides_in_order(shape, order), _PADDING * (layout == "offset"))


def in_order(tensor: Any, order: Sequence[int]) -> Any:
    return _relaid(tensor, _strides_in_order(tuple(tensor.shape), order), 0)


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


def _is_torch(tensor: Any) -> bool:
    return "torch" in sys.modules and isinstance(tensor, sys.modules["torch"].Tensor)


def _strides(tensor: Any) -> tuple[int, ...] | None:
    """In elements; None where a copy with them would overlap itself or be needlessly large."""
    if _is_torch(tensor):
        strides = tensor.stride()
    elif any(step % tensor.itemsize for step in tensor.strides):
        return None
    else:
        strides = tuple(step // tensor.itemsize for step in tensor.strides)
    layout = Layout("uint8", tensor.shape, strides)
    overlaps = (
        any(step == 0 and n > 1 for step, n in zip(strides, tensor.shape, strict=True))
        or layout.space < layout.size
    )
    return None if overlaps or layout.space > 8 * layout.size + 2**16 else layout.strides


def _strides_in_order(shape: Shape, order: Sequence[int]) -> tuple[int, ...]:
    steps = dict(
        zip(order, nditer.row_major_strides(tuple(shape[axis] for axis in order)), strict=True)
    )
    return tuple(steps[axis] for axis in range(len(shape)))


def _relaid(tensor: Any, strides: Sequence[int], offset: int) -> Any:
    """The gaps are all ones in bits, which is NaN in most floats, so that reading them shows."""
    layout = Layout("uint8", tensor.shape, strides)
    size = (layout.space + offset) * tensor.itemsize
    if not _is_torch(tensor):
        relaid = Layout(tensor.dtype, tensor.shape, strides).view(
            np.full(size, 255, np.uint8), offset * tensor.itemsize
        )
        relaid[...] = tensor
        return relaid
    torch = sys.modules["torch"]
    memory = torch.full((size,), 255, dtype=torch.uint8, device=tensor.device).view(tensor.dtype)
    relaid = memory.as_strided(tensor.shape, strides, offset).copy_(tensor.detach())
    return relaid.detach().requires_grad_(tensor.requires_grad)
