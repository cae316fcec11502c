"""Running torch code in a wider type while every tensor still shows its own dtype.

Each float tensor of a narrower dtype has a shadow: a wide copy from which the ops compute. Code that
looks at a dtype (`finfo(x.dtype)`, `eps=None`, autocast, a seeded draw) therefore takes the same
path as it always does, which it would not if its inputs were simply cast to float64.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch._C import DispatchKey
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

_MANTISSA_BITS = {torch.bfloat16: 7, torch.float16: 10, torch.float32: 23, torch.float64: 52}
# 8-bit floats are left out, because a cast to one is a deliberate part of the formula.
_WIDENED_DTYPES = (*_MANTISSA_BITS, torch.complex64, torch.complex128)
# The results of these ops are defined by the dtype, so in float64 they would be other functions.
_DTYPE_SPECIFIC_OPS = (torch.ops.aten.nextafter, torch.ops.aten.nextafter_)
_EXTERNAL_KERNEL = "a kernel outside torch"
_HASH_MULTIPLIER = 0x1E3779B97F4A7C15  # odd, with well-mixed bits; from the golden ratio
# These low bits mark a value that already has its simulated rounding error. An op that only selects
# values then leaves them alone, so that `y == y.amax()` still holds.
_ROUNDED_TAG, _TAG_MASK = 0x5A5A5, 0xFFFFF
# The dtypes of an op's results when it is not widened, by the op and the types of its arguments.
_result_dtypes_cache: dict[Any, list[Any]] = {}


class Widened(TorchDispatchMode):  # type: ignore[misc]
    """A dispatch mode that runs every op on the shadows of its operands, in `dtype`.

    With a `rounding_seed`, each inexact result also gets a random rounding error. Its size is that
    of the result's dtype, or that of the most precise input behind the result if that is coarser.
    So a reference that calls `.float()` on 16-bit inputs rounds as much as a 16-bit kernel may.
    """

    supports_higher_order_operators = True  # such as `flex_attention` and `cond`

    def __init__(self, dtype: Any = torch.float64, rounding_seed: int | None = None) -> None:
        super().__init__()
        self._wide_dtypes = {own: torch.promote_types(own, dtype) for own in _WIDENED_DTYPES}
        self._rounding_seed = rounding_seed
        self.narrow_ops: set[str] = set()  # the names of the ops that could not be widened
        # These are all keyed by storage, so that views of one tensor share an entry.
        self._shadows: Any = weakref.WeakKeyDictionary()
        self._inherited_bits: Any = weakref.WeakKeyDictionary()
        self._edits: Any = weakref.WeakKeyDictionary()
        self._unwritten: Any = weakref.WeakSet()
        self._written_unwidened: Any = weakref.WeakSet()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Enter this mode, and turn off the parts of torch that would bypass it."""
        with ExitStack() as stack:
            # Fused attention and oneDNN have no float64, and compiled code dispatches no ops.
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            stack.callback(setattr, torch.backends.mkldnn, "enabled", torch.backends.mkldnn.enabled)
            torch.backends.mkldnn.enabled = False
            if "torch._dynamo" in sys.modules:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(self)
            yield

    def add_input(self, tensor: Any, wide_values: Any = None) -> None:
        """Register an input. `wide_values` become its shadow, and must round to its own values."""
        if not self._is_dense_float(tensor):
            return
        self._inherited_bits[tensor.untyped_storage()] = _MANTISSA_BITS.get(tensor.dtype)
        if wide_values is not None and self._is_narrow(tensor.dtype):
            distinct = index_distinct_elements(tensor)
            self._ensure_shadow(tensor)[distinct].copy_(wide_values[distinct])

    def add_edit(self, tensor: Any, edit: Callable[[Any], Any]) -> None:
        """Make ops see `edit(values)` for this tensor. It is recomputed for each op, to save memory."""
        # Several weights may lie in one storage, as those of a cuDNN RNN do.
        start = tensor.storage_offset()
        axes = zip(tensor.shape, tensor.stride(), strict=True)
        offsets = range(start, start + 1 + sum((length - 1) * stride for length, stride in axes))
        self._edits.setdefault(tensor.untyped_storage(), {})[offsets] = tensor, edit

    def wide(self, tensor: Any) -> Any:
        """Return a tensor's values in the wide type. Anything that is not widened is returned as is."""
        if not isinstance(tensor, torch.Tensor) or not self._needs_widening(tensor):
            return tensor
        if hasattr(tensor, "__tensor_flatten__"):
            return tensor  # It has no memory of its own to read.
        with torch._C._DisableTorchDispatch():
            upcast = tensor.detach().to(self._wide_dtypes[tensor.dtype])
            if not self._is_dense_float(tensor):
                return upcast
            shadow = self._get_shadow(tensor)
            if shadow is not None:
                # The shadow is stale where the tensor was written outside torch, as through NumPy.
                is_current = shadow.to(tensor.dtype) == tensor
                is_explained = tensor.untyped_storage() in self._written_unwidened
                if not (is_explained or is_current.all() or (is_current | shadow.isnan()).all()):
                    self.narrow_ops.add(_EXTERNAL_KERNEL)
                return torch.where(is_current, shadow, upcast)
            for offsets, (_, edit) in self._edits.get(tensor.untyped_storage(), {}).items():
                if tensor.storage_offset() in offsets:
                    return edit(upcast)
            return upcast

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(hasattr(subclass, "__tensor_flatten__") for subclass in types):
            return NotImplemented  # The subclass then runs ops on its parts, and those are widened.
        # A nested tensor has kernels of its own for such ops, and no sizes to decompose them by.
        decomposition = _find_decomposition(op)
        if decomposition and not any(getattr(x, "is_nested", False) for x in args):
            with self:
                return decomposition(*args, **kwargs)
        if isinstance(op, torch._ops.HigherOrderOperator):  # The ops inside it bypass this mode.
            self.narrow_ops.add(op.name())
            return op(*args, **kwargs)
        return self._run_op(op, args, kwargs)

    def _run_op(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Run one of torch's basic ops on the shadows of its operands."""
        if op.is_view or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        arguments = tree_leaves((args, kwargs))
        operands = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
        targets = list_written_tensors(op, args, kwargs)
        self._detect_external_writes(op, operands, targets)
        for target in filter(self._is_dense_float, targets):
            self._store_edits(target.untyped_storage())
        if "empty" in op.name():
            return self._track_allocation(op(*args, **kwargs))
        if not self._applies_to(arguments, operands) or _must_keep_dtype(op, args, kwargs):
            # A random draw, or work on the bits, makes a shadow stale too.
            self._written_unwidened.update(
                x.untyped_storage() for x in targets if x.layout == torch.strided
            )
            return op(*args, **kwargs)

        args, kwargs = _fill_dtype_dependent_defaults(op, args, kwargs)
        try:
            wide_args, wide_kwargs = tree_map_only(
                (torch.Tensor, torch.dtype), self._widen_argument, (args, kwargs)
            )
            wide_results = op(*wide_args, **wide_kwargs)
        except (RuntimeError, TypeError, ValueError, AssertionError):
            results = op(*args, **kwargs)  # If this raises too, the error is the caller's.
            self.narrow_ops.add(op.name())
            return results
        wide_targets = list_written_tensors(op, wide_args, wide_kwargs)
        written = dict(zip(map(id, wide_targets), targets, strict=True))
        results, structure = tree_flatten(wide_results)
        # An op that returns only what it wrote to is not run again for its dtypes.
        is_in_place = targets and all(id(x) in written or x is None for x in results)
        dtypes = [None] if is_in_place else _find_result_dtypes(op, args, kwargs, arguments)
        for target, wide_target in zip(targets, wide_targets, strict=True):
            self._store(target, wide_target, operands)
        for position, result in enumerate(results):
            # An op such as `split_with_sizes_copy` returns any number of tensors, all of one dtype.
            dtype = dtypes[min(position, len(dtypes) - 1)]
            is_target = id(result) in written
            results[position] = (
                written[id(result)] if is_target else self._narrow(result, dtype, operands)
            )
        return tree_unflatten(results, structure)

    def _store_edits(self, storage: Any) -> None:
        """Apply the edits of a storage for good, since they must not apply to what an op writes."""
        for tensor, edit in self._edits.pop(storage, {}).values():
            self._store(tensor, edit(self.wide(tensor)), ())

    def _track_allocation(self, tensor: Any) -> Any:
        """Remember that the result of an op such as `empty` is not written yet, and return it."""
        # A kernel that fills a float32 tensor may have read narrower ones, without their shadows.
        if self._is_dense_float(tensor) and tensor.dtype != torch.float64 and tensor.numel():
            self._unwritten.add(tensor.untyped_storage())
        return tensor

    def _detect_external_writes(
        self, op: Any, operands: Sequence[Any], targets: Sequence[Any]
    ) -> None:
        """Record a narrow op if `op` reads a tensor that no op wrote: Triton or C code must have."""
        reads_only_metadata = "_like" in op.name() or "::new_" in op.name()
        if not self._unwritten or reads_only_metadata:
            return
        for tensor in filter(self._is_dense_float, operands):
            if any(tensor is target for target in targets):
                self._unwritten.discard(tensor.untyped_storage())
            elif tensor.untyped_storage() in self._unwritten:
                self.narrow_ops.add(_EXTERNAL_KERNEL)

    def _applies_to(self, arguments: Sequence[Any], operands: Sequence[Any]) -> bool:
        """Return whether an op has anything to widen, or a float result to add a rounding error to."""
        if any(self._needs_widening(tensor) for tensor in operands):
            return True
        dtype_arguments = (argument for argument in arguments if isinstance(argument, torch.dtype))
        if any(self._is_narrow(dtype) for dtype in dtype_arguments):
            return True
        return self._rounding_seed is not None and any(map(self._is_dense_float, operands))

    def _is_narrow(self, dtype: Any) -> bool:
        return bool(self._wide_dtypes.get(dtype, dtype) != dtype)

    def _needs_widening(self, tensor: Any) -> bool:
        """Return whether ops must see other values than the tensor holds: wider ones, or edited ones."""
        if self._is_narrow(tensor.dtype):
            return True
        return bool(
            self._edits and self._is_dense_float(tensor) and tensor.untyped_storage() in self._edits
        )

    def _is_dense_float(self, tensor: Any) -> bool:
        """Return whether this is an ordinary float tensor, whose storage can have a shadow."""
        return bool(
            tensor.dtype in self._wide_dtypes
            and type(tensor) in (torch.Tensor, torch.nn.Parameter)
            and tensor.layout == torch.strided
            and not (tensor.is_nested or tensor.is_conj() or tensor.is_neg())
        )

    def _widen_argument(self, argument: Any) -> Any:
        if isinstance(argument, torch.dtype):
            return self._wide_dtypes.get(argument, argument)
        return self.wide(argument)

    def _narrow(self, values: Any, dtype: Any, operands: Sequence[Any]) -> Any:
        """Return a tensor of `dtype` whose shadow holds `values`."""
        if not isinstance(values, torch.Tensor) or dtype is None:
            return values
        if dtype not in self._wide_dtypes or not self._is_dense_float(values):
            if self._is_narrow(dtype):
                self.narrow_ops.add("a sparse or nested tensor")
            return values.to(dtype)
        if dtype == values.dtype and self._rounding_seed is None:
            return values
        result = torch.empty_like(values, dtype=dtype)
        self._store(result, values, operands)
        return result

    def _store(self, target: Any, values: Any, operands: Sequence[Any]) -> None:
        """Write wide `values`, with any simulated rounding error, to `target` and to its shadow."""
        if target.shape != values.shape:  # torch resizes a tensor that is passed as `out=`.
            target.resize_(values.shape)
        if self._is_dense_float(target):
            if self._rounding_seed is not None and target.dtype in _MANTISSA_BITS:
                bits = self._propagate_precision(target, operands)
                if bits < _MANTISSA_BITS[torch.float64]:
                    values = _add_rounding_error(values.double(), bits, self._rounding_seed)
            if self._is_narrow(target.dtype):
                self._ensure_shadow(target).copy_(values)
        if target is not values:
            target.copy_(values)

    def _propagate_precision(self, target: Any, operands: Sequence[Any]) -> int:
        """Return the mantissa bits at which `target` is rounded, and record them for later ops."""
        operand_bits = [
            self._inherited_bits.get(operand.untyped_storage())
            for operand in operands
            if self._is_dense_float(operand)
        ]
        known_bits = [bits for bits in operand_bits if bits is not None]
        bits: int = _MANTISSA_BITS[target.dtype]
        if known_bits:
            bits = min(bits, max(known_bits))
        # A float32 constant is not recorded: it would raise the precision of all that it touches.
        if known_bits or target.itemsize == 2:
            self._inherited_bits[target.untyped_storage()] = bits
        return bits

    def _get_shadow(self, tensor: Any) -> Any:
        """Return the view of the shadow storage that matches `tensor`, or None if there is none."""
        storage = self._shadows.get(tensor.untyped_storage())
        if storage is None or storage.nbytes() != self._count_shadow_bytes(tensor):
            return None
        view = torch.empty(0, dtype=self._wide_dtypes[tensor.dtype], device=tensor.device)
        return view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    def _ensure_shadow(self, tensor: Any) -> Any:
        """Return the tensor's shadow, after allocating it if necessary."""
        if self._get_shadow(tensor) is None:
            # Set bits make NaNs, which equal no value, so `wide` treats them as stale.
            size = (self._count_shadow_bytes(tensor),)
            blank = torch.full(size, 0xFF, dtype=torch.uint8, device=tensor.device)
            self._shadows[tensor.untyped_storage()] = blank.untyped_storage()
        return self._get_shadow(tensor)

    def _count_shadow_bytes(self, tensor: Any) -> int:
        elements = tensor.untyped_storage().nbytes() // tensor.itemsize
        return int(elements * self._wide_dtypes[tensor.dtype].itemsize)


def index_distinct_elements(tensor: Any) -> tuple[slice, ...]:
    """Return an index of the first element on each axis of stride 0. torch writes to no other."""
    return tuple(slice(None) if stride else slice(1) for stride in tensor.stride())


@functools.cache
def _find_decomposition(op: Any) -> Callable[..., Any] | None:
    """Return the function that computes an op from simpler ones, if it is defined by one.

    Autograd normally applies it, but not in inference mode. A `to` would then pass for a view.
    """
    if isinstance(op, torch._ops.HigherOrderOperator):
        is_plain = op.name() == "flex_attention"  # The others refuse to run under a mode.
        return op.py_kernels[DispatchKey.CompositeExplicitAutograd] if is_plain else None
    if not torch._C._dispatch_has_kernel(op.name()):
        return None
    key = DispatchKey.CompositeImplicitAutograd
    return op.decompose if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key) else None


def list_written_tensors(op: Any, args: Any, kwargs: Any) -> list[Any]:
    """Return the arguments that an op writes to."""
    is_batch_norm = op is torch.ops.aten.native_batch_norm.default
    if not (op._schema.is_mutable or is_batch_norm):
        return []
    arguments = _bind_arguments(op, args, kwargs)
    written = [
        arguments[parameter.name]
        for parameter in op._schema.arguments
        if parameter.alias_info and parameter.alias_info.is_write
    ]
    if is_batch_norm and arguments["training"]:  # Its schema does not declare this.
        written = [arguments["running_mean"], arguments["running_var"]]
    return [leaf for leaf in tree_leaves(written) if isinstance(leaf, torch.Tensor)]


def is_random(op: Any, args: Any, kwargs: Any) -> bool:
    """Return whether this call draws random numbers. Attention and RNNs do so only for dropout."""
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    arguments = _bind_arguments(op, args, kwargs)
    return bool(arguments.get("dropout_p", arguments.get("dropout", True)))


def _must_keep_dtype(op: Any, args: Any, kwargs: Any) -> bool:
    """Return whether widening would change what the op computes, as it changes a generator's draws."""
    return op.overloadpacket in _DTYPE_SPECIFIC_OPS or is_random(op, args, kwargs)


def _bind_arguments(op: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """Return all of an op's arguments by name, the defaults included."""
    defaults = {parameter.name: parameter.default_value for parameter in op._schema.arguments}
    positional = dict(zip(defaults, args, strict=False))
    return {**defaults, **positional, **kwargs}


def _find_result_dtypes(op: Any, args: Any, kwargs: Any, arguments: Sequence[Any]) -> list[Any]:
    """Return the dtypes of the op's own results. It is run once for each combination of types."""
    key = (op, torch.get_default_dtype(), *map(_get_promotion_key, arguments))
    if key not in _result_dtypes_cache:
        written = set(map(id, list_written_tensors(op, args, kwargs)))
        args, kwargs = tree_map_only(
            torch.Tensor, lambda x: x.clone() if id(x) in written else x, (args, kwargs)
        )
        results = tree_leaves(op(*args, **kwargs))
        _result_dtypes_cache[key] = [getattr(result, "dtype", None) for result in results]
    return _result_dtypes_cache[key]


def _get_promotion_key(argument: Any) -> Any:
    """Return the properties of an argument that can affect the dtype of an op's result."""
    if isinstance(argument, torch.Tensor):
        return argument.dtype, argument.ndim == 0, argument.device.type
    if isinstance(argument, torch.dtype | bool | str):
        return argument
    return type(argument)


def _fill_dtype_dependent_defaults(op: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Return the arguments with explicit values for defaults that depend on the operand's dtype."""
    name = op.overloadpacket.__name__.strip("_")
    if name not in ("nan_to_num", "fused_rms_norm") or args[0].dtype not in _MANTISSA_BITS:
        return args, kwargs
    limits = torch.finfo(args[0].dtype)
    accumulator = torch.promote_types(args[0].dtype, torch.float32)
    defaults = {"posinf": limits.max, "neginf": limits.min, "eps": torch.finfo(accumulator).eps}
    arguments = _bind_arguments(op, args, kwargs)
    return (), {
        key: defaults.get(key) if value is None else value for key, value in arguments.items()
    }


def _add_rounding_error(values: Any, mantissa_bits: int, seed: int) -> Any:
    """Move each float64 value that needs more than `mantissa_bits` by up to half an ulp.

    The error is a hash of the value, so that equal values stay equal, as under real rounding.
    """
    dropped_bits = _MANTISSA_BITS[torch.float64] - mantissa_bits
    codes = values.view(torch.int64)
    multiplier = _HASH_MULTIPLIER * (2 * seed + 1) % 2**63
    hashes = (codes ^ (codes >> 29)) * multiplier
    errors = hashes >> (64 - dropped_bits)  # The shift keeps the sign, so these centre on 0.
    rounded_codes = ((codes + errors) & ~_TAG_MASK) | _ROUNDED_TAG

    is_exact = (codes & ((1 << dropped_bits) - 1)) == 0
    is_already_rounded = (codes & _TAG_MASK) == _ROUNDED_TAG
    is_unchanged = is_exact | is_already_rounded | ~values.isfinite()
    return torch.where(is_unchanged, values, rounded_codes.view(torch.float64))
