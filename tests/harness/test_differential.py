import re

import numpy as np
import pytest

import tensorprint as tp
from tensorprint.harness import TensorSpec, run_and_compare

X, Y = TensorSpec("x", "FP32", [4, 6, 8]), TensorSpec("y", "FP32", [8])


def same(x):
    return x + 0


def test_inputs_go_in_order_and_results_compare_as_trees():
    result = run_and_compare(
        lambda x, y: {"d": [x - y]}, lambda x, y: {"d": [-(y - x)]}, [X, Y], seed=7
    )
    assert (result.ok, list(result.comparison.leaves), "seed 7" in str(result)) == (
        True,
        ["d[0]"],
        True,
    )
    result.assert_ok()
    result = run_and_compare(
        lambda x, y: x - y, lambda y, x: x - y, {"x": X, "y": np.ones(8, "f4")}
    )
    with pytest.raises(tp.MismatchError, match="(?s)seed 0.*opposite sign"):
        result.assert_ok()


def test_the_rule_is_passed_on():
    def nearly(x):
        return x + np.float32(1e-3)

    assert not run_and_compare(nearly, same, [X]).ok
    assert run_and_compare(nearly, same, [X], atol=2e-3).ok
    assert run_and_compare(nearly, same, [X], tp.ErrorSpec(2e-3)).ok


@pytest.mark.parametrize("side", ["test", "reference"])
def test_an_exception_is_reported_with_its_side(side):
    functions = {"test": same, "reference": same, side: lambda x: x[99]}
    result = run_and_compare(**functions, inputs=[X])
    assert (result.ok, result.comparison) == (False, None)
    with pytest.raises(
        AssertionError, match=rf"(?s)The {side} function raised IndexError.*x\[99\]"
    ):
        result.assert_ok()


@pytest.mark.parametrize("side", ["test", "reference"])
def test_changing_an_input_fails_and_shows_where(side):
    def scribble(x):
        result = x.copy()
        x[2, 3] = -0.0
        return result

    mine = np.zeros((5, 5))
    result = run_and_compare(
        **{"test": same, "reference": same, side: scribble}, inputs={"mine": mine}
    )
    assert (result.ok, result.comparison.ok) == (False, True)
    assert f"The {side} function changed its input 'mine'" in str(result)
    assert "Worst at [2, 3]" in str(result)
    assert not np.signbit(mine).any()


def test_a_shared_output_buffer_hides_nothing():
    out = np.empty(8, np.float32)
    assert not run_and_compare(lambda y: np.negative(y, out), lambda y: np.positive(y, out), [Y]).ok


@pytest.mark.parametrize(
    ("kernel", "broken", "passing"),
    [
        (lambda x: x.ravel("K").reshape(x.shape), "column-major", "given, padded, offset"),
        (
            lambda x: np.lib.stride_tricks.as_strided(x, strides=(192, 32, 4)).copy(),
            "column-major",
            "given, offset",
        ),
        (
            lambda x: x + (x.ctypes.data % 16 != 0),
            "offset",
            "given, column-major, permuted, padded",
        ),
    ],
)
def test_the_layout_that_breaks_a_kernel_is_named(kernel, broken, passing):
    assert run_and_compare(kernel, same, [X]).ok
    result = run_and_compare(kernel, same, [X], layouts="all")
    assert not result.ok and not result.comparison.ok
    assert f"With {broken} inputs:" in str(result)
    assert f"Layouts that pass: {passing}." in str(result)


def test_a_sound_kernel_passes_in_all_layouts_with_other_arguments():
    inputs = [X, 2.5, "mode", None, np.float32(2), np.ones(()), np.ones((0, 2)), [np.ones(2)]]
    assert run_and_compare(lambda *all: all, lambda *all: all, inputs, layouts="all").ok


def test_forced_and_required_layouts():
    seen = []

    def spy(x):
        seen.append(x.strides)
        return x + 0

    assert run_and_compare(spy, spy, [X], layouts={"x": (2, 0, 1)}, result_layout=(2, 0, 1)).ok
    assert seen == [(192, 32, 4), (24, 4, 96)]
    assert "requires (2, 1, 0)" in str(run_and_compare(same, same, [X], result_layout=(2, 1, 0)))


def test_output_specs():
    assert run_and_compare(same, same, [X], output_specs=[X]).ok
    assert "wrong shape" in str(run_and_compare(same, same, [X], output_specs=[Y]))
    assert "missing" in str(run_and_compare(same, same, [X], output_specs=[X, Y]))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"layouts": "every"}, "'all'"),
        ({"layouts": {"z": (0,)}}, "not an input"),
        ({"layouts": {"x": (0, 0, 1)}}, "each of the 3 axes once"),
        ({"test": 3}, "must be a function"),
        ({"seed": -1}, "seed"),
        ({"result_layout": 0}, "result_layout"),
        ({"layouts": np.array([1, 0])}, "layouts"),
    ],
)
def test_bad_arguments(options, words):
    with pytest.raises(tp.TensorPrintError, match=words):
        run_and_compare(**{"test": same, "reference": same, "inputs": [X], **options})


@pytest.mark.parametrize("sides", [["test"], ["reference"], ["test", "reference"]])
def test_returning_nothing_fails(sides):
    functions = {"test": same, "reference": same} | dict.fromkeys(sides, lambda x: None)
    report = str(run_and_compare(**functions, inputs=[X]))
    assert re.findall(r"The (\w+) function returned None", report) == sides[::-1]


def test_other_objects_among_the_inputs_do_not_count_as_changed():
    settings = {"random": np.random.default_rng(0), "scale": np.ones(2)}
    assert run_and_compare(lambda s: s["scale"], lambda s: s["scale"], [settings]).ok
    assert not run_and_compare(lambda s: s.pop("scale"), lambda s: s["scale"], [settings]).ok


def test_a_wider_reference():
    assert "check_dtype=False" in str(run_and_compare(same, np.float64, [X]))
    assert run_and_compare(same, np.float64, [X], check_dtype=False).ok


def test_a_result_of_another_rank_does_not_have_the_layout():
    assert not run_and_compare(np.ravel, np.ravel, [X], result_layout=(0, 1)).ok


def test_one_spec_under_two_names_gives_two_inputs():
    assert not run_and_compare(lambda a, b: a - b, lambda a, b: b - a, dict.fromkeys("ab", Y)).ok


def test_layouts_reach_nested_inputs():
    nested = [{"a": np.arange(6.0).reshape(2, 3)}]
    result = run_and_compare(
        lambda d: d["a"].ravel("K"), lambda d: d["a"].ravel(), nested, layouts="all"
    )
    assert "With column-major inputs" in str(result)
