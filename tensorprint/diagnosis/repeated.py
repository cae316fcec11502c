"""One slice copied across an axis where expected varies."""

from __future__ import annotations

import numpy as np

from tensorprint import nditer
from tensorprint.diagnosis import words
from tensorprint.diagnosis.evidence import (
    NEARLY_ALL,
    SIGNIFICANT,
    Claim,
    Cloud,
    Evidence,
    commonest,
    share,
)
from tensorprint.dtypes import Array


def detect(evidence: Evidence) -> Claim | None:
    some = evidence.wrong.thinned(256)
    if commonest(some.a)[1] > 0.9 * some.size:
        return None  # One value everywhere repeats along any axis.
    for axis in evidence.long_axes[-8:]:
        if share(_like_first(evidence, evidence.probes, axis)) < 0.7:
            continue
        explained = _like_first(evidence, evidence.wrong, axis)
        beyond_first = evidence.wrong.coordinates[axis] > 0
        if (
            share(explained[beyond_first]) < NEARLY_ALL
            or share(_like_first(evidence, evidence.right, axis)) < NEARLY_ALL
        ):
            continue
        if evidence.surprise(int(np.count_nonzero(explained & beyond_first)), side=0) < SIGNIFICANT:
            continue
        if _expected_varies(evidence, some, axis):
            return Claim(
                "repeated",
                _statement(evidence, axis),
                explained,
                advice="A stride of 0, or a pointer that never advances?",
            )
    return None


def _at_index(evidence: Evidence, cloud: Cloud, axis: int, index: int) -> Array:
    stride = nditer.row_major_strides(evidence.shape)[axis]
    positions: Array = cloud.flat + (index - cloud.coordinates[axis]) * stride
    return positions


def _like_first(evidence: Evidence, cloud: Cloud, axis: int) -> Array:
    if not cloud.size:
        return np.zeros(0, bool)
    return evidence.agrees(cloud, evidence.reader.take(0, _at_index(evidence, cloud, axis, 0)))


def _expected_varies(evidence: Evidence, some: Cloud, axis: int) -> bool:
    later = some.subset(some.coordinates[axis] > 0)
    first = evidence.expected_at(_at_index(evidence, later, axis, 0))
    return share(first != later.points.values[1]) > 0.5


def _statement(evidence: Evidence, axis: int) -> str:
    shape, noun = evidence.shape, words.slice_noun(axis, evidence.shape)
    some, intact = evidence.wrong.thinned(512), evidence.right.coordinates[axis]
    likeliest = [int(commonest(intact)[0].real)] if intact.size else []
    for index in (0, shape[axis] - 1, *likeliest):
        if (
            share(
                evidence.agrees(some, evidence.expected_at(_at_index(evidence, some, axis, index)))
            )
            >= NEARLY_ALL
        ):
            cut = words.subscript({axis: f"{index}:{index + 1}"}, len(shape))
            return f"every {noun} of actual is a copy of {noun} {index}: actual ≈ expected{cut}"
    cut = words.subscript({axis: ":1"}, len(shape))
    return f"all {noun}s of actual are the same, while expected's vary: actual ≈ actual{cut}"
