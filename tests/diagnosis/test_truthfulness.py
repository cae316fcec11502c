"""The report says nothing that it has not checked."""

import json
import pickle
import re

import ml_dtypes
import numpy as np
import pytest
from support import BF16

import tensorprint as tp
from benchmarks.planted import replaced
from tensorprint.tosa import Compliance


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def said(actual, expected, *rule, **keywords):
    report = tp.compare(actual, expected, *rule, **keywords).format(long_report=True)
    return " ".join(report.split())


def any_order(e, rng):
    return rng.permutation(e.ravel()).reshape(e.shape)


def numbers(shape, rng):
    return rng.uniform(2, 3, shape)


PLANTED = [
    ("rounding", lambda e, r: e.astype(BF16)),
    ("rounding", lambda e, r: np.round(e * 3) / 3),
    ("clamping", lambda e, r: e.clip(None, np.median(e))),
    ("one fill value", lambda e, r: np.where(r.random(e.shape) < 0.8, 7, e)),
    ("a scale", lambda e, r: 3 * e),
    ("a scale", lambda e, r: 3 * e + 1),
    ("an offset", lambda e, r: 3 * e + 1),
    ("a scale", lambda e, r: e * numbers((*e.shape[:-1], 1), r)),
    ("a scale", lambda e, r: np.where(r.random(e.shape) < 0.6, 3 * e, e)),
    ("an offset", lambda e, r: e + 2),
    ("an offset", lambda e, r: e + numbers(e.shape[-1:] if e.ndim > 1 else (), r)),
    ("a repeated slice", lambda e, r: np.broadcast_to(e[:1], e.shape)),
    ("a repeated slice", lambda e, r: e[np.arange(len(e)) // 2 * 2]),
    ("a flip", lambda e, r: e[..., ::-1]),
    ("a shift", lambda e, r: np.roll(e, 1, -1)),
    ("a shift", lambda e, r: np.roll(e, e.size // 3)),
    ("a shift", lambda e, r: np.r_[np.zeros(e.size // 3), e.ravel()][: e.size].reshape(e.shape)),
    ("a transpose", lambda e, r: e.T.reshape(e.shape)),
    ("a reordering", any_order),
    ("noise", lambda e, r: e + r.normal(size=e.shape) / 10),
    ("noise", lambda e, r: e + r.normal(size=e.shape) / 1000),
]
SHAPES = [
    (3,),
    (4,),
    (2, 3),
    (7,),
    (3, 3),
    (2, 2, 3),
    (4, 5),
    (33,),
    (9, 14),
    (5, 6, 7),
    (3, 700),
    (64, 48),
]


@pytest.mark.parametrize("shape", [*SHAPES, (2**18,), (700, 900)], ids=str)
def test_a_planted_cause_is_never_ruled_out(shape):
    for seed in range(3 if shape in SHAPES else 1):
        rng, expected = np.random.default_rng(seed), normal(*shape, seed=seed + 9)
        for nth, (name, plant) in enumerate(PLANTED):
            report = said(np.float32(plant(expected, rng)), expected)
            assert name not in "".join(re.findall(r"Ruled out: [^.]*", report)), (nth, seed, report)


def test_what_the_data_contradicts_is_ruled_out():
    assert (
        "Ruled out: rounding, clamping, one fill value, a scale, an offset, a repeated slice, a flip,"
        " a shift, a transpose, a reordering." in said(normal(48, 64), normal(48, 64, seed=1))
    )


def only_finding(actual, expected):
    (finding,) = tp.compare(actual, expected).findings
    assert json.loads(json.dumps(finding.details)) == finding.details
    if code := finding.details.get("expression"):
        sides = (
            eval(side, {"np": np, "actual": actual, "expected": expected})
            for side in code.split(" ≈ ")
        )
        assert np.allclose(*(side.astype(float) for side in sides), 1e-3, 1e-3)
    return finding


def test_tiny_tensors_get_their_cause():
    assert only_finding(np.float32([4, 3, 2, 1]), np.float32([1, 2, 3, 4])).kind == "reversed"
    details = only_finding(3 * normal(2, 3) + 1, normal(2, 3)).details
    assert (details["factor"], details["offset"]) == pytest.approx((3, 1), 1e-5)


@pytest.mark.parametrize(
    ("shape", "shift", "axis"),
    [
        ((2**18,), 5000, 0),
        ((2**18,), 1, 0),
        ((50,), -1, 0),
        ((600, 700), 2, 1),
        ((600, 700), 99999, None),
        ((40, 50), (3, 5), (0, 1)),
    ],
)
def test_a_roll_is_named_with_its_wrap(shape, shift, axis):
    expected = normal(*shape)
    finding = only_finding(np.roll(expected, shift, axis), expected)
    assert finding.details["wraps"] and f"np.roll(expected, {shift}" in finding.message


ROWS, COLUMNS = np.indices((256, 64))
ORDERS = {
    "tiles": lambda e: e.reshape(2, 4, 32, -1, 4).transpose(0, 3, 2, 1, 4).reshape(e.shape),
    "heads": lambda e: e.reshape(256, 4, 8, 2).swapaxes(2, 3).reshape(e.shape),
    "xor": lambda e: e[ROWS, COLUMNS ^ (ROWS % 8 * 8)],
    "lanes": lambda e: e[ROWS ^ 1, COLUMNS ^ 5],
}


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu])
@pytest.mark.parametrize("order", ORDERS)
def test_a_swizzle_gets_the_expression_that_makes_it(order, dtype):
    expected = np.exp(normal(256, 64)).astype(dtype)
    finding = only_finding(ORDERS[order](expected), expected)
    assert (finding.kind, "expression" in finding.details) == ("reordered", True)


@pytest.mark.parametrize("dtype", [np.float32, BF16, np.int8])
@pytest.mark.parametrize(
    ("shape", "extent"),
    [
        ((64, 96), (16, 8)),
        ((64, 96), (1, 96)),
        ((64, 96), (64, 96)),
        ((1024, 768), (32, 16)),
        ((1024, 768), (1024, 768)),
    ],
)
def test_any_other_order_is_told_with_its_extent(shape, extent, dtype, rng):
    expected = (normal(*shape) * 20).astype(dtype)
    tiles = expected.reshape(-1, extent[0], shape[1] // extent[1], extent[1]).swapaxes(1, 2)
    mixed = rng.permuted(tiles.reshape(-1, extent[0] * extent[1]), axis=1).reshape(tiles.shape)
    finding = only_finding(mixed.swapaxes(1, 2).reshape(shape), expected)
    assert (finding.kind, finding.details["extent"]) == ("reordered", list(extent))


def test_two_swapped_values_are_the_same_values():
    expected = normal(40, 50)
    actual = replaced(replaced(expected, (3, 4), expected[30, 9]), (30, 9), expected[3, 4])
    assert only_finding(actual, expected).kind == "reordered"


def test_a_cause_is_judged_on_the_elements_that_pass_too():
    expected = replaced(np.clip(8 * normal(37, 128), -15, 15), (5, 9), 20.5615)
    for actual, atol, words in (
        (np.float32(expected.astype(BF16)), 0.06, "rounded to bfloat16"),
        (expected * np.float32(1.01), 0.2, "times 1.01"),
    ):
        report = said(actual, expected, atol=atol)
        assert words in report and "the one mismatch, and holds for all 4'736 elements" in report


def test_a_place_is_no_cause_and_gets_no_guess():
    expected, tiles = (
        normal(96, 96),
        np.kron([[0, 0, 1], [0, 0, 1], [1, 1, 1]], np.ones((32, 32), "f4")),
    )
    report = said(np.float32(expected + tiles * normal(96, 96, seed=1)), expected, atol=0.02)
    assert "Location: the mismatches are confined to 5 tiles of 32 x 32" in report
    assert "Likely cause" not in report and "?" not in report


def test_confined_means_nearly_all():
    expected = normal(64, 256)
    actual = expected + normal(64, 256, seed=1) / 1000
    actual[:, [17, 199]] += normal(64, 2, seed=2)
    assert "the largest errors lie in columns 17, 199" in said(actual, expected)


def test_errors_that_merely_grow_past_the_rule_have_no_place():
    terms = normal(8, 4000)
    assert not tp.compare(np.cumsum(terms, 1), np.float32(np.cumsum(terms, 1, float))).findings


@pytest.mark.parametrize("period", [50, 2, 0.64])
def test_an_error_that_is_a_wave_is_not_noise(period):
    at, expected = np.arange(4096), normal(4096)
    assert not tp.compare(np.float32(np.sin((at + 0.5) / 50)), np.float32(np.sin(at / 50))).findings
    assert not tp.compare(np.float32(expected + np.cos(at / period) / 1000), expected).findings


def test_noise_beyond_the_dtype_gets_no_tolerance():
    expected = normal(64, 64)
    finding = only_finding(expected + normal(64, 64, seed=1) / 200, expected)
    assert "more than rounding in float32 explains" in finding.message
    assert "atol" not in finding.message and not finding.details["within_dtype"]
    assert "too large for rounding" in said(expected + normal(64, 64, seed=1) / 10, expected)


def test_a_tosa_rule_with_bounds_diagnoses_a_transpose():
    x = normal(6, 9)
    rule = Compliance({"mode": "ABS_ERROR", "data_type": "FP32"}, np.ones(x.shape))
    assert "expected.T" in said(x.T, np.float64(x), rule)


def test_details_are_data_that_travels():
    result = tp.compare(replaced(normal(48, 64), np.s_[:, 60:], 0), normal(48, 64))
    assert result.to_dict()["findings"][0]["details"] == result.findings[0].details == {
        "value": 0, "region": [[[0, 48]], [[60, 64]]], "explained": 192, "sampled": False, "local": False,
    }  # fmt: skip
    assert {*pickle.loads(pickle.dumps(result)).findings} == {*result.findings}
