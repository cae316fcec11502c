"""Running a torch model several times, and leaving it exactly as it was."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._pytree import tree_map

from tensorprint.dtypes import Array
from tensorprint.harness.op_parts import DECOMPOSITIONS, ReportResults
from tensorprint.harness.widening import (
    Widened,
    index_distinct_elements,
    is_random,
    list_written_tensors,
)

# Batch norm updates its statistics without declaring the write, so buffers of up to this many
# elements are saved in advance. Larger ones are saved only when an op declares a write.
_MAX_EAGERLY_SAVED = 2**16


class ModelState:
    """A snapshot of a model's attributes, and of the tensors that a run writes to."""

    def __init__(self, model: Any) -> None:
        self.draws_random_numbers = False
        # Each module's `__dict__`, and the dicts, lists and sets in it, each with its contents.
        self._containers = [
            (container, _list_contents(container))
            for module in model.modules()
            for container in (vars(module), *vars(module).values())
            if isinstance(container, dict | list | set)
        ]
        self._tensor_by_storage = {
            value.untyped_storage(): value
            for _, contents in self._containers
            for value in contents
            if _is_dense_tensor(value)
        }
        self._saved_storages: dict[Any, Any] = {}
        self._requires_grad = [(weight, weight.requires_grad) for weight in model.parameters()]
        for buffer in model.buffers():
            if buffer.numel() <= _MAX_EAGERLY_SAVED:
                self.save(buffer)

    def save(self, tensor: Any) -> None:
        """Copy the storage of `tensor`, if it belongs to the model and has not been copied yet."""
        if _is_dense_tensor(tensor):
            storage = tensor.untyped_storage()
            if storage in self._tensor_by_storage and storage not in self._saved_storages:
                self._saved_storages[storage] = storage.clone()

    @contextmanager
    def restore_afterwards(self) -> Iterator[None]:
        """Run a block with fixed random seeds, then undo whatever it did to the model."""
        gpus = {
            tensor.device.index for tensor in self._tensor_by_storage.values() if tensor.is_cuda
        }
        try:
            with torch.random.fork_rng(sorted(gpus)):
                torch.default_generator.manual_seed(0)
                for index in gpus:
                    torch.cuda.default_generators[index].manual_seed(0)
                yield
        finally:
            self._restore()

    def _restore(self) -> None:
        for container, contents in self._containers:
            # An unchanged container may refuse writes, as the config of a diffusers model does.
            if list(map(id, _list_contents(container))) != list(map(id, contents)):
                _refill(container, contents)
        for storage, saved in self._saved_storages.items():
            storage.copy_(saved)
        for weight, requires_grad in self._requires_grad:
            if weight.requires_grad != requires_grad:  # torch refuses it for an inference tensor.
                weight.requires_grad = requires_grad


class WidenedModel(Widened):
    """A dispatch mode that computes in float32, and saves a model's tensors before ops write them."""

    def __init__(self, state: ModelState) -> None:
        super().__init__(torch.float32)
        self._state = state
        self.narrow_dtypes: set[Any] = set()  # the 16-bit dtypes that ops have returned
        # It is called with the name of each op that computes floats, and with its first result.
        self.on_result: Callable[[str, Any], None] = lambda op, result: None
        self.reports_parts = False  # whether `on_result` also gets what arises inside fused ops
        self._created_storages: Any = weakref.WeakSet()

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
        if is_random(op, args, kwargs):
            self._state.draws_random_numbers = True
        if op is torch.ops.aten._native_multi_head_attention.default:
            self._report_projections(args[:3], *args[5:7])
        if self.reports_parts and op in DECOMPOSITIONS:
            self._report_parts(op, *tree_map(self.wide, (args, kwargs)))
        result = super()._run_op(op, args, kwargs)
        self.note_dtype(result)
        first = result[0] if isinstance(result, tuple) else result
        if _is_dense_tensor(first) and first.is_floating_point() and not op.is_view:
            if not op._schema.is_mutable and not _shares_storage(first, args):
                self._created_storages.add(first.untyped_storage())
            self.on_result(op.overloadpacket.__name__, first)
        return result

    def _report_parts(self, op: Any, args: Any, kwargs: Any) -> None:
        name = op.overloadpacket.__name__
        with ReportResults(lambda part, result: self.on_result(f"{name}.{part}", result)):
            DECOMPOSITIONS[op](*args, **kwargs)

    def _report_projections(self, inputs: Any, weight: Any, bias: Any) -> None:
        """Compute q, k and v, which the single op of a MultiheadAttention never returns."""
        for x, *parts in zip(
            inputs, self.wide(weight).chunk(3), self.wide(bias).chunk(3), strict=True
        ):
            if not x.is_nested:
                self.on_result("linear", torch.nn.functional.linear(self.wide(x), *parts))


def _list_contents(container: Any) -> list[Any]:
    """Return the items of a list or a set, or the keys and then the values of a dict."""
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, contents: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        count = len(contents) // 2
        for key, value in zip(contents[:count], contents[count:], strict=True):
            container[key] = value
    elif isinstance(container, list):
        container.extend(contents)
    else:
        container.update(contents)


def _shares_storage(result: Any, args: Any) -> bool:
    """Return whether an op returned its first argument's memory, as `_unsafe_view` does."""
    return any(
        x.untyped_storage() is result.untyped_storage() for x in args[:1] if _is_dense_tensor(x)
    )


def _is_dense_tensor(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided
