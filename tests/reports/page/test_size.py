"""The stated sizes of pages."""

import numpy as np
import pytest

import tensorprint as tp


@pytest.mark.parametrize(
    "shape", [(), (0,), (10**6,), (384, 384), (700, 700), (500, 3, 40, 50), (2,) * 20]
)
def test_the_page_of_a_tensor_is_under_2_mb_whatever_the_options(shape, rng):
    view = tp.view(rng.standard_normal(shape), tp.TensorPrintConfig.unlimited())
    assert len(view._repr_html_().encode()) < 2_000_000
    assert repr(view).startswith(f"Tensor: shape = {list(shape)}")


@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.clongdouble])
def test_the_page_of_a_pair_is_under_2_mb_with_every_kind_of_fault_everywhere(dtype, rng):
    kinds = np.array([np.nan, np.inf, -np.inf, 1 / 3, 2 / 3, 3], dtype)
    actual, expected = np.ma.masked_equal(rng.choice(kinds, (2, 600, 600)), 3)
    assert len(tp.compare(actual, expected).to_html().encode()) < 2_000_000


def test_a_page_that_would_be_too_large_says_what_it_leaves_out(monkeypatch):
    monkeypatch.setattr("tensorprint.reports.page.comparison.MAX_COMPARISON_PAGE_BYTES", 200_000)
    expected = {f"w{number}": np.arange(4.0) for number in range(400)}
    actual = {name: values + (int(name[1:]) >= 350) for name, values in expected.items()}
    html = tp.compare(actual, expected, diagnose=False).to_html()
    assert len(html.encode()) < 200_000
    assert "leaves out the rows of" in html and "and the details of" in html
    assert ">w399<" in html and ">w299<" not in html  # The rows that pass are the first to go.


def test_the_page_of_a_tree_is_under_5_mb(rng):
    values = rng.standard_normal((512, 512), np.float32)
    html = tp.view({f"w{number}": values for number in range(30)})._repr_html_()
    assert len(html.encode()) < 5_000_000 and html.count('class="tp-view"') == 30
