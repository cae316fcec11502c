import contextlib
import json
import os
import pty
import re
import shlex
import subprocess
import sys

import pytest

HEADER = "import numpy as np, pytest\na = np.arange(40.0); b = a[::-1].copy()\n"


@pytest.fixture
def run(pytester):
    def run_file(body, *flags):
        pytester.makepyfile(test_theirs=HEADER + body)
        return pytester.runpytest_subprocess("-p", "no:hypothesispytest", *flags)

    return run_file


def sections(result):
    """Each failed test's name, and what the plugin added to it."""
    parts = re.split(r"^_{3,} (\S+) _{3,}$", result.stdout.str(), flags=re.M)[1:]
    return {
        name: "".join(re.split(r"^-+ tensorprint -+$", text, flags=re.M)[1:])
        for name, text in zip(parts[::2], parts[1::2], strict=True)
    }


FAILING_BOTH_WAYS = """
import tensorprint as tp
x = np.sin(np.arange(600.0)).reshape(20, 30)
def test_theirs(): np.testing.assert_allclose(-x, x)
def test_ours(): tp.assert_close(-x, x, msg="layer 3")
"""


def test_reports_fit_a_narrow_terminal(pytester):
    pytester.makepyfile(test_theirs=HEADER + FAILING_BOTH_WAYS)
    reader, terminal = pty.openpty()
    flags = ["-p", "no:hypothesispytest", "--tb=short", "-rN", "--color=no"]
    environment = {**os.environ, "COLUMNS": "60"}
    with subprocess.Popen(
        [sys.executable, "-m", "pytest", *flags], stdout=terminal, env=environment
    ):
        os.close(terminal)
        log = b""
        with contextlib.suppress(OSError):  # Linux raises it once the other end is closed.
            while chunk := os.read(reader, 2**16):
                log += chunk
    os.close(reader)
    text = log.decode().replace("\r", "")
    theirs = text.partition("- tensorprint -")[2].partition("\n___")[0]
    ours = text.partition("MismatchError: layer 3\n")[2].partition("\n===")[0]
    for report in (theirs, ours):
        assert "Worst at" in report and "mean" not in report
        assert max(map(len, report.splitlines())) <= 60


def test_vv_gives_the_long_reports(run):
    log = run(FAILING_BOTH_WAYS, "-vv", "-rN").stdout.str()
    assert log.count("The first 3 of 599 mismatches") == 2


def test_each_kind_of_call_gets_a_report_with_its_own_tolerances(run):
    result = run("""
import unittest, numpy
from numpy import allclose
def test_allclose(): np.testing.assert_allclose(a, b, 0.25, atol=0.5)
def test_equal(): np.testing.assert_array_equal(a, b)
def test_scalar(): np.testing.assert_allclose(a, 0)
def test_lists(): np.testing.assert_allclose([1.0, 2.0], [1.0, 3.0])
def test_bare():
    tight = 1e-9
    assert numpy.allclose(
        a, b, atol=tight
    ), "a message"
def test_imported(): assert allclose(a, b)
def test_broadcast():
    column = a[:, None]
    assert np.allclose(column, b)
def helper(x): np.testing.assert_allclose(x, b)
def test_helper(): helper(a)
class Case(unittest.TestCase):
    def test_unit(self): np.testing.assert_allclose(a, b)
""")
    result.assert_outcomes(failed=9)
    found = sections(result)
    assert "outside rtol=0.25, atol=0.5" in found["test_allclose"]
    assert "40 of 40 elements are not equal" in found["test_equal"]
    assert "39 of 40" in found["test_scalar"]
    assert "1 of 2" in found["test_lists"]
    assert "outside rtol=1e-05, atol=1e-09" in found["test_bare"]
    assert "1'560 of 1'600" in found["test_broadcast"]
    for name in ("test_imported", "test_helper", "Case.test_unit"):
        assert "expected[::-1]" in found[name]


def test_no_user_code_runs_again_and_no_outcome_changes(run):
    result = run("""
import tensorprint as tp
calls = []
def make():
    calls.append(1)
    return a
class Lazy:
    def __array__(self, dtype=None, copy=None): return make()
def test_call(): assert np.allclose(make(), b)
def test_lazy():
    lazy = Lazy()
    assert np.allclose(lazy, b)
def test_negated(): assert not np.allclose(a, a)
def test_other(): assert a.size == 3
def test_ours(): tp.assert_close(a, b)
@pytest.mark.xfail(strict=True)
def test_expected_to_fail(): np.testing.assert_allclose(a, b)
def test_caught():
    with pytest.raises(AssertionError): np.testing.assert_allclose(a, b)
def test_nothing_was_patched(): assert np.testing.assert_allclose.__module__.startswith("numpy")
def test_count():
    made = len(calls)
    np.allclose(Lazy(), b)
    assert made == 1 + (len(calls) - made)
""")
    result.assert_outcomes(failed=5, xfailed=1, passed=3)
    assert set(sections(result).values()) == {""}


def test_numpy_is_not_imported_without_a_failure(pytester):
    pytester.makepyfile("""
import sys
def test_unrelated(): assert 1 == 2
def test_light(): assert "tensorprint.pytest_plugin" in sys.modules and "numpy" not in sys.modules
""")
    command = [sys.executable, "-m", "pytest", "-p", "xdist", "-p", "tensorprint.pytest_plugin"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # Others do import it.
        pytester.run(*command).assert_outcomes(failed=1, passed=1)


def test_dumps_open_with_the_command_that_is_shown_under_xdist(cli, run, pytester):
    result = run(
        """
import ml_dtypes, tensorprint as tp
@pytest.mark.parametrize("name", ["../../x", "..//../x"])
def test_narrow(name): tp.assert_close(a.astype(ml_dtypes.bfloat16), b.astype(ml_dtypes.bfloat16), atol=2)
def test_tree(): tp.assert_close({"x": [a, np.ma.array(a, mask=a > 37)]}, {"x": [a, a]})
def test_spec(): tp.assert_close(a, a + 1, tp.ErrorSpec(0.5, 0.1))
def test_literal(): tp.assert_close(np.float32([0.1, 1]), [0.1, 2], atol=0)
def test_numpy(): np.testing.assert_allclose(a.astype("f4"), b, atol=4)
""",
        "-n2",
        "--tensorprint-dump=dumps",
    )
    result.assert_outcomes(failed=6)
    assert len(list((pytester.path / "dumps").iterdir())) == 6
    commands = re.findall(r"^  tensorprint (diff .*)", result.stdout.str(), re.M)
    assert len(commands) == 6
    assert result.stdout.str().count("by the default rule") == 1
    cli("--version")  # To drop the output of the run.
    for command in commands:
        status, out, _ = cli(*shlex.split(command))
        verdict = re.search("Tensors differ.*", out)[0]
        assert status == 1
        assert (verdict in result.stdout.str()) == ("test_spec" not in command)
        assert ("bfloat16[40]" in out) == ("narrow" in command)


def test_the_command_ignores_what_the_assertion_ignored(cli, run):
    body = """
import tensorprint as tp
def test_a(): tp.assert_close({"x": a, "cache": a}, {"x": b, "cache": b}, ignore="cache")
"""
    output = run(body, "--tensorprint-dump=dumps").stdout.str()
    command = re.search(r"^  tensorprint (diff .*)", output, re.M)[1]
    cli("--version")  # To drop the output of the run.
    _, out, _ = cli(*shlex.split(command), "--json")
    assert list(json.loads(out)["leaves"]) == ["x"]


def test_a_dump_that_cannot_be_written_still_gives_the_report(run, pytester):
    (pytester.path / "taken").write_text("")
    result = run("def test_a(): assert np.allclose(a, b)", "--tensorprint-dump=taken")
    result.assert_outcomes(failed=1)
    assert re.search("(?s)Likely cause.*Not saved", sections(result)["test_a"])


def test_it_judges_as_numpy_did(run):
    found = sections(run("""
def test_decimal(): np.testing.assert_almost_equal(a, b, decimal=2)
def test_masked(): np.testing.assert_allclose(np.ma.array(a, mask=a < 30), b)
"""))  # fmt: skip
    assert "atol=0.015" in found["test_decimal"]
    assert "10 of 40" in found["test_masked"]


def test_each_subtest_has_its_own_dump(run, pytester):
    body = """
def test_both(subtests):
    for factor in (2, 3):
        with subtests.test(factor=factor): np.testing.assert_allclose(a * factor, a)
"""
    run(body, "--tensorprint-dump=dumps")
    assert len(list((pytester.path / "dumps").iterdir())) == 2


def test_no_command_is_given_that_would_call_a_failure_a_match(run):
    body = """
import tensorprint as tp
def test_names(): tp.assert_close({"a.b": a}, {"a": {"b": a}})
def test_empty(): tp.assert_close({"a": {}, "b": a}, {"b": a})
def test_none(): tp.assert_close({"a": None}, {"a": "None"})
def test_strings(): np.testing.assert_array_equal(np.array(["a"], "T"), np.array(["b"], "T"))
"""
    found = sections(run(body, "--tensorprint-dump=dumps"))
    assert ["tensorprint diff" in text for text in found.values()] == [False, False, False, True]
    assert (
        "not in their tensors" in found["test_names"] and "Tensors differ" in found["test_strings"]
    )
