"""The raw counts, extremes and sums ("figures") of a block, and their conversion to results.

They come from the compiled core (`native`) or from array API code (`portable`). A conversion
returns None if the float sums cannot be trusted, and `exact` then computes the block again. An
"offset" is an index into the flattened block.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from tensorprint import dtypes
from tensorprint.dtypes import DType, FloatFormat
from tensorprint.reduce.blocks import Block
from tensorprint.reduce.moments import Moments, estimate_sum_error, to_fraction
from tensorprint.reduce.results import DiffStats, Norms, PartialStats, Worst
from tensorprint.reduce.rule import EXACT_INTEGER_LIMIT, ElementRule

FLOAT64 = dtypes.FLOAT_FORMATS["float64"]
# Between a format's largest value to plus and minus this power, a value can be squared and the
# squares summed, with neither overflow nor underflow.
_SAFE_POWER = 0.4
_LEAST_SAFE_FLOAT64 = FLOAT64.largest**-_SAFE_POWER


class ValueFigures(NamedTuple):
    """The figures of one array. Until they are fetched from a device, they are arrays of rank 0."""

    finite: Any
    zeros: Any
    nans: Any
    first_nonfinite: Any  # an offset
    low: Any  # This and all below are of the finite values.
    high: Any
    pivot: Any  # what was subtracted from each value before summing
    total: Any
    squares: Any


class PairFigures(NamedTuple):
    """The figures of the pairs of two arrays."""

    finite: Any
    finite_mismatches: Any
    nonfinite_mismatches: Any
    first_nonfinite_mismatch: Any  # an offset
    worst: Any  # an offset. This and all below are of the finite pairs.
    worst_is_tied: Any  # whether a later pair has the same excess and the same error
    worst_excess: Any
    worst_error: Any
    max_abs_error: Any
    max_rel_error: Any
    max_ulp_error: Any  # modulo 2**64, and only if actual has a float type
    actual_squares: Any
    expected_squares: Any
    error_squares: Any
    product: Any


class ComparisonFigures(NamedTuple):
    actual: ValueFigures
    expected: ValueFigures
    pair: PairFigures

    def depend_on_order(self, size: int) -> bool:
        """Return whether the figures depend on the order in which the `size` pairs were flattened.

        They do if several pairs tie for the worst, or if the first NaN or inf had to be found.
        """
        return bool(self.pair.worst_is_tied or self.pair.finite < size)


def to_stats(
    figures: ValueFigures, block: Block, dtype: DType, working: FloatFormat = FLOAT64
) -> PartialStats | None:
    """Convert the figures of a block of `dtype`, which were computed in the `working` format."""
    finite, zeros, nans, first_offset, low, high, pivot, total, squares = figures
    nonfinite = block.size - finite
    first = block.position(first_offset) if nonfinite else None
    if not finite:
        return PartialStats(nans=nans, infs=nonfinite - nans, first_nonfinite=first)

    limit = working.largest**_SAFE_POWER
    largest, spread = max(-low, high), max(abs(low - pivot), abs(high - pivot))
    if largest > limit or 0 < largest < 1 / limit or 0 < spread < 1 / limit:
        return None
    fmt = dtypes.info(dtype).format
    if low == high:
        moments = Moments.of_constant(low, finite)
    else:
        # If every partial sum is a whole number of steps that fits the mantissa, none is rounded.
        step = 1 if fmt is None else fmt.smallest_normal * fmt.epsilon
        is_exact = spread * finite * working.epsilon < step
        error = 0.0 if is_exact else estimate_sum_error(total, finite, spread, working.epsilon)
        moments = Moments(total, squares, error**2).add_pivot(pivot, finite)
    # Adding 0 turns -0.0 into 0.0, since which of the two is the extreme depends on the path.
    low, high = (int(low), int(high)) if fmt is None else (low + 0.0, high + 0.0)
    return PartialStats(finite, zeros, nans, nonfinite - nans, 0, low, high, first, (moments,))


def to_diff_stats(
    figures: ComparisonFigures, block: Block, actual: DType, expected: DType, rule: ElementRule
) -> DiffStats | None:
    """Convert the figures of a block of two tensors with these dtypes."""
    pair = figures.pair
    actual_stats = to_stats(figures.actual, block, actual)
    expected_stats = to_stats(figures.expected, block, expected)
    if actual_stats is None or expected_stats is None:
        return None
    if _may_have_underflowed(figures, actual, expected):
        return None
    is_actual_float = dtypes.info(actual).format is not None
    max_ulps = pair.max_ulp_error % 2**64 if is_actual_float else -int(-pair.max_abs_error // 1)
    if rule.kind == "ulps" and max_ulps >= EXACT_INTEGER_LIMIT:
        return None

    number = float if is_actual_float or dtypes.info(expected).format else int
    worst = first_nonfinite = None
    if pair.finite_mismatches:
        worst = Worst(pair.worst_excess, number(pair.worst_error), -block.position(pair.worst))
    if pair.nonfinite_mismatches:
        first_nonfinite = block.position(pair.first_nonfinite_mismatch)
    sums = (pair.actual_squares, pair.expected_squares, pair.error_squares, pair.product)
    return DiffStats(
        actual=actual_stats,
        expected=expected_stats,
        mismatches=pair.finite_mismatches + pair.nonfinite_mismatches,
        nonfinite_mismatches=pair.nonfinite_mismatches,
        first_nonfinite_mismatch=first_nonfinite,
        worst_finite=worst,
        max_abs_error=number(pair.max_abs_error),
        max_rel_error=pair.max_rel_error,
        max_ulp_error=max_ulps,
        norms=Norms(pair.finite, *map(to_fraction, sums)),
    )


def _may_have_underflowed(figures: ComparisonFigures, actual: DType, expected: DType) -> bool:
    """Return whether a sum of squares over the finite pairs may have lost its terms."""
    pair = figures.pair
    if 0 < pair.max_abs_error < _LEAST_SAFE_FLOAT64:
        return True
    # A side's larger values may all be paired with a NaN, which leaves only tiny ones to be summed.
    for dtype, side, squares in (
        (actual, figures.actual, pair.actual_squares),
        (expected, figures.expected, pair.expected_squares),
    ):
        is_float64 = dtypes.info(dtype).format == FLOAT64
        if is_float64 and 0 < pair.finite < side.finite and squares < _LEAST_SAFE_FLOAT64**2:
            return True
    return False
