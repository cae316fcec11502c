"""Assertions, summaries and `diff`, beside np.testing, torch.testing and lovely-numpy.

A failing assertion is timed with its cause and its text. A *bare read* is NumPy's `max` over both
arrays on one thread, which is about as fast as memory can deliver them.
"""

import contextlib
import io
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import torch
from lovely_numpy import lovely
from safetensors.numpy import save_file

import tensorprint as tp
from benchmarks.timing import Work, extra_megabytes, failing, report, seconds
from tensorprint.cli.main import main as run_command

LARGE = (2**12, 2**13)  # 2^25 elements
FLOAT32, BFLOAT16, EXACT = (1.3e-6, 1e-5), (1.6e-2, 1e-5), (0, 0)  # (rtol, atol)
SMALL_TENSORS = 10_000

Tolerances = tuple[float, float]


def as_torch(array: np.ndarray) -> torch.Tensor:
    codes = torch.from_numpy(array.view(f"i{array.itemsize}"))
    return codes.view(getattr(torch, array.dtype.name))


def assertions(actual: np.ndarray, expected: np.ndarray, tolerances: Tolerances) -> dict[str, Work]:
    rtol, atol = tolerances
    left, right = as_torch(actual), as_torch(expected)
    return {
        "ours": lambda: tp.assert_close(actual, expected, rtol=rtol, atol=atol),
        "numpy": lambda: np.testing.assert_allclose(actual, expected, rtol, atol),
        "torch": lambda: torch.testing.assert_close(left, right, rtol=rtol, atol=atol),
    }


def time_pass(case: str, actual: np.ndarray, expected: np.ndarray, tolerances: Tolerances) -> None:
    times = {name: seconds(work) for name, work in assertions(actual, expected, tolerances).items()}
    ours = times.pop("ours")
    report(f"pass, {case}", ours, **times)
    if actual.size >= np.prod(LARGE):
        words = [side.ravel("K").view(np.uint32) for side in (actual, expected)]
        print(f"  bare reads: {ours / seconds(lambda: [side.max() for side in words]):.2f}")


def time_failure(
    case: str, actual: np.ndarray, expected: np.ndarray, tolerances: Tolerances
) -> None:
    works = {name: failing(work) for name, work in assertions(actual, expected, tolerances).items()}
    works["ours"]()  # The first failure imports the detectors.
    times = {name: seconds(work) for name, work in works.items()}
    ours = times.pop("ours")
    report(f"fail, {case}", ours, **times)
    if actual.size >= np.prod(LARGE):
        print(f"  extra memory: {extra_megabytes(works['ours']):.1f} MB")
    else:
        print(f"  our time over NumPy's: {ours / times['numpy']:.2f}")


def time_summary(case: str, array: np.ndarray) -> None:
    ours = seconds(lambda: tp.format_summary(array))
    report(f"summary, {case}", ours, lovely_numpy=seconds(lambda: str(lovely(array))))


def time_diff_of_small_tensors(rng: np.random.Generator) -> None:
    tensors = {
        f"layers.{number}.weight": rng.standard_normal((8, 8), np.float32)
        for number in range(SMALL_TENSORS)
    }
    with tempfile.TemporaryDirectory() as folder:
        paths = [str(Path(folder, f"{side}.safetensors")) for side in ("actual", "expected")]
        for path in paths:
            save_file(tensors, path)

        def diff() -> None:
            with contextlib.redirect_stdout(io.StringIO()):
                assert run_command(["diff", *paths]) == 0

        report(f"diff of {SMALL_TENSORS:,} equal tensors, each", seconds(diff) / SMALL_TENSORS)


def with_zero_tail(array: np.ndarray) -> np.ndarray:
    damaged = array.copy("K")
    damaged[..., -4:] = 0
    return damaged


def main() -> None:
    with contextlib.suppress(SystemExit):
        run_command(["--version"])
    rng = np.random.default_rng(0)
    expected, unrelated = (rng.standard_normal(LARGE, np.float32) for _ in range(2))
    close = expected * (1 + 2e-7 * unrelated)

    time_failure("float32, a tail", with_zero_tail(close), expected, FLOAT32)
    time_failure("float32, all wrong", unrelated, expected, FLOAT32)
    time_failure("float32 transposed, a tail", with_zero_tail(close.T), expected.T, FLOAT32)
    for name, dtype, tolerances in (
        ("bfloat16", ml_dtypes.bfloat16, BFLOAT16),
        ("fp8", ml_dtypes.float8_e4m3fn, EXACT),
    ):
        narrow = expected.astype(dtype)
        time_failure(f"{name}, a tail", with_zero_tail(narrow), narrow, tolerances)
        time_failure(f"{name}, all wrong", unrelated.astype(dtype), narrow, tolerances)
    square, noise = expected[:1024, :1024].copy(), unrelated[:1024, :1024] * np.float32(1e-4)
    time_failure("1024 x 1024 with noise", square + noise, square, FLOAT32)
    time_failure("16 elements", with_zero_tail(close[0, :16]), expected[0, :16], FLOAT32)

    time_pass("float32", close, expected, FLOAT32)
    time_pass("float32, both transposed", close.T, expected.T, FLOAT32)
    time_pass("float32, one side transposed", np.asfortranarray(close), expected, FLOAT32)
    rounded = [side.astype(ml_dtypes.bfloat16) for side in (expected * np.float32(1.002), expected)]
    time_pass("bfloat16", *rounded, BFLOAT16)
    time_pass("fp8, exact", narrow.copy(), narrow, EXACT)
    time_pass("16 elements", close[0, :16], expected[0, :16], FLOAT32)
    time_pass("1000 elements", close[0, :1000], expected[0, :1000], FLOAT32)

    time_summary("2^25 float32", expected)
    time_summary("1024 x 1024 float32", square)
    time_diff_of_small_tensors(rng)
