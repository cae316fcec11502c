"""The probes for a kernel that reads memory which holds no input, or writes the wrong elements."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal

import numpy as np

from tensorprint.dtypes import Array, to_float64
from tensorprint.harness.kernels.probes.failing_output import FailingOutput
from tensorprint.harness.kernels.probes.slices import locate_elements
from tensorprint.harness.tensors import mask_unequal
from tensorprint.harness.uninitialized import Fill
from tensorprint.reports.harness.kernels.memory_findings import (
    ReadsOutOfBounds,
    UsesOldBufferContents,
    UsesUninitializedMemory,
    WritesOtherElements,
)


def probe_uninitialized_memory(output: FailingOutput) -> UsesUninitializedMemory | None:
    """Report if the output changes with the contents of what `np.empty` or `torch.empty` returns."""

    def run_with(fill: Fill) -> Array:
        return output.select_from(output.under_test.run_kernel(new_memory=fill).outputs)

    with_nan, with_zeros, with_zeros_again = run_with("nan"), run_with("zeros"), run_with("zeros")
    is_affected = output.mask_changed(with_zeros, with_nan)
    is_nondeterministic = output.mask_changed(with_zeros, with_zeros_again).any()
    if not is_affected.any() or is_nondeterministic:
        return None
    return UsesUninitializedMemory(
        locate_elements(output.name, is_affected),
        is_never_written=not to_float64(with_zeros)[is_affected].any(),
        passes_with_zeros=output.would_pass(with_zeros),
    )


def probe_output_buffers(output: FailingOutput) -> UsesOldBufferContents | None:
    """Report if the output changes with the old contents of a buffer that the reference overwrites."""
    for name in output.under_test.poisoned:
        with_zeros = _run_with_buffer_filled(output, name, 0)
        with_ones = _run_with_buffer_filled(output, name, 1)
        is_affected = output.mask_changed(with_zeros, with_ones)
        is_affected = is_affected | output.mask_changed(with_zeros, output.actual)
        if not is_affected.any():
            continue
        from_zeros = to_float64(with_zeros)[is_affected]
        increase = to_float64(with_ones)[is_affected] - from_zeros
        effect: Literal["never written", "accumulated", "read"] = "read"
        if name == output.name and not from_zeros.any() and (increase == 1).all():
            effect = "never written"
        elif name == output.name and np.median(increase) == 1:
            effect = "accumulated"
        region = locate_elements(output.name, is_affected)
        return UsesOldBufferContents(name, region, effect, output.would_pass(with_zeros))
    return None


def probe_written_elements(output: FailingOutput) -> WritesOtherElements | None:
    """Report if an in-place kernel updates the wrong elements, and is otherwise right.

    Each wrong element must be one that only the kernel changed, or only the reference.
    """
    before = output.under_test.arrays.get(output.name)
    if before is None or before.shape != output.actual.shape:
        return None
    is_wrong = output.mask_changed(output.expected, output.actual)
    is_extra = is_wrong & ~mask_unequal(output.wide, before)
    is_missed = is_wrong & ~mask_unequal(output.actual, before)
    if not is_wrong.any() or (is_wrong & ~is_extra & ~is_missed).any():
        return None
    return WritesOtherElements(
        output.name,
        extra=locate_elements(output.name, is_extra) if is_extra.any() else None,
        missed=locate_elements(output.name, is_missed) if is_missed.any() else None,
    )


def probe_guard_bands(output: FailingOutput) -> ReadsOutOfBounds | None:
    """Report if the output changes when the memory around the inputs' elements is zeroed."""

    def run_with_zeros_around(names: Iterable[str]) -> Array:
        call = output.under_test.run_kernel(guard_bands=dict.fromkeys(names, "zeros"))
        return output.select_from(call.outputs)

    def differs(values: Array) -> bool:
        return bool(output.mask_changed(output.actual, values).any())

    float_inputs = tuple(output.under_test.float_arrays)
    with_zeros = run_with_zeros_around(float_inputs)
    if not differs(with_zeros):
        return None
    blamed = tuple(name for name in float_inputs if differs(run_with_zeros_around([name])))
    return ReadsOutOfBounds(
        output.reported_as, blamed or float_inputs, output.would_pass(with_zeros)
    )


def _run_with_buffer_filled(output: FailingOutput, name: str, fill: int) -> Array:
    """Return the kernel's output when the output buffer `name` starts with the value `fill`.

    Only the poisoned elements are filled. Those are the ones that the reference overwrites without
    reading, and that the check normally sets to a value such as NaN.
    """
    buffer = output.under_test.arrays[name]
    is_poisoned = output.under_test.poisoned[name]
    return output.rerun_kernel({name: np.where(is_poisoned, np.array(fill, buffer.dtype), buffer)})
