"""The distinct tensors of a trace, with samples by which to find each one's counterpart."""

from __future__ import annotations

import functools
import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable

import numpy as np

from tensorprint import dtypes, nditer
from tensorprint.comparison.by_value.aspects import WHOLE, Aspect, sampled_positions
from tensorprint.dtypes import Array
from tensorprint.harness.traces.trace import Trace
from tensorprint.sources.base import Source
from tensorprint.summary.overview import drawable

SAMPLE = 256
_MASKED = -6e4  # float16's lowest is below this, as are the -1e9 and the like that masks use
_FEWEST_DISTINCT = 4  # values in a sample: a mask or a constant has fewer, and matches by chance
_KEPT_LOADED = 32


class Value:
    """A tensor that several steps may hand on."""

    def __init__(self, name: str, source: Source, number: int) -> None:
        self.name, self.source, self.number = name, source, number
        self.shape, self.size = source.shape or (1,), source.size
        self.names = [name]
        self.maker: int | None = None  # the step that first returns it, or whose own code makes it
        self.first_step = 0  # where it first shows,
        self.is_output = False  # and whether as an output
        self.users: list[int] = []
        self.returners: list[int] = []  # the steps whose output it is, from the innermost
        self._samples: dict[Aspect, Array] = {}
        self.format = dtypes.info(source.dtype).format
        self.is_plain = self.format is None or np.unique(self.sample(WHOLE)).size < min(
            _FEWEST_DISTINCT, self.size
        )

    @property
    def array(self) -> Array:
        return (
            _loaded(self.source)
            if self.source.is_lazy
            else np.asarray(self.source.read(nditer.whole(self.source.shape))).reshape(self.shape)
        )

    def sample(self, view: Aspect) -> Array:
        """Roots, so that a few massive values do not make all tensors look alike."""
        if view not in self._samples:
            values = comparable(self.array.reshape(-1)[sampled_positions(self.shape, view, SAMPLE)])
            values = np.where(np.isfinite(values), values, 0)
            self._samples[view] = np.sign(values) * np.sqrt(np.abs(values))
        return self._samples[view]

    def samples(self, views: Iterable[Aspect]) -> Array:
        return np.array([self.sample(view) for view in views])

    @functools.cached_property
    def epsilon(self) -> float:
        """Of its type, or of a narrower one that its values have come through."""
        if self.format is None:
            return 0
        values = drawable(self.array.reshape(-1)[sampled_positions(self.shape, WHOLE, SAMPLE)])
        narrow = (dtypes.FLOAT_FORMATS[name] for name in ("bfloat16", "float16", "float32"))
        is_telling = (
            not self.is_plain and self.size >= SAMPLE // 4 and (values != np.rint(values)).any()
        )
        fits = (
            fmt.epsilon
            for fmt in narrow
            if is_telling and np.array_equal(fmt.rounded(values), values)
        )
        return max(self.format.epsilon, next(fits, 0))


@functools.lru_cache(_KEPT_LOADED)
def _loaded(source: Source) -> Array:
    return np.asarray(source.read(nditer.whole(source.shape))).reshape(source.shape or (1,))


def forget_loaded() -> None:
    _loaded.cache_clear()


def comparable(values: Array) -> Array:
    """As float64. Complex values count by both parts."""
    wide = dtypes.widen(values)
    return wide.real + wide.imag * math.pi if wide.dtype.kind == "c" else wide.astype(np.float64)


def unmasked(left: Array, right: Array) -> tuple[Array, Array]:
    """Without what both have masked, each in its own way, or both have as the same NaN or inf."""
    if (
        min(left.min(), right.min()) > _MASKED
        and max(left.max(), right.max()) < np.inf
        and not np.isnan(left.min() + right.min())
    ):
        return left, right
    is_mask = (left < _MASKED) & (right < _MASKED) & _is_fill(left) & _is_fill(right)
    gone = is_mask | (np.isnan(left) & np.isnan(right)) | (np.isinf(left) & (left == right))
    return np.where(gone, 0, left), np.where(gone, 0, right)


def _is_fill(values: Array) -> Array:
    return np.asarray(values <= values[~np.isnan(values)].min(initial=0) * 0.99)


class Flow:
    """A trace's values in the order in which they arose, and its steps by their numbers."""

    def __init__(self, trace: Trace) -> None:
        self.steps = trace._steps
        self.values: list[Value] = []
        self.by_name: dict[str, Value] = {}
        self.is_flat = not any(step.kind for step in self.steps)
        # Whether it ends where the model does, and not where someone stopped recording.
        self.is_whole = any(step.kind and not step.path for step in self.steps)
        by_content: dict[Hashable, Value] = {}
        places = {
            name: (nth, name in step.outputs)
            for nth, step in enumerate(self.steps)
            for name in (*step.inputs, *step.outputs)
        }
        for name, source in trace._members.items():
            if not source.size or dtypes.info(source.dtype).kind == "text" or name not in places:
                continue
            value, (step, is_output) = Value(name, source, len(self.values)), places[name]
            key = (
                name if self.is_flat else (source.dtype, source.size, value.sample(WHOLE).tobytes())
            )
            known = by_content.get(key)
            if known and (known.source is source or known.array.tobytes() == value.array.tobytes()):
                value = known
                value.names.append(name)
            else:
                by_content[key] = value
                self.values.append(value)
                value.first_step, value.is_output = step, is_output
                value.maker = step if is_output else self.steps[step].parent
            self.by_name[name] = value
            (value.returners if is_output else value.users).append(step)

    def _role(self, value: Value) -> Hashable:
        """What it shares with its like in every layer."""
        step = self.steps[value.first_step]
        name = re.sub(r"#\d+", "", value.name.removeprefix(step.path))
        return re.sub(r"\d+", "*", step.path), step.kind, step.weights, name

    def kin(self, value: Value) -> list[Value]:
        """Its like in every layer, itself included."""
        return self._kin[value]

    @functools.cached_property
    def _kin(self) -> dict[Value, list[Value]]:
        by_role = defaultdict(list)
        for value in self.values:
            by_role[self._role(value)].append(value)
        return {value: alike for alike in by_role.values() for value in alike}

    def named(self, names: Iterable[str]) -> list[Value]:
        return [self.by_name[name] for name in names if name in self.by_name]

    @functools.cached_property
    def results(self) -> list[Value]:
        """What the last outermost step gave."""
        outermost = [
            step for step in self.steps if step.parent is None and self.named(step.outputs)
        ]
        return self.named(outermost[-1].outputs) if outermost else []

    @functools.cached_property
    def main_result(self) -> Value | None:
        """Logits, say, and not the cache that is returned beside them."""
        return min(self.results, key=lambda value: value.is_plain, default=None)
