"""The public ways to make a trace: `record` for torch modules, and `tap` for any value."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from tensorprint import trees
from tensorprint.api.calls import ignore_caller_settings
from tensorprint.errors import BadTypeError
from tensorprint.harness.tf32 import may_come_from_tf32
from tensorprint.harness.traces.recorder import Recorder
from tensorprint.harness.traces.trace import Step, Trace
from tensorprint.sources.resolve import is_tensor

_Value = TypeVar("_Value")

# This is not a ContextVar, because JAX runs callbacks on a thread of its own.
_open_recorders: list[Recorder] = []
# The taps that `jax.jit` traced while no recording was open. Their compiled code has no callback.
_taps_compiled_out: set[str] = set()


@contextmanager
def record(*modules: Any, only: str | Iterable[str] = ()) -> Iterator[Trace]:
    """Keep copies of the inputs and outputs of each torch submodule, and of what `tap` is given.

    A backward pass inside the block adds the gradients. `only` takes globs of the paths to keep.
    With several modules, each path starts with the module's position.

    >>> import numpy as np
    >>> with record() as trace:
    ...     _ = tap("doubled", 2 * tap("x", np.ones(2)))
    >>> list(trace), trace["doubled"]
    (['x', 'doubled'], array([2., 2.]))
    """
    globs = [only] if isinstance(only, str) else list(only)
    with record_with(Recorder(globs), modules) as trace:
        yield trace


@contextmanager
def record_with(recorder: Recorder, modules: Sequence[Any]) -> Iterator[Trace]:
    """Send the calls of `modules`, and all taps, to `recorder` until the block ends."""
    with ExitStack() as cleanup:
        for position, module in enumerate(modules):
            is_scripted = hasattr(module, "_c")
            if is_scripted or not hasattr(module, "register_forward_pre_hook"):
                raise BadTypeError(
                    f"record takes torch modules that are not scripted, not {type(module).__name__};"
                    " for anything else, call tap inside record()"
                )
            from tensorprint.harness.traces.hooks import add_hooks  # This imports torch.

            add_hooks(recorder, module, str(position) if len(modules) > 1 else "", cleanup)
        if _taps_compiled_out:
            sys.modules["jax"].clear_caches()
            _taps_compiled_out.clear()
        _wait_for_jax_callbacks()
        _open_recorders.append(recorder)
        cleanup.callback(_open_recorders.remove, recorder)
        cleanup.callback(_wait_for_jax_callbacks)
        yield recorder.trace
    recorder.trace._source_by_content.clear()


def tap(name: str, x: _Value) -> _Value:
    """Add a value of any framework to the open recording, and return the value.

    It does nothing if no recording is open, and it works under `jax.jit`.
    """
    if not isinstance(name, str):
        raise BadTypeError(f"tap takes a name and then a value, not {type(name).__name__} first")
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    # Return before anything that `torch.compile(fullgraph=True)` could not trace.
    if not _open_recorders and (jax is None or (torch and torch.compiler.is_compiling())):
        return x
    leaves = trees.leaves(x, is_tensor, objects=True).values()
    store = functools.partial(_store_tap, name, any(map(may_come_from_tf32, leaves)))
    if jax is not None and any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        return _tap_jax_tracer(jax, name, x, store)
    if _open_recorders:
        store(x)
    return x


def _tap_jax_tracer(jax: Any, name: str, x: _Value, store: Callable[[Any], bool]) -> _Value:
    """Add a callback to the computation that JAX is tracing, which stores `x` when it runs."""
    if not _open_recorders:
        _taps_compiled_out.add(name)
        return x
    is_on_one_device = jax.device_count() == 1
    leaves, structure = jax.tree.flatten(x)
    traced = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)}
    constants = [None if i in traced else leaf for i, leaf in enumerate(leaves)]

    def rebuild(values: Mapping[int, Any]) -> Any:
        return structure.unflatten(values.get(i, leaf) for i, leaf in enumerate(constants))

    def send(values: Mapping[int, Any]) -> Any:
        if is_on_one_device:
            return jax.debug.callback(lambda y: store(rebuild(y)), values, ordered=True)
        flag = jax.ShapeDtypeStruct((), bool)
        return jax.experimental.io_callback(lambda y: store(rebuild(y)), flag, values)

    # Under `vmap`, a plain callback would run once for each sample.
    send_batch = jax.custom_batching.custom_vmap(send)
    is_flag_batched = None if is_on_one_device else False
    send_batch.def_vmap(lambda size, axes, values: (send_batch(values), is_flag_batched))
    is_stored = send_batch(jax.lax.stop_gradient(traced))
    if is_on_one_device:
        return x
    # JAX cannot order callbacks across devices, so make later ops depend on this one's result.
    where, zeros_like = jax.numpy.where, jax.numpy.zeros_like
    delayed: _Value = rebuild({i: where(is_stored, y, zeros_like(y)) for i, y in traced.items()})
    return delayed


@ignore_caller_settings
def _store_tap(name: str, allows_tf32: bool, value: object) -> bool:
    """Add a tapped value to each open recording. Return True, for JAX's `io_callback`."""
    for recorder in _open_recorders:
        if recorder.is_selected(name):
            # A recorded model's weights tell more than a tensor can.
            recorder.trace._allows_tf32 |= allows_tf32 and not recorder.list_running_paths()
            recorder.enter(Step(name), {})
            recorder.leave(value)
    return True


def _wait_for_jax_callbacks() -> None:
    if "jax" in sys.modules:
        sys.modules["jax"].effects_barrier()
