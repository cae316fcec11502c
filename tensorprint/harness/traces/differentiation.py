"""The backward pass that `check_port` runs, which is the same for both models."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tensorprint import trees
from tensorprint.errors import BadValueError
from tensorprint.harness.tensors import framework_of
from tensorprint.harness.traces.cache_names import without_tuple_caches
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


class Output(NamedTuple):
    """What pairing two models' upstream gradients needs to know about a float that one returns."""

    shape: tuple[int, ...]
    requires_grad: bool
    is_held: bool  # whether it lies in an object, beside other outputs


class Upstream:
    """The gradients from which a model's backward pass starts."""

    def __init__(self) -> None:
        self.outputs: dict[str, Output] = {}  # by name, once the model has run
        self.seeds: dict[str, int] = {}  # An output with no seed gets no gradient.

    def run_backward(self, result: Any, leaves: list[Any], trace: Trace) -> None:
        """Differentiate what a model returned. The first run gives each output a seed, in order."""
        bare = _list_floats(result, objects=False)
        every = bare | _list_floats(result, objects=True)
        if not self.outputs:
            for name, x in every.items():
                is_held = bool(bare) and name not in bare
                self.outputs[name] = Output(getattr(x, "shape", ()), _requires_grad(x), is_held)
            self.seeds = {name: seed for seed, name in enumerate(bare or every)}
        seeded = {self.seeds[name]: x for name, x in every.items() if name in self.seeds}
        _run_backward({seed: x for seed, x in seeded.items() if _requires_grad(x)}, leaves, trace)


def pair_outputs(actual: Upstream, expected: Upstream) -> list[tuple[str, str]]:
    """Return the outputs that stand for each other, and so are to get the same gradient."""
    bare = [[name for name, x in y.outputs.items() if not x.is_held] for y in (actual, expected)]
    pairs = [
        (x, y) for x, y in pair_names(*(without_tuple_caches(x) or x for x in bare)) if x and y
    ]
    ours, theirs = (
        [name for name in without_tuple_caches(names) if all(name != x[side] for x in pairs)]
        for side, names in enumerate(bare)
    )
    pairs += zip(ours, theirs, strict=True) if len(ours) == len(theirs) else ()
    # A model may well keep its cache outside autograd.
    return pairs + [
        (name, name)
        for name, x in actual.outputs.items()
        if x.is_held and not re.search("cache|past", name)
        if (other := expected.outputs.get(name)) and other.is_held and other.shape == x.shape
    ]


def _list_floats(result: Any, *, objects: bool) -> dict[str, Any]:
    """Return a result's floats by name: bare, in distributions, and with `objects` in any object."""

    def list_parts(value: Any) -> Any:
        opened = open_distribution(value)
        if is_tensor(value) or (opened is value and not objects):
            return value
        return (
            trees.leaves(opened, is_tensor, objects=True) if hasattr(opened, "__dict__") else value
        )

    found = trees.leaves(trees.map_leaves(result, list_parts, is_tensor), is_tensor)
    return {
        path if path.startswith("[") else f".{path}": x
        for path, x in found.items()
        if isinstance(x, float) or (framework_of(x) == "torch" and _is_differentiable(x))
        if type(x).__name__ != "Parameter" or not objects
    }


def _requires_grad(value: Any) -> bool:
    return bool(getattr(value, "requires_grad", False))


def _run_backward(outputs: Mapping[int, Any], leaves: list[Any], trace: Trace) -> None:
    """Differentiate each output under the gradient of its seed, which is 0 at padded positions."""
    torch = sys.modules["torch"]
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
