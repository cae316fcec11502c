import json
import pickle

import ml_dtypes
import numpy as np
import pytest

import tensorprint as tp
from benchmarks import wild_kernels
from tensorprint.harness import check_kernel

CASES = {case.name: case for case in wild_kernels.cases(2)}
BF16 = ml_dtypes.bfloat16
X = np.random.default_rng(0).normal(size=(32, 64)).astype(np.float32)


def counted(function, calls):
    return lambda **inputs: calls.append(1) or function(**inputs)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_every_bug_fails_and_every_correct_kernel_passes_cheaply(case):
    ours, theirs = [], []
    result = check_kernel(counted(case.fixed, ours), counted(case.reference, theirs), case.inputs)
    assert (result.verdict, result.findings, result.comparison.ok) == ("correct", (), True)
    assert len(ours) <= 3 and len(theirs) <= 35
    if case.is_bug:
        result = check_kernel(case.kernel, case.reference, case.inputs, probe=False)
        assert not result.ok and result.error_ratio > 1 and not result.comparison.ok


@pytest.mark.parametrize(
    ("name", "verdict", "kind", "inputs", "words"),
    [
        (
            "gemm.k_tail",
            "wrong",
            "ignores",
            ["a", "b"],
            "it ignores a[:, 160:166] and b[160:166]. With those set to 0",
        ),
        ("gemm.k_tail", "wrong", "ignores", ["a", "b"], "it fails when K % 32 != 0"),
        ("gemm.stale_smem", "wrong", "sizes", [], "M=16, N=16, K=34"),
        ("gemm.race", "wrong", "unstable", [], "a race"),
        ("gemm.bias_per_split", "wrong", "offset", [], "bias times 4. That factor was fitted"),
        ("gemm.ldb", "wrong", "altered", ["b"], "row stride of 80, not 76"),
        ("gemm.tf32", "imprecise", "altered", ["a", "b"], "truncated to tf32"),
        ("gemm.truncate", "imprecise", "altered", [], "store truncates"),
        ("gemm.narrow_acc", "imprecise", "precision", [], "passes with slack="),
        ("attn.future", "wrong", "depends", ["v"], "the reference's does not"),
        ("attn.padded_scale", "wrong", "altered", ["q", "k", "v"], "D is not a power of two"),
        ("softmax.no_max", "wrong", "values", ["x"], "overflow"),
        ("layernorm.bessel", "wrong", "scaled", [], "sqrt(260/259)"),
        ("swiglu.swapped", "wrong", "altered", ["gate", "up"], "gate and up swapped"),
        ("gelu.tanh", "imprecise", "formula", ["x"], "another function"),
        ("cumsum.carry", "wrong", "ignores", ["x"], "N > 128"),
    ],
)
def test_the_first_finding_leads_to_the_bug(name, verdict, kind, inputs, words):
    case, calls = CASES[name], []
    result = check_kernel(
        counted(case.kernel, calls), case.reference, case.make_inputs, sizes=case.sizes
    )
    assert (result.verdict, result.findings[0].kind, result.findings[0].details["inputs"]) == (
        verdict,
        kind,
        inputs,
    )
    assert words in " ".join(str(result).split()) and len(calls) <= 200
    assert len(str(result).splitlines()) <= 50 and max(map(len, str(result).splitlines())) <= 100


@pytest.mark.parametrize(
    "name", ["softmax.no_max", "reduce.zero_init", "scatter.duplicates", "xent.ignore_index"]
)
def test_no_size_is_blamed_for_a_bug_that_depends_on_values(name):
    case = CASES[name]
    result = check_kernel(case.kernel, case.reference, case.make_inputs, sizes=case.sizes)
    assert not any(each.details["sizes"] for each in result.findings)


def test_a_size_that_the_kernel_refuses_is_no_failure():
    def kernel(x):
        assert len(x) % 8 == 0
        return x + 1

    result = check_kernel(kernel, np.negative, lambda n: [np.linspace(1, 2, n)], sizes={"n": 64})
    assert (
        result.findings[-1].details["smallest"] == {"n": 16}
        and not result.findings[-1].details["sizes"]
    )


def test_the_slack_that_is_named_passes():
    case = CASES["reduce.narrow_acc"]
    slack = float(
        str(check_kernel(case.kernel, case.reference, case.inputs))
        .replace("\n  ", " ")
        .split("slack=")[1]
        .split(".\n")[0]
    )
    assert check_kernel(case.kernel, case.reference, case.inputs, slack=slack).ok


@pytest.mark.parametrize(
    "spoil",
    [
        lambda y: y[:-1],
        lambda y: (y, y),
        lambda y: y.astype(ml_dtypes.bfloat16),
        lambda y: np.where(y == y.min(), np.nan, y),
        lambda y: np.where(y == y.min(), 0, y),
        lambda y: y.astype(int),
        lambda y: y + np.eye(*y.shape, dtype="f4") * 1e-3,
    ],
)
def test_these_never_pass(spoil):
    result = check_kernel(lambda x: spoil(np.exp(x)), np.exp, [X])
    assert result.verdict in ("wrong", "imprecise")
    with pytest.raises(tp.MismatchError):
        result.assert_ok()
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["verdict"] == result.verdict
    assert "<pre>" in result.to_html() and str(pickle.loads(pickle.dumps(result))) == str(result)


def test_neither_a_mask_nor_large_rows_hide_an_error():
    mask = np.where(np.tri(32, 64, -8), 0, -1e9).astype("f4")
    assert not check_kernel(lambda x: x * 1.01 + mask, lambda x: x + mask, [X]).ok
    scales = np.where(np.arange(32) == 3, 1e-4, 1)[:, None]
    rows = (X * scales).astype(ml_dtypes.bfloat16)
    assert not check_kernel(
        lambda x: (x * (scales == 1)).astype(x.dtype) * 2, lambda x: x * 2, [rows]
    ).ok


def test_integers_are_exact_and_outputs_may_be_trees():
    def reference(x, k):
        return {"top": x.max(1) * k, "at": x.argmax(1)}

    def kernel(x, k):
        return {"top": x.max(1) * k, "at": x.argmax(1) + (np.arange(32) == 7)}

    assert check_kernel(reference, reference, {"k": 2, "x": X}).ok
    assert check_kernel(lambda a, b: reference(a, b), reference, {"x": X, "k": 2}).ok
    assert str(check_kernel(kernel, reference, [X, 2])).startswith("Wrong: at of kernel differs")


def test_a_weak_reference_is_said_and_the_kernel_not_blamed():
    def narrow(x):
        assert x.dtype == np.float32, "float32 only"
        return x * 2

    for kernel, reference, verdict, words in (
        (narrow, narrow, "correct", "cannot run in float64"),
        (np.exp, narrow, "undecided", "cannot run in float64"),
        (np.log, np.log, "correct", "itself not finite"),
        (lambda x: np.log(abs(x)), np.log, "undecided", "itself not finite"),
        (lambda x: x * np.nan, lambda x: x * np.nan, "undecided", "itself not finite"),
        (np.exp, lambda x: 1 / 0, "undecided", "The reference raised ZeroDivisionError"),
        (lambda x: 1 / 0, np.exp, "wrong", "The kernel raised ZeroDivisionError"),
        (lambda x: np.exp(x, out=x), np.exp, "wrong", "it changes"),
    ):
        result = check_kernel(kernel, reference, [given := X.copy()])
        assert (result.verdict, words in str(result)) == (verdict, True) and (given == X).all()


@pytest.mark.parametrize(
    "values", [np.float32(2), X[0] + 1j, X.astype("f8"), X.astype("i4"), 3e2 * X.astype("f2")]
)
def test_other_kinds_of_input(values):
    assert check_kernel(lambda x: x * x, np.square, [np.asarray(values)]).ok
    assert check_kernel(lambda x: x * x + x, np.square, [np.asarray(values)]).verdict == "wrong"


def test_assert_close_points_here_when_it_cannot_tell():
    rng = np.random.default_rng(1)
    assert "check_kernel" in str(
        tp.compare(X * (1 + 1e-3 * rng.normal(size=X.shape)).astype("f4"), X)
    )


@pytest.mark.parametrize(
    "options", [{"slack": 0}, {"slack": "2"}, {"sizes": {"n": 1}}, {"seed": -1}]
)
def test_bad_arguments(options):
    with pytest.raises(tp.TensorPrintError):
        check_kernel(np.exp, np.exp, [X], **options)


STEPS = np.float32([0, 1, 2, 3] * 64)


@pytest.mark.parametrize(
    ("kernel", "reference", "x"),
    [
        (lambda x: np.floor(x) - 1, np.floor, STEPS + 1),
        (lambda x: np.floor(x) - (x == 2), np.floor, STEPS + 1),
        (lambda x: x >= 1, lambda x: x > 1, STEPS),
        (lambda x: x >= 1, lambda x: x > 1, np.where(X[0, 0] == X, 1, X)),
        (lambda x: x >= 1, lambda x: x > 1, X.astype(BF16)),
        (lambda x: x >= 1, lambda x: np.float32(x) > 1, X.astype(BF16)),
        (lambda x: x * (x >= 1), lambda x: x * (x > 1), X.astype(BF16)),
        (
            lambda x: (x >= 1).sum(1).astype(BF16),
            lambda x: (x > 1).sum(1).astype(BF16),
            X.astype(BF16),
        ),
        (
            lambda x: np.floor(np.float32(x) * 32 + 0.5),
            lambda x: np.rint(np.float32(x) * 32),
            X.astype(BF16),
        ),
        (lambda x: np.floor(x + 0.5).astype("i1"), lambda x: np.rint(x).astype("i1"), STEPS + 0.5),
        (lambda x: (x - 1).astype("i4"), lambda x: x.astype("i4"), STEPS + 1),
    ],
)
def test_inputs_that_lie_on_a_step_excuse_nothing(kernel, reference, x):
    assert check_kernel(reference, reference, [x]).ok
    result = check_kernel(kernel, reference, [x])
    assert result.verdict == "wrong" and "padded" not in str(result)


def test_a_missing_output_is_what_is_named():
    report = str(check_kernel(lambda x: (np.exp(x),), lambda x: (np.exp(x), x.sum(1)), [X]))
    assert "The kernel returns no out[1]." in report and "out[0]" not in report


@pytest.mark.parametrize("dtype", ["float8_e5m2", "float8_e4m3fn", "bfloat16"])
def test_a_narrow_store_is_named(dtype):
    result = check_kernel(lambda x: (x @ x.T / 9).astype(dtype), lambda x: x @ x.T / 9, [X])
    assert result.verdict == "imprecise" and f"rounded to {dtype}" in result.findings[0].message


@pytest.mark.parametrize("dtype", [BF16, np.float16, np.float32])
@pytest.mark.parametrize("casts", [False, True])
def test_a_tie_that_rounding_breaks_is_excused_and_counted(dtype, casts):
    def quantised(x, by_reciprocal=False):
        x = x.astype(np.float32 if casts or x.itemsize < 4 else x.dtype)
        scale = np.abs(x).max(1, keepdims=True) / 127
        return np.rint(x * (1 / scale) if by_reciprocal else x / scale).astype(np.int8)

    x = np.random.default_rng(1).normal(size=(512, 1024)).astype(BF16).astype(dtype)
    assert (quantised(x) != quantised(x, True)).any()
    result = check_kernel(lambda x: quantised(x, True), quantised, [x])
    assert result.ok and "other side of a tie" in str(result) and "exactly" not in str(result)
    assert not check_kernel(lambda x: quantised(x) - (x == x[3, 5]), quantised, [x], probe=False).ok
