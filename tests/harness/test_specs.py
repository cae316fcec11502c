import json

import ml_dtypes
import numpy as np
import pytest
from support import BF16, NARROW_FLOATS, NARROW_INTS, NUMPY_INTS, as_floats

import tensorprint as tp
from tensorprint.harness import TensorSpec, check_specs, fake_inputs, load_specs

GOOD = {"name": "x", "type": "float", "port": 0, "shape": [2, 3]}
FLOATS = [*NARROW_FLOATS, np.float32, np.float64, np.longdouble]


@pytest.fixture
def load(tmp_path):
    def load_entries(entries, encoding="utf-8"):
        (tmp_path / "specs.json").write_text(json.dumps(entries, ensure_ascii=False), encoding)
        return load_specs(tmp_path / "specs.json")

    return load_entries


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("float", "f4"),
        ("double", "f8"),
        ("int8_t", "i1"),
        ("uint64_t", "uint64"),
        ("BF16", BF16),
        ("int32", "i4"),
    ],
)
def test_type_names(load, name, dtype):
    (spec,) = load([GOOD | {"type": name, "port": 1}])
    assert spec == TensorSpec("x", dtype, (2, 3), 1)
    assert (spec.size, spec.nbytes) == (6, 6 * np.dtype(dtype).itemsize)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_as_editors_and_llvm_save_them(load, encoding):
    entries = [{"logging_name": "score", "tensor_spec": GOOD | {"name": "é"}}]
    assert load(entries, encoding) == [TensorSpec("é", "FP32", [2, 3])]


@pytest.mark.parametrize(
    "change",
    [
        {"type": "floot"},
        {"type": 3},
        {"shape": [-1]},
        {"shape": [1.5]},
        {"shape": [True]},
        {"shape": 2},
        {"port": -1},
    ],
)
def test_a_bad_entry_is_named(load, change):
    with pytest.raises(tp.TensorPrintError, match=r"entry 1 \('y'\)"):
        load([GOOD, GOOD | {"name": "y"} | change])


@pytest.mark.parametrize(
    ("entries", "words"),
    [
        (GOOD, "list"),
        ([3], "entry 0"),
        ([{"name": "x"}], "'type' is missing"),
        ([GOOD, GOOD], "two specs"),
    ],
)
def test_a_bad_file(load, entries, words):
    with pytest.raises(tp.TensorPrintError, match=words):
        load(entries)


def test_check_specs():
    wanted = [TensorSpec(name, "FP32", [2]) for name in ("right", "shape", "dtype", "weight")]
    given = {
        "right": np.ones(2, "f4"),
        "shape": np.ones((2, 1), "f4"),
        "dtype": np.ones(2),
        "weights": 1,
    }
    check = check_specs(given, wanted)
    assert (check.ok, check.missing, check.mismatched, check.unused) == (
        False,
        ("weight",),
        ("shape", "dtype"),
        ("weights",),
    )
    assert "did you mean 'weights'" in str(check)
    assert check_specs(given, wanted[:1]).ok
    assert check_specs(wanted, {"right": given["right"]}).ok
    assert not check_specs([TensorSpec("right", "FP32", [2], port=1)], wanted[:1]).ok


def fake(dtype, shape=(4000,), **options):
    values = fake_inputs([TensorSpec("x", dtype, shape)], **options)["x"]
    assert (values.dtype, values.shape) == (dtype, shape)
    return values


@pytest.mark.parametrize(
    "dtype", [*FLOATS, *NARROW_INTS, *NUMPY_INTS, bool, np.complex64, np.dtype(">f4")]
)
def test_fake_inputs_are_reproducible_small_and_varied(dtype):
    values = fake(dtype)
    assert tp.compare(values, fake(dtype), tp.Bitwise()).ok
    assert not tp.compare(values, fake(dtype, seed=1), tp.Bitwise(), diagnose=False).ok
    summary = tp.summarize(values)
    assert -8 <= summary.min < summary.max <= 8
    assert not summary.nans and not summary.infs
    for shape in ((), (0, 3)):
        fake(dtype, shape, specials=True)


@pytest.mark.parametrize(
    "dtype", [np.float64, np.float32, np.float16, BF16, ml_dtypes.float8_e4m3fn]
)
def test_floats_fill_their_range(dtype):
    values = as_floats(fake(dtype))
    assert -0.1 <= values.min() < -0.09 and 0.18 < values.max() < 0.2


@pytest.mark.parametrize("dtype", [np.float64, np.float16, BF16, ml_dtypes.float8_e5m2])
def test_specials(dtype):
    values, limits = as_floats(fake(dtype, specials=True)), ml_dtypes.finfo(dtype)
    wanted = {
        0,
        float(limits.smallest_subnormal),
        float(limits.max),
        -float(limits.max),
        np.inf,
        -np.inf,
    }
    assert wanted <= set(values.tolist())
    assert 0 < np.isnan(values).mean() < 0.05
    assert {-128, 127} <= set(fake(np.int8, specials=True).tolist())


def test_an_input_does_not_depend_on_the_others():
    x, y = (TensorSpec(name, "FP32", [9]) for name in "xy")
    both = fake_inputs([y, x])
    assert np.array_equal(both["x"], fake_inputs([x])["x"])
    assert not np.array_equal(both["x"], both["y"])


def test_a_huge_spec_is_refused_at_once():
    with pytest.raises(tp.TensorPrintError, match="limit"):
        fake_inputs([TensorSpec("x", "FP32", [10**6, 10**6])])
