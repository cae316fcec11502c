"""Recognising quantised weights, however they are stored, and estimating their error."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch

from tensorprint import dtypes
from tensorprint.dtypes import Array
from tensorprint.harness.model_weights import get_own_weights
from tensorprint.sources.base import Absent, Source
from tensorprint.sources.resolve import as_source
from tensorprint.sources.views import Reshaped, Transposed
from tensorprint.summary.downsample import to_real_float64

_BLOCK_SIZE = 32  # weights that share one scale, as in GGUF
_BLOCKS_TRIED = 16
# The largest integer code of 4, 5 and 8 bits, with and without the most negative code.
_LARGEST_CODES = (7, 8, 15, 16, 127, 128)
# How near to an integer code a weight must be, plus a share of the code, since it may have been
# rounded to 16 bits afterwards. Hundreds of weights are never all that near by chance.
_GRID_TOLERANCE = 0.02
_GRID_SHARE = dtypes.FLOAT_FORMATS["bfloat16"].epsilon
_INT8_ERROR = 2**-7
_ROUNDING_IN_EPSILONS = 0.22  # the root mean square of the relative error of rounding to a float
_PACKED_BITS = (2, 3, 4, 5, 6)  # the widths of codes that are packed several to an integer
_MIN_DISTINCT_CODES = 8  # A matrix of bytes with fewer values is a mask.


class Packing(NamedTuple):
    """How a quantised linear layer packs its weights into integers."""

    weights: int  # the number of weights, once they are unpacked
    error: float  # their relative error


def infer_packing(module: Any, layer_input: Any, layer_output: Any) -> Packing | None:
    """Return how a linear layer packs its weights, going by the widths of its input and output."""
    if not all(torch.is_tensor(x) and x.ndim for x in (layer_input, layer_output)):
        return None
    weights = layer_input.shape[-1] * layer_output.shape[-1]
    codes = [x for x in get_own_weights(module).values() if not x.is_floating_point()]
    code_bytes = max((x.numel() * x.itemsize for x in codes), default=0)
    bits = 8 * code_bytes / max(weights, 1)
    return Packing(weights, _estimate_packed_error(bits)) if bits in _PACKED_BITS else None


def _estimate_packed_error(bits: float) -> float:
    return float(2 ** (1 - bits))


def estimate_quantisation_error(tensor: Any) -> float:
    """Return the relative error of a quantised weight matrix, or 0 for any other tensor.

    The matrix may hold the codes, wrap them as a subclass, or hold floats that were dequantised.
    """
    codes = _find_codes(tensor)
    if codes is not tensor and tensor.ndim > 1 and not codes.is_floating_point():
        bits = 8 * codes.numel() * codes.itemsize / max(tensor.numel(), 1)
        if bits < 8:
            return _estimate_packed_error(bits)
    weight = as_source(codes)
    if isinstance(weight, Absent) or len(weight.shape) < 2:
        return 0
    dtype = dtypes.info(weight.dtype)
    is_small = weight.size < _BLOCK_SIZE * _BLOCKS_TRIED
    if min(weight.shape[:2]) < 2:
        # bitsandbytes packs 4-bit codes into one column of bytes. `infer_packing` tells the rest.
        is_packed = weight.shape[1:] == (1,) and dtype.name == "uint8" and not is_small
        return _INT8_ERROR if is_packed else 0
    # A small matrix of a wider type may be a table of indices, or lie on a grid by chance.
    if is_small and dtype.bits > 8:
        return 0
    matrix = Reshaped(weight, (weight.shape[0], weight.size // weight.shape[0]))
    if dtype.name == "int8":
        return max(_INT8_ERROR, _estimate_code_error(_read_first_rows(matrix)))
    if dtype.format is None:
        return _INT8_ERROR if dtype.kind == "int" and dtype.bits <= 32 else 0
    if dtype.bits <= 8:
        return dtype.format.epsilon * _ROUNDING_IN_EPSILONS
    for oriented in (matrix, Transposed(matrix, (1, 0))):
        if oriented.shape[1] < _BLOCK_SIZE:
            continue
        rows = _read_first_rows(oriented)
        # A scale serves either one block or a whole row.
        if error := _estimate_grid_error(rows[:, :_BLOCK_SIZE]) or _estimate_grid_error(rows):
            return error
    return 0


def _find_codes(tensor: Any) -> Any:
    """Return the largest tensor that a subclass wraps, as those of torchao and quanto do."""
    if hasattr(tensor, "__tensor_flatten__"):
        parts = [_find_codes(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0]]
        return max(parts, key=lambda part: part.numel() * part.itemsize, default=tensor)
    return torch.int_repr(tensor) if tensor.is_quantized else tensor


def _read_first_rows(matrix: Source) -> Array:
    height, width = matrix.shape
    return to_real_float64(matrix.read((slice(0, min(_BLOCKS_TRIED, height)), slice(0, width))))


def _estimate_code_error(codes: Array) -> float:
    """Return the relative error of values that were rounded to `codes`, or 0 if those are a mask."""
    if np.unique(np.rint(codes)).size < _MIN_DISTINCT_CODES:
        return 0
    # Rounding to an integer adds an error of variance 1/12.
    return float(np.sqrt(1 / 12 / np.mean(codes**2)))


def _estimate_grid_error(blocks: Array) -> float:
    """Return the relative error of quantisation if each row is integers times a scale, else 0."""
    for largest_code in _LARGEST_CODES:
        with np.errstate(all="ignore"):
            codes = blocks * largest_code / np.abs(blocks).max(1, keepdims=True)
        tolerances = _GRID_TOLERANCE + _GRID_SHARE * np.abs(codes)
        is_on_grid = (np.abs(codes - np.rint(codes)) < tolerances).all()
        if is_on_grid and np.unique(np.rint(codes)).size > largest_code:
            return _estimate_code_error(codes)
    return 0
