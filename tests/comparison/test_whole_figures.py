"""The relative L2 error and the cosine, the rule made of them, means, and broadcasting."""

import math
import re
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from support import BF16

import tensorprint as tp


def slow_figures(actual, expected):
    pairs = zip(*(side.astype(object).ravel() for side in (actual, expected)), strict=True)
    pairs = [(Fraction(a), Fraction(e)) for a, e in pairs if math.isfinite(a) and math.isfinite(e)]
    own, other = (sum(pair[side] ** 2 for pair in pairs) for side in (0, 1))
    product, error = sum(a * e for a, e in pairs), sum((a - e) ** 2 for a, e in pairs)

    def root(ratio):
        log = (math.log(ratio.numerator) - math.log(ratio.denominator)) / 2 if ratio else -math.inf
        return math.exp(log) if log < 709.7 else math.inf

    cosine = (
        root(product**2 / (own * other)) * (-1 if product < 0 else 1) if own and other else None
    )
    return root(error / other) if other else None, cosine


def check(actual, expected, digits):
    found = tp.compare(actual, expected, diagnose=False)
    error, cosine = slow_figures(actual, expected)
    assert (
        found.rel_l2_error == (error and pytest.approx(error, rel=10**-digits, abs=1e-300))
        or error < 1e-300
    )
    assert found.cosine == (None if cosine is None else pytest.approx(cosine, abs=10**-digits))


@settings(max_examples=300)
@given(st.sampled_from(["f2", "f4", "f8", "i8", "u8", "u1"]), st.integers(0, 70), st.data())
def test_any_pair_has_the_figures_of_exact_arithmetic(small_blocks, dtype, size, data):
    expected, other = data.draw(arrays(dtype, (2, size)))
    check(
        np.where(data.draw(arrays(bool, size)), other, expected),
        expected,
        5 if dtype[1] < "8" else 9,
    )


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
@pytest.mark.parametrize("factor", [1 + 1e-6, -1, 1e-7])
@pytest.mark.parametrize("changed", [np.s_[:], np.s_[:9]])
def test_large_float32_blocks(scale, factor, changed, rng):
    expected = np.float32(rng.normal(size=5000) * scale)
    actual = expected.copy()
    actual[changed] *= factor
    check(actual, expected, 6)


def test_the_figures_are_reported_for_tensors_and_trees():
    found = tp.compare([3j, 0], [3j, 4])
    assert (found.rel_l2_error, found.cosine, found.to_dict()["cosine"]) == (0.8, 0.6, 0.6)
    assert "relative L2 error 0.8, cosine 0.6000" in found.format(long_report=True)
    tree = tp.compare({"a": [3.0], "b": [3.0, 0]}, {"a": [3.0], "b": [3.0, 4]})
    assert tree.rel_l2_error == pytest.approx(4 / 34**0.5)
    assert "rel L2 0.8, cosine 0.6000" in str(tree)
    assert tp.compare([1.0], [[1.0]]).rel_l2_error is tp.compare([1.0], [0.0]).cosine is None


@pytest.mark.parametrize("size", [2, 2**21])
def test_the_rule_is_on_the_whole_tensor(size, cli):
    expected = np.full(size, 2, np.float32)
    actual = expected.copy()
    actual[1] = 3
    edge = 0.5 / math.sqrt(size)
    tp.assert_close(actual, expected, tp.RelativeL2(edge * (1 + 1e-12)))
    with pytest.raises(tp.MismatchError, match="relative L2 error is") as failure:
        tp.assert_close(actual, expected, tp.RelativeL2(edge * (1 - 1e-12)), outliers=5)
    assert failure.value.comparison.worst.index == (1,)
    np.save("a", actual)
    np.save("e", expected)
    status, out, _ = cli("diff", "a.npy", "e.npy", "--rel-l2", edge / 2)
    assert status == 1
    advice = re.search(r"with (--rel-l2 \S+)\.", out)
    if size == 2:  # An error of 35% is no rounding.
        assert advice is None
    else:
        assert cli("diff", "a.npy", "e.npy", *advice[1].split())[0] == 0


@pytest.mark.parametrize(
    ("actual", "expected", "ok"),
    [
        ([1, np.nan], [1, 1.0], False),
        ([1, np.nan], [1, np.nan], False),
        ([1, np.inf], [1, -np.inf], False),
        ([1, np.inf], [1, np.inf], True),
        ([1e-300, 0], [0.0, 0], False),
        ([0.0, 0], [0.0, 0], True),
        ([-1.7e308], [1.7e308], False),
        (["a"], ["b"], False),
        (np.ma.array([1, 2], mask=[0, 1]), [1, 2], False),
    ],
)
def test_the_rule_at_its_edges(actual, expected, ok):
    assert tp.compare(actual, expected, tp.RelativeL2(0.5)).ok == ok
    if not ok:
        with pytest.raises(tp.MismatchError):
            tp.assert_close(actual, expected, tp.RelativeL2(0.5))


def test_a_pass_under_a_large_atol_says_that_it_shows_little(rng):
    tiny = np.float32(rng.normal(size=100) * 1e-7)
    assert "atol is larger than most" in repr(tp.compare(-tiny, tiny))
    assert "atol is larger than most" in repr(tp.compare({"x": -tiny}, {"x": tiny}))
    assert "atol is larger" not in repr(tp.compare(np.eye(9), np.eye(9)))


@pytest.mark.parametrize(
    "make",
    [
        lambda x: np.float32(1000.1 + 1e-4 * x),
        lambda x: np.float32(x - x.mean()),
        lambda x: np.float32(np.r_[1e12, x, -1e12]),
        lambda x: np.r_[1e22, x, -1e22],
        lambda x: np.r_[1e17, 1, -1e17],
        lambda x: np.float32(x).astype(BF16),
    ],
)
@pytest.mark.parametrize("precision", [3, 9])
def test_every_printed_digit_of_a_mean_is_right(make, precision, rng):
    values = make(rng.normal(size=2**20))
    true = math.fsum(values.astype(float).tolist()) / values.size
    report = tp.compare(values, values).format(float_precision=precision, long_report=True)
    for said in (report, tp.format_summary(values, float_precision=precision)):
        shown = re.search(r"mean (\S+)", said)[1]
        digits = len(shown.partition("e")[0].replace(".", "").lstrip("-0"))
        assert float(shown) == pytest.approx(true, rel=10 ** (1 - max(digits, 3)), abs=0)


def test_only_expected_is_broadcast_and_never_to_nothing(tmp_path):
    rows = np.tile(np.arange(3.0), (4, 1))
    np.save(tmp_path / "row.npy", rows[0])
    for expected in (
        rows[0],
        rows[:1],
        [0, 1, 2.0],
        tp.load(tmp_path / "row.npy"),
        np.ma.array(rows[0], mask=False),
    ):
        tp.assert_equal(rows, expected, broadcast=True)
        assert tp.compare(rows[::-1, ::-1], expected, broadcast=True).mismatches == 8
        assert "broadcast=True" in str(tp.compare(rows, expected))
    tp.assert_close({"x": np.zeros((2, 2))}, {"x": 0}, broadcast=True)
    for actual, expected in (
        (rows[0], rows),
        (rows[:0], 1.0),
        (rows[:0], rows[0]),
        (rows, rows[:, 0]),
    ):
        failed = tp.compare(actual, expected, broadcast=True)
        assert not failed.ok and "broadcast=True" not in str(failed)


def test_a_sequence_of_arrays_faces_one_array_as_stacked():
    whole = np.arange(24.0).reshape(2, 3, 4)
    for parts in (list(whole), tuple(whole), [list(each) for each in whole]):
        tp.assert_equal(parts, whole)
        assert tp.compare(whole + (whole == 17), parts).first.index == (1, 1, 1)
    assert not tp.compare([whole[0], whole[1, :2]], whole).ok
    assert not tp.compare(list(np.float32(whole)), whole).ok


@pytest.mark.parametrize(
    ("actual", "expected", "rule"),
    [
        (np.float32([2**60 + 2**45]), np.int64([2**60]), None),
        (np.float32([1, 2]), np.float64([1, 2.0003]), None),
        (np.array([np.nan, 2]), np.array([np.nan, 2.0003]), tp.ErrorSpec(0)),
    ],
)
def test_a_printed_tolerance_passes_with_all_that_it_names(actual, expected, rule):
    said = re.search(
        r"Would pass with (.*)\.", tp.compare(actual, expected, rule).format(line_width=200)
    )[1]
    choices, _, needs = said.partition(", given ")
    for choice in choices.split(" or "):
        assert tp.compare(actual, expected, **eval(f"dict({choice}, {needs.replace(' and', ',')})"))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.longdouble])
def test_a_mask_of_the_lowest_value_in_a_large_tensor(dtype):
    values = np.ones(20_000, dtype)
    values[7] = np.finfo(dtype).min
    assert tp.compare(values, values).ok and tp.compare(values, values / 2).mismatches == 20_000
    assert "min -" in tp.format_summary(values)
