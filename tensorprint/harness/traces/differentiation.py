"""The backward pass that `check_port` runs, which is the same for both models."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tensorprint import trees
from tensorprint.errors import BadValueError
from tensorprint.harness.tensors import framework_of
from tensorprint.harness.traces.distributions import open_distribution
from tensorprint.harness.traces.output_pairs import pair_names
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


def list_outputs(output: Any) -> dict[str, Any]:
    """Return the float tensors that a model returns, bare or in distributions, by their names."""

    def list_parts(value: Any) -> Any:
        opened = open_distribution(value)
        return value if opened is value else trees.leaves(opened, is_tensor, objects=True)

    tensors = trees.leaves(trees.map_leaves(output, list_parts, is_tensor), is_tensor)
    return {
        path if path.startswith("[") else f".{path}": tensor
        for path, tensor in tensors.items()
        if framework_of(tensor) == "torch" and _is_differentiable(tensor)
    }


def assign_seeds(actual: list[str], expected: list[str]) -> tuple[dict[str, int], dict[str, int]]:
    """Give the same seed to two outputs that stand for each other, and none to a surplus one."""
    pairs = [(x, y) for x, y in pair_names(actual, expected) if x and y]
    ours, theirs = (
        [name for name in names if all(name != pair[side] for pair in pairs)]
        for side, names in enumerate((actual, expected))
    )
    pairs += zip(ours, theirs, strict=True) if len(ours) == len(theirs) else ()
    return {x: expected.index(y) for x, y in pairs}, {y: expected.index(y) for _, y in pairs}


def run_backward(
    tensors: Mapping[str, Any], seeds: Mapping[str, int], leaves: list[Any], trace: Trace
) -> None:
    """Differentiate the outputs that have a seed, under a gradient that is 0 at padded positions."""
    torch = sys.modules["torch"]
    outputs = {seeds[name]: x for name, x in tensors.items() if name in seeds and x.requires_grad}
    if not outputs:
        raise BadValueError(
            "backward=True needs outputs that have a grad_fn, and a model gives none"
        )
    padding = find_padding(trace)
    upstream = []
    for seed, tensor in outputs.items():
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
            # The tokens come last.
            is_padded = np.expand_dims(padding, tuple(range(1, len(shape) - 1)))
        if is_padded is not None:
            values = values * ~is_padded
        upstream.append(torch.tensor(values).to(tensor))
    torch.autograd.grad(list(outputs.values()), leaves, upstream, allow_unused=True)
