"""Making both functions also return their gradients, which are then judged like any other output."""

from __future__ import annotations

import dataclasses
import sys
import zlib
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from tensorprint import dtypes
from tensorprint.errors import BadValueError
from tensorprint.harness import memory
from tensorprint.harness.kernels.calling import name_outputs
from tensorprint.harness.kernels.under_test import KernelUnderTest, call_without_warnings
from tensorprint.harness.runner import Inputs, Side
from tensorprint.harness.tensors import framework_of, from_host, to_host
from tensorprint.reports.harness.kernels.run import GradientStatus

# The name of the input that holds the upstream gradient. Among several, "of out[1]" follows it.
_UPSTREAM_NAME = "upstream grad"


class GradientPlan(NamedTuple):
    """Whether gradients are checked, and of which outputs."""

    status: GradientStatus
    outputs: tuple[str, ...] = ()  # empty unless `status` is "checked"
    is_forced: bool = False  # True if the user passed grad=True.


def plan_gradients(under_test: KernelUnderTest, grad: bool | None) -> GradientPlan:
    """Decide which outputs to differentiate. Raise CannotRunError if a forward pass raises."""
    if grad is False:
        return GradientPlan("turned off")
    is_forced = grad is True
    frameworks = {framework_of(under_test.tensors[name]) for name in under_test.float_arrays}
    if not frameworks & {"torch", "jax"}:
        if is_forced:
            raise BadValueError(
                "grad=True needs a float input that is a torch tensor or a JAX array"
            )
        return GradientPlan("not applicable")
    if is_forced:
        under_test = _force_requires_grad(under_test)
    elif "torch" not in frameworks:
        return GradientPlan("not asked for")
    elif not _select_requiring_grad(under_test.arguments):
        return GradientPlan("not required")

    of_reference = _list_differentiable_outputs(under_test, under_test.reference, is_forced)
    of_kernel = _list_differentiable_outputs(under_test, under_test.kernel, is_forced)
    of_both = tuple(name for name in of_reference if name in of_kernel)
    if of_both:
        return GradientPlan("checked", of_both, is_forced)
    return GradientPlan("none from reference" if of_kernel else "none from kernel", (), is_forced)


def add_gradients(under_test: KernelUnderTest, plan: GradientPlan) -> KernelUnderTest:
    """Return `under_test` with a backward pass added to the kernel and to the reference.

    Both then take the upstream gradients as further inputs, and also return the inputs' gradients.
    """
    if not plan.outputs:
        return under_test
    if plan.is_forced:
        under_test = _force_requires_grad(under_test)
    if len(plan.outputs) == 1:
        upstream_names = {plan.outputs[0]: _UPSTREAM_NAME}
    else:
        upstream_names = {output: f"{_UPSTREAM_NAME} of {output}" for output in plan.outputs}
    outputs = _run_forward(under_test, under_test.reference)
    random_upstream = {
        name: _draw_upstream_gradient(outputs[output], output, under_test.seed)
        for output, name in upstream_names.items()
    }
    differentiate = _differentiate_torch if under_test.uses_torch else _differentiate_jax

    def add_backward_pass(side: Side) -> Side:
        def call(arguments: Inputs) -> Any:
            upstream = {output: arguments[name] for output, name in upstream_names.items()}
            return differentiate(side.function, _drop_upstream(arguments), upstream)

        return Side(side.name, call)

    return dataclasses.replace(
        under_test,
        kernel=add_backward_pass(under_test.kernel),
        reference=add_backward_pass(under_test.reference),
        # The upstream gradients come last, and one that the user gave replaces the random one.
        arguments=_drop_upstream(under_test.arguments) | random_upstream | under_test.arguments,
        upstream_inputs=tuple(upstream_names.values()),
        gradient_outputs=tuple(map(_name_gradient, under_test.tensors)),
    )


def is_upstream_name(name: object) -> bool:
    """Return whether the user gave a name that the manual reserves for upstream gradients."""
    return str(name).startswith(_UPSTREAM_NAME)


def _name_gradient(input_name: str) -> str:
    return f"grad of {input_name}"


def _drop_upstream(arguments: Inputs) -> Inputs:
    return {name: value for name, value in arguments.items() if not is_upstream_name(name)}


def _run_forward(
    under_test: KernelUnderTest, side: Side, enable_grad: bool = False
) -> dict[str, Any]:
    """Call one function on copies of the inputs, and return its outputs in their own framework."""
    copies = memory.GuardedCopies(under_test.tensors).tensors
    arguments = memory.substitute_tensors(under_test.arguments, under_test.tensors, copies)
    arguments = _drop_upstream(arguments)
    needs_grad_mode = enable_grad and under_test.uses_torch
    with sys.modules["torch"].enable_grad() if needs_grad_mode else nullcontext():
        return name_outputs(call_without_warnings(side, arguments), arguments)


def _list_differentiable_outputs(
    under_test: KernelUnderTest, side: Side, enable_grad: bool
) -> list[str]:
    outputs = _run_forward(under_test, side, enable_grad)
    return [name for name, output in outputs.items() if _is_differentiable(output)]


def _select_requiring_grad(arguments: Inputs) -> dict[str, Any]:
    """Return the torch tensors among the arguments that require grad."""
    tensors = memory.collect_tensors(arguments, objects=True)
    return {
        name: tensor for name, tensor in tensors.items() if getattr(tensor, "requires_grad", False)
    }


def _force_requires_grad(under_test: KernelUnderTest) -> KernelUnderTest:
    """If no torch input requires grad, return a copy in which all float torch inputs do."""
    if not under_test.uses_torch or _select_requiring_grad(under_test.arguments):
        return under_test
    copy = under_test.with_changes()
    for name in copy.float_arrays:
        if framework_of(copy.tensors[name]) == "torch" and not is_upstream_name(name):
            copy.tensors[name].requires_grad_()
    return copy


def _is_differentiable(tensor: Any) -> bool:
    if framework_of(tensor) == "jax":
        return dtypes.info(tensor.dtype).format is not None
    return bool(getattr(tensor, "requires_grad", False))


def _draw_upstream_gradient(output: Any, output_name: str, seed: int) -> Any:
    """Return standard normal values with the shape, dtype and device of `output`."""
    rng = np.random.default_rng([seed, zlib.crc32(output_name.encode())])
    values = np.asarray(rng.standard_normal(tuple(output.shape))).astype(to_host(output).dtype)
    if framework_of(output) == "torch":
        output = output.detach()
    return from_host(values, like=output)


def _differentiate_torch(
    function: Callable[[Inputs], Any], arguments: Inputs, upstream: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the function's outputs and its gradients. `upstream` is keyed by output name.

    If an output is missing or has the wrong shape, return only the outputs, so that this is reported.
    """
    torch = sys.modules["torch"]
    inputs = _select_requiring_grad(arguments)
    with torch.enable_grad():
        # Take the graph's edges before the call, which may change an input in place.
        edges = [torch.autograd.graph.get_gradient_edge(tensor) for tensor in inputs.values()]
        outputs = name_outputs(function(arguments), arguments)
        if any(name not in outputs for name in upstream):
            return outputs
        # Copy the outputs, because a backward pass may reuse their memory.
        results = {
            name: output.detach().clone() if torch.is_tensor(output) else output
            for name, output in outputs.items()
        }
        if any(outputs[name].shape != gradient.shape for name, gradient in upstream.items()):
            return results
        gradients = torch.autograd.grad(
            [outputs[name] for name in upstream], edges, list(upstream.values()), allow_unused=True
        )
    for (name, tensor), gradient in zip(inputs.items(), gradients, strict=True):
        is_unused = gradient is None
        results[_name_gradient(name)] = (
            torch.zeros_like(tensor) if is_unused else gradient.to_dense()
        )
    return results


def _differentiate_jax(
    function: Callable[[Inputs], Any], arguments: Inputs, upstream: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the function's outputs and its gradients. `upstream` is keyed by output name."""
    tensors = memory.collect_tensors(arguments, objects=True)
    inputs = {name: tensor for name, tensor in tensors.items() if _is_differentiable(tensor)}

    def forward(tracers: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        returned = function(memory.substitute_tensors(arguments, inputs, tracers))
        outputs = name_outputs(returned, arguments)
        return {name: outputs[name] for name in upstream}, outputs

    primals, backward, outputs = sys.modules["jax"].vjp(forward, inputs, has_aux=True)
    cotangents = {name: gradient.astype(primals[name].dtype) for name, gradient in upstream.items()}
    (gradients,) = backward(cotangents)
    return {**outputs, **{_name_gradient(name): gradients[name] for name in inputs}}
