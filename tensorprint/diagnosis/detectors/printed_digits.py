"""Detect that actual or expected was parsed from text with too few digits to meet the tolerance."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tensorprint.diagnosis.answers import Answer, Hypothesis, Untested
from tensorprint.diagnosis.evidence import Evidence
from tensorprint.diagnosis.explanations.values import PrintedDigits, Side
from tensorprint.diagnosis.sample import Sample, median, share
from tensorprint.diagnosis.thresholds import MOST
from tensorprint.dtypes import Array, FloatFormat

_SIDES: tuple[Side, Side] = ("actual", "expected")
_FLOAT64_SLACK = 2.0**-50  # This relative error allows for our own few roundings in float64.
_SECOND_FAULT = 10  # Mismatches of this many units of the last digit have another cause.


class _TextPrecision(NamedTuple):
    """The precision of the text that one side was read from."""

    side: Side
    digits: int
    are_decimals: bool  # False for significant digits
    format: FloatFormat  # Reading the text rounded its numbers once more, to this format.

    def last_digit_units(self, values: Array) -> Array:
        """Return what the last printed digit of each value is worth."""
        if self.are_decimals:
            return np.full(values.shape, 10.0**-self.digits)
        return np.asarray(10.0 ** (np.floor(np.log10(np.abs(values))) + 1 - self.digits))

    def prints_alike(self, actual: Array, expected: Array) -> Array:
        """Return a mask of where the other side, printed with as many digits, gives this side."""
        printed, precise = (actual, expected) if self.side == "actual" else (expected, actual)
        real_is_alike = self._rounds_to(precise.real, printed.real)
        return real_is_alike & self._rounds_to(precise.imag, printed.imag)

    def _rounds_to(self, precise: Array, printed: Array) -> Array:
        """Return a mask of where `printed` is `precise` rounded to the text's number of digits."""
        unit, sizes = self.last_digit_units(precise), np.abs(printed)
        slack = self.format.spacing(sizes) / 2 + _FLOAT64_SLACK * sizes
        is_near = np.abs(printed - precise) <= unit / 2 + slack
        has_no_more_digits = np.abs(printed - np.rint(printed / unit) * unit) <= 2 * slack
        return np.asarray((printed == precise) | (is_near & has_no_more_digits))

    def holds(self, sample: Sample) -> Array:
        return self.prints_alike(sample.actual, sample.expected)


def detect(evidence: Evidence) -> Answer:
    """Test whether the mismatches vanish when both sides have as few digits as the text."""
    precisions = list(_list_precisions(evidence))
    if not precisions:
        return Untested.NOT_APPLICABLE
    precision = max(precisions, key=lambda candidate: share(candidate.holds(evidence.failing)))
    explained = precision.holds(evidence.failing)
    rest = evidence.failing.select(~explained)
    if rest.size:
        units_apart = median(rest.errors / precision.last_digit_units(rest.expected))
        if not units_apart > _SECOND_FAULT or share(explained) < MOST:
            return Untested.INCONCLUSIVE
    elif not _explains_the_worst(evidence, precision):
        return Untested.INCONCLUSIVE  # The sample has missed a rare fault, which this would bury.
    explanation = PrintedDigits(
        precision.side if all(evidence.printings) else None,
        precision.digits,
        precision.are_decimals,
        fits_all=not rest.size,
    )
    return Hypothesis("rounded", explanation, precision.holds, explained)


def _list_precisions(evidence: Evidence) -> Iterator[_TextPrecision]:
    """Yield each way that a side parsed from text may have been rounded when it was printed."""
    for side, printing, info in zip(_SIDES, evidence.printings, evidence.types, strict=True):
        if printing and printing.digits and info.format:
            decimals, significant_digits = printing.digits
            if decimals:
                yield _TextPrecision(side, decimals, True, info.format)
            if significant_digits:
                yield _TextPrecision(side, significant_digits, False, info.format)


def _explains_the_worst(evidence: Evidence, precision: _TextPrecision) -> bool:
    """Return whether printing explains the worst finite mismatch, which the sample may lack."""
    worst = evidence.result.worst_finite
    if worst is None:
        return True
    actual = np.array([worst.actual.item()], np.complex128)
    expected = np.array([worst.expected.item()], np.complex128)
    return bool(precision.prints_alike(actual, expected)[0])
