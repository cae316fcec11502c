"""Tests for patterns in an error that rounding does not leave."""

from __future__ import annotations

import numpy as np

from tensorprint.dtypes import Array

MAX_ROUNDING_ERROR = 0.03  # relative; no step in 16 bits leaves more, nor does a long 16-bit sum
# Rounding puts less than this fraction of an error's sum of squares into any simple pattern.
_MAX_EXPLAINED_FRACTION = 0.7
_MIN_ROW_LENGTH = 16  # Shorter rows are fitted together, as one.
_MIN_FIT_ELEMENTS = 8  # A line fits much of any error in fewer elements.
_MIN_CORRELATION_ELEMENTS = 256


def could_be_rounding(error: Array, expected: Array) -> bool:
    """Return whether an error is small and has no pattern. Both arrays must be real and finite."""
    is_small = np.linalg.norm(error) <= MAX_ROUNDING_ERROR * np.linalg.norm(expected)
    if not is_small:
        return False
    return not _is_linear_in_value(error, expected) and not _is_function_of_value(error, expected)


def _is_linear_in_value(error: Array, expected: Array) -> bool:
    """Return whether a least-squares fit of `a * expected + b` to each row explains most of the error."""
    has_long_rows = error.ndim > 1 and error.shape[-1] >= _MIN_ROW_LENGTH
    row_length = error.shape[-1] if has_long_rows else error.size
    if row_length < _MIN_FIT_ELEMENTS:
        return False
    error, expected = error.reshape(-1, row_length), expected.reshape(-1, row_length)
    centred = expected - expected.mean(1, keepdims=True)
    explained_by_factor = np.nan_to_num((error * centred).sum(1) ** 2 / (centred**2).sum(1))
    explained_by_offset = error.sum(1) ** 2 / row_length
    explained = (explained_by_factor + explained_by_offset).sum()
    return bool(explained > _MAX_EXPLAINED_FRACTION * (error**2).sum())


def _is_function_of_value(error: Array, expected: Array) -> bool:
    """Return whether elements of similar value have similar errors, as under another formula."""
    if error.size < _MIN_CORRELATION_ELEMENTS:
        return False
    ordered = error.reshape(-1)[np.argsort(expected, axis=None)]
    autocovariance = ordered[1:] @ ordered[:-1]
    return bool(autocovariance > _MAX_EXPLAINED_FRACTION * (ordered @ ordered))
