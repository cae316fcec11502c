"""A pass of `check_kernel` is earned: the allowance is tested before it is trusted."""

import itertools

import ml_dtypes
import numpy as np
import pytest

from tensorprint.harness import check_kernel

BF16, FP8 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def in_float32(formula):
    """As a framework's op does it: at least float32 inside, and one rounding at the end."""

    def reference(x):
        return np.asarray(formula(x.astype(np.float64 if x.itemsize == 8 else "f4"))).astype(
            x.dtype
        )

    return reference


FORMULAS = {
    "exp": np.exp,
    "softmax": lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True),
    "row sums": lambda x: x.sum(-1),
    "mean square": lambda x: (x * x).mean(),
    "gram": lambda x: np.atleast_2d(x) @ np.atleast_2d(x).swapaxes(-1, -2),
    "cumsum": lambda x: x.cumsum(-1),
    "standardise": lambda x: (x - x.mean()) / x.std(),
    "relu": lambda x: np.maximum(x + 1, 0),
}
SHAPES = [(3,), (200,), (5, 33), (4, 16, 64)]


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, BF16])
@pytest.mark.parametrize("name", FORMULAS)
def test_twice_the_sensitivity_never_passes(name, dtype):
    reference = in_float32(FORMULAS[name])
    for seed, shape in enumerate(SHAPES):
        x = normal(*shape, dtype=dtype, seed=seed)
        passed = check_kernel(reference, reference, [x], seed=seed)
        assert passed.ok and passed.sensitivity > 0 and "would have failed" in str(passed)
        right = reference(x).astype(np.float64)
        signs = np.random.default_rng(seed + 9).choice([-1, 1], right.shape)
        for start, direction in itertools.product(
            [right, reference(np.float64(x))], [1, -1, signs]
        ):
            spoilt = np.asarray(start * (1 + 2 * passed.sensitivity * direction)).astype(dtype)
            result = check_kernel(lambda x, y=spoilt: y, reference, [x], probe=False, seed=seed)
            assert not result.ok and result.sensitivity is None, (shape, passed.sensitivity)


def test_the_sensitivity_is_near_the_rounding_of_the_type():
    for dtype, most in ((np.float32, 4e-6), (np.float16, 2e-3), (BF16, 1.6e-2)):
        reference = in_float32(FORMULAS["gram"])
        assert check_kernel(reference, reference, [normal(32, 64, dtype=dtype)]).sensitivity < most
    assert check_kernel(np.argmax, np.argmax, [normal(9)]).sensitivity == 0


def test_a_judge_that_would_pass_a_gross_error_decides_nothing():
    x = (300 + normal(16, 64)).astype(BF16)  # One ulp is twice the spread.
    reference = in_float32(lambda x: x[:, :32].sum(1) - x[:, 32:].sum(1))
    result = check_kernel(lambda x: (reference(x) * 0.8).astype(BF16), reference, [x])
    assert result.verdict == "undecided" and "gross error would pass" in str(result)


def test_a_random_reference_decides_nothing():
    random = np.random.default_rng(0)

    def dropout(x):
        return x * (random.random(x.shape) > 0.01)

    for kernel in (np.zeros_like, np.copy):
        result = check_kernel(kernel, dropout, [normal(32, 32)])
        assert result.verdict == "undecided" and "reference is random" in str(result)


@pytest.mark.parametrize("dtype", [BF16, np.float16])
def test_the_error_of_a_16_bit_sum_is_no_allowance(dtype):
    x = np.random.default_rng(0).random((8192, 16)).astype(dtype)

    def kernel(rows, factor=1):
        return lambda x: (np.float32(x[:rows]).sum(0) * factor).astype(dtype)

    assert check_kernel(kernel(8192), lambda x: x.sum(0), [x]).ok
    for wrong in (kernel(4096), kernel(8192, 0.95), kernel(0)):
        assert check_kernel(wrong, lambda x: x.sum(0), [x], probe=False).verdict == "wrong"
        assert not check_kernel(wrong, lambda x: np.asarray(x).sum(0), [x], probe=False).ok


def test_a_formula_that_goes_by_the_dtype_is_held_to_its_own_run():
    def norm(eps):
        return lambda x: x * (1 / np.sqrt((x * x).mean(1, keepdims=True) + eps))

    def reference(x):
        return x / np.sqrt((x * x).mean(1, keepdims=True) + np.finfo(x.dtype).eps)

    for scale in (1e-4, 1e-2):
        x = normal(16, 64) * scale
        assert check_kernel(norm(np.finfo("f4").eps), reference, [x]).ok
        assert check_kernel(norm(0), reference, [x]).verdict == "undecided"
        assert not check_kernel(norm(1e-5), reference, [x]).ok


def test_a_float32_result_gets_no_16_bit_allowance():
    def loss(x):
        return np.log(np.exp(x.astype(np.float64 if x.itemsize == 8 else "f4")).sum(1))

    x = normal(8, 50257, dtype=BF16)
    assert check_kernel(lambda x: loss(x[:, ::-1]), loss, [x]).ok
    assert not check_kernel(lambda x: loss(x[:, :-81]), loss, [x], probe=False).ok
    assert (
        check_kernel(lambda x: np.float32(loss(x).astype(BF16)), loss, [x]).verdict == "imprecise"
    )


def test_nan_inf_and_saturation_are_compared_as_they_are():
    def overflowing(instead):
        def kernel(x):
            y = np.exp(np.float32(x)).astype(np.float16)
            return np.where(np.isinf(y), np.float16(instead), y)

        return kernel

    x = np.abs(6 * normal(64, 64, dtype=np.float16))
    assert check_kernel(overflowing(np.inf), np.exp, [x]).ok
    for instead in (np.nan, -np.inf, 65504):
        assert check_kernel(overflowing(instead), np.exp, [x], probe=False).verdict == "wrong"
    x = 200 * normal(64, 256)
    for kernel, reference, inputs in (
        (lambda x: x.astype(FP8), lambda x: x.clip(-448, 448).astype(FP8), x),
        (np.float16, lambda x: np.float16(x.clip(-65504, 65504)), 150 * x),
        (lambda x: np.where(x > 0, x, -1e9), lambda x: np.where(x > 0, x, -np.inf), x),
    ):
        assert check_kernel(kernel, reference, [inputs], probe=False).verdict == "wrong"


def test_a_mask_is_a_part_of_the_output():
    def masked(x):
        return np.ma.masked_array(2 * x, x > 0)

    assert check_kernel(masked, masked, [normal(8, 8)]).ok
    assert not check_kernel(masked, lambda x: 2 * x, [normal(8, 8)]).ok
    assert not check_kernel(lambda x: 2 * x, masked, [normal(8, 8)]).ok


def test_another_dtype_is_named():
    result = check_kernel(lambda x: np.exp(np.float32(x)), np.exp, [normal(64, dtype=BF16)])
    assert "out is float32, where the reference's is bfloat16" in str(result)


def test_a_nan_that_matches_a_nan_names_no_mutation():
    def kernel(p, v, used):
        return (p * (np.arange(len(v)) < used)) @ v

    v = normal(16, 16)
    v[10:] = np.nan
    result = check_kernel(
        kernel, lambda p, v, used: p[:, :used] @ v[:used], [normal(16, 16, seed=1), v, 10]
    )
    assert "the NaN in v[10:16] reaches" in result.findings[0].message
    assert "altered" not in [finding.kind for finding in result.findings]


def test_one_number_is_not_explained_by_chance():
    for seed in range(8):
        x = (3 + normal(64, 16, seed=seed)).astype(BF16)
        result = check_kernel(in_float32(lambda x: x.mean() * 1.05), in_float32(np.mean), [x])
        assert not result.ok and "altered" not in [finding.kind for finding in result.findings]


def test_a_range_is_named_only_if_the_rest_matters():
    x = normal(8, 64)
    result = check_kernel(lambda x: x[:, ::4].sum(1), lambda x: x.sum(1), [x])
    assert "among other parts" in result.findings[0].message
    result = check_kernel(lambda x: x[:, 8:56].sum(1), lambda x: x.sum(1), [x])
    assert "it ignores x[:, 0:8] and x[:, 56:64]. With those set to 0" in result.findings[0].message
