"""Where an ordered run of comparisons first goes wrong."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from tensorprint.comparison.outcome import Outcome

SLIGHT = 1e-3  # of a tensor's largest value: float32 rounding builds up to less over a model


class Divergence(NamedTuple):
    first: str  # that is outside the rule
    first_gross: str | None  # that is too far off for rounding


def first_divergence(outcomes: Mapping[str, Outcome]) -> Divergence | None:
    failing = [path for path, outcome in outcomes.items() if not outcome.ok]
    gross = (path for path in failing if not _is_slight(outcomes[path]))
    return Divergence(failing[0], next(gross, None)) if failing else None


def _is_slight(outcome: Outcome) -> bool:
    if outcome.hard or outcome.max_abs_error is None or outcome.expected.max is None:
        return False
    return bool(outcome.max_abs_error <= SLIGHT * max(outcome.expected.max, -outcome.expected.min))
