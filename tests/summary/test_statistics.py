import dataclasses
import json
import math
from collections import namedtuple
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from support import (
    BF16,
    NARROW_FLOATS,
    NUMPY_INTS,
    as_floats,
    every_code,
    peak_bytes,
    relaid,
    shapes,
)

import tensorprint as tp


def check_against_fractions(summary, numbers):
    finite = [Fraction(n) for n in numbers if math.isfinite(n)]
    assert summary.zeros == finite.count(0)
    assert (summary.nans, summary.infs) == (
        sum(map(math.isnan, numbers)),
        sum(map(math.isinf, numbers)),
    )
    first = next((nth for nth, n in enumerate(numbers) if not math.isfinite(n)), None)
    assert summary.first_nonfinite == (
        None if first is None else np.unravel_index(first, summary.shape)
    )
    if not finite:
        assert summary.min is summary.max is summary.mean is summary.std is None
        return
    mean = sum(finite) / len(finite)
    variance = sum((n - mean) ** 2 for n in finite) / len(finite)
    assert (summary.min, summary.max) == (min(finite), max(finite))
    slack = max(map(abs, finite)) / 10**14 + Fraction(2) ** -1074
    assert abs(Fraction(*summary.mean.as_integer_ratio()) - mean) <= slack
    std = Fraction(*summary.std.as_integer_ratio())
    assert abs(std**2 - variance) <= variance / 10**9 + 2 * std * Fraction(2) ** -1074


@given(st.sampled_from([*NUMPY_INTS, bool, np.float16, np.float32, np.float64]), shapes, st.data())
def test_any_dtype_layout_and_block_size(small_blocks, dtype, shape, data):
    values = data.draw(arrays(dtype, shape))
    summary = tp.summarize(data.draw(relaid(values)))
    check_against_fractions(summary, values.ravel().tolist())
    json.dumps(summary.to_dict(), allow_nan=False)


@pytest.mark.parametrize("dtype", NARROW_FLOATS)
def test_every_code(dtype):
    check_against_fractions(tp.summarize(every_code(dtype)), as_floats(every_code(dtype)).tolist())


@pytest.mark.parametrize(
    ("values", "field", "wanted"),
    [
        (np.ones(3000, BF16), "mean", 1),
        (1e9 + np.arange(1000) % 2, "std", 0.5),
        (2**62 + np.arange(1000) % 2, "std", 0.5),
        (np.array([2**63 - 1, 0]), "max", 2**63 - 1),
        (np.array([2**63 - 1, -(2**63)]), "mean", -0.5),
        (np.array([1.5e308, 1.5e308, 0]), "mean", 1e308),
        (np.array([1.5e308, -1.5e308]), "std", 1.5e308),
        (np.array([2.0**-1000, -(2.0**-1000)]), "std", 2.0**-1000),
        (np.array([3 + 4j, -3 + 4j]), "max", 5),
        (np.array([3 + 4j, -3 + 4j]), "mean", 4j),
        (np.array([3 + 4j, -3 + 4j]), "std", 3),
        (np.ma.array([1, np.nan, 99], mask=[0, 1, 1]), "max", 1),
        (np.ma.array([1, np.nan, 99], mask=[0, 1, 1]), "nans", 0),
        (np.array([np.finfo(np.longdouble).max] * 2), "max", np.finfo(np.longdouble).max),
        (np.arange(20), "histogram", (2,) * 10),
        (np.array(["a"]), "mean", None),
    ],
)
def test_right_values(values, field, wanted):
    assert getattr(tp.summarize(values), field) == wanted


def test_min_and_max_read_differently():
    assert "min 1000000000  max 1000000001" in tp.format_summary(1e9 + np.arange(2))


def test_a_sampled_histogram_keeps_an_outlier_and_both_halves_of_a_pattern():
    values = np.arange(2.0**21) % 2
    values[12345] = 4
    histogram = tp.summarize(values).histogram
    assert histogram[-1] >= 1
    assert histogram[0] == pytest.approx(histogram[2], rel=0.05)


def test_memory_is_bounded_for_any_strides():
    values = np.broadcast_to(np.arange(2.0**13), (2**13, 2**13)).T
    assert peak_bytes(lambda: tp.summarize(values)) < 32e6


def test_a_tree_is_a_table_in_which_nan_stands_out():
    State = dataclasses.make_dataclass("State", ["w", "pair"])
    tree = {"net": State(np.float32([1, np.nan, 3]), namedtuple("Pair", "a b")([0, 0], None))}
    assert tp.format_summary("state", tree).split("\n") == [
        "state:",
        "   name        dtype    shape  min  max  mean  std  histogram   zeros",
        "!  net.w       float32  [3]      1    3     2    1  █        █         nan 1 (first at [1])",
        "   net.pair.a  int64    [2]      0    0     0    0               100%",
        "   net.pair.b  object   []       -    -     -    -",
        "3 tensors, 6 elements, 36 B; NaN or inf in net.w",
    ]


def test_paths_that_read_the_same_hide_nothing():
    assert "2 tensors" in tp.format_summary({"a.b": 1, "a": {"b": 2}})


def test_a_tree_that_contains_itself():
    tree = {}
    tree["again"] = tree
    with pytest.raises(tp.TensorPrintError, match="contain itself"):
        tp.format_summary(tree)


def test_the_mean_reads_differently_from_close_ends():
    assert "max 1000000001  mean 1000000000.5" in tp.format_summary(1e9 + np.array([0, 1]))


@pytest.mark.parametrize("centre", [0, 0.9, 30, 1e4])
@pytest.mark.parametrize("scale", [1, 1e-25, 1e25])
def test_a_printed_summary_has_the_digits_of_the_full_one(centre, scale, rng):
    values = ((rng.standard_normal(2**16) + centre) * scale).astype(np.float32)
    values[0] = 0
    assert tp.format_summary(values) == str(tp.summarize(values))
    assert f"std {values.astype(float).std():.9g}" in tp.format_summary(values, float_precision=9)
