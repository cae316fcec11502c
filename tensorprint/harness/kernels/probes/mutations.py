"""The usual ways in which a kernel misreads its inputs."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tensorprint import dtypes
from tensorprint.dtypes import Array
from tensorprint.harness.kernels.under_test import KernelUnderTest, Values
from tensorprint.harness.tensors import differing, to_float64
from tensorprint.reports.causes.phrases import subscript

_TILES = (8, 16, 32, 64, 128, 256)
_MOST_PAIRS = 6  # of inputs that are altered together
_NARROW = {
    "tf32": dtypes.FLOAT_FORMATS["float32"]._replace(mantissa_bits=10),
    "float16": dtypes.FLOAT_FORMATS["float16"],
    "bfloat16": dtypes.FLOAT_FORMATS["bfloat16"],
}


class Mutation(NamedTuple):
    words: str
    how: str
    changes: Values


def usual(under_test: KernelUnderTest) -> Iterator[Mutation]:
    inputs = (
        _of_one(under_test, name) for name in under_test.tensors if name not in under_test.poisoned
    )
    return itertools.chain(
        _swapped(under_test), _padded(under_test), *inputs, _of_arguments(under_test)
    )


def _of_one(under_test: KernelUnderTest, name: str) -> Iterator[Mutation]:
    values = under_test.tensors[name]
    if not values.size or dtypes.info(values.dtype).kind == "text":
        return
    # An index out of range kills a CUDA context.
    is_free = name in under_test.floats or under_test.is_on_host
    if values.dtype == np.bool_:
        yield Mutation(f"{name} inverted", "inverted", {name: ~values})
    if is_free:
        for fill in (0, 1):
            yield Mutation(
                f"{name} set to {fill}, as if it were dropped",
                "dropped",
                {name: np.full(values.shape, fill)},
            )
        for step in (1, -1) if values.dtype != np.bool_ else ():
            yield Mutation(
                f"{name} {'+' if step > 0 else '-'} 1", "offset", {name: to_float64(values) + step}
            )
        if name in under_test.floats:
            yield Mutation(f"-{name}", "scaled", {name: -to_float64(values)})
            yield Mutation(f"1 / {name}", "inverted", {name: 1 / to_float64(values)})
    long_axes = [axis for axis, length in enumerate(values.shape) if length > 1]
    for first, second in itertools.combinations(long_axes, 2):
        swapped, words = (
            values.swapaxes(first, second),
            f"{name} with axes {first} and {second} swapped",
        )
        if swapped.shape == values.shape:
            yield Mutation(words, "transposed", {name: swapped})
        elif second == first + 1:
            yield Mutation(
                f"the memory of {words}", "transposed", {name: swapped.reshape(values.shape)}
            )
            other = values.reshape(swapped.shape).swapaxes(first, second)
            yield Mutation(
                f"{name} read as if axes {first} and {second} were stored the other way round",
                "transposed",
                {name: other},
            )
    for axis in long_axes:
        for formula, index in _index_maps(values.shape[axis]):
            read, meant = (name + subscript({axis: each}, values.ndim) for each in (formula, "i"))
            padded = np.concatenate([values, np.zeros_like(values.take([0], axis))], axis)
            yield Mutation(
                f"{read} in place of {meant}", "indexed", {name: padded.take(index, axis)}
            )
    if len(long_axes) > 1:
        width = values.shape[-1]
        for stride in sorted(
            {-(-width // tile) * tile for tile in _TILES} | {values.shape[-2]} - {width}
        ):
            at = np.arange(values.size // width)[:, None] * stride + np.arange(width)
            flat = np.append(values.reshape(-1), np.zeros(1, values.dtype))
            if stride != width:
                strided = flat[np.minimum(at, values.size)].reshape(values.shape)
                yield Mutation(
                    f"{name} read with a row stride of {stride}, not {width}",
                    "stride",
                    {name: strided},
                )


def _index_maps(length: int) -> Iterator[tuple[str, Array]]:
    """An index of `length` reads 0."""
    i, half = np.arange(length), length // 2
    maps = {
        "0": 0 * i,
        "-1 - i": i[::-1],
        "i ^ 1": np.minimum(i ^ 1, length - 1),
        "i // 2": i // 2,
        "i // 2 * 2": i // 2 * 2,
    }
    maps |= {
        "i + 1": i + 1,
        "i - 1": np.where(i, i - 1, length),
        "max(i - 1, 0)": np.maximum(i - 1, 0),
    }
    maps |= {
        f"min(i + 1, {length - 1})": np.minimum(i + 1, length - 1),
        f"(i + 1) % {length}": (i + 1) % length,
    }
    maps |= {f"(i - 1) % {length}": (i - 1) % length, "-1": 0 * i + length - 1}
    maps |= {f"i % {tile}": i % tile for tile in _TILES if tile < length}
    maps |= {f"i // {tile} * {tile}": i // tile * tile for tile in _TILES[:4] if tile < length}
    if length == 2 * half:
        maps |= {
            f"(i + {half}) % {length}": (i + half) % length,
            f"i % 2 * {half} + i // 2": i % 2 * half + i // 2,
        }
        maps[f"i % {half} * 2 + i // {half}"] = i % half * 2 + i // half
    seen = {i.tobytes()}
    for formula, index in maps.items():
        if index.tobytes() not in seen:
            seen.add(index.tobytes())
            yield formula, index


def _swapped(under_test: KernelUnderTest) -> Iterator[Mutation]:
    for first, second in itertools.combinations(under_test.floats, 2):
        left, right = under_test.tensors[first], under_test.tensors[second]
        if left.shape == right.shape:
            yield Mutation(f"{first} and {second} swapped", "swapped", {first: right, second: left})
            yield Mutation(f"{second} in place of {first}", "swapped", {first: right})
            yield Mutation(f"{first} in place of {second}", "swapped", {second: left})


def _padded(under_test: KernelUnderTest) -> Iterator[Mutation]:
    """Lanes past the end that load 0, and are then counted."""
    places = defaultdict(list)
    for name in under_test.floats:
        for axis, length in enumerate(under_test.tensors[name].shape):
            places[length].append((name, axis))
    for length, shared in places.items():
        groups = [
            shared,
            *itertools.combinations(shared, len(shared) - 1),
            *([each] for each in shared),
        ]
        sizes = sorted(
            {-(-length // tile) * tile for tile in _TILES if tile < 4 * length} - {length}
        )
        for group, size in itertools.product(
            dict.fromkeys(map(tuple, groups[: 1 + 2 * _MOST_PAIRS])), sizes
        ):
            changes: Values = {}
            for name, axis in group:
                values = changes.get(name, to_float64(under_test.tensors[name]))
                changes[name] = np.pad(
                    values, [(0, (size - length) * (k == axis)) for k in range(values.ndim)]
                )
            if changes:
                axes = " and ".join(dict.fromkeys(str(axis) for _, axis in group))
                where = f"axis {axes} of {', '.join(changes)}"
                yield Mutation(
                    f"{where} padded with zeros from {length} to {size}", "padded", changes
                )


def _of_arguments(under_test: KernelUnderTest) -> Iterator[Mutation]:
    for name, value in under_test.given.items():
        others: list[Any] = [not value] if isinstance(value, bool) else []
        others += (
            [value + 1, value - 1]
            if type(value) is int
            else [0.0, 1.0]
            if type(value) is float
            else []
        )
        yield from (
            Mutation(f"{name}={other}, not {value}", "argument", {name: other}) for other in others
        )


def rounded(under_test: KernelUnderTest) -> Iterator[Mutation]:
    exact = [
        name
        for name, x in under_test.tensors.items()
        if x.dtype.kind in "iu" and x.size and under_test.is_on_host
    ]
    pairs = itertools.islice(itertools.combinations(under_test.floats, 2), _MOST_PAIRS)
    groups = dict.fromkeys(
        [tuple(under_test.floats), *((name,) for name in under_test.floats + exact), *pairs]
    )
    for group, (title, fmt), truncate in itertools.product(groups, _NARROW.items(), (False, True)):
        changes = {}
        for name in group:
            values = np.atleast_1d(to_float64(under_test.tensors[name]))
            narrow = fmt.rounded(values, truncate=truncate) if values.dtype.kind == "f" else values
            if differing(narrow, values).any():
                changes[name] = narrow.reshape(under_test.tensors[name].shape)
        if changes:
            yield Mutation(
                f"{' and '.join(changes)} {'truncated' if truncate else 'rounded'} to {title}",
                "rounded",
                changes,
            )
