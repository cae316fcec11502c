"""Printing, beside NumPy and lovely-tensors."""

import io
import sys

import lovely_tensors
import numpy as np
import torch

import tensorprint as tp
from benchmarks.timing import process_seconds, report, seconds


def time_show() -> None:
    hidden = torch.randn(64, 768, generator=torch.Generator().manual_seed(0))
    exploded = hidden.clone()
    exploded[17, 500] = 3e4
    masked = hidden + torch.full_like(hidden, -1e9).triu(1)
    cases = {"": hidden, ", one outlier": exploded, ", masked": masked}
    for case, tensor in cases.items():
        report(
            f"show of 64 x 768{case}",
            seconds(lambda tensor=tensor: tp.show(tensor, file=io.StringIO())),
            lovely_tensors=seconds(lambda tensor=tensor: str(lovely_tensors.lovely(tensor))),
        )


def main() -> None:
    time_show()
    rng = np.random.default_rng(0)
    table = rng.standard_normal((1000, 1000), np.float32)
    report(
        "all of 1000 x 1000 float32",
        seconds(lambda: tp.format_tensor(table, tp.TensorPrintConfig.unlimited())),
        array2string=seconds(lambda: np.array2string(table, threshold=sys.maxsize, precision=3)),
        savetxt=seconds(lambda: np.savetxt(io.StringIO(), table, "%.3f")),
    )
    cube = rng.standard_normal((64, 256, 256), np.float32)
    huge = np.broadcast_to(rng.standard_normal(10**4, np.float32), (10**4,) * 3)
    for case, tensor in (
        ("cut view of 64 x 256 x 256", cube),
        ("cut view of 10^12 elements", huge),
    ):
        report(  # Both show 1000 cells.
            case,
            seconds(lambda tensor=tensor: tp.format_tensor(tensor, slice_limit=10)),
            array2string=seconds(
                lambda tensor=tensor: np.array2string(tensor, edgeitems=5, precision=3)
            ),
        )
    ours, bare = process_seconds(
        [sys.executable, "-c", "import numpy, tensorprint; tensorprint.print_tensor(numpy.eye(3))"],
        [sys.executable, "-c", "import numpy, ml_dtypes"],
    )
    report("start, import and print", ours, importing_numpy_and_ml_dtypes=bare)
