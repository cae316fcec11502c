"""The hooks by which a recording sees a torch model's forward and backward passes."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch

from tensorprint.api.calls import untraced
from tensorprint.errors import BadValueError
from tensorprint.harness.model_weights import (
    checksums,
    count_weights,
    own_weights,
    packed_bits,
    quantisation_noise,
)
from tensorprint.harness.traces.trace import Step

if TYPE_CHECKING:
    from tensorprint.harness.traces.recording import Recording


def add_hooks(recording: Recording, root: Any, prefix: str, undo: ExitStack) -> None:
    if any(
        hasattr(m, "_orig_mod") or getattr(m, "_compiled_call_impl", None) for m in root.modules()
    ):
        # Compiled code does not notice that hooks come or go.
        torch.compiler.reset()
        undo.callback(torch.compiler.reset)
    for path, module in root.named_modules(prefix=prefix):
        if recording.wants(path) and not hasattr(module, "_c"):
            if (path, id(module)) not in recording.blank_steps:
                recording.blank_steps[path, id(module)] = _describe(path, module, module is root)
            blank = recording.blank_steps[path, id(module)]
            before = functools.partial(_before, recording, blank, undo)
            undo.callback(module.register_forward_pre_hook(before, with_kwargs=True).remove)
            after = functools.partial(_after, recording, undo)
            undo.callback(module.register_forward_hook(after, always_call=True).remove)
    for name, weight in root.named_parameters(prefix=prefix):
        if weight.requires_grad and not torch.nn.parameter.is_lazy(weight):
            undo.callback(
                weight.register_hook(functools.partial(_keep_weight_grad, recording, name)).remove
            )


def _describe(path: str, module: Any, is_root: bool) -> Step:
    noise = max(map(quantisation_noise, own_weights(module).values()), default=0)
    kind, weights = type(module).__name__, count_weights(module)
    return Step(
        path,
        kind,
        weights=weights,
        weight_noise=noise,
        is_root=is_root,
        checksums=checksums(module),
    )


def _is_recomputing() -> bool:
    """Activation checkpointing runs the forward pass again during the backward pass."""
    return bool(torch._C._current_graph_task_id() != -1)


@untraced
def _before(
    recording: Recording,
    blank: Step,
    undo: ExitStack,
    module: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Any:
    if _is_recomputing():
        return None
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise BadValueError(
            "record cannot read tensors while a CUDA graph is captured; run it eagerly"
        )
    step = dataclasses.replace(blank, grads={}, weight_grads=[])
    inputs: dict[Any, Any] = dict(enumerate(args))
    inputs |= kwargs
    # A view of its own gets the gradient from this step alone, and not from all users of the tensor.
    views = {
        id(x): x.view_as(x)
        for x in inputs.values()
        if _has_gradient(x) and x.layout == torch.strided
    }
    inputs = {key: views.get(id(x), x) for key, x in inputs.items()}
    kept = recording.enter(step, inputs)
    _watch_gradients(recording, step, kept, undo)
    if step.is_root:
        names = inspect.signature(getattr(module, "_orig_mod", module).forward).parameters
        mask = (dict(zip(names, args, strict=False)) | dict(kwargs)).get("attention_mask")
        step.mask = next((name for name, tensor in kept.items() if tensor is mask), "")
    return (
        (tuple(inputs[n] for n in range(len(args))), {k: inputs[k] for k in kwargs})
        if views
        else None
    )


@untraced
def _after(
    recording: Recording, undo: ExitStack, module: Any, args: Sequence[Any], output: Any
) -> None:
    if _is_recomputing() or not (left := recording.leave(_awaited(output))):
        return
    step, kept = left
    _watch_gradients(recording, step, kept, undo)
    if step.weight_noise and args and (packed := packed_bits(module, args[0], output)):
        step.weights, step.weight_noise = packed[0], 2.0 ** (1 - packed[1])
    if (weights := own_weights(module)) and not all(map(_is_finite, kept.values())):
        step.broken_weight = next((name for name, x in weights.items() if not _is_finite(x)), "")


def _awaited(output: Any) -> Any:
    """A collective's result, once it has arrived."""
    return (
        output.wait()
        if isinstance(output, torch.Tensor) and hasattr(output, "trigger_wait")
        else output
    )


def _has_gradient(value: Any) -> bool:
    return type(value) is torch.Tensor and value.requires_grad and torch.is_grad_enabled()


def _is_finite(tensor: Any) -> bool:
    is_float = torch.is_tensor(tensor) and tensor.is_floating_point() and tensor.itemsize > 1
    with torch._C._DisableTorchDispatch():
        return (
            not is_float or tensor.layout != torch.strided or bool(tensor.detach().isfinite().all())
        )


def _watch_gradients(
    recording: Recording, step: Step, tensors: Mapping[str, Any], undo: ExitStack
) -> None:
    def keep(name: str, grad: Any) -> None:
        for grad_name in recording.keep(f"grad of {name}", grad):
            step.grads[name] = grad_name

    for name, tensor in tensors.items():
        if _has_gradient(tensor):
            undo.callback(tensor.register_hook(functools.partial(keep, name)).remove)


def _keep_weight_grad(recording: Recording, name: str, grad: Any) -> None:
    """It goes to the innermost step that holds the weight: not every module is called."""
    owners = (
        s
        for s in recording.trace._steps
        if s.kind and (not s.path or name.startswith(f"{s.path}."))
    )
    owner = max(owners, key=lambda step: len(step.path), default=None)
    if owner is not None and recording.wants(name.rpartition(".")[0]):
        owner.weight_grads += recording.keep(f"grad of {name}", grad)
