"""The checker's contract. Its verdicts are tested against Arm's in test_tosa_oracle.py."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support import BF16, NUMPY_INTS

import tensorprint as tp
from tensorprint.tosa import Compliance, Status, check_result

ULP = {"mode": "ULP", "data_type": "FP32", "shape": [2], "ulp_info": {"ulp": 1}}


@pytest.fixture
def check(cli):
    def run(ref, imp, *flags, desc=None, bnd=None, **tensors):
        np.save("ref.npy", ref)
        np.save("imp.npy", imp)
        if tensors:
            desc = json.dumps(
                {"ofm_name": list(tensors), "meta": {"compliance": {"tensors": tensors}}}
            ).encode()
        if desc is not None:
            Path("desc.json").write_bytes(desc)
            flags += ("--test-path", ".")
        if bnd is not None:
            np.save("bnd.npy", bnd)
            flags += ("--bnd-result-path", "bnd.npy")
        status, out, err = cli("check", "ref.npy", "imp.npy", *flags)
        return status, " ".join((out + err).split())

    return run


@pytest.mark.parametrize(
    ("ref", "imp", "flags", "status"),
    [
        (np.ones((1, 3, 1)), np.ones(3), "", 0),
        (np.ones((2, 3)), np.ones((3, 2)), "", 3),
        (np.ones(3), np.ones(3, np.float32), "", 3),
        ([0.0], [0.001], "", 0),
        ([0.0], [0.0011], "", 3),
        ([0.0], [0.0011], "--fp-tolerance 0.002", 0),
        ([1e6 - 9.99995], [1e6], "--fp-tolerance 0", 0),  # The relative part is of the result.
        ([1e6], [1e6 - 9.99995], "--fp-tolerance 0", 3),
        ([np.nan, np.inf], [np.nan, np.inf], "", 0),
        ([np.nan], [0.0], "", 3),
        ([1e308], [np.inf], "", 3),
        ([True], [False], "--quantize-tolerance 1", 3),
        ([1j], [1j + 1e-4], "", 0),
        (np.float32([1.5]), np.float32([1.5]), "--bf16", 0),
        (np.float32([1.5]), np.float32([1.5001]), "--bf16", 2),
        (np.float32([1.5001]), np.float32([1.5]), "--bf16", 2),
        (np.array([0], BF16), np.array([1e-4], BF16), "--bf16", 0),
        (np.array([0], BF16), np.array([1e-4], BF16), "", 2),
        ([1], [1], "--verify-lib-path x.so --verify-path y", 0),
        ([1], [1], "--test_path nowhere", 1),
        ([1], [1], "--test-path .", 1),
        ([1], [1], "--quantize-tolerance -1", 2),
    ],
)
def test_without_compliance_data(check, ref, imp, flags, status):
    assert check(ref, imp, *flags.split())[0] == status


@pytest.mark.parametrize("dtype", NUMPY_INTS)
def test_integers_do_not_wrap_and_the_advice_passes(check, dtype):
    limits = np.iinfo(dtype)
    pair, gap = (
        (np.array([limits.min], dtype), np.array([limits.max], dtype)),
        limits.max - limits.min,
    )
    status, text = check(*pair, "--quantize-tolerance", gap - 1)
    assert (status, f"--quantize-tolerance {gap}." in text) == (3, True)
    assert check(*pair, "--quantize-tolerance", gap)[0] == 0


def test_from_python(tmp_path):
    ref, imp = tmp_path / "ref.npy", tmp_path / "imp.npy"
    np.save(ref, [1, 2])
    assert (check_result(ref, imp).status, check_result(ref, imp).comparison) == (1, None)
    imp.write_text("not an array")
    assert check_result(ref, imp).status is Status.INCORRECT_FORMAT
    np.save(imp, [1, 5])
    result = check_result(ref, imp)
    assert (result.status, result.comparison.worst.index) == (Status.MISMATCH, (1,))
    assert check_result(None, imp).status is Status.INTERNAL_ERROR


def test_a_failure_gives_the_report_and_the_bound(check):
    status, text = check([1.0, 2.0], np.float32([1, 2.001]), out=ULP)
    assert status == 3
    assert "outside TOSA's ULP bound for FP32" in text
    assert "allowed abs 2.384e-07" in text
    assert "Would pass" not in text


def test_choosing_an_output(check):
    pair, tensors = (
        ([1.0, 2.0], np.float32([1, 2.001])),
        {"a": ULP, "b": {**ULP, "ulp_info": {"ulp": 1e5}}},
    )
    assert check(*pair, **tensors)[0] == 1
    assert [check(*pair, "--ofm-name", name, **tensors)[0] for name in "abc"] == [3, 0, 2]


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"mode": "ulp"}, "out.mode"),
        ({"data_type": "UINT8"}, "out.data_type"),
        ({"data_type": "INT8"}, "out.data_type"),
        ({"shape": "2"}, "out.shape"),
        ({"ulp_info": {}}, "out.ulp_info.ulp"),
        ({"ulp_info": {"ulp": "1"}}, "out.ulp_info.ulp"),
        ({"scale_tensor_name": "s", "block_size": 32}, "out.block_size"),
    ],
)
def test_a_bad_entry_names_the_field(check, change, field):
    status, text = check([1.0, 2.0], np.float32([1, 2]), out=ULP | change)
    assert (status, field in text) == (2, True)


@pytest.mark.parametrize(
    ("desc", "words"),
    [(b"{", "JSON"), (b"[]", "must be an object"), (b"{}", "ofm_name"), (b'{"meta": 3}', "meta")],
)
def test_a_bad_desc(check, desc, words):
    status, text = check([1], [1], desc=desc)
    assert (status, words in text) == (2, True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_desc_without_compliance_data_as_editors_save_it(check, encoding):
    assert check([1], [1], desc='{\r\n"ofm_name": ["é"]}'.encode(encoding))[0] == 0


def test_files_that_do_not_fit_the_test(check):
    assert check([1.0, 2.0], [1.0, 2.0], out=ULP)[0] == 3
    assert check([[1.0, 2.0]], np.float32([[1, 2]]), out=ULP)[0] == 3
    assert check([1.0, 2.0], np.float32([1, 2]), out={**ULP, "mode": "PRECOMPUTED"})[0] == 1


def test_older_tests_are_judged_by_older_rules_and_say_so(check):
    numbers = {"max": 1024, "scale": 0, "ulp_bound": 2}
    pair = [1.0, 1024.0], np.float32([1 + 3 * 2.0**-23, 1024])
    assert check(*pair, out={**ULP, "mode": "MAX_RELATIVE", "max_relative_info": numbers})[0] == 0
    status, text = check(*pair, out={**ULP, "mode": "RELATIVE", "relative_info": numbers})
    assert (status, "older test (mode RELATIVE)" in text) == (3, True)

    # An error of 6 units is within 2 * ksb, and beyond ks.
    reference, result = np.ones(100), np.float32([1 + 6 * 2.0**-24] + [1] * 99)
    dot = {"mode": "DOT_PRODUCT", "data_type": "FP32", "shape": [100]}
    for name, status in (("ksb", 0), ("ks", 3)):
        found, text = check(
            reference, result, bnd=reference, out={**dot, "dot_product_info": {"s": 0, name: 4}}
        )
        assert (found, "older test" in text) == (status, name == "ks")

    oldest = {"mode": "ULP", "data_type": "BF16", "ulp_info": {"ulp": 0.5}}
    status, text = check([1.003], np.float32([1]), out=oldest)
    assert (status, "older test (no shape)" in text) == (0, True)
    assert check([1.004], np.float32([1]), out=oldest)[0] == 3
    assert check(np.int32([5]), np.int32([5]), out={"mode": "EXACT", "data_type": "INT8"})[0] == 0


def test_the_rule_works_in_compare():
    rule = Compliance({"mode": "PRECOMPUTED", "data_type": "FP8E4M3"}, bounds=np.array([0.1, 0.01]))
    actual, reference = np.array([1, 1], ml_dtypes.float8_e4m3fn), np.array([1.05, 1.05])
    assert tp.compare(actual, reference, rule).worst.index == (1,)
    with pytest.raises(tp.MismatchError, match="PRECOMPUTED"):
        tp.assert_close(actual, reference, rule)
    with pytest.raises(tp.TensorPrintError, match="bounds"):
        tp.compare(actual[:1], reference[:1], rule)
    with pytest.raises(tp.TensorPrintError, match="decode"):
        tp.compare(actual.view(np.uint8), reference, rule)


def test_a_compliance_rule_leaves_no_mark_on_later_comparisons():
    narrow, wide = np.ones(2, np.float32), np.ones(2)
    assert not tp.compare(narrow, np.ones(3), Compliance(ULP)).ok
    assert not tp.compare(narrow, wide, equal_nan=True).ok
