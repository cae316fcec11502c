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
from tensorprint.sources.base import Absent, ArraySource, Device, Source, masked
from tensorprint.sources.views import Masked, Transposed, unpack

_CARRIERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_PACKED_FP4 = "torch.float4_e2m1fn_x2"
# Devices that are known to compute as IEEE 754 says. Others may say nothing and not do so:
# Ascend's turns float64 into float32. ROCm goes by "cuda".
_IEEE_DEVICES = {"cuda"}


def adapt(tensor: Any, *, viewed: bool = True) -> Source:
    try:
        return _adapt(tensor, viewed)
    except Exception as error:  # Subclasses and transforms can make any call raise.
        return Absent(None, _dtype_name(tensor), f"torch refuses to read it: {first_line(error)}")


def _adapt(tensor: Any, viewed: bool) -> Source:
    if torch.nn.parameter.is_lazy(tensor):
        return Absent(None, _dtype_name(tensor), "a lazy parameter gets them at the first forward")
    if tensor.is_nested:  # The jagged kind is a subclass, which needs its dispatch.
        if reason := torch_memory.why_not_now(tensor):
            return Absent(None, _dtype_name(tensor), reason, device=_device(tensor))
        parts = [adapt(part, viewed=viewed) for part in tensor.unbind()]
        return _first_absent(parts, None) or _Nested(tensor, parts)
    tensor = torch_memory.unwrapped(tensor)
    if reason := _why_absent(tensor):
        return _absent(tensor, reason)
    if isinstance(tensor, torch.masked.MaskedTensor):
        with plain_torch():
            hidden = ~tensor._masked_mask
        parts = [adapt(tensor._masked_data, viewed=viewed), adapt(hidden)]
        source: Source = _first_absent(parts, tensor.shape) or Masked(*parts)
        source.requires_grad = tensor.requires_grad
        return source
    try:
        plain = torch_memory.in_plain_memory(tensor)
        with plain_torch():
            source = _of_plain(plain.detach(), viewed)
    except NoDataError as error:
        return _absent(tensor, str(error))
    source.requires_grad = tensor.requires_grad
    return source


def _of_plain(tensor: Any, viewed: bool) -> Source:
    if tensor.is_mkldnn:
        tensor = tensor.to_dense()
    if tensor.layout != torch.strided:
        return _Sparse(tensor)
    if tensor.is_quantized:
        return _Quantized(tensor)
    if str(tensor.dtype) == _PACKED_FP4:
        return _unpacked_fp4(tensor)
    source = DeviceTensor(tensor)
    if source.device or tensor.is_conj() or tensor.is_neg() or not viewed:
        return source
    view = ArraySource(_as_numpy(tensor, source.dtype), source.storage)
    view.strides = source.strides  # DLPack may change those of axes of length 1.
    return view


def _unpacked_fp4(tensor: Any) -> Source:
    """torch does not record which axis is packed. It is the one that lies innermost in memory."""
    pairs = torch.atleast_1d(tensor.view(torch.uint8))
    axes = range(pairs.ndim)
    adjacent = [k for k in axes if pairs.stride(k) == 1] if pairs.numel() > 1 else [axes[-1]]
    if not adjacent:
        return _absent(tensor, "no axis has stride 1, so the one that holds the pairs is unknown")
    # An axis has the stride of the one inside it only if that has length 1.
    packed = min(reversed(adjacent), key=lambda k: pairs.shape[k])
    values = unpack(DeviceTensor(pairs.transpose(packed, -1)), dtypes.parse_dtype("float4_e2m1fn"))
    if packed != axes[-1]:
        values = Transposed(values, [{packed: axes[-1], axes[-1]: packed}.get(k, k) for k in axes])
    values.storage = _dtype_name(tensor)
    return values


def _why_absent(tensor: Any) -> str | None:
    if hasattr(tensor, "full_tensor"):
        return "a DTensor is spread over processes; pass .to_local() or .full_tensor()"
    if tensor.ndim > MAX_RANK:
        return f"its rank is over the limit of {MAX_RANK}"
    return torch_memory.why_unreadable(tensor)


def _absent(tensor: Any, reason: str) -> Absent:
    known = _numpy_dtype(tensor.dtype) or _dtype_name(tensor)
    absent = Absent(tensor.shape, known, reason, device=_device(tensor))
    absent.requires_grad = tensor.requires_grad
    if tensor.layout == torch.strided and absent.described_shape == absent.shape:
        absent.strides = tensor.stride()
    return absent


def _first_absent(parts: Sequence[Source], shape: Sequence[int] | None) -> Absent | None:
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


def _device(tensor: Any) -> str | None:
    return None if tensor.device.type == "cpu" else str(tensor.device)


def _carried(tensor: Any) -> Any:
    """The same bits in a type that every operation and NumPy take."""
    return tensor.resolve_conj().resolve_neg().view(_CARRIERS[tensor.element_size()])


def _as_numpy(tensor: Any, dtype: DType) -> Array:
    # Not `.numpy()`, which leaves the caller's storage unable to resize.
    return np.from_dlpack(_carried(tensor).cpu()).view(dtype)


class DeviceTensor(Source):
    """A dense tensor that is cut where it lives; the pieces cross to the host in one copy."""

    may_be_masked = False

    def __init__(self, tensor: Any) -> None:
        self.tensor, self.shape, self.device = tensor, tuple(tensor.shape), _device(tensor)
        self.strides = tensor.stride() if tensor.layout == torch.strided else None
        known = _numpy_dtype(tensor.dtype)
        if known is None:  # Such as int3 or bits8, whose storage is all that torch defines.
            self.storage = _dtype_name(tensor)
            signed = self.storage.startswith("int")
            known = np.dtype(f"{'i' if signed else 'u'}{tensor.element_size()}")
        self.dtype = known

    def cut(self, region: Region) -> Any:
        return self.tensor[(*region, ...)]

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Checked each time: a source that is kept may see its storage shrink, or a capture begin."""
        if reason := torch_memory.why_unreadable(self.tensor):
            raise NoDataError(f"the tensor has no values: {reason}")
        with plain_torch():
            yield

    def read(self, region: Region) -> Array:
        with self.reading():
            return _as_numpy(self.cut(region), self.dtype)

    def read_many(self, regions: Sequence[Region]) -> list[Array]:
        with self.reading():
            pieces = [_carried(self.cut(region)) for region in regions]
            joined = _as_numpy(torch.cat([piece.reshape(-1) for piece in pieces]), self.dtype)
        parts = np.split(joined, np.cumsum([piece.numel() for piece in pieces])[:-1])
        return [part.reshape(piece.shape) for part, piece in zip(parts, pieces, strict=True)]

    def take(self, flat: Array) -> Array:
        if type(self) is not DeviceTensor or self.tensor.is_conj() or self.tensor.is_neg():
            return super().take(flat)
        with self.reading():
            index = torch.from_numpy(np.stack(nditer.unravel_all(flat, self.shape)))
            return _as_numpy(_carried(self.tensor)[tuple(index.to(self.tensor.device))], self.dtype)

    def native_slice(self, region: Region) -> Source | None:
        with self.reading():
            return DeviceTensor(self.cut(region)) if type(self) is DeviceTensor else None

    def on_device(self) -> Device | None:
        is_dense = type(self) is DeviceTensor and self.tensor.element_size() in _SIGNED
        return _TorchDevice(self) if self.device and is_dense else None


class _TorchDevice(Device):
    def __init__(self, source: DeviceTensor) -> None:
        import array_api_compat.torch

        self._source, self.xp, self.place = source, array_api_compat.torch, source.tensor.device
        self.has_float64 = _has_float64(self.place)
        self.keeps_subnormals = self.place.type in _IEEE_DEVICES

    def codes(self, region: Region) -> Any:
        return _carried(self._source.cut(region)).view(_SIGNED[self._source.dtype.itemsize])

    def put(self, values: Array) -> Any:
        return torch.from_numpy(values).to(self.place)

    def get(self, values: Any) -> Array:
        return np.from_dlpack(values.cpu())

    def active(self) -> AbstractContextManager[object]:
        return self._source.reading()


def _has_float64(device: Any) -> bool:
    if device.type == "xpu":  # Some have, and they say which.
        return bool(torch.xpu.get_device_properties(device).has_fp64)
    return device.type in _IEEE_DEVICES


class _Quantized(DeviceTensor):
    def __init__(self, tensor: Any) -> None:
        super().__init__(tensor)
        self.dtype = np.dtype(np.float32)
        self._per_channel = tensor.qscheme() != torch.per_tensor_affine
        if "x" in _dtype_name(tensor):  # quint4x2 and quint2x4 cannot be sliced.
            self.tensor, self._per_channel = tensor.dequantize(), False

    def cut(self, region: Region) -> Any:
        if not self._per_channel:
            return super().cut(region).dequantize()
        tensor, axis = self.tensor, self.tensor.q_per_channel_axis()
        integer = torch.uint8 if tensor.dtype == torch.quint8 else _CARRIERS[tensor.element_size()]
        stored = torch.empty(0, dtype=integer, device=tensor.device).set_(
            tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
        )
        if tensor.dtype == torch.qint8:
            stored = stored.view(torch.int8)
        along = [-1 if each == axis else 1 for each in range(tensor.ndim)]
        zero_points = tensor.q_per_channel_zero_points()[region[axis]].view(along)
        scales = tensor.q_per_channel_scales()[region[axis]].view(along)
        return ((stored[region].double() - zero_points) * scales).float()

    @property
    def nbytes(self) -> int:
        return self.size * int(self.tensor.element_size())


class _Sparse(DeviceTensor):
    def __init__(self, tensor: Any) -> None:
        super().__init__(tensor if tensor.is_sparse else tensor.to_sparse_coo())
        self.storage = str(tensor.layout).removeprefix("torch.")
        self._stored_as = tensor.dtype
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
        return piece.to_dense().to(self._stored_as)

    def entries(self) -> tuple[Array, Array]:
        merged = self.tensor.coalesce()  # Duplicates are to be summed.
        values, outer = (
            _as_numpy(merged.values().to(self._stored_as), self.dtype),
            merged.sparse_dim(),
        )
        starts = nditer.ravel_all(
            list(_as_numpy(merged.indices(), np.dtype("i8"))), self.shape[:outer]
        )
        inner = math.prod(self.shape[outer:])
        return (starts.reshape(-1, 1) * inner + np.arange(inner)).ravel(), values.ravel()


class _Nested(Source):
    """Components of unequal shapes, padded to the largest with masked elements."""

    storage = "nested"

    def __init__(self, tensor: Any, parts: Sequence[Source]) -> None:
        self._parts = parts
        shapes = [part.shape for part in self._parts]
        self.shape = (len(shapes), *map(max, zip(*shapes, strict=True)))
        self.dtype, self.device = dtypes.parse_dtype(tensor.dtype), _device(tensor)

    def read(self, region: Region) -> Array:
        shape = nditer.region_shape(region)
        values, padding = np.zeros(shape, self.dtype), np.ones(shape, bool)
        for nth, part in enumerate(self._parts[region[0]]):
            ends = zip(region[1:], part.shape, strict=True)
            piece = part.read(
                tuple(slice(min(s.start, n), min(s.stop, n), s.step) for s, n in ends)
            )
            place: Any = (nth, *nditer.whole(piece.shape))
            values[place], padding[place] = piece, False
        return masked(values, padding)
