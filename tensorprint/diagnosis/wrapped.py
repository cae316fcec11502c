"""Equal modulo 2^k: an overflow, or signed taken for unsigned."""

from __future__ import annotations

import numpy as np

from tensorprint import dtypes
from tensorprint.diagnosis.evidence import NEARLY_ALL, Claim, Evidence, share
from tensorprint.dtypes import Array
from tensorprint.summary.profile import Profile


def detect(evidence: Evidence) -> Claim | None:
    actual, expected = (_low_bits(values) for values in evidence.wrong.points.values[:2])
    if actual is None or expected is None:
        return None
    profiles = evidence.outcome.actual, evidence.outcome.expected
    for bits in range(64, 3, -1):
        stored_as = _reading(profiles[0], bits)
        if stored_as is None:
            return None
        explained = (actual - expected) & np.uint64(2**bits - 1) == 0
        if share(explained) >= NEARLY_ALL and np.count_nonzero(explained) * bits >= 16:
            break
    else:
        return None
    # Multiples of 2^k are all equal modulo 2^k, and a constant has no low bits to keep.
    if np.unique(actual[explained]).size < 2 or not (actual & np.uint64(2**bits - 1)).any():
        return None
    congruence = f"actual ≡ expected (mod 2**{bits})"
    if (meant_as := _reading(profiles[1], bits)) is not None:
        statement = f"{meant_as} {bits}-bit values were read as {stored_as}: {congruence}"
    else:
        statement = f"actual wrapped round in {stored_as} {bits}-bit arithmetic: {congruence}"
    return Claim("wrapped", statement, explained)


def _low_bits(values: Array) -> Array | None:
    """Whole numbers modulo 2^64; None if they are not whole numbers."""
    wide = dtypes.widen(values)
    if wide.dtype.kind == "f" and ((wide == np.rint(wide)) & (np.abs(wide) < 2**63)).all():
        wide = wide.astype(np.int64)
    return wide.astype(np.uint64) if wide.dtype.kind in "iu" else None


def _reading(profile: Profile, bits: int) -> str | None:
    """How all of a tensor's values fit in so many bits, if they do."""
    if profile.min >= 0 and profile.max < 2**bits:
        return "unsigned"
    return "signed" if -(2 ** (bits - 1)) <= profile.min and profile.max < 2 ** (bits - 1) else None
