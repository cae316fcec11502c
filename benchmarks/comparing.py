"""Passing and failing assertions, beside np.testing and torch.testing."""

import ml_dtypes
import numpy as np
import torch

import tensorprint as tp
from benchmarks.timing import Work, extra_megabytes, failing, report, seconds

SHAPE = (2**13, 2**13)


def as_torch(array: np.ndarray) -> torch.Tensor:
    codes = torch.from_numpy(array.view(f"i{array.itemsize}"))
    return codes.view(getattr(torch, array.dtype.name))


def assertions(
    actual: np.ndarray, expected: np.ndarray, rtol: float, atol: float
) -> dict[str, Work]:
    left, right = as_torch(actual), as_torch(expected)
    return {
        "numpy": lambda: np.testing.assert_allclose(actual, expected, rtol, atol),
        "torch": lambda: torch.testing.assert_close(left, right, rtol=rtol, atol=atol),
    }


def passes(case: str, actual: np.ndarray, expected: np.ndarray, rtol: float, atol: float) -> None:
    peers = {name: seconds(work) for name, work in assertions(actual, expected, rtol, atol).items()}
    words = [side.ravel("K").view(np.uint32) for side in (actual, expected)]
    ours = seconds(lambda: tp.assert_close(actual, expected, rtol=rtol, atol=atol))
    report(
        f"pass, {case}", ours, **peers, bare_read=seconds(lambda: [side.max() for side in words])
    )


def fails(case: str, actual: np.ndarray, expected: np.ndarray, rtol: float, atol: float) -> None:
    peers = {
        name: seconds(failing(work))
        for name, work in assertions(actual, expected, rtol, atol).items()
    }
    for diagnose in (False, True):
        work = failing(
            lambda on=diagnose: tp.assert_close(actual, expected, rtol=rtol, atol=atol, diagnose=on)
        )
        report(f"fail, {case}{', diagnosed' * diagnose}", seconds(work), **peers)
    print(f"  extra memory: {extra_megabytes(work):.1f} MB")


def with_zero_tail(array: np.ndarray) -> np.ndarray:
    damaged = array.copy("K")
    damaged[..., -4:] = 0
    return damaged


def main() -> None:
    rng = np.random.default_rng(0)
    expected = rng.standard_normal(SHAPE, np.float32)
    actual = expected * (1 + 2e-7 * rng.standard_normal(SHAPE, np.float32))
    passes("float32", actual, expected, 1.3e-6, 1e-5)
    passes("float32, by rtol alone", actual, expected, 1e-5, 0)
    passes("float32, both transposed", actual.T, expected.T, 1.3e-6, 1e-5)
    passes("float32, one transposed", np.asfortranarray(actual), expected, 1.3e-6, 1e-5)
    passes("16 elements", actual[0, :16], expected[0, :16], 1.3e-6, 1e-5)
    passes("1000 elements", actual[0, :1000], expected[0, :1000], 1.3e-6, 1e-5)
    fails("float32 tail", with_zero_tail(actual), expected, 1.3e-6, 1e-5)
    fails("float32 all", actual[::-1, ::-1].copy() + expected, expected, 1.3e-6, 1e-5)
    fails("transposed tail", with_zero_tail(actual.T), expected.T, 1.3e-6, 1e-5)
    fails("16 elements", with_zero_tail(actual[0, :16]), expected[0, :16], 1.3e-6, 1e-5)
    narrow = [side.astype(ml_dtypes.bfloat16) for side in (expected * np.float32(1.002), expected)]
    passes("bfloat16", *narrow, 1.6e-2, 1e-5)
    fails("bfloat16 tail", with_zero_tail(narrow[0]), narrow[1], 1.6e-2, 1e-5)
    fp8 = expected.astype(ml_dtypes.float8_e4m3fn)
    passes("fp8, exact", fp8.copy(), fp8, 0, 0)
    fails("fp8 tail", with_zero_tail(fp8), fp8, 0, 0)
