"""Checking that two labelled tensors, such as xarray's, agree in axis names and coordinates."""

from __future__ import annotations

import numpy as np

from tensorprint.comparison.comparators import EQUAL_VALUES
from tensorprint.dtypes import Array
from tensorprint.formatting import text
from tensorprint.sources.base import Source
from tensorprint.sources.resolve import as_source

_MAX_LABEL_LENGTH = 30  # the characters of a label that a message quotes


def find_label_faults(actual: Source, expected: Source) -> tuple[str, ...]:
    """Describe the first difference in labels, if any. Labels that only one side has are ignored."""
    if actual.shape != expected.shape:
        return ()
    fault = _compare_axis_names(actual, expected) or _compare_coordinates(actual, expected)
    return () if fault is None else (text.escape_unprintable(fault),)


def _compare_axis_names(actual: Source, expected: Source) -> str | None:
    """Describe the two sides' axis names, if an axis that both name is named differently."""
    pairs = zip(actual.dims or (), expected.dims or (), strict=False)
    if all(None in names or names[0] == names[1] for names in pairs):
        return None
    actual_dims, expected_dims = (
        ", ".join(map(str, side.dims or ())) for side in (actual, expected)
    )
    return f"dims ({actual_dims}) are not the expected ({expected_dims})"


def _compare_coordinates(actual: Source, expected: Source) -> str | None:
    """Describe the first coordinate that both sides have and that differs, if there is one."""
    for key in actual.ticks:
        if key not in expected.ticks:
            continue
        name = key if isinstance(key, str) else (actual.dims and actual.dims[key]) or f"axis {key}"
        labels = [_read_labels(side.ticks[key]) for side in (actual, expected)]
        if labels[0].shape != labels[1].shape:
            return f"the labels of {name} have another shape than expected"
        mismatches = np.flatnonzero(EQUAL_VALUES.mismatches(labels))
        if mismatches.size:
            actual_label, expected_label = (
                text.shorten(str(side.ravel()[mismatches[0]]), _MAX_LABEL_LENGTH) for side in labels
            )
            return f"the labels of {name} differ, first {actual_label} against {expected_label}"
    return None


def _read_labels(coordinate: object) -> Array:
    source = as_source(coordinate)
    return source.read_whole()
