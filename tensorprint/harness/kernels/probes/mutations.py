"""Changes to the inputs that imitate common kernel bugs, such as a wrong index or a wrong stride.

To add one, yield it here and give it a `Mutation` class in `reports/harness/kernels/`.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tensorprint import dtypes
from tensorprint.dtypes import Array, to_float64
from tensorprint.harness.kernels.under_test import Arrays, KernelUnderTest
from tensorprint.harness.memory import round_up
from tensorprint.harness.tensors import mask_unequal
from tensorprint.reports.harness.kernels import mutation_findings as kinds

_TILE_SIZES = (8, 16, 32, 64, 128, 256)
_MAX_SCALE_BLOCK = 64  # the largest block of elements that is tried as sharing one value
_MAX_TILE_TO_LENGTH = 4  # No kernel pads an axis to a tile this many times its length.
# These bound the calls of the reference when there are many inputs.
_MAX_ROUNDED_PAIRS = 6
_MAX_PADDED_GROUPS = 13
_NARROW_FORMATS = {
    "tf32": dtypes.FLOAT_FORMATS["float32"]._replace(mantissa_bits=10),
    "float16": dtypes.FLOAT_FORMATS["float16"],
    "bfloat16": dtypes.FLOAT_FORMATS["bfloat16"],
}


class Candidate(NamedTuple):
    """A mutation, and the inputs' values under it."""

    mutation: kinds.Mutation
    changes: Arrays


def generate_common_mutations(under_test: KernelUnderTest) -> Iterator[Candidate]:
    """Yield the mutations that stand for bugs in a kernel's logic."""
    yield from _swap_inputs(under_test)
    yield from _pad_with_zeros(under_test)
    for name, values in under_test.arrays.items():
        is_text = dtypes.info(values.dtype).kind == "text"
        if name in under_test.poisoned or not values.size or is_text:
            continue
        yield from _change_values(under_test, name)
        yield from _transpose(name, values)
        yield from _reindex(name, values)
        yield from _change_row_stride(name, values)
    yield from _change_scalar_arguments(under_test)


def generate_roundings(under_test: KernelUnderTest) -> Iterator[Candidate]:
    """Yield the inputs rounded to narrower formats: all together, each alone, and in pairs."""
    floats = list(under_test.float_arrays)
    integers = [
        name
        for name, values in under_test.arrays.items()
        if values.dtype.kind in "iu" and values.size and under_test.is_on_host
    ]
    singles = [(name,) for name in floats + integers]
    pairs = itertools.islice(itertools.combinations(floats, 2), _MAX_ROUNDED_PAIRS)
    groups = dict.fromkeys([tuple(floats), *singles, *pairs])
    for group, format_name, truncate in itertools.product(groups, _NARROW_FORMATS, (False, True)):
        changes = {}
        for name in group:
            original = under_test.arrays[name]
            values = np.atleast_1d(to_float64(original))
            if values.dtype.kind == "c":
                continue
            rounded = _NARROW_FORMATS[format_name].rounded(values, truncate=truncate)
            if mask_unequal(rounded, values).any():
                changes[name] = rounded.reshape(original.shape)
        if changes:
            yield Candidate(kinds.Rounded(tuple(changes), format_name, truncate), changes)


def _swap_inputs(under_test: KernelUnderTest) -> Iterator[Candidate]:
    """Mix up two float inputs of the same shape."""
    pairs = itertools.combinations(under_test.float_arrays.items(), 2)
    for (first, first_values), (second, second_values) in pairs:
        if first_values.shape != second_values.shape:
            continue
        yield Candidate(kinds.Swapped(first, second), {first: second_values, second: first_values})
        yield Candidate(kinds.Substituted(used=second, replaced=first), {first: second_values})
        yield Candidate(kinds.Substituted(used=first, replaced=second), {second: first_values})


def _pad_with_zeros(under_test: KernelUnderTest) -> Iterator[Candidate]:
    """Imitate lanes past the end of an axis that load 0 and are then counted, as in a mean."""
    axes_by_length = defaultdict(list)
    for name, values in under_test.float_arrays.items():
        for axis, length in enumerate(values.shape):
            axes_by_length[length].append((name, axis))
    for length, axes in axes_by_length.items():
        # Axes of equal length need not be the same dimension: try all, all but one, and each alone.
        groups = [tuple(axes), *itertools.combinations(axes, len(axes) - 1)]
        groups += itertools.combinations(axes, 1)
        tiles = [tile for tile in _TILE_SIZES if tile < _MAX_TILE_TO_LENGTH * length]
        padded_lengths = sorted({round_up(length, tile) for tile in tiles} - {length})
        for group in dict.fromkeys(filter(None, groups[:_MAX_PADDED_GROUPS])):
            for padded_length in padded_lengths:
                yield _pad_axes(under_test, group, length, padded_length)


def _pad_axes(
    under_test: KernelUnderTest, axes: Sequence[tuple[str, int]], length: int, padded_length: int
) -> Candidate:
    """Pad each of `axes`, which are pairs of an input's name and an axis, to `padded_length`."""
    changes: Arrays = {}
    for name, axis in axes:
        values = changes.get(name, to_float64(under_test.arrays[name]))
        widths = [(0, 0)] * values.ndim
        widths[axis] = (0, padded_length - length)
        changes[name] = np.pad(values, widths)
    axis_numbers = tuple(dict.fromkeys(axis for _, axis in axes))
    return Candidate(kinds.ZeroPadded(tuple(changes), axis_numbers, length, padded_length), changes)


def _change_values(under_test: KernelUnderTest, name: str) -> Iterator[Candidate]:
    """Drop, invert, negate or offset all of one input."""
    values = under_test.arrays[name]
    is_boolean, is_float = values.dtype == np.bool_, name in under_test.float_arrays
    if is_boolean:
        yield Candidate(kinds.Inverted(name, is_boolean=True), {name: ~values})
    if not is_float and not under_test.is_on_host:
        return  # An index that is out of range kills a CUDA context.
    for constant in (0, 1):
        yield Candidate(kinds.Dropped(name, constant), {name: np.full(values.shape, constant)})
    if not is_boolean:
        for step in (1, -1):
            yield Candidate(kinds.OffByOne(name, step), {name: to_float64(values) + step})
    if is_float:
        yield Candidate(kinds.Negated(name), {name: -to_float64(values)})
        yield Candidate(kinds.Inverted(name, is_boolean=False), {name: 1 / to_float64(values)})


def _transpose(name: str, values: Array) -> Iterator[Candidate]:
    """Swap two axes of one input, in each way that keeps its shape."""
    for first, second in itertools.combinations(_list_long_axes(values), 2):
        axes = (first, second)
        swapped = values.swapaxes(first, second)
        if swapped.shape == values.shape:
            yield Candidate(kinds.Transposed(name, axes, "in place"), {name: swapped})
        elif second == first + 1:
            reshaped = swapped.reshape(values.shape)
            yield Candidate(kinds.Transposed(name, axes, "transposed memory"), {name: reshaped})
            misread = values.reshape(swapped.shape).swapaxes(first, second)
            yield Candidate(kinds.Transposed(name, axes, "transposed reading"), {name: misread})


def _reindex(name: str, values: Array) -> Iterator[Candidate]:
    """Read one axis of one input at a wrong index."""
    for axis in _list_long_axes(values):
        # The extra slice of zeros stands for a masked load that is out of range.
        padded = np.concatenate([values, np.zeros_like(values.take([0], axis))], axis)
        for expression, indices in _list_wrong_indices(values.shape[axis]).items():
            mutation = kinds.Reindexed(name, values.ndim, axis, expression)
            yield Candidate(mutation, {name: padded.take(indices, axis)})


def _list_wrong_indices(length: int) -> dict[str, Array]:
    """Return the usual wrong indices for an axis, by their formula in the right index `i`.

    An index equal to `length` is out of range. Formulas that give the same indices appear once.
    """
    i = np.arange(length)
    last, half = length - 1, length // 2
    formulas = {
        "0": np.zeros_like(i),
        "-1 - i": last - i,
        "i ^ 1": np.minimum(i ^ 1, last),
        "i // 2": i // 2,
        "i // 2 * 2": i // 2 * 2,
        "i + 1": i + 1,
        "i - 1": np.where(i > 0, i - 1, length),
        "max(i - 1, 0)": np.maximum(i - 1, 0),
        f"min(i + 1, {last})": np.minimum(i + 1, last),
        f"(i + 1) % {length}": (i + 1) % length,
        f"(i - 1) % {length}": (i - 1) % length,
        "-1": np.full_like(i, last),
    }
    tiles = [tile for tile in _TILE_SIZES if tile < length]
    for tile in tiles:
        formulas[f"i % {tile}"] = i % tile
    for tile in tiles:
        if tile <= _MAX_SCALE_BLOCK:
            formulas[f"i // {tile} * {tile}"] = i // tile * tile
    if length % 2 == 0:
        # These mix up the two halves, or halves and interleaved pairs, as rotary embeddings can.
        formulas[f"(i + {half}) % {length}"] = (i + half) % length
        formulas[f"i % 2 * {half} + i // 2"] = i % 2 * half + i // 2
        formulas[f"i % {half} * 2 + i // {half}"] = i % half * 2 + i // half

    distinct = {}
    seen = {i.tobytes()}
    for expression, indices in formulas.items():
        if indices.tobytes() not in seen:
            seen.add(indices.tobytes())
            distinct[expression] = indices
    return distinct


def _change_row_stride(name: str, values: Array) -> Iterator[Candidate]:
    """Read one input with a row stride that is padded to a tile, or is the number of rows."""
    if len(_list_long_axes(values)) < 2:
        return
    row_length = values.shape[-1]
    strides = {round_up(row_length, tile) for tile in _TILE_SIZES} | {values.shape[-2]}
    rows = np.arange(values.size // row_length)
    flat = np.append(values.reshape(-1), np.zeros(1, values.dtype))  # A read past the end gives 0.
    for stride in sorted(strides - {row_length}):
        offsets = rows[:, None] * stride + np.arange(row_length)
        misread = flat[np.minimum(offsets, values.size)].reshape(values.shape)
        yield Candidate(kinds.WrongRowStride(name, stride, row_length), {name: misread})


def _change_scalar_arguments(under_test: KernelUnderTest) -> Iterator[Candidate]:
    """Flip a flag, move an integer by one, or set a float to a value that has no effect."""
    for name, value in under_test.arguments.items():
        others: Sequence[float] = ()
        if isinstance(value, bool):
            others = (not value,)
        elif type(value) is int:
            others = (value + 1, value - 1)
        elif type(value) is float:
            others = (0.0, 1.0)
        for other in others:
            yield Candidate(kinds.OtherArgument(name, other, value), {name: other})


def _list_long_axes(values: Array) -> list[int]:
    """Return the axes that have more than one index."""
    return [axis for axis, length in enumerate(values.shape) if length > 1]
