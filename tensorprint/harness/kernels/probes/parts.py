"""Naming, perturbing and searching parts of inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from tensorprint import dtypes
from tensorprint.dtypes import Array
from tensorprint.formatting import numbers, text
from tensorprint.harness.kernels.under_test import KernelUnderTest
from tensorprint.harness.tensors import to_float64
from tensorprint.nditer import Shape
from tensorprint.reports.causes.phrases import subscript

_PERTURBATION = 3  # times the values' root mean square: enough to take over a softmax or a maximum


def subscripted(name: str, runs: Mapping[int, range], shape: Shape) -> str:
    """As in `a[:, 96:100]`."""
    entries = {
        axis: run.start
        if len(run) == 1
        else f"{run.start}:{run.stop}"
        if run.step == 1
        else f"{run.start}::{run.step}"
        for axis, run in runs.items()
        if shape and len(run) < shape[axis]
    }
    return name + subscript(entries, len(shape))


def located(name: str, mask: Array) -> str:
    """The marked elements, as `out[:, 64:80]`, or as `12 elements of out[3:9]` if they fill no box."""
    box = [range(at.min(), at.max() + 1) for at in np.nonzero(np.atleast_1d(mask))]
    count, place = int(np.count_nonzero(mask)), subscripted(name, dict(enumerate(box)), mask.shape)
    return (
        place
        if count == math.prod(map(len, box))
        else f"{text.counted(count, 'element')} of {place}"
    )


def along(axis: int, run: range) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, slice(run.start, run.stop, run.step))


def perturbable(under_test: KernelUnderTest) -> list[str]:
    """Floats, and integers of a byte. Wider ones are mostly indices, and a wrong one can crash a GPU."""
    codes = [
        name
        for name, x in under_test.tensors.items()
        if x.itemsize == 1 and x.size and name not in under_test.floats
    ]
    return under_test.floats + [
        name for name in codes if dtypes.info(under_test.tensors[name].dtype).kind == "int"
    ]


def perturbed(values: Array, seed: int) -> Array:
    """All of an input, far from what it was, and within its range of signs or codes."""
    exact, random = to_float64(values), np.random.default_rng([seed, 2])
    finite = exact[np.isfinite(exact)]
    fmt = dtypes.info(values.dtype).format
    if fmt is None:
        low, span = finite.min(), np.ptp(finite) + 1
        return np.asarray(
            (exact - low + random.integers(1, max(span, 2), exact.shape)) % span + low
        ).astype(values.dtype)
    moves = (
        _PERTURBATION
        * (np.sqrt(np.mean(np.abs(finite) ** 2)) if finite.any() else 1)
        * random.uniform(0.5, 1.5, exact.shape)
    )
    # Probabilities or decays stay so.
    if finite.size and np.abs(finite).max() <= 1 and finite.real.min() >= 0:
        return np.asarray((exact.real + random.uniform(0.25, 0.75, exact.shape)) % 1).astype(
            values.dtype
        )
    signs = 1 if finite.size and finite.real.min() >= 0 else random.choice([-1, 1], exact.shape)
    moved = exact + signs * moves
    return np.asarray(np.where(np.abs(moved) <= fmt.largest, moved, -exact / 2)).astype(
        values.dtype
    )


def replaced(values: Array, other: Any, axis: int, *runs: range) -> Array:
    changed = values.copy()
    for part in (along(axis, run) for run in runs):
        changed[part] = other[part] if np.ndim(other) else other
    return changed


def boundary(holds: Callable[[int], bool], good: int, bad: int) -> int:
    """By bisection, the value nearest to `bad` for which it holds, as it does for `good`."""
    while abs(good - bad) > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if holds(middle) else (good, middle)
    return good


def factor_text(factor: float, lengths: Iterable[int], doubt: float) -> str:
    """With a formula in the inputs' lengths, if just one is within `doubt` of it."""
    ratios = set()
    for n in {each for each in lengths if each > 1}:
        padded = {-(-n // 2**power) * 2**power for power in range(3, n.bit_length() + 1)}
        ratios |= {pair for other in {1, n - 1, *padded} - {n} for pair in ((n, other), (other, n))}
    forms = {f"{a}/{b}".removesuffix("/1"): a / b for a, b in ratios}
    forms |= {f"sqrt({form})": math.sqrt(value) for form, value in forms.items()}
    near = [form for form, value in forms.items() if abs(value - factor) <= doubt * abs(factor - 1)]
    shown = numbers.significant(factor, 3 + max(int(-math.log10(abs(factor - 1) or 1)), 0))
    return shown + (f" (about {near[0]})" if len(near) == 1 and "." in shown else "")
