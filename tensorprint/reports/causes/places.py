"""Describe the places that mismatches are confined to."""

from __future__ import annotations

import math
from typing import Any

from tensorprint.diagnosis.explanations.places import (
    Blocks,
    Border,
    Box,
    Diagonals,
    FlatRange,
    Period,
    Place,
)
from tensorprint.formatting import text
from tensorprint.reports.causes.phrases import Axes, Description, subscript

_LISTED_BLOCKS = 5


def describe_place(place: Place, axes: Axes) -> Description:
    """Return a place as a noun phrase that can follow "in".

    The statement ends with a NumPy expression for the place, if there is one. The summary does not.
    """
    match place:
        case Box():
            return _describe_box(place, axes)
        case FlatRange():
            return _describe_flat_range(place, axes)
        case Border():
            return _describe_border(place, axes)
        case Diagonals():
            return _describe_diagonals(place, axes)
        case Blocks():
            return _describe_blocks(place)
        case Period():
            return _describe_period(place, axes)


def _with_code(phrase: str, code: str, details: dict[str, Any]) -> Description:
    """Describe a place by `phrase`. The long form adds the NumPy `code`, if there is any."""
    statement = f"{phrase} ({text.protect_spaces(code)})" if code else phrase
    return Description(statement, details, summary=phrase)


def _format_range(indices: range) -> str:
    return str(indices.start) if len(indices) == 1 else f"{indices.start}:{indices.stop}"


def _describe_box(box: Box, axes: Axes) -> Description:
    parts = []
    has_aside = False
    for axis, ranges in box.ranges.items():
        noun = axes.noun(axis, plural=sum(map(len, ranges)) > 1)
        part = f"{noun} {', '.join(map(_format_range, ranges))}"
        length, first = axes.shape[axis], ranges[0]
        if (tile := box.tail_tiles.get(axis)) is not None:
            part += f", the tail of {length} = {first.start // tile} x {tile} + {len(first)}"
            has_aside = True
        elif first.stop == length and len(first) > 1:
            part += f", the last {len(first)} of {length}"
            has_aside = True
        parts.append(part)
    code = ""
    if axes.rank > 1 and all(len(ranges) == 1 for ranges in box.ranges.values()):
        entries = {axis: _format_range(ranges[0]) for axis, ranges in box.ranges.items()}
        code = f"actual{subscript(entries, axes.rank)}"
    region = [
        [(part.start, part.stop) for part in box.ranges.get(axis, [range(length)])]
        for axis, length in enumerate(axes.shape)
    ]
    return _with_code((", and " if has_aside else " and ").join(parts), code, {"region": region})


def _describe_flat_range(place: FlatRange, axes: Axes) -> Description:
    phrase = f"one run of memory, actual.ravel()[{place.start}:{place.stop}]"
    if place.stop == math.prod(axes.shape):
        phrase += f", the last {place.stop - place.start} elements"
    return _with_code(phrase, "", {"flat_range": (place.start, place.stop)})


def _describe_border(border: Border, axes: Axes) -> Description:
    if border.leading and border.trailing:
        name = "a border"
    else:
        name = "the leading edges" if border.leading else "the trailing edges"
    details = {
        "axes": border.axes,
        "border": border.width,
        "leading": border.leading,
        "trailing": border.trailing,
    }
    return _with_code(f"{name} of {axes.name(border.axes)}, {border.width} wide", "", details)


def _describe_diagonals(place: Diagonals, axes: Axes) -> Description:
    code = ""
    if place.triangle == "upper":
        phrase, code = "the upper triangle", f"np.triu(actual, {place.low})"
    elif place.triangle == "lower":
        phrase, code = "the lower triangle", f"np.tril(actual, {place.high})"
    elif place.low == place.high == 0:
        phrase = "the diagonal"
    else:
        phrase = f"diagonals {place.low} to {place.high}"
    if place.axes != (axes.rank - 2, axes.rank - 1):
        phrase += f" of {axes.name(place.axes)}"
    elif code:
        phrase += f", {text.protect_spaces(code)}"
    return _with_code(phrase, "", {"axes": place.axes, "diagonals": (place.low, place.high)})


def _describe_blocks(blocks: Blocks) -> Description:
    phrase = text.format_count_of(len(blocks.corners), blocks.unit)
    if blocks.unit == "tile":
        phrase += f" of {blocks.shape[0]} x {blocks.shape[1]}"
    corners = [text.protect_spaces(text.format_bracketed(corner)) for corner in blocks.corners]
    phrase += f", at {text.join_items(corners, _LISTED_BLOCKS)}"
    return _with_code(phrase, "", {"corners": blocks.corners, "tile": blocks.shape})


def _describe_period(place: Period, axes: Axes) -> Description:
    axis, period, remainders, box = place
    noun = "element in flat order" if axis is None else axes.noun(axis)
    if len(remainders) == 1:
        cut = f"{remainders[0]}::{period}"
        code = f".ravel()[{cut}]" if axis is None else subscript({axis: cut}, axes.rank)
        phrase = f"every {_format_ordinal(period)} {noun} ({text.protect_spaces(f'actual{code}')})"
    elif len(remainders) > 2 and remainders[-1] - remainders[0] == len(remainders) - 1:
        phrase = f"each {noun} whose index modulo {period} is {remainders[0]} to {remainders[-1]}"
    else:
        phrase = f"each {noun} whose index modulo {period} is {text.join_items(remainders)}"
    details = {"axis": axis, "period": period, "remainders": remainders}
    if box is None:
        return _with_code(phrase, "", details)
    within = _describe_box(box, axes)
    return Description(
        f"{phrase}, within {within.statement}",
        {**details, **within.details},
        summary=f"{phrase}, within {within.summary}",
    )


def _format_ordinal(number: int) -> str:
    if 10 < number % 100 < 14:
        return f"{number}th"
    return str(number) + {1: "st", 2: "nd", 3: "rd"}.get(number % 10, "th")
