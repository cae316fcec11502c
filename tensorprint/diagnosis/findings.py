"""The records that diagnosis returns. `reports.comparison.causes` makes sentences of them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

from tensorprint.nditer import Index, Shape

if TYPE_CHECKING:
    from tensorprint.diagnosis.explanations import Explanation

# The manual lists these, and JSON results store them.
Kind: TypeAlias = Literal[
    "permuted",
    "shifted",
    "reversed",
    "reordered",
    "repeated",
    "scaled",
    "offset",
    "unwritten",
    "rounded",
    "saturated",
    "wrapped",
    "nonfinite",
    "noise",
    "region",
    "periodic",
]
PLACE_KINDS = ("region", "periodic")  # These say where the mismatches are, and not why.

# A family of causes that a report can list as ruled out or as untested.
Suspect: TypeAlias = Literal[
    "rounding",
    "clamp",
    "wraparound",
    "fill",
    "scale",
    "offset",
    "repeated_slice",
    "flip",
    "shift",
    "transpose",
    "reordering",
    "noise",
]


class Leftover(NamedTuple):
    """The mismatches that none of the causes accounts for."""

    number: int
    accuracy: Literal["exact", "estimate", "at_least"]
    worst_index: Index  # of the largest error among those that were seen


class Cause(NamedTuple):
    """An explanation that was verified on the data, and how many mismatches it accounts for."""

    kind: Kind
    explanation: Explanation
    shape: Shape  # of actual
    explained: int
    mismatches: int
    is_sampled: bool  # True if `explained` is an estimate
    is_local: bool = False  # True if the explanation is false for the elements that pass
    holds_for: int | None = None  # the number of all elements that obey it, if they were counted
    leftover: Leftover | None = None  # what all the causes leave; only one of them carries it


class Remark(NamedTuple):
    """An observation that is no cause but is worth reporting."""

    topic: Literal[
        "too_few_mismatches",
        "signed_zeros",
        "too_costly",
        "search_failed",  # `error` says how
        "sizes_differ",  # `figures` are the two sizes
        "no_reshape_fits",
        "smooth_error",
        "low_rank_error",  # `figures` is the rank
        "correlated_error",  # `figures` is the axis
        "large_random_error",  # `figures` is the relative size of the errors
    ]
    figures: tuple[float, ...] = ()
    error: str = ""


class Diagnosis(NamedTuple):
    """The causes of a failure, the most telling first. Without a cause, it lists what was tried."""

    causes: tuple[Cause, ...] = ()
    ruled_out: tuple[Suspect, ...] = ()  # The data contradicts these.
    untested: tuple[Suspect, ...] = ()  # These were skipped, or the data could not decide.
    remark: Remark | None = None

    @property
    def is_rounding(self) -> bool:
        """Whether noise, rounding or the few digits of printed text explain every mismatch."""
        return bool(self.causes) and all(
            cause.kind in ("noise", "rounded") and cause.leftover is None for cause in self.causes
        )

    @property
    def explains_where(self) -> bool:
        """Whether one cause accounts for every mismatch, so that a map of them would add nothing."""
        if any(cause.leftover is not None for cause in self.causes):
            return False
        return any(
            cause.explained == cause.mismatches and not cause.is_local for cause in self.causes
        )
