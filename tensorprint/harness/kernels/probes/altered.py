"""Whether the reference, on inputs that are altered in some usual way, gives the kernel's output."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tensorprint import dtypes, nditer
from tensorprint.diagnosis.evidence import NEARLY_ALL
from tensorprint.diagnosis.fitting.words import subscript
from tensorprint.dtypes import Array
from tensorprint.harness.kernels.noise import Noise, spacing
from tensorprint.harness.kernels.probes.parts import factor_text
from tensorprint.harness.kernels.scores import errors, scored
from tensorprint.harness.kernels.subject import CannotRunError, Subject, Values, wide
from tensorprint.harness.kernels.trial import KernelTrial, differing
from tensorprint.reports.kernels import Probed

_TILES = (8, 16, 32, 64, 128, 256)
_FIT_STEPS, _FIRST_STEP = 6, 0.01
# The share of the error that a fit's first step must take away, to be worth more calls.
_PROMISING = 0.5
_MOST_PAIRS = 6  # of inputs that are altered together
_LEFT_OVER = 0.4  # of the error may remain once an alteration has explained it
_FEWEST_TELLING = 16  # elements that truncation and rounding would store differently
_NARROW = {
    "tf32": dtypes.FLOAT_FORMATS["float32"]._replace(mantissa_bits=10),
    "float16": dtypes.FLOAT_FORMATS["float16"],
    "bfloat16": dtypes.FLOAT_FORMATS["bfloat16"],
}


class _Alteration(NamedTuple):
    words: str
    how: str
    changes: Values


def probe(trial: KernelTrial) -> Probed | None:
    subject = trial.subject
    inputs = (_of_one(subject, name) for name in subject.tensors)
    usual = itertools.chain(_swapped(subject), _padded(subject), *inputs, _of_arguments(subject))
    found = _first_that_reproduces(trial, usual)
    # A factor on the output is the same as one on any input that it is linear in, and blames none.
    return found or (
        None if _is_output_scaled(trial) else _first_that_reproduces(trial, _fitted(trial))
    )


def _is_output_scaled(trial: KernelTrial) -> bool:
    before = _residual(trial, trial.truth)
    slope = before - _residual(trial, {name: wide(x) * 2 for name, x in trial.truth.items()})
    rest = before - slope * (slope @ before) / (slope @ slope)
    return bool(
        np.linalg.norm(np.maximum(np.abs(rest) - 1, 0))
        < _LEFT_OVER / 4 * _distance(trial, trial.truth)
    )


def rounding(trial: KernelTrial) -> Probed | None:
    """The alterations that are a matter of precision. They take few calls, so the verdict uses them."""
    name = trial.worst
    if name in trial.noise and (fmt := trial.noise[name].format).bits < 32:
        cut = fmt.rounded(np.atleast_1d(wide(trial.truth[name]).real), truncate=True)
        if _store_truncates(
            np.atleast_1d(wide(trial.actual[name]).real),
            cut,
            fmt.rounded(np.atleast_1d(wide(trial.truth[name]).real)),
        ):
            statement = (
                "its store truncates: its output is the reference's result, cut toward zero."
            )
            return Probed("altered", statement, facts={"how": "truncated store"}, is_rounding=True)
    found = _first_that_reproduces(trial, _rounded(trial.subject))
    # A rounded index is a wrong one.
    return found and found._replace(is_rounding=set(found.inputs) <= set(trial.subject.floats))


def _store_truncates(actual: Array, cut: Array, nearest: Array) -> bool:
    telling = cut != nearest
    return bool(
        telling.sum() >= _FEWEST_TELLING
        and np.mean(actual[telling] == cut[telling]) > NEARLY_ALL
        and np.mean(actual == cut) > NEARLY_ALL
    )


def reproduces(trial: KernelTrial, changes: Values) -> bool:
    """Whether the reference then gives the kernel's output, to within rounding and far better than before."""
    other = _reference(trial, changes)
    if other is None or _distance(trial, other) > _LEFT_OVER * _distance(trial, trial.truth):
        return False
    noise = {name: _widened(each, trial.actual[name]) for name, each in trial.noise.items()}
    are_exact = (
        not differing(x, other[name]).any() for name, x in trial.actual.items() if name not in noise
    )
    are_finite_alike = (
        (np.isfinite(wide(trial.actual[n])) == np.isfinite(wide(other[n]))).all() for n in noise
    )
    scores = (scored(trial.actual[name], other[name], each).ratio for name, each in noise.items())
    return all(are_exact) and all(are_finite_alike) and max(scores, default=0) <= 1


def _widened(noise: Noise, actual: Array) -> Noise:
    """It was measured on the unaltered result, whose large values lie elsewhere."""
    own = spacing(np.nan_to_num(wide(actual)), noise.format) * (
        1 if noise.format.bits < 32 else _TILES[0]
    )
    noise = noise._replace(
        typical=np.maximum(np.maximum(noise.typical, own / 2), np.median(noise.typical))
    )
    return noise._replace(own=noise.typical)


def _reference(trial: KernelTrial, changes: Values) -> Values | None:
    """With its results cut to the kernel's shapes, if padding has grown them."""
    try:
        other = trial.subject.reference(changes)
    except CannotRunError:
        return None
    if other.keys() != trial.actual.keys() or any(
        other[n].ndim != x.ndim for n, x in trial.actual.items()
    ):
        return None
    cut = {
        name: nditer.part_of(other[name], nditer.whole(x.shape)) for name, x in trial.actual.items()
    }
    return cut if all(cut[name].shape == x.shape for name, x in trial.actual.items()) else None


def _residual(trial: KernelTrial, other: Values) -> Array:
    """In units of the noise; for an exact output, 1 where it differs."""
    parts = []
    for name, actual in trial.actual.items():
        if noise := trial.noise.get(name):
            error = np.nan_to_num(errors(actual, other[name], noise.format).real, posinf=1e30)
            parts.append(error / np.maximum(noise.typical, np.median(noise.typical)))
        else:
            parts.append(differing(actual, other[name]))
    return np.clip(np.concatenate(parts, axis=None, dtype=float), -1e100, 1e100)


def _distance(trial: KernelTrial, other: Values) -> float:
    """How far the errors go beyond the noise."""
    return float(np.linalg.norm(np.maximum(np.abs(_residual(trial, other)) - 1, 0)))


def _first_that_reproduces(trial: KernelTrial, alterations: Iterable[_Alteration]) -> Probed | None:
    for words, how, changes in alterations:
        if reproduces(trial, changes):
            return Probed(
                "altered",
                f"it gives the reference's output for {words}.",
                tuple(changes),
                facts={"how": how},
            )
    return None


def _of_one(subject: Subject, name: str) -> Iterator[_Alteration]:
    values = subject.tensors[name]
    if not values.size or dtypes.info(values.dtype).kind == "text":
        return
    # An index out of range kills a CUDA context.
    is_free = name in subject.floats or subject.is_on_host
    if values.dtype == np.bool_:
        yield _Alteration(f"{name} inverted", "inverted", {name: ~values})
    if is_free:
        for fill in (0, 1):
            yield _Alteration(
                f"{name} set to {fill}, as if it were dropped",
                "dropped",
                {name: np.full(values.shape, fill)},
            )
        for step in (1, -1) if values.dtype != np.bool_ else ():
            yield _Alteration(
                f"{name} {'+' if step > 0 else '-'} 1", "offset", {name: wide(values) + step}
            )
        if name in subject.floats:
            yield _Alteration(f"-{name}", "scaled", {name: -wide(values)})
            yield _Alteration(f"1 / {name}", "inverted", {name: 1 / wide(values)})
    long_axes = [axis for axis, length in enumerate(values.shape) if length > 1]
    for first, second in itertools.combinations(long_axes, 2):
        swapped, words = (
            values.swapaxes(first, second),
            f"{name} with axes {first} and {second} swapped",
        )
        if swapped.shape == values.shape:
            yield _Alteration(words, "transposed", {name: swapped})
        elif second == first + 1:
            yield _Alteration(
                f"the memory of {words}", "transposed", {name: swapped.reshape(values.shape)}
            )
            other = values.reshape(swapped.shape).swapaxes(first, second)
            yield _Alteration(
                f"{name} read as if axes {first} and {second} were stored the other way round",
                "transposed",
                {name: other},
            )
    for axis in long_axes:
        for formula, index in _index_maps(values.shape[axis]):
            read, meant = (name + subscript({axis: each}, values.ndim) for each in (formula, "i"))
            padded = np.concatenate([values, np.zeros_like(values.take([0], axis))], axis)
            yield _Alteration(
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
                yield _Alteration(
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


def _swapped(subject: Subject) -> Iterator[_Alteration]:
    for first, second in itertools.combinations(subject.floats, 2):
        left, right = subject.tensors[first], subject.tensors[second]
        if left.shape == right.shape:
            yield _Alteration(
                f"{first} and {second} swapped", "swapped", {first: right, second: left}
            )
            yield _Alteration(f"{second} in place of {first}", "swapped", {first: right})
            yield _Alteration(f"{first} in place of {second}", "swapped", {second: left})


def _padded(subject: Subject) -> Iterator[_Alteration]:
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
                yield _Alteration(
                    f"{where} padded with zeros from {length} to {size}", "padded", changes
                )


def _of_arguments(subject: Subject) -> Iterator[_Alteration]:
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
            _Alteration(f"{name}={other}, not {value}", "argument", {name: other})
            for other in others
        )


def _fitted(trial: KernelTrial) -> Iterator[_Alteration]:
    """A factor on each input, by the secant method."""
    subject = trial.subject
    lengths = [length for values in subject.tensors.values() for length in values.shape]
    scalars: Values = {
        name: value for name, value in subject.given.items() if type(value) is float and value
    }
    for name, values in {
        **scalars,
        **{name: wide(subject.tensors[name]) for name in subject.floats},
    }.items():
        factors, residuals = [1.0, 1 + _FIRST_STEP], [_residual(trial, trial.truth)]
        for step in range(_FIT_STEPS):
            if (other := _reference(trial, {name: values * factors[-1]})) is None:
                break
            residuals.append(_residual(trial, other))
            slope = residuals[-2] - residuals[-1]
            if not slope.any() or (
                step == 2
                and residuals[-1] @ residuals[-1] > _PROMISING * (residuals[0] @ residuals[0])
            ):
                break
            factors.append(
                factors[-1]
                + (factors[-1] - factors[-2]) * float(slope @ residuals[-1] / (slope @ slope))
            )
            if step and abs(factors[-1] - factors[-2]) < _FIRST_STEP * abs(factors[-1] - 1) / 10:
                words = f"{name} times {factor_text(factors[-1], lengths, _FIRST_STEP)}"
                yield _Alteration(words, "scaled", {name: values * factors[-1]})
                break


def _rounded(subject: Subject) -> Iterator[_Alteration]:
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
            yield _Alteration(
                f"{' and '.join(changes)} {'truncated' if truncate else 'rounded'} to {title}",
                "rounded",
                changes,
            )
