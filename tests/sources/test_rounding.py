"""A quantised tensor is allowed what its format loses of the original's range, and no more."""

import ml_dtypes
import numpy as np
import pytest

import tensorprint as tp

E4M3, E5M2, FP4 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.float4_e2m1fn
LARGEST = {E4M3: 448, E5M2: 57344, FP4: 6, np.int8: 127, ml_dtypes.int4: 7}
BLOCKS = [(64, 128), (1, 128), (1, 32), (48, 48)]


@pytest.fixture
def weight(rng):
    """Its rows differ in size, so that a range from the wrong block shows."""
    return (rng.normal(size=(64, 128)) * np.geomspace(0.002, 0.2, 64)[:, None]).astype("f4")


def quantised(weight, dtype, block, change=lambda scales: scales):
    rows, columns = (np.arange(0, n, step) for n, step in zip(weight.shape, block, strict=True))
    ranges = np.maximum.reduceat(np.maximum.reduceat(np.abs(weight), rows), columns, 1)
    scales = change(ranges / LARGEST[dtype]).astype("f4")
    spread = np.kron(scales, np.ones(block))[: weight.shape[0], : weight.shape[1]]
    codes = np.clip(weight / spread, -LARGEST[dtype], LARGEST[dtype])
    codes = codes if "float" in dtype.__name__ else np.rint(codes)
    return tp.dequantize(codes.astype(dtype), scales, block=block)


def verdicts(actual, expected, name="w"):
    sides = {"w": actual}, {name: expected}
    return {tp.compare(*each, pair_by="value", diagnose=False).ok for each in (sides, sides[::-1])}


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("dtype", LARGEST)
def test_correct_scales_pass_and_wrong_ones_fail(weight, dtype, block):
    assert verdicts(quantised(weight, dtype, block), weight) == {True}
    rounded_up = quantised(weight, dtype, block, lambda s: 2 ** np.ceil(np.log2(s)))
    assert verdicts(rounded_up, weight) == {True}
    step = float(ml_dtypes.finfo(dtype).smallest_subnormal) if "float" in dtype.__name__ else 1
    for wrong in (lambda s: 1e6 / s, lambda s: s * LARGEST[dtype] / step / 1.7, lambda s: s / 2):
        assert verdicts(quantised(weight, dtype, block, wrong), weight) == {False}


def test_one_row_that_a_huge_scale_flushes_fails(weight):
    spoilt = quantised(weight, np.int8, (1, 128), lambda s: np.where(np.arange(64)[:, None], s, 1))
    assert verdicts(spoilt, weight) == {False}


def test_a_scale_with_a_floor_may_flush_what_is_negligible(weight):
    weight[3] *= 1e-6
    floored = quantised(weight, np.int8, (1, 32), lambda s: np.maximum(s, 1e-7))
    assert verdicts(floored, weight) == {True}


def test_fp8_that_is_simply_cast_passes(weight):
    assert verdicts(quantised(weight, E4M3, weight.shape, np.ones_like), weight) == {True}


def test_two_quantised_sides(weight):
    fine = quantised(weight, np.int8, (1, 32))
    assert verdicts(fine, quantised(weight, np.int8, weight.shape)) == {True}
    assert verdicts(fine, quantised(weight, np.int8, weight.shape, lambda s: 1 / s)) == {False}


@pytest.mark.parametrize(
    "layout",
    [np.transpose, np.ravel, lambda w: w.reshape(4, 2, 8, -1).swapaxes(1, 2).reshape(w.shape)],
)
def test_blocks_are_found_in_an_original_that_lies_otherwise(weight, layout):
    assert verdicts(quantised(weight, np.int8, (1, 32)), layout(weight), "other") == {True}


def test_the_parts_of_a_fused_weight_share_its_range(rng):
    parts = {"big": rng.normal(size=(16, 32)), "small": rng.normal(size=(16, 32)) / 8}
    fused = {"both": quantised(np.concatenate(list(parts.values())), np.int8, (32, 32))}
    assert tp.compare(fused, parts, pair_by="value").ok
    assert tp.compare(parts, fused, pair_by="value").ok


def test_an_infinity_in_the_original_widens_no_range(weight):
    spoilt = quantised(weight, np.int8, weight.shape, lambda s: 1 / s)
    weight[0, 0] = np.inf
    assert tp.compare({"w": spoilt}, {"w": weight}, pair_by="value").leaves["w"].mismatches > 1000
