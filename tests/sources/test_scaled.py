import ml_dtypes
import numpy as np
import pytest

import tensorprint as tp

FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def fp4_values(packed):
    return FP4[np.stack([packed & 15, packed >> 4], -1)].reshape(*packed.shape[:-1], -1)


def values_of(tensor):
    return np.asarray(tensor).astype(float).tolist()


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
