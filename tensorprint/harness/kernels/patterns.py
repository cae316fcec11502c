"""Patterns in an error that rounding does not leave."""

from __future__ import annotations

import numpy as np

from tensorprint.dtypes import Array

COARSEST = 0.03  # relative error. No step in 16 bits leaves more, nor a long 16-bit sum.
_SYSTEMATIC = 0.7  # of the error's energy is more than rounding puts into a factor or an offset
_LEAST_ROW = 16  # elements, for a fit to each row to mean anything


def could_be_rounding(error: Array, truth: Array) -> bool:
    """For finite, real values."""
    is_small = np.linalg.norm(error) <= COARSEST * np.linalg.norm(truth)
    return bool(
        is_small and not _is_systematic(error, truth) and not _follows_the_value(error, truth)
    )


def _is_systematic(error: Array, truth: Array) -> bool:
    """Whether one factor and offset, or one for each row, account for most of it."""
    width = error.shape[-1] if error.ndim > 1 and error.shape[-1] >= _LEAST_ROW else error.size
    error, truth = error.reshape(-1, width), truth.reshape(-1, width)
    centred = truth - truth.mean(1, keepdims=True)
    by_factor = np.nan_to_num((error * centred).sum(1) ** 2 / (centred**2).sum(1))
    by_offset = error.sum(1) ** 2 / width
    explained = (by_factor + by_offset).sum()
    return bool(width >= _LEAST_ROW / 2 and explained > _SYSTEMATIC * (error**2).sum())


def _follows_the_value(error: Array, truth: Array) -> bool:
    """As that of another formula does: elements of like value err alike."""
    ordered = error.reshape(-1)[np.argsort(truth, axis=None)]
    correlation = ordered[1:] @ ordered[:-1]
    return bool(ordered.size >= _LEAST_ROW**2 and correlation > _SYSTEMATIC * (ordered @ ordered))
