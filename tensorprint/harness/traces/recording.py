"""`record` and `tap`."""

from __future__ import annotations

import functools
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import numpy as np

from tensorprint import nditer, trees
from tensorprint.api.calls import untraced
from tensorprint.errors import BadTypeError
from tensorprint.harness.traces.trace import Step, Trace
from tensorprint.sources.base import Absent
from tensorprint.sources.resolve import as_source, is_tensor
from tensorprint.trees import fits

_Value = TypeVar("_Value")


class Recording:
    """`read` gives the values to keep of a tensor."""

    def __init__(self, only: Sequence[str] = (), read: Callable[[Any], Any] = lambda x: x) -> None:
        self.trace, self._only, self._read = Trace(), only, read
        self._calls: Counter[str] = Counter()
        self._running: dict[int, list[tuple[int, str]]] = {}  # steps and their names, by thread
        self._lock = threading.RLock()
        self.blank_steps: dict[
            tuple[str, int], Step
        ] = {}  # what is known of a module before it runs

    def wants(self, path: str) -> bool:
        return not self._only or any(fits(path, glob) for glob in self._only)

    def enter(self, step: Step, inputs: Mapping[Any, object]) -> dict[str, Any]:
        """Start a step, and return its input tensors by their names in the trace."""
        with self._lock:
            self._calls[step.path] += 1
            call = self._calls[step.path]
            name = (step.path or "(root)") + (f"#{call}" if call > 1 else "")
            running = self._running.setdefault(threading.get_ident(), [])
            step.parent = running[-1][0] if running else self._caller_on_another_thread(step)
            running.append((len(self.trace._steps), name))
            self.trace._steps.append(step)
        kept: dict[str, Any] = {}
        for key, value in inputs.items():
            kept |= self.keep(f"{name}:{key if isinstance(key, str) else f'in{key}'}", value)
        step.inputs = list(kept)
        return kept

    def leave(self, output: object) -> tuple[Step, dict[str, Any]] | None:
        """End this thread's innermost step, and return it with its output tensors."""
        if not (running := self._running.get(threading.get_ident())):
            return None
        number, name = running.pop()
        step = self.trace._steps[number]
        if step.is_root or not step.kind:  # Here a plain number is a result too.
            output = trees.mapped(
                output, lambda x: np.asarray(x) if trees.is_literal(x) else x, is_tensor
            )
        # A cache beside the tensors is no output, but an object in place of them is.
        kept = self.keep(name, output) or self.keep(name, output, objects=step.is_root)
        step.outputs = list(kept)
        return step, kept

    def keep(self, name: str, tree: object, *, objects: bool = False) -> dict[str, Any]:
        kept = {}
        for path, leaf in trees.leaves(tree, is_tensor, objects=objects).items():
            if is_tensor(leaf):
                own = (
                    name
                    if leaf is tree
                    else name + path
                    if path.startswith("[")
                    else f"{name}.{path}"
                )
                source = as_source(self._read(leaf))
                if isinstance(source, Absent):
                    source.with_values(f"record cannot keep {own}, which")
                values = source.read(nditer.whole(source.shape))
                with self._lock:
                    kept[self.trace._add(own, values)] = leaf
        return kept

    def _caller_on_another_thread(self, step: Step) -> int | None:
        steps = self.trace._steps
        running = (number for stack in self._running.values() for number, _ in stack)
        owners = (
            n for n in running if not steps[n].path or step.path.startswith(f"{steps[n].path}.")
        )
        return None if step.is_root else max(owners, key=lambda n: len(steps[n].path), default=None)


# Not a ContextVar: JAX runs a callback on a thread of its own.
_recordings: list[Recording] = []
_compiled_blind: set[str] = set()  # taps that jit has traced while no recording was open


@contextmanager
def record(*modules: Any, only: str | Iterable[str] = ()) -> Iterator[Trace]:
    """Keep copies of what goes into and comes out of each torch submodule, and of what `tap` is given.

    A backward pass inside adds the gradients. `only` takes globs of the paths to keep. With several
    modules, each path starts with its number.

    >>> with record() as trace:
    ...     _ = tap("doubled", 2 * tap("x", np.ones(2)))
    >>> list(trace), trace["doubled"]
    (['x', 'doubled'], array([2., 2.]))
    """
    with record_into(Recording([only] if isinstance(only, str) else list(only)), modules) as trace:
        yield trace


@contextmanager
def record_into(recording: Recording, modules: Sequence[Any]) -> Iterator[Trace]:
    with ExitStack() as undo:
        for nth, root in enumerate(modules):
            if not hasattr(root, "register_forward_pre_hook") or hasattr(root, "_c"):
                raise BadTypeError(
                    f"record takes torch modules that are not scripted, not {type(root).__name__};"
                    " for anything else, call tap inside record()"
                )
            from tensorprint.harness.traces.hooks import add_hooks

            add_hooks(recording, root, str(nth) if modules[1:] else "", undo)
        if _compiled_blind:
            sys.modules["jax"].clear_caches()
            _compiled_blind.clear()
        _wait_for_jax()
        _recordings.append(recording)
        undo.callback(_recordings.remove, recording)
        undo.callback(_wait_for_jax)
        yield recording.trace
    recording.trace._by_content.clear()


def tap(name: str, x: _Value) -> _Value:
    """Add a value of any framework to the open recording, and return it. It works under `jax.jit`."""
    if not isinstance(name, str):
        raise BadTypeError(f"tap takes a name and then a value, not {type(name).__name__} first")
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if not _recordings and (jax is None or (torch is not None and torch.compiler.is_compiling())):
        return x
    leaves = trees.leaves(x, is_tensor, objects=True).values()
    if jax is None or not any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        if _recordings:
            _keep_tap(name, x)
    elif _recordings and jax.device_count() == 1:
        jax.debug.callback(functools.partial(_keep_tap, name), x, ordered=True)
    elif _recordings:
        # JAX cannot order callbacks across devices, so what follows is made to wait for this one.
        flag = jax.ShapeDtypeStruct((), bool)
        done = jax.experimental.io_callback(
            functools.partial(_keep_tap, name), flag, jax.lax.stop_gradient(x)
        )
        x = jax.tree.map(lambda leaf: jax.numpy.where(done, leaf, jax.numpy.zeros_like(leaf)), x)
    else:
        _compiled_blind.add(name)
    return x


@untraced
def _keep_tap(name: str, value: object) -> bool:
    for recording in _recordings:
        if recording.wants(name):
            recording.enter(Step(name), {})
            recording.leave(value)
    return True


def _wait_for_jax() -> None:
    if "jax" in sys.modules:
        sys.modules["jax"].effects_barrier()
