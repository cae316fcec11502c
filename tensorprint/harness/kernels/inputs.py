"""Turning the user's inputs into a `KernelUnderTest` at any sizes, and turning them back."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensorprint.errors import BadValueError, did_you_mean, first_line
from tensorprint.harness.inputs import materialize_inputs
from tensorprint.harness.kernels.budget import Budget
from tensorprint.harness.kernels.calling import make_side, name_arguments
from tensorprint.harness.kernels.gradients import GradientPlan, add_gradients, is_upstream_name
from tensorprint.harness.kernels.sizes import Sizes
from tensorprint.harness.kernels.under_test import CannotRunError, KernelUnderTest
from tensorprint.harness.runner import Inputs
from tensorprint.sources.resolve import is_tensor


def is_input_function(inputs: object) -> bool:
    """Return whether the user's `inputs` is a function that makes the inputs from sizes."""
    return callable(inputs) and not is_tensor(inputs)


class InputFactory:
    """Builds a `KernelUnderTest` from the user's `inputs`, at the given sizes or at others.

    The attribute `forward_only` is the one at the given sizes, without gradients.
    """

    def __init__(
        self,
        kernel: Callable[..., Any],
        reference: Callable[..., Any],
        inputs: Any,
        sizes: Sizes,
        scratch: Sequence[str],
        seed: int,
    ) -> None:
        self._kernel, self._reference = kernel, reference
        self._given_sizes, self._seed = sizes, seed
        self._input_function = None
        if is_input_function(inputs):
            self._input_function = make_side("", inputs, by_keyword=True).function
            inputs = self._input_function(dict(sizes))
        self._is_mapping = isinstance(inputs, Mapping)
        self.forward_only = KernelUnderTest(
            kernel=make_side("the kernel", kernel, by_keyword=self._is_mapping),
            reference=make_side("the reference", reference, by_keyword=self._is_mapping),
            arguments=self._name_inputs(inputs),
            seed=seed,
            budget=Budget(),
            scratch=tuple(scratch),
        )
        self._validate_scratch(scratch)

    def build(self, sizes: Sizes, gradients: GradientPlan) -> KernelUnderTest:
        """Return both functions with inputs of `sizes`. Raise CannotRunError if those fail."""
        under_test = self.forward_only
        if self._input_function is not None and sizes != self._given_sizes:
            try:
                arguments = self._name_inputs(self._input_function(dict(sizes)))
            except Exception as error:
                raise CannotRunError(first_line(error)) from None
            under_test = under_test.with_arguments(arguments)
        return add_gradients(under_test, gradients)

    def export_inputs(self, under_test: KernelUnderTest, *, with_upstream: bool = False) -> Any:
        """Return a copy of the inputs, as a list or a mapping that `check_kernel` accepts."""
        arguments = under_test.with_changes().arguments
        if with_upstream:
            return arguments  # Only a mapping can carry an upstream gradient.
        users_own = {
            name: value for name, value in arguments.items() if name in self.forward_only.arguments
        }
        return users_own if self._is_mapping else list(users_own.values())

    def _name_inputs(self, inputs: Any) -> Inputs:
        arguments = materialize_inputs(inputs, self._seed)
        if self._is_mapping:
            return arguments
        # The reference comes first, since it is more often plain Python with readable names.
        return name_arguments(list(arguments.values()), [self._reference, self._kernel])

    def _validate_scratch(self, scratch: Sequence[str]) -> None:
        arguments = list(self.forward_only.arguments)
        known_names = [*arguments, *self.forward_only.tensors]
        for name in scratch:
            if name not in known_names and not is_upstream_name(name):
                hint = did_you_mean(name, known_names) or f"; they are {arguments}"
                raise BadValueError(f"scratch names {name!r}, which is not an input{hint}")
