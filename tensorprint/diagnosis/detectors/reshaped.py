"""When the shapes differ: whether a reshape or a transpose would make the values match."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from tensorprint import nditer
from tensorprint.comparison.options import TensorPair
from tensorprint.diagnosis.detectors.permuted import axis_orders, transposition
from tensorprint.diagnosis.evidence import (
    FAIR_SAMPLE,
)
from tensorprint.diagnosis.findings import Cause, Diagnosis
from tensorprint.diagnosis.fitting.moves import (
    MOST_AXES,
    Origin,
    transposed,
)
from tensorprint.diagnosis.reader import EXHAUSTIVE_SIZE, Reader
from tensorprint.formatting import text
from tensorprint.nditer import Shape

_FIRST_LOOK = 16  # elements, which dismiss nearly every wrong guess


def diagnose(tensor_pair: TensorPair) -> Diagnosis:
    size = tensor_pair.actual.size
    if size != tensor_pair.expected.size:
        sizes = f"{text.counted(size, 'element')} against {text.count(tensor_pair.expected.size)}"
        return Diagnosis(remark=f"No transpose or reshape can make them match: {sizes}.")
    if not size:
        return Diagnosis()
    reader, is_sampled = Reader(tensor_pair), size > EXHAUSTIVE_SIZE
    stages = [
        nditer.scattered(size, n) for n in (_FIRST_LOOK, 2 * FAIR_SAMPLE if is_sampled else size)
    ]
    actual, judge = [reader.take(0, flat) for flat in stages], tensor_pair.judge.for_predictions()
    for change, call, origin in _rearrangements(
        tensor_pair.actual.shape, tensor_pair.expected.shape
    ):
        checks = zip(stages, actual, strict=True)
        if not any(
            judge.mismatches([values, reader.take(1, origin(at))]).any() for at, values in checks
        ):
            statement, expression = f"actual is expected {change}", f"actual ≈ expected{call}"
            count = stages[-1].size
            return Diagnosis(
                (
                    Cause(
                        "permuted",
                        statement,
                        expression,
                        "",
                        {},
                        False,
                        size,
                        size,
                        is_sampled,
                        count,
                    ),
                )
            )
    return Diagnosis(
        remark="No transpose or reshape makes the values match, of those that were tried."
    )


def _rearrangements(shape: Shape, original: Shape) -> Iterator[tuple[str, str, Origin]]:
    reshape = f".reshape({', '.join(map(str, shape)) or '()'})"
    orders = list(axis_orders(original))
    if len(original) <= MOST_AXES:  # With the axes of length 1 free to move too.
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
