"""Opening our HTML in Chromium, alone or under JupyterLab's style sheet, and reading what it shows."""

import contextlib
import functools
import importlib.util
import io
import re
import shutil
from pathlib import Path

import numpy as np
from PIL import Image
from playwright.sync_api import sync_playwright

HOSTILE_NAME = "</script></template><img src=x onerror=\"document.title='ran'\">"
# The elements that JupyterLab puts around an output, with a prompt beside it.
_JUPYTERLAB_BODY = """<body class="jp-ThemedContainer" style="background: var(--jp-layout-color0)">
<div class="jp-Notebook"><div class="jp-Cell jp-CodeCell"><div class="jp-Cell-outputWrapper">
<div class="jp-OutputArea jp-Cell-outputArea"><div class="jp-OutputArea-child">
<div class="jp-OutputPrompt jp-OutputArea-prompt">[1]:</div>
<div class="jp-RenderedHTMLCommon jp-RenderedHTML jp-OutputArea-output">{}</div>
</div></div></div></div></div></body>"""


def find_chromium():
    names = ("chromium", "chromium-browser", "google-chrome")
    path = next(filter(None, map(shutil.which, names)), None)
    assert path, "these tests need Chromium on PATH"
    return path


@contextlib.contextmanager
def launch_chromium():
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=find_chromium())
        yield chromium
        chromium.close()


@contextlib.contextmanager
def open_html(
    chromium, html, *, theme="light", width=1024, density=1, scripts=True, in_jupyterlab=False
):
    """Yield a page, and then check that it fetched nothing, raised nothing and ran no name."""
    window = {"viewport": {"width": width, "height": 900}}
    if density != 1:
        # An emulated density lays the page out in CSS pixels, unlike a real dense screen.
        flags = [f"--force-device-scale-factor={density}", f"--window-size={width},1000"]
        chromium = chromium.browser_type.launch(executable_path=find_chromium(), args=flags)
        window = {"no_viewport": True}
    page = chromium.new_page(
        color_scheme=theme, java_script_enabled=scripts, offline=True, **window
    )
    page.set_default_timeout(15_000)
    requests, errors = [], []
    page.on("pageerror", lambda error: errors.append(error.stack))
    page.on("request", lambda request: requests.append(request.url))
    if in_jupyterlab:
        html = f"<style>{read_jupyterlab_styles(theme)}</style>{_JUPYTERLAB_BODY.format(html)}"
    page.set_content(f'<!doctype html><meta name="color-scheme" content="light dark">{html}')
    assert not errors
    if scripts:
        assert page.evaluate("devicePixelRatio") == density
    yield page
    assert [url for url in requests if not url.startswith("data:")] == []
    assert page.title() != "ran" and not errors
    page.close()
    if density != 1:
        chromium.close()


@functools.cache
def read_jupyterlab_styles(theme):
    """Return JupyterLab's rules for notebooks and their outputs, which lie in its script bundle."""
    package = Path(importlib.util.find_spec("jupyterlab").origin).parent
    bundle = next(package.glob("static/jlab_core.*.js")).read_text("utf-8")
    sheets = re.findall(r'\.push\(\[\w+\.id,`(.*?)`,""\]\)', bundle, re.DOTALL)
    wanted = re.compile(r"\.jp-(RenderedHTMLCommon|OutputArea|ThemedContainer)")
    rules = "\n".join(filter(wanted.search, sheets))
    assert ".jp-OutputArea-output pre" in rules, "JupyterLab now bundles its styles in another way"
    colors = package / "themes" / "@jupyterlab" / f"theme-{theme}-extension" / "index.css"
    return colors.read_text("utf-8") + rules


def take_pixels(element):
    """Return what the screen shows of an element, without cursors, as an array (row, column, 3)."""
    style = ".tp-cursor, .tp-ring, .tp-readout { display: none }"
    element.scroll_into_view_if_needed()
    # A screenshot of the element would round its box outwards, and take in a row of its frame.
    box, density = element.bounding_box(), element.page.evaluate("devicePixelRatio")
    left, top, width, height = (
        int(box[key] * density + 0.5) for key in ("x", "y", "width", "height")
    )
    screen = Image.open(io.BytesIO(element.page.screenshot(style=style)))
    return np.asarray(screen.convert("RGB"))[top : top + height, left : left + width].astype(int)


def has_color(pixels, color):
    return (pixels == color).all(axis=-1)


def point_at(page, canvas, index, shape):
    """Move the pointer to an element of a map that shows `shape`, and return the readout's lines."""
    canvas.scroll_into_view_if_needed()
    box = canvas.bounding_box()
    down, across = (np.add(index, 0.5) / shape).tolist()
    page.mouse.move(box["x"] + across * box["width"], box["y"] + down * box["height"])
    return page.locator(".tp-readout:visible").inner_text().split("\n")


def type_index(page, text):
    """Type into the index box, and return the line that says what is selected."""
    page.locator(".tp-index").fill(text)
    page.keyboard.press("Enter")
    return read_selection(page)


def read_selection(page):
    return page.locator(".tp-status").inner_text()


def press_button(page, name):
    page.get_by_role("button", name=name, exact=True).click()
