"""torch tensors of every layout, on any device."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from tensorprint import dtypes, nditer
from tensorprint.descriptor import MAX_RANK
from tensorprint.dtypes import Array, DType
from tensorprint.errors import NoDataError, TensorPrintError, first_line
from tensorprint.nditer import Region
from tensorprint.sources.adapters import torch_memory
from tensorprint.sources.adapters.torch_memory import plain_torch
from tensorprint.sources.base import Absent, ArraySource, Device, Source, apply_mask
from tensorprint.sources.views import Masked, Transposed, unpack

# By element size: a type that NumPy and every torch operation accept, to hold another type's bits.
_BIT_TYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_PACKED_FP4 = "torch.float4_e2m1fn_x2"
# The devices that are known to follow IEEE 754. Others may silently not: Ascend computes float64 as
# float32. ROCm also calls itself "cuda".
_IEEE_DEVICES = {"cuda"}


def adapt(tensor: Any, *, as_view: bool = True) -> Source:
    """Return the source for a torch tensor, or an `Absent` with the reason if it cannot be read.

    With `as_view`, a dense tensor on the CPU becomes a NumPy view, which is the fastest to read.
    """
    try:
        return _adapt(tensor, as_view)
    except Exception as error:  # Subclasses and transforms can make any call raise.
        return Absent(None, _dtype_name(tensor), f"torch refuses to read it: {first_line(error)}")


def _adapt(tensor: Any, as_view: bool) -> Source:
    """Remove a tensor's wrappers and subclasses, and return the source for what is inside."""
    if torch.nn.parameter.is_lazy(tensor):
        return Absent(None, _dtype_name(tensor), "a lazy parameter gets them at the first forward")
    if tensor.is_nested:  # The jagged kind is a subclass, which needs its dispatch.
        if reason := torch_memory.why_busy(tensor):
            return Absent(None, _dtype_name(tensor), reason, device=_device_name(tensor))
        parts = [adapt(part, as_view=as_view) for part in tensor.unbind()]
        return _first_absent(parts, None) or _Nested(tensor, parts)
    tensor = torch_memory.unwrap_transforms(tensor)
    if reason := _why_absent(tensor):
        return _make_absent(tensor, reason)
    if isinstance(tensor, torch.masked.MaskedTensor):
        with plain_torch():
            hidden = ~tensor._masked_mask
        parts = [adapt(tensor._masked_data, as_view=as_view), adapt(hidden)]
        source: Source = _first_absent(parts, tensor.shape) or Masked(*parts)
        source.requires_grad = tensor.requires_grad
        return source
    try:
        plain = torch_memory.to_plain_tensor(tensor)
        with plain_torch():
            source = _adapt_plain(plain.detach(), as_view)
    except NoDataError as error:
        return _make_absent(tensor, str(error))
    source.requires_grad = tensor.requires_grad
    return source


def _adapt_plain(tensor: Any, as_view: bool) -> Source:
    """Return the source for a tensor that `torch_memory.is_plain`, according to its layout."""
    if tensor.is_mkldnn:
        tensor = tensor.to_dense()
    if tensor.layout != torch.strided:
        return _Sparse(tensor)
    if tensor.is_quantized:
        return _Quantized(tensor)
    if str(tensor.dtype) == _PACKED_FP4:
        return _unpack_fp4(tensor)
    source = DeviceTensor(tensor)
    if source.device or tensor.is_conj() or tensor.is_neg() or not as_view:
        return source
    view = ArraySource(_as_numpy(tensor, source.dtype), source.storage)
    view.strides = source.strides  # DLPack may change those of axes of length 1.
    return view


def _unpack_fp4(tensor: Any) -> Source:
    """Return the values of a tensor that packs two fp4 values in each byte.

    torch does not record which axis is packed. It is the one that is innermost in memory.
    """
    pairs = torch.atleast_1d(tensor.view(torch.uint8))
    last = pairs.ndim - 1
    innermost = [last]
    if pairs.numel() > 1:
        innermost = [axis for axis in range(pairs.ndim) if pairs.stride(axis) == 1]
    if not innermost:
        reason = "no axis has stride 1, so the one that holds the pairs is unknown"
        return _make_absent(tensor, reason)
    # If several axes have stride 1, the inner ones have length 1. So the shortest is innermost.
    packed = min(reversed(innermost), key=lambda axis: pairs.shape[axis])
    values = unpack(
        DeviceTensor(pairs.transpose(packed, last)), dtypes.parse_dtype("float4_e2m1fn")
    )
    if packed != last:
        order = list(range(pairs.ndim))
        order[packed], order[last] = last, packed
        values = Transposed(values, order)
    values.storage = _dtype_name(tensor)
    return values


def _why_absent(tensor: Any) -> str | None:
    """Return the reason why the tensor's values cannot be read, or None if they can."""
    if hasattr(tensor, "full_tensor"):
        return "a DTensor is spread over processes; pass .to_local() or .full_tensor()"
    if tensor.ndim > MAX_RANK:
        return f"its rank is over the limit of {MAX_RANK}"
    return torch_memory.why_unreadable(tensor)


def _make_absent(tensor: Any, reason: str) -> Absent:
    known = _numpy_dtype(tensor.dtype) or _dtype_name(tensor)
    absent = Absent(tensor.shape, known, reason, device=_device_name(tensor))
    absent.requires_grad = tensor.requires_grad
    if tensor.layout == torch.strided and absent.described_shape == absent.shape:
        absent.strides = tensor.stride()
    return absent


def _first_absent(parts: Sequence[Source], shape: Sequence[int] | None) -> Absent | None:
    """Return an `Absent` for a compound tensor if any of its parts has no values."""
    for part in parts:
        if isinstance(part, Absent):
            return Absent(shape, parts[0].dtype_name, part.reason, device=part.device)
    return None


def _dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


@functools.cache
def _numpy_dtype(dtype: Any) -> DType | None:
    with contextlib.suppress(TensorPrintError):
        return dtypes.parse_dtype(dtype)
    return None


def _device_name(tensor: Any) -> str | None:
    return None if tensor.device.type == "cpu" else str(tensor.device)


def _view_bits(tensor: Any) -> Any:
    """View the tensor's bits as a type that NumPy and every torch operation accept."""
    return tensor.resolve_conj().resolve_neg().view(_BIT_TYPES[tensor.element_size()])


def _as_numpy(tensor: Any, dtype: DType) -> Array:
    """Return the tensor's bits as a NumPy array of `dtype`, copying only from another device."""
    # Not `.numpy()`, which leaves the caller's storage unable to resize.
    return np.from_dlpack(_view_bits(tensor).cpu()).view(dtype)


class DeviceTensor(Source):
    """A dense tensor that is sliced on its own device, so that only the slices are copied."""

    may_be_masked = False

    def __init__(self, tensor: Any) -> None:
        self.tensor, self.shape, self.device = tensor, tuple(tensor.shape), _device_name(tensor)
        self.strides = tensor.stride() if tensor.layout == torch.strided else None
        known = _numpy_dtype(tensor.dtype)
        if known is None:  # For int3, bits8 and the like, torch defines only the storage.
            self.storage = _dtype_name(tensor)
            signed = self.storage.startswith("int")
            known = np.dtype(f"{'i' if signed else 'u'}{tensor.element_size()}")
        self.dtype = known

    def cut(self, region: Region) -> Any:
        """Return a region as a dense torch tensor. Call it inside `reading`."""
        return self.tensor[(*region, ...)]

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Check that the tensor can be read now, and suspend torch's modes while it is.

        The check is repeated for each read, since the storage may shrink or a graph capture may
        begin.
        """
        if reason := torch_memory.why_unreadable(self.tensor):
            raise NoDataError(f"the tensor has no values: {reason}")
        with plain_torch():
            yield

    def read(self, region: Region) -> Array:
        with self.reading():
            return _as_numpy(self.cut(region), self.dtype)

    def read_many(self, regions: Sequence[Region]) -> list[Array]:
        with self.reading():
            pieces = [_view_bits(self.cut(region)) for region in regions]
            joined = _as_numpy(torch.cat([piece.reshape(-1) for piece in pieces]), self.dtype)
        parts = np.split(joined, np.cumsum([piece.numel() for piece in pieces])[:-1])
        return [part.reshape(piece.shape) for part, piece in zip(parts, pieces, strict=True)]

    def take(self, flat: Array) -> Array:
        if type(self) is not DeviceTensor or self.tensor.is_conj() or self.tensor.is_neg():
            return super().take(flat)
        with self.reading():
            index = torch.from_numpy(np.stack(nditer.unravel_all(flat, self.shape)))
            return _as_numpy(
                _view_bits(self.tensor)[tuple(index.to(self.tensor.device))], self.dtype
            )

    def native_slice(self, region: Region) -> Source | None:
        with self.reading():
            return DeviceTensor(self.cut(region)) if type(self) is DeviceTensor else None

    def get_address(self) -> int | None:
        if type(self) is not DeviceTensor or not torch_memory.is_plain(self.tensor):
            return None
        with self.reading():
            return int(self.tensor.data_ptr())

    def on_device(self) -> Device | None:
        is_dense = type(self) is DeviceTensor and self.tensor.element_size() in _SIGNED
        return _TorchDevice(self) if self.device and is_dense else None


class _TorchDevice(Device):
    """The accelerator that holds one dense torch tensor."""

    def __init__(self, source: DeviceTensor) -> None:
        import array_api_compat.torch

        self._source, self.xp, self.place = source, array_api_compat.torch, source.tensor.device
        self.has_float64 = _has_float64(self.place)
        self.keeps_subnormals = self.place.type in _IEEE_DEVICES

    def codes(self, region: Region) -> Any:
        return _view_bits(self._source.cut(region)).view(_SIGNED[self._source.dtype.itemsize])

    def put(self, values: Array) -> Any:
        return torch.from_numpy(values).to(self.place)

    def get(self, values: Any) -> Array:
        return np.from_dlpack(values.cpu())

    def active(self) -> AbstractContextManager[object]:
        return self._source.reading()


def _has_float64(device: Any) -> bool:
    if device.type == "xpu":  # Only some of Intel's GPUs have it.
        return bool(torch.xpu.get_device_properties(device).has_fp64)
    return device.type in _IEEE_DEVICES


class _Quantized(DeviceTensor):
    """One of torch's own quantized tensors, read as float32."""

    def __init__(self, tensor: Any) -> None:
        super().__init__(tensor)
        self.dtype = np.dtype(np.float32)
        self._per_channel = tensor.qscheme() != torch.per_tensor_affine
        if "x" in _dtype_name(tensor):  # quint4x2 and quint2x4 cannot be sliced.
            self.tensor, self._per_channel = tensor.dequantize(), False

    def cut(self, region: Region) -> Any:
        if not self._per_channel:
            return super().cut(region).dequantize()
        # torch cannot slice a tensor with per-channel scales, so this dequantizes by hand.
        tensor, axis = self.tensor, self.tensor.q_per_channel_axis()
        integer = torch.uint8 if tensor.dtype == torch.quint8 else _BIT_TYPES[tensor.element_size()]
        stored = torch.empty(0, dtype=integer, device=tensor.device).set_(
            tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
        )
        if tensor.dtype == torch.qint8:
            stored = stored.view(torch.int8)
        channel_shape = [-1 if other == axis else 1 for other in range(tensor.ndim)]
        zero_points = tensor.q_per_channel_zero_points()[region[axis]].view(channel_shape)
        scales = tensor.q_per_channel_scales()[region[axis]].view(channel_shape)
        return ((stored[region].double() - zero_points) * scales).float()

    @property
    def nbytes(self) -> int:
        return self.size * int(self.tensor.element_size())


class _Sparse(DeviceTensor):
    """A sparse tensor of any layout, of which only the region that is read is made dense."""

    def __init__(self, tensor: Any) -> None:
        super().__init__(tensor if tensor.is_sparse else tensor.to_sparse_coo())
        self.storage = str(tensor.layout).removeprefix("torch.")
        self._torch_dtype = tensor.dtype
        # torch takes indices on trust, and would follow a bad one out of the tensor.
        indices = self.tensor._indices()
        ends = torch.tensor(self.shape[: len(indices)], dtype=indices.dtype, device=indices.device)
        if ((indices < 0) | (indices >= ends[:, None])).any():
            raise NoDataError("some of its indices lie outside its shape")
        if tensor.dtype == torch.complex32:  # It has no sparse kernels.
            self.tensor = self.tensor.to(torch.complex64)

    def cut(self, region: Region) -> Any:
        piece = self.tensor
        for axis, part in enumerate(region):
            wanted = torch.arange(part.start, part.stop, part.step or 1, device=piece.device)
            if len(wanted) < piece.shape[axis]:
                piece = piece.index_select(axis, wanted)
        return piece.to_dense().to(self._torch_dtype)

    def entries(self) -> tuple[Array, Array]:
        merged = self.tensor.coalesce()  # Duplicates are to be summed.
        values = _as_numpy(merged.values().to(self._torch_dtype), self.dtype)
        outer = merged.sparse_dim()  # Each entry is a dense block over the remaining axes.
        starts = nditer.ravel_all(
            list(_as_numpy(merged.indices(), np.dtype("i8"))), self.shape[:outer]
        )
        inner = math.prod(self.shape[outer:])
        return (starts.reshape(-1, 1) * inner + np.arange(inner)).ravel(), values.ravel()


class _Nested(Source):
    """A nested tensor, whose components are padded to one shape with masked elements."""

    storage = "nested"

    def __init__(self, tensor: Any, parts: Sequence[Source]) -> None:
        self._parts = parts
        shapes = [part.shape for part in self._parts]
        self.shape = (len(shapes), *map(max, zip(*shapes, strict=True)))
        self.dtype, self.device = dtypes.parse_dtype(tensor.dtype), _device_name(tensor)

    def read(self, region: Region) -> Array:
        shape = nditer.region_shape(region)
        values, padding = np.zeros(shape, self.dtype), np.ones(shape, bool)
        for number, part in enumerate(self._parts[region[0]]):
            clipped = tuple(
                slice(min(wanted.start, length), min(wanted.stop, length), wanted.step)
                for wanted, length in zip(region[1:], part.shape, strict=True)
            )
            piece = part.read(clipped)
            index: Any = (number, *nditer.full_region(piece.shape))
            values[index], padding[index] = piece, False
        return apply_mask(values, padding)
