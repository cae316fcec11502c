"""A slow, obvious comparison of Python numbers: the oracle for every path in `reduce/`.

It shares no code with the library. The rules are defined on float64 for floats, and exactly for
integers beyond float64 and for differences that overflow it. Sums and ulps are exact.
"""

import math
from fractions import Fraction
from typing import NamedTuple

import ml_dtypes
from support import as_floats

import tensorprint as tp

_SCALE = 2**1074  # Every float64 is a whole number of these parts of 1.


class Figures(NamedTuple):
    """What a comparison must find. Indices are flat."""

    mismatches: list[int]
    nonfinite_mismatches: list[int]
    worst: int | None
    max_abs_error: float
    max_rel_error: float
    max_ulp_error: int


def to_numbers(array):
    return (array if array.dtype.kind in "iub" else as_floats(array)).ravel().tolist()


def rank(value, limits):
    """Return how many values of a float format lie from zero to the nearest to `value`, signed."""
    exponent = max(math.frexp(value)[1] - 1, limits.minexp) if value else limits.minexp
    steps = round(abs(Fraction(value)) / Fraction(2) ** (exponent - limits.nmant))
    size = (exponent - limits.minexp) * 2**limits.nmant + steps
    return -size if value < 0 else size


def ulp_distances(actual, expected):
    """Return each pair's distance in values of actual's dtype, or 0 if it is not finite."""
    pairs = list(zip(to_numbers(actual), to_numbers(expected), strict=True))
    finite = [math.isfinite(a) and math.isfinite(e) for a, e in pairs]
    if actual.dtype.kind in "iub":
        return [
            math.ceil(abs(a - e)) if ok else 0 for (a, e), ok in zip(pairs, finite, strict=True)
        ]
    limits = ml_dtypes.finfo(actual.dtype)
    values = {value for pair in pairs for value in pair if math.isfinite(value)}
    ranks = {value: rank(value, limits) for value in values}
    return [abs(ranks[a] - ranks[e]) if ok else 0 for (a, e), ok in zip(pairs, finite, strict=True)]


def _tolerance_excess(a, e, rtol, atol, combine):
    error = abs(a - e)
    if error == math.inf or (isinstance(error, int) and max(error, abs(e)) >= 2**53):
        allowed = combine([Fraction(rtol) * abs(Fraction(e)), Fraction(atol)])
        return abs(Fraction(a) - Fraction(e)) - allowed
    return error - combine([float(rtol) * abs(e), atol])


def _finite_excess(a, e, rule, ulps, bits_differ):
    match rule:
        case tp.Tolerance():
            return _tolerance_excess(a, e, rule.rtol, rule.atol, sum)
        case tp.ErrorSpec():
            return _tolerance_excess(a, e, rule.rel, rule.abs, max)
        case tp.Ulp():
            return ulps - rule.n
    return int(bits_differ)


def _nonfinite_pair_fails(a, e, rule, equal_nan, bits_differ):
    if isinstance(rule, tp.Bitwise):
        return bits_differ
    if isinstance(rule, tp.ErrorSpec):
        return a != e and not (math.isnan(e) and (rule.relaxed_nans or math.isnan(a)))
    return a != e and not (equal_nan and math.isnan(a) and math.isnan(e))


def compare(actual, expected, rule, equal_nan=False, ulps=None):
    """Compare two arrays one pair at a time. `ulps` saves computing the distances again."""
    ulps = ulp_distances(actual, expected) if ulps is None else ulps
    codes = [side.view(f"u{side.itemsize}").ravel().tolist() for side in (actual, expected)]
    mismatches, nonfinite, worst, worst_key, max_abs, max_rel = [], [], None, None, 0, 0.0
    for index, (a, e) in enumerate(zip(to_numbers(actual), to_numbers(expected), strict=True)):
        bits_differ = codes[0][index] != codes[1][index]
        if not (math.isfinite(a) and math.isfinite(e)):
            if _nonfinite_pair_fails(a, e, rule, equal_nan, bits_differ):
                mismatches.append(index)
                nonfinite.append(index)
            continue
        error = abs(a - e)
        if error == math.inf:
            error = abs(int(a) - int(e))
        max_abs = max(max_abs, error)
        if error:
            relative = error / abs(int(e) if isinstance(error, int) else e) if e else math.inf
            max_rel = max(max_rel, relative)
        excess = _finite_excess(a, e, rule, ulps[index], bits_differ)
        if excess > 0:
            mismatches.append(index)
            if worst is None or (excess, error) > worst_key:
                worst, worst_key = index, (excess, error)
    return Figures(mismatches, nonfinite, worst, max_abs, max_rel, max(ulps, default=0))


def _scaled(number):
    above, below = number.as_integer_ratio()
    return above * (_SCALE // below)


def total(numbers):
    return Fraction(sum(map(_scaled, numbers)), _SCALE)


def norms(actual, expected):
    """Return the count of finite pairs, and their exact sums of a², e², (a - e)² and a·e."""
    pairs = zip(to_numbers(actual), to_numbers(expected), strict=True)
    finite = [(_scaled(a), _scaled(e)) for a, e in pairs if math.isfinite(a) and math.isfinite(e)]
    aa, ee = sum(a * a for a, _ in finite), sum(e * e for _, e in finite)
    ae = sum(a * e for a, e in finite)
    return len(finite), *(Fraction(n, _SCALE**2) for n in (aa, ee, aa + ee - 2 * ae, ae))
