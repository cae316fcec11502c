import ast
import io
import re
import subprocess
import sys
import types

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorprint as tp
from tensorprint.formatting.text import display_width
from tensorprint.sources.base import SlicedSource

ANSI = re.compile("\x1b[^m]*m")


def shown(*arguments, **options):
    tp.show(*arguments, file=(file := io.StringIO()), **options)
    return file.getvalue()


def random_tensor(shape, dtype="f4", seed=0):
    return np.asarray(np.random.default_rng(seed).normal(size=shape) * 9).astype(dtype)


@given(
    st.lists(st.sampled_from([0, 1, 1, 2, 3, 3, 9, 40]), max_size=4),
    st.sampled_from(["f4", "f8", "i2", "?", "c8", "U9", "O", "f4,i2", ml_dtypes.bfloat16]),
    st.sampled_from([{}, {"color": True}, {"tile": (2, 3)}, {"top": 3}, {"line_width": 50}]),
    st.booleans(),
    st.sampled_from([1, 1, 2, 7, 30]),
)
def test_any_tensor_fits_one_screen(shape, dtype, options, with_nan, copies):
    values = random_tensor(shape[:3] if shape.count(40) > 2 else shape, dtype)
    if with_nan and values.size and values.dtype.kind == "f":
        values.reshape(-1)[values.size // 2] = np.nan
    text = shown(*[values] * copies, **options)
    lines = ANSI.sub("", text).splitlines()
    assert len(lines) <= (24 if copies == 1 else 50) and "failed" not in text
    assert max(map(display_width, lines)) <= options.get("line_width", 100)


def test_names_come_from_the_call(capsys):
    q, k = np.ones(2), np.ones((2, 2))
    tp.show(q, k[0].T, "label", k, [1, 2])
    list(map(tp.show, [q]))
    eval("tp.show(k, k + 1)")
    heads = [line for line in capsys.readouterr().out.splitlines() if line[0] != " "]
    assert [head.rpartition(": ")[0] for head in heads] == [
        "q",
        "k[0].T",
        "label",
        "",
        "q",
        "k",
        "",
    ]


def test_in_pdb():
    code = "import numpy, tensorprint as tp\ndef f(scores): breakpoint(); return 0\nf(numpy.eye(2))"
    done = subprocess.run(
        [sys.executable, "-c", code], input="tp.show(scores)\nc\n", capture_output=True, text=True
    )
    assert "scores: float64[2, 2]" in done.stdout


class Broken(dict):
    def __iter__(self):
        raise RuntimeError("no")

    __repr__ = __iter__


def test_it_never_raises_on_a_value():
    looped = {}
    looped["self"] = looped
    failing = SlicedSource((9, 9), np.dtype("f4"), lambda region: 1 / 0)
    values = [
        None,
        "a.npy",
        object(),
        Broken(a=1),
        looped,
        ([1, 2], [3]),
        {},
        10**5000,
        failing,
        {"a": failing},
    ]
    for value in [*values, types.SimpleNamespace(x=np.ones(9)), "\x1b[2J"]:
        text = shown(value)
        assert text.strip() and "\x1b" not in text
    with pytest.raises(TypeError, match="col_limit"):
        shown(1, col_limt=2)


def test_what_fits_is_whole_and_a_scalar_has_all_its_digits():
    for values in (random_tensor((12, 12)) * 100, random_tensor((2, 2, 3, 4)), random_tensor(100)):
        assert (
            "..." not in shown(values) and len(re.findall(r"\d\.\d", shown(values))) >= values.size
        )
    assert shown(np.float32(1 + 2**-20)).endswith(" 1.000001\n")
    assert len(shown(random_tensor((60, 60)), row_limit=None).splitlines()) == 63
    assert "..." not in shown(random_tensor((3, 60)), col_limit=None)


def test_the_window_opens_at_the_first_nan_and_not_at_a_mask(small_blocks):
    values = random_tensor((2, 8, 40, 40))
    values[..., np.triu(np.ones((40, 40), bool), 1)] = -np.inf
    assert "-inf 12'480, all above the diagonal, like a mask" in shown(values)
    assert "[0, 0, :, :]" in shown(values)
    values[1, 5, 17, 4:12] = np.nan
    text = shown(values, dims="batch head q k")
    assert "nan 8, all in [batch 1, head 5, q 17, k 4:12]" in text and re.search(
        r"\n  17 .* nan", text
    )


def padded(values, region):
    values[region] = 0
    return values


@pytest.mark.parametrize(
    ("values", "note"),
    [
        (np.full((30, 30), 2.5), "all 2.5"),
        (np.tile(random_tensor(30), (30, 1)), "constant along axis 0"),
        (padded(random_tensor((30, 30)), np.s_[:, 26:]), "trailing zeros in columns 26:30"),
        (padded(random_tensor((30, 30)), np.s_[29]), "trailing zeros in row 29"),
        (np.diag(random_tensor(30)), "diagonal"),
        (np.tril(random_tensor((30, 30))), "lower triangular"),
        (np.triu(random_tensor((2, 30, 30))), "upper triangular"),
    ],
)
def test_each_note_is_checked_on_all_the_data(values, note, small_blocks):
    assert note in shown(values)
    spoiled = values.copy()
    spoiled[..., 29, 27] += 1
    spoiled[..., 3, 28] += 1
    assert note not in shown(spoiled)
    assert "not contiguous" in shown(values.T) and "contiguous" not in shown(values)


def test_pictures():
    assert "  2  ###..." in shown(np.tri(6, dtype=bool))
    lone = np.zeros((900, 900), bool)
    lone[450, 450] = True
    assert "..:.." in shown(lone)
    red = np.zeros((16, 20, 3), np.uint8)
    red[..., 0] = 255
    for image in (red, red.transpose(2, 0, 1) / 255):
        assert shown(image, color=True).count("38;2;255;0;0;48;2;255;0;0m▀") == 8 * 20
    assert "[:, :, 0]" in shown(red)
    assert "▀" in shown(random_tensor((99, 99)), color=True) and "▀" not in shown(
        random_tensor((99, 99))
    )


def test_top():
    logits = random_tensor((2, 3, 5000))
    rows = re.findall(r"^  (\[.*?), :\](.*)", shown(logits, top=5), re.M)
    assert len(rows) == 6
    for place, cells in rows:
        wanted = np.argsort(-logits[tuple(ast.literal_eval(f"{place}]"))])[:5]
        assert list(map(int, re.findall(r"(\d+):", cells))) == wanted.tolist()


def test_a_large_lazy_tensor_is_not_read_whole():
    read = []
    ones = np.broadcast_to(1.0, (5000, 5000))
    lazy = SlicedSource(
        ones.shape, ones.dtype, lambda region: read.append(ones[region].size) or ones[region]
    )
    assert "not read whole" in shown(lazy, color=True) and "not read whole" in shown({"a": lazy})
    assert sum(read) < 1000


def test_a_long_tree_keeps_its_first_broken_leaf():
    tree = {f"layer{n}": np.full(9, np.nan if n >= 150 else n) for n in range(300)} | {"note": None}
    text = shown(tree)
    assert len(text.splitlines()) <= 50 and "!  layer150" in text and re.search("note +None", text)
    assert len(shown(tree, row_limit=None).splitlines()) > 300


def test_dims_plane_and_tile():
    values = np.arange(24).reshape(2, 3, 4)
    assert tp.format_tensor(
        values, dims="b h k", plane=("k", 0), at={"h": 1}, tile=(2, 1)
    ).splitlines() == [
        "Tensor: shape = [b 2, h 3, k 4]",
        "Tensor, slice [b :, h 1, k :]",
        "    0    1",
        " 0  4 | 16",
        " 1  5 | 17",
        "   ---+---",
        " 2  6 | 18",
        " 3  7 | 19",
    ]
    assert "slice [0:1, 2, 3:4]\n" in tp.format_tensor(
        values, plane=(0, 2), around=(0, 2, 3), row_limit=1, col_limit=1
    )
    for options in (
        {"dims": "a b"},
        {"plane": (0, -3)},
        {"plane": (0, "x")},
        {"tile": (0, 1)},
        {"at": {"x": 1}},
    ):
        with pytest.raises(tp.TensorPrintError):
            shown(values, **options)
    assert "[a 2, b 2]" in shown(values, np.eye(2), dims="a b")


def test_a_report_speaks_in_names_and_tiles():
    expected = random_tensor((2, 8, 32, 32))
    actual = expected.copy()
    actual[:, 5, 16:, 8:16] += 1 + random_tensor((2, 16, 8), seed=1) ** 2
    text = " ".join(
        tp.compare(actual, expected).format(dims="batch head q k", tile=(16, 8)).split()
    )
    assert "head 5" in text and "axis-1" not in text and "lie within tile [1, 1]" in text
    assert "(head down, k across" in tp.compare(actual, expected).format(
        dims="b head q k", plane=(1, 3)
    )
    assert "axis-1 slice 5" in tp.compare({"a": actual}, {"a": expected}).format(dims="a b")


def test_the_command(cli):
    np.save("x.npy", values := random_tensor((4, 4, 50, 50)))
    assert cli("show", "x.npy", "--brief", "--dims", "a,b,c,d")[1] == shown(
        "x.npy", values, dims="a b c d"
    )
    assert "slice [:, 0, :, 0]" in cli("show", "x.npy", "--plane", "0,2", "--tile", "2x2")[1]
