"""The same values, moved by a formula on the index: a reshape and a transpose, or XORs of its bits."""

from __future__ import annotations

import math
from collections.abc import Iterator

from tensorprint import nditer
from tensorprint.diagnosis.answers import (
    REFUTED,
    TOO_COSTLY,
    Answer,
    Hypothesis,
    together,
)
from tensorprint.diagnosis.detectors.permuted import transposing
from tensorprint.diagnosis.evidence import (
    Evidence,
)
from tensorprint.diagnosis.fitting import index_maps, words
from tensorprint.diagnosis.fitting.moves import (
    Move,
    best_move,
    could_be_moved,
)
from tensorprint.nditer import Shape

# A formula moves half of the values or more. For far fewer, the reads of a device are better kept.
_WIDESPREAD = 0.05
_OPENING = "actual holds expected's values in another order"


def detect(evidence: Evidence) -> Answer:
    """It refutes only these orders. `shuffled` answers for all."""
    if not could_be_moved(evidence):
        return REFUTED
    expected = evidence.outcome.expected
    if evidence.reader.is_rationed and evidence.total < _WIDESPREAD * (
        expected.size - expected.zeros
    ):
        return TOO_COSTLY
    answer = best_move(evidence, _transposed(evidence))
    return (
        answer
        if isinstance(answer, Hypothesis)
        else together(best_move(evidence, _xored(evidence)), answer)
    )


def _transposed(evidence: Evidence) -> Iterator[Move]:
    if found := index_maps.transposition(evidence):
        view, order = found
        reach = math.prod(view[order[0] == 0 :])
        code = f"expected.reshape{view}.transpose{order}.reshape{evidence.shape}"
        yield _within(transposing(_OPENING, code, view, order, "reordered"), reach, evidence.shape)


def _xored(evidence: Evidence) -> Iterator[Move]:
    if (found := index_maps.bit_flips(evidence)) is None:
        return
    masks, constant = found
    terms = [f"(i {'>>' if s >= 0 else '<<'} {abs(s)} & {mask})" for s, mask in masks.items()]
    if terms := terms + [str(constant)] * bool(constant):
        index = " ^ ".join([f"(i := np.arange({evidence.size}))", *terms])
        code = f"actual ≈ expected.ravel()[{index}].reshape{evidence.shape}"
        facts = {"xor": sorted(masks.items()), "xor_constant": constant}
        move = Move("reordered", _OPENING, code, index_maps.flipped_bits(masks, constant), facts)
        yield _within(move, 1 << max([constant, *masks.values()]).bit_length(), evidence.shape)


def _within(move: Move, run: int, shape: Shape) -> Move:
    """With the extent, given the run of memory that no value leaves."""
    extent, strides = list(shape), nditer.row_major_strides(shape)
    for axis, stride in enumerate(strides):
        if stride % run == 0:
            extent[axis] = 1
        elif stride * shape[axis] % math.lcm(run, stride) == 0:
            extent[axis] = math.lcm(run, stride) // stride
    return move._replace(
        statement=move.statement + words.within(tuple(extent), shape),
        facts={**move.facts, "extent": extent},
    )
