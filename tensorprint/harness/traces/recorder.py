"""The object that builds a trace, step by step, while a model runs."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorprint import trees
from tensorprint.harness.traces.distributions import open_distribution
from tensorprint.harness.traces.trace import Step, Trace
from tensorprint.sources.base import Absent
from tensorprint.sources.resolve import as_source, is_tensor


class _RunningStep(NamedTuple):
    step_index: int
    name: str  # such as "blocks.0", or "blocks.0#2" for a second call


def _convert_plain_value(value: object) -> object:
    """Make tensors of the numbers, strings and distributions that a model returns, or a tap takes."""
    is_plain = isinstance(value, str) or trees.is_literal(value)
    return np.asarray(value) if is_plain else open_distribution(value)


def _is_text(tensor: Any) -> bool:
    return isinstance(tensor, np.ndarray) and tensor.dtype.kind == "U"


def _is_result(tensor: Any) -> bool:
    """Return False for a weight, or a tensor with no values, that a returned object refers to."""
    return type(tensor).__name__ != "Parameter" and not isinstance(as_source(tensor), Absent)


class Recorder:
    """Builds a trace from calls of `enter` and `leave`, which may come from several threads.

    `only` holds globs of the paths to record; if it is empty, all are recorded. `read` maps a
    tensor's name and the tensor to the values that are stored for it.
    """

    def __init__(
        self, only: Sequence[str] = (), read: Callable[[str, Any], Any] = lambda name, x: x
    ) -> None:
        self.trace = Trace()
        # What is known of each module before it runs, by its path and its id.
        self.step_templates: dict[tuple[str, int], Step] = {}
        self.expects_all_gradients = False  # whether a backward pass asks for those of all weights
        self._only = only
        self._read = read
        self._calls_by_name: Counter[str] = Counter()
        self._stack_by_thread: dict[int, list[_RunningStep]] = {}
        self._lock = threading.RLock()

    def is_selected(self, path: str) -> bool:
        """Return whether the module or tap at `path` is to be recorded."""
        return not self._only or any(trees.matches_glob(path, glob) for glob in self._only)

    def list_running_paths(self) -> list[str]:
        """Return the paths of the steps that this thread is running, from the outermost."""
        stack = self._stack_by_thread.get(threading.get_ident(), [])
        return [self.trace._steps[index].path for index, _ in stack]

    def enter(self, step: Step, inputs: Mapping[Any, object]) -> dict[str, Any]:
        """Start a step, and return its input tensors by their names in the trace.

        The keys of `inputs` are positions or keywords.
        """
        with self._lock:
            name = self._number_call(step.path or "(root)")
            stack = self._stack_by_thread.setdefault(threading.get_ident(), [])
            step.parent = stack[-1].step_index if stack else self._find_parent_on_any_thread(step)
            stack.append(_RunningStep(len(self.trace._steps), name))
            self.trace._steps.append(step)
        tensors: dict[str, Any] = {}
        for key, value in inputs.items():
            argument = key if isinstance(key, str) else f"in{key}"
            tensors |= self.store(f"{name}:{argument}", value)
        step.inputs = list(tensors)
        return tensors

    def leave(self, output: object) -> tuple[Step, dict[str, Any]] | None:
        """End this thread's innermost step, and return it with its output tensors by name."""
        stack = self._stack_by_thread.get(threading.get_ident())
        if not stack:
            return None
        index, name = stack.pop()
        step = self.trace._steps[index]
        if step.is_root or not step.is_module:
            output = trees.map_leaves(output, _convert_plain_value, is_tensor)
        tensors = self.store(name, output)
        # Tensors inside objects are the outputs only if there is no bare one, other than text.
        if step.is_root and all(map(_is_text, tensors.values())):
            tensors |= self.store(
                name, output, objects=True, skip=lambda x, leaf: x in tensors or _is_text(leaf)
            )
        step.outputs = list(tensors)
        if step.is_root and "#" not in name:  # A decoding loop would copy its cache at each call.
            self.trace._held_outputs += self.store(
                name,
                output,
                objects=True,
                skip=lambda x, leaf: x in tensors or not _is_result(leaf),
            )
        return step, tensors

    def store_intermediate(self, op: str, result: object) -> None:
        """Store the result of an op that this thread's innermost step has just run."""
        for index, name in self._stack_by_thread.get(threading.get_ident(), [])[-1:]:
            stored = self.store(self._number_call(f"{name}:{op}()"), result)
            self.trace._intermediates |= dict.fromkeys(stored, index)

    def store(
        self,
        name: str,
        tree: object,
        *,
        objects: bool = False,
        skip: Callable[[str, Any], bool] | None = None,
    ) -> dict[str, Any]:
        """Copy each tensor of `tree` into the trace, and return the tensors by their new names.

        With `objects`, the attributes of arbitrary objects are searched too. `skip` is given each
        tensor's name and the tensor.
        """
        tensors = {}
        for path, leaf in trees.leaves(tree, is_tensor, objects=objects).items():
            if not is_tensor(leaf):
                continue
            if leaf is tree:
                leaf_name = name
            elif path.startswith("["):
                leaf_name = name + path
            else:
                leaf_name = f"{name}.{path}"
            if skip and skip(leaf_name, leaf):
                continue
            source = as_source(self._read(leaf_name, leaf))
            if isinstance(source, Absent):
                source.with_values(f"record cannot keep {leaf_name}, which")  # This raises.
            values = source.read_whole()
            with self._lock:
                tensors[self.trace._add(leaf_name, values)] = leaf
        return tensors

    def _number_call(self, name: str) -> str:
        """Count a call, and return `name` with the call's number from the second call on."""
        self._calls_by_name[name] += 1
        call = self._calls_by_name[name]
        return name if call == 1 else f"{name}#{call}"

    def _find_parent_on_any_thread(self, step: Step) -> int | None:
        """Return the innermost running step whose module contains the module of `step`."""
        if step.is_root:
            return None
        steps = self.trace._steps
        ancestors = [
            index
            for stack in self._stack_by_thread.values()
            for index, _ in stack
            if steps[index].contains(step.path)
        ]
        return max(ancestors, key=lambda index: len(steps[index].path), default=None)
