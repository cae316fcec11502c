"""Our TOSA verdicts against those of Arm's verifier, at the edge of each bound."""

import ml_dtypes
import numpy as np
import pytest
from support import as_floats, every_code

from benchmarks.tosa_cases import REAL_TYPES, Folder
from tensorprint import compare
from tensorprint.tosa import Compliance

pytestmark = pytest.mark.framework

COMMON = list(REAL_TYPES)[:5]
MODES = [
    ("EXACT", {}, list(REAL_TYPES)),
    ("ULP", {"ulp_info": {"ulp": 0.5}}, list(REAL_TYPES)[:-1]),
    ("ULP", {"ulp_info": {"ulp": 2, "ulp_lower": 0}}, COMMON),
    ("ABS_ERROR", {"abs_error_info": {"lower_bound": 0.5, "base_bound": 1}}, COMMON),
    (
        "ABS_ERROR",
        {
            "abs_error_info": {
                "bound_as_magnitude": True,
                "base_bound": 1.5,
                "normal_divisor": 2,
                "max_compare": 0.01,
            }
        },
        COMMON,
    ),
    ("MAX_RELATIVE", {"max_relative_info": {"max": 2, "scale": 0.006, "ulp_bound": 1.5}}, COMMON),
    ("REDUCE_PRODUCT", {"reduce_product_info": {"n": 3}}, COMMON),
    ("PRECOMPUTED", {}, COMMON),
    ("FROM_BLOCK", {}, COMMON),
    ("DOT_PRODUCT", {"dot_product_info": {"s": 0, "ksb": 2, "variance_error_bound": 100}}, COMMON),
    ("DOT_PRODUCT", {"dot_product_info": {"s": 3, "ksb": 4, "abs_bound": 9.5}}, COMMON),
    ("FP_SPECIAL", {}, COMMON),
]
CASES = [(mode, settings, name) for mode, settings, names in MODES for name in names]
BOUNDED = ("ABS_ERROR", "PRECOMPUTED", "FROM_BLOCK", "DOT_PRODUCT", "FP_SPECIAL")


def agreed(folder):
    """The verdict that both give."""
    ours = folder.ours()
    assert ours.status == (0 if folder.arm_accepts() else 3), ours.message
    return ours.status == 0


def edge(passes, inside, outside):
    """Two neighbouring float64 values between these, of which only the first passes."""
    while (middle := inside / 2 + outside / 2) not in (inside, outside):
        inside, outside = (middle, outside) if passes(middle) else (inside, middle)
    return inside, outside


def special_values(dtype):
    limits = ml_dtypes.finfo(dtype)
    sizes = np.float64(
        [0, limits.smallest_subnormal, limits.smallest_normal, 1, limits.max, np.inf, np.nan]
    )
    return np.concatenate([sizes, -sizes])


@pytest.mark.parametrize(("mode", "settings", "type_name"), CASES)
def test_special_values(mode, settings, type_name, tmp_path, rng):
    dtype, entry = REAL_TYPES[type_name], {"mode": mode, "data_type": type_name, **settings}
    values, verdicts = special_values(dtype), set()
    for _ in range(30):
        x, r, b = rng.choice(values, 3)
        r = rng.choice([r, x, x, x * 1.1])
        with np.errstate(all="ignore"):
            imp = np.full(4, x).astype(dtype)
        bnd = np.full(4, abs(b)) if mode in BOUNDED else None
        verdicts.add(agreed(Folder(tmp_path, entry, imp, np.full(4, r), bnd)))
    assert verdicts == {True, False}


@pytest.mark.parametrize(
    ("mode", "settings", "type_name"), [c for c in CASES if c[0] != "FP_SPECIAL"]
)
def test_the_last_reference_that_passes_and_the_first_that_fails(
    mode, settings, type_name, tmp_path, rng
):
    dtype, entry = REAL_TYPES[type_name], {"mode": mode, "data_type": type_name, **settings}
    imp = np.full(
        4, rng.uniform(1, 4) * (1 if type_name == "FP8UE8M0" else rng.choice([-1, 1]))
    ).astype(dtype)
    x = float(imp[0])
    bnd = (
        np.full(4, 0.25 if mode in ("PRECOMPUTED", "FROM_BLOCK") else 1.25)
        if mode in BOUNDED
        else None
    )
    rule = Compliance(entry, bnd)
    for far in (x / 100, x * 100):
        if compare(imp, np.full(4, far), rule, diagnose=False).ok:
            continue  # A wide bound in a narrow type.
        ends = edge(lambda r: compare(imp, np.full(4, r), rule, diagnose=False).ok, x, far)
        assert [agreed(Folder(tmp_path, entry, imp, np.full(4, r), bnd)) for r in ends] == [
            True,
            False,
        ]


@pytest.mark.parametrize("s", [0, 3])
def test_the_whole_tensor_limits_of_a_dot_product(s, tmp_path):
    entry = {"mode": "DOT_PRODUCT", "data_type": "FP32", "dot_product_info": {"s": s, "ksb": 10}}
    imp, bnd, unit = np.ones(100, np.float32), np.ones(100), 2.0**-24
    for errors, limit in ((np.ones(100), 1.2649 if s else 4), (np.resize([1, -1], 100), 4)):
        folders = (
            Folder(tmp_path, entry, imp, 1 + errors * unit * limit * k, bnd) for k in (0.999, 1.001)
        )
        assert list(map(agreed, folders)) == [True, False]
    assert (
        "variance limit" in Folder(tmp_path, entry, imp, 1 + errors * unit * 5, bnd).ours().message
    )


@pytest.mark.parametrize(
    ("type_name", "dtype"),
    [
        ("BOOL", bool),
        ("INT4", "i1"),
        ("INT8", "u1"),
        ("INT16", "i2"),
        ("INT32", "i4"),
        ("INT48", "i8"),
        ("INT64", "i8"),
        ("SHAPE", "i8"),
    ],
)
def test_integers(type_name, dtype, tmp_path):
    ref = np.array([0, -1, 2**62 + 1]).astype(dtype)
    results = (ref, np.array([0, -1, 2**62 * (dtype is not bool)]).astype(dtype))
    entry = {"mode": "EXACT", "data_type": type_name}
    assert [agreed(Folder(tmp_path, entry, imp, ref)) for imp in results] == [True, False]


@pytest.mark.parametrize(
    ("type_name", "dtype"), [("INT8", "i1"), ("INT8", "u1"), ("INT16", "i2"), ("INT32", "i4")]
)
def test_rescale(type_name, dtype, tmp_path, rng):
    verdicts = set()
    for _ in range(30):
        info = {"unsigned_data": type_name != "INT32" and bool(rng.integers(2))}
        entry = {"mode": "RESCALE_INEXACT", "data_type": type_name, "rescale_inexact_info": info}
        centre = rng.choice([0, np.iinfo(dtype).max // 2, np.iinfo(dtype).max])
        arrays = (np.array([centre + step]).astype(dtype) for step in (rng.integers(-2, 3), -1, 1))
        verdicts.add(agreed(Folder(tmp_path, entry, *arrays)))
    assert verdicts == {True, False}


@pytest.mark.parametrize("mode", ["ULP", "EXACT"])
@pytest.mark.parametrize(
    "type_name", ["FP8E4M3", "FP8E5M2", "FP6E2M3", "FP6E3M2", "FP4E2M1", "MXINT8"]
)
def test_block_scaled(type_name, mode, tmp_path, rng):
    codes = (
        np.arange(-128, 128) / 64 if type_name == "MXINT8" else every_code(REAL_TYPES[type_name])
    )
    codes = codes[np.isfinite(as_floats(codes))]
    entry = {"mode": mode, "data_type": type_name, "block_size": 32, "ulp_info": {"ulp": 1}}
    scale_entry, verdicts = {"mode": mode, "data_type": "FP8UE8M0", "ulp_info": {"ulp": 1}}, set()
    for _ in range(25):
        imp, ref_scale = rng.choice(codes, (2, 64)), 2.0 ** rng.integers(-3, 4, (2, 2))
        shift = rng.choice([1, 1, 1, 0.25, 2, 4])
        ref = as_floats(imp) * (shift if mode == "ULP" else 1)
        ref[1, 40] *= rng.choice([1, 1, 1.1, 1.3, -1])
        scales = (scale_entry, (ref_scale * shift).astype(REAL_TYPES["FP8UE8M0"]), ref_scale)
        verdicts.add(agreed(Folder(tmp_path, entry, imp, ref, scales=scales)))
    assert verdicts == {True, False}
