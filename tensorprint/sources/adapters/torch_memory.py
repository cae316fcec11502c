"""Finding out whether a torch tensor's memory holds its values, and getting one whose memory does."""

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
# These devices compute a tensor on demand. Its storage means nothing, and only `.cpu()` reads it.
_LAZY_DEVICES = ("xla", "lazy")
_VALUES_PER_BYTE = {torch.quint4x2: 2, torch.quint2x4: 4}
_FILLS = (0x55, 0xAA)  # Two bytes with no bit in common.
_plain_key_sets: dict[int, bool] = {}  # the cached answers of `is_plain`


@contextlib.contextmanager
def plain_torch() -> Iterator[None]:
    """Suspend vmap, grad and fake modes, which would wrap the result of each of our calls."""
    with torch._C._DisableFuncTorch(), torch._C._DisableTorchDispatch():
        yield


def is_plain(tensor: Any) -> bool:
    """Return whether the tensor's memory is known to hold its values, with no wrapper between."""
    keys = torch._C._dispatch_keys(tensor)
    if (known := _plain_key_sets.get(keys.raw_repr())) is None:
        names = re.findall(r"\w+", str(keys))[1:]
        known = _plain_key_sets[keys.raw_repr()] = all(map(_HARMLESS_KEY.fullmatch, names))
    return known


def unwrap_transforms(tensor: Any) -> Any:
    """Return the tensor inside the wrappers of vmap, grad and functionalize.

    Call this while those transforms are still active, and so outside `plain_torch`.
    """
    inner, may_be_stale = _strip_wrappers(tensor)
    if not may_be_stale or why_unreadable(inner):
        return inner
    # A functional view learns of writes to its base only when an operation uses it.
    return _strip_wrappers(tensor.clone())[0]


def _strip_wrappers(tensor: Any) -> tuple[Any, bool]:
    """Return the innermost tensor, and whether one of its wrappers was a functional one."""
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
    """Return the reason why reading the tensor's values would be unsafe, or None if it is safe."""
    if tensor.is_meta:
        return "a meta tensor has no data"
    if isinstance(tensor, torch._subclasses.FakeTensor):
        return "a fake tensor has no data"
    if reason := why_busy(tensor):
        return reason
    if not is_plain(tensor):
        for inner in vars(tensor).values():  # A subclass keeps its real tensors as attributes.
            is_plain_tensor = isinstance(inner, torch.Tensor) and is_plain(inner)
            if is_plain_tensor and (reason := why_unreadable(inner)):
                return reason
        return None
    if tensor.layout == torch.strided:
        return _why_storage_too_small(tensor)
    with plain_torch():
        return next(filter(None, map(_why_storage_too_small, _dense_parts(tensor))), None)


def why_busy(tensor: Any) -> str | None:
    """Return a reason if the tensor's device is capturing a graph, which a read would abort."""
    if tensor.is_cpu:
        return None
    kind = tensor.device.type
    is_capturing = getattr(getattr(torch, kind, None), "is_current_stream_capturing", None)
    if is_capturing is not None and is_capturing():
        return f"a {kind.upper()} graph is being captured; look at it after replay()"
    return None


def _dense_parts(tensor: Any) -> list[Any]:
    """Return the dense tensors of indices and values that make up a sparse tensor."""
    if tensor.is_sparse:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return []


def _why_storage_too_small(tensor: Any) -> str | None:
    """Return a reason if a dense tensor's storage does not hold all of its elements."""
    if not (slots := tensor.numel()):
        return None
    if not tensor.is_contiguous():
        axes = zip(tensor.shape, tensor.stride(), strict=True)
        slots = 1 + sum((length - 1) * stride for length, stride in axes)
    end = (tensor.storage_offset() + slots) * tensor.element_size()
    needed = -(-end // _VALUES_PER_BYTE.get(tensor.dtype, 1))
    storage = tensor.untyped_storage()
    available = storage.nbytes()
    if not available or (tensor.is_cpu and not storage.data_ptr()):
        return "its storage was freed"  # FSDP does this between steps.
    if available < needed:
        return f"its storage has {available} bytes, and its shape needs {needed}"
    return None


def to_plain_tensor(tensor: Any) -> Any:
    """Return the same values in a tensor that `is_plain`. Call it outside `plain_torch`."""
    if tensor.device.type in _LAZY_DEVICES or (
        type(tensor) in (torch.Tensor, torch.nn.Parameter) and is_plain(tensor)
    ):
        return tensor
    # A subclass's own dispatch stays enabled, since nothing else knows its values.
    with torch._C._DisableFuncTorch(), _disable_current_modes(), torch.no_grad():
        if tensor._is_zerotensor():  # This avoids a copy, which may be huge.
            return torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)
        detached = tensor.detach() if is_plain(tensor) else tensor
        if not is_plain(detached):
            return _copy_to_plain(detached)
        with torch._C.DisableTorchFunctionSubclass():
            bare = detached.detach()
        if (bare.shape, bare.dtype) != (tensor.shape, tensor.dtype):
            raise _subclass_error(tensor, "stores something other than its values")
        return bare


def _copy_to_plain(tensor: Any) -> Any:
    """Copy a subclass's values into a plain tensor.

    The copy is made twice, over different bytes, because a subclass may accept it and write
    nothing.
    """
    if hasattr(tensor, "__tensor_flatten__") and len(tensor.__tensor_flatten__()[0]) > 1:
        raise _subclass_error(tensor, "wraps several tensors")  # A copy might give any one of them.
    size = tensor.shape.numel() * tensor.dtype.itemsize
    copies = [torch.full((size,), fill, dtype=torch.uint8, device=tensor.device) for fill in _FILLS]
    typed = [copy.view(tensor.dtype).view(tensor.shape) for copy in copies]
    try:
        for copy in typed:
            copy.copy_(tensor)
    except Exception as error:  # The subclass's own code.
        raise _subclass_error(tensor, "cannot be copied to a plain tensor") from error
    if not torch.equal(*copies):
        raise _subclass_error(tensor, "cannot be copied to a plain tensor")
    return typed[0]


def _subclass_error(tensor: Any, fault: str) -> NoDataError:
    return NoDataError(f"{type(tensor).__name__} {fault}; teach it with register_adapter")
