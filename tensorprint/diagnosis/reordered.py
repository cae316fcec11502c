"""Whole slices of an axis in the wrong places."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np

from tensorprint import nditer
from tensorprint.diagnosis import words
from tensorprint.diagnosis.evidence import Claim, Evidence, numbers, share
from tensorprint.diagnosis.moves import Move, along, best_move
from tensorprint.dtypes import Array
from tensorprint.formatting import text
from tensorprint.nditer import Shape

_LONGEST_AXIS = 2**15  # on which any order is looked for
_MOST_DISTANCES = 2**21


def detect(evidence: Evidence) -> Claim | None:
    axes = [axis for axis in evidence.long_axes[-6:] if evidence.shape[axis] > 2]
    claim = best_move(
        evidence, (move for axis in axes for move in _usual_orders(evidence.shape, axis))
    )
    for axis in axes:
        if claim is None or claim.is_local:
            claim = best_move(evidence, _matched_order(evidence, axis), partial=True) or claim
    return claim


def _usual_orders(shape: Shape, axis: int) -> Iterator[Move]:
    length, plural = shape[axis], words.slice_noun(axis, shape) + "s"

    def move(what: str, indices: str, index_map: Callable[..., Array]) -> Move:
        expression = "expected" + words.subscript({axis: indices}, len(shape))
        return Move("reordered", f"{what}: actual ≈ {expression}", along(shape, axis, index_map))

    for run in (n for n in (2, 4, 8, 16) if length % n == 0 and n < length):
        what = (
            f"neighbouring {plural} are swapped in pairs"
            if run == 2
            else f"each group of {run} {plural} is reversed"
        )
        yield move(what, f"np.arange({length}) ^ {run - 1}", lambda i, run=run: i ^ (run - 1))
    divisors = [n for n in range(2, min(length // 2, 64) + 1) if length % n == 0]
    for parts in dict.fromkeys(
        [
            *divisors[:1],
            *(length // n for n in divisors[:1]),
            *divisors,
            *(length // n for n in divisors),
        ]
    ):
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
    if length > _LONGEST_AXIS or evidence.size // length < 3:
        return
    some = wrong.thinned(512)
    bases = nditer.distinct(some.flat - some.coordinates[axis] * stride)
    bases = bases[nditer.scattered(bases.size, 48 if length <= 512 else 12)]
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
    if (
        share(
            evidence.agrees(
                probes, evidence.expected_at(probes.flat + (nearest(index) - index) * stride)
            )
        )
        < 0.7
    ):
        return
    misplaced = np.flatnonzero(np.bincount(wrong.coordinates[axis]))
    matched = misplaced[: _MOST_DISTANCES // length]
    order = np.arange(length)
    order[misplaced], order[matched] = -1, nearest(matched)
    matched = matched[order[matched] != matched]
    if matched.size:
        kind, statement = _described(
            shape, axis, order, matched, wrong.size >= evidence.total or length <= 256
        )
        yield Move(
            kind, statement, along(shape, axis, order.__getitem__), matched.size * math.log(length)
        )


def _described(
    shape: Shape, axis: int, order: Array, moved: Array, is_complete: bool
) -> tuple[str, str]:
    noun, sources = words.slice_noun(axis, shape), order[moved]

    def cut(indices: Array) -> str:
        return words.subscript({axis: f"[{text.listed(indices.tolist())}]"}, len(shape))

    expression = f"actual{cut(moved)} ≈ expected{cut(sources)}"
    copies = np.unique(sources).size <= 0.75 * moved.size
    if copies or (is_complete and share(order[sources] == sources) > 0.5):
        return "repeated", f"some {noun}s hold copies of other {noun}s: {expression}"
    if moved.size == 2 and (sources == moved[::-1]).all():
        return "reordered", f"{noun}s {moved[0]} and {moved[1]} are swapped: {expression}"
    return "reordered", f"whole {noun}s are in the wrong places: {expression}"
