import io
import sys

import numpy as np
import pytest

import tensorprint as tp
from tensorprint.harness import check_kernel


def make(M, N):
    return [np.random.default_rng(0).normal(size=(M, N)).astype(np.float32)]


def row_sums(x):
    return x.sum(1)


def test_a_default_pass_says_what_was_not_tried():
    report = str(check_kernel(row_sums, row_sums, make(4, 8)))
    assert report.endswith("Not tried: other sizes, layouts and values (explore=True).")
    report = str(check_kernel(row_sums, row_sums, make, sizes={"M": 4, "N": 8}, explore="values"))
    assert report.endswith("Not tried: other sizes and layouts (explore=True).")


@pytest.mark.parametrize(
    ("kernel", "family", "trigger"),
    [
        (lambda x: x[:, : x.shape[1] // 32 * 32].sum(1), "sizes", "fails at N=65"),
        (lambda x: x.ravel("K").reshape(x.shape).sum(1), "layouts", "only when x is transposed"),
        (lambda x: x.clip(-50, 50).sum(1), "values", "only when x is large"),
    ],
)
def test_a_failure_is_found_shrunk_and_reproduced(kernel, family, trigger):
    options = {"sizes": {"M": 8, "N": 64}}
    others = [name for name in ("sizes", "layouts", "values") if name != family]
    assert check_kernel(kernel, row_sums, make, explore=others, **options).inputs is None
    result = check_kernel(kernel, row_sums, make, explore=True, **options)
    assert result.verdict == "wrong" and trigger in result.findings[0].message
    assert result.inputs[0].size < 64 and not np.allclose(
        kernel(*result.inputs), row_sums(*result.inputs)
    )
    assert not check_kernel(kernel, row_sums, result.inputs).ok


def test_a_listed_size_takes_no_other_value():
    seen = []

    def kernel(x):
        seen.append(x.shape[1])
        return x[:, :64].sum(1)

    sizes = {"M": 8, "N": [64, 128]}
    assert check_kernel(kernel, row_sums, make, sizes=sizes).ok and set(seen) == {64}
    result = check_kernel(kernel, row_sums, make, sizes=sizes, explore=True)
    assert "N=128" in result.findings[0].message and set(seen) == {64, 128} and len(seen) <= 200


def test_a_kernel_that_raises_has_refused():
    def kernel(x):
        assert x.flags.c_contiguous
        return x.sum(1)

    result = check_kernel(kernel, row_sums, make(4, 8), explore="layouts")
    assert result.ok and "It refused 4 variants" in str(result)


def test_a_variant_counts_only_where_the_reference_is_sound():
    def naive(x):
        return np.exp(x) / np.exp(x).sum(1, keepdims=True)

    def stable(x):
        return naive(x - x.max(1, keepdims=True))

    result = check_kernel(stable, naive, make(8, 32), explore="values")
    assert result.ok and "the reference was unsound" in str(result)
    assert not check_kernel(naive, stable, make(8, 32), explore="values").ok


def test_indices_keep_their_values_and_their_padding_is_valid():
    ids, seen = np.array([5, 2, 7, 2]), set()

    def kernel(table, ids):
        seen.update(np.lib.stride_tricks.as_strided(ids, (12,), (8,)).tolist())
        return table[ids]

    assert check_kernel(kernel, lambda table, ids: table[ids], [*make(8, 4), ids], explore=True).ok
    assert seen == {2, 5, 7}


def test_exploring_stops_at_its_limit_and_says_so():
    calls = []

    def total(*inputs):
        return sum(inputs)

    inputs = [make(2, 4)[0] + nth for nth in range(16)]
    result = check_kernel(lambda *all: calls.append(1) or total(*all), total, inputs, explore=True)
    assert result.ok and len(calls) <= 200 and "ran out" in str(result)


def test_a_terminal_gets_a_progress_bar(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setattr("tensorprint.harness.kernels.budget._PROGRESS_BAR_DELAY", 0)
    check_kernel(row_sums, row_sums, make(4, 8), explore=True)
    assert "check_kernel" in sys.stderr.getvalue()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"explore": "shapes"}, "some of"),
        ({"explore": 3}, "list of names"),
        ({"sizes": {"M": [], "N": 2}}, "one or more"),
        ({"sizes": {"M": [2, -1], "N": 2}}, "0 or more"),
        ({"grad": "yes"}, "True, False or None"),
        ({"grad": True}, "torch tensor or a JAX array"),
    ],
)
def test_bad_arguments(options, words):
    with pytest.raises(tp.TensorPrintError, match=words):
        check_kernel(row_sums, row_sums, make, **{"sizes": {"M": 2, "N": 2}, **options})
