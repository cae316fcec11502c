"""A pass over whole tensors in bounded memory: a job for each region, and results that merge."""

from __future__ import annotations

import functools
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from typing import Any

import numpy as np

from tensorprint import nditer
from tensorprint.dtypes import Array, widen
from tensorprint.nditer import Region, Shape
from tensorprint.scratch import scratch
from tensorprint.sources import devices
from tensorprint.sources.base import (
    ArraySource,
    Device,
    Job,
    Merge,
    Partial,
    Reduction,
    Source,
    split_mask,
)
from tensorprint.sources.float_mode import in_standard_mode

TASK_SIZE = 2**20  # 4-byte elements read at a time
BLOCK_SIZE = 2**18  # elements worked on at a time: smaller ones leave threads fighting for the GIL
_MAX_THREADS = 2  # Each has up to 30 MB of buffers, and a pass is to stay under 64 MB.
_MERGE_EVERY = 8

# Told the number of elements after each task.
progress: ContextVar[Callable[[int], object] | None] = ContextVar(
    "tensorprint_progress", default=None
)


def run(
    sources: Sequence[Source],
    job: Job[Partial],
    merge: Merge[Partial],
    *,
    regions: Iterable[Region] | None = None,
    until: Callable[[Partial], bool] | None = None,
) -> Partial:
    """Merge `job(region, arrays)` over sources of one shape, in a loop, on threads or on workers.

    The order of the regions is not fixed. The pass may end once a result satisfies `until`.
    """
    for source in sources:
        if (result := source.run_remotely(sources, job, merge)) is not None:
            return result
    if regions is not None or sources[0].size <= TASK_SIZE or not any(s.read_unit for s in sources):
        return _run_here(sources, job, merge, regions, until)
    from tensorprint.sources import spool

    with ExitStack() as copies:
        block = _task_shape(sources)
        suited = [
            copies.enter_context(spool.spooled(s, TASK_SIZE))
            if spool.is_cut_across(s, block)
            else s
            for s in sources
        ]
        return _run_here(suited, job, merge, None, until)


def _run_here(
    sources: Sequence[Source],
    job: Job[Partial],
    merge: Merge[Partial],
    regions: Iterable[Region] | None,
    until: Callable[[Partial], bool] | None,
) -> Partial:
    pending = iter(task_regions(sources) if regions is None else regions)
    lock, ended, report = threading.Lock(), threading.Event(), progress.get()

    def work() -> Partial:
        partials: list[Partial] = []
        try:
            while not ended.is_set():
                with lock:
                    region = next(pending, None)
                if region is None:
                    break
                with np.errstate(all="ignore"):
                    partials.append(job(region, [source.read(region) for source in sources]))
                if report is not None:
                    report(math.prod(nditer.region_shape(region)))
                if until is not None and until(partials[-1]):
                    break
                if len(partials) == _MERGE_EVERY:
                    partials = [merge(partials)]
        finally:
            ended.set()
            if sources[0].size > TASK_SIZE:  # Kept after a short pass, for the next of many.
                scratch.release()
        return partials[0] if len(partials) == 1 else merge(partials)

    count = _thread_count(sources)
    # On each thread, since each has a mode of its own.
    guarded = functools.partial(in_standard_mode, work)
    return guarded() if count == 1 else in_standard_mode(merge, _on_threads(guarded, count))


def _on_threads(work: Callable[[], Partial], count: int) -> list[Partial]:
    """Plain threads: a pool refuses work once the main thread has ended."""
    results: list[Partial] = []
    errors: list[BaseException] = []

    def helped() -> None:
        try:
            results.append(work())
        except BaseException as error:
            errors.append(error)

    helpers = []
    with suppress(RuntimeError):  # At exit no thread starts, and this one does it all.
        for _ in range(count - 1):
            helper = threading.Thread(target=helped, name="tensorprint")
            helper.start()
            helpers.append(helper)
    helped()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]
    return results


def task_regions(sources: Sequence[Source]) -> Iterator[Region]:
    """Regions that cover the sources and suit the way that each is stored."""
    return nditer.blocks(sources[0].shape, _task_shape(sources), sources[0].order)


def _task_shape(sources: Sequence[Source]) -> Shape:
    # Only arrays get longer tasks for a narrow type: others may be unpacked through wide buffers.
    widths = [max(s.dtype.itemsize, 1 if isinstance(s, ArraySource) else 4) for s in sources]
    limit = TASK_SIZE * 4 // max(widths)
    chunks = next((source.chunks for source in sources if source.chunks), None)
    return nditer.block_shape(sources[0].shape, limit, [source.order for source in sources], chunks)


def _thread_count(sources: Sequence[Source]) -> int:
    if sources[0].size <= TASK_SIZE or not all(source.thread_safe for source in sources):
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(
        cores or 1, _MAX_THREADS, int(asked) if asked.isdecimal() and int(asked) else _MAX_THREADS
    )


def reduced(
    sources: Sequence[Source],
    reduction: Reduction,
    gather: Callable[[Region, Sequence[Array]], Partial],
    merge: Merge[Partial],
    *,
    until: Callable[[Partial], bool] | None = None,
) -> Partial:
    """A pass whose heavy part, `reduction`, is written for any array library and gives small arrays.

    It gets widened values, with masked ones as 0. `gather` gets its results, on the host.
    """
    on_host = functools.partial(_reduced_here, reduction, gather, merge)
    if (device := devices.device_for(sources)) is None:
        return run(sources, on_host, merge, until=until)

    def there(region: Region, blocks: list[devices.DeviceBlock]) -> Sequence[Any]:
        return reduction(device.xp, region, [block.widened() for block in blocks])

    return on_device(device, sources, there, gather, on_host, merge, until=until)


def on_device(
    device: Device,
    sources: Sequence[Source],
    reduction: Callable[[Region, list[devices.DeviceBlock]], Sequence[Any]],
    gather: Callable[[Region, Sequence[Array]], Partial | None],
    job: Job[Partial],
    merge: Merge[Partial],
    *,
    until: Callable[[Partial], bool] | None = None,
) -> Partial:
    """Run `reduction` on each block on a device, and `gather` on what it returns, on the host.

    A block that the device cannot hold exactly, or for which `gather` returns None, is fetched and
    given to `job`.
    """
    regions = devices.regions_of(sources)
    results = devices.reduce_blocks(device, sources, regions, reduction)
    partials, undecided = [], []
    for region, fetched in zip(regions, results, strict=True):
        partial = None if fetched is None else gather(region, fetched)
        if partial is None:
            undecided.append(region)
        else:
            partials.append(partial)
    if undecided and not (until and any(map(until, partials))):
        partials.append(run_on_fetched(sources, undecided, job, merge, until))
    return merge(partials)


def run_on_fetched(
    sources: Sequence[Source],
    regions: Sequence[Region],
    job: Job[Partial],
    merge: Merge[Partial],
    until: Callable[[Partial], bool] | None = None,
) -> Partial:
    """Fetch some blocks from a device, a part at a time, and run a job over them on the host."""
    # Half a task, since the elements may have 8 bytes.
    tasks = [task for region in regions for task in nditer.within(region, TASK_SIZE // 2)]
    return _run_here(sources, job, merge, tasks, until)


def _reduced_here(
    reduction: Reduction,
    gather: Callable[[Region, Sequence[Array]], Partial],
    merge: Merge[Partial],
    task: Region,
    arrays: Sequence[Array],
) -> Partial:
    parts, shape = [], arrays[0].shape
    block = nditer.block_shape(shape, 2 * BLOCK_SIZE, [nditer.memory_order(arrays[0].strides)])
    for part in nditer.blocks(shape, block):
        filled = []
        for name, array in zip(("actual", "expected"), arrays, strict=False):
            data, mask = split_mask(nditer.part_of(array, part))
            wide = widen(data, name)
            filled.append(wide if mask is None else np.where(mask, wide.dtype.type(0), wide))
        region = tuple(
            slice(t.start + p.start, t.start + p.stop) for t, p in zip(task, part, strict=True)
        )
        parts.append(gather(region, reduction(np, region, filled)))
    return merge(parts)
