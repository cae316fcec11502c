"""One slice copied across an axis where expected varies."""

from __future__ import annotations

import numpy as np

from tensorprint import nditer
from tensorprint.diagnosis.answers import (
    BY_CHANCE,
    REFUTED,
    TOO_COSTLY,
    Answer,
    Hypothesis,
    together,
)
from tensorprint.diagnosis.evidence import (
    GLANCE,
    MOST,
    NEARLY_ALL,
    SIGNIFICANT,
    Evidence,
)
from tensorprint.diagnosis.fitting import words
from tensorprint.diagnosis.sample import Sample, commonest, share
from tensorprint.dtypes import Array

_ONE_VALUE = 0.9  # If this share of the wrong elements hold one value, it repeats along any axis.
_MOST_AXES = 8
_LONGEST_LINE = 2**13  # that is searched for copies


def detect(evidence: Evidence) -> Answer:
    """It refutes only a copy to every slice. `detect_any` answers for a copy to some."""
    some = evidence.wrong.thinned(GLANCE)
    if commonest(some.a)[1] > _ONE_VALUE * some.size:
        return BY_CHANCE
    return together(*(_along(evidence, axis) for axis in evidence.long_axes[-_MOST_AXES:]))


def detect_any(evidence: Evidence) -> Answer:
    """A copied element has a twin on one of the lines of actual that run through it."""
    probes, strides = evidence.probes, nditer.row_major_strides(evidence.shape)
    if max(evidence.shape) > _LONGEST_LINE:
        return TOO_COSTLY
    for axis in evidence.long_axes:
        others = np.arange(evidence.shape[axis])[:, None] - probes.coordinates[axis]
        twins = evidence.passes(
            probes, evidence.reader.take(0, probes.flat + others * strides[axis])
        )
        if share((twins & (others != 0)).any(axis=0)) >= 1 / 2:
            return BY_CHANCE
    return REFUTED


def _along(evidence: Evidence, axis: int) -> Answer:
    def holds(cloud: Sample) -> Array:
        if not cloud.size:
            return np.zeros(0, bool)
        return evidence.agrees(cloud, evidence.reader.take(0, _at_index(evidence, cloud, axis, 0)))

    if share(holds(evidence.probes)) < MOST:
        return REFUTED
    explained, beyond_first = holds(evidence.wrong), evidence.wrong.coordinates[axis] > 0
    if min(share(explained[beyond_first]), share(holds(evidence.right))) < NEARLY_ALL:
        return BY_CHANCE
    surprise = evidence.surprise(int(np.count_nonzero(explained & beyond_first)), side=0)
    if surprise < SIGNIFICANT or not _expected_varies(evidence, axis):
        return BY_CHANCE
    index, noun = _copied_index(evidence, axis), words.noun(axis)
    statement = f"every {noun} of actual is a copy of {noun} {index}"
    side, cut = "expected", f"{index}:{(index or 0) + 1}"
    if index is None:
        statement = (
            f"all {words.noun(axis, plural=True)} of actual are the same, while expected's vary"
        )
        side, cut = "actual", ":1"
    expression = f"actual ≈ {side}{words.subscript({axis: cut}, len(evidence.shape))}"
    return Hypothesis(
        "repeated", statement, holds, explained, {"axes": (axis,), "origin": index}, expression
    )


def _at_index(evidence: Evidence, cloud: Sample, axis: int, index: int) -> Array:
    stride = nditer.row_major_strides(evidence.shape)[axis]
    positions: Array = cloud.flat + (index - cloud.coordinates[axis]) * stride
    return positions


def _expected_varies(evidence: Evidence, axis: int) -> bool:
    some = evidence.wrong.thinned(GLANCE)
    later = some.subset(some.coordinates[axis] > 0)
    first = evidence.expected_at(_at_index(evidence, later, axis, 0))
    return share(first != later.points.values[1]) > 1 / 2


def _copied_index(evidence: Evidence, axis: int) -> int | None:
    some, intact = evidence.wrong.thinned(2 * GLANCE), evidence.right.coordinates[axis]
    likeliest = [int(commonest(intact)[0].real)] if intact.size else []
    for index in (0, evidence.shape[axis] - 1, *likeliest):
        copied = evidence.expected_at(_at_index(evidence, some, axis, index))
        if share(evidence.agrees(some, copied)) >= NEARLY_ALL:
            return index
    return None
