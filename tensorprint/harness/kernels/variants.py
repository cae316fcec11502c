"""The other sizes, layouts and values on which `explore` tries a kernel that has passed.

An upstream input is the gradient that is fed into a backward pass, torch's `grad_outputs`.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tensorprint import dtypes
from tensorprint.harness import layouts, memory
from tensorprint.harness.kernels import edge_values, input_roles
from tensorprint.harness.kernels.baseline import Baseline
from tensorprint.harness.kernels.sizes import SizeChoices, Sizes
from tensorprint.harness.kernels.under_test import KernelUnderTest
from tensorprint.reports.harness.kernels.variants import (
    LayoutTrigger,
    SizeTrigger,
    Trigger,
    ValuePattern,
    ValueTrigger,
)

_MULTI_TILE_SIZES = (264, 1056)  # two tiles of 128 or of 512, and a part of a third
# A size grows by more than this factor only while all the inputs stay within this many elements.
_MAX_GROWTH, _MAX_GROWN_ELEMENTS = 4, 2**18
_VECTOR_LAYOUTS = ("stepped", "offset")
_MATRIX_LAYOUTS = ("transposed", "padded", *_VECTOR_LAYOUTS)


class Variant(NamedTuple):
    """A recipe for inputs: build them at `sizes`, and pass the result through `apply`."""

    sizes: Sizes
    trigger: Trigger | None = None  # what the report says if it fails; None for the given inputs
    apply: Callable[[KernelUnderTest], KernelUnderTest] = lambda under_test: under_test
    changes_upstream: bool = False  # True if it changes the layout or values of an upstream input.

    @property
    def pattern(self) -> ValuePattern | None:
        """The edge values that it tries, if it is a variant of values."""
        return self.trigger.pattern if isinstance(self.trigger, ValueTrigger) else None


def generate_size_variants(under_test: KernelUnderTest, choices: SizeChoices) -> Iterator[Variant]:
    """Change one size at a time, which also makes equal sizes unequal. Then change all at once."""

    def make_variant(changed: Sizes) -> Variant:
        return Variant({**choices.given, **changed}, SizeTrigger(changed))

    total_elements = max(sum(values.size for values in under_test.arrays.values()), 1)
    max_growth = max(_MAX_GROWTH, _MAX_GROWN_ELEMENTS / total_elements)
    for name, size in choices.given.items():
        if name in choices.listed:
            candidates = choices.sample_listed(name)
        else:
            candidates = _list_edge_sizes(size, max_growth)
        for candidate in dict.fromkeys(candidates):
            if candidate != size and choices.allows(name, candidate):
                yield make_variant({name: candidate})

    free = {name: size for name, size in choices.given.items() if name not in choices.listed}
    if len(free) > 1:
        # The first size grows by 1, the second by 3, and so on.
        yield make_variant({name: free[name] + 2 * count + 1 for count, name in enumerate(free)})
        yield make_variant({name: 2 * size for name, size in free.items()})


def generate_layout_variants(under_test: KernelUnderTest, sizes: Sizes) -> Iterator[Variant]:
    """Change the layout of one input at a time."""
    for name, tensor in under_test.tensors.items():
        if not memory.has_strides(tensor) or math.prod(tensor.shape) < 2:
            continue
        is_upstream = name in under_test.upstream_inputs
        changes = {
            layout: functools.partial(_change_layout, name, layout)
            for layout in (_MATRIX_LAYOUTS if tensor.ndim > 1 else _VECTOR_LAYOUTS)
        }
        # Expanding changes the values, so it does not suit indices or a buffer that is written.
        if name in under_test.float_arrays and name not in under_test.written:
            changes["expanded"] = functools.partial(_expand, name, (0,))
        if is_upstream and tensor.ndim > 1:
            changes["expanded scalar"] = functools.partial(_expand, name, tuple(range(tensor.ndim)))
        for layout, apply in changes.items():
            yield Variant(sizes, LayoutTrigger(name, layout), apply, is_upstream)


def generate_value_variants(baseline: Baseline, sizes: Sizes) -> Iterator[Variant]:
    """Give edge values to one input at a time, and then to several at once."""
    under_test = baseline.under_test

    def make_variant(names: tuple[str, ...], pattern: ValuePattern) -> Variant:
        apply = functools.partial(_change_values, names, pattern)
        changes_upstream = any(name in under_test.upstream_inputs for name in names)
        return Variant(sizes, ValueTrigger(names, pattern), apply, changes_upstream)

    # The inputs take turns, so that the last gets its first patterns even if the budget runs out.
    patterns = {name: _choose_value_patterns(baseline, name) for name in under_test.arrays}
    for one_round in itertools.zip_longest(*patterns.values()):
        for name, pattern in zip(patterns, one_round, strict=True):
            if pattern is not None:
                yield make_variant((name,), pattern)

    # Catastrophic cancellation between two inputs needs both to have a large mean, or to be equal.
    activations = tuple(name for name in patterns if ValuePattern.LARGE_MEAN in patterns[name])
    if len(activations) > 1:
        yield make_variant(activations, ValuePattern.LARGE_MEAN)
    for first, second in itertools.pairwise(activations):
        if under_test.arrays[first].shape == under_test.arrays[second].shape:
            trigger = ValueTrigger((first, second), ValuePattern.EQUAL_ROWS)
            yield Variant(sizes, trigger, functools.partial(_make_rows_equal, first, second))


def _list_edge_sizes(size: int, max_growth: float) -> list[int]:
    """Return the values to try for one size, with the likeliest to fail first."""
    power_of_two = 1 << max(size - 1, 1).bit_length()
    multi_tile = [other for other in _MULTI_TILE_SIZES if size < other <= size * max_growth]
    near = [size + 1, size - 1, 1, power_of_two, power_of_two + 1, size + 8]
    return [*near, 3 * size, *multi_tile, size // 2]


def _choose_value_patterns(baseline: Baseline, name: str) -> tuple[ValuePattern, ...]:
    """Return the edge values that suit an input's role."""
    under_test = baseline.under_test
    values = under_test.arrays[name]
    if name not in under_test.poisoned and input_roles.is_keep_mask(values):
        return edge_values.KEEP_MASK_PATTERNS
    if input_roles.is_positions(baseline, name):
        return (ValuePattern.LONG_POSITIONS,)
    if name not in under_test.float_arrays or dtypes.info(values.dtype).kind != "float":
        return ()
    if edge_values.is_additive_mask(values):
        return edge_values.ADDITIVE_MASK_PATTERNS
    # An 8-bit float has no room for large values, and a gradient is linear in its upstream one.
    if values.itemsize == 1 or name in under_test.upstream_inputs:
        return (ValuePattern.ZERO_ROWS,)
    patterns = list(edge_values.ACTIVATION_PATTERNS)
    if input_roles.is_probabilities(values):
        patterns.append(ValuePattern.ZEROS_AND_ONES)
    elif input_roles.is_logits(baseline, name):
        patterns += edge_values.LOGIT_PATTERNS
        # Beside other float inputs, it may be a mask that is added to their scores. Libraries fill
        # whole rows of such a mask with finfo.min.
        if len(under_test.float_arrays.keys() - set(under_test.upstream_inputs)) > 1:
            patterns.append(ValuePattern.LOWEST_ROWS)
    return tuple(patterns)


def _change_layout(name: str, layout: str, under_test: KernelUnderTest) -> KernelUnderTest:
    placement = layouts.place_in_layout(under_test.tensors[name], layout)
    return under_test.with_changes(placements={name: placement})


def _expand(name: str, axes: tuple[int, ...], under_test: KernelUnderTest) -> KernelUnderTest:
    """Replace an input with its first slice along `axes`, repeated with a stride of 0."""
    values = under_test.arrays[name]
    first_slice = tuple(slice(1) if axis in axes else slice(None) for axis in range(values.ndim))
    expanded = np.broadcast_to(values[first_slice], values.shape)
    placement = layouts.place_expanded(under_test.tensors[name], axes)
    return under_test.with_changes({name: expanded}, {name: placement})


def _make_rows_equal(first: str, second: str, under_test: KernelUnderTest) -> KernelUnderTest:
    arrays = under_test.arrays
    return under_test.with_changes(
        {first: edge_values.copy_some_rows(arrays[first], arrays[second])}
    )


def _change_values(
    names: tuple[str, ...], pattern: ValuePattern, under_test: KernelUnderTest
) -> KernelUnderTest:
    changes = {name: edge_values.apply_pattern(pattern, under_test.arrays[name]) for name in names}
    return under_test.with_changes(changes)
