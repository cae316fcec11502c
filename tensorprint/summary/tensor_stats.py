"""A tensor's identity and statistics as plain data, with no reference to the tensor."""

from __future__ import annotations

import dataclasses
from typing import Any, TypeVar

from tensorprint import nditer
from tensorprint.nditer import Index, Shape
from tensorprint.sources.base import Source
from tensorprint.summary.statistics import PartialStats

_Self = TypeVar("_Self", bound="TensorStats")


@dataclasses.dataclass(frozen=True)
class TensorStats:
    """`min`, `max`, `mean` and `std` are over the finite values, and None if there are none."""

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
    def _of(cls: type[_Self], source: Source, found: PartialStats, *, rough: bool = False) -> _Self:
        first = found.first_nonfinite
        return cls(
            shape=source.shape,
            dtype=source.dtype_name,
            device=source.device or "cpu",
            size=source.size,
            min=found.low,
            max=found.high,
            mean=found.mean,
            std=None if rough else found.std,
            zeros=found.zeros,
            nans=found.nans,
            infs=found.infs,
            masked=found.masked,
            first_nonfinite=None if first is None else nditer.unravel(first, source.shape),
            histogram=() if rough else found.histogram(),
        )
