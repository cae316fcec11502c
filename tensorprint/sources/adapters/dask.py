"""Dask arrays. The regions to print are fetched in one compute, and reductions run on the workers."""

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

_MERGE_FAN_IN = 16  # partial results that one task merges
# NumPy cannot parse their type strings, "<f1" and "<c4", so these travel as unsigned integers.
_UNSERIALIZABLE = ("float8_e5m2", "complex32")
_delayed: Any = dask.delayed
_compute: Any = dask.compute


def adapt(array: Any) -> Source:
    """Return the source for a Dask array."""
    if not any(map(math.isnan, array.shape)):
        return _DaskSource(array)
    return Absent(
        ["?" if math.isnan(length) else length for length in array.shape],
        array.dtype,
        "its chunk sizes are unknown; call compute_chunk_sizes() first",
        # A copy is used, because `compute_chunk_sizes` changes the array in place.
        recover=lambda: _DaskSource(array.copy().compute_chunk_sizes()).with_values(),
    )


class _DaskSource(Source):
    """A Dask array whose chunk sizes are known."""

    storage, is_lazy = "dask", True

    def __init__(self, array: Any) -> None:
        self.shape, self.dtype = tuple(map(int, array.shape)), dtypes.native_dtype(array.dtype)
        self.chunks = tuple(max(length, 1) for length in array.chunksize)
        self._declared = array  # as the user gave it
        self._array = array  # as it is computed: perhaps as integers, or with checks
        if _unserializable_name(self.dtype):
            self._array = array.map_blocks(_to_serializable, dtype=f"u{self.dtype.itemsize}")

    def with_values(self, role: str = "the tensor") -> Source:
        """Return a copy that checks the shape of each chunk.

        Printing goes without the check, which would keep Dask from reading only a corner of a
        chunk.
        """
        checked = copy.copy(self)
        checked._array = self._with_shape_check()
        return checked

    def rename_keys(self) -> None:
        """Give this array's tasks new keys.

        The change is permanent, because a cluster may have cached results under the old keys.
        """
        self._declared = _with_new_keys(self._declared)
        self._array = self._with_shape_check()

    def _with_shape_check(self) -> Any:
        array = self._declared
        meta = np.empty((0,) * array.ndim, self._array.dtype)
        return array.map_blocks(_ChunkShapeCheck(array.chunks), meta=meta)

    @property
    def read_unit(self) -> None:
        return None  # Dask aligns the chunks of two arrays by itself.

    def read(self, region: Region) -> Array:
        return self.read_many([region])[0]

    def read_many(self, regions: Sequence[Region]) -> list[Array]:
        pieces = _compute(*(self._array[region] for region in regions))
        return [_from_serializable(piece, _unserializable_name(self.dtype)) for piece in pieces]

    def take(self, flat: Array) -> Array:
        taken = self._array.vindex[tuple(nditer.unravel_all(flat, self.shape))].compute()
        return np.asarray(_from_serializable(taken, _unserializable_name(self.dtype)))

    def run_remotely(
        self, sources: Sequence[Source], job: Job[Partial], merge: Merge[Partial]
    ) -> Partial | None:
        """Run `job` on each of this array's chunks, and merge the results in a tree of tasks."""
        can_be_sent = all(
            isinstance(source, _DaskSource) or source.portable or source.random_access
            for source in sources
        )
        if not self.size or not can_be_sent:
            return None
        _separate_clashing_keys([source for source in sources if isinstance(source, _DaskSource)])
        regions = _chunk_regions(self._array.chunks)
        run_job = _delayed(_ChunkJob(job, merge, [source.dtype for source in sources]), pure=False)
        run_merge = _delayed(functools.partial(in_standard_mode, merge), pure=False)
        chunks = [self._delayed_chunks(source, regions) for source in sources]
        tasks = [run_job(region, *pieces) for region, *pieces in zip(regions, *chunks, strict=True)]
        while len(tasks) > 1:
            starts = range(0, len(tasks), _MERGE_FAN_IN)
            tasks = [run_merge(tasks[start : start + _MERGE_FAN_IN]) for start in starts]
        result: Partial = tasks[0].compute()
        return result

    def _delayed_chunks(self, source: Source, regions: list[Region]) -> list[Any]:
        """Return a task for each region of `source`. A portable source is read on the workers."""
        if isinstance(source, _DaskSource):
            return list(source._array.rechunk(self._array.chunks).to_delayed().ravel())
        if source.portable:
            return [_delayed(_read_serializable)(source, region) for region in regions]
        return [_delayed(_read_serializable(source, region), traverse=False) for region in regions]


def _chunk_regions(chunks: Sequence[Sequence[int]]) -> list[Region]:
    """Return the region of each chunk in row-major order, given the chunk lengths on each axis."""
    slices = []
    for lengths in chunks:
        edges = itertools.accumulate(lengths, initial=0)
        slices.append([slice(start, stop) for start, stop in itertools.pairwise(edges)])
    return list(itertools.product(*slices))


def _separate_clashing_keys(sources: Sequence[_DaskSource]) -> None:
    """Give the arrays new task keys if two of them use one key for different tasks.

    Dask would otherwise take those tasks to be the same, and compare an array with itself.
    """
    if any(_keys_clash(a._declared, b._declared) for a, b in itertools.combinations(sources, 2)):
        for source in sources:
            source.rename_keys()


def _keys_clash(*arrays: Any) -> bool:
    """Return whether two arrays have different tasks under one key. Shared layers do not count."""
    left, right = ({id(layer): layer for layer in array.dask.layers.values()} for array in arrays)
    keys = {key for n in left.keys() - right.keys() for key in left[n].get_output_keys()}
    return any(not keys.isdisjoint(right[n].get_output_keys()) for n in right.keys() - left.keys())


def _with_new_keys(array: Any) -> Any:
    """Return the same array with new task keys. Dask's own `clone` keeps some of the old ones."""
    from dask import _task_spec

    specs: Any = _task_spec
    token = uuid.uuid4().hex
    # A result that a cluster already holds has no task in this graph, and so keeps its key.
    tasks = specs.convert_legacy_graph(dict(array.dask))
    keys = {old: (f"input-{token}", number) for number, old in enumerate(tasks)}
    graph: dict[Any, Any] = {
        keys[old]: task.substitute(keys, key=keys[old]) for old, task in tasks.items()
    }
    name = f"apart-{token}"
    for index in np.ndindex(array.numblocks):
        old = (array.name, *index)
        graph[(name, *index)] = specs.Alias((name, *index), keys.get(old, old))
    return type(array)(graph, name, array.chunks, meta=array._meta)


class _ChunkShapeCheck:
    """Checks that each chunk has its declared shape, which Dask takes on trust."""

    def __init__(self, chunks: Sequence[Sequence[int]]) -> None:
        self._chunks = chunks

    def __call__(self, chunk: Any, block_id: Sequence[int] = ()) -> Array:
        values = _from_serializable(chunk, None)
        shape = [int(sizes[n]) for sizes, n in zip(self._chunks, block_id, strict=True)]
        if list(values.shape) != shape:
            raise BadValueError(
                f"chunk {list(block_id)} of a Dask array came out with shape {list(values.shape)},"
                f" not the declared {shape}; give map_blocks the true chunks="
            )
        return _to_serializable(values)


class _ChunkJob:
    """Runs a job over one chunk, block by block. It is a class so that Dask treats it as opaque."""

    def __init__(self, job: Job[Any], merge: Merge[Any], declared: list[dtypes.DType]) -> None:
        self._job, self._merge, self._dtype_names = (
            job,
            merge,
            list(map(_unserializable_name, declared)),
        )
        self._declared = [dtypes.info(dtype) for dtype in declared]

    def __call__(self, chunk: Region, *pieces: Any) -> Any:
        return in_standard_mode(self._run, chunk, pieces)  # A worker has its own float mode.

    def _run(self, chunk: Region, pieces: Sequence[Any]) -> Any:
        arrays = list(map(_from_serializable, pieces, self._dtype_names))
        if len(arrays) > 1:
            self._check_dtypes(arrays)
        partials = []
        for part in nditer.row_major_blocks(arrays[0].shape, map_reduce.TASK_SIZE):
            blocks = [nditer.view_region(array, part) for array in arrays]
            with np.errstate(all="ignore"):
                partials.append(self._job(nditer.offset_region(chunk, part), blocks))
        return self._merge(partials)

    def _check_dtypes(self, arrays: Sequence[Array]) -> None:
        """Refuse floats that are wider than declared, since the default tolerance would be too loose."""
        for array, declared in zip(arrays, self._declared, strict=True):
            real = dtypes.info(array.dtype)
            if real.format and declared.format and real.bits > declared.bits:
                raise BadValueError(
                    f"a chunk of a Dask array came out as {real.name}, not the declared"
                    f" {declared.name}; give map_blocks the true dtype="
                )


def _unserializable_name(dtype: dtypes.DType) -> str | None:
    """Return the name of a dtype that has to travel as integers, and None for any other."""
    name = dtypes.info(dtype).name
    return name if name in _UNSERIALIZABLE else None


def _to_serializable(values: Array) -> Array:
    return dtypes.codes(values) if _unserializable_name(values.dtype) else values


def _read_serializable(source: Source, region: Region) -> Array:
    return _to_serializable(source.read(region))


def _from_serializable(piece: Any, dtype_name: str | None) -> Array:
    """Return a computed chunk as a dense array, viewed as the dtype `dtype_name` if one is given."""
    values = dtypes.to_native_order(
        np.asanyarray(piece.toarray() if hasattr(piece, "toarray") else piece)
    )
    return values.view(dtypes.parse_dtype(dtype_name)) if dtype_name else values
