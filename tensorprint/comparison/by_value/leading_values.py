"""Looking tensors up by their first few values, at a cost that does not grow with their number.

A tensor's "sample" here is its first `_SAMPLE_SIZE` values in row-major order.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping

import numpy as np

from tensorprint import dtypes, nditer, trees
from tensorprint.comparison.by_value.name_parts import parse_name, split_layer
from tensorprint.dtypes import Array
from tensorprint.nditer import Shape
from tensorprint.sources.base import Absent, Source
from tensorprint.summary.downsample import to_real_float64

_SAMPLE_SIZE = 32  # This is one block of most quantised formats.
# Samples match below this relative distance. 4-bit rounding gives half of it, and chance gives 1.4.
MAX_DISTANCE = 0.25
_TIE_FACTOR = 1.001  # A distance within this factor of the smallest ties with it.
_MAX_SCANNED = 1024  # More samples than this are hashed by the positions of their largest values.
# A hash key is the positions and signs of three large values. Rounding can reorder those a little,
# so a sample is stored under each triple of its 4 largest, and sought under each of its 6 largest.
_KEY_SIZE = 3
_STORED_AMONG = 4
_SOUGHT_AMONG = 6
NAME_LEVELS = 8  # how many ever looser tests of two names `Lookalikes._name_key` offers


def read_sample(source: Source) -> Array:
    """Return a tensor's first values as floats, padded with zeros, and with 0 for NaN and inf."""
    regions = list(nditer.split_range(source.shape, range(min(source.size, _SAMPLE_SIZE))))
    pieces = [to_real_float64(np.asarray(piece)).ravel() for piece in source.read_many(regions)]
    values = np.concatenate(pieces)
    padded = np.pad(values, (0, _SAMPLE_SIZE - values.size))
    return np.asarray(np.nan_to_num(padded, posinf=0, neginf=0))


def distances(sample: Array, others: Array) -> Array:
    """Return the L2 distance from `sample` to each row of `others`, relative to the larger norm."""
    with np.errstate(all="ignore"):
        norms = np.maximum(np.linalg.norm(others, axis=-1), np.linalg.norm(sample))
        return np.asarray(np.linalg.norm(others - sample, axis=-1) / np.where(norms, norms, 1))


class Lookalikes:
    """The tensors of one checkpoint that have the same shape and sample, such as all-ones norms.

    Only their names can tell them apart. Most such groups have a single member.
    """

    def __init__(
        self, sample: Array, shape: Shape, names: list[str], shared_words: Container[str]
    ) -> None:
        self.sample, self.shape = sample, shape
        self.names = sorted(names, key=trees.natural_key)
        self._shared_words = shared_words
        self._queues: dict[int, dict[Hashable, deque[str]]] = {}  # by level, then by name key

    def find_free(
        self, name: str, level: int, taken: Container[str], tried: Container[str] = ()
    ) -> str | None:
        """Return the first member that is named like `name` and is neither `taken` nor `tried`.

        Level 0 asks for the closest likeness, and the last level for none. A name that is once in
        `taken` must stay there in later calls.
        """
        if level not in self._queues:
            self._queues[level] = defaultdict(deque)
            for member in self.names:
                self._queues[level][self._name_key(member, level)].append(member)
        queue = self._queues[level].get(self._name_key(name, level), deque())
        while queue and queue[0] in taken:
            queue.popleft()
        return next(
            (member for member in queue if member not in taken and member not in tried), None
        )

    def _name_key(self, name: str, level: int) -> Hashable:
        """Return the features on which two names must agree to be alike at this level."""
        _, numbers, _, words = parse_name(name)
        shared = frozenset(word for word in words if word in self._shared_words)
        _, layer = split_layer(name)
        keys = (
            (numbers, shared),
            (numbers, words[-3:]),
            (numbers, words[-2:]),
            (layer, shared),
            (layer, words[-1:]),
            layer,
            shared,
            None,
        )
        return keys[level]


class _NearestNeighbours:
    """A nearest-neighbour search over the samples of groups whose shapes are compatible."""

    def __init__(self, groups: list[Lookalikes]) -> None:
        self._groups = groups
        self._samples = np.array([group.sample for group in groups])
        self._buckets: dict[Hashable, list[int]] = defaultdict(list)
        if len(groups) > _MAX_SCANNED:
            for row, group in enumerate(groups):
                for key in (group.sample.tobytes(), *_hash_keys(group.sample, _STORED_AMONG)):
                    self._buckets[key].append(row)

    def find_nearest(
        self, sample: Array, accepts: Callable[[Lookalikes], bool]
    ) -> list[Lookalikes]:
        """Return the accepted group that is nearest to `sample`, with any ties, if it is near enough."""
        for rows in self._candidate_rows(sample):
            row_distances = distances(sample, self._samples[rows])
            near = np.flatnonzero(row_distances < MAX_DISTANCE)
            nearest = []
            best = MAX_DISTANCE
            for index in near[np.argsort(row_distances[near], kind="stable")]:
                if row_distances[index] > best * _TIE_FACTOR:
                    break
                if accepts(group := self._groups[rows[index]]):
                    nearest.append(group)
                    best = min(best, row_distances[index])
            if nearest:
                return nearest
        return []

    def _candidate_rows(self, sample: Array) -> Iterator[Array]:
        """Yield the rows to search: all of a small table, or else exact copies and then near ones."""
        if not self._buckets:
            yield np.arange(len(self._groups))
            return
        for keys in ([sample.tobytes()], _hash_keys(sample, _SOUGHT_AMONG)):
            buckets = (self._buckets.get(key, [])[:_MAX_SCANNED] for key in keys)
            yield np.unique(np.fromiter(itertools.chain(*buckets), np.intp))


def _hash_keys(sample: Array, among: int) -> Iterable[Hashable]:
    """Return a key for each choice of `_KEY_SIZE` values from the `among` largest in a sample."""
    positions = np.argsort(-np.abs(sample), kind="stable")[:among]
    with_signs = 2 * positions + (sample[positions] < 0)
    return itertools.combinations(sorted(with_signs.tolist()), _KEY_SIZE)


class SampleIndex:
    """The numeric tensors of one checkpoint, indexed by their samples.

    `shared_words` are the words that occur in the names of both checkpoints.
    """

    def __init__(self, tensors: Mapping[str, Source], shared_words: Container[str]) -> None:
        self.tensors = {name: source for name, source in tensors.items() if _has_numbers(source)}
        self.samples = {name: read_sample(source) for name, source in self.tensors.items()}
        self.shapes = {source.shape for source in self.tensors.values()}
        grouped = defaultdict(list)
        for name, sample in self.samples.items():
            grouped[sample.tobytes(), self.tensors[name].shape].append(name)
        self._groups = [
            Lookalikes(self.samples[names[0]], shape, names, shared_words)
            for (_, shape), names in grouped.items()
        ]
        # These tensors have a lookalike, so their samples do not identify them.
        self.ambiguous = {name for names in grouped.values() if len(names) > 1 for name in names}
        self._searches: dict[int | None, dict[Hashable, _NearestNeighbours]] = {}

    def find_nearest(
        self, sample: Array, shape: Shape, axis: int | None, accepts: Callable[[Lookalikes], bool]
    ) -> list[Lookalikes]:
        """Return the accepted groups that are nearest to `sample`, if any is near enough.

        A group must have as many elements as `shape`. If `axis` is given, it must instead have the
        lengths of `shape` on all the other axes.
        """
        if axis not in self._searches:
            by_shape = defaultdict(list)
            for group in self._groups:
                by_shape[_shape_key(group.shape, axis)].append(group)
            self._searches[axis] = {
                key: _NearestNeighbours(groups) for key, groups in by_shape.items()
            }
        search = self._searches[axis].get(_shape_key(shape, axis))
        return search.find_nearest(sample, accepts) if search else []


def _has_numbers(source: Source) -> bool:
    if isinstance(source, Absent):
        return False
    return source.size > 0 and dtypes.info(source.dtype).kind != "text"


def _shape_key(shape: Shape, axis: int | None) -> Hashable:
    """Return a key that is equal for shapes of one size, or that differ only along `axis`."""
    return math.prod(shape) if axis is None else (len(shape), shape[:axis], shape[axis + 1 :])
