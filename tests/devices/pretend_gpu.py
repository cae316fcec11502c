"""A real torch device, "pretend", for machines with no GPU. It needs g++, and builds once.

Its tensors refuse `.numpy()` and mixing with CPU tensors, as CUDA's do. It computes with the CPU's
kernels, so it says nothing of speed or of what CUDA lacks. It counts what sets the cost on a GPU:

    x = torch.randn(4096, 4096).to(pretend_gpu.DEVICE)
    with pretend_gpu.traffic() as seen:
        tp.summarize(x)
    seen["host_bytes"], seen["host_waits"]  # copied to the host, and in how many round trips
    seen["launches"], seen["peak_bytes"]  # operations, and the most that they held on the device
"""

import contextlib
import ctypes
import hashlib
import os
import subprocess
import tempfile
import types
from pathlib import Path

import torch

DEVICE = "pretend:0"


def _build():
    source, home = Path(__file__).with_suffix(".cpp"), Path(torch.__file__).parent
    key = hashlib.sha256(source.read_bytes() + torch.__version__.encode()).hexdigest()[:12]
    built = Path(tempfile.gettempdir(), f"pretend_gpu_{key}.so")
    if not built.exists():
        partial = built.with_suffix(f".{os.getpid()}.partial")
        flags = [f"-I{home}/include", f"-L{home}/lib", "-lc10", "-ltorch_cpu"]
        command = ["g++", "-std=c++20", "-shared", "-fPIC", "-w", source, "-o", partial, *flags]
        subprocess.run(command, check=True)
        partial.rename(built)
    return ctypes.CDLL(str(built))


_library = _build()
_module = types.ModuleType("pretend")
vars(_module).update(
    is_available=lambda: True,
    device_count=lambda: 1,
    current_device=lambda: 0,
    _is_in_bad_fork=lambda: False,
    manual_seed_all=lambda seed: None,
)
torch.utils.rename_privateuse1_backend("pretend")
torch._register_device_module("pretend", _module)


@contextlib.contextmanager
def traffic():
    def counter(name):
        return ctypes.c_int64.in_dll(_library, name)

    counter("peak_bytes").value = counter("held_bytes").value
    names = "host_bytes", "host_waits", "launches", "peak_bytes"
    before, seen = {name: counter(name).value for name in names}, {}
    try:
        yield seen
    finally:
        seen.update({name: counter(name).value - before[name] for name in names})
