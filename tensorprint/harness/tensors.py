"""Moving values between NumPy on the host and the user's own framework."""

from __future__ import annotations

import sys
from typing import Any, Literal

import numpy as np

from tensorprint import dtypes, nditer
from tensorprint.comparison.comparators import WithinTolerance
from tensorprint.comparison.tolerance import ToleranceFormula
from tensorprint.dtypes import Array
from tensorprint.sources.resolve import as_leaf_source

Framework = Literal["numpy", "torch", "jax"]


def framework_of(tensor: object) -> Framework:
    if isinstance(tensor, getattr(sys.modules.get("torch"), "Tensor", ())):
        return "torch"
    if isinstance(tensor, getattr(sys.modules.get("jax"), "Array", ())):
        return "jax"
    return "numpy"


def to_host(tensor: object) -> Array:
    """A NumPy copy of any tensor, in its own dtype."""
    source = as_leaf_source(tensor).with_values()
    return np.array(source.read(nditer.whole(source.shape)))


def to_float64(values: Array) -> Array:
    """The same values in float64, or in complex128 if they are complex."""
    widened = dtypes.widen(values)
    return widened.astype(np.result_type(widened.dtype, np.float64), copy=False)


def to_torch(values: Array) -> Any:
    """A torch tensor on the CPU, which may share memory with `values`."""
    torch = sys.modules["torch"]
    values = np.require(values, requirements=["C", "W"])
    described = dtypes.info(values.dtype)
    if described.extension:  # torch cannot take the types of ml_dtypes, only their bits.
        bits = torch.from_numpy(values.view(f"i{values.itemsize}"))
        return bits.view(getattr(torch, described.name))
    return torch.from_numpy(values)


def like(original: Any, values: Array) -> Any:
    """`values` in the framework of `original` and on its device, densely packed."""
    framework = framework_of(original)
    if framework == "jax":
        sharding = original.sharding if values.shape == original.shape else None
        return sys.modules["jax"].device_put(values, sharding)
    if framework == "torch":
        tensor = to_torch(values.copy()).to(original.device).requires_grad_(original.requires_grad)
        with sys.modules["torch"].enable_grad():  # A leaf could not be changed in place.
            return tensor if original.is_leaf else tensor.clone()
    return values.copy()


def differing(left: Array, right: Array) -> Array:
    """Where two arrays hold other values. NaN equals NaN."""
    return WithinTolerance("", True, ToleranceFormula(0, 0)).mismatches([left, right])
