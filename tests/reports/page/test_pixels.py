"""What a tensor's picture shows, and what the pointer reads from it."""

import ast
import base64
import io

import ml_dtypes
import numpy as np
import pytest
from browser import HOSTILE_NAME, has_color, point_at, press_button, take_pixels, type_index
from PIL import Image
from support import NARROW_FLOATS, as_floats, every_code

import tensorprint as tp
from tensorprint.formatting import colors

pytestmark = pytest.mark.framework


def find_line(page):
    """Return the mask of the pixels of a plot's line."""
    return has_color(take_pixels(page.locator("canvas")), colors.NEGATIVE)


@pytest.mark.parametrize("shape", [(80_000,), (1, 128_256), (16_000,), (3_000_000,)])
def test_a_long_vector_is_a_plot_that_keeps_its_spike(render, shape):
    values = np.zeros(shape, np.float32)
    values[..., 12_345] = 100
    page = render(tp.view(values))
    line = find_line(page)
    spike = np.flatnonzero(line[10])
    assert spike.size and spike.mean() / line.shape[1] == pytest.approx(
        12_345 / shape[-1], abs=0.003
    )
    assert line[-10:].any(axis=0).all()
    assert "reduced" in page.inner_text(".tp-note").lower()


def test_a_tone_is_its_envelope(render):
    tone = np.sin(2 * np.pi * 440 * np.arange(160_000) / 16_000).astype(np.float32)
    assert find_line(render(tp.view(tone)))[10:-10, 1:-2].all()


def test_the_false_rows_of_a_large_mask_are_all_drawn(render, rng):
    mask = np.ones((2048, 2048), bool)
    mask[rng.random(2048) < 0.22] = False
    page = render(tp.view(mask))
    column = take_pixels(page.locator("canvas"))[:, 100]
    groups = mask[:, 0].reshape(len(column), -1)
    assert (has_color(column, colors.POSITIVE) == groups.all(axis=1)).all()
    assert (has_color(column, colors.ZERO) == ~groups.any(axis=1)).all()
    blue_by_share = dict(sorted(zip(groups.mean(axis=1), column[:, 2], strict=True)))
    assert (np.diff(list(blue_by_share.values())) < 0).all()
    assert page.inner_text(".tp-legend").split() == ["False", "True", "both"]


@pytest.mark.parametrize("side", [700, 2000])
@pytest.mark.parametrize("theme", ["light", "dark"])
def test_one_nan_and_each_infinity_stay_visible(render, rng, side, theme):
    values = rng.standard_normal((side, side)).astype(np.float16)
    places = {colors.NAN: (634, 567), colors.POSITIVE_INF: (9, 80), colors.NEGATIVE_INF: (200, 690)}
    for place, value in zip(places.values(), (np.nan, np.inf, -np.inf), strict=True):
        values[place] = value
    page = render(tp.view(HOSTILE_NAME, values, dims=[HOSTILE_NAME, "k"]), theme=theme)
    pixels = take_pixels(page.locator("canvas"))
    for color, place in places.items():
        centre = np.argwhere(has_color(pixels, color)).mean(axis=0)
        assert centre / pixels.shape[:2] == pytest.approx(np.divide(place, side), abs=0.01)
    assert page.locator(".tp-ring").count() == 3
    assert HOSTILE_NAME in page.locator("pre").first.inner_text()
    assert page.inner_text(".tp-legend").split()[-3:] == ["nan", "+inf", "-inf"]


@pytest.mark.parametrize("density", [1, 1.25, 2])
def test_the_browser_does_no_scaling(render, rng, density):
    canvas = render(tp.view(rng.random((1000, 900)) < 0.1), density=density).locator("canvas")
    encoded = canvas.evaluate("canvas => canvas.toDataURL()").partition(",")[2]
    painted = Image.open(io.BytesIO(base64.b64decode(encoded))).convert("RGB")
    assert np.array_equal(take_pixels(canvas), np.asarray(painted))


@pytest.mark.parametrize("shape", [(300, 300), (600, 600), (3, 1500, 333)])
def test_the_pointer_reads_values_that_the_tensor_holds_at_those_indices(render, rng, shape):
    values = rng.integers(2**60, 2**61, shape)
    page = render(tp.view(values))
    for place in rng.integers(0, shape[-2:], (8, 2)):
        for line in point_at(page, page.locator("canvas").last, place, shape[-2:]):
            index_text, value_text, *_ = line.split("  ")
            index = tuple(ast.literal_eval(index_text))
            assert int(value_text) == values[index]
            assert np.abs(np.subtract(index[-2:], place)).max() <= 24


def test_an_integer_that_float32_lacks_and_a_masked_element_are_read_as_they_are(render):
    values = np.ma.masked_array(np.zeros((600, 600), np.int64))
    values[300, 301] = 16_777_219
    values[100:140, 100:140] = np.ma.masked
    page = render(tp.view(values))
    canvas = page.locator("canvas")
    assert point_at(page, canvas, (301, 300), values.shape)[0].startswith("[300, 301]  16777219")
    assert point_at(page, canvas, (120, 120), values.shape)[0].endswith("]  masked")


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, *NARROW_FLOATS[2::4]])
def test_narrow_floats_are_read_exactly(render, rng, dtype):
    values = every_code(dtype)
    page = render(tp.view(values))
    for index in [1, values.size // 2 - 1, *rng.integers(0, values.size, 4)]:
        text = type_index(page, str(index)).split("  ")[1]
        np.testing.assert_equal(np.float32(text), as_floats(values)[index])


def test_complex_and_long_double_values_are_read_whole(render):
    assert type_index(render(tp.view(np.array([0, 0.1 - 2j], "c8"))), "1") == "[1]  0.1-2j"
    third = np.array([0, 1], np.longdouble) / 3
    assert np.longdouble(type_index(render(tp.view(third)), "1").split()[1]) == third[1]


@pytest.mark.parametrize("fill", [None, np.finfo(np.float32).min, -1e9, -1e4])
def test_the_scale_fits_the_data_as_in_a_terminal(render, rng, fill):
    values = (1000 + rng.random((64, 64))).astype(np.float32)
    kept = np.ones((64, 64), bool)
    if fill is not None:
        kept = np.tri(64, dtype=bool)
        values = np.where(kept, rng.standard_normal((64, 64)), fill).astype(np.float32)
    pixels = take_pixels(render(tp.view(values)).locator("canvas"))[4::8, 4::8]
    assert len(np.unique(pixels[kept], axis=0)) > 100
    wide = values.astype(np.float64)
    assert np.abs(pixels - colors.color_values(wide, wide[kept].min(), wide[kept].max())).max() <= 1


@pytest.mark.parametrize("shape", [(100,), (1, 100), (2, 50)])
def test_a_few_token_ids_are_just_numbers(render, shape):
    ids = (50_000 + 7 * np.arange(100)).reshape(shape)
    page = render(tp.view(ids))
    assert page.locator("canvas").count() == 0
    assert set(map(str, ids.ravel())) <= set(page.inner_text("body").split())


def test_a_softmax_of_four_heads_is_four_heatmaps(render, rng):
    scores = np.exp(rng.standard_normal((4, 64, 64)))
    page = render(tp.view(scores / scores.sum(axis=-1, keepdims=True)))
    assert page.locator("figcaption").all_inner_texts() == [f"[{head}, :, :]" for head in range(4)]
    press_button(page, "Show as an image")
    assert page.locator("canvas").count() == 1


def test_an_image_says_so_and_offers_the_heatmaps(render):
    image = np.zeros((3, 20, 30), np.float32)
    image[0, :10], image[2, 10:] = 1, 0.2
    page = render(tp.view(image))
    pixels = take_pixels(page.locator("canvas"))
    assert (pixels[5, 5].tolist(), pixels[-5, 5].tolist()) == ([255, 0, 0], [0, 0, 51])
    assert "Shown as an image" in page.inner_text(".tp-note")
    readout = point_at(page, page.locator("canvas"), (15, 3), (20, 30))
    assert readout == ["[0, 15, 3]  0", "[1, 15, 3]  0", "[2, 15, 3]  0.2"]
    press_button(page, "Show as heatmaps")
    assert page.locator("canvas").count() == 3


def test_tiles_are_ruled(render):
    pixels = take_pixels(render(tp.view(np.zeros((64, 64)), tile=(16, 32))).locator("canvas"))
    is_ruled = ~has_color(pixels, colors.ZERO)
    assert np.flatnonzero(is_ruled[:, 5]).tolist() == [128, 256, 384]
    assert np.flatnonzero(is_ruled[5]).tolist() == [256]


def test_with_scripts_off_there_is_a_summary_and_a_table(render):
    page = render(tp.view(np.arange(6.0).reshape(2, 3)), scripts=False)
    assert "max 5" in page.inner_text("pre")
    assert float(page.locator("td").last.inner_text()) == 5
    assert page.locator("canvas").count() == 0
