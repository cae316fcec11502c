"""Facts about a torch module's weights: how many there are, and how they were rounded."""

from __future__ import annotations

import itertools
import math
import zlib
from typing import Any, NamedTuple

import numpy as np
import torch

from tensorprint import dtypes
from tensorprint.dtypes import Array
from tensorprint.sources.base import Absent
from tensorprint.sources.resolve import as_source
from tensorprint.sources.views import Reshaped, Transposed
from tensorprint.summary.downsample import to_real_float64

NARROW_DTYPES = (torch.bfloat16, torch.float16)

_BLOCK_SIZE = 32  # weights that share one scale, as in GGUF
_BLOCKS_TRIED = 16
# The largest integer code of 4, 5 and 8 bits, with and without the most negative code.
_LARGEST_CODES = (7, 8, 15, 16, 127, 128)
# How near to an integer code a weight must be, plus a share of the code, since it may have been
# rounded to 16 bits afterwards. Hundreds of weights are never all that near by chance.
_GRID_TOLERANCE = 0.02
_GRID_SHARE = dtypes.FLOAT_FORMATS["bfloat16"].epsilon
_INT8_ERROR = 2**-7
_PACKED_BITS = (2, 3, 4, 5, 6)  # the widths of codes that are packed several to an integer
_SAMPLE_SIZE = 256
# A mantissa that is a multiple of this, as in 1 or 0.75, is no evidence of rounding.
_SIMPLE_MANTISSA = 2**-4
# Marks are taken where a weight could be cut into halves, thirds or quarters.
_MARKS_PER_AXIS = 12
_MARK_LENGTH = 8
_MIN_DISTINCT_IN_MARK = 3  # A run with fewer distinct values, such as zeros, occurs by chance.


class Packing(NamedTuple):
    """How a quantised linear layer packs its weights into integers."""

    weights: int  # the number of weights, once they are unpacked
    bits: int  # of one weight


def get_own_weights(module: Any) -> dict[str, Any]:
    """Return a module's initialised parameters and buffers by name, without its children's."""
    named = itertools.chain(
        module.named_parameters(recurse=False), module.named_buffers(recurse=False)
    )
    return {name: tensor for name, tensor in named if not torch.nn.parameter.is_lazy(tensor)}


def count_weights(module: Any) -> int:
    """Return the number of weight elements in a module and its children.

    If there are matrices, vectors do not count: a port may fold a bias or a norm into a matrix.
    A vector may have axes of length 1, as a weight norm's gain does.
    """
    tensors = list(module.parameters()) or list(module.buffers())
    tensors = [tensor for tensor in tensors if not torch.nn.parameter.is_lazy(tensor)]
    matrices = [tensor for tensor in tensors if tensor.ndim > 1]
    matrices = [tensor for tensor in matrices if tensor.numel() > max(tensor.shape)] or matrices
    return sum(tensor.numel() for tensor in matrices or tensors)


def compute_checksums(module: Any) -> list[int]:
    """Return a checksum of each of a module's own matrices, or else of its first vector.

    Neither reordering the elements nor rounding them to bfloat16 changes a checksum.
    """
    tensors = [
        tensor
        for tensor in module.parameters(recurse=False)
        if is_plain_float(tensor) and not tensor.is_meta
    ]
    matrices = [tensor for tensor in tensors if tensor.ndim > 1]
    return [int(to_bits(tensor, torch.bfloat16).sum()) for tensor in matrices or tensors[:1]]


def compute_marks(module: Any) -> dict[str, list[int]]:
    """Return, for each of a module's own parameters, its marks: hashes of a few short slices.

    A copy of a parameter shares marks with it even if it is transposed, split, fused or rounded.
    Each slice is hashed in both 16-bit dtypes. A mark of 0 is a placeholder for a slice that cannot
    identify the parameter.
    """
    marks: dict[str, list[int]] = {}
    for name, tensor in module.named_parameters(recurse=False):
        if is_plain_float(tensor) and not tensor.is_meta:
            marks[name] = [
                _hash_run(run) if tensor.dtype == dtype or tensor.itemsize > 2 else 0
                for runs in _take_runs(tensor.detach())
                for dtype in NARROW_DTYPES
                for run in to_bits(runs, dtype).cpu().numpy()
            ]
    return marks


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


def infer_packing(module: Any, layer_input: Any, layer_output: Any) -> Packing | None:
    """Return how a linear layer packs its weights, going by the widths of its input and output."""
    if not all(torch.is_tensor(x) and x.ndim for x in (layer_input, layer_output)):
        return None
    weights = layer_input.shape[-1] * layer_output.shape[-1]
    codes = [x for x in get_own_weights(module).values() if not x.is_floating_point()]
    code_bytes = max((x.numel() * x.itemsize for x in codes), default=0)
    bits = 8 * code_bytes / max(weights, 1)
    return Packing(weights, int(bits)) if bits in _PACKED_BITS else None


def estimate_quantisation_error(tensor: Any) -> float:
    """Return the relative error of a quantised weight matrix, or 0 for any other tensor.

    The matrix may hold the codes, or floats that were quantised and then dequantised.
    """
    weight = as_source(tensor)
    if isinstance(weight, Absent) or len(weight.shape) < 2 or min(weight.shape[:2]) < 2:
        return 0
    dtype = dtypes.info(weight.dtype)
    # A small matrix of a wider type may be a table of indices, or lie on a grid by chance.
    if weight.size < _BLOCK_SIZE * _BLOCKS_TRIED and dtype.bits > 8:
        return 0
    if dtype.format is None:
        return _INT8_ERROR if dtype.kind == "int" and dtype.bits <= 32 else 0
    if dtype.bits <= 8:
        return dtype.format.epsilon / 2
    matrix = Reshaped(weight, (weight.shape[0], weight.size // weight.shape[0]))
    for oriented in (matrix, Transposed(matrix, (1, 0))):
        height, width = oriented.shape
        if width < _BLOCK_SIZE:
            continue
        rows = to_real_float64(
            oriented.read((slice(0, min(_BLOCKS_TRIED, height)), slice(0, width)))
        )
        # A scale serves either one block or a whole row.
        if error := _estimate_grid_error(rows[:, :_BLOCK_SIZE]) or _estimate_grid_error(rows):
            return error
    return 0


def _estimate_grid_error(blocks: Array) -> float:
    """Return the relative error of quantisation if each row is integers times a scale, else 0."""
    for largest_code in _LARGEST_CODES:
        with np.errstate(all="ignore"):
            codes = blocks * largest_code / np.abs(blocks).max(1, keepdims=True)
        tolerances = _GRID_TOLERANCE + _GRID_SHARE * np.abs(codes)
        is_on_grid = (np.abs(codes - np.rint(codes)) < tolerances).all()
        if is_on_grid and np.unique(np.rint(codes)).size > largest_code:
            # Rounding to an integer adds an error of variance 1/12.
            return float(np.sqrt(1 / 12 / np.mean(codes**2)))
    return 0


def is_plain_float(tensor: Any) -> bool:
    """Return whether `tensor` is an ordinary, dense, non-empty float tensor of 16 bits or more."""
    return bool(
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.dtype in (*NARROW_DTYPES, torch.float32, torch.float64)
        and tensor.layout == torch.strided
        and tensor.numel()
    )


def infer_rounded_dtype(tensor: Any) -> Any:
    """Return the 16-bit dtype that a tensor's values were rounded to, however stored; or None."""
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
