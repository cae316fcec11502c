"""`tensorprint diff` on two 4 GB files, beside reading them."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.timing import COMMAND, report

SIDE = 2**15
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
    """Seconds, and peak resident MB."""
    for path in evict:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start = time.perf_counter()
    kilobytes = subprocess.check_output([sys.executable, "-c", MEASURE, *command])
    return time.perf_counter() - start, int(kilobytes) / 1000


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, "actual.npy"), Path(folder, "expected.npy")]
        write_square(paths[1], SIDE)
        for case, factor in (("equal", 1), ("close", 1 + 2e-7), ("all wrong", 2)):
            write_square(paths[0], SIDE, factor)
            for cache, evict in (("from disk", paths), ("again", [])):
                reading, _ = run([sys.executable, "-c", READ, *map(str, paths)], evict)
                ours, resident = run([*COMMAND, "diff", *map(str, paths)], evict)
                report(f"diff, {case}, {cache} ({resident:.0f} MB resident)", ours, reading=reading)
