"""The short report: its height, its width, and what it leaves out."""

import json
import re

import ml_dtypes
import numpy as np
import pytest
from support import BF16
from wcwidth import wcswidth

import tensorprint as tp

DTYPES = [np.float32, np.float64, np.float16, BF16, np.complex64, np.int64, np.uint8, bool, str]
FEW = [(), (1,), (1, 1), (3,), (2, 2), (2, 3), (5, 1), (8,), (16,), (1, 1, 12)]
MANY = [
    (4, 4),
    (40,),
    (5000,),
    (7, 9),
    (300, 1),
    (64, 200),
    (8, 16, 1, 1),
    (3, 4, 20, 30),
    (2,) * 9,
]
FAULTS = ["one", "tail", "scattered", "noise", "scale", "nan", "flip", "unrelated", "shape", "mask"]
NUMBER = re.compile(r"-?\d[\d']*(?:\.\d+)?(?:e[+-]\d+)?")


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def changed(array, index, value):
    array = array.copy()
    array[index] = value
    return array


def draw_comparison(rng, shapes):
    """Compare random values with a copy that has one of the FAULTS."""
    shape, dtype = shapes[rng.integers(len(shapes))], DTYPES[rng.integers(len(DTYPES))]
    expected = np.asarray(rng.normal(size=shape) * rng.choice([1e-6, 1, 100, 1e4]))
    actual, fault = expected.copy(), rng.choice(FAULTS)
    flat = actual.reshape(-1)
    if fault == "one":
        flat[rng.integers(flat.size)] += 7
    elif fault == "tail":
        flat[-(1 + flat.size // 8) :] = 0
    elif fault == "scattered":
        flat[rng.random(flat.size) < 0.1] /= 3
    elif fault == "noise":
        flat *= 1 + 1e-4 * rng.normal(size=flat.size)
    elif fault == "scale":
        flat *= -2
    elif fault == "nan":
        flat[rng.random(flat.size) < 0.3] = np.nan
        flat[0] = 9
    elif fault == "flip":
        actual = np.asarray(np.flip(actual))
    elif fault == "unrelated":
        actual = np.asarray(rng.normal(size=shape))
    elif fault == "shape":
        actual = actual.T[None]
    with np.errstate(all="ignore"):
        actual, expected = actual.astype(dtype), expected.astype(dtype)
    if fault == "mask":
        actual = np.ma.array(actual, mask=rng.random(shape) < 0.3)
    return tp.compare(actual, expected)


def one_line(comparison, **options):
    return " ".join(comparison.format(**options).split())


def test_three_elements_take_four_lines():
    assert str(tp.compare(np.float32([1, 2, 3]), np.float32([1, 2, 3.1]))).splitlines() == [
        "Tensors differ: 1 of 3 elements is outside rtol=1.3e-06, atol=1e-05 (float32[3])",
        "  actual    1  2  3*",
        "  expected  1  2  3.1",
        "  At [2] they are 0.1 apart (3.2%).",
    ]


def test_a_scalar_has_no_index_and_no_statistics():
    report = str(tp.compare(np.float32(2.3026), np.float32(2.3126)))
    assert "2.303*" in report and "2.313" in report and "0.01 apart" in report
    assert not re.search(r"at \[\]|cosine|mean", report, re.I)


@pytest.mark.parametrize(("shapes", "height"), [(FEW, 6), (MANY, 24)], ids=["few", "many"])
def test_the_height_suits_the_size(shapes, height):
    rng = np.random.default_rng(0)
    for _ in range(150):
        comparison = draw_comparison(rng, shapes)
        for width in (80, 100):
            report = comparison.format(line_width=width)
            assert len(report.splitlines()) <= height, report


@pytest.mark.parametrize("long_report", [False, True])
def test_every_width_from_40_is_kept_and_no_number_is_cut(long_report):
    rng = np.random.default_rng(1)
    for _ in range(120):
        comparison = draw_comparison(rng, FEW + MANY)
        for width in (40, *rng.integers(41, 130, 2).tolist()):
            report = comparison.format(line_width=width, long_report=long_report)
            assert max(map(wcswidth, report.splitlines())) <= width, report
            assert not re.search(r"\d\.\.\.|\.\.\.\d", report), report
            assert not re.search(r" $", report, re.M), report


def test_a_tree_fits_every_width_with_all_its_counts():
    values = normal(30, 40)
    expected = {"model.layers.0.self_attn.q_proj.weight": values, "層": values, "b": values, "c": 1}
    actual = dict(zip(expected, [-values, values[:7], values + 0.5], strict=False))
    comparison = tp.compare(actual, expected)
    for width in range(40, 121):
        report = comparison.format(line_width=width)
        assert max(map(wcswidth, report.splitlines())) <= width, report
        table = " ".join(report.partition("First difference")[0].split())
        for part in (
            "1'200 of 1'200",
            "scaled",
            "offset",
            "[7, 40]",
            "[30, 40]",
            "only in expected",
        ):
            assert part in table, report


def test_the_tables_are_stacked_when_narrow_and_keep_the_worst():
    expected = normal(50, 60)
    comparison = tp.compare(changed(expected, (20, 30), 77), expected)
    for width in range(40, 101):
        report = comparison.format(line_width=width)
        is_side_by_side = bool(re.search(r"^ +actual .* expected ", report, re.M))
        assert is_side_by_side or re.search(r"(?ms)^ +actual .*^ +expected ", report)
        assert is_side_by_side if width >= 80 else width > 60 or not is_side_by_side
        assert "77.000*" in report


@pytest.mark.parametrize("shape", [(6,), (2, 3), (100,), (30, 40), (8, 16, 1, 1), (3, 4, 5, 6)])
def test_the_values_shown_are_those_at_their_indices(shape):
    expected = np.arange(1000, 1000 + np.prod(shape)).reshape(shape)
    for position in (0, expected.size // 3, expected.size - 1):
        index = np.unravel_index(position, shape)
        report = str(tp.compare(changed(expected, index, 7), expected))
        assert re.findall(r"(\d+)\*", report) == ["7"]
        assert str(list(map(int, index))) in report and str(expected[index]) in report
        for row, cells in re.findall(r"^ +(\d+) (.*?) {4,}\1 ", report, re.M):
            squeezed = expected.squeeze()
            plane = squeezed[index[: squeezed.ndim - 2]]
            assert set(map(int, NUMBER.findall(cells))) <= {7, *plane[int(row)].tolist()}


def test_a_small_matrix_is_shown_whole_and_a_cut_one_says_so():
    mask = tp.compare(np.tri(8, dtype=bool), np.tri(8, k=-1, dtype=bool)).format(line_width=80)
    assert mask.count("1*") == 8 and "..." not in mask
    values = normal(6, 8)
    assert tp.compare(values + 1, values).format(line_width=80).count("* ") == 6 * 7
    cut = tp.compare(changed(VALUES, (0, 0), 9), VALUES).format(line_width=80)
    assert re.search(r"actual +0 .* \.\.\. +expected +0 .* \.\.\.$", cut, re.M)


def test_a_map_is_drawn_only_where_it_adds_to_the_cause():
    expected = normal(256, 256)
    tail = changed(expected, np.s_[:, 252:], 0)
    assert "Where" not in str(tp.compare(tail, expected))
    assert "Where" not in str(tp.compare(normal(256, 256, seed=1), expected))
    report = str(tp.compare(changed(tail, (7, 7), 30), expected))
    assert "1 mismatch is left unexplained, at [7, 7]" in report and "100%" not in report
    assert re.findall(r"^  (\d+:\d+) +([.:#]{64})$", report, re.M) == [
        ("0:32", ".:" + "." * 61 + "#"),
        ("32:256", "." * 63 + "#"),
    ]


def test_a_few_scattered_mismatches_are_all_located():
    expected = normal(100, 100)
    actual = changed(expected, ([3, 50, 90], [4, 60, 9]), [10, 30, 20])
    report = one_line(tp.compare(actual, expected))
    assert "Worst at [50, 60]: 30 against" in report
    assert re.search(r"Also at \[3, 4\]: 10 against \S+; at \[90, 9\]: 20 against", report)


MASK = np.triu(np.full((32, 32), -1e9, np.float32), 1)
VALUES = normal(32, 32)
IDS = np.arange(1000, 1512).reshape(4, 128)


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (np.tri(4, dtype=bool), np.tri(4, k=-1, dtype=bool)),
        (np.tri(40, dtype=np.float32), np.tri(40, k=-1, dtype=np.float32)),
        (np.tri(40).astype(ml_dtypes.float8_e5m2), np.tri(40, k=-1).astype(ml_dtypes.float8_e5m2)),
        (changed(IDS, (2, 5), IDS[2, 5] + 1), IDS),
        (changed(VALUES, np.s_[:, 30:], 0), VALUES),
        (VALUES * np.float32(1.0005), VALUES),
        (changed(VALUES + MASK, (9, 3), 5), VALUES + MASK),
        (changed(MASK, (9, 3), 1), MASK),
        (normal(32, 32, seed=1) * np.float32(1e-4), VALUES * np.float32(1e-4)),
        (np.float32([1, 2, 3]), np.float32([1, 2, 3.1])),
    ],
    ids=[
        "bool mask", "float mask", "fp8 mask", "ids", "tail", "slight scale", "masked scores",
        "additive mask", "small values", "three",
    ],
)  # fmt: skip
def test_no_tolerance_is_suggested_for_a_bug(actual, expected):
    comparison = tp.compare(actual, expected)
    assert not comparison.ok
    assert "would pass" not in one_line(comparison, long_report=True).lower()


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, BF16])
@pytest.mark.parametrize("shape", [(), (5,), (64, 64)])
@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_a_tolerance_is_suggested_for_rounding_and_passes(dtype, shape, scale):
    exact = (2 + np.abs(normal(*shape, dtype=np.float64))) * scale
    steps = np.random.default_rng(1).choice([-2, 2], shape)
    actual = np.asarray(exact * (1 + steps * float(ml_dtypes.finfo(dtype).eps))).astype(dtype)
    expected = np.asarray(exact).astype(dtype)
    report = one_line(tp.compare(actual, expected, atol=0))
    options = re.search(r"Would pass with (.*?)\.(?: |$)", report)[1].split(" or ")
    for name, amount in (option.split("=") for option in options):
        assert tp.compare(actual, expected, **{name: float(amount)}).ok
        assert name == "atol" or float(amount) < 0.1


def test_ulps_are_counted_only_where_they_mean_something():
    assert "3 ulp" in str(tp.compare(np.float32([1 + 3 * 2**-23]), np.float32([1]), atol=0))
    for options in ({}, {"long_report": True}):
        assert "ulp" not in tp.compare(2 * VALUES, VALUES).format(**options)
        assert "ulp" not in tp.compare(BF16(1), BF16(2)).format(**options)
    assert "8'388'608 ulp" in str(tp.compare(np.float32([2]), np.float32([1]), tp.Ulp(5000)))


@pytest.mark.parametrize("printed", ["1.0000000000000004 2.5", "1 3"])
def test_text_that_names_no_dtype_has_no_ulps_and_is_no_float64(printed):
    comparison = tp.compare(tp.parse(printed), np.float32([1, 2.5]), atol=0)
    for options in ({}, {"long_report": True}):
        report = comparison.format(**options)
        assert "text[2]" in report and "ulp" not in report and "float64" not in report


def test_a_pass_of_two_views_of_one_buffer_says_so():
    buffer = np.ones(64)
    assert "share memory" in one_line(tp.compare(buffer.reshape(8, 8), buffer.reshape(8, 8).T))
    assert "in 1, the two sides share memory" in str(
        tp.compare({"a": buffer, "b": buffer}, {"a": buffer[:], "b": buffer.copy()})
    )
    for apart in ((buffer, buffer.copy()), (buffer[::2], buffer[1::2]), ([1], [1])):
        assert "share" not in str(tp.compare(*apart))


def test_nothing_is_lost_from_the_long_report_or_the_json(cli):
    actual = changed(VALUES, np.s_[:, 30:], 0)
    comparison = tp.compare(actual, VALUES)
    long = comparison.format(long_report=True)
    for part in ("min ", "mean ", "cosine", "Largest errors", "The first 3 of 64", "Where"):
        assert part in long
    assert not re.search("reference", long, re.I)
    np.save("a", actual)
    np.save("e", VALUES)
    assert cli("diff", "a.npy", "e.npy", "--long-report")[1] == f"{long}\n"
    fields = json.loads(cli("diff", "a.npy", "e.npy", "--json")[1])
    assert fields["max_ulp_error"] > 10**9 and fields["max_rel_error"] == 1


def test_the_passing_tensors_of_a_large_file_are_listed_only_in_the_long_report(cli):
    expected = {f"layer{n}": VALUES for n in range(100)}
    np.savez("a", **(expected | {"layer70": -VALUES}))
    np.savez("e", **expected)
    short = cli("diff", "a.npz", "e.npz")[1]
    assert re.findall(r"^  (ok|FAIL) +(\w+)", short, re.M) == [("FAIL", "layer70")]
    assert "--long-report" in short and len(short.splitlines()) <= 20
    long = cli("diff", "a.npz", "e.npz", "--long-report")[1]
    assert len(re.findall(r"^  ok +layer", long, re.M)) == 99
