"""Mismatches that recur with a period, along an axis or in flat order."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

import numpy as np

from tensorprint.diagnosis.evidence import (
    FAIR_SAMPLE,
    FEWEST_MISMATCHES,
    SIGNIFICANT,
    Evidence,
)
from tensorprint.diagnosis.fitting import region, words
from tensorprint.diagnosis.fitting.region import Place
from tensorprint.diagnosis.sample import Sample, commonest
from tensorprint.dtypes import Array
from tensorprint.formatting import text

_USUAL_PERIODS = (*range(2, 65), *(2**n for n in range(7, 17)))  # Others come from the gaps.
_LAGS = 4  # A pattern of up to so many remainders shows its period in the gaps at some lag.
_FULLEST = 0.75  # of a period's remainders may be wrong: more is hardly a pattern
_RECURRENCES = 2.5  # of each remainder, on average


def candidates(evidence: Evidence, axes: Iterable[int | None]) -> Iterator[Place]:
    """None stands for flat order."""
    for axis in axes:
        length = evidence.size if axis is None else evidence.shape[axis]
        used = region.used_indices(_positions(evidence.wrong.thinned(FAIR_SAMPLE), axis))
        found = _period(used, length) if FEWEST_MISMATCHES <= used.size < length else None
        # In flat order, a period of one row is only a set of columns.
        if found and (axis is not None or found[0] != evidence.shape[evidence.long_axes[-1]]):
            yield _place(evidence, axis, *found)


def _positions(cloud: Sample, axis: int | None) -> Array:
    return cloud.flat if axis is None else cloud.coordinates[axis]


def _period(used: Array, length: int) -> tuple[int, Array] | None:
    """The period that describes the indices most briefly, and their remainders by it."""
    steps, span = np.diff(used), int(used[-1] - used[0])
    periods = {*_USUAL_PERIODS, int(np.gcd.reduce(steps))}
    periods |= {
        int(commonest(used[lag:] - used[:-lag])[0].real)
        for lag in range(1, min(used.size, _LAGS + 1))
    }
    best: tuple[int, Array] | None = None
    best_score = 0.0
    for period in sorted(n for n in periods if 2 <= n <= min(span / 2, _USUAL_PERIODS[-1])):
        remainders = np.flatnonzero(np.bincount(used % period))
        if remainders.size > _FULLEST * period or used.size < _RECURRENCES * remainders.size:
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
    noun = "element in flat order" if axis is None else words.noun(axis)
    if remainders.size == 1:
        cut = f"{remainders[0]}::{period}"
        expression = (
            f".ravel()[{cut}]" if axis is None else words.subscript({axis: cut}, len(shape))
        )
        description = f"every {words.ordinal(period)} {noun} {words.pasted(f'actual{expression}')}"
    else:
        is_run = remainders.size > 2 and remainders[-1] - remainders[0] == remainders.size - 1
        which = (
            f"{remainders[0]} to {remainders[-1]}" if is_run else text.listed(remainders.tolist())
        )
        description = f"each {noun} whose index modulo {period} is {which}"
    box = None if axis is None else region.box(evidence, skip=axis)

    def contains(cloud: Sample) -> Array:
        recurs = np.isin(_positions(cloud, axis) % period, remainders)
        return recurs if box is None else recurs & box.contains(cloud)

    freedom = (remainders.size + 1) * math.log(period) + (box.freedom if box else 0)
    facts = {"axis": axis, "period": period, "remainders": remainders.tolist()}
    if box is not None:
        description, facts = f"{description}, within {box.text}", {**facts, **box.facts}
    return Place("periodic", description, contains, freedom, facts)
