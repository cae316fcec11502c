"""A kernel, its reference and their inputs: calling either side, on those values or on others."""

from __future__ import annotations

import dataclasses
import functools
import math
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensorprint import dtypes
from tensorprint.dtypes import Array, DType
from tensorprint.harness import memory, uninitialized
from tensorprint.harness.kernels.calling import name_outputs
from tensorprint.harness.kernels.wide_sums import WideSums
from tensorprint.harness.runner import Inputs, Placements, Side, find_change
from tensorprint.harness.tensors import framework_of, like, to_host, to_torch
from tensorprint.reports.harness.runs import ChangedInput, Problem, Raised, WroteOutside
from tensorprint.sources.resolve import as_source

Values: TypeAlias = dict[str, Any]  # on the host, by the name of the input or the output
FLOAT64 = np.dtype(np.float64)


class CannotRunError(Exception):
    """A side raised. On inputs of our making, that is no fault of the kernel."""

    def __init__(self, reason: str, problem: Problem | None = None) -> None:
        super().__init__(reason)
        self.problem = problem

    def is_from(self, side: Side) -> bool:
        return isinstance(self.problem, Raised) and self.problem.side == side.title


class OutOfBudgetError(Exception):
    pass


class Budget:
    """The kernel calls and the time that one check has left."""

    def __init__(self) -> None:
        self.on_call: Callable[[], object] = lambda: None
        self.limit(math.inf, math.inf)

    def limit(self, kernel_calls: float, seconds: float) -> None:
        self.kernel_calls, self.deadline = kernel_calls, time.monotonic() + seconds

    @contextmanager
    def share(self, share: float) -> Iterator[None]:
        """Inside, only that share of what is left may be spent."""
        kept_calls = self.kernel_calls * (1 - share)
        kept_seconds = (self.deadline - time.monotonic()) * (1 - share)
        self.kernel_calls, self.deadline = (
            self.kernel_calls - kept_calls,
            self.deadline - kept_seconds,
        )
        try:
            yield
        finally:
            self.kernel_calls, self.deadline = (
                self.kernel_calls + kept_calls,
                self.deadline + kept_seconds,
            )

    def spend(self, kernel_calls: int) -> None:
        if self.kernel_calls < kernel_calls or time.monotonic() > self.deadline:
            raise OutOfBudgetError
        self.kernel_calls -= kernel_calls
        if kernel_calls:
            self.on_call()


class Widening(NamedTuple):
    """How the reference is run more precisely."""

    dtype: DType | None = FLOAT64  # None if it runs only in its inputs' own types
    keeps_torch_dtypes: bool = True  # see `harness.widening`


class Call(NamedTuple):
    outputs: Values
    problems: tuple[Problem, ...] = ()


@dataclasses.dataclass(frozen=True)
class KernelUnderTest:
    """The outputs of a call are what it returns, and the arguments that the reference writes to."""

    kernel: Side
    reference: Side
    given: Inputs
    seed: int
    budget: Budget
    scratch: tuple[str, ...] = ()  # arguments that the kernel may overwrite
    # The rest is learnt from the reference's first calls.
    written: tuple[str, ...] = ()
    poisoned: Mapping[str, Array] = dataclasses.field(default_factory=dict)  # masks of elements
    returns_nothing: bool = False  # other than arguments that it wrote to
    widening: Widening = dataclasses.field(default_factory=Widening)

    @functools.cached_property
    def originals(self) -> dict[str, Any]:
        """The tensors among the inputs, in their own framework."""
        return memory.collect_tensors(self.given, objects=True)

    @functools.cached_property
    def tensors(self) -> Values:
        return {name: to_host(tensor) for name, tensor in self.originals.items()}

    @functools.cached_property
    def floats(self) -> list[str]:
        """The float tensors that have any element for the reference to read."""
        return [
            name
            for name, values in self.tensors.items()
            if dtypes.info(values.dtype).format
            and values.size
            and not np.all(self.poisoned.get(name, False))
        ]

    @functools.cached_property
    def aliases(self) -> list[list[str]]:
        """Groups of tensors that share memory."""
        return [group for group in memory.overlapping_groups(self.originals) if len(group) > 1]

    @property
    def is_torch(self) -> bool:
        return any(framework_of(tensor) == "torch" for tensor in self.originals.values())

    @functools.cached_property
    def is_on_host(self) -> bool:
        return not any(as_source(tensor).device for tensor in self.originals.values())

    def is_scratch(self, name: str) -> bool:
        return any(name == own or name.startswith((f"{own}.", f"{own}[")) for own in self.scratch)

    def with_inputs(
        self, changes: Values | None = None, placements: Placements | None = None
    ) -> KernelUnderTest:
        """The same pair, with some inputs of other values, or in other layouts."""
        tensors = self._copies(changes or {}, placements or {}).tensors
        return self.with_given(memory.substitute_tensors(self.given, self.originals, tensors))

    def with_given(self, given: Inputs) -> KernelUnderTest:
        return dataclasses.replace(self, given=given)

    def run_kernel(
        self,
        changes: Values | None = None,
        *,
        bands: memory.Fill | Mapping[str, memory.Fill] = "numbers",
        empty: uninitialized.Fill | None = "nan",
    ) -> Call:
        """`changes` are rounded to the inputs' own types. `empty` is what new memory holds."""
        self.budget.spend(1)
        copies = self._copies(changes or {}, {}, bands)
        arguments = self._arguments(copies.tensors, changes or {})
        with uninitialized.filled(empty) if empty else nullcontext():
            returned = call_quietly(self.kernel, arguments)
        problems: list[Problem] = [
            WroteOutside(self.kernel.title, *write) for write in copies.stray_writes()
        ]
        if not changes:
            problems += self.forbidden_changes(self.kernel, arguments)
        return Call(self.read_outputs(returned, arguments), tuple(problems))

    def run_reference(self, changes: Values | None = None, *, wide_sums: bool = False) -> Values:
        """In the inputs' own types."""
        self.budget.spend(0)
        tensors = self._copies(changes or {}, {}).tensors
        if wide_sums:
            tensors = {
                n: x.view(WideSums) if type(x) is np.ndarray else x for n, x in tensors.items()
            }
        arguments = self._arguments(tensors, changes or {})
        return self.read_outputs(call_quietly(self.reference, arguments), arguments)

    def run_wide(self, changes: Values | None = None, rounding_seed: int | None = None) -> Values:
        return self.run_wide_and_list_narrow_ops(changes or {}, rounding_seed)[0]

    def run_wide_and_list_narrow_ops(
        self, changes: Values, rounding_seed: int | None = None
    ) -> tuple[Values, Iterable[str]]:
        """The reference in its widest type, and the torch ops that could not be widened."""
        self.budget.spend(0)
        with ExitStack() as stack:
            if self.widening.dtype == FLOAT64 and "jax" in sys.modules:
                stack.enter_context(sys.modules["jax"].enable_x64(True))
            tensors = self._wide_tensors(changes)
            arguments = self._arguments(tensors, changes)
            if not self.has_twins:
                return self.read_outputs(call_quietly(self.reference, arguments), arguments), ()
            from tensorprint.harness.widening import Widened

            mode = Widened(rounding_seed=rounding_seed)
            for name, tensor in tensors.items():
                if framework_of(tensor) == "torch":
                    is_changed = name in changes and name in self.floats
                    mode.add_input(
                        tensor, to_torch(_cast(changes[name], FLOAT64)) if is_changed else None
                    )
            with mode.running():
                returned = call_quietly(self.reference, arguments)
            return self.read_outputs(returned, arguments, mode.wide), mode.narrow_ops

    @property
    def has_twins(self) -> bool:
        return self.widening.keeps_torch_dtypes and self.is_torch

    def read_outputs(
        self, returned: object, arguments: Inputs, widen: Callable[[Any], Any] = lambda x: x
    ) -> Values:
        # Beside a reference that returns nothing, a status code or a launch's handle is no output.
        tensors = {} if self.returns_nothing else name_outputs(returned, self.given)
        after = memory.collect_tensors(arguments, objects=True) if self.written else {}
        for name in self.written:
            if name in after and not self.is_scratch(name):
                tensors[f"{name} as written" if name in tensors else name] = after[name]
        outputs = {}
        for name, tensor in tensors.items():
            if np.ma.is_masked(tensor):
                outputs[f"mask of {name}"] = np.ma.getmaskarray(tensor).copy()
                tensor = tensor.filled(0)
            outputs[name] = to_host(widen(tensor))
        return outputs

    def forbidden_changes(self, side: Side, arguments: Inputs) -> list[Problem]:
        """The inputs that a call changed, other than those that are outputs or scratch."""
        after = arguments | memory.collect_tensors(arguments, objects=True)
        plain = {
            n: x for n, x in self.given.items() if not memory.collect_tensors({n: x}, objects=True)
        }
        return [
            ChangedInput(side.title, name, change, "")
            for name, before in (plain | self.originals).items()
            if not (name in self.written or self.is_scratch(name))
            and (change := find_change(after.get(name), before))
        ]

    def _copies(
        self,
        changes: Values,
        placements: Placements,
        bands: memory.Fill | Mapping[str, memory.Fill] = "numbers",
    ) -> memory.Copies:
        """Changed tensors keep their layout, unless their new shape or values do not fit it."""
        originals, values = dict(self.originals), {}
        for name in changes.keys() & originals.keys():
            values[name] = like(originals[name], _cast(changes[name], self.tensors[name].dtype))
            if name not in placements and not _fits(values[name], originals[name]):
                originals[name] = values[name]
        return memory.Copies(originals, values=values, placements=placements, fill=bands)

    def _wide_tensors(self, changes: Values) -> dict[str, Any]:
        tensors = {}
        for name, original in self.originals.items():
            dtype = self.tensors[name].dtype
            stays = self.has_twins and framework_of(original) == "torch"
            if dtypes.info(dtype).format and self.widening.dtype is not None and not stays:
                dtype = np.result_type(dtypes.info(dtype).wide, self.widening.dtype)
            if name in changes or dtype != self.tensors[name].dtype:
                tensors[name] = like(original, _cast(changes.get(name, self.tensors[name]), dtype))
            else:
                tensors[name] = memory.copy_tensor(original)
        # Sharing memory changes the result only of a reference that writes.
        for group in self.aliases if self.written else ():
            originals = {name: self.originals[name] for name in group}
            if len({x.dtype for x in originals.values()}) == 1 and all(
                _fits(tensors[name], x) for name, x in originals.items()
            ):
                tensors |= memory.Copies(originals, values={n: tensors[n] for n in group}).tensors
        return tensors

    def _arguments(self, tensors: Mapping[str, Any], changes: Values) -> Inputs:
        scalars = {name: value for name, value in changes.items() if name not in self.originals}
        return memory.substitute_tensors(self.given, self.originals, tensors) | scalars


def call_quietly(side: Side, arguments: Inputs) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        returned, raised = side.attempt(arguments)
    if raised is not None:
        raise CannotRunError(_message(raised), raised)
    return returned


def _message(raised: Raised) -> str:
    return next((line for line in raised.traceback if not line.startswith(" ")), raised.error)


def _cast(values: Any, dtype: DType) -> Array:
    values = np.asarray(values)
    if dtype == FLOAT64 and dtypes.info(values.dtype).kind == "complex":
        dtype = np.dtype(np.complex128)
    if values.dtype == dtype:
        return np.asarray(values)
    with np.errstate(all="ignore"):
        return np.asarray(dtypes.widen(values).astype(dtype))


def _fits(values: Any, original: Any) -> bool:
    """Whether the layout of `original` has a place of its own for each of `values`."""
    if values.shape != original.shape or not memory.has_strides(original):
        return False
    strides = memory.placement_of(original).strides
    return all(step or length < 2 for step, length in zip(strides, original.shape, strict=True))
