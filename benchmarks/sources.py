"""Showing from a large file, and summaries beside lovely-numpy and lovely-tensors."""

import functools
import io
import tempfile
from pathlib import Path

import lovely_numpy
import lovely_tensors
import numpy as np
import torch

import tensorprint as tp
from benchmarks.files import write_square
from benchmarks.timing import COMMAND, extra_megabytes, process_seconds, report, seconds


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        large, small = Path(folder, "large.npy"), Path(folder, "small.npy")
        write_square(large, 2**15)
        write_square(small, 2**10)
        times = process_seconds(*([*COMMAND, "show", str(path)] for path in (large, small)))
        report("show from a 4 GB file, the command", times[0], from_4_MB=times[1])
        times = [
            seconds(lambda path=path: tp.format_tensor(tp.load(path))) for path in (large, small)
        ]
        report("show from a 4 GB file, in Python", times[0], from_4_MB=times[1])
    values = np.random.default_rng(0).standard_normal((2**13, 2**13), np.float32)
    report(
        "summary of 2^26 float32",
        seconds(lambda: tp.format_summary(values)),
        lovely_numpy=seconds(lambda: str(lovely_numpy.lo(values))),
        lovely_tensors=seconds(lambda: str(lovely_tensors.lovely(torch.from_numpy(values)))),
    )
    sink = io.StringIO()
    with_nan, masked = values.copy(), np.tril(values)
    with_nan[4000, 17] = np.nan
    for name, tensor in (("plain", values), ("with a NaN", with_nan), ("triangular", masked)):
        show = functools.partial(tp.show, tensor, file=sink, color=True)
        report(
            f"show of 2^26 float32, {name}",
            seconds(show),
            summarize=seconds(functools.partial(tp.summarize, tensor)),
        )
        print(f"  extra memory: {extra_megabytes(show):.1f} MB")
    small = torch.randn(64, 64)
    report(
        "show of 64 x 64",
        seconds(lambda: tp.show(small, file=sink), 25),
        torch_repr=seconds(small.__repr__, 25),
    )
    for name, view in (("contiguous", values), ("transposed, every other row", values.T[::2])):
        print(
            f"  extra memory, {name}: {extra_megabytes(lambda view=view: tp.summarize(view)):.1f} MB"
        )
