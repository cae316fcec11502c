"""Reproducible random inputs, made from specs."""

from __future__ import annotations

import numbers
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorprint import dtypes
from tensorprint.dtypes import Array, DType, FloatFormat
from tensorprint.errors import BadTypeError, BadValueError
from tensorprint.harness.specs import Specs, TensorSpec, index_specs_by_name
from tensorprint.sources.resolve import is_tensor

# Floats are small, so that a deep model with these as its weights does not overflow.
_FLOAT_LOW, _FLOAT_HIGH = -0.1, 0.2
_MAX_INTEGER = 8
# If a format has fewer values than this from _FLOAT_LOW to _FLOAT_HIGH, its values are drawn from
# the wider range of magnitudes on the next line.
_MIN_DISTINCT_VALUES = 8
_COARSE_MIN_MAGNITUDE, _COARSE_MAX_MAGNITUDE = 2**-4, 2
_MAX_ELEMENTS = 2**31
_CHUNK_SIZE = 2**18  # Values are drawn in float64, so this bounds the temporary memory.
_ELEMENTS_PER_SPECIAL = 8  # With `specials`, one element in this many is a special value.


def fake_inputs(specs: Specs, seed: int = 0, specials: bool = False) -> dict[str, Array]:
    """Return random arrays by name: floats in [-0.1, 0.2) if the dtype allows, and small integers.

    `specials` mixes in zeros, subnormals, extremes, inf and NaN, as far as the dtype has them.
    An array depends only on the seed, its name and its spec, so adding a spec changes no other.

    >>> x = fake_inputs([TensorSpec("x", "bfloat16", [2, 3])])["x"]
    >>> x.dtype, x.shape
    (dtype(bfloat16), (2, 3))
    """
    if not isinstance(seed, numbers.Integral) or seed < 0:
        raise BadValueError(f"seed={seed!r} is not allowed; use an integer of 0 or more")
    return {
        name: _draw_array(name, spec, seed, specials)
        for name, spec in index_specs_by_name(specs).items()
    }


def materialize_inputs(inputs: Any, seed: int) -> dict[str, Any]:
    """Return a user's inputs by name, with a random array in place of each `TensorSpec`.

    `inputs` is a mapping, a list, or a single tensor or spec.
    """
    if is_tensor(inputs) or isinstance(inputs, TensorSpec):
        inputs = [inputs]
    if not isinstance(inputs, Mapping):
        inputs = _name_positional_inputs(inputs)
    specs = {name: value for name, value in inputs.items() if isinstance(value, TensorSpec)}
    return {**inputs, **fake_inputs(specs, seed)}


def _name_positional_inputs(inputs: Any) -> dict[str, Any]:
    """Give each spec its own name, and name every other input after its position."""
    if not isinstance(inputs, Sequence) or isinstance(inputs, str):
        raise BadTypeError(
            f"inputs must be a list or a mapping of specs or tensors, not {type(inputs).__name__}"
        )
    specs = [value for value in inputs if isinstance(value, TensorSpec)]
    spec_names = iter(index_specs_by_name(specs))
    named = {}
    for position, value in enumerate(inputs):
        name = next(spec_names) if isinstance(value, TensorSpec) else f"input {position}"
        named[name] = value
    return named


def _draw_array(name: str, spec: TensorSpec, seed: int, specials: bool) -> Array:
    """Return the random array for one spec."""
    dtype = dtypes.native_dtype(spec.dtype)
    if dtypes.info(dtype).kind == "text":
        raise BadTypeError(
            f"cannot make up {dtype} values for {spec.name!r}; pass that input yourself"
        )
    if spec.size > _MAX_ELEMENTS:
        raise BadValueError(
            f"{spec!r} has {spec.size} elements, and the limit for made-up inputs is 2^31"
        )
    rng = np.random.default_rng([seed, zlib.crc32(name.encode(errors="replace")), spec.port])
    values = np.empty(spec.size, dtype)
    for start in range(0, spec.size, _CHUNK_SIZE):
        chunk = values[start : start + _CHUNK_SIZE]
        chunk[...] = _draw_ordinary_values(rng, dtype, chunk.size)
    if specials:
        special_values = rng.permutation(_list_special_values(dtype))
        count = min(spec.size, max(special_values.size, spec.size // _ELEMENTS_PER_SPECIAL))
        values[rng.choice(spec.size, count, replace=False)] = np.resize(special_values, count)
    return values.reshape(spec.shape).astype(spec.dtype, copy=False)


def _draw_ordinary_values(rng: np.random.Generator, dtype: DType, size: int) -> Array:
    """Return `size` small, finite values of `dtype`."""
    info = dtypes.info(dtype)
    if info.format is None:
        low, high = info.integer_range
        low, high = max(low, -_MAX_INTEGER), min(high, _MAX_INTEGER)
        return rng.integers(low, high, size, endpoint=True).astype(dtype)
    if info.kind == "complex":
        real = _draw_floats(rng, info.format, size)
        imaginary = _draw_floats(rng, info.format, size)
        return (real + 1j * imaginary).astype(dtype)
    if info.bits > 8:
        return _draw_floats(rng, info.format, size).astype(dtype)
    return _draw_narrow_floats(rng, dtype, info.format, size).astype(dtype)


def _draw_floats(rng: np.random.Generator, fmt: FloatFormat, size: int) -> Array:
    """Return uniform float64 values that `fmt` holds exactly."""
    values = rng.uniform(_FLOAT_LOW, _FLOAT_HIGH, size)
    # Truncate, because the nearest value of the format may lie outside the range.
    return fmt.rounded(values, truncate=True) if fmt.bits < 64 else values


def _draw_narrow_floats(
    rng: np.random.Generator, dtype: DType, fmt: FloatFormat, size: int
) -> Array:
    """Return values chosen from the list of all values of a float type of at most 8 bits."""
    code_count = 2 ** dtypes.info(dtype).bits
    all_values = np.unique(dtypes.code_values(dtype)[:code_count].astype(np.float64))
    in_range = all_values[(all_values >= _FLOAT_LOW) & (all_values < _FLOAT_HIGH)]
    if in_range.size < _MIN_DISTINCT_VALUES or not fmt.mantissa_bits:
        magnitudes = np.abs(all_values)
        is_moderate = (magnitudes >= _COARSE_MIN_MAGNITUDE) & (magnitudes <= _COARSE_MAX_MAGNITUDE)
        return rng.choice(all_values[is_moderate | (all_values == 0)], size)
    # Weighting each value by its ulp makes the distribution uniform over the range.
    ulps = fmt.spacing(in_range)
    return rng.choice(in_range, size, p=ulps / ulps.sum())


def _list_special_values(dtype: DType) -> Array:
    """Return the edge values that `dtype` has: its extremes, zero, a subnormal, inf and NaN."""
    info = dtypes.info(dtype)
    fmt = info.format
    if fmt is None:
        return np.array([0, *info.integer_range], info.wide).astype(dtype)
    is_longdouble = fmt.bits > 64
    smallest_normal = np.ldexp(np.longdouble(1), fmt.min_exponent)
    largest = np.finfo(np.longdouble).max if is_longdouble else fmt.largest
    magnitudes = [smallest_normal, largest]
    if fmt.has_infinity:
        magnitudes.append(np.inf)
    if fmt.mantissa_bits:
        magnitudes += [0, smallest_normal * fmt.epsilon]
    if fmt.nan_codes != "none":
        magnitudes.append(np.nan)
    values: Array = np.array(magnitudes, np.longdouble if is_longdouble else np.float64)
    if fmt.signed:
        values = np.concatenate([values, -values])
    if info.kind == "complex":
        values = values + 0j
    return values.astype(dtype)
