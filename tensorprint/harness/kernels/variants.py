"""The other sizes, layouts and values on which `explore` tries a kernel."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from tensorprint import dtypes
from tensorprint.dtypes import Array
from tensorprint.harness import layouts, memory
from tensorprint.harness.kernels.gradients import UPSTREAM
from tensorprint.harness.kernels.sizes import SizeChoices, Sizes, sizes_text
from tensorprint.harness.kernels.under_test import KernelUnderTest
from tensorprint.harness.tensors import to_float64

Family: TypeAlias = Literal["sizes", "layouts", "values"]
FAMILIES: tuple[Family, ...] = ("sizes", "layouts", "values")
_SEVERAL_TILES = (264, 1056)  # more than two tiles of 128 and of 512, with a part of another
_MOST_GROWTH, _FEW_ELEMENTS = 4, 2**18  # A size grows further only while the inputs stay small.
# As root mean squares:
_LARGE = 64  # exp overflows in float32
_HUGE, _HUGE_IN_FLOAT16 = 2**17, 2**13  # past float16's range or its square's, and a mask of -1e4
_SMALL = 2**-9  # an epsilon of 1e-5 or 1e-6 matters
_UNDERFLOW = 128  # exp of its negative is 0 in float32
_MEAN_IN_FLOAT32, _MEAN_IN_16_BITS = 1024, 16  # times the spread, which the type must still resolve
_MASK_FILL = -1e4  # Additive masks hold this or less.
_LAYOUTS = {
    "transposed": "transposed",
    "padded": "a slice of wider rows",
    "stepped": "stepped, as [..., ::2] is",
    "offset": "at an odd offset in its storage",
}


class Variant(NamedTuple):
    family: Family
    trigger: str  # as it follows "only when": "x is transposed"
    sizes: Sizes
    change: Callable[[KernelUnderTest], KernelUnderTest] = lambda under_test: under_test
    input: str | None = None  # that it changes
    new_values: Callable[[Array], Array] | None = None

    @property
    def has_ties(self) -> bool:
        return self.new_values in (_with_ties, _with_halves)

    @property
    def is_small(self) -> bool:
        return self.new_values is _small


def of_sizes(under_test: KernelUnderTest, choices: SizeChoices) -> Iterator[Variant]:
    """One size at a time, which also makes equal sizes unequal; and then all at once."""
    elements = max(sum(x.size for x in under_test.tensors.values()), 1)
    for name, size in choices.given.items():
        if name in choices.listed:
            others = choices.some_listed(name)
        else:
            tile = 1 << max(size - 1, 1).bit_length()
            growth = max(_MOST_GROWTH, _FEW_ELEMENTS / elements)
            several = [n for n in _SEVERAL_TILES if size < n <= size * growth]
            others = [
                size + 1,
                size - 1,
                1,
                tile,
                tile + 1,
                size + 8,
                3 * size,
                *several,
                size // 2,
            ]
        for other in dict.fromkeys(others):
            if other != size and choices.allows(name, other):
                yield Variant("sizes", f"{name}={other}", {**choices.given, name: other})
    plain = [name for name in choices.given if name not in choices.listed]
    if len(plain) > 1:
        for changed in (
            {name: choices.given[name] + 2 * nth + 1 for nth, name in enumerate(plain)},
            {name: 2 * choices.given[name] for name in plain},
        ):
            yield Variant("sizes", sizes_text(changed), {**choices.given, **changed})


def of_layouts(under_test: KernelUnderTest, sizes: Sizes) -> Iterator[Variant]:
    for name, tensor in under_test.originals.items():
        if not memory.has_strides(tensor) or math.prod(tensor.shape) < 2:
            continue
        for layout, words in _LAYOUTS.items():
            if tensor.ndim > 1 or layout in ("stepped", "offset"):
                change = functools.partial(_in_layout, name, layout)
                yield Variant("layouts", f"{name} is {words}", sizes, change, name)
        if name in under_test.floats and name not in under_test.written:
            change = functools.partial(_expanded, name, (0,))
            yield Variant("layouts", f"{name} is expanded, with a stride of 0", sizes, change, name)
        if name.startswith(UPSTREAM) and tensor.ndim > 1:
            change = functools.partial(_expanded, name, tuple(range(tensor.ndim)))
            yield Variant(
                "layouts", f"{name} is one expanded number, as after .sum()", sizes, change, name
            )


def of_values(under_test: KernelUnderTest, sizes: Sizes) -> Iterator[Variant]:
    activations = []
    for name, values in under_test.tensors.items():
        changes: dict[str, Callable[[Array], Array]] = {}
        if values.dtype == np.bool_ and values.size and name not in under_test.poisoned:
            changes = {
                "has rows that are all False": functools.partial(_with_rows, fill=False),
                "has rows that are all True": functools.partial(_with_rows, fill=True),
                "has rows that start with False": functools.partial(_with_starts, fill=False),
            }
        elif name in under_test.floats and dtypes.info(values.dtype).kind == "float":
            lowest = np.nanmin(to_float64(values), initial=0)
            if lowest <= _MASK_FILL:
                changes["has fully masked rows"] = functools.partial(_with_rows, fill=lowest)
                changes["has rows that start masked"] = functools.partial(_with_starts, fill=lowest)
            elif values.itemsize > 1 and not name.startswith(UPSTREAM):
                changes = dict(_OF_ACTIVATIONS)
                activations.append(name)
            changes["has rows of zeros"] = functools.partial(_with_rows, fill=0)
        for words, new_values in changes.items():
            change = functools.partial(_with_values, [name], new_values)
            yield Variant("values", f"{name} {words}", sizes, change, name, new_values)
    # A difference of two inputs cancels only if both have the mean.
    if len(activations) > 1:
        change = functools.partial(_with_values, activations, _with_large_mean)
        yield Variant("values", f"{' and '.join(activations)} have a large mean", sizes, change)


def _in_layout(name: str, layout: str, under_test: KernelUnderTest) -> KernelUnderTest:
    return under_test.with_inputs(
        {}, {name: layouts.placement_in(layout, under_test.originals[name])}
    )


def _expanded(name: str, axes: tuple[int, ...], under_test: KernelUnderTest) -> KernelUnderTest:
    values = under_test.tensors[name]
    first = values[tuple(slice(1) if axis in axes else slice(None) for axis in range(values.ndim))]
    placement = layouts.expanded_placement(axes, under_test.originals[name])
    return under_test.with_inputs({name: np.broadcast_to(first, values.shape)}, {name: placement})


def _with_values(
    names: list[str], new_values: Callable[[Array], Array], under_test: KernelUnderTest
) -> KernelUnderTest:
    return under_test.with_inputs({name: new_values(under_test.tensors[name]) for name in names})


def _size(values: Array) -> float:
    exact = to_float64(values)
    finite = exact[np.isfinite(exact)]
    return float(np.sqrt(np.mean(finite**2))) if finite.any() else 1


def _scaled(values: Array, size: float) -> Array:
    return np.asarray(to_float64(values) * 2.0 ** round(math.log2(size / _size(values))))


def _large(values: Array) -> Array:
    return _scaled(values, max(_LARGE, 4 * _size(values)))


def _huge(values: Array) -> Array:
    return _scaled(values, _HUGE_IN_FLOAT16 if values.dtype == np.float16 else _HUGE)


def _small(values: Array) -> Array:
    return _scaled(values, _SMALL)


def _with_large_mean(values: Array) -> Array:
    spread = 2.0 ** math.ceil(math.log2(_size(values)) - 0.5)
    mean = _MEAN_IN_FLOAT32 if values.itemsize > 2 else _MEAN_IN_16_BITS
    return np.asarray(to_float64(values) + mean * spread)


def _far_below_zero(values: Array) -> Array:
    return np.asarray(to_float64(values) - max(_UNDERFLOW, _MEAN_IN_16_BITS * _size(values)))


def _some_rows(values: Array) -> Array:
    """A mask of every third row, from the first. A vector is one row."""
    rows = np.arange(math.prod(values.shape[:-1])) % 3 == 0
    return rows.reshape(*values.shape[:-1], 1) if values.ndim else np.array(True)


def _with_rows(values: Array, fill: float) -> Array:
    return np.where(_some_rows(values), np.asarray(fill).astype(values.dtype), values)


def _with_negative_rows(values: Array) -> Array:
    exact = to_float64(values)
    return np.where(_some_rows(values), -np.abs(exact) - _size(values), exact)


def _with_ties(values: Array) -> Array:
    """A few distinct values, none of them 0, so that even the largest repeats."""
    size = 2.0 ** round(math.log2(_size(values)))
    return np.asarray((np.clip(np.floor(to_float64(values) / size * 2), -2, 1) + 0.5) * size)


def _with_halves(values: Array) -> Array:
    """Rows that reach 127, so that a quantiser's scale is 1, and otherwise end in .5."""
    halves = np.atleast_1d(np.floor(_scaled(values, 16).clip(-100, 100)) + 0.5)
    halves[..., 0] = 127
    return halves.reshape(values.shape)


def _with_starts(values: Array, fill: float) -> Array:
    """As left padding leaves a mask: whole tiles of it, before any that counts."""
    length = values.shape[-1] if values.ndim else 1
    starts = _some_rows(values) & (np.arange(length) < length * 3 // 4).reshape(values.shape[-1:])
    return np.where(starts, np.asarray(fill).astype(values.dtype), values)


_OF_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "is large": _large,
    "has a large mean": _with_large_mean,
    "has rows that are all negative": _with_negative_rows,
    "has ties": _with_ties,
    "is far below zero": _far_below_zero,
    "is huge": _huge,
    "is small": _small,
    "holds exact halves": _with_halves,
}
