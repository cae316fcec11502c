"""Ways in which a tensor may differ from its counterpart, and yet be no sign of a bug."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tensorprint.dtypes import Array
from tensorprint.harness.traces.difference import measure
from tensorprint.harness.traces.graph import SAMPLE, to_real
from tensorprint.harness.traces.matching import Matching
from tensorprint.harness.traces.search import Link

_LEAST_ROWS = 6  # by which one column is told from the others


def is_another_form(matching: Matching, link: Link) -> bool:
    """Whether it is right up to what a later step can undo. Dumps and taps have no such excuse."""
    step = matching.actual.steps[link.actual.first_step]
    other = matching.expected.steps[link.expected.first_step]
    actual, expected = (to_real(x).reshape(-1, x.shape[-1]) for x in link.arrays())
    has_weights = bool(step.weights and link.actual.is_output)

    def forms() -> Iterator[tuple[Array, Array]]:
        if step.checksums and has_weights and len(link.actual.shape) <= 3:
            # A projection may order its columns otherwise, as for another layout of rotary pairs.
            if len(actual) < _LEAST_ROWS:
                yield np.sort(actual), np.sort(expected)
            else:
                ours, theirs = (
                    actual[:SAMPLE, :: max(actual.shape[1] // SAMPLE, 1)],
                    expected[:SAMPLE],
                )
                yield ours, theirs[:, _nearest_rows(ours.T, theirs.T)]
        if len(link.actual.shape) <= 3:  # Tokens may be grouped by expert or by window.
            ours = actual[:: max(len(actual) // SAMPLE, 1)]
            nearest = _nearest_rows(ours, expected)
            if np.unique(nearest).size > len(ours) / 2 and not step.is_root:
                yield ours, expected[nearest]
        if not has_weights and other.weights in (actual.shape[1], 2 * actual.shape[1]):
            yield _fitted_by_column(
                actual, expected
            )  # A norm may leave its gain to the next layer.
        if not other.checksums and other.is_root and link.actual.maker not in matching.actual.roots:
            yield _fitted_by_column(actual.T, expected.T)  # The model has yet to normalise it.

    return bool(step.kind) and any(matching.passes(measure(*form), link.actual) for form in forms())


def is_off_by_channel(matching: Matching, link: Link) -> bool:
    """Whether a gain and an offset for each channel explain it, as a layer's own weights would."""
    ours, theirs = (to_real(x) for x in link.arrays())
    views = (
        [np.moveaxis(x, axis, -1).reshape(-1, x.shape[axis]) for x in (ours, theirs)]
        for axis in {-1, min(1, ours.ndim - 1)}
    )
    return any(matching.passes(measure(*_fitted_by_column(*view)), link.actual) for view in views)


def _fitted_by_column(actual: Array, expected: Array) -> tuple[Array, Array]:
    if len(actual) < _LEAST_ROWS:
        return actual, expected
    centred = actual - actual.mean(0)
    gains = np.nan_to_num((centred * expected).sum(0) / (centred**2).sum(0))
    return centred * gains + expected.mean(0), expected


def _nearest_rows(ours: Array, theirs: Array) -> Array:
    return np.asarray(((theirs**2).sum(1) - 2 * ours @ theirs.T).argmin(1))
