"""Dask arrays: corners in one compute, and whole passes on the workers."""

from __future__ import annotations

import copy
import functools
import itertools
import math
import uuid
from collections.abc import Sequence
from typing import Any

import dask
import numpy as np

from tensorprint import dtypes, nditer
from tensorprint.dtypes import Array
from tensorprint.errors import BadValueError
from tensorprint.nditer import Region
from tensorprint.sources import map_reduce
from tensorprint.sources.base import Absent, Job, Merge, Partial, Source
from tensorprint.sources.float_mode import in_standard_mode

_MERGE_FAN_IN = 16
# Their type strings, "<f1" and "<c4", cannot be read back, so they do not survive a trip.
_UNSENDABLE = ("float8_e5m2", "complex32")
_delayed: Any = dask.delayed
_compute: Any = dask.compute


def adapt(array: Any) -> Source:
    if not any(map(math.isnan, array.shape)):
        return _Dask(array)
    return Absent(
        ["?" if math.isnan(length) else length for length in array.shape],
        array.dtype,
        "its chunk sizes are unknown; call compute_chunk_sizes() first",
        # On a copy, because it changes the array in place.
        recover=lambda: _Dask(array.copy().compute_chunk_sizes()).with_values(),
    )


class _Dask(Source):
    storage, is_lazy = "dask", True

    def __init__(self, array: Any) -> None:
        self.shape, self.dtype = tuple(map(int, array.shape)), dtypes.native_dtype(array.dtype)
        self.chunks = tuple(max(length, 1) for length in array.chunksize)
        self._declared = self._array = array
        if _disguise(self.dtype):
            self._array = array.map_blocks(_sendable, dtype=f"u{self.dtype.itemsize}")

    def with_values(self, role: str = "the tensor") -> Source:
        """Not for printing: the check would keep Dask from reading only a corner of a chunk."""
        checked = copy.copy(self)
        checked._array = self._checked()
        return checked

    def take_own_keys(self) -> None:
        """For good, since a cluster may answer a later read with what it holds under an old key."""
        self._declared = _renamed(self._declared)
        self._array = self._checked()

    def _checked(self) -> Any:
        array = self._declared
        meta = np.empty((0,) * array.ndim, self._array.dtype)
        return array.map_blocks(_AsDeclared(array.chunks), meta=meta)

    @property
    def read_unit(self) -> None:
        return None  # Dask lines chunks up by itself.

    def read(self, region: Region) -> Array:
        return self.read_many([region])[0]

    def read_many(self, regions: Sequence[Region]) -> list[Array]:
        pieces = _compute(*(self._array[region] for region in regions))
        return [_restored(piece, _disguise(self.dtype)) for piece in pieces]

    def take(self, flat: Array) -> Array:
        taken = self._array.vindex[tuple(nditer.unravel_all(flat, self.shape))].compute()
        return np.asarray(_restored(taken, _disguise(self.dtype)))

    def run_remotely(
        self, sources: Sequence[Source], job: Job[Partial], merge: Merge[Partial]
    ) -> Partial | None:
        can_travel = (isinstance(s, _Dask) or s.portable or s.random_access for s in sources)
        if not self.size or not all(can_travel):
            return None
        _keep_apart([source for source in sources if isinstance(source, _Dask)])
        edges = [list(itertools.accumulate(sizes, initial=0)) for sizes in self._array.chunks]
        regions = list(
            itertools.product(*([slice(*ends) for ends in itertools.pairwise(e)] for e in edges))
        )
        task = _delayed(_ChunkJob(job, merge, [source.dtype for source in sources]), pure=False)
        merged = _delayed(functools.partial(in_standard_mode, merge), pure=False)
        columns = [self._pieces(source, regions) for source in sources]
        level = [task(region, *pieces) for region, *pieces in zip(regions, *columns, strict=True)]
        while len(level) > 1:
            groups = range(0, len(level), _MERGE_FAN_IN)
            level = [merged(level[start : start + _MERGE_FAN_IN]) for start in groups]
        result: Partial = level[0].compute()
        return result

    def _pieces(self, source: Source, regions: list[Region]) -> list[Any]:
        if isinstance(source, _Dask):
            return list(source._array.rechunk(self._array.chunks).to_delayed().ravel())
        if source.portable:
            return [_delayed(_read_sendable)(source, region) for region in regions]
        return [_delayed(_read_sendable(source, region), traverse=False) for region in regions]


def _keep_apart(sources: Sequence[_Dask]) -> None:
    """One graph has one task for each key, so two arrays of one `name=` would become one array."""
    if any(_keys_clash(a._declared, b._declared) for a, b in itertools.combinations(sources, 2)):
        for source in sources:
            source.take_own_keys()


def _keys_clash(*arrays: Any) -> bool:
    """Layers that are one object are a common ancestor, which is still computed only once."""
    left, right = ({id(layer): layer for layer in each.dask.layers.values()} for each in arrays)
    keys = {key for n in left.keys() - right.keys() for key in left[n].get_output_keys()}
    return any(not keys.isdisjoint(right[n].get_output_keys()) for n in right.keys() - left.keys())


def _renamed(array: Any) -> Any:
    """The same tasks under new keys. Dask's own `clone` leaves some references to the old ones."""
    from dask import _task_spec

    specs: Any = _task_spec
    token = uuid.uuid4().hex
    # What a cluster already holds is no task here, and keeps its key.
    tasks = specs.convert_legacy_graph(dict(array.dask))
    keys = {old: (f"input-{token}", nth) for nth, old in enumerate(tasks)}
    graph: dict[Any, Any] = {
        keys[old]: task.substitute(keys, key=keys[old]) for old, task in tasks.items()
    }
    name = f"apart-{token}"
    for index in np.ndindex(array.numblocks):
        old = (array.name, *index)
        graph[(name, *index)] = specs.Alias((name, *index), keys.get(old, old))
    return type(array)(graph, name, array.chunks, meta=array._meta)


class _AsDeclared:
    """Dask believes what an array declares of its chunks, and never checks what they come out as."""

    def __init__(self, chunks: Sequence[Sequence[int]]) -> None:
        self._chunks = chunks

    def __call__(self, chunk: Any, block_id: Sequence[int] = ()) -> Array:
        values = _restored(chunk, None)
        shape = [int(sizes[n]) for sizes, n in zip(self._chunks, block_id, strict=True)]
        if list(values.shape) != shape:
            raise BadValueError(
                f"chunk {list(block_id)} of a Dask array came out with shape {list(values.shape)},"
                f" not the declared {shape}; give map_blocks the true chunks="
            )
        return _sendable(values)


class _ChunkJob:
    """Runs a job over one chunk in bounded tasks. An object, so that Dask does not look inside."""

    def __init__(self, job: Job[Any], merge: Merge[Any], declared: list[dtypes.DType]) -> None:
        self._job, self._merge, self._disguises = job, merge, list(map(_disguise, declared))
        self._declared = [dtypes.info(dtype) for dtype in declared]

    def __call__(self, chunk: Region, *pieces: Any) -> Any:
        return in_standard_mode(self._run, chunk, pieces)  # A worker has a mode of its own.

    def _run(self, chunk: Region, pieces: Sequence[Any]) -> Any:
        arrays = list(map(_restored, pieces, self._disguises))
        for array, declared in zip(arrays, self._declared, strict=True):
            found = dtypes.info(array.dtype)
            # A comparison takes its rule from the declared type, which would be too loose.
            if len(arrays) > 1 and found.format and declared.format and found.bits > declared.bits:
                raise BadValueError(
                    f"a chunk of a Dask array came out as {found.name}, not the declared {declared.name};"
                    " give map_blocks the true dtype="
                )
        partials = []
        for part in nditer.row_major_blocks(arrays[0].shape, map_reduce.TASK_SIZE):
            region = tuple(
                slice(c.start + p.start, c.start + p.stop) for c, p in zip(chunk, part, strict=True)
            )
            with np.errstate(all="ignore"):
                partials.append(
                    self._job(region, [nditer.part_of(array, part) for array in arrays])
                )
        return self._merge(partials)


def _disguise(dtype: dtypes.DType) -> str | None:
    name = dtypes.info(dtype).name
    return name if name in _UNSENDABLE else None


def _sendable(values: Array) -> Array:
    return dtypes.codes(values) if _disguise(values.dtype) else values


def _read_sendable(source: Source, region: Region) -> Array:
    return _sendable(source.read(region))


def _restored(piece: Any, disguise: str | None) -> Array:
    values = dtypes.native(np.asanyarray(piece.toarray() if hasattr(piece, "toarray") else piece))
    return values.view(dtypes.parse_dtype(disguise)) if disguise else values
