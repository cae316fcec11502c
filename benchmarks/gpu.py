"""Printing, summarising and comparing on a GPU, beside torch. It needs CUDA."""

import torch

import tensorprint as tp
from benchmarks.timing import failing, report, seconds


def main() -> None:
    if not torch.cuda.is_available():
        print("No GPU.")
        return
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    for dtype in (torch.float32, torch.bfloat16):
        for rows in (256, 4096, 65536):
            measure(torch.randn(rows, 4096, device="cuda", dtype=dtype))


def measure(expected):
    near, wrong = expected * (1 + 2e-7), expected.clone()
    wrong[:, -4:] = 0
    name = f"{expected.dtype}, {expected.numel():,}".removeprefix("torch.")
    report(
        f"print, {name}",
        seconds(lambda: tp.format_tensor(expected)),
        torch=seconds(lambda: str(expected)),
    )
    report(
        f"summarize, {name}",
        seconds(lambda: tp.summarize(expected)),
        torch=seconds(lambda: [float(f(expected)) for f in STATISTICS]),
    )
    report(
        f"pass, {name}",
        seconds(lambda: tp.assert_close(near, expected)),
        torch=seconds(lambda: torch.testing.assert_close(near, expected)),
    )
    report(
        f"failure, {name}",
        seconds(failing(lambda: tp.assert_close(wrong, expected))),
        torch=seconds(failing(lambda: torch.testing.assert_close(wrong, expected))),
    )


STATISTICS = (
    torch.min,
    torch.max,
    torch.mean,
    torch.std,
    torch.count_nonzero,
    lambda x: x.isnan().sum(),
    lambda x: x.isinf().sum(),
)
