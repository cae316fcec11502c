"""Detect whole slices of an axis, such as rows or heads, that are in the wrong places."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from tensorprint import nditer
from tensorprint.diagnosis.answers import REFUTED, Answer, Hypothesis, Untested, combine_answers
from tensorprint.diagnosis.evidence import Evidence
from tensorprint.diagnosis.explanations.moves import (
    GroupReversal,
    Interleaving,
    SliceOrder,
    Transpose,
)
from tensorprint.diagnosis.fitting.index_maps import (
    NO_ORIGIN,
    map_flip,
    map_slices,
    map_transpose,
    split_axis,
)
from tensorprint.diagnosis.fitting.moves import Guess, choose_move
from tensorprint.diagnosis.reader import ACTUAL, EXPECTED
from tensorprint.diagnosis.sample import share, spread_indices, to_double
from tensorprint.diagnosis.thresholds import MAX_AXES, MIN_MISMATCHES, MOST, SMALL_SAMPLE
from tensorprint.dtypes import Array
from tensorprint.nditer import Shape

_GROUP_SIZES = (2, 4, 8, 16)  # the usual numbers of lanes in a vector
_MAX_PARTS = 64
_MAX_AXIS_LENGTH = 2**15  # An arbitrary order is looked for only on axes up to this length.
_MAX_DISTANCES = 2**21  # between pairs of slices, which take 16 MB
# A slice is recognised by a few of its elements, and by fewer if there are many slices to read.
_SHORT_AXIS = 512
_ELEMENTS_ON_SHORT_AXIS = 48
_ELEMENTS_ON_LONG_AXIS = 12
_MAX_DISTINCT_IF_COPIED = 0.75  # If the moved slices have fewer distinct origins, they are copies.
_MAX_RECORDED = 256  # The explanation keeps this many of the moved slices.


def detect_named(evidence: Evidence) -> Answer:
    """Test two common reorderings of each axis: reversed groups, and interleaved parts."""
    guesses: list[Guess] = []
    for axis in _list_axes(evidence):
        guesses += _guess_group_reversals(evidence.shape, axis)
        guesses += _guess_interleavings(evidence.shape, axis)
    return choose_move(evidence, guesses)


def detect_any(evidence: Evidence) -> Answer:
    """Test for an arbitrary order of an axis, by matching each failing slice to one of expected."""
    answer: Answer = REFUTED
    for axis in _list_axes(evidence):
        if isinstance(answer, Hypothesis) and not answer.is_local:
            break
        if evidence.shape[axis] > _MAX_AXIS_LENGTH:
            answer = combine_answers(answer, Untested.TOO_COSTLY)
        elif (guess := _match_slices(evidence, axis)) is not None:
            answer = combine_answers(choose_move(evidence, [guess]), answer)
    return answer


def _list_axes(evidence: Evidence) -> list[int]:
    """Return the axes to search. The only other order of two slices is a flip."""
    return [axis for axis in evidence.long_axes[-MAX_AXES:] if evidence.shape[axis] > 2]


def _guess_group_reversals(shape: Shape, axis: int) -> Iterator[Guess]:
    for group_size in _GROUP_SIZES:
        if shape[axis] % group_size == 0 and group_size < shape[axis]:
            view = split_axis(shape, axis, shape[axis] // group_size)
            yield Guess("reordered", GroupReversal(axis, group_size), map_flip(view, [2]))


def _guess_interleavings(shape: Shape, axis: int) -> Iterator[Guess]:
    length = shape[axis]
    few = [parts for parts in range(2, min(length // 2, _MAX_PARTS) + 1) if length % parts == 0]
    many = [length // parts for parts in few]
    # The smallest split and its inverse come first: they are the two layouts of rotary pairs.
    for parts in dict.fromkeys([*few[:1], *many[:1], *few, *many]):
        transpose = Transpose(split_axis(shape, axis, parts), (0, 2, 1, 3))
        yield Guess("reordered", Interleaving(axis, parts), map_transpose(transpose))


def _match_slices(evidence: Evidence, axis: int) -> Guess | None:
    """Pair each failing slice with the nearest slice of expected, judged by a few of its elements."""
    length, stride = evidence.shape[axis], evidence.strides[axis]
    if evidence.size // length < MIN_MISMATCHES:
        return None
    failing = evidence.failing.thin(2 * SMALL_SAMPLE)
    offsets = nditer.sorted_unique(failing.positions - failing.coordinates[axis] * stride)
    count = _ELEMENTS_ON_SHORT_AXIS if length <= _SHORT_AXIS else _ELEMENTS_ON_LONG_AXIS
    offsets = offsets[spread_indices(offsets.size, count)]

    def read_slices(side: int, indices: Array) -> Array:
        values = to_double(evidence.reader.take(side, offsets + indices[:, None] * stride))
        return np.where(np.isfinite(values), values, 0)

    candidates = read_slices(EXPECTED, np.arange(length))
    centre = candidates.mean(axis=0)  # Around a large mean, the distances below would cancel.
    candidates -= centre
    squared_norms = np.einsum("ik,ik->i", candidates, candidates.conj()).real

    def find_nearest(indices: Array) -> Array:
        products = np.einsum("ik,jk->ij", read_slices(ACTUAL, indices) - centre, candidates.conj())
        nearest: Array = (squared_norms - 2 * products.real).argmin(axis=1)
        return nearest

    trial = evidence.trial
    indices = trial.coordinates[axis]
    predicted = evidence.expected_at(trial.positions + (find_nearest(indices) - indices) * stride)
    if share(evidence.agrees(trial, predicted)) < MOST:
        return None
    failing_slices = np.flatnonzero(np.bincount(evidence.failing.coordinates[axis]))
    matched = failing_slices[: _MAX_DISTANCES // length]
    origins = np.arange(length)
    if not evidence.has_every_mismatch and length > SMALL_SAMPLE:
        # A slice that the sample missed may have moved too, unless an element of it passes.
        origins[~np.isin(origins, evidence.passing.coordinates[axis])] = NO_ORIGIN
    origins[failing_slices] = NO_ORIGIN
    origins[matched] = find_nearest(matched)
    moved = matched[origins[matched] != matched]
    return _guess_slice_order(evidence, axis, origins, moved) if moved.size else None


def _guess_slice_order(evidence: Evidence, axis: int, origins: Array, moved: Array) -> Guess:
    """Return the guess that slice `i` of actual is slice `origins[i]` of expected."""
    sources = origins[moved]
    share_origins = nditer.sorted_unique(sources).size <= _MAX_DISTINCT_IF_COPIED * moved.size
    knows_every_slice = evidence.has_every_mismatch or origins.size <= SMALL_SAMPLE
    sources_stayed = knows_every_slice and share(origins[sources] == sources) > 1 / 2
    are_copies = share_origins or sources_stayed
    explanation = SliceOrder(
        axis,
        tuple(moved[:_MAX_RECORDED].tolist()),
        tuple(sources[:_MAX_RECORDED].tolist()),
        are_copies,
    )
    return Guess(
        "repeated" if are_copies else "reordered",
        explanation,
        map_slices(evidence.shape, axis, origins),
        log_choices=moved.size * math.log(origins.size),
        is_incomplete=bool((origins == NO_ORIGIN).any()),
    )
