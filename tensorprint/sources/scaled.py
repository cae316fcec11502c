"""Quantised values times their scales, with the block that each scale covers."""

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
from tensorprint.sources.base import Source, masked, split_mask
from tensorprint.sources.bits import Bits, is_untyped
from tensorprint.sources.rounding import Precision, Rounding
from tensorprint.sources.views import Computed, Reshaped, Retyped, Stretched

# The block that goes with a type of scale: OCP's MX formats, and NVFP4.
STANDARD_BLOCKS = {"float8_e8m0fnu": 32, "float8_e4m3fn": 16}
_HALF_STEP = 0.55  # A little more, for the rounding of the scale.
_SCALE_SLACK = 2  # over the least scale that holds a block: some round it up to a power of two
_MOST_OF_RANGE = 0.75  # so that zeros never pass for a weight
_FP8_BLOCK = 128  # DeepSeek's, along one axis or two


def dequantized(
    values: Source,
    scales: Source,
    bits: Bits | None,
    block: Sequence[int] | None,
    *,
    divide: bool = False,
) -> Source:
    if are_bytes := scales.dtype == np.uint8:  # Checkpoints keep e8m0 as bytes.
        scales = Retyped(scales, dtypes.parse_dtype("float8_e8m0fnu"))
    standard = STANDARD_BLOCKS.get(scales.dtype_name)
    if bits is not None:
        values = _with_packing(bits, values, scales, standard).of(values, "values")
    elif is_untyped(values.dtype) or (values.dtype == np.uint8 and standard):
        raise BadValueError(
            "the values are bare bytes; name their type, as in dtype='float4_e2m1fn'"
        )
    for role, source in (("values", values), ("scales", scales)):
        if dtypes.info(source.dtype).kind not in ("int", "float"):
            raise BadTypeError(f"the {role} are {source.dtype_name}, and not real numbers")
    # Each block has an axis.
    if len(values.shape) > 2 and values.shape == (*scales.shape, standard):
        values = Reshaped(values, (*values.shape[:-2], math.prod(values.shape[-2:])))
    # Model Optimizer leaves an axis of length 1 where each block's was.
    if values.shape and scales.shape[1::2] == (1,) * len(values.shape) == (1,) * len(
        scales.shape[::2]
    ):
        scales = Reshaped(scales, scales.shape[::2])
    if are_bytes and scales.size * STANDARD_BLOCKS["float8_e4m3fn"] == values.size:
        raise BadValueError(
            "bytes that each scale 16 values are e4m3 in NVFP4, and e8m0 elsewhere;"
            " view the scales as float8_e4m3fn or float8_e8m0fnu"
        )
    extent = (
        _inferred(values, scales.shape, standard)
        if block is None
        else _checked(block, values.shape)
    )
    grid = nditer.grid_of(values.shape, extent)
    if scales.size != 1 and [n for n in grid if n != 1] != [n for n in scales.shape if n != 1]:
        raise BadValueError(
            f"values of shape {list(values.shape)} in blocks of {list(extent)} need scales of shape"
            f" {list(grid)}, not {list(scales.shape)}"
        )
    if scales.size == 1:
        extent, grid = tuple(max(n, 1) for n in values.shape), (1,) * len(grid)
    dtype = np.result_type(np.float32, *(dtypes.info(each.dtype).wide for each in (values, scales)))
    operation = np.divide if divide else np.multiply

    def widened(piece: Array) -> Array:
        data, mask = split_mask(piece)
        wide = dtypes.widen(data).astype(dtype, copy=False)
        return wide if mask is None else masked(wide, mask)

    def scaled(piece: Array, factors: Array) -> Array:
        with np.errstate(all="ignore"):
            return np.asanyarray(operation(widened(piece), factors))

    factors = Stretched(Computed(widened, dtype, Reshaped(scales, grid)), values.shape, extent)
    result = Computed(scaled, dtype, values, factors)
    result.storage = values.storage if values.dtype == dtype else f"scaled {values.dtype_name}"
    described = dtypes.info(values.dtype)
    if isinstance(values.rounding, Rounding):  # These are a second level of scales.
        steps: Source = values.rounding
        precision = values.rounding.precision._replace(least=0)
    elif described.bits <= 8:
        steps = Computed(functools.partial(_half_steps, described), dtype, values)
        precision = _precision(described, extent)
    else:
        return result
    claimed = Computed(lambda *parts: np.abs(scaled(*parts)), dtype, steps, factors)
    result.rounding = Rounding(claimed, precision)
    return result


def _precision(described: TypeInfo, block: Shape) -> Precision:
    """A float's scale may lie anywhere, as long as it does no worse than an integer as wide."""
    fmt = described.format
    levels = described.integer_range[1] if fmt is None else 2 ** (described.bits - 1) - 1
    of_range = min(_SCALE_SLACK * _HALF_STEP / max(levels, 1), _MOST_OF_RANGE)
    return Precision(block, of_range, 0 if fmt is None else _clipped(fmt) / fmt.largest)


def _clipped(fmt: FloatFormat) -> float:
    """What the largest code may have lost: MX scales let a block reach the next power of two."""
    return 2.0 ** math.frexp(fmt.largest)[1] - fmt.largest


def _half_steps(described: TypeInfo, codes: Array) -> Array:
    if described.format is None:
        return np.full(codes.shape, _HALF_STEP, np.float32)
    sizes = np.abs(dtypes.widen(np.asarray(codes))).astype(np.float64)
    steps = _HALF_STEP * described.format.spacing(np.atleast_1d(sizes)).reshape(sizes.shape)
    is_largest = sizes == described.format.largest
    return np.where(is_largest, _clipped(described.format), steps).astype(np.float32)


def _with_packing(bits: Bits, values: Source, scales: Source, standard: int | None) -> Bits:
    """A standard block tells if the values are packed, without a look at them."""
    if bits.width is None or bits.is_packed is not None or standard is None or not values.shape:
        return bits
    blocks = 1 if scales.shape == values.shape[:-1] else (scales.shape or (1,))[-1]
    is_packed = values.shape[-1] * 8 == blocks * standard * bits.width
    # A lone scale may be the whole tensor's, unless there is just one block.
    is_by_block = scales.size > 1 or values.size == values.shape[-1]
    return bits._replace(is_packed=True) if is_packed and is_by_block else bits


def _checked(block: Sequence[int], shape: Shape) -> Shape:
    if len(block) > len(shape) or min(block, default=0) < 1:
        raise BadValueError(
            f"block {list(block)} does not fit values of shape {list(shape)};"
            " give a length of 1 or more for each of the last axes"
        )
    return (1,) * (len(shape) - len(block)) + tuple(block)


def _inferred(values: Source, grid: Shape, standard: int | None) -> Shape:
    shape = values.shape
    whole = tuple(max(length, 1) for length in shape)
    if math.prod(grid) == 1:
        return whole
    options: list[Shape] = []
    if len(grid) < len(shape):  # A scale for each channel, along the axes of those lengths.
        for axes in itertools.combinations(range(len(shape)), len(grid)):
            if tuple(shape[axis] for axis in axes) == grid:
                options.append(tuple(1 if axis in axes else n for axis, n in enumerate(whole)))
    elif len(grid) == len(shape):
        is_fp8 = (
            dtypes.info(values.dtype).bits == 8 and dtypes.info(values.dtype).format is not None
        )
        for known in filter(None, (standard, _FP8_BLOCK * is_fp8)):
            block = tuple(1 if n == count else known for n, count in zip(shape, grid, strict=True))
            if all(
                -(-n // step) == count for n, step, count in zip(shape, block, grid, strict=True)
            ):
                return block
        # Such a type of scale in another block is more likely to be in tiles, for a kernel.
        if standard and any(count not in (1, n) for n, count in zip(shape, grid, strict=True)):
            raise BadValueError(
                f"scales of shape {list(grid)} do not cover {standard} each of values of shape"
                f" {list(shape)}; if they are swizzled or padded, undo that, or else give block="
            )
        options = list(itertools.product(*map(_lengths, whole, grid)))
    if len(options) != 1:
        found = " or ".join(str(list(each)) for each in options[:3])
        fit = f"could cover blocks of {found}" if options else "fit no usual block"
        raise BadValueError(
            f"scales of shape {list(grid)} {fit}"
            f" in values of shape {list(shape)}; say which with block="
        )
    return options[0]


def _lengths(length: int, count: int) -> list[int]:
    """Blocks that cut an axis in `count`: evenly, or by a power of two with a partial last one."""
    if count in (0, 1, length):
        return [length // count] if count else []
    steps = {length // count, *(2**power for power in range(length.bit_length()))}
    return sorted(step for step in steps if step and -(-length // step) == count)
