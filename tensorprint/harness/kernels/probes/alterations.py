"""The usual ways in which a kernel misreads its inputs."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tensorprint import dtypes
from tensorprint.diagnosis.fitting.words import subscript
from tensorprint.dtypes import Array
from tensorprint.harness.kernels.subject import Subject, Values, wide
from tensorprint.harness.kernels.trial import differing

_TILES = (8, 16, 32, 64, 128, 256)
_MOST_PAIRS = 6  # of inputs that are altered together
_NARROW = {
    "tf32": dtypes.FLOAT_FORMATS["float32"]._replace(mantissa_bits=10),
    "float16": dtypes.FLOAT_FORMATS["float16"],
    "bfloat16": dtypes.FLOAT_FORMATS["bfloat16"],
}


class Alteration(NamedTuple):
    words: str
    how: str
    changes: Values


def usual(subject: Subject) -> Iterator[Alteration]:
    inputs = (_of_one(subject, name) for name in subject.tensors)
    return itertools.chain(_swapped(subject), _padded(subject), *inputs, _of_arguments(subject))


def _of_one(subject: Subject, name: str) -> Iterator[Alteration]:
    values = subject.tensors[name]
    if not values.size or dtypes.info(values.dtype).kind == "text":
        return
    # An index out of range kills a CUDA context.
    is_free = name in subject.floats or subject.is_on_host
    if values.dtype == np.bool_:
        yield Alteration(f"{name} inverted", "inverted", {name: ~values})
    if is_free:
        for fill in (0, 1):
            yield Alteration(
                f"{name} set to {fill}, as if it were dropped",
                "dropped",
                {name: np.full(values.shape, fill)},
            )
        for step in (1, -1) if values.dtype != np.bool_ else ():
            yield Alteration(
                f"{name} {'+' if step > 0 else '-'} 1", "offset", {name: wide(values) + step}
            )
        if name in subject.floats:
            yield Alteration(f"-{name}", "scaled", {name: -wide(values)})
            yield Alteration(f"1 / {name}", "inverted", {name: 1 / wide(values)})
    long_axes = [axis for axis, length in enumerate(values.shape) if length > 1]
    for first, second in itertools.combinations(long_axes, 2):
        swapped, words = (
            values.swapaxes(first, second),
            f"{name} with axes {first} and {second} swapped",
        )
        if swapped.shape == values.shape:
            yield Alteration(words, "transposed", {name: swapped})
        elif second == first + 1:
            yield Alteration(
                f"the memory of {words}", "transposed", {name: swapped.reshape(values.shape)}
            )
            other = values.reshape(swapped.shape).swapaxes(first, second)
            yield Alteration(
                f"{name} read as if axes {first} and {second} were stored the other way round",
                "transposed",
                {name: other},
            )
    for axis in long_axes:
        for formula, index in _index_maps(values.shape[axis]):
            read, meant = (name + subscript({axis: each}, values.ndim) for each in (formula, "i"))
            padded = np.concatenate([values, np.zeros_like(values.take([0], axis))], axis)
            yield Alteration(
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
                yield Alteration(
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


def _swapped(subject: Subject) -> Iterator[Alteration]:
    for first, second in itertools.combinations(subject.floats, 2):
        left, right = subject.tensors[first], subject.tensors[second]
        if left.shape == right.shape:
            yield Alteration(
                f"{first} and {second} swapped", "swapped", {first: right, second: left}
            )
            yield Alteration(f"{second} in place of {first}", "swapped", {first: right})
            yield Alteration(f"{first} in place of {second}", "swapped", {second: left})


def _padded(subject: Subject) -> Iterator[Alteration]:
    """Lanes past the end that load 0, and are then counted."""
    places = defaultdict(list)
    for name in subject.floats:
        for axis, length in enumerate(subject.tensors[name].shape):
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
                values = changes.get(name, wide(subject.tensors[name]))
                changes[name] = np.pad(
                    values, [(0, (size - length) * (k == axis)) for k in range(values.ndim)]
                )
            if changes:
                axes = " and ".join(dict.fromkeys(str(axis) for _, axis in group))
                where = f"axis {axes} of {', '.join(changes)}"
                yield Alteration(
                    f"{where} padded with zeros from {length} to {size}", "padded", changes
                )


def _of_arguments(subject: Subject) -> Iterator[Alteration]:
    for name, value in subject.given.items():
        others: list[Any] = [not value] if isinstance(value, bool) else []
        others += (
            [value + 1, value - 1]
            if type(value) is int
            else [0.0, 1.0]
            if type(value) is float
            else []
        )
        yield from (
            Alteration(f"{name}={other}, not {value}", "argument", {name: other})
            for other in others
        )


def rounded(subject: Subject) -> Iterator[Alteration]:
    exact = [
        name
        for name, x in subject.tensors.items()
        if x.dtype.kind in "iu" and x.size and subject.is_on_host
    ]
    pairs = itertools.islice(itertools.combinations(subject.floats, 2), _MOST_PAIRS)
    groups = dict.fromkeys(
        [tuple(subject.floats), *((name,) for name in subject.floats + exact), *pairs]
    )
    for group, (title, fmt), truncate in itertools.product(groups, _NARROW.items(), (False, True)):
        changes = {}
        for name in group:
            values = np.atleast_1d(wide(subject.tensors[name]))
            narrow = fmt.rounded(values, truncate=truncate) if values.dtype.kind == "f" else values
            if differing(narrow, values).any():
                changes[name] = narrow.reshape(subject.tensors[name].shape)
        if changes:
            yield Alteration(
                f"{' and '.join(changes)} {'truncated' if truncate else 'rounded'} to {title}",
                "rounded",
                changes,
            )
