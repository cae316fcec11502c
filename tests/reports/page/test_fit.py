"""The page fits JupyterLab and a phone, and can be read in both themes."""

import numpy as np
import pytest
from browser import take_pixels

import tensorprint as tp

pytestmark = pytest.mark.framework

VALUES = np.random.default_rng(0).standard_normal((2, 8, 96, 96), np.float32)
LONG_NAME = "model.language_model.layers.10.self_attention.query_key_value.weight"
CONTENTS = {
    "maps": lambda: tp.view(VALUES, dims="batch head query key"),
    "plot": lambda: tp.view(VALUES.ravel()),
    "pair": lambda: tp.compare(VALUES[0, 0].T, VALUES[0, 0]),
    "trees": lambda: tp.compare({LONG_NAME: -VALUES[0, 0]}, {LONG_NAME: VALUES[0, 0]}),
}


@pytest.mark.parametrize("content", CONTENTS)
@pytest.mark.parametrize(
    ("width", "theme", "in_jupyterlab"),
    [(1024, "light", True), (480, "dark", True), (480, "light", False), (480, "dark", False)],
)
def test_maps_shrink_and_text_keeps_its_lines(render, content, width, theme, in_jupyterlab):
    page = render(CONTENTS[content](), width=width, theme=theme, in_jupyterlab=in_jupyterlab)
    root = page.locator(".tp").bounding_box()
    assert width * 0.7 < root["width"] and root["x"] + root["width"] <= width
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    canvases = page.locator("canvas").all()
    assert canvases
    for canvas in canvases:
        box = canvas.bounding_box()
        assert box["width"] >= 70 and box["x"] + box["width"] <= root["x"] + root["width"]
    for text in page.locator("pre:not(.tp-wrap)").all():
        line_height = text.evaluate("pre => parseFloat(getComputedStyle(pre).lineHeight)")
        lines = text.text_content().count("\n") + 1
        assert text.evaluate("pre => pre.clientHeight") / line_height == pytest.approx(
            lines, abs=0.5
        )
    for selector in ("pre", ".tp-status", ".tp-index"):
        brightness = take_pixels(page.locator(selector).first).mean(axis=-1)
        assert np.ptp(brightness) > 130
        assert (np.median(brightness) < 100) == (theme == "dark")


def test_every_caption_shows_its_own_index(render):
    page = render(tp.view(VALUES), width=480, in_jupyterlab=True)
    captions = page.locator("figcaption")
    assert captions.all_inner_texts() == [f"[{b}, {h}, :, :]" for b, h in np.ndindex(2, 8)]
    assert captions.evaluate_all("all => all.every((text) => text.scrollWidth <= text.clientWidth)")


def test_maps_are_drawn_again_when_the_window_shrinks(render):
    page = render(tp.view(VALUES[0, 0]))
    page.set_viewport_size({"width": 320, "height": 900})
    page.wait_for_function("document.querySelector('canvas').width < 300")
