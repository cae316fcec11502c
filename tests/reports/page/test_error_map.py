"""The error map marks what the comparison's rule found, and nothing else."""

import numpy as np
import pytest
from browser import has_color, point_at, press_button, read_selection, take_pixels, type_index

import tensorprint as tp
from tensorprint.formatting import colors

pytestmark = pytest.mark.framework


def find_marks(page, shape):
    """Return which elements the error map marks, for a map with several pixels for each."""
    pixels = take_pixels(page.locator("canvas").last)
    rows, columns = (
        ((np.arange(length) + 0.5) * side / length).astype(int)
        for length, side in zip(shape, pixels.shape, strict=False)
    )
    return ~has_color(pixels[np.ix_(rows, columns)], colors.ZERO)


def test_large_errors_that_pass_are_not_marked_and_a_small_one_that_fails_is(render):
    expected = np.full((32, 32), 1e-3)
    expected[:8] = 1e6
    actual = expected * (1 + 1e-4)
    actual[20, 21] *= 1.01
    page = render(tp.compare(actual, expected, rtol=1e-3))
    assert np.argwhere(find_marks(page, (32, 32))).tolist() == [[20, 21]]


@pytest.mark.parametrize(
    ("options", "marked"),
    [
        ({}, [[1, 1], [2, 2]]),
        ({"equal_nan": True}, [[2, 2]]),
        ({"rule": tp.Bitwise()}, [[2, 2], [3, 3]]),
    ],
)
def test_the_map_follows_the_rule(render, options, marked):
    actual, expected = np.zeros((2, 8, 8))
    actual[1, 1] = expected[1, 1] = np.nan
    actual[2, 2], actual[3, 3] = 1, -0.0
    result = tp.compare(actual, expected, **options)
    assert np.argwhere(find_marks(render(result), (8, 8))).tolist() == marked
    assert result.mismatches == len(marked)


def test_a_conjugate_has_an_error(render):
    z = np.full((8, 8), 3 + 4j)
    page = render(tp.compare(z.conj(), z))
    assert find_marks(page, (8, 8)).all()
    assert type_index(page, "2, 3") == "[2, 3]  actual 3-4j  expected 3+4j  error 8, mismatch"


def test_values_that_differ_never_read_the_same(render):
    tenths = np.full(4, 0.1)
    page = render(tp.compare(tenths.astype(np.float32), tenths, atol=0, check_dtype=False))
    assert "actual 0.10000000149011612  expected 0.1 " in read_selection(page)
    huge = np.full(4, 2**62)
    assert read_selection(render(tp.compare(huge + 1, huge))).endswith("error 1, mismatch")


def catch_comparison(actual, expected):
    with pytest.raises(tp.MismatchError) as caught:
        tp.assert_close(actual, expected)
    return caught.value.comparison


@pytest.mark.parametrize("compare", [tp.compare, catch_comparison])
def test_one_wrong_element_beside_a_zeroed_tail_is_drawn(render, rng, compare):
    expected = rng.standard_normal((2048, 2048), np.float32)
    actual = expected.copy()
    actual[-256:] = 0
    actual[700, 901] += 0.01
    page = render(compare(actual, expected))
    is_marked = ~has_color(take_pixels(page.locator("canvas").last), colors.ZERO)[1:-1, 1:-1]
    tail = len(is_marked) * 7 // 8
    assert is_marked[tail + 2 :].all()
    lone = np.argwhere(is_marked[: tail - 2]) / is_marked.shape * 2048
    assert lone.size and np.abs(lone - (700, 901)).max() < 32
    assert page.locator("figure").last.locator(".tp-ring").count() == 1
    type_index(page, "0, 0")
    press_button(page, "Next mismatch")
    wanted = "[700, 901]  actual" if compare is tp.compare else "[688:704, 896:912]  mismatches 1"
    assert read_selection(page).startswith(wanted)


def test_counts_that_share_a_page_with_many_others_still_add_up(render, rng, monkeypatch):
    monkeypatch.setattr("tensorprint.reports.page.budget.MAX_COMPARISON_PAGE_BYTES", 10_000)
    expected = rng.standard_normal((3, 100, 256))
    actual = expected.copy()
    actual[2, 96:, 248:] = 0
    page = render(catch_comparison({"w": actual}, {"w": expected}))
    assert type_index(page, "2, 99, 255") == "[2, 96:100, 248:256]  mismatches 32"


def test_both_sides_and_the_error_are_under_one_pointer(render):
    expected = np.arange(20, dtype=np.float32).reshape(4, 5)
    page = render(tp.compare(expected * 1.5, expected))
    readout = point_at(page, page.locator("canvas").last, (2, 3), (4, 5))
    assert readout == ["[2, 3]  actual 19.5  expected 13  error 6.5, mismatch"]
    assert page.locator(".tp-pointed:visible").count() == 3


def test_a_nan_is_drawn_on_its_own_side_and_on_the_error_map(render, rng):
    expected = rng.standard_normal((1500, 1500), np.float32)
    actual = expected.copy()
    actual[700, 901] = np.nan
    canvases = render(tp.compare(actual, expected)).locator("canvas").all()
    has_nan = [has_color(take_pixels(canvas), colors.NAN).any() for canvas in canvases]
    assert has_nan == [True, False, True]
