"""The mismatches that a cause leaves over are counted, and one of them is located."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import tensorprint as tp
from tensorprint.diagnosis import coverage


def normal(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def one_line(comparison):
    return " ".join(str(comparison).split())


@pytest.mark.parametrize(
    ("shape", "filled", "stray"),
    [
        ((64, 100), np.s_[:, 96:], (5, 7)),
        ((600, 700), np.s_[:, 696:], (5, 7)),
        ((2048, 1000), np.s_[:, 992:], (1999, 3)),
        ((2048, 1000), np.s_[:, 992:], (1999, 991)),
        ((2048, 1000), np.s_[1024:], (17, 500)),
        ((3, 5, 300, 200), np.s_[:, :, 256:], (2, 1, 0, 199)),
        ((2**21,), np.s_[2**20 :], (12345,)),
    ],
)
@pytest.mark.parametrize("error", [0.01, 50])
def test_one_wrong_element_beside_a_zeroed_tail(shape, filled, stray, error):
    expected = normal(shape)
    actual = expected.copy()
    actual[filled] = 0
    actual[stray] += error
    comparison = tp.compare(actual, expected)
    (finding,) = comparison.findings
    assert finding.kind == "unwritten"
    assert not finding.details["sampled"]
    assert finding.details["explained"] == comparison.mismatches - 1
    assert (finding.details["unexplained"], finding.details["unexplained_at"]) == (1, list(stray))
    assert f"1 mismatch is left unexplained, at {list(stray)}." in one_line(comparison)


@pytest.mark.parametrize("shape", [(48, 64), (700, 900)])
def test_the_largest_of_several_leftovers_is_located(shape):
    expected = normal(shape)
    actual = expected[::-1].copy()
    actual[[3, 20, 40], [9, 1, 33]] += [20, 90, 30]
    (finding,) = tp.compare(actual, expected).findings
    assert finding.kind == "reversed"
    assert "3 mismatches are left unexplained, the largest at [20, 1]." in finding.message


def test_the_edge_of_a_shift_is_counted_exactly():
    expected = normal((700, 900))
    actual = np.hstack([normal((700, 2), seed=1), expected[:, :-2]])
    (finding,) = tp.compare(actual, expected, atol=1e-3).findings
    at_edge = np.count_nonzero(np.abs(actual - expected)[:, :2] > 1e-3)
    assert (finding.kind, finding.details["unexplained"]) == ("shifted", at_edge)


def test_a_count_that_is_too_costly_is_given_as_an_estimate(monkeypatch):
    monkeypatch.setattr(coverage, "_MAX_RECOUNT_OF_ESTIMATE", 2**17)
    expected = normal((700, 900))
    actual = np.hstack([normal((700, 20), seed=1), expected[:, :-20]])
    (finding,) = tp.compare(actual, expected).findings
    assert finding.details["sampled"] and "About " in finding.message
    assert finding.details["unexplained"] == pytest.approx(700 * 20, rel=0.4)
    assert finding.details["unexplained_at"][1] < 20


def test_a_sample_never_claims_every_mismatch():
    expected = normal((700, 900))
    comparison = tp.compare(2 * expected, expected)
    (finding,) = comparison.findings
    assert finding.details["sampled"] and "100%" not in finding.message
    assert "the others were not checked" in finding.message
    assert "on a sample" in one_line(comparison)


def test_a_tail_alone_is_counted_exactly_and_leaves_nothing():
    expected = normal((2048, 1000))
    actual = np.where(np.arange(1000) < 992, expected, 0)
    comparison = tp.compare(actual, expected)
    details = comparison.findings[0].details
    assert (details["explained"], details["sampled"]) == (comparison.mismatches, False)
    assert "unexplained" not in details


def test_two_causes_leave_over_only_what_neither_explains():
    expected = normal((48, 64))
    actual = 2 * expected
    actual[5, 5], actual[9, 9] = np.nan, 70
    first, second = tp.compare(actual, expected).findings
    assert "unexplained" not in first.details
    assert (second.details["unexplained"], second.details["unexplained_at"]) == (1, [9, 9])


@given(arrays(bool, array_shapes(max_dims=4, max_side=5), elements=st.booleans()))
def test_boxes_cover_each_true_entry_once(mask):
    times_covered = np.zeros(mask.shape, int)
    for box in coverage._cover_with_boxes(mask):
        times_covered[box] += 1
    assert (times_covered == mask).all()
