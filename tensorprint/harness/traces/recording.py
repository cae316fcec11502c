"""`record` and `tap`."""

from __future__ import annotations

import functools
import itertools
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import numpy as np

from tensorprint import dtypes, nditer, trees
from tensorprint.api.calls import untraced
from tensorprint.comparison.names import fits
from tensorprint.errors import BadTypeError
from tensorprint.harness.traces.trace import Step, Trace
from tensorprint.sources.base import Absent, Source
from tensorprint.sources.resolve import as_source, is_tensor
from tensorprint.sources.views import Reshaped, Transposed
from tensorprint.summary.overview import drawable

_Value = TypeVar("_Value")
_BLOCK, _BLOCKS_TRIED = 32, 16  # weights that share a scale, as in GGUF; and how many are looked at
_LARGEST_CODES = (7, 8, 15, 16, 127, 128)  # of 4, 5 and 8 bits, with and without the lowest code
_ON_GRID = 0.02  # of a step. All of a block's weights are that near by chance once in 10^44.


class _Recording:
    def __init__(self, only: Sequence[str]) -> None:
        self.trace, self._only = Trace(), only
        self._calls: Counter[str] = Counter()
        self._open: list[tuple[int, str]] = []  # the running modules' steps and names

    def wants(self, path: str) -> bool:
        return not self._only or any(fits(path, glob) for glob in self._only)

    def enter(self, step: Step, inputs: Mapping[Any, object]) -> None:
        self._calls[step.path] += 1
        name = (step.path or "(root)") + f"#{self._calls[step.path]}" * (self._calls[step.path] > 1)
        step.parent = self._open[-1][0] if self._open else None
        self._open.append((len(self.trace._steps), name))
        self.trace._steps.append(step)
        for key, value in inputs.items():
            step.inputs += self._kept(
                f"{name}:{key if isinstance(key, str) else f'in{key}'}", value
            )

    def leave(self, output: object) -> None:
        if self._open:
            number, name = self._open.pop()
            self.trace._steps[number].outputs = self._kept(name, output)

    def tap(self, name: str, value: object) -> None:
        if self.wants(name):
            self.enter(Step(name), {})
            self.leave(np.asarray(value) if trees.is_literal(value) else value)

    def _kept(self, name: str, tree: object) -> list[str]:
        names = []
        for path, leaf in trees.leaves(tree, is_tensor).items():
            if is_tensor(leaf) and not isinstance(source := as_source(leaf), Absent):
                ending = "" if leaf is tree else "." * (path[0] != "[") + path
                names.append(
                    self.trace._add(name + ending, source.read(nditer.whole(source.shape)))
                )
        return names


# Not a ContextVar: JAX runs a callback on a thread of its own.
_recordings: list[_Recording] = []
_compiled_blind: set[str] = set()  # taps that jit has traced while no recording was open


@contextmanager
def record(*modules: Any, only: str | Iterable[str] = ()) -> Iterator[Trace]:
    """Keep copies of what goes into and comes out of each torch submodule, and of what `tap` is given.

    `only` takes globs of the paths to keep. With several modules, each path starts with its number.

    >>> with record() as trace:
    ...     _ = tap("doubled", 2 * tap("x", np.ones(2)))
    >>> list(trace), trace["doubled"]
    (['x', 'doubled'], array([2., 2.]))
    """
    recording = _Recording([only] if isinstance(only, str) else list(only))
    with ExitStack() as undo:
        for nth, root in enumerate(modules):
            if not hasattr(root, "register_forward_pre_hook") or hasattr(root, "_c"):
                raise BadTypeError(
                    f"record takes torch modules that are not scripted, not {type(root).__name__};"
                    " for anything else, call tap inside record()"
                )
            for path, module in root.named_modules(prefix=str(nth) * (len(modules) > 1)):
                if recording.wants(path) and not hasattr(module, "_c"):
                    _hook(recording, path, module, undo)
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
    jax = sys.modules.get("jax")
    if jax is None or not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(x)):
        _tapped(name, x)
    elif _recordings:
        jax.debug.callback(functools.partial(_tapped, name), x, ordered=True)
    else:
        _compiled_blind.add(name)
    return x


@untraced
def _tapped(name: str, value: object) -> None:
    for recording in _recordings:
        recording.tap(name, value)


def _wait_for_jax() -> None:
    if "jax" in sys.modules:
        sys.modules["jax"].effects_barrier()


def _hook(recording: _Recording, path: str, module: Any, undo: ExitStack) -> None:
    tensors = list(module.parameters()) or list(module.buffers())
    tensors = [each for each in tensors if not isinstance(as_source(each), Absent)]
    # Matrices where it has any, since a port may fold a bias or a norm into them.
    weights = sum(each.numel() for each in [each for each in tensors if each.ndim > 1] or tensors)
    own = itertools.chain(module.parameters(recurse=False), module.buffers(recurse=False))
    with np.errstate(all="ignore"):
        noise = max((_quantisation_noise(as_source(each)) for each in own), default=0)

    @untraced
    def before(module: Any, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        step = Step(path, type(module).__name__, weights=weights, weight_noise=noise)
        recording.enter(step, {**dict(enumerate(args)), **kwargs})

    @untraced
    def after(module: Any, args: object, output: object) -> None:
        recording.leave(output)

    undo.callback(module.register_forward_pre_hook(before, with_kwargs=True).remove)
    undo.callback(module.register_forward_hook(after, always_call=True).remove)


def _quantisation_noise(weight: Source) -> float:
    """If a matrix holds 8-bit codes, or values on the even grid that quantising leaves; else 0."""
    if (
        isinstance(weight, Absent)
        or len(weight.shape) < 2
        or min(weight.shape[:2]) < 2
        or weight.size < _BLOCK * _BLOCKS_TRIED
    ):
        return 0
    described = dtypes.info(weight.dtype)
    if described.bits <= 8:
        return (
            0
            if described.kind == "bool"
            else described.format.epsilon / 2
            if described.format
            else 2**-7
        )
    matrix = Reshaped(weight, (weight.shape[0], weight.size // weight.shape[0]))
    for lines in (matrix, Transposed(matrix, (1, 0))):
        rows = drawable(
            lines.read((slice(0, min(_BLOCKS_TRIED, lines.shape[0])), slice(0, lines.shape[1])))
        )
        for blocks in (rows[:, :_BLOCK], rows) if lines.shape[1] >= _BLOCK else ():
            for code in _LARGEST_CODES:
                steps = blocks * code / np.abs(blocks).max(1, keepdims=True)
                if (
                    np.abs(steps - np.rint(steps)).max() < _ON_GRID
                    and np.unique(np.rint(steps)).size > code
                ):
                    return float(np.sqrt(1 / 12 / np.mean(steps**2)))
    return 0
