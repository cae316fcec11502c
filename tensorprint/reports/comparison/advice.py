"""Which tolerance to suggest for a failure. One is suggested only if the error could be rounding."""

from __future__ import annotations

import math
import sys
from typing import NamedTuple

from tensorprint.comparison.result import TensorResult
from tensorprint.diagnosis.findings import Diagnosis
from tensorprint.formatting import numbers
from tensorprint.reports.comparison.figures import LONGEST_INTEGER
from tensorprint.reports.comparison.records import Vocabulary

# Rounding is taken to cost up to half of a format's digits, within these bounds. The lower one
# allows for float32 that was multiplied in TF32, and the upper one is a step of the coarsest fp8.
_MIN_ROUNDING_SHARE, _MAX_ROUNDING_SHARE = 1e-3, 0.25
# Where diagnosis has found noise, a step may have run in bfloat16, whatever the result's dtype.
_DIAGNOSED_ROUNDING_SHARE = 0.05
# The largest errors are those of the largest values, which lie a few times above the typical one.
_PEAK_OVER_TYPICAL = 2
# If expected is all zeros, it gives no scale. This is the error of a few float32 operations near 1.
_ROUNDING_BESIDE_ZEROS = 1e-6
_NORM_MARGIN = 1 + 1e-5  # The reported norms may have been summed in float32.
_QUOTIENT_MARGIN = 1 + 2.0**-48  # a few float64 roundings


class PassingTolerances(NamedTuple):
    """The smallest atol, and the smallest rtol, that would each pass alone; None if none would."""

    atol: str | None
    rtol: str | None


def suggest_tolerance(result: TensorResult, diagnosis: Diagnosis, words: Vocabulary) -> str:
    """Return a sentence with the options that would pass, or "" if rounding is not the cause."""
    if not result.suggests_tolerance or result.worst_finite is None or not result.max_abs_error:
        return ""
    choices = _choose_tolerances(result, diagnosis, words)
    if not choices:
        return ""
    options = " or ".join(choices)
    also_needed = []
    if result.dtypes_differ:
        also_needed.append(words.ignore_dtype)
    if result.accepts_nans:
        also_needed.append(words.equal_nan)
    if also_needed:
        options += f", given {' and '.join(also_needed)}"
    if result.nonfinite_mismatches:
        return f"The finite values would pass with {options}."
    return f"Would pass with {options}."


def find_passing_tolerances(result: TensorResult) -> PassingTolerances:
    """Return tolerances that pass all finite pairs, rounded up to three digits."""
    error, relative = result.max_abs_error, result.max_rel_error or 0.0
    atol = None
    if isinstance(error, int) and error < LONGEST_INTEGER:
        atol = str(error)
    elif error < 0.99 * sys.float_info.max:  # Rounding it up must not overflow.
        atol = numbers.format_rounded_up(error)
    # The quotient was rounded, so leave a margin, unless multiplying it back is exact.
    is_power_of_two = math.frexp(relative)[0] == 0.5
    if not is_power_of_two or (isinstance(error, int) and error >= 2**53):
        relative *= _QUOTIENT_MARGIN
    rtol = numbers.format_rounded_up(relative) if 0 < relative < 1e308 else None
    return PassingTolerances(atol, rtol)


def _choose_tolerances(result: TensorResult, diagnosis: Diagnosis, words: Vocabulary) -> list[str]:
    """Return the passing options that are small enough to stand for rounding."""
    share = _estimate_rounding_share(result, diagnosis)
    if not share:
        return []
    if result.norm_limit is not None:
        error = result.norms.relative_error
        if error is None or error > share:
            return []
        return [words.relative_l2.format(numbers.format_rounded_up(error * _NORM_MARGIN))]
    largest_atol = share * _PEAK_OVER_TYPICAL * result.typical_magnitude or _ROUNDING_BESIDE_ZEROS
    # A rounding that was checked on the values, such as a text's few digits, may be of any size.
    is_proven = diagnosis.is_rounding and any(cause.kind == "rounded" for cause in diagnosis.causes)
    offers_atol = result.max_abs_error <= largest_atol or is_proven
    offers_rtol = (result.max_rel_error or 0) <= share
    if not (offers_atol or offers_rtol):
        return []
    atol, rtol = find_passing_tolerances(result)
    choices = []
    if atol and offers_atol:
        choices.append(f"atol={atol}")
    if rtol and offers_rtol:
        choices.append(f"rtol={rtol}")
    return choices


def _estimate_rounding_share(result: TensorResult, diagnosis: Diagnosis) -> float:
    """Return the largest relative error that rounding could explain, or 0 if it explains none."""
    if not result.has_floats or "bool" in (result.actual.dtype, result.expected.dtype):
        return 0
    kinds = {cause.kind for cause in diagnosis.causes} - {"nonfinite"}
    if kinds - {"noise", "rounded"}:
        return 0
    epsilon = max((fmt.epsilon for fmt in result.formats if fmt is not None), default=0)
    least = _DIAGNOSED_ROUNDING_SHARE if kinds else _MIN_ROUNDING_SHARE
    return min(max(math.sqrt(epsilon), least), _MAX_ROUNDING_SHARE)
