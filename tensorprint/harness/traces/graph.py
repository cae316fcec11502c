"""The dataflow of a trace: its distinct tensors, and the steps that take and produce each."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable

import numpy as np

from tensorprint import dtypes
from tensorprint.comparison.by_value.views import WHOLE
from tensorprint.dtypes import Array
from tensorprint.harness.traces.activation import Activation
from tensorprint.harness.traces.padding import Paddings, broadcast_padding, could_be_packed
from tensorprint.harness.traces.trace import ONNX_GRAPH, Trace
from tensorprint.sources.base import Source


class Graph:
    """The activations of a trace's forward or backward pass, in the order in which they arose.

    Steps are given by their indices in `steps`.

    A step is a call of a module, a value passed to `tap`, or a tensor from a file (a dump). A root
    is a call of a whole model. `other` is the run that this one is compared with.
    """

    def __init__(
        self, trace: Trace, paddings: Paddings, other: Trace, *, backward: bool = False
    ) -> None:
        self._other = other
        self.trace = trace
        self.paddings = paddings
        is_uniform = paddings and all(np.array_equal(x, paddings[0]) for x in paddings)  # type: ignore[arg-type]
        self.padding = paddings[0] if is_uniform else None  # if all calls have the same
        self.is_backward = backward
        self.steps = [step.to_backward() for step in trace._steps] if backward else trace._steps
        self.is_flat = not any(step.is_module for step in self.steps)  # only dumps or taps
        self.roots = [index for index, step in enumerate(self.steps) if step.is_root]
        self.is_onnx = any(self.steps[root].kind == ONNX_GRAPH for root in self.roots)
        self.children: dict[int | None, list[int]] = defaultdict(list)
        for index, step in enumerate(self.steps):
            self.children[step.parent].append(index)
        self._padding_by_name = self._assign_paddings()
        self.activations: list[Activation] = []
        # The results of single ops. Each has the index of the activation before it.
        self.intermediates: list[Activation] = []
        self.by_name: dict[str, Activation] = {}
        self._add_activations()
        by_role = defaultdict(list)
        for activation in self.activations:
            activation.producer = self._find_producer(activation)
            by_role[self.compute_role(activation)].append(activation)
        # For each activation, those at the same place in every layer, itself included.
        self.same_role = {activation: group for group in by_role.values() for activation in group}

    def _assign_paddings(self) -> dict[str, Array | None]:
        """Return, for the tensors of each call of a model, the padding of that call."""
        by_step: dict[int | None, Array | None] = dict(zip(self.roots, self.paddings, strict=False))
        first = self.paddings[0] if self.paddings else None
        by_name: dict[str, Array | None] = dict.fromkeys(self.trace._held_outputs, first)
        for index, step in enumerate(self.steps):
            padding = by_step.setdefault(index, by_step.get(step.parent, self.padding))
            for name in (*step.inputs, *step.outputs):
                by_name[name] = padding if self.roots else self._find_fitting_padding(name)
            by_name |= dict.fromkeys(step.weight_grads)  # A weight's rows are no tokens.
        return by_name

    def _find_fitting_padding(self, name: str) -> Array | None:
        """Return the padding of a tap, which belongs to no call."""
        shape = self.trace._members[name].shape
        fitting = (x for x in self.paddings if broadcast_padding(x, shape) is not None)
        return next(fitting, self.padding)

    def _add_activations(self) -> None:
        """Create an activation for each distinct numeric tensor, and connect it to its steps."""
        returned_by, consumers = defaultdict(list), defaultdict(list)
        for index, step in enumerate(self.steps):
            for name in (*step.inputs, *step.outputs):
                if name in step.outputs:
                    returned_by[name].append(index)
                else:
                    consumers[name].append(index)
        by_content: dict[Hashable, Activation] = {}
        positions = {}
        for name, source in self.trace._members.items():
            positions[name] = len(self.activations) - 1
            is_used = name in returned_by or name in consumers
            if not is_used or not source.size or dtypes.info(source.dtype).kind == "text":
                continue
            activation = self.load_in_own_shape(name, len(self.activations))
            activation = self.by_name[name] = self._merge(activation, by_content)
            if activation.name == name:
                self.activations.append(activation)
                # In an ONNX graph, one name is both a node's output and later nodes' input.
                activation.is_output = name in returned_by
                activation.first_step = (returned_by[name] or consumers[name])[0]
            else:
                activation.names.append(name)
            activation.returned_by += returned_by[name]
            activation.consumers += consumers[name]
        for name, step_index in {} if self.is_backward else self.trace._intermediates.items():
            result = Activation(name, self.trace._members[name], self.padding, positions[name])
            if not result.is_trivial and self._merge(result, by_content) is result:
                result.first_step = result.producer = step_index
                self.intermediates.append(result)

    def _merge(self, activation: Activation, by_content: dict[Hashable, Activation]) -> Activation:
        """Return the earlier activation that has the same bytes, or else `activation` itself."""
        source = activation.source
        key: Hashable = activation.name  # Each dump or tap is a step of its own, whatever it holds.
        if not self.is_flat:
            key = (source.dtype, source.size, activation.sample(WHOLE).tobytes())
        earlier = by_content.get(key)
        if earlier and (
            earlier.source is source or earlier.array.tobytes() == activation.array.tobytes()
        ):
            return earlier
        by_content[key] = activation
        return activation

    def _find_producer(self, activation: Activation) -> int | None:
        """Return the step that computed an activation, or None for an input of the model."""
        step: int | None = activation.first_step
        while not activation.is_output and step is not None and step in activation.consumers:
            step = self.steps[step].parent
        return step

    def compute_step_role(self, index: int) -> Hashable:
        """Return a key that is equal for steps at the same place in different layers."""
        step = self.steps[index]
        # In a module's path a layer's number stands alone, unlike the 1 of `norm1`.
        layer_number = r"\b\d+\b" if step.is_module else r"\d+"
        parent_kind = "" if step.parent is None else self.steps[step.parent].kind
        # The two layers of a feed-forward `Sequential` differ only in which of them widens.
        sizes = [x.size for names in (step.inputs, step.outputs) for x in self.look_up(names[:1])]
        widens = self.is_layer(index) and sizes != sorted(sizes, reverse=True)
        return re.sub(layer_number, "*", step.path), step.kind, step.weights, parent_kind, widens

    def compute_role(self, activation: Activation) -> Hashable:
        """Return a key that is equal for activations at the same place in different layers."""
        path = self.steps[activation.first_step].path
        suffix = activation.name.removeprefix("grad of ").removeprefix(path)
        return self.compute_step_role(activation.first_step), re.sub(r"#\d+", "", suffix)

    def look_up(self, names: Iterable[str]) -> list[Activation]:
        """Return the activations that have these names, skipping names that have none."""
        return [self.by_name[name] for name in names if name in self.by_name]

    def get_padding(self, name: str) -> Array | None:
        """Return the `[batch, tokens]` padding of the call that a tensor belongs to."""
        return self._padding_by_name.get(name, self.padding)

    def load_in_own_shape(self, name: str, index: int = 0) -> Activation:
        """Return a tensor in the shape that it has under `name`. The graph merges reshaped copies."""
        padding = self.get_padding(name)
        source = self.trace._members[name]
        # If the other run has such a tensor too, it needs no unpacking, or only looks packed.
        is_packed = (
            could_be_packed(padding, source.shape)
            and dtypes.info(source.dtype).format is not None
            and _sort_lengths(source) not in self._other_lengths
        )
        return Activation(name, source, padding, index, is_packed=is_packed)

    def get_inputs(self, step: int) -> list[Activation]:
        """Return a step's inputs, without masks, indices and constants."""
        return [x for x in self.look_up(self.steps[step].inputs) if not x.is_trivial]

    def get_outputs(self, step: int) -> list[Activation]:
        return self.look_up(self.steps[step].outputs)

    def get_direct_results(self, activation: Activation) -> list[Activation]:
        """Return the first output of each childless step that takes `activation`."""
        return [
            output
            for step in activation.consumers
            if not self.children.get(step)
            for output in self.get_outputs(step)[:1]
            if output.index > activation.index
        ]

    def is_layer(self, step: int) -> bool:
        """Return whether a step has weights and calls no other step, like a linear layer or a norm."""
        return bool(self.steps[step].weights) and not self.children.get(step)

    def is_quantised_activation(self, tensor: Activation) -> bool:
        """Return whether it holds the integers that a step with quantised weights takes or returns."""
        # Wider integers that such a step takes are indices.
        takers = tensor.consumers if tensor.source.dtype.itemsize == 1 else []
        steps = [self.steps[x] for x in (*takers, *tensor.returned_by)]
        return dtypes.info(tensor.source.dtype).kind == "int" and any(x.weight_noise for x in steps)

    def shares_weights(self, step: int, other: Graph) -> bool:
        """Return whether a step has weights, and the other run has them too, in any layout."""
        checksums = self.steps[step].checksums
        return bool(checksums) and all(x in other.steps_by_checksum for x in checksums)

    def get_earlier_with_same_role(self, activation: Activation) -> list[Activation]:
        """Return the activations at the same place in the earlier layers, or else earlier calls.

        A layer may call one module twice, as for queries and keys. Only the same call counts.
        """
        by_caller = defaultdict(list)
        for other in self.same_role[activation]:
            if other.index < activation.index:
                by_caller[self.steps[other.first_step].parent].append(other)
        own = by_caller.pop(self.steps[activation.first_step].parent, [])
        return [calls[len(own)] for calls in by_caller.values() if len(calls) > len(own)] or own

    def find_enclosing_step(self, activation: Activation) -> int | None:
        """Return the innermost step that holds an activation without returning it."""
        step = self.steps[activation.first_step].parent
        while step is not None and step in activation.returned_by:
            step = self.steps[step].parent
        return step

    def find_previous_sibling(self, step: int) -> int | None:
        """Return the step that the same parent called just before `step`."""
        siblings = self.children[self.steps[step].parent]
        return max((sibling for sibling in siblings if sibling < step), default=None)

    def find_last_child(self, step: int) -> int | None:
        return max(self.children.get(step, ()), default=None)

    @functools.cached_property
    def _other_lengths(self) -> set[tuple[int, ...]]:
        return {_sort_lengths(source) for source in self._other._members.values()}

    @functools.cached_property
    def steps_by_checksum(self) -> dict[int, list[int]]:
        """The steps that hold each weight, by the weight's checksum."""
        steps = defaultdict(list)
        for index, step in enumerate(self.steps):
            for checksum in step.checksums:
                steps[checksum].append(index)
        return dict(steps)

    @functools.cached_property
    def final_output(self) -> Activation | None:
        """What the run ends in: the logits, say, and not a mask that is returned beside them."""
        for step in reversed(self.roots or self.children[None]):
            if outputs := self.get_outputs(step):
                return min(outputs, key=lambda output: output.is_trivial)
        return None


def _sort_lengths(source: Source) -> tuple[int, ...]:
    return tuple(sorted(length for length in source.shape if length != 1))
