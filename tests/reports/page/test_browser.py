import io
import shutil

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

import tensorprint as tp

pytestmark = pytest.mark.framework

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

        def show(fragment, theme="light", scripts=True):
            page = browser.new_page(color_scheme=theme, offline=True, java_script_enabled=scripts)
            requests, errors = [], []
            page.on("pageerror", errors.append)
            page.on("request", lambda request: requests.append(request.url))
            page.set_content(f'<meta name="color-scheme" content="light dark">{fragment}')
            assert [url for url in requests if not url.startswith("data:")] == []
            assert page.title() != "ran" and not errors
            return page

        yield show
        browser.close()


def pixels_of(element):
    return np.asarray(Image.open(io.BytesIO(element.screenshot())).convert("RGB")).astype(int)


def point(page, canvas, place, shape):
    canvas.scroll_into_view_if_needed()
    box = canvas.bounding_box()
    down, across = (np.add(place, 0.5) / shape).tolist()
    page.mouse.move(box["x"] + across * box["width"], box["y"] + down * box["height"])
    return page.locator(".tp-readout").inner_text()


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_one_nan_in_millions_stays_visible(render, theme, rng):
    values = rng.standard_normal((2000, 2000), np.float32)
    values[1234, 567], values[200, 1900] = np.nan, -np.inf
    page = render(tp.view(HOSTILE, values, dims=[HOSTILE, "k"])._repr_html_(), theme)
    picture = pixels_of(page.locator("canvas"))
    for color, place in ((NAN_COLOR, (1234, 567)), (INF_COLOR, (200, 1900))):
        spots = np.argwhere((picture == color).all(-1))
        assert len(spots) > 20
        assert spots.mean(0) / picture.shape[:2] == pytest.approx(np.divide(place, 2000), abs=0.02)
    assert np.ptp(pixels_of(page.locator("td").first).mean(-1)) > 150  # text against background
    assert HOSTILE in page.locator("pre").first.inner_text()
    assert "values are reduced" in page.inner_text("body")


def test_the_pointer_the_sliders_and_a_click(render):
    values = 2**60 + np.arange(50 * 5 * 6 * 7).reshape(50, 5, 6, 7)
    page = render(tp.view(values, dims="batch head q k")._repr_html_())
    assert page.locator("canvas").count() == 5
    page.locator("input[type=range]").fill("41")
    readout = point(page, page.locator("canvas").nth(2), (4, 5), (6, 7))
    assert readout.split() == f"[batch 41, head 2, q 4, k 5] {values[41, 2, 4, 5]}".split()
    page.mouse.down()
    page.mouse.up()
    assert page.locator(".tp-picked").inner_text() == str(values[41, 2, 4, 5])


def test_an_image_is_an_image(render):
    image = np.zeros((3, 20, 30), np.float32)
    image[0, :10], image[2, 10:] = 1, 0.2
    page = render(tp.view(image)._repr_html_())
    picture = pixels_of(page.locator("canvas"))
    assert (picture[5, 5].tolist(), picture[-5, 5].tolist()) == ([255, 0, 0], [0, 0, 51])
    assert point(page, page.locator("canvas"), (15, 3), (20, 30)) == "[:, 15, 3]   0 0 0.2"


@pytest.mark.parametrize(
    "shape", [(), (0,), (10**6,), (387, 387), (700, 700), (500, 3, 40, 50), (2,) * 20]
)
def test_the_page_is_small_whatever_the_options(shape, rng):
    view = tp.view(rng.standard_normal(shape), tp.TensorPrintConfig.unlimited())
    assert len(view._repr_html_().encode()) < 2_000_000
    assert repr(view).startswith(f"Tensor: shape = {list(shape)}")


def test_with_scripts_off_there_is_a_summary_and_a_table(render):
    page = render(tp.view(np.arange(6.0).reshape(2, 3))._repr_html_(), scripts=False)
    assert "max 5" in page.inner_text("pre") and page.locator("td").last.inner_text() == "5.000"
    assert page.locator("canvas").count() == 0


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_a_comparison_keeps_its_one_nan_visible(render, theme, rng):
    expected = rng.standard_normal((1500, 1500), np.float32)
    actual = expected.copy()
    actual[700, 901] = np.nan
    page = render(tp.compare({HOSTILE: actual}, {HOSTILE: expected}).to_html(), theme)
    pictures = map(pixels_of, page.locator("canvas").all())
    assert [bool((each == NAN_COLOR).all(-1).any()) for each in pictures] == [True, False, True]
    assert f"First difference: {HOSTILE}" in page.locator("pre").first.inner_text()


def test_both_sides_and_the_error_are_under_one_pointer(render):
    expected = np.arange(20, dtype=np.float32).reshape(4, 5)
    page = render(tp.compare(expected * 1.5, expected).to_html())
    readout = point(page, page.locator("canvas").last, (2, 3), (4, 5))
    assert readout == "[2, 3]   actual 19.5   expected 13   error 6.5"
    assert page.locator(".tp-cursor:visible").count() == 3
