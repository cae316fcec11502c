"""From the inputs as the user gives them to a kernel under test, at any sizes; and back."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensorprint.errors import BadValueError, did_you_mean, first_line
from tensorprint.harness.inputs import materialize_inputs
from tensorprint.harness.kernels.calling import make_side, name_arguments
from tensorprint.harness.kernels.gradients import UPSTREAM, Gradients
from tensorprint.harness.kernels.sizes import Sizes
from tensorprint.harness.kernels.under_test import Budget, CannotRunError, KernelUnderTest
from tensorprint.harness.runner import Inputs
from tensorprint.sources.resolve import is_tensor


def is_maker(inputs: object) -> bool:
    return callable(inputs) and not is_tensor(inputs)


class Setup:
    """`forward` is the pair at the given sizes, before gradients are added."""

    def __init__(
        self,
        functions: tuple[Callable[..., Any], Callable[..., Any]],
        inputs: Any,
        sizes: Sizes,
        scratch: Sequence[str],
        seed: int,
    ) -> None:
        self._functions, self._sizes, self._seed = functions, sizes, seed
        self._maker = make_side("", inputs, by_keyword=True).function if is_maker(inputs) else None
        made = self._maker(dict(sizes)) if self._maker else inputs
        self._is_mapping = isinstance(made, Mapping)
        kernel, reference = (
            make_side(title, function, by_keyword=self._is_mapping)
            for title, function in zip(("The kernel", "The reference"), functions, strict=True)
        )
        self.forward = KernelUnderTest(
            kernel, reference, self._named(made), seed, Budget(), tuple(scratch)
        )
        self.gradients = Gradients("turned off")
        known = [*self.forward.given, *self.forward.originals]
        for name in scratch:
            if name not in known and not name.startswith(UPSTREAM):
                hint = did_you_mean(name, known) or f"; they are {list(self.forward.given)}"
                raise BadValueError(f"scratch names {name!r}, which is not an input{hint}")

    def make(self, sizes: Sizes) -> KernelUnderTest:
        """Raises CannotRunError if the maker of the inputs, or the reference, refuses those sizes."""
        under_test = self.forward
        if self._maker and sizes != self._sizes:
            try:
                given = self._named(self._maker(dict(sizes)))
            except Exception as error:
                raise CannotRunError(first_line(error)) from None
            under_test = under_test.with_given(given)
        return self.gradients.added_to(under_test)

    def as_given(self, under_test: KernelUnderTest, *, with_upstream: bool) -> Any:
        """A copy of its inputs, as a list or a mapping that `check_kernel` takes."""
        given = under_test.with_inputs().given
        if with_upstream:
            return given
        own = {name: given[name] for name in given if name in self.forward.given}
        return own if self._is_mapping else list(own.values())

    def _named(self, inputs: Any) -> Inputs:
        given = materialize_inputs(inputs, self._seed)
        return (
            given
            if self._is_mapping
            else name_arguments(list(given.values()), self._functions[::-1])
        )
