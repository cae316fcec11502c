"""Finding what each tensor of a checkpoint is in another, from the first few values of each."""

from __future__ import annotations

import itertools
import math
import string
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from tensorprint import nditer, trees
from tensorprint.comparison.by_value.leading_values import (
    LIKENESSES,
    NEAR,
    Heads,
    Twins,
    distances,
    head_of,
)
from tensorprint.comparison.by_value.spelling import spelling
from tensorprint.comparison.by_value.views import WHOLE, View, axis_permutations
from tensorprint.dtypes import Array
from tensorprint.nditer import Shape
from tensorprint.sources.base import Source
from tensorprint.sources.views import Reshaped, Transposed, slice_source
from tensorprint.summary.downsample import drawable

_MOST_ROWS, _ROW_HEAD = 1024, 16  # that an order of rows is told by
_MOST_PERMUTED = 4  # axes


class Transform(NamedTuple):
    """How to read a tensor of expected so that it lies as one of actual does."""

    order: tuple[int, ...] | None = None
    # They are taken as this shape, with its last two axes swapped.
    rows: tuple[int, int, int] | None = None
    is_reshaped: bool = False

    def of(self, source: Source, shape: Shape) -> Source:
        if self.rows is not None and math.prod(self.rows) == (source.shape or (0,))[0]:
            rank = len(source.shape) + 2
            split = Reshaped(source, (*self.rows, *source.shape[1:]))
            source = Reshaped(Transposed(split, (0, 2, 1, *range(3, rank))), source.shape)
        if self.order is not None and len(self.order) == len(source.shape):
            source = Transposed(source, self.order)
        return (
            Reshaped(source, shape)
            if self.is_reshaped and source.size == math.prod(shape)
            else source
        )

    def undone(self) -> Transform:
        """How to read the tensor of actual so that it lies as that of expected does."""
        return Transform(
            self.order and tuple(np.argsort(self.order).tolist()),
            self.rows and (self.rows[0], self.rows[2], self.rows[1]),
            self.is_reshaped,
        )


class Part(NamedTuple):
    """A tensor by its name, or a run along one of its axes."""

    name: str
    view: View = WHOLE

    def of(self, tensors: Mapping[str, Source]) -> Source:
        source, (axis, run, *_) = tensors[self.name], self.view
        if run is None or axis >= len(source.shape) or run.stop > source.shape[axis]:
            return source
        whole = nditer.whole(source.shape)
        return slice_source(source, (*whole[:axis], slice(run.start, run.stop), *whole[axis + 1 :]))


class Match(NamedTuple):
    actual: Part
    expected: Part
    transform: Transform = Transform()


def matches(
    actual: Mapping[str, Source], expected: Mapping[str, Source]
) -> tuple[list[Match], set[Part]]:
    """What the values suggest, and the parts of actual for which they suggest several as well.
    Two tensors of actual may claim one of expected."""
    found, tied = _searched(actual, expected)
    biases = [
        Match(part, Part(other))
        for part, other in _biases([(m.actual, m.expected.name) for m in found], actual, expected)
    ]
    biases += [
        Match(Part(other), part)
        for part, other in _biases([(m.expected, m.actual.name) for m in found], expected, actual)
    ]
    if not set(biases) <= set(found):
        ours, theirs = {m.actual.name for m in biases}, {m.expected.name for m in biases}
        found, tied = _searched(
            {name: each for name, each in actual.items() if name not in ours},
            {name: each for name, each in expected.items() if name not in theirs},
        )
        found += biases
    return [_with_rows(match, actual, expected) for match in found], tied


def _biases(
    found: list[tuple[Part, str]], own: Mapping[str, Source], others: Mapping[str, Source]
) -> Iterator[tuple[Part, str]]:
    """The bias of a fused weight is cut as that is. Its values, often zeros, may not tell how."""
    our_biases, their_biases = (
        {_module(name): name for name in side if spelling(name).words[-1:] == ("bias",)}
        for side in (own, others)
    )
    fused = defaultdict(list)
    for part, other in found:
        if part.view.run is not None and len(own[part.name].shape) > 1:
            fused[part.name].append((part.view.run, their_biases.get(_module(other), "")))
    for name, parts in fused.items():
        bias = our_biases.pop(_module(name), "")
        lengths = {other: len(run) for run, other in parts}
        if (
            bias
            and own[bias].shape == (sum(lengths.values()),)
            and len(lengths) == len(parts)
            and all(other and others[other].shape == (n,) for other, n in lengths.items())
        ):
            yield from ((Part(bias, View(0, run)), other) for run, other in parts)


def _module(name: str) -> str:
    return name.rstrip(string.ascii_letters)


def _searched(
    actual: Mapping[str, Source], expected: Mapping[str, Source]
) -> tuple[list[Match], set[Part]]:
    words = set.intersection(
        *({word for name in side for word in spelling(name).words} for side in (actual, expected))
    )
    ours, theirs = Heads(actual, words), Heads(expected, words)
    found = _wholes(ours, theirs)
    matched, taken = {m.actual.name for m in found}, {m.expected.name for m in found}
    for name in [name for name in ours.tensors if name not in matched]:
        parts = _fused(name, ours.tensors[name], theirs, taken)
        found += [Match(part, Part(other), transform) for part, other, transform in parts]
    for name in [name for name in theirs.tensors if name not in taken]:
        parts = _fused(name, theirs.tensors[name], ours, matched)
        found += [Match(Part(other), part, transform) for part, other, transform in parts]
    tied = {match.actual for match in found if match.expected.name in theirs.with_twins}
    tied |= {
        m.actual for m in found if m.expected.view != WHOLE and m.actual.name in ours.with_twins
    }
    return found, tied


def _wholes(ours: Heads, theirs: Heads) -> list[Match]:
    """Among twins, the names that are most alike are paired first."""
    wanted = {
        name: like
        for name in sorted(ours.tensors, key=trees.natural_key)
        if (like := _like(ours.tensors[name], ours.heads[name], theirs))
    }
    given: dict[str, str] = {}
    taken: set[str] = set()
    for likeness in range(LIKENESSES):
        for name, (twins, _) in wanted.items():
            if name not in given and (other := twins.free(name, likeness, taken)) is not None:
                given[name] = other
                taken.add(other)
    return [
        Match(Part(name), Part(given.get(name, twins.names[0])), transform)
        for name, (twins, transform) in wanted.items()
    ]


def _like(source: Source, head: Array, theirs: Heads) -> tuple[Twins, Transform] | None:
    def nearest(seen: Array, shape: Shape) -> list[Twins]:
        return theirs.nearest(seen, shape, None, lambda twins: twins.shape == shape)

    if found := nearest(head, source.shape):
        return found[0], Transform()
    for aspect in axis_permutations(source.shape) if len(source.shape) <= _MOST_PERMUTED else ():
        assert aspect.order is not None
        turned = Transposed(source, aspect.order)
        if turned.shape in theirs.shapes and (found := nearest(head_of(turned), turned.shape)):
            return found[0], Transform(aspect.order).undone()
    found = theirs.nearest(head, source.shape, None, lambda _: True)
    return (found[0], Transform(is_reshaped=True)) if found else None


def _fused(
    name: str, source: Source, others: Heads, taken: set[str]
) -> list[tuple[Part, str, Transform]]:
    """The tensors that lie side by side in this one, if they fill it. They are then `taken`."""
    rank = len(source.shape)
    for axis, is_turned in (
        itertools.product(dict.fromkeys((0, rank - 1)), (False, True)[: 1 + (rank == 2)])
        if rank
        else ()
    ):
        parts, start, length = dict[str, Part](), 0, source.shape[axis]
        while start < length:
            rest = Part(name, View(axis, range(start, length))).of({name: source})
            rest, along = (Transposed(rest, (1, 0)), 1 - axis) if is_turned else (rest, axis)
            if (other := _first_in(name, rest, along, others, taken, parts)) is None:
                break
            run = range(start, start := start + others.tensors[other].shape[along])
            parts[other] = Part(name, View(axis, run))
        else:
            taken.update(parts)
            transform = Transform((1, 0) if is_turned else None)
            return [(part, other, transform) for other, part in parts.items()]
    return []


def _first_in(
    name: str, rest: Source, axis: int, others: Heads, taken: Container[str], tried: Container[str]
) -> str | None:
    """The tensor that the rest of a fused one starts with."""

    def suits(twins: Twins) -> bool:
        is_free = twins.free(name, LIKENESSES - 1, taken, tried) is not None
        return is_free and twins.shape[axis] <= rest.shape[axis]

    found = others.nearest(head_of(rest), rest.shape, axis, suits)
    free = (each.free(name, n, taken, tried) for n in range(LIKENESSES) for each in found)
    return next((other for other in free if other is not None), None)


def _with_rows(match: Match, actual: Mapping[str, Source], expected: Mapping[str, Source]) -> Match:
    """Rotary embeddings pair either neighbours or halves, so converters reorder the rows of each head."""
    ours, theirs = match.actual.of(actual), match.expected.of(expected)
    if match.transform != Transform() or len(ours.shape) not in (1, 2) or ours.shape[0] < 4:
        return match
    length = ours.shape[0]

    def rows(source: Source, count: int) -> Array:
        region = (slice(0, count), *(slice(0, min(n, _ROW_HEAD)) for n in source.shape[1:]))
        return drawable(np.asarray(source.read(region))).reshape(count, -1)

    def distance(left: Array, right: Array) -> float:
        return float(distances(left.ravel(), right.ravel()))

    first = min(length, _ROW_HEAD)
    if distance(rows(ours, first), rows(theirs, first)) < NEAR:
        return match
    left, right = (rows(side, min(length, _MOST_ROWS)) for side in (ours, theirs))
    for width in (n for n in range(4, len(left) + 1, 2) if length % n == 0):
        for split in ((2, width // 2), (width // 2, 2)):
            if distance(left[:width], right[:width].reshape(*split, -1).swapaxes(0, 1)) < NEAR:
                return match._replace(transform=Transform(rows=(length // width, *split)))
    return match
