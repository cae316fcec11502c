"""Runs with no nesting, such as folders of dumps; and checkpoints that are paired by value."""

from pathlib import Path

import numpy as np
import pytest

import tensorprint as tp
from tensorprint.harness import compare_traces, record, tap


def run(wrong=None, names="layer{}", layers=8):
    random, steps = np.random.default_rng(0), {}
    x = random.normal(size=(12, 48)).astype("f4")
    for nth in range(layers):
        x = x + np.tanh(x @ random.normal(size=(48, 48)).astype("f4") / 7) * (
            1.01 if nth == wrong else 1
        )
        steps[names.format(nth)] = x
    return steps


def test_folders_of_dumps(cli, tmp_path):
    for folder, steps in (
        ("ref", run(layers=12)),
        ("good", run(None, "t{}", 12)),
        ("bad", run(9, "t{}", 12)),
    ):
        (tmp_path / folder).mkdir()
        for name, values in steps.items():
            np.save(f"{folder}/{name}.npy", values if folder == "ref" else values.T[None])
    assert cli("diff", "good", "ref", "--trace")[0] == 0
    status, out, _ = cli("diff", "bad", "ref", "--trace", "--html", "a.html")
    assert status == 1 and out.startswith("The port goes wrong in t9 (step 10 of 12)")
    assert cli("diff", "bad", "ref", "--trace", "--rel-l2", "0.01")[0] == 0
    assert cli("diff", "bad", "ref", "--trace", "--atol", "1")[0] == 2


@pytest.mark.parametrize("names", ["layer{}", "other{}"])
@pytest.mark.parametrize("at", [0, 3, 7])
@pytest.mark.parametrize(
    "spoil",
    [
        np.negative,
        np.zeros_like,
        lambda x: x * np.nan,
        lambda x: x[::-1],
        lambda x: x * (np.arange(48) > 0),
    ],
)
def test_one_wrong_dump_never_passes(names, at, spoil):
    actual = run(names=names)
    actual[names.format(at)] = spoil(actual[names.format(at)])
    assert compare_traces(actual, run()).culprit == names.format(at)


def test_a_tensor_with_no_counterpart_is_no_fault(rng):
    steps = list(run().items())
    steps.insert(3, ("scratch", rng.normal(size=(12, 48))))
    assert compare_traces(dict(steps), run()).ok and compare_traces(run(), dict(steps)).ok
    strangers = {f"x{n}": rng.normal(size=(5, 70 + n)) for n in range(40)}
    others = {f"y{n}": rng.normal(size=(3, 50 + n)) for n in range(40)}
    assert "too few" in str(compare_traces(strangers | run(), others | run()))


def test_tap_does_nothing_when_no_recording_is_open():
    with record() as trace:
        x = tap("x", np.ones(2))
        x += 1
    assert tap("y", x) is x and {name: each.tolist() for name, each in trace.items()} == {
        "x": [1, 1]
    }


def test_a_trace_of_format_version_1_opens():
    trace = tp.load(Path(__file__).with_name("trace_v1.npz"))
    assert list(trace) == ["(root):in0", "0:in0", "0", "1:in0", "1", "(root)"]
    assert str(trace["1"].dtype) == "bfloat16" and np.array_equal(
        trace["1"], np.maximum(trace["0"][...], 0)
    )
    assert (
        compare_traces(
            trace, {"x": trace["0:in0"], "y": trace["0"], "z": trace["0"][...] * 3}
        ).culprit
        == "1"
    )


def checkpoint(name):
    random = np.random.default_rng(0)
    tensors = {name.format(n, kind): random.normal(size=(8, 16)) for n in range(4) for kind in "ab"}
    return tensors | {name.format(n, "ones"): np.ones(8) for n in range(4)}


@pytest.mark.parametrize(
    "spoil",
    [
        lambda t: t.update({"h.1.a": t["h.2.a"], "h.2.a": t["h.1.a"]}),
        lambda t: t.update({"h.1.a": t["h.1.b"], "h.1.b": t["h.1.a"]}),
        lambda t: t.update({name: t[f"h.{3 - int(name[2])}{name[3:]}"] for name in t}),
        lambda t: t.update({name: t[f"h.{(int(name[2]) + 1) % 4}{name[3:]}"] for name in t}),
        lambda t: t.update({"h.1.a": t["h.1.a"] * 0}),
        lambda t: t.update({"h.1.a": t["h.1.a"][:4]}),
        lambda t: t.update({"extra": t["h.1.a"]}),
        lambda t: t.update({"note": "text"}),
        lambda t: t.pop("h.3.b"),
        lambda t: t["h.1.a"].__setitem__((7, 15), 0),
    ],
)
def test_by_value_lets_nothing_slip(spoil):
    actual, expected = checkpoint("h.{}.{}"), checkpoint("layers.{}.{}_proj")
    assert tp.compare(actual, expected, pair_by="value").ok and not tp.compare(actual, expected).ok
    assert tp.compare({"net": actual}, expected, pair_by="value").ok
    spoil(actual)
    assert not tp.compare(actual, expected, pair_by="value").ok
    assert not tp.compare(expected, actual, pair_by="value").ok


def test_the_call_of_a_repeated_step_is_named():
    with record() as actual:
        for values in run(wrong=3).values():
            tap("layer", values)
    assert "in layer (its call 4, step 4 of 8)" in str(compare_traces(actual, run()))
