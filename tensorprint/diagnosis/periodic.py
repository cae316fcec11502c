"""Mismatches that recur with a period, along an axis or in flat order."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

import numpy as np

from tensorprint.diagnosis import region, words
from tensorprint.diagnosis.evidence import SIGNIFICANT, Cloud, Evidence, commonest
from tensorprint.diagnosis.region import Place
from tensorprint.dtypes import Array
from tensorprint.formatting import text

_SHORT_PERIODS = 64


def candidates(evidence: Evidence, axes: Iterable[int | None]) -> Iterator[Place]:
    """None stands for flat order."""
    for axis in axes:
        length = evidence.size if axis is None else evidence.shape[axis]
        used = region.used_indices(_positions(evidence.wrong.thinned(4096), axis))
        found = _period(used, length) if 3 <= used.size < length else None
        # In flat order, a period of one row is only a set of columns.
        if found and (axis is not None or found[0] != evidence.shape[evidence.long_axes[-1]]):
            yield _place(evidence, axis, *found)


def _positions(cloud: Cloud, axis: int | None) -> Array:
    return cloud.flat if axis is None else cloud.coordinates[axis]


def _period(used: Array, length: int) -> tuple[int, Array] | None:
    """The period that describes the indices most briefly, and their remainders by it."""
    steps, span = np.diff(used), int(used[-1] - used[0])
    periods = {
        *range(2, _SHORT_PERIODS + 1),
        *(2**n for n in range(7, 17)),
        int(np.gcd.reduce(steps)),
    }
    periods |= {
        int(commonest(used[lag:] - used[:-lag])[0].real) for lag in range(1, min(used.size, 5))
    }
    best: tuple[int, Array] | None = None
    best_score = 0.0
    for period in sorted(n for n in periods if 2 <= n <= min(span / 2, 2**16)):
        remainders = np.flatnonzero(np.bincount(used % period))
        if remainders.size > 0.75 * period or used.size < 2.5 * remainders.size:
            continue
        if best and not period % best[0] and remainders.size * best[0] == best[1].size * period:
            continue  # The same pattern, told at greater length.
        rarity = math.log(period / remainders.size)
        score = (used.size - remainders.size) * rarity - remainders.size
        # A short axis cannot give long odds, but a pattern with no exception still counts.
        is_complete = used.size == sum(len(range(n, length, period)) for n in remainders.tolist())
        score += SIGNIFICANT + 2 * remainders.size if is_complete else 0
        if score > max(SIGNIFICANT, best_score + 1):
            best, best_score = (period, remainders), score
    return best


def _place(evidence: Evidence, axis: int | None, period: int, remainders: Array) -> Place:
    shape = evidence.shape
    noun = "element in flat order" if axis is None else words.slice_noun(axis, shape)
    if remainders.size == 1:
        cut = f"{remainders[0]}::{period}"
        expression = (
            f".ravel()[{cut}]" if axis is None else words.subscript({axis: cut}, len(shape))
        )
        description = f"every {words.ordinal(period)} {noun} (actual{expression})"
    else:
        is_run = remainders.size > 2 and remainders[-1] - remainders[0] == remainders.size - 1
        which = (
            f"{remainders[0]} to {remainders[-1]}" if is_run else text.listed(remainders.tolist())
        )
        description = f"each {noun} whose index modulo {period} is {which}"
    box = None if axis is None else region.box(evidence, skip=axis)

    def contains(cloud: Cloud) -> Array:
        recurs = np.isin(_positions(cloud, axis) % period, remainders)
        return recurs if box is None else recurs & box.contains(cloud)

    freedom = (remainders.size + 1) * math.log(period) + (box.freedom if box else 0)
    advice = f"One lane, warp or tile edge in each {period}?" if remainders.size <= 4 else ""
    return Place(
        "periodic", description + (f", within {box.text}" if box else ""), contains, freedom, advice
    )
