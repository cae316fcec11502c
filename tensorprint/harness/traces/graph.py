"""The distinct tensors of a trace, and the steps that take and make each."""

from __future__ import annotations

import functools
import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable

import numpy as np

from tensorprint import dtypes, nditer
from tensorprint.comparison.by_value.views import WHOLE, View, sample_indices
from tensorprint.dtypes import Array
from tensorprint.harness.traces.trace import Trace
from tensorprint.sources.base import Source

SAMPLE = 256
_FEWEST_DISTINCT = 4  # values in a sample: a mask or a constant has fewer, and matches by chance


class Activation:
    """A tensor, which several steps may hand on. Positions that `padding` marks read as 0."""

    def __init__(self, name: str, source: Source, padding: Array | None, number: int = 0) -> None:
        self.name, self.names, self.source, self.number = name, [name], source, number
        self.shape, self.size = source.shape or (1,), source.size
        self.format = dtypes.info(source.dtype).format
        self.padding = None if self.format is None else padding_for(self.shape, padding)
        self.first_step, self.is_output = 0, False  # where it first shows, and whether as an output
        self.maker: int | None = None  # that step, or the one whose own code passes it on
        self.users: list[int] = []
        self.returners: list[int] = []  # the steps whose output it is, from the innermost
        self._samples: dict[View, Array] = {}
        distinct = np.unique(self.sample(WHOLE)).size
        self.is_trivial = self.format is None or distinct < min(_FEWEST_DISTINCT, self.size)

    @property
    def array(self) -> Array:
        values = (read_cached if self.source.is_lazy else read_cached.__wrapped__)(self.source)
        return (
            values
            if self.padding is None
            else np.where(self.padding, np.zeros((), values.dtype), values)
        )

    def sample(self, view: View) -> Array:
        """Square roots, so that a few massive values do not make all tensors look alike."""
        if view not in self._samples:
            values = to_real(self.array.reshape(-1)[sample_indices(self.shape, view, SAMPLE)])
            values = np.where(np.isfinite(values), values, 0)
            self._samples[view] = np.sign(values) * np.sqrt(np.abs(values))
        return self._samples[view]

    @functools.cached_property
    def grid_epsilon(self) -> float:
        """Of a 16-bit type that all its values fit, as when it was dumped as float32; else 0."""
        values = to_real(self.array.reshape(-1)[sample_indices(self.shape, WHOLE, SAMPLE)])
        if self.is_trivial or self.size < SAMPLE // 4 or (values == np.rint(values)).all():
            return 0
        narrow = (dtypes.FLOAT_FORMATS[name] for name in ("bfloat16", "float16"))
        return next(
            (fmt.epsilon for fmt in narrow if np.array_equal(fmt.rounded(values), values)), 0
        )


@functools.lru_cache(32)
def read_cached(source: Source) -> Array:
    return np.asarray(source.read(nditer.whole(source.shape))).reshape(source.shape or (1,))


def to_real(values: Array) -> Array:
    """As float64. Complex values count by both parts."""
    wide = dtypes.widen(values)
    return wide.real + wide.imag * math.pi if wide.dtype.kind == "c" else wide.astype(np.float64)


def padding_for(shape: nditer.Shape, padding: Array | None) -> Array | None:
    """A `[batch, tokens]` mask, laid along those axes of a tensor if it has them."""
    if padding is None:
        return None
    batch, tokens = padding.shape
    if shape[:-1] == (padding.size,):
        return padding.reshape(-1, 1)
    if len(shape) > 2 and shape[0] == batch and tokens in shape[1:-1]:
        axis = shape.index(tokens, 1)
        return padding.reshape(batch, *[1] * (axis - 1), tokens, *[1] * (len(shape) - axis - 1))
    return padding.T[..., None] if shape[:-1] == (tokens, batch) else None


def find_padding(*traces: Trace) -> Array | None:
    """Where the `attention_mask` of a model's one call is 0, if anywhere."""
    for trace in traces:
        roots = [step for step in trace._steps if step.is_root]
        names = [step.mask or f"{step.path or '(root)'}:attention_mask" for step in roots]
        if len(roots) == 1 and names[0] in trace._members:
            mask = to_real(read_cached(trace._members[names[0]]))
            if mask.ndim == 2 and np.unique(mask).tolist() == [0, 1]:
                return np.asarray(mask == 0)
    return None


class Graph:
    """A trace's activations in the order in which they arose, forward or backward. Steps go by number."""

    def __init__(self, trace: Trace, padding: Array | None, *, backward: bool = False) -> None:
        self.trace, self.padding = trace, padding
        self.steps = steps = (
            [step.reversed() for step in trace._steps] if backward else trace._steps
        )
        self.is_flat = not any(step.kind for step in steps)  # dumps or taps alone
        self.roots = [number for number, step in enumerate(steps) if step.is_root]
        self.activations: list[Activation] = []
        self.by_name: dict[str, Activation] = {}
        self.children: dict[int | None, list[int]] = defaultdict(list)
        places: dict[str, list[tuple[int, bool]]] = defaultdict(list)
        for number, step in enumerate(steps):
            self.children[step.parent].append(number)
            for name in (*step.inputs, *step.outputs):
                places[name].append((number, name in step.outputs))
        by_content: dict[Hashable, Activation] = {}
        for name, source in trace._members.items():
            if source.size and dtypes.info(source.dtype).kind != "text" and name in places:
                activation = self.by_name[name] = self._known_or_new(name, source, by_content)
                # A node of an ONNX graph returns a tensor before others take it.
                for number, is_output in sorted(places[name], key=lambda place: not place[1]):
                    if not (activation.users or activation.returners):
                        activation.first_step, activation.is_output = number, is_output
                    (activation.returners if is_output else activation.users).append(number)
        by_role = defaultdict(list)
        for activation in self.activations:
            activation.maker = activation.first_step
            while not activation.is_output and activation.maker in activation.users:
                activation.maker = steps[activation.maker or 0].parent
            by_role[self.role(activation)].append(activation)
        # For each activation, those at the same place in every layer, itself included.
        self.same_role = {activation: group for group in by_role.values() for activation in group}

    def _known_or_new(
        self, name: str, source: Source, known: dict[Hashable, Activation]
    ) -> Activation:
        activation = Activation(name, source, self.padding, len(self.activations))
        key = (
            name
            if self.is_flat
            else (source.dtype, source.size, activation.sample(WHOLE).tobytes())
        )
        same = known.get(key)
        if same and (same.source is source or same.array.tobytes() == activation.array.tobytes()):
            same.names.append(name)
            return same
        known[key] = activation
        self.activations.append(activation)
        return activation

    def role(self, activation: Activation) -> Hashable:
        step = self.steps[activation.first_step]
        name = re.sub(r"#\d+", "", activation.name.removeprefix("grad of ").removeprefix(step.path))
        # A layer's number stands alone in a module's path, unlike the 1 of `norm1`.
        path = re.sub(r"\b\d+\b" if step.kind else r"\d+", "*", step.path)
        return path, step.kind, step.weights, name

    def named(self, names: Iterable[str]) -> list[Activation]:
        return [self.by_name[name] for name in names if name in self.by_name]

    def inputs(self, step: int) -> list[Activation]:
        """Without masks, indices and constants."""
        return [given for given in self.named(self.steps[step].inputs) if not given.is_trivial]

    def outputs(self, step: int) -> list[Activation]:
        return self.named(self.steps[step].outputs)

    @functools.cached_property
    def by_checksum(self) -> dict[int, list[int]]:
        """The steps that hold each weight."""
        holders = defaultdict(list)
        for number, step in enumerate(self.steps):
            for checksum in step.checksums:
                holders[checksum].append(number)
        return dict(holders)

    @functools.cached_property
    def result(self) -> Activation | None:
        """What the run ends in: logits, say, and not a mask that is returned beside them."""
        last = next(
            (step for step in (self.roots or self.children[None])[::-1] if self.outputs(step)), None
        )
        return None if last is None else min(self.outputs(last), key=lambda x: x.is_trivial)
