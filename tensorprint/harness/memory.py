"""Copies of tensors that lie in memory as the originals do, with guard bands around them.

A copy keeps its strides, storage offset and alignment, and tensors that overlap still overlap. The
guard bands, and the gaps that strides leave, hold a known pattern, so that a stray write shows.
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
from tensorprint.sources.resolve import SourceWrapper, as_source, is_tensor

# What the guard bands and the gaps of a float tensor hold. Those of any other tensor repeat its own
# values, so that an index that is read from there is still in range.
BandFill: TypeAlias = Literal["numbers", "nan", "zeros"]

_ALIGNMENT = 256  # bytes; no allocator or vector load needs more
_PATTERN_BYTES = 4096
# A band is as long as its tensor, within these limits.
_MIN_BAND_BYTES, _MAX_BAND_BYTES = 2**14, 2**22
# The magnitudes of the fill "numbers", which are large enough to change any result that reads them.
_MIN_BAND_VALUE, _MAX_BAND_VALUE = 50, 100


class Placement(NamedTuple):
    """Where a tensor lies in memory. Every field counts bytes."""

    address: int  # of the first element
    strides: tuple[int, ...]
    storage_offset: int = 0


class StrayWrite(NamedTuple):
    """Elements that changed in a guard band, or in the gaps between a tensor's elements."""

    name: str
    where: Literal["before", "between", "after"]
    # In elements: from the tensor's edge to the furthest write, or for "between", from the
    # tensor's start to the first write.
    distance: int
    elements: int


def has_strides(tensor: Any) -> bool:
    """Return whether this is a NumPy array or torch tensor that can be given any strides."""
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


def is_placeable(tensor: Any) -> bool:
    """Return whether a tensor has strides and at least one element to place."""
    return has_strides(tensor) and 0 not in tensor.shape


def get_placement(tensor: Any) -> Placement:
    """Return where a NumPy array or torch tensor lies in memory."""
    if framework_of(tensor) == "numpy":
        return Placement(tensor.ctypes.data, tensor.strides)
    strides = tuple(stride * tensor.itemsize for stride in tensor.stride())
    return Placement(tensor.data_ptr(), strides, tensor.storage_offset() * tensor.itemsize)


def copy_tensor(tensor: Any) -> Any:
    """Return a copy with no guard bands, in whatever layout the tensor's own library gives it."""
    if isinstance(tensor, SourceWrapper):
        return np.array(tensor)
    if framework_of(tensor) == "torch":
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)
    if isinstance(tensor, np.ndarray):
        return tensor.copy("K")
    if hasattr(tensor, "copy") and is_tensor(tensor):
        return tensor.copy()
    return copy.deepcopy(tensor)


def collect_tensors(arguments: Mapping[str, Any], *, objects: bool = False) -> dict[str, Any]:
    """Return every tensor in a call's arguments, under names such as `x`, `cache.keys` or `pair[0]`.

    With `objects`, the search also goes into the attributes of objects such as modules.
    """
    tensors = {}
    for name, argument in arguments.items():
        for path, leaf in trees.leaves(argument, is_tensor, objects=objects).items():
            if not is_tensor(leaf):
                continue
            if leaf is argument:
                tensors[f"{name}"] = leaf
            elif path.startswith("["):
                tensors[f"{name}{path}"] = leaf
            else:
                tensors[f"{name}.{path}"] = leaf
    return tensors


def substitute_tensors(
    arguments: Mapping[str, Any], originals: Mapping[str, Any], replacements: Mapping[str, Any]
) -> dict[str, Any]:
    """Return a deep copy of `arguments` in which `replacements[name]` stands for `originals[name]`."""
    # deepcopy keeps the containers' types, and takes from its memo what it thinks is already copied.
    memo = {id(originals[name]): tensor for name, tensor in replacements.items()}
    return {
        name: replacements[name] if name in replacements else copy.deepcopy(argument, memo)
        for name, argument in arguments.items()
    }


def group_by_overlap(tensors: Mapping[str, Any]) -> list[list[str]]:
    """Return the names of the placeable tensors, in groups whose address ranges overlap."""
    names = [name for name, tensor in tensors.items() if is_placeable(tensor)]
    address_ranges = []
    for name in names:
        tensor = tensors[name]
        address_space = framework_of(tensor), str(getattr(tensor, "device", ""))
        low, high = _compute_address_range(tensor, get_placement(tensor))
        address_ranges.append((address_space, low, high, name))
    groups: list[list[str]] = []
    group_space, group_end = None, 0
    for address_space, low, high, name in sorted(address_ranges):
        if address_space != group_space or low >= group_end:
            groups.append([])
            group_space, group_end = address_space, high
        groups[-1].append(name)
        group_end = max(group_end, high)
    return [sorted(group, key=names.index) for group in groups]


class GuardedCopies:
    """Copies of named tensors, inside guard bands. The attribute `tensors` holds them.

    `values` gives some copies other contents of the same shape. If their dtype is wider than the
    original's, the strides grow to fit. `placements` gives some copies another layout, in memory of
    their own. `fill` says what the bands hold, for all tensors or for each by name.
    """

    def __init__(
        self,
        originals: Mapping[str, Any],
        *,
        values: Mapping[str, Any] | None = None,
        placements: Mapping[str, Placement] | None = None,
        fill: BandFill | Mapping[str, BandFill] = "numbers",
    ) -> None:
        contents = {**originals, **(values or {})}
        placements = placements or {}
        unmoved = {name: tensor for name, tensor in originals.items() if name not in placements}
        groups = group_by_overlap(unmoved) + [[name] for name in placements]

        self.tensors: dict[str, Any] = {}
        self._buffers: list[_GuardedBuffer] = []
        for group in groups:
            members = []
            for name in group:
                if name in placements:
                    placement = placements[name]
                else:
                    placement = _scale_placement(originals[name], contents[name].itemsize)
                members.append(_Member(name, contents[name], placement))
            group_fill = fill if isinstance(fill, str) else fill.get(group[0], "numbers")
            buffer = _GuardedBuffer(members, group_fill)
            self._buffers.append(buffer)
            self.tensors |= buffer.tensors

        first_name_by_id: dict[int, str] = {}
        for name, original in unmoved.items():
            if name not in self.tensors:
                self.tensors[name] = copy_tensor(contents[name])
            # A tensor that is passed twice stays one object.
            first_name = first_name_by_id.setdefault(id(original), name)
            self.tensors[name] = self.tensors[first_name]

    def find_stray_writes(self) -> list[StrayWrite]:
        """Return what has been written outside the copies' elements since they were made."""
        return [write for buffer in self._buffers for write in buffer.find_stray_writes()]


class _Member(NamedTuple):
    """One of the tensors in a guarded buffer: its values, and where they are to lie."""

    name: str
    values: Any
    placement: Placement

    @property
    def low(self) -> int:
        return _compute_address_range(self.values, self.placement)[0]

    @property
    def high(self) -> int:
        return _compute_address_range(self.values, self.placement)[1]


class _GuardedBuffer:
    """One allocation, which holds a guard band, tensors that overlap, and another guard band.

    Every address in this class is in terms of the members' placements, not of the new allocation.
    """

    def __init__(self, members: list[_Member], fill: BandFill) -> None:
        self._members = members
        example = members[0].values
        self._is_torch = framework_of(example) == "torch"
        self._low = min(member.low for member in members)
        self._high = max(member.high for member in members)
        self._storage_start = min(
            member.placement.address - member.placement.storage_offset for member in members
        )
        band_bytes = int(np.clip(self._high - self._low, _MIN_BAND_BYTES, _MAX_BAND_BYTES))
        # This is the address of `_bytes[0]`. Both are aligned, so the members keep their alignment.
        self._start = (self._low - band_bytes) // _ALIGNMENT * _ALIGNMENT
        length = round_up(self._high + band_bytes - self._start, _PATTERN_BYTES)
        self._bytes = self._allocate(length)

        self._pattern: Any = _make_pattern(example, fill)
        if self._is_torch:
            self._pattern = sys.modules["torch"].tensor(self._pattern, device=example.device)
        self._bytes.reshape(-1, _PATTERN_BYTES)[...] = self._pattern
        place = self._place_torch if self._is_torch else self._place_numpy
        self.tensors = {member.name: place(member) for member in members}

    def find_stray_writes(self) -> Iterator[StrayWrite]:
        """Yield a record for each of the two bands, and for the gaps, if the pattern there changed."""
        is_changed = self._mask_changed_guard_bytes()
        if not is_changed.any():
            return
        first = min(self._members, key=lambda member: member.low)
        last = max(self._members, key=lambda member: member.high)
        itemsize = first.values.itemsize
        addresses = np.flatnonzero(to_host(is_changed)) + self._start
        # These count elements from the lowest address of the members.
        offsets = np.unique((addresses - self._low) // itemsize)
        end = round_up(self._high - self._low, itemsize) // itemsize

        before = offsets[offsets < 0]
        between = offsets[(offsets >= 0) & (offsets < end)]
        after = offsets[offsets >= end]
        if before.size:
            yield StrayWrite(first.name, "before", int(-before[0]), before.size)
        if between.size:
            yield StrayWrite(first.name, "between", int(between[0]), between.size)
        if after.size:
            yield StrayWrite(last.name, "after", int(after[-1] - end + 1), after.size)

    def _allocate(self, length: int) -> Any:
        """Return `length` aligned bytes, on the members' device."""
        # A storage offset may reach further back than the first band does.
        lead = max(round_up(self._start - self._storage_start, _ALIGNMENT), 0)
        size = lead + length + _ALIGNMENT
        if self._is_torch:
            torch = sys.modules["torch"]
            raw = torch.empty(size, dtype=torch.uint8, device=self._members[0].values.device)
        else:
            raw = np.empty(size, np.uint8)
        start = lead + (-get_placement(raw).address) % _ALIGNMENT
        return raw[start : start + length]

    def _place_numpy(self, member: _Member) -> Array:
        """Return a view of the buffer that holds the member's values."""
        values, placement = member.values, member.placement
        offset = placement.address - self._start
        view = np.ndarray(values.shape, values.dtype, self._bytes, offset, placement.strides)
        view[...] = values
        return view

    def _place_torch(self, member: _Member) -> Any:
        """Return a view of the buffer that holds the member's values, and requires grad if they do."""
        torch = sys.modules["torch"]
        values, placement = member.values, member.placement
        storage, storage_address = self._torch_storage
        offset = (placement.address - storage_address) // values.itemsize
        strides = [stride // values.itemsize for stride in placement.strides]
        view = torch.empty(0, dtype=values.dtype, device=values.device)
        view.set_(storage, offset, values.shape, strides)
        if values.requires_grad and not values.is_leaf and all(strides):
            # torch lets a function change the original in place, so the copy must not be a leaf either.
            with torch.enable_grad():
                return view.copy_(values.detach().requires_grad_())
        # torch refuses to write to an axis with a stride of 0, except to its first index.
        distinct = tuple(slice(None) if stride else slice(1) for stride in strides)
        view[distinct].copy_(values.detach()[distinct])
        if isinstance(values, torch.nn.Parameter):
            return torch.nn.Parameter(view, values.requires_grad)
        return view.requires_grad_(values.requires_grad)

    @functools.cached_property
    def _torch_storage(self) -> tuple[Any, int]:
        """The storage that the members share, and the address of its first byte."""
        storage = self._bytes.untyped_storage()
        offset = self._bytes.storage_offset()
        if storage.device.type not in ("cpu", "cuda"):  # Elsewhere a storage cannot be sliced.
            return storage, self._start - offset
        # Slicing off the first band keeps the members' storage offsets as they were.
        begin = offset + self._storage_start - self._start
        return storage[begin : offset + len(self._bytes)], self._storage_start

    def _mask_changed_guard_bytes(self) -> Any:
        """Return a mask of the bytes that belong to no member and no longer hold the pattern."""
        is_changed = (self._bytes.reshape(-1, _PATTERN_BYTES) != self._pattern).reshape(-1)
        for member in self._members:
            # The extra axis runs over the bytes of one element.
            strides = (*member.placement.strides, 1)
            axes = zip((*member.values.shape, member.values.itemsize), strides, strict=True)
            shape = [length if stride else 1 for length, stride in axes]
            offset = member.placement.address - self._start
            if self._is_torch:
                is_changed.as_strided(shape, strides, offset).fill_(False)
            else:
                np.ndarray(shape, bool, is_changed, offset, strides)[...] = False
        return is_changed


def round_up(value: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `value`."""
    return -(-value // multiple) * multiple


def _compute_address_range(tensor: Any, placement: Placement) -> tuple[int, int]:
    """Return the lowest address of a tensor with this placement, and the one past its highest."""
    axes = zip(tensor.shape, placement.strides, strict=True)
    spans = [(length - 1) * stride for length, stride in axes]
    low = placement.address + sum(span for span in spans if span < 0)
    high = placement.address + sum(span for span in spans if span > 0) + tensor.itemsize
    return low, high


def _scale_placement(original: Any, itemsize: int) -> Placement:
    """Return the placement that `original` would have if its elements took `itemsize` bytes."""
    placement = get_placement(original)
    scale = itemsize // original.itemsize
    strides = tuple(stride * scale for stride in placement.strides)
    return Placement(placement.address * scale, strides, placement.storage_offset * scale)


def _make_pattern(tensor: Any, fill: BandFill) -> Array:
    """Return the bytes that are repeated through the guard bands of `tensor`."""
    dtype = as_source(tensor).dtype
    if dtypes.info(dtype).format is not None:
        return _make_float_pattern(dtype, fill)
    own_values = to_host(tensor.reshape(-1)[:_PATTERN_BYTES])
    shuffled = np.random.default_rng(0).permutation(own_values)
    return np.resize(shuffled.view(np.uint8), _PATTERN_BYTES)


@functools.cache
def _make_float_pattern(dtype: DType, fill: BandFill) -> Array:
    fmt = dtypes.info(dtype).format
    if fill != "numbers" or fmt is None:
        # A float whose bits are all set is a NaN.
        return np.full(_PATTERN_BYTES, 0xFF if fill == "nan" else 0, np.uint8)
    rng = np.random.default_rng(0)
    count = _PATTERN_BYTES // dtype.itemsize
    values = np.minimum(rng.uniform(_MIN_BAND_VALUE, _MAX_BAND_VALUE, count), fmt.largest)
    if fmt.signed:
        values *= rng.choice([-1, 1], count)
    return np.resize(values.astype(dtype).view(np.uint8), _PATTERN_BYTES)
