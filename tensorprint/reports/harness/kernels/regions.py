"""Parts of a kernel's tensors, and how a report writes them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tensorprint.formatting import text
from tensorprint.nditer import Shape
from tensorprint.reports.causes.phrases import subscript


class Output(NamedTuple):
    """One of a kernel's outputs."""

    name: str
    is_only_output: bool

    def describe(self) -> str:
        """Return the noun for it in a phrase such as "the reference's output"."""
        return "output" if self.is_only_output else self.name


class Region(NamedTuple):
    """A slice of a named tensor, or some of the elements inside that slice."""

    name: str
    shape: Shape  # of the whole tensor
    ranges: Mapping[int, range]  # by axis; an axis that is left out is taken whole
    elements: int | None = None  # how many are meant, if not the whole slice

    def describe(self) -> str:
        """Return text such as `a[:, 96:100]`, or `12 elements of out[3:9]`."""
        entries = {
            axis: _format_range(indices)
            for axis, indices in self.ranges.items()
            if self.shape and len(indices) < self.shape[axis]
        }
        sliced = self.name + subscript(entries, len(self.shape))
        if self.elements is None:
            return sliced
        return f"{text.format_count_of(self.elements, 'element')} of {sliced}"


def describe_regions(regions: Iterable[Region]) -> str:
    return " and ".join(region.describe() for region in regions)


def _format_range(indices: range) -> str:
    """Return the range in Python's slice syntax."""
    if len(indices) == 1:
        return str(indices.start)
    if indices.step == 1:
        return f"{indices.start}:{indices.stop}"
    return f"{indices.start}::{indices.step}"
