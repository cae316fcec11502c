"""Finding the codes of a torch module's quantised weights, however they are stored."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from tensorprint.harness.model_weights import get_own_weights
from tensorprint.harness.quantisation_error import estimate_matrix_error, estimate_packed_error
from tensorprint.sources.base import Absent
from tensorprint.sources.resolve import as_source

_PACKED_BITS = (2, 3, 4, 5, 6)  # the widths of codes that are packed several to an integer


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
    return Packing(weights, estimate_packed_error(bits)) if bits in _PACKED_BITS else None


def estimate_quantisation_error(tensor: Any) -> float:
    """Return the relative error of a quantised weight matrix, or 0 for any other tensor.

    The matrix may hold the codes, wrap them as a subclass, or hold floats that were dequantised.
    """
    codes = _find_codes(tensor)
    if codes is not tensor and tensor.ndim > 1 and not codes.is_floating_point():
        bits = 8 * codes.numel() * codes.itemsize / max(tensor.numel(), 1)
        if bits < 8:
            return estimate_packed_error(bits)
    weight = as_source(codes)
    return 0 if isinstance(weight, Absent) else estimate_matrix_error(weight)


def _find_codes(tensor: Any) -> Any:
    """Return the largest tensor that a subclass wraps, as those of torchao and quanto do."""
    if hasattr(tensor, "__tensor_flatten__"):
        members = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        parts = [_find_codes(member) for member in members if torch.is_tensor(member)]
        return max(parts, key=lambda part: part.numel() * part.itemsize, default=tensor)
    return torch.int_repr(tensor) if tensor.is_quantized else tensor
