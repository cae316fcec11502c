"""Text in files, on standard input, and as one side of a comparison."""

import io
import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import tensorprint as tp

X = np.random.default_rng(0).normal(size=(40, 30)).astype(np.float32)


def printed(values, form="%.4f"):
    np.savetxt(file := io.StringIO(), values, form)
    return file.getvalue()


def causes(actual, expected, **options):
    return " ".join(str(tp.compare(actual, expected, **options)).split())


def test_text_that_names_no_dtype_is_compared_by_value():
    assert tp.compare(tp.parse(printed(X, "%.9g")), X).ok
    assert tp.compare({"w": X.T[1:]}, {"w": tp.parse(printed(X, "%.9g")).T[1:]}).ok
    tp.assert_equal(tp.parse("1 2"), np.uint8([1, 2]))
    assert tp.format_mismatches(tp.parse("1.0000001"), np.float32(1)) == "Actual, Reference"
    assert not tp.compare(tp.parse("array([1.], dtype=float16)"), np.float32([1])).ok


def test_it_loosens_no_rule():
    assert not tp.compare(tp.parse("100000001.0"), np.int64(100000000)).ok
    assert not tp.compare(tp.parse("1.03"), np.array(1, ml_dtypes.float8_e4m3fn)).ok
    assert not tp.compare(tp.parse("1 2"), np.float32([1.9, 2]), tp.Ulp(1)).ok


@pytest.mark.parametrize(
    ("form", "digits"),
    [("%.4f", "4 decimals"), ("%.3g", "3 significant digits"), ("%.2e", "3 significant digits")],
)
@pytest.mark.parametrize("rows", [1, 40, 5000])
def test_few_digits_are_named_with_the_tolerance_that_passes(form, digits, rows):
    values = np.squeeze(np.resize(X, (rows, 30)))
    text = tp.parse(printed(values, form))
    for sides in ((text, values), (values, text)):
        report = causes(*sides)
        assert f"they agree to the {digits} that the text has" in report
        atol = float(report.partition("Would pass with atol=")[2].split()[0].rstrip(".,"))
        assert tp.compare(*sides, atol=atol).ok


@pytest.mark.parametrize("wrong", [X * 1.001, X + 2e-4, X[::-1], np.round(X, 1)])
def test_few_digits_are_not_blamed_for_a_bug(wrong):
    assert "that the text has" not in causes(tp.parse(printed(wrong)), X)


def test_a_bug_beside_few_digits_comes_first():
    wrong = X.copy()
    wrong[7] = 0
    first, _, second = causes(tp.parse(printed(wrong)), X).partition("Also:")
    assert "row 7" in first and "most of them agree to the 4 decimals" in second


def test_a_rare_bug_that_the_sample_misses_is_not_buried():
    values = np.resize(X, (10000, 30))
    wrong = values.copy()
    wrong[5001, 7] += 1
    assert "they agree" not in causes(tp.parse(printed(wrong)), values)


def test_a_log_against_a_golden_file(cli, monkeypatch):
    np.save("golden.npy", X)
    Path("sim.log").write_text(f"starting\n{printed(X, '%.9g')}done\n")
    assert cli("diff", "sim.log", "golden.npy")[0] == 0
    assert cli("diff", "sim.log", "golden.npy", "--bitwise", "--dtype", "float32")[0] == 0
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(printed(X.ravel()).encode())))
    status, out, _ = cli("diff", "-", "golden.npy", "--shape", "40,-1")
    assert (status, "4 decimals" in out) == (1, True)
    assert "only one side" in cli("diff", "-", "-")[2]


@pytest.mark.parametrize("suffix", [".csv", ".dat", ".bin", ".out", ""])
def test_text_is_never_read_as_the_bits_of_floats(cli, suffix):
    Path(f"a{suffix}").write_text("1.0,2.0\n3.0,4.0\n")
    Path(f"b{suffix}").write_text("9.0,2.0\n7.0,4.0\n")
    assert cli("diff", f"a{suffix}", f"b{suffix}", "--dtype", "float32", "--shape", "2,2")[0] == 1
    assert "3.000 4.000" in cli("show", f"a{suffix}")[1]


def test_a_dump_of_bytes_that_look_like_text_is_still_one(cli):
    Path("a.bin").write_bytes(b"12 3")
    assert tp.load("a.bin", dtype="uint8")[:].tolist() == [49, 50, 32, 51]
    assert tp.load("a.bin", dtype="float32", shape=[1], strides=[1]).shape == (1,)


def test_a_refusal_names_the_file(cli):
    Path("a.json").write_text("[[1, 2],\n [3]]")
    status, _, err = cli("show", "a.json")
    assert (status, "a.json, line 2: the lists are ragged" in err) == (2, True)
    Path("a.json").write_text("[[1, 2]]")
    assert "which is not [2]" in cli("show", "a.json", "--shape", "2")[2]


@pytest.mark.parametrize(("dtype", "name"), [("float32", "tokens.npy"), ("bfloat16", "tokens.csv")])
def test_the_dtype_of_a_folders_dumps_leaves_token_ids_alone(cli, dtype, name):
    for side, ids in (("a", [200, 2, 3]), ("e", [201, 2, 3])):
        os.mkdir(side)
        X.tofile(f"{side}/hidden.bin")
        (np.save if name.endswith(".npy") else np.savetxt)(f"{side}/{name}", np.uint32(ids))
    status, out, _ = cli("diff", "a", "e", "--dtype", dtype, "--equal-nan")
    assert (status, "First difference: tokens" in out) == (1, True)


def test_a_dtype_never_retypes_a_file_that_could_have_stated_it(cli):
    np.save("ids.npy", np.uint32([1, 2]))
    with pytest.raises(tp.TensorPrintError, match="says that it holds uint32, not float32"):
        tp.load("ids.npy", dtype="float32")
    np.save("bits.npy", np.uint16([0x3F80]))
    assert tp.load("bits.npy", dtype="bfloat16")[0] == 1
