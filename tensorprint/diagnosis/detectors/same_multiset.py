"""Detect the same values in any other order, and find the block within which they moved."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorprint import dtypes, nditer
from tensorprint.diagnosis.answers import REFUTED, Answer, Hypothesis, Untested, refuted_if
from tensorprint.diagnosis.evidence import RESEMBLES_RATIO, Evidence
from tensorprint.diagnosis.explanations.moves import Shuffle
from tensorprint.diagnosis.fitting.index_maps import list_divisors
from tensorprint.diagnosis.preconditions import figures_are_alike, figures_are_identical
from tensorprint.diagnosis.reader import OverBudgetError
from tensorprint.diagnosis.sample import median, to_double
from tensorprint.diagnosis.thresholds import MIN_LOG_ODDS
from tensorprint.dtypes import Array
from tensorprint.nditer import Region, Shape
from tensorprint.sources import map_reduce

_MAX_SORTED = 2**19  # A larger tensor is hashed, and not sorted.
_MAX_SORTED_TO_REFUTE = 2**14  # Sorting more is not worth its time if it can find no cause.
# Two samples of one distribution also sort to nearly the same values. The sorted sides must be this
# many times nearer to each other than two halves of expected are.
_NEARER_THAN_CHANCE = 5
# The errors must exceed this share of the values' spread. Smaller ones could be noise, which
# sorting reduces too.
_MIN_ERROR_SHARE = 1 / 8
_MIN_VALUES_FOR_ESTIMATE = 32  # The two tests above need at least this many values.
_NEARLY_EXACT = 1e-3  # With fewer values, sorting must shrink the errors to this share of them.
_SAMPLED_BLOCKS = 4
_HASH_MULTIPLIER = 0x9E3779B97F4A7C15 - 2**64  # odd, and with no pattern in its bits


def detect(evidence: Evidence) -> Answer:
    """Test whether sorting makes the two sides equal, in the whole tensor or in each block."""
    if not figures_are_alike(evidence):
        return _try_to_refute(evidence)
    if evidence.size > _MAX_SORTED_TO_REFUTE and not _failing_values_are_kept(evidence):
        return Untested.SKIPPED
    if evidence.size <= _MAX_SORTED:
        is_same = _sort_and_compare(evidence, nditer.full_region(evidence.shape))
        if not is_same:
            return refuted_if(is_same is False)
    else:
        is_same = _hash_and_compare(evidence)
    if not _is_beyond_chance(evidence):
        return Untested.INCONCLUSIVE
    block = _find_smallest_block(evidence)
    if not is_same and block == evidence.shape:
        return Untested.TOO_COSTLY  # Noise would change the hash too.
    return Hypothesis(
        "reordered",
        Shuffle(block),
        lambda sample: np.ones(sample.size, bool),
        np.ones(evidence.failing.size, bool),
        # Equal hashes or sorted values vouch for every element. A few sampled blocks do not.
        exact_count=round(evidence.mismatch_count) if is_same and evidence.bounds else None,
        is_fully_checked=bool(is_same),
        can_test_any_element=False,
    )


def _try_to_refute(evidence: Evidence) -> Answer:
    """Try to rule out a reordering, for sides whose extremes, norms or sums differ noticeably.

    That difference alone does not rule it out, since a loose tolerance may allow it.
    """
    if evidence.size <= _MAX_SORTED_TO_REFUTE:
        return refuted_if(_sort_and_compare(evidence, nditer.full_region(evidence.shape)) is False)
    sides = evidence.result.actual, evidence.result.expected
    if not _can_compare_extremes(evidence) or None in (sides[0].min, sides[1].min):
        return Untested.SKIPPED
    extremes = [np.array([side.min, side.max]) for side in sides]
    return REFUTED if evidence.comparator.mismatches(extremes).any() else Untested.SKIPPED


def _failing_values_are_kept(evidence: Evidence) -> bool:
    """Return whether sorting only the mismatches removes most of their error.

    If just a sample of the mismatches is known, this cannot be tested, and the result is True.
    """
    if not evidence.has_every_mismatch:
        return True
    failing = evidence.failing.finite()
    residual = median(np.abs(np.sort(failing.actual) - np.sort(failing.expected)))
    return not residual * RESEMBLES_RATIO > median(failing.errors)


def _sort_and_compare(evidence: Evidence, region: Region) -> bool | None:
    """Return whether a region has the same values on both sides; None if chance could explain it."""
    stored = [evidence.reader.read(side, [region]) for side in range(len(evidence.reader.sources))]
    if _extremes_differ(evidence, stored):
        return False
    differs = stored[0] != stored[1]
    actual, expected = (dtypes.widen(values[differs]) for values in stored[:2])
    sorted_actual, sorted_expected = np.sort(actual), np.sort(expected)
    if np.array_equal(sorted_actual, sorted_expected, equal_nan=True):
        return True
    operands = [values[differs] for values in stored[2:]]
    if evidence.comparator.mismatches([sorted_actual, sorted_expected, *operands]).any():
        return False

    # The sorted sides pass the rule, but are not identical.
    residuals = np.abs(to_double(sorted_actual) - sorted_expected)
    residual = residuals[np.isfinite(residuals)].mean()
    error = median(np.abs(to_double(actual) - expected))
    values = to_double(expected[np.isfinite(expected)])
    if values.size < _MIN_VALUES_FOR_ESTIMATE:
        return True if residual < _NEARLY_EXACT * error else None
    shuffled = np.random.default_rng(0).permutation(values)[values.size % 2 :]
    halves = np.sort(shuffled.reshape(2, -1))
    by_chance = np.abs(halves[0] - halves[1]).mean()
    spread = median(np.abs(values - values.mean()))
    is_convincing = residual * _NEARER_THAN_CHANCE < by_chance and error > _MIN_ERROR_SHARE * spread
    return True if is_convincing else None


def _can_compare_extremes(evidence: Evidence) -> bool:
    """Return whether the values have an order, and the rule judges them wherever they lie."""
    return not (evidence.comparator.operands or evidence.is_complex)


def _extremes_differ(evidence: Evidence, stored: Sequence[Array]) -> bool:
    """Return whether the two sides' minima or maxima fail the rule, which is quicker than a sort."""
    if not _can_compare_extremes(evidence) or not stored[0].size:
        return False
    extremes = [np.array([values.min(), values.max()]) for values in map(dtypes.widen, stored)]
    has_nan = any((pair != pair).any() for pair in extremes)
    return not has_nan and bool(evidence.comparator.mismatches(extremes).any())


def _hash_and_compare(evidence: Evidence) -> bool:
    """Return whether both sides hold exactly the same values, by one pass over the tensors."""
    actual_type, expected_type = evidence.types
    if evidence.is_complex or actual_type != expected_type or actual_type.bits > 64:
        return False
    if not figures_are_identical(evidence):
        return False
    evidence.reader.charge(evidence.size)
    sources = evidence.reader.sources[:2]
    difference = map_reduce.run_reduction(
        sources, _hash_blocks, _subtract_hashes, lambda parts: sum(parts)
    )
    return difference % 2**64 == 0


def _hash_blocks(xp: Any, region: Region, blocks: Sequence[Any]) -> list[Any]:
    """Return a hash of each block's values that does not depend on their order."""
    sums = []
    for block in blocks:
        if xp.isdtype(block.dtype, "real floating"):
            block = block.view(getattr(xp, f"int{xp.finfo(block.dtype).bits}"))
        scrambled = xp.astype(block, xp.int64)
        for _ in range(2):
            scrambled *= _HASH_MULTIPLIER
            scrambled ^= scrambled >> 32
        sums.append(xp.sum(scrambled))
    return sums


def _subtract_hashes(region: Region, sums: Sequence[Array]) -> int:
    return int(sums[0]) - int(sums[1])


def _is_beyond_chance(evidence: Evidence) -> bool:
    """Return whether unrelated tensors would hardly ever hold each value equally often.

    Two masks often have the same number of ones by chance. Many distinct values never do.
    """
    if evidence.is_small_and_distinct:
        return True
    _, sampled_counts = np.unique(evidence.failing.actual, return_counts=True)
    counts = sampled_counts * evidence.mismatch_count / evidence.failing.size
    # Two Poisson counts with mean n are equal with probability 1 / sqrt(4 pi n). One count is left
    # out, since it follows from the others and the total.
    log_odds = np.log(4 * np.pi * counts[1:]).sum() / 2
    return bool(log_odds + evidence.log_odds_of_matches(counts.size) >= MIN_LOG_ODDS)


def _find_smallest_block(evidence: Evidence) -> Shape:
    """Return the smallest tile shape such that values only move within their own tile.

    The search narrows one axis at a time.
    """
    block = evidence.shape
    with contextlib.suppress(OverBudgetError):  # A larger block is still true.
        for axis in evidence.long_axes:
            length = evidence.shape[axis]
            powers_of_two = (2**n for n in range((length - 1).bit_length()))
            for side in sorted({*list_divisors(length)[:-1], *powers_of_two}):
                narrower = (*block[:axis], side, *block[axis + 1 :])
                if 1 < math.prod(narrower) <= _MAX_SORTED and _keeps_values(evidence, narrower):
                    block = narrower
                    break
    return block


def _keeps_values(evidence: Evidence, block: Shape) -> bool:
    """Return whether blocks of this shape hold the same values on both sides."""
    for position in evidence.failing.thin(_SAMPLED_BLOCKS).positions.tolist():
        axes = zip(nditer.unravel(position, evidence.shape), block, evidence.shape, strict=True)
        region = tuple(
            slice(index - index % side, min(index - index % side + side, length))
            for index, side, length in axes
        )
        if not _sort_and_compare(evidence, region):
            return False
    if not evidence.is_exhaustive:
        return True
    known = evidence.known
    cells = [index // side for index, side in zip(known.coordinates, block, strict=True)]
    block_numbers = nditer.ravel_all(cells, evidence.shape)
    actual, expected, *operands = known.stored
    actual = actual[np.lexsort((known.actual, block_numbers))]
    expected = expected[np.lexsort((known.expected, block_numbers))]
    return not evidence.comparator.mismatches([actual, expected, *operands]).any()
