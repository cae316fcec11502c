"""Looking tensors up by their first few values, at a cost that does not grow with their number."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping

import numpy as np

from tensorprint import dtypes, nditer, trees
from tensorprint.comparison.by_value.spelling import layer_of, spelling
from tensorprint.dtypes import Array
from tensorprint.nditer import Shape
from tensorprint.sources.base import Absent, Source
from tensorprint.summary.downsample import drawable

_HEAD = 32  # values: one block of most quantised formats
# The relative gap between two heads: 4-bit rounding gives half of this, and unrelated ones 1.4.
NEAR = 0.25
_AS_NEAR = 1.001  # times the least gap
_MOST_SCANNED = 1024  # heads. More are indexed by where their largest values lie.
# Rounding reorders the largest values a little, so a head is filed, and sought, by several choices.
_KEY_VALUES, _FILED_AMONG, _SOUGHT_AMONG = 3, 4, 6
LIKENESSES = 8  # the ways in which `Twins` finds two names alike


def head_of(source: Source) -> Array:
    boxes = nditer.boxes(source.shape, range(min(source.size, _HEAD)))
    values = np.concatenate(
        [drawable(np.asarray(each)).ravel() for each in source.read_many(list(boxes))]
    )
    return np.asarray(np.nan_to_num(np.pad(values, (0, _HEAD - values.size)), posinf=0, neginf=0))


def distances(head: Array, others: Array) -> Array:
    with np.errstate(all="ignore"):
        sizes = np.maximum(np.linalg.norm(others, axis=-1), np.linalg.norm(head))
        return np.asarray(np.linalg.norm(others - head, axis=-1) / np.where(sizes, sizes, 1))


class Twins:
    """Tensors of one shape that start alike, such as all ones. Only their names tell them apart."""

    def __init__(self, head: Array, shape: Shape, names: list[str], words: Container[str]) -> None:
        self.head, self.shape, self._words = head, shape, words
        self.names = sorted(names, key=trees.natural_key)
        self._queues: dict[int, dict[Hashable, deque[str]]] = {}

    def free(
        self, name: str, likeness: int, taken: Container[str], tried: Container[str] = ()
    ) -> str | None:
        """The first that is alike `name` in that way, the closest being 0. What is taken stays so."""
        if likeness not in self._queues:
            self._queues[likeness] = defaultdict(deque)
            for each in self.names:
                self._queues[likeness][self._key(each, likeness)].append(each)
        queue = self._queues[likeness].get(self._key(name, likeness), deque())
        while queue and queue[0] in taken:
            queue.popleft()
        return next((each for each in queue if each not in taken and each not in tried), None)

    def _key(self, name: str, likeness: int) -> Hashable:
        _, numbers, _, words = spelling(name)
        shared, layer = frozenset(each for each in words if each in self._words), layer_of(name)[1]
        return (
            (numbers, shared),
            (numbers, words[-3:]),
            (numbers, words[-2:]),
            (layer, shared),
            (layer, words[-1:]),
            layer,
            shared,
            None,
        )[likeness]


class _Table:
    def __init__(self, twins: list[Twins]) -> None:
        self._twins, self._heads = twins, np.array([each.head for each in twins])
        self._filed: dict[Hashable, list[int]] = defaultdict(list)
        for nth, each in enumerate(twins if len(twins) > _MOST_SCANNED else ()):
            for key in (each.head.tobytes(), *_keys(each.head, _FILED_AMONG)):
                self._filed[key].append(nth)

    def nearest(self, head: Array, suits: Callable[[Twins], bool]) -> list[Twins]:
        for rows in self._candidates(head):
            gaps, found, least = distances(head, self._heads[rows]), list[Twins](), NEAR
            near = np.flatnonzero(gaps < NEAR)
            for nth in near[np.argsort(gaps[near], kind="stable")]:
                if gaps[nth] > least * _AS_NEAR:
                    break
                if suits(twins := self._twins[rows[nth]]):
                    found.append(twins)
                    least = min(least, gaps[nth])
            if found:
                return found
        return []

    def _candidates(self, head: Array) -> Iterator[Array]:
        if not self._filed:
            yield np.arange(len(self._twins))
            return
        for keys in ([head.tobytes()], _keys(head, _SOUGHT_AMONG)):
            rows = (self._filed.get(key, [])[:_MOST_SCANNED] for key in keys)
            yield np.unique(np.fromiter(itertools.chain(*rows), np.intp))


def _keys(head: Array, among: int) -> Iterable[Hashable]:
    places = np.argsort(-np.abs(head), kind="stable")[:among]
    return itertools.combinations(sorted((2 * places + (head[places] < 0)).tolist()), _KEY_VALUES)


class Heads:
    """Of one side's tensors. `words` are those that the names of both sides have."""

    def __init__(self, tensors: Mapping[str, Source], words: Container[str]) -> None:
        readable = {name: each for name, each in tensors.items() if not isinstance(each, Absent)}
        self.tensors = {
            name: each
            for name, each in readable.items()
            if each.size and dtypes.info(each.dtype).kind != "text"
        }
        self.heads = {name: head_of(each) for name, each in self.tensors.items()}
        self.shapes = {each.shape for each in self.tensors.values()}
        alike = defaultdict(list)
        for name, head in self.heads.items():
            alike[head.tobytes(), self.tensors[name].shape].append(name)
        self._twins = [
            Twins(self.heads[names[0]], shape, names, words) for (_, shape), names in alike.items()
        ]
        self.with_twins = {name for names in alike.values() if names[1:] for name in names}
        self._tables: dict[int | None, dict[Hashable, _Table]] = {}

    def nearest(
        self, head: Array, shape: Shape, axis: int | None, suits: Callable[[Twins], bool]
    ) -> list[Twins]:
        """Among those of the same size; or with an `axis`, of the same lengths on all others."""
        if axis not in self._tables:
            groups = defaultdict(list)
            for each in self._twins:
                groups[_kind(each.shape, axis)].append(each)
            self._tables[axis] = {kind: _Table(group) for kind, group in groups.items()}
        table = self._tables[axis].get(_kind(shape, axis))
        return table.nearest(head, suits) if table else []


def _kind(shape: Shape, axis: int | None) -> Hashable:
    return math.prod(shape) if axis is None else (len(shape), shape[:axis], shape[axis + 1 :])
