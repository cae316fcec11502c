"""A first look at one block: its statistics, and which of its elements the rule must judge."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from tensorprint import dtypes
from tensorprint.comparison.rules import Rule, Tolerance
from tensorprint.comparison.shortlist import shortlist
from tensorprint.dtypes import Array
from tensorprint.nditer import Shape
from tensorprint.scratch import scratch
from tensorprint.sources.passes import Block
from tensorprint.summary.statistics import Statistics, block_statistics, patched


class Triage(NamedTuple):
    actual: Statistics
    expected: Statistics
    to_judge: Array | None  # offsets; None for all
    largest_errors: dict[str, Any] = {}  # noqa: RUF012  # of the elements that are not judged


def triage(rule: Rule, block: Block, shape: Shape, values: list[Array], bad: Array) -> Triage:
    """`bad` is filled in for the elements that need no judging."""
    wide_expected = dtypes.widen(values[1], "expected")
    expected = block_statistics(wide_expected, None, block, shape, rough=True)
    is_alike = rule._passes_equal_values and values[0].dtype == values[1].dtype
    few = _few_differing(values[0], values[1], wide_expected, expected) if is_alike else None
    if few is not None:
        bad[...] = False
        actual = patched(expected, bad.size, wide_expected[few], dtypes.widen(values[0][few]))
        if actual is not None:
            return Triage(actual, expected, few)
    wide_actual = dtypes.widen(values[0], "actual")
    actual = block_statistics(wide_actual, None, block, shape, rough=True)
    is_plain = actual.finite == expected.finite == bad.size and wide_actual.dtype == np.float32
    if few is None and is_alike and is_plain and type(rule) is Tolerance:
        quick = shortlist(values, wide_actual, wide_expected, rule, bad)
        if quick is not None:
            return Triage(actual, expected, quick.positions, quick.largest_errors)
    return Triage(actual, expected, few)


def triage_masked(
    block: Block, shape: Shape, values: list[Array], masks: list[Array], bad: Array
) -> Triage:
    """The same with masks. An element that is masked on one side alone is bad."""
    actual, expected = (
        block_statistics(dtypes.widen(stored), mask, block, shape, rough=True)
        for stored, mask in zip(values, masks, strict=False)
    )
    np.not_equal(masks[0], masks[1], out=bad)
    return Triage(actual, expected, np.flatnonzero(~(masks[0] | masks[1])))


def _few_differing(actual: Array, expected: Array, wide: Array, found: Statistics) -> Array | None:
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
