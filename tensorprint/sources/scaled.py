"""Dequantising: multiplying quantised values by their scales, lazily and block by block."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from tensorprint import dtypes, nditer
from tensorprint.dtypes import Array, FloatFormat, TypeInfo
from tensorprint.errors import BadTypeError, BadValueError
from tensorprint.nditer import Shape
from tensorprint.sources.base import Source, apply_mask, split_mask
from tensorprint.sources.bits import Bits, is_untyped
from tensorprint.sources.rounding import Precision, Rounding
from tensorprint.sources.views import Computed, Reshaped, Retyped, Stretched

# The number of values that one scale covers, by the scale's dtype: in OCP's MX formats, and NVFP4.
STANDARD_BLOCKS = {"float8_e8m0fnu": 32, "float8_e4m3fn": 16}
_HALF_STEP = 0.55  # Rounding errs by half a step, and the rounded scale adds a little.
_SCALE_SLACK = 2  # Some quantisers round a scale up to a power of two, which may double it.
_MAX_SHARE_OF_RANGE = 0.75  # Under 1, so that a tensor of zeros never passes for a weight.
_FP8_BLOCK = 128  # DeepSeek's block length, along one axis or two


def dequantize_source(
    values: Source,
    scales: Source,
    bits: Bits | None,
    block: Sequence[int] | None,
    *,
    divide: bool = False,
) -> Source:
    """Return `values` times `scales`, or divided by them, as a lazy source.

    `bits` names the dtype of untyped values. `block` is the shape that one scale covers along the
    last axes, and is inferred from the shapes if it is None.
    """
    scales_were_bytes = scales.dtype == np.uint8
    if scales_were_bytes:  # Checkpoints keep e8m0 as bytes.
        scales = Retyped(scales, dtypes.parse_dtype("float8_e8m0fnu"))
    standard = STANDARD_BLOCKS.get(scales.dtype_name)
    if bits is not None:
        values = _infer_packing(bits, values, scales, standard).reinterpret(values, "values")
    elif is_untyped(values.dtype) or (values.dtype == np.uint8 and standard):
        raise BadValueError(
            "the values are bare bytes; name their type, as in dtype='float4_e2m1fn'"
        )
    for role, source in (("values", values), ("scales", scales)):
        if dtypes.info(source.dtype).kind not in ("int", "float"):
            raise BadTypeError(f"the {role} are {source.dtype_name}, and not real numbers")
    values, scales = _drop_block_axes(values, scales, standard)
    if scales_were_bytes and scales.size * STANDARD_BLOCKS["float8_e4m3fn"] == values.size:
        raise BadValueError(
            "bytes that each scale 16 values are e4m3 in NVFP4, and e8m0 elsewhere;"
            " view the scales as float8_e4m3fn or float8_e8m0fnu"
        )
    if block is None:
        full_block = _infer_block(values, scales.shape, standard)
    else:
        full_block = _pad_block(block, values.shape)
    if scales.size == 1:
        full_block = tuple(max(length, 1) for length in values.shape)
        grid = (1,) * len(values.shape)
    else:
        grid = nditer.grid_shape(values.shape, full_block)
        if [n for n in grid if n != 1] != [n for n in scales.shape if n != 1]:
            raise BadValueError(
                f"values of shape {list(values.shape)} in blocks of {list(full_block)} need scales"
                f" of shape {list(grid)}, not {list(scales.shape)}"
            )
    return _apply_scales(values, Reshaped(scales, grid), full_block, divide)


def _drop_block_axes(values: Source, scales: Source, standard: int | None) -> tuple[Source, Source]:
    """Remove the extra axes that some writers keep for the positions within a block."""
    if len(values.shape) > 2 and values.shape == (*scales.shape, standard):
        values = Reshaped(values, (*values.shape[:-2], math.prod(values.shape[-2:])))
    # NVIDIA's Model Optimizer follows each axis of the scales with one of length 1.
    rank = len(values.shape)
    if rank and len(scales.shape) == 2 * rank and scales.shape[1::2] == (1,) * rank:
        scales = Reshaped(scales, scales.shape[::2])
    return values, scales


def _apply_scales(values: Source, scales: Source, block: Shape, divide: bool) -> Source:
    """Scale each block of `values` by its element of `scales`, and attach the error bound."""
    type_info = dtypes.info(values.dtype)
    dtype = np.result_type(np.float32, type_info.wide, dtypes.info(scales.dtype).wide)
    operation = np.divide if divide else np.multiply

    def widen(piece: Array) -> Array:
        data, mask = split_mask(piece)
        wide = dtypes.widen(data).astype(dtype, copy=False)
        return wide if mask is None else apply_mask(wide, mask)

    def scale(piece: Array, factors: Array) -> Array:
        with np.errstate(all="ignore"):
            return np.asanyarray(operation(widen(piece), factors))

    factors = Stretched(Computed(widen, dtype, scales), values.shape, block)
    result = Computed(scale, dtype, values, factors)
    result.storage = values.storage if values.dtype == dtype else f"scaled {values.dtype_name}"
    if isinstance(values.rounding, Rounding):  # These are a second level of scales.
        unscaled_errors: Source = values.rounding
        precision = values.rounding.precision._replace(least=0)
    elif type_info.bits <= 8:
        unscaled_errors = Computed(functools.partial(_rounding_errors, type_info), dtype, values)
        precision = _precision_of(type_info, block)
    else:
        return result
    errors = Computed(lambda *pieces: np.abs(scale(*pieces)), dtype, unscaled_errors, factors)
    result.rounding = Rounding(errors, precision)
    return result


def _precision_of(type_info: TypeInfo, block: Shape) -> Precision:
    """Return the precision of a quantised type. A float must match an integer of its width."""
    fmt = type_info.format
    levels = type_info.integer_range[1] if fmt is None else 2 ** (type_info.bits - 1) - 1
    of_range = min(_SCALE_SLACK * _HALF_STEP / max(levels, 1), _MAX_SHARE_OF_RANGE)
    return Precision(block, of_range, 0 if fmt is None else _clipping_error(fmt) / fmt.largest)


def _clipping_error(fmt: FloatFormat) -> float:
    """Return how much the largest code may have lost to clipping.

    MX scales let a block's values reach the next power of two above the format's largest value.
    """
    return 2.0 ** math.frexp(fmt.largest)[1] - fmt.largest


def _rounding_errors(type_info: TypeInfo, quantised: Array) -> Array:
    """Return the largest error that rounding to each quantised value may cause, before scaling."""
    fmt = type_info.format
    if fmt is None:
        return np.full(quantised.shape, _HALF_STEP, np.float32)
    absolute = np.abs(dtypes.widen(np.asarray(quantised))).astype(np.float64)
    errors = _HALF_STEP * fmt.spacing(np.atleast_1d(absolute)).reshape(absolute.shape)
    return np.where(absolute == fmt.largest, _clipping_error(fmt), errors).astype(np.float32)


def _infer_packing(bits: Bits, values: Source, scales: Source, standard: int | None) -> Bits:
    """Mark `bits` as packed if the shapes and the standard block length show that they are."""
    if bits.width is None or bits.is_packed is not None or standard is None or not values.shape:
        return bits
    has_one_scale_per_row = scales.shape in (values.shape[:-1], ())
    blocks_per_row = 1 if has_one_scale_per_row else scales.shape[-1]
    is_packed = values.shape[-1] * 8 == blocks_per_row * standard * bits.width
    # A single scale may be for the whole tensor, unless there is just one block.
    is_by_block = scales.size > 1 or values.size == values.shape[-1]
    return bits._replace(is_packed=True) if is_packed and is_by_block else bits


def _pad_block(block: Sequence[int], shape: Shape) -> Shape:
    """Check a user's block shape, and pad it with leading ones to the rank of `shape`."""
    if len(block) > len(shape) or min(block, default=0) < 1:
        raise BadValueError(
            f"block {list(block)} does not fit values of shape {list(shape)};"
            " give a length of 1 or more for each of the last axes"
        )
    return (1,) * (len(shape) - len(block)) + tuple(block)


def _infer_block(values: Source, grid: Shape, standard: int | None) -> Shape:
    """Return the block shape that scales of shape `grid` imply, or raise unless just one fits."""
    shape = values.shape
    whole = tuple(max(length, 1) for length in shape)
    if math.prod(grid) == 1:
        return whole
    options: list[Shape] = []
    if len(grid) < len(shape):  # There is a scale for each channel, along axes of those lengths.
        for axes in itertools.combinations(range(len(shape)), len(grid)):
            if tuple(shape[axis] for axis in axes) == grid:
                options.append(tuple(1 if axis in axes else n for axis, n in enumerate(whole)))
    elif len(grid) == len(shape):
        if block := _find_usual_block(values, grid, standard):
            return block
        # Standard scales that fit no standard block are most likely swizzled for a kernel.
        if standard and any(count not in (1, n) for n, count in zip(shape, grid, strict=True)):
            raise BadValueError(
                f"scales of shape {list(grid)} do not cover {standard} each of values of shape"
                f" {list(shape)}; if they are swizzled or padded, undo that, or else give block="
            )
        options = list(itertools.product(*map(_possible_block_lengths, whole, grid)))
    if len(options) != 1:
        examples = " or ".join(str(list(option)) for option in options[:3])
        problem = f"could cover blocks of {examples}" if options else "fit no usual block"
        raise BadValueError(
            f"scales of shape {list(grid)} {problem}"
            f" in values of shape {list(shape)}; say which with block="
        )
    return options[0]


def _find_usual_block(values: Source, grid: Shape, standard: int | None) -> Shape | None:
    """Return the block of the scales' standard length, or of fp8's usual one, if it gives `grid`."""
    lengths = [standard] if standard else []
    type_info = dtypes.info(values.dtype)
    if type_info.bits == 8 and type_info.format is not None:
        lengths.append(_FP8_BLOCK)
    for length in lengths:
        axes = zip(values.shape, grid, strict=True)
        block = tuple(1 if size == count else length for size, count in axes)
        if nditer.grid_shape(values.shape, block) == grid:
            return block
    return None


def _possible_block_lengths(length: int, count: int) -> list[int]:
    """Return the block lengths that cut an axis into `count`: evenly, or by a power of two."""
    if count in (0, 1, length):
        return [length // count] if count else []
    steps = {length // count, *(2**power for power in range(length.bit_length()))}
    return sorted(step for step in steps if step and -(-length // step) == count)
