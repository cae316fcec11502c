"""All that one look at a tensor finds, short of its cells."""

from __future__ import annotations

from typing import NamedTuple

from tensorprint import dtypes, nditer
from tensorprint.errors import first_line
from tensorprint.sources.base import Absent, ArraySource, Source
from tensorprint.summary.moments import effort_to_show
from tensorprint.summary.statistics import statistics
from tensorprint.summary.structure import Notes, notes
from tensorprint.summary.tensor_stats import TensorStats

# Elements past which a lazy tensor is not read unasked: a tenth of a second of a plain file, or of computing.
_MOST_STORED, _MOST_COMPUTED = 2**24, 2**22
_LEAST_IMAGE = 8  # pixels a side
_CHANNELS = (1, 3, 4)


class Inspection(NamedTuple):
    source: Source
    profile: TensorStats | None = None  # None if it was not read, or cannot be
    notes: Notes = Notes()
    is_too_large: bool = False  # to read unasked


def reading_cost(source: Source) -> float:
    """As a share of what may be read unasked."""
    return (
        source.size / (_MOST_STORED if source.portable else _MOST_COMPUTED) if source.is_lazy else 0
    )


def inspect_tensor(
    source: Source, digits: int, *, read_all: bool = False, with_notes: bool = True
) -> Inspection:
    """It never raises: a tensor that cannot be read comes back as absent."""
    if isinstance(source, Absent):
        return Inspection(source)
    if reading_cost(source) > 1 and not read_all:
        return Inspection(source, is_too_large=True)
    try:
        values = source.with_values()
        # Once for all the passes.
        if source.is_lazy and 0 < reading_cost(source) <= 1 and with_notes:
            values = ArraySource(values.read(nditer.whole(values.shape)))
        profile = TensorStats._of(source, statistics(values, effort_to_show(digits)))
        is_noted = with_notes and source.size and dtypes.info(values.dtype).kind != "text"
        return Inspection(source, profile, notes(values, profile) if is_noted else Notes())
    except Exception as error:
        reason = f"reading them failed: {first_line(error)}"
        return Inspection(Absent(source.shape, source.dtype, reason, device=source.device))


def channel_axis(source: Source) -> int | None:
    """If it has the shape of an image: H x W x C or C x H x W, or a batch of those with 3 channels."""
    shape, rank = source.shape, len(source.shape)
    if rank not in (3, 4) or dtypes.info(source.dtype).kind not in ("int", "float"):
        return None
    for axis in (rank - 1, rank - 3):
        sides = [shape[k] for k in range(rank - 3, rank) if k != axis]
        if shape[axis] in (_CHANNELS if rank == 3 else (3,)) and min(sides) >= _LEAST_IMAGE:
            return axis
    return None


def image_levels(profile: TensorStats) -> tuple[float, float]:
    """The values of black and white: those of the usual ranges if it lies in one, or else its own ends."""
    low, high = float(profile.min or 0), float(profile.max or 0)
    if low >= 0 and high <= 1:
        return 0, 1
    return (
        (0, 255) if profile.dtype == "uint8" else (low, high) if low < high else (low - 1, low + 1)
    )
