import io
import shutil

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

import tensorprint as tp

NAN_COLOR, INF_COLOR = (224, 38, 154), (19, 156, 70)
HOSTILE = "<img src=x onerror=\"document.title='ran'\">"


@pytest.fixture
def render():
    chromium = (
        shutil.which("chromium")
        or shutil.which("chromium-browser")
        or shutil.which("google-chrome")
    )
    assert chromium, "these tests need Chromium on PATH"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)

        def show(fragment, theme="light"):
            page = browser.new_page(color_scheme=theme, offline=True)
            requests = []
            page.on("request", lambda request: requests.append(request.url))
            page.set_content(f'<meta name="color-scheme" content="light dark">{fragment}')
            assert [url for url in requests if not url.startswith("data:")] == []
            assert page.title() != "ran"
            return page

        yield show
        browser.close()


def pixels_of(element):
    return np.asarray(Image.open(io.BytesIO(element.screenshot())).convert("RGB")).astype(int)


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_one_nan_in_millions_stays_visible(render, theme, rng):
    values = rng.standard_normal((2000, 2000), np.float32)
    values[1234, 567], values[200, 1900] = np.nan, -np.inf
    page = render(tp.view(HOSTILE, values)._repr_html_(), theme)
    picture = pixels_of(page.locator("svg"))
    for color, place in ((NAN_COLOR, (1234, 567)), (INF_COLOR, (200, 1900))):
        spots = np.argwhere((picture == color).all(-1))
        assert len(spots) > 20
        assert spots.mean(0) / picture.shape[:2] == pytest.approx(np.divide(place, 2000), abs=0.02)
    assert np.ptp(pixels_of(page.locator("td").first).mean(-1)) > 150  # text against background
    assert page.locator("td").first.inner_text() == f"{values[0, 0]:.3f}"
    assert HOSTILE in page.locator("pre").first.inner_text()


@pytest.mark.parametrize("shape", [(), (0,), (10**5,), (700, 700), (500, 3, 4, 50)])
def test_the_page_is_small_whatever_the_options(shape, rng):
    view = tp.view(rng.standard_normal(shape), tp.TensorPrintConfig.unlimited())
    assert len(view._repr_html_()) < 200_000
    assert repr(view).startswith(f"Tensor: shape = {list(shape)}")


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_a_comparison_keeps_its_one_nan_visible(render, theme, rng):
    expected = rng.standard_normal((1500, 1500), np.float32)
    actual = expected.copy()
    actual[700, 901] = np.nan
    page = render(tp.compare({HOSTILE: actual}, {HOSTILE: expected}).to_html(), theme)
    pictures = map(pixels_of, page.locator("svg").all())
    assert [bool((each == NAN_COLOR).all(-1).any()) for each in pictures] == [
        True,
        False,
        True,
        True,
    ]
    assert f"First difference: {HOSTILE}" in page.locator("pre").first.inner_text()
