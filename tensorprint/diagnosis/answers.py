"""A detector's three answers. Only what was refuted may be reported as ruled out."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from tensorprint.diagnosis.sample import Sample
from tensorprint.dtypes import Array


class Hypothesis(NamedTuple):
    kind: str
    statement: str
    holds: Callable[[Sample], Array]  # which of any elements bear it out
    explained: Array  # `holds`, for `Evidence.wrong`
    facts: Mapping[str, Any] = {}
    expression: str = ""  # in NumPy, to be pasted
    advice: str = ""
    is_local: bool = False  # True if it does not hold for the elements that are right
    is_universal: bool = False  # True for a rule that each element could have broken
    exact_count: int | None = None  # of the mismatches that it explains, if that is known exactly
    is_sampled: bool = False  # True if only part of `Evidence.wrong` was checked


class Refuted:
    """The data contradicts the cause, by more than noise could."""


class Untested(NamedTuple):
    """The cause was neither shown nor refuted."""

    reason: str


Answer: TypeAlias = Hypothesis | Refuted | Untested

REFUTED = Refuted()
TOO_FEW = Untested("too few elements")
TOO_COSTLY = Untested("too costly")
BY_CHANCE = Untested("not told from chance")
NOT_APPLICABLE = Untested("")


def refuted_if(is_contradicted: object) -> Answer:
    return REFUTED if is_contradicted else BY_CHANCE


def together(*answers: Answer) -> Answer:
    """For the variants of one cause: the first claim; a refutation only if all are refuted."""
    return min(
        answers, key=lambda each: (Hypothesis, Untested, Refuted).index(type(each)), default=REFUTED
    )
