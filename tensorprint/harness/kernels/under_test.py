"""A kernel, its reference and their inputs, with the methods that call either function."""

from __future__ import annotations

import dataclasses
import functools
import sys
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensorprint import dtypes
from tensorprint.dtypes import Array, DType
from tensorprint.harness import memory, uninitialized
from tensorprint.harness.kernels.budget import Budget
from tensorprint.harness.kernels.calling import name_outputs
from tensorprint.harness.kernels.wide_sums import WideSumArray
from tensorprint.harness.runner import Inputs, Placements, Side, find_change
from tensorprint.harness.tensors import framework_of, from_host, to_host, to_torch
from tensorprint.reports.harness.problems import ChangedInput, Problem, Raised, WroteOutside
from tensorprint.sources.resolve import as_source

# NumPy arrays by the name of an input or an output. Changes to the inputs may also hold scalars.
Arrays: TypeAlias = dict[str, Any]
FLOAT64 = np.dtype(np.float64)


class CannotRunError(Exception):
    """A run gave no usable result. On inputs that the check made up, that is no fault of the kernel."""

    def __init__(self, reason: str, problem: Problem | None = None) -> None:
        super().__init__(reason)
        self.problem = problem

    def was_raised_by(self, side: Side) -> bool:
        return isinstance(self.problem, Raised) and self.problem.side == side.name


class Widening(NamedTuple):
    """How the reference is made to compute in a wider type than its inputs have."""

    dtype: DType | None  # None if the reference runs only in its inputs' own dtypes
    # If True, torch inputs keep their dtypes, but ops compute from float64 copies of them, which
    # `harness.widening` calls shadows.
    # All other float inputs are cast to `dtype`.
    shadows_torch_inputs: bool = False


SHADOWED_FLOAT64 = Widening(FLOAT64, shadows_torch_inputs=True)


class KernelCall(NamedTuple):
    """The outputs of one call of the kernel, and the forbidden writes that it made."""

    outputs: Arrays
    problems: tuple[Problem, ...] = ()


@dataclasses.dataclass(frozen=True)
class KernelUnderTest:
    """A kernel and its reference, with one set of inputs.

    Each `run_*` method calls one function on fresh copies of the inputs, in which `changes` replace
    some values by name. It returns the outputs: what the function returns, and the arguments that
    the reference writes to. If the function raises, the method raises CannotRunError.
    """

    kernel: Side
    reference: Side
    arguments: Inputs
    seed: int
    budget: Budget
    scratch: tuple[str, ...] = ()  # the arguments that the kernel may overwrite
    # `gradients.py` sets these two.
    upstream_inputs: tuple[str, ...] = ()
    gradient_outputs: tuple[str, ...] = ()
    # `baseline.py` learns the rest from the reference's first calls.
    written: tuple[str, ...] = ()  # the input tensors that the reference writes to
    # For each written tensor, a mask of the elements that were pre-filled with NaN or another
    # wrong value, so that a kernel that skips them fails.
    poisoned: Mapping[str, Array] = dataclasses.field(default_factory=dict)
    # True if the reference returns at most the tensors that it wrote.
    returns_nothing: bool = False
    widening: Widening = SHADOWED_FLOAT64

    @functools.cached_property
    def tensors(self) -> dict[str, Any]:
        """The tensors among the arguments, in the user's framework."""
        return memory.collect_tensors(self.arguments, objects=True)

    @functools.cached_property
    def arrays(self) -> Arrays:
        """NumPy copies of `tensors`."""
        return {name: to_host(tensor) for name, tensor in self.tensors.items()}

    @functools.cached_property
    def float_arrays(self) -> Arrays:
        """The float and complex `arrays` that have at least one element for the reference to read."""
        return {
            name: values
            for name, values in self.arrays.items()
            if dtypes.info(values.dtype).format
            and values.size
            and not np.all(self.poisoned.get(name, False))
        }

    @functools.cached_property
    def alias_groups(self) -> list[list[str]]:
        """The groups of input tensors that share memory."""
        return [group for group in memory.group_by_overlap(self.tensors) if len(group) > 1]

    @property
    def aliased_inputs(self) -> set[str]:
        """The names of the input tensors that share memory with another."""
        return {name for group in self.alias_groups for name in group}

    @property
    def uses_torch(self) -> bool:
        return any(framework_of(tensor) == "torch" for tensor in self.tensors.values())

    @property
    def uses_shadows(self) -> bool:
        """Whether the wide run goes through `harness.widening`, which can also simulate rounding."""
        return self.widening.shadows_torch_inputs and self.uses_torch

    @functools.cached_property
    def is_on_host(self) -> bool:
        """Whether no input is on an accelerator, where a bad index could kill the process's context."""
        return not any(as_source(tensor).device for tensor in self.tensors.values())

    def is_scratch(self, name: str) -> bool:
        """Return whether this tensor is a scratch argument, or lies inside one."""
        return any(
            name == argument or name.startswith((f"{argument}.", f"{argument}["))
            for argument in self.scratch
        )

    def with_changes(
        self, changes: Arrays | None = None, placements: Placements | None = None
    ) -> KernelUnderTest:
        """Return a copy with its own copies of the inputs, some with other values or layouts."""
        copies = self._copy_inputs(changes or {}, placements)
        return self.with_arguments(self._build_arguments(copies.tensors, {}))

    def with_arguments(self, arguments: Inputs) -> KernelUnderTest:
        return dataclasses.replace(self, arguments=arguments)

    def run_kernel(
        self,
        changes: Arrays | None = None,
        *,
        guard_bands: memory.BandFill | Mapping[str, memory.BandFill] = "numbers",
        new_memory: uninitialized.Fill | None = "nan",
    ) -> KernelCall:
        """Call the kernel, with `changes` rounded to the inputs' dtypes.

        `guard_bands` is what lies around the inputs, and `new_memory` what `empty()` returns.
        """
        changes = changes or {}
        self.budget.spend_kernel_call()
        copies = self._copy_inputs(changes, fill=guard_bands)
        arguments = self._build_arguments(copies.tensors, changes)
        with uninitialized.fill_new_memory(new_memory) if new_memory else nullcontext():
            returned = call_without_warnings(self.kernel, arguments)
        problems: list[Problem] = [
            WroteOutside(self.kernel.name, *write) for write in copies.find_stray_writes()
        ]
        if not changes:
            problems += self.find_forbidden_changes(self.kernel, arguments)
        return KernelCall(self.read_outputs(returned, arguments), tuple(problems))

    def run_native(self, changes: Arrays | None = None, *, wide_sums: bool = False) -> Arrays:
        """Call the reference in the inputs' own dtypes. With `wide_sums`, NumPy sums in float32."""
        changes = changes or {}
        self.budget.check_deadline()
        tensors = self._copy_inputs(changes).tensors
        if wide_sums:
            tensors = {
                name: tensor.view(WideSumArray) if type(tensor) is np.ndarray else tensor
                for name, tensor in tensors.items()
            }
        arguments = self._build_arguments(tensors, changes)
        return self.read_outputs(call_without_warnings(self.reference, arguments), arguments)

    def run_wide(self, changes: Arrays | None = None, rounding_seed: int | None = None) -> Arrays:
        """Call the reference in its widest type. A `rounding_seed` makes each torch op round at random."""
        return self.run_wide_and_list_narrow_ops(changes or {}, rounding_seed)[0]

    def run_wide_and_list_narrow_ops(
        self, changes: Arrays, rounding_seed: int | None = None
    ) -> tuple[Arrays, set[str]]:
        """Return the result of `run_wide`, and the names of the torch ops that could not be widened."""
        self.budget.check_deadline()
        with ExitStack() as stack:
            if self.widening.dtype == FLOAT64 and "jax" in sys.modules:
                stack.enter_context(sys.modules["jax"].enable_x64(True))
            tensors = self._copy_inputs_for_wide_run(changes)
            arguments = self._build_arguments(tensors, changes)
            if not self.uses_shadows:
                returned = call_without_warnings(self.reference, arguments)
                return self.read_outputs(returned, arguments), set()
            mode = self._make_widening_mode(tensors, changes, rounding_seed)
            with mode.running():
                returned = call_without_warnings(self.reference, arguments)
            return self.read_outputs(returned, arguments, mode.wide), mode.narrow_ops

    def read_outputs(
        self, returned: object, arguments: Inputs, widen: Callable[[Any], Any] | None = None
    ) -> Arrays:
        """Return the outputs of a finished call. `widen` gives the wide values of a torch tensor."""
        # If the reference returns nothing, the kernel's status code or launch handle is no output.
        tensors = {} if self.returns_nothing else name_outputs(returned, self.arguments)
        inputs_after = memory.collect_tensors(arguments, objects=True) if self.written else {}
        for name in self.written:
            if name in inputs_after and not self.is_scratch(name):
                output_name = f"{name} as written" if name in tensors else name
                tensors[output_name] = inputs_after[name]
        outputs = {}
        for name, tensor in tensors.items():
            if np.ma.is_masked(tensor):
                outputs[f"mask of {name}"] = np.ma.getmaskarray(tensor).copy()
                tensor = tensor.filled(0)
            outputs[name] = to_host(widen(tensor) if widen else tensor)
        return outputs

    def find_forbidden_changes(self, side: Side, arguments: Inputs) -> list[Problem]:
        """Return the `arguments` that a call changed, other than outputs and scratch."""
        without_tensors = {
            name: argument
            for name, argument in self.arguments.items()
            if not memory.collect_tensors({name: argument}, objects=True)
        }
        after = arguments | memory.collect_tensors(arguments, objects=True)
        problems: list[Problem] = []
        for name, before in (without_tensors | self.tensors).items():
            if name in self.written or self.is_scratch(name):
                continue
            change = find_change(after.get(name), before)
            if change is not None:
                problems.append(ChangedInput(side.name, name, change))
        return problems

    def _copy_inputs(
        self,
        changes: Arrays,
        placements: Placements | None = None,
        fill: memory.BandFill | Mapping[str, memory.BandFill] = "numbers",
    ) -> memory.GuardedCopies:
        """Return copies of the inputs, in buffers whose margins reveal out-of-bounds writes.

        A changed tensor keeps its layout if that can hold the new values.
        """
        placements = placements or {}
        originals = dict(self.tensors)
        new_values = {}
        for name in changes.keys() & originals.keys():
            values = _cast(changes[name], self.arrays[name].dtype)
            new_values[name] = from_host(values, like=originals[name])
            if name not in placements and not _layout_can_hold(originals[name], values):
                originals[name] = new_values[name]
        return memory.GuardedCopies(originals, values=new_values, placements=placements, fill=fill)

    def _copy_inputs_for_wide_run(self, changes: Arrays) -> dict[str, Any]:
        """Return unguarded copies of the inputs, in the dtypes of the wide run."""
        copies = {}
        for name, original in self.tensors.items():
            dtype = self._choose_wide_dtype(name)
            if name in changes or dtype != self.arrays[name].dtype:
                values = _cast(changes.get(name, self.arrays[name]), dtype)
                copies[name] = from_host(values, like=original)
            else:
                copies[name] = memory.copy_tensor(original)
        if not self.written:
            return copies  # Shared memory matters only to a reference that writes.
        for group in self.alias_groups:
            originals = {name: self.tensors[name] for name in group}
            has_one_dtype = len({tensor.dtype for tensor in originals.values()}) == 1
            if has_one_dtype and all(
                _layout_can_hold(originals[name], copies[name]) for name in group
            ):
                values_of_group = {name: copies[name] for name in group}
                copies |= memory.GuardedCopies(originals, values=values_of_group).tensors
        return copies

    def _choose_wide_dtype(self, name: str) -> DType:
        """Return the dtype in which the wide run gets this input."""
        dtype: DType = self.arrays[name].dtype
        info = dtypes.info(dtype)
        is_shadowed = self.uses_shadows and framework_of(self.tensors[name]) == "torch"
        if info.format is None or self.widening.dtype is None or is_shadowed:
            return dtype
        return np.result_type(info.wide, self.widening.dtype)

    def _make_widening_mode(
        self, tensors: Mapping[str, Any], changes: Arrays, rounding_seed: int | None
    ) -> Any:
        """Return a torch dispatch mode under which every op computes in float64.

        Ops see a changed float input with its exact new values, not rounded to the input's dtype.
        """
        from tensorprint.harness.widening import Widened  # This imports torch.

        mode = Widened(rounding_seed=rounding_seed)
        for name, tensor in tensors.items():
            if framework_of(tensor) != "torch":
                continue
            if name in changes and name in self.float_arrays:
                mode.add_input(tensor, to_torch(_cast(changes[name], FLOAT64)))
            else:
                mode.add_input(tensor)
        return mode

    def _build_arguments(self, copies: Mapping[str, Any], changes: Arrays) -> Inputs:
        """Return the arguments for one call, from copies of the tensors and any changed scalars."""
        scalars = {name: value for name, value in changes.items() if name not in self.tensors}
        return memory.substitute_tensors(self.arguments, self.tensors, copies) | scalars


def call_without_warnings(side: Side, arguments: Inputs) -> Any:
    """Return what the function returns. If it raises, raise CannotRunError."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        returned, raised = side.call_directly(arguments)
    if raised is not None:
        raise CannotRunError(raised.describe_error(), raised)
    return returned


def _cast(values: Any, dtype: DType) -> Array:
    """Convert values to `dtype`, with no warnings. For complex values, float64 means complex128."""
    values = np.asarray(values)
    if dtype == FLOAT64 and dtypes.info(values.dtype).kind == "complex":
        dtype = np.dtype(np.complex128)
    if values.dtype == dtype:
        return np.asarray(values)
    with np.errstate(all="ignore"):
        return np.asarray(dtypes.widen(values).astype(dtype))


def _layout_can_hold(original: Any, values: Any) -> bool:
    """Return whether the layout of `original` has a separate address for each of `values`."""
    if tuple(values.shape) != tuple(original.shape) or not memory.has_strides(original):
        return False
    strides = memory.get_placement(original).strides
    return all(stride or length < 2 for stride, length in zip(strides, original.shape, strict=True))
