"""A tensor's identity and statistics as plain data, with no reference to the tensor."""

from __future__ import annotations

import dataclasses
from typing import Any, TypeVar

from tensorprint import nditer
from tensorprint.nditer import Index, Shape
from tensorprint.reduce.results import PartialStats
from tensorprint.sources.base import Source
from tensorprint.summary.statistics import histogram

_Self = TypeVar("_Self", bound="TensorStats")


@dataclasses.dataclass(frozen=True)
class TensorStats:
    """The type and statistics of a tensor.

    `min`, `max`, `mean` and `std` are over the finite values, and None if there are none. `zeros`,
    `nans`, `infs` and `masked` are counts of elements.
    """

    shape: Shape
    dtype: str
    device: str
    size: int
    min: Any
    max: Any
    mean: Any
    std: Any
    zeros: int
    nans: int
    infs: int
    masked: int
    first_nonfinite: Index | None
    histogram: tuple[int, ...]

    @classmethod
    def _of(cls: type[_Self], source: Source, stats: PartialStats, *, rough: bool = False) -> _Self:
        """Describe a source. With `rough`, the standard deviation and the histogram are left out."""
        first = stats.first_nonfinite
        return cls(
            shape=source.shape,
            dtype=source.dtype_name,
            device=source.device or "cpu",
            size=source.size,
            min=stats.low,
            max=stats.high,
            mean=stats.mean,
            std=None if rough else stats.std,
            zeros=stats.zeros,
            nans=stats.nans,
            infs=stats.infs,
            masked=stats.masked,
            first_nonfinite=None if first is None else nditer.unravel(first, source.shape),
            histogram=() if rough else histogram(stats),
        )


def is_uniform(stats: TensorStats) -> bool:
    """Return whether every element holds the same finite number."""
    # A complex min and max are magnitudes, which different values may share.
    varies = stats.min != stats.max or stats.std
    return not (varies or stats.nans or stats.infs or stats.masked)
