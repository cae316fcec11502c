"""Moving values between NumPy arrays on the host and tensors of the user's framework."""

from __future__ import annotations

import sys
from typing import Any, Literal

import numpy as np

from tensorprint import dtypes
from tensorprint.comparison.comparators import EQUAL_VALUES
from tensorprint.dtypes import Array
from tensorprint.sources.resolve import as_leaf_source

Framework = Literal["numpy", "torch", "jax"]


def framework_of(tensor: object) -> Framework:
    """Return the framework of a tensor, without importing any. Anything unknown counts as NumPy."""
    if isinstance(tensor, getattr(sys.modules.get("torch"), "Tensor", ())):
        return "torch"
    if isinstance(tensor, getattr(sys.modules.get("jax"), "Array", ())):
        return "jax"
    return "numpy"


def to_host(tensor: object) -> Array:
    """Return a NumPy copy of any tensor, in its own dtype."""
    source = as_leaf_source(tensor).with_values()
    return np.array(source.read_whole())


def to_torch(values: Array) -> Any:
    """Return the values as a torch tensor on the CPU, which may share their memory."""
    torch = sys.modules["torch"]
    values = np.require(values, requirements=["C", "W"])
    info = dtypes.info(values.dtype)
    if info.extension:  # torch cannot take the types of ml_dtypes, only their bits.
        bits = torch.from_numpy(values.view(f"i{values.itemsize}"))
        return bits.view(getattr(torch, info.name))
    return torch.from_numpy(values)


def from_host(values: Array, *, like: Any) -> Any:
    """Return a contiguous copy of `values` with the framework, device and autograd state of `like`."""
    framework = framework_of(like)
    if framework == "jax":
        sharding = like.sharding if values.shape == like.shape else None
        return sys.modules["jax"].device_put(values, sharding)
    if framework == "numpy":
        return values.copy()
    tensor = to_torch(values.copy()).to(like.device).requires_grad_(like.requires_grad)
    if like.is_leaf:
        return tensor
    # torch lets a function change `like` in place, so the copy must not be a leaf either.
    with sys.modules["torch"].enable_grad():
        return tensor.clone()


def mask_unequal(left: Array, right: Array) -> Array:
    """Return a mask of the elements whose values differ, whatever the dtypes. NaN equals NaN."""
    return EQUAL_VALUES.mismatches([left, right])


def are_equal(left: Array, right: Array) -> bool:
    """Return whether two arrays have the same shape and values. NaN equals NaN."""
    return left.shape == right.shape and not mask_unequal(left, right).any()
