"""The record of one comparison: all that a report needs, with no reference to the tensors."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorprint import dtypes
from tensorprint.dtypes import Array, FloatFormat
from tensorprint.nditer import Index, Region
from tensorprint.reduce.results import Norms
from tensorprint.sources.base import apply_mask, split_mask
from tensorprint.summary.grid import Grid
from tensorprint.summary.tensor_stats import TensorStats


class Patch(NamedTuple):
    """A copy of a few values of one tensor, in a 1-D array."""

    values: Array
    mask: Array | None = None  # None if no value is masked

    @classmethod
    def copy_of(cls, piece: Array) -> Patch:
        """Copy what was read from a source, in row-major order."""
        data, mask = split_mask(piece)
        values = data.flatten()
        if values.dtype.hasobject:  # Users' objects must not be kept alive, and may not pickle.
            plain = (x if isinstance(x, int | float | str | None) else repr(x) for x in values)
            values = np.fromiter(plain, object, values.size)
        return cls(values, None if mask is None else mask.flatten())

    @classmethod
    def concatenate(cls, patches: Sequence[Patch]) -> Patch:
        """Join patches of one tensor end to end."""
        values = np.concatenate([patch.values for patch in patches])
        if all(patch.mask is None for patch in patches):
            return cls(values)
        masks = [
            np.zeros(patch.values.size, bool) if patch.mask is None else patch.mask
            for patch in patches
        ]
        return cls(values, np.concatenate(masks))

    def select(self, offsets: Sequence[int] | slice) -> Patch:
        """Return the values at these offsets."""
        return Patch(self.values[offsets], None if self.mask is None else self.mask[offsets])

    def to_array(self) -> Array:
        """Return the values, as a masked array if there is a mask."""
        return self.values if self.mask is None else apply_mask(self.values, self.mask)

    def item(self) -> Any:
        """Return the first value as a Python scalar, or None if it is masked."""
        if self.mask is not None and self.mask[0]:
            return None
        with np.errstate(all="ignore"):
            return dtypes.widen(self.values).item(0)


class Errors(NamedTuple):
    """How far actual is from expected."""

    absolute: Any  # exact for integers
    relative: float  # as a share of |expected|
    ulps: int  # in steps of actual's dtype


@dataclasses.dataclass(frozen=True, eq=False)
class Element:
    """One element that differs. Only the worst have `errors`, and only if both sides are finite."""

    index: Index
    actual: Patch
    expected: Patch
    errors: Errors | None = None
    bound: str | None = None  # what it was allowed, where the rule's name does not say


class Neighbourhood(NamedTuple):
    """A small region of both tensors around the worst element, or all of two small tensors.

    It extends along every axis, because the report chooses later which two axes to draw.
    """

    region: Region
    actual: Patch
    expected: Patch
    is_mismatch: Array  # 1-D, like the patches


class Corner(NamedTuple):
    """The first rows and columns of one tensor, shown when the shapes differ."""

    region: Region
    patch: Patch


@dataclasses.dataclass(frozen=True, eq=False)
class TensorResult:
    """The verdict on two tensors, its figures, and the few elements that a report shows."""

    actual: TensorStats
    expected: TensorStats
    dims: tuple[str | None, ...] | None = None  # the tensors' own names for their axes
    # The number format of each side. None for what is not a float, and for text with no dtype.
    formats: tuple[FloatFormat | None, FloatFormat | None] = (None, None)
    has_floats: bool = False  # whether either side holds real or complex floats
    is_untyped: tuple[bool, bool] = (False, False)  # read from text that names no dtype

    # The rule
    rule: str = ""
    strictness: str = "close"  # or "equal", or "bitwise"
    allowed_outliers: int = 0
    norm_limit: float | None = None  # if the rule is a limit on the relative L2 error
    rule_counts_ulps: bool = False
    suggests_tolerance: bool = True  # False if the user cannot choose another tolerance

    # What fails
    dtypes_differ: bool = False  # True only if the dtypes are checked
    mismatches: int = 0
    nonfinite_mismatches: int = 0  # with a NaN, an inf or a mask; these are never outliers
    global_failures: tuple[str, ...] = ()  # of labels, and of a rule's tests of the whole tensor
    is_over_norm_limit: bool = False

    # By how much
    norms: Norms = Norms()  # noqa: RUF009
    max_abs_error: Any = None
    max_rel_error: float | None = None
    max_ulp_error: int | None = None
    typical_magnitude: float = 0.0  # of expected's values; measured only if floats differ

    # Reasons why a pass may prove little
    accepts_nans: bool = False  # some NaN passed, which a plain tolerance would fail
    atol_exceeds_values: bool = False  # atol is larger than most of expected's non-zero values
    shares_memory: bool = False

    # Where
    worst: Element | None = None
    worst_finite: Element | None = None
    first_mismatches: tuple[Element, ...] = ()  # the first few, in row-major order
    neighbourhood: Neighbourhood | None = None
    corners: tuple[Corner | None, Corner | None] | None = None  # None for an empty side
    grid: Grid | None = None
    counts: Array | None = None  # of the mismatches in each cell of the grid
    nonfinite_counts: Array | None = None
    box: tuple[Index, Index] | None = None  # the lowest and highest index of any mismatch

    @property
    def size(self) -> int:
        """The number of elements; of the larger tensor, if the shapes differ."""
        return max(self.actual.size, self.expected.size)

    @property
    def shapes_differ(self) -> bool:
        return self.actual.shape != self.expected.shape

    @property
    def values_pass(self) -> bool:
        """Whether it passes, or would if the dtypes were not checked."""
        if self.shapes_differ or self.global_failures or self.is_over_norm_limit:
            return False
        return not self.nonfinite_mismatches and self.mismatches <= self.allowed_outliers

    @property
    def ok(self) -> bool:
        return self.values_pass and not self.dtypes_differ
