"""Sub-byte values, their scales, and views that stay lazy."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorprint as tp

FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def fp4_values(packed):
    return FP4[np.stack([packed & 15, packed >> 4], -1)].reshape(*packed.shape[:-1], -1)


def values_of(tensor):
    return np.asarray(tensor).astype(float).tolist()


@pytest.mark.parametrize(
    ("dtype", "stored", "wanted"),
    [
        ("float4_e2m1fn", [0x72], [1, 6]),
        ("float4_e2m1fn", [2, 7], [1, 6]),
        ("float4_e2m1fn_x2", [2, 7], [1, 0, 6, 0]),
        ("float4_e2m1fn_x1", [0, 0], [0, 0]),
        ("int4", [0x7F], [-1, 7]),
        ("int4", [0xFF, 0x07], [-1, 7]),
        ("uint4", [0x7F], [15, 7]),
        ("uint2", [0b11100100], [0, 1, 2, 3]),
        ("int2", [0b01101100], [0, -1, -2, 1]),
    ],
)
def test_the_high_bits_or_the_name_tell_the_packing(tmp_path, dtype, stored, wanted):
    np.save(tmp_path / "a.npy", np.uint8(stored))
    np.savez(tmp_path / "a.npz", x=np.uint8(stored))
    np.uint8(stored).tofile(tmp_path / "a.bin")
    assert values_of(tp.load(tmp_path / "a.npy", dtype=dtype)) == wanted
    assert values_of(tp.load(tmp_path / "a.npz", dtype=dtype)["x"]) == wanted
    assert values_of(tp.load(tmp_path / "a.bin", dtype=dtype)) == wanted
    assert values_of(tp.load(tmp_path / "a.bin", dtype=dtype, shape=[len(wanted)])) == wanted


def test_where_nothing_tells_the_error_names_the_way(tmp_path):
    np.save(tmp_path / "zeros.npy", np.zeros(4, "u1"))
    np.uint8([0x72, 0x72]).tofile(tmp_path / "a.bin")
    for name, shape in (("zeros.npy", None), ("a.bin", [2])):
        with pytest.raises(tp.TensorPrintError, match="float4_e2m1fn_x2 for packed.*_x1"):
            tp.load(tmp_path / name, dtype="FP4", shape=shape)
    assert values_of(tp.load(tmp_path / "a.bin", dtype="float4_e2m1fn_x2", shape=[2])) == [
        1,
        6,
        1,
        6,
    ]


def test_mxfp4_and_nvfp4(rng):
    packed = rng.integers(0, 256, (3, 32), np.uint8)
    exponents = rng.integers(120, 130, (3, 2), np.uint8)
    wanted = fp4_values(packed) * np.repeat(2.0 ** (exponents - 127.0), 32, 1)
    assert values_of(tp.dequantize(packed, exponents, dtype="FP4")) == wanted.tolist()
    assert (
        values_of(tp.dequantize(packed.reshape(3, 2, 16), exponents, dtype="FP4"))
        == wanted.tolist()
    )
    scales = rng.uniform(1, 9, (3, 4)).astype(ml_dtypes.float8_e4m3fn)
    twice = tp.dequantize(tp.dequantize(packed, scales, dtype="FP4"), np.float32(0.25))
    assert (
        values_of(twice)
        == (fp4_values(packed) * np.repeat(scales.astype(float), 16, 1) / 4).tolist()
    )


@pytest.mark.parametrize(
    ("shape", "grid", "block", "given_block"),
    [
        ((200, 300), (2, 3), (128, 128), None),
        ((200, 300), (2, 3), (100, 100), (100, 100)),
        ((4, 256), (4, 2), (1, 128), None),
        ((4, 6), (4,), (1, 6), None),
        ((4, 6), (6,), (4, 1), None),
        ((4, 6), (4, 1), (1, 6), None),
        ((4, 4), (4,), (1, 4), 4),
        ((4, 6), (), (4, 6), None),
    ],
)
def test_each_scale_covers_its_block(rng, shape, grid, block, given_block):
    values = rng.normal(size=shape).astype(ml_dtypes.float8_e4m3fn)
    scales = np.asarray(rng.uniform(1, 2, grid), "f4")
    table = scales.reshape(-(-shape[0] // block[0]), -1)
    wanted = [
        [np.float32(x) * table[i // block[0], j // block[1]] for j, x in enumerate(row)]
        for i, row in enumerate(values)
    ]
    lazy = tp.dequantize(values, scales, block=given_block)
    tp.assert_equal(lazy, np.float32(wanted))
    tp.assert_equal(lazy[1:, 1::3], np.float32(wanted)[1:, 1::3])


@pytest.mark.parametrize(
    ("values", "scales", "message"),
    [
        (np.ones((4, 4), "i1"), np.ones(4), "could cover blocks of"),
        (np.ones(100, "i1"), np.ones(2), r"\[50\] or \[64\]"),
        (np.ones((4, 6), "i1"), np.ones(5), "no usual block"),
        (np.ones(16, "u1"), np.ones(1, "u1"), "name their type"),
    ],
)
def test_what_is_ambiguous_is_refused(values, scales, message):
    with pytest.raises(tp.TensorPrintError, match=message):
        tp.dequantize(values, scales)


@given(st.lists(st.integers(1, 4), max_size=4), st.randoms(use_true_random=False))
def test_lazy_views_read_as_numpy_does(shape, random):
    array = np.arange(np.prod(shape, dtype=int), dtype="f4").reshape(shape)
    lazy = tp.dequantize(array, np.float32(1))
    for _ in range(2):
        axes = random.sample(range(array.ndim), array.ndim)
        array, lazy = array.transpose(axes), lazy.transpose(axes)
        first = random.choice([n for n in range(1, array.size + 1) if array.size % n == 0])
        new = random.choice([(first, -1), (1, first, -1, 1), (-1,), array.shape[::-1]])
        array, lazy = array.reshape(new), lazy.reshape(new)
        index = tuple(slice(random.randrange(n), None, random.randint(1, 2)) for n in array.shape)
        assert np.array_equal(lazy[index], array[index]) and np.array_equal(lazy.T, array.T)
