"""The probe that takes one wrong element, and compares which input slices it depends on.

It finds bugs such as a causal mask that is off by one. There the whole output uses all of the input,
but each single element uses the wrong part.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from tensorprint import nditer
from tensorprint.dtypes import Array, to_float64
from tensorprint.harness.kernels.floats import compute_ulps
from tensorprint.harness.kernels.noise import Noise
from tensorprint.harness.kernels.probes.failing_output import FailingOutput
from tensorprint.harness.kernels.probes.slices import (
    bisect,
    list_perturbable_inputs,
    make_single_range,
    perturb,
    replace_slices,
)
from tensorprint.harness.kernels.scores import compute_element_tolerance, compute_errors
from tensorprint.harness.kernels.under_test import Arrays, CannotRunError
from tensorprint.nditer import Index
from tensorprint.reports.harness.kernels.dependence_findings import WrongDependencies
from tensorprint.reports.harness.kernels.regions import Region

_WORST_QUANTILE = 0.98  # The element is chosen among those whose errors are above this quantile.
_CLEAR_RATIO = 3  # An error or a change of this many times the tolerance is surely no rounding.
_SPOT_CHECKS = 3
# The reference has not moved if it changes by less than this fraction of the noise. Its own rounding
# in float64 is far smaller still.
_NEGLIGIBLE_FRACTION = 1e-3


def probe(output: FailingOutput) -> WrongDependencies | None:
    """Report the input slices that one wrong element depends on in only one of the two functions."""
    noise = output.noise
    index = None if noise is None else _choose_wrong_element(output, noise)
    if noise is None or index is None:
        return None
    extra: dict[str, list[Region]] = {}
    missed: dict[str, list[Region]] = {}
    unused_by_reference = set()
    for name in list_perturbable_inputs(output.under_test):
        with suppress(CannotRunError):
            search = _DependencySearch(output, noise, index, name)
            if not search.kernel_uses_input():
                continue  # If it ignores the whole input, no one slice is to blame.
            if regions := search.find_extra_regions():
                extra[name] = regions
                if not search.reference_uses_input():
                    unused_by_reference.add(name)
            if regions := search.find_missed_regions():
                missed[name] = regions
    # An input that the reference's element does not use at all comes in through the other inputs'
    # extra slices, as a value does through its key. Those slices are the better clue.
    if extra.keys() - unused_by_reference:
        extra = {name: extra[name] for name in extra if name not in unused_by_reference}
    if not extra and not missed:
        return None
    return WrongDependencies(output.name, index, extra, missed)


def _choose_wrong_element(output: FailingOutput, noise: Noise) -> Index | None:
    """Return the index of a typical element among the worst, or None if no single one is wrong.

    The very worst is often a special case, such as a first row that attends to only one key.
    """
    ratios = np.abs(compute_errors(output.actual, output.expected))
    ratios = ratios / compute_element_tolerance(noise)
    ratios = np.where(np.isfinite(ratios), ratios, 0).reshape(-1)
    if ratios.max() <= 1:
        return None
    threshold = min(ratios.max() / 2, max(np.quantile(ratios, _WORST_QUANTILE), _CLEAR_RATIO))
    candidates = np.flatnonzero(ratios >= threshold)
    return nditer.unravel(int(candidates[candidates.size // 2]), noise.std.shape)


class _DependencySearch:
    """Perturbs slices of the input `name`, and watches the output's element at `index`."""

    def __init__(self, output: FailingOutput, noise: Noise, index: Index, name: str) -> None:
        self._output, self._noise, self._index, self._name = output, noise, index, name
        self._values = output.under_test.arrays[name]
        self._perturbed = perturb(np.atleast_1d(self._values), output.under_test.seed)
        self._shape = self._perturbed.shape
        self._tolerance = compute_element_tolerance(noise)[index]
        self._get_used_range = functools.cache(self._find_used_range)

    def kernel_uses_input(self) -> bool:
        return self._kernel_uses(0, range(self._shape[0]))

    def reference_uses_input(self) -> bool:
        return self._reference_uses(0, range(self._shape[0]))

    def find_extra_regions(self) -> list[Region]:
        """Return a slice that only the kernel's element depends on, or an empty list."""
        return self._search_axes(self._find_extra_ranges)

    def find_missed_regions(self) -> list[Region]:
        """Return the slices that only the reference's element depends on."""
        return self._search_axes(self._find_missed_ranges)

    def _search_axes(self, find_ranges: Callable[[int], list[range]]) -> list[Region]:
        """Return the ranges of the first axis that has any, as regions."""
        for axis, length in enumerate(self._shape):
            ranges = find_ranges(axis) if length > 1 else []
            if ranges:
                return [Region(self._name, self._shape, {axis: indices}) for indices in ranges]
        return []

    def _find_extra_ranges(self, axis: int) -> list[range]:
        """Return the index nearest to the reference's used range that only the kernel uses."""
        used = self._get_used_range(axis)
        after, before = range(used.stop, self._shape[axis]), range(used.start)
        for outward in (after, before[::-1]):
            if not outward or not self._kernel_uses(axis, outward):
                continue
            nearest = self._find_first_used_by_kernel(axis, outward)
            if self._kernel_uses(axis, nearest) and not self._reference_uses(axis, nearest):
                return [nearest]
        return []

    def _find_first_used_by_kernel(self, axis: int, indices: range) -> range:
        """Return the first of `indices` that the kernel uses, given that it uses some of them."""
        count = bisect(lambda count: self._kernel_uses(axis, indices[:count]), len(indices), 0)
        return make_single_range(indices[count - 1])

    def _find_missed_ranges(self, axis: int) -> list[range]:
        """Return the ranges, at either end of the reference's used range, that the kernel ignores."""
        used = self._get_used_range(axis)
        if len(used) < 2:
            return []
        at_each_end = [self._find_ignored_prefix(axis, inward) for inward in (used, used[::-1])]
        missed = [indices for indices in at_each_end if indices]
        if not any(self._reference_clearly_uses(axis, indices) for indices in missed):
            return []
        # These ranges are the cause only if the kernel does use what lies between them.
        between = [index for index in used if not any(index in indices for indices in missed)]
        spot_checks = set(between[1:2])
        if between:
            last = len(between) - 1
            spot_checks |= {between[count * last // _SPOT_CHECKS] for count in range(_SPOT_CHECKS)}
        for spot in map(make_single_range, spot_checks):
            if self._kernel_ignores(axis, spot) and self._reference_clearly_uses(axis, spot):
                return []
        return missed

    def _find_ignored_prefix(self, axis: int, indices: range) -> range:
        """Return, in ascending order, the first few of `indices` that the kernel ignores."""
        if not self._kernel_ignores(axis, indices[:1]):
            return range(0)
        count = bisect(lambda count: self._kernel_ignores(axis, indices[:count]), 1, len(indices))
        if not self._reference_uses(axis, make_single_range(indices[count - 1])):
            count = 1  # The search has run into a gap that the reference does not use either.
        return _sort_range(indices[:count])

    def _find_used_range(self, axis: int) -> range:
        """Return the range from the first to the last index that the reference's element uses."""
        length = self._shape[axis]

        def is_unused_before(start: int) -> bool:
            return not self._reference_uses(axis, range(start))

        def is_unused_from(stop: int) -> bool:
            return not self._reference_uses(axis, range(stop, length))

        start = bisect(is_unused_before, 1, length + 1) if is_unused_before(1) else 0
        if start == length:
            return range(0)
        stop = bisect(is_unused_from, length - 1, start) if is_unused_from(length - 1) else length
        return range(start, stop)

    def _kernel_uses(self, axis: int, indices: range) -> bool:
        """Return whether perturbing the slice moves the kernel's element by more than rounding."""
        ulp = compute_ulps(to_float64(self._output.actual[self._index]), self._noise.format)
        return bool(
            self._measure_kernel_change(axis, indices) > max(self._tolerance, 2 * float(ulp))
        )

    def _kernel_ignores(self, axis: int, indices: range) -> bool:
        """Return whether perturbing the slice leaves the kernel's element exactly as it was."""
        return self._measure_kernel_change(axis, indices) == 0

    def _reference_uses(self, axis: int, indices: range) -> bool:
        negligible = _NEGLIGIBLE_FRACTION * self._noise.std[self._index]
        return bool(self._measure_reference_change(axis, indices) > negligible)

    def _reference_clearly_uses(self, axis: int, indices: range) -> bool:
        """Return whether the slice moves the reference so far that a correct kernel would move too."""
        return bool(self._measure_reference_change(axis, indices) > _CLEAR_RATIO * self._tolerance)

    def _measure_kernel_change(self, axis: int, indices: range) -> float:
        rerun = self._output.rerun_kernel(self._perturb_slice(axis, indices))
        return self._measure_change(self._output.actual, rerun)

    def _measure_reference_change(self, axis: int, indices: range) -> float:
        rerun = self._output.rerun_reference(self._perturb_slice(axis, indices))
        return self._measure_change(self._output.wide, rerun)

    def _measure_change(self, before: Array, after: Array) -> float:
        change = np.abs(to_float64(after[self._index]) - to_float64(before[self._index]))
        if not np.isfinite(change):  # 0 times an overflowed value is NaN, even with no dependence.
            raise CannotRunError("the perturbed value overflowed")
        return float(change)

    def _perturb_slice(self, axis: int, indices: range) -> Arrays:
        perturbed = replace_slices(self._values, self._perturbed, axis, _sort_range(indices))
        return {self._name: perturbed}


def _sort_range(indices: range) -> range:
    return indices if indices.step > 0 else indices[::-1]
