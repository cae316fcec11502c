"""Helpers for the probes that change a slice of an input, and watch what the output does."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorprint import dtypes
from tensorprint.dtypes import Array, to_float64
from tensorprint.harness.kernels.floats import get_format
from tensorprint.harness.kernels.under_test import KernelUnderTest
from tensorprint.reports.harness.kernels.regions import Region

# A perturbation is about this many times the input's root mean square, which is enough to take over
# a softmax or a maximum.
_PERTURBATION_SIZE = 3


def locate_elements(name: str, mask: Array) -> Region:
    """Return the bounding box of a mask's True elements, with their count unless they fill it."""
    box = [range(indices.min(), indices.max() + 1) for indices in np.nonzero(np.atleast_1d(mask))]
    count = int(np.count_nonzero(mask))
    fills_box = count == math.prod(map(len, box))
    return Region(name, mask.shape, dict(enumerate(box)), None if fills_box else count)


def list_perturbable_inputs(under_test: KernelUnderTest) -> list[str]:
    """Return the inputs that are safe to change for the kernel: floats, and one-byte integers.

    Wider integers are mostly indices, and a wrong index can crash a GPU.
    """
    byte_inputs = [
        name
        for name, values in under_test.arrays.items()
        if values.itemsize == 1 and values.size and dtypes.info(values.dtype).kind == "int"
    ]
    return [*under_test.float_arrays, *byte_inputs]


def perturb(values: Array, seed: int) -> Array:
    """Return an array whose every element is far from the original, but still plausible.

    Integers stay within their range, probabilities within [0, 1], and positive inputs positive.
    """
    rng = np.random.default_rng([seed, 2])
    exact = to_float64(values)
    finite = exact[np.isfinite(exact)]
    fmt = get_format(values)
    if fmt is None:
        low, span = finite.min(), np.ptp(finite) + 1
        shifts = rng.integers(1, max(span, 2), exact.shape)
        return np.asarray((exact - low + shifts) % span + low).astype(values.dtype)

    rms = np.sqrt(np.mean(np.abs(finite) ** 2)) if finite.any() else 1
    distances = _PERTURBATION_SIZE * rms * rng.uniform(0.5, 1.5, exact.shape)
    is_nonnegative = finite.size > 0 and finite.real.min() >= 0
    if is_nonnegative and np.abs(finite).max() <= 1:
        rotated = (exact.real + rng.uniform(0.25, 0.75, exact.shape)) % 1
        return np.asarray(rotated).astype(values.dtype)
    signs = 1 if is_nonnegative else rng.choice([-1, 1], exact.shape)
    moved = exact + signs * distances
    return np.where(np.abs(moved) <= fmt.largest, moved, -exact / 2).astype(values.dtype)


def replace_slices(values: Array, replacement: Any, axis: int, *ranges: range) -> Array:
    """Return a copy of `values` with some ranges along `axis` taken from `replacement`.

    `replacement` is a scalar or an array of the same shape. A 0-d array counts as a vector of one.
    """
    result = np.atleast_1d(values).copy()
    for indices in ranges:
        index = (slice(None),) * axis + (slice(indices.start, indices.stop, indices.step),)
        result[index] = replacement[index] if np.ndim(replacement) else replacement
    return result.reshape(values.shape)


def bisect(predicate: Callable[[int], bool], true_at: int, false_at: int) -> int:
    """Return the integer nearest to `false_at` for which `predicate` holds, searching from `true_at`.

    The predicate is never called on the two ends, which may come in either order.
    """
    while abs(true_at - false_at) > 1:
        middle = (true_at + false_at) // 2
        if predicate(middle):
            true_at = middle
        else:
            false_at = middle
    return true_at


def make_single_range(index: int) -> range:
    return range(index, index + 1)
