"""One side was read from text, which has too few digits for the rule."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tensorprint.diagnosis.answers import NOT_APPLICABLE, Answer, Hypothesis
from tensorprint.diagnosis.evidence import MOST, Evidence
from tensorprint.diagnosis.sample import Sample, middle, share
from tensorprint.dtypes import Array, FloatFormat
from tensorprint.formatting import text

_SLACK = 2.0**-50  # of a value: a few roundings of the float64 that this works in
_FAR = 10  # units of the last digit: mismatches so large are a second fault, and not the same one


class _Precision(NamedTuple):
    """That of one side's text."""

    side: int
    digits: int
    is_fixed: bool  # whether it counts decimals, or else significant digits
    format: FloatFormat  # what the digits were rounded to once more, when they were read

    @property
    def name(self) -> str:
        return text.counted(self.digits, "decimal" if self.is_fixed else "significant digit")

    def unit(self, values: Array) -> Array:
        """What the last digit is worth."""
        if self.is_fixed:
            return np.full(values.shape, 10.0**-self.digits)
        return np.asarray(10.0 ** (np.floor(np.log10(np.abs(values))) + 1 - self.digits))

    def slack(self, values: Array) -> Array:
        sizes = np.abs(values)
        return np.asarray(self.format.spacing(sizes) / 2 + _SLACK * sizes)

    def agrees(self, actual: Array, expected: Array) -> Array:
        """Where the other side, printed with as many digits, would give this one."""
        ours, theirs = (actual, expected) if self.side == 0 else (expected, actual)
        agreeing = np.ones(ours.shape, bool)
        for own, other in ((ours.real, theirs.real), (ours.imag, theirs.imag)):
            unit, slack = self.unit(other), self.slack(own)
            is_near = np.abs(own - other) <= unit / 2 + slack
            is_on_grid = np.abs(own - np.rint(own / unit) * unit) <= 2 * slack
            agreeing &= (own == other) | (is_near & is_on_grid)
        return agreeing

    def holds(self, cloud: Sample) -> Array:
        return self.agrees(cloud.a, cloud.e)


def detect(evidence: Evidence) -> Answer:
    fitting = [(each.holds(evidence.wrong), each) for each in _precisions(evidence)]
    if not fitting:
        return NOT_APPLICABLE
    explained, precision = max(fitting, key=lambda pair: share(pair[0]))
    rest = evidence.wrong.subset(~explained)
    if rest.size:
        is_apart = middle(np.abs(rest.a - rest.e) / precision.unit(rest.e)) > _FAR
        if not is_apart or share(explained) < MOST:
            return NOT_APPLICABLE
    elif not _covers_the_worst(evidence, precision):
        return NOT_APPLICABLE  # The sample has missed a rare fault, which this would bury.
    whose = f"{('actual', 'expected')[precision.side]}'s" if all(evidence.printings) else "the"
    return Hypothesis(
        "rounded",
        f"{'most of them' if rest.size else 'they'} agree to the {precision.name} that {whose} text has",
        precision.holds,
        explained,
        {"format": precision.name, "mode": "printed"},
        advice="Print more digits, or allow for these with a tolerance.",
    )


def _precisions(evidence: Evidence) -> Iterator[_Precision]:
    for side, (printing, own) in enumerate(zip(evidence.printings, evidence.types, strict=True)):
        if printing and printing.digits and own.format:
            for count, is_fixed in zip(printing.digits, (True, False), strict=True):
                if count:
                    yield _Precision(side, count, is_fixed, own.format)


def _covers_the_worst(evidence: Evidence, precision: _Precision) -> bool:
    worst = evidence.outcome.worst_finite
    if worst is None:
        return True
    sides = (np.array([side.item()], np.complex128) for side in (worst.actual, worst.expected))
    return bool(precision.agrees(*sides)[0])
