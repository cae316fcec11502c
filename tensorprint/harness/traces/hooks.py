"""The torch hooks through which a recorder sees a model's forward and backward passes."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch.nn.utils.parametrize import ParametrizationList
from torch.utils._pytree import tree_map_only

from tensorprint.api.calls import ignore_caller_settings
from tensorprint.errors import BadValueError
from tensorprint.harness import model_weights, quantised_weights
from tensorprint.harness.tf32 import may_model_use_tf32
from tensorprint.harness.traces.recorder import Recorder
from tensorprint.harness.traces.trace import Step
from tensorprint.sources.adapters.torch_memory import is_plain


def add_hooks(recorder: Recorder, root: Any, prefix: str, cleanup: ExitStack) -> None:
    """Hook each submodule and weight of `root`, until `cleanup` closes. Paths start with `prefix`."""
    if any(map(_is_compiled, root.modules())):
        # Compiled code does not notice when hooks are added or removed.
        torch.compiler.reset()
        cleanup.callback(torch.compiler.reset)
    # A parametrization, such as a weight norm, computes a weight. Recording it would copy them all.
    skipped = {
        part
        for module in root.modules()
        if isinstance(module, ParametrizationList)
        for part in module.modules()
    }
    for path, module in root.named_modules(prefix=prefix):
        is_scripted = hasattr(module, "_c")
        if is_scripted or module in skipped or not recorder.is_selected(path):
            continue
        key = (path, id(module))
        if key not in recorder.step_templates:
            recorder.step_templates[key] = _make_step_template(path, module, module is root)
        before = functools.partial(_before_forward, recorder, recorder.step_templates[key], cleanup)
        after = functools.partial(_after_forward, recorder, cleanup)
        cleanup.callback(module.register_forward_pre_hook(before, with_kwargs=True).remove)
        cleanup.callback(module.register_forward_hook(after, always_call=True).remove)
    for name, weight in root.named_parameters(prefix=prefix):
        if weight.requires_grad and not torch.nn.parameter.is_lazy(weight):
            hook = functools.partial(_store_weight_gradient, recorder, name, weight)
            cleanup.callback(weight.register_hook(hook).remove)
    cleanup.callback(_note_unreached_weights, recorder, root, prefix)


def pass_copies(module: Any, *, of_outputs: bool) -> Any:
    """Make a module take, or else return, copies of its tensors. The result is a context manager."""
    copy = functools.partial(tree_map_only, torch.Tensor, torch.clone)
    if of_outputs:
        return module.register_forward_hook(lambda _, args, output: copy(output))
    return module.register_forward_pre_hook(lambda _, *arguments: copy(arguments), with_kwargs=True)


def _is_compiled(module: Any) -> bool:
    return hasattr(module, "_orig_mod") or bool(getattr(module, "_compiled_call_impl", None))


def _make_step_template(path: str, module: Any, is_root: bool) -> Step:
    """Return a step that holds what all calls of `module` have in common."""
    weights = model_weights.get_own_weights(module).values()
    return Step(
        path,
        type(module).__name__,
        weights=model_weights.count_weights(module),
        weight_noise=max(map(quantised_weights.estimate_quantisation_error, weights), default=0),
        is_root=is_root,
        checksums=model_weights.compute_checksums(module, torch.bfloat16),
        half_checksums=model_weights.compute_checksums(module, torch.float16),
        weight_marks=model_weights.compute_marks(module),
    )


def is_in_backward_pass() -> bool:
    """Return whether autograd is running. Activation checkpointing calls modules again there."""
    return bool(torch._C._current_graph_task_id() != -1)


@ignore_caller_settings
def _before_forward(
    recorder: Recorder,
    template: Step,
    cleanup: ExitStack,
    module: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """Start a step and store its inputs. Return new arguments if any were replaced by views.

    Each input that will get a gradient is replaced by a view of itself.
    """
    if is_in_backward_pass():
        return None
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise BadValueError(
            "record cannot read tensors while a CUDA graph is captured; run it eagerly"
        )
    if not recorder.list_running_paths():
        recorder.trace._allows_tf32 |= may_model_use_tf32(module)
    step = dataclasses.replace(
        template, grads={}, weight_grads=[], weight_products={}, unreached=[]
    )
    inputs: dict[Any, Any] = dict(enumerate(args))
    inputs |= kwargs
    # A fresh view receives the gradient from this step alone, not from all users of the tensor.
    # It gets none if the step changes it in place, so a whole model keeps its own inputs.
    views = {
        id(value): value.view_as(value)
        for value in inputs.values()
        if not step.is_root and _will_get_gradient(value) and value.layout == torch.strided
    }
    inputs = {key: views.get(id(value), value) for key, value in inputs.items()}
    tensors = recorder.enter(step, inputs)
    _watch_gradients(recorder, step, tensors, cleanup)
    if step.is_root:
        mask = _get_attention_mask(module, args, kwargs)
        step.mask = next((name for name, tensor in tensors.items() if tensor is mask), "")
    if not views:
        return None
    new_args = tuple(inputs[position] for position in range(len(args)))
    return new_args, {keyword: inputs[keyword] for keyword in kwargs}


def _get_attention_mask(module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Return the argument `attention_mask` of a call, whether it is given by position or keyword."""
    parameters = inspect.signature(getattr(module, "_orig_mod", module).forward).parameters
    arguments = dict(zip(parameters, args, strict=False)) | dict(kwargs)
    return arguments.get("attention_mask")


@ignore_caller_settings
def _after_forward(
    recorder: Recorder, cleanup: ExitStack, module: Any, args: Sequence[Any], output: Any
) -> None:
    """End the running step, and store its outputs."""
    if is_in_backward_pass():
        return
    ended = recorder.leave(_wait_for_collective(output))
    if ended is None:
        return
    step, tensors = ended
    _watch_gradients(recorder, step, tensors, cleanup)
    if step.weight_noise and args:
        packing = quantised_weights.infer_packing(module, args[0], output)
        if packing is not None:
            step.weights, step.weight_noise = packing
    weights = model_weights.get_own_weights(module)
    if weights and not all(map(_is_finite, tensors.values())):
        broken = (name for name, weight in weights.items() if not _is_finite(weight))
        step.broken_weight = next(broken, "")


def _wait_for_collective(output: Any) -> Any:
    """Return `output`, after waiting for its values if it comes from an asynchronous collective."""
    if isinstance(output, torch.Tensor) and hasattr(output, "trigger_wait"):
        return output.wait()
    return output


def _will_get_gradient(value: Any) -> bool:
    return type(value) is torch.Tensor and value.requires_grad and torch.is_grad_enabled()


def _is_finite(value: Any) -> bool:
    """Return False if `value` is a dense float tensor of 16 bits or more that holds NaN or inf."""
    is_float = torch.is_tensor(value) and value.is_floating_point() and value.itemsize > 1
    if not is_float or value.layout != torch.strided or not is_plain(value):
        return True
    with torch._C._DisableTorchDispatch():
        return bool(value.detach().isfinite().all())


def _watch_gradients(
    recorder: Recorder, step: Step, tensors: Mapping[str, Any], cleanup: ExitStack
) -> None:
    """Arrange to store the gradients of a step's `tensors`, if a backward pass reaches them."""

    def store_gradient(name: str, gradient: Any) -> None:
        for gradient_name in recorder.store(f"grad of {name}", gradient):
            step.grads[name] = gradient_name
            step.unreached = [other for other in step.unreached if other != name]

    for name, tensor in tensors.items():
        if _will_get_gradient(tensor):
            step.unreached.append(name)
            cleanup.callback(tensor.register_hook(functools.partial(store_gradient, name)).remove)


def _store_weight_gradient(recorder: Recorder, name: str, weight: Any, gradient: Any) -> None:
    step = _find_holder(recorder, name)
    if step is None:
        return
    for stored in recorder.store(f"grad of {name}", gradient):
        step.weight_grads.append(stored)
        if weight.ndim > 1 and model_weights.is_plain_float(weight):
            products = model_weights.compute_products(weight, gradient)
            if np.isfinite(products).all():  # JSON has no NaN.
                step.weight_products[stored] = products


def _note_unreached_weights(recorder: Recorder, root: Any, prefix: str) -> None:
    """List the weights that the backward pass has given no gradient."""
    if not any(step.grads for step in recorder.trace._steps):
        return
    # FSDP computes with views of a flat weight, and not with the weights that it shows.
    weights = root.named_parameters(prefix=prefix)
    names = [name for name, weight in weights if not hasattr(weight, "_fsdp_flattened")]
    unreached = [name for name in names if f"grad of {name}" not in recorder.trace._members]
    # Whoever records may have asked for the gradients of the inputs alone.
    for name in unreached if recorder.expects_all_gradients or len(unreached) < len(names) else ():
        if step := _find_holder(recorder, name):
            step.unreached.append(name)


def _find_holder(recorder: Recorder, weight: str) -> Step | None:
    """Return the innermost step that contains a weight, if the weight is to be recorded.

    That need not be the weight's own module, since a parent may use a weight without calling it.
    """
    if not recorder.is_selected(weight.rpartition(".")[0]):
        return None
    holders = [step for step in recorder.trace._steps if step.is_module and step.contains(weight)]
    return max(holders, key=lambda step: len(step.path), default=None)
