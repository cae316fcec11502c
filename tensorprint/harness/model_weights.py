"""Facts about a torch module's weights: how many there are, and how they were rounded."""

from __future__ import annotations

import inspect
import itertools
import math
import zlib
from typing import Any

import numpy as np
import torch

from tensorprint.dtypes import Array

NARROW_DTYPES = (torch.bfloat16, torch.float16)

_SAMPLE_SIZE = 256
_CHUNK_SIZE = 2**20  # elements, so that no temporary is as large as a weight
# A mantissa that is a multiple of this, as in 1 or 0.75, is no evidence of rounding.
_SIMPLE_MANTISSA = 2**-4
# Marks are taken where a weight could be cut into halves, thirds or quarters.
_MARKS_PER_AXIS = 12
_MARK_LENGTH = 8
_MIN_DISTINCT_IN_MARK = 3  # A run with fewer distinct values, such as zeros, occurs by chance.


def get_own_weights(module: Any) -> dict[str, Any]:
    """Return a module's initialised parameters and buffers by name, without its children's."""
    named = itertools.chain(
        module.named_parameters(recurse=False), module.named_buffers(recurse=False)
    )
    weights = {name: tensor for name, tensor in named if not torch.nn.parameter.is_lazy(tensor)}
    return weights | _unpack_weight(module)


def _unpack_weight(module: Any) -> dict[str, Any]:
    """Return the weight of a layer of `torch.ao.nn.quantized`, which only a method gives."""
    has_method = inspect.isfunction(getattr(type(module), "weight", None))
    is_torchs_own = type(module).__module__.startswith("torch.ao.")
    return {"weight": module.weight()} if has_method and is_torchs_own else {}


def count_weights(module: Any) -> int:
    """Return the number of weight elements in a module and its children.

    If there are matrices, vectors do not count: a port may fold a bias or a norm into a matrix.
    A vector may have axes of length 1, as a weight norm's gain does.
    """
    unpacked = [weight for part in module.modules() for weight in _unpack_weight(part).values()]
    tensors = [*module.parameters(), *unpacked] or list(module.buffers())
    tensors = [tensor for tensor in tensors if not torch.nn.parameter.is_lazy(tensor)]
    matrices = [tensor for tensor in tensors if tensor.ndim > 1]
    matrices = [tensor for tensor in matrices if tensor.numel() > max(tensor.shape)] or matrices
    return sum(tensor.numel() for tensor in matrices or tensors)


def compute_checksums(module: Any, dtype: Any) -> list[int]:
    """Return a checksum of each of a module's own matrices, or else of its first vector.

    Neither reordering the elements nor rounding them to `dtype` changes a checksum.
    """
    tensors = [tensor for tensor in module.parameters(recurse=False) if is_plain_float(tensor)]
    matrices = [tensor for tensor in tensors if tensor.ndim > 1]
    return [int(to_bits(tensor, dtype).sum()) for tensor in matrices or tensors[:1]]


def compute_marks(module: Any) -> dict[str, list[int]]:
    """Return, for each of a module's own parameters, its marks: hashes of a few short slices.

    A copy of a parameter shares marks with it even if it is transposed, split, fused or rounded.
    Each slice is hashed in both 16-bit dtypes. A mark of 0 is a placeholder for a slice that cannot
    identify the parameter.
    """
    marks: dict[str, list[int]] = {}
    for name, tensor in module.named_parameters(recurse=False):
        if is_plain_float(tensor):
            marks[name] = [
                _hash_run(run) if tensor.dtype == dtype or tensor.itemsize > 2 else 0
                for runs in _take_runs(tensor.detach())
                for dtype in NARROW_DTYPES
                for run in to_bits(runs, dtype).cpu().numpy()
            ]
    return marks


def compute_products(weight: Any, gradient: Any) -> list[list[float]]:
    """Return the sums, and then the norms, of a gradient times some functions of its weight.

    No change of layout affects them, unless the gradient is laid out unlike its weight.
    """
    sums, squares = np.zeros((2, 3))
    rows = max(_CHUNK_SIZE * len(weight) // weight.numel(), 1)
    with torch._C._DisableTorchDispatch():
        chunks = (x.detach().to_dense().split(rows) for x in (weight, gradient))
        for weights, gradients in zip(*chunks, strict=True):
            values = weights.float()
            products = torch.stack([values, values.abs(), values * values.abs()]) * gradients
            sums += products.flatten(1).sum(1).tolist()
            squares += products.flatten(1).square().sum(1).tolist()
    return [sums.tolist(), np.sqrt(squares).tolist()]


def _take_runs(tensor: Any) -> list[Any]:
    """Return the starts of evenly spaced rows and columns, or evenly spaced runs of a vector."""
    tensor = tensor.squeeze()
    if tensor.ndim < 2:
        return [tensor.reshape(math.gcd(tensor.numel(), _MARKS_PER_AXIS), -1)[:, :_MARK_LENGTH]]
    matrix = tensor.flatten(1)
    return [
        lines[:: len(lines) // math.gcd(len(lines), _MARKS_PER_AXIS), :_MARK_LENGTH]
        for lines in (matrix, matrix.T)
    ]


def _hash_run(bits: Array) -> int:
    return zlib.crc32(bits.tobytes()) if len(set(bits.tolist())) >= _MIN_DISTINCT_IN_MARK else 0


def is_plain_float(tensor: Any) -> bool:
    """Return whether `tensor` is an ordinary, dense, non-empty float tensor of 16 bits or more."""
    return bool(
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.dtype in (*NARROW_DTYPES, torch.float32, torch.float64)
        and tensor.layout == torch.strided
        and tensor.numel()
        and not tensor.is_meta
    )


def infer_rounded_dtype(tensor: Any) -> Any:
    """Return the 16-bit dtype that a tensor's values were rounded to, however stored; or None."""
    if tensor.dtype in NARROW_DTYPES and tensor.numel() == 1:
        # It may have rounded to a simple number by chance, as log(20) does to 3.
        return tensor.dtype
    flat = tensor.detach().reshape(-1)
    sample = flat[:: max(len(flat) // _SAMPLE_SIZE, 1)].cpu().double()
    sample = sample[sample.isfinite()]
    if not (torch.frexp(sample).mantissa % _SIMPLE_MANTISSA).any():
        return None
    if tensor.dtype in NARROW_DTYPES:
        return tensor.dtype
    return next((dtype for dtype in NARROW_DTYPES if (sample.to(dtype) == sample).all()), None)


def to_bits(tensor: Any, dtype: Any) -> Any:
    """Round a tensor to a 16-bit `dtype`, and return its bit patterns as int16."""
    return tensor.detach().to(dtype).view(torch.int16)
