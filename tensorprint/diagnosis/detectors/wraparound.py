"""Detect integers that are equal modulo a power of two: an overflow, or a mix-up of signedness."""

from __future__ import annotations

import functools

import numpy as np

from tensorprint import dtypes
from tensorprint.diagnosis.answers import REFUTED, Answer, Hypothesis, Untested
from tensorprint.diagnosis.evidence import Evidence
from tensorprint.diagnosis.explanations.values import Wraparound
from tensorprint.diagnosis.sample import Sample, share
from tensorprint.diagnosis.thresholds import NEARLY_ALL
from tensorprint.dtypes import Array
from tensorprint.summary.tensor_stats import TensorStats

_MIN_BITS = 4  # the narrowest integers in use
_MIN_AGREEING_BITS = 16  # over all mismatches: so many agree by chance once in 65'536 times


def detect(evidence: Evidence) -> Answer:
    """Test whether the low bits of the mismatches agree, for the widest width that actual fits."""
    failing, result = evidence.failing, evidence.result
    actual = _to_uint64(failing.stored[0])
    if actual is None or _to_uint64(failing.stored[1]) is None:
        return Untested.NOT_APPLICABLE
    if share(_are_congruent(_MIN_BITS, failing)) < 1 / 2:
        return REFUTED
    for bits in range(64, _MIN_BITS - 1, -1):
        actual_is_signed = _needs_sign(result.actual, bits)
        if actual_is_signed is None:
            break
        explained = _are_congruent(bits, failing)
        if share(explained) < NEARLY_ALL or np.count_nonzero(explained) * bits < _MIN_AGREEING_BITS:
            continue
        # A constant has no low bits to keep, and all multiples of 2**bits are congruent.
        if np.unique(actual[explained]).size < 2 or not (actual & np.uint64(2**bits - 1)).any():
            break
        explanation = Wraparound(bits, actual_is_signed, _needs_sign(result.expected, bits))
        return Hypothesis(
            "wrapped", explanation, functools.partial(_are_congruent, bits), explained
        )
    return Untested.INCONCLUSIVE


def _are_congruent(bits: int, sample: Sample) -> Array:
    """Return a mask of the elements whose two sides are integers with the same low bits."""
    actual, expected = _to_uint64(sample.stored[0]), _to_uint64(sample.stored[1])
    if actual is None or expected is None:
        return np.zeros(sample.size, bool)
    return np.asarray((actual - expected) & np.uint64(2**bits - 1) == 0)


def _to_uint64(values: Array) -> Array | None:
    """Return the values modulo 2**64, or None if they are not all whole numbers."""
    wide = dtypes.widen(values)
    if wide.dtype.kind == "f" and (wide == np.rint(wide)).all() and (np.abs(wide) < 2**63).all():
        wide = wide.astype(np.int64)
    return wide.astype(np.uint64) if wide.dtype.kind in "iu" else None


def _needs_sign(stats: TensorStats, bits: int) -> bool | None:
    """Return False if a tensor fits in unsigned `bits`, True if only in signed, None if in neither."""
    if stats.min >= 0 and stats.max < 2**bits:
        return False
    return True if -(2 ** (bits - 1)) <= stats.min and stats.max < 2 ** (bits - 1) else None
