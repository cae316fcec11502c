"""Running torch code in a wider type while every tensor still shows its own dtype.

Each narrower float tensor has a wide twin, from which the ops compute. Code that looks at a dtype
(`finfo(x.dtype)`, `eps=None`, autocast, a seeded draw) therefore does just what it always does.
"""

from __future__ import annotations

import re
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

_MANTISSA_BITS = {torch.bfloat16: 7, torch.float16: 10, torch.float32: 23, torch.float64: 52}
_aten = torch.ops.aten
# These go by the dtype that they are given, so in float64 they would be other functions.
_BOUND_TO_DTYPE = (_aten.nextafter, _aten.nextafter_)
_GOLDEN_RATIO = 0x1E3779B97F4A7C15  # an odd number whose bits are well mixed, for hashing
# The lowest bits mark a value that has its rounding error already. An op that only picks values
# then leaves them alone, and `y == y.amax()` still holds.
_ROUNDED_TAG, _TAG_MASK = 0x5A5A5, 0xFFFFF
_result_dtypes: dict[Any, list[Any]] = {}  # by op and the types of its arguments


class Widened(TorchDispatchMode):  # type: ignore[misc]
    """With a `rounding_seed`, each inexact result also gets a random rounding error.

    It is that of its own dtype or, if that is coarser, of the finest among the inputs that it
    comes from. So a reference that calls `.float()` first rounds as a 16-bit kernel may.
    """

    def __init__(self, dtype: Any = torch.float64, rounding_seed: int | None = None) -> None:
        super().__init__()
        # 8-bit floats are left out: a cast to one is a part of the formula.
        kinds = (*_MANTISSA_BITS, torch.complex64, torch.complex128)
        self._wider = {own: torch.promote_types(own, dtype) for own in kinds}
        self._rounding_seed = rounding_seed
        self.narrow_ops: set[str] = set()  # that could not be widened
        # All by storage, which views share.
        self._twins: Any = weakref.WeakKeyDictionary()
        self._input_bits: Any = weakref.WeakKeyDictionary()
        self._edits: Any = weakref.WeakKeyDictionary()
        self._unwritten: Any = weakref.WeakSet()

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as stack:
            # Fused attention and oneDNN have no float64, and compiled code calls no ops.
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            stack.callback(setattr, torch.backends.mkldnn, "enabled", torch.backends.mkldnn.enabled)
            torch.backends.mkldnn.enabled = False
            if "torch._dynamo" in sys.modules:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(self)
            yield

    def add_input(self, tensor: Any, wide_values: Any = None) -> None:
        """`wide_values` must round to the tensor's own."""
        if not self._is_dense_float(tensor):
            return
        self._input_bits[tensor.untyped_storage()] = _MANTISSA_BITS.get(tensor.dtype)
        if wide_values is not None and self._is_narrow(tensor.dtype):
            once = tuple(slice(None) if step else slice(1) for step in tensor.stride())
            self._writable_twin(tensor)[once].copy_(wide_values[once])

    def add_edit(self, tensor: Any, edit: Callable[[Any], Any]) -> None:
        """Ops then see `edit(values)`, made anew for each, so that no copy of a weight is kept."""
        self._edits[tensor.untyped_storage()] = edit

    def wide(self, tensor: Any) -> Any:
        """The wide values of a tensor. Other kinds of tensor are returned as they are."""
        if not isinstance(tensor, torch.Tensor) or not self._is_affected(tensor):
            return tensor
        with torch._C._DisableTorchDispatch():
            own = tensor.detach().to(self._wider[tensor.dtype])
            if not self._is_dense_float(tensor):
                return own
            if (twin := self._twin_view(tensor)) is not None:
                # A twin is stale where the tensor was written behind torch's back, as through NumPy.
                return torch.where(twin.to(tensor.dtype) == tensor, twin, own)
            edit = self._edits.get(tensor.untyped_storage())
            return edit(own) if edit else own

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.is_view or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        leaves = tree_leaves((args, kwargs))
        operands = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        written = list_written_tensors(op, args, kwargs)
        self._note_unseen_writes(op, operands, written)
        if "empty" in op.name():
            result = op(*args, **kwargs)
            if self._is_dense_float(result) and self._is_narrow(result.dtype) and result.numel():
                self._unwritten.add(result.untyped_storage())
            return result
        dtypes = [leaf for leaf in leaves if isinstance(leaf, torch.dtype)]
        is_affected = any(map(self._is_affected, operands)) or any(map(self._is_narrow, dtypes))
        is_rounded = self._rounding_seed is not None and any(map(self._is_dense_float, operands))
        if (
            not (is_affected or is_rounded)
            or op.overloadpacket in _BOUND_TO_DTYPE
            or is_random(op, args, kwargs)
        ):
            return op(*args, **kwargs)
        args, kwargs = _with_dtype_defaults(op, args, kwargs)
        try:
            wide_args, wide_kwargs = tree_map_only(
                (torch.Tensor, torch.dtype), self._widened, (args, kwargs)
            )
            wide_results = op(*wide_args, **wide_kwargs)
        except (RuntimeError, TypeError, ValueError, AssertionError):
            results = op(*args, **kwargs)  # If this raises too, the error is the caller's.
            self.narrow_ops.add(op.name())
            return results
        if written:
            wide_written = list_written_tensors(op, wide_args, wide_kwargs)
            for target, values in zip(written, wide_written, strict=True):
                self._store(target, values, operands)
            targets = dict(zip(map(id, wide_written), written, strict=True))
            return tree_map_only(torch.Tensor, lambda x: targets.get(id(x), x), wide_results)
        signature = (op, torch.get_default_dtype(), *map(_type_of, leaves))
        if signature not in _result_dtypes:
            own_results = tree_leaves(op(*args, **kwargs))
            _result_dtypes[signature] = [getattr(x, "dtype", None) for x in own_results]
        flat, structure = tree_flatten(wide_results)
        # An op such as `split_with_sizes_copy` returns any number of tensors, all of one dtype.
        dtypes = _result_dtypes[signature] + _result_dtypes[signature][-1:] * len(flat)
        results = [
            self._narrowed(x, dtype, operands) for x, dtype in zip(flat, dtypes, strict=False)
        ]
        return tree_unflatten(results, structure)

    def _note_unseen_writes(self, op: Any, operands: Sequence[Any], written: Sequence[Any]) -> None:
        """If an op reads a new tensor that no op has written, then Triton or C code has."""
        if not self._unwritten or re.search("_like|::new_", op.name()):
            return
        for tensor in filter(self._is_dense_float, operands):
            if any(tensor is target for target in written):
                self._unwritten.discard(tensor.untyped_storage())
            elif tensor.untyped_storage() in self._unwritten:
                self.narrow_ops.add("a kernel outside torch")

    def _is_narrow(self, dtype: Any) -> bool:
        return bool(self._wider.get(dtype, dtype) != dtype)

    def _is_affected(self, tensor: Any) -> bool:
        if self._is_narrow(tensor.dtype):
            return True
        return bool(
            self._edits and self._is_dense_float(tensor) and tensor.untyped_storage() in self._edits
        )

    def _is_dense_float(self, tensor: Any) -> bool:
        return bool(
            tensor.dtype in self._wider
            and type(tensor) in (torch.Tensor, torch.nn.Parameter)
            and tensor.layout == torch.strided
            and not (tensor.is_nested or tensor.is_conj() or tensor.is_neg())
        )

    def _widened(self, value: Any) -> Any:
        return self._wider.get(value, value) if isinstance(value, torch.dtype) else self.wide(value)

    def _narrowed(self, values: Any, dtype: Any, operands: Sequence[Any]) -> Any:
        """A new tensor of `dtype`, whose twin holds `values`."""
        if not isinstance(values, torch.Tensor) or dtype is None:
            return values
        if dtype not in self._wider or not self._is_dense_float(values):
            return values.to(dtype)
        if dtype == values.dtype and self._rounding_seed is None:
            return values
        result = torch.empty_like(values, dtype=dtype)
        self._store(result, values, operands)
        return result

    def _store(self, target: Any, values: Any, operands: Sequence[Any]) -> None:
        if target.shape != values.shape:  # It was passed as `out=`.
            target.resize_(values.shape)
        if self._is_dense_float(target):
            if self._rounding_seed is not None and target.dtype in _MANTISSA_BITS:
                bits = self._rounding_bits(target, operands)
                if bits < _MANTISSA_BITS[torch.float64]:
                    values = _with_rounding_error(values.double(), bits, self._rounding_seed)
            if self._is_narrow(target.dtype):
                self._writable_twin(target).copy_(values)
        if target is not values:
            target.copy_(values)

    def _rounding_bits(self, target: Any, operands: Sequence[Any]) -> int:
        known = (
            self._input_bits.get(x.untyped_storage()) for x in operands if self._is_dense_float(x)
        )
        own = _MANTISSA_BITS[target.dtype]
        inherited: int | None = max(filter(None, known), default=None)
        bits = own if inherited is None else min(own, inherited)
        if inherited is not None or target.itemsize == 2:
            self._input_bits[target.untyped_storage()] = bits
        return bits

    def _twin_view(self, tensor: Any) -> Any:
        twin = self._twins.get(tensor.untyped_storage())
        if twin is None or twin.nbytes() != self._twin_bytes(tensor):
            return None
        view = torch.empty(0, dtype=self._wider[tensor.dtype], device=tensor.device)
        return view.set_(twin, tensor.storage_offset(), tensor.shape, tensor.stride())

    def _writable_twin(self, tensor: Any) -> Any:
        if self._twin_view(tensor) is None:
            # All ones is NaN, which equals no value and so stands for "no twin yet".
            blank = torch.full(
                (self._twin_bytes(tensor),), 255, dtype=torch.uint8, device=tensor.device
            )
            self._twins[tensor.untyped_storage()] = blank.untyped_storage()
        return self._twin_view(tensor)

    def _twin_bytes(self, tensor: Any) -> int:
        elements = tensor.untyped_storage().nbytes() // tensor.itemsize
        return int(elements * self._wider[tensor.dtype].itemsize)


def _type_of(argument: Any) -> Any:
    """All of an argument that the dtype of an op's result can depend on."""
    if isinstance(argument, torch.Tensor):
        return argument.dtype, argument.ndim == 0, argument.device.type
    return argument if isinstance(argument, torch.dtype | bool | str) else type(argument)


def _by_name(op: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    schema = op._schema.arguments
    defaults = {argument.name: argument.default_value for argument in schema}
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


def list_written_tensors(op: Any, args: Any, kwargs: Any) -> list[Any]:
    if not op._schema.is_mutable:
        return []
    values = _by_name(op, args, kwargs)
    written = [
        values[a.name] for a in op._schema.arguments if a.alias_info and a.alias_info.is_write
    ]
    return [leaf for leaf in tree_leaves(written) if isinstance(leaf, torch.Tensor)]


def is_random(op: Any, args: Any, kwargs: Any) -> bool:
    """A generator draws other numbers for a wider type. Attention and RNNs draw only for dropout."""
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    values = _by_name(op, args, kwargs)
    return bool(values.get("dropout_p", values.get("dropout", True)))


def _with_dtype_defaults(op: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Spell out the defaults that an op would take from its operand's dtype."""
    name = op.overloadpacket.__name__.strip("_")
    if name not in ("nan_to_num", "fused_rms_norm") or args[0].dtype not in _MANTISSA_BITS:
        return args, kwargs
    limits, accumulator = (
        torch.finfo(args[0].dtype),
        torch.promote_types(args[0].dtype, torch.float32),
    )
    defaults = {"posinf": limits.max, "neginf": limits.min, "eps": torch.finfo(accumulator).eps}
    values = _by_name(op, args, kwargs)
    return (), {key: defaults.get(key) if x is None else x for key, x in values.items()}


def _with_rounding_error(values: Any, mantissa_bits: int, seed: int) -> Any:
    """Each inexact value, moved by up to half an ulp. Equal values move alike, as they would."""
    dropped, codes = 52 - mantissa_bits, values.view(torch.int64)
    mask = (1 << dropped) - 1
    hashed = (codes ^ (codes >> 29)) * (_GOLDEN_RATIO * (2 * seed + 1) % 2**63)
    moved = (codes + (hashed >> (64 - dropped))) & ~_TAG_MASK | _ROUNDED_TAG
    stays = (codes & mask == 0) | (codes & _TAG_MASK == _ROUNDED_TAG) | ~values.isfinite()
    return torch.where(stays, values, moved.view(torch.float64))
