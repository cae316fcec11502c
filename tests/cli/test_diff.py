import json
import os
import pty
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import BF16

import tensorprint as tp

X = np.sin(np.arange(600.0) ** 1.5).astype(np.float32).reshape(20, 30)


@pytest.fixture
def diff(cli):
    def run(actual, expected, *flags):
        for name, side in (("a", actual), ("e", expected)):
            np.savez(name, **side) if isinstance(side, dict) else np.save(name, side)
        suffixes = ("npz" if isinstance(side, dict) else "npy" for side in (actual, expected))
        return cli("diff", *map("{}.{}".format, "ae", suffixes), *flags)

    return run


@pytest.mark.parametrize(
    ("actual", "expected", "failing", "passing"),
    [
        (X + 0.01, X, "--atol 0.009", "--atol 0.011"),
        (X * 1.01, X, "--rtol 0.009", "--rtol 0.011"),
        (np.nextafter(X, 9), X, "--ulp 0", "--ulp 1"),
        ([-0.0], [0.0], "--bitwise", ""),
        ([np.nan], [np.nan], "", "--equal-nan"),
        ([1, 2, 3, 4], [0, 0, 3, 4], "--outliers 1", "--outliers 2"),
        ([1, 2, 3, 4], [0, 0, 3, 4], "--outliers 0.4", "--outliers 50%"),
        (X, np.float64(X), "", "--ignore-dtype"),
        ([2**63 - 1], [-(2**63)], f"--atol {2**64 - 2}", f"--atol {2**64 - 1}"),
    ],
)
def test_each_rule(diff, actual, expected, failing, passing):
    for flags, status, opening in ((failing, 1, "Tensors differ"), (passing, 0, "Tensors match")):
        result = diff(actual, expected, *flags.split())
        assert (result[0], result[1].partition(":")[0], result[2]) == (status, opening, "")
        assert diff(actual, expected, "--quiet", *flags.split()) == (status, "", "")


def test_the_report_is_the_librarys_and_advises_flags(diff):
    assert diff(-X, X)[1] == f"{tp.compare(-X, X)}\n"
    assert "would pass with --ignore-dtype" in " ".join(diff(X, np.float64(X))[1].split())


def test_named_tensors_get_a_line_each_in_the_writers_order(diff):
    expected = {"layer10": X, "layer2": X, "layer1": X, "gone": X}
    status, out, _ = diff({"layer1": X, "layer2": -X, "layer10": 2 * X, "new": X}, expected)
    assert status == 1
    assert re.findall(r"^  (ok|FAIL) +(\w+)", out, re.M) == [
        ("ok", "layer1"), ("FAIL", "layer2"), ("FAIL", "layer10"), ("FAIL", "new"), ("FAIL", "gone"),
    ]  # fmt: skip
    assert "First difference: layer2\n" in out
    assert out.count("Likely cause") == 1


def test_only_and_rename(diff):
    actual, expected = {"module.a.gamma": X, "module.b": -X}, {"a.weight": X, "b": X}
    renames = ["--rename", "module.=", "--rename", "*.gamma=*.weight"]
    assert diff(actual, expected, *renames)[0] == 1
    assert diff(actual, expected, *renames, "--only", "a.*")[0] == 0
    assert diff(X, expected, "--only", "b")[0] == 0


def test_raw_dumps_and_untyped_files(cli):
    padded = np.zeros((20, 32), BF16)
    padded[:, :30] = X
    Path("a.bin").write_bytes(b"head" + padded.tobytes())
    np.save("e.npy", X)
    np.save("narrow.npy", X.astype(BF16))
    raw = ["--dtype", "BF16", "--shape", "20,30", "--strides", "32,1", "--offset", "4"]
    assert cli("diff", "a.bin", "narrow.npy", *raw, "--bitwise")[0] == 0
    assert cli("diff", "a.bin", "e.npy", *raw, "--ignore-dtype")[0] == 0
    assert cli("diff", "a.bin", "e.npy", *raw, "--ignore-dtype", "--atol", "0")[0] == 1
    assert "--dtype" in cli("diff", "narrow.npy", "e.npy")[2]


def test_folders(cli):
    for folder, sign in (("a", -1), ("e", 1)):
        Path(folder, "deep").mkdir(parents=True)
        np.save(f"{folder}/step2", X)
        np.savez(f"{folder}/deep/step10", out=sign * X)
    Path("a/notes.txt").write_text("ran on the board")
    status, out, _ = cli("diff", "a", "e")
    assert (status, "First difference: deep/step10/out" in out) == (1, True)
    assert re.search(r"ok +step2 +equal", out)
    assert "not compared: notes.txt" in out
    assert cli("diff", "a", "e", "--only", "step*")[0] == 0


def test_list(diff):
    assert diff([1.0, 2.0], [1.0, 2.5], "--list")[:2] == (
        1,
        "Actual, Reference\n2.000000, 2.500000\n",
    )
    assert diff({"x": [1], "y": [2]}, {"x": [1], "y": [3]}, "--list")[1].endswith(
        "y\nActual, Reference\n2, 3\n"
    )


def test_json_is_strict_and_versioned(diff):
    status, out, _ = diff({"x": [np.nan, 1], "y": X}, {"x": [0.0, 0], "y": X}, "--json")
    report = json.loads(out, parse_constant=pytest.fail)
    assert (status, report["version"], report["leaves"]["y"]["ok"]) == (1, 1, True)
    assert report["worst"] == {"index": [0], "actual": "nan", "expected": 0.0}


def test_html_is_written_whole_and_never_over_an_input(diff):
    assert diff(-X, X, "--html", "report.html", "-q") == (1, "", "")
    assert "opposite sign" in Path("report.html").read_text("utf-8")
    for target in ("e.npy", "missing/report.html", "."):
        assert diff(-X, X, "--html", target)[0] == 2
    assert sorted(os.listdir()) == ["a.npy", "e.npy", "report.html"]
    assert np.array_equal(np.load("e.npy"), X)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("e.npy missing.npy", "missing.npy"),
        ("e.npy cut.npy", "truncated"),
        ("e.npy two.npz", "--only"),
        ("two.npz two.npz --only z*", "no tensor fits"),
        ("two.npz two.npz --only x --only z*", "no tensor fits --only 'z*'"),
        ("two.npz two.npz --rename z=y", "fits no name"),
        ("two.npz two.npz --rename x=y", "two tensors the name"),
        ("empty empty", "neither side"),
        ("e.npy e.npy --ulp 1 --atol 1", "choose one"),
        ("e.npy e.npy --atol -1", "atol=-1"),
        ("e.npy e.npy --outliers 1.5", "outliers=1.5"),
        ("e.npy e.npy --atoll 1", "--atol"),
    ],
)
def test_trouble_is_one_line_and_status_2(cli, words, cause):
    np.save("e.npy", X)
    np.savez("two.npz", x=X, y=X)
    Path("cut.npy").write_bytes(Path("e.npy").read_bytes()[:-4])
    os.mkdir("empty")
    status, out, err = cli("diff", *words.split())
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err


def test_a_dump_of_format_version_1_opens(cli):
    """The stored files are never written again: they stand for what users keep."""
    shutil.copytree(Path(__file__).parent / "dump_v1", "dump")
    status, out, _ = cli("diff", "dump/actual.npz", "dump/expected.npz", "--json")

    def facts(text):  # The wording of findings is no part of the format, and fields may be added.
        later = dict.fromkeys(("message", "details", "rel_l2_error", "cosine"))
        return json.loads(text, object_hook=lambda fields: fields | later)

    assert (status, facts(out)) == (1, facts(Path("dump/report.json").read_text()))
    assert np.asarray(tp.load("dump/actual.npz")["out[0]"]).dtype == BF16


def test_a_terminal_gets_a_progress_bar_for_long_work(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros(2**21, np.float32))
    # A clock that runs fast stands in for files of many GB.
    fast_clock = "import itertools, time; time.time = itertools.count().__next__"
    program = f"{fast_clock}; from tensorprint.cli.main import main; main()"
    ours, terminal = pty.openpty()
    subprocess.run(
        [sys.executable, "-c", program, "diff", "x.npy", "x.npy"],
        cwd=tmp_path, stderr=terminal, stdout=subprocess.DEVNULL, check=True, timeout=120,
        env={**os.environ, "TQDM_NCOLS": "80", "TQDM_NROWS": "24"},
    )  # fmt: skip
    os.write(terminal, b"end")
    assert b"/2.10M" in os.read(ours, 2**16)
    os.close(ours)
    os.close(terminal)


def test_raw_dumps_of_two_dtypes_under_any_name_in_folders(cli):
    for folder, values in (("a", (-X).astype(BF16)), ("e", X)):
        os.mkdir(folder)
        values.tofile(f"{folder}/layer.out")
        Path(folder, "notes.txt").write_text("")
    flags = ["--dtype", "BF16", "--expected-dtype", "FP32", "--shape", "20,30", "--ignore-dtype"]
    assert "opposite sign" in cli("diff", "a", "e", *flags)[1]
    assert cli("diff", "a", "e", *flags, "--quiet")[0] == 1


def test_a_tensor_that_was_given_no_name_pairs_with_any(cli):
    for folder in "ae":
        os.mkdir(folder)
    np.savez("a/out", X)
    np.save("e/out", X)
    np.savez("named", out=X)
    assert cli("diff", "a", "e")[0] == cli("diff", "a/out.npz", "named.npz")[0] == 0
    assert re.search(r"out +float32 +\[20, 30\]", cli("ls", "a")[1])


def test_narrow_floats_that_torch_saved_as_signed_integers(diff):
    assert (
        diff({"x": X.astype(BF16).view(np.int16)}, {"x": X}, "--dtype", "BF16", "--ignore-dtype")[0]
        == 0
    )


@pytest.mark.parametrize(
    ("ours", "theirs"), [("bert.", ""), ("", "bert."), ("model.", "transformer.")]
)
def test_the_rename_that_it_suggests_works(diff, ours, theirs):
    sides = [{f"{prefix}h.{n}.w": [n] for n in range(30)} for prefix in (ours, theirs)]
    out = diff(*sides)[1]
    assert "no names in common" in out
    assert diff(*sides, "--rename", re.search(r"--rename (\S+)", out)[1])[0] == 0


def test_only_takes_names_with_brackets(diff):
    sides = [{"state[0].m": X, "state[1].m": sign * X} for sign in (1, -1)]
    assert [diff(*sides, "--only", glob)[0] for glob in ("state[0].*", "state[1].*")] == [0, 1]


def test_a_listing_tells_of_differing_dtypes(diff):
    status, _, err = diff([1.0], [1], "--list")
    assert (status, "not the expected int64" in err) == (1, True)


def test_it_fits_a_narrow_terminal(diff, cli, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("NO_COLOR", "1")
    monkeypatch.setenv("COLUMNS", "72")
    np.savez("model", **{"encoder.layer.0.weight": X})
    for out in (diff(-X, X, "--long-report")[1], cli("ls", "model.npz", "--stats")[1]):
        assert "max" in out and max(map(len, out.splitlines())) <= 72
