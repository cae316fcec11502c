"""The answers that a detector can give: a cause holds, is refuted, or is left untested.

A detector is a function that tests the mismatches for one cause, such as a transpose. Only a
refuted cause is reported as ruled out.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from tensorprint.diagnosis.explanations import Explanation
from tensorprint.diagnosis.findings import Kind
from tensorprint.diagnosis.sample import Sample
from tensorprint.dtypes import Array

ElementTest: TypeAlias = Callable[[Sample], Array]  # returns a mask over the sample


class Hypothesis(NamedTuple):
    """An explanation that the mismatches support."""

    kind: Kind
    explanation: Explanation
    holds: ElementTest  # tells for which elements of a sample the explanation is true
    explained: Array  # the result of `holds` for `Evidence.failing`
    is_local: bool = False  # True if it is false for the elements that pass
    is_universal: bool = False  # True if it is claimed for all elements, passing ones included
    exact_count: int | None = None  # of the mismatches that it explains, if known for the tensor
    is_fully_checked: bool = True  # False if part of `Evidence.failing` was taken on trust
    can_test_any_element: bool = True  # False if `holds` is valid only for `Evidence.failing`


class Refuted(enum.Enum):
    """The data contradicts the cause, by more than noise could."""

    REFUTED = enum.auto()


class Untested(enum.Enum):
    """The reason why a cause was neither shown nor refuted."""

    TOO_FEW = enum.auto()  # There are too few elements to tell.
    TOO_COSTLY = enum.auto()
    INCONCLUSIVE = enum.auto()  # Chance or heavy noise could look the same.
    SKIPPED = enum.auto()  # The statistics make the cause unlikely, but do not refute it.
    NOT_APPLICABLE = enum.auto()  # The dtypes cannot have this cause.


NoHypothesis: TypeAlias = Refuted | Untested
Answer: TypeAlias = Hypothesis | NoHypothesis

REFUTED = Refuted.REFUTED


def refuted_if(is_contradicted: object) -> NoHypothesis:
    """Return `REFUTED` if the data contradicts the cause, and `INCONCLUSIVE` otherwise."""
    return REFUTED if is_contradicted else Untested.INCONCLUSIVE


def combine_answers(*answers: Answer) -> Answer:
    """Merge the answers for the variants of one cause.

    The first hypothesis wins. The cause is refuted only if every variant is.
    """
    for wanted in (Hypothesis, Untested):
        for answer in answers:
            if isinstance(answer, wanted):
                return answer
    return REFUTED
