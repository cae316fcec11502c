"""The reference's results in its own dtypes and in float64, and whether they can be relied on.

The run in the inputs' own dtypes is called the native run. The run in the widest type that the
reference supports, usually float64, is called the wide run.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import numpy as np

from tensorprint import dtypes
from tensorprint.dtypes import Array, to_float64
from tensorprint.harness.kernels import writes
from tensorprint.harness.kernels.under_test import (
    FLOAT64,
    SHADOWED_FLOAT64,
    Arrays,
    CannotRunError,
    KernelUnderTest,
    Widening,
)
from tensorprint.harness.tensors import are_equal, framework_of, mask_unequal
from tensorprint.reports.harness.kernels.remarks import NoFloat64Reference

# Two runs of a reference that uses atomics sum in different orders. That moves a result by some
# roundings of the accumulator's type, and in no type by more than a small part of its size.
_MAX_REORDERING_ULPS = 1000
_MAX_REORDERING_ERROR = 0.02


class Baseline(NamedTuple):
    """What the reference gives on one set of inputs."""

    under_test: KernelUnderTest  # with its fields `written`, `poisoned` and `widening` filled in
    native: Arrays  # the outputs in the inputs' own dtypes
    wide: Arrays  # the outputs in the widest type that the reference runs in
    no_float64: NoFloat64Reference | None  # why that type is not float64, if it is not
    is_random: bool
    # The native outputs with NumPy's 16-bit sums done in float32, or None if that changes nothing.
    native_with_wide_sums: Arrays | None


def run_baseline(under_test: KernelUnderTest) -> Baseline:
    """Run the reference in each way. Raise CannotRunError if it does not run on these inputs."""
    under_test, native = writes.find_written_inputs(under_test)
    under_test = writes.poison_output_buffers(under_test, native)
    under_test, wide, no_float64 = _run_in_widest_type(under_test, native)
    # An output buffer is pre-filled with NaN ("poisoned") only if a second run gave the same
    # outputs, which rules out randomness.
    is_random = not under_test.poisoned and _is_random(under_test, wide)
    with_wide_sums = _run_with_wide_sums(under_test, native)
    return Baseline(under_test, native, wide, no_float64, is_random, with_wide_sums)


def get_shapes(outputs: Arrays) -> dict[str, tuple[int, ...]]:
    return {name: values.shape for name, values in outputs.items()}


def _run_in_widest_type(
    under_test: KernelUnderTest, native: Arrays
) -> tuple[KernelUnderTest, Arrays, NoFloat64Reference | None]:
    """Run the reference in float64, or else in float32, or else fall back on `native`.

    Return `under_test` set to the way that worked, the outputs, and the reason why they are not
    fully float64 (None if they are).
    """
    widenings = [Widening(FLOAT64), Widening(np.dtype(np.float32))]
    if under_test.uses_torch:
        widenings.insert(0, SHADOWED_FLOAT64)
    first_failure = None
    for widening in widenings:
        widened = dataclasses.replace(under_test, widening=widening)
        try:
            wide, narrow_ops = widened.run_wide_and_list_narrow_ops({})
        except CannotRunError as error:
            first_failure = first_failure or NoFloat64Reference(error=str(error))
            continue
        if get_shapes(wide) != get_shapes(native):
            first_failure = first_failure or NoFloat64Reference()
            continue
        if narrow_ops:
            return widened, wide, NoFloat64Reference(narrow_ops=tuple(sorted(narrow_ops)))
        return widened, wide, None if widening.dtype == FLOAT64 else first_failure
    return dataclasses.replace(under_test, widening=Widening(None)), native, first_failure


def _is_random(under_test: KernelUnderTest, wide: Arrays) -> bool:
    """Run the reference again, and return whether it changes by more than a sum's order explains."""
    return any(
        name not in wide or not _differ_only_by_sum_order(wide[name], second)
        for name, second in under_test.run_wide().items()
    )


def _differ_only_by_sum_order(first: Array, second: Array) -> bool:
    if first.shape != second.shape:
        return False
    is_unequal = mask_unequal(first, second)
    if not is_unequal.any():
        return True
    fmt = dtypes.info(first.dtype).format
    if fmt is None:
        return False
    # Even a float64 result may have been through a step in float32.
    epsilon = max(fmt.epsilon, dtypes.FLOAT_FORMATS["float32"].epsilon)
    rtol = min(_MAX_REORDERING_ULPS * epsilon, _MAX_REORDERING_ERROR)
    values = to_float64(first)
    mean_magnitude = np.abs(values[np.isfinite(values)]).mean()
    magnitudes = np.maximum(np.abs(values[is_unequal]), mean_magnitude)
    differences = np.abs(values - to_float64(second))[is_unequal]
    return bool((differences <= rtol * magnitudes).all())


def _run_with_wide_sums(under_test: KernelUnderTest, native: Arrays) -> Arrays | None:
    """Return the reference's outputs when NumPy sums in float32, or None if they equal `native`."""
    has_narrow_numpy_input = any(
        framework_of(under_test.tensors[name]) == "numpy" and values.itemsize <= 2
        for name, values in under_test.float_arrays.items()
    )
    if not has_narrow_numpy_input:
        return None
    try:
        outputs = under_test.run_native(wide_sums=True)
    except CannotRunError:
        return None
    is_unchanged = all(are_equal(outputs[name], values) for name, values in native.items())
    return None if is_unchanged else outputs
