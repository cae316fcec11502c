"""For tensors of different shapes, detect a reshape or a transpose that makes the values match."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from tensorprint import nditer
from tensorprint.comparison.options import TensorPair
from tensorprint.diagnosis.detectors.transpose import list_axis_orders, transpose_into
from tensorprint.diagnosis.explanations.moves import Reshape, Transpose
from tensorprint.diagnosis.findings import Cause, Diagnosis, Remark
from tensorprint.diagnosis.fitting.index_maps import map_transpose
from tensorprint.diagnosis.reader import ACTUAL, EXPECTED, Reader
from tensorprint.diagnosis.thresholds import EXHAUSTIVE_SIZE, LARGE_SAMPLE, MAX_AXES
from tensorprint.dtypes import Array
from tensorprint.nditer import Shape

_TRIAL_SIZE = 16  # elements, which dismiss nearly every wrong guess


def diagnose(tensor_pair: TensorPair) -> Diagnosis:
    """Return the whole diagnosis of a pair whose shapes differ."""
    actual, expected = tensor_pair.actual, tensor_pair.expected
    size = actual.size
    if size != expected.size:
        return Diagnosis(remark=Remark("sizes_differ", (size, expected.size)))
    if not size:
        return Diagnosis()
    reader, comparator = Reader(tensor_pair), tensor_pair.comparator.for_predictions()
    checked_count = size if size <= EXHAUSTIVE_SIZE else 2 * LARGE_SAMPLE
    stages = [nditer.sample_positions(size, count) for count in (_TRIAL_SIZE, checked_count)]
    actual_values = [reader.take(ACTUAL, positions) for positions in stages]

    def matches(transpose: Transpose | None, positions: Array, values: Array) -> bool:
        origins = positions if transpose is None else map_transpose(transpose)(positions)
        return not comparator.mismatches([values, reader.take(EXPECTED, origins)]).any()

    for transpose in _list_transposes(actual.shape, expected.shape):
        if all(matches(transpose, *stage) for stage in zip(stages, actual_values, strict=True)):
            cause = Cause(
                "permuted",
                Reshape(expected.shape, transpose),
                actual.shape,
                explained=size,
                mismatches=size,
                is_sampled=checked_count < size,
                holds_for=checked_count,
            )
            return Diagnosis((cause,))
    return Diagnosis(remark=Remark("no_reshape_fits"))


def _list_transposes(actual_shape: Shape, expected_shape: Shape) -> Iterator[Transpose | None]:
    """Yield the transposes to try, the simplest first. None stands for a plain reshape."""
    yield None
    if len(expected_shape) <= MAX_AXES:  # These orders may move axes of length 1 too.
        for order in itertools.permutations(range(len(expected_shape))):
            if Transpose(expected_shape, order).result_shape == actual_shape:
                yield Transpose(expected_shape, order)
    for order in list_axis_orders(expected_shape):
        yield Transpose(expected_shape, order)
    for order in list_axis_orders(actual_shape):
        yield transpose_into(actual_shape, order)
