"""Finding what each tensor of a checkpoint is in another, from the first few values of each."""

from __future__ import annotations

import difflib
import functools
import itertools
import math
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from tensorprint import dtypes, nditer
from tensorprint.comparison.by_value.aspects import WHOLE, Aspect, reorderings
from tensorprint.dtypes import Array
from tensorprint.nditer import Shape
from tensorprint.sources.base import Absent, Source
from tensorprint.sources.views import Reshaped, Transposed
from tensorprint.summary.overview import drawable

_HEAD = 32  # values: one block of most quantised formats
# The relative gap between two heads: 4-bit rounding gives half of this, and unrelated ones 1.4.
_NEAR = 0.25
_MOST_ROWS, _ROW_HEAD = 1024, 16  # that an order of rows is told by
_MOST_PERMUTED = 4  # axes


class Reading(NamedTuple):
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


class Part(NamedTuple):
    """A tensor by its name, or a run along one of its axes."""

    name: str
    cut: Aspect = WHOLE

    def of(self, tensors: Mapping[str, Source]) -> Source:
        source, (axis, run, *_) = tensors[self.name], self.cut
        if run is None or axis >= len(source.shape) or run.stop > source.shape[axis]:
            return source
        whole = nditer.whole(source.shape)
        return source.part((*whole[:axis], slice(run.start, run.stop), *whole[axis + 1 :]))


class Match(NamedTuple):
    actual: Part
    expected: Part
    reading: Reading = Reading()


def _head(source: Source) -> Array:
    boxes = nditer.boxes(source.shape, range(min(source.size, _HEAD)))
    values = np.concatenate(
        [drawable(np.asarray(each)).ravel() for each in source.read_many(list(boxes))]
    )
    return np.asarray(np.nan_to_num(np.pad(values, (0, _HEAD - values.size)), posinf=0, neginf=0))


def _distances(head: Array, others: Array) -> Array:
    sizes = np.maximum(np.linalg.norm(others, axis=-1), np.linalg.norm(head))
    return np.asarray(np.linalg.norm(others - head, axis=-1) / np.where(sizes, sizes, 1))


class _Heads:
    """Of one side's tensors."""

    def __init__(self, tensors: Mapping[str, Source]) -> None:
        readable = {name: each for name, each in tensors.items() if not isinstance(each, Absent)}
        self.tensors = {
            n: each
            for n, each in readable.items()
            if each.size and dtypes.info(each.dtype).kind != "text"
        }
        self.heads = {name: _head(each) for name, each in self.tensors.items()}
        self._names, self._table = (
            list(self.heads),
            np.array(list(self.heads.values())).reshape(-1, _HEAD),
        )

    def like(self, head: Array, suits: Callable[[str], bool], name: str) -> list[str]:
        """The nearest first; of those as near, such as all ones, the one whose name is most like `name`."""
        distances = _distances(head, self._table)
        near = [n for n in np.flatnonzero(distances < _NEAR).tolist() if suits(self._names[n])]
        least = min((distances[n] for n in near), default=0)
        tied = [self._names[n] for n in near if distances[n] <= least * 1.001]
        numbered = [each for each in tied if layer_of(each)[1] == layer_of(name)[1]] or tied
        return sorted(
            numbered,
            key=lambda each: (
                -difflib.SequenceMatcher(None, name, each).ratio() if numbered[1:] else 0
            ),
        )


def layer_of(name: str) -> tuple[str, int | None]:
    """The name with a star for its first number, and that number."""
    number = re.search(r"(?<![^._/\[])[0-9]+(?![^._/\]])", name) or re.search(r"[0-9]+", name)
    return (
        (name, None)
        if number is None
        else (f"{name[: number.start()]}*{name[number.end() :]}", int(number[0]))
    )


def matches(actual: Mapping[str, Source], expected: Mapping[str, Source]) -> list[Match]:
    """What the values suggest. Two tensors of actual may claim one of expected."""
    ours, theirs = _Heads(actual), _Heads(expected)
    found: list[Match] = []
    taken: set[str] = set()
    for name, source in ours.tensors.items():
        if match := _whole(name, source, ours.heads[name], theirs, taken):
            found.append(match)
            taken.add(match.expected.name)
    matched = {match.actual.name for match in found}
    for name in (name for name in ours.tensors if name not in matched):
        found += [
            Match(part, Part(other), reading)
            for part, other, reading in _fused(name, ours.tensors[name], theirs, taken)
        ]
    used = {match.expected.name for match in found}
    for name in (name for name in theirs.tensors if name not in used):
        found += [
            Match(Part(other), part, reading)
            for part, other, reading in _fused(name, theirs.tensors[name], ours, matched)
        ]
    return [_with_rows(match, actual, expected) for match in found]


def _whole(name: str, source: Source, head: Array, theirs: _Heads, taken: set[str]) -> Match | None:
    def candidates(seen: Array, shape: Shape | None) -> list[str]:
        def suits(other: str) -> bool:
            return theirs.tensors[other].size == source.size and shape in (
                None,
                theirs.tensors[other].shape,
            )

        # A twin that is still free, as of tied weights, is better than one that is taken.
        free = theirs.like(seen, lambda other: suits(other) and other not in taken, name)
        best = theirs.like(seen, suits, name)
        are_twins = free and best and np.array_equal(theirs.heads[free[0]], theirs.heads[best[0]])
        return free if are_twins else best

    for other in candidates(head, source.shape)[:1]:
        return Match(Part(name), Part(other))
    for aspect in reorderings(source.shape) if len(source.shape) <= _MOST_PERMUTED else ():
        assert aspect.order is not None
        turned = Transposed(source, aspect.order)
        if any(each.shape == turned.shape for each in theirs.tensors.values()):
            for other in candidates(_head(turned), turned.shape)[:1]:
                return Match(
                    Part(name), Part(other), Reading(tuple(np.argsort(aspect.order).tolist()))
                )
    return next(
        (
            Match(Part(name), Part(other), Reading(is_reshaped=True))
            for other in candidates(head, None)
        ),
        None,
    )


def _fused(
    name: str, source: Source, others: _Heads, taken: set[str]
) -> list[tuple[Part, str, Reading]]:
    """The tensors that lie side by side in this one, if they fill it."""
    rank = len(source.shape)
    for axis, is_turned in (
        itertools.product(dict.fromkeys((0, rank - 1)), (False, True)[: 1 + (rank == 2)])
        if rank
        else ()
    ):
        parts, start, length = list[tuple[Part, str, Reading]](), 0, source.shape[axis]
        while start < length:
            rest = Part(name, Aspect(axis, range(start, length))).of({name: source})
            rest, along = (Transposed(rest, (1, 0)), 1 - axis) if is_turned else (rest, axis)
            suits = functools.partial(
                _fits_in, rest.shape, along, others, taken | {other for _, other, _ in parts}
            )
            if not (found := others.like(_head(rest), suits, name)):
                break
            run = range(start, start := start + others.tensors[found[0]].shape[along])
            parts.append(
                (Part(name, Aspect(axis, run)), found[0], Reading((1, 0) if is_turned else None))
            )
        else:
            return parts
    return []


def _fits_in(shape: Shape, axis: int, others: _Heads, taken: set[str], name: str) -> bool:
    own = others.tensors[name].shape
    is_alike = len(own) == len(shape) and all(
        a == b or k == axis for k, (a, b) in enumerate(zip(own, shape, strict=True))
    )
    return is_alike and own[axis] <= shape[axis] and name not in taken


def _with_rows(match: Match, actual: Mapping[str, Source], expected: Mapping[str, Source]) -> Match:
    """Rotary embeddings pair either neighbours or halves, so converters reorder the rows of each head."""
    ours, theirs = match.actual.of(actual), match.expected.of(expected)
    if match.reading != Reading() or len(ours.shape) not in (1, 2) or ours.shape[0] < 4:
        return match
    length = ours.shape[0]

    def rows(source: Source, count: int) -> Array:
        region = (slice(0, count), *(slice(0, min(n, _ROW_HEAD)) for n in source.shape[1:]))
        return drawable(np.asarray(source.read(region))).reshape(count, -1)

    def distance(left: Array, right: Array) -> float:
        return float(_distances(left.ravel(), right.ravel()))

    first = min(length, _ROW_HEAD)
    if distance(rows(ours, first), rows(theirs, first)) < _NEAR:
        return match
    left, right = (rows(side, min(length, _MOST_ROWS)) for side in (ours, theirs))
    for width in (n for n in range(4, len(left) + 1, 2) if length % n == 0):
        for split in ((2, width // 2), (width // 2, 2)):
            if distance(left[:width], right[:width].reshape(*split, -1).swapaxes(0, 1)) < _NEAR:
                return match._replace(reading=Reading(rows=(length // width, *split)))
    return match
