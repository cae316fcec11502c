"""Detect a reversal along one or more axes."""

from __future__ import annotations

import itertools

from tensorprint.diagnosis.answers import Answer, Untested, combine_answers
from tensorprint.diagnosis.evidence import Evidence
from tensorprint.diagnosis.explanations.moves import Flip
from tensorprint.diagnosis.fitting.index_maps import map_flip
from tensorprint.diagnosis.fitting.moves import Guess, choose_move
from tensorprint.diagnosis.thresholds import MAX_AXES


def detect(evidence: Evidence) -> Answer:
    """Test flips of every set of axes. With many axes, test only flips of one, two or all."""
    axes = evidence.long_axes
    tries_every_set = len(axes) <= MAX_AXES
    counts = range(1, len(axes) + 1) if tries_every_set else (1, 2, len(axes))
    guesses = [
        Guess("reversed", Flip(flipped), map_flip(evidence.shape, flipped))
        for count in counts
        for flipped in itertools.combinations(axes, count)
    ]
    answer = choose_move(evidence, guesses)
    return answer if tries_every_set else combine_answers(answer, Untested.TOO_COSTLY)
