"""Harmless ways in which a port's tensor may differ from the reference's, since a later step undoes them."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tensorprint.dtypes import Array
from tensorprint.harness.traces.difference import measure_difference
from tensorprint.harness.traces.matching import Matching
from tensorprint.harness.traces.reordering import MIN_FEATURES, list_movable_lines
from tensorprint.harness.traces.search import Pair

_MIN_ROWS = 6  # A gain and an offset fit fewer rows than this by chance.


def is_equivalent_form(matching: Matching, pair: Pair) -> bool:
    """Return whether `pair` is close up to a reordering or a scaling that a later step can undo.

    This applies only to the tensors of modules, not to those from a file or from `tap`.
    """
    if not matching.actual.steps[pair.actual.first_step].is_module:
        return False
    return any(
        matching.is_within_tolerance(measure_difference(actual, expected), pair.actual)
        for actual, expected in _undo_harmless_changes(matching, pair)
    )


def is_off_by_channel(matching: Matching, pair: Pair) -> bool:
    """Return whether a gain and an offset for each channel explain the error, as wrong weights would."""
    sides = pair.read_float64()
    for axis in {-1, min(1, sides[0].ndim - 1)}:
        actual, expected = (np.moveaxis(x, axis, -1).reshape(-1, x.shape[axis]) for x in sides)
        difference = measure_difference(_fit_columns(actual, expected), expected)
        if matching.is_within_tolerance(difference, pair.actual):
            return True
    return False


def _undo_harmless_changes(matching: Matching, pair: Pair) -> Iterator[tuple[Array, Array]]:
    """Yield the two sides of `pair` as matrices, with each plausible harmless change undone."""
    step = matching.actual.steps[pair.actual.first_step]
    expected_step = matching.expected.steps[pair.expected.first_step]
    actual, expected = (side.reshape(-1, side.shape[-1]) for side in pair.read_float64())
    rows, channels = actual.shape
    comes_from_weights = bool(step.weights and pair.actual.is_output)

    if pair.reordering is not None:
        yield actual, expected
    # With too few rows to recover the order of the columns, compare each row's sorted values.
    if rows < MIN_FEATURES and "columns" in list_movable_lines(matching.actual, pair):
        yield np.sort(actual), np.sort(expected)
    # A norm may leave its gain and bias to the next layer.
    if not comes_from_weights and expected_step.weights in (channels, 2 * channels):
        yield _fit_columns(actual, expected), expected
    # The port may have yet to normalise the rows of what the reference returns.
    is_final = expected_step.is_root and not expected_step.checksums
    if is_final and pair.actual.producer not in matching.actual.roots:
        yield _fit_columns(actual.T, expected.T), expected.T


def _fit_columns(actual: Array, expected: Array) -> Array:
    """Return `actual` with the gain and offset for each column that bring it nearest to `expected`."""
    if len(actual) < _MIN_ROWS:
        return actual
    centred = actual - actual.mean(0)
    gains = np.nan_to_num((centred * expected).sum(0) / (centred**2).sum(0))
    return np.asarray(centred * gains + expected.mean(0))
