"""The record of a match between two checkpoints: which parts pair up, and how to align them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tensorprint import nditer
from tensorprint.comparison.by_value.views import WHOLE, View
from tensorprint.nditer import Shape
from tensorprint.sources.base import Source
from tensorprint.sources.views import Reshaped, Transposed, slice_source


class Transform(NamedTuple):
    """The steps that give a tensor of expected the layout of its match in actual.

    Its rows are permuted first, then its axes, and then it is reshaped.
    """

    order: tuple[int, ...] | None = None  # the argument of `transpose`
    # The first axis is split into this shape, whose last two axes are swapped, and merged again.
    rows: tuple[int, int, int] | None = None
    is_reshaped: bool = False

    def apply(self, source: Source, shape: Shape) -> Source:
        """Transform `source` lazily towards `shape`. A step that does not fit it is skipped."""
        if self.rows is not None and source.shape and math.prod(self.rows) == source.shape[0]:
            split = Reshaped(source, (*self.rows, *source.shape[1:]))
            swapped = Transposed(split, (0, 2, 1, *range(3, len(split.shape))))
            source = Reshaped(swapped, source.shape)
        if self.order is not None and len(self.order) == len(source.shape):
            source = Transposed(source, self.order)
        if self.is_reshaped and source.size == math.prod(shape):
            source = Reshaped(source, shape)
        return source

    def invert(self) -> Transform:
        """Return the transform that gives the tensor of actual the layout of expected's."""
        order = None if self.order is None else tuple(np.argsort(self.order).tolist())
        rows = None if self.rows is None else (self.rows[0], self.rows[2], self.rows[1])
        return Transform(order, rows, self.is_reshaped)


class Part(NamedTuple):
    """A tensor by its name, or a slice of it along one axis, such as the q of a fused qkv."""

    name: str
    view: View = WHOLE

    def look_up(self, tensors: Mapping[str, Source]) -> Source:
        """Return this part, given the tensors of its checkpoint."""
        return self.cut_from(tensors[self.name])

    def cut_from(self, source: Source) -> Source:
        """Return this part's slice of `source`, or all of `source` if the slice does not fit."""
        axis, run = self.view.axis, self.view.run
        if run is None or axis >= len(source.shape) or run.stop > source.shape[axis]:
            return source
        region = list(nditer.full_region(source.shape))
        region[axis] = slice(run.start, run.stop)
        return slice_source(source, tuple(region))


class Match(NamedTuple):
    """A part of actual, and the part of expected that should hold the same values."""

    actual: Part
    expected: Part
    transform: Transform = Transform()

    def swap_sides(self) -> Match:
        """Return the same match with the roles of actual and expected exchanged."""
        return Match(self.expected, self.actual, self.transform.invert())
