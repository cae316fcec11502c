"""A pass over whole tensors in bounded memory: a job runs on each region, and the results merge.

A *task* is one region that is read and given to the job. A job may split it into smaller blocks.
"""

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

TASK_SIZE = 2**20  # 4-byte elements that are read at a time
BLOCK_SIZE = 2**18  # elements that NumPy works on at a time; with fewer, threads fight for the GIL
_MAX_THREADS = 2  # Each has up to 30 MB of buffers, and a pass is to stay under 64 MB.
_LONG_TASK_FACTOR = 4  # A comparison holds up to 4 bytes for each element of a task.
_MERGE_EVERY = 8  # results, so that few are held and yet merging is not done after every task

# A function that is called with the number of elements of each finished task.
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
    long_tasks: bool = False,
) -> Partial:
    """Merge `job(region, arrays)` over sources of one shape, in a loop, on threads or on workers.

    The order of the regions is not fixed. The pass may end once a result satisfies `until`.
    A job whose memory does not grow with its task asks for `long_tasks`, which save overhead.
    """
    for source in sources:
        if (result := source.run_remotely(sources, job, merge)) is not None:
            return result
    if regions is not None:
        return _run_tasks(sources, job, merge, regions, until)
    size = sources[0].size
    if 0 < size <= TASK_SIZE // 2:  # It is one task, even with 8-byte elements.
        region = nditer.full_region(sources[0].shape)
        only_result: Partial = in_standard_mode(_run_task, sources, job, region)
        return only_result
    if size <= TASK_SIZE or not any(source.read_unit for source in sources):
        return _run_tasks(sources, job, merge, task_regions(sources, long_tasks), until)
    from tensorprint.sources import spool

    # A source whose chunks would each be read by many tasks is first copied to a temporary file.
    with ExitStack() as copies:
        task_shape, readable = _task_shape(sources), []
        for source in sources:
            if spool.crosses_chunks(source, task_shape):
                source = copies.enter_context(spool.copy_to_disk(source, TASK_SIZE))
            readable.append(source)
        return _run_tasks(readable, job, merge, task_regions(readable), until)


def task_regions(sources: Sequence[Source], long_tasks: bool = False) -> Iterator[Region]:
    """Yield regions that cover the sources, and suit the way that each is stored."""
    return nditer.blocks(sources[0].shape, _task_shape(sources, long_tasks), sources[0].order)


def _task_shape(sources: Sequence[Source], long_tasks: bool = False) -> Shape:
    # Only arrays get longer tasks for a narrow type: others may be unpacked through wide buffers.
    widths = [max(s.dtype.itemsize, 1 if isinstance(s, ArraySource) else 4) for s in sources]
    limit = TASK_SIZE * 4 // max(widths)
    if long_tasks and all(map(_is_read_without_copy, sources)):
        half_a_share = sources[0].size // (2 * _MAX_THREADS)  # so that the threads end together
        limit = max(limit, min(half_a_share, _LONG_TASK_FACTOR * TASK_SIZE))
    chunks = next((source.chunks for source in sources if source.chunks), None)
    return nditer.block_shape(sources[0].shape, limit, [source.order for source in sources], chunks)


def _is_read_without_copy(source: Source) -> bool:
    return isinstance(source, ArraySource) and source.mask is None and source.array.dtype.isnative


def _run_task(sources: Sequence[Source], job: Job[Partial], region: Region) -> Partial:
    with np.errstate(all="ignore"):
        result = job(region, [source.read(region) for source in sources])
    if (report := progress.get()) is not None:
        report(math.prod(nditer.region_shape(region)))
    return result


def _run_tasks(
    sources: Sequence[Source],
    job: Job[Partial],
    merge: Merge[Partial],
    regions: Iterable[Region],
    until: Callable[[Partial], bool] | None,
) -> Partial:
    """Run the tasks in this process. Each thread takes the next region when it is free."""
    pending, lock, has_ended = iter(regions), threading.Lock(), threading.Event()
    report = progress.get()

    def work() -> Partial:
        progress.set(report)  # A new thread does not inherit it.
        results: list[Partial] = []
        try:
            while not has_ended.is_set():
                with lock:
                    region = next(pending, None)
                if region is None:
                    break
                results.append(_run_task(sources, job, region))
                if until is not None and until(results[-1]):
                    break
                if len(results) == _MERGE_EVERY:
                    results = [merge(results)]
        finally:
            has_ended.set()
            # After a short pass the buffers are kept, since many more such passes may follow.
            if sources[0].size > TASK_SIZE:
                scratch.release()
        return results[0] if len(results) == 1 else merge(results)

    # Each thread has a floating-point mode of its own.
    work_in_standard_mode = functools.partial(in_standard_mode, work)
    count = _count_threads(sources)
    if count == 1:
        return work_in_standard_mode()
    return in_standard_mode(merge, _run_on_threads(work_in_standard_mode, count))


def _count_threads(sources: Sequence[Source]) -> int:
    if sources[0].size <= TASK_SIZE or not all(source.thread_safe for source in sources):
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    count = min(cores or 1, _MAX_THREADS)
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(count, int(limit)) if limit.isdecimal() and int(limit) else count


def _run_on_threads(work: Callable[[], Partial], count: int) -> list[Partial]:
    """Call `work` on this thread and on `count - 1` others, and return what each call returns.

    These are plain threads, since a pool refuses work once the main thread has ended.
    """
    results: list[Partial] = []
    errors: list[BaseException] = []

    def work_and_record() -> None:
        try:
            results.append(work())
        except BaseException as error:
            errors.append(error)

    threads = []
    with suppress(RuntimeError):  # At exit no thread starts, and this one does all the work.
        for _ in range(count - 1):
            thread = threading.Thread(target=work_and_record, name="tensorprint")
            thread.start()
            threads.append(thread)
    work_and_record()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
    return results


def run_reduction(
    sources: Sequence[Source],
    reduction: Reduction,
    gather: Callable[[Region, Sequence[Array]], Partial],
    merge: Merge[Partial],
    *,
    until: Callable[[Partial], bool] | None = None,
) -> Partial:
    """Run a pass whose heavy part is written against the array API, on a device or on the host.

    `reduction(xp, region, blocks)` gets widened values, with masked ones as 0, and returns a few
    small arrays. `gather(region, arrays)` turns those into a result, on the host.
    """
    job = functools.partial(_reduce_on_host, reduction, gather, merge)
    if (device := devices.device_for(sources)) is None:
        return run(sources, job, merge, until=until)

    def reduce_widened(region: Region, blocks: list[devices.DeviceBlock]) -> Sequence[Any]:
        return reduction(device.xp, region, [block.widened() for block in blocks])

    return run_on_device(device, sources, reduce_widened, gather, job, merge, until=until)


def run_on_device(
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
    tasks = [task for region in regions for task in nditer.split_region(region, TASK_SIZE // 2)]
    return _run_tasks(sources, job, merge, tasks, until)


def _reduce_on_host(
    reduction: Reduction,
    gather: Callable[[Region, Sequence[Array]], Partial],
    merge: Merge[Partial],
    task: Region,
    arrays: Sequence[Array],
) -> Partial:
    results, shape = [], arrays[0].shape
    order = nditer.memory_order(arrays[0].strides)
    for part in nditer.blocks(shape, nditer.block_shape(shape, 2 * BLOCK_SIZE, [order])):
        blocks = []
        for buffer_name, array in zip(("actual", "expected"), arrays, strict=False):
            data, mask = split_mask(nditer.view_region(array, part))
            wide = widen(data, buffer_name)
            blocks.append(wide if mask is None else np.where(mask, wide.dtype.type(0), wide))
        region = tuple(
            slice(outer.start + inner.start, outer.start + inner.stop)
            for outer, inner in zip(task, part, strict=True)
        )
        results.append(gather(region, reduction(np, region, blocks)))
    return merge(results)
