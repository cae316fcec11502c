"""The elements that a picture is drawn from: all of a tensor's, or a few from each of its blocks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tensorprint.dtypes import Array
from tensorprint.nditer import Shape


class Elements(NamedTuple):
    """Some elements of one tensor, or of the two sides of a comparison. All arrays have one shape."""

    values: tuple[Array, ...]  # for each side, in its own dtype
    masks: tuple[Array | None, ...]  # for each side, True where a masked array hides the element
    mismatches: Array | None  # True where the comparison's rule fails
    positions: Array | None  # row-major; None if these are all the elements, in that order

    @classmethod
    def concatenate(cls, parts: Sequence[Elements]) -> Elements:
        """Join lists of elements that have their positions."""
        sizes = [part.size for part in parts]

        def join(arrays: Sequence[Array | None]) -> Array | None:
            if all(array is None for array in arrays):
                return None
            filled = [
                np.zeros(size, bool) if array is None else array
                for array, size in zip(arrays, sizes, strict=True)
            ]
            return np.concatenate(filled)

        values, masks, mismatches, positions = zip(*parts, strict=True)
        return cls(
            tuple(map(np.concatenate, zip(*values, strict=True))),
            tuple(map(join, zip(*masks, strict=True))),
            join(mismatches),
            join(positions),
        )

    @property
    def size(self) -> int:
        return self.values[0].size

    def apply(self, function: Callable[[Array], Array]) -> Elements:
        """Return these elements with `function` applied to each of their arrays."""

        def apply_if_present(array: Array | None) -> Array | None:
            return None if array is None else function(array)

        return Elements(
            tuple(map(function, self.values)),
            tuple(map(apply_if_present, self.masks)),
            apply_if_present(self.mismatches),
            apply_if_present(self.positions),
        )

    def take(self, offsets: Array) -> Elements:
        """Return a flat copy of the elements at these row-major offsets into the arrays."""
        return self.apply(lambda array: array.reshape(-1)[offsets])


class Picture(NamedTuple):
    """The elements from which a tensor's heatmap is drawn. It does not keep the tensor alive.

    For each block, they include the minimum and the maximum of each tensor, and an example of any
    NaN, inf, -inf, masked element or mismatch. So nothing is averaged away, and nothing is made up.
    """

    shape: Shape
    block: Shape  # all ones if every element is kept
    elements: Elements  # in row-major order
