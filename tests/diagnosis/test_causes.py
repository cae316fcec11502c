import re

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import BF16

import tensorprint as tp
from benchmarks import planted
from benchmarks.planted import replaced

RANDOM = np.random.default_rng(0)
X, OTHER = RANDOM.standard_normal((2, 48, 64), np.float32)
NOISY = X * (1 + 1e-3 * OTHER)
INTEGERS = np.round(X * 300).astype(np.int32)
TOLERANCE = tp.Tolerance(1e-4, 1e-4)


def findings(actual, expected, rule=TOLERANCE):
    comparison = tp.compare(np.asarray(actual, expected.dtype), expected, rule)
    assert not comparison.ok
    assert "failed" not in str(comparison)
    return comparison.findings


def kinds(*pair):
    return [finding.kind for finding in findings(*pair)]


@pytest.mark.parametrize("shape", [(1536,), (48, 64), (2, 6, 12, 16)])
def test_planted_bugs(shape):
    found = planted.score(planted.cases(0, [shape]))
    assert len(found.missed) <= 0.02 * found.planted, found.missed
    assert len(found.wrong) <= 0.01 * found.total, found.wrong


def test_planted_bugs_from_samples_of_larger_tensors():
    cases = (case for case in planted.cases(0, [(320, 448)]) if "normal, float32" in case.name)
    assert planted.score(cases)[:2] == ([], [])


def test_the_expressions_can_be_pasted():
    checked = 0
    for case in planted.cases(0, [(48, 64), (2, 6, 12, 16)]):
        if "normal, float32" not in case.name or "tail" in case.name:
            continue
        for finding in tp.compare(case.actual, case.expected, case.rule).findings:
            if (
                match := re.search(r": (actual.*) ≈ (.*?)\. [A-Z]", finding.message)
            ) and ", ...]" not in match[0]:
                names = {"actual": case.actual, "expected": case.expected, "np": np}
                assert np.allclose(eval(match[1], names), eval(match[2], names), 1e-3, 1e-3), (
                    finding
                )
                checked += 1
    assert checked >= 25


@pytest.mark.parametrize(
    ("actual", "expected", "words"),
    [
        (
            X.reshape(4, 12, 64)[:, :, :12].swapaxes(1, 2),
            X.reshape(4, 12, 64)[:, :, :12],
            "axes 1 and 2 swapped",
        ),
        (X / 8, X, "1 over sqrt(64), the root of the length of axis 1"),
        (X * 64 / 63, X, "64/63"),
        (X * 1j, X + 0j, "1j"),
        (replaced(X, np.s_[32:], 0), X, "rows 32:48, the tail of 48 = 1 x 32 + 16"),
        (replaced(X.T, np.s_[15::16], OTHER.T), X.T, "every 16th row (actual[15::16])"),
        (X.astype(BF16), X, "rounded to bfloat16"),
        (np.floor(X * 9), X * 9, "np.floor"),
        (X * 3 - 2, X, "3 * expected - 2"),
        (X * OTHER[0] + OTHER[1], X, "plus an offset for each"),
        (X[np.arange(48) // 4 * 4], X, "copies of other rows"),
        (np.where(abs(X) > 2, np.inf, X * 32752), X * 32752, "an overflow of float16"),
        (replaced(X, (3, 4), np.nan), replaced(X, (3, 4), np.nan), "equal_nan=True"),
        (
            replaced(replaced(X, np.s_[:8, 8:16], OTHER), np.s_[24:32, 40:48], OTHER),
            X,
            "2 tiles of 8 x 8",
        ),
        (replaced(X, np.s_[:, 60:], 0) > 0, X > 0, "False"),
    ],
)
def test_specifics(actual, expected, words):
    assert words in findings(actual, expected)[0].message


@pytest.mark.parametrize(
    ("kind", "actual", "expected"),
    [
        ("permuted", (X[:, :48] + X[:, :48].T) * OTHER[:, :48], X[:, :48] + X[:, :48].T),
        ("shifted", np.roll(X, 1, 1) + 0.3 * OTHER, X),
        ("reversed", np.array([1.0, 0, 0]), np.array([0.0, 0, 1])),
        ("reordered", RANDOM.integers(0, 2, (500, 4)), RANDOM.integers(0, 2, (500, 4))),
        ("scaled", replaced(X, np.s_[40:], 0), X),
        ("scaled", OTHER * np.eye(48, 64), X * np.eye(48, 64)),
        ("offset", 1000 + OTHER, X),
        ("unwritten", OTHER * (OTHER > 2), X * (X > 2)),
        ("region", np.tril(OTHER), np.tril(X)),
        ("periodic", replaced(OTHER, np.s_[:, ::2], 0), replaced(X, np.s_[:, ::2], 0)),
        ("repeated", np.tile(OTHER[0], (48, 1)), np.tile(X[0], (48, 1))),
        ("rounded", OTHER.astype(BF16), X),
        ("rounded", replaced(X * 1e-5, np.s_[40:], 0), X * 1e-5),
        ("saturated", replaced(abs(X), np.s_[40:], 0), abs(X)),
        ("wrapped", INTEGERS + 256, INTEGERS),
        ("wrapped", INTEGERS[::-1] // 200 * 16, INTEGERS // 200 * 16),
        ("nonfinite", np.roll(np.where(X > 1, -np.inf, X), 1, 0), np.where(X > 1, -np.inf, X)),
        ("noise", replaced(X, np.s_[40:], NOISY), X),
        ("noise", X + 1e-3 * np.sin(3 * X), X),
        ("noise", replaced(X, OTHER > 2, NOISY), X),
    ],
)
def test_look_alikes_are_not_claimed(kind, actual, expected):
    assert kind not in kinds(actual, expected, tp.Tolerance(1e-5, 0))


@settings(max_examples=300)
@given(
    st.lists(st.integers(2, 24), min_size=1, max_size=4).filter(
        lambda shape: np.prod(shape) < 30000
    ),
    st.sampled_from(list(planted.DATA)),
    st.sampled_from([np.float32, BF16, np.int32]),
    st.sampled_from([0.001, 0.01, 0.1, 0.5, 1]),
    st.integers(0, 2**32),
)
def test_random_corruption_gets_no_cause(shape, data, dtype, share, seed):
    rng = np.random.default_rng(seed)
    expected = planted.DATA[data](rng, shape) * 200
    actual = np.where(rng.random(shape) < share, rng.standard_normal(shape) * 400, expected)
    assert tp.compare(actual.astype(dtype), expected.astype(dtype)).findings == ()


def test_a_bug_beneath_noise_that_also_fails():
    assert kinds(replaced(NOISY, np.s_[44:], 0), X) == ["unwritten", "noise"]
    assert kinds(NOISY[::-1], X) == ["reversed"]


def test_two_bugs():
    assert kinds(replaced(2 * X, OTHER > 2, np.nan), X) == ["nonfinite", "scaled"]
    assert kinds(replaced(X[:, ::-1], np.s_[32:], 0), X) == ["unwritten", "reversed"]


@pytest.mark.parametrize("rule", [tp.Ulp(2), tp.Bitwise(), tp.ErrorSpec(1e-3)])
def test_other_rules(rule):
    assert kinds(X * np.float32(3), X, rule) == ["scaled"]
    assert kinds(np.roll(X, 3, 0), X, rule) == ["shifted"]


def test_narrow_types():
    fp8 = X.astype(ml_dtypes.float8_e4m3fn)
    assert kinds(fp8.T.reshape(48, 64), fp8, None) == ["permuted"]


@pytest.mark.parametrize(
    ("actual", "words"),
    [
        (X.T, "actual ≈ expected.T."),
        (X.reshape(64, 48), "actual ≈ expected.reshape(64, 48)."),
        (X.T.ravel(), "expected.T.reshape(3072)"),
        (OTHER.T, "No transpose or reshape makes"),
        (X[1:], "No transpose or reshape can"),
    ],
)
def test_different_shapes(actual, words):
    assert words in " ".join(str(tp.compare(actual, X)).split())


def test_a_large_file_is_diagnosed_from_a_sample_and_says_so(tmp_path, rng):
    expected = rng.standard_normal((1500, 1500), np.float32)
    np.save(tmp_path / "e.npy", expected)
    np.savez_compressed(tmp_path / "e.npz", x=expected)
    for stored in (tp.load(tmp_path / "e.npy"), tp.load(tmp_path / "e.npz")["x"]):
        (finding,) = tp.compare(expected.T, stored).findings
        assert "axes 0 and 1 swapped" in finding.message
        assert "sample" in finding.message


def test_diagnosis_cannot_hide_a_verdict(monkeypatch):
    monkeypatch.undo()  # of the fixture that makes such a failure raise
    monkeypatch.setattr("tensorprint.diagnosis.detectors.nonfinite.detect", lambda evidence: 1 / 0)
    comparison = tp.compare(-X, X)
    assert (comparison.ok, comparison.mismatches) == (
        False,
        tp.compare(-X, X, diagnose=False).mismatches,
    )
    assert "The search for a cause failed" in str(comparison)


def test_another_formula_gets_a_hint_and_no_finding(rng):
    other = tp.compare(X * np.tanh(np.abs(X)), X)
    assert not other.findings and "smooth function" in " ".join(str(other).split())
    for junk in (rng.standard_normal(X.shape) * size for size in (1, 1e-4)):
        assert "smooth" not in str(tp.compare(junk.astype(X.dtype), X))


@pytest.mark.parametrize("seed", range(4))
def test_a_rare_nan_and_inf_are_both_named_whichever_the_sample_holds(seed):
    rng = np.random.default_rng(seed)
    expected = rng.standard_normal((1000, 400))
    actual = np.where(np.arange(400) < 380, expected, 0)
    actual.flat[rng.integers(actual.size, size=2)] = np.nan, np.inf
    nonfinite, unwritten = tp.compare(actual, expected).findings
    assert (nonfinite.message[:22], unwritten.kind) == ("actual has NaN and inf", "unwritten")


def said(actual, expected, *rule):
    return " ".join(tp.compare(actual, expected, *rule).format(long_report=True).split())


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("length", "dropped"), [(4097, 1), (513, 1), (260, 4)])
def test_a_dropped_tail_of_a_product_is_neither_noise_nor_a_period(length, dropped, seed):
    a, b = np.random.default_rng(seed).normal(size=(2, 128, length))
    pair = [(a[:, :n] @ b[:, :n].T).astype(BF16) for n in (length - dropped, length)]
    assert not tp.compare(*pair).findings
    assert "nearly a matrix of rank" in said(*pair)


@pytest.mark.parametrize(
    "pair",
    [
        lambda a, e: (a, 1000 * e),
        lambda a, e: (1 + a / 1000, e),
        lambda a, e: (np.exp(a) / np.exp(a).sum(), e),
        lambda a, e: (100 + a, 100 + e),
        lambda a, e: (1e6 + a, 1e6 + e),
        lambda a, e: ((1 + a / 400).astype(BF16), (1 + e / 10).astype(BF16)),
        lambda a, e: (2**60 + (20 * a).astype(int), 2**60 + (20 * e).astype(int)),
    ],
)
def test_unrelated_values_get_no_cause_whatever_their_scale_and_mean(pair, rng):
    assert not tp.compare(*pair(*rng.normal(size=(2, 64, 64)))).findings


RAMP, TIMES = np.arange(4096.0).reshape(64, 64), 17 * 10**17 + np.arange(100) * 10**9
HALF_NAN, FINE = np.where(RAMP < 2048, np.nan, RAMP), np.sin(RAMP) * 90


@pytest.mark.parametrize(
    ("actual", "expected", "words"),
    [
        (HALF_NAN, HALF_NAN, "cause: both sides are NaN in the same places"),
        (HALF_NAN * 0, HALF_NAN * 0, "cause: both sides are NaN in the same places"),
        ([np.inf, 1], [-np.inf, 1], "same places, of another kind or sign"),
        (TIMES + 1, TIMES, "actual ≈ expected + 1."),
        (TIMES - 1000, TIMES, "actual ≈ expected - 1000."),
        (FINE * 2e160, FINE * 1e160, "actual ≈ 2 * expected"),
        (np.roll(RAMP, 1, 0), RAMP, "np.roll(expected, 1, axis=0)"),
        (FINE.astype(np.int8), FINE.round().astype(np.int8), "one int8 step nearer to zero"),
        (np.floor(FINE).astype(int), FINE.round().astype(int), "one int64 step lower"),
        (np.full(64, complex(np.nan)), np.full(64, complex(np.inf)), "of another kind"),
    ],
)
def test_causes_in_awkward_data(actual, expected, words):
    assert words in said(actual, expected)


def test_differences_that_only_a_strict_rule_sees():
    truncated = (np.float32(FINE).view(np.uint32) >> 16).astype(np.uint16).view(BF16)
    assert "one bfloat16 step nearer to zero" in said(truncated, FINE.astype(BF16), tp.Ulp(0))
    assert "zeros of opposite sign" in said(np.zeros(64), -np.zeros(64), tp.Bitwise())


def test_one_more_nan_among_many_shared_ones_is_not_explained_away():
    expected = np.repeat([np.nan, 1], 2**19)
    actual = expected.copy()
    assert "if that is intended. This explains all 524'288" in said(actual, expected)
    actual[-5] = np.nan
    assert "but some NaN or inf differ" in said(actual, expected)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


@pytest.mark.parametrize("shape", [(64, 48), (512, 384)])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_slightly_different_activation_is_not_noise(shape, dtype):
    x = normal(*shape)
    tanh_gelu = x / 2 * (1 + np.tanh(0.79788 * (x + 0.044715 * x**3)))
    for pair in (
        (np.maximum(x, x / 100), np.maximum(x, 0)),
        (x / (1 + np.exp(-1.702 * x)), tanh_gelu),
    ):
        assert "cause: the errors look like" not in said(*(side.astype(dtype) for side in pair))


@pytest.mark.parametrize("shape", [(256, 256), (512, 384)])
@pytest.mark.parametrize(
    ("index", "values", "words"),
    [
        (np.s_[128:], 0, "(actual[128:"),
        (np.s_[16:], np.nan, "actual is NaN in rows 16:"),
        (np.s_[:, 1::2], 0, "every 2nd column"),
        (np.s_[5, 7], -np.inf, "actual has -inf"),
    ],
)
def test_places_are_told_plainly_at_any_size(shape, index, values, words):
    for seed in range(3):
        assert words in said(
            replaced(normal(*shape, seed=seed), index, values), normal(*shape, seed=seed)
        )


@pytest.mark.parametrize("shape", [(64, 48), (512, 384)])
def test_bugs_under_noise_that_fails_here_and_there(shape):
    exact = normal(*shape)
    noise = 1 + 3e-4 * normal(*shape, seed=1)
    swapped, border = exact.copy(), normal(*shape, seed=2)
    swapped[[3, 17]], border[1:-1, 1:-1] = exact[[17, 3]], 0
    for actual, words in (
        (swapped, "cause: rows 3 and 17 are swapped"),
        (exact + border, "a border of axes 0 and 1, 1 wide"),
        (np.minimum(exact, 1.5), "clamped from above"),
    ):
        assert words in said(np.float16(actual * noise), np.float16(exact))
