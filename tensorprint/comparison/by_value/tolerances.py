"""Tolerances for quantised tensors whose originals have another layout, or are in several parts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from tensorprint import nditer
from tensorprint.comparison.bounds import largest_original, rounding_bounds
from tensorprint.comparison.by_value.match import Match, Part
from tensorprint.comparison.by_value.views import View
from tensorprint.dtypes import Array
from tensorprint.nditer import Region
from tensorprint.sources.base import Source
from tensorprint.sources.rounding import magnitudes


def find_error_bounds(
    matches: Sequence[Match], actual: Mapping[str, Source], expected: Mapping[str, Source]
) -> dict[Match, list[Source | None]]:
    """Return, for each match, bounds on the quantisation error of its actual and expected sides.

    Both bounds have the layout of actual. A side that is not quantised has None.
    """
    actual_bounds = _bound_actual_side(matches, actual, expected)
    expected_bounds = _bound_actual_side(
        [match.swap_sides() for match in matches], expected, actual
    )
    bounds = {}
    for match in matches:
        expected_bound = expected_bounds.get(match.expected)
        if expected_bound is not None:
            shape = match.actual.look_up(actual).shape
            expected_bound = match.transform.apply(expected_bound, shape)
        bounds[match] = [actual_bounds.get(match.actual), expected_bound]
    return bounds


def _bound_actual_side(
    matches: Sequence[Match], actual: Mapping[str, Source], expected: Mapping[str, Source]
) -> dict[Part, Source]:
    """Return a bound on the error of each quantised part of actual, with expected as the original.

    A scale covers a block of the quantised tensor, so the original is first given that layout.
    """
    originals: dict[str, dict[View, Source]] = defaultdict(dict)
    for part, other, transform in matches:
        if actual[part.name].rounding is None:
            continue
        shape = part.look_up(actual).shape
        original = transform.apply(other.cut_from(largest_original(expected[other.name])), shape)
        if original.shape == shape:
            originals[part.name][part.view] = original
    bounds: dict[Part, Source] = {}
    for name, by_view in originals.items():
        quantised = actual[name]
        whole = next((part for part in by_view.values() if part.shape == quantised.shape), None)
        if bound := rounding_bounds(quantised, whole or _FusedOriginals(quantised, by_view)):
            for view in by_view:
                bounds[Part(name, view)] = Part(name, view).cut_from(bound)
    return bounds


class _FusedOriginals(Source):
    """The magnitudes of a fused tensor's originals, side by side, since they may share a scale.

    Where a slice has no original, the fused tensor's own values are used.
    """

    def __init__(self, fused: Source, originals: Mapping[View, Source]) -> None:
        self._fused, self._originals = fused, originals
        self.shape, self.dtype = fused.shape, np.dtype(np.float64)

    def read(self, region: Region) -> Array:
        values = magnitudes(self._fused.read(region)).astype(np.float64)
        for view, original in self._originals.items():
            assert view.run is not None
            axis = view.axis
            in_result, in_original = nditer.intersect_slice(region[axis], view.run)
            target = values[(*[slice(None)] * axis, in_result)]
            if target.size:
                wanted = (*region[:axis], in_original, *region[axis + 1 :])
                target[...] = magnitudes(original.read(wanted))
        return values
