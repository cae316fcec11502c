"""Reaching any place in a picture, by pointer and by keyboard."""

import numpy as np
import pytest
from browser import point_at, press_button, read_selection, type_index

import tensorprint as tp

pytestmark = pytest.mark.framework

COUNTING = np.arange(50 * 5 * 6 * 7).reshape(50, 5, 6, 7)


def read_column_ticks(page):
    first, _, last = page.locator(".tp-across span").all_inner_texts()
    return int(first), int(last)


def test_the_readout_and_the_selection_follow_a_slider(render):
    page = render(tp.view(COUNTING, dims="batch head q k"))
    assert page.locator("canvas").count() == 5
    point_at(page, page.locator("canvas").nth(2), (4, 5), (6, 7))
    page.mouse.down()
    page.mouse.up()
    page.locator("input[type=range]").fill("41")
    wanted = f"[batch 41, head 2, q 4, k 5]  {COUNTING[41, 2, 4, 5]}"
    assert page.inner_text(".tp-readout") == read_selection(page) == wanted
    assert page.inner_text(".tp-picked") == str(COUNTING[41, 2, 4, 5])


@pytest.mark.parametrize("density", [1.5, 2])
def test_a_click_picks_the_cell_that_the_readout_beside_the_pointer_names(render, rng, density):
    page = render(tp.view(rng.random((400, 400), np.float32)), density=density)
    box = page.locator("canvas").bounding_box()
    for x, y in rng.uniform(5, 380, (8, 2)) + np.array([box["x"], box["y"]]):
        page.mouse.move(x, y)
        readout = page.locator(".tp-readout")
        corner, pointed = readout.bounding_box(), readout.inner_text()
        assert abs(corner["x"] - x) < 20 and abs(corner["y"] - y) < 20
        page.mouse.down()
        page.mouse.up()
        assert read_selection(page) == pointed


def test_a_click_leaves_the_first_table_of_a_reduced_picture(render, rng):
    page = render(tp.view(rng.random((1000, 1000))))
    table = page.locator(".tp > .tp-tables")
    before = table.inner_text()
    page.locator("canvas").click()
    assert table.inner_text() == before
    assert page.inner_text(".tp-picked") in read_selection(page)


def test_an_index_can_be_typed_in_the_ways_that_reports_write_it(render):
    page = render(tp.view(COUNTING[:, None], dims="batch one head q k"))
    for text in ("49,0,1,2,3", "[batch 49, one 0, head 1, q 2, k 3]", "-1 1 2 -4"):
        assert type_index(page, text).endswith(f"  {COUNTING[49, 1, 2, 3]}")
    assert page.locator("input[type=range]").input_value() == "49"
    for text in ("50, 0, 1, 2, 3", "1, 2", "0,0,0,0,0,0", "0, 0, 0, 0, 1.5", "x"):
        assert type_index(page, text).endswith(f"  {COUNTING[49, 1, 2, 3]}")
        assert "not an index into [50, 1, 5, 6, 7]" in page.inner_text(".tp-view")


def test_an_element_that_a_reduced_picture_lacks_is_not_made_up(render):
    page = render(tp.view(np.arange(4_000_000).reshape(2000, 2000)))
    assert "is not among the elements" in type_index(page, "1001, 1001")
    assert page.locator(".tp-around td").count() == 2


@pytest.mark.parametrize("side", [8, 300])
def test_next_and_previous_visit_every_fault_across_slices(render, side):
    values = np.zeros((40, side, side), np.float32)
    nans = [[3, 1, 2], [3, 1, 3], [37, 7, 0]]
    values[tuple(np.transpose(nans))] = np.nan
    values[20, 5, 5] = -np.inf
    page = render(tp.view(values))
    type_index(page, "0, 0, 0")
    for index in [*nans, nans[0]]:
        press_button(page, "Next nan")
        assert read_selection(page) == f"{index}  nan"
    page.keyboard.press("p")
    assert read_selection(page) == f"{nans[2]}  nan"
    assert page.inner_text("figcaption") == "[37, :, :]"
    assert page.locator(".tp-fault-count").all_inner_texts() == ["nan 3 of 3", "inf: 1"]
    assert page.locator(".tp-slider-marks i").count() == 2
    press_button(page, "Previous inf")
    assert read_selection(page) == "[20, 5, 5]  -inf"


def test_the_keyboard_alone_moves_and_types(render):
    page = render(tp.view(COUNTING))
    page.locator(".tp-gallery").focus()
    for key in ("ArrowDown", "ArrowRight", "ArrowRight", "PageDown", "ArrowLeft"):
        page.keyboard.press(key)
    assert read_selection(page) == f"[1, 0, 1, 1]  {COUNTING[1, 0, 1, 1]}"
    page.keyboard.type("g9,4,3,2\n")
    assert read_selection(page) == f"[9, 4, 3, 2]  {COUNTING[9, 4, 3, 2]}"


def test_zoom_and_drag_reach_single_elements_of_a_long_vector(render):
    page = render(tp.view(np.arange(100_000, dtype=np.float32)))
    type_index(page, "77777")
    page.keyboard.press("Escape")
    page.keyboard.type("+" * 12)
    first, last = read_column_ticks(page)
    assert first <= 77_777 <= last == first + 24
    canvas = page.locator("canvas")
    assert point_at(page, canvas, (0, 20), (1, 25)) == [f"[{first + 20}]  {first + 20}"]
    page.mouse.down()
    point_at(page, canvas, (0, 10), (1, 25))
    page.mouse.up()
    assert read_column_ticks(page) == (first + 10, last + 10)
    assert read_selection(page) == "[77777]  77777"
    press_button(page, "Show all")
    assert read_column_ticks(page) == (0, 99_999)


def test_a_double_click_and_the_wheel_zoom_at_the_pointer(render):
    page = render(tp.view(np.arange(64.0 * 64).reshape(64, 64)))
    canvas = page.locator("canvas")
    canvas.dblclick(position={"x": 8 * 48 + 4, "y": 4})
    assert read_column_ticks(page) == (24, 55)
    page.keyboard.down("Control")
    page.mouse.wheel(0, -100)
    page.get_by_text("4x", exact=True).wait_for()
    assert page.inner_text(".tp-readout") == "[0, 48]  48"
