"""JAX arrays. Those on one accelerator are reduced there, and those on the CPU by NumPy."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax._src import config as jax_config
from jax._src.mesh import empty_concrete_mesh

from tensorprint import dtypes, nditer
from tensorprint.dtypes import Array
from tensorprint.nditer import Region
from tensorprint.sources.base import Absent, ArraySource, Device, Source


def adapt(array: Any) -> Source:
    """Return the source for a JAX array. A PRNG key is read as its integer data."""
    is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    if reason := _why_absent(array):
        return Absent(array.shape, str(array.dtype) if is_key else np.dtype(array.dtype), reason)
    storage = str(array.dtype) if is_key else None
    if is_key:
        with _default_settings():
            array = jax.random.key_data(array)
    devices = array.devices()
    if len(devices) == 1 and _on_host(array):
        return ArraySource(np.asarray(array), storage)
    if len(devices) == 1 and _is_offloaded(array):
        with _default_settings():
            return ArraySource(np.asarray(array), storage)
    return (_SingleDeviceSource if len(devices) == 1 else _ShardedSource)(array, storage)


@contextmanager
def _default_settings() -> Iterator[None]:
    """Suspend the caller's JAX settings, such as `debug_nans`, which would break our operations."""
    with (
        jax.ensure_compile_time_eval(),  # Inside jit, a slice would be a tracer.
        jax.enable_x64(True),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.transfer_guard("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.no_tracing(False),
        _no_mesh(),
    ):
        yield


@contextmanager
def _no_mesh() -> Iterator[None]:
    """Do what `jax.set_mesh(None)` does. That function itself is refused inside jit."""
    concrete, abstract = jax_config.device_context, jax_config.abstract_mesh_context_manager
    old_concrete = concrete.swap_local(empty_concrete_mesh)
    old_abstract = abstract.swap_local(jax.sharding.AbstractMesh((), ()))
    try:
        yield
    finally:
        concrete.set_local(old_concrete)
        abstract.set_local(old_abstract)


def _why_absent(array: Any) -> str | None:
    """Return the reason why the array's values cannot be read, or None if they can."""
    if isinstance(array, jax.core.Tracer):
        return "a tracer has none yet; use jax.debug.callback(tp.print_tensor, x)"
    if isinstance(array, jax.ShapeDtypeStruct):
        return "a ShapeDtypeStruct has no data"
    if array.is_deleted():
        return "the array was deleted or donated"
    if getattr(getattr(array.sharding, "spec", None), "unreduced", None):
        return "it holds partial sums; reduce it first, as with jax.sharding.reshard"
    if not (array.is_fully_addressable or array.is_fully_replicated):
        return "other processes hold some of its shards"
    return None


def _on_host(array: Any) -> bool:
    return all(device.platform == "cpu" for device in array.devices())


def _is_offloaded(array: Any) -> bool:
    """Return whether an accelerator keeps the array in host memory, and so cannot compute on it."""
    return array.sharding.memory_kind in ("pinned_host", "unpinned_host")


class _ShardedSource(Source):
    """An array that is read shard by shard.

    Indexing the whole array would compile for each shape, and `np.asarray` would gather all of it.
    """

    may_be_masked = False

    def __init__(self, array: Any, storage: str | None) -> None:
        self.shape, self.dtype, self.storage = array.shape, np.dtype(array.dtype), storage
        devices = sorted(array.devices(), key=lambda device: device.id)
        first = devices[0]
        self.device = (
            str(first) if len(devices) == 1 else f"{len(devices)} {first.platform} devices"
        )
        # Keyed by the ranges that a shard covers, so that replicas count once.
        self._shards: dict[tuple[range, ...], Any] = {}
        for shard in array.addressable_shards:
            axes = zip(shard.index, self.shape, strict=True)
            self._shards[tuple(range(length)[part] for part, length in axes)] = shard.data

    def read(self, region: Region) -> Array:
        values = np.empty(nditer.region_shape(region), self.dtype)
        for extent, shard in self._shards.items():
            overlaps = [
                nditer.intersect_slice(part, held)
                for part, held in zip(region, extent, strict=True)
            ]
            if all(target.start < target.stop for target, _ in overlaps):
                local = tuple(part for _, part in overlaps)
                with _default_settings():
                    is_here = _on_host(shard) or _is_offloaded(shard)
                    piece = np.asarray(shard)[local] if is_here else np.asarray(shard[local])
                values[tuple(target for target, _ in overlaps)] = piece
        return values


class _SingleDeviceSource(_ShardedSource):
    """An array on one accelerator."""

    def __init__(self, array: Any, storage: str | None) -> None:
        super().__init__(array, storage)
        # The shard belongs to no mesh, whose axes would restrict indexing.
        (self._array,) = self._shards.values()

    def take(self, flat: Array) -> Array:
        # Padded to a power of two, since each new length is compiled anew.
        padded = np.resize(flat, 1 << flat.size.bit_length())
        with _default_settings():
            taken = np.asarray(self._array[tuple(nditer.unravel_all(padded, self.shape))])
        return taken[: flat.size]

    def on_device(self) -> Device | None:
        type_info = dtypes.info(self.dtype)
        return _JaxDevice(self._array) if type_info.bits >= 8 or type_info.kind == "bool" else None


class _JaxDevice(Device):
    """The accelerator that holds one JAX array. XLA flushes subnormals, and TPUs lack float64."""

    keeps_subnormals = False

    def __init__(self, array: Any) -> None:
        self._array, self.xp, (self.place,) = array, jax.numpy, array.devices()
        self.has_float64 = self.place.platform in ("cpu", "gpu")

    def codes(self, region: Region) -> Any:
        return self._array[region].view(f"i{self._array.dtype.itemsize}")

    def put(self, values: Array) -> Any:
        return jax.device_put(values, self.place)

    def get(self, values: Any) -> Array:
        return np.asarray(values)

    @contextmanager
    def active(self) -> Iterator[None]:
        with _default_settings(), jax.default_device(self.place):
            yield
