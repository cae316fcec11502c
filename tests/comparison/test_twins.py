"""Every quick path of a comparison against one slow, obvious twin."""

import bisect
import functools
import itertools
import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from support import BF16, NARROW_FLOATS, NUMPY_INTS, as_floats, every_code, filled_shapes, relaid

import tensorprint as tp
from tensorprint.comparison.measure import proves_arrays_close, proves_close
from tensorprint.comparison.options import CompareOptions, prepare
from tensorprint.reports.comparison.advice import find_passing_tolerances

TOLERANCES = [
    (0, 0),
    (1.3e-6, 1e-5),
    (1.6e-2, 1e-5),
    (0.125, 0),
    (0, 0.25),
    (0.5, 0.25),
    (3, 0),
    (1e-35, 1e-41),
]


def slow_figures(actual, expected, rtol, atol):
    """Floats are judged in float64, and integers exactly."""
    wrong, worst, largest, furthest = [], None, 0, 0.0
    for nth, (a, e) in enumerate(zip(actual, expected, strict=True)):
        if not (math.isfinite(a) and math.isfinite(e)):
            is_wrong, rank = a != e, (1, 0, 0)
        else:
            error, allowance = abs(a - e), rtol * abs(e) + atol
            if error == math.inf or (isinstance(error, int) and max(error, abs(e)) >= 2**53):
                error, allowance = (
                    abs(Fraction(a) - Fraction(e)),
                    Fraction(rtol) * abs(Fraction(e)) + Fraction(atol),
                )
            is_wrong, rank = error > allowance, (0, error - allowance, error)
            largest = max(largest, error)
            if error:
                furthest = max(
                    furthest,
                    float(min(Fraction(error) / abs(Fraction(e)), 10**308)) if e else math.inf,
                )
        if is_wrong:
            wrong.append(nth)
            worst = (rank, nth) if worst is None or rank > worst[0] else worst
    return wrong, worst and worst[1], largest, furthest


def check(actual, expected, rtol, atol):
    numbers = [
        (side if side.dtype.kind in "iub" else as_floats(side)).ravel().tolist()
        for side in (actual, expected)
    ]
    wrong, worst, largest, furthest = slow_figures(*numbers, rtol, atol)
    comparison = tp.compare(actual, expected, rtol=rtol, atol=atol, diagnose=False)
    assert comparison.mismatches == len(wrong)
    assert proves_close(prepare(actual, expected, CompareOptions(tp.Tolerance(rtol, atol)))) == (
        not wrong
    )
    assert comparison.max_abs_error == largest or largest > 1.79e308
    assert comparison.max_rel_error == pytest.approx(furthest, rel=1e-15) or furthest >= 1e308
    if wrong:
        assert comparison.first.index == np.unravel_index(wrong[0], actual.shape)
        if actual.dtype.itemsize < 8:  # Beyond, near ties are rounded.
            assert comparison.worst.index == np.unravel_index(worst, actual.shape)
        assert comparison._record.outcome.counts.sum() == len(wrong)
    for profile, values in zip(
        (comparison._record.outcome.actual, comparison._record.outcome.expected),
        numbers,
        strict=True,
    ):
        finite = [value for value in values if math.isfinite(value)]
        assert (profile.min, profile.max, profile.zeros) == (
            min(finite, default=None),
            max(finite, default=None),
            finite.count(0),
        )
    return comparison


@settings(max_examples=400)
@given(
    st.sampled_from([*NUMPY_INTS, bool, np.float16, np.float32, np.float64]),
    filled_shapes,
    st.sampled_from(TOLERANCES),
    st.data(),
)
def test_any_pair_in_any_layout_and_the_suggestions_pass(
    small_blocks, dtype, shape, tolerance, data
):
    expected = data.draw(arrays(dtype, shape))
    actual = np.where(data.draw(arrays(bool, shape)), data.draw(arrays(dtype, shape)), expected)
    comparison = check(data.draw(relaid(actual)), data.draw(relaid(expected)), *tolerance)
    result = comparison._record.result
    if not result.max_abs_error or result.nonfinite_mismatches:
        return
    for name, amount in find_passing_tolerances(result)._asdict().items():
        if amount is not None:
            tolerance = {name: int(amount) if amount.isdigit() else float(amount)}
            assert tp.compare(actual, expected, **tolerance, equal_nan=result.accepts_nans).ok


@pytest.mark.parametrize("tolerance", TOLERANCES)
@pytest.mark.parametrize("dtype", [np.float32, np.float16, BF16, ml_dtypes.float8_e4m3fn])
@pytest.mark.parametrize("change", ["noise", "edge", "few", "scale", "offset", "unrelated", "tiny"])
def test_blocks_large_enough_for_the_shortlist(dtype, tolerance, change, rng):
    rtol, atol = tolerance
    scale = float(ml_dtypes.finfo(dtype).smallest_normal) if change == "tiny" else 1
    expected = (rng.standard_normal(4200) * (rng.random(4200) < 0.98) * scale).astype(dtype)
    e, wobble = as_floats(expected), rng.standard_normal(4200)
    noisy = e * (1 + wobble * float(ml_dtypes.finfo(dtype).eps) / 2)
    actual = {
        "noise": noisy,
        "edge": e + np.sign(wobble) * (atol + rtol * np.abs(e)),
        "few": np.where(wobble > 2.8, -e / 3, noisy),
        "scale": 2 * e,
        "offset": e + 1,
        "unrelated": wobble,
        "tiny": e * 1.125,
    }[change].astype(dtype)
    comparison = check(actual, expected, rtol, atol)
    assert (
        comparison.max_ulp_error
        == tp.compare(actual, as_floats(expected), check_dtype=False).max_ulp_error
    )


@functools.cache
def ladder(dtype):
    return sorted(
        {value for value in as_floats(every_code(dtype)).tolist() if math.isfinite(value)}
    )


@pytest.mark.parametrize("dtype", NARROW_FLOATS)
def test_ulps_count_the_values_between(dtype, rng):
    values = ladder(dtype)
    for a, e in [*rng.choice(values, (60, 2)), (values[0], values[-1])]:
        apart = abs(bisect.bisect(values, a) - bisect.bisect(values, e))
        for other in (dtype, np.float64, np.longdouble):
            assert (
                tp.compare(np.array([a], dtype), np.array([e], other), diagnose=False).max_ulp_error
                == apart
            )


@pytest.mark.parametrize("tolerance", TOLERANCES)
@pytest.mark.parametrize("dtype", NARROW_FLOATS)
def test_the_screen_on_codes_clears_only_what_passes(dtype, tolerance, rng):
    rtol, atol = tolerance
    codes, compare_options = every_code(dtype), CompareOptions(tp.Tolerance(rtol, atol))
    values, size = as_floats(codes).tolist(), codes.size
    starts = {
        n % size
        for base in (0, size // 2, int(np.argmax(~np.isfinite(values))))
        for n in range(base - 6, base + 6)
    }
    for start in {*starts, *rng.integers(0, size, 40).tolist()}:
        for other in ((start + step) % size for step in (-3, -2, -1, 0, 1, 2, 3)):
            wrong = slow_figures([values[other]], [values[start]], rtol, atol)[0]
            assert proves_close(prepare(codes[[other]], codes[[start]], compare_options)) == (
                not wrong
            )


def test_large_8_bit_blocks_are_widened_two_codes_at_a_time(rng):
    expected = rng.integers(0, 256, 2**17 + 2, np.uint8).view(ml_dtypes.float8_e5m2)
    check(np.roll(expected, 1), expected, 0.5, 0.25)


@pytest.mark.parametrize("rtol", [1e-7, 2e-7, 1.3e-6, 1e-3, 0.5, 3])
@pytest.mark.parametrize("size", [5, 20000])
def test_the_screen_by_ratios_clears_only_what_passes(rtol, size, rng):
    for scale in (1, -1e30, 1e-37, 1e-43):
        expected = ((1 + rng.random(size)) * scale).astype(np.float32)
        for sign, steps in itertools.product((1, -1), range(-2, 3)):
            actual = expected.copy()
            actual[3] = float(expected[3]) * (1 + sign * rtol)
            actual.view(np.int32)[3] += steps
            wrong = slow_figures([float(actual[3])], [float(expected[3])], rtol, 0)[0]
            compare_options = CompareOptions(tp.Tolerance(rtol, 0))
            assert proves_close(prepare(actual, expected, compare_options)) == (not wrong)
            assert proves_arrays_close(actual, expected, compare_options) == (not wrong)
