"""Flipped along one or more axes."""

from __future__ import annotations

import functools
import itertools
import operator

from tensorprint.diagnosis.answers import (
    REFUTED,
    TOO_COSTLY,
    Answer,
    together,
)
from tensorprint.diagnosis.evidence import (
    Evidence,
)
from tensorprint.diagnosis.fitting import words
from tensorprint.diagnosis.fitting.moves import (
    MOST_AXES,
    Move,
    along,
    best_move,
    chained,
)


def detect(evidence: Evidence) -> Answer:
    shape, axes = evidence.shape, evidence.long_axes
    is_complete = len(axes) <= MOST_AXES
    sizes = range(1, len(axes) + 1) if is_complete else (1, 2, len(axes))
    moves = []
    for flipped in (chosen for size in sizes for chosen in itertools.combinations(axes, size)):
        flips = [along(shape, a, functools.partial(operator.sub, shape[a] - 1)) for a in flipped]
        cut = words.subscript(dict.fromkeys(flipped, "::-1"), len(shape))
        statement = f"actual is expected reversed along {words.axes_text(flipped)}"
        expression = f"actual ≈ expected{cut}"
        moves.append(Move("reversed", statement, expression, chained(flips), {"axes": flipped}))
    return together(best_move(evidence, moves), REFUTED if is_complete else TOO_COSTLY)
