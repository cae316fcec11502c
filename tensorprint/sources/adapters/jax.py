"""JAX arrays. Work on one accelerator stays there; on the CPU, NumPy does it."""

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
    is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    if reason := _why_absent(array):
        return Absent(array.shape, str(array.dtype) if is_key else np.dtype(array.dtype), reason)
    storage = str(array.dtype) if is_key else None
    if is_key:
        with _default_jax():
            array = jax.random.key_data(array)
    devices = array.devices()
    if len(devices) == 1 and _on_host(array):
        return ArraySource(np.asarray(array), storage)
    if len(devices) == 1 and _is_offloaded(array):
        with _default_jax():
            return ArraySource(np.asarray(array), storage)
    return (_OnOneDevice if len(devices) == 1 else _Sharded)(array, storage)


@contextmanager
def _default_jax() -> Iterator[None]:
    """Without the caller's settings, which are meant for their operations and would stop ours."""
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
    """What `jax.set_mesh(None)` does, which is refused inside jit."""
    settings = jax_config.device_context, jax_config.abstract_mesh_context_manager
    nothing = empty_concrete_mesh, jax.sharding.AbstractMesh((), ())
    before = [each.swap_local(value) for each, value in zip(settings, nothing, strict=True)]
    try:
        yield
    finally:
        for each, value in zip(settings, before, strict=True):
            each.set_local(value)


def _why_absent(array: Any) -> str | None:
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
    """An accelerator does not compute on an array that it keeps in the host's memory."""
    return array.sharding.memory_kind in ("pinned_host", "unpinned_host")


class _Sharded(Source):
    """Read shard by shard: indexing compiles for each shape, and np.asarray gathers it all."""

    may_be_masked = False

    def __init__(self, array: Any, storage: str | None) -> None:
        self.shape, self.dtype, self.storage = array.shape, np.dtype(array.dtype), storage
        devices = sorted(array.devices(), key=lambda device: device.id)
        first = devices[0]
        self.device = (
            str(first) if len(devices) == 1 else f"{len(devices)} {first.platform} devices"
        )
        self._shards = {  # By extent, so that replicas count once.
            tuple(
                range(n)[part] for part, n in zip(shard.index, self.shape, strict=True)
            ): shard.data
            for shard in array.addressable_shards
        }

    def read(self, region: Region) -> Array:
        values = np.empty(nditer.region_shape(region), self.dtype)
        for extent, shard in self._shards.items():
            overlaps = [
                nditer.overlap(part, held) for part, held in zip(region, extent, strict=True)
            ]
            if all(target.start < target.stop for target, _ in overlaps):
                local = tuple(part for _, part in overlaps)
                with _default_jax():
                    is_here = _on_host(shard) or _is_offloaded(shard)
                    piece = np.asarray(shard)[local] if is_here else np.asarray(shard[local])
                values[tuple(target for target, _ in overlaps)] = piece
        return values


class _OnOneDevice(_Sharded):
    def __init__(self, array: Any, storage: str | None) -> None:
        super().__init__(array, storage)
        (self._array,) = self._shards.values()  # Free of any mesh, whose axes would limit indexing.

    def take(self, flat: Array) -> Array:
        # Padded to a power of two, since each new length is compiled anew.
        padded = np.resize(flat, 1 << flat.size.bit_length())
        with _default_jax():
            return np.asarray(self._array[tuple(nditer.unravel_all(padded, self.shape))])[
                : flat.size
            ]

    def on_device(self) -> Device | None:
        described = dtypes.info(self.dtype)
        return _JaxDevice(self._array) if described.bits >= 8 or described.kind == "bool" else None


class _JaxDevice(Device):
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
        with _default_jax(), jax.default_device(self.place):
            yield
