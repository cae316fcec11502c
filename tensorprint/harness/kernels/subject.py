"""A kernel, its reference and their inputs: calling either on other values, in the inputs' own framework."""

from __future__ import annotations

import copy
import inspect
import math
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, Literal, TypeAlias

import numpy as np

from tensorprint import dtypes, nditer, trees
from tensorprint.dtypes import Array, DType
from tensorprint.harness import layouts as memory
from tensorprint.harness.runner import Inputs, Side
from tensorprint.sources.resolve import as_leaf_source, as_source, is_tensor

Values: TypeAlias = dict[str, Any]  # on the host, by the name of the input or the output
Precision: TypeAlias = Literal["stored", "wide", "rounding"]
_FLOAT64 = np.dtype(np.float64)


class CannotRunError(Exception):
    """A side raised on inputs of our making. That is no fault of the kernel."""


class Budget:
    """Of calls and time, for all the probes of one check."""

    def __init__(self, kernel_calls: float = math.inf, seconds: float = math.inf) -> None:
        self.kernel_calls, self._end = kernel_calls, time.monotonic() + seconds

    def spend(self, kernel_calls: int) -> None:
        if self.kernel_calls < kernel_calls or time.monotonic() > self._end:
            raise OutOfBudgetError
        self.kernel_calls -= kernel_calls


class OutOfBudgetError(Exception):
    pass


def side(title: str, function: Callable[..., Any], by_keyword: bool) -> Side:
    def call(arguments: Inputs) -> Any:
        with np.errstate(all="ignore"):
            if by_keyword and _takes(function, arguments):
                return function(**arguments)
            return function(*arguments.values())

    return Side(title, call)


def _takes(function: Callable[..., Any], names: Inputs) -> bool:
    try:  # A module's own signature takes anything.
        inspect.signature(getattr(function, "forward", function)).bind(**names)
    except (TypeError, ValueError):
        return False
    return True


def on_host(tensor: object) -> Array:
    source = as_leaf_source(tensor).with_values()
    return np.array(source.read(nditer.whole(source.shape)))


def outputs_of(returned: object) -> Values:
    """The one output of a function that returns a tensor is called `out`."""
    if trees.children(returned, is_tensor) is None and not isinstance(returned, tuple):
        return {"out": on_host(returned)}
    tree = dict(enumerate(returned)) if isinstance(returned, tuple | list) else returned
    found = trees.leaves(tree, is_tensor, objects=True).items()
    return {
        "out" * path.startswith("[") + path: on_host(leaf)
        for path, leaf in found
        if leaf is not None
    }


def wide(values: Array) -> Array:
    widened = dtypes.widen(values)
    return widened.astype(np.result_type(widened.dtype, _FLOAT64), copy=False)


class Subject:
    def __init__(self, kernel: Side, reference: Side, given: Inputs, budget: Budget) -> None:
        self.sides, self.given, self.budget = (kernel, reference), given, budget
        self._leaves = {
            name: {name + path * (path != "(root)"): leaf for path, leaf in _tensors(value).items()}
            for name, value in given.items()
        }
        self.tensors = {
            name: on_host(leaf) for each in self._leaves.values() for name, leaf in each.items()
        }
        self.floats = [
            name for name, x in self.tensors.items() if dtypes.info(x.dtype).format and x.size
        ]
        # What the reference can run in; None for its inputs' types.
        self.widest: DType | None = _FLOAT64
        self.is_torch = any(
            _framework(x) == "torch" for each in self._leaves.values() for x in each.values()
        )
        self.uses_mode = self.is_torch
        self.is_on_host = not any(
            as_source(x).device for each in self._leaves.values() for x in each.values()
        )

    def kernel(self, changes: Values) -> Values:
        """Its outputs with some inputs changed. They are rounded to their stored types."""
        self.budget.spend(1)
        return self._outputs(self.sides[0], self._arguments(changes, None))

    def reference(self, changes: Values, precision: Precision = "wide") -> Values:
        self.budget.spend(0)
        widest = None if precision == "stored" else self.widest
        with ExitStack() as stack:
            if widest == _FLOAT64 and "jax" in sys.modules:
                stack.enter_context(sys.modules["jax"].enable_x64(True))
            arguments = self._arguments(changes, widest)
            if widest == _FLOAT64 and self.uses_mode:
                from tensorprint.harness.kernels.torch_modes import InFloat64

                mode = InFloat64(self._stored_bits(arguments) if precision == "rounding" else None)
                inner = self.sides[1].function
                return self._outputs(
                    self.sides[1]._replace(function=lambda a: _within(mode, inner, a)), arguments
                )
            return self._outputs(self.sides[1], arguments)

    def truth(self, stored: Values) -> tuple[Values, str | None]:
        """The reference in the widest type that it runs in, and why that is not float64."""
        reason = None
        ways: list[tuple[Any, bool]] = [(_FLOAT64, True)] * self.is_torch + [
            (_FLOAT64, False),
            (np.dtype(np.float32), False),
        ]
        for self.widest, self.uses_mode in ways:
            try:
                found = self.reference({})
                if any(x.shape != stored[n].shape for n, x in found.items() if n in stored):
                    raise CannotRunError("its result then has another shape")
                return found, None if self.widest == _FLOAT64 else reason
            except CannotRunError as error:
                reason = reason or str(error)
        self.widest = None
        return self.reference({}), reason

    def _outputs(self, side: Side, arguments: Inputs) -> Values:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            returned, raised = side.attempt(arguments)
        if raised is not None:
            raise CannotRunError(
                next((line for line in raised.traceback if line[:1] != " "), raised.error)
            )
        return outputs_of(returned)

    def _arguments(self, changes: Values, widest: DType | None) -> Inputs:
        arguments = {}
        for name, value in self.given.items():
            made = {
                id(leaf): self._made(path, leaf, changes, widest)
                for path, leaf in self._leaves[name].items()
            }
            arguments[name] = (
                copy.deepcopy(value, made) if made or name not in changes else changes[name]
            )
        return arguments

    def _made(self, name: str, original: Any, changes: Values, widest: DType | None) -> Any:
        stored = self.tensors[name]
        described, dtype = dtypes.info(stored.dtype), stored.dtype
        if widest is not None and described.format:
            dtype = np.result_type(described.wide, widest)
        if name not in changes and dtype == stored.dtype:
            return memory.copied(original)
        values = changes.get(name, stored)
        with np.errstate(all="ignore"):
            return _like(
                original,
                np.array(dtypes.widen(values), order="C").astype(dtype, copy=False),
                stored.dtype,
            )

    def _stored_bits(self, arguments: Inputs) -> Iterator[tuple[Any, int]]:
        for name, value in arguments.items():
            for path, tensor in zip(self._leaves[name], _tensors(value).values(), strict=True):
                fmt = dtypes.info(self.tensors[path].dtype).format
                if fmt and fmt.bits >= 16 and _framework(tensor) == "torch":
                    yield tensor, min(fmt.mantissa_bits, 51)


def _within(mode: Any, function: Callable[[Inputs], Any], arguments: Inputs) -> Any:
    with mode:
        return function(arguments)


def _tensors(value: object) -> dict[str, Any]:
    found = trees.leaves(value, is_tensor).items()
    return {"." * (path[0] not in "[(") + path: leaf for path, leaf in found if is_tensor(leaf)}


def _framework(tensor: object) -> str:
    is_of = (
        name
        for name, cls in (("torch", "Tensor"), ("jax", "Array"))
        if isinstance(tensor, getattr(sys.modules.get(name), cls, ()))
    )
    return next(is_of, "numpy")


def _like(original: Any, values: Array, stored: DType) -> Any:
    """`values` in the framework of `original`, on its device, and if it can be, in its layout."""
    framework, is_same = (
        _framework(original),
        values.dtype == stored and values.shape == original.shape,
    )
    if framework == "jax":
        return sys.modules["jax"].device_put(values, original.sharding if is_same else None)
    if framework == "numpy":
        if not (is_same and memory.has_strides(original)):
            return values
        made = memory.copied(original)
        made[...] = values
        return made
    torch = sys.modules["torch"]
    if dtypes.info(values.dtype).extension:
        made = torch.from_numpy(values.view(f"i{values.itemsize}")).view(original.dtype)
    else:
        made = torch.from_numpy(values)
    if is_same:
        made = memory.copied(original).detach().copy_(made)
    elif original.device.type != "mps" or values.dtype != _FLOAT64:  # MPS has no float64.
        made = made.to(original.device)
    return made.requires_grad_(original.requires_grad)
