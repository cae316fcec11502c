"""The backward pass that `check_port` runs, which is the same for both models."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from tensorprint import trees
from tensorprint.errors import BadValueError
from tensorprint.harness.traces.padding import (
    broadcast_padding,
    compute_unpacked_shape,
    could_be_packed,
    find_padding,
)
from tensorprint.harness.traces.trace import Trace
from tensorprint.sources.resolve import is_tensor

# The upstream gradient consists of multiples of 1/32, which every 16-bit dtype holds exactly.
_GRADIENT_STEPS = 32


def require_gradients(module: Any, inputs: Iterable[Any]) -> list[Any]:
    """Return the float inputs and the trainable weights, with `requires_grad` set on them.

    If the whole model is frozen, all its weights count as trainable.
    """
    weights = list(filter(_is_differentiable, module.parameters()))
    trainable = [weight for weight in weights if weight.requires_grad] or weights
    return [leaf.requires_grad_() for leaf in (*trainable, *filter(_is_differentiable, inputs))]


def _is_differentiable(tensor: Any) -> bool:
    return bool((tensor.is_floating_point() and tensor.itemsize > 1) or tensor.is_complex())


def run_backward(output: Any, leaves: list[Any], trace: Trace) -> None:
    """Differentiate `output` under a seeded upstream gradient, which is 0 at padded positions."""
    torch = sys.modules["torch"]

    def open_distribution(value: Any) -> Any:
        is_distribution = isinstance(value, torch.distributions.Distribution)
        return trees.leaves(value, is_tensor, objects=True) if is_distribution else value

    tensors = trees.leaves(
        trees.map_leaves(output, open_distribution, is_tensor), is_tensor
    ).values()
    outputs = [tensor for tensor in tensors if getattr(tensor, "requires_grad", False)]
    if not outputs:
        raise BadValueError(
            "backward=True needs outputs that have a grad_fn, and a model gives none"
        )
    padding = find_padding(trace)
    upstream = []
    for seed, tensor in enumerate(outputs):
        shape = tuple(tensor.shape)
        if padding is not None and could_be_packed(padding, shape):
            unpacked = compute_unpacked_shape(padding, shape)
            normal = np.random.default_rng(seed).standard_normal(unpacked)[~padding].reshape(shape)
        else:
            normal = np.random.default_rng(seed).standard_normal(shape)
        # A 0 would hide all of a scalar output, and a real number the imaginary part.
        steps = np.rint(_GRADIENT_STEPS * normal)
        values = np.where(steps == 0, 1, steps / _GRADIENT_STEPS) * (
            1 + 0.5j if tensor.is_complex() else 1
        )
        is_padded = broadcast_padding(padding, shape)
        if is_padded is None and padding is not None and shape[:1] + shape[-1:] == padding.shape:
            is_padded = np.expand_dims(
                padding, tuple(range(1, len(shape) - 1))
            )  # Tokens come last.
        if is_padded is not None:
            values = values * ~is_padded
        upstream.append(torch.tensor(values).to(tensor))
    torch.autograd.grad(outputs, leaves, upstream, allow_unused=True)
