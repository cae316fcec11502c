"""Everything that `show` says about a tensor apart from its cells: statistics, faults, patterns."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

from tensorprint import dtypes
from tensorprint.nditer import Index
from tensorprint.sources.base import Absent, ArraySource, Source
from tensorprint.sources.unreadable import mark_unreadable
from tensorprint.summary import structure
from tensorprint.summary.mask_fill import MaskFill, find_mask_fill
from tensorprint.summary.outliers import Outliers, find_outliers
from tensorprint.summary.statistics import statistics
from tensorprint.summary.structure import BoundingBox, NonFinite
from tensorprint.summary.tensor_stats import TensorStats, is_uniform

# A lazy tensor with more elements is not read unless the user asks. Each limit is about a tenth
# of a second of reading a plain file, or of computing.
_MAX_STORED, _MAX_COMPUTED = 2**24, 2**22


class Inspection(NamedTuple):
    """A tensor with its statistics and patterns. Keeping this keeps the tensor in memory."""

    source: Source
    stats: TensorStats | None = None  # None if the values were not read
    nonfinite: NonFinite = NonFinite()
    fill: MaskFill | None = None
    outliers: Outliers | None = None
    nonzero: BoundingBox | None = None  # None unless there are many zeros
    constant_axes: tuple[int, ...] = ()
    is_too_large: bool = False  # lazy, and too large to read unless the user asks

    @property
    def focus(self) -> Index | None:
        """The index to centre the shown cells on: the first NaN or inf, or the farthest outlier.

        A -inf that is part of a mask does not count.
        """
        fault = self.nonfinite.first_fault
        if fault is None and self.outliers is not None:
            return self.outliers.farthest_index
        return fault

    @property
    def has_fault(self) -> bool:
        """Whether the tensor holds NaN, or an infinity that is not part of a mask."""
        if self.stats is None:
            return False
        return bool(self.stats.nans or (self.stats.infs and not self.nonfinite.is_mask))

    @property
    def unmasked_stats(self) -> TensorStats | None:
        """The statistics without the fill value of an additive mask, such as -1e9."""
        return self.stats if self.fill is None else self.fill.rest


def reading_cost(source: Source) -> float:
    """Return a lazy tensor's size as a fraction of the most that `show` reads by default.

    Over 1 means too large. A tensor that is not lazy costs 0.
    """
    if not source.is_lazy:
        return 0
    return source.size / (_MAX_STORED if source.portable else _MAX_COMPUTED)


def inspect_tensor(
    source: Source,
    *,
    read_all: bool = False,
    depth: Literal["masks", "all"] = "all",
) -> Inspection:
    """Compute a tensor's statistics and find its patterns.

    A large lazy tensor is read only with `read_all`. With `depth="masks"`, only NaN, inf and
    additive masks are located. This never raises: if the tensor cannot be read, the result's
    `source` is an `Absent`, which holds the reason.
    """
    if isinstance(source, Absent):
        return Inspection(source)
    if reading_cost(source) > 1 and not read_all:
        return Inspection(source, is_too_large=True)
    try:
        values = source.with_values()
        if 0 < reading_cost(source) <= 1 and depth == "all":  # Read it once for all the passes.
            values = ArraySource(values.read_whole())
        stats = TensorStats._of(source, statistics(values))
        if not source.size or dtypes.info(values.dtype).kind == "text":
            return Inspection(source, stats)
        nonfinite = structure.locate_nonfinite(values, stats)
        inspection = Inspection(source, stats, nonfinite, find_mask_fill(values, stats))
        return _add_patterns(inspection, values, stats) if depth == "all" else inspection
    except Exception as error:  # A framework may raise anything, and a debug print must not crash.
        return Inspection(mark_unreadable(source, error))


def _add_patterns(inspection: Inspection, values: Source, stats: TensorStats) -> Inspection:
    """Return `inspection` with the outliers, the box of the nonzeros, and the constant axes."""
    if stats.masked or is_uniform(stats):
        return inspection
    fill = inspection.fill
    is_mask = fill is not None or inspection.nonfinite.is_mask
    return inspection._replace(
        outliers=find_outliers(
            values, stats if fill is None else fill.rest, -math.inf if fill is None else fill.floor
        ),
        nonzero=None if is_mask else structure.locate_nonzero(values, stats),
        constant_axes=structure.find_constant_axes(values),
    )
