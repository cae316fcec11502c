"""Heatmaps and images in a terminal."""

import re

import numpy as np
import pytest

import tensorprint as tp
from tensorprint.formatting import colors


def draw(values):
    """Return the text, and the colours of the picture without its legend."""
    text = tp.render(values, color=True, line_width=100)
    picture = "\n".join([line for line in text.split("\n") if "▀" in line][:-1])
    pixels = re.findall(r"[34]8;2;(\d+);(\d+);(\d+)", picture)
    return text, [tuple(map(int, pixel)) for pixel in pixels]


def test_a_reduced_heatmap_keeps_each_special_value_and_says_that_it_is_reduced(rng):
    values = rng.standard_normal((900, 900), np.float32)
    values[100, 5], values[300, 400], values[500, 800], values[700, 9] = (
        np.nan,
        np.inf,
        -np.inf,
        1e6,
    )
    text, pixels = draw(values)
    for color in (colors.NAN, colors.POSITIVE_INF, colors.NEGATIVE_INF, colors.ABOVE_SCALE):
        assert pixels.count(color) == 1
    assert "+inf" in text and "a pixel is" in text


def test_a_low_row_among_high_values_is_drawn():
    values = np.ones((900, 900))
    values[450] = 0
    assert set(draw(values)[1]) == {colors.ZERO, colors.POSITIVE}


@pytest.mark.parametrize("fill", [None, np.finfo(np.float32).min])
def test_the_scale_fits_the_data(rng, fill):
    values = 1000 + rng.random((24, 90), np.float32)
    if fill is not None:
        values[:, 50:] = fill
    assert len(set(draw(values)[1])) > 50


def test_a_softmax_is_not_taken_for_an_image_and_an_image_says_that_it_is(rng):
    scores = np.exp(rng.standard_normal((4, 64, 64)))
    assert "RGB" not in draw(scores / scores.sum(axis=-1, keepdims=True))[0]
    assert "as an image" in draw(rng.integers(0, 256, (64, 64, 3), np.uint8))[0]
