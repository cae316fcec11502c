"""Every path of the arithmetic against one slow, obvious twin."""

import functools
import itertools
import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import twins
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from support import BF16, NARROW_FLOATS, NUMPY_INTS, as_floats, every_code, filled_shapes, relaid

import tensorprint as tp
from tensorprint.comparison.measure import measure, proves_arrays_close, proves_close
from tensorprint.comparison.options import CompareOptions, prepare
from tensorprint.reports.comparison.advice import find_passing_tolerances
from tensorprint.summary.grid import Grid

RULES = [
    tp.Tolerance(0, 0),
    tp.Tolerance(1.6e-2, 1e-5),
    tp.Tolerance(0.125, 0),
    tp.ErrorSpec(0.25, 0.125, relaxed_nans=True),
    tp.Ulp(2),
    tp.Bitwise(),
]
MORE_RULES = [
    *RULES,
    tp.Tolerance(1.3e-6, 1e-5),
    tp.Tolerance(0, 0.25),
    tp.Tolerance(0.5, 0.25),
    tp.Tolerance(3, 0),
    tp.Tolerance(1e-35, 1e-41),
    tp.ErrorSpec(1e-3, 0.5),
]
NUMPY_TYPES = [*NUMPY_INTS, bool, np.float16, np.float32, np.float64]


def check(actual, expected, rule, equal_nan=False, twin=None):
    """Assert that the verdict, each mark, the counts and the extremes are the twin's, to the bit."""
    twin = twin or twins.compare(actual, expected, rule, equal_nan)
    pair = prepare(actual, expected, CompareOptions(rule, equal_nan, check_dtype=False))
    with np.errstate(all="ignore"):
        stats = measure(pair, Grid.over(actual.shape, 8, 8), np.zeros(0, np.int64))
        assert proves_close(pair) == (not twin.mismatches)
    assert (
        np.flatnonzero(pair.comparator.mismatches([actual, expected])).tolist() == twin.mismatches
    )
    assert stats.mismatches == len(twin.mismatches)
    assert stats.nonfinite_mismatches == len(twin.nonfinite_mismatches)
    assert stats.first_nonfinite_mismatch == min(twin.nonfinite_mismatches, default=None)
    assert (stats.max_abs_error, stats.max_ulp_error) == (twin.max_abs_error, twin.max_ulp_error)
    # A 64-bit integer is rounded to float64 before it is divided.
    slack = 1e-15 if actual.dtype.kind in "iu" and actual.itemsize == 8 else 0
    assert stats.max_rel_error == pytest.approx(twin.max_rel_error, rel=slack, abs=0)
    worst = stats.worst_finite and -stats.worst_finite.negated_position
    assert worst == twin.worst
    if twin.mismatches:
        assert list(stats.locations.first) == twin.mismatches[:5]
        assert stats.locations.counts.sum() == len(twin.mismatches)
        assert stats.locations.nonfinite_counts.sum() == len(twin.nonfinite_mismatches)
        assert set(stats.locations.sample.flat.tolist()) <= set(twin.mismatches)
    return stats


def check_sides(stats, actual, expected):
    """Assert that each side's counts and extremes are exact, and that the sums agree to rounding."""
    for side, array in ((stats.actual, actual), (stats.expected, expected)):
        numbers = twins.to_numbers(array)
        finite = [number for number in numbers if math.isfinite(number)]
        first = next((i for i, number in enumerate(numbers) if not math.isfinite(number)), None)
        assert (side.low, side.high) == (min(finite, default=None), max(finite, default=None))
        assert (side.finite, side.zeros) == (len(finite), finite.count(0))
        assert (side.nans, side.first_nonfinite) == (sum(map(math.isnan, numbers)), first)
        if finite:
            total = twins.total(finite)
            slack = min(twins.total(map(abs, finite)) / 10**14, abs(total) / 1000)
            assert abs(Fraction(side.sums[0].total) - total) <= slack
    count, *sums = twins.norms(actual, expected)
    assert stats.norms.count == count
    for norm, wanted in zip(stats.norms[1:4], sums, strict=False):
        assert abs(norm - wanted) <= wanted / 10**13
    assert (stats.norms.product - sums[3]) ** 2 <= sums[0] * sums[1] / 10**26


@functools.cache
def pairs_of_codes(dtype):
    """Return every pair of codes of a type of one byte; of two, each code against a few others."""
    codes = every_code(dtype)
    if codes.itemsize == 1:
        actual, expected = np.repeat(codes, codes.size), np.tile(codes, codes.size)
    else:
        rng = np.random.default_rng(0)
        steps = rng.choice([-3, -2, -1, 0, 1, 2, 3, 17, 128, 2**15, 2**15 + 1, 12345], codes.size)
        actual, expected = codes[(np.arange(codes.size) + steps) % codes.size], codes
    return actual, expected, twins.ulp_distances(actual, expected)


@functools.cache
def twin_of_codes(dtype, rule):
    actual, expected, ulps = pairs_of_codes(dtype)
    return twins.compare(actual, expected, rule, ulps=ulps)


@pytest.mark.parametrize("rule", RULES, ids=repr)
@pytest.mark.parametrize("dtype", NARROW_FLOATS)
def test_every_code_of_the_narrow_types(path, dtype, rule):
    actual, expected, _ = pairs_of_codes(dtype)
    twin = twin_of_codes(dtype, rule)
    check(actual, expected, rule, twin=twin)

    # The quick pass must clear all the close pairs, and notice any one mismatch among them.
    options = CompareOptions(rule)
    close = np.delete(np.arange(actual.size), twin.mismatches)
    assert proves_close(prepare(actual[close], expected[close], options))
    for index in twin.mismatches[:: len(twin.mismatches) // 8 + 1] + twin.nonfinite_mismatches[-1:]:
        chosen = np.insert(close[:1500], min(index % 1500, close.size), index)
        assert not proves_close(prepare(actual[chosen], expected[chosen], options))


@pytest.mark.parametrize("dtype", NARROW_FLOATS)
def test_every_code_is_decoded_and_ranked(path, dtype):
    codes = every_code(dtype)
    values = as_floats(codes)
    exact = CompareOptions(tp.Tolerance(0, 0), equal_nan=True, check_dtype=False)
    assert proves_close(prepare(codes, values, exact))
    # A code passes against itself unless it is a NaN.
    for code in np.flatnonzero(~np.isfinite(values))[[0, -1]] if np.isnan(values).any() else []:
        same = codes[[0, code, 1]]
        assert proves_close(prepare(same, same.copy(), CompareOptions())) == np.isinf(values[code])
    # Consecutive values are one ulp apart, which needs no formula for a rank.
    ladder = np.unique(values[np.isfinite(values)])
    for other in (dtype, np.float64, np.longdouble):
        lower, upper = ladder[:-1].astype(dtype), ladder[1:].astype(other)
        neighbours = tp.compare(lower, upper, tp.Ulp(0), diagnose=False)
        assert (neighbours.mismatches, neighbours.max_ulp_error) == (lower.size, 1)
        assert tp.compare(lower[:1], upper[-1:], diagnose=False).max_ulp_error == lower.size


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BF16, ml_dtypes.float8_e4m3fn])
def test_a_wider_reference_is_rounded_to_the_nearest_even(path, dtype, rng):
    limits = ml_dtypes.finfo(dtype)
    scales = np.repeat(
        [float(limits.smallest_normal) / 4, float(limits.smallest_normal), 1, 50], 60
    )
    actual = (rng.standard_normal(scales.size) * scales).astype(dtype)
    above = (actual.view(f"u{actual.itemsize}") + 1).view(dtype)
    halfway = (as_floats(actual) + as_floats(above)) / 2
    for expected in (halfway, np.nextafter(halfway, 0), np.nextafter(halfway, 2 * halfway)):
        check(actual, expected, tp.Ulp(0))


@settings(max_examples=120)
@given(st.sampled_from(NUMPY_TYPES), filled_shapes, st.sampled_from(MORE_RULES), st.data())
def test_any_pair_in_any_layout(path, small_blocks, dtype, shape, rule, data):
    expected = data.draw(arrays(dtype, shape))
    actual = np.where(data.draw(arrays(bool, shape)), data.draw(arrays(dtype, shape)), expected)
    actual, expected = data.draw(relaid(actual)), data.draw(relaid(expected))
    stats = check(actual, expected, rule, equal_nan=data.draw(st.booleans()))
    check_sides(stats, actual, expected)


@settings(max_examples=100)
@given(st.sampled_from(NUMPY_TYPES), st.integers(1, 20), st.data())
def test_the_tolerances_that_are_suggested_pass(dtype, size, data):
    actual, expected = data.draw(arrays(dtype, (2, size)))
    result = tp.compare(actual, expected, rtol=0, atol=0, diagnose=False)._record.result
    if not result.max_abs_error or result.nonfinite_mismatches:
        return
    tolerances = find_passing_tolerances(result)
    assert tolerances.atol or result.max_abs_error > 1e308
    for name, amount in tolerances._asdict().items():
        if amount is not None:
            tolerance = {name: int(amount) if amount.isdigit() else float(amount)}
            assert tp.compare(actual, expected, **tolerance, diagnose=False).ok


@functools.cache
def changed_pair(dtype, change):
    """Return a pair that is several of the core's runs long, and ends within a vector."""
    rng, size, limits = np.random.default_rng(0), 1555, ml_dtypes.finfo(dtype)
    scale = float(limits.smallest_normal) if change == "tiny" else 1
    expected = (rng.standard_normal(size) * (rng.random(size) < 0.98) * scale).astype(dtype)
    values, wobble = as_floats(expected), rng.standard_normal(size)
    actual = {
        "noise": values * (1 + wobble * float(limits.eps)),
        "edge": values + np.sign(wobble) * (1e-5 + 1.6e-2 * np.abs(values)),
        "scale": 2 * values,
        "offset": values + 1,
        "unrelated": wobble,
        "tiny": values * 1.125,
        "late NaNs": np.where((np.arange(size) > 600) & (wobble > 1), np.nan, wobble),
    }[change]
    return actual.astype(dtype), expected


@pytest.mark.parametrize(
    "change", ["noise", "edge", "scale", "offset", "unrelated", "tiny", "late NaNs"]
)
@pytest.mark.parametrize("dtype", [np.float64, np.float32, BF16])
def test_blocks_of_several_runs(path, dtype, change):
    actual, expected = changed_pair(dtype, change)
    ulps = twins.ulp_distances(actual, expected)
    for rule in RULES:
        stats = check(actual, expected, rule, twin=twins.compare(actual, expected, rule, ulps=ulps))
    check_sides(stats, actual, expected)


@pytest.mark.parametrize(
    "pair", ["float32 float64", "float16 float32", "int8 uint8", "int32 float32", "float32 uint16"]
)
def test_sides_of_two_dtypes(path, pair, rng):
    actual, expected = ((rng.random(700) * 100).astype(name) for name in pair.split())
    for rule in RULES[:-1]:
        check(actual, expected, rule)


def test_the_first_of_equal_mismatches_is_the_worst_in_any_layout(path):
    expected = np.zeros((40, 50), np.float32, order="F")
    actual = expected.copy("F")
    actual[30, 2] = actual[3, 45] = 1
    assert check(actual, expected, tp.Tolerance(0, 0)).worst_finite.negated_position == -195
    actual[20, 1] = actual[2, 40] = np.nan
    check_sides(check(actual, expected, tp.Tolerance(0, 0)), actual, expected)
    assert tp.summarize(actual).first_nonfinite == (2, 40)


@pytest.mark.parametrize("shape", [(150, 70), (70, 3, 66)])
def test_large_tensors_that_lie_in_different_orders(path, shape, monkeypatch, rng):
    monkeypatch.setattr("tensorprint.sources.map_reduce.BLOCK_SIZE", 2**13)
    expected = rng.standard_normal(shape, np.float32)
    actual = np.where(rng.random(shape) < 0.01, expected * 2, expected)
    twin = twins.compare(actual, expected, RULES[0])
    for orders in ("FC", "CF", "FF"):
        check(actual.copy(orders[0]), expected.copy(orders[1]), RULES[0], twin=twin)


def test_tiny_values_beside_a_large_one_that_faces_a_nan_are_summed(path):
    actual, expected = np.array([1.0, 1e-200, 3e-200]), np.array([np.nan, 1e-200, 3e-200])
    check_sides(check(actual, expected, tp.Tolerance(0, 0)), actual, expected)


@pytest.mark.parametrize("rtol", [1e-7, 2e-7, 1.3e-6, 1e-3, 0.5, 3])
def test_a_pair_at_the_edge_of_the_tolerance(path, rtol, rng):
    options = CompareOptions(tp.Tolerance(rtol, 0))
    for scale, sign, steps in itertools.product((1, -1e30, 1e-37, 1e-43), (1, -1), range(-2, 3)):
        expected = ((1 + rng.random(5)) * scale).astype(np.float32)
        actual = expected.copy()
        actual[3] = float(expected[3]) * (1 + sign * rtol)
        actual.view(np.int32)[3] += steps
        passes = not twins.compare(actual, expected, options.rule).mismatches
        with np.errstate(all="ignore"):
            assert proves_close(prepare(actual, expected, options)) == passes
            assert proves_arrays_close(actual, expected, options) == (passes and path != "exact")


def test_the_tolerance_is_not_computed_with_a_fused_multiply_add(path, rng):
    rtol, atol = 0.1, 0.3
    expected = rng.random(600) / 64
    allowed = expected * rtol + atol
    fused = [float(Fraction(value) * Fraction(rtol) + Fraction(atol)) for value in expected]
    assert (allowed != fused).any()
    for error in (allowed, np.array(fused)):
        check(expected + error, expected, tp.Tolerance(rtol, atol))


@pytest.mark.parametrize("centre", [0, 1e9, -1e15])
@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_the_spread_of_values_far_from_zero(path, dtype, centre):
    summary = tp.summarize((centre + np.arange(2000) % 2).astype(dtype))
    assert (summary.mean, summary.std) == (centre + 0.5, 0.5)
