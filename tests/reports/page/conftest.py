import contextlib

import pytest


@pytest.fixture(scope="module")
def chromium():
    from browser import launch_chromium

    with launch_chromium() as running:
        yield running


@pytest.fixture
def render(chromium):
    """Return a function that opens HTML, or an object that has some, in a new page."""
    from browser import open_html

    with contextlib.ExitStack() as pages:

        def open_page(content, **options):
            html = content if isinstance(content, str) else content._repr_html_()
            return pages.enter_context(open_html(chromium, html, **options))

        yield open_page
