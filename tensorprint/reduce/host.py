"""`all_close`, `compare` and `stats` for a block in host memory, by the quickest correct path.

A block goes to the compiled core (`native`) if there is one, and otherwise to NumPy code
(`portable`). Whatever those cannot decide in float64 goes to the slow `exact` path. Use these under
`np.errstate(all="ignore")`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tensorprint import dtypes, nditer
from tensorprint.dtypes import Array
from tensorprint.reduce import exact, native, portable
from tensorprint.reduce.block_diff import BlockDiff
from tensorprint.reduce.blocks import Block
from tensorprint.reduce.exact import CustomRule
from tensorprint.reduce.figures import (
    ComparisonFigures,
    PairFigures,
    ValueFigures,
    to_diff_stats,
    to_stats,
)
from tensorprint.reduce.flatten import copy_array, flat_arrays
from tensorprint.reduce.results import DiffStats, PartialStats
from tensorprint.reduce.rule import (
    EXACT_INTEGER_LIMIT,
    NONFINITE_MISMATCH,
    ElementRule,
    fits_float64,
)
from tensorprint.scratch import scratch
from tensorprint.sources import map_reduce
from tensorprint.sources.base import split_mask


def all_close(block: Block, rule: ElementRule) -> bool:
    """Return whether every pair of a block passes. It stops at the first part that does not."""
    if _rule_for_float64(rule, block.arrays) is None:
        return _all_close_exactly(block, rule)
    for part in _split(block):
        actual, expected = flat_arrays(part)
        verdict = vectors_all_close(actual, expected, rule)
        if verdict is None:
            verdict = _all_close_exactly(part, rule)
        if not verdict:
            return False
    return True


def vectors_all_close(actual: Array, expected: Array, rule: ElementRule) -> bool | None:
    """`all_close` for contiguous vectors on which the rule `runs_in_float64`.

    Return None if only the exact path can tell.
    """
    if native.instruction_set:
        return native.all_close(actual, expected, rule)
    if _pass_as_identical(actual, expected, rule):
        return True
    left, right = _to_operand(actual), _to_operand(expected)
    if left is None or right is None:
        return None
    if left.values.dtype == right.values.dtype and portable.passes_float32_screen(
        np, left, right, rule
    ):
        return True
    return True if portable.all_close(np, left, right, rule) else None


def compare(block: Block, rule: ElementRule | CustomRule) -> tuple[DiffStats, Array]:
    """Return the statistics of a block's difference, and a mark for each element.

    A mark is 0 for a pass, 1 for a finite mismatch, and `NONFINITE_MISMATCH` for any other. The
    marks lie in a buffer that this thread's next call overwrites.
    """
    marks = scratch("marks", block.size, np.uint8).reshape(block.arrays[0].shape)
    element_rule = _rule_for_float64(rule, block.arrays)
    if element_rule is None:
        return _compare_exactly(block, rule, marks), marks
    results = []
    for part in _split(block):
        part_marks = marks if part is block else marks[part.region_within(block)]
        result = _compare_in_float64(part, element_rule, part_marks)
        results.append(result or _compare_exactly(part, rule, part_marks))
    return DiffStats.merge(results), marks


def find_mismatches(arrays: Sequence[Array], rule: ElementRule | CustomRule) -> Array:
    """Return a mask of the mismatches among arrays of one shape: actual, expected and operands."""
    shape = arrays[0].shape
    element_rule = _rule_for_float64(rule, arrays)
    if element_rule and native.instruction_set:
        marks = np.empty(shape, np.uint8)
        if native.compare(arrays[0].ravel(), arrays[1].ravel(), element_rule, marks):
            return marks.astype(bool)
    data, masks = zip(*map(split_mask, arrays), strict=True)
    actual, expected, *operands = (array.ravel() for array in data)
    with np.errstate(all="ignore"):
        verdict = exact.apply_rule(rule, BlockDiff(actual, expected, operands))
    is_mismatch = verdict.is_mismatch.reshape(shape)
    if masks[0] is None and masks[1] is None:
        return is_mismatch
    left, right = (np.False_ if mask is None else mask for mask in masks[:2])
    return np.where(left | right, left ^ right, is_mismatch)


def stats(block: Block, *, exact_total: bool = False) -> PartialStats:
    """Return the statistics of a block of one array. With `exact_total`, the sum is not rounded."""
    array = block.arrays[0]
    if exact_total or not _is_plain(array) or not fits_float64(array.dtype):
        return _stats_exactly(block, exact_total)
    return PartialStats.merge(
        [_stats_in_float64(part) or _stats_exactly(part, False) for part in _split(block)]
    )


def _is_plain(array: Array) -> bool:
    """Return whether an array is in native byte order and is no subclass, such as a masked one."""
    return type(array) is np.ndarray and array.dtype.isnative


def _rule_for_float64(
    rule: ElementRule | CustomRule, arrays: Sequence[Array]
) -> ElementRule | None:
    """Return the rule if the native and the portable path can apply it to these arrays."""
    actual, expected = arrays[:2]
    if isinstance(rule, ElementRule) and _is_plain(actual) and _is_plain(expected):
        return rule if rule.runs_in_float64(actual.dtype, expected.dtype) else None
    return None


def _split(block: Block) -> Iterable[Block]:
    """Split a block so that its copies or temporaries stay in the cache.

    The compiled core makes none for a contiguous block, so it takes that whole.
    """
    if not native.instruction_set:
        return _split_for_numpy(block)
    if block.size <= map_reduce.BLOCK_SIZE or block.is_contiguous:
        return [block]
    return block.split(map_reduce.BLOCK_SIZE)


def _split_for_numpy(block: Block) -> Iterable[Block]:
    return block.split(map_reduce.BLOCK_SIZE // 4)  # NumPy makes a dozen float64 temporaries.


def _pass_as_identical(actual: Array, expected: Array, rule: ElementRule) -> bool:
    """Return true if two vectors have the same bytes, and no NaN that the rule would fail."""
    if actual.dtype != expected.dtype:
        return False
    described = dtypes.info(actual.dtype)
    if described.kind == "text":
        return False
    word = np.uint8 if actual.nbytes % 8 else np.uint64
    if not np.array_equal(actual.view(word), expected.view(word)):
        return False
    if described.format is None or rule.kind == "bits" or rule.nan_equals != "nothing":
        return True
    return not np.isnan(dtypes.widen(actual, "actual")).any()


def _to_operand(stored: Array) -> portable.Operand | None:
    """Widen a vector to floats. Return None for integers whose differences float64 would round."""
    values, fmt = dtypes.widen(stored), dtypes.info(stored.dtype).format
    if fmt is None:
        values = values.astype(np.float64)
        if stored.itemsize == 8 and np.abs(values).max(initial=0) >= EXACT_INTEGER_LIMIT / 2:
            return None
    return portable.Operand(values, dtypes.codes(stored), fmt)


def _to_numbers(figures: Iterable[Any]) -> list[Any]:
    return [np.asarray(figure).item() for figure in figures]


def _compare_in_float64(block: Block, rule: ElementRule, marks: Array) -> DiffStats | None:
    """Compare a block and write its `marks`. Return None if only the exact path can do it."""
    actual, expected = flat_arrays(block)
    writes_in_place = block.is_row_major and marks.flags.c_contiguous
    flat_marks = marks.reshape(-1) if writes_in_place else scratch("flags", block.size, np.uint8)
    if native.instruction_set:
        figures = native.compare(actual, expected, rule, flat_marks)
    else:
        figures = _compare_with_numpy(actual, expected, rule, flat_marks)
    if figures is None:
        return None
    if figures.depend_on_order(block.size) and not block.is_row_major:
        return _compare_in_float64(block.in_row_major_order(), rule, marks)
    if not writes_in_place:
        copy_array(block.unflatten(flat_marks), marks)
    return to_diff_stats(figures, block, actual.dtype, expected.dtype, rule)


def _compare_with_numpy(
    actual: Array, expected: Array, rule: ElementRule, marks: Array
) -> ComparisonFigures | None:
    left, right = _to_operand(actual), _to_operand(expected)
    if left is None or right is None:
        return None
    figures, difference = portable.compare(np, left, right, rule)
    marks[...] = difference.is_finite_mismatch
    if figures.pair.nonfinite_mismatches:
        marks[difference.is_nonfinite_mismatch] = NONFINITE_MISMATCH
    return ComparisonFigures(
        ValueFigures._make(_to_numbers(figures.actual)),
        ValueFigures._make(_to_numbers(figures.expected)),
        PairFigures._make(_to_numbers(figures.pair)),
    )


def _stats_in_float64(block: Block) -> PartialStats | None:
    (values,) = flat_arrays(block)
    figures = None
    if native.instruction_set:
        figures = native.stats(values)
    elif operand := _to_operand(values):
        wide = operand.values.astype(np.float64, copy=False)
        figures = ValueFigures._make(_to_numbers(portable.stats(np, wide)))
    if figures is None:
        return None
    if (
        figures.finite < block.size and not block.is_row_major
    ):  # The first NaN depends on the order.
        return _stats_in_float64(block.in_row_major_order())
    return to_stats(figures, block, values.dtype)


def _all_close_exactly(block: Block, rule: ElementRule) -> bool:
    for part in _split_for_numpy(block):
        arrays = part.arrays
        if all(map(_is_plain, arrays)):
            arrays = flat_arrays(part)
            if _pass_as_identical(arrays[0], arrays[1], rule):
                continue
        if find_mismatches(arrays, rule).any():
            return False
    return True


def _compare_exactly(block: Block, rule: ElementRule | CustomRule, marks: Array) -> DiffStats:
    results = []
    for part in _split_for_numpy(block.in_row_major_order()):
        flat_marks = np.empty(part.size, np.uint8)
        result = exact.compare(part, rule, flat_marks)
        nditer.view_region(marks, part.region_within(block))[...] = part.unflatten(flat_marks)
        actual, expected = (stats(part._replace(arrays=[side])) for side in part.arrays[:2])
        results.append(dataclasses.replace(result, actual=actual, expected=expected))
    return DiffStats.merge(results)


def _stats_exactly(block: Block, exact_total: bool) -> PartialStats:
    parts = _split_for_numpy(block.in_row_major_order())
    return PartialStats.merge([exact.stats(part, exact_total=exact_total) for part in parts])
