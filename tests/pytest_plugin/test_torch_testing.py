"""Beside torch.testing: the same verdicts, and the plugin's reports on its failures."""

import numpy as np
import pytest
import torch

import tensorprint as tp

pytestmark = pytest.mark.framework

DTYPES = [
    torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.complex64, torch.complex128,
    torch.int32, torch.uint8, torch.bool,
]  # fmt: skip
DEFAULTS = {
    torch.float32: 1.3e-6,
    torch.float16: 1e-3,
    torch.bfloat16: 1.6e-2,
    torch.complex64: 1.3e-6,
}
SPECIALS = [0.0, -0.0, np.nan, np.inf, -np.inf]


def torch_passes(actual, expected, **options):
    try:
        torch.testing.assert_close(actual, expected, **options)
    except AssertionError:
        return False
    return True


@pytest.mark.parametrize("dtype", DTYPES)
def test_it_disagrees_only_where_torch_rounds(dtype, rng):
    verdicts = set()
    for _ in range(250):
        values = rng.standard_normal((2, 3)) * 10.0 ** rng.integers(-6, 3)
        other = values * (1 + rng.standard_normal((2, 3)) * 10.0 ** rng.integers(-9, 0))
        if dtype.is_floating_point and rng.random() < 0.3:
            values[0, 0], other[0, 0] = rng.choice(SPECIALS, 2)
        pair = [torch.from_numpy(x) for x in (other, values)]
        if dtype.is_complex:
            pair = [torch.complex(*x) for x in pair]
        elif not dtype.is_signed:
            pair = [x.abs().round() for x in pair]
        actual, expected = (x.to(dtype) for x in pair)
        options = {"equal_nan": bool(rng.integers(2))}
        if rng.random() < 0.5:
            options |= {"rtol": 10.0 ** rng.integers(-7, 0), "atol": 10.0 ** rng.integers(-7, 0)}
        ours = tp.compare(actual, expected, diagnose=False, **options).ok
        verdicts.add(ours)
        if ours != torch_passes(actual, expected, **options):
            # The documented difference: torch works in the tensors' own dtype, and we in float64.
            wide = torch.complex128 if dtype.is_complex else torch.float64
            options = {"rtol": DEFAULTS[dtype], "atol": 1e-5, **options}
            assert ours == torch_passes(actual.to(wide), expected.to(wide), **options)
    assert verdicts == {True, False}


def test_the_plugin_reports_on_torch_failures(pytester):
    pytester.makepyfile("""
import torch
a = torch.arange(40.0, requires_grad=True).bfloat16(); b = 2 * a
def test_close(): torch.testing.assert_close(a, b)
def test_given(): torch.testing.assert_close({"k": [a, None]}, {"k": [b, None]}, rtol=0.25, atol=0)
def test_allclose(): assert torch.allclose(a, b, atol=0.5)
def test_equal(): assert torch.equal(a, b)
def test_stride(): torch.testing.assert_close(a[::2], a[::2].contiguous(), check_stride=True)
""")
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(failed=5)
    result.stdout.fnmatch_lines([
        "Tensors differ: 39 of 40 * outside rtol=0.016, atol=1e-05", "Likely cause: * times 0.5*",
        "First difference: k[[]0]", "Tensors differ: * outside rtol=0.25, atol=0*",
        "Tensors differ: * outside rtol=1e-05, atol=0.5*", "Tensors differ: * not equal*",
    ])  # fmt: skip
    assert result.stdout.str().count("- tensorprint -") == 4
