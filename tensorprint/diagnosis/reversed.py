"""Flipped along one or more axes."""

from __future__ import annotations

import functools
import itertools
import operator

from tensorprint.diagnosis import words
from tensorprint.diagnosis.evidence import Claim, Evidence
from tensorprint.diagnosis.moves import Move, along, best_move, chained


def detect(evidence: Evidence) -> Claim | None:
    shape, axes = evidence.shape, evidence.long_axes
    sizes = range(1, len(axes) + 1) if len(axes) <= 6 else (1, 2, len(axes))
    moves = []
    for flipped in (chosen for size in sizes for chosen in itertools.combinations(axes, size)):
        flips = [
            along(shape, axis, functools.partial(operator.sub, shape[axis] - 1)) for axis in flipped
        ]
        expression = "expected" + words.subscript(dict.fromkeys(flipped, "::-1"), len(shape))
        statement = (
            f"actual is expected reversed along {words.axes_text(flipped)}: actual ≈ {expression}"
        )
        moves.append(Move("reversed", statement, chained(flips)))
    return best_move(evidence, moves)
