"""The report's wording lives in golden/*.txt. To rewrite them, set UPDATE_GOLDEN=1, and read them."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import BF16, without_color
from wcwidth import wcswidth

import tensorprint as tp

WAVES = np.round(np.sin(np.arange(256 * 256.0) ** 1.5) * 9, 2).reshape(256, 256)


def changed(array, index, value):
    array = array.copy()
    array[index] = value
    return array


PAIRS = {
    "tail": (changed(WAVES, np.s_[:, 252:], 0).astype(BF16), WAVES.astype(BF16)),
    "nan": (
        changed(changed(WAVES, (70, 3), np.nan), (9, 9), 40).reshape(4, 8, 32, 64),
        WAVES.reshape(4, 8, 32, 64),
    ),
    "integers": (np.uint8([2, 7, 9]), np.uint8([250, 7, 9])),
    "shape": (WAVES[:3, :2].T, WAVES[:3, :2]),
    "dtype": (np.float32(WAVES), np.float16(WAVES)),
    "zeros": (np.zeros(5), np.zeros(5)),
    "tree": (
        {"a": WAVES[0], "b": -WAVES[1], "c": [1, 2], "d": 0},
        {"a": WAVES[0], "b": WAVES[1], "c": [1, 3], "e": 0},
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_golden(name):
    comparison, path = tp.compare(*PAIRS[name]), Path(__file__).parent / "golden" / f"{name}.txt"
    if os.environ.get("UPDATE_GOLDEN"):
        path.write_text(f"{comparison}\n", "utf-8")
    assert f"{comparison}\n" == path.read_text("utf-8")
    assert (
        without_color(comparison.format(color=True))
        == str(comparison)
        != comparison.format(color=True)
    )


@settings(max_examples=150)
@given(
    st.sampled_from(
        [
            (),
            (3,),
            (10**5,),
            (300, 300),
            (5, 3),
            (9, 1),
            (3, 4, 50, 60),
            (2,) * 14,
            (3, 3) + (1,) * 60 + (9, 9),
        ]
    ),
    st.sampled_from(
        [
            np.float32,
            np.float64,
            np.complex128,
            np.longdouble,
            np.clongdouble,
            np.int64,
            BF16,
            bool,
            str,
        ]
    ),
    st.sampled_from(["last bit", "scattered", "nan", "shape", "flip", "masked"]),
    st.sampled_from([1e-300, 1, 1e18]),
)
def test_it_fits_one_screen(shape, dtype, change, scale):
    rng = np.random.default_rng(0)
    values = np.asarray(rng.uniform(-9, 9, shape) * scale)
    values = values * (1 + 1j / 3) if np.dtype(dtype).kind == "c" else values
    other = {
        "last bit": lambda: values * (1 + 2e-16),
        "scattered": lambda: np.where(rng.random(shape) < 0.3, values / 3, values),
        "nan": lambda: np.where(rng.random(shape) < 0.1, np.nan, -values),
        "shape": values.ravel,
        "flip": lambda: np.flip(values),
        "masked": lambda: np.ma.array(values / 2, mask=rng.random(shape) < 0.3),
    }[change]()
    with np.errstate(all="ignore"):
        lines = str(
            tp.compare(np.asanyarray(other).astype(dtype), np.asarray(values).astype(dtype), atol=0)
        ).split("\n")
    assert len(lines) <= 60
    assert max(map(wcswidth, lines)) <= 100
    assert not any("failed" in line for line in lines)


@pytest.mark.parametrize("style", ["auto", "fixed", "scientific", "shortest", "hex"])
@pytest.mark.parametrize("value", [1.0, 1e-30, 123456.789, 1e300])
def test_values_that_differ_never_read_the_same(value, style):
    report = tp.compare([value, np.nextafter(value, 0)], [value, value], atol=0).format(
        float_format=style, line_width=1000
    )
    left, right = (line.split()[-1].rstrip("*") for line in report.splitlines()[1:3])
    assert left != right


def test_nans_that_differ_in_bits_show_them():
    quiet, payload = np.uint32([[0x7FC00000], [0x7FC00001]]).view(np.float32)
    report = str(tp.compare(payload, quiet, tp.Bitwise()))
    assert "actual    nan(0x7fc00001)*\n  expected  nan(0x7fc00000)" in report


def test_a_share_is_never_rounded_to_none_or_all():
    zeros = np.zeros(10**6, np.int8)
    assert "(0.0001%)" in str(tp.compare(changed(zeros, 5, 1), zeros))
    assert "(>99.9%)" in str(tp.compare(changed(zeros + 1, 5, 0), zeros))


def test_names_stay_text():
    comparison = tp.compare({"<b>\x1b[2J": 1}, {"<b>\x1b[2J": 2})
    assert "\x1b" not in str(comparison)
    assert "<b>" not in comparison.to_html()


@pytest.mark.parametrize(
    ("actual", "expected", "options", "rows"),
    [
        ([1.5, 2.0, np.nan], [1.0, 2.0, -np.inf], {}, ["1.500000, 1.000000", "nan, -inf"]),
        ([[1, 2], [3, 4]], [[0, 0], [3, 0]], {"limit": 2}, ["1, 0", "2, 0"]),
        (np.float32([1 + 2**-23]), np.float32([1]), {"atol": 0}, ["1.0000001, 1.0000000"]),
        ([3e-8], [1.0], {}, ["0.00000003, 1.00000000"]),
        ([1e-300], [0.0], {"atol": 0}, ["1e-300, 0e+00"]),
        ([True], [False], {}, ["1, 0"]),
        ([2**63 - 1], [2**63 - 2], {}, [f"{2**63 - 1}, {2**63 - 2}"]),
        (np.ma.array([1], mask=[1]), [1], {}, ["--, 1"]),
        ([1], [1], {}, []),
    ],
)
def test_the_listing_of_mismatches(actual, expected, options, rows, capsys):
    tp.print_mismatches(actual, expected, **options)
    assert capsys.readouterr().out == tp.format_mismatches(actual, expected, **options) + "\n"
    assert tp.format_mismatches(actual, expected, **options).split("\n") == [
        "Actual, Reference",
        *rows,
    ]


def test_the_listing_refuses_different_shapes():
    with pytest.raises(tp.TensorPrintError, match="shapes"):
        tp.format_mismatches([1], [[1]])


def test_the_digits_show_the_size_of_the_gap():
    assert "1000.4*\n  expected  1000.6\n" in str(tp.compare([1000.4], [1000.6]))
    assert "16777216*\n  expected  16777217\n" in str(
        tp.compare(np.float32([2**24]), [2**24 + 1], atol=0)
    )


def test_a_pass_on_nothing_but_nan_says_so():
    nans = np.full(3, np.nan)
    assert "both tensors are all NaN" in repr(tp.compare(nans, nans, equal_nan=True))
    assert "1 all NaN" in str(tp.compare({"x": nans}, {"x": nans}, equal_nan=True))


@pytest.mark.parametrize("prefix", ["", "base_model.model.model.language_model." * 3, "層" * 70])
def test_a_tree_of_any_size_fits_one_screen_and_one_budget(prefix, rng):
    expected = {
        f"{prefix}layers.{n}.weight": np.float32(rng.normal(size=(24, 24))) for n in range(300)
    }
    actual = {name: np.float32(each.astype(BF16)) for name, each in expected.items()}
    odd = f"{prefix}layers.250.weight"
    actual[odd] = expected[odd].T
    comparison = tp.compare(actual | dict.fromkeys(range(99), 1), expected)
    lines = str(comparison).splitlines()
    assert len(lines) <= 60 and max(map(wcswidth, lines)) <= 100
    assert any("250.weight" in line and "permuted" in line for line in lines)
    assert "The budget for diagnosis ran out at" in str(comparison)
    assert sum(bool(leaf.findings) for leaf in comparison.leaves.values()) < 50


@pytest.mark.parametrize(
    "shape", [(2, 3, 100, 8), (3, 30, 8), (5, 7, 9, 4), (20, 3, 5), (2, 2, 50, 6)]
)
def test_rows_of_the_map_end_where_slices_end(shape):
    for nth in range(shape[0]):
        rows = re.findall(
            r"^  \[(\d+)[:,\]].* ([.#:+]+)$",
            tp.compare(changed(np.zeros(shape), nth, 1), np.zeros(shape)).format(long_report=True),
            re.M,
        )
        marked = {(int(first), cells[0]) for first, cells in rows if cells[0] != "."}
        assert len(rows) <= 8 and (marked == {(nth, "#")} or (shape[0] > 8 and len(marked) == 1))
