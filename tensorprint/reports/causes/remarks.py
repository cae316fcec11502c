"""The sentences of a diagnosis that has no cause: its remark, and what it ruled out."""

from __future__ import annotations

from collections.abc import Iterable

from tensorprint.diagnosis.findings import Remark, Suspect
from tensorprint.formatting import text
from tensorprint.reports.causes.phrases import Axes, format_number

_SUSPECT_NAMES: dict[Suspect, str] = {
    "rounding": "rounding",
    "clamp": "clamping",
    "wraparound": "wrap-round",
    "fill": "one fill value",
    "scale": "a scale",
    "offset": "an offset",
    "repeated_slice": "a repeated slice",
    "flip": "a flip",
    "shift": "a shift",
    "transpose": "a transpose",
    "reordering": "a reordering",
    "noise": "noise",
}


def list_suspects(suspects: Iterable[Suspect]) -> str:
    """Return the names of some families of causes, separated by commas."""
    return ", ".join(_SUSPECT_NAMES[suspect] for suspect in suspects)


def describe_remark(remark: Remark, axes: Axes) -> str:
    """Return a remark as one sentence."""
    match remark.topic:
        case "too_few_mismatches":
            return "No cause named: too few mismatches to tell a pattern from chance."
        case "signed_zeros":
            return "The values are equal: they differ in zeros of opposite sign."
        case "too_costly":
            return "No cause was looked for: that would read the tensors many times over."
        case "search_failed":
            return f"The search for a cause failed: {text.escape_unprintable(remark.error)}"
        case "sizes_differ":
            actual_size, expected_size = map(int, remark.figures)
            sizes = f"{text.format_count_of(actual_size, 'element')} against {text.format_count(expected_size)}"
            return f"No transpose or reshape can make them match: {sizes}."
        case "no_reshape_fits":
            return "No transpose or reshape makes the values match, of those that were tried."
        case "smooth_error":
            return "The error is a smooth function of the expected value, as another formula gives."
        case "low_rank_error":
            rank = int(remark.figures[0])
            terms = "one wrong term" if rank == 1 else "a few wrong terms"
            return (
                f"The error is nearly a matrix of rank {rank},"
                f" as {terms} in a product's sum would give."
            )
        case "correlated_error":
            axis = axes.name([int(remark.figures[0])])
            return f"The error follows a curve along {axis}, so it is not noise."
        case "large_random_error":
            return (
                f"No pattern was found in the errors, but at {format_number(remark.figures[0], 2)}"
                " of the values' size they are too large for rounding."
            )
