import gc
import json
import math
import os
import pathlib
import pickle
import re
import threading
import weakref

import ml_dtypes
import numpy as np
import pytest
from support import BF16, peak_bytes

import tensorprint as tp

FP8 = ml_dtypes.float8_e4m3fn
NAN, INF = math.nan, math.inf


def passes(actual, expected, *rule, **options):
    """The verdict, which the quick path and the measuring path must share."""
    comparison = tp.compare(actual, expected, *rule, **options)
    try:
        tp.assert_close(actual, expected, *rule, **options)
    except tp.MismatchError as error:
        assert error.comparison == comparison
        assert not comparison
    else:
        assert comparison
    assert pickle.loads(pickle.dumps(comparison)).format() == str(comparison)
    assert "search for a cause failed" not in comparison.to_html()
    json.dumps(comparison.to_dict(), allow_nan=False)
    return comparison.ok


@pytest.mark.parametrize(
    ("actual", "expected", "field", "wanted"),
    [
        (np.uint8(2), np.uint8(250), "max_abs_error", 248),
        (np.int64(2**63 - 1), np.int64(-(2**63)), "max_abs_error", 2**64 - 1),
        (np.uint64(2**64 - 1), np.int64(-(2**63)), "max_abs_error", 2**64 - 1 + 2**63),
        ([10**30], [10**30 + 1], "max_abs_error", 1),
        (np.float16(40000), np.float16(-40000), "max_abs_error", 80000.0),
        (np.float16(-60000), np.float16(60000), "max_ulp_error", 63142),
        (np.float16(-60000), np.float64(60000), "max_ulp_error", 63142),
        (1.5e308, -1.5e308, "max_abs_error", 2 * int(1.5e308)),
        (1.5e308, -1.5e308, "max_rel_error", 2.0),
        ([NAN, 1.0], [0.0, 4.0], "max_abs_error", 3.0),
        (1.0, 0.0, "max_rel_error", INF),
        (3 + 4j, 0j, "max_abs_error", 5.0),
        (np.longdouble(1) + np.finfo(np.longdouble).eps, np.longdouble(1), "max_ulp_error", 1),
    ],
)
def test_right_values(actual, expected, field, wanted):
    found = getattr(tp.compare(actual, expected), field)
    assert (found, type(found)) == (wanted, type(wanted))
    passes(actual, expected)


@pytest.mark.parametrize(
    ("actual", "expected", "options", "ok"),
    [
        (2**60 + 7, 2**60, {"atol": 2}, False),
        (2**60 + 7, 2**60, {"atol": 7}, True),
        (np.int64(2**63 - 1), np.int64(-(2**63)), {"atol": 2**64 - 2}, False),
        (np.int64(2**63 - 1), np.int64(-(2**63)), {"atol": 2**64 - 1}, True),
        (2**61 + 1, 2**60, {"rtol": 1}, False),
        (np.int64(2**53 + 1), np.float64(2**53), {"atol": 0, "check_dtype": False}, False),
        (1.5e308, -1.5e308, {"rtol": 1.5}, False),
        (1.5e308, -1.5e308, {"rtol": 2}, True),
        (1.0, INF, {"rtol": 1e9, "atol": INF}, False),
        (INF, INF, {}, True),
        (INF, -INF, {"atol": INF}, False),
        (NAN, NAN, {}, False),
        (NAN, NAN, {"equal_nan": True}, True),
        (np.float32(1e-6), np.float32(0), {}, True),
        (np.float32(1e-6), np.float32(0), {"rtol": 1}, False),
        (np.array([1.125], FP8), np.array([1], FP8), {}, False),
        (np.array([1.125], FP8), np.array([1], FP8), {"rtol": 0.125}, True),
        (np.float32([1.01]), np.array([1], BF16), {}, False),
        (np.float32([1.01]), np.array([1], BF16), {"check_dtype": False}, True),
        (np.array([1], ">f4"), np.array([1], "<f4"), {}, True),
        (np.array([0.1], BF16), [0.1], {"atol": 0}, True),
        (np.float16([INF]), [1e10], {}, False),
        (np.int32([10**9]), [1e9 + 1], {}, False),
        (np.zeros((4, 1)), np.zeros(4), {}, False),
        (np.zeros(0), 0.0, {}, False),
        (np.zeros((0, 2)), np.zeros((0, 2)), {}, True),
        (np.ma.array([1, 2], mask=[0, 1]), np.array([1, 2]), {"outliers": 1}, False),
        (np.ma.array([1, NAN], mask=[0, 1]), np.ma.array([1.0, 5], mask=[0, 1]), {}, True),
        ([1, 2, 3], [1, 2, 4], {"outliers": 1}, True),
        ([1, 2, 3], [1, 0, 4], {"outliers": 0.5}, False),
        (np.arange(100) * (np.arange(100) > 29), np.arange(100), {"outliers": 0.29}, True),
        ([1, NAN], [1, 2.0], {"outliers": 1}, False),
        (np.array(["a", "bb"]), np.array(["a", "b"]), {}, False),
        (np.array(["NaT"], "M8[s]"), np.array(["NaT"], "M8[s]"), {}, True),
        (np.arange(4.0).reshape((2, 2) + (1,) * 62), np.ones((2, 2) + (1,) * 62), {}, False),
    ],
)
def test_verdicts(actual, expected, options, ok):
    assert passes(actual, expected, **options) == ok


@pytest.mark.parametrize(
    ("rule", "actual", "expected", "ok"),
    [
        (tp.ErrorSpec(1, 0.1), 21.9, 20.0, True),
        (tp.ErrorSpec(1, 0.1), 22.1, 20.0, False),
        (tp.ErrorSpec(0), NAN, NAN, True),
        (tp.ErrorSpec(0), 1.0, NAN, False),
        (tp.ErrorSpec(0, relaxed_nans=True), 1.0, NAN, True),
        (tp.ErrorSpec(0, relaxed_nans=True), NAN, 1.0, False),
        (tp.Ulp(2), 5e-324, -5e-324, True),
        (tp.Ulp(1), 5e-324, -5e-324, False),
        (tp.Ulp(9), np.float16(65504), np.float16(INF), False),
        (tp.Ulp(2**63), 1e308, -1e308, False),
        (tp.Ulp(1), 3, 4, True),
        (tp.Bitwise(), 0.0, -0.0, False),
        (tp.Bitwise(), NAN, NAN, True),
        (tp.Bitwise(), NAN, -NAN, False),
        (tp.Bitwise(), complex(1, 0.0), complex(1, -0.0), False),
    ],
)
def test_rules(rule, actual, expected, ok):
    assert passes(actual, expected, rule) == ok


def test_the_worst_is_furthest_beyond_its_allowance_and_nonfinite_first():
    assert tp.compare([1003.0, 2.0], [1000.0, 0.0], rtol=0.002).worst.index == (1,)
    comparison = tp.compare([9.0, INF], [0.0, 0.0])
    assert (comparison.first.index, comparison.worst.index, comparison.worst.actual) == (
        (0,),
        (1,),
        INF,
    )
    assert "Worst finite at [0]" in comparison.format(long_report=True)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"rtol": -1}, "rtol=-1"),
        ({"atol": NAN}, "atol=nan"),
        ({"atol": "1"}, "not a number"),
        ({"rule": 1e-3}, "by keyword"),
        ({"rule": tp.Ulp(1), "atol": 0}, "keep one"),
        ({"outliers": 1.5}, "share below 1"),
    ],
)
def test_bad_arguments(options, words):
    with pytest.raises(tp.TensorPrintError, match=re.escape(words)):
        tp.assert_close(1, 1, **options)


def test_trees():
    actual = {"b": [np.ones(2), {"x": np.arange(9)}], "a": 1.5, "extra": {}, "note": None}
    expected = {"a": 2.5, "b": (np.ones(2), {"x": -np.arange(9)}, np.ones(1)), "note": None}
    comparison = tp.compare(actual, expected)
    assert {path: leaf.ok for path, leaf in comparison.leaves.items()} == {
        "b[0]": True,
        "b[1].x": False,
        "a": False,
        "note": True,
    }
    assert (comparison.only_in_actual, comparison.only_in_expected) == (("extra",), ("b[2]",))
    assert not passes(actual, expected)
    assert passes(actual, actual)
    assert not passes({"a": np.ones(1)}, np.ones(1))
    assert not passes({"a.b": 1}, {"a": {"b": 1}})


def test_a_result_keeps_no_input_alive():
    actual, expected = np.arange(400.0).reshape(20, 20).copy(), np.ones((20, 20))
    references = [weakref.ref(actual), weakref.ref(expected)]
    comparison = tp.compare(actual, expected)
    del actual, expected
    gc.collect()
    assert [reference() for reference in references] == [None, None]
    assert comparison.mismatches == 399


def test_messages_and_pickled_errors():
    with pytest.raises(AssertionError, match="^layer 3\nTensors differ") as raised:
        tp.assert_equal([1], [2], msg="layer 3")
    assert pickle.loads(pickle.dumps(raised.value)).comparison.mismatches == 1
    with pytest.raises(AssertionError, match="^TENSORS DIFFER"):
        tp.assert_close(1, 2, msg=str.upper)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex128, np.int64, BF16])
def test_memory_is_bounded(dtype):
    actual = np.broadcast_to(np.arange(2**12).astype(dtype), (2**12, 2**12))
    assert peak_bytes(lambda: tp.compare(actual, actual.T)) < 64e6


@pytest.mark.parametrize(
    ("actual", "expected", "ok"),
    [
        (np.float64([1, 2]), np.int64([1, 2]), True),
        (np.int64([-1]), np.uint64([2**64 - 1]), False),
        (np.float16([1]), np.array([1], BF16), True),
        (np.float16([1.875]), np.array([1], BF16), False),
        (np.array([b"abc"]), np.array([b"abd"]), False),
    ],
)
def test_bitwise_widens_differing_dtypes(actual, expected, ok):
    assert tp.compare(actual, expected, tp.Bitwise(), check_dtype=False).ok == ok


def test_python_integers_beside_floats_stay_exact():
    assert tp.compare([2**53 + 1, 0.5], [2**53, 0.5], atol=0).max_abs_error == 1
    assert "within rtol=1e-07" in str(tp.compare(2**70, 2.0**70 * (1 + 1e-12)))


@pytest.mark.parametrize("path", ["nope.npy", pathlib.Path("nope")])
def test_a_path_is_not_compared_as_text(path):
    with pytest.raises(tp.TensorPrintError, match="tp.load"):
        tp.compare(path, path)
    assert tp.compare({"file": path}, {"file": path}).ok


@pytest.mark.parametrize("dtype", [np.float32, BF16, np.int8])
def test_memory_is_bounded_with_axes_of_one_and_a_cause_to_find(dtype, rng):
    sides = (rng.standard_normal((2, 2**23, 1, 1), np.float32) * 9).astype(dtype)
    assert peak_bytes(lambda: tp.compare(*sides)) < 64e6


@pytest.mark.parametrize(("asked", "threads"), [("1", 1), ("1,4", 1), ("64", 2), ("", 2)])
def test_threads_obey_the_environment(monkeypatch, small_blocks, asked, threads):
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    started, start = [], threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda self: started.append(start(self)))
    tp.summarize(np.arange(1000.0))
    assert 1 + len(started) == min(threads, len(os.sched_getaffinity(0)))
