"""Estimating the relative error of a quantised matrix from its stored values alone."""

from __future__ import annotations

import numpy as np

from tensorprint import dtypes
from tensorprint.dtypes import Array
from tensorprint.sources.base import Source
from tensorprint.sources.views import Reshaped, Transposed
from tensorprint.summary.downsample import to_real_float64

LARGEST_INT8 = 127
_BLOCK_SIZE = 32  # weights that share one scale, as in GGUF
_ROWS_READ = 16
# The largest integer code of 4, 5 and 8 bits, with and without the most negative code.
_LARGEST_CODES = (7, 8, 15, 16, 127, 128)
# How near to an integer code a weight must be, plus a share of the code, since it may have been
# rounded to 16 bits afterwards. Hundreds of weights are never all that near by chance.
_GRID_TOLERANCE = 0.02
_GRID_SHARE = dtypes.FLOAT_FORMATS["bfloat16"].epsilon
ROUNDING_IN_EPSILONS = 0.22  # the root mean square of the relative error of rounding to a float
_MIN_DISTINCT_CODES = 8  # A matrix of bytes with fewer values is a mask.


def estimate_packed_error(bits: float) -> float:
    """Return the usual error of integer codes of this width."""
    return float(2 ** (1 - bits))


def estimate_matrix_error(weight: Source) -> float:
    """Return the error of a matrix of codes, or of floats that were dequantised; or else 0."""
    if len(weight.shape) < 2:
        return 0
    dtype = dtypes.info(weight.dtype)
    is_small = weight.size < _BLOCK_SIZE * _ROWS_READ
    if min(weight.shape[:2]) < 2:
        # bitsandbytes packs 4-bit codes into one column of bytes. `infer_packing` tells the rest.
        is_packed = weight.shape[1:] == (1,) and dtype.name == "uint8" and not is_small
        return estimate_packed_error(8) if is_packed else 0
    # A small matrix of a wider type may be a table of indices, or lie on a grid by chance.
    if is_small and dtype.bits > 8:
        return 0
    matrix = Reshaped(weight, (weight.shape[0], weight.size // weight.shape[0]))
    if dtype.kind == "int" and dtype.bits <= 8:
        # One large weight may leave the others only a few of the codes.
        return max(estimate_packed_error(dtype.bits), _estimate_code_error(_read_rows(matrix)))
    if dtype.format is None:
        return estimate_packed_error(8) if dtype.kind == "int" and dtype.bits <= 32 else 0
    if dtype.bits <= 8:
        return dtype.format.epsilon * ROUNDING_IN_EPSILONS
    for oriented in (matrix, Transposed(matrix, (1, 0))):
        if oriented.shape[1] < _BLOCK_SIZE:
            continue
        rows = _read_rows(oriented)
        # A scale serves either one block or a whole row.
        if error := _estimate_grid_error(rows[:, :_BLOCK_SIZE]) or _estimate_grid_error(rows):
            return error
    return 0


def _read_rows(matrix: Source) -> Array:
    height, width = matrix.shape
    return to_real_float64(matrix.read((slice(0, min(_ROWS_READ, height)), slice(0, width))))


def _estimate_code_error(codes: Array) -> float:
    """Return the relative error of values that were rounded to `codes`, or 0 if those are a mask."""
    if np.unique(np.rint(codes)).size < _MIN_DISTINCT_CODES:
        return 0
    # Rounding to an integer adds an error of variance 1/12.
    return float(np.sqrt(1 / 12 / np.var(codes)))


def _estimate_grid_error(blocks: Array) -> float:
    """Return the relative error of quantisation if each row is integers times a scale, else 0."""
    for largest_code in _LARGEST_CODES:
        with np.errstate(all="ignore"):
            codes = blocks * largest_code / np.abs(blocks).max(1, keepdims=True)
        tolerances = _GRID_TOLERANCE + _GRID_SHARE * np.abs(codes)
        is_on_grid = (np.abs(codes - np.rint(codes)) < tolerances).all()
        if is_on_grid and np.unique(np.rint(codes)).size > largest_code:
            return _estimate_code_error(codes)
    return 0
