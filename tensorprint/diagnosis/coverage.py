"""Count the mismatches that each accepted cause explains, and those that are left over.

Detectors see only a sample of a large tensor's mismatches, and a sample misses a rare second fault.
So the parts of the tensor that have mismatches are read again if that is cheap, or if some mismatch
is known to be left over.

`everything` is the evidence of all the mismatches, before any was explained. A "cell" is one box of
the coarse grid in which the comparison counted the mismatches.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from tensorprint import nditer
from tensorprint.diagnosis.answers import Hypothesis
from tensorprint.diagnosis.evidence import Evidence
from tensorprint.diagnosis.findings import PLACE_KINDS, Cause, Leftover
from tensorprint.diagnosis.reader import OverBudgetError
from tensorprint.diagnosis.sample import Sample
from tensorprint.dtypes import Array
from tensorprint.nditer import Region

# Reading this many elements again takes a few milliseconds, and is done for every cause.
_ROUTINE_RECOUNT = 2**17
# When the sample already estimates the leftover, an exact count is worth about a tenth of a second.
_MAX_RECOUNT_OF_ESTIMATE = 2**22
_BATCH = 2**17  # elements that are tested at a time, which bounds the memory
_MAX_REGIONS = 256  # Beyond this, reading the one box around them all is quicker.
_SPOT_CHECKED_CELLS = 8  # A second fault that is rare enough to miss has few cells of its own.


class Accepted(NamedTuple):
    """A hypothesis that will be reported, and the evidence that it was found on."""

    hypothesis: Hypothesis
    evidence: Evidence


class _Counts(NamedTuple):
    """How the mismatches that were tested divide among the causes."""

    tested: int
    explained: tuple[int, ...]  # for each cause
    leftover: int
    worst_leftover: tuple[float, int] | None  # its error and its position


def count_causes(everything: Evidence, accepted: Sequence[Accepted]) -> tuple[Cause, ...]:
    """Return the accepted hypotheses as causes, each with its count of all the mismatches."""
    if not accepted:
        return ()
    hypotheses = [hypothesis for hypothesis, _ in accepted]
    masks = [_find_explained(everything, *pair) for pair in accepted]
    counts = _count(hypotheses, everything.failing, masks)
    spot_check = None
    if not everything.has_every_mismatch and all(h.can_test_any_element for h in hypotheses):
        with contextlib.suppress(OverBudgetError):  # Then the counts are reported as a sample's.
            counts, spot_check = _recount(everything, hypotheses, counts)
    causes = [
        _make_cause(everything, hypothesis, explained, counts)
        for hypothesis, explained in zip(hypotheses, counts.explained, strict=True)
    ]
    leftover = _make_leftover(everything, hypotheses, counts, spot_check)
    if leftover is not None:
        last = _indices_of_explanations(hypotheses)[-1]
        causes[last] = causes[last]._replace(leftover=leftover)
        for index in _indices_of_explanations(hypotheses):
            most = causes[index].mismatches - leftover.number
            if causes[index].is_sampled and causes[index].explained > most:
                causes[index] = causes[index]._replace(explained=most)
    return tuple(causes)


def _find_explained(everything: Evidence, hypothesis: Hypothesis, evidence: Evidence) -> Array:
    """Return a mask of `everything.failing` for a hypothesis that was found on a part of it."""
    if evidence is everything:
        return hypothesis.explained
    if hypothesis.can_test_any_element:
        return hypothesis.holds(everything.failing)
    positions = evidence.failing.positions[hypothesis.explained]
    return np.isin(everything.failing.positions, positions)


def _indices_of_explanations(hypotheses: Sequence[Hypothesis]) -> list[int]:
    """Return the indices of the hypotheses that say why elements differ, and not only where.

    If all of them say only where, return every index.
    """
    indices = [n for n, hypothesis in enumerate(hypotheses) if hypothesis.kind not in PLACE_KINDS]
    return indices or list(range(len(hypotheses)))


def _count(hypotheses: Sequence[Hypothesis], failing: Sample, masks: Sequence[Array]) -> _Counts:
    """Count the mismatches in `failing` that each hypothesis's mask covers, and the rest."""
    is_left = np.ones(failing.size, bool)
    for index in _indices_of_explanations(hypotheses):
        is_left &= ~masks[index]
    left = failing.select(is_left)
    worst = None
    if left.size:
        errors = np.where(np.isnan(left.errors), np.inf, left.errors)
        worst = (float(errors.max()), int(left.positions[errors.argmax()]))
    explained = tuple(int(np.count_nonzero(mask)) for mask in masks)
    return _Counts(failing.size, explained, left.size, worst)


def _recount(
    everything: Evidence, hypotheses: Sequence[Hypothesis], sampled: _Counts
) -> tuple[_Counts, _Counts | None]:
    """Return exact counts if they are worth their cost, and otherwise the sample's.

    The second result is the counts of a spot check of a few cells. It is None unless that check
    found unexplained mismatches and the full count then failed.
    """
    regions = _regions_with_mismatches(everything)
    size = sum(math.prod(nditer.region_shape(region)) for region in regions)
    spot_check = None
    if size > _ROUTINE_RECOUNT:
        if sampled.leftover and size > _MAX_RECOUNT_OF_ESTIMATE:
            return sampled, None
        if not sampled.leftover:
            spot_check = _count_in(everything, hypotheses, _regions_to_spot_check(everything))
            if not spot_check.leftover:
                return sampled, None
    try:
        exact = _count_in(everything, hypotheses, regions)
    except OverBudgetError:
        return sampled, spot_check
    return (exact, None) if exact.tested == everything.result.mismatches else (sampled, spot_check)


def _count_in(
    everything: Evidence, hypotheses: Sequence[Hypothesis], regions: Iterable[Region]
) -> _Counts:
    """Read some regions again, and count all the mismatches in them."""
    parts = []
    for batch in _batch_regions(regions):
        elements = everything.reader.sample_in(batch)
        failing = elements.select(everything.find_mismatches(elements))
        if failing.size:
            masks = [hypothesis.holds(failing) for hypothesis in hypotheses]
            parts.append(_count(hypotheses, failing, masks))
    worsts = [part.worst_leftover for part in parts if part.worst_leftover is not None]
    return _Counts(
        sum(part.tested for part in parts),
        tuple(sum(part.explained[n] for part in parts) for n in range(len(hypotheses))),
        sum(part.leftover for part in parts),
        max(worsts, key=lambda worst: worst[0], default=None),
    )


def _batch_regions(regions: Iterable[Region]) -> Iterator[list[Region]]:
    """Split large regions and group small ones, into batches of about `_BATCH` elements."""
    batch: list[Region] = []
    size = 0
    for region in regions:
        for piece in nditer.split_region(region, _BATCH):
            batch.append(piece)
            size += math.prod(nditer.region_shape(piece))
            if size >= _BATCH:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch


def _mismatches_by_cell(everything: Evidence) -> Array:
    """Return the exact count of mismatches in each cell of the grid, with the tensor's rank."""
    grid, counts = everything.result.grid, everything.result.counts
    assert grid is not None and counts is not None
    return counts.reshape(nditer.grid_shape(everything.shape, grid.cell))


def _regions_with_mismatches(everything: Evidence) -> list[Region]:
    """Return a few disjoint regions that together hold every mismatch."""
    has_mismatches = _mismatches_by_cell(everything) > 0
    boxes = list(itertools.islice(_cover_with_boxes(has_mismatches), _MAX_REGIONS + 1))
    if len(boxes) > _MAX_REGIONS:
        boxes = [nditer.full_region(has_mismatches.shape)]
    return [_region_of_cells(everything, box) for box in boxes]


def _regions_to_spot_check(everything: Evidence) -> list[Region]:
    """Return the cells where a rare second fault would show.

    These are the cells with the fewest mismatches, and those of the largest errors.
    """
    result, counts = everything.result, _mismatches_by_cell(everything)
    assert result.grid is not None
    occupied = np.flatnonzero(counts)
    emptiest = occupied[np.argsort(counts.ravel()[occupied], kind="stable")[:_SPOT_CHECKED_CELLS]]
    cells = {nditer.unravel(cell, counts.shape) for cell in emptiest.tolist()}
    for element in (result.worst, result.worst_finite):
        if element is not None:
            lengths = zip(element.index, result.grid.cell, strict=True)
            cells.add(tuple(index // length for index, length in lengths))
    boxes = [tuple(slice(index, index + 1) for index in cell) for cell in sorted(cells)]
    return [_region_of_cells(everything, box) for box in boxes]


def _cover_with_boxes(mask: Array) -> Iterator[Region]:
    """Yield disjoint boxes that cover exactly the true entries of an N-D mask."""
    if mask.all():
        yield nditer.full_region(mask.shape)
    elif mask.any():
        slices = mask.reshape(mask.shape[0], -1)
        changes = np.flatnonzero((slices[1:] != slices[:-1]).any(axis=1)) + 1
        for start, stop in itertools.pairwise([0, *changes.tolist(), mask.shape[0]]):
            for inner in _cover_with_boxes(mask[start]):
                yield (slice(start, stop), *inner)


def _region_of_cells(everything: Evidence, cells: Region) -> Region:
    """Return the elements of a box of grid cells that lie within the bounds of the mismatches."""
    assert everything.result.grid is not None and everything.bounds is not None
    axes = zip(cells, everything.result.grid.cell, *everything.bounds, strict=True)
    return tuple(
        slice(max(part.start * length, int(low)), min(part.stop * length, int(high) + 1))
        for part, length, low, high in axes
    )


def _make_cause(
    everything: Evidence, hypothesis: Hypothesis, explained: int, counts: _Counts
) -> Cause:
    """Return a hypothesis as a cause, with its count scaled from the tested mismatches to all."""
    total = everything.result.mismatches
    is_exact = counts.tested == total and hypothesis.is_fully_checked
    holds_for = None
    if hypothesis.is_universal and is_exact and everything.is_exhaustive:
        holds_for = explained + int(np.count_nonzero(hypothesis.holds(everything.passing)))
    return Cause(
        hypothesis.kind,
        hypothesis.explanation,
        everything.shape,
        explained=hypothesis.exact_count or round(explained * total / counts.tested),
        mismatches=total,
        is_sampled=not is_exact and hypothesis.exact_count is None,
        is_local=hypothesis.is_local,
        holds_for=holds_for,
    )


def _make_leftover(
    everything: Evidence,
    hypotheses: Sequence[Hypothesis],
    counts: _Counts,
    spot_check: _Counts | None,
) -> Leftover | None:
    """Return how many mismatches no cause explains, and the worst of them; None if none is seen."""
    total = everything.result.mismatches
    worst = (spot_check or counts).worst_leftover
    if worst is None:
        return None
    explanations = [hypotheses[index] for index in _indices_of_explanations(hypotheses)]
    accuracy: Literal["exact", "estimate", "at_least"]
    if counts.tested == total:
        number, accuracy = counts.leftover, "exact"
    elif len(explanations) == 1 and explanations[0].exact_count is not None:
        number, accuracy = total - explanations[0].exact_count, "exact"
    elif spot_check is not None:
        number, accuracy = spot_check.leftover, "at_least"
    else:
        number, accuracy = round(counts.leftover * total / counts.tested), "estimate"
    return Leftover(number, accuracy, nditer.unravel(worst[1], everything.shape))
