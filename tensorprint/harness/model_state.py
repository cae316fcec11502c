"""Running a torch model several times, and leaving it just as it was."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from tensorprint.harness.widening import Widened, is_random, list_written_tensors

_SMALL_BUFFER = 2**16  # elements. Batch norm updates its statistics without declaring the write.


class ModelState:
    """Its attributes, and the contents of those tensors that a run is seen to write."""

    def __init__(self, model: Any) -> None:
        self._containers = [
            (container, container.copy())
            for module in model.modules()
            for container in (vars(module), *vars(module).values())
            if isinstance(container, dict | list | set)
        ]
        held = (x.values() if isinstance(x, dict) else x for _, x in self._containers)
        self._tensors = {
            x.untyped_storage(): x
            for x in itertools.chain(*held)
            if type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout == torch.strided
        }
        self._saved: dict[Any, Any] = {}
        self._flags = [(weight, weight.requires_grad) for weight in model.parameters()]
        self.is_random = False
        for buffer in model.buffers():
            if buffer.numel() <= _SMALL_BUFFER:
                self.save(buffer)

    def save(self, tensor: Any) -> None:
        if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided:
            storage = tensor.untyped_storage()
            if storage in self._tensors and storage not in self._saved:
                self._saved[storage] = storage.clone()

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Inside, the random numbers are the same each time too."""
        devices = {x.device.index for x in self._tensors.values() if x.is_cuda}
        try:
            with torch.random.fork_rng(sorted(devices)):
                torch.default_generator.manual_seed(0)
                for index in devices:
                    torch.cuda.default_generators[index].manual_seed(0)
                yield
        finally:
            for container, contents in self._containers:
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(contents)
            for storage, saved in self._saved.items():
                storage.copy_(saved)
            for weight, requires_grad in self._flags:
                weight.requires_grad = requires_grad


class WidenedModel(Widened):
    """In float32. It saves each of the model's own tensors before an op writes to it."""

    def __init__(self, state: ModelState) -> None:
        super().__init__(torch.float32)
        self._state = state
        self.narrow_types: set[Any] = set()  # that any op gave

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in list_written_tensors(op, args, kwargs or {}):
            self._state.save(tensor)
        self._state.is_random |= is_random(op, args, kwargs or {})
        result = super().__torch_dispatch__(op, types, args, kwargs)
        if isinstance(result, torch.Tensor) and self._is_narrow(result.dtype):
            self.narrow_types.add(result.dtype)
        return result
