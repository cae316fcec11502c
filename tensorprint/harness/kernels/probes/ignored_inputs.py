"""The probe for parts of an input that the reference uses and the kernel ignores.

A part is tested by giving it other numbers. NaN would not do: a correct kernel may multiply a masked
element by 0.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorprint.dtypes import to_float64
from tensorprint.harness.kernels.probes.failing_output import FailingOutput
from tensorprint.harness.kernels.probes.mutated_inputs import reproduces_output
from tensorprint.harness.kernels.probes.slices import (
    bisect,
    list_perturbable_inputs,
    make_single_range,
    perturb,
    replace_slices,
)
from tensorprint.harness.kernels.under_test import Arrays, CannotRunError
from tensorprint.harness.tensors import mask_unequal
from tensorprint.reports.harness.kernels.dependence_findings import IgnoredPart, IgnoresParts


def probe(output: FailingOutput) -> IgnoresParts | None:
    """Report the parts of the inputs that can change with no effect on the kernel's whole output."""
    if output.is_wrongly_nonfinite.any():
        return None  # A NaN stays the same whatever the inputs are, and that is not its cause.
    names = list_perturbable_inputs(output.under_test)
    parts = []
    for name in names:
        try:
            part = _IgnoredPartSearch(output, name).find_largest_part()
        except CannotRunError:
            continue
        if part is not None:
            parts.append(part)
    is_constant_output = len(names) > 1 and sum(part.is_whole_input for part in parts) == len(names)
    if not parts or is_constant_output:
        return None
    # A smaller part of another input is usually ignored only because the largest part is.
    largest = max(parts, key=lambda part: (part.is_whole_input, part.length))
    parts = [part for part in parts if part.ranges == largest.ranges or part.is_whole_input]
    return IgnoresParts(output.reported_as, tuple(parts), _find_reproducing_fill(output, parts))


def _find_reproducing_fill(output: FailingOutput, parts: Sequence[IgnoredPart]) -> float | None:
    """Return a value for the ignored parts with which the reference gives the kernel's output.

    0 takes an element out of a sum, and -inf takes it out of a maximum or a softmax.
    """
    under_test = output.under_test
    zeroed = {
        part.name: replace_slices(under_test.arrays[part.name], 0, part.axis, *part.ranges)
        for part in parts
    }
    if reproduces_output(output, zeroed):
        return 0
    masked = {}
    for part in parts:
        if part.name in under_test.float_arrays:
            values = to_float64(under_test.arrays[part.name])
            masked[part.name] = replace_slices(values, -np.inf, part.axis, *part.ranges)
    return -np.inf if reproduces_output(output, masked) else None


class _IgnoredPartSearch:
    """Searches one input for slices that the kernel ignores, by perturbing them."""

    def __init__(self, output: FailingOutput, name: str) -> None:
        self._output, self._name = output, name
        self._values = output.under_test.arrays[name]
        self._perturbed = perturb(np.atleast_1d(self._values), output.under_test.seed)
        self._lengths = self._perturbed.shape

    def find_largest_part(self) -> IgnoredPart | None:
        """Return the ignored part that covers the largest fraction of its axis, or None."""
        everything = range(self._lengths[0])
        if self._kernel_ignores(0, everything):
            if not self._reference_uses(0, everything):
                return None
            return IgnoredPart(self._name, self._values.shape, 0, (everything,))
        parts = [self._find_part(axis) for axis, length in enumerate(self._lengths) if length > 1]
        return max(
            (part for part in parts if part is not None),
            key=lambda part: part.length / self._lengths[part.axis],
            default=None,
        )

    def _find_part(self, axis: int) -> IgnoredPart | None:
        """Return the ranges along one axis that only the reference uses, or None."""
        ignored = self._find_ignored_ranges(axis)
        wrongly_ignored = tuple(
            indices for indices in ignored if self._reference_uses(axis, indices)
        )
        if not wrongly_ignored:
            return None
        # Test two of the other indices, so as not to claim that these ranges are the only ones.
        others = [
            index
            for index in range(self._lengths[axis])
            if not any(index in indices for indices in ignored)
        ]
        middle = len(others) // 2
        spot_checks = map(make_single_range, {*others[1:2], *others[middle : middle + 1]})
        ignores_more = any(
            self._kernel_ignores(axis, spot) and self._reference_uses(axis, spot)
            for spot in spot_checks
        )
        return IgnoredPart(self._name, self._values.shape, axis, wrongly_ignored, not ignores_more)

    def _find_ignored_ranges(self, axis: int) -> list[range]:
        """Return what the kernel ignores along an axis: its start, its end, or every other index."""
        length = self._lengths[axis]
        ranges = []
        if self._kernel_ignores(axis, make_single_range(0)):
            stop = bisect(lambda stop: self._kernel_ignores(axis, range(stop)), 1, length)
            ranges.append(range(stop))
        if self._kernel_ignores(axis, make_single_range(length - 1)):
            start = bisect(
                lambda start: self._kernel_ignores(axis, range(start, length)), length - 1, 0
            )
            ranges.append(range(start, length))

        # Every other index shows at the ends as single indices. On an axis of odd length, the odd
        # indices do not show there at all.
        may_alternate = all(len(indices) == 1 for indices in ranges) and (ranges or length % 2)
        if length > 3 and may_alternate:
            parity = ranges[0].start % 2 if ranges else 1
            every_other = range(parity, length, 2)
            if self._kernel_ignores(axis, every_other):
                return [every_other]
        return ranges

    def _kernel_ignores(self, axis: int, indices: range) -> bool:
        output = self._output
        rerun = output.rerun_kernel(self._perturb_slice(axis, indices))
        if output.is_bitwise_repeatable:
            return not mask_unequal(output.actual, rerun).any()
        return not output.mask_changed(output.actual, rerun).any()

    def _reference_uses(self, axis: int, indices: range) -> bool:
        rerun = self._output.rerun_reference(self._perturb_slice(axis, indices))
        return bool(self._output.mask_changed(self._output.wide, rerun).any())

    def _perturb_slice(self, axis: int, indices: range) -> Arrays:
        return {self._name: replace_slices(self._values, self._perturbed, axis, indices)}
