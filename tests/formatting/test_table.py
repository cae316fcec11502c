import io
import json
import math
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices
from support import filled_shapes, peak_bytes, relaid, without_color
from wcwidth import wcswidth

import tensorprint as tp

CASES = json.loads((Path(__file__).parent / "printing.json").read_text())
limits = st.none() | st.integers(1, 5)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_the_text_of_composable_kernel(case, capsys):
    tp.print_tensor(
        case["name"], eval(case["tensor"], {"np": np, "ml_dtypes": ml_dtypes}), **case["config"]
    )
    assert capsys.readouterr().out == "\n".join(case["lines"]) + "\n"


def edges(length, limit):
    everything = list(range(length))
    if limit is None or length <= limit:
        return everything
    return everything[: (limit + 1) // 2] + everything[length - limit // 2 :]


@given(filled_shapes, limits, limits, limits, st.data())
def test_windows_show_the_elements_that_numpy_picks(shape, cols, rows, slices, data):
    numbers = data.draw(relaid(np.arange(math.prod(shape)).reshape(shape) + 1000))
    at = data.draw(basic_indices(shape, allow_newaxis=True))
    text = tp.format_tensor(
        numbers,
        at=(...,) if at is None and not shape else (at,) if at is None else at,
        col_limit=cols,
        row_limit=rows,
        slice_limit=slices,
    )
    picked = np.atleast_2d(numbers[at])
    picked = picked.reshape(math.prod(picked.shape[:-2]), *picked.shape[-2:])
    wanted = picked[np.ix_(*map(edges, picked.shape, (slices, rows, cols)))]
    shown = [int(word) for word in text.split() if word.isdigit() and int(word) >= 1000]
    assert shown == wanted.ravel().tolist()


@given(filled_shapes, limits, limits, limits, st.booleans(), st.integers(1, 20))
def test_streaming_in_pieces_changes_nothing(shape, cols, rows, slices, indices, piece):
    values = np.linspace(-3, 900, math.prod(shape)).reshape(shape)
    options = {"col_limit": cols, "row_limit": rows, "slice_limit": slices, "show_indices": indices}
    wanted = tp.format_tensor(values, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tensorprint.formatting.window._BLOCK_CELLS", piece)
        patch.setattr("tensorprint.formatting.window._CACHED_CELLS", 0)
        patch.setattr("tensorprint.formatting.table._MIN_BULK_CELLS", 0)
        assert tp.format_tensor(values, **options) == wanted


def test_true_indices():
    numbers = np.arange(40000).reshape(4, 100, 100)
    assert tp.format_tensor("x", numbers, at=np.s_[2, 9:11, ::-40]).split("\n") == [
        'Tensor "x": shape = [4, 100, 100]',
        'Tensor "x", slice [2, 9:11, ::-40]',
        "       99    59    19",
        "  9 20999 20959 20919",
        " 10 21099 21059 21019",
    ]
    assert tp.format_tensor(numbers, around=(-1, 0, 50), row_limit=2, col_limit=3).split("\n")[
        1:
    ] == [
        "Tensor, slice [3, 0:2, 49:52]",
        "      49    50    51",
        " 0 30049 30050 30051",
        " 1 30149 30150 30151",
    ]


def test_edge_shapes():
    assert tp.format_tensor(np.zeros((3, 0, 2))) == "Tensor: shape = [3, 0, 2]\n  (empty)"
    assert "(skipping 1 slices...)" in tp.format_tensor(np.zeros((9, 1, 1)))
    assert tp.format_tensor(np.arange(4).reshape((2,) + (1,) * 62 + (2,))).endswith(
        "0, :, :]\n  2 3"
    )
    assert "skipping 9'992 slices" in tp.format_tensor(np.broadcast_to(1.0, (10**4,) * 3))


@pytest.mark.parametrize("width", range(12, 90, 7))
@pytest.mark.parametrize("window", [{}, {"show_indices": True}, {"around": (20, 20)}])
def test_line_width_shows_as_many_columns_as_fit(width, window, rng):
    values = rng.integers(0, 999, (40, 40))

    def widest(text):
        return max(len(line) for line in text.split("\n") if line.startswith(" "))

    unbounded = [tp.format_tensor(values, col_limit=n, **window) for n in range(1, 31)]
    fitting = [text for text in unbounded if widest(text) <= width] or unbounded[:1]
    assert tp.format_tensor(values, col_limit=30, line_width=width, **window) == fitting[-1]


def test_wide_characters_stay_aligned():
    values = np.r_[np.nan, np.arange(399.0)].reshape(20, 20)
    text = tp.format_tensor(values, nan_str="非数", matrix_row_skip_val="省略", row_field_sep="｜")
    assert len({wcswidth(line) for line in text.split("\n")[1:]}) == 1


@pytest.mark.parametrize("heatmap", [False, True])
def test_colour_adds_nothing_to_the_text(heatmap):
    values = np.r_[np.nan, np.inf, 0, np.arange(-200.0, 197)].reshape(20, 20)
    colored = tp.format_tensor(values, color=True, heatmap=heatmap)
    assert without_color(colored) == tp.format_tensor(values) != colored
    assert ("48;5;25m" in colored and "48;5;160m" in colored) == heatmap


@pytest.mark.parametrize(
    ("kind", "variable", "colored"),
    [
        (Terminal, "", True),
        (io.StringIO, "", False),
        (Terminal, "NO_COLOR", False),
        (io.StringIO, "FORCE_COLOR", True),
    ],
)
def test_automatic_colour(kind, variable, colored, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv(variable or "UNRELATED", "1")
    tp.print_tensor([np.nan], file=(out := kind()))
    assert ("\x1b" in out.getvalue()) == colored
    assert "\x1b" not in tp.format_tensor([np.nan])


def test_names_and_strings():
    assert tp.format_tensor("a\x1b[2J\n", 1).startswith('Tensor "a\\x1b[2J\\n": shape')
    assert tp.format_tensor("alone") == "Tensor: shape = []\n  alone"


def test_a_file_that_cannot_encode_a_character_still_gets_the_rest():
    out = io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)
    tp.print_tensor("é", 1, file=out)
    assert out.buffer.getvalue() == b'Tensor "?": shape = []\n  1\n'


@pytest.mark.parametrize("shape", [(3000, 3000), (9_000_000,)])
def test_big_tables_stream(shape):
    class Sink:
        def write(self, text):
            pass

    values = np.broadcast_to(np.float32(1.5), shape)
    assert (
        peak_bytes(lambda: tp.print_tensor(values, tp.TensorPrintConfig.unlimited(), file=Sink()))
        < 8e6
    )


@pytest.mark.parametrize(
    ("tensor", "options", "builtin", "words"),
    [
        ([[1, 2], [3]], {}, ValueError, r"\[0\] has length 2 but \[1\] has length 1"),
        ([[1], 2], {}, ValueError, r"\[1\] is a scalar"),
        ([1, 2], {"at": 2}, IndexError, "use -2 to 1"),
        ([1, 2], {"at": (0, 0)}, IndexError, "2 indices"),
        ([1, 2], {"at": [0, 1]}, TypeError, "integers, slices"),
        ([1, 2], {"at": np.s_[::0]}, ValueError, "step of 0"),
        ([[1]], {"around": 0}, IndexError, "give 2 integers"),
        ([1], {"at": 0, "around": 0}, ValueError, "one of them"),
        ({"a": 1}, {}, TypeError, "print_summary"),
        (object(), {}, TypeError, "register_adapter"),
        (
            np.broadcast_to(0, (10**5,) * 2),
            {"col_limit": None, "row_limit": None},
            ValueError,
            "10'000'000'000 cells",
        ),
    ],
)
def test_bad_input(tensor, options, builtin, words, capsys):
    with pytest.raises(builtin, match=words) as raised:
        tp.print_tensor(tensor, **options)
    assert isinstance(raised.value, tp.TensorPrintError)
    assert not capsys.readouterr().out
