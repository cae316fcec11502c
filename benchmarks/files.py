"""`tensorprint diff` on many small tensors and on two 4 GB files, beside the obvious alternatives."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.timing import COMMAND, process_seconds, report

SIDE = 2**15
SMALL_TENSORS = 10_000
# What a user would write in place of the command.
COMPARE_IN_A_LOOP = """
import sys
import numpy as np
if sys.argv[1].endswith(".npz"):
    load = np.load
else:
    from safetensors.numpy import load_file as load
actual, expected = map(load, sys.argv[1:])
for name in expected:
    np.testing.assert_allclose(actual[name], expected[name], rtol=1.3e-6, atol=1e-5)
"""
READ = """
import sys
buffer = bytearray(2**22)
for path in sys.argv[1:]:
    with open(path, "rb", buffering=0) as file:
        while file.readinto(buffer):
            pass
"""
# A small launcher of its own, because a child's peak starts from its parent's size.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def write_square(path: Path, side: int, factor: float = 1) -> None:
    rows = np.random.default_rng(0).standard_normal((256, side), np.float32) * np.float32(factor)
    with path.open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (side, side)}
        np.lib.format.write_array_header_1_0(file, header)
        for _ in range(side // len(rows)):
            rows.tofile(file)
        os.fsync(file.fileno())


def run(command: list[str], evict: list[Path]) -> tuple[float, float]:
    """Return a command's seconds and peak resident MB, after evicting some files from the cache."""
    for path in evict:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start = time.perf_counter()
    kilobytes = subprocess.check_output([sys.executable, "-c", MEASURE, *command])
    return time.perf_counter() - start, int(kilobytes) / 1000


def time_small_tensors() -> None:
    """Report the time of the whole command, with its start-up, divided by the number of tensors."""
    from safetensors.numpy import save_file

    values = np.random.default_rng(0).standard_normal((SMALL_TENSORS, 8, 8), np.float32)
    tensors = {f"layers.{number}.weight": tensor for number, tensor in enumerate(values)}
    with tempfile.TemporaryDirectory() as folder:
        for suffix in ("safetensors", "npz"):
            paths = [f"{folder}/{side}.{suffix}" for side in ("actual", "expected")]
            for path in paths:
                if suffix == "npz":
                    np.savez(path, **tensors)
                else:
                    save_file(tensors, path)
            loop = [sys.executable, "-c", COMPARE_IN_A_LOOP, *paths]
            ours, peer = process_seconds([*COMMAND, "diff", *paths], loop, repeat=3)
            case = f"diff, each of {SMALL_TENSORS:,} equal, {suffix}"
            report(case, ours / SMALL_TENSORS, assert_allclose=peer / SMALL_TENSORS)


def time_large_files() -> None:
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, "actual.npy"), Path(folder, "expected.npy")]
        write_square(paths[1], SIDE)
        for case, factor in (("equal", 1), ("close", 1 + 2e-7), ("all wrong", 2)):
            write_square(paths[0], SIDE, factor)
            for cache, evict in (("from disk", paths), ("again", [])):
                reading, _ = run([sys.executable, "-c", READ, *map(str, paths)], evict)
                ours, resident = run([*COMMAND, "diff", *map(str, paths)], evict)
                report(f"diff, {case}, {cache} ({resident:.0f} MB resident)", ours, reading=reading)


def main() -> None:
    time_small_tensors()
    time_large_files()
