"""Detect rounding to a narrower format, flushed subnormals, or another rounding mode."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import numpy as np

from tensorprint.diagnosis.answers import Answer, Hypothesis, Untested, refuted_if
from tensorprint.diagnosis.evidence import Evidence
from tensorprint.diagnosis.explanations.values import (
    Direction,
    FlushToZero,
    OneStepApart,
    Rounding,
    RoundingMode,
    Side,
)
from tensorprint.diagnosis.fitting.error_size import relative_errors
from tensorprint.diagnosis.fitting.places import find_place
from tensorprint.diagnosis.sample import Sample, quantile, share
from tensorprint.diagnosis.thresholds import MOST, NEARLY_ALL, SMALL_SAMPLE
from tensorprint.dtypes import FLOAT_FORMATS, Array, FloatFormat

_FORMATS = {  # from the coarsest to the finest
    "float8_e5m2": FLOAT_FORMATS["float8_e5m2"],
    "float8_e4m3fn": FLOAT_FORMATS["float8_e4m3fn"],
    "float8_e5m2fnuz": FLOAT_FORMATS["float8_e5m2fnuz"],
    "float8_e4m3fnuz": FLOAT_FORMATS["float8_e4m3fnuz"],
    "bfloat16": FLOAT_FORMATS["bfloat16"],
    "float16": FLOAT_FORMATS["float16"],
    "tf32": FloatFormat("TF32", 19, 10, -126, 2.0**128 - 2.0**117),
    "float32": FLOAT_FORMATS["float32"],
}
_TO_INTEGERS: dict[RoundingMode, Callable[[Array], Array]] = {
    "nearest": np.rint,
    "towards_zero": np.trunc,
    "down": np.floor,
    "up": np.ceil,
}
_FLUSHED_FORMATS = ("float64", "float32", "float16")
_MIN_MISMATCHES = 4  # Fewer could all be representable in a narrower format by chance.
# Noise before the rounding tips some values over to the neighbour, and those are the likeliest to
# fail. So only this share of the mismatches, and this share of all elements, must be exact.
_MIN_EXACT_OF_FAILING = 0.6
_MIN_EXACT_OF_ALL = 0.8
_MIN_ON_GRID = 0.999  # of actual's values must be representable in the target, noise or not
# Two rounding modes disagree on about half of all values.
_MIN_DISAGREEING = 0.3
_MAX_DISAGREEING = 0.7
_MIN_ONE_WAY_SHARE = 0.99
_MIN_ONE_WAY_COUNT = 16  # By chance, 16 steps all go one way once in 30'000 times.
_MAX_ROUNDING_ERROR = 0.5  # of the values' size: no rounding that keeps any signal errs by more


def detect(evidence: Evidence) -> Answer:
    """Test the known roundings, and try to refute all others."""
    if evidence.is_complex:
        return Untested.NOT_APPLICABLE
    if evidence.failing.size < _MIN_MISMATCHES:
        return Untested.TOO_FEW
    return (
        _detect_flush(evidence)
        or _detect_narrowing(evidence)
        or _detect_other_mode(evidence)
        or refuted_if(_contradicts_any_rounding(evidence))
    )


def _contradicts_any_rounding(evidence: Evidence) -> bool:
    """Return whether the errors are large and change the order of values, as no rounding does."""
    failing = evidence.failing.thin(SMALL_SAMPLE).finite()
    if not quantile(relative_errors(evidence, failing), MOST) > _MAX_ROUNDING_ERROR:
        return False
    ordered = failing.actual[np.argsort(failing.expected)]
    return share(ordered[1:] < ordered[:-1]) > 1 - MOST


def _is_flushed(smallest_normal: float, sample: Sample) -> Array:
    return np.asarray((sample.actual == 0) & (np.abs(sample.expected) < smallest_normal))


def _detect_flush(evidence: Evidence) -> Hypothesis | None:
    """Test whether actual is 0 where expected is subnormal in some float format."""
    if share(evidence.failing.actual == 0) < NEARLY_ALL:
        return None
    for name in _FLUSHED_FORMATS:
        smallest_normal = FLOAT_FORMATS[name].smallest_normal
        holds = functools.partial(_is_flushed, smallest_normal)
        explained = holds(evidence.failing)
        if share(explained) < NEARLY_ALL:
            continue
        # Zeros in place of tiny values are no flush if equally tiny values came through.
        kept = np.abs(evidence.passing.actual[evidence.passing.actual != 0])
        if kept.size and not (kept < smallest_normal).any():
            return Hypothesis("rounded", FlushToZero(name, smallest_normal), holds, explained)
    return None


def _list_roundings(failing: Sample) -> Iterator[tuple[Rounding, Callable[[Array], Array]]]:
    """Yield the roundings whose results have as few bits as most of actual's values do."""
    actual = failing.actual
    if share(np.rint(actual) == actual) >= _MIN_EXACT_OF_FAILING:
        for mode, function in _TO_INTEGERS.items():
            yield Rounding(mode, None), function
    # A value has a mantissa of k bits if the float64's other 52 - k mantissa bits are 0.
    bits = actual.view(np.int64)
    lowest_set_bits = (bits | 2**52) & -(bits | 2**52)
    usual_lowest = quantile(lowest_set_bits, 1 - _MIN_EXACT_OF_FAILING)
    relative_error = quantile(failing.errors / np.abs(failing.expected), 1 - _MIN_EXACT_OF_FAILING)
    for name, float_format in _FORMATS.items():
        has_few_enough_bits = usual_lowest >= 2 ** (52 - float_format.mantissa_bits)
        # Only subnormals, which the 8-bit formats and float16 reach easily, err by over an epsilon.
        has_wide_range = float_format.min_exponent < -100
        errs_too_much = has_wide_range and relative_error > float_format.epsilon
        if has_few_enough_bits and not errs_too_much:
            yield Rounding("nearest", name), float_format.rounded
            truncate = functools.partial(float_format.rounded, truncate=True)
            yield Rounding("towards_zero", name), truncate


def _is_rounded_by(function: Callable[[Array], Array], sample: Sample) -> Array:
    return np.asarray(function(sample.expected) == sample.actual)


def _detect_narrowing(evidence: Evidence) -> Hypothesis | None:
    """Test whether actual is expected rounded to integers or to a narrower float format."""
    failing = evidence.failing.thin(2 * SMALL_SAMPLE)
    if (failing.actual == failing.actual[0]).all():
        return None  # Zeros where expected is small would pass for rounding to integers.
    scored = []
    for rounding, function in _list_roundings(failing):
        of_failing = share(_is_rounded_by(function, failing))
        if of_failing < _MIN_EXACT_OF_FAILING:
            continue
        of_all = share(_is_rounded_by(function, evidence.overview.thin(2 * SMALL_SAMPLE).finite()))
        if of_all >= _MIN_EXACT_OF_ALL:
            scored.append((of_failing + of_all, rounding, function))
    for _, rounding, function in sorted(scored, key=lambda entry: -entry[0]):
        sides = (evidence.failing.actual, evidence.passing.actual)
        if all(share((function(x) == x) | ~np.isfinite(x)) > _MIN_ON_GRID for x in sides):
            holds = functools.partial(_is_rounded_by, function)
            return Hypothesis(
                "rounded", rounding, holds, holds(evidence.failing), is_universal=True
            )
    return None


_GOES: dict[Direction, Callable[[Sample], Array]] = {
    "towards_zero": lambda sample: np.abs(sample.actual) < np.abs(sample.expected),
    "down": lambda sample: sample.actual < sample.expected,
    "up": lambda sample: sample.actual > sample.expected,
    "away_from_zero": lambda sample: np.abs(sample.actual) > np.abs(sample.expected),
}


def _measure_steps(evidence: Evidence, sample: Sample) -> Array | int:
    """Return the distance from the smaller side of each element to the next representable value."""
    float_format = evidence.types[0].format
    if float_format is None:
        return 1
    return float_format.spacing(np.minimum(np.abs(sample.actual), np.abs(sample.expected)))


def _is_one_step(evidence: Evidence, direction: Direction, sample: Sample) -> Array:
    return np.asarray(
        _GOES[direction](sample) & (sample.errors == _measure_steps(evidence, sample))
    )


def _detect_other_mode(evidence: Evidence) -> Hypothesis | None:
    """Test whether both sides were rounded to the same dtype, but by different rules.

    Then they are one step apart, always in one direction. Two rounding modes disagree on about half
    of the values. Two rules for ties disagree on fewer, and one side is then always even.
    """
    failing, dtype = evidence.failing, evidence.types[0]
    if failing.size < _MIN_ONE_WAY_COUNT or dtype != evidence.types[1] or dtype.kind == "bool":
        return None
    nonzero_count = evidence.size * share(evidence.overview.expected != 0)
    failing_share = evidence.mismatch_count / (nonzero_count or 1)
    if failing_share >= _MAX_DISAGREEING:
        return None
    steps = _measure_steps(evidence, failing)
    if share(failing.errors == steps) < _MIN_ONE_WAY_SHARE:
        return None
    even_side: Side | None = None
    # A few distinct values that are one off, such as indices, are even by chance.
    if np.unique(failing.expected).size >= _MIN_ONE_WAY_COUNT:
        if share(failing.actual / steps % 2 == 0) >= _MIN_ONE_WAY_SHARE:
            even_side = "actual"
        elif share(failing.expected / steps % 2 == 0) >= _MIN_ONE_WAY_SHARE:
            even_side = "expected"
    if even_side is None and failing_share <= _MIN_DISAGREEING:
        return None
    for direction in _GOES:
        holds = functools.partial(_is_one_step, evidence, direction)
        explained = holds(failing)
        if share(explained) >= _MIN_ONE_WAY_SHARE and find_place(evidence) is None:
            explanation = OneStepApart(dtype.name, direction, even_side)
            return Hypothesis("rounded", explanation, holds, explained)
    return None
