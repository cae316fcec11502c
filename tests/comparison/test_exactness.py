"""Nothing on the way in may round, cut, decode or drop a mask; and odd input gets our own errors."""

import io
import subprocess
import sys
import types

import numpy as np
import pytest

import tensorprint as tp


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        ([np.uint64(2**63 + 1), -1], [np.uint64(2**63), -1]),
        ([np.int64(2**53 + 1), 0.5], [np.int64(2**53), 0.5]),
        ([2**53 + 1, 1j], [2**53, 1j]),
        ([2**70 + 1, 0.5], [2**70, 0.5]),
        ([2**24 + 1, 0.5], np.float32([2**24, 0.5])),
        ({"state": b"\x01\x00\x00"}, {"state": b"\x01"}),
        ({"name": "a\0"}, {"name": "a"}),
        (np.array(["2500-01-01"], "M8[D]"), (np.array([193579]) * 86400 * 10**9).view("M8[ns]")),
        (np.array([1], "m8[Y]"), np.array([365], "m8[D]")),
        (np.ma.array(np.zeros(3, "f4,i2"), mask=True), np.zeros(3, "f4,i2")),
        (np.ma.array(np.zeros(1, "f4,i2"), mask=[(0, 1)]), np.zeros(1, "f4,i2")),
    ],
)
def test_these_differ(actual, expected):
    for sides in ((actual, expected), (expected, actual)):
        assert not tp.compare(*sides, rtol=0, check_dtype=False).ok
        with pytest.raises(tp.MismatchError):
            tp.assert_equal(*sides, check_dtype=False)
        tp.assert_equal(sides[0], sides[0])


def test_one_moment_in_two_units_is_equal():
    tp.assert_equal(
        np.array(["2020-01-01", "NaT"], "M8[D]"),
        np.array(["2020-01-01", "NaT"], "M8[s]"),
        check_dtype=False,
    )


def test_a_mask_survives_the_array_protocol():
    class Wrapper:
        def __array__(self, dtype=None, copy=None):
            return np.ma.array([1, 2], mask=[0, 1])

    assert tp.compare(Wrapper(), np.array([1, 2])).mismatches == 1


def test_records_go_field_by_field_under_the_rule():
    expected = np.array([(1, np.nan, (1, 2))], [("n", "i8"), ("x", "f4"), ("v", "f8", 2)])
    actual = expected.copy()
    actual["v"] += 1e-9
    assert tp.compare(actual, expected, equal_nan=True).ok
    result = tp.compare(actual, expected, rtol=0)
    assert {name: leaf.mismatches for name, leaf in result.leaves.items()} == {
        "n": 0,
        "x": 1,
        "v": 2,
    }


def test_ragged_lists_are_trees():
    assert tp.compare([[1, 2], [3]], [[1, 2], [3]]).ok
    assert tp.compare([[1, 2], [3]], [[1, 2], [4]]).leaves["[1]"].mismatches == 1


class Cache:
    __slots__ = ("__dict__", "length")

    def __init__(self, value, length=2):
        self.layers, self.length = (
            [types.SimpleNamespace(keys=np.full(2, value), owner=self)],
            length,
        )


def test_objects_of_one_class_are_compared_by_their_attributes():
    assert tp.compare({"cache": Cache(1.0)}, {"cache": Cache(1.0)}).ok
    for other, path in ((Cache(2.0), "layers[0].keys"), (Cache(1.0, 3), "length")):
        leaves = tp.compare(Cache(1.0), other).leaves
        assert [name for name, leaf in leaves.items() if not leaf.ok] == [path]
    assert "layers[0].keys" in tp.format_summary(Cache(1.0))


def test_objects_whose_state_is_hidden_never_pass_by_their_attributes():
    class Stream(io.StringIO):
        pass

    left, right = Stream("a"), Stream("b")
    left.x = right.x = np.ones(2)
    assert not tp.compare({"s": left}, {"s": right}).ok
    assert not tp.compare({"s": object()}, {"s": object()}).ok


def test_a_list_that_holds_itself_is_refused_at_once():
    looped = []
    looped += [looped, looped]
    with pytest.raises(tp.TensorPrintError, match="nested"):
        tp.format_tensor(looped)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: tp.compare(x, x, outliers=x),
        lambda x: tp.compare(x, x, equal_nan=x),
        lambda x: tp.print_tensor(x, file=io.BytesIO()),
        lambda x: tp.load("x" * 5000),
    ],
)
def test_bad_arguments_get_our_errors(call):
    with pytest.raises(tp.TensorPrintError):
        call(np.ones(3))


def test_nothing_depends_on_seterr():
    values = np.array([5e-324, 3.0, 1.0])
    with np.errstate(all="raise"):
        assert "Tensors differ" in tp.compare(values, np.zeros(3)).to_html()
        assert "float64" in tp.view(values)._repr_html_()


@pytest.mark.parametrize(
    "start",
    [
        "threading.Thread(target=lambda: (threading.main_thread().join(), work())).start()",
        "atexit.register(work)",
    ],
)
def test_a_large_comparison_runs_after_the_main_thread_has_ended(start):
    code = "import atexit, threading, numpy as np, tensorprint as tp\n"
    code += "x, compare = np.ones(2**21, 'f4'), tp.compare\n"
    code += f"def work(): print(compare(x, x).ok)\n{start}"
    assert (
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
        == "True\n"
    )
