"""The quick way to a pass. Each shortcut may only clear what the rule itself would clear.

Whatever a shortcut leaves in doubt goes to the rule, so the two can never disagree.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from tensorprint import dtypes, nditer
from tensorprint.comparison.criteria import Job, Judge
from tensorprint.comparison.pair import Pair
from tensorprint.comparison.rules import Bitwise
from tensorprint.dtypes import Array, DType
from tensorprint.nditer import Region
from tensorprint.scratch import scratch
from tensorprint.sources import passes
from tensorprint.sources.base import ArraySource

_MARGIN = 1 - 2.0**-20  # Covers the few roundings of working in float32.
_NEGLIGIBLE = 1e-30  # A smaller tolerance would lose the margin to underflow, so it counts as 0.
_SMALL = 2**12


def surely_passes(job: Job) -> bool:
    """Whether there is no mismatch at all. False may also mean that only measuring can tell."""
    rule, actual, expected = job.judge.rule, job.actual, job.expected
    tolerance = rule._sure_tolerance()
    if (
        job.shapes_differ
        or job.dtypes_differ
        or (tolerance is None and not isinstance(rule, Bitwise))
    ):
        return False
    if type(actual) is type(expected) is ArraySource and 0 < actual.array.size <= _SMALL:
        arrays = [actual.array.ravel(), expected.array.ravel()]
        if actual.mask is expected.mask is None and all(each.dtype.isnative for each in arrays):
            with np.errstate(all="ignore"):
                return _block_passes(job.judge, *arrays)
    regions = None if tolerance is None else actual.regions_in_doubt(expected, *tolerance)
    task = functools.partial(_task_passes, job.judge)
    return passes.run(
        [actual, expected], task, all, regions=regions, until=lambda passed: not passed
    )


def _task_passes(judge: Judge, region: Region, arrays: Sequence[Array]) -> bool:
    if any(type(each) is not np.ndarray for each in arrays):
        parts = nditer.row_major_blocks(arrays[0].shape, passes.BLOCK_SIZE)
        return not any(
            judge.mismatches([nditer.part_of(each, part) for each in arrays]).any()
            for part in parts
        )
    scale = 2 / max(each.itemsize or 1 for each in arrays)
    return all(
        _block_passes(judge, *flat)
        for _, flat in passes.flat_blocks(region, arrays, max(scale, 0.5))
    )


def _block_passes(judge: Judge, actual: Array, expected: Array) -> bool:
    left, right = dtypes.info(actual.dtype), dtypes.info(expected.dtype)
    tolerance, same_type = judge.rule._sure_tolerance(), actual.dtype == expected.dtype
    if same_type and (tolerance is None or left.format is None):
        if left.kind != "text" and _same_bytes(actual, expected):
            return True
    elif tolerance is not None and left.kind == right.kind == "float":
        if same_type and left.bits <= 16 and _codes_are_near(actual, expected, *tolerance):
            return True
        doubtful = _doubtful_floats(
            dtypes.widen(actual, "actual"), dtypes.widen(expected, "expected"), *tolerance
        )
        if doubtful is None:
            return True
        actual, expected = actual[doubtful], expected[doubtful]
    elif same_type and (actual == expected).all():
        return True
    return not judge(Pair(actual, expected, transient=True)).bad.any()


def _same_bytes(left: Array, right: Array) -> bool:
    word = np.uint8 if left.nbytes % 8 else np.uint64
    return bool((left.view(word) == right.view(word)).all())


def _doubtful_floats(actual: Array, expected: Array, rtol: float, atol: float) -> Array | None:
    """The positions that arithmetic in the values' own type cannot clear, or None if it clears all."""
    dtype = np.result_type(actual, expected)
    atol, rtol = (min(t * _MARGIN, 1e38) if t > _NEGLIGIBLE else 0.0 for t in (atol, rtol))
    error = np.subtract(actual, expected, out=scratch("error", actual.size, dtype))
    if np.maximum.reduce(error) <= atol and np.minimum.reduce(error) >= -atol:  # False with a NaN
        return None
    allowance = np.abs(expected, out=scratch("excess", actual.size, dtype))
    allowance *= rtol
    np.abs(error, out=error)
    error -= allowance
    # Strictly less, because a subnormal allowance may have been rounded up.
    if np.maximum.reduce(error) < atol:
        return None
    return np.flatnonzero(~(error < atol) & (actual != expected))


def _codes_are_near(actual: Array, expected: Array, rtol: float, atol: float) -> bool:
    """For narrow floats, without widening: k codes apart is within k * epsilon of the value."""
    layout = dtypes.info(actual.dtype).format
    assert layout is not None
    steps = int(min(rtol * _MARGIN, 0.5) / layout.epsilon)
    # Below the normal range the gap stops shrinking, and only atol can cover it.
    steps = min(steps, int(min(atol * _MARGIN / (layout.epsilon * layout.smallest_normal), 2**14)))
    if _same_bytes(actual[:256], expected[:256]) and _same_bytes(actual, expected):
        return _all_finite(actual)
    if not steps or layout.nan_codes != "signed":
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
    layout, finite = dtypes.info(dtype).format, np.isfinite(dtypes.code_values(dtype))
    last = int(np.flatnonzero(finite[: finite.size // 2])[-1])
    return last, last + finite.size // 2 if layout and layout.nan_codes == "signed" else None
