"""The harness's reports fit the width that they are given."""

import numpy as np
import pytest

from tensorprint.harness import TensorSpec, check_kernel, check_specs, run_and_compare

X = np.random.default_rng(0).normal(size=(16, 100)).astype(np.float32)


def raises_with_a_long_message(x):
    raise ValueError("the hidden size must be a multiple of 128, " * 4)


def changes_its_input(x):
    x += 1
    return x - 1


def row_sums(x):
    return x.sum(1)


RESULTS = {
    "pass": lambda: check_kernel(row_sums, row_sums, [X], explore="layouts"),
    "wrong": lambda: check_kernel(lambda x: x[:, :96].sum(1), row_sums, [X]),
    "raised": lambda: check_kernel(raises_with_a_long_message, row_sums, [X]),
    "changed input": lambda: run_and_compare(changes_its_input, np.positive, [X]),
    "layouts": lambda: run_and_compare(lambda x: x.ravel("K"), np.ravel, [X], layouts="all"),
    "specs": lambda: check_specs(
        {"model.layers.0.self_attn.q_proj.weight": X},
        [TensorSpec("model.layers.0.self_attn.q_proj.weight", "bfloat16", [4096, 4096])],
    ),
}


@pytest.mark.parametrize("name", RESULTS)
def test_no_line_is_too_long(name):
    result = RESULTS[name]()
    for width in (40, 60, 80):
        report = result.format(line_width=width, color=False)
        assert max(map(len, report.splitlines())) <= width, report


@pytest.mark.parametrize("name", RESULTS)
def test_every_result_has_the_same_views(name):
    result = RESULTS[name]()
    assert "\n" not in repr(result) and str(result).split()[0] in result.to_html()
    if result.ok:
        result.assert_ok()
    else:
        with pytest.raises(AssertionError, match=str(result).split()[0]):
            result.assert_ok()
