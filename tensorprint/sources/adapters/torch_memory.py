"""Whether a torch tensor's memory holds its values, and how to get one whose memory does."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tensorprint.errors import NoDataError

# Each dispatch key is a layer between an operation and the memory. These change no value, or, as
# with the conj and neg bits, are resolved by the adapter. Any other may.
_HARMLESS_KEY = re.compile(
    r"(Sparse(Csr)?|Quantized|Mkldnn)?(CPU|CUDA|HIP|MPS|XPU|HPU|MTIA|PrivateUse\d)"
    r"|Auto(grad|cast)\w*|ADInplaceOrView|Conjugate|Negative|Named"
)
# They compute a tensor when it is asked for, so their storage says nothing, and `.cpu()` is all.
_LAZY_DEVICES = ("xla", "lazy")
_VALUES_IN_A_BYTE = {torch.quint4x2: 2, torch.quint2x4: 4}
_FILLS = (0x55, 0xAA)  # Two bytes with no bit in common.
_plain_key_sets: dict[int, bool] = {}


@contextlib.contextmanager
def plain_torch() -> Iterator[None]:
    """Outside vmap, grad and fake modes, which would wrap the result of our every call."""
    with torch._C._DisableFuncTorch(), torch._C._DisableTorchDispatch():
        yield


def is_plain(tensor: Any) -> bool:
    """Whether it is known that nothing stands between the tensor's values and its memory."""
    keys = torch._C._dispatch_keys(tensor)
    if (known := _plain_key_sets.get(keys.raw_repr())) is None:
        names = re.findall(r"\w+", str(keys))[1:]
        known = _plain_key_sets[keys.raw_repr()] = all(map(_HARMLESS_KEY.fullmatch, names))
    return known


def unwrapped(tensor: Any) -> Any:
    """What the wrappers of vmap, grad and functionalize hold. Call it inside those transforms."""
    inner, may_be_stale = _peeled(tensor)
    if not may_be_stale or why_unreadable(inner):
        return inner
    # A functional view learns of writes to its base only when an operation uses it.
    return _peeled(tensor.clone())[0]


def _peeled(tensor: Any) -> tuple[Any, bool]:
    was_functional = False
    while not is_plain(tensor) and tensor.device.type not in _LAZY_DEVICES:
        is_functional = torch._is_functional_tensor(tensor)
        if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            tensor = torch.func.debug_unwrap(tensor, recurse=False)
        elif is_functional:
            tensor = torch._from_functional_tensor(tensor)
        else:
            break
        was_functional |= is_functional
    return tensor, was_functional


def why_unreadable(tensor: Any) -> str | None:
    """Why touching its values would read foreign memory, or do harm."""
    if tensor.is_meta:
        return "a meta tensor has no data"
    if isinstance(tensor, torch._subclasses.FakeTensor):
        return "a fake tensor has no data"
    if reason := why_not_now(tensor):
        return reason
    if not is_plain(tensor):
        held = (each for each in vars(tensor).values() if isinstance(each, torch.Tensor))
        return next(
            (why for each in held if is_plain(each) and (why := why_unreadable(each))), None
        )
    if tensor.layout == torch.strided:
        return _why_short(tensor)
    with plain_torch():
        return next(filter(None, map(_why_short, _dense_parts(tensor))), None)


def why_not_now(tensor: Any) -> str | None:
    """A copy to the host, or any wait, ends a graph's capture with an error."""
    if tensor.is_cpu:
        return None
    kind = tensor.device.type
    is_capturing = getattr(getattr(torch, kind, None), "is_current_stream_capturing", None)
    if is_capturing is not None and is_capturing():
        return f"a {kind.upper()} graph is being captured; look at it after replay()"
    return None


def _dense_parts(tensor: Any) -> list[Any]:
    if tensor.is_sparse:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return []


def _why_short(tensor: Any) -> str | None:
    if not (count := tensor.numel()):
        return None
    if not tensor.is_contiguous():
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        count = 1 + sum((length - 1) * stride for length, stride in steps)
    reach = (tensor.storage_offset() + count) * tensor.element_size()
    needed, storage = -(-reach // _VALUES_IN_A_BYTE.get(tensor.dtype, 1)), tensor.untyped_storage()
    if not (held := storage.nbytes()) or (tensor.is_cpu and not storage.data_ptr()):
        return "its storage was freed"  # As FSDP does.
    return f"its storage has {held} bytes, and its shape needs {needed}" if held < needed else None


def in_plain_memory(tensor: Any) -> Any:
    """The same values in a tensor that is plain. Call it outside `plain_torch`."""
    if tensor.device.type in _LAZY_DEVICES or (
        type(tensor) in (torch.Tensor, torch.nn.Parameter) and is_plain(tensor)
    ):
        return tensor
    # A subclass keeps its own dispatch, which is all that knows its values.
    with torch._C._DisableFuncTorch(), _disable_current_modes(), torch.no_grad():
        if tensor._is_zerotensor():  # Spares a copy that may be huge.
            return torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)
        own = tensor.detach() if is_plain(tensor) else tensor
        if not is_plain(own):
            return _copied(own)
        with torch._C.DisableTorchFunctionSubclass():
            bare = own.detach()
        if (bare.shape, bare.dtype) != (tensor.shape, tensor.dtype):
            raise _unknown(tensor, "stores something other than its values")
        return bare


def _copied(tensor: Any) -> Any:
    """Twice, over different bytes: a subclass may answer a copy and write nothing."""
    if hasattr(tensor, "__tensor_flatten__") and len(tensor.__tensor_flatten__()[0]) > 1:
        raise _unknown(tensor, "wraps several tensors")  # A copy might give any one of them.
    size = tensor.shape.numel() * tensor.dtype.itemsize
    copies = [torch.full((size,), fill, dtype=torch.uint8, device=tensor.device) for fill in _FILLS]
    typed = [each.view(tensor.dtype).view(tensor.shape) for each in copies]
    try:
        for each in typed:
            each.copy_(tensor)
    except Exception as error:  # The subclass's own code.
        raise _unknown(tensor, "cannot be copied to a plain tensor") from error
    if not torch.equal(*copies):
        raise _unknown(tensor, "cannot be copied to a plain tensor")
    return typed[0]


def _unknown(tensor: Any, fault: str) -> NoDataError:
    return NoDataError(f"{type(tensor).__name__} {fault}; teach it with register_adapter")
