"""Pages of many tensors: a checkpoint's differences, a module, and a port's steps."""

from pathlib import Path

import numpy as np
import pytest
from browser import HOSTILE_NAME, press_button

import tensorprint as tp
from tensorprint.harness import compare_traces

pytestmark = pytest.mark.framework


def read_names(page):
    return page.locator(
        ".tp-scroll > table > tbody:visible > tr:first-child > :first-child"
    ).all_inner_texts()


def open_row(page, name):
    press_button(page, name)
    return page.locator("tbody", has=page.get_by_role("button", name=name, exact=True)).locator(
        ".tp-details"
    )


@pytest.fixture
def checkpoint_page(cli, render, rng):
    expected = {f"layer.{n}.weight": rng.standard_normal((48, 64), np.float32) for n in range(12)}
    expected["norm.bias"] = np.float32([1, np.nan, 3])
    expected[HOSTILE_NAME.replace("/", "")] = np.ones(4)
    actual = {name: values.copy() for name, values in expected.items()}
    actual["layer.2.weight"] *= -1
    actual["layer.10.weight"][7, 9] += 100
    for name in ("head.weight", "head.bias"):
        actual[f"old.{name}"] = expected[name] = np.ones(5)
    np.savez(Path("a.npz").absolute(), **actual)
    np.savez(Path("e.npz").absolute(), **expected)
    assert cli("diff", "a.npz", "e.npz", "--html", "page.html")[0] == 1
    return render(Path("page.html").read_text("utf-8"))


def test_each_tensor_that_differs_opens_with_its_cause_worst_index_and_maps(checkpoint_page):
    page = checkpoint_page
    assert "opposite sign" in page.inner_text(".tp-details")
    details = open_row(page, "layer.10.weight")
    assert details.locator(".tp-status").inner_text().startswith("[7, 9]")
    assert details.locator("canvas").count() == 3
    press_button(page, "layer.10.weight")
    assert not details.is_visible()


def test_the_advice_is_in_the_words_of_the_command(checkpoint_page):
    open_row(checkpoint_page, "norm.bias")
    text = checkpoint_page.inner_text("body").replace("\xa0", " ")
    assert "--equal-nan" in text and "--rename" in text and "equal_nan" not in text


def test_the_table_sorts_and_filters(checkpoint_page):
    page = checkpoint_page
    at_first = read_names(page)
    press_button(page, "max abs")
    assert read_names(page)[:2] == ["layer.10.weight", "layer.2.weight"]
    press_button(page, "max abs")
    press_button(page, "max abs")
    assert read_names(page) == at_first
    press_button(page, "name")
    page.get_by_label("filter").fill("layer.1*weight")
    assert read_names(page) == ["layer.1.weight", "layer.10.weight", "layer.11.weight"]
    page.get_by_label("only those that fail").check()
    assert read_names(page) == ["layer.10.weight"]


def test_a_thousand_tensors_all_open_within_the_size_limit(render, rng):
    values = rng.standard_normal((96, 96), np.float32)
    expected = {f"layers.{number}.weight": values for number in range(1000)}
    html = tp.compare(dict.fromkeys(expected, -values), expected).to_html()
    assert len(html.encode()) < 10_000_000
    page = render(html)
    assert page.locator("canvas").count() == 3  # Only the row that is open has been drawn.
    assert page.locator("template").count() == 1000
    page.get_by_label("filter").fill("layers.999")
    assert open_row(page, "layers.999.weight").locator("canvas").count() >= 1


def test_a_module_opens_in_the_same_way(render):
    import torch

    module = torch.nn.Sequential(torch.nn.Linear(64, 48), torch.nn.Linear(48, 8))
    module[1].weight.data[3, 4] = torch.nan
    page = render(tp.view(module), in_jupyterlab=True)
    assert read_names(page) == ["0.weight", "0.bias", "1.weight", "1.bias"]
    page.get_by_label("only those with NaN or inf").check()
    assert read_names(page) == ["1.weight"]
    assert open_row(page, "1.weight").locator(".tp-status").inner_text() == "[3, 4]  nan"


def test_names_stay_text(render):
    for content in (
        tp.view({HOSTILE_NAME: np.eye(20), "text": HOSTILE_NAME}),
        tp.compare({HOSTILE_NAME: np.eye(20)}, {HOSTILE_NAME: -np.eye(20)}),
    ):
        assert read_names(render(content))[0] == HOSTILE_NAME


def test_a_port_plots_the_error_at_each_step_and_marks_the_culprit(render, rng):
    expected = {f"block{n}": rng.standard_normal((16, 64), np.float32) for n in range(6)}
    expected[HOSTILE_NAME] = rng.standard_normal((16, 64), np.float32)
    actual = {
        name: values * np.float32(1 + (1e-7 if number < 3 else 0.05))
        for number, (name, values) in enumerate(expected.items())
    }
    result = compare_traces(actual, expected)
    assert result.culprit == "block3"
    page = render(result, scripts=False)
    boxes = [point.bounding_box() for point in page.locator("circle:has(title)").all()]
    assert len(boxes) == len(result.pairs) and boxes[2]["y"] > boxes[3]["y"] + 50
    ring = page.locator(".tp-culprit").bounding_box()
    for side, length in (("x", "width"), ("y", "height")):
        centre = boxes[3][side] + boxes[3][length] / 2
        assert ring[side] + ring[length] / 2 == pytest.approx(centre, abs=1)
    assert "culprit: block3" in page.locator("svg").text_content()
