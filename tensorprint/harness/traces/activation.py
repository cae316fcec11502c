"""One distinct tensor of a trace, with the steps that take and return it."""

from __future__ import annotations

import functools
import math

import numpy as np

from tensorprint import dtypes
from tensorprint.comparison.by_value.views import WHOLE, View, sample_indices
from tensorprint.dtypes import Array
from tensorprint.harness.traces.padding import broadcast_padding, compute_unpacked_shape
from tensorprint.sources.base import Source

SAMPLE_SIZE = 256  # elements, by which tensors are searched for
MIN_TELLING_SIZE = SAMPLE_SIZE // 4  # A smaller tensor may resemble another by chance.
# A sample with fewer distinct values is a mask or a constant, which matches others by chance.
_MIN_DISTINCT_VALUES = 4


class Activation:
    """A tensor that may appear under several names, as steps pass it on.

    A step is one call of a module, or one value that was recorded by hand. Steps are given by their
    indices, which `Graph` fills in. The tokens that `padding` marks read as 0.
    """

    def __init__(
        self,
        name: str,
        source: Source,
        padding: Array | None,
        index: int = 0,
        *,
        is_packed: bool = False,
    ) -> None:
        self.name = name
        self.names = [name]
        self.source = source
        self.index = index  # its position in the run
        self.format = dtypes.info(source.dtype).format  # None for integers and booleans
        self.is_packed = is_packed  # whether `source` has only the real tokens
        self.shape = source.shape or (1,)
        if is_packed and padding is not None:
            self.shape = compute_unpacked_shape(padding, source.shape)
        self.size = math.prod(self.shape)
        self.padding = None if self.format is None else broadcast_padding(padding, self.shape)
        self.first_step = 0  # the step in which it first appears
        self.is_output = False  # whether it first appears as an output, and not as an input
        # `first_step` for an output. For an input, the enclosing step whose own code computed it.
        self.producer: int | None = None
        self.consumers: list[int] = []
        self.returned_by: list[int] = []  # from the innermost step outwards
        self._samples: dict[View, Array] = {}
        self._sample_matrices: dict[tuple[View, ...], Array] = {}
        distinct_values = np.unique(self.sample(WHOLE)).size
        is_nearly_constant = distinct_values < min(_MIN_DISTINCT_VALUES, self.size)
        # Indices, masks and constants are trivial: their matching says little about the run.
        self.is_trivial = self.format is None or is_nearly_constant

    @property
    def array(self) -> Array:
        """The values, in their own dtype, with zeros at the padded positions."""
        values = read_cached(self.source) if self.source.is_lazy else _read(self.source)
        if self.padding is None:
            return values
        if self.is_packed:
            unpacked = np.zeros(self.shape, values.dtype)
            unpacked[~self.padding.reshape(self.shape[:2])] = values.reshape(-1, *self.shape[2:])
            return unpacked
        return np.where(self.padding, np.zeros((), values.dtype), values)

    def with_padded_values(self) -> Activation:
        """Return the same tensor with whatever the run has at the padded positions."""
        return self if self.is_packed else Activation(self.name, self.source, None)

    def lay_out_as_source(self, values: Array) -> Array:
        """Return `values`, which are laid out like `array`, as the run holds this tensor."""
        if self.is_packed and self.padding is not None:
            values = values.reshape(self.shape)[~self.padding.reshape(self.shape[:2])]
        return values.reshape(self.source.shape)

    def sample(self, view: View) -> Array:
        """Return the signed square roots of a fixed sample of `view`, a slice or transpose.

        Views of equal size sample corresponding elements.
        """
        if view not in self._samples:
            self._samples[view] = _compress(self._read_sample(view))
        return self._samples[view]

    def sample_views(self, views: tuple[View, ...]) -> Array:
        """Return a matrix that has the sample of each of `views` as a row."""
        if views not in self._sample_matrices:
            indices = np.array([sample_indices(self.shape, view, SAMPLE_SIZE) for view in views])
            self._sample_matrices[views] = _compress(
                to_real_float64(self.array.reshape(-1)[indices])
            )
        return self._sample_matrices[views]

    @functools.cached_property
    def inferred_epsilon(self) -> float:
        """The epsilon of a 16-bit format that holds all the sampled values exactly, or else 0.

        This reveals a 16-bit tensor that was dumped as float32.
        """
        values = self._read_sample(WHOLE)
        if self.is_trivial or self.size < MIN_TELLING_SIZE or (values == np.rint(values)).all():
            return 0
        for name in ("bfloat16", "float16"):
            narrow = dtypes.FLOAT_FORMATS[name]
            if np.array_equal(narrow.rounded(values), values):
                return narrow.epsilon
        return 0

    def _read_sample(self, view: View) -> Array:
        return to_real_float64(
            self.array.reshape(-1)[sample_indices(self.shape, view, SAMPLE_SIZE)]
        )


def _compress(values: Array) -> Array:
    """Return signed square roots, so that a few massive values do not make all samples look alike."""
    values = np.where(np.isfinite(values), values, 0)
    return np.asarray(np.sign(values) * np.sqrt(np.abs(values)))


def _read(source: Source) -> Array:
    return np.asarray(source.read_whole()).reshape(source.shape or (1,))


# Whoever compares traces clears this cache at the end, so that it does not pin their tensors.
read_cached = functools.lru_cache(32)(_read)


def to_real_float64(values: Array) -> Array:
    """Convert to float64. A complex value becomes a sum in which its two parts are unlikely to cancel."""
    wide = dtypes.widen(values)
    if wide.dtype.kind == "c":
        return np.asarray(wide.real + wide.imag * math.pi)
    return wide.astype(np.float64)
