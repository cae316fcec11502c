"""The binding of the compiled core. Unlike the other tests, these need it to be built."""

import sys
import threading

import numpy as np
import pytest

import tensorprint as tp
from tensorprint.reduce import _core, native
from tensorprint.reduce.rule import ElementRule

FLOAT32, FLOAT64 = native._format_of(np.dtype("f4")), native._format_of(np.dtype("f8"))
EQUAL, BITS = native._encode_rule(ElementRule()), native._encode_rule(ElementRule("bits"))
X = np.ones(4, np.float32)


def test_the_fastest_instruction_set_is_in_use_and_the_command_says_so(cli, monkeypatch):
    assert native.instruction_set == _core.instruction_sets()[0]
    assert _core.instruction_sets()[-1] == "baseline"
    version = f"tensorprint {tp.__version__}"
    assert cli("--version")[:2] == (0, f"{version} (compiled core, {native.instruction_set})\n")
    monkeypatch.setattr(native, "instruction_set", None)
    assert cli("--version")[1].startswith(f"{version} (no compiled core")


@pytest.mark.parametrize("dtype", ["f8", "f4", "f2", "i1", "u2", "i4", "i8", "?"])
def test_ordinary_tensors_stay_in_the_core(dtype, monkeypatch):
    for name in ("exact.compare", "exact.stats", "exact.apply_rule", "portable.stats"):
        monkeypatch.delattr(f"tensorprint.reduce.{name}")
    expected = (np.arange(600) % 7).astype(dtype).reshape(20, 30)
    tp.assert_close(expected.T.copy().T, expected)
    assert not tp.compare(expected[::-1], expected, diagnose=False).ok
    assert tp.summarize(expected).zeros == 86


@pytest.mark.parametrize("instruction_set", _core.instruction_sets())
@pytest.mark.parametrize("dtype", ["f8", "f4", "f2", "u1", "i8"])
def test_any_length_and_alignment(instruction_set, dtype, monkeypatch):
    """Each array ends where its allocation ends, so a sanitizer sees a step beyond it."""
    monkeypatch.setattr(native, "instruction_set", instruction_set)
    for size in (1, 7, 63, 511, 512, 513, 1089):
        actual, expected = (
            np.zeros(size * np.dtype(dtype).itemsize + 1, np.uint8)[1:].view(dtype) for _ in "ae"
        )
        actual[-1] = 3
        for rule in (ElementRule(), ElementRule("ulps"), ElementRule("bits")):
            marks = np.full(size, 9, np.uint8)
            figures = native.compare(actual, expected, rule, marks)
            assert marks.tolist() == [0] * (size - 1) + [1]
            assert (figures.pair.worst, figures.actual.total) == (size - 1, 3)
            assert native.all_close(actual, expected, rule) is False
        assert native.stats(actual).high == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("sse9", X, FLOAT32, X, FLOAT32, EQUAL), "lacks that instruction set"),
        (("baseline", X, FLOAT32, X[:3], FLOAT32, EQUAL), "differ in length"),
        (("baseline", X[:3], FLOAT64, X[:3], FLOAT64, EQUAL), "cut short"),
        (("baseline", X[::2], FLOAT32, X[:2], FLOAT32, EQUAL), "contiguous"),
        (("baseline", X, FLOAT32._replace(encoding=99), X, FLOAT32, EQUAL), "encoding is unknown"),
        (("baseline", X, FLOAT32._replace(encoding=4), X, FLOAT32, EQUAL), "256 doubles"),
        (("baseline", X, FLOAT32._replace(mantissa_bits=60), X, FLOAT32, EQUAL), "within float64"),
        (("baseline", X, FLOAT64, X[:2], FLOAT32, BITS), "of one size"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        _core.all_close(*arguments)
    with pytest.raises(ValueError, match=message):
        _core.compare(*arguments, np.zeros(4, np.uint8))


@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "f8"])
@pytest.mark.parametrize("shape", [(2, 3), (64, 64), (129, 200), (70, 5)])
def test_transposing_copies_every_element(dtype, shape, rng):
    stored = np.asfortranarray(rng.integers(0, 256, shape).astype(dtype))
    for source in (stored, stored[:, ::-1], stored[1:, ::2]):
        target = np.zeros(source.shape, dtype)
        if min(source.shape) > 1:
            native.transpose(source, target)
            assert target.tolist() == source.tolist()
    with pytest.raises(ValueError, match="contiguous columns"):
        native.transpose(np.zeros(shape, dtype), np.zeros(shape, dtype))
    with pytest.raises(ValueError, match="differ in length"):
        native.transpose(stored, np.zeros(1, dtype))


def test_the_marks_must_be_writable_and_of_the_right_length():
    with pytest.raises(ValueError, match="one mark for each"):
        native.compare(X, X, ElementRule(), np.zeros(3, np.uint8))
    with pytest.raises(TypeError, match="read-write"):
        native.compare(X, X, ElementRule(), bytes(4))


def test_what_float64_cannot_hold_is_declined():
    long_integers, huge = np.array([2**53 + 1, 2**53]), np.array([1.7e308, -1.7e308])
    for values in (long_integers, huge):
        assert native.all_close(values[:1], values[1:], ElementRule(rtol=3)) is None
        assert native.compare(values[:1], values[1:], ElementRule(), np.zeros(1, np.uint8)) is None
    assert native.stats(long_integers) is None


def test_another_thread_runs_meanwhile():
    """With no forced switches, the other thread can run only if the core releases the GIL."""
    values, may_run, has_run = np.ones(2**22, np.float32), threading.Event(), []
    other = threading.Thread(target=lambda: has_run.append(may_run.wait()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        other.start()
        may_run.set()
        for _ in range(5000):
            if has_run:
                break
            native.stats(values)
        ran_meanwhile = bool(has_run)
    finally:
        sys.setswitchinterval(interval)
        other.join()
    assert ran_meanwhile
