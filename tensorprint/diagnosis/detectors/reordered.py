"""Whole slices of an axis in the wrong places."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np

from tensorprint import nditer
from tensorprint.diagnosis.answers import (
    REFUTED,
    Answer,
    Hypothesis,
    together,
)
from tensorprint.diagnosis.evidence import (
    FEWEST_MISMATCHES,
    GLANCE,
    MOST,
    Evidence,
)
from tensorprint.diagnosis.fitting import words
from tensorprint.diagnosis.fitting.moves import (
    MOST_AXES,
    Move,
    along,
    best_move,
)
from tensorprint.diagnosis.sample import numbers, share
from tensorprint.dtypes import Array
from tensorprint.formatting import text
from tensorprint.nditer import Shape

_LONGEST_AXIS = 2**15  # on which any order is looked for
_MOST_DISTANCES = 2**21  # between slices, which take 16 MB
_GROUPS = (2, 4, 8, 16)  # of neighbours, as vector lanes are
_MOST_PARTS = 64
_SHORT_AXIS = 512  # Along it, slices are told apart by many elements; along a longer one, by few.
_MANY_ELEMENTS, _FEW_ELEMENTS = 48, 12
_LISTED = 8  # indices in a sentence
_COPIED = 0.75  # With no more sources than this share of the moved slices, they are copies.


def detect(evidence: Evidence) -> Answer:
    """The orders that have a name. It refutes only those; `shuffled` answers for all."""
    return best_move(
        evidence, (m for axis in _axes(evidence) for m in _usual_orders(evidence.shape, axis))
    )


def detect_any(evidence: Evidence) -> Answer:
    answer: Answer = REFUTED
    for axis in _axes(evidence):
        if not isinstance(answer, Hypothesis) or answer.is_local:
            answer = together(
                best_move(evidence, _matched_order(evidence, axis), partial=True), answer
            )
    return answer


def _axes(evidence: Evidence) -> list[int]:
    return [axis for axis in evidence.long_axes[-MOST_AXES:] if evidence.shape[axis] > 2]


def _usual_orders(shape: Shape, axis: int) -> Iterator[Move]:
    length, plural = shape[axis], words.noun(axis, plural=True)

    def move(what: str, indices: str, index_map: Callable[..., Array]) -> Move:
        expression = "expected" + words.subscript({axis: indices}, len(shape))
        return Move(
            "reordered",
            what,
            f"actual ≈ {expression}",
            along(shape, axis, index_map),
            {"axes": (axis,)},
        )

    for run in (n for n in _GROUPS if length % n == 0 and n < length):
        what = (
            f"neighbouring {plural} are swapped in pairs"
            if run == 2
            else f"each group of {run} {plural} is reversed"
        )
        yield move(what, f"np.arange({length}) ^ {run - 1}", lambda i, run=run: i ^ (run - 1))
    divisors = [n for n in range(2, min(length // 2, _MOST_PARTS) + 1) if length % n == 0]
    opposites = [length // n for n in divisors]
    for parts in dict.fromkeys([*divisors[:1], *opposites[:1], *divisors, *opposites]):
        size = length // parts
        what = f"the {plural} are in the order of a {size} x {parts} grid where expected has {parts} x {size}"
        if 2 in (parts, size):
            ours, theirs = (
                ("interleaved", "in split halves")
                if parts == 2
                else ("in split halves", "interleaved")
            )
            what = f"the {plural} are {ours} where expected has them {theirs}"
        indices = f"np.arange({length}).reshape({parts}, {size}).T.ravel()"
        yield move(what, indices, lambda i, parts=parts, size=size: i % parts * size + i // parts)


def _matched_order(evidence: Evidence, axis: int) -> Iterator[Move]:
    """Any order: pair each wrong slice with the nearest one of expected, by a few of its elements."""
    shape, wrong = evidence.shape, evidence.wrong
    length, stride = shape[axis], nditer.row_major_strides(shape)[axis]
    if length > _LONGEST_AXIS or evidence.size // length < FEWEST_MISMATCHES:
        return
    some = wrong.thinned(2 * GLANCE)
    bases = nditer.distinct(some.flat - some.coordinates[axis] * stride)
    bases = bases[
        nditer.scattered(bases.size, _MANY_ELEMENTS if length <= _SHORT_AXIS else _FEW_ELEMENTS)
    ]
    prints = np.nan_to_num(
        numbers(evidence.expected_at(bases + np.arange(length)[:, None] * stride)),
        posinf=0,
        neginf=0,
    )

    def nearest(slices: Array) -> Array:
        found = numbers(evidence.reader.take(0, bases + slices[:, None] * stride))
        found, centre = np.nan_to_num(found, posinf=0, neginf=0), prints.mean(axis=0)
        products = np.einsum("ik,jk->ij", found - centre, (prints - centre).conj()).real
        matches: Array = ((np.abs(prints - centre) ** 2).sum(axis=1) - 2 * products).argmin(axis=1)
        return matches

    probes = evidence.probes
    index = probes.coordinates[axis]
    guessed = evidence.expected_at(probes.flat + (nearest(index) - index) * stride)
    if share(evidence.agrees(probes, guessed)) < MOST:
        return
    misplaced = np.flatnonzero(np.bincount(wrong.coordinates[axis]))
    matched = misplaced[: _MOST_DISTANCES // length]
    order = np.arange(length)
    order[misplaced], order[matched] = -1, nearest(matched)
    matched = matched[order[matched] != matched]
    if matched.size:
        yield _described(
            shape, axis, order, matched, wrong.size >= evidence.total or length <= GLANCE
        )


def _described(shape: Shape, axis: int, order: Array, moved: Array, is_complete: bool) -> Move:
    plural, sources = words.noun(axis, plural=True), order[moved]

    listed = moved[:GLANCE].tolist(), sources[:GLANCE].tolist()

    def expression(most: int) -> str:
        ours, theirs = (
            words.subscript({axis: f"[{text.listed(each, most)}]"}, len(shape)) for each in listed
        )
        return f"actual{ours} ≈ expected{theirs}"

    kind, statement = "reordered", f"whole {plural} are in the wrong places"
    copies = np.unique(sources).size <= _COPIED * moved.size
    if copies or (is_complete and share(order[sources] == sources) > 1 / 2):
        kind, statement = "repeated", f"some {plural} hold copies of other {plural}"
    elif moved.size == 2 and (sources == moved[::-1]).all():
        statement = f"{plural} {moved[0]} and {moved[1]} are swapped"
    facts = {
        "axes": (axis,),
        "moved": listed[0],
        "origins": listed[1],
        "expression": expression(GLANCE),
    }
    freedom = moved.size * math.log(shape[axis])
    return Move(
        kind, statement, expression(_LISTED), along(shape, axis, order.__getitem__), facts, freedom
    )
