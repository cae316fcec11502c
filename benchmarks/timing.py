"""Timing and reporting that the benchmarks share."""

import contextlib
import subprocess
import sys
import time
import timeit
import tracemalloc
from collections.abc import Callable

Work = Callable[[], object]
COMMAND = [sys.executable, "-m", "tensorprint"]


def seconds(work: Work, repeat: int = 5) -> float:
    """The best of several runs. Quick work is run in batches of about 20 ms."""
    once = timeit.timeit(work, number=1)
    if once > 0.5:
        return min(once, timeit.timeit(work, number=1))
    number = max(1, int(0.02 / once))
    return min(timeit.repeat(work, number=number, repeat=repeat)) / number


def process_seconds(*commands: list[str], repeat: int = 15) -> list[float]:
    """The best time of each command, run in turn so that they meet the same load."""
    best = [float("inf")] * len(commands)
    for _ in range(repeat):
        for nth, command in enumerate(commands):
            start = time.perf_counter()
            subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
            best[nth] = min(best[nth], time.perf_counter() - start)
    return best


def extra_megabytes(work: Work) -> float:
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def failing(work: Work) -> Work:
    """`work`, which must raise AssertionError, with the message built."""

    def run() -> object:
        with contextlib.suppress(AssertionError):
            work()
            raise RuntimeError("the comparison was meant to fail")
        return None

    return run


def _time(time: float) -> str:
    return f"{time:.3g} s" if time >= 1 else f"{time * 1e3:.3g} ms"


def report(case: str, ours: float, **peers: float) -> None:
    """Each ratio is the peer's time over ours: above 1, we are faster."""
    ratios = ", ".join(f"{name} {_time(peer)} ({peer / ours:.3g}x)" for name, peer in peers.items())
    print(f"{case:<46}{_time(ours):>10}   {ratios}", flush=True)
