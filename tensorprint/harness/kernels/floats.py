"""Small numerical helpers: ulps, and moving values by a fraction of one."""

from __future__ import annotations

import numpy as np

from tensorprint import dtypes
from tensorprint.dtypes import Array, FloatFormat, to_float64
from tensorprint.harness.kernels.under_test import Arrays

FLOAT32 = dtypes.FLOAT_FORMATS["float32"]
BFLOAT16 = dtypes.FLOAT_FORMATS["bfloat16"]


def get_format(values: Array) -> FloatFormat | None:
    """Return the float format of an array's elements, or None for integers and the like."""
    return dtypes.info(values.dtype).format


def get_working_format(fmt: FloatFormat) -> FloatFormat:
    """Return the format in which a kernel computes and sums values of `fmt`: float32 or wider."""
    return fmt if fmt.epsilon <= FLOAT32.epsilon else FLOAT32


def compute_ulps(values: Array, fmt: FloatFormat) -> Array:
    """Return the distance between neighbouring numbers of `fmt` at each value, as `np.spacing` does."""
    magnitudes = np.atleast_1d(np.abs(values)).astype(np.float64, copy=False)
    return fmt.spacing(magnitudes).reshape(np.shape(values))


def zero_nonfinite(values: Array) -> Array:
    """Return the values with 0 in place of NaN and inf."""
    return np.asarray(np.nan_to_num(values, posinf=0, neginf=0))


def draw_jitter(values: Array, fmt: FloatFormat, rng: np.random.Generator) -> Array:
    """Return a random offset of up to half an ulp for each value. Zeros and infinities get 0."""
    exact = to_float64(values)
    ulps = np.where((exact != 0) & np.isfinite(exact), compute_ulps(exact, fmt), 0)
    return np.asarray((rng.random(exact.shape) - 0.5) * ulps)


def add_jitter(inputs: Arrays, jitter: Arrays, factor: float) -> Arrays:
    """Return `inputs + factor * jitter` for each name, in float64."""
    return {
        name: np.asarray(to_float64(values) + factor * jitter[name])
        for name, values in inputs.items()
    }
