"""How show and render are called, and what they leave behind."""

import gc
import io
import weakref

import numpy as np
import pytest

import tensorprint as tp


def test_render_returns_the_text_of_show(capsys, monkeypatch):
    scores, state = np.eye(30), {"w": np.ones(9), "step": 3}
    tp.show(scores, "state", state, row_limit=4)
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert tp.render(scores, "state", state, row_limit=4) + "\n" == capsys.readouterr().out
    row = tp.render(scores[0])
    assert row.startswith("scores[0]: float64[30]")
    assert "@py" not in tp.render(scores[0])
    assert "\x1b[" in tp.render(scores, color=True)


def test_a_config_may_follow_the_values():
    x, config = np.arange(12.0).reshape(3, 4), tp.TensorPrintConfig(col_limit=2)
    assert tp.render(x, config) == tp.render(x, config=config) == tp.render(x, col_limit=2)
    assert tp.render("y", x, config, col_limit=3) == tp.render("y", x, col_limit=3)
    assert "col_limit" in tp.render(config)
    with pytest.raises(TypeError, match="given twice"):
        tp.render(x, config, config=config)


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"a": [x, None]}])
def test_show_keeps_no_tensor_alive(wrap):
    import tensorprint as local  # A local name makes show read the caller's variables.

    gc.disable()  # A tensor must be freed at once, and not at the next collection.
    try:
        unrelated, shown = np.ones(10), np.arange(9000.0).reshape(90, 100)
        watchers = [weakref.ref(unrelated), weakref.ref(shown)]
        local.show(wrap(shown), file=io.StringIO(), color=True)
        local.render(*[wrap(shown)])
        local.print_tensor(shown, file=io.StringIO())
        del unrelated, shown
        assert [watcher() for watcher in watchers] == [None, None]
    finally:
        gc.enable()


def test_show_leaves_the_callers_own_locals_dict_whole():
    x = np.ones(2)
    variables = locals()
    tp.render(*[x])
    assert variables["x"] is x
