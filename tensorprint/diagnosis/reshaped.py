"""When the shapes differ: whether a reshape or a transpose would make the values match."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from tensorprint import dtypes, nditer
from tensorprint.comparison.criteria import Job
from tensorprint.diagnosis.evidence import EXHAUSTIVE_SIZE, Reader
from tensorprint.diagnosis.findings import Diagnosis, Finding
from tensorprint.diagnosis.moves import Origin, transposed
from tensorprint.diagnosis.permuted import axis_orders, transposition
from tensorprint.formatting import text
from tensorprint.nditer import Shape

_SAMPLE = 8192


def diagnose(job: Job) -> Diagnosis:
    size = job.actual.size
    if size != job.expected.size:
        sizes = f"{text.counted(size, 'element')} against {text.count(job.expected.size)}"
        return Diagnosis(remark=f"No transpose or reshape can make them match: {sizes}.")
    if not size or "text" in (dtypes.info(side.dtype).kind for side in job.sources):
        return Diagnosis()
    reader = Reader(job)
    stages = [nditer.scattered(size, n) for n in (16, size if size <= EXHAUSTIVE_SIZE else _SAMPLE)]
    actual = [reader.take(0, flat) for flat in stages]
    for change, call, origin in _rearrangements(job.actual.shape, job.expected.shape):
        checks = zip(stages, actual, strict=True)
        if not any(
            job.judge.mismatches([values, reader.take(1, origin(flat))]).any()
            for flat, values in checks
        ):
            basis = (
                f"all {text.counted(size, 'element')}"
                if stages[-1].size == size
                else f"a sample of {text.count(_SAMPLE)} elements"
            )
            return Diagnosis(
                (
                    Finding(
                        "permuted",
                        f"actual is expected {change}: actual ≈ expected{call}. Checked on {basis}.",
                    ),
                )
            )
    return Diagnosis(remark="No transpose or reshape makes the values match.")


def _rearrangements(shape: Shape, original: Shape) -> Iterator[tuple[str, str, Origin]]:
    reshape = f".reshape({', '.join(map(str, shape)) or '()'})"
    orders = list(axis_orders(original))
    if len(original) <= 6:  # With the axes of length 1 free to move too.
        orders = [
            *(
                o
                for o in itertools.permutations(range(len(original)))
                if _after(original, o) == shape
            ),
            *orders,
        ]
    yield "reshaped, with the same values in the same order", reshape, np.asarray
    for order in orders:
        change, call = transposition(order)
        if _after(original, order) == shape:
            yield change, call, transposed(original, order)
        else:
            yield f"{change} and then reshaped", call + reshape, transposed(original, order)
    for order in axis_orders(shape):
        view = tuple(shape[order.index(axis)] for axis in range(len(shape)))
        change, call = transposition(order)
        yield f"reshaped and then {change}", f".reshape{view}{call}", transposed(view, order)


def _after(shape: Shape, order: tuple[int, ...]) -> Shape:
    return tuple(shape[axis] for axis in order)
