"""The quick way through a large block of floats: settle in float32 what is beyond doubt.

What remains is a shortlist for the exact path: the elements at the edge of the tolerance, and
all that could hold the largest error or be the worst. So the figures are those of the exact path.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from tensorprint import dtypes
from tensorprint.comparison import ulp
from tensorprint.comparison.norms import Norms, squares
from tensorprint.comparison.tolerance import ToleranceFormula
from tensorprint.dtypes import Array
from tensorprint.scratch import scratch

_DOUBT = 2.0**-20  # a few float32 roundings
_TAME = (1e-30, 1e30)  # Tolerances in this range neither underflow nor overflow in float32.
_LEAST_SIZE = 2**12
_RUN = 2**17


class Shortlist(NamedTuple):
    positions: Array
    largest_errors: dict[str, Any]  # those that the listed elements may not hold
    norms: Norms


def shortlist(
    stored: list[Array], a: Array, e: Array, rule: ToleranceFormula, bad: Array
) -> Shortlist | None:
    """For finite blocks of one dtype, as stored and as float32. None where it would not help.

    `bad` is filled in, and is right for every element that is not listed.
    """
    size, rtol, atol = a.size, rule.rtol, rule.atol
    if size < _LEAST_SIZE or any(t and not _TAME[0] < t < _TAME[1] for t in (rtol, atol)):
        return None
    error = np.subtract(a, e, out=scratch("error", size, np.float32))
    relative = np.divide(error, e, out=scratch("relative", size, np.float32))
    largest = float(np.abs(error, out=error).max())
    furthest = float(np.fmax.reduce(np.abs(relative, out=relative), initial=0))
    if not 0 < largest < _TAME[1]:
        return None
    listed, flags = scratch("listed", size, bool), scratch("flags", size, bool)
    errors: dict[str, Any] = {"max_ulp_error": _max_ulp_error(stored, relative, furthest)}
    # Rounding keeps the order, so the exact largest errors are among those that are largest here.
    error_floor, relative_floor = largest, min(furthest * (1 - _DOUBT), 3e38)
    # A mismatch is over atol and over rtol. If few are over one of them, listing those will do.
    few_suspects = True
    if _are_few(error, atol):
        error_floor = min(error_floor, max(atol * (1 - _DOUBT), 1e-45))
    elif _are_few(relative, rtol):
        relative_floor = min(relative_floor, max(rtol * (1 - _DOUBT), 1e-45))
    else:
        few_suspects = False
    if _are_few(error, error_floor * (1 - _DOUBT)) and _are_few(
        relative, relative_floor * (1 - _DOUBT)
    ):
        np.greater_equal(error, error_floor, out=listed)
        listed |= np.greater_equal(relative, relative_floor, out=flags)
    else:  # A scale or an offset makes them all tie.
        errors |= _largest_errors(a, e)
        listed[...] = few_suspects = False
    if few_suspects:
        bad[...] = False
    else:
        _judge_roughly(error, relative, e, rule, bad, listed, largest)
    return Shortlist(np.flatnonzero(listed), errors, Norms.of(a, e, squares(error)))


def _are_few(values: Array, floor: float) -> bool:
    """A guess from a sample. A wrong one costs only time."""
    sample = values[::1021]
    return bool(np.count_nonzero(sample > floor) * 32 <= sample.size)


def _judge_roughly(
    error: Array,
    relative: Array,
    e: Array,
    rule: ToleranceFormula,
    bad: Array,
    listed: Array,
    largest: float,
) -> None:
    """Fill in `bad`, and add to `listed` what is at the edge or could be the worst."""
    flags = scratch("flags", e.size, bool)
    allowance = rule.at(np.abs(e, out=scratch("magnitude", e.size, np.float32)))
    # How many allowances each error is. With no atol, a tiny allowance would have lost its digits.
    if rule.atol:
        ratio, edge = np.divide(error, allowance, out=relative), 1.0
    else:
        ratio, edge = (relative, rule.rtol) if rule.rtol else (error, 0.0)
    np.greater(ratio, edge * (1 - _DOUBT), out=bad)
    listed |= np.not_equal(bad, np.greater(ratio, edge * (1 + _DOUBT), out=flags), out=flags)
    excess = np.subtract(error, allowance, out=allowance)
    np.greater_equal(excess, float(excess.max()) - 4 * _DOUBT * largest - 1e-44, out=flags)
    listed |= np.logical_and(flags, bad, out=flags)


def _largest_errors(a: Array, e: Array) -> dict[str, Any]:
    absolute = relative = 0.0
    for start in range(0, a.size, _RUN):
        run = slice(start, start + _RUN)
        error = np.subtract(
            a[run], e[run], out=scratch("a", a[run].size, np.float64), dtype=np.float64
        )
        absolute = max(absolute, float(error.max()), -float(error.min()))
        error /= e[run]
        relative = max(relative, float(np.fmax.reduce(np.abs(error, out=error), initial=0)))
    return {"max_abs_error": absolute, "max_rel_error": relative}


def _max_ulp_error(stored: list[Array], relative: Array, furthest: float) -> int:
    fmt = dtypes.info(stored[0].dtype).format
    assert fmt is not None
    left, right = map(dtypes.codes, stored[:2])
    if furthest < 0.5 and fmt.bits == 8 * left.itemsize and fmt.signed:
        # The signs agree, but for -0 and 0, whose sign bit the doubling drops.
        signed = np.dtype(f"i{left.itemsize}")
        apart = np.subtract(
            left.view(signed), right.view(signed), out=scratch("ulp 0", left.size, signed)
        )
        apart += apart
        return max(int(apart.max()), -int(apart.min())) // 2
    if _are_few(relative, 0.499):
        positions = np.flatnonzero(
            np.greater_equal(relative, 0.5, out=scratch("flags", left.size, bool))
        )
        found = int(ulp.between_codes(left[positions], right[positions], fmt).max(initial=0))
        if found >= 2 ** (fmt.mantissa_bits + 1):  # The others are less than two binades apart.
            return found
    return int(ulp.between_codes(left, right, fmt).max())
