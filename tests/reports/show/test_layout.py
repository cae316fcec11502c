"""Properties of show's layout, for every dtype, shape and width from 40 up."""

import re

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorprint as tp
from tensorprint.formatting.text import display_width

REAL_DTYPES = ["f2", "f4", "f8", "g", "u1", "i2", "i8", ml_dtypes.bfloat16, ml_dtypes.float8_e5m2]
ALL_DTYPES = [*REAL_DTYPES, "?", "c8", "c16", "U60", "O", "M8[ns]", "f4,i2", ml_dtypes.int4]
widths = st.integers(40, 130)
scales = st.sampled_from([1e-30, 1e-5, 0.02, 1, 300, 1e4, 1e20])
seeds = st.integers(0, 99)
shapes = st.lists(st.sampled_from([1, 1, 2, 3, 6, 13, 40]), max_size=3) | st.sampled_from(
    [(0, 3), (700,), (1, 32, 1, 128), (2, 2, 2, 2, 2), (3, 1100), (1100, 3), (1,) * 30 + (5,)]
)


def make_tensor(shape, dtype="f4", scale=1.0, seed=0):
    values = np.random.default_rng(seed).normal(size=shape) * scale
    if np.dtype(dtype).kind in "iuM":
        values = np.clip(values * 50, -1e18, 1e18).astype("i8")
    with np.errstate(all="ignore"):
        return np.asarray(values).astype(dtype)


def read_cells(text):
    """Return the text of each cell of a matrix's table, by row and column."""
    lines = text.splitlines()
    start = next(n for n, line in enumerate(lines) if re.fullmatch(r" {4,}\d[\d .]*", line))
    margin = re.match(r" *\d+", lines[start + 1]).end()
    cells = {}
    for line in lines[start:]:
        words = line.split()
        if set(words) == {"..."}:
            continue
        if line[:margin].isspace():
            columns = words
            continue
        for column, cell in zip(columns, words[1:], strict=True):
            if column != "...":
                cells[int(words[0]), int(column)] = cell
    return cells


def assert_reads_as(cell, value):
    """The cell is the value, rounded to the digits that it has."""
    mantissa, _, exponent = cell.partition("e")
    last_place = 10.0 ** (int(exponent or 0) - len(mantissa.partition(".")[2]))
    if np.isfinite(value):
        assert abs(float(cell) - float(value)) <= 0.501 * last_place + 1e-15 * abs(float(value))
        assert (float(cell) == 0) == (value == 0)
    else:
        assert cell.lstrip("-") == str(abs(float(value)))


@settings(max_examples=300)
@given(shapes, st.sampled_from(ALL_DTYPES), scales, widths, st.data())
def test_no_line_is_too_long_and_no_number_is_cut(shape, dtype, scale, width, data):
    values = make_tensor(shape, dtype, scale)
    if values.size and values.dtype in ("f4", "f8"):
        odd_value = data.draw(st.sampled_from([0, np.nan, -np.inf, -1e9, 3e38]))
        values.reshape(-1)[values.size // 3 :: data.draw(st.sampled_from([2, 10**6]))] = odd_value
    options = data.draw(
        st.sampled_from([{}, {}, {"tile": (2, 3)}, {"int_format": "hex"}, {"top": 5}])
    )
    text = tp.render("x", values, line_width=width, **options)
    assert max(map(display_width, text.splitlines())) <= width
    assert len(text.splitlines()) <= 24
    assert "failed" not in text
    if values.dtype.kind not in "UOM":
        assert not re.search(r"\d\.\.\.|\.\.\.\d", text)


@settings(max_examples=200)
@given(st.integers(2, 30), st.integers(2, 60), st.sampled_from(REAL_DTYPES), scales, widths, seeds)
def test_each_cell_stands_at_its_true_index(rows, columns, dtype, scale, width, seed):
    values = make_tensor((1, rows, 1, columns), dtype, scale, seed)
    cells = read_cells(tp.render(values, line_width=width))
    assert len(cells) >= 2
    for (row, column), cell in cells.items():
        assert_reads_as(cell, values[0, row, 0, column])


@given(st.integers(2, 8), st.integers(40, 300), st.sampled_from(["u1", "i2", "i8"]), widths, seeds)
def test_a_column_is_dropped_only_if_it_does_not_fit(rows, columns, dtype, width, seed):
    values = make_tensor((rows, columns), dtype, 30, seed)
    text = tp.render(values, line_width=width)
    shown = {column for _, column in read_cells(text)}
    if dropped := sorted(set(range(columns)) - shown):
        following = dropped[-1] if len(shown) % 2 else dropped[0]
        needed = 1 + max(len(str(number)) for number in [following, *values[:, following]])
        assert len(text.splitlines()[-1]) + needed > width


@given(st.integers(2, 16), st.integers(2, 12), st.sampled_from(REAL_DTYPES), scales, seeds)
def test_a_matrix_is_whole_at_the_width_that_it_needs(rows, columns, dtype, scale, seed):
    values = make_tensor((rows, columns), dtype, scale, seed)
    needed = len(tp.render(values, line_width=400).splitlines()[-1])
    assert len(read_cells(tp.render(values, line_width=max(needed, 60)))) == values.size


@pytest.mark.parametrize("shape", [(100,), (100, 1), (2, 40), (8, 4, 4), (2, 2, 3, 4), (12, 12)])
def test_what_fits_one_screen_is_whole(shape):
    values = make_tensor(shape, scale=5)
    body = tp.render(values, line_width=80).split("\n", 2)[2]
    numbers = [float(word) for word in re.findall(r"-?\d\.?\d*(?:\.\d+|e-\d+)", body)]
    assert "..." not in body
    np.testing.assert_allclose(sorted(numbers), np.sort(values, axis=None), atol=0.006)


@given(st.floats(-12, 5), st.sampled_from([(5,), (6, 6), (64, 768)]), widths, seeds)
def test_values_at_the_tensors_scale_have_three_digits(power, shape, width, seed):
    values = make_tensor(shape, "f4", 10.0**power, seed).reshape(-1, shape[-1])
    values = np.repeat(values, 2, axis=0) if len(shape) == 1 else values
    for index, cell in read_cells(tp.render(values, line_width=width)).items():
        if abs(values[index]) >= 2 * values.std():
            assert len(re.sub(r"e.*|\D", "", cell).lstrip("0")) >= 3


def test_values_that_lie_close_together_read_differently():
    for values in (1e9 + np.arange(3), 1 + np.arange(5) * 1e-5, np.float32([999.91, 999.92])):
        assert len(set(tp.render(values).splitlines()[-1].split())) == values.size


@pytest.mark.parametrize(
    "shape", [(8, 16, 1, 1), (1, 32, 1, 128), (1, 1, 5, 5), (7, 1), (1, 900, 1), (1, 1, 1)]
)
def test_axes_of_length_one_cost_nothing(shape):
    values = make_tensor(shape)
    assert tp.render(values).splitlines()[1:] == tp.render(values.squeeze()).splitlines()[1:]


def test_a_window_gives_the_true_index_of_what_it_shows():
    values = make_tensor((1, 32, 1, 128))
    values[0, 20, 0, 70] = np.nan
    text = tp.render(values, line_width=60)
    rows, columns = zip(*read_cells(text), strict=True)
    assert "nan 1, at [0, 20, 0, 70]" in text and read_cells(text)[20, 70] == "nan"
    assert f"[0, {min(rows)}:{max(rows) + 1}, 0, {min(columns)}:{max(columns) + 1}]" in text
    assert "[2, :, :, 0]" in tp.render(make_tensor((3, 2, 2, 1)))


def test_a_nan_does_not_hide_the_slices_that_were_asked_for():
    values = make_tensor((9, 4, 4))
    values[3, 1, 1] = np.nan
    assert tp.render(values, slice_limit=None).count(", :, :]") == 9


def test_a_small_mask_keeps_all_its_columns():
    mask = np.triu(np.full((6, 6), np.finfo(np.float32).min, np.float32), 1)
    assert tp.render(mask, line_width=80).count("-3.403e+38") == 15
    assert list(read_cells(tp.render(mask, line_width=40)).values()).count("fill") == 15


@given(
    st.lists(st.tuples(shapes, st.sampled_from(ALL_DTYPES), scales), min_size=1, max_size=5), widths
)
def test_a_tree_fits_and_cuts_no_number(leaves, width):
    tree = {f"layer.{'sub.' * 4 * n}w": make_tensor(*leaf) for n, leaf in enumerate(leaves)}
    tree |= {"broken": np.full((9, 9), np.nan), "rates": {0.123456789 * n for n in range(1, 7)}}
    text = tp.render(tree, line_width=width)
    assert max(map(display_width, text.splitlines())) <= width
    assert "nan 81 (first at [0, 0])" in text
    assert not re.search(r"\d\.\.\.$", text, re.M)
