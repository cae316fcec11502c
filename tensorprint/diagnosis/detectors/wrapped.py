"""Equal modulo 2^k: an overflow, or signed taken for unsigned."""

from __future__ import annotations

import functools

import numpy as np

from tensorprint import dtypes
from tensorprint.diagnosis.answers import (
    BY_CHANCE,
    NOT_APPLICABLE,
    REFUTED,
    Answer,
    Hypothesis,
)
from tensorprint.diagnosis.evidence import (
    NEARLY_ALL,
    Evidence,
)
from tensorprint.diagnosis.sample import Sample, share
from tensorprint.dtypes import Array
from tensorprint.summary.tensor_stats import TensorStats

_FEWEST_BITS = 4  # the narrowest integers in use
_TELLING_BITS = 16  # that agree, over all the mismatches: by chance, once in 65'536


def detect(evidence: Evidence) -> Answer:
    actual, expected = map(_low_bits, evidence.wrong.points.values[:2])
    if actual is None or expected is None:
        return NOT_APPLICABLE
    if share(_congruent(evidence.wrong, _FEWEST_BITS)) < 1 / 2:
        return REFUTED
    for bits in range(64, _FEWEST_BITS - 1, -1):
        if (stored_as := _reading(evidence.outcome.actual, bits)) is None:
            return BY_CHANCE
        explained = _congruent(evidence.wrong, bits)
        if share(explained) >= NEARLY_ALL and np.count_nonzero(explained) * bits >= _TELLING_BITS:
            break
    else:
        return BY_CHANCE
    # Multiples of 2^k are all equal modulo 2^k, and a constant has no low bits to keep.
    if np.unique(actual[explained]).size < 2 or not (actual & np.uint64(2**bits - 1)).any():
        return BY_CHANCE
    statement = f"actual wrapped round in {stored_as} {bits}-bit arithmetic"
    if (meant_as := _reading(evidence.outcome.expected, bits)) is not None:
        statement = f"{meant_as} {bits}-bit values were read as {stored_as}"
    holds, facts = (
        functools.partial(_congruent, bits=bits),
        {"bits": bits, "signed": stored_as == "signed"},
    )
    return Hypothesis(
        "wrapped", statement, holds, explained, facts, f"actual ≡ expected (mod 2**{bits})"
    )


def _congruent(cloud: Sample, bits: int) -> Array:
    actual, expected = map(_low_bits, cloud.points.values[:2])
    if actual is None or expected is None:
        return np.zeros(cloud.size, bool)
    return np.asarray((actual - expected) & np.uint64(2**bits - 1) == 0)


def _low_bits(values: Array) -> Array | None:
    """Whole numbers modulo 2^64; None if they are not whole numbers."""
    wide = dtypes.widen(values)
    if wide.dtype.kind == "f" and ((wide == np.rint(wide)) & (np.abs(wide) < 2**63)).all():
        wide = wide.astype(np.int64)
    return wide.astype(np.uint64) if wide.dtype.kind in "iu" else None


def _reading(profile: TensorStats, bits: int) -> str | None:
    """How all of a tensor's values fit in so many bits, if they do."""
    if profile.min >= 0 and profile.max < 2**bits:
        return "unsigned"
    return "signed" if -(2 ** (bits - 1)) <= profile.min and profile.max < 2 ** (bits - 1) else None
