"""The allowances of quantised tensors whose originals lie otherwise, or in several parts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from tensorprint import nditer
from tensorprint.comparison.bounds import allowance, reach
from tensorprint.comparison.by_value.views import View
from tensorprint.comparison.by_value.weights import Match, Part
from tensorprint.dtypes import Array
from tensorprint.nditer import Region
from tensorprint.sources.base import Source
from tensorprint.sources.rounding import magnitudes


def allowances(
    pairs: Sequence[Match], actual: Mapping[str, Source], expected: Mapping[str, Source]
) -> dict[Match, list[Source | None]]:
    """Of both sides of each pair, as they lie in actual."""
    ours = _of_side(pairs, actual, expected)
    turned = [Match(match.expected, match.actual, match.transform.undone()) for match in pairs]
    theirs = _of_side(turned, expected, actual)
    found = {}
    for match in pairs:
        other = theirs.get(match.expected)
        shape = match.actual.of(actual).shape
        found[match] = [ours.get(match.actual), other and match.transform.of(other, shape)]
    return found


def _of_side(
    pairs: Sequence[Match], own: Mapping[str, Source], others: Mapping[str, Source]
) -> dict[Part, Source]:
    """A scale's block lies in the quantised tensor, so the original is brought to that layout."""
    originals: dict[str, dict[View, Source]] = defaultdict(dict)
    for part, other, transform in (each for each in pairs if own[each.actual.name].rounding):
        shape = part.of(own).shape
        original = transform.of(other.of({other.name: reach(others[other.name])}), shape)
        if original.shape == shape:
            originals[part.name][part.view] = original
    found: dict[Part, Source] = {}
    for name, parts in originals.items():
        whole = next((each for each in parts.values() if each.shape == own[name].shape), None)
        if bounds := allowance(own[name], whole or _Fused(own[name], parts)):
            found |= {Part(name, cut): Part(name, cut).of({name: bounds}) for cut in parts}
    return found


class _Fused(Source):
    """The magnitudes of a fused tensor's originals, which may share a scale. A part that has no
    original stands for its own."""

    def __init__(self, fused: Source, parts: Mapping[View, Source]) -> None:
        self._fused, self._parts = fused, parts
        self.shape, self.dtype = fused.shape, np.dtype(np.float64)

    def read(self, region: Region) -> Array:
        sizes = magnitudes(self._fused.read(region)).astype(np.float64)
        for (axis, run, *_), original in self._parts.items():
            assert run is not None
            place, inside = nditer.overlap(region[axis], run)
            if (target := sizes[(*[slice(None)] * axis, place)]).size:
                wanted = (*region[:axis], inside, *region[axis + 1 :])
                target[...] = magnitudes(original.read(wanted))
        return sizes
