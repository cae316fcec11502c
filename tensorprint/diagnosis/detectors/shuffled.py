"""The same values in another order, whatever the order, and the block within which they moved."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorprint import dtypes, nditer
from tensorprint.diagnosis.answers import (
    BY_CHANCE,
    REFUTED,
    TOO_COSTLY,
    Answer,
    Hypothesis,
    refuted_if,
)
from tensorprint.diagnosis.evidence import (
    SIGNIFICANT,
    Evidence,
)
from tensorprint.diagnosis.fitting import words
from tensorprint.diagnosis.fitting.index_maps import divisors
from tensorprint.diagnosis.fitting.moves import (
    could_be_moved,
)
from tensorprint.diagnosis.reader import OverBudgetError
from tensorprint.diagnosis.sample import middle, numbers
from tensorprint.dtypes import Array
from tensorprint.nditer import Region, Shape
from tensorprint.sources import map_reduce

_SORTED_SIZE = 2**19  # elements that are sorted at once; larger tensors are hashed
_NEARER_THAN_CHANCE = 5  # Two samples of one distribution also sort to nearly the same values.
_FAR = 8  # Noise, too, sorts away: so errors must be over 1/8 of the values' own spread.
_FEWEST_ESTIMATED = 32  # values, to estimate those two from
_ALL_BUT_EXACT = 1e-3  # of the errors: with fewer values, the sorted ones must be this near
_SAMPLED_BLOCKS = 4
_MIXER = 0x9E3779B97F4A7C15 - 2**64  # odd, and with no pattern in its bits


def detect(evidence: Evidence) -> Answer:
    is_held = evidence.size <= _SORTED_SIZE
    if not could_be_moved(evidence):
        return _by_figures(evidence)
    is_same = (
        _sorts_alike(evidence, nditer.whole(evidence.shape)) if is_held else _hashes_alike(evidence)
    )
    if is_held and is_same is False:
        return REFUTED
    if (is_held and not is_same) or not _is_telling(evidence):
        return BY_CHANCE
    extent = _extent(evidence)
    if not is_same and extent == evidence.shape:
        return TOO_COSTLY
    return Hypothesis(
        "reordered",
        "actual holds expected's values in another order" + words.within(extent, evidence.shape),
        lambda cloud: np.ones(cloud.size, bool),
        np.ones(evidence.wrong.size, bool),
        {"extent": extent},
    )


def _by_figures(evidence: Evidence) -> Answer:
    """The figures differ by some percent, which a loose rule may still allow."""
    if evidence.is_exhaustive:
        return refuted_if(_sorts_alike(evidence, nditer.whole(evidence.shape)) is False)
    sides = evidence.outcome.actual, evidence.outcome.expected
    if evidence.judge.operands or evidence.is_complex or None in (sides[0].min, sides[1].min):
        return TOO_COSTLY
    ends = [np.array([side.min, side.max]) for side in sides]
    return REFUTED if evidence.judge.mismatches(ends).any() else TOO_COSTLY


def _sorts_alike(evidence: Evidence, region: Region) -> bool | None:
    """Whether a block holds the same values on both sides; None if chance could make it seem so."""
    stored = [evidence.reader.read(n, region).ravel() for n in range(len(evidence.reader.sources))]
    differs = stored[0] != stored[1]
    a, e = (dtypes.widen(side[differs]) for side in stored[:2])
    ordered = [np.sort(a), np.sort(e)]
    if np.array_equal(ordered[0], ordered[1], equal_nan=True):
        return True
    if evidence.judge.mismatches([*ordered, *(each[differs] for each in stored[2:])]).any():
        return False
    finite = np.isfinite(ordered[0] - ordered[1])
    residual, error = np.abs(numbers(ordered[0]) - ordered[1])[finite].mean(), middle(np.abs(a - e))
    e = numbers(e[np.isfinite(e)])
    if e.size < _FEWEST_ESTIMATED:
        return bool(residual < _ALL_BUT_EXACT * error) or None
    halves = np.sort(np.random.default_rng(0).permutation(e)[e.size % 2 :].reshape(2, -1))
    chance, spread = np.abs(halves[0] - halves[1]).mean(), middle(np.abs(e - e.mean()))
    return bool(residual * _NEARER_THAN_CHANCE < chance and error * _FAR > spread) or None


def _hashes_alike(evidence: Evidence) -> bool:
    if evidence.is_complex or evidence.types[0] != evidence.types[1] or evidence.types[0].bits > 64:
        return False
    evidence.reader.charge(evidence.size)
    sides = evidence.reader.sources[:2]
    return not map_reduce.reduced(sides, _hashes, _difference, lambda parts: sum(parts)) % 2**64


def _hashes(xp: Any, region: Region, arrays: Sequence[Any]) -> list[Any]:
    """Sums of scrambled bits, which no order changes and any other change does."""
    totals = []
    for side in arrays:
        is_float = xp.isdtype(side.dtype, "real floating")
        mixed = xp.astype(
            side.view(getattr(xp, f"int{xp.finfo(side.dtype).bits}")) if is_float else side,
            xp.int64,
        )
        for _ in range(2):
            mixed *= _MIXER
            mixed ^= mixed >> 32
        totals.append(xp.sum(mixed))
    return totals


def _difference(region: Region, totals: Sequence[Array]) -> int:
    return int(totals[0]) - int(totals[1])


def _is_telling(evidence: Evidence) -> bool:
    """Two masks often have as many ones by chance; many distinct values never have the same counts."""
    counts = (
        np.unique(evidence.wrong.a, return_counts=True)[1] * evidence.total / evidence.wrong.size
    )
    odds = np.log(4 * np.pi * counts[1:]).sum() / 2 + evidence.surprise(counts.size)
    return evidence.is_small_and_distinct or bool(odds >= SIGNIFICANT)


def _extent(evidence: Evidence) -> Shape:
    """The least block that no value leaves, narrowed one axis at a time."""
    extent, some = list(evidence.shape), evidence.wrong.thinned(_SAMPLED_BLOCKS)

    def holds(block: Shape) -> bool:
        for flat in some.flat.tolist():
            corner = zip(nditer.unravel(flat, evidence.shape), block, evidence.shape, strict=True)
            region = tuple(slice(i - i % n, min(i - i % n + n, end)) for i, n, end in corner)
            if not _sorts_alike(evidence, region):
                return False
        return not evidence.is_exhaustive or _all_blocks_alike(evidence, block)

    with contextlib.suppress(OverBudgetError):  # A wider extent is still true.
        for axis in evidence.long_axes:
            length = evidence.shape[axis]
            powers = (2**n for n in range((length - 1).bit_length()))
            for size in sorted({*divisors(length)[:-1], *powers}):
                block = (*extent[:axis], size, *extent[axis + 1 :])
                if 1 < math.prod(block) <= _SORTED_SIZE and holds(block):
                    extent[axis] = size
                    break
    return tuple(extent)


def _all_blocks_alike(evidence: Evidence, block: Shape) -> bool:
    known = evidence.known
    cells = [along // n for along, n in zip(known.coordinates, block, strict=True)]
    blocks = nditer.ravel_all(cells, evidence.shape)
    actual, expected, *operands = known.points.values
    left, right = (np.lexsort((side, blocks)) for side in (known.a, known.e))
    return not evidence.judge.mismatches([actual[left], expected[right], *operands]).any()
