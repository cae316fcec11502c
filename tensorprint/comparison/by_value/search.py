"""Suggesting a match for each tensor of a checkpoint in another, from its first few values.

A tensor's "sample" is those first values, and "lookalikes" are tensors with the same shape and
sample. A "fused" tensor holds several others side by side, as `qkv` holds q, k and v.
"""

from __future__ import annotations

import string
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping

import numpy as np

from tensorprint import trees
from tensorprint.comparison.by_value.leading_values import (
    MAX_DISTANCE,
    NAME_LEVELS,
    Lookalikes,
    SampleIndex,
    distances,
    read_sample,
)
from tensorprint.comparison.by_value.match import Match, Part, Transform
from tensorprint.comparison.by_value.name_parts import parse_name
from tensorprint.comparison.by_value.views import WHOLE, View, axis_permutations
from tensorprint.dtypes import Array
from tensorprint.nditer import Shape
from tensorprint.sources.base import Source
from tensorprint.sources.views import Transposed
from tensorprint.summary.downsample import to_real_float64

_MAX_PERMUTED_RANK = 4  # Each of the 24 orders costs a read from the file.
# A permutation of rows is detected from the tensor's top left corner.
_MAX_HEAD_ROWS = 1024  # more than any attention head has
_CORNER = 16  # the columns that are read, and the rows that show whether any have moved


def suggest_matches(
    actual: Mapping[str, Source], expected: Mapping[str, Source]
) -> tuple[list[Match], set[Part]]:
    """Return the matches that the values suggest, and the parts of actual that fit several tensors.

    Two tensors of actual may be matched to the same tensor of expected.
    """
    matches, ambiguous = _match_by_samples(actual, expected)
    biases = list(_match_fused_biases(matches, actual, expected))
    swapped = [match.swap_sides() for match in matches]
    biases += [match.swap_sides() for match in _match_fused_biases(swapped, expected, actual)]
    if not set(biases) <= set(matches):
        # The samples matched some of these biases wrongly, so search again without them.
        matches, ambiguous = _match_by_samples(
            _without(actual, {match.actual.name for match in biases}),
            _without(expected, {match.expected.name for match in biases}),
        )
        matches += biases
    return [_detect_row_permutation(match, actual, expected) for match in matches], ambiguous


def _without(tensors: Mapping[str, Source], names: Container[str]) -> dict[str, Source]:
    return {name: source for name, source in tensors.items() if name not in names}


def _match_fused_biases(
    matches: Iterable[Match], actual: Mapping[str, Source], expected: Mapping[str, Source]
) -> Iterator[Match]:
    """Slice the bias of each fused weight of actual in the same way as that weight.

    A bias is often all zeros, so its own values may not show how it is sliced.
    """
    actual_biases, expected_biases = _biases_by_module(actual), _biases_by_module(expected)
    slices = defaultdict(list)  # for each fused weight: each slice, with its partner's bias
    for part, partner, _ in matches:
        if part.view.run is not None and len(actual[part.name].shape) > 1:
            slices[part.name].append(
                (part.view.run, expected_biases.get(_module_of(partner.name), ""))
            )
    for weight, runs in slices.items():
        bias = actual_biases.pop(_module_of(weight), "")
        lengths = {partner_bias: len(run) for run, partner_bias in runs}
        if (
            bias
            and actual[bias].shape == (sum(lengths.values()),)
            and len(lengths) == len(runs)
            and all(name and expected[name].shape == (length,) for name, length in lengths.items())
        ):
            for run, partner_bias in runs:
                yield Match(Part(bias, View(0, run)), Part(partner_bias))


def _biases_by_module(names: Iterable[str]) -> dict[str, str]:
    return {_module_of(name): name for name in names if parse_name(name).words[-1:] == ("bias",)}


def _module_of(name: str) -> str:
    """Return a name without its last word, such as "weight" or "bias"."""
    return name.rstrip(string.ascii_letters)


def _match_by_samples(
    actual: Mapping[str, Source], expected: Mapping[str, Source]
) -> tuple[list[Match], set[Part]]:
    """Match whole tensors, and then split the rest as fused ones. Also return the ambiguous parts."""
    shared_words = _words_in(actual) & _words_in(expected)
    actual_index = SampleIndex(actual, shared_words)
    expected_index = SampleIndex(expected, shared_words)
    matches = _match_whole_tensors(actual_index, expected_index)
    actual_taken = {match.actual.name for match in matches}
    expected_taken = {match.expected.name for match in matches}
    for name, source in _without(actual_index.tensors, actual_taken).items():
        matches += _split_fused(name, source, expected_index, expected_taken)
    for name, source in _without(expected_index.tensors, expected_taken).items():
        slices = _split_fused(name, source, actual_index, actual_taken)
        matches += [match.swap_sides() for match in slices]
    ambiguous = {
        match.actual
        for match in matches
        if match.expected.name in expected_index.ambiguous
        or (match.expected.view != WHOLE and match.actual.name in actual_index.ambiguous)
    }
    return matches, ambiguous


def _words_in(names: Iterable[str]) -> set[str]:
    return {word for name in names for word in parse_name(name).words}


def _match_whole_tensors(actual: SampleIndex, expected: SampleIndex) -> list[Match]:
    """Match each tensor to its nearest one. Among lookalikes, the closest names are paired first."""
    candidates = {
        name: nearest
        for name in sorted(actual.tensors, key=trees.natural_key)
        if (nearest := _find_lookalikes(actual.tensors[name], actual.samples[name], expected))
    }
    partners: dict[str, str] = {}
    taken: set[str] = set()
    for level in range(NAME_LEVELS):
        for name, (group, _) in candidates.items():
            if (
                name not in partners
                and (partner := group.find_free(name, level, taken)) is not None
            ):
                partners[name] = partner
                taken.add(partner)
    return [
        Match(Part(name), Part(partners.get(name, group.names[0])), transform)
        for name, (group, transform) in candidates.items()
    ]


def _find_lookalikes(
    source: Source, sample: Array, expected: SampleIndex
) -> tuple[Lookalikes, Transform] | None:
    """Find the tensors of expected that start like `source`: as they are, transposed or reshaped."""

    def find_with_shape(values: Array, shape: Shape) -> list[Lookalikes]:
        return expected.find_nearest(values, shape, None, lambda group: group.shape == shape)

    if groups := find_with_shape(sample, source.shape):
        return groups[0], Transform()
    if len(source.shape) <= _MAX_PERMUTED_RANK:
        for view in axis_permutations(source.shape):
            assert view.order is not None
            transposed = Transposed(source, view.order)
            if transposed.shape not in expected.shapes:
                continue
            if groups := find_with_shape(read_sample(transposed), transposed.shape):
                return groups[0], Transform(view.order).invert()
    groups = expected.find_nearest(sample, source.shape, None, lambda group: True)
    return (groups[0], Transform(is_reshaped=True)) if groups else None


def _split_fused(name: str, source: Source, others: SampleIndex, taken: set[str]) -> list[Match]:
    """Match slices of a tensor to several of `others`, if those fill it when laid side by side.

    The first and the last axis are tried, and for a matrix also its transpose. The fused tensor is
    the `actual` side of the matches, and its partners are added to `taken`.
    """
    rank = len(source.shape)
    if rank == 0:
        return []
    orders = (None, (1, 0)) if rank == 2 else (None,)
    for axis in sorted({0, rank - 1}):
        for order in orders:
            if slices := _fill_axis(name, source, axis, order, others, taken):
                taken.update(slices)
                return [
                    Match(part, Part(other), Transform(order)) for other, part in slices.items()
                ]
    return []


def _fill_axis(
    name: str,
    source: Source,
    axis: int,
    order: tuple[int, int] | None,
    others: SampleIndex,
    taken: Container[str],
) -> dict[str, Part]:
    """Walk along one axis of a fused tensor, and find the tensor that starts at each position.

    Return the slice that each of those tensors matches, or nothing if they leave a gap.
    """
    slices: dict[str, Part] = {}
    other_axis = axis if order is None else order[axis]
    start, length = 0, source.shape[axis]
    while start < length:
        remainder = Part(name, View(axis, range(start, length))).cut_from(source)
        if order is not None:
            remainder = Transposed(remainder, order)
        other = _find_leading_tensor(name, remainder, other_axis, others, taken, slices)
        if other is None:
            return {}
        stop = start + others.tensors[other].shape[other_axis]
        slices[other] = Part(name, View(axis, range(start, stop)))
        start = stop
    return slices


def _find_leading_tensor(
    name: str,
    remainder: Source,
    axis: int,
    others: SampleIndex,
    taken: Container[str],
    tried: Container[str],
) -> str | None:
    """Return the free tensor of `others` that the remainder of the fused tensor `name` starts with."""

    def accepts(group: Lookalikes) -> bool:
        has_free = group.find_free(name, NAME_LEVELS - 1, taken, tried) is not None
        return has_free and group.shape[axis] <= remainder.shape[axis]

    groups = others.find_nearest(read_sample(remainder), remainder.shape, axis, accepts)
    for level in range(NAME_LEVELS):
        for group in groups:
            if (other := group.find_free(name, level, taken, tried)) is not None:
                return other
    return None


def _detect_row_permutation(
    match: Match, actual: Mapping[str, Source], expected: Mapping[str, Source]
) -> Match:
    """Add a permutation of rows to a match, if the rows of each attention head were reordered.

    Rotary embeddings pair either adjacent rows or the two halves of a head, and converters switch
    between the two. The first row stays in place, so the samples still match.
    """
    left, right = match.actual.look_up(actual), match.expected.look_up(expected)
    if match.transform != Transform() or len(left.shape) not in (1, 2) or left.shape[0] < 4:
        return match
    length = left.shape[0]
    if _are_near(_read_rows(left, _CORNER), _read_rows(right, _CORNER)):
        return match
    left_rows, right_rows = _read_rows(left, _MAX_HEAD_ROWS), _read_rows(right, _MAX_HEAD_ROWS)
    for head_size in range(4, len(left_rows) + 1, 2):
        if length % head_size:
            continue
        for split in ((2, head_size // 2), (head_size // 2, 2)):
            permuted = right_rows[:head_size].reshape(*split, -1).swapaxes(0, 1)
            if _are_near(left_rows[:head_size], permuted):
                return match._replace(transform=Transform(rows=(length // head_size, *split)))
    return match


def _read_rows(source: Source, limit: int) -> Array:
    """Return the first few columns of up to `limit` rows, as a matrix of floats."""
    count = min(source.shape[0], limit)
    region = (slice(0, count), *(slice(0, min(length, _CORNER)) for length in source.shape[1:]))
    return to_real_float64(np.asarray(source.read(region))).reshape(count, -1)


def _are_near(left: Array, right: Array) -> bool:
    return float(distances(left.ravel(), right.ravel())) < MAX_DISTANCE
