"""A torch module or an ONNX model with its inputs, which gives a trace each time that it is run."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np

from tensorprint import dtypes, trees
from tensorprint.errors import BadTypeError, BadValueError
from tensorprint.harness import memory
from tensorprint.harness.inputs import materialize_inputs
from tensorprint.harness.kernels.calling import make_side
from tensorprint.harness.onnx_model import OnnxModel
from tensorprint.harness.run import make_feeds, open_model
from tensorprint.harness.tensors import framework_of, to_host, to_torch
from tensorprint.harness.traces.graph import find_padding, padding_for
from tensorprint.harness.traces.recording import Recording, record_into
from tensorprint.harness.traces.trace import Step, Trace
from tensorprint.sources.resolve import is_tensor

Edits = Mapping[str, Callable[[Any], Any]]  # by the name of a weight, a buffer or an input


def open_side(model: Any, inputs: Any, role: str, backward: bool) -> TorchSide | OnnxSide:
    if isinstance(model, getattr(sys.modules.get("torch.nn"), "Module", ())):
        return TorchSide(model, inputs, backward)
    is_file = isinstance(model, str | os.PathLike) or type(model).__name__ == "ModelProto"
    if not (is_file and isinstance(opened := open_model(model), OnnxModel)):
        raise BadTypeError(
            f"the {role} must be a torch module or an ONNX model, not {type(model).__name__}"
        )
    if backward:
        raise BadValueError(
            f"backward=True needs two torch modules, and the {role} is an ONNX model"
        )
    return OnnxSide(opened, inputs)


class TorchSide:
    def __init__(self, module: Any, inputs: Any, backward: bool) -> None:
        from tensorprint.harness.model_state import ModelState

        self._module, self._backward, self.state = module, backward, ModelState(module)
        self._call = make_side("", module, by_keyword=isinstance(inputs, Mapping)).function
        self._given = materialize_inputs(inputs, 0)
        self._inputs = memory.collect_tensors(self._given, objects=True)
        self._blank_steps: dict[tuple[str, int], Step] = {}  # kept from run to run
        self.unwidened = ""  # what in it could not be widened
        self.dtype = "float32"  # or the narrower type in which it works
        weight = max(
            module.parameters(), key=lambda x: x.is_floating_point() * x.numel(), default=None
        )
        given = {
            n: x if framework_of(x) == "torch" else to_torch(to_host(x))
            for n, x in self._inputs.items()
        }
        self._tensors = {n: x if weight is None else x.to(weight.device) for n, x in given.items()}
        self._weight_dtype = (
            weight.dtype if weight is not None and weight.is_floating_point() else None
        )

    @property
    def tensors(self) -> dict[str, Any]:
        """Its weights, buffers and inputs."""
        own = (*self._module.named_parameters(), *self._module.named_buffers())
        return dict(own) | {f"({name})": tensor for name, tensor in self._tensors.items()}

    @property
    def buffers(self) -> list[str]:
        return [name for name, _ in self._module.named_buffers()]

    def run_first(self) -> Trace:
        """Widened. Float inputs get the type of the weights if the model does not take them as given."""
        try:
            return self.run({})
        except RuntimeError:
            cast = {
                n: x.to(self._weight_dtype)
                for n, x in self._tensors.items()
                if x.is_floating_point()
            }
            if all(x is self._tensors[name] for name, x in cast.items()):
                raise
        self._tensors |= cast
        return self.run({})

    def run(self, edits: Edits | None) -> Trace:
        """Widened, with the weights edited as they are used; or with None, as it is."""
        from tensorprint.harness.model_state import WidenedModel

        torch, mode, thread = sys.modules["torch"], WidenedModel(self.state), threading.get_ident()
        copies = {name: memory.copy_tensor(tensor) for name, tensor in self._tensors.items()}
        tensors = self.tensors | {f"({name})": tensor for name, tensor in copies.items()}
        for name, edit in (edits or {}).items():
            mode.add_edit(tensors[name], edit)

        def read(tensor: Any) -> Any:
            if threading.get_ident() != thread and torch._C._current_graph_task_id() == -1:
                mode.narrow_ops.add("it runs on several threads")
            return mode.wide(tensor)

        recording = Recording() if edits is None else Recording(read=read)
        recording.blank_steps = self._blank_steps
        with self.state.restored(), torch.set_grad_enabled(self._backward):
            leaves = self._differentiable(copies) if self._backward else []
            with (
                record_into(recording, [self._module]) as trace,
                nullcontext() if edits is None else mode.running(),
            ):
                # A model may change its input in place, which autograd forbids for a leaf.
                copies = {name: x.clone() if x.requires_grad else x for name, x in copies.items()}
                output = self._call(memory.substitute_tensors(self._given, self._inputs, copies))
                if self._backward:
                    _run_backward(output, leaves, trace)
        if mode.narrow_types:
            self.dtype = min(str(dtype).removeprefix("torch.") for dtype in mode.narrow_types)
            self.unwidened = ", ".join(sorted(mode.narrow_ops))
        return trace

    def _differentiable(self, inputs: Mapping[str, Any]) -> list[Any]:
        """The float inputs, and the weights that require grad; or all, if the whole model is frozen."""
        weights = [x for x in self._module.parameters() if x.is_floating_point() and x.itemsize > 1]
        floats = [x for x in inputs.values() if x.is_floating_point() and x.itemsize > 1]
        return [
            x.requires_grad_()
            for x in (*([x for x in weights if x.requires_grad] or weights), *floats)
        ]


def _run_backward(output: Any, leaves: list[Any], trace: Trace) -> None:
    """Under an upstream gradient that every type holds exactly, and that is 0 at the padding."""
    torch, padding = sys.modules["torch"], find_padding(trace)
    outputs = [
        x for x in trees.leaves(output, is_tensor).values() if getattr(x, "requires_grad", False)
    ]
    if not outputs:
        raise BadValueError(
            "backward=True needs outputs that have a grad_fn, and a model gives none"
        )
    upstream = []
    for nth, tensor in enumerate(outputs):
        values = np.rint(32 * np.random.default_rng(nth).standard_normal(tuple(tensor.shape))) / 32
        masked = padding_for(tuple(tensor.shape), padding)
        upstream.append(torch.tensor(values if masked is None else values * ~masked).to(tensor))
    torch.autograd.grad(outputs, leaves, upstream, allow_unused=True)


class OnnxSide:
    unwidened = "it is an ONNX model"

    def __init__(self, model: OnnxModel, inputs: Any) -> None:
        given = {name: to_host(tensor) for name, tensor in materialize_inputs(inputs, 0).items()}
        required = [spec for spec in model.inputs if not spec.is_optional]
        names = list(given) if isinstance(inputs, Mapping) else [spec.name for spec in required]
        wanted = {spec.name: spec.dtype for spec in model.inputs if dtypes.info(spec.dtype).format}
        for name, (key, values) in zip(names, given.items(), strict=False):
            if name in wanted and dtypes.info(values.dtype).format:
                given[key] = dtypes.widen(values).astype(wanted[name])
        self._model, self.dtype = model, "float32"
        self._feeds = make_feeds(
            model, given if isinstance(inputs, Mapping) else list(given.values()), {}, 0
        ).values

    def run_first(self) -> Trace:
        results = self._model.with_every_layer()[0].run_backend(self._feeds, optimize=False)
        recording, values = Recording(), self._feeds | results
        root = Step("", "ONNX graph", is_root=True)
        recording.enter(root, self._feeds)
        root.mask = "(root):attention_mask"
        kept = {name: list(recording.keep(name, feed)) for name, feed in self._feeds.items()}
        for node in self._model.list_nodes():
            kept |= {name: list(recording.keep(name, values[name])) for name in node.outputs}
            inputs, outputs = (
                [own for n in names for own in kept.get(n, ())]
                for names in (node.inputs, node.outputs)
            )
            recording.trace._steps.append(
                Step(
                    node.name,
                    node.op_type,
                    0,
                    inputs,
                    outputs,
                    node.weights,
                    node.quantization_error,
                )
            )
        recording.leave({name: values[name] for name in self._model.output_names})
        types = {dtypes.info(source.dtype).name for source in recording.trace._members.values()}
        self.dtype = min(types & {"bfloat16", "float16"}, default="float32")
        return recording.trace
