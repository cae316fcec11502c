"""Verify guesses of the form "actual holds expected's values, taken from other positions".

An element's "origin" is the position in expected that its value came from. An "index map" is a
function from positions to their origins.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from tensorprint.diagnosis.answers import REFUTED, Answer, Hypothesis, refuted_if
from tensorprint.diagnosis.evidence import Evidence
from tensorprint.diagnosis.explanations.moves import Move
from tensorprint.diagnosis.findings import Kind
from tensorprint.diagnosis.fitting.index_maps import NO_ORIGIN, IndexMap, apply_maps
from tensorprint.diagnosis.sample import Sample, share
from tensorprint.diagnosis.thresholds import (
    MIN_LOG_ODDS,
    MIN_MISMATCHES,
    MOST,
    NEARLY_ALL,
    SMALL_SAMPLE,
)
from tensorprint.dtypes import Array

_MAX_VERIFIED = 6  # Each guess that is verified costs a look at every mismatch.
_MIN_SHARE_OF_SAMPLE = 0.85  # A guess that explains less of a small sample is dropped early.
_MIN_WITH_ORIGIN = 0.3  # of the mismatches: a shift by half an axis leaves half without an origin
_MIN_WITH_KNOWN_ORIGIN = 0.02  # the same, for a guess whose origins were too costly to find in full


class Guess(NamedTuple):
    """An index map to try, and what to report if it holds."""

    kind: Kind
    explanation: Move
    index_map: IndexMap
    log_choices: float = 0  # the log of the number of maps that this one was fitted from
    # This lists positions where the map differs from a similar one, which a sample could miss.
    list_telltales: Callable[[], Array] | None = None
    is_incomplete: bool = False  # True if `NO_ORIGIN` means "not looked for" and not "none"


def choose_move(evidence: Evidence, guesses: Iterable[Guess]) -> Answer:
    """Return the first guess that holds, unless a later one explains clearly more mismatches."""
    guesses = list(guesses)
    if not guesses:
        return REFUTED
    trial = evidence.trial
    origins = apply_maps([guess.index_map for guess in guesses], trial.positions)
    has_origin = origins != NO_ORIGIN
    predicted = evidence.expected_at(np.maximum(origins, 0))
    hits = (evidence.agrees(trial, predicted) & has_origin).sum(axis=1)
    tried = has_origin.sum(axis=1)
    needed = np.where(tried >= min(MIN_MISMATCHES, trial.size), MOST * tried, np.inf)

    promising = np.flatnonzero(hits >= needed).tolist()
    promising.sort(key=lambda index: -hits[index])
    best: Hypothesis | None = None
    for index in sorted(promising[:_MAX_VERIFIED]):
        hypothesis = _verify(evidence, guesses[index], math.log(len(guesses)))
        if hypothesis is not None and (best is None or _is_clearly_better(hypothesis, best)):
            best = hypothesis
            if best.explained.all() and not best.is_local:
                break
    if best is not None:
        return best
    near_hits = (evidence.resembles(trial, predicted) & has_origin).sum(axis=1)
    return refuted_if(not promising and not (near_hits >= needed).any())


def _is_clearly_better(hypothesis: Hypothesis, other: Hypothesis) -> bool:
    """Return whether `hypothesis` beats `other`.

    One that is true of the passing elements too beats one that is not. Otherwise it must leave
    under half as many mismatches unexplained.
    """
    if hypothesis.is_local != other.is_local:
        return other.is_local
    unexplained = np.count_nonzero(~hypothesis.explained)
    return bool(2 * unexplained < np.count_nonzero(~other.explained) - 1)


def _test_map(evidence: Evidence, index_map: IndexMap, sample: Sample) -> tuple[Array, Array]:
    """Return masks of the elements that agree with their origin, and of those that have one."""
    origins = index_map(sample.positions)
    has_origin = origins != NO_ORIGIN
    if not sample.size:
        return has_origin, has_origin
    predicted = evidence.expected_at(np.maximum(origins, 0))
    return evidence.agrees(sample, predicted) & has_origin, has_origin


def _verify(evidence: Evidence, guess: Guess, log_guesses: float) -> Hypothesis | None:
    """Return a hypothesis if a guess holds for nearly all mismatches, and not by chance."""

    def holds(sample: Sample) -> Array:
        agrees, has_origin = _test_map(evidence, guess.index_map, sample)
        return agrees | ~has_origin if guess.is_incomplete else agrees

    if guess.list_telltales is not None:
        telltales = evidence.reader.sample_at(guess.list_telltales())
        if share(holds(telltales)) < NEARLY_ALL:
            return None
    stages = [(evidence.failing, NEARLY_ALL)]
    if evidence.failing.size > SMALL_SAMPLE:
        stages.insert(0, (evidence.failing.thin(SMALL_SAMPLE), _MIN_SHARE_OF_SAMPLE))
    min_with_origin = _MIN_WITH_KNOWN_ORIGIN if guess.is_incomplete else _MIN_WITH_ORIGIN
    for sample, needed in stages:
        explained, has_origin = _test_map(evidence, guess.index_map, sample)
        if share(explained[has_origin]) < needed or share(has_origin) < min_with_origin:
            return None

    passing_agrees, passing_has_origin = _test_map(evidence, guess.index_map, evidence.passing)
    is_certain = evidence.is_small_and_distinct and explained.all() and passing_agrees.all()
    needed_odds = MIN_LOG_ODDS + log_guesses + guess.log_choices
    if not is_certain and evidence.log_odds_of_matches(int(explained.sum())) < needed_odds:
        return None
    return Hypothesis(
        guess.kind,
        guess.explanation,
        holds,
        explained | ~has_origin if guess.is_incomplete else explained,
        is_local=evidence.is_local(passing_agrees[passing_has_origin]),
        is_fully_checked=not guess.is_incomplete or bool(has_origin.all()),
        # The slices that the sample did not touch were never matched.
        can_test_any_element=not guess.is_incomplete or bool(has_origin.all()),
    )
