"""Ways in which each element of actual can derive from the same element of expected."""

from __future__ import annotations

from typing import Literal, NamedTuple, TypeAlias

from tensorprint.diagnosis.explanations.places import Place
from tensorprint.nditer import Index

Side: TypeAlias = Literal["actual", "expected"]
RoundingMode: TypeAlias = Literal["nearest", "towards_zero", "down", "up"]
Direction: TypeAlias = Literal["towards_zero", "down", "up", "away_from_zero"]
NonFiniteLayout: TypeAlias = Literal[
    "only_actual",
    "only_expected",
    "same_nans",  # Both sides are NaN at every non-finite mismatch.
    "same_nans_and_others",  # They are in the sample, but the counts show other mismatches too.
    "same_places",  # Both sides are non-finite there, with another kind or sign.
    "different_places",
]


class Rounding(NamedTuple):
    """Actual is expected rounded to a narrower float format, or to integers."""

    mode: RoundingMode
    format: str | None  # None for integers


class FlushToZero(NamedTuple):
    """Actual is 0 where expected is subnormal in a format."""

    format: str
    smallest_normal: float


class OneStepApart(NamedTuple):
    """Actual is the representable neighbour of expected, always in the same direction."""

    dtype: str
    direction: Direction
    even_side: Side | None  # the side that rounds ties to even, if they differ only at ties


class PrintedDigits(NamedTuple):
    """One side was read from text, and the other agrees with it to its last digit."""

    side: Side | None  # given only if both sides were read from text
    digits: int
    are_decimals: bool  # False for significant digits
    fits_all: bool  # False if some mismatches have another cause


class Clamp(NamedTuple):
    """Actual is expected clipped to a range, which may be open at one end."""

    low: float | None
    high: float | None
    limit_of: str | None  # the dtype whose range ends at that bound


class Wraparound(NamedTuple):
    """Actual equals expected modulo `2**bits`."""

    bits: int
    actual_is_signed: bool
    expected_is_signed: bool | None  # None if expected does not fit in so many bits


class Fill(NamedTuple):
    """The mismatching elements of actual all hold one value."""

    value: complex
    is_bool: bool
    # How much of actual holds the value. "whole_place" means nearly every element of `place`.
    extent: Literal["whole_place", "everywhere", "nearly_everywhere", "scattered"]
    place: Place | None
    is_tile_tail: bool  # True if `place` runs from the edge of a tile to the end of an axis


class FactorOrigin(NamedTuple):
    """A formula for a factor: one `form` of the whole number `n`, perhaps inverted or negated."""

    form: Literal["n", "sqrt(n)", "n/(n-1)", "sqrt(n/(n-1))", "log2(e)", "pi/180"]
    n: int = 0
    source: Literal["axes", "size", "constant"] = "constant"
    axes: tuple[int, ...] = ()  # those of length `n`
    is_inverted: bool = False
    is_negated: bool = False


class Scale(NamedTuple):
    """Actual is `factor * expected`."""

    factor: complex
    origin: FactorOrigin | None


class Offset(NamedTuple):
    """Actual is `expected + offset`."""

    offset: complex


class ScaleAndOffset(NamedTuple):
    """Actual is `factor * expected + offset`."""

    factor: complex
    offset: complex


class PerIndexLinear(NamedTuple):
    """Each index of some axes has its own factor, its own offset, or both."""

    axes: tuple[int, ...]
    factor_range: tuple[float, float] | None
    offset_range: tuple[float, float] | None


class NonFinite(NamedTuple):
    """The mismatches involve NaN or inf."""

    layout: NonFiniteLayout
    first: Index
    place: Place | None
    all_in_place: bool  # False if a few of the NaN or inf lie outside `place`
    is_sampled: bool  # True if the place was found on a sample of the non-finite mismatches
    values: tuple[str, ...] = ()  # "NaN", "inf" or "-inf", if only one side has them
    overflowed_format: str | None = None
    expected_is_zero: bool = False
    is_bitwise: bool = False


class Noise(NamedTuple):
    """The errors are small and show no pattern."""

    level: float  # the root mean square of the errors, relative to the values
    dtype: str
    is_within_dtype: bool  # whether rounding in `dtype` explains that level
    likely_format: str | None  # the format that errs by that much; None if only 8-bit ones do


ValueChange: TypeAlias = (
    Rounding
    | FlushToZero
    | OneStepApart
    | PrintedDigits
    | Clamp
    | Wraparound
    | Fill
    | Scale
    | Offset
    | ScaleAndOffset
    | PerIndexLinear
    | NonFinite
    | Noise
)
