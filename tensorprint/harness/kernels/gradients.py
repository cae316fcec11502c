"""Making both sides return their gradients too, so that those are judged as any output is."""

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
from tensorprint.harness.kernels.under_test import KernelUnderTest, call_quietly
from tensorprint.harness.runner import Inputs, Side
from tensorprint.harness.tensors import framework_of, like, to_host
from tensorprint.reports.harness.kernels import GradientStatus

UPSTREAM = "upstream grad"  # the name of the input, followed by "of out[1]" if there are several
GRAD_OF = "grad of "


class Gradients(NamedTuple):
    """Which outputs are differentiated. There are none unless `status` is "checked"."""

    status: GradientStatus
    outputs: tuple[str, ...] = ()
    is_forced: bool = False  # by grad=True

    def added_to(self, under_test: KernelUnderTest) -> KernelUnderTest:
        """With the upstream gradients among its inputs, and the gradients among its outputs."""
        if not self.outputs:
            return under_test
        if self.is_forced:
            under_test = _requiring_grad(under_test)
        outputs = _forward(under_test, under_test.reference)
        names = {n: f"{UPSTREAM} of {n}" if self.outputs[1:] else UPSTREAM for n in self.outputs}
        upstream = {names[n]: _random_like(outputs[n], n, under_test.seed) for n in self.outputs}
        differentiate = _torch_backward if under_test.is_torch else _jax_backward

        def with_backward(side: Side) -> Side:
            def call(arguments: Inputs) -> Any:
                own = {output: arguments[name] for output, name in names.items()}
                return differentiate(side.function, _without_upstream(arguments), own)

            return side._replace(function=call)

        return dataclasses.replace(
            under_test,
            kernel=with_backward(under_test.kernel),
            reference=with_backward(under_test.reference),
            given=_without_upstream(under_test.given) | upstream | under_test.given,
        )


def plan(under_test: KernelUnderTest, grad: bool | None) -> Gradients:
    """Raises CannotRunError if a side's forward pass raises."""
    if grad is False:
        return Gradients("turned off")
    frameworks = {framework_of(under_test.originals[name]) for name in under_test.floats}
    if not frameworks & {"torch", "jax"}:
        if grad:
            raise BadValueError(
                "grad=True needs a float input that is a torch tensor or a JAX array"
            )
        return Gradients("not applicable")
    if grad:
        under_test = _requiring_grad(under_test)
    elif "torch" not in frameworks:
        return Gradients("not asked for")
    elif not _requiring(under_test.given):
        return Gradients("not required")
    expected, actual = (
        [
            name
            for name, x in _forward(under_test, side, bool(grad)).items()
            if _is_differentiable(x)
        ]
        for side in (under_test.reference, under_test.kernel)
    )
    shared = tuple(name for name in expected if name in actual)
    if shared:
        return Gradients("checked", shared, bool(grad))
    return Gradients("none from kernel" if not actual else "none from reference", (), bool(grad))


def _without_upstream(arguments: Inputs) -> Inputs:
    return {name: x for name, x in arguments.items() if not str(name).startswith(UPSTREAM)}


def _forward(under_test: KernelUnderTest, side: Side, is_forced: bool = False) -> dict[str, Any]:
    copies = memory.Copies(under_test.originals).tensors
    arguments = _without_upstream(
        memory.substitute_tensors(under_test.given, under_test.originals, copies)
    )
    with sys.modules["torch"].enable_grad() if is_forced and under_test.is_torch else nullcontext():
        return name_outputs(call_quietly(side, arguments), arguments)


def _requiring(arguments: Inputs) -> dict[str, Any]:
    tensors = memory.collect_tensors(arguments, objects=True)
    return {name: x for name, x in tensors.items() if getattr(x, "requires_grad", False)}


def _requiring_grad(under_test: KernelUnderTest) -> KernelUnderTest:
    """If no torch input requires grad, a copy in which all the floats do."""
    if not under_test.is_torch or _requiring(under_test.given):
        return under_test
    copied = under_test.with_inputs()
    for name in copied.floats:
        if framework_of(copied.originals[name]) == "torch" and not name.startswith(UPSTREAM):
            copied.originals[name].requires_grad_()
    return copied


def _is_differentiable(tensor: Any) -> bool:
    if framework_of(tensor) == "jax":
        return dtypes.info(tensor.dtype).format is not None
    return bool(getattr(tensor, "requires_grad", False))


def _random_like(output: Any, name: str, seed: int) -> Any:
    random = np.random.default_rng([seed, zlib.crc32(name.encode())])
    values = np.asarray(random.standard_normal(tuple(output.shape))).astype(to_host(output).dtype)
    return like(output.detach() if framework_of(output) == "torch" else output, values)


def _torch_backward(
    function: Callable[[Inputs], Any], arguments: Inputs, upstream: Mapping[str, Any]
) -> dict[str, Any]:
    torch, inputs = sys.modules["torch"], _requiring(arguments)
    with torch.enable_grad():
        # Taken before the call, which may change an input in place.
        edges = [torch.autograd.graph.get_gradient_edge(x) for x in inputs.values()]
        outputs = name_outputs(function(arguments), arguments)
        if any(name not in outputs for name in upstream):
            return outputs
        # A backward pass may reuse the memory of an output.
        kept = {n: x.detach().clone() if torch.is_tensor(x) else x for n, x in outputs.items()}
        if any(outputs[name].shape != x.shape for name, x in upstream.items()):
            return kept
        grads = torch.autograd.grad(
            [outputs[name] for name in upstream], edges, list(upstream.values()), allow_unused=True
        )
    return kept | {
        GRAD_OF + name: torch.zeros_like(x) if grad is None else grad.to_dense()
        for (name, x), grad in zip(inputs.items(), grads, strict=True)
    }


def _jax_backward(
    function: Callable[[Inputs], Any], arguments: Inputs, upstream: Mapping[str, Any]
) -> dict[str, Any]:
    tensors = memory.collect_tensors(arguments, objects=True)
    floats = {name: x for name, x in tensors.items() if _is_differentiable(x)}

    def forward(traced: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        outputs = name_outputs(
            function(memory.substitute_tensors(arguments, floats, traced)), arguments
        )
        return {name: outputs[name] for name in upstream}, outputs

    primals, backward, outputs = sys.modules["jax"].vjp(forward, floats, has_aux=True)
    (grads,) = backward({name: x.astype(primals[name].dtype) for name, x in upstream.items()})
    return {**outputs, **{GRAD_OF + name: grads[name] for name in floats}}
