"""The quick way to a pass. Each shortcut may only clear what the rule itself would clear.

Whatever a shortcut leaves in doubt goes to the rule, so the two can never disagree.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorprint import dtypes, nditer
from tensorprint.comparison.block_diff import BlockDiff
from tensorprint.comparison.comparators import Comparator
from tensorprint.comparison.options import CompareOptions, TensorPair
from tensorprint.comparison.rules import default_tolerance
from tensorprint.comparison.tolerance import ToleranceFormula
from tensorprint.dtypes import Array, DType
from tensorprint.nditer import Region
from tensorprint.scratch import scratch
from tensorprint.sources import devices, map_reduce
from tensorprint.sources.base import ArraySource, Device

_MARGIN = 1 - 2.0**-20  # Covers the few roundings of working in float32.
_NEGLIGIBLE = 1e-30  # A smaller tolerance would lose the margin to underflow, so it counts as 0.
_LARGEST = 1e38  # within float32's range
_RATIO_ROUNDING = 2.0**-23  # at most, of a float32 quotient under 2
_SMALL = 2**12  # elements that are not worth planning a pass for
_GLANCE_STEP = 16381  # A prime, so that a glance meets every column.


def arrays_surely_pass(actual: object, expected: object, compare_options: CompareOptions) -> bool:
    """`surely_passes` for two small arrays of one kind, where preparing them would be most of the work."""
    if type(actual) is not np.ndarray or type(expected) is not np.ndarray:
        return False
    dtype = actual.dtype
    is_alike = dtype is expected.dtype and actual.shape == expected.shape
    if not (
        is_alike and 0 < actual.size <= _SMALL and dtype.char in "efd?bBhHiIlL" and dtype.isnative
    ):
        return False
    judge = (compare_options.rule or default_tolerance(dtype, dtype))._for_any_tensors(
        compare_options.equal_nan
    )
    return judge is not None and _block_passes(judge, actual.ravel(), expected.ravel())


def surely_passes(tensor_pair: TensorPair) -> bool:
    """Whether there is no mismatch at all. False may also mean that only measuring can tell."""
    judge, actual, expected = tensor_pair.judge, tensor_pair.actual, tensor_pair.expected
    can_screen = judge.sure is not None or judge.strictness == "bitwise"
    is_unlike = tensor_pair.shapes_differ or tensor_pair.dtypes_differ or tensor_pair.label_faults
    if is_unlike or judge.is_over_norm_limit or not can_screen:
        return False
    if type(actual) is type(expected) is ArraySource and 0 < actual.array.size <= _SMALL:
        arrays = [actual.array.ravel(), expected.array.ravel()]
        if actual.mask is expected.mask is None and all(each.dtype.isnative for each in arrays):
            with np.errstate(all="ignore"):
                return _block_passes(judge, *arrays)
    task, sources = functools.partial(_task_passes, judge), [actual, expected]
    if (device := devices.device_for(sources)) is None:
        return map_reduce.run(sources, task, all, until=operator.not_)
    # A block in doubt is not fetched if the measuring pass can settle it where it is.
    from tensorprint.comparison.on_device import device_to_measure_on

    doubtful = False if device_to_measure_on(sources, judge) else None
    screen = functools.partial(_clears_on_device, device, judge)
    return map_reduce.on_device(
        device,
        sources,
        screen,
        lambda _, found: bool(found[0]) or doubtful,
        task,
        all,
        until=operator.not_,
    )


def _clears_on_device(
    device: Device, judge: Comparator, region: Region, blocks: list[devices.DeviceBlock]
) -> list[Any]:
    xp, (left, right) = device.xp, blocks
    if judge.sure is None or (
        left.type == right.type and left.type.format is None and judge.sure[:2] == (0, 0)
    ):
        return [xp.all(left.codes == right.codes) & (left.type == right.type)]
    a, e = left.real(), right.real()
    # Where it is float64, that is the rule's own arithmetic, and needs no margin.
    is_exact = device.has_float64 and all(
        each.type.format or each.type.bits < 64 for each in blocks
    )
    allowed = judge.sure.narrowed(
        *((1, 0, _LARGEST) if is_exact else (_MARGIN, _NEGLIGIBLE, _LARGEST))
    ).at(xp.abs(e))
    error = xp.abs(a - e)
    is_near = (error <= allowed if is_exact else error < allowed) & (error < math.inf)
    return [xp.all(is_near | (a == e) | judge.accepts_nan(xp.isnan(a), xp.isnan(e)))]


def _task_passes(judge: Comparator, region: Region, arrays: Sequence[Array]) -> bool:
    if any(type(each) is not np.ndarray for each in arrays):
        parts = nditer.row_major_blocks(arrays[0].shape, map_reduce.BLOCK_SIZE)
        return not any(
            judge.mismatches([nditer.part_of(each, part) for each in arrays]).any()
            for part in parts
        )
    # Where the orders differ, the blocks are tiles, which must fit the cache to be transposed.
    is_tiled = len({nditer.memory_order(each.strides) for each in arrays}) > 1
    scale = (4 if is_tiled else 16) / max(2, *(each.itemsize for each in arrays))
    return all(
        _block_passes(judge, *flat) for _, flat in map_reduce.flat_blocks(region, arrays, scale)
    )


def _block_passes(judge: Comparator, actual: Array, expected: Array) -> bool:
    left, right = dtypes.info(actual.dtype), dtypes.info(expected.dtype)
    tolerance, same_type = judge.sure and _narrowed(judge.sure), actual.dtype == expected.dtype
    are_floats = tolerance is not None and left.kind == right.kind == "float"
    if same_type and (tolerance is None or left.format is None):
        if left.kind != "text" and _same_bytes(actual, expected):
            return True
    elif tolerance is not None and are_floats:
        if min(left.bits, right.bits) > 16 and _extremes_are_near(actual, expected, tolerance):
            return True
        if same_type and left.bits <= 16 and _codes_are_near(actual, expected, tolerance):
            return True
    elif same_type and (actual == expected).all():
        return True
    step = max(map_reduce.BLOCK_SIZE // 2, 1)  # What follows takes several wide buffers.
    for start in range(0, actual.size, step):
        a, e = actual[start : start + step], expected[start : start + step]
        if tolerance is not None and are_floats:
            wide = dtypes.widen(a, "actual"), dtypes.widen(e, "expected")
            if min(left.bits, right.bits) <= 16 and _extremes_are_near(*wide, tolerance):
                continue
            doubtful = _doubtful(*wide, tolerance)
            a, e = a[doubtful], e[doubtful]
        if a.size and judge(BlockDiff(a, e, transient=True)).bad.any():
            return False
    return True


@functools.lru_cache(64)
def _narrowed(allowance: ToleranceFormula) -> ToleranceFormula:
    return allowance.narrowed(_MARGIN, _NEGLIGIBLE, _LARGEST)


def _same_bytes(left: Array, right: Array) -> bool:
    word = np.uint8 if left.nbytes % 8 else np.uint64
    return bool((left.view(word) == right.view(word)).all())


def _extremes_are_near(actual: Array, expected: Array, tolerance: ToleranceFormula) -> bool:
    """Whether atol alone clears them all, or rtol alone. A NaN makes each test false."""
    (rtol, atol, _), found = tolerance, None
    if actual.size > _SMALL:
        found = scratch("error", actual.size, np.result_type(actual, expected))
        inspect_tensor = slice(None, None, _GLANCE_STEP)  # so as not to try in vain
        if not _extremes_are_near(actual[inspect_tensor], expected[inspect_tensor], tolerance):
            return False
        atol = (
            atol if np.abs(actual[inspect_tensor] - expected[inspect_tensor]).max() <= atol else -1
        )
    if atol >= 0:
        found = np.subtract(actual, expected, out=found)
        if -atol <= np.minimum.reduce(found) and np.maximum.reduce(found) <= atol:
            return True
    if (spread := min(rtol, 0.5) - _RATIO_ROUNDING) <= 0:
        return False
    found = np.divide(actual, expected, out=found)
    return 1 - spread <= float(np.minimum.reduce(found)) and float(found.max()) <= 1 + spread


def _doubtful(actual: Array, expected: Array, tolerance: ToleranceFormula) -> Array:
    """The positions that arithmetic in the values' own type cannot clear."""
    dtype = np.result_type(actual, expected)
    error = np.subtract(actual, expected, out=scratch("error", actual.size, dtype))
    allowed = tolerance.at(np.abs(expected, out=scratch("excess", actual.size, dtype)))
    np.abs(error, out=error)
    # Strictly less, because a subnormal allowance may have been rounded up.
    clear = np.less(error, allowed, out=scratch("flags", actual.size, bool))
    return np.zeros(0, np.intp) if clear.all() else np.flatnonzero(~clear & (actual != expected))


def _codes_are_near(actual: Array, expected: Array, tolerance: ToleranceFormula) -> bool:
    """For narrow floats, without widening: k codes apart is within k * epsilon of the value."""
    fmt = dtypes.info(actual.dtype).format
    assert fmt is not None
    steps = int(min(tolerance.rtol, 0.5) / fmt.epsilon)
    # Below the normal range the gap stops shrinking, and only atol can cover it.
    steps = min(steps, int(min(tolerance.atol / (fmt.epsilon * fmt.smallest_normal), 2**14)))
    if _same_bytes(actual[:256], expected[:256]) and _same_bytes(actual, expected):
        return _all_finite(actual)
    if not steps or fmt.nan_codes != "signed":
        return False
    signed = np.dtype(f"i{actual.itemsize}")
    apart = scratch("error", actual.size, signed)
    np.subtract(actual.view(signed), expected.view(signed), out=apart)
    if apart.max() > steps or apart.min() < -steps:
        return False
    # Codes also lie near each other across the wrap from the largest value to the other zero.
    return all(_all_finite(side, spare=steps) for side in (actual, expected))


def _all_finite(values: Array, spare: int = 0) -> bool:
    """Whether all codes are finite, and `spare` or more below the top of their sign's range."""
    positive, negative = _finite_code_limits(values.dtype)
    codes, half = dtypes.codes(values), 256**values.itemsize // 2
    if negative is None:
        return bool(np.isfinite(dtypes.widen(values)).all())
    top_positive = int(codes.view(f"i{values.itemsize}").max())
    return top_positive <= min(positive, half - 1 - spare) and int(codes.max()) <= min(
        negative, 2 * half - 1 - spare
    )


@functools.cache
def _finite_code_limits(dtype: DType) -> tuple[int, int | None]:
    """The last finite code of each sign, where the codes that are not finite follow it."""
    fmt, finite = dtypes.info(dtype).format, np.isfinite(dtypes.code_values(dtype))
    last = int(np.flatnonzero(finite[: finite.size // 2])[-1])
    return last, last + finite.size // 2 if fmt and fmt.nan_codes == "signed" else None
