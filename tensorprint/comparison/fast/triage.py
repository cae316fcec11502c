"""A first look at one block: its statistics, and which of its elements the rule must judge."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tensorprint import dtypes
from tensorprint.comparison.block_diff import BlockDiff
from tensorprint.comparison.comparators import Comparator
from tensorprint.comparison.fast.shortlist import shortlist
from tensorprint.comparison.norms import Norms, squares
from tensorprint.dtypes import Array
from tensorprint.nditer import Shape
from tensorprint.scratch import scratch
from tensorprint.sources.map_reduce import Block
from tensorprint.summary.statistics import PartialStats, block_statistics, patched


class Triage(NamedTuple):
    actual: PartialStats
    expected: PartialStats
    to_judge: Array | None  # offsets; None for all
    largest_errors: Mapping[str, Any] = {}  # of the elements that are not judged
    norms: Norms | None = None  # of the whole block; None if all that count are to be judged


def triage(
    judge: Comparator, block: Block, shape: Shape, values: list[Array], bad: Array
) -> Triage:
    """`bad` is filled in for the elements that need no judging."""
    wide_expected = dtypes.widen(values[1], "expected")
    expected = block_statistics(wide_expected, None, block, shape, effort="rough")
    is_alike = judge.passes_equal_values and values[0].dtype == values[1].dtype
    few = _few_differing(values[0], values[1], wide_expected, expected) if is_alike else None
    norms = None if few is None else _norms_but_for(few, values, wide_expected, expected)
    if few is not None:
        bad[...] = False
        actual = patched(expected, bad.size, wide_expected[few], dtypes.widen(values[0][few]))
        if actual is not None:
            return Triage(actual, expected, few, norms=norms)
    wide_actual = dtypes.widen(values[0], "actual")
    actual = block_statistics(wide_actual, None, block, shape, effort="rough")
    is_plain = actual.finite == expected.finite == bad.size and wide_actual.dtype == np.float32
    if few is None and is_alike and is_plain and judge.is_just_sure and judge.sure:
        quick = shortlist(values, wide_actual, wide_expected, judge.sure, bad)
        if quick is not None:
            return Triage(actual, expected, *quick)
    return Triage(actual, expected, few, norms=norms)


def triage_masked(
    block: Block, shape: Shape, values: list[Array], masks: list[Array], bad: Array
) -> Triage:
    """The same with masks. An element that is masked on one side alone is bad."""
    actual, expected = (
        block_statistics(dtypes.widen(stored), mask, block, shape, effort="rough")
        for stored, mask in zip(values, masks, strict=False)
    )
    np.not_equal(masks[0], masks[1], out=bad)
    return Triage(actual, expected, np.flatnonzero(~(masks[0] | masks[1])))


def _few_differing(
    actual: Array, expected: Array, wide: Array, found: PartialStats
) -> Array | None:
    """The offsets at which the bits differ or there is a NaN, or None if there are many."""
    if wide.dtype.kind not in "biufc" or actual.itemsize > 8:
        return None
    left, right = dtypes.codes(actual), dtypes.codes(expected)
    if left.size > 4096 and np.count_nonzero(left[::1021] != right[::1021]) * 1021 * 4 > left.size:
        return None
    differs = np.not_equal(left, right, out=scratch("flags", left.size, bool))
    if found.nans:
        differs |= np.isnan(wide)
    return np.flatnonzero(differs) if np.count_nonzero(differs) * 8 < differs.size else None


def _norms_but_for(few: Array, values: list[Array], wide: Array, found: PartialStats) -> Norms:
    """Of a block whose sides are the same but for a few elements."""
    differing = Norms.of_pair(BlockDiff(values[0][few], values[1][few])) if few.size else Norms()
    count, rest = wide.size - few.size, None
    if found.finite == wide.size:
        whole, removed = squares(wide), squares(wide[few])
        rest = whole - removed if 2 * removed <= whole else None  # Or the rest would cancel.
    if rest is None:
        same = np.delete(wide, few)
        same = same[np.isfinite(same)]
        count, rest = same.size, squares(same)
    return Norms.merged([differing, Norms(count, rest, rest, product=rest)])
