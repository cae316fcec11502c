"""What show says of outliers, mask fills and sparse tensors, and when it says nothing."""

import ml_dtypes
import numpy as np
import pytest

import tensorprint as tp
from tensorprint.sources.base import ArraySource
from tensorprint.summary.inspection import inspect_tensor


def assert_describes(stats, values):
    values = values.astype(np.float64)
    assert (stats.min, stats.max) == (values.min(), values.max())
    assert stats.mean == pytest.approx(values.mean(), rel=1e-6)
    assert stats.std == pytest.approx(values.std(), rel=1e-6)


@pytest.mark.parametrize("shape", [(30,), (6, 6), (64, 96), (2, 3, 20, 20), (70_000,)])
@pytest.mark.parametrize(("scale", "offset"), [(1e-4, 0), (1, 0), (0.01, 1)])
def test_one_exploded_cell_gets_its_index_and_the_window(shape, scale, offset, rng):
    values = (rng.normal(size=shape) * scale + offset).astype(np.float32)
    index = tuple(length * 3 // 5 for length in shape)
    values[index] = -512
    text = tp.render(values)
    assert f"outlier -512, at {list(index)}" in text
    assert "-512" in text.split("rest:")[1]
    rest = inspect_tensor(ArraySource(values)).outliers.rest
    assert_describes(rest, values[values != -512])
    assert sum(count > 0 for count in rest.histogram) >= 6


def test_outliers_are_the_same_for_any_block_size(rng, small_blocks):
    values = rng.normal(size=(3, 30, 20))
    values[1, 7, 3], values[2, 9, 11], values[0, 0, 0] = 900, -4000, np.nan
    outliers = inspect_tensor(ArraySource(values)).outliers
    assert (outliers.box.total, outliers.farthest_index) == (2, (2, 9, 11))
    assert_describes(outliers.rest, values[np.abs(values) < 100])


@pytest.mark.parametrize(
    ("part", "options", "words"),
    [
        (np.s_[:, :, 17], {}, "all in row 17,"),
        (np.s_[..., [5, 40]], {}, "all in columns 5, 40,"),
        (np.s_[:, 6], {}, "all in axis 1 at 6,"),
        (np.s_[:, 6], {"dims": "n channel h w"}, "all in channel 6,"),
    ],
)
def test_an_outlying_row_or_channel_is_named(part, options, words, rng):
    values = rng.normal(size=(2, 8, 32, 48))
    values[part] *= 60
    assert words in tp.render(values, **options)


def test_garbage_in_every_row_and_column_is_set_aside(rng):
    values = rng.normal(size=(200, 200)).astype(np.float32)
    is_garbage = rng.random(values.shape) < 0.05
    values[is_garbage] = 1e30
    assert_describes(inspect_tensor(ArraySource(values)).outliers.rest, values[~is_garbage])


@pytest.mark.parametrize("shape", [(40,), (12, 12), (64, 768), (4, 8, 16, 16)])
def test_ordinary_data_has_no_outliers_and_no_fill(shape, rng):
    for _ in range(5):
        normal = rng.normal(size=shape)
        ids = rng.zipf(1.3, shape) % 50_000
        ordinary = [normal, normal.clip(0), rng.random(shape), normal * 1e6, -np.abs(normal) * 1e5]
        for values in (
            *ordinary,
            ids,
            normal > 1,
            np.sign(normal),
            normal.astype(ml_dtypes.bfloat16),
        ):
            text = tp.render("x", values)
            assert "outlier" not in text and "mask" not in text


@pytest.mark.parametrize(
    ("dtype", "fill", "name"),
    [
        (np.float32, np.finfo(np.float32).min, "finfo.min"),
        (np.float64, np.finfo(np.float64).min, "finfo.min"),
        (np.float16, np.finfo(np.float16).min, "finfo.min"),
        (ml_dtypes.bfloat16, ml_dtypes.finfo(ml_dtypes.bfloat16).min, "finfo.min"),
        (np.float32, -1e9, "-1e+09"),
        (np.float32, -1e4, "about -10000"),
        (np.float32, -2.38e38, "-2.38e+38"),
    ],
)
def test_a_masks_fill_is_named_and_set_aside(dtype, fill, name, rng, small_blocks):
    is_masked = np.triu(np.ones((2, 24, 24), bool), 1)
    scores = (rng.normal(size=is_masked.shape) + np.where(is_masked, float(fill), 0)).astype(dtype)
    text = tp.render(scores)
    assert f"fill ({name}) 552, all above the diagonal, like a mask" in text
    assert "outlier" not in text and "e+" not in text.splitlines()[1]
    assert f"{name}, like a mask" in tp.render({"scores": scores})
    assert_describes(inspect_tensor(ArraySource(scores)).fill.rest, scores[~is_masked])


def test_two_added_masks_and_a_single_padded_token_are_fills():
    causal, padding = np.triu(np.full((8, 8), -1e4), 1), np.where(np.arange(8) > 5, -1e4, 0)
    assert "fill (about -10000) 31" in tp.render(causal + padding)
    assert "fill (-1e+09) 1, at [6]" in tp.render(np.float32([0, 0, 0, 0, 0, 0, -1e9]))


@pytest.mark.parametrize("fill", [-np.inf, -1e9])
def test_an_additive_mask_that_does_not_fit_is_drawn(fill):
    is_visible = np.tri(12, dtype=bool) & (np.arange(12) < np.array([12, 7])[:, None, None, None])
    picture = tp.render(is_visible, line_width=80).split("triangular\n")[1]
    additive = tp.render(np.where(is_visible, 0, fill), line_width=80)
    assert additive.endswith(f"where it is 0:\n{picture}")


def test_one_huge_negative_value_is_an_outlier_and_no_mask(rng):
    values = rng.normal(size=(40, 40))
    values[3, 4] = -7.7e8
    assert "outlier -7.7e+08, at [3, 4]" in tp.render(values)


def test_the_window_finds_the_only_values_of_a_sparse_tensor():
    values = np.zeros((500, 300))
    values[200, 100:103] = 7.25
    text = tp.render(values)
    assert "nonzero 3, all in [200, 100:103]" in text and text.count("7.250") == 3


def test_values_never_stand_under_min_and_max():
    tree = {"ids": np.array([[2023, 101, 102]]), "loss": np.float32(2.5), "w": np.eye(9)}
    titles, ids, loss = tp.render("batch", tree).splitlines()[1:4]
    assert ids.index("2023 101 102") == loss.index("2.5") == titles.index("values")
    assert len(ids) < titles.index("min")


def test_complex_values_of_one_magnitude_are_not_taken_for_one_value():
    rows = np.tile(np.array([1, 1j, -1, -1j] * 10), (40, 1))
    assert "constant along" in tp.render(rows)


def test_every_count_uses_the_thousands_separator():
    values = np.random.default_rng(0).normal(size=(2000, 9, 9))
    texts = (
        tp.render(values > 0, thousands_sep=","),
        tp.render(values, top=2, thousands_sep=","),
        tp.render(dict(enumerate(values[:1100, 0, 0])), thousands_sep=","),
    )
    assert [("'" in text, ",0" in text or ",9" in text) for text in texts] == [(False, True)] * 3
