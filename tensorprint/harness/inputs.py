"""Reproducible inputs from specs."""

from __future__ import annotations

import numbers
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorprint import dtypes
from tensorprint.dtypes import Array, DType, FloatFormat
from tensorprint.errors import BadTypeError, BadValueError
from tensorprint.harness.specs import Specs, TensorSpec, by_name
from tensorprint.sources.resolve import is_tensor

_LOW, _HIGH = -0.1, 0.2
_MOST_ELEMENTS = 2**31
_CHUNK = 2**18
_SPECIAL_SHARE = 8  # One element in so many is special.


def fake_inputs(specs: Specs, seed: int = 0, specials: bool = False) -> dict[str, Array]:
    """Random arrays by name: floats in [-0.1, 0.2) where the dtype resolves that, small integers.

    `specials` mixes in zeros, subnormals, extremes, inf and NaN, as far as the dtype has them.
    An array depends only on the seed, its name and its spec, so adding a spec changes no other.

    >>> x = fake_inputs([TensorSpec("x", "bfloat16", [2, 3])])["x"]
    >>> x.dtype, x.shape
    (dtype(bfloat16), (2, 3))
    """
    if not isinstance(seed, numbers.Integral) or seed < 0:
        raise BadValueError(f"seed={seed!r} is not allowed; use an integer of 0 or more")
    return {name: _fake(name, spec, seed, specials) for name, spec in by_name(specs).items()}


def materialize_inputs(inputs: Any, seed: int) -> dict[str, Any]:
    """The inputs by name, with made-up values for those that are specs."""
    if is_tensor(inputs) or isinstance(inputs, TensorSpec):
        inputs = [inputs]
    if not isinstance(inputs, Mapping):
        if not isinstance(inputs, Sequence) or isinstance(inputs, str):
            raise BadTypeError(
                f"inputs must be a list or a mapping of specs or tensors, not {type(inputs).__name__}"
            )
        names = iter(by_name([each for each in inputs if isinstance(each, TensorSpec)]))
        inputs = {
            next(names) if isinstance(each, TensorSpec) else f"input {nth}": each
            for nth, each in enumerate(inputs)
        }
    specs = {name: each for name, each in inputs.items() if isinstance(each, TensorSpec)}
    return {**inputs, **fake_inputs(specs, seed)}


def _fake(name: str, spec: TensorSpec, seed: int, specials: bool) -> Array:
    dtype = dtypes.native_dtype(spec.dtype)
    if dtypes.info(dtype).kind == "text":
        raise BadTypeError(
            f"cannot make up {dtype} values for {spec.name!r}; pass that input yourself"
        )
    if spec.size > _MOST_ELEMENTS:
        raise BadValueError(
            f"{spec!r} has {spec.size} elements, and the limit for made-up inputs is 2^31"
        )
    random = np.random.default_rng([seed, zlib.crc32(name.encode(errors="replace")), spec.port])
    values = np.empty(spec.size, dtype)
    for start in range(0, spec.size, _CHUNK):
        chunk = values[start : start + _CHUNK]
        chunk[...] = _ordinary(random, dtype, chunk.size)
    if specials:
        special = random.permutation(_specials(dtype))
        count = min(spec.size, max(special.size, spec.size // _SPECIAL_SHARE))
        values[random.choice(spec.size, count, replace=False)] = np.resize(special, count)
    return values.reshape(spec.shape).astype(spec.dtype, copy=False)


def _ordinary(random: np.random.Generator, dtype: DType, size: int) -> Array:
    described = dtypes.info(dtype)
    if described.format is None:
        low, high = described.integer_range
        return random.integers(max(low, -8), min(high, 8), size, endpoint=True).astype(dtype)
    if described.kind == "complex":
        return (
            _floats(random, described.format, size) + 1j * _floats(random, described.format, size)
        ).astype(dtype)
    if described.bits > 8:
        return _floats(random, described.format, size).astype(dtype)
    # Each code as often as the stretch of numbers that it stands for.
    ladder = np.unique(dtypes.code_values(dtype)[: 2**described.bits].astype(np.float64))
    usable = ladder[(ladder >= _LOW) & (ladder < _HIGH)]
    if usable.size < 8 or not described.format.mantissa_bits:
        return random.choice(
            ladder[(np.abs(ladder) <= 2) & (np.abs(ladder) >= 2**-4) | (ladder == 0)], size
        ).astype(dtype)
    widths = described.format.spacing(usable)
    return random.choice(usable, size, p=widths / widths.sum()).astype(dtype)


def _floats(random: np.random.Generator, fmt: FloatFormat, size: int) -> Array:
    values = random.uniform(_LOW, _HIGH, size)
    # Towards zero, since the nearest value may lie outside the range.
    return fmt.rounded(values, truncate=True) if fmt.bits < 64 else values


def _specials(dtype: DType) -> Array:
    described = dtypes.info(dtype)
    fmt = described.format
    if fmt is None:
        return np.array([0, *described.integer_range], described.wide).astype(dtype)
    one = np.longdouble(1)
    normal = np.ldexp(one, fmt.min_exponent)
    largest = fmt.largest if fmt.bits <= 64 else np.finfo(np.longdouble).max
    sizes = [normal, largest, *[np.inf] * fmt.has_infinity]
    sizes += [0, normal * fmt.epsilon] if fmt.mantissa_bits else []
    values: Array = np.array(
        [*sizes, *[np.nan] * (fmt.nan_codes != "none")],
        np.longdouble if fmt.bits > 64 else np.float64,
    )
    values = np.concatenate([values, -values]) if fmt.signed else values
    return (values + 0j if described.kind == "complex" else values).astype(dtype)
