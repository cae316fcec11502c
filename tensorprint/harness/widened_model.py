"""Running a whole torch model in float32, with access to the result of each op."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from tensorprint import trees
from tensorprint.dtypes import Array
from tensorprint.harness.model_state import ModelState, is_dense_tensor
from tensorprint.harness.model_weights import NARROW_DTYPES
from tensorprint.harness.op_parts import DECOMPOSITIONS, ReportResults
from tensorprint.harness.widening import (
    Widened,
    index_distinct_elements,
    is_random,
    list_written_tensors,
)

_RANKING_OPS = ("topk", "sort", "argmax", "argmin", "kthvalue")
_MAX_EXTREME_DRAWS = 1000  # A loop may draw until it gets an ordinary number.
_CONSTRUCTORS = (torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor)


@contextmanager
def turn_off_fast_attention() -> Iterator[None]:
    """Make torch's transformer layers run op by op, as they do in training or in an export.

    Their fast path is a single op on nested tensors, which can be neither widened nor looked into.
    """
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


class WidenedModel(Widened):
    """A dispatch mode that computes in float32, and saves a model's tensors before ops write them."""

    def __init__(self, state: ModelState, *, widens_constants: bool) -> None:
        super().__init__(torch.float32)
        self._state = state
        self._widens_constants = widens_constants
        self.narrow_dtypes: set[Any] = set()  # the 16-bit dtypes that ops have returned
        # It is called with the name of each op that computes floats, and with its first result.
        self.on_result: Callable[[str, Any], None] = lambda op, result: None
        self.on_ranking: Callable[[], None] = lambda: None  # called when 16-bit values are ranked
        self.reports_parts = False  # whether `on_result` also gets what arises inside fused ops
        # If set, each random float is this end of the range from 0 to 1, and integers are redrawn.
        self.extreme_draw: int | None = None
        self._draws = 0
        self._created_storages: Any = weakref.WeakSet()
        self._written_storages: Any = weakref.WeakSet()

    @contextmanager
    def running(self) -> Iterator[None]:
        with super().running(), _WideConstants(self) if self._widens_constants else nullcontext():
            yield

    def is_written(self, tensor: Any) -> bool:
        """Return whether an op of this run has written to a tensor."""
        return is_dense_tensor(tensor) and tensor.untyped_storage() in self._written_storages

    def note_dtype(self, result: Any) -> None:
        """Add the dtype of something that the model has computed to `narrow_dtypes`, if it is narrow."""
        if isinstance(result, torch.Tensor) and self._is_narrow(result.dtype):
            self.narrow_dtypes.add(result.dtype)

    def overwrite(self, tensor: Any, change: Callable[[Array], Array]) -> None:
        """Replace a tensor's wide values by `change(values)`, if an op of this run created it."""
        if (
            not self._is_dense_float(tensor)
            or tensor.untyped_storage() not in self._created_storages
        ):
            return
        with torch._C._DisableTorchDispatch():
            values = torch.tensor(change(self.wide(tensor).detach().cpu().numpy()))
            # Neither autograd nor inference mode objects to a write through a new alias.
            alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
            alias.set_(
                tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
            )
            distinct = index_distinct_elements(tensor)
            self._store(alias[distinct], values[distinct].to(tensor.device), ())

    def _run_op(self, op: Any, args: Any, kwargs: Any) -> Any:
        for tensor in list_written_tensors(op, args, kwargs):
            self._state.save(tensor)
            if is_dense_tensor(tensor):
                self._written_storages.add(tensor.untyped_storage())
        if is_random(op, args, kwargs):
            self._state.draws_random_numbers = True
        if op.overloadpacket.__name__ in _RANKING_OPS and self._is_narrow(args[0].dtype):
            self.on_ranking()
        if self.reports_parts and op in DECOMPOSITIONS:
            self._report_parts(op, *tree_map(self.wide, (args, kwargs)))
        result = super()._run_op(op, args, kwargs)
        self.note_dtype(result)
        first = result[0] if isinstance(result, tuple) else result
        if self.extreme_draw is not None and is_random(op, args, kwargs):
            self._draws += 1
            if self._draws > _MAX_EXTREME_DRAWS:
                return result
            if not first.is_floating_point():
                return super()._run_op(op, args, kwargs)
            first.fill_(self.extreme_draw * (1 - torch.finfo(first.dtype).eps))
        if is_dense_tensor(first) and first.is_floating_point() and not op.is_view:
            if not op._schema.is_mutable and not _shares_storage(first, args):
                self._created_storages.add(first.untyped_storage())
            self.on_result(op.overloadpacket.__name__, first)
        return result

    def _report_parts(self, op: Any, args: Any, kwargs: Any) -> None:
        name = op.overloadpacket.__name__
        with ReportResults(lambda part, result: self.on_result(f"{name}.{part}", result)):
            DECOMPOSITIONS[op](*args, **kwargs)


class _WideConstants(TorchFunctionMode):  # type: ignore[misc]
    """Keeps the digits of Python's numbers, which `torch.tensor` rounds before any op sees them."""

    def __init__(self, mode: Widened) -> None:
        super().__init__()
        self._mode = mode

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = call(*args, **kwargs)
        if call not in _CONSTRUCTORS or result.dtype not in NARROW_DTYPES:
            return result
        position = int(call is torch.Tensor.new_tensor)
        if len(args) == position + 1 and trees.is_literal(args[position]):
            with torch._C._DisableTorchDispatch():
                values = torch.tensor(args[position], dtype=torch.float32, device=result.device)
                self._mode.add_input(result, values)
        return result


def _shares_storage(result: Any, args: Any) -> bool:
    """Return whether an op returned its first argument's memory, as `_unsafe_view` does."""
    return any(
        x.untyped_storage() is result.untyped_storage() for x in args[:1] if is_dense_tensor(x)
    )
