"""What the reference gives, in its own types and in float64, and whether it can be relied on."""

from __future__ import annotations

import dataclasses
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from tensorprint import dtypes
from tensorprint.harness.kernels import writes
from tensorprint.harness.kernels.under_test import (
    FLOAT64,
    CannotRunError,
    KernelUnderTest,
    Values,
    Widening,
)
from tensorprint.harness.tensors import differing, framework_of, to_float64

# Atomics that land in another order move a result by a few roundings of the type it is summed in.
_MOST_REORDERING_ULPS = 1000
_MOST_REORDERING = 0.02  # of the result's size, in any type


class Baseline(NamedTuple):
    under_test: KernelUnderTest  # with what was learnt of the reference
    stored: Values  # its outputs in the inputs' own types
    truth: Values  # and in the widest type that it runs in
    narrow_reason: str | None  # why that is not float64
    is_random: bool
    with_wide_sums: (
        Values | None
    )  # `stored` without the error of NumPy's 16-bit sums, if it has any


def establish(under_test: KernelUnderTest) -> Baseline:
    """Raises CannotRunError if the reference does not run on these inputs."""
    under_test, stored = writes.find_writes(under_test)
    under_test = writes.poison(under_test, stored)
    under_test, truth, narrow_reason = _widest_run(under_test, stored)
    # Poison stays only if a second run gave the same outputs.
    is_random = not under_test.poisoned and _is_random(under_test, truth)
    return Baseline(
        under_test, stored, truth, narrow_reason, is_random, _with_wide_sums(under_test, stored)
    )


def _widest_run(
    under_test: KernelUnderTest, stored: Values
) -> tuple[KernelUnderTest, Values, str | None]:
    ways = [Widening(FLOAT64, False), Widening(np.dtype(np.float32), False)]
    reason = None
    for widening in [Widening(), *ways] if under_test.is_torch else ways:
        widened = dataclasses.replace(under_test, widening=widening)
        try:
            truth, narrow_ops = widened.run_wide_and_list_narrow_ops({})
        except CannotRunError as error:
            reason = reason or str(error)
            continue
        if {n: x.shape for n, x in truth.items()} != {n: x.shape for n, x in stored.items()}:
            reason = reason or "its result then has another shape"
        elif narrow_ops:
            return widened, truth, f"{', '.join(sorted(narrow_ops))} does not"
        else:
            return widened, truth, None if widening.dtype == FLOAT64 else reason
    return dataclasses.replace(under_test, widening=Widening(None, False)), stored, reason


def _is_random(under_test: KernelUnderTest, truth: Values) -> bool:
    """Whether a second run differs by more than the order of its sums could make it."""
    for name, again in under_test.run_wide().items():
        first = truth.get(name)
        if first is None or first.shape != again.shape:
            return True
        if not (differs := differing(first, again)).any():
            continue
        fmt = dtypes.info(first.dtype).format
        if fmt is None:
            return True
        exact = to_float64(first)
        # Not float64's epsilon, since the reference may hold a step in float32.
        epsilon = max(fmt.epsilon, dtypes.FLOAT_FORMATS["float32"].epsilon)
        allowed = min(_MOST_REORDERING_ULPS * epsilon, _MOST_REORDERING)
        size = np.abs(exact[np.isfinite(exact)]).mean()
        moved = np.abs(exact - to_float64(again))[differs]
        if not (moved <= allowed * np.maximum(np.abs(exact[differs]), size)).all():
            return True
    return False


def _with_wide_sums(under_test: KernelUnderTest, stored: Values) -> Values | None:
    if any(
        framework_of(under_test.originals[name]) == "numpy"
        and under_test.tensors[name].itemsize <= 2
        for name in under_test.floats
    ):
        with suppress(CannotRunError):
            summed = under_test.run_reference(wide_sums=True)
            if any(differing(summed[name], values).any() for name, values in stored.items()):
                return summed
    return None
