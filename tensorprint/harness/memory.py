"""Copies of tensors that lie in memory as the originals do, with guard bands around them.

A copy keeps its strides, storage offset and alignment, and tensors that overlap still overlap.
"""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from tensorprint import dtypes, trees
from tensorprint.dtypes import Array, DType
from tensorprint.harness.tensors import framework_of, to_host
from tensorprint.sources.resolve import Backed, as_source, is_tensor

# What the guard bands and the gaps of a float tensor hold. Those of other tensors repeat the
# tensor's own values, so that a misread index is still in range.
Fill: TypeAlias = Literal["numbers", "nan", "zeros"]

_ALIGNMENT = 256  # bytes: the most that an allocator or a vector load cares about
_PATTERN_BYTES = 4096
_BAND_BYTES = (2**14, 2**22)  # A band is as long as the tensor, within these limits.
_BAND_VALUES = (50, 100)  # in size: enough to change any result that counts them


class Placement(NamedTuple):
    """Where a tensor lies, in bytes."""

    address: int  # of its first element
    strides: tuple[int, ...]
    storage_offset: int = 0


class StrayWrite(NamedTuple):
    """Bytes that changed in a guard band, or in the gaps between a tensor's elements."""

    name: str
    where: Literal["before", "between", "after"]
    distance: int  # in elements, to the furthest write; for "between", from the first element
    elements: int


def has_strides(tensor: Any) -> bool:
    """Whether its layout is ours to choose. A JAX array, for one, has none."""
    if framework_of(tensor) == "torch":
        torch = sys.modules["torch"]
        return bool(
            type(tensor) in (torch.Tensor, torch.nn.Parameter)
            and tensor.layout == torch.strided
            and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)
            and not (tensor.is_conj() or tensor.is_neg())
        )
    return (
        type(tensor) in (np.ndarray, np.memmap)
        and not tensor.dtype.hasobject
        and tensor.itemsize > 0
    )


def placement_of(tensor: Any) -> Placement:
    if framework_of(tensor) == "numpy":
        return Placement(tensor.ctypes.data, tensor.strides)
    strides = tuple(step * tensor.itemsize for step in tensor.stride())
    return Placement(tensor.data_ptr(), strides, tensor.storage_offset() * tensor.itemsize)


class _Member(NamedTuple):
    """A tensor's values, and where they are to lie."""

    name: str
    values: Any
    placement: Placement

    @property
    def extent(self) -> tuple[int, int]:
        """Its lowest address, and the one past its highest."""
        address, strides, _ = self.placement
        reaches = [(n - 1) * step for n, step in zip(self.values.shape, strides, strict=True)]
        low = address + sum(reach for reach in reaches if reach < 0)
        return low, address + sum(reach for reach in reaches if reach > 0) + self.values.itemsize


class Copies:
    """Copies of tensors by name. `placements` moves some, and `values` gives some other contents.

    Other contents have the same shape. If their dtype is wider, the layout is scaled up to fit.
    """

    def __init__(
        self,
        originals: Mapping[str, Any],
        *,
        values: Mapping[str, Any] | None = None,
        placements: Mapping[str, Placement] | None = None,
        fill: Fill | Mapping[str, Fill] = "numbers",
    ) -> None:
        contents, placements = {**originals, **(values or {})}, placements or {}
        self.tensors: dict[str, Any] = {}
        self._blocks: list[_Block] = []
        staying = {name: x for name, x in originals.items() if name not in placements}
        groups = overlapping_groups(staying) + [[name] for name in placements]
        for group in groups:
            members = [
                _Member(
                    name,
                    contents[name],
                    placements.get(name) or _scaled(originals[name], contents[name].itemsize),
                )
                for name in group
            ]
            own_fill = fill if isinstance(fill, str) else fill.get(group[0], "numbers")
            self._blocks.append(_Block(members, own_fill))
            self.tensors |= self._blocks[-1].tensors
        first_names: dict[int, str] = {}
        for name, original in originals.items():
            if name not in self.tensors:
                self.tensors[name] = copy_tensor(contents[name])
            if name not in placements:  # A tensor that is passed twice stays one object.
                self.tensors[name] = self.tensors[first_names.setdefault(id(original), name)]

    def stray_writes(self) -> list[StrayWrite]:
        return [write for block in self._blocks for write in block.stray_writes()]


def overlapping_groups(tensors: Mapping[str, Any]) -> list[list[str]]:
    """The names of the tensors that have a layout, grouped by whether their memory overlaps."""
    spans = [
        (framework_of(x), str(getattr(x, "device", "")), *_Member(name, x, placement_of(x)).extent)
        for name, x in tensors.items()
        if has_strides(x) and 0 not in x.shape
    ]
    names = [name for name, x in tensors.items() if has_strides(x) and 0 not in x.shape]
    groups: list[list[str]] = []
    last_place, end = None, 0
    for (framework, device, low, high), name in sorted(zip(spans, names, strict=True)):
        if (framework, device) != last_place or low >= end:
            groups.append([])
            last_place, end = (framework, device), high
        groups[-1].append(name)
        end = max(end, high)
    return [sorted(group, key=names.index) for group in groups]


def copy_tensor(tensor: Any) -> Any:
    """A copy in whatever layout its own library gives it."""
    if isinstance(tensor, Backed):
        return np.array(tensor)
    if framework_of(tensor) == "torch":
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)
    if isinstance(tensor, np.ndarray):
        return tensor.copy("K")
    return tensor.copy() if hasattr(tensor, "copy") and is_tensor(tensor) else copy.deepcopy(tensor)


def collect_tensors(arguments: Mapping[str, Any], *, objects: bool = False) -> dict[str, Any]:
    """Every tensor in a call's arguments, named as in `x`, `cache.keys` or `pair[0]`."""
    tensors = {}
    for name, argument in arguments.items():
        for path, leaf in trees.leaves(argument, is_tensor, objects=objects).items():
            if is_tensor(leaf):
                suffix = "" if leaf is argument else path if path.startswith("[") else f".{path}"
                tensors[f"{name}{suffix}"] = leaf
    return tensors


def substitute_tensors(
    arguments: Mapping[str, Any], originals: Mapping[str, Any], tensors: Mapping[str, Any]
) -> dict[str, Any]:
    """A deep copy of `arguments`, with `tensors` in place of the `originals` of the same names."""
    # deepcopy keeps the containers' types, and takes from its memo what is already copied.
    memo = {id(originals[name]): tensor for name, tensor in tensors.items()}
    return {
        name: tensors[name] if name in tensors else copy.deepcopy(argument, memo)
        for name, argument in arguments.items()
    }


def _scaled(original: Any, itemsize: int) -> Placement:
    address, strides, storage_offset = placement_of(original)
    scale = itemsize // original.itemsize
    return Placement(address * scale, tuple(s * scale for s in strides), storage_offset * scale)


class _Block:
    """One allocation: a guard band, tensors that overlap, and another guard band."""

    def __init__(self, members: list[_Member], fill: Fill) -> None:
        self._members = members
        first = members[0].values
        self._is_torch = framework_of(first) == "torch"
        self._low = min(member.extent[0] for member in members)
        self._high = max(member.extent[1] for member in members)
        band = int(np.clip(self._high - self._low, *_BAND_BYTES))
        # All addresses here are those of the originals. `_start` is that of `_bytes[0]`.
        self._start = (self._low - band) // _ALIGNMENT * _ALIGNMENT
        length = -(-(self._high + band - self._start) // _PATTERN_BYTES) * _PATTERN_BYTES
        self._storage_start = min(m.placement.address - m.placement.storage_offset for m in members)
        lead = max(-(-(self._start - self._storage_start) // _ALIGNMENT) * _ALIGNMENT, 0)
        self._pattern: Any = _pattern(first, fill)
        raw: Any
        if self._is_torch:
            torch = sys.modules["torch"]
            self._pattern = torch.tensor(self._pattern, device=first.device)
            raw = torch.empty(lead + length + _ALIGNMENT, dtype=torch.uint8, device=first.device)
        else:
            raw = np.empty(lead + length + _ALIGNMENT, np.uint8)
        skip = lead + -placement_of(raw).address % _ALIGNMENT
        self._bytes = raw[skip : skip + length]
        self._bytes.reshape(-1, _PATTERN_BYTES)[...] = self._pattern
        place = self._place_torch if self._is_torch else self._place_numpy
        self.tensors = {member.name: place(member) for member in members}

    def _place_numpy(self, member: _Member) -> Array:
        values, (address, strides, _) = member.values, member.placement
        placed = np.ndarray(values.shape, values.dtype, self._bytes, address - self._start, strides)
        placed[...] = values
        return placed

    @functools.cached_property
    def _storage(self) -> tuple[Any, int]:
        """A torch storage for the members, and the address that its first byte stands for."""
        storage, skip = self._bytes.untyped_storage(), self._bytes.storage_offset()
        if storage.device.type not in ("cpu", "cuda"):  # Elsewhere a storage cannot be sliced.
            return storage, self._start - skip
        # It starts after the first band, so that the storage offsets stay what they were.
        begin = skip + self._storage_start - self._start
        return storage[begin : skip + len(self._bytes)], self._storage_start

    def _place_torch(self, member: _Member) -> Any:
        torch, values, (address, strides, _) = sys.modules["torch"], member.values, member.placement
        storage, origin = self._storage
        steps = [step // values.itemsize for step in strides]
        placed = torch.empty(0, dtype=values.dtype, device=values.device)
        placed.set_(storage, (address - origin) // values.itemsize, values.shape, steps)
        once = tuple(slice(None) if step else slice(1) for step in steps)  # for a stride of 0
        if values.requires_grad and not values.is_leaf and all(steps):
            # Not a leaf, as the original is not, so that it may be changed in place.
            with torch.enable_grad():
                return placed.copy_(values.detach().requires_grad_())
        placed[once].copy_(values.detach()[once])
        if isinstance(values, torch.nn.Parameter):
            return torch.nn.Parameter(placed, values.requires_grad)
        return placed.requires_grad_(values.requires_grad)

    def stray_writes(self) -> Iterator[StrayWrite]:
        changed = (self._bytes.reshape(-1, _PATTERN_BYTES) != self._pattern).reshape(-1)
        for _, values, (address, strides, _) in self._members:
            shape, steps, at = (
                (*values.shape, values.itemsize),
                (*strides, 1),
                address - self._start,
            )
            if self._is_torch:
                changed.as_strided(shape, steps, at).fill_(False)
            else:
                np.ndarray(shape, bool, changed, at, steps)[...] = False
        if not changed.any():
            return
        addresses = np.flatnonzero(to_host(changed)) + self._start
        first = min(self._members, key=lambda member: member.extent[0])
        last = max(self._members, key=lambda member: member.extent[1])
        itemsize = first.values.itemsize
        slots = np.unique((addresses - self._low) // itemsize)
        end = -(-(self._high - self._low) // itemsize)
        if (before := slots[slots < 0]).size:
            yield StrayWrite(first.name, "before", int(-before[0]), before.size)
        if (between := slots[(slots >= 0) & (slots < end)]).size:
            yield StrayWrite(first.name, "between", int(between[0]), between.size)
        if (after := slots[slots >= end]).size:
            yield StrayWrite(last.name, "after", int(after[-1] - end + 1), after.size)


def _pattern(tensor: Any, fill: Fill) -> Array:
    """The bytes that are repeated through a block."""
    dtype = as_source(tensor).dtype
    if dtypes.info(dtype).format is None:
        own = to_host(tensor.reshape(-1)[:_PATTERN_BYTES])
        shuffled = np.random.default_rng(0).permutation(own)
        return np.resize(shuffled.view(np.uint8), _PATTERN_BYTES)
    return _float_pattern(dtype, fill)


@functools.cache
def _float_pattern(dtype: DType, fill: Fill) -> Array:
    fmt = dtypes.info(dtype).format
    if fill != "numbers" or fmt is None:
        return np.full(_PATTERN_BYTES, 255 if fill == "nan" else 0, np.uint8)
    random, count = np.random.default_rng(0), _PATTERN_BYTES // dtype.itemsize
    values = np.minimum(random.uniform(*_BAND_VALUES, count), fmt.largest)
    if fmt.signed:
        values *= random.choice([-1, 1], count)
    return np.resize(values.astype(dtype).view(np.uint8), _PATTERN_BYTES)
