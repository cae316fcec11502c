"""Running a torch model several times, and leaving it exactly as it was."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from tensorprint.errors import BadValueError

# Some of torch's kernels write to a buffer without declaring it, and so does NumPy. Buffers and
# arrays of up to this many elements are saved in advance; other tensors when an op declares a write.
_MAX_EAGERLY_SAVED = 2**16
_MUTABLE_CONTAINERS = (dict, list, set, deque)


class ModelState:
    """A snapshot of all that a model holds, such as a cache, and of the tensors that a run writes."""

    def __init__(self, model: Any) -> None:
        self.draws_random_numbers = False
        self.is_changed_by_runs = False
        self.overwrites_weights = False  # as opposed to filling a cache, which starts as zeros
        for name, weight in (*model.named_parameters(), *model.named_buffers()):
            if torch.nn.parameter.is_lazy(weight):
                raise BadValueError(f"the lazy weight {name} has no values yet; load them first")
        # A lazy module changes its class at its first call.
        self._classes = [(module, type(module)) for module in model.modules()]
        parts = _list_parts(model)
        self._containers = [
            (x, _list_contents(x)) for x in parts if isinstance(x, _MUTABLE_CONTAINERS)
        ]
        self._generators = [(x, x.get_state()) for x in parts if isinstance(x, torch.Generator)]
        self._arrays = [
            (x, x.copy())
            for x in parts
            if type(x) is np.ndarray and x.flags.writeable and x.size <= _MAX_EAGERLY_SAVED
        ]
        # Code that casts or moves a weight gives it other memory, so keep a view of the old one.
        with torch._C.DisableTorchFunctionSubclass():  # A subclass may refuse, or feign a shape.
            self._tensors = [(x, x.data) for x in parts if is_dense_tensor(x)]
        self._unwritten_storages = {data.untyped_storage() for _, data in self._tensors}
        self._saved_storages: dict[Any, Any] = {}
        self._requires_grad = [(weight, weight.requires_grad) for weight in model.parameters()]
        for buffer in model.buffers():
            if is_dense_tensor(buffer) and buffer.numel() <= _MAX_EAGERLY_SAVED:
                self._saved_storages[buffer.untyped_storage()] = buffer.untyped_storage().clone()

    def save(self, tensor: Any) -> None:
        """Before a write to `tensor`, copy its storage if that belongs to the model."""
        storage = tensor.untyped_storage() if is_dense_tensor(tensor) else None
        if storage is not None and storage in self._unwritten_storages:
            self._unwritten_storages.remove(storage)
            if storage not in self._saved_storages:
                self._saved_storages[storage] = storage.clone()
            self.is_changed_by_runs = True
            self.overwrites_weights |= tensor.is_floating_point() and bool((tensor != 0).any())

    @contextmanager
    def restore_afterwards(self) -> Iterator[None]:
        """Run a block with fixed random seeds, then undo whatever it did to the model."""
        gpus = {data.device.index for _, data in self._tensors if data.is_cuda}
        try:
            with torch.random.fork_rng(sorted(gpus)):
                torch.default_generator.manual_seed(0)
                for index in gpus:
                    torch.cuda.default_generators[index].manual_seed(0)
                yield
        finally:
            with torch._C.DisableTorchFunctionSubclass():
                self._restore()

    def _restore(self) -> None:
        for container, contents in self._containers:
            # An unchanged container may refuse writes, as the config of a diffusers model does.
            if list(map(id, _list_contents(container))) != list(map(id, contents)):
                self.is_changed_by_runs = True
                _refill(container, contents)
        for module, own_class in self._classes:
            if type(module) is not own_class:
                module.__class__ = own_class
        for generator, state in self._generators:
            generator.set_state(state)
        for array, values in self._arrays:
            if array.tobytes() != values.tobytes():
                self.is_changed_by_runs = True
                array[...] = values
        for tensor, data in self._tensors:
            # An observer resizes its buffers, and a layer may pack its weight at its first call.
            if _describe_view(tensor) != _describe_view(data):
                self.is_changed_by_runs = True
                tensor.data = data
        for storage, saved in self._saved_storages.items():
            if storage.nbytes() != saved.nbytes():
                storage.resize_(saved.nbytes())
            storage.copy_(saved)
        for weight, requires_grad in self._requires_grad:
            if weight.requires_grad != requires_grad:  # torch refuses it for an inference tensor.
                weight.requires_grad = requires_grad


def _list_parts(model: Any) -> list[Any]:
    """Return the model and all that it holds, through containers and objects' attributes."""
    parts, pending = {}, [model]
    while pending:
        part = pending.pop()
        if id(part) in parts or isinstance(part, str | int | float | type | ModuleType):
            continue
        parts[id(part)] = part
        if isinstance(part, (*_MUTABLE_CONTAINERS, tuple)):
            pending += _list_contents(part)
        # Python's own objects, such as loggers and queues, are shared with the rest of the program.
        is_shared = type(part).__module__.partition(".")[0] in sys.stdlib_module_names
        is_state = not is_shared or isinstance(part, torch.nn.Module | SimpleNamespace)
        if is_state and hasattr(part, "__dict__"):
            pending.append(vars(part))
    return list(parts.values())


def _list_contents(container: Any) -> list[Any]:
    """Return the items of a collection, or the keys and then the values of a dict."""
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, contents: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        count = len(contents) // 2
        for key, value in zip(contents[:count], contents[count:], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)


def _describe_view(tensor: Any) -> tuple[Any, ...]:
    """Return a tensor's memory, and all that says how to read it."""
    layout = () if tensor.is_nested else (tensor.shape, tensor.stride(), tensor.storage_offset())
    return (tensor.untyped_storage(), tensor.dtype, *layout)


def is_dense_tensor(value: Any) -> bool:
    """Return whether it is a tensor with dense memory of its own, unlike one that wraps others."""
    return (
        isinstance(value, torch.Tensor)
        and type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and not torch.nn.parameter.is_lazy(value)
        and value.layout == torch.strided
    )
